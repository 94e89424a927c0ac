//! Debian's Open MPI and MPICH on real Slurm. `docker/slurm/mpi/world.c` is their program.

use std::path::Path;

use serde_json::{Value, json};

use crate::cluster::{Cluster, Kind};
use crate::support::{BINARY, assert_ready, json_lines, sorted};

struct Site(Cluster);

impl Site {
    fn start() -> Site {
        Site(Cluster::start(Kind::Slurm24, Path::new(BINARY)))
    }

    #[track_caller]
    fn ok(&self, script: &str) -> String {
        let ran = self.0.sh(script);
        assert_eq!(
            ran.code,
            0,
            "{script}: {ran:?}\n{:?}",
            self.0.sh("coaster status r; cat r/coaster.log")
        );
        ran.stdout
    }

    #[track_caller]
    fn until(&self, condition: &str) {
        self.ok(&format!("until {condition}; do sleep 0.1; done"));
    }

    fn write(&self, name: &str, text: &str) {
        self.ok(&format!("cat >{name} <<'END'\n{}\nEND", text.trim_end()));
    }

    fn write_tasks(&self, tasks: impl IntoIterator<Item = Value>) {
        self.write("t.jsonl", &tasks.into_iter().map(|it| format!("{it}\n")).collect::<String>());
    }

    fn results(&self) -> Vec<Value> {
        json_lines(&self.ok("coaster results r"))
    }
}

/// Each task adds its own line to `work` as the last thing that it does.
fn campaign() -> Vec<Value> {
    let prepare = json!({"name": "prepare", "command": "mkdir out && echo prepare >>work"});
    let simulations = (1..=500).map(|number| {
        let obstacle = match number {
            77 => "[ -e mended ]",
            250.. => "until [ -e go ]; do sleep 0.2; done",
            _ => "true",
        };
        let command = format!("{obstacle} && echo {number} >out/{number} && echo {number} >>work");
        json!({"name": "simulate", "command": command, "after": ["prepare"]})
    });
    let worlds = [("openmpi", 4), ("mpich", 4), ("openmpi", 3), ("mpich", 3)].map(|(mpi, ranks)| {
        json!({
            "name": "world",
            "command": format!("$COASTER_MPIRUN world.{mpi} {ranks} && echo {mpi}.{ranks} >>work"),
            "stdout": format!("{mpi}.{ranks}.nodes"),
            "nodes": 2,
            "ranks": ranks,
            "after": ["prepare"],
        })
    });
    let summary = json!({
        "name": "summary",
        "command": "cat out/* *.nodes | wc -l >summary && echo summary >>work",
        "after": ["simulate", "world"],
    });
    [prepare].into_iter().chain(simulations).chain(worlds).chain([summary]).collect()
}

