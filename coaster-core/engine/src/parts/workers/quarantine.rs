//! Workers that get only one task now and then, as a trial.

use std::collections::BTreeSet;
use std::time::Duration;

use coaster_protocol::{TaskId, WorkerId};

use super::{Worker, Workers};
use crate::model::Time;

const DOUBTFUL_STREAK: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_mins(5);

pub(crate) struct Quarantine {
    pub(crate) next_trial: Time,
    pub(crate) trial: Option<TaskId>,
    /// A task has succeeded elsewhere since, and the user was told.
    pub(crate) is_confirmed: bool,
    pause: Duration,
}

impl Worker {
    /// Whether it may hold tasks ahead, and its tasks' success says something of other nodes.
    pub(crate) fn is_trusted(&self) -> bool {
        self.takes_tasks() && self.streak < DOUBTFUL_STREAK
    }
}

impl Workers {
    pub(crate) fn quarantined(&self) -> &BTreeSet<WorkerId> {
        &self.quarantined
    }

    pub(crate) fn lengthen_streak(&mut self, id: WorkerId) {
        self.worker(id).streak += 1;
    }

    pub(crate) fn quarantine(&mut self, id: WorkerId, now: Time) {
        let (pause, next_trial) = (FIRST_PAUSE, now + FIRST_PAUSE);
        self.worker(id).quarantine =
            Some(Quarantine { next_trial, trial: None, is_confirmed: false, pause });
        self.quarantined.insert(id);
    }

    pub(crate) fn begin_trial(&mut self, id: WorkerId, task: TaskId, now: Time) {
        if let Some(quarantine) = &mut self.worker(id).quarantine {
            quarantine.pause = (quarantine.pause * 2).min(LONGEST_PAUSE);
            quarantine.trial = Some(task);
            quarantine.next_trial = now + quarantine.pause;
        }
    }

    pub(crate) fn acquit(&mut self, id: WorkerId) {
        let worker = self.worker(id);
        worker.streak = 0;
        if worker.quarantine.take().is_some() {
            self.quarantined.remove(&id);
            self.request_dispatch(id);
        }
    }

    /// Returns the workers for which that is news.
    pub(crate) fn confirm_quarantines(&mut self) -> Vec<WorkerId> {
        let is_news = |id: &WorkerId| {
            let quarantine = self.all.get_mut(id).and_then(|worker| worker.quarantine.as_mut());
            quarantine.is_some_and(|it| !std::mem::replace(&mut it.is_confirmed, true))
        };
        self.quarantined.iter().copied().filter(is_news).collect()
    }
}
