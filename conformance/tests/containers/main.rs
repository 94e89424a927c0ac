//! Coaster on real schedulers in containers. `docker/README.md` says how to run these.
#![allow(clippy::unwrap_used)]

mod cluster;
#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeMap;
use std::path::Path;

use cluster::{Cluster, Kind};
use support::{BINARY, assert_hellos};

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
    let mut nodes = BTreeMap::<String, (i32, i32)>::new();
    for line in cluster.sh("grep -H . log.*").stdout.lines() {
        let (node, step) = line.split_once(':').unwrap();
        let (now, most) = nodes.entry(node.to_owned()).or_default();
        *now += step.parse::<i32>().unwrap();
        *most = (*most).max(*now);
    }
    assert_eq!(nodes.into_values().collect::<Vec<_>>(), [(0, 8), (0, 8)], "{options}");
}

#[test]
#[ignore = "needs Docker"]
fn slurm_runs_a_thousand_tasks_eight_at_once_on_each_node() {
    let cluster = Cluster::start(Kind::Slurm, Path::new(BINARY));
    run_hellos(&cluster, "--scheduler slurm");
    run_hellos(&cluster, "--scheduler slurm --set max_nodes=2");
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
