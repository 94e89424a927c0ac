//! Tasks' memory, their cores and their parts of a GPU.

use crate::EXAMPLES;
use crate::support::{Sandbox, sorted};

/// `hold SIZE` takes that much memory, makes the file `held.TASK`, and stays until `go` exists.
const HOLD: &str = r#"dd if=/dev/zero bs=$1 count=1 iflag=fullblock 2>/dev/null |
    { head -c1 >/dev/null; : >held.$COASTER_TASK_ID; await '[ -e go ]'; cat >/dev/null; }"#;

fn text(row: &serde_json::Value, field: &str) -> String {
    row[field].as_str().unwrap_or_default().to_owned()
}

#[test]
fn a_task_beyond_its_memory_limit_is_ended_whole_and_alone() {
    let sandbox = Sandbox::new();
    // Neither process is beyond the limit by itself, and the shell hides their end.
    let tasks = r#"{"command": "trap 'exit 0' TERM; setsid bash hold 70M & echo $! >pid; bash hold 70M & wait", "memory_limit": "100M"}
        {"command": "bash hold 70M", "memory_limit": "100M"}"#;
    let script = "coaster run -j2 t.jsonl & await 'coaster status | grep \"1 failed\"'
        gone $(cat pid) || exit; touch go; wait $!";
    sandbox.write("hold", HOLD).write("t.jsonl", tasks).sh(script).exits(1).says("out of memory");
    let rows = sandbox.results();
    assert!(text(&rows[0], "error").ends_with("beyond its memory_limit of 100M"), "{rows:?}");
    assert_eq!(rows[0]["signal"], 9);
    assert!(rows[0]["max_rss_bytes"].as_u64().unwrap() > 100 << 20 && rows[1]["state"] == "done");
}

#[test]
fn pages_that_a_tasks_processes_share_count_once_towards_its_limit() {
    let forks = "#include <string.h>\n#include <unistd.h>\n#include <sys/wait.h>
        char pages[60 << 20];
        int main() { memset(pages, 1, sizeof pages); fork(); fork(); sleep(1); while (wait(0) > 0); return 0; }";
    let task = r#"{"command": "./forks", "memory_limit": "150M"}"#;
    let sandbox = Sandbox::new();
    sandbox.write("forks.c", forks).write("t.jsonl", task);
    sandbox.ok("cc -o forks forks.c && coaster run t.jsonl");
}

#[test]
fn a_reservation_kills_nothing_and_one_that_is_far_too_small_is_in_the_summary() {
    let sandbox = Sandbox::new();
    let tasks = r#"{"command": "bash hold 200M", "memory": "20M"}
        {"command": "bash hold 200M", "memory": "150M"}
        {"command": "bash hold 200M"}"#;
    let script = "touch go; coaster run -j2 --set memory_per_node=180M t.jsonl";
    let ran = sandbox.write("hold", HOLD).write("t.jsonl", tasks).sh(script).exits(0);
    ran.says("1 task has a warning: task 1").says("far more than the 20M that it reserved");
}

#[test]
fn a_greedy_task_is_the_kernels_first_choice_and_the_worker_its_last() {
    let sandbox = Sandbox::new();
    let risen = |by| {
        format!("await '(($(</proc/$$/oom_score_adj) >= $(</proc/$PPID/oom_score_adj) + {by}))'")
    };
    let tasks = [
        serde_json::json!({"command": format!("bash hold 50M & {}; touch go; wait", risen(500)), "memory": "10M"}),
        serde_json::json!({"command": format!("{}; await '[ -e go ]'; (($(</proc/$$/oom_score_adj) < 500))", risen(1)), "memory": "1G"}),
    ];
    sandbox.write("hold", HOLD).write("t.jsonl", format!("{}\n{}", tasks[0], tasks[1]));
    sandbox.ok("coaster run -j2 t.jsonl");
}

#[test]
fn where_slurm_would_end_the_step_the_task_furthest_beyond_its_share_goes_first() {
    let sandbox = Sandbox::new();
    let tasks = r#"{"command": "bash hold 250M", "memory": "300M"}
        {"command": "await '[ -e held.1 ]'; bash hold 200M", "memory": "50M"}"#;
    let script = "echo JobAcctGatherParams=OverMemoryKill >slurm.conf
        coaster run --scheduler slurm --set memory_per_node=400M --set max_pilots=1 \
            --set \"setup=export SLURM_CONF=$PWD/slurm.conf\" t.jsonl &
        until coaster status 2>/dev/null | grep -q '1 failed'; do sleep 0.1; done; touch go; wait $!";
    sandbox.write("hold", HOLD).write("t.jsonl", tasks).on("slurm", script).exits(1);
    let rows = sandbox.results();
    assert!(rows[0]["state"] == "done" && rows[0]["attempts"] == 1, "{rows:?}");
    assert!(text(&rows[1], "error").ends_with("other tasks within the node's 400M"), "{rows:?}");
}

const CPUS: &str = "sed -n 's/^Cpus_allowed_list:\\s*//p' /proc/self/status";

#[test]
fn pinned_tasks_have_cpus_of_their_own_out_of_the_workers() {
    let sandbox = Sandbox::new();
    sandbox.write("cpus", CPUS);
    let all = sandbox.ok("bash cpus");
    let numbers = Vec::from_iter(all.trim().split([',', '-']));
    let (first, last) = (numbers[0], numbers[numbers.len() - 1]);
    assert_ne!(first, last, "this test needs two CPUs");
    let run = |cpus: &str, options: &str| {
        sandbox.ok(&format!("rm -rf arrived; taskset -c {cpus} coaster run -j2 {options}"))
    };
    let both = format!("{first},{last}");
    let pinned = run(&both, "--set pin=true --range 1-2 -- 'barrier 2; bash cpus # {}'");
    assert_eq!(sorted(&pinned), sorted(&format!("{first}\n{last}")));
    let unpinned = run(&both, "-- bash cpus");
    // The worker has all its CPUs back after each start.
    let of_worker =
        "--set pin=true -- 'await \"grep -x Cpus_allowed_list:.$0 /proc/$PPID/status\"'";
    run(&both, &of_worker.replace("$0", unpinned.trim()));
    assert_eq!(run(&both, "--set pin=true --cores 2 -- bash cpus"), unpinned);
    assert_eq!(run(last, "--set pin=true --range 1-3 -- bash cpus"), format!("{last}\n").repeat(3));
}

#[test]
fn the_example_of_a_memory_limit_works() {
    let sandbox = Sandbox::new();
    let ran = sandbox.sh(&format!("coaster run {EXAMPLES}/memory-limit.jsonl")).exits(1);
    assert_eq!(ran.says("(greedy): out of memory at a peak of").stdout, "1\n");
}

#[test]
fn the_example_of_shared_gpus_works() {
    let sandbox = Sandbox::new();
    let options = format!("--set gpus_per_node=2 --set max_pilots=1 {EXAMPLES}/shared-gpus.jsonl");
    let stdout = sandbox.run_on("slurm --set nodes.gpus=2", &options).exits(0).stdout;
    assert_eq!(sorted(&stdout), ["infer on 1", "infer on 1", "infer on 1", "train on 0"]);
}

#[test]
fn the_steps_of_a_task_with_part_of_a_gpu_get_that_gpu() {
    let task = r#"{"command": "echo $SLURM_GRES", "gpus": 0.5}"#;
    let sandbox = Sandbox::new();
    let ran = sandbox
        .write("t.jsonl", task)
        .run_on("slurm --set nodes.gpus=2", "--set gpus_per_node=2 t.jsonl");
    assert_eq!(ran.exits(0).stdout, "gpu:1\n");
}
