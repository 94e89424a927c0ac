//! The production engine and the production workers' state machine in virtual time, against the
//! mocks' scheduling model.
//!
//! The store, the links, the disks and the tasks' processes are stand-ins that keep their
//! contracts. All chance comes from the scenario's seed, so a seed replays exactly.
//!
//! Every item is internal to the Coaster workspace, and may change in any release.

mod agenda;
mod check;
mod cluster;
mod core;
mod fault;
mod link;
mod random;
mod scenario;
mod staging;
mod store;
mod worker;

use std::time::Duration;

use agenda::{Agenda, Happening, START};
use check::Checker;
pub use check::{Invariant, Violation};
use cluster::Cluster;
use coaster_engine::{Ending, Event};
pub use scenario::{After, Batch, Defects, Fault, FileUse, Outcome, Place, Scenario, SiteOutcome};
use store::Store;
use worker::Worker;

use crate::core::Core;

struct World<'a> {
    scenario: &'a Scenario,
    observer: &'a mut dyn FnMut(&Event),
    random: fastrand::Rng,
    agenda: Agenda,
    core: Core,
    store: Store,
    clusters: Vec<Cluster>,
    workers: Vec<Worker>,
    checker: Checker<'a>,
    /// Workers that are to get a marker after the engine's next actions.
    unmarked: Vec<usize>,
    /// Of the last core.
    ending: Option<Ending>,
}

/// Runs a scenario to its end, or to the first broken invariant.
pub fn simulate(scenario: &Scenario) -> Result<Outcome, Violation> {
    observe(scenario, &mut |_| {})
}

/// The same, showing `observer` all that the engine is told.
pub fn observe(
    scenario: &Scenario,
    observer: &mut dyn FnMut(&Event),
) -> Result<Outcome, Violation> {
    let mut random = fastrand::Rng::with_seed(scenario.seed);
    let store = Store::new(scenario, &mut random);
    let mut world = World {
        scenario,
        observer,
        random,
        agenda: Agenda::new(),
        core: Core::new(scenario, 0, START),
        checker: Checker::new(scenario, &store),
        store,
        clusters: scenario.places.iter().map(Cluster::new).collect(),
        workers: Vec::new(),
        unmarked: Vec::new(),
        ending: None,
    };
    world.plan_faults();
    world.start_core();
    loop {
        world.step();
        if let Some(violation) = world.checker.violation.take() {
            return Err(violation);
        } else if let Some(ending) = world.ending.take() {
            return world.checker.conclude(ending, &world.store);
        }
    }
}

impl World<'_> {
    /// Goes to the next moment at which anything happens.
    fn step(&mut self) {
        let timers = self.clusters.iter().filter_map(|cluster| cluster.model.next_deadline());
        let next = timers.chain(self.agenda.next_time()).chain(self.core.deadline()).min();
        self.agenda.now = self.agenda.now.max(next.expect("a core is up, or is to be started"));
        self.checker.time_passes(
            self.agenda.now,
            self.core.engine(),
            &self.workers,
            &self.clusters,
        );
        for site in 0..self.clusters.len() {
            self.run_scheduler(site);
        }
        while let Some(happening) = self.agenda.pop_due() {
            match happening {
                Happening::Engine(event) => self.tell(event),
                Happening::Store(step) => self.store_step(step),
                Happening::Cluster(site, call) => self.cluster_step(site, call, true),
                Happening::Worker(index, step) => self.worker_step(index, step),
                Happening::Link(index, traffic) => self.link_step(index, traffic),
                Happening::Copy(index, copy) => self.copy_step(index, copy),
                Happening::Fault(fault) => self.inflict(fault),
                Happening::RelayGivesUp(site) => self.relay_gives_up(site),
                Happening::LinkMends(site) => self.mend_link(site),
                Happening::CoreStarts => self.resume(),
            }
        }
        self.advance_core();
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

    fn happens(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.random.f64() < chance
    }
}

/// Moves a time by so many seconds, either way.
fn shift(time: Duration, seconds: i64) -> Duration {
    let size = Duration::from_secs(seconds.unsigned_abs());
    if seconds < 0 { time.saturating_sub(size) } else { time + size }
}
