//! What scripts use to follow tasks: `--follow`, `submit --json`, `submit -` and `wait`.

use serde_json::json;

use crate::support::{Sandbox, json_lines};

/// Runs a script beside the service `s`, which has two slots.
fn with_service(sandbox: &Sandbox, script: &str) -> String {
    sandbox.ok(&format!(
        "coaster serve s -j2 --detach >/dev/null; trap 'coaster cancel s' EXIT; set -e\n{script}"
    ))
}

#[test]
fn submit_gives_a_json_line_for_each_task_as_it_ends() {
    let sandbox = Sandbox::new();
    sandbox.write("t", "await 'grep -q fast lines'; echo slow\necho fast; echo why >&2; exit 4\n");
    assert_eq!(with_service(&sandbox, "coaster submit s --wait --json t >lines || echo $?"), "1\n");
    let lines = json_lines(&sandbox.read("lines"));
    let seen = lines.iter().map(|it| json!([it["id"], it["state"], it["stdout"], it["stderr"]]));
    assert_eq!(
        Vec::from_iter(seen),
        [json!([2, "failed", "fast\n", "why\n"]), json!([1, "done", "slow\n", ""])]
    );
}

#[test]
fn submit_starts_a_line_of_stdin_before_the_next_is_written() {
    let script = "(echo touch a; await '[ -e a ]'; echo true) | coaster submit s -
        (echo echo b; await 'grep -q b out'; echo echo c) | coaster submit s --wait - >out; cat out
        printf 'true\\nbad \\\\\\ntrue\\n' | coaster submit s - || echo $?";
    assert_eq!(with_service(&Sandbox::new(), script), "1\n2\nb\nc\n5\n2\n");
}

#[test]
fn a_refused_line_of_stdin_comes_with_the_last_one_that_was_taken() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "t",
        "{\"command\": \"true\"}\n".repeat(600) + r#"{"command": "true", "cores": 999}"#,
    );
    let taken = with_service(&sandbox, "cat t | coaster submit s --jsonl - 2>said | wc -l");
    assert!(sandbox.read("said").contains(&format!("up to stdin:{} were taken", taken.trim())));
}

#[test]
fn wait_returns_once_a_run_has_ended_with_the_tasks_that_it_gained() {
    let script = r#"coaster run -j1 --detach -- 'coaster submit -- false' >/dev/null
        coaster wait; echo $?; coaster status | head -1"#;
    assert_eq!(Sandbox::new().ok(script), "1\ncoaster-runs/001: finished\n");
}

#[test]
fn a_streamed_task_may_wait_for_a_later_one() {
    let sandbox = Sandbox::new();
    let tasks = r#"{"command": "echo first"}
        {"command": "cat made", "after": "maker"}
        {"command": "echo last >made", "name": "maker"}"#;
    sandbox.write("t", tasks);
    assert_eq!(
        with_service(&sandbox, "cat t | coaster submit s --jsonl --wait -k -"),
        "first\nlast\n"
    );
}

#[test]
fn results_follow_a_run_to_its_end_and_say_if_that_came_early() {
    let sandbox = Sandbox::new();
    sandbox.write("t", "await 'grep -q two lines'; echo one\necho two\n");
    sandbox.ok("coaster run -j2 --detach t; coaster results --follow >lines");
    let outputs = json_lines(&sandbox.read("lines")).into_iter().map(|row| row["stdout"].clone());
    assert_eq!(Vec::from_iter(outputs), ["two\n", "one\n"]);
    sandbox.sh("coaster run -j1 --max-failures 1 --range 1-9 -- 'sleep 0.1; false'").exits(3);
    sandbox.sh("coaster results --follow").exits(3).says("only 1 task ended");
}

#[test]
fn output_follows_a_task_from_the_queue_through_its_attempts() {
    let sandbox = Sandbox::new();
    let script = r#"coaster submit s --name first -- 'await "[ -e go ]"'
        coaster submit s --after first --retries 1 -- 'echo try $COASTER_ATTEMPT; await "grep -q try out"; [ $COASTER_ATTEMPT = 2 ]'
        coaster output s --task 2 --follow >out 2>said & await 'grep -q explain said'; touch go; wait $!"#;
    with_service(&sandbox, script);
    assert_eq!(sandbox.read("out"), "try 1\ntry 2\n");
    assert!(sandbox.read("said").contains("starts again, as attempt 2"));
}

#[test]
fn wait_exits_as_its_tasks_did() {
    let script = "printf '%s\\n' true false 'sleep 999' | coaster submit s - >/dev/null
        for options in '--task 1' '--task 1-2' '--timeout 0.1s' '--task 4'; do coaster wait s $options && echo 0 || echo $?; done";
    assert_eq!(with_service(&Sandbox::new(), script), "0\n1\n3\n2\n");
}

#[test]
fn resume_keeps_a_service_open_unless_it_was_stopped_or_a_script_waits_for_it() {
    let script = r#"crash() { kill -9 "$(cat s/access/owner.* | grep -Po '"pid":\K\d+' | tail -1)"; await 'coaster status s | grep dead'; }
        coaster serve s -j2 --set orphan_timeout=1s --detach >/dev/null; crash; coaster resume s --detach >/dev/null
        coaster submit s --wait -- echo open; coaster submit s -- 'await "[ -e go ]"'; crash
        coaster resume s & await 'coaster submit s -- touch go'; wait $! && coaster status s | head -2
        coaster resume s --task 1 --detach >/dev/null; await 'coaster status s | grep finished'"#;
    let counts = "tasks: 0 queued, 0 running, 3 done, 0 failed, 0 cancelled";
    assert_eq!(Sandbox::new().ok(script), format!("open\n2\ns: finished\n{counts}\n"));
}
