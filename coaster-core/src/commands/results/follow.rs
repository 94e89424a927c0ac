//! Tasks as they end, each with its output: for `results --follow`, `submit --json` and the API.

use std::io::{self, Write};
use std::time::Instant;

use coaster_engine::problem::Result;
use coaster_engine::text::count;
use coaster_engine::{State, Tally};
use coaster_protocol::Stream;
use coaster_service::api::{Row, Run, RunState, Wanted};
use tokio::task::spawn_blocking;

use super::columns::Entry;
use crate::commands::ends::{Ends, pause};
use crate::commands::outputs::Outputs;
use crate::commands::{Exit, chosen, printed, say};
use crate::input::Numbers;

/// So much output is handed on at once, and one task's beyond that.
const BATCH_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(in crate::commands) struct Follower {
    pub(in crate::commands) ends: Ends,
    /// Of those that it has found.
    pub(in crate::commands) tally: Tally,
    pub(in crate::commands) has_lost_output: bool,
    page: Option<(std::vec::IntoIter<Row>, [Outputs; 3])>,
}

fn wanted(row: &Row) -> Wanted {
    Wanted { task: row.id, attempt: Some(row.attempts) }
}

impl Follower {
    /// Empty at the end of a pass over the unfinished tasks.
    pub(in crate::commands) async fn next(
        &mut self,
        run: &mut Run,
        with_values: bool,
    ) -> Result<Vec<Entry>> {
        if self.page.as_ref().is_none_or(|(rows, _)| rows.len() == 0) {
            let Some(page) = self.ends.next_page(run).await? else { return Ok(Vec::new()) };
            let of = |stream, filter: &dyn Fn(i64) -> bool| {
                let rows =
                    page.iter().filter(|(row, received)| row.attempts > 0 && filter(*received));
                Outputs::of(rows.map(|(row, _)| wanted(row)).collect(), stream)
            };
            let outputs = [
                of(Stream::Stdout, &|received| received > 0),
                of(Stream::Stderr, &|_| true),
                of(Stream::Value, &|_| with_values),
            ];
            let rows = Vec::from_iter(page.into_iter().map(|(row, _)| row));
            self.page = Some((rows.into_iter(), outputs));
        }
        let (mut entries, mut bytes) = (Vec::new(), 0);
        while bytes < BATCH_BYTES
            && let Some((rows, [stdouts, stderrs, values])) = &mut self.page
            && let Some(row) = rows.next()
        {
            let stdout = stdouts.text(run, wanted(&row)).await?;
            let stderr = stderrs.text(run, wanted(&row)).await?;
            let value = values.text(run, wanted(&row)).await?;
            let texts = [&stdout, &stderr, &value];
            self.has_lost_output |= texts.contains(&&None);
            bytes += texts.into_iter().flatten().map(String::len).sum::<usize>();
            *self.tally.of(row.state) += 1;
            entries.push(Entry { row, attempt: None, stdout, stderr, value });
        }
        Ok(entries)
    }

    /// A line for each that has ended since the last call. The inner error is that of stdout.
    pub(in crate::commands) async fn print(
        &mut self,
        run: &mut Run,
        only_failed: bool,
    ) -> Result<io::Result<()>> {
        while let entries = self.next(run, false).await?
            && !entries.is_empty()
        {
            // On another thread, so that a reader that has stalled cannot deafen us to Ctrl-C.
            let write = move || {
                let shown =
                    entries.iter().filter(|it| !only_failed || it.row.state == State::Failed);
                io::stdout()
                    .write_all(shown.map(Entry::line).collect::<io::Result<String>>()?.as_bytes())
            };
            if let failed @ Err(_) = spawn_blocking(write).await? {
                return Ok(failed);
            }
        }
        Ok(Ok(()))
    }
}

pub(super) async fn follow(run: &mut Run, named: &[Numbers], only_failed: bool) -> Result<Exit> {
    chosen::check(run, named).await?;
    let (mut follower, mut last_news) = (Follower::default(), Instant::now());
    let ids = if named.is_empty() { vec![1..=u32::MAX] } else { chosen::ranges(named) };
    ids.into_iter().for_each(|ids| follower.ends.add(ids));
    loop {
        let (status, before) = (run.status().await?, follower.tally);
        if let failed @ Err(_) = follower.print(run, only_failed).await? {
            return printed(failed);
        }
        let is_over = status.state != RunState::Running;
        if follower.ends.is_empty()
            || (is_over && follower.tally.total() >= status.status.tasks.total())
        {
            return Ok(if follower.has_lost_output { Exit::Unfinished } else { Exit::Success });
        } else if is_over {
            let (dir, ended) = (run.dir.word(), count(follower.tally.total(), "task"));
            say(format_args!(
                "error: {dir} is not running, and only {ended} ended; see `coaster status {dir}`"
            ));
            return Ok(Exit::Unfinished);
        } else if follower.tally != before {
            last_news = Instant::now();
        }
        tokio::time::sleep(pause(last_news.elapsed())).await;
    }
}
