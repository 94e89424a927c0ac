//! `coaster wait`.

use std::time::{Duration, Instant};

use coaster_engine::Tally;
use coaster_engine::problem::Result;
use coaster_engine::text::count;
use coaster_engine::units::Span;
use coaster_service::api::{PrintOrder, Run, RunState, Selection};

use super::ends::pause;
use super::which::Which;
use super::{Exit, chosen, say};
use crate::input::Numbers;
use crate::phrases::counts;

const FIRST_WORD: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(super) struct WaitArgs {
    #[command(flatten)]
    which: Which,
    /// Wait for these tasks, such as 1-10,15 [default: the end of the run, or all that a service has now]
    #[arg(long, value_name = "ID", num_args = 1..)]
    task: Vec<Numbers>,
    /// Give up after this long, and exit 3
    #[arg(long, value_name = "D")]
    timeout: Option<Span>,
}

/// Says what a command waits for, ever more rarely.
pub(super) struct Reminder {
    began: Instant,
    next: Duration,
}

impl Reminder {
    pub(super) fn first_after(next: Duration) -> Reminder {
        Reminder { began: Instant::now(), next }
    }

    pub(super) fn is_due(&mut self) -> bool {
        let age = self.began.elapsed();
        let is_due = age >= self.next;
        if is_due {
            self.next = age + age.clamp(FIRST_WORD, Duration::from_mins(10));
        }
        is_due
    }

    pub(super) async fn pause(&self) {
        tokio::time::sleep(pause(self.began.elapsed())).await;
    }
}

/// Why no task runs, if none does, as further lines.
pub(super) fn why_none_runs(status: &coaster_engine::Status) -> String {
    let sites =
        status.sites.iter().filter(|_| status.tasks.running == 0 && status.tasks.queued > 0);
    sites
        .filter_map(|site| Some(format!("\n  site {}: {}", site.name, site.waiting.as_ref()?)))
        .collect()
}

pub(super) async fn wait(WaitArgs { which, task, timeout }: WaitArgs) -> Result<Exit> {
    let mut run = Run::open_as(which.dir()?, true).await?;
    chosen::check(&mut run, &task).await?;
    let all = 1..=run.status().await?.status.tasks.total() as u32;
    let ids = if task.is_empty() { vec![all] } else { chosen::ranges(&task) };
    let awaits_end = task.is_empty() && !run.account().await?.is_service;
    let mut total = ids.iter().map(|ids| ids.clone().count() as u64).sum();
    let mut ours = Selection { ids, since: 0, order: PrintOrder::ById };
    let (mut tally, mut counted) = (Tally { queued: total, ..Tally::default() }, 0);
    let (mut reminder, dir) = (Reminder::first_after(FIRST_WORD), run.dir.word());
    loop {
        let status = run.status().await?;
        if awaits_end {
            tally.queued += status.status.tasks.total() - total;
            total = status.status.tasks.total();
            ours.ids = vec![1..=total as u32];
        }
        if count_ends(&mut run, &ours, &mut counted, &mut tally).await? > 0 {
            continue;
        } else if tally.queued == 0 && !(awaits_end && status.state == RunState::Running) {
            break;
        }
        let left = ours.ids.iter().cloned().flatten().find(|&id| id > counted);
        let left = left.map_or("the run".to_owned(), |id| format!("task {id}"));
        if status.state != RunState::Running {
            say(format_args!(
                "error: {dir} is not running, and {left} has not ended; see `coaster status {dir}`"
            ));
            return Ok(Exit::Unfinished);
        } else if timeout.is_some_and(|limit| reminder.began.elapsed() >= limit.0) {
            say(format_args!("error: the time is up, and {left} has not ended"));
            return Ok(Exit::Unfinished);
        } else if reminder.is_due() {
            say(format_args!(
                "waiting for {left}; the run has {}{}",
                counts(status.status.tasks),
                why_none_runs(&status.status)
            ));
        }
        reminder.pause().await;
    }
    run.settle().await?;
    if tally.done < total {
        let bad = count(total - tally.done, "task");
        say(format_args!(
            "{bad} of {total} did not succeed; see `coaster results {dir} --format table`"
        ));
    }
    Ok(Exit::of(tally))
}

/// Moves those that follow `counted` from the queued to their states, up to the first that is
/// unfinished. Returns how many they are.
pub(super) async fn count_ends(
    run: &mut Run,
    ours: &Selection,
    counted: &mut u32,
    tally: &mut Tally,
) -> Result<u64> {
    let more;
    (*counted, more) = run.finished(ours, *counted).await?;
    tally.queued -= more.finished();
    tally.done += more.done;
    tally.failed += more.failed;
    tally.cancelled += more.cancelled;
    Ok(more.finished())
}
