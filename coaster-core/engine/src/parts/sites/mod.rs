//! Each site's pilots, health, link and back-off.

mod orders;
mod pilots;
mod submitter;
mod watch;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Index;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::{Job, PilotId, SiteEnv, Variables};
pub(crate) use orders::PilotSize;
pub use pilots::end_margin;
pub(crate) use pilots::{Pilot, Stage};
use submitter::Submitter;
use watch::Watch;
pub(crate) use watch::{Listings, Sign};

use super::effects::Effects;
use super::waiting::{Needs, Waiting};
use super::workers::Worker;
use super::{Check, require};
use crate::model::{
    Action, Config, Problem, Requirements, SchedulerKind, Site, SiteCapacity, SiteId, Staging,
    Task, Time, WorkerRecord,
};

/// A remote site whose link is down. Its relay and workers carry on unseen.
pub(crate) struct Outage {
    pub(crate) since: Time,
    pub(crate) why: Problem,
    /// It is what stopped the site, which so goes on when the link is back.
    has_stopped_site: bool,
}

pub(crate) struct SiteState {
    pub(crate) id: SiteId,
    pub(crate) site: Site,
    pub(crate) env: Arc<SiteEnv>,
    /// Known once the site is surveyed.
    pub(crate) capacity: Option<SiteCapacity>,
    /// As surveyed, or what its pilots have turned out to get.
    pub(crate) default_memory: Option<u64>,
    /// Why it orders no more.
    pub(crate) stopped: Option<Problem>,
    pub(crate) link_down: Option<Outage>,
    /// Why the last planning pass ordered less than the demand.
    pub(crate) held_back: Option<String>,
    /// The scheduler's reason for a waiting pilot, or the last poll's error.
    pub(crate) scheduler_says: Option<String>,
    pub(crate) slots: u32,
    pub(crate) running: u32,
    /// By pilots that have ended.
    pub(crate) node_seconds: f64,
    pub(crate) pilots_ended: u32,
    /// From order to first worker, for the latest pilot.
    pub(crate) queue_wait: Duration,
    surplus_since: Option<Time>,
    has_warned_of_grant: bool,
    submitter: Submitter,
    watch: Watch,
}

fn site_env(site: &Site, core_env: &Variables) -> Arc<SiteEnv> {
    let own = site.env.iter().map(|(name, value)| (name.as_str().into(), value.as_str().into()));
    Arc::new(SiteEnv {
        site: own.collect(),
        core: if site.ssh.is_some() { Vec::new() } else { core_env.clone() },
        job: match site.scheduler {
            SchedulerKind::Local => Job::None,
            SchedulerKind::Here | SchedulerKind::Manual => Job::Users,
            _ => Job::Pilot,
        },
        is_oversubscribed: site.oversubscribe,
        pins: site.pin,
        mpi: site.mpi.clone(),
    })
}

impl SiteState {
    fn new(id: SiteId, site: Site, core_env: &Variables) -> SiteState {
        SiteState {
            id,
            env: site_env(&site, core_env),
            submitter: Submitter::new(&site),
            site,
            capacity: None,
            default_memory: None,
            stopped: None,
            link_down: None,
            held_back: None,
            scheduler_says: None,
            slots: 0,
            running: 0,
            node_seconds: 0.0,
            pilots_ended: 0,
            queue_wait: Duration::ZERO,
            surplus_since: None,
            has_warned_of_grant: false,
            watch: Watch::default(),
        }
    }

    pub(crate) fn awaits_survey(&self) -> bool {
        self.capacity.is_none() && self.stopped.is_none()
    }

    pub(crate) fn is_capped(&self) -> bool {
        self.site.max_tasks.is_some_and(|cap| self.running >= cap.get())
    }

    pub(crate) fn could_hold(&self, needs: &Needs) -> bool {
        needs.allows(self.id)
            && self.capacity.as_ref().is_some_and(|it| it.holds(&needs.footprint, needs.time))
    }

    pub(crate) fn warn(&self, text: impl Display, effects: &mut Effects) {
        effects.push(Action::Warn(format!("site {}: {text}", self.site.name)));
    }

    fn tell(&self, text: impl Display, effects: &mut Effects) {
        effects.push(Action::Tell(format!("site {}: {text}", self.site.name)));
    }
}

pub(crate) struct Sites {
    all: Vec<SiteState>,
    pilots: BTreeMap<PilotId, Pilot>,
    next_pilot: u32,
    job_prefix: String,
    core_env: Variables,
    max_running: Option<u32>,
}

impl Index<SiteId> for Sites {
    type Output = SiteState;

    fn index(&self, site: SiteId) -> &SiteState {
        &self.all[site.0]
    }
}

