//! Coaster on real schedulers in containers. `docker/README.md` says how to run these.
#![allow(clippy::unwrap_used)]

mod cluster;
mod faults;
mod grid;
mod look_alikes;
mod memory;
mod mpi;
mod remote;
mod scenarios;
mod settings;
mod suite;
#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;
#[path = "../look_alikes/mod.rs"]
mod table;
mod zoo;

use std::path::Path;

use cluster::{Cluster, Kind};
use support::{BINARY, assert_hellos, peaks};

/// Logs each start and end on its node's own disk order, and holds the first tasks until both
/// nodes are full.
const HELLO: &str = r#"cat >hello <<'END'
echo 1 >>"log.$(hostname)"
until [ "$(cat log.* | wc -l)" -ge 16 ]; do sleep 0.05; done
echo hello "$1"
echo -1 >>"log.$(hostname)"
END
"#;

#[track_caller]
fn run_hellos(cluster: &Cluster, options: &str) {
    let ran = cluster
        .sh(&format!("rm -f log.*; {HELLO} coaster run {options} --range 1-1000 -- bash hello"));
    assert_eq!(ran.code, 0, "{}", ran.stderr);
    assert_hellos(&ran.stdout, 1000);
    assert_eq!(cluster.queue(), [""; 0]);
    assert_eq!(peaks(&cluster.sh("grep -H . log.*").stdout), [8, 8], "{options}");
}

fn one_node_pilots_and_a_two_node_pilot(kind: Kind, scheduler: &str) {
    let cluster = Cluster::start(kind, Path::new(BINARY));
    run_hellos(&cluster, &format!("--scheduler {scheduler}"));
    let detected = cluster.sh("coaster sites detect | grep -v '^pe =' >sites.toml");
    assert_eq!(detected.code, 0, "{}", detected.stderr);
    run_hellos(&cluster, "--set max_nodes=2 --set max_pilots=1");
    if let Kind::Slurm = kind {
        run_hellos(&cluster, "--set max_nodes=2 --set max_pilots=1 --set workers_per_relay=2");
        let complaints = cluster.sh("cat coaster-runs/*/pilots/*.log | grep -c relay");
        assert_eq!((&*complaints.stdout, &*complaints.stderr), ("0\n", ""));
    }
}

#[test]
#[ignore = "needs Docker"]
fn slurm_runs_a_thousand_tasks_eight_at_once_on_each_node() {
    one_node_pilots_and_a_two_node_pilot(Kind::Slurm, "slurm");
}

#[test]
#[ignore = "needs Docker"]
fn sge_runs_a_thousand_tasks_eight_at_once_on_each_node() {
    one_node_pilots_and_a_two_node_pilot(Kind::Sge, "sge");
}

#[test]
#[ignore = "needs Docker"]
fn pbspro_runs_a_thousand_tasks_eight_at_once_on_each_node() {
    one_node_pilots_and_a_two_node_pilot(Kind::PbsPro, "pbspro");
}

#[test]
#[ignore = "needs Docker"]
fn torque_runs_a_thousand_tasks_eight_at_once_on_each_node() {
    one_node_pilots_and_a_two_node_pilot(Kind::Torque, "torque");
}

#[test]
#[ignore = "needs Docker"]
fn slurm_is_left_empty_by_ctrl_c_and_by_a_closed_pipe() {
    let cluster = Cluster::start(Kind::Slurm, Path::new(BINARY));
    for script in [
        "set -m; coaster run --scheduler slurm --range 1-1000 -- 'touch started; sleep 300 # {}' &
         until [ -e started ]; do sleep 0.05; done; kill -INT $!; wait $!",
        "set -o pipefail; coaster run --scheduler slurm --range 1-100000 -- echo | head -1",
    ] {
        let ran = cluster.sh(script);
        assert_eq!(ran.code, 130, "{}", ran.stderr);
        assert_eq!(cluster.queue(), [""; 0]);
    }
}
