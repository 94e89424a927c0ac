//! News of pilots from their logs and from the scheduler. Their workers are believed before either.

use std::collections::BTreeSet;
use std::time::Duration;

use coaster_protocol::PilotId;
use rustc_hash::FxHashMap;

use super::pilots::{Pilot, Stage};
use super::{Action, Engine, JobRef, JobState, Listing, Poll, SiteId, Trace};
use crate::problem::Problem;
use crate::units::Time;

/// A cancelled job may be listed as running for this long before it is cancelled again.
const CANCEL_PATIENCE: Duration = Duration::from_secs(5);

/// A reason may be stale for a moment after what caused it has passed.
const DOUBT: Duration = Duration::from_secs(7);

const INSPECTION_INTERVAL: Duration = Duration::from_millis(900);

impl Engine {
    /// Asks for news of the site's pilots, where it is due.
    pub(super) fn watch(&mut self, site: SiteId) {
        let worth_a_look = self.pilot_ids(site, |pilot| match pilot.stage {
            Stage::Queued | Stage::Starting | Stage::Vanished => true,
            Stage::Working => pilot.is_suspect,
            _ => false,
        });
        let has_jobs =
            self.pilots_of(site).any(|p| !matches!(p.stage, Stage::Ordered | Stage::Submitting));
        let state = &mut self.sites[site.0];
        if !worth_a_look.is_empty() && !state.is_inspecting && self.now >= state.next_inspection {
            (state.is_inspecting, state.next_inspection) = (true, self.now + INSPECTION_INTERVAL);
            self.out.push(Action::Inspect(site, worth_a_look));
        }
        if !has_jobs || state.is_polling {
            return;
        }
        let regular = state.last_poll + state.site.poll_interval.0;
        let due = state.extra_polls.front().map_or(regular, |&extra| extra.min(regular));
        if self.now < due {
            return self.review_by(due);
        }
        state.extra_polls.retain(|&time| time > self.now);
        (state.last_poll, state.is_polling) = (self.now, true);
        let mut jobs: Vec<_> = self.pilots_of(site).filter_map(|p| p.record.job.clone()).collect();
        jobs.dedup();
        let is_unclear = |p: &Pilot| {
            p.record.job.is_none() && !matches!(p.stage, Stage::Ordered | Stage::Submitting)
        };
        let wants_names = self.pilots_of(site).any(is_unclear);
        self.out.push(Action::Poll(
            site,
            Poll { jobs, wants_names, prefix: self.config.job_prefix.clone() },
        ));
    }

    pub(super) fn inspected(&mut self, site: SiteId, traces: Vec<Trace>) {
        self.sites[site.0].is_inspecting = false;
        for Trace { pilot: id, exit_code, ran, log } in traces {
            let Some(pilot) = self.pilots.get_mut(&id) else { continue };
            pilot.began = match ran {
                Some(ran) => Some(Time(self.now.0.saturating_sub(ran))),
                None => pilot.began.or((!log.is_empty()).then_some(pilot.last_waiting)),
            };
            if exit_code.is_none() && pilot.stage != Stage::Vanished {
                continue;
            }
            // The list that lacked it may have been stale.
            self.sites[site.0].strays.extend(pilot.job_ref().filter(|_| exit_code.is_none()));
            if pilot.is_on_order() {
                let how = exit_code
                    .map_or("left the queue".to_owned(), |code| format!("exited with code {code}"));
                let what = format!("pilot {id} {how} before a worker connected");
                let problem = match log.trim_end() {
                    "" => Problem::new(format!("{what}, and wrote nothing")).remedy(
                        "check that the queue takes such jobs, and that its nodes see the run directory",
                    ),
                    log => Problem::new(format!("{what}. It wrote:\n    {}", log.replace('\n', "\n    "))),
                };
                self.pilot_failed(id, problem);
            }
            self.pilot_ended(id);
        }
    }

    /// The pilot is said to be over. A connected worker outranks that.
    fn pilot_ended(&mut self, id: PilotId) {
        let workers = self.pilots[&id].workers.clone();
        if workers.iter().all(|worker| self.workers[worker].disconnected.is_some()) {
            workers.into_iter().for_each(|worker| self.remove_worker(worker));
            self.end_pilot(id);
        }
    }

