//! The invariants. They are judged by what the workers and the scheduler really did, never by the
//! engine's own books.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::time::Duration;

use coaster_engine::{Action, Ending, Engine, Order, Record, Tally};
use coaster_protocol::{AttemptId, Size, TaskId, ToWorker};
use lrm_mocks::model::{Model, Share, State};

use super::cluster::Cluster;
use super::idle::Idleness;
use super::progress::Progress;
use super::store::Store;
use super::worker::Worker;
use super::{Outcome, START, Scenario, SiteOutcome, Upset};

/// No result in this long, beyond the longest task, means that none will come.
const PATIENCE: Duration = Duration::from_hours(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// The engine's counts and indexes agree with what they count.
    Books,
    /// No node runs more than it was granted.
    Grant,
    /// No site goes beyond its limits, or runs a task that names others.
    Limits,
    /// No slot idles for two round trips while a task that fits it waits anywhere.
    Idle,
    /// Every task is recorded once, and none starts again unless its last attempt failed or was lost.
    Once,
    /// A run in which no task can start says why, and its pilots do not come and go for ever.
    Progress,
    /// The run ends, and leaves no pilot.
    End,
}

#[derive(Clone, Debug)]
pub struct Violation {
    pub invariant: Invariant,
    pub seed: u64,
    pub time: Duration,
    pub what: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "seed {}, at {:?}: {:?}: {}", self.seed, self.time, self.invariant, self.what)
    }
}

#[derive(Clone, Copy)]
struct TaskState {
    batch: usize,
    is_waiting: bool,
    is_recorded: bool,
    sent_to: Option<usize>,
    /// The worker on which it runs or has succeeded.
    host: Option<usize>,
}

#[derive(Clone, Default)]
struct Load {
    nodes: u32,
    tasks: u32,
}

pub(super) struct Checker<'a> {
    scenario: &'a Scenario,
    pub(super) violation: Option<Violation>,
    now: Duration,
    last_result: Duration,
    tasks: Vec<TaskState>,
    idleness: Idleness<'a>,
    pub(super) progress: Progress,
    /// A crash may lose the latest starts, and with them their numbers.
    has_crashed: bool,
    /// Slots rightly idle while a core recovers, or for a task that must run alone.
    may_idle: bool,
    /// What no core can see, it cannot count against a limit.
    is_unseen: bool,
    /// Workers that the engine has given up.
    lost: BTreeSet<usize>,
    /// Tasks that wait on each worker, or are on their way there.
    unstarted: BTreeSet<(usize, TaskId)>,
    attempts: HashSet<AttemptId>,
    loads: Vec<Load>,
    sites: Vec<SiteOutcome>,
    /// Granted and busy cores, and their integrals over the time in which tasks waited.
    cores: [u64; 2],
    core_seconds: [f64; 2],
}

