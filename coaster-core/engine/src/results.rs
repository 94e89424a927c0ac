//! What becomes of a task when an attempt ends: a result, a retry, or a free second start.

use std::time::Duration;

use coaster_protocol::{Exit, Outcome, TaskId, ToWorker, Trouble, WorkerId};
use rustc_hash::FxHashMap;

use super::workers::Held;
use super::{Engine, Record, State, TaskResult};
use crate::problem::Problem;
use crate::task::ShapeId;
use crate::text::count;
use crate::units::Span;

/// Without `--max-failures`, a run stops if it begins with this many failures and no success.
const HOPELESS: u64 = 100;

impl Engine {
    pub(super) fn finished(&mut self, id: WorkerId, task: TaskId, outcome: Outcome) {
        // A kill that this core did not order was an earlier one's, for a reason that is lost.
        let is_ours = || {
            self.workers[&id].held().any(|held| held.waiting.task.id == task && held.is_cancelled)
        };
        if outcome.trouble == Some(Trouble::CutOff)
            || (outcome.trouble == Some(Trouble::Killed) && !is_ours())
        {
            return self.interrupted(id, task, Some(outcome));
        }
        let Some(held) = self.release(id, task) else { return };
        if let Some(Trouble::NoRoom(error)) = outcome.trouble {
            return self.lacked_room(id, held, error);
        }
        if let Some(worker) = self.workers.get_mut(&id) {
            worker.pace =
                Some(worker.pace.map_or(outcome.wall, |pace| (pace * 7 + outcome.wall) / 8));
            worker.last_result = self.now;
        }
        self.judge_node(id, &held.waiting, &outcome);
        if outcome.succeeded() && !outcome.outputs.is_empty() {
            self.deliver(id, held, outcome);
        } else {
            self.conclude(id, held, outcome);
        }
    }

    pub(super) fn conclude(&mut self, id: WorkerId, mut held: Held, outcome: Outcome) {
        let (task, spec) = (held.waiting.task.id, &mut held.waiting.task);
        let (state, error) = if outcome.succeeded() {
            self.backlog.note_time(spec.shape, outcome.wall);
            (State::Done, None)
        } else if held.is_cancelled {
            (State::Cancelled, None)
        } else if spec.history.failures < spec.wants.retries.unwrap_or(0) {
            spec.history.failures += 1;
            self.out.record(Record::Requeued(task, spec.history));
            return self.requeue(held);
        } else {
            (State::Failed, Some(explain(&outcome, spec.wants.timeout)))
        };
        self.settle(task, state, error, spec.history.attempts, Some((id, outcome)));
    }

    pub(super) fn requeue(&mut self, held: Held) {
        if held.is_cancelled {
            let task = held.waiting.task;
            self.settle(task.id, State::Cancelled, None, task.history.attempts, None);
        } else {
            self.backlog.put_back(held.waiting);
        }
    }

    /// Records a queued task's one result.
    pub(super) fn settle(
        &mut self,
        task: TaskId,
        state: State,
        error: Option<String>,
        attempts: u32,
        last: Option<(WorkerId, Outcome)>,
    ) {
        self.tally.queued -= 1;
        *self.tally.of(state) += 1;
        self.out.record(Record::Result(TaskResult { task, state, error, attempts, last }));
        if state == State::Failed
            && self.failure_limit() == Some(self.tally.failed - self.failed_before)
        {
            let failed = count(self.tally.failed - self.failed_before, "task");
            self.drain(match self.config.max_failures {
                Some(_) => Problem::new(format!("{failed} failed, which is --max-failures")),
                None => Problem::new(format!("the first {failed} all failed"))
                    .remedy("mend the command, or allow more with --max-failures"),
            });
        }
    }

    fn failure_limit(&self) -> Option<u64> {
        self.config.max_failures.or((self.tally.done == 0).then_some(HOPELESS))
    }

    /// Whether one more task ahead could not overshoot the limit on failures.
    pub(super) fn may_risk_another(&self) -> bool {
        let at_risk =
            self.tally.failed - self.failed_before + self.tally.running + self.tasks_ahead as u64;
        self.failure_limit().is_none_or(|limit| at_risk < limit)
    }

    pub(super) fn cancel_tasks(&mut self, tasks: Vec<(TaskId, ShapeId)>) {
        let mut wanted: FxHashMap<TaskId, ShapeId> = tasks.iter().copied().collect();
        for (&id, worker) in &mut self.workers {
            for held in worker.ahead.iter_mut().chain(worker.running.values_mut()) {
                if wanted.remove(&held.waiting.task.id).is_some() {
                    held.is_cancelled = true;
                    self.out.send(id, ToWorker::Kill(held.waiting.task.id));
                }
            }
        }
        for (task, shape) in tasks.into_iter().filter(|(task, _)| wanted.contains_key(task)) {
            if let Some(attempts) = self.backlog.withdraw(task, shape) {
                self.settle(task, State::Cancelled, None, attempts, None);
            }
        }
    }
}

fn explain(outcome: &Outcome, timeout: Option<Duration>) -> String {
    match (&outcome.trouble, outcome.exit) {
        (Some(Trouble::Other(words)), _) => words.clone(),
        (Some(Trouble::TimedOut), _) => {
            format!("timed out after {}", Span(timeout.unwrap_or(outcome.wall)))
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
