//! Watching a run, and ending it early.

use serde_json::{Value, json};

use crate::support::{Sandbox, json_lines};

/// Starts two tasks that never end, with one more queued.
const STUCK: &str =
    "set -m; coaster run -j2 -- 'echo $$ >pid{}; [ {} = 3 ] || sleep 300' ::: 1 2 3 & core=$!
    await '[ -s pid1 -a -s pid2 ] && coaster status | grep \"2 running\"'";

#[test]
fn a_live_run_answers_status_and_results() {
    let script =
        format!("{STUCK}; coaster status --json; coaster results; coaster cancel; wait $core");
    let lines = json_lines(&Sandbox::new().sh(&script).exits(130).stdout);
    assert_eq!(
        lines[0]["tasks"],
        json!({"queued": 1, "running": 2, "done": 0, "failed": 0, "cancelled": 0})
    );
    assert_eq!(lines[0]["sites"][0]["slots"], json!({"total": 2, "used": 2}));
    assert_eq!(
        lines[1..].iter().map(|row| &row["state"]).collect::<Vec<_>>(),
        ["running", "running", "queued"]
    );
}

#[test]
fn cancel_ends_the_run_and_its_tasks() {
    let sandbox = Sandbox::new();
    sandbox.ok(&format!(
        "{STUCK}; coaster cancel && gone $(cat pid1) && gone $(cat pid2); code=$?; wait; exit $code"
    ));
    assert_eq!(sandbox.column("state"), ["cancelled"; 3]);
}

#[test]
fn cancelling_some_tasks_lets_the_rest_run() {
    let sandbox = Sandbox::new();
    sandbox.sh(&format!("{STUCK}; coaster cancel --task 1 2; wait $core")).exits(1);
    assert_eq!(sandbox.column("state"), ["cancelled", "cancelled", "done"]);
}

#[test]
fn a_task_deep_in_the_backlog_can_be_cancelled() {
    let sandbox = Sandbox::new();
    sandbox.ok("coaster run -j1 --range 1-40000 -- 'touch started; sleep 300 # {}' &
        await '[ -e started ]'; coaster cancel --task 2,39999; coaster status --json >status
        coaster results | grep cancelled >rows; coaster cancel; wait");
    assert_eq!(json_lines(&sandbox.read("status"))[0]["tasks"]["queued"], 39997);
    let ids: Vec<Value> =
        json_lines(&sandbox.read("rows")).iter().map(|row| row["id"].clone()).collect();
    assert_eq!(ids, [2, 39999]);
}

#[test]
fn ctrl_c_stops_the_tasks_and_leaves_them_queued() {
    let sandbox = Sandbox::new();
    let script = format!(
        "{STUCK}; kill -INT -- -$core; wait $core; echo $?; gone $(cat pid1) && gone $(cat pid2)"
    );
    assert_eq!(sandbox.ok(&script), "130\n");
    assert_eq!(sandbox.column("state"), ["queued"; 3]);
}

#[test]
fn a_closed_pipe_ends_the_run_and_its_worker() {
    let script = "coaster run -j2 --range 1-100000 -- 'echo $PPID # {}' | head -1 >worker
        echo ${PIPESTATUS[0]}; gone $(cat worker)";
    assert_eq!(Sandbox::new().ok(script), "130\n");
}

#[test]
fn with_several_live_runs_cancel_needs_a_name() {
    let script =
        "for n in 1 2; do coaster run -j1 -- \"touch $n; sleep 300\" & await \"[ -e $n ]\"; done
        coaster cancel; code=$?; coaster cancel coaster-runs/002; coaster cancel; wait; exit $code";
    Sandbox::new().sh(script).exits(2).says("name one of coaster-runs/001, coaster-runs/002");
}

#[test]
fn too_many_failures_drain_the_run() {
    let sandbox = Sandbox::new();
    let failed = || sandbox.json("coaster status --json")["tasks"]["failed"].clone();
    sandbox
        .sh("coaster run -j1 --range 1-500 -- false")
        .exits(3)
        .says("the first 100 tasks all failed");
    assert_eq!(failed(), 100);
    sandbox.sh("coaster run -j1 --range 1-500 --max-failures 3 -- test {} -lt 50").exits(3);
    assert_eq!(failed(), 3);
    sandbox.sh("coaster run -j1 --range 1-150 -- test {} = 1").exits(1);
    assert_eq!(failed(), 149);
}

#[test]
fn a_killed_worker_leaves_no_task_running_and_costs_no_retry() {
    let sandbox = Sandbox::new();
    let task = "if [ $COASTER_ATTEMPT = 1 ]; then echo $$ >pid; kill -KILL $PPID; sleep 300; fi; gone $(cat pid)";
    sandbox.sh(&format!("coaster run -j1 -- '{task}'")).exits(0).says("lost the worker");
    assert_eq!(sandbox.column("attempts"), [2]);
}

#[test]
fn the_key_is_private_and_a_local_run_listens_on_loopback_only() {
    let task = r#"stat -c %a r/access/key; port=$(grep -Po '"port":\K\d+' r/access/owner.1)
        grep -c "0100007F:$(printf %04X $port) 00000000:0000 0A" /proc/net/tcp"#;
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.write("t", task).ok("coaster run -j1 --dir r -- bash t"), "600\n1\n");
}
