//! Nodes, networks and schedulers that fail under a run, and a login node that allows little.

use std::path::Path;

use crate::cluster::{Cluster, Kind};
use crate::support::{BINARY, json_lines};

/// `harm` comes while both nodes are full, and `repair` once the run has got over it.
fn survives(harm: impl Fn(&Cluster), repair: impl Fn(&Cluster), reruns: bool) {
    let cluster = Cluster::start(Kind::Slurm, Path::new(BINARY));
    let until = |condition: &str| {
        let ran = cluster.sh(&format!("until {condition}; do sleep 0.2; done"));
        assert_eq!(
            ran.code,
            0,
            "{condition}: {:?}",
            cluster.sh("cat r/coaster.log; coaster status r")
        );
    };
    until(
        "coaster run --detach --dir r --scheduler slurm --set max_pilots=2 --set poll_interval=2s --range 1-200 -- \
        'until [ -e go ]; do sleep 0.3; done; echo {}'",
    );
    until("coaster status r | grep -q '16 running'");
    harm(&cluster);
    if reruns {
        until("grep -q 'lost the worker on node2' r/coaster.log");
    } else {
        until("grep -q 'does not answer' r/coaster.log");
    }
    repair(&cluster);
    until("touch go; coaster stop r");
    let rows = json_lines(&cluster.sh("coaster results r").stdout);
    assert!(rows.len() == 200 && rows.iter().all(|row| row["state"] == "done"), "{rows:?}");
    assert_eq!(rows.iter().filter(|row| row["attempts"] != 1).count(), if reruns { 8 } else { 0 });
    until("! cluster-queue | grep -q .");
}

#[test]
#[ignore = "needs Docker"]
fn a_run_survives_what_happens_to_nodes_and_to_the_scheduler() {
    // Side by side, since each waits a minute for a silent node.
    std::thread::scope(|scope| {
        scope.spawn(|| {
            survives(|c| c.docker(&["kill"], "node2"), |c| c.docker(&["start"], "node2"), true)
        });
        scope.spawn(|| {
            survives(|c| c.docker(&["pause"], "node2"), |c| c.docker(&["unpause"], "node2"), true)
        });
        scope.spawn(|| survives(|c| c.plug("node2", false), |c| c.plug("node2", true), true));
        scope.spawn(|| {
            survives(
                |c| drop(c.as_root("pkill -9 slurmctld")),
                |c| drop(c.as_root("slurmctld")),
                false,
            )
        });
    });
}

#[test]
#[ignore = "needs Docker"]
fn five_hundred_workers_fit_within_a_login_nodes_limits() {
    let cluster = Cluster::start(Kind::Slurm, Path::new(BINARY));
    let start = "ulimit -u 128 -n 1024 -v 1048576
        coaster run --detach --dir r --scheduler manual --range 1-2000 -- flock -s gate echo";
    assert_eq!(cluster.sh(start).code, 0);
    cluster.as_root(
        "cd /home/alice; exec 9>gate; flock 9
        for n in $(seq 500); do coaster worker --access r/access --cores 1 9>&- & done
        until coaster status r | grep -q '500 of 500 slots'; do sleep 0.5; done; flock -u 9; wait",
    );
    let status = cluster.sh("coaster stop r; coaster status r").stdout;
    assert!(status.contains("finished") && status.contains("2000 done"), "{status}");
}