impl Sites {
    pub(super) fn new(Config { job_prefix, sites, max_running, env, .. }: Config) -> Sites {
        let states =
            sites.into_iter().enumerate().map(|(i, site)| SiteState::new(SiteId(i), site, &env));
        Sites {
            all: states.collect(),
            pilots: BTreeMap::new(),
            next_pilot: 1,
            job_prefix,
            core_env: env,
            max_running,
        }
    }

    pub(crate) fn iter(&self) -> std::slice::Iter<'_, SiteState> {
        self.all.iter()
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = SiteId> + use<> {
        (0..self.all.len()).map(SiteId)
    }

    pub(crate) fn named(&self, name: &str) -> Option<SiteId> {
        self.iter().find(|state| state.site.name == name).map(|state| state.id)
    }

    /// Tasks at once, over all sites.
    pub(crate) fn max_running(&self) -> Option<u32> {
        self.max_running
    }

    /// With the sites that it names looked up.
    pub(crate) fn needs(&self, wanted: &Requirements) -> Needs {
        let named_sites =
            (!wanted.sites.is_empty()).then(|| self.bits(|site| wanted.names(&site.name)));
        Needs { footprint: wanted.footprint(), time: wanted.time, named_sites }
    }

    /// `last` has the needs of the task before.
    pub(crate) fn resolve(&self, task: Task, last: &mut Option<Rc<Needs>>) -> Waiting {
        let mut needs = self.needs(&task.requirements);
        // Copies would reach only the node that runs its command.
        if needs.footprint.is_mpi() && task.program.files.is_some() {
            let sharing = self.bits(|site| site.staging() == Staging::Shared);
            needs.named_sites = Some(needs.named_sites.unwrap_or(u64::MAX) & sharing);
        }
        last.take_if(|last| **last != needs);
        Waiting { task, needs: last.get_or_insert_with(|| Rc::new(needs)).clone(), mishaps: None }
    }

    fn bits(&self, filter: impl Fn(&Site) -> bool) -> u64 {
        self.iter().map(|state| u64::from(filter(&state.site)) << state.id.0).sum()
    }

    pub(crate) fn surveyed(
        &mut self,
        site: SiteId,
        found: Result<SiteCapacity, Problem>,
        effects: &mut Effects,
    ) {
        effects.review_soon();
        let capacity = match found {
            Ok(capacity) => capacity,
            Err(problem) => return self.stop(site, problem, effects),
        };
        let state = &mut self.all[site.0];
        capacity.remarks.iter().for_each(|text| state.tell(text, effects));
        capacity.warnings.iter().for_each(|text| state.warn(text, effects));
        if state.site.adopt_scheduler(&capacity) {
            state.submitter = Submitter::new(&state.site);
            state.env = site_env(&state.site, &self.core_env);
        }
        capacity.caps.lower(&mut state.site);
        state.default_memory = capacity.default_memory;
        state.capacity = Some(capacity);
        state.stopped = None;
    }

    /// What went wrong under the old keys is not held against the new.
    pub(crate) fn reconfigure(
        &mut self,
        id: SiteId,
        site: Site,
        capacity: SiteCapacity,
        effects: &mut Effects,
    ) {
        let state = &mut self.all[id.0];
        state.site = Site { scheduler: state.site.scheduler.clone(), ..site };
        state.scheduler_says = None;
        state.submitter.start_afresh();
        self.surveyed(id, Ok(capacity), effects);
    }

    pub(crate) fn stop(&mut self, site: SiteId, problem: Problem, effects: &mut Effects) {
        let has_others = self.all.len() > 1;
        let state = &mut self.all[site.0];
        if state.stopped.is_none() {
            // Where the run ends with this, its last words give the reason.
            if has_others || state.running > 0 {
                state.warn(format_args!("orders no more pilots: {problem}"), effects);
            }
            state.stopped = Some(problem);
            effects.review_soon();
        }
    }

    pub(crate) fn link_down(&mut self, site: SiteId, why: Problem, effects: &mut Effects) {
        let state = &mut self.all[site.0];
        if state.link_down.as_ref().is_none_or(|outage| outage.why.remedy != why.remedy) {
            state.warn(&why, effects);
        }
        match &mut state.link_down {
            Some(outage) => outage.why = why,
            none => *none = Some(Outage { since: effects.now(), why, has_stopped_site: false }),
        }
    }

    /// Returns whether it was down.
    pub(crate) fn link_up(&mut self, site: SiteId, effects: &mut Effects) -> bool {
        let state = &mut self.all[site.0];
        let Some(outage) = state.link_down.take() else { return false };
        if outage.has_stopped_site {
            state.stopped = None;
        }
        state.watch.poll_early(effects.now());
        state.tell("connected again", effects);
        for pilot in self.pilots.values_mut().filter(|pilot| pilot.site == site) {
            pilot.was_unattended = true;
        }
        effects.review_soon();
        true
    }

