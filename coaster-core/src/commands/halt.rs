//! `--halt`, in GNU parallel's words. It watches the counts as any client could.

use std::num::NonZeroU64;
use std::str::FromStr;
use std::sync::Arc;

use coaster_engine::problem::Problem;
use coaster_engine::text::count;
use coaster_engine::{Ending, Tally};
use coaster_service::api::Snapshot;
use coaster_service::driver::Handle;
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Halt {
    Never,
    /// Running tasks are stopped if it `is_at_once`, and else they finish.
    When {
        outcome: Outcome,
        limit: Limit,
        is_at_once: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    Failed,
    Succeeded,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Limit {
    Tasks(NonZeroU64),
    Percent(f64),
}

impl FromStr for Halt {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Halt, &'static str> {
        let parse = |text: &str| {
            let (when, (outcome, limit)) = text
                .split_once(',')
                .and_then(|(when, condition)| Some((when, condition.split_once('=')?)))?;
            let is_at_once = ["soon", "now"].iter().position(|it| *it == when)? == 1;
            let outcome = match outcome {
                "fail" => Outcome::Failed,
                "success" => Outcome::Succeeded,
                "done" => Outcome::Ended,
                _ => return None,
            };
            let limit = match limit.strip_suffix('%') {
                Some(part) => {
                    Limit::Percent(part.parse().ok().filter(|&it| 0.0 < it && it <= 100.0)?)
                }
                None => Limit::Tasks(limit.parse().ok()?),
            };
            Some(Halt::When { outcome, limit, is_at_once })
        };
        let halt = match text {
            "never" | "0" => Some(Halt::Never),
            "1" => parse("soon,fail=1"),
            "2" => parse("now,fail=1"),
            _ => parse(text),
        };
        halt.ok_or("write soon or now, a comma, and fail=N, success=N or done=N, as in now,fail=1; N may be a percentage")
    }
}

impl Halt {
    /// What the engine itself stops at. Its own guess at a hopeless run gives way to the user's word.
    pub(super) fn max_failures(self) -> NonZeroU64 {
        match self {
            Halt::When { outcome: Outcome::Failed, limit: Limit::Tasks(most), .. } => most,
            _ => NonZeroU64::MAX,
        }
    }

    pub(super) fn needs_total(self) -> bool {
        matches!(self, Halt::When { limit: Limit::Percent(_), .. })
    }

    /// Why the run is to end, if it is. Tasks that ended `before` this core do not count.
    fn reason(self, before: Tally, now: Tally) -> Option<Problem> {
        let Halt::When { outcome, limit, .. } = self else { return None };
        let (failed, done) =
            (now.failed.saturating_sub(before.failed), now.done.saturating_sub(before.done));
        let (tasks, verb) = match outcome {
            Outcome::Failed => (failed, "failed"),
            Outcome::Succeeded => (done, "succeeded"),
            Outcome::Ended => (failed + done, "ended"),
        };
        let least = match limit {
            Limit::Tasks(least) => least.get(),
            Limit::Percent(part) => (now.total() as f64 * part / 100.0).ceil().max(1.0) as u64,
        };
        (tasks >= least)
            .then(|| Problem::new(format!("{} {verb}, the limit of --halt", count(least, "task"))))
    }
}

/// A [`Halt`] for one core.
#[derive(Clone, Copy)]
pub(super) struct Watch {
    halt: Halt,
    before: Tally,
}

impl Watch {
    /// Apart from the reporter, so that a slow reader of the output does not delay it.
    pub(super) fn start(
        halt: Halt,
        mut snapshots: watch::Receiver<Arc<Snapshot>>,
        core: Handle,
    ) -> Watch {
        let before = snapshots.borrow().status.tasks;
        let Halt::When { is_at_once, .. } = halt else { return Watch { halt, before } };
        tokio::task::spawn_local(async move {
            while snapshots.changed().await.is_ok() {
                let tasks = snapshots.borrow_and_update().status.tasks;
                let Some(reason) = halt.reason(before, tasks) else { continue };
                return match is_at_once {
                    true => core.end(Ending::Stopped(reason)).await,
                    false => core.drain(reason).await,
                };
            }
        });
        Watch { halt, before }
    }

    /// Whether the run has found the successes that it was looking for, and nothing else ended it.
    pub(super) fn has_succeeded(self, ending: &Ending, tasks: Tally) -> bool {
        let reason = self.halt.reason(self.before, tasks);
        matches!(self.halt, Halt::When { outcome: Outcome::Succeeded, .. })
            && reason
                .is_some_and(|it| *ending == Ending::Complete || *ending == Ending::Stopped(it))
    }
}
