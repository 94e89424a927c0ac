//! Whether an attempt's end is its task's. A failure spends a retry. An end that is no fault that
//! the task is known to have spends none, but each kind is bounded, since it may be the cause after
//! all.

use std::rc::Rc;
use std::time::Duration;

use coaster_protocol::{AttemptId, HEARTBEAT, Outcome, TaskId, Trouble, WorkerId};

use super::mpi::lost_member;
use super::quarantine::judge_node;
use super::results::{CUT_OFF, explain, settle_as, try_again};
use crate::model::{Action, Copying, EndedAttempt, Record, Span, State, command_line};
use crate::parts::{Attempt, Departure, Parts, Waiting, Worker};

/// A task fails once so many workers have died under it.
const MAX_LOSSES: u32 = 4;

/// The same for pilots that were ended by a signal in a way that the task could have caused.
const MAX_SIGNALS: u32 = 6;

/// The worker reports an attempt's end.
pub(super) fn finished(parts: &mut Parts, worker: WorkerId, id: AttemptId, mut outcome: Outcome) {
    let Some(attempt) = parts.attempts.on(worker).find(id) else {
        return note_stray(parts, worker, id, outcome);
    };
    // A job's script may well go on after a step has lost its node, and succeed.
    let may_hide_loss =
        attempt.waiting.task.program.bundle.is_some() && !parts.lifecycle.is_recovering();
    // A kill that this core did not order was an earlier one's, for a reason that is lost.
    if outcome.trouble == Some(Trouble::CutOff)
        || (outcome.trouble == Some(Trouble::Killed) && !attempt.is_cancelled)
        || ((may_hide_loss || !outcome.succeeded()) && lost_member(parts, attempt).is_some())
    {
        return interrupted(parts, worker, id.task, Some(outcome));
    }
    let Some(attempt) = parts.release(worker, id.task) else { return };
    if let Some(Trouble::NoRoom(error)) = &outcome.trouble {
        return lacked_room(parts, worker, attempt, error.clone(), outcome);
    }
    if outcome.trouble == Some(Trouble::Requeued) {
        return try_again(parts, worker, attempt, explain(&outcome, None), Some(outcome));
    }
    parts.workers.note_result(worker, outcome.wall, parts.effects.now());
    judge_node(parts, worker, &attempt.waiting, &outcome);
    if outcome.succeeded() && !outcome.outputs.is_empty() {
        let copying = Copying {
            site: parts.workers[worker].site,
            worker,
            task: attempt.waiting.task.clone(),
        };
        parts.effects.push(Action::Deliver(copying, std::mem::take(&mut outcome.outputs)));
        parts.begin_delivery(worker, attempt, outcome);
    } else {
        conclude(parts, worker, attempt, outcome);
    }
}

/// A report of no attempt that counts is a repeat, or of one that an earlier core never stored.
fn note_stray(parts: &mut Parts, worker: WorkerId, id: AttemptId, outcome: Outcome) {
    let delivering = parts.attempts.on(worker).delivering.get(&id.task);
    if delivering.is_none_or(|attempt| attempt.id() != id) {
        let error = match outcome.succeeded() {
            true => "its task had gone on without it".to_owned(),
            false => explain(&outcome, None),
        };
        parts.effects.record(Record::Attempt(EndedAttempt {
            id,
            worker,
            error,
            outcome: Some(outcome),
        }));
    }
}

pub(crate) fn delivered(
    parts: &mut Parts,
    worker: WorkerId,
    task: TaskId,
    result: Result<(), String>,
) {
    let Some((attempt, outcome)) = parts.end_delivery(worker, task) else { return };
    parts.workers.request_dispatch(worker);
    let trouble = result.err().map(|why| Trouble::Other(format!("output {why}")));
    conclude(parts, worker, attempt, Outcome { trouble, ..outcome });
}

fn conclude(parts: &mut Parts, worker: WorkerId, mut attempt: Attempt, outcome: Outcome) {
    let task = &mut attempt.waiting.task;
    let (state, error) = if outcome.succeeded() {
        parts.backlog.note_time(task.queue, outcome.wall);
        (State::Done, None)
    } else if attempt.is_cancelled {
        (State::Cancelled, None)
    } else {
        let error = explain(&outcome, task.requirements.timeout);
        if task.history.failures < task.requirements.retries.unwrap_or(0) {
            task.history.failures += 1;
            return try_again(parts, worker, attempt, error, Some(outcome));
        }
        (State::Failed, Some(error))
    };
    settle_as(parts, state, error, &attempt, (worker, outcome));
}

