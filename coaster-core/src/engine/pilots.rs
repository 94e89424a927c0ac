//! A pilot's life after its submission, as told by its workers, its log and the scheduler, which
//! are believed in that order.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use coaster_worker::protocol::{Hello, PilotId, SiteEnv, Variables, WorkerId};
use rustc_hash::FxHashMap;

use super::submit::Submitter;
use super::{
    Action, Engine, JobRef, JobState, Listing, PilotRecord, Poll, Record, SiteId, Trace,
    WorkerRecord,
};
use crate::problem::Problem;
use crate::site::{Offer, SchedulerKind, Site};
use crate::units::{Span, Time};

/// Polls soon after a burst of submissions find a bad request without waiting a whole interval.
const EARLY_POLLS: [u64; 3] = [2, 10, 30];

/// A cancelled job may be listed as running for this long before it is cancelled again.
const CANCEL_PATIENCE: Duration = Duration::from_secs(5);

const INSPECTION_INTERVAL: Duration = Duration::from_millis(900);

/// How long a pilot may run without a worker, be it booting or in a slow `setup`.
const START_LIMIT: Duration = Duration::from_mins(15);

pub(super) struct SiteState {
    pub(super) site: Site,
    pub(super) env: Arc<SiteEnv>,
    pub(super) offer: Option<Offer>,
    /// Why it orders no more.
    pub(super) stopped: Option<Problem>,
    /// Since when, and why.
    pub(super) link_down: Option<(Time, Problem)>,
    /// Why the last planning pass ordered less than the demand.
    pub(super) held_back: Option<String>,
    pub(super) submitter: Submitter,
    pub(super) slots: u32,
    pub(super) running: u32,
    /// By pilots that have ended.
    pub(super) node_seconds: f64,
    pub(super) pilots_ended: u32,
    /// From order to first worker, for the latest pilot.
    pub(super) queue_wait: Duration,
    pub(super) surplus_since: Option<Time>,
    pub(super) has_warned_of_grant: bool,
    /// The scheduler's reason for a waiting pilot, or the last poll's error.
    pub(super) word: Option<String>,

    pub(super) last_poll: Time,
    pub(super) extra_polls: VecDeque<Time>,
    pub(super) is_polling: bool,
    is_inspecting: bool,
    next_inspection: Time,
    pub(super) is_cancelling: bool,
    /// Jobs with our name that no pilot answers for.
    pub(super) strays: BTreeSet<JobRef>,
}

impl SiteState {
    pub(super) fn new(site: Site, core_env: &Variables) -> SiteState {
        let env = SiteEnv {
            site: site
                .env
                .iter()
                .map(|(name, value)| (name.as_str().into(), value.as_str().into()))
                .collect(),
            core: if site.ssh.is_some() { Vec::new() } else { core_env.clone() },
            has_setup: !site.setup.is_empty(),
        };
        SiteState {
            env: env.into(),
            submitter: Submitter::new(&site),
            site,
            offer: None,
            stopped: None,
            link_down: None,
            held_back: None,
            slots: 0,
            running: 0,
            node_seconds: 0.0,
            pilots_ended: 0,
            queue_wait: Duration::ZERO,
            surplus_since: None,
            has_warned_of_grant: false,
            word: None,
            last_poll: Time::default(),
            extra_polls: VecDeque::new(),
            is_polling: false,
            is_inspecting: false,
            next_inspection: Time::default(),
            is_cancelling: false,
            strays: BTreeSet::new(),
        }
    }

    pub(super) fn awaits_survey(&self) -> bool {
        self.offer.is_none() && self.stopped.is_none()
    }

    pub(super) fn note_end(&mut self, pilot: &PilotRecord) {
        self.pilots_ended += u32::from(pilot.job.is_some());
        self.node_seconds += pilot.ran().as_secs_f64() * f64::from(pilot.nodes);
    }

