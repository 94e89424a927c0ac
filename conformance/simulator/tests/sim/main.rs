//! The engine and the workers in the simulator. To print a seed's whole story:
//! `SEED=7 cargo test -p simulator --test sim replay -- --ignored --nocapture`.

#![allow(clippy::unwrap_used)]

mod checkers;
mod faults;
mod planning;
mod regressions;
mod seeds;
mod workloads;

use std::time::Duration;

use coaster_engine::site::Site;
use lrm_mocks::Profile;
use simulator::{Batch, FileUse, Outcome, Place, Scenario, simulate};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);
const HOUR: Duration = Duration::from_hours(1);

/// A profile with its overrides, and a site's settings.
fn place(name: &str, cluster: &str, settings: &str) -> Place {
    let words: Vec<&str> = cluster.split(' ').collect();
    let settings = ["scheduler=slurm"].into_iter().chain(settings.split_whitespace());
    let keys = serde_json::Map::from_iter(settings.map(|setting| {
        let (key, value) = setting.split_once('=').unwrap();
        (key.to_owned(), value.parse().unwrap_or(serde_json::json!(value)))
    }));
    let given = keys.keys().cloned().collect();
    let site =
        Site { name: name.to_owned(), given, ..serde_json::from_value(keys.into()).unwrap() };
    Place::new(site, Profile::load(words[0], &words[1..]).unwrap())
}

fn scenario(cluster: &str, settings: &str, batch: Batch) -> Scenario {
    Scenario {
        places: vec![place("a", cluster, settings)],
        batches: vec![batch],
        ..Scenario::default()
    }
}

#[track_caller]
fn run(scenario: &Scenario) -> Outcome {
    simulate(scenario).unwrap_or_else(|violation| panic!("{violation}"))
}

fn declared(count: u32, time: Duration) -> Batch {
    let mut batch = Batch::new(count, time);
    batch.requirements.time = Some(time);
    batch
}

fn with_files(count: u32, time: Duration, copy_time: Duration) -> Batch {
    Batch { files: Some(FileUse { copy_time, ..FileUse::default() }), ..Batch::new(count, time) }
}