impl<'a> Checker<'a> {
    pub(super) fn new(scenario: &'a Scenario, store: &Store) -> Checker<'a> {
        let state = |batch| TaskState {
            batch,
            is_waiting: true,
            is_recorded: false,
            sent_to: None,
            host: None,
        };
        Checker {
            scenario,
            violation: None,
            now: START,
            last_result: START,
            tasks: store.rows.iter().map(|row| state(row.batch)).collect(),
            idleness: Idleness::new(scenario),
            progress: Progress::new(scenario),
            has_crashed: false,
            may_idle: scenario.is_forecast,
            is_unseen: false,
            lost: BTreeSet::new(),
            unstarted: BTreeSet::new(),
            attempts: HashSet::new(),
            loads: vec![Load::default(); scenario.places.len()],
            sites: vec![SiteOutcome::default(); scenario.places.len()],
            cores: [0; 2],
            core_seconds: [0.0; 2],
        }
    }

    fn require(&mut self, invariant: Invariant, holds: bool, what: impl FnOnce() -> String) {
        let what_ends_it = invariant == Invariant::End;
        if !holds && self.violation.is_none() && (!self.scenario.is_forecast || what_ends_it) {
            self.violation = Some(Violation {
                invariant,
                seed: self.scenario.seed,
                time: self.now - START,
                what: what(),
            });
        }
    }

    pub(super) fn check_books(&mut self, engine: &Engine) {
        let flaw = (!self.scenario.is_forecast).then(|| engine.check_invariants().err()).flatten();
        self.require(Invariant::Books, flaw.is_none(), || flaw.unwrap_or_default());
    }

    fn task(&mut self, task: TaskId) -> &mut TaskState {
        &mut self.tasks[task.0 as usize - 1]
    }

    pub(super) fn time_passes(
        &mut self,
        now: Duration,
        engine: &Engine,
        workers: &[Worker],
        is_down: bool,
    ) {
        let seconds = (now - std::mem::replace(&mut self.now, now)).as_secs_f64();
        if self.idleness.is_any_waiting() {
            (0..2).for_each(|kind| self.core_seconds[kind] += self.cores[kind] as f64 * seconds);
        }
        for (site, place) in self.scenario.places.iter().enumerate() {
            self.sites[site].node_seconds += f64::from(self.loads[site].nodes) * seconds;
            let hours = self.sites[site].node_seconds / 3600.0;
            self.require(
                Invariant::Limits,
                self.is_unseen || place.site.max_node_hours.is_none_or(|most| hours <= most + 1e-9),
                || format!("site {site} has used {hours} node-hours"),
            );
        }
        let idle = (!self.may_idle).then(|| self.idleness.overdue(now, engine, workers)).flatten();
        self.require(Invariant::Idle, idle.is_none(), || idle.unwrap_or_default());
        if is_down || self.cores[1] > 0 || !self.idleness.is_any_waiting() {
            self.progress.restart(now);
        }
        let flaw = self.progress.flaw(now, engine);
        self.require(Invariant::Progress, flaw.is_none(), || flaw.unwrap_or_default());
        let wait = self
            .scenario
            .places
            .iter()
            .map(|place| place.profile.delays.queue_wait.0)
            .max()
            .unwrap_or_default();
        let longest = self
            .scenario
            .batches
            .iter()
            .map(|batch| *batch.duration.end())
            .max()
            .unwrap_or_default();
        self.require(
            Invariant::End,
            now < self.last_result + PATIENCE + 4 * (longest + wait),
            || format!("no progress: {:?}", engine.status()),
        );
    }

    pub(super) fn notes(&mut self, upset: Upset) {
        self.may_idle = true;
        if let Upset::Crash(_) = upset {
            self.has_crashed = true;
            self.progress.core_dies();
        }
        self.is_unseen |= upset != Upset::Reset;
    }

    /// After a crash, only what was committed has happened.
    pub(super) fn records_are(&mut self, store: &Store) {
        self.tasks
            .iter_mut()
            .zip(&store.rows)
            .for_each(|(task, row)| task.is_recorded = row.result.is_some());
    }

    pub(super) fn engine_acts(&mut self, action: &Action) {
        self.progress.engine_acts(action);
        match action {
            Action::Send(worker, ToWorker::Run(assignment)) => {
                let task = assignment.attempt.task;
                self.task(task)
                    .sent_to
                    .replace(worker.0 as usize - 1)
                    .map(|earlier| self.unstarted.remove(&(earlier, task)));
                self.unstarted.insert((worker.0 as usize - 1, task));
                self.task_waits(task, false);
            }
            Action::Record(Record::Requeued(task, history)) => {
                self.may_idle |= history.losses >= 2;
                self.task_waits(*task, true);
            }
            Action::Record(Record::Result(result)) => {
                let is_repeat = std::mem::replace(&mut self.task(result.task).is_recorded, true);
                self.require(Invariant::Once, !is_repeat, || {
                    format!("task {} has a second result", result.task)
                });
                self.task_waits(result.task, false);
                self.last_result = self.now;
            }
            Action::Record(Record::Worker(record)) if record.left.is_some() => {
                let index = record.id.0 as usize - 1;
                self.lost.insert(index);
                let held: Vec<_> = self
                    .unstarted
                    .extract_if((index, TaskId(0))..(index + 1, TaskId(0)), |_| true)
                    .collect();
                for (_, task) in held {
                    let waits = !self.task(task).is_recorded;
                    self.task_waits(task, waits);
                }
            }
            Action::Submit(site, _) => self.sites[site.0].submissions.push(self.now - START),
            _ => {}
        }
    }

    pub(super) fn accepted(&mut self, index: usize, order: &Order, model: &Model) {
        let site = &self.scenario.places[index].site;
        let count = |states: &[State]| {
            model.jobs().filter(|job| states.contains(&job.state)).count() as u32
        };
        let (queued, live) =
            (count(&[State::Pending]), count(&[State::Pending, State::Booting, State::Running]));
        for (holds, key) in [
            (live <= site.max_pilots.get(), "max_pilots"),
            (site.max_queued_pilots.is_none_or(|most| queued <= most.get()), "max_queued_pilots"),
            (order.nodes <= site.max_nodes.get(), "max_nodes"),
            (order.nodes.is_multiple_of(site.node_granularity.get()), "node_granularity"),
            (order.walltime <= Some(site.pilot_time.0), "pilot_time"),
            (site.arrays || order.count == 1, "arrays"),
        ] {
            self.require(Invariant::Limits, holds, || {
                format!("{order:?} breaks {key} on site {index}")
            });
        }
        self.sites[index]
            .pilots
            .extend((0..order.count).map(|_| (order.nodes, order.walltime.unwrap_or_default())));
    }

    pub(super) fn job_runs(&mut self, site: usize, shares: &[Share], runs: bool) {
        let (nodes, cores) =
            (shares.len() as u32, shares.iter().map(|share| share.cores.len() as u64).sum::<u64>());
        let load = &mut self.loads[site];
        (load.nodes, self.cores[0]) = if runs {
            (load.nodes + nodes, self.cores[0] + cores)
        } else {
            (load.nodes - nodes, self.cores[0] - cores)
        };
        self.sites[site].pilots_started += u32::from(runs);
    }

    pub(super) fn task_waits(&mut self, task: TaskId, waits: bool) {
        let state = self.task(task);
        if std::mem::replace(&mut state.is_waiting, waits) != waits {
            let batch = state.batch;
            self.idleness.count(batch, waits, self.now);
        }
    }

    /// It was on a worker that died or lost its link, which the engine may not know yet.
    pub(super) fn task_is_out_of_reach(&mut self, task: TaskId) {
        self.task_waits(task, false);
    }

    pub(super) fn task_starts(&mut self, index: usize, worker: &Worker, attempt: AttemptId) {
        let AttemptId { task, number } = attempt;
        let is_new = self.attempts.insert(attempt) || self.has_crashed;
        self.require(Invariant::Once, is_new, || format!("task {task} has two attempts {number}"));
        self.task_waits(task, false);
        let earlier = self.task(task).host.replace(index);
        // A lost worker may still start what it held, and be the later of the two.
        let earlier =
            earlier.filter(|host| !self.lost.contains(host) && !self.lost.contains(&index));
        self.unstarted.remove(&(index, task));
        self.require(Invariant::Once, earlier.is_none(), || {
            format!("task {task} starts again, after worker {earlier:?}")
        });
        let (site, wants) = (
            &self.scenario.places[worker.site].site,
            &self.scenario.batches[self.task(task).batch].wants,
        );
        let slots = site.tasks_per_node.map_or(worker.grant.slots, |tasks| tasks.get());
        let allowed = Size {
            slots,
            cores: worker.grant.cores.max(if site.oversubscribe { slots } else { 0 }),
            ..worker.grant
        };
        self.require(Invariant::Grant, worker.used.fits(allowed), || {
            format!("worker {index} uses {:?} of {allowed:?}", worker.used)
        });
        self.loads[worker.site].tasks += 1;
        self.sites[worker.site].tasks_started += 1;
        self.cores[1] += u64::from(wants.size().cores);
        // A worker that is cut off and given up goes on with its tasks.
        let has_ghosts = self.is_unseen && !self.lost.is_empty();
        let everywhere: u32 = self.loads.iter().map(|load| load.tasks).sum();
        for (holds, key) in [
            (
                has_ghosts
                    || site
                        .max_tasks
                        .is_none_or(|most| self.loads[worker.site].tasks <= most.get()),
                "max_tasks",
            ),
            (has_ghosts || self.scenario.max_running.is_none_or(|most| everywhere <= most), "-j"),
            (wants.sites.is_empty() || wants.sites.contains(&site.name), "its sites"),
        ] {
            self.require(Invariant::Limits, holds, || {
                format!("task {task} breaks {key} on {}", site.name)
            });
        }
    }

    pub(super) fn task_stops(&mut self, index: usize, site: usize, task: TaskId, succeeded: bool) {
        self.task(task).host.take_if(|host| *host == index && !succeeded);
        self.loads[site].tasks -= 1;
        self.cores[1] -= u64::from(self.scenario.batches[self.task(task).batch].wants.size().cores);
    }

    pub(super) fn worker_changed(&mut self, index: usize, worker: &Worker) {
        if !self.may_idle {
            self.idleness.update(index, worker, self.now);
        }
    }

    pub(super) fn conclude(
        mut self,
        ending: Ending,
        store: &Store,
        clusters: &[Cluster],
    ) -> Result<Outcome, Violation> {
        let (mut tasks, mut errors) = (Tally::default(), BTreeMap::new());
        for row in &store.rows {
            let (state, error) =
                row.result.clone().unwrap_or((coaster_engine::State::Queued, None));
            *tasks.of(state) += 1;
            error.into_iter().for_each(|error| *errors.entry(error).or_default() += 1);
        }
        let is_complete = ending == Ending::Complete;
        self.require(Invariant::Once, !is_complete || tasks.queued == 0, || {
            format!("{} tasks have no result", tasks.queued)
        });
        let mut may_stop = false;
        for (cluster, place) in clusters.iter().zip(&self.scenario.places) {
            let faults = &place.faults;
            may_stop |= faults.refuses_all
                || faults.bad_start > 0.0
                || faults.short_grant > 0
                || faults.memory_cap.is_some()
                || !faults.slow_setup.is_zero()
                || place.site.max_node_hours.is_some();
            // The engine names the jobs that a scheduler that stays down will not let it cancel.
            let is_down = faults.outages.iter().any(|outage| {
                outage.contains(&(self.now - START))
                    || outage.contains(&(self.now - START).saturating_sub(Duration::from_secs(25)))
            });
            let left = cluster.model.jobs().find(|job| !job.is_done() && !is_down);
            self.require(Invariant::End, left.is_none(), || {
                format!("{} is left with {left:?}", place.site.name)
            });
        }
        self.require(Invariant::End, is_complete || may_stop, || format!("{ending:?}"));
        let fill = self.core_seconds[1] / self.core_seconds[0].max(f64::MIN_POSITIVE);
        let outcome = Outcome {
            ending,
            duration: self.last_result - START,
            tasks,
            errors,
            fill,
            sites: self.sites,
        };
        self.violation.map_or(Ok(outcome), Err)
    }
}
