//! Following pilots in a scheduler's queue and in their logs, and getting them out of the queue.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use coaster_protocol::PilotId;
use rustc_hash::FxHashMap;

use super::{Pilot, Sites, Stage};
use crate::model::{Action, JobRef, JobState, Listing, Poll, Problem, SiteId, Time, Trace};
use crate::parts::effects::Effects;

/// Polls soon after a burst of submissions find a bad request without waiting a whole interval.
const EARLY_POLLS: [u64; 3] = [2, 10, 30];

const LOOK_UP_INTERVAL: Duration = Duration::from_secs(1);

/// A cancelled job may be listed as running for this long before it is cancelled again.
const CANCEL_PATIENCE: Duration = Duration::from_secs(5);

/// A reason may be stale for a moment after what caused it has passed.
const DOUBT: Duration = Duration::from_secs(7);

/// A job that was stopped shows as held or evicted after the first, and its cancellation waits for
/// that no longer than the second.
const HALT_LAG: Duration = Duration::from_secs(1);
const REASON_PATIENCE: Duration = Duration::from_secs(3);

const INSPECTION_INTERVAL: Duration = Duration::from_millis(900);

#[derive(Default)]
pub(super) struct Watch {
    last_poll: Time,
    extra_polls: VecDeque<Time>,
    is_polling: bool,
    is_inspecting: bool,
    next_inspection: Time,
    is_cancelling: bool,
    /// Jobs with our name that no pilot answers for.
    strays: BTreeSet<JobRef>,
}

impl Watch {
    pub(super) fn begin(&mut self, now: Time) {
        if self.last_poll == Time::default() {
            self.last_poll = now;
        }
        self.poll_early(now);
    }

    pub(super) fn poll_early(&mut self, now: Time) {
        self.extra_polls = EARLY_POLLS.map(|seconds| now + Duration::from_secs(seconds)).into();
    }

    pub(super) fn poll_first_at(&mut self, time: Time) {
        self.extra_polls.push_front(time);
    }

    pub(super) fn poll_only_at(&mut self, time: Option<Time>) {
        self.extra_polls = time.into_iter().collect();
    }
}

/// What a poll suggests of a pilot that has workers.
pub(crate) enum Sign {
    Ended,
    /// Its job is still to be cancelled.
    Halted,
}

/// A poll's rows, to look pilots up in.
pub(crate) struct Listings<'a> {
    by_name: FxHashMap<&'a str, &'a str>,
    by_id: FxHashMap<(&'a str, Option<u32>), &'a JobState>,
}

impl Listings<'_> {
    pub(crate) fn new(rows: &[Listing]) -> Listings<'_> {
        Listings {
            by_name: rows.iter().map(|row| (&*row.name, &*row.id.job)).collect(),
            by_id: rows.iter().map(|row| ((&*row.id.job, row.id.element), &row.state)).collect(),
        }
    }

    fn state_of(&self, Pilot { record, .. }: &Pilot) -> JobState {
        let listed =
            |job| self.by_id.get(&(job, record.element)).or_else(|| self.by_id.get(&(job, None)));
        record.job.as_deref().and_then(listed).map_or(JobState::Ended, |&state| state.clone())
    }
}

