//! Random scenarios.

use std::collections::{BTreeMap, BTreeSet};

use coaster_engine::Event;
use simulator::{Fault, Scenario, observe, simulate};

use crate::run;

const QUICK_SEEDS: u64 = 150;

/// The match has no other arm, so a new event must be listed, and then sent.
macro_rules! events {
    ($($kind:ident)*) => {
        const EVENTS: &[&str] = &[$(stringify!($kind)),*];

        fn kind(event: &Event) -> &'static str {
            match event {
                $(Event::$kind { .. } => stringify!($kind)),*
            }
        }
    };
}

events! {
    Inherited Added InputClosed Loaded Found Committed StoreFailed Surveyed Submitted Polled
    Inspected CancelReturned Connected Received Disconnected Delivered LinkDown LinkUp CancelTasks
    Drain End Leave Held Dropped Forgotten Foreseen Reconfigured
}

#[test]
fn random_scenarios_hold_the_invariants_and_send_every_kind_of_event() {
    let mut unsent = BTreeSet::from_iter(EVENTS.iter().copied());
    for seed in 0..QUICK_SEEDS {
        let mut note = |event: &Event| {
            unsent.remove(kind(event));
        };
        let mut scenario = Scenario::random(seed);
        if seed % 3 == 0 {
            scenario.faults.push((crate::SECOND * seed as u32, Fault::NewAccount(0)));
        }
        if let Err(violation) = observe(&scenario, &mut note) {
            panic!("{violation}");
        }
    }
    // Only a service runs tasks again under one core, and the store's own tests cover that.
    assert_eq!(unsent, BTreeSet::from(["Forgotten"]));
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    for seed in 0..10 {
        assert_eq!(run(&Scenario::random(seed)), run(&Scenario::random(seed)));
    }
}

#[test]
#[ignore = "needs SEED"]
fn replay() {
    let mut scenario = Scenario::random(std::env::var("SEED").unwrap().parse().unwrap());
    println!("{scenario:?}");
    scenario.is_traced = true;
    println!("{:?}", run(&scenario));
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_many_seeds() {
    let count = std::env::var("SEEDS").map_or(10_000, |count| count.parse().unwrap());
    let pinned = include_str!("../digests.txt").lines().filter_map(|line| line.split_once(' '));
    let pinned = BTreeMap::from_iter(
        pinned.filter_map(|(seeds, it)| Some((seeds.parse::<u64>().ok()?, it))),
    );
    let (mut digest, mut broken, mut changed) = (blake3::Hasher::new(), Vec::new(), Vec::new());
    for seed in 0..count {
        match simulate(&Scenario::random(seed)) {
            Ok(outcome) => drop(digest.update(format!("{outcome:?}").as_bytes())),
            Err(violation) => broken.push(violation.to_string()),
        }
        let digest = digest.finalize().to_hex();
        if pinned.get(&(seed + 1)).is_some_and(|&pinned| *pinned != *digest) {
            changed.push(format!("{} {digest}", seed + 1));
        }
    }
    assert!(broken.is_empty(), "{} seeds fail:\n{}", broken.len(), broken.join("\n"));
    let changed = changed.join("\n");
    assert!(changed.is_empty(), "outcomes have changed; if meant, digests.txt needs:\n{changed}");
}
