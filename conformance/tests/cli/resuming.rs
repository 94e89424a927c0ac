//! What a resumed run remembers, and what it is given afresh.

use crate::support::{Sandbox, json_lines, sorted};

/// Outlasts the TERM of a cancellation.
const STUBBORN: &str = r#"'trap "" TERM; echo {} >>log; await "[ -e go ]"'"#;

#[test]
fn a_cancellation_that_was_acknowledged_outlives_the_core() {
    let sandbox = Sandbox::new();
    let script = format!(
        "coaster run -j2 -- {STUBBORN} ::: 1 2 3 4 & await '[ $(wc -l <log) = 2 ]'
        coaster cancel --task 1 4; kill -9 $!; wait; coaster status --json; touch go"
    );
    assert_eq!(json_lines(&sandbox.ok(&script))[0]["tasks"]["cancelled"], 2);
    assert_eq!(sandbox.column("state"), ["cancelled", "queued", "queued", "cancelled"]);
    sandbox.sh("coaster resume").exits(1);
    assert_eq!(sandbox.column("state"), ["cancelled", "done", "done", "cancelled"]);
    assert_eq!(sandbox.column("attempts"), [1, 1, 1, 0]);
    assert_eq!(sorted(&sandbox.read("log")), ["1", "2", "3"]);
}

#[test]
fn a_service_that_dies_while_it_is_cancelled_stays_cancelled() {
    let sandbox = Sandbox::new();
    let script = format!(
        "coaster serve --dir s -j1 & core=$!; await 'coaster status s'; coaster submit --dir s -- {STUBBORN} ::: 1 2
        await '[ -s log ]'; coaster cancel s & await 'coaster status s | grep -e ending -e \"s: cancelled\"'; coaster results s
        kill -9 $! $core; wait; touch go; coaster serve --dir s --detach; coaster stop s"
    );
    sandbox.ok(&script);
    assert_eq!(sandbox.read("log"), "1\n");
}

#[test]
fn any_task_can_be_run_again() {
    let sandbox = Sandbox::new();
    let script =
        "coaster run -j1 -- 'await \"[ -e go ]\"; echo {} $COASTER_ATTEMPT' ::: a b c >/dev/null &
        await 'coaster status | grep \"1 running\"'; coaster cancel --task 3; touch go; wait
        coaster resume; coaster resume -k --task 1,3";
    assert_eq!(sandbox.sh(script).exits(0).says("--task ID").stdout, "a 2\nc 1\n");
    sandbox.sh("coaster resume --task 2 4").exits(2).says("its ids are 1 to 3");
    assert_eq!(sandbox.column("state"), ["done"; 3]);
}

#[test]
fn a_task_that_has_not_started_is_said_to_have_no_output_yet() {
    let script =
        "coaster run -j1 -- 'touch up; await \"[ -e go ]\" # {}' ::: 1 2 & await '[ -e up ]'
        coaster output --task 2; echo $?; touch go; wait; coaster output --task 2 2>&1; echo $?";
    assert_eq!(Sandbox::new().sh(script).says("task 2 has no output yet").stdout, "3\n0\n");
}

#[test]
fn a_changed_task_file_is_said_not_to_be_used() {
    for tasks in ["list", "-- {} :::: list"] {
        let sandbox = Sandbox::new();
        sandbox.write("list", "false\n").sh(&format!("coaster run -j1 {tasks}")).exits(1);
        let unchanged = sandbox
            .sh("touch list; mkdir a; cd a; SSH_TTY=x coaster resume --failed ../coaster-runs/001");
        assert!(!unchanged.stderr.contains("warning"), "{}", unchanged.stderr);
        sandbox
            .write("list", "true\n\n")
            .sh("coaster resume --failed")
            .exits(1)
            .says("/work/list has changed")
            .says("a new `coaster run`");
    }
}

#[test]
fn a_changed_environment_is_named_and_can_be_taken() {
    let sandbox = Sandbox::new();
    sandbox.sh("OLD=1 coaster run -j1 -- 'echo ${OLD:-none} $MODULE; [ $MODULE ]'").exits(1);
    let kept = sandbox
        .sh("MODULE=secret coaster resume --failed")
        .exits(1)
        .says("(MODULE, OLD)")
        .says("--current-env");
    assert!(kept.stdout == "1\n" && !kept.stderr.contains("secret"), "{kept:?}");
    assert_eq!(sandbox.ok("MODULE=loaded coaster resume --failed --current-env"), "none loaded\n");
}

#[test]
fn output_past_the_limit_that_a_dead_core_took_with_it_is_an_error() {
    let script = "coaster run -j1 --max-output 10K -- 'seq 200000; await \"[ -e go ]\"; seq 9' &
        await 'coaster output --task 1 | grep \"cut here\"'; await '[ $(cat coaster-runs/001/overflow/* | wc -c) -gt 1000000 ]'
        coaster results >/dev/null; kill $!; wait; touch go; coaster resume >out; code=$?
        cmp -s out <(seq 200000; seq 9) && echo whole || echo $code";
    let ran = Sandbox::new().sh(script);
    assert_eq!(ran.says("the output of task 1 is cut").stdout, "3\n");
}

#[test]
fn options_add_to_the_runs_and_a_new_site_file_replaces_them() {
    let sandbox = Sandbox::new();
    sandbox.write("other.toml", "[site.other]\nscheduler = 'local'\nenv.B = 'file'");
    let script = "coaster run -j1 --scheduler local --set env.A=first -- 'echo $A $B $COASTER_ATTEMPT; false'
        coaster resume --failed --set env.B=added --retries 1; coaster resume --failed --sites other.toml";
    assert_eq!(sandbox.sh(script).exits(1).stdout, "first 1\nfirst added 3\nfile 5\n");
}