impl Sites {
    /// Asks for news of the site's pilots, where it is due.
    pub(crate) fn watch(&mut self, site: SiteId, effects: &mut Effects) {
        let worth_a_look = self.pilot_ids(site, |pilot| match pilot.stage {
            Stage::Queued | Stage::Starting | Stage::Vanished => true,
            Stage::Working => pilot.has_broken_link,
            _ => false,
        });
        let has_jobs = self.pilots_of(site).any(Pilot::may_be_listed);
        let (now, interval) = (effects.now(), self[site].site.poll_interval.0);
        let watch = &mut self.all[site.0].watch;
        if !worth_a_look.is_empty() && !watch.is_inspecting && now >= watch.next_inspection {
            watch.is_inspecting = true;
            watch.next_inspection = now + INSPECTION_INTERVAL;
            effects.push(Action::Inspect(site, worth_a_look));
        }
        if !has_jobs || watch.is_polling {
            return;
        }
        let regular = watch.last_poll + interval;
        let due = watch.extra_polls.front().map_or(regular, |&extra| extra.min(regular));
        if now < due {
            return effects.review_by(due);
        }
        watch.extra_polls.retain(|&time| time > now);
        watch.last_poll = now;
        watch.is_polling = true;
        let mut jobs: Vec<_> = self.pilots_of(site).filter_map(|p| p.record.job.clone()).collect();
        jobs.dedup();
        let wants_names = self.pilots_of(site).any(|p| p.record.job.is_none() && p.may_be_listed());
        effects
            .push(Action::Poll(site, Poll { jobs, wants_names, prefix: self.job_prefix.clone() }));
    }

    pub(crate) fn inspection_returned(&mut self, site: SiteId) {
        self.all[site.0].watch.is_inspecting = false;
    }

    /// Returns whether the pilot seems to be over.
    pub(crate) fn traced(
        &mut self,
        Trace { pilot: id, exit_code, ran, log }: Trace,
        effects: &mut Effects,
    ) -> bool {
        let Some(pilot) = self.pilots.get_mut(&id) else { return false };
        pilot.began = match ran {
            Some(ran) => Some(Time(effects.now().0.saturating_sub(ran))),
            None => pilot.began.or((!log.is_empty()).then_some(pilot.last_waiting)),
        };
        if exit_code.is_none() && pilot.stage != Stage::Vanished {
            return false;
        }
        // The list that lacked it may have been stale.
        self.all[pilot.site.0].watch.strays.extend(pilot.job_ref().filter(|_| exit_code.is_none()));
        if pilot.is_on_order() {
            let how = exit_code
                .map_or("left the queue".to_owned(), |code| format!("exited with code {code}"));
            let what = format!("pilot {id} {how} before a worker connected");
            let problem = match log.trim_end() {
                "" => Problem::new(format!("{what}, and wrote nothing"))
                    .remedy(&self.all[pilot.site.0].site.customs.silent_end_cure),
                log => {
                    Problem::new(format!("{what}. It wrote:\n    {}", log.replace('\n', "\n    ")))
                }
            };
            self.pilot_failed(id, problem, effects);
        }
        true
    }

    pub(crate) fn poll_returned(
        &mut self,
        site: SiteId,
        error: Option<&String>,
        effects: &mut Effects,
    ) {
        let state = &mut self.all[site.0];
        state.watch.is_polling = false;
        let words = error.map(|error| format!("the scheduler does not answer: {error}"));
        if words.is_some() && state.link_down.is_some() {
            return;
        }
        if let Some(words) = words.as_ref().filter(|_| words != state.scheduler_says) {
            state.warn(words, effects);
        }
        state.scheduler_says = words;
    }

    /// For a worker that has gone, where its job may have been held or evicted.
    pub(crate) fn ask_about_halt(&mut self, site: SiteId, now: Time) {
        let state = &mut self.all[site.0];
        if state.site.customs.restarts_jobs {
            state.watch.poll_early(now);
            state.watch.poll_first_at(now + HALT_LAG);
        }
    }

    /// A cancellation would wipe out the reason why the pilot's job was stopped.
    pub(crate) fn await_reason(&mut self, id: Option<PilotId>, now: Time) {
        let Some(site) = self.pilot(id).map(|pilot| pilot.site) else { return };
        let is_told = self[site].site.customs.restarts_jobs;
        if let Some(pilot) = self.pilot_mut(id).filter(|_| is_told) {
            pilot.reason_due = Some(now + REASON_PATIENCE);
        }
        self.ask_about_halt(site, now);
    }

