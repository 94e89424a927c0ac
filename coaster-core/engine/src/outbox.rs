//! Actions on their way out, and the steps that must wait until the store has caught up.

use std::collections::VecDeque;

use coaster_protocol::{PilotId, ToWorker, WorkerId};

use super::{Action, Ending, Record};

#[derive(Debug)]
pub(super) enum AfterCommit {
    Acknowledge(WorkerId, u64),
    Admit(WorkerId),
    Submit(PilotId),
    Exit(Ending),
}

#[derive(Default)]
pub(super) struct Outbox {
    pub(super) actions: VecDeque<Action>,
    held: VecDeque<(u64, AfterCommit)>,
    mark: u64,
    needs_commit: bool,
    is_urgent: bool,
}

impl Outbox {
    pub(super) fn push(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub(super) fn send(&mut self, worker: WorkerId, message: ToWorker) {
        self.push(Action::Send(worker, message));
    }

    pub(super) fn record(&mut self, record: Record) {
        self.needs_commit = true;
        self.push(Action::Record(record));
    }

    pub(super) fn after_commit(&mut self, step: AfterCommit) {
        self.needs_commit = true;
        self.is_urgent |= !matches!(step, AfterCommit::Acknowledge(..));
        self.held.push_back((self.mark, step));
    }

    /// Makes the coming commit urgent.
    pub(super) fn hurry(&mut self) {
        (self.needs_commit, self.is_urgent) = (true, true);
    }

    /// Asks for a commit of all that was recorded since the last one.
    pub(super) fn seal(&mut self) {
        if std::mem::take(&mut self.needs_commit) {
            let is_urgent = std::mem::take(&mut self.is_urgent);
            self.push(Action::Commit { mark: self.mark, is_urgent });
            self.mark += 1;
        }
    }

    pub(super) fn next_released(&mut self, committed: u64) -> Option<AfterCommit> {
        self.held.pop_front_if(|(mark, _)| *mark <= committed).map(|(_, step)| step)
    }
}
