//! All that leaves the engine: its actions, the steps that must wait until the store has caught
//! up, and the time at which it wants to be woken.

use std::collections::VecDeque;
use std::time::Duration;

use coaster_protocol::{PilotId, ToWorker, WorkerId};

use super::{Check, require};
use crate::model::{Action, Ending, Record, Time};

/// Sites are reviewed this often, and sooner when something happens to them.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) enum AfterCommit {
    Acknowledge(WorkerId, u64),
    Admit(WorkerId),
    Submit(PilotId),
    Exit(Ending),
}

#[derive(Default)]
pub(crate) struct Effects {
    now: Time,
    next_review: Time,
    actions: VecDeque<Action>,
    /// Each with the mark of the commit that it waits for.
    held: VecDeque<(u64, AfterCommit)>,
    /// Of the next commit.
    mark: u64,
    needs_commit: bool,
    is_urgent: bool,
}

impl Effects {
    pub(crate) fn new(now: Time) -> Effects {
        Effects { now, next_review: now, ..Effects::default() }
    }

    pub(crate) fn now(&self) -> Time {
        self.now
    }

    pub(crate) fn set_time(&mut self, now: Time) {
        self.now = now;
    }

    pub(crate) fn next_review(&self) -> Time {
        self.next_review
    }

    pub(crate) fn review_soon(&mut self) {
        self.review_by(self.now);
    }

    pub(crate) fn review_by(&mut self, time: Time) {
        self.next_review = self.next_review.min(time);
    }

    /// Whether a review is due. If so, the next is planned.
    pub(crate) fn begin_review(&mut self) -> bool {
        let is_due = self.now >= self.next_review;
        if is_due {
            self.next_review = self.now + REVIEW_INTERVAL;
        }
        is_due
    }

    #[inline]
    pub(crate) fn push(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    #[inline]
    pub(crate) fn send(&mut self, worker: WorkerId, message: ToWorker) {
        self.push(Action::Send(worker, message));
    }

    #[inline]
    pub(crate) fn record(&mut self, record: Record) {
        self.needs_commit = true;
        self.push(Action::Record(record));
    }

    pub(crate) fn after_commit(&mut self, step: AfterCommit) {
        self.needs_commit = true;
        self.is_urgent |= !matches!(step, AfterCommit::Acknowledge(..));
        self.held.push_back((self.mark, step));
    }

    /// Makes the coming commit urgent.
    pub(crate) fn hurry(&mut self) {
        self.needs_commit = true;
        self.is_urgent = true;
    }

    /// Asks for a commit of all that was recorded since the last one.
    pub(crate) fn seal(&mut self) {
        if std::mem::take(&mut self.needs_commit) {
            let is_urgent = std::mem::take(&mut self.is_urgent);
            self.push(Action::Commit { mark: self.mark, is_urgent });
            self.mark += 1;
        }
    }

    pub(crate) fn next_released(&mut self, committed: u64) -> Option<AfterCommit> {
        self.held.pop_front_if(|(mark, _)| *mark <= committed).map(|(_, step)| step)
    }

    pub(super) fn check(&self) -> Check {
        require!(!self.needs_commit, "something was recorded, and no commit asked for");
        let last = self.held.back();
        require!(last.is_none_or(|(mark, _)| *mark < self.mark), "{last:?} waits for no commit");
        require!(self.next_review <= self.now + REVIEW_INTERVAL, "the next review is too late");
        Ok(())
    }
}