#[test]
#[ignore = "needs Docker"]
fn a_campaign_with_mpi_does_each_tasks_work_once_through_a_crash_and_a_failure() {
    let site = Site::start();
    site.write_tasks(campaign());
    site.ok("coaster run --dir r --scheduler slurm t.jsonl 2>log &
        until [ $(cat work 2>/dev/null | wc -l) -ge 249 ] && coaster status r | grep -q '1 failed'; do
            kill -0 $! || exit; sleep 0.1
        done
        kill -9 $!; touch go");
    let resumed = site.0.sh("coaster resume r");
    assert_eq!(resumed.code, 1, "{resumed:?}");
    let unfinished = site.results().into_iter().filter(|row| row["state"] != "done");
    let unfinished = Vec::from_iter(unfinished.map(|row| json!([row["id"], row["state"]])));
    assert_eq!(unfinished, [json!([78, "failed"]), json!([506, "cancelled"])]);

    site.ok("[ ! -e summary ] && touch mended && coaster resume --failed r");
    assert!(site.results().iter().all(|row| row["state"] == "done"));
    let expected: String = (1..=500).map(|number| format!("{number}\n")).collect();
    let expected = expected + "prepare\nopenmpi.4\nmpich.4\nopenmpi.3\nmpich.3\nsummary";
    assert_eq!(sorted(&site.ok("cat work")), sorted(&expected));
    assert_eq!(site.ok("cat summary"), "504\n");
    for nodes in site.ok("cat *.nodes").lines() {
        let on = |node| nodes.matches(node).count();
        assert!(matches!([on("node1"), on("node2")], [2, 2] | [2, 1] | [1, 2]), "{nodes}");
    }
    site.until("! cluster-queue | grep -q .");
}

/// Both MPIs under their own launchers, and under `srun`.
const WAYS: [(&str, &str); 4] =
    [("openmpi", ""), ("mpich", ""), ("openmpi", "srun"), ("mpich", "srun")];

const ONE_PILOT: &str =
    "--dir r --scheduler slurm --set max_pilots=1 --set max_nodes=2 --set allocation=static";

/// Starts a world with a rank on each node, whose first attempt stays until it is ended.
fn start_world(site: &Site, (mpi, launcher): (&str, &str)) {
    let command =
        format!("[ $COASTER_ATTEMPT = 1 ] || exec sleep 600; $COASTER_MPIRUN world.{mpi} 2 600");
    let world =
        json!({"command": command, "ranks": 2, "cores": 5, "env": {"COASTER_MPI": launcher}});
    // The others keep the pilot, whose end would take the ranks with it.
    site.write_tasks([world].into_iter().chain(vec![json!({"command": "sleep 600"}); 6]));
    site.ok(&format!("rm -rf r; coaster run --detach {ONE_PILOT} t.jsonl"));
    await_ranks(site, 1);
}

fn await_ranks(site: &Site, on_each_node: usize) {
    let wait = format!("until [ $(pgrep -c '^world\\.') = {on_each_node} ]; do sleep 0.1; done");
    for node in ["node1", "node2"] {
        site.0.as_root_on(node, &wait);
    }
}

#[test]
#[ignore = "needs Docker"]
fn no_rank_outlives_a_cancel_or_the_worker_of_either_node() {
    let site = Site::start();
    let cancels = WAYS.map(|way| (way, None));
    let losses = WAYS.into_iter().zip(["node1", "node2", "node2", "node1"].map(Some));
    for (way, lost) in cancels.into_iter().chain(losses) {
        start_world(&site, way);
        match lost {
            Some(node) => drop(site.0.as_root_on(node, "pkill -KILL -n -x coaster")),
            None => drop(site.ok("coaster cancel r --task 1")),
        }
        await_ranks(&site, 0);
        assert!(!site.0.queue().is_empty(), "{way:?} {lost:?}");
        assert!(site.results().iter().all(|row| row["state"] != "failed"), "{:?}", site.results());
        site.ok("coaster cancel r");
        site.until("! cluster-queue | grep -q .");
    }
}

#[test]
#[ignore = "needs Docker"]
fn worlds_are_whole_or_fail_and_the_example_and_the_check_pass() {
    let site = Site::start();
    site.0.as_root("cluster-set def-mem");
    let world = |command: &str, launcher: &str, nodes: u32| {
        let command = format!("$COASTER_MPIRUN {command}");
        // A node holds two ranks of three cores.
        let cores = if nodes == 1 { 1 } else { 3 };
        json!({"command": command, "cores": cores, "ranks": 3, "env": {"COASTER_MPI": launcher}})
    };
    let mut tasks = vec![json!({"command": "srun sh -c 'until [ -e over ]; do sleep 0.2; done'"})];
    for (mpi, launcher) in WAYS {
        tasks.extend([1, 2].map(|nodes| world(&format!("world.{mpi} 3"), launcher, nodes)));
    }
    // Each would succeed as three worlds of one.
    tasks.push(world("sh -c 'world.mpich 1'", "openmpi", 2));
    tasks.push(world("sh -c 'world.openmpi 1'", "mpich", 2));
    let mut endless = world("world.openmpi 3 600", "", 2);
    endless["timeout"] = json!("5s");
    site.write_tasks(tasks.into_iter().chain([endless]));
    site.ok(&format!("coaster run --detach {ONE_PILOT} t.jsonl"));
    site.until("coaster status r | grep '0 queued' | grep -q ' 1 running'");
    await_ranks(&site, 0);
    site.ok("touch over; coaster stop r; true");
    let states = Vec::from_iter(site.results().iter().map(|row| row["state"].clone()));
    assert_eq!(states, [&["done"; 9][..], &["failed"; 3]].concat(), "{:?}", site.results());

    site.write("pi.c", include_str!("../../../examples/mpi/pi.c"));
    site.write("tasks.jsonl", include_str!("../../../examples/mpi/tasks.jsonl"));
    let answers = site.ok("coaster run --scheduler slurm tasks.jsonl");
    assert_eq!(sorted(&answers), ["3.141593 by 6 ranks", "3.142426 by 2 ranks"]);

    let suite = "coaster-conformance --scheduler slurm --yes --only mpi --json report.json";
    assert!(site.ok(suite).contains("4 ranks on 2 nodes\n"));
    assert_ready(&site.ok("cat report.json"), 1, &[]);
    let wrong =
        site.0.sh(&format!("{suite} --set 'mpi=mpiexec.mpich -n {{ranks}} -f {{nodefile}}'"));
    assert!(wrong.code == 1 && wrong.stdout.contains("worlds of their own"), "{wrong:?}");
}
