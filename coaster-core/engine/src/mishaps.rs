//! Attempts that end through no fault that the task is known to have. They spend no retry, but each
//! kind is bounded, since the task may be the cause after all.

use std::time::Duration;

use coaster_protocol::{Outcome, PilotId, TaskId, WorkerId};

use super::backlog::Waiting;
use super::workers::{Held, Worker};
use super::{Engine, Record, SiteId, State};
use crate::text::command_line;
use crate::units::{Span, Time};

/// A task runs alone once so many workers have died under it, and fails at so many.
const SUSPICIOUS_LOSSES: u32 = 2;
pub(super) const MAX_LOSSES: u32 = 4;

/// The same for pilots that were ended by a signal in a way that the task could have caused.
const SUSPICIOUS_SIGNALS: u32 = 4;
const MAX_SIGNALS: u32 = 6;

/// A worker that leaves this near its deadline has reached it.
const DEADLINE_SLACK: Duration = Duration::from_secs(2);

/// What this core has seen befall a task, beyond what is stored.
#[derive(Debug, Default)]
pub(super) struct Mishaps {
    /// The last pilot that counted against it. None counts twice.
    pilot: Option<PilotId>,
    signals: u32,
    /// How long it had run when the last signal came.
    signalled_after: Duration,
    /// The nodes whose disks did not hold its inputs, and the last one's error.
    full_nodes: Vec<(SiteId, String)>,
    no_room: String,
}

impl Waiting {
    /// So that the next death of its worker can be laid to it.
    pub(super) fn runs_alone(&self) -> bool {
        self.task.history.losses >= SUSPICIOUS_LOSSES
            || self.mishaps.as_ref().is_some_and(|mishaps| mishaps.signals >= SUSPICIOUS_SIGNALS)
    }

    pub(super) fn has_lacked_room(&self) -> bool {
        self.mishaps.as_ref().is_some_and(|mishaps| !mishaps.full_nodes.is_empty())
    }

    pub(super) fn has_lacked_room_at(&self, site: SiteId) -> bool {
        self.mishaps.iter().flat_map(|mishaps| &mishaps.full_nodes).any(|full| full.0 == site)
    }

    pub(super) fn lacked_room_on(&self, worker: &Worker) -> Option<&str> {
        let mishaps = self.mishaps.as_ref()?;
        let is_it =
            |(site, node): &(SiteId, String)| *site == worker.site && *node == worker.record.node;
        mishaps.full_nodes.iter().any(is_it).then_some(&mishaps.no_room)
    }
}

impl Worker {
    pub(super) fn is_at_deadline(&self, now: Time) -> bool {
        self.deadline.is_some_and(|deadline| now + DEADLINE_SLACK >= deadline)
    }
}

impl Engine {
    /// The worker ended under the task, with a last word on it or without.
    pub(super) fn interrupted(&mut self, id: WorkerId, task: TaskId, outcome: Option<Outcome>) {
        let Some(mut held) = self.release(id, task) else { return };
        let worker = &self.workers[&id];
        let ran = outcome.as_ref().map_or(self.now.since(held.since), |outcome| outcome.wall);
        let error = if worker.is_at_deadline(self.now) {
            self.outlasted(worker, &mut held, ran)
        } else if !self.is_running() {
            None
        } else if worker.is_doomed {
            signalled(worker, &mut held.waiting, ran)
        } else {
            outcome.is_none().then(|| lost(worker, &mut held.waiting)).flatten()
        };
        let history = held.waiting.task.history;
        if error.is_some() && !held.is_cancelled {
            let unheard = Outcome { started: held.since.0, wall: ran, ..Outcome::default() };
            let last = Some((id, outcome.unwrap_or(unheard)));
            return self.settle(task, State::Failed, error, history.attempts, last);
        }
        self.out.record(Record::Requeued(task, history));
        self.requeue(held);
    }

