//! Running an edited task file against its run.

use crate::support::{Sandbox, json_lines};

fn states(sandbox: &Sandbox) -> String {
    let rows = json_lines(&sandbox.ok("coaster results r"));
    Vec::from_iter(rows.iter().map(|row| row["state"].as_str().unwrap())).join(" ")
}

#[test]
fn new_changed_and_failed_lines_run_and_done_ones_do_not() {
    let (sandbox, run) = (Sandbox::new(), "coaster run -j1 --dir r tasks");
    sandbox.write("tasks", "echo a\necho a\necoh b\ncat late\necho c\n").sh(run).exits(1);
    sandbox.sh(run).exits(2).says("already in use").says("coaster resume --failed r");
    sandbox
        .write("late", "late\n")
        .write("tasks", "echo new\necho a\necho a\necho b\ncat late\necho c\necho a\n");
    let ran = sandbox.sh(run).exits(0).says("3 tasks done already, 2 new, 1 changed");
    assert_eq!(ran.stdout, "b\nlate\nnew\na\n");
    assert_eq!(states(&sandbox), ["done"; 7].join(" "));
    assert_eq!(sandbox.ok("coaster output r --task 3"), "b\n");
    sandbox.sh("cp tasks other; coaster run -j1 --dir r other").exits(2).says("already in use");
}

#[test]
fn a_line_that_is_taken_out_is_not_run_and_fails_nothing() {
    let (sandbox, run) = (Sandbox::new(), "coaster run -j1 --dir r tasks");
    sandbox.write("tasks", "echo a\ncat late\necho b\n").sh(run).exits(1);
    assert_eq!(
        sandbox.write("tasks", "echo b\n").sh(run).exits(0).says("left the task file").stdout,
        ""
    );
    assert_eq!(states(&sandbox), "done cancelled done");
    sandbox.ok("coaster resume r --failed");
    sandbox.write("late", "late\n").write("tasks", "cat late\necho a\n");
    assert_eq!(sandbox.ok(run), "late\n");
}

#[test]
fn what_comes_after_a_new_or_changed_task_runs_again() {
    let (sandbox, run) = (Sandbox::new(), "coaster run -j1 --dir r t.jsonl");
    let stages = r#"{"name": "prepare", "command": "echo prepare"}
{"name": "sim", "after": [1], "command": "echo a"}
{"name": "sum", "after": ["sim"], "command": "echo sum; touch sum", "outputs": ["sum"]}
{"command": "echo plot", "inputs": ["sum"]}
{"command": "echo aside", "after": ["prepare"]}
"#;
    sandbox.write("t.jsonl", stages).ok(run);
    let more = r#"{"name": "sim", "after": [2], "command": "echo b"}"#;
    let longer = format!("{more}\n{}", stages.replace("[1]", "[2], \"cores\": 1"));
    assert_eq!(sandbox.write("t.jsonl", &longer).ok(run), "b\nsum\nplot\n");

    let before = sandbox.ok("coaster results r");
    sandbox.write("t.jsonl", longer.replace("[2]", "[5]")).sh(run).exits(2).says("a cycle");
    assert_eq!(sandbox.ok("coaster results r"), before);
}

#[test]
fn a_task_that_a_dead_cores_worker_may_still_run_is_not_replaced() {
    let sandbox = Sandbox::new();
    sandbox.write("tasks", "touch up; await '[ -e go ]'\n");
    let script = "coaster run -j1 --dir r tasks & await '[ -e up ]'; kill -9 $!; wait
        echo 'echo new' >tasks; coaster run --dir r tasks; echo $?; coaster cancel r; coaster run --dir r tasks";
    assert_eq!(sandbox.sh(script).exits(0).says("may still run its old tasks").stdout, "2\nnew\n");
}
