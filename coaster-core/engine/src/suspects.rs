//! A node on which every task fails at once would eat the queue. It is set aside, and tried with
//! one task now and then, since the tasks may have been to blame.

use std::time::Duration;

use coaster_protocol::{Outcome, TaskId, Trouble, WorkerId};

use super::Engine;
use super::backlog::Waiting;
use super::workers::Worker;
use crate::units::Time;

/// A failure within this time of its start came at once.
const AT_ONCE: Duration = Duration::from_secs(2);
/// After so many of them in a row a worker gets no tasks ahead, and after so many it is set aside.
pub(super) const DOUBTFUL_STREAK: u32 = 3;
const STREAK: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_mins(5);

pub(super) struct Aside {
    pub(super) until: Time,
    pause: Duration,
    trial: Option<TaskId>,
    /// A task has succeeded elsewhere since, and the user was told.
    is_confirmed: bool,
}

impl Aside {
    pub(super) fn begin_trial(&mut self, task: TaskId, now: Time) {
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        (self.trial, self.until) = (Some(task), now + self.pause);
    }
}

impl Worker {
    fn vouches_for_tasks_on(&self, other: &Worker) -> bool {
        self.takes_tasks() && self.streak < DOUBTFUL_STREAK && self.record.node != other.record.node
    }
}

impl Engine {
    pub(super) fn judge_node(&mut self, id: WorkerId, task: &Waiting, outcome: &Outcome) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        let was_stopped = matches!(outcome.trouble, Some(Trouble::Killed | Trouble::TimedOut));
        if outcome.succeeded() || outcome.wall >= AT_ONCE {
            self.acquit(id);
            if outcome.succeeded() {
                self.confirm_suspects();
            }
        } else if !was_stopped {
            worker.streak += 1;
            let worker = &self.workers[&id];
            let is_alternative =
                |other: &Worker| other.vouches_for_tasks_on(worker) && self.suits(other, task);
            if worker.streak.is_multiple_of(STREAK)
                && worker.aside.is_none()
                && self.workers.values().any(is_alternative)
            {
                self.set_aside(id);
            }
        }
    }

    fn set_aside(&mut self, id: WorkerId) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        let pause = Duration::from_secs(1);
        worker.aside =
            Some(Aside { until: self.now + pause, pause, trial: None, is_confirmed: false });
        self.suspects.insert(id);
        self.recall_all(id);
    }

    fn acquit(&mut self, id: WorkerId) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        worker.streak = 0;
        if worker.aside.take().is_some() {
            self.suspects.remove(&id);
            self.stirred.push(id);
        }
    }

    fn confirm_suspects(&mut self) {
        let mut news = Vec::new();
        for id in &self.suspects {
            if let Some(Worker { aside: Some(aside), site, record, .. }) = self.workers.get_mut(id)
                && !std::mem::replace(&mut aside.is_confirmed, true)
            {
                news.push((*site, record.node.clone()));
            }
        }
        for (site, node) in news {
            self.warn(site, format_args!(
                "{node} is set aside until a task works there, since {STREAK} in a row failed at once\n  \
                 help: resuming the run with --failed runs them again"
            ));
        }
    }

    pub(super) fn review_suspects(&mut self) {
        for id in self.suspects.clone() {
            let worker = &self.workers[&id];
            let Some(aside) = &worker.aside else { continue };
            let trial = aside.trial.and_then(|task| worker.running.get(&task));
            let fails_everywhere =
                || !self.workers.values().any(|other| other.vouches_for_tasks_on(worker));
            if trial.is_some_and(|held| self.now >= held.since + AT_ONCE)
                || (!aside.is_confirmed && fails_everywhere())
            {
                self.acquit(id);
            } else if self.now >= aside.until {
                self.stirred.push(id);
            }
        }
    }
}
