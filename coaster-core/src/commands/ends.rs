//! Finding each of some tasks once, when it has ended.

use std::ops::RangeInclusive;
use std::time::Duration;

use coaster_engine::problem::Result;
use coaster_service::api::{Row, Run};

/// So many ranges of ids go into one query.
const RANGES: usize = 2000;

/// How long to wait between two looks, after so long without news.
pub(super) fn pause(silence: Duration) -> Duration {
    (silence / 10).clamp(Duration::from_millis(10), Duration::from_millis(500))
}

/// Lengthens the last range if `ids` follow it at once.
pub(super) fn append(ranges: &mut Vec<RangeInclusive<u32>>, ids: RangeInclusive<u32>) {
    let joined = ranges.pop_if(|last| last.end() + 1 == *ids.start());
    ranges.push(*joined.as_ref().unwrap_or(&ids).start()..=*ids.end());
}

/// Tasks end roughly in the order of their ids, so the ranges that are left are few.
#[derive(Default)]
pub(super) struct Ends {
    /// Those that this pass has found unfinished, in order.
    passed: Vec<RangeInclusive<u32>>,
    /// The others, with the lowest last.
    ahead: Vec<RangeInclusive<u32>>,
    is_in_pass: bool,
}

impl Ends {
    /// Between two passes, for ids above all that it has.
    pub(super) fn add(&mut self, ids: RangeInclusive<u32>) {
        append(&mut self.passed, ids);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.passed.is_empty() && self.ahead.is_empty()
    }

    /// Some that have ended, each with the bytes of its kept stdout. Absent at the end of a pass.
    pub(super) async fn next_page(&mut self, run: &mut Run) -> Result<Option<Vec<(Row, i64)>>> {
        if !std::mem::replace(&mut self.is_in_pass, true) {
            self.ahead.extend(self.passed.drain(..).rev());
        }
        while !self.ahead.is_empty() {
            let asked = Vec::from_iter(self.ahead.iter().rev().take(RANGES).cloned());
            let (others, ended) = (self.ahead.len() - asked.len(), run.ended_among(asked).await?);
            for (row, _) in &ended {
                self.pass(row.id.0);
            }
            if !ended.is_empty() {
                return Ok(Some(ended));
            }
            self.passed.extend(self.ahead.drain(others..).rev());
        }
        self.is_in_pass = false;
        Ok(None)
    }

    fn pass(&mut self, id: u32) {
        while let Some(ids) = self.ahead.pop_if(|ids| *ids.start() <= id) {
            let (before, after) = (*ids.start()..=*ids.end().min(&(id - 1)), id + 1..=*ids.end());
            self.passed.extend(Some(before).filter(|ids| !ids.is_empty()));
            self.ahead.extend(Some(after).filter(|ids| !ids.is_empty()));
        }
    }
}
