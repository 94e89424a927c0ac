//! Greedy tasks where memory is really enforced: by Slurm's own watch, and by a cgroup.

use std::path::Path;

use serde_json::{Value, json};

use crate::cluster::{Cluster, Kind};
use crate::support::{BINARY, json_lines};

/// It takes 10 MB at a time, up to 2 GB.
const GREEDY: &str =
    "for i in $(seq 200); do head -c 10M /dev/zero; sleep 0.01; done | tail -n 1 >/dev/null";

/// The larger of the two tasks is within its reservation, and stays until the other has failed.
fn innocent_beside_greedy(cluster: &Cluster) -> Vec<Value> {
    let innocent = "dd if=/dev/zero bs=300M count=1 iflag=fullblock |
        { head -c1 >/dev/null; touch held; until [ -e go ]; do sleep 0.1; done; cat >/dev/null; }";
    let greedy = format!("until [ -e held ]; do sleep 0.1; done; {GREEDY}");
    let tasks = [
        json!({"command": ["bash", "-o", "pipefail", "-c", innocent], "memory": "350M"}),
        json!({"command": greedy, "memory": "50M"}),
    ];
    let script =
        "(until coaster status r 2>&1 | grep -q '[12] failed'; do sleep 0.1; done; touch go) &";
    run(cluster, &tasks, script)
}

fn run(cluster: &Cluster, tasks: &[Value], before: &str) -> Vec<Value> {
    let lines: String = tasks.iter().map(|task| format!("{task}\n")).collect();
    let ran = cluster.sh(&format!(
        "rm -rf r held go; cat >t.jsonl <<'END'\n{lines}END\n{before}
        coaster run --dir r --scheduler slurm --set max_pilots=1 --set memory_per_node=500M t.jsonl"
    ));
    assert_eq!(ran.code, 1, "{ran:?}");
    json_lines(&cluster.sh("coaster results r").stdout)
}

#[track_caller]
fn assert_out_of_memory(row: &Value, cause: &str) {
    let error = row["error"].as_str().unwrap_or_default();
    assert!(error.starts_with("out of memory at a peak of") && error.contains(cause), "{row}");
    assert!(row["max_rss_bytes"].as_u64().unwrap() > 100 << 20 && row["attempts"] == 1, "{row}");
}

#[test]
#[ignore = "needs Docker"]
fn a_greedy_task_is_out_of_memory_and_its_neighbour_lives() {
    let cluster = Cluster::start(Kind::Slurm, Path::new(BINARY));
    cluster.as_root("cluster-set memory-kill");
    let rows = innocent_beside_greedy(&cluster);
    assert!(rows[0]["state"] == "done" && rows[0]["attempts"] == 1, "{rows:?}");
    assert_out_of_memory(&rows[1], "within the node's 500M");

    cluster.as_root("cluster-set");
    for node in ["node1", "node2"] {
        cluster.docker(&["update", "--memory=500m", "--memory-swap=500m"], node);
    }
    let rows = innocent_beside_greedy(&cluster);
    assert!(rows[0]["state"] == "done" && rows[0]["attempts"] == 1, "{rows:?}");
    // The worker and the kernel make the same choice, and either may be first.
    assert_out_of_memory(&rows[1], "");

    let tasks = [GREEDY, "kill -KILL $$"].map(|command| json!({"command": command, "cores": 8}));
    let rows = run(&cluster, &tasks, "");
    assert_out_of_memory(&rows[0], "killed by the kernel");
    assert!(rows[1]["error"].as_str().unwrap().starts_with("killed by signal 9"), "{rows:?}");
}
