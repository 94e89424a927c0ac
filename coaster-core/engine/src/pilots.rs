//! A pilot's stages, from its order to its cancellation.

use std::collections::BTreeSet;
use std::time::Duration;

use coaster_protocol::{Hello, PilotId, WorkerId};

use super::{Action, Engine, JobRef, PilotRecord, Record, SiteId, WorkerRecord};
use crate::problem::Problem;
use crate::site::{SchedulerKind, Site};
use crate::units::{Span, Time};

/// How long a pilot may run without a worker, be it booting or in a slow `setup`.
const START_LIMIT: Duration = Duration::from_mins(15);

/// Workers stop this long before the scheduler would, since not every one gives notice.
pub fn end_margin(walltime: Duration) -> Duration {
    (walltime / 6).min(Duration::from_secs(30))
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
    /// As in its order.
    pub(super) memory: Option<u64>,
    /// When the scheduler last showed it waiting, and since when for a reason that may not pass.
    pub(super) last_waiting: Time,
    pub(super) doubted_since: Option<Time>,
    /// When it began to cost node-hours, as far as is known before a worker has come.
    pub(super) began: Option<Time>,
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
            memory: None,
            last_waiting: now,
            doubted_since: None,
            began: None,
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

    pub(super) fn is_untried(&self) -> bool {
        self.stage == Stage::Working && !self.has_run_task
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
            // What `setup` took is paid for too.
            let span = pilot.record.walltime.map(|walltime| walltime - end_margin(walltime));
            let used = span.zip(hello.time_left).map(|(span, left)| span.saturating_sub(left));
            // The script counts in whole seconds.
            let used = used.unwrap_or_default().saturating_sub(Duration::from_secs(1));
            let began = Time(self.now.0.saturating_sub(used));
            pilot.record.started = Some(began.max(pilot.record.submitted.unwrap_or(self.now)));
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
            let why = Problem::new(format!("its worker on {} ended first", worker.node));
            self.note_barren(id, why.remedy("see its log, in the run's pilots folder"));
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
        pilot.record.started = pilot.record.started.or(pilot.began);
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
        let is_spent = |pilot: &Pilot| {
            let is_doomed = pilot.workers.iter().any(|worker| self.workers[worker].is_doomed);
            pilot.stage == Stage::Working && pilot.running == 0 && is_doomed
        };
        for id in self.pilot_ids(site, is_spent) {
            self.note_barren(id, Problem::new("it was cancelled as it started"));
            self.release_pilot(id);
        }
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