    pub(super) fn polled(&mut self, site: SiteId, answer: Result<Vec<Listing>, String>) {
        let state = &mut self.sites[site.0];
        state.is_polling = false;
        let asked = state.last_poll;
        let rows = match answer {
            Ok(rows) => rows,
            Err(error) => {
                let word = format!("the scheduler does not answer: {error}");
                if state.link_down.is_none()
                    && state.word.replace(word.clone()).as_ref() != Some(&word)
                {
                    self.warn(site, word);
                }
                return self.look_up_again(site);
            }
        };
        state.word = None;
        let mut by_name: FxHashMap<&str, &str> = FxHashMap::default();
        let mut by_id = FxHashMap::default();
        for row in &rows {
            by_name.insert(&row.name, &row.id.job);
            by_id.insert((row.id.job.as_str(), row.id.element), &row.state);
        }
        for id in self.pilot_ids(site, |pilot| pilot.stage != Stage::Ordered) {
            let Some(pilot) = self.pilots.get(&id) else { continue };
            if pilot.record.job.is_none()
                && pilot.stage != Stage::Submitting
                && let Some(job) = by_name.get(&*self.job_name(pilot.record.first))
            {
                self.accepted(pilot.record.first, job);
            }
            let record = &self.pilots[&id].record;
            let listed =
                |job| by_id.get(&(job, record.element)).or_else(|| by_id.get(&(job, None)));
            let state =
                record.job.as_deref().and_then(listed).map_or(&JobState::Ended, |state| state);
            self.pilot_listed(id, state.clone(), asked);
        }
        self.find_strays(site, &rows);
        self.look_up_again(site);
        self.review_soon();
    }

    fn pilot_listed(&mut self, id: PilotId, state: JobState, asked: Time) {
        let Some(pilot) = self.pilots.get_mut(&id) else { return };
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
        match state {
            JobState::Waiting(_) => pilot.last_waiting = asked,
            JobState::Running => pilot.began = pilot.began.or(Some(pilot.last_waiting)),
            _ => {}
        }
        match (&pilot.stage, state) {
            // The poll began too early to know of this.
            _ if asked < pilot.since && pilot.stage != Stage::Working => {}
            (Stage::Submitting, _) => {}
            (Stage::Unclear(..), _) => self.not_found(id),
            (Stage::Queued | Stage::Starting, JobState::Ended) => {
                self.set_stage(id, Stage::Vanished)
            }
            (Stage::Queued | Stage::Starting, JobState::Stuck(problem)) => {
                self.stop_site(site, problem);
                self.release_pilot(id);
            }
            (Stage::Queued, JobState::Running) => self.set_stage(id, Stage::Starting),
            (Stage::Starting, JobState::Waiting(_)) => self.set_stage(id, Stage::Queued),
            (Stage::Queued, JobState::Waiting(reason)) if !reason.is_empty() => {
                self.sites[site.0].word = Some(format!("the scheduler says: {reason}"));
            }
            (Stage::Working, JobState::Ended) if pilot.record.submitted <= Some(asked) => {
                self.pilot_ended(id)
            }
            (
                Stage::Unwanted | Stage::Cancelling | Stage::Doubtful | Stage::Gone,
                JobState::Ended,
            ) if pilot.workers.is_empty() => {
                self.forget_pilot(id);
            }
            (Stage::Doubtful, JobState::Ending) => self.end_pilot(id),
            (Stage::Doubtful, _) => self.set_stage(id, Stage::Unwanted),
            (Stage::Gone, JobState::Waiting(_) | JobState::Stuck(_) | JobState::Running)
                if asked >= pilot.since + CANCEL_PATIENCE =>
            {
                self.sites[site.0].strays.extend(pilot.job_ref());
            }
            _ => {}
        }
    }

    /// A submission that we gave up on may turn up after all.
    fn find_strays(&mut self, site: SiteId, rows: &[Listing]) {
        let known: BTreeSet<PilotId> =
            self.pilots.values().map(|pilot| pilot.record.first).collect();
        let is_stray = |row: &&Listing| {
            let first = row.name.strip_prefix(&self.config.job_prefix).and_then(|n| n.parse().ok());
            !matches!(row.state, JobState::Ending | JobState::Ended)
                && first.is_some_and(|first| !known.contains(&PilotId(first)))
        };
        let strays =
            rows.iter().filter(is_stray).map(|row| JobRef { element: None, ..row.id.clone() });
        self.sites[site.0].strays.extend(strays);
    }
}
