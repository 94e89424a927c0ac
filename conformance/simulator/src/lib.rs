//! The production engine in virtual time, against the mocks' scheduling model.
//!
//! Only the engine is real: the store, the links and the workers are stand-ins that keep their
//! contracts. All chance comes from the scenario's seed, so a seed replays exactly.
//!
//! Every item is internal to the Coaster workspace, and may change in any release.

mod check;
mod cluster;
mod idle;
mod progress;
mod random;
mod scenario;
mod store;
mod upset;
mod worker;

use std::collections::BTreeMap;
use std::time::Duration;

use check::Checker;
pub use check::{Invariant, Violation};
use cluster::{Call, Cluster};
use coaster_engine::units::Time;
use coaster_engine::{Action, Config, Ending, Engine, Event};
pub use scenario::{Batch, Faults, Outcome, Place, Scenario, SiteOutcome, Upset};
use store::{Store, StoreStep};
use worker::{Step, Worker};

/// The engine takes the time zero for "never".
const START: Duration = Duration::from_hours(1);

enum Happening {
    Engine(Event),
    Store(StoreStep),
    Cluster(usize, Call),
    Worker(usize, Step),
    Upset(Upset),
    Start,
}

/// What is yet to happen, in order of time and then of planning.
#[derive(Default)]
struct Agenda {
    now: Duration,
    planned: u64,
    happenings: BTreeMap<(Duration, u64), Happening>,
}

impl Agenda {
    fn after(&mut self, delay: Duration, happening: Happening) {
        self.planned += 1;
        self.happenings.insert((self.now + delay, self.planned), happening);
    }

    fn pop_due(&mut self) -> Option<Happening> {
        Some(self.happenings.first_entry().filter(|next| next.key().0 <= self.now)?.remove())
    }
}

struct World<'a> {
    scenario: &'a Scenario,
    random: fastrand::Rng,
    agenda: Agenda,
    engine: Engine,
    /// The core has died, and its successor is yet to start.
    is_down: bool,
    store: Store,
    clusters: Vec<Cluster>,
    workers: Vec<Worker>,
    checker: Checker<'a>,
    ending: Option<Ending>,
}

/// Runs a scenario to its end, or to the first broken invariant.
pub fn simulate(scenario: &Scenario) -> Result<Outcome, Violation> {
    let mut world = World::new(scenario);
    loop {
        world.step();
        if let Some(violation) = world.checker.violation.take() {
            return Err(violation);
        } else if let Some(ending) = world.ending.take() {
            return world.checker.conclude(ending, &world.store, &world.clusters);
        }
    }
}

fn config(scenario: &Scenario) -> Config {
    Config {
        job_prefix: "sim-".to_owned(),
        sites: scenario.places.iter().map(|place| place.site.clone()).collect(),
        max_running: scenario.max_running,
        ..Config::default()
    }
}

impl World<'_> {
    fn new(scenario: &Scenario) -> World<'_> {
        let mut random = fastrand::Rng::with_seed(scenario.seed);
        let store = Store::new(scenario, &mut random);
        let mut world = World {
            scenario,
            random,
            agenda: Agenda { now: START, ..Agenda::default() },
            engine: Engine::new(config(scenario), Time(START)),
            is_down: false,
            checker: Checker::new(scenario, &store),
            store,
            clusters: scenario.places.iter().map(Cluster::new).collect(),
            workers: Vec::new(),
            ending: None,
        };
        (0..scenario.places.len()).for_each(|site| world.plan_faults(site));
        scenario
            .upsets
            .iter()
            .for_each(|&(time, upset)| world.agenda.after(time, Happening::Upset(upset)));
        world.start_core();
        world
    }

    fn tell(&mut self, event: Event) {
        self.trace(&event);
        self.engine.handle(Time(self.agenda.now), event);
    }

    /// Goes to the next moment at which anything happens.
    fn step(&mut self) {
        let planned = self.agenda.happenings.keys().next().map(|&(time, _)| time);
        let timers = self.clusters.iter().filter_map(|cluster| cluster.model.next_deadline());
        let next = timers.chain(planned).fold(
            if self.is_down { Duration::MAX } else { self.engine.next_deadline().0 },
            Duration::min,
        );
        self.agenda.now = self.agenda.now.max(next);
        self.checker.time_passes(self.agenda.now, &self.engine, &self.workers, self.is_down);
        (0..self.clusters.len()).for_each(|site| self.run_scheduler(site));
        while let Some(happening) = self.agenda.pop_due() {
            match happening {
                Happening::Engine(event) => self.tell(event),
                Happening::Store(step) => self.store_step(step),
                Happening::Cluster(site, call) => self.cluster_step(site, call, true),
                Happening::Worker(index, step) => self.worker_step(index, step),
                Happening::Upset(upset) => self.upset(upset),
                Happening::Start => self.start_core(),
            }
        }
        if self.is_down {
            return;
        }
        self.engine.advance(Time(self.agenda.now));
        self.checker.check_books(&self.engine);
        while let Some(action) = self.engine.poll_action() {
            match self.scenario.tamper {
                Some(tamper) => tamper(action).into_iter().for_each(|action| self.act(action)),
                None => self.act(action),
            }
        }
    }

    fn act(&mut self, action: Action) {
        self.trace(&action);
        self.checker.engine_acts(&action);
        match action {
            Action::Send(worker, message) => self.send_to_worker(worker, Some(message)),
            Action::Hangup(worker) => self.send_to_worker(worker, None),
            Action::Load { queue, after, limit } => {
                self.ask_store(StoreStep::Load { queue, after, limit })
            }
            Action::Find(worker, tasks) => self.ask_store(StoreStep::Find(worker, tasks)),
            Action::Record(record) => self.store.record(record),
            Action::Commit { mark, .. } => self.ask_store(self.store.commit(mark)),
            Action::Submit(site, order) => self.call(site, Call::Submit(order)),
            Action::Poll(site, _) => self.call(site, Call::Poll),
            Action::Inspect(site, pilots) => self.call(site, Call::Inspect(pilots)),
            Action::Cancel(site, jobs) => self.call(site, Call::Cancel(jobs)),
            Action::Tell(_) | Action::Warn(_) | Action::ListInputs(_) | Action::Deliver(..) => {}
            Action::Exit(ending) => self.ending = Some(ending),
        }
    }

    fn trace(&self, what: &dyn std::fmt::Debug) {
        if self.scenario.is_traced {
            println!("{:.3} {what:?}", (self.agenda.now - START).as_secs_f64());
        }
    }

    /// Up to `most`, in whole milliseconds so that things often coincide.
    fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_millis(self.random.u64(..=most.as_millis() as u64))
    }
}
