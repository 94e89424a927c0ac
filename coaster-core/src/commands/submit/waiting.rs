//! `submit --wait`: the output of one submitter's tasks, and their summary.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use coaster_engine::Tally;
use coaster_engine::problem::Result;
use coaster_service::api::{Cursor, PrintOrder, Run, RunState, Selection};
use coaster_service::messages::say_in_parting;
use tokio::task::spawn_blocking;

use crate::commands::reporter::Style;
use crate::commands::results::Follower;
use crate::commands::summary::{Summary, tell_of_gaps};
use crate::commands::tags::PageWriter;
use crate::commands::wait::{Reminder, count_ends, why_none_runs};
use crate::commands::{Exit, ends, printed, say};

pub(super) struct Waiter {
    pub(super) ours: Selection,
    style: Style,
    /// Present with `--json`.
    follower: Option<Follower>,
    /// Counts those up to `counted`, and has the others as queued.
    tally: Tally,
    counted: u32,
    cursor: Cursor,
    writer: PageWriter,
    has_lost_output: bool,
    began: Instant,
    pub(super) reminder: Reminder,
}

impl Waiter {
    /// So many printouts precede those of its tasks.
    pub(super) fn new(style: Style, is_json: bool, since: i64) -> Waiter {
        Waiter {
            ours: Selection { ids: Vec::new(), since, order: style.order() },
            style,
            follower: is_json.then(Follower::default),
            tally: Tally::default(),
            counted: 0,
            cursor: Cursor::default(),
            writer: PageWriter::new(style.tag),
            has_lost_output: false,
            began: Instant::now(),
            reminder: Reminder::first_after(Duration::from_secs(30)),
        }
    }

    pub(super) fn add(&mut self, ids: RangeInclusive<u32>) {
        self.tally.queued += ids.clone().count() as u64;
        if let Some(follower) = &mut self.follower {
            follower.ends.add(ids.clone());
        }
        ends::append(&mut self.ours.ids, ids);
    }

    /// Prints what has ended. Returns the exit code, once nothing is left to wait for.
    pub(super) async fn look(&mut self, run: &mut Run, expects_more: bool) -> Result<Option<Exit>> {
        let status = run.status().await?;
        let is_over = status.state != RunState::Running;
        let more = count_ends(run, &self.ours, &mut self.counted, &mut self.tally).await?;
        let is_last = (self.tally.queued == 0 && !expects_more) || (is_over && more == 0);
        if is_last && self.ours.order == PrintOrder::ById {
            self.ours.order = PrintOrder::ByIdWithGaps;
        }
        if let failed @ Err(_) = self.print(run).await? {
            return printed(failed).map(|_| Some(Exit::Interrupted));
        }
        let why = why_none_runs(&status.status);
        if !is_last && self.tally.queued > 0 && self.reminder.is_due() && !why.is_empty() {
            say_in_parting(format_args!("no task can start yet{why}"));
        }
        if is_last { self.finish(run, expects_more).await.map(Some) } else { Ok(None) }
    }

    /// The inner error is that of stdout.
    async fn print(&mut self, run: &mut Run) -> Result<std::io::Result<()>> {
        if let Some(follower) = &mut self.follower {
            let written = follower.print(run, false).await;
            self.has_lost_output = follower.has_lost_output;
            return written;
        }
        let mut has_more = self.style.prints();
        while has_more {
            let page = run.printable(&self.ours, self.cursor).await?;
            self.writer.look_up_tags(run, &page).await?;
            self.cursor = page.next;
            has_more = page.is_full;
            self.has_lost_output |= !page.lost.is_empty();
            // On another thread, so that a reader that has stalled cannot deafen us to Ctrl-C.
            let (dir, mut writer) = (run.dir.clone(), std::mem::take(&mut self.writer));
            let write = move || {
                writer.write(&page)?;
                tell_of_gaps(&dir, &page, "warning");
                Ok(writer)
            };
            self.writer = match spawn_blocking(write).await? {
                Ok(writer) => writer,
                Err(error) => return Ok(Err(error)),
            };
        }
        Ok(Ok(()))
    }

    async fn finish(&self, run: &mut Run, expects_more: bool) -> Result<Exit> {
        let tally = self.tally;
        if tally.queued > 0 || expects_more {
            let dir = run.dir.word();
            say_in_parting(format_args!(
                "error: {dir} ended before these tasks did; those that it took run with `coaster resume {dir}`"
            ));
            return Ok(Exit::Unfinished);
        }
        run.settle().await?;
        let warnings = &run.warnings(&self.ours).await?;
        if !self.style.quiet || tally.done < tally.total() || warnings.count > 0 {
            let (ids, time) = (&self.ours.ids, self.began.elapsed());
            let (text, _) =
                Summary { ids, tally, time, warnings, is_of_whole_run: false }.write(run).await?;
            spawn_blocking(|| say(text)).await?;
        }
        Ok(if self.has_lost_output { Exit::Unfinished } else { Exit::of(tally) })
    }
}
