//! The last words of a run or a submission: its counts, its failures by cause, and what to do next.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use coaster_engine::Tally;
use coaster_engine::problem::Result;
use coaster_engine::text::count;
use coaster_engine::units::Span;
use coaster_protocol::TaskId;
use coaster_service::api::{Cause, Glimpse, Mishap, Page, Row, Run, RunDir, Warnings};

use super::say;
use crate::phrases::{cost, date, label, last_line, roughly};

const CAUSES_NAMED: usize = 5;
const FAILURES_READ: usize = 100;
const OTHER_LINES: usize = 3;

pub(super) struct Summary<'a> {
    pub(super) ids: &'a [RangeInclusive<u32>],
    pub(super) tally: Tally,
    pub(super) time: Duration,
    pub(super) warnings: &'a Warnings,
    /// The cost is known of nothing less, and other submitters' failures are not ours to repeat.
    pub(super) is_of_whole_run: bool,
}

impl Summary<'_> {
    /// Apart, it returns the line with the command that runs the failed tasks again.
    pub(super) async fn write(&self, run: &mut Run) -> Result<(String, String)> {
        let (Summary { tally, warnings, .. }, dir) = (self, run.dir.word());
        let parts = [
            (tally.failed, "failed"),
            (tally.cancelled, "cancelled"),
            (tally.running, "running"),
            (tally.queued, "not run"),
        ];
        let parts = parts.iter().filter(|(n, _)| *n > 0).map(|(n, what)| format!(", {n} {what}"));
        let mut text = format!(
            "{} of {} done{} in {}; the run is in {dir}",
            tally.done,
            count(tally.total(), "task"),
            parts.collect::<String>(),
            Span(self.time),
        );
        if self.is_of_whole_run {
            let account = run.account().await?;
            text += &format!("\n  started {}, and used {}", date(account.created), cost(&account));
        }
        let mut causes = run.causes(self.ids).await?;
        causes.truncate(CAUSES_NAMED);
        let examples =
            run.glimpses(&Vec::from_iter(causes.iter().map(|it| it.first)), 1000).await?;
        let sample = if causes.is_empty() { Vec::new() } else { self.some_failures(run).await? };
        for (Cause { error, count: tasks, .. }, example) in causes.iter().zip(&examples) {
            let many = if *tasks > 1 { format!("{tasks} tasks, such as ") } else { String::new() };
            text += &format!("\n  {many}{}: {error}", task(&example.row));
            text.extend(last_line(&example.stderr).map(|line| format!("\n    stderr: {line}")));
            text += &other_last_words(error, example, &sample);
        }
        let named = causes.iter().map(|cause| u64::from(cause.count)).sum();
        if let others @ 1.. = tally.failed.saturating_sub(named) {
            text += &format!("\n  {} failed for other causes", count(others, "more task"));
        }
        if let Some(row) = &warnings.held_back {
            text += &format!("\n  {}: {}", task(row), row.error.as_deref().unwrap_or_default());
        }
        if let Some(row) = &warnings.first {
            let have =
                if warnings.count == 1 { "has a warning:" } else { "have a warning, the first:" };
            let (tasks, warning) =
                (count(warnings.count, "task"), row.warning.as_deref().unwrap_or_default());
            text += &format!("\n  {tasks} {have} {}: {warning}", task(row));
        }
        let Some(first) = causes.first() else { return Ok((text, String::new())) };
        let ours = self.ids.iter().filter(|_| !self.is_of_whole_run).take(8);
        let only =
            String::from_iter(ours.map(|ids| format!(" --task {}-{}", ids.start(), ids.end())));
        text += &format!("\n  all failures:  coaster results {dir} --failed{only}");
        text += &format!("\n  one in detail: coaster explain {dir} --task {}", first.first);
        let next = match self.is_of_whole_run {
            true => format!(
                "\n  to try again:  coaster resume {dir} --failed{}",
                cure(run, &causes, &examples[0].row).await?
            ),
            false => String::new(),
        };
        Ok((text, next))
    }

    async fn some_failures(&self, run: &mut Run) -> Result<Vec<Glimpse>> {
        let after = self.ids.first().map_or(0, |ids| ids.start().saturating_sub(1));
        let rows = run.rows(TaskId(after), true, FAILURES_READ).await?;
        let ids = rows.iter().map(|row| row.id);
        let ours = ids.filter(|id| self.ids.iter().any(|ids| ids.contains(&id.0)));
        Ok(run.glimpses(&Vec::from_iter(ours), 1000).await?)
    }
}

/// One exit code may hide several faults. Lines that differ only in their digits count as one.
fn other_last_words(error: &str, example: &Glimpse, sample: &[Glimpse]) -> String {
    let mut seen = HashSet::new();
    let alike = sample.iter().filter(|it| it.row.error.as_deref() == Some(error));
    let lines = std::iter::once(example).chain(alike);
    let lines = lines.filter_map(|it| Some((it.row.id, last_line(&it.stderr)?)));
    let new = lines.filter(|(_, line)| seen.insert(line.replace(char::is_numeric, "")));
    let others = new.filter(|(id, _)| *id != example.row.id).take(OTHER_LINES);
    others.map(|(id, line)| format!("\n    stderr of task {id}: {line}")).collect()
}

fn task(row: &Row) -> String {
    format!("task {} ({})", row.id, label(row, 60))
}

/// Twice what was too little, if that is all that went wrong.
async fn cure(run: &mut Run, causes: &[Cause], example: &Row) -> Result<String> {
    let [Cause { mishap: Some(mishap), .. }] = causes else { return Ok(String::new()) };
    let asked = run.details(example.id).await?.requirements;
    let twice = |bytes: u64| (2 * bytes).div_ceil(1 << 20);
    let peak = example.max_rss_bytes.unwrap_or(0) as u64;
    Ok(match (mishap, asked.timeout, asked.memory_limit) {
        (Mishap::Time, Some(time), _) => {
            format!(" --timeout {}", roughly((2.0 * time.as_secs_f64()).ceil()))
        }
        (Mishap::Memory, _, Some(limit)) if peak > limit => {
            format!(" --memory-limit {}M", twice(limit))
        }
        (Mishap::Memory, ..) if peak > 0 => format!(" --memory {}M", twice(peak)),
        _ => String::new(),
    })
}

/// Names the tasks whose output is not whole. A cut is an error where all of it was promised.
pub(super) fn tell_of_gaps(dir: &RunDir, page: &Page, weight_of_cut: &str) {
    for task in &page.lost {
        say(format_args!(
            "error: output of task {task} is lost: output.log no longer holds what it wrote\n  \
             help: `coaster resume {} --task {task}` runs it again",
            dir.word()
        ));
    }
    for task in &page.cut {
        say(format_args!(
            "{weight_of_cut}: the output of task {task} is cut: what it wrote past --max-output was not kept"
        ));
    }
}
