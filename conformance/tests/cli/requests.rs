//! What Coaster asks for, against what mocks that parse on their own grant.

use std::time::Duration;

use coaster_engine::Order;
use coaster_protocol::PilotId;
use coaster_service::config::Settings;
use coaster_service::scheduler::{self, Paths, Request};
use lrm_mocks::{Profile, Verdict, verdict};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::support::{Sandbox, fill, peaks};

const DIALECTS: [&str; 6] = ["ppn", "select", "size", "mpp", "cores-as-nodes", "nodes"];

/// A profile, and settings that it honours for any nodes and cores.
const HONOURED: [(&str, &str); 8] = [
    ("slurm", "scheduler=slurm"),
    ("pbspro", "scheduler=pbspro request=select"),
    ("pbspro", "scheduler=pbspro request=ppn"),
    ("torque", "scheduler=torque request=ppn"),
    ("pads", "scheduler=torque request=ppn"),
    ("mercury", "scheduler=torque request=ppn"),
    ("cray", "scheduler=torque request=mpp"),
    ("cray", "scheduler=torque request=ppn"),
];

/// These count cores, so they give the nodes that were meant only when each is taken whole.
const HONOURED_FOR_WHOLE_NODES: [(&str, &str); 6] = [
    ("pads", "scheduler=torque request=cores-as-nodes"),
    ("cray", "scheduler=torque request=size"),
    ("sge", "scheduler=sge pe=mpi8"),
    ("sge", "scheduler=sge pe=fill"),
    ("orthros", "scheduler=sge pe=sec1_all"),
    ("torque", "scheduler=torque request=nodes exclusive=true"),
];

/// The cores on each granted node, on a cluster of six 8-core nodes.
fn granted(
    profile: &str,
    settings: &str,
    nodes: u32,
    cores: u32,
    count: u32,
) -> Result<Vec<u32>, Verdict> {
    let mut site = Settings::named("s");
    settings.split(' ').for_each(|setting| site.assign(setting).unwrap());
    let site = site.site().unwrap();
    let walltime = Duration::from_mins(10);
    let order = Order {
        cores: None,
        name: "pilot".to_owned(),
        first: PilotId(1),
        count,
        nodes,
        walltime: Some(walltime),
        memory: None,
    };
    let request = Request { site: &site, order: &order, cores, walltime };
    let scheduler = scheduler::named(&site.scheduler).unwrap();
    let submit = scheduler.submit(&request, "job.sh").argv;
    let submit: Vec<&str> = submit.iter().map(String::as_str).collect();
    let profile = Profile::load(profile, &["nodes.count=6", "nodes.cores=8"]).unwrap();
    match verdict(&profile, &submit, &scheduler::job_script(scheduler, &request, &Paths::default()))
    {
        Verdict::Granted(grant) => {
            assert_eq!((grant.walltime, grant.elements), (Some(walltime), count as usize));
            Ok(grant.nodes.iter().map(|node| node.cores).collect())
        }
        other => Err(other),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_dialect_that_is_honoured_gets_what_was_meant(nodes in 1..=6u32, cores in 1..=8u32, count in 1..=3u32) {
        let cases = HONOURED.map(|case| (case, cores)).into_iter().chain(HONOURED_FOR_WHOLE_NODES.map(|case| (case, 8)));
        for ((profile, settings), cores) in cases {
            let meant = vec![cores; nodes as usize];
            prop_assert_eq!(granted(profile, settings, nodes, cores, count), Ok(meant), "{} {}", profile, settings);
        }
    }

    /// A pilot reports a short grant exactly when its cores add up to too few.
    #[test]
    fn no_pairing_gets_enough_cores_in_the_wrong_shape(nodes in 1..=6u32) {
        for (profile, scheduler) in [("pbspro", "pbspro"), ("torque", "torque"), ("pads", "torque"), ("cray", "torque")] {
            for dialect in DIALECTS {
                if let Ok(cores) = granted(profile, &format!("scheduler={scheduler} request={dialect}"), nodes, 8, 1) {
                    let is_short = cores.iter().sum::<u32>() < nodes * 8;
                    prop_assert!(is_short || cores == vec![8; nodes as usize], "{} {}: {:?}", profile, dialect, cores);
                }
            }
        }
    }
}

/// Runs a two-node pilot in each dialect, and says what became of it.
fn fates(profile: &str, scheduler: &str) -> [&'static str; 6] {
    DIALECTS.map(|dialect| {
        let options = format!(
            "--scheduler {scheduler} --set request={dialect} --set max_nodes=2 --set max_pilots=1"
        );
        let ran = Sandbox::new().on(
            &format!("{profile} --nodes 2 --cores 8"),
            &format!("coaster run {options} --range 1-16 -- true"),
        );
        match (ran.code, ran.stderr.contains("short grant"), ran.stderr.contains("request")) {
            (0, false, _) => "whole",
            (0, true, true) => "short",
            (3, _, true) => "refused",
            _ => panic!("{profile} {dialect}: {ran:?}"),
        }
    })
}

#[test]
fn on_pbs_pro_a_wrong_dialect_is_refused_or_reported() {
    assert_eq!(
        fates("pbspro", "pbspro"),
        ["whole", "whole", "refused", "refused", "refused", "short"]
    );
}

#[test]
fn on_torque_a_wrong_dialect_is_refused_or_reported() {
    assert_eq!(
        fates("torque", "torque"),
        ["whole", "refused", "short", "short", "refused", "short"]
    );
}

#[test]
fn on_pads_sixteen_pilots_run_exactly_eight_tasks_on_each_node() {
    let sandbox = Sandbox::new();
    let site = "--scheduler torque --queue fast --set max_pilots=16 --set tasks_per_node=8";
    sandbox.on("pads --nodes 16", &fill(site, 128, 300)).exits(0);
    assert_eq!(peaks(&sandbox.read("log")), [8; 16]);
}

#[test]
fn on_pads_pilots_that_share_a_node_run_only_their_grant() {
    let sandbox = Sandbox::new();
    let site = "--scheduler torque --set request=nodes --set max_pilots=7 --set tasks_per_node=8";
    sandbox.on("pads", &fill(site, 7, 100)).exits(0).says("set request = \"ppn\"");
    assert_eq!(peaks(&sandbox.read("log")), [7]);
}
