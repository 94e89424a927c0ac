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
    assert_eq!(sandbox.ok(run), "a\nlate\n");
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

/// Runs each version of a file in turn, and returns what each printed.
fn versions<const N: usize>(files: [&[&str]; N]) -> [String; N] {
    let sandbox = Sandbox::new();
    files.map(|lines| {
        let ran = sandbox.write("t.jsonl", lines.join("\n")).sh("coaster run -j1 --dir r t.jsonl");
        assert!(ran.code < 2, "{ran:?}");
        ran.stdout.replace('\n', " ")
    })
}

#[test]
fn a_summary_runs_again_whenever_what_it_comes_after_is_another() {
    let a = r#"{"name": "sim", "command": "echo a"}"#;
    let b = r#"{"name": "sim", "command": "echo b"}"#;
    let (alone, sum) = (r#"{"command": "echo sum"}"#, r#"{"command": "echo sum", "after": "sim"}"#);
    let by_ids = r#"{"command": "echo sum", "after": [1, 2]}"#;
    assert_eq!(
        versions([&[a, b, alone], &[a, b, sum], &[a, sum], &[a, b, sum], &[b, a, by_ids]]),
        ["a b sum ", "sum ", "sum ", "b sum ", ""]
    );
}

#[test]
fn what_was_done_after_a_task_that_now_runs_again_is_out_of_date() {
    let sandbox = Sandbox::new();
    let stages = r#"{"command": "cat data"}
{"after": 1, "command": "echo sum"}
{"after_any": 1, "command": "echo tidy"}"#;
    sandbox.write("t.jsonl", stages).write("data", "1\n").ok("coaster run -j1 --dir r t.jsonl");
    let again = sandbox.sh("rm data; coaster resume r --task 1").exits(1);
    again.says("1 task has a warning: task 2 (echo sum): it may be out of date, since task 1 was run again");
    sandbox.write("data", "2\n").write("t.jsonl", format!("{stages}\n// mended"));
    assert_eq!(sandbox.ok("coaster run -j1 --dir r t.jsonl"), "2\nsum\n");
}

#[test]
fn a_line_gets_its_own_result_and_not_a_like_ones() {
    let once = r#"{"command": "echo $X; mkdir once", "retries": 0}"#;
    let other = r#"{"command": "echo $X; mkdir once", "time": "1s"}"#;
    assert_eq!(versions([&[once, other], &[other]]), ["  ", " "]);
    let ranks = |n| format!(r#"{{"command": "echo $COASTER_RANKS", "ranks": {n}}}"#);
    let sandbox = Sandbox::new();
    for n in [1, 2] {
        let printed = sandbox.write("t.jsonl", ranks(n)).ok("coaster run -j2 --dir r t.jsonl");
        assert_eq!(printed, format!("{n}\n"));
    }
    let attempts = json_lines(&sandbox.ok("coaster results r --attempts"));
    assert_eq!(attempts[0]["error"], "before its line was changed: done");
}

#[test]
fn undoing_an_edit_does_the_old_work_again() {
    let [x, v1, v2] = ["x", "v1", "v2"].map(|it| format!(r#"{{"command": "echo {it}"}}"#));
    assert_eq!(versions([&[&x, &v1], &[&v2], &[&v1]]), ["x v1 ", "v2 ", "v1 "]);
}

#[test]
fn files_are_waited_for_in_the_order_of_the_lines_whatever_their_ids() {
    let [a, b, c] = ["a", "b", "c"]
        .map(|it| format!(r#"{{"command": "echo {it}; touch f", "inputs": "f", "outputs": "f"}}"#));
    let first = r#"{"command": "echo first; touch f", "outputs": "f"}"#;
    assert_eq!(
        versions([&[first, &a, &c], &[first, &a, &b, &c], &[first, &c, &b, &a]]),
        ["first a c ", "b c ", "c b a "]
    );
}

#[test]
fn another_command_for_the_same_items_is_no_mending() {
    let sandbox = Sandbox::new();
    sandbox.write("items", "a\n").ok("coaster run -j1 --dir r -- echo first :::: items");
    sandbox.sh("coaster run -j1 --dir r -- echo second :::: items").exits(2).says("already in use");
    let more = sandbox
        .write("items", "a\nb\n")
        .ok("coaster run -j1 --dir r --tag -- echo first :::: items");
    assert_eq!(more, "b\tfirst b\n");
}

#[test]
fn a_task_that_is_cancelled_fails_the_run_although_a_line_was_taken_out() {
    let (sandbox, run) = (Sandbox::new(), "coaster run -j1 --dir r tasks");
    let second = "[ ! -e late ] || { coaster cancel r --task 2; sleep 100; }";
    sandbox.write("tasks", format!("cat late\n{second}")).sh(run).exits(1);
    sandbox.write("tasks", second).ok(run);
    sandbox.write("late", "").sh("coaster resume r --task 1-2").exits(1);
}