    /// Like `lost` and `signalled`, it returns the error if the task is to fail.
    fn outlasted(&self, worker: &Worker, held: &mut Held, ran: Duration) -> Option<String> {
        let needs = &mut held.waiting.needs;
        let sites = self.sites.iter().enumerate();
        let usable = sites.filter(|(i, s)| s.stopped.is_none() && s.could_hold(SiteId(*i), needs));
        let limits = usable.map(|(_, s)| s.offer.as_ref().and_then(|offer| offer.pilot_time));
        let longest = limits.map(|limit| limit.unwrap_or(Duration::MAX)).max();
        let longest = longest.unwrap_or(Duration::MAX);
        // It needs more than it had, which after a slow `setup` is far more than it ran for.
        // Doubling finds out in few pilots how much.
        let had = worker.walltime.filter(|_| held.had_whole_pilot).unwrap_or(ran).max(ran);
        needs.time = needs.time.max(Some((had * 2).min(longest)));
        (held.had_whole_pilot && worker.walltime >= Some(longest)).then(|| {
            format!(
                "still running after {}, the whole of the longest pilot; raise pilot_time (now {})",
                Span(ran),
                Span(longest)
            )
        })
    }

    /// The task's inputs did not fit the node's disk. It fails only when no other could take it.
    pub(super) fn lacked_room(&mut self, id: WorkerId, mut held: Held, error: String) {
        let worker = &self.workers[&id];
        let mishaps = held.waiting.mishaps.get_or_insert_default();
        mishaps.full_nodes.push((worker.site, worker.record.node.clone()));
        mishaps.no_room = error;
        self.out.record(Record::Requeued(held.waiting.task.id, held.waiting.task.history));
        self.requeue(held);
        self.review_soon();
    }

    /// The error of a task for whose inputs no node is left to try.
    pub(super) fn has_room_nowhere(&self, waiting: &Waiting) -> Option<String> {
        let mishaps = waiting.mishaps.as_ref().filter(|_| waiting.has_lacked_room())?;
        let may_bring_more = |site: SiteId| {
            let state = &self.sites[site.0];
            let is_untried = state.stopped.is_none() && !waiting.has_lacked_room_at(site);
            state.could_hold(site, &waiting.needs)
                && (is_untried || self.pilots_of(site).any(|pilot| self.nodes_to_come(pilot) > 0))
        };
        let has_hope = self.workers.values().any(|worker| self.suits(worker, waiting))
            || (0..self.sites.len()).map(SiteId).any(may_bring_more);
        let nodes = Vec::from_iter(mishaps.full_nodes.iter().map(|(_, node)| node.as_str()));
        (!has_hope).then(|| format!("{} (tried on {})", mishaps.no_room, nodes.join(", ")))
    }
}

/// Whether this is the first that the worker's pilot has done to the task.
fn is_news(worker: &Worker, waiting: &mut Waiting) -> bool {
    let last = &mut waiting.mishaps.get_or_insert_default().pilot;
    std::mem::replace(last, worker.record.pilot)
        .is_none_or(|last| Some(last) != worker.record.pilot)
}

fn lost(worker: &Worker, waiting: &mut Waiting) -> Option<String> {
    waiting.task.history.losses += u32::from(is_news(worker, waiting));
    (waiting.task.history.losses >= MAX_LOSSES).then(|| {
        let node = &worker.record.node;
        let cause = cancels_jobs(waiting).unwrap_or_else(|| {
            "it may be exhausting the node's memory, or ending its own job".to_owned()
        });
        format!("{MAX_LOSSES} workers died while running it, the last on {node}, where it ran alone; {cause}")
    })
}

/// Preemption comes at any time. A task that ends its own job does so early, or always as late.
fn signalled(worker: &Worker, waiting: &mut Waiting, ran: Duration) -> Option<String> {
    let (is_news, cause) = (is_news(worker, waiting), cancels_jobs(waiting));
    let mishaps = waiting.mishaps.get_or_insert_default();
    let before = std::mem::replace(&mut mishaps.signalled_after, ran);
    if is_news && (ran.as_secs() < 60 || ran.abs_diff(before) < ran / 10) {
        mishaps.signals += if cause.is_some() { 2 } else { 1 };
    }
    (mishaps.signals >= MAX_SIGNALS).then(|| {
        let cause = cause.unwrap_or_else(|| {
            "it may cancel its own job, with scancel or qdel, or signal its worker".to_owned()
        });
        format!("its pilot was cancelled each time it ran, the last time with it alone; {cause}")
    })
}

fn cancels_jobs(waiting: &Waiting) -> Option<String> {
    let line = command_line(&waiting.task.program.command);
    let name = ["scancel", "qdel", "bkill"].into_iter().find(|name| line.contains(name))?;
    Some(format!(
        "it calls {name}, and its job is the pilot that runs other tasks too: use `exit 1`"
    ))
}