    pub(super) fn poll_early(&mut self, now: Time) {
        self.extra_polls = EARLY_POLLS.map(|seconds| now + Duration::from_secs(seconds)).into();
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Stage {
    /// Being stored, or waiting for its turn to be submitted.
    Ordered,
    Submitting,
    /// The submission failed, yet the job may exist. So many polls have not shown it.
    Unclear(super::Refusal, u8),
    Queued,
    /// The scheduler says that it runs, and no worker has come.
    Starting,
    /// It left the queue without a worker; its log is yet to be read.
    Vanished,
    Working,
    /// No longer wanted, and yet to be cancelled.
    Unwanted,
    Cancelling,
    /// The cancel call failed, so it counts against the limits until a poll tells.
    Doubtful,
    /// Over, and kept until a poll confirms it.
    Gone,
}

pub(super) struct Pilot {
    pub(super) record: PilotRecord,
    pub(super) site: SiteId,
    pub(super) stage: Stage,
    pub(super) since: Time,
    pub(super) workers: BTreeSet<WorkerId>,
    pub(super) node_names: BTreeSet<String>,
    /// Counted once their workers can take tasks, since until then those tasks still look like demand.
    pub(super) nodes_joined: u32,
    pub(super) cores: u32,
    pub(super) running: u32,
    pub(super) has_run_task: bool,
    pub(super) last_busy: Time,
    pub(super) deadline: Option<Time>,
    /// One of its workers' connections broke.
    pub(super) is_suspect: bool,
    /// An earlier core ordered it, so its failure says nothing of the site as it is now.
    pub(super) is_inherited: bool,
}

impl PilotRecord {
    /// Zero until it has ended. An end that no core saw is recorded late.
    pub fn ran(&self) -> Duration {
        let ran = self.ended.zip(self.started).map(|(end, start)| end.since(start));
        ran.unwrap_or_default().min(self.walltime.unwrap_or(Duration::MAX))
    }
}

impl Pilot {
    pub(super) fn new(record: PilotRecord, site: SiteId, stage: Stage, now: Time) -> Pilot {
        Pilot {
            record,
            site,
            stage,
            since: now,
            workers: BTreeSet::new(),
            node_names: BTreeSet::new(),
            nodes_joined: 0,
            cores: 0,
            running: 0,
            has_run_task: false,
            last_busy: now,
            deadline: None,
            is_suspect: false,
            is_inherited: false,
        }
    }

    pub(super) fn is_on_order(&self) -> bool {
        use Stage::{Ordered, Queued, Starting, Submitting, Unclear, Vanished};
        matches!(self.stage, Ordered | Submitting | Unclear(..) | Queued | Starting | Vanished)
    }

    pub(super) fn job_ref(&self) -> Option<JobRef> {
        Some(JobRef { job: self.record.job.clone()?, element: self.record.element })
    }
}

impl Engine {
    pub(super) fn pilots_of(&self, site: SiteId) -> impl DoubleEndedIterator<Item = &Pilot> {
        self.pilots.values().filter(move |pilot| pilot.site == site)
    }

    pub(super) fn pilot_ids(&self, site: SiteId, filter: impl Fn(&Pilot) -> bool) -> Vec<PilotId> {
        self.pilots_of(site).filter(|pilot| filter(pilot)).map(|pilot| pilot.record.id).collect()
    }

    pub(super) fn set_stage(&mut self, id: PilotId, stage: Stage) {
        if let Some(pilot) = self.pilots.get_mut(&id) {
            (pilot.stage, pilot.since) = (stage, self.now);
            self.review_soon();
        }
    }

    pub(super) fn job_name(&self, first: PilotId) -> String {
        format!("{}{first}", self.config.job_prefix)
    }

    pub(super) fn surveyed(&mut self, site: SiteId, offer: Result<Offer, Problem>) {
        match offer {
            Ok(offer) => {
                let state = &mut self.sites[site.0];
                let remarks = offer
                    .remarks
                    .iter()
                    .map(|remark| format!("site {}: {remark}", state.site.name));
                self.out.actions.extend(remarks.map(Action::Tell));
                if std::mem::replace(&mut state.site.scheduler, offer.scheduler) != offer.scheduler
                {
                    state.submitter = Submitter::new(&state.site);
                }
                (state.offer, state.stopped) = (Some(offer), None);
            }
            Err(problem) => self.stop_site(site, problem),
        }
        self.review_soon();
    }

    /// Returns the worker's site and its pilot's length, if it is wanted.
    pub(super) fn join_pilot(&mut self, hello: &Hello) -> Option<(SiteId, Option<Duration>)> {
        let Some(pilot) = hello.pilot else {
            let is_it = |site: &Site| {
                site.scheduler == SchedulerKind::Manual
                    && hello.site.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(&site.name))
            };
            return Some((SiteId(self.sites.iter().position(|state| is_it(&state.site))?), None));
        };
        let pilot = self.pilots.get_mut(&pilot)?;
        if pilot.is_on_order() {
            (pilot.stage, pilot.since, pilot.last_busy) = (Stage::Working, self.now, self.now);
            pilot.deadline = hello.time_left.map(|left| self.now + left);
            pilot.record.started = Some(self.now);
            self.sites[pilot.site.0].queue_wait = self.now.since(pilot.record.ordered);
            self.out.record(Record::Pilot(pilot.record.clone()));
        }
        // A launcher that starts two copies on a node must not double its tasks.
        let has_twin = hello.is_node_named && !pilot.node_names.insert(hello.node.clone());
        if pilot.stage != Stage::Working || has_twin {
            return None;
        }
        pilot.workers.insert(hello.worker);

        Some((pilot.site, pilot.record.walltime))
    }

    pub(super) fn pilot_took_task(&mut self, id: PilotId) {
        let Some(pilot) = self.pilots.get_mut(&id) else { return };
        pilot.running += 1;
        if !std::mem::replace(&mut pilot.has_run_task, true) {
            self.sites[pilot.site.0].submitter.note_health();
        }
    }

    pub(super) fn leave_pilot(&mut self, id: PilotId, worker: &WorkerRecord) {
        let Some(pilot) = self.pilots.get_mut(&id) else { return };
        pilot.workers.remove(&worker.id);
        pilot.node_names.remove(&worker.node);
        pilot.cores -= worker.capacity.cores;
        if pilot.workers.is_empty() && pilot.stage == Stage::Working {
            self.set_stage(id, Stage::Unwanted);
        }
    }

    /// Lets a pilot go, whatever its stage.
    pub(super) fn release_pilot(&mut self, id: PilotId) {
        let Some(pilot) = self.pilots.get(&id) else { return };
        match pilot.stage {
            Stage::Ordered => self.forget_pilot(id),
            Stage::Queued | Stage::Starting | Stage::Vanished => {
                self.set_stage(id, Stage::Unwanted)
            }
            Stage::Working => {
                let workers = pilot.workers.clone();
                self.set_stage(id, Stage::Unwanted);
                workers.into_iter().for_each(|worker| self.dismiss(worker));
            }
            _ => {}
        }
    }

    /// Stops counting a pilot against its site's limits.
    pub(super) fn end_pilot(&mut self, id: PilotId) {
        let Some(pilot) = self.pilots.get_mut(&id).filter(|p| p.stage != Stage::Gone) else {
            return;
        };
        pilot.record.ended = Some(self.now);
        self.sites[pilot.site.0].note_end(&pilot.record);
        self.out.record(Record::Pilot(pilot.record.clone()));
        self.set_stage(id, Stage::Gone);
    }

    pub(super) fn forget_pilot(&mut self, id: PilotId) {
        self.end_pilot(id);
        self.pilots.remove(&id);
    }

    pub(super) fn expire_pilots(&mut self, site: SiteId) {
        let is_mute = |p: &Pilot| p.stage == Stage::Starting && self.now >= p.since + START_LIMIT;
        for id in self.pilot_ids(site, is_mute) {
            let what = format!("pilot {id} ran for {} and no worker connected", Span(START_LIMIT));
            let remedy =
                "look for a `setup` line or a launcher that hangs, in the run's pilots folder";
            self.pilot_failed(id, Problem::new(what).remedy(remedy));
            self.release_pilot(id);
        }
    }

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
        self.out.push(Action::Poll(site, Poll { jobs, wants_names }));
    }