    pub(crate) fn listed(
        &mut self,
        id: PilotId,
        listings: &Listings,
        effects: &mut Effects,
    ) -> Option<Sign> {
        let pilot = self.pilots.get(&id)?;
        let (first, asked) = (pilot.record.first, self[pilot.site].watch.last_poll);
        if pilot.record.job.is_none()
            && pilot.stage != Stage::Submitting
            && let Some(job) = listings.by_name.get(&*self.job_name(first))
        {
            self.accepted(first, job, effects);
        }
        let state = listings.state_of(&self.pilots[&id]);
        let pilot = self.pilots.get_mut(&id)?;
        let (site, doubted_since) = (pilot.site, pilot.doubted_since.take().unwrap_or(asked));
        let state = match state {
            JobState::Doubtful(_, problem) if asked >= doubted_since + DOUBT => {
                JobState::Stuck(problem)
            }
            JobState::Doubtful(reason, _) => {
                pilot.doubted_since = Some(doubted_since);
                JobState::Waiting(reason)
            }
            other => other,
        };
        match &state {
            JobState::Waiting(reason) => {
                pilot.last_waiting = asked;
                pilot.reason.clone_from(reason);
            }
            JobState::Running => pilot.began = pilot.began.or(Some(pilot.last_waiting)),
            _ => {}
        }
        match (&pilot.stage, state) {
            // The poll began too early to know of this.
            _ if asked < pilot.since && pilot.stage != Stage::Working => {}
            (Stage::Submitting, _) => {}
            (Stage::Unclear(..), _) => self.not_found(id, effects),
            (Stage::Queued | Stage::Starting, JobState::Ended) => {
                self.set_stage(id, Stage::Vanished, effects)
            }
            (Stage::Queued | Stage::Starting, JobState::Stuck(problem)) => {
                self.stop(site, problem, effects);
                self.release_pilot(id, effects);
            }
            (Stage::Queued | Stage::Starting, JobState::Halted(problem)) => {
                self.pilot_failed(id, problem.at(format_args!("pilot {id}")), effects);
                self.release_pilot(id, effects);
            }
            (Stage::Working | Stage::Unwanted, JobState::Halted(problem))
                if pilot.reason_due.is_some()
                    || (pilot.stage == Stage::Working && pilot.has_broken_link) =>
            {
                pilot.reason_due = None;
                self.all[site.0].warn(problem.at(format_args!("pilot {id}")), effects);
                return Some(Sign::Halted);
            }
            (Stage::Queued, JobState::Running) => self.set_stage(id, Stage::Starting, effects),
            (Stage::Starting, JobState::Waiting(_)) => self.set_stage(id, Stage::Queued, effects),
            (Stage::Queued, JobState::Waiting(reason)) if !reason.is_empty() => {
                self.all[site.0].scheduler_says = Some(format!("the scheduler says: {reason}"));
            }
            (Stage::Working, JobState::Ended) if pilot.record.submitted <= Some(asked) => {
                return Some(Sign::Ended);
            }
            (
                Stage::Unwanted | Stage::Cancelling | Stage::Doubtful | Stage::Gone,
                JobState::Ended,
            ) if pilot.workers.is_empty() => {
                self.forget_pilot(id, effects);
            }
            (Stage::Doubtful, JobState::Ending) => self.end_pilot(id, effects),
            (Stage::Doubtful, _) => self.set_stage(id, Stage::Unwanted, effects),
            (
                Stage::Gone,
                JobState::Waiting(_) | JobState::Stuck(_) | JobState::Halted(_) | JobState::Running,
            ) if asked >= pilot.since + CANCEL_PATIENCE => {
                self.all[site.0].watch.strays.extend(pilot.job_ref());
            }
            _ => {}
        }
        None
    }

