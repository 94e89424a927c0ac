//! A pilot's stages, from its order to its cancellation.

use std::collections::BTreeSet;
use std::time::Duration;

use coaster_protocol::{Hello, PilotId, WorkerId};

use super::{SiteState, Sites};
use crate::model::{
    JobRef, PilotRecord, Problem, Record, Refusal, RefusalKind, SiteId, Time, WorkerRecord,
};
use crate::parts::effects::Effects;

/// A running pilot's further nodes are expected for this long.
const JOIN_WINDOW: Duration = Duration::from_mins(2);

/// Workers stop this long before the scheduler would, since not every one gives notice.
pub fn end_margin(walltime: Duration) -> Duration {
    (walltime / 6).min(Duration::from_secs(30))
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Stage {
    /// Being stored, or waiting for its turn to be submitted.
    Ordered,
    Submitting,
    /// The submission failed, yet the job may exist. So many polls have not shown it.
    Unclear(Refusal, u8),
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

pub(crate) struct Pilot {
    pub(crate) record: PilotRecord,
    pub(crate) site: SiteId,
    pub(crate) stage: Stage,
    pub(crate) since: Time,
    /// As in its order.
    pub(crate) memory: Option<u64>,
    /// The scheduler's, for its wait.
    pub(crate) reason: String,
    /// When the scheduler last showed it waiting, and since when for a reason that may not pass.
    pub(super) last_waiting: Time,
    pub(super) doubted_since: Option<Time>,
    /// A signal ended it. It is not cancelled before this, so that a poll can learn why.
    pub(super) reason_due: Option<Time>,
    /// When it began to cost node-hours, as far as is known before a worker has come.
    pub(super) began: Option<Time>,
    pub(crate) workers: BTreeSet<WorkerId>,
    pub(super) node_names: BTreeSet<String>,
    /// Counted once their workers can take tasks, since until then those tasks still look like demand.
    pub(crate) nodes_joined: u32,
    pub(crate) cores: u32,
    /// Its attempts that run or deliver.
    pub(crate) busy: u32,
    pub(crate) has_run_task: bool,
    pub(crate) last_busy: Time,
    pub(crate) deadline: Option<Time>,
    pub(crate) has_broken_link: bool,
    /// An earlier core ordered it, so its failure says nothing of the site as it is now.
    pub(crate) is_inherited: bool,
    /// For a while no core could reach it, so its workers may have waited long to join.
    pub(crate) was_unattended: bool,
}

impl Pilot {
    pub(super) fn new(record: PilotRecord, site: SiteId, stage: Stage, now: Time) -> Pilot {
        Pilot {
            record,
            site,
            stage,
            since: now,
            memory: None,
            reason: String::new(),
            last_waiting: now,
            doubted_since: None,
            reason_due: None,
            began: None,
            workers: BTreeSet::new(),
            node_names: BTreeSet::new(),
            nodes_joined: 0,
            cores: 0,
            busy: 0,
            has_run_task: false,
            last_busy: now,
            deadline: None,
            has_broken_link: false,
            is_inherited: false,
            was_unattended: false,
        }
    }

    pub(super) fn enter(&mut self, stage: Stage, now: Time) {
        self.stage = stage;
        self.since = now;
    }

    pub(crate) fn is_on_order(&self) -> bool {
        use Stage::{Ordered, Queued, Starting, Submitting, Unclear, Vanished};
        matches!(self.stage, Ordered | Submitting | Unclear(..) | Queued | Starting | Vanished)
    }

    /// Whether its submission has been made, and has returned.
    pub(super) fn may_be_listed(&self) -> bool {
        !matches!(self.stage, Stage::Ordered | Stage::Submitting)
    }

    pub(crate) fn is_untried(&self) -> bool {
        self.stage == Stage::Working && !self.has_run_task
    }

    /// Whether some of its nodes run, and the others of so many are still expected.
    fn is_joining(&self, nodes: u32, now: Time) -> bool {
        self.stage == Stage::Working && now < self.since + JOIN_WINDOW && self.nodes_joined < nodes
    }

    /// How many those are. The one pilot of a site with no queue has all of its nodes.
    pub(crate) fn nodes_to_join(&self, site: &super::SiteState, now: Time) -> u32 {
        let all = site.capacity.as_ref().filter(|_| !site.site.is_batch());
        let nodes = all.map_or(self.record.nodes, |capacity| capacity.most_nodes);
        if self.is_joining(nodes, now) { nodes - self.nodes_joined } else { 0 }
    }

    pub(crate) fn nodes_to_come(&self, now: Time) -> u32 {
        if self.is_untried() {
            // Until it proves useless, which takes moments, another would be as useless.
            self.record.nodes
        } else if self.is_on_order() || self.is_joining(self.record.nodes, now) {
            self.record.nodes.saturating_sub(self.nodes_joined)
        } else {
            0
        }
    }

    pub(super) fn job_ref(&self) -> Option<JobRef> {
        Some(JobRef { job: self.record.job.clone()?, element: self.record.element })
    }
}

impl SiteState {
    fn note_end(&mut self, pilot: &PilotRecord) {
        self.pilots_ended += u32::from(pilot.job.is_some());
        self.node_seconds += pilot.ran().as_secs_f64() * f64::from(pilot.nodes);
    }
}

impl Sites {
    pub(crate) fn pilot(&self, id: impl Into<Option<PilotId>>) -> Option<&Pilot> {
        self.pilots.get(&id.into()?)
    }

    pub(crate) fn pilots(&self) -> impl Iterator<Item = &Pilot> + Clone {
        self.pilots.values()
    }

    pub(crate) fn pilots_of(&self, site: SiteId) -> impl Iterator<Item = &Pilot> {
        self.pilots().filter(move |pilot| pilot.site == site)
    }

    pub(crate) fn pilot_ids(&self, site: SiteId, filter: impl Fn(&Pilot) -> bool) -> Vec<PilotId> {
        self.pilots_of(site).filter(|pilot| filter(pilot)).map(|pilot| pilot.record.id).collect()
    }

    pub(crate) fn job_name(&self, first: PilotId) -> String {
        format!("{}{first}", self.job_prefix)
    }

    pub(super) fn set_stage(&mut self, id: PilotId, stage: Stage, effects: &mut Effects) {
        if let Some(pilot) = self.pilots.get_mut(&id) {
            pilot.enter(stage, effects.now());
            effects.review_soon();
        }
    }

    pub(crate) fn inherit_pilot(&mut self, record: PilotRecord, now: Time) {
        self.next_pilot = self.next_pilot.max(record.id.0 + 1);
        let Some(site) = self.named(&record.site) else { return };
        if record.ended.is_some() {
            return self.all[site.0].note_end(&record);
        }
        let stage = match (&record.job, record.started) {
            // Until a worker is inherited for it.
            (_, Some(_)) => Stage::Unwanted,
            (Some(_), None) => Stage::Queued,
            (None, None) => {
                let problem = Problem::new("the last core died during the submission");
                Stage::Unclear(Refusal { kind: RefusalKind::Outage, problem }, 0)
            }
        };
        self.all[site.0].watch.poll_only_at(Some(now));
        self.pilots.insert(
            record.id,
            Pilot {
                is_inherited: true,
                was_unattended: true,
                ..Pilot::new(record, site, stage, now)
            },
        );
    }

    pub(crate) fn inherit_worker(&mut self, worker: &WorkerRecord) {
        if let Some(pilot) = self.pilot_mut(worker.pilot) {
            pilot.stage = Stage::Working;
            pilot.has_run_task = true;
            pilot.has_broken_link = true;
            pilot.node_names.insert(worker.node.clone());
            pilot.nodes_joined += 1;
        }
    }

    /// Whether a new worker of the pilot can only be of its job's second start.
    pub(crate) fn has_restarted(&self, id: PilotId) -> bool {
        self.pilot(id).is_some_and(|pilot| {
            self[pilot.site].site.customs.restarts_jobs
                && pilot.stage == Stage::Working
                && pilot.workers.len() as u32 >= pilot.record.nodes
        })
    }

    /// Returns the pilot, if it wants this worker.
    pub(crate) fn join_pilot(
        &mut self,
        id: PilotId,
        hello: &Hello,
        effects: &mut Effects,
    ) -> Option<&Pilot> {
        let (pilot, now) = (self.pilots.get_mut(&id)?, effects.now());
        if pilot.is_on_order() {
            pilot.enter(Stage::Working, now);
            pilot.last_busy = now;
            pilot.deadline = hello.time_left.map(|left| now + left);
            // What `setup` took is paid for too.
            let span = pilot.record.walltime.map(|walltime| walltime - end_margin(walltime));
            let used = span.zip(hello.time_left).map(|(span, left)| span.saturating_sub(left));
            // The script counts in whole seconds.
            let used = used.unwrap_or_default().saturating_sub(Duration::from_secs(1));
            let began = Time(now.0.saturating_sub(used));
            pilot.record.started = Some(began.max(pilot.record.submitted.unwrap_or(now)));
            self.all[pilot.site.0].queue_wait = now.since(pilot.record.ordered);
            effects.record(Record::Pilot(pilot.record.clone()));
        }
        // A launcher that starts two copies on a node must not double its tasks.
        let has_twin = hello.is_node_named && !pilot.node_names.insert(hello.node.clone());
        (pilot.stage == Stage::Working && !has_twin).then_some(pilot)
    }

    pub(crate) fn node_is_admitted(&mut self, pilot: Option<PilotId>) {
        if let Some(pilot) = self.pilot_mut(pilot) {
            pilot.nodes_joined += 1;
        }
    }

    pub(crate) fn node_has_left(&mut self, worker: &WorkerRecord) {
        if let Some(pilot) = self.pilot_mut(worker.pilot) {
            pilot.node_names.remove(&worker.node);
        }
    }

    pub(crate) fn note_broken_link(&mut self, pilot: Option<PilotId>, is_any_broken: bool) {
        if let Some(pilot) = self.pilot_mut(pilot) {
            pilot.has_broken_link = is_any_broken;
        }
    }

    pub(crate) fn set_deadline(&mut self, pilot: Option<PilotId>, deadline: Option<Time>) {
        if let Some(pilot) = self.pilot_mut(pilot) {
            pilot.deadline = deadline;
        }
    }

    /// The time for which no pilot could be given a task was not idleness.
    pub(crate) fn forgive_idleness(&mut self, now: Time) {
        self.pilots.values_mut().for_each(|pilot| pilot.last_busy = now);
    }

    /// Lets a pilot go, whatever its stage. Returns its workers, which are to be dismissed.
    pub(crate) fn release_pilot(
        &mut self,
        id: PilotId,
        effects: &mut Effects,
    ) -> BTreeSet<WorkerId> {
        match self.pilot(id) {
            Some(Pilot { stage: Stage::Ordered, .. }) => self.forget_pilot(id, effects),
            Some(Pilot {
                stage: Stage::Queued | Stage::Starting | Stage::Vanished | Stage::Working,
                workers,
                ..
            }) => {
                let workers = workers.clone();
                self.set_stage(id, Stage::Unwanted, effects);
                return workers;
            }
            _ => {}
        }
        BTreeSet::new()
    }

    /// Stops counting a pilot against its site's limits.
    pub(crate) fn end_pilot(&mut self, id: PilotId, effects: &mut Effects) {
        let Some(pilot) = self.pilots.get_mut(&id).filter(|p| p.stage != Stage::Gone) else {
            return;
        };
        pilot.record.started = pilot.record.started.or(pilot.began);
        pilot.record.ended = Some(effects.now());
        self.all[pilot.site.0].note_end(&pilot.record);
        effects.record(Record::Pilot(pilot.record.clone()));
        self.set_stage(id, Stage::Gone, effects);
    }

    pub(super) fn forget_pilot(&mut self, id: PilotId, effects: &mut Effects) {
        self.end_pilot(id, effects);
        self.pilots.remove(&id);
    }
}
