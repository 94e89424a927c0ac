//! The tasks that `--task` and `--failed` choose, and their rows a page at a time.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use coaster_engine::problem::{Problem, Result};
use coaster_protocol::TaskId;
use coaster_service::api::{Row, Run, RunDir};

use crate::input::{Numbers, Steps};

/// In the order in which they were named.
pub(super) struct Chosen {
    spans: VecDeque<Steps>,
    only_failed: bool,
}

impl Chosen {
    /// All tasks if none is named.
    pub(super) async fn of(run: &mut Run, named: &[Numbers], only_failed: bool) -> Result<Chosen> {
        check(run, named).await?;
        let mut spans = VecDeque::<Steps>::new();
        for next in spans_of(named) {
            if !spans.back_mut().is_some_and(|last| last.absorb(next)) {
                spans.push_back(next);
            }
        }
        if spans.is_empty() {
            spans.push_back(Steps::all(1, u32::MAX.into()));
        }
        Ok(Chosen { spans, only_failed })
    }

    /// From the lowest id to the highest.
    pub(super) fn extent(&self) -> RangeInclusive<u32> {
        let first = self.spans.iter().map(|span| span.first).min().unwrap_or(1);
        first as u32..=self.spans.iter().map(|span| span.last).max().unwrap_or(0) as u32
    }

    /// Leaves out what a service has been given since it had so many tasks.
    pub(super) fn end_at(&mut self, last: TaskId) {
        self.spans.iter_mut().for_each(|span| span.last = span.last.min(last.0.into()));
    }

    /// Some rows in the order of their ids, and at least one.
    pub(super) async fn next_page(&mut self, run: &mut Run) -> Result<Option<Vec<Row>>> {
        while let Some(span) = self.spans.pop_front() {
            let most = (span.last + 1).saturating_sub(span.first) as usize;
            let mut rows = run.rows(TaskId(span.first as u32 - 1), self.only_failed, most).await?;
            if let Some(rest) = rows.last().and_then(|row| span.after(row.id.0.into())) {
                self.spans.push_front(rest);
            }
            rows.retain(|row| span.contains(row.id.0.into()));
            if !rows.is_empty() {
                return Ok(Some(rows));
            }
        }
        Ok(None)
    }
}

fn spans_of(named: &[Numbers]) -> impl Iterator<Item = Steps> {
    named.iter().flat_map(|numbers| &numbers.0).copied()
}

/// Refuses an id that the run lacks.
pub(super) async fn check(run: &mut Run, named: &[Numbers]) -> Result<()> {
    let Some(highest) = spans_of(named).map(|span| span.last).max() else { return Ok(()) };
    // The store may know of more tasks than the status counts.
    let is_there = run.row(TaskId(highest.try_into().unwrap_or(0))).await?.is_some();
    if is_there && spans_of(named).all(|span| span.first > 0) {
        return Ok(());
    }
    let total = run.status().await?.status.tasks.total();
    check_within(&run.dir, named, total)
}

pub(super) fn check_within(dir: &RunDir, named: &[Numbers], total: u64) -> Result<()> {
    let mut ends = spans_of(named).flat_map(|span| [span.first, span.last]);
    match ends.find(|id| !(1..=total).contains(id)) {
        Some(id) => Err(Problem::new(format!("{dir} has no task {id}"))
            .remedy(format!("its ids are 1 to {total}"))),
        None => Ok(()),
    }
}

/// Once each and in order, of those that were checked.
pub(super) fn ids(named: &[Numbers]) -> Vec<TaskId> {
    let mut ids =
        Vec::from_iter(spans_of(named).flat_map(Steps::numbers).map(|id| TaskId(id as u32)));
    ids.sort_unstable();
    ids.dedup();
    ids
}

/// The same as ranges.
pub(super) fn ranges(named: &[Numbers]) -> Vec<RangeInclusive<u32>> {
    let ids = ids(named);
    ids.chunk_by(|a, b| a.0 + 1 == b.0).map(|run| run[0].0..=run[run.len() - 1].0).collect()
}

/// The last first, so that none starts in the room that the others leave.
pub(super) async fn cancel(run: &mut Run, ids: &[TaskId]) -> Result<()> {
    for some in ids.chunks(100_000).rev() {
        run.cancel_tasks(some.to_vec()).await?;
    }
    Ok(())
}
