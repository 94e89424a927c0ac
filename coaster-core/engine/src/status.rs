//! What the engine can tell of a run.

use coaster_protocol::{PilotId, TaskId, WorkerId};
use serde::{Deserialize, Serialize};

use super::pilots::Stage;
use super::workers::Worker;
use super::{Engine, Phase, SiteId, State};
use crate::site::SchedulerKind;
use crate::text::count;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub queued: u64,
    pub running: u64,
    pub done: u64,
    pub failed: u64,
    pub cancelled: u64,
}

impl Tally {
    pub fn of(&mut self, state: State) -> &mut u64 {
        match state {
            State::Queued => &mut self.queued,
            State::Running => &mut self.running,
            State::Done => &mut self.done,
            State::Failed => &mut self.failed,
            State::Cancelled => &mut self.cancelled,
        }
    }

    pub fn finished(&self) -> u64 {
        self.done + self.failed + self.cancelled
    }

    pub fn total(&self) -> u64 {
        self.queued + self.running + self.finished()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub tasks: Tally,
    pub sites: Vec<SiteStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SiteStatus {
    pub name: String,
    pub pilots: PilotCounts,
    pub workers: u32,
    pub slots: SlotCounts,
    /// Tasks.
    pub running: u32,
    /// Why it waits, or orders no more.
    pub waiting: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PilotCounts {
    pub queued: u32,
    pub running: u32,
    /// Of those that the scheduler accepted.
    pub ended: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SlotCounts {
    pub total: u32,
    /// A task of several cores takes as many.
    pub used: u32,
}

#[derive(Clone, Debug)]
pub struct RunningTask {
    pub id: TaskId,
    pub attempts: u32,
    pub worker: WorkerId,
    pub cores: u32,
    pub site: String,
    pub pilot: Option<PilotId>,
    pub host: String,
    pub started: f64,
}

impl Engine {
    pub fn status(&self) -> Status {
        let sites = (0..self.sites.len()).map(|site| self.site_status(SiteId(site)));
        let Tally { queued, running, .. } = self.tally;
        let tasks = Tally {
            queued: queued - self.deliveries,
            running: running + self.deliveries,
            ..self.tally
        };
        Status { tasks, sites: sites.collect() }
    }

    fn site_status(&self, site: SiteId) -> SiteStatus {
        let state = &self.sites[site.0];
        let pilots = PilotCounts {
            queued: self.pilots_of(site).filter(|pilot| pilot.is_on_order()).count() as u32,
            running: self.pilots_of(site).filter(|p| p.stage == Stage::Working).count() as u32,
            ended: state.pilots_ended,
        };
        let workers = self.workers.values().filter(|worker| worker.site == site);
        let used = workers
            .clone()
            .map(|worker| {
                worker.record.capacity.slots - worker.free().slots.min(worker.free().cores)
            })
            .sum();
        let is_capped = state.site.max_tasks.is_some_and(|cap| state.running >= cap.get());
        let on_site = |ids: &mut dyn Iterator<Item = &WorkerId>| {
            let here = ids.filter(|id| self.workers[id].site == site).count() as u64;
            (here > 0).then(|| count(here, "worker"))
        };
        let reasons = [
            state.stopped.as_ref().map(|problem| format!("stopped: {}", problem.one_line())),
            state
                .link_down
                .as_ref()
                .filter(|_| state.stopped.is_none())
                .map(|(_, why)| why.one_line()),
            (!matches!(self.phase, Phase::Running)).then(|| "the run is ending".to_owned()),
            state.awaits_survey().then(|| "asking the scheduler about the site".to_owned()),
            self.why_idle(site),
            (pilots.queued > 0 && state.site.is_batch())
                .then(|| format!("{} in the queue", count(pilots.queued, "pilot"))),
            (state.site.scheduler == SchedulerKind::Manual && state.slots == 0)
                .then(|| "waiting for you to start workers".to_owned()),
            on_site(&mut self.recovery.awaited.keys())
                .map(|workers| format!("waiting for {workers} to reconnect")),
            on_site(&mut self.suspects.iter())
                .map(|workers| format!("{workers} set aside, where tasks fail at once")),
            state.word.clone(),
            is_capped.then(|| "at max_tasks".to_owned()),
            state.held_back.clone().filter(|_| state.site.is_batch() && state.stopped.is_none()),
        ];
        let mut waiting =
            reasons.into_iter().flatten().reduce(|all, next| format!("{all}; {next}"));
        if waiting.is_none() && used < state.slots.max(1) && self.tally.queued == 0 {
            waiting = Some("no task is waiting".to_owned());
        } else if waiting.is_none() && pilots.queued + pilots.running == 0 && state.slots == 0 {
            let why = if self.backlog.is_blind() {
                "reading the tasks"
            } else if self.is_recovering() {
                "waiting for other sites' workers to reconnect"
            } else {
                "no waiting task calls for a pilot here"
            };
            waiting = Some(why.to_owned());
        } else if waiting.is_none() && state.running == 0 {
            let is_there = |worker: &&Worker| worker.site == site && worker.takes_tasks();
            let why = match self.workers.values().find(is_there) {
                _ if self.is_recovering() => "waiting for other sites' workers to reconnect",
                _ if self.is_capped(site) => "at the limit of -j",
                None if pilots.queued > 0 => "its worker is starting",
                None => "its workers are leaving, or have lost their link",
                Some(_) if self.first_for(site).is_none() => "no waiting task can run here",
                Some(_) => "reading the tasks",
            };
            waiting = Some(why.to_owned());
        }
        SiteStatus {
            name: state.site.name.clone(),
            pilots,
            workers: workers.count() as u32,
            slots: SlotCounts { total: state.slots, used },
            running: state.running,
            waiting,
        }
    }

    pub fn running_tasks(&self) -> impl Iterator<Item = RunningTask> {
        self.workers.values().flat_map(|worker| {
            worker.running.values().map(|held| RunningTask {
                id: held.waiting.task.id,
                worker: worker.record.id,
                cores: held.waiting.needs.size.cores,
                attempts: held.waiting.task.history.attempts,
                site: worker.record.site.clone(),
                pilot: worker.record.pilot,
                host: worker.record.node.clone(),
                started: held.since.seconds(),
            })
        })
    }
}