/// The worker ended under the task, with a last word on it or without.
pub(super) fn interrupted(parts: &mut Parts, id: WorkerId, task: TaskId, outcome: Option<Outcome>) {
    let Some(mut attempt) = parts.release(id, task) else { return };
    let worker = &parts.workers[id];
    let ran = outcome.as_ref().map_or(parts.now().since(attempt.since), |outcome| outcome.wall);
    let departure = lost_member(parts, &attempt);
    let may_have_run = outcome.as_ref().is_none_or(|outcome| outcome.exit.is_some());
    let error = if attempt.waiting.task.requirements.runs_once && may_have_run {
        let cure = if worker.is_at_deadline(parts.now()) { "; raise pilot_time" } else { "" };
        parts.lifecycle.is_open().then(|| format!("{CUT_OFF}, and it may not be run again{cure}"))
    } else if worker.is_at_deadline(parts.now()) || departure == Some(Departure::AtDeadline) {
        // Out of our hearing, the task may have ended long before its worker did.
        let is_seen = outcome.is_some() || worker.is_at_deadline(worker.last_heard() + HEARTBEAT);
        is_seen.then(|| outlasted(parts, worker, &mut attempt, ran)).flatten()
    } else if !parts.lifecycle.is_running() {
        None
    } else if worker.is_doomed {
        signalled(worker, &mut attempt.waiting, ran)
    } else {
        (outcome.is_none() || departure.is_some())
            .then(|| lost(worker, &mut attempt.waiting))
            .flatten()
    };
    let outcome =
        outcome.unwrap_or(Outcome { started: attempt.since.0, wall: ran, ..Outcome::default() });
    if error.is_some() && !attempt.is_cancelled {
        settle_as(parts, State::Failed, error, &attempt, (id, outcome));
    } else {
        let error = if departure.is_some() { "one of its nodes ended under it" } else { CUT_OFF };
        try_again(parts, id, attempt, error.to_owned(), Some(outcome));
    }
}

/// The worker has gone with the outputs. No retry is spent, but they may never fit into a pilot.
pub(super) fn undelivered(parts: &mut Parts, worker: WorkerId, task: TaskId) {
    let Some((mut attempt, outcome)) = parts.end_delivery(worker, task) else { return };
    let losses = &mut attempt.waiting.task.history.losses;
    *losses += u32::from(parts.lifecycle.is_running());
    if *losses >= MAX_LOSSES && !attempt.is_cancelled {
        let error = format!(
            "{MAX_LOSSES} workers ended under it, the last before its outputs were back; raise pilot_time"
        );
        settle_as(parts, State::Failed, Some(error), &attempt, (worker, outcome));
    } else {
        let error = "its worker ended before its outputs were back".to_owned();
        try_again(parts, worker, attempt, error, Some(outcome));
    }
}

/// The task's inputs did not fit the node's disk. It fails only when no other could take it.
fn lacked_room(
    parts: &mut Parts,
    id: WorkerId,
    mut attempt: Attempt,
    error: String,
    outcome: Outcome,
) {
    let worker = &parts.workers[id];
    let mishaps = attempt.waiting.mishaps.get_or_insert_default();
    mishaps.full_nodes.push((worker.site, worker.record.node.clone()));
    mishaps.no_room.clone_from(&error);
    try_again(parts, id, attempt, error, Some(outcome));
    parts.effects.review_soon();
}

/// Like `lost` and `signalled`, it returns the error if the task is to fail.
fn outlasted(
    parts: &Parts,
    worker: &Worker,
    attempt: &mut Attempt,
    ran: Duration,
) -> Option<String> {
    let needs = Rc::make_mut(&mut attempt.waiting.needs);
    let usable =
        parts.sites.iter().filter(|state| state.stopped.is_none() && state.could_hold(needs));
    let limits = usable.map(|state| state.capacity.as_ref().and_then(|it| it.pilot_time));
    let longest = limits.map(|limit| limit.unwrap_or(Duration::MAX)).max();
    let longest = longest.unwrap_or(Duration::MAX);
    // It needs more than it had, which after a slow `setup` is far more than it ran for.
    // Doubling finds out in few pilots how much.
    let had = worker.walltime.filter(|_| attempt.had_whole_pilot).unwrap_or(ran).max(ran);
    needs.time = needs.time.max(Some((had * 2).min(longest)));
    (attempt.had_whole_pilot && worker.walltime >= Some(longest)).then(|| {
        format!(
            "still running after {}, the whole of the longest pilot; raise pilot_time (now {})",
            Span(ran),
            Span(longest)
        )
    })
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