    /// A submission that we gave up on may turn up after all.
    pub(crate) fn find_strays(&mut self, site: SiteId, rows: &[Listing]) {
        let known: BTreeSet<PilotId> =
            self.pilots.values().map(|pilot| pilot.record.first).collect();
        let is_stray = |row: &&Listing| {
            let first = row.name.strip_prefix(&self.job_prefix).and_then(|n| n.parse().ok());
            !matches!(row.state, JobState::Ending | JobState::Ended)
                && first.is_some_and(|first| !known.contains(&PilotId(first)))
        };
        let strays =
            rows.iter().filter(is_stray).map(|row| JobRef { element: None, ..row.id.clone() });
        self.all[site.0].watch.strays.extend(strays);
    }

    /// Keeps polling while a submission is unclear, ever more slowly.
    pub(crate) fn look_up_again(&mut self, site: SiteId, now: Time) {
        let unclear =
            self.pilots_of(site).filter(|pilot| matches!(pilot.stage, Stage::Unclear(..)));
        if let Some(since) = unclear.map(|pilot| pilot.since).max() {
            self.all[site.0].watch.poll_only_at(Some(now + now.since(since).max(LOOK_UP_INTERVAL)));
        }
    }

    /// One call for all unwanted jobs, naming a whole array where none of it is still wanted.
    pub(crate) fn send_cancels(&mut self, site: SiteId, effects: &mut Effects) {
        if self.all[site.0].watch.is_cancelling {
            return;
        }
        let now = effects.now();
        let awaited = self.pilots_of(site).filter_map(|pilot| pilot.reason_due);
        if let Some(due) = awaited.filter(|&due| due > now).min() {
            effects.review_by(due);
        }
        let is_ready = |p: &Pilot| {
            p.stage == Stage::Unwanted
                && p.workers.is_empty()
                && p.record.job.is_some()
                && p.reason_due <= Some(now)
        };
        let kept =
            self.pilots_of(site).filter(|pilot| !is_ready(pilot) && pilot.stage != Stage::Gone);
        let kept: BTreeSet<PilotId> = kept.map(|pilot| pilot.record.first).collect();
        let mut jobs = std::mem::take(&mut self.all[site.0].watch.strays);
        for id in self.pilot_ids(site, is_ready) {
            let pilot = &self.pilots[&id];
            let element = pilot.record.element.filter(|_| kept.contains(&pilot.record.first));
            jobs.extend(pilot.job_ref().map(|job| JobRef { element, ..job }));
            self.set_stage(id, Stage::Cancelling, effects);
        }
        if !jobs.is_empty() {
            self.all[site.0].watch.is_cancelling = true;
            effects.push(Action::Cancel(site, jobs.into_iter().collect()));
        }
    }

    pub(crate) fn cancel_returned(&mut self, site: SiteId, succeeded: bool, effects: &mut Effects) {
        self.all[site.0].watch.is_cancelling = false;
        for id in self.pilot_ids(site, |pilot| pilot.stage == Stage::Cancelling) {
            if succeeded {
                self.end_pilot(id, effects)
            } else {
                self.set_stage(id, Stage::Doubtful, effects)
            }
        }
        if !succeeded {
            self.all[site.0].watch.poll_early(effects.now());
        }
        effects.review_soon();
    }

    /// For a run that has been closing `since`. Only a poll shows that a cancel worked, and they
    /// come ever more slowly.
    pub(crate) fn confirm_cancels(&mut self, site: SiteId, since: Time, now: Time) {
        let is_settled = self.pilots_of(site).all(|p| {
            matches!(p.stage, Stage::Gone | Stage::Doubtful | Stage::Unclear(..))
                || p.record.job.is_none()
        });
        let watch = &mut self.all[site.0].watch;
        let pause = watch.last_poll.since(since).max(Duration::from_millis(100));
        let due = if watch.last_poll < since { now } else { watch.last_poll + pause };
        watch.poll_only_at(is_settled.then_some(due));
    }

    /// Whether no job of ours can be in any queue.
    pub(crate) fn are_cleared(&self) -> bool {
        self.pilots.is_empty()
            && self.iter().all(|state| {
                !state.watch.is_cancelling
                    && state.watch.strays.is_empty()
                    && state.submitter.calls.is_empty()
            })
    }
}