    /// Forgets the pilots of a site whose relay must have cancelled them by now.
    pub(crate) fn give_link_up(&mut self, site: SiteId, effects: &mut Effects) {
        self.pilot_ids(site, |_| true).into_iter().for_each(|id| self.forget_pilot(id, effects));
        if let SiteState { stopped: None, link_down: Some(outage), .. } = &mut self.all[site.0] {
            outage.has_stopped_site = true;
            let problem = outage.why.clone().at("out of reach for longer than orphan_timeout");
            self.stop(site, problem, effects);
        }
    }

    pub(crate) fn note_held_back(&mut self, site: SiteId, why: Option<String>) {
        self.all[site.0].held_back = why;
    }

    /// Returns since when the site has had more pilots on order than it needs, if it has.
    pub(crate) fn note_surplus(
        &mut self,
        site: SiteId,
        has_surplus: bool,
        now: Time,
    ) -> Option<Time> {
        let since = &mut self.all[site.0].surplus_since;
        *since = has_surplus.then(|| since.unwrap_or(now));
        *since
    }

    pub(crate) fn note_default_memory(&mut self, site: SiteId, granted: u64) {
        self.all[site.0].default_memory = Some(granted);
    }

    /// Only once for each site.
    pub(crate) fn warn_of_grant(&mut self, site: SiteId, text: String, effects: &mut Effects) {
        let state = &mut self.all[site.0];
        if !std::mem::replace(&mut state.has_warned_of_grant, true) {
            state.warn(text, effects);
        }
    }

    /// Counts a worker in, with 1, or out, with -1.
    pub(super) fn count_worker(&mut self, site: SiteId, worker: &WorkerRecord, sign: i64) {
        let add = |sum: &mut u32, own: u32| *sum = (i64::from(*sum) + sign * i64::from(own)) as u32;
        add(&mut self.all[site.0].slots, worker.capacity.slots);
        if let Some(pilot) = self.pilot_mut(worker.pilot) {
            add(&mut pilot.cores, worker.capacity.cores);
            if sign > 0 {
                pilot.workers.insert(worker.id)
            } else {
                pilot.workers.remove(&worker.id)
            };
        }
    }

    pub(super) fn task_started(&mut self, site: SiteId, pilot: Option<PilotId>) {
        self.all[site.0].running += 1;
        let Some(pilot) = self.pilot_mut(pilot) else { return };
        pilot.busy += 1;
        if !std::mem::replace(&mut pilot.has_run_task, true) {
            self.all[site.0].submitter.note_health();
        }
    }

    pub(super) fn task_ended(&mut self, site: SiteId, pilot: Option<PilotId>, now: Time) {
        self.all[site.0].running -= 1;
        self.count_busy(pilot, -1, now);
    }

    pub(super) fn count_busy(&mut self, pilot: Option<PilotId>, change: i32, now: Time) {
        if let Some(pilot) = self.pilot_mut(pilot) {
            pilot.busy = pilot.busy.saturating_add_signed(change);
            pilot.last_busy = now;
        }
    }

    fn pilot_mut(&mut self, id: Option<PilotId>) -> Option<&mut Pilot> {
        self.pilots.get_mut(&id?)
    }

    /// `loads` has each worker with its running and its delivering attempts.
    pub(super) fn check(&self, loads: &[(&Worker, u32, u32)]) -> Check {
        for SiteState { id, slots, running, .. } in self.iter() {
            let own = loads.iter().filter(|(worker, ..)| worker.site == *id);
            let found = own.fold((0, 0), |sum, (worker, running, _)| {
                (sum.0 + worker.record.capacity.slots, sum.1 + running)
            });
            require!(found == (*slots, *running), "{id:?} has (slots, running) {found:?}");
        }
        let mut crews = BTreeMap::<PilotId, (usize, u32, u32)>::new();
        for (Worker { record, .. }, running, delivering) in loads {
            let Some(id) = record.pilot else { continue };
            let (workers, cores, busy) = crews.entry(id).or_default();
            *workers +=
                usize::from(self.pilots.get(&id).is_some_and(|it| it.workers.contains(&record.id)));
            *cores += record.capacity.cores;
            *busy += running + delivering;
        }
        for (id, pilot) in &self.pilots {
            let found = crews.get(id).copied().unwrap_or_default();
            let kept = (pilot.workers.len(), pilot.cores, pilot.busy);
            require!(
                found == kept,
                "pilot {id} has (workers, cores, busy) {found:?}, not {kept:?}"
            );
            require!(id.0 < self.next_pilot, "pilot {id}'s number could be used again");
            let has_ended = pilot.record.ended.is_some();
            require!(
                pilot.stage != Stage::Gone || has_ended,
                "pilot {id} has gone, and has no end"
            );
        }
        Ok(())
    }
}
