//! A task's way out of a worker's hands: to its one result, or back into the backlog.

use std::time::Duration;

use coaster_protocol::{Exit, Killer, Outcome, TaskId, ToWorker, Trouble, WorkerId};
use rustc_hash::FxHashSet;

use super::prefetch::recall_unstarted;
use crate::model::{
    Action, Bytes, EndedAttempt, Problem, Record, Span, State, TaskResult, Ticket, count,
};
use crate::parts::{Attempt, AttemptState, Parts};

pub(super) const CUT_OFF: &str = "its worker ended under it";

/// Records the one result of a task that is neither in the backlog nor on a worker.
pub(super) fn settle(parts: &mut Parts, result: TaskResult) {
    let state = result.state;
    parts.lifecycle.count_results(state, 1);
    parts.effects.record(Record::Result(result));
    let failures = parts.lifecycle.failures();
    if state == State::Failed && parts.lifecycle.failure_limit() == Some(failures) {
        let failed = count(failures, "task");
        let reason = match parts.lifecycle.has_own_failure_limit() {
            true => Problem::new(format!("{failed} failed, which is --max-failures")),
            false => Problem::new(format!("the first {failed} all failed"))
                .remedy("mend the command, or allow more with --max-failures"),
        };
        drain(parts, reason);
    }
}

/// Makes the attempt's end its task's result.
pub(super) fn settle_as(
    parts: &mut Parts,
    state: State,
    error: Option<String>,
    attempt: &Attempt,
    last: (WorkerId, Outcome),
) {
    let (task, attempts) = (attempt.task(), attempt.id().number);
    settle(parts, TaskResult { task, state, error, attempts, last: Some(last) });
}

/// Starts no more tasks.
pub(crate) fn drain(parts: &mut Parts, reason: Problem) {
    let notice = format!("{}: no more tasks start", reason.what);
    if !parts.lifecycle.drain(reason) {
        return;
    }
    if parts.queued() > 0 && parts.under_way() > 0 {
        parts.effects.push(Action::Tell(notice));
    }
    parts.workers.ids_where(|_| true).into_iter().for_each(|id| recall_unstarted(parts, id));
    parts.effects.review_soon();
}

/// Stores an attempt that has ended, and queues its task for another.
pub(super) fn try_again(
    parts: &mut Parts,
    worker: WorkerId,
    attempt: Attempt,
    error: String,
    outcome: Option<Outcome>,
) {
    parts.effects.record(Record::Attempt(EndedAttempt {
        id: attempt.id(),
        worker,
        error,
        outcome,
    }));
    parts.effects.record(Record::Requeued(attempt.task(), attempt.waiting.task.history));
    requeue(parts, attempt);
}

fn requeue(parts: &mut Parts, attempt: Attempt) {
    if attempt.is_cancelled {
        settle(parts, TaskResult::cancelled(attempt.task(), attempt.id().number));
    } else {
        parts.backlog.put_back(attempt.waiting);
    }
}

/// Queues tasks again that never started on this worker. Their attempts' numbers are not spent.
pub(super) fn take_back(parts: &mut Parts, id: WorkerId, tasks: Vec<TaskId>) {
    // The last first, so that none seems to start in the place of another.
    for task in tasks.into_iter().rev() {
        let Some(mut attempt) = parts.release(id, task) else { continue };
        attempt.waiting.task.history.attempts -= 1;
        if let AttemptState::Running { is_start_stored: true } = attempt.state {
            parts.effects.record(Record::Started(id, attempt.id()));
        }
        requeue(parts, attempt);
    }
    parts.workers.request_dispatch(id);
}

/// One that is on a worker gets its result once the worker has answered.
pub(crate) fn cancel(parts: &mut Parts, tickets: Vec<Ticket>) {
    let mut elsewhere: FxHashSet<TaskId> = tickets.iter().map(|ticket| ticket.task).collect();
    for (worker, task) in parts.attempts.cancel(&mut elsewhere) {
        parts.effects.send(worker, ToWorker::Kill(task));
    }
    for ticket in tickets.into_iter().filter(|ticket| elsewhere.contains(&ticket.task)) {
        if let Some(attempts) = parts.backlog.withdraw(ticket) {
            settle(parts, TaskResult::cancelled(ticket.task, attempts));
        }
    }
}

pub(super) fn explain(outcome: &Outcome, timeout: Option<Duration>) -> String {
    match (&outcome.trouble, outcome.exit) {
        (Some(Trouble::Other(words) | Trouble::NoRoom(words)), _) => words.clone(),
        (Some(Trouble::CutOff), _) => CUT_OFF.to_owned(),
        (Some(Trouble::Requeued), _) => "it was requeued".to_owned(),
        (Some(Trouble::TimedOut), _) => {
            format!("timed out after {}", Span(timeout.unwrap_or(outcome.wall)))
        }
        (Some(Trouble::OutOfMemory(killer)), _) => {
            let by = match *killer {
                Killer::Limit(limit) => format!("beyond its memory_limit of {}", Bytes(limit)),
                Killer::Worker { granted } => {
                    format!("stopped to save the other tasks within the node's {}", Bytes(granted))
                }
                Killer::System => "killed by the kernel or the scheduler".to_owned(),
            };
            format!("out of memory at a peak of {}, {by}", Bytes(outcome.max_rss))
        }
        (_, Some(Exit::Code(126))) => "exit code 126 (command cannot be executed)".to_owned(),
        (_, Some(Exit::Code(127))) => "exit code 127 (command not found)".to_owned(),
        // This is how a shell reports a child that a signal killed.
        (_, Some(Exit::Code(code))) => match describe_signal(code - 128) {
            Some(signal) => format!("exit code {code} (a command was killed by {signal})"),
            None => format!("exit code {code}"),
        },
        (_, Some(Exit::Signal(number))) => match describe_signal(number) {
            Some(signal) => format!("killed by signal {number} ({signal})"),
            None => format!("killed by signal {number}"),
        },
        (_, None) => "it never started".to_owned(),
    }
}

fn describe_signal(number: i32) -> Option<String> {
    let name = signal_hook::low_level::signal_name(number)?;
    let cause = match name {
        "SIGKILL" => ", often for lack of memory",
        "SIGSEGV" => ", a segmentation fault",
        _ => "",
    };
    Some(format!("{name}{cause}"))
}
