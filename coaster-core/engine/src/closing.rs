//! The end of a run: draining, dismissing workers, and seeing every job out of the queue.

use std::time::Duration;

use coaster_protocol::KILL_GRACE;

use super::outbox::AfterCommit;
use super::pilots::Stage;
use super::{Action, Ending, Engine, Phase, Record, SiteId};
use crate::problem::Problem;
use crate::units::Time;

/// Enough for a worker to stop its tasks and report them.
const WORKER_LIMIT: Duration = KILL_GRACE.saturating_add(Duration::from_secs(2));

/// After this long, jobs that are still listed are named and left.
const CLOSING_LIMIT: Duration = Duration::from_secs(45);

pub(super) struct Closing {
    ending: Ending,
    since: Time,
    has_dismissed: bool,
}

impl Engine {
    pub(super) fn drain(&mut self, reason: Problem) {
        if !matches!(self.phase, Phase::Running) {
            return;
        }
        if self.tally.queued > 0 && self.tally.running > 0 {
            self.out
                .push(Action::Tell(format!("{}: finishing the running tasks only", reason.what)));
        }
        self.phase = Phase::Draining(reason);
        self.stocked.clone().into_iter().for_each(|id| self.recall_all(id));
        self.review_soon();
    }

    pub(super) fn close(&mut self, ending: Ending) {
        if matches!(self.phase, Phase::Running | Phase::Draining(_)) {
            self.phase = Phase::Closing(Closing { ending, since: self.now, has_dismissed: false });
            // Workers stay until their last results are acknowledged.
            self.out.hurry();
            self.review_soon();
        }
    }

    pub(super) fn leave(&mut self, reason: Problem) {
        if matches!(self.phase, Phase::Running | Phase::Draining(_)) {
            let has_pilots = !self.pilots.is_empty() || !self.workers.is_empty();
            self.exit(if has_pilots { Ending::Left(reason) } else { Ending::Stopped(reason) });
        }
    }

    fn exit(&mut self, ending: Ending) {
        self.phase = Phase::Exiting;
        self.out.record(Record::Ending(ending.clone()));
        self.out.after_commit(AfterCommit::Exit(ending));
    }

    /// Stops the run when tasks wait that no site is left to run.
    pub(super) fn stop_if_stranded(&mut self) {
        if !matches!(self.phase, Phase::Running)
            || self.tally.running + self.deliveries > 0
            || self.backlog.is_blind()
            || self.is_recovering()
        {
            return;
        }
        let is_hopeful = |id: SiteId| {
            let state = &self.sites[id.0];
            let has_pilots =
                self.pilots_of(id).any(|p| p.is_on_order() || p.stage == Stage::Working);
            let mut firsts = self.backlog.firsts();
            (state.stopped.is_none() || has_pilots)
                && firsts.any(|first| state.offer.is_none() || state.could_hold(id, &first.needs))
        };
        if self.backlog.heads.is_empty() || (0..self.sites.len()).map(SiteId).any(is_hopeful) {
            return;
        }
        let reasons = self.sites.iter().filter_map(|state| {
            Some(state.stopped.clone()?.at(format_args!("site {}", state.site.name)))
        });
        let reason = reasons.reduce(Problem::and);
        self.close(Ending::Stopped(
            reason.unwrap_or(Problem::new("no site can run the waiting tasks")),
        ));
    }

    pub(super) fn close_if_finished(&mut self) {
        let is_idle = self.tally.running + self.deliveries == 0
            && self.tasks_ahead == 0
            && !self.is_recovering();
        if is_idle && self.tally.queued == 0 && !self.is_input_open {
            self.close(Ending::Complete);
        }
        match &self.phase {
            Phase::Draining(reason) if is_idle => self.close(Ending::Stopped(reason.clone())),
            Phase::Closing(closing) => {
                let (ending, since) = (closing.ending.clone(), closing.since);
                if self.is_cleared(since) {
                    self.exit(ending);
                }
            }
            _ => {}
        }
        if let Some(ending) = self.store_failure.take_if(|_| matches!(self.phase, Phase::Exiting)) {
            self.out.push(Action::Exit(ending));
        }
    }

    /// Workers still hold every result that did not reach the disk, so they are left as they are.
    pub(super) fn store_failed(&mut self, problem: Problem) {
        let is_closing = matches!(self.phase, Phase::Closing(_));
        let has_pilots = !is_closing && (!self.pilots.is_empty() || !self.workers.is_empty());
        self.leave(problem.clone());
        self.store_failure =
            Some(if has_pilots { Ending::Left(problem) } else { Ending::Stopped(problem) });
    }

    /// Lets go of what a run that is ending does not need.
    pub(super) fn wind_down(&mut self) {
        let is_closing = matches!(self.phase, Phase::Closing(_));
        let spare = self.pilots.values().filter(|pilot| is_closing || pilot.running == 0);
        let spare: Vec<_> = spare.map(|pilot| pilot.record.id).collect();
        spare.into_iter().for_each(|id| self.release_pilot(id));
        let Phase::Closing(Closing { since, ref mut has_dismissed, .. }) = self.phase else {
            return;
        };
        let is_overdue = self.now >= since + WORKER_LIMIT;
        let is_due = !std::mem::replace(has_dismissed, true) || is_overdue;
        let workers: Vec<_> =
            if is_due { self.workers.keys().copied().collect() } else { Vec::new() };
        for id in workers {
            self.dismiss(id);
            if is_overdue {
                self.out.push(Action::Hangup(id));
                self.remove_worker(id);
            }
        }
        // Only a poll shows that a cancel worked. They come ever more slowly.
        for site in (0..self.sites.len()).map(SiteId) {
            let is_settled = self.pilots_of(site).all(|p| {
                matches!(p.stage, Stage::Gone | Stage::Doubtful | Stage::Unclear(..))
                    || p.record.job.is_none()
            });
            let state = &mut self.sites[site.0];
            let pause = state.last_poll.since(since).max(Duration::from_millis(100));
            let due = if state.last_poll < since { self.now } else { state.last_poll + pause };
            state.extra_polls = is_settled.then_some(due).into_iter().collect();
        }
    }

    fn is_cleared(&mut self, since: Time) -> bool {
        let is_busy = |state: &super::SiteState| {
            state.is_cancelling || state.submitter.is_busy() || !state.strays.is_empty()
        };
        if self.workers.is_empty() && self.pilots.is_empty() && !self.sites.iter().any(is_busy) {
            return true;
        }
        if self.now < since + CLOSING_LIMIT {
            return false;
        }
        for site in (0..self.sites.len()).map(SiteId) {
            let mut jobs: Vec<String> = self
                .pilots_of(site)
                .map(|pilot| {
                    pilot.record.job.clone().unwrap_or_else(|| self.job_name(pilot.record.first))
                })
                .collect();
            jobs.dedup();
            if !jobs.is_empty() {
                let jobs = jobs.join(" ");
                self.warn(
                    site,
                    format_args!(
                        "these jobs may still be in the queue; cancel them by hand: {jobs}"
                    ),
                );
            }
        }
        true
    }
}