    pub(super) fn inspected(&mut self, site: SiteId, traces: Vec<Trace>) {
        self.sites[site.0].is_inspecting = false;
        for Trace { pilot: id, exit_code, log } in traces {
            let Some(pilot) = self.pilots.get(&id) else { continue };
            if exit_code.is_none() && pilot.stage != Stage::Vanished {
                continue;
            }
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
        let pilot = &self.pilots[&id];
        let site = pilot.site;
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

    /// One call for all unwanted jobs, naming a whole array where none of it is still wanted.
    pub(super) fn send_cancels(&mut self, site: SiteId) {
        if self.sites[site.0].is_cancelling {
            return;
        }
        let is_ready = |p: &Pilot| {
            p.stage == Stage::Unwanted && p.workers.is_empty() && p.record.job.is_some()
        };
        let kept =
            self.pilots_of(site).filter(|pilot| !is_ready(pilot) && pilot.stage != Stage::Gone);
        let kept: BTreeSet<PilotId> = kept.map(|pilot| pilot.record.first).collect();
        let mut jobs = std::mem::take(&mut self.sites[site.0].strays);
        for id in self.pilot_ids(site, is_ready) {
            let pilot = &self.pilots[&id];
            let element = pilot.record.element.filter(|_| kept.contains(&pilot.record.first));
            jobs.extend(pilot.job_ref().map(|job| JobRef { element, ..job }));
            self.set_stage(id, Stage::Cancelling);
        }
        if !jobs.is_empty() {
            self.sites[site.0].is_cancelling = true;
            self.out.push(Action::Cancel(site, jobs.into_iter().collect()));
        }
    }

    pub(super) fn cancel_returned(&mut self, site: SiteId, succeeded: bool) {
        self.sites[site.0].is_cancelling = false;
        for id in self.pilot_ids(site, |pilot| pilot.stage == Stage::Cancelling) {
            if succeeded { self.end_pilot(id) } else { self.set_stage(id, Stage::Doubtful) }
        }
        if !succeeded {
            self.sites[site.0].poll_early(self.now);
        }
        self.review_soon();
    }
}
