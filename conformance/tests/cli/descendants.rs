//! A task is all of its processes.

use crate::support::Sandbox;

/// Ways in which a process gets away from its parent, its group, its session and its environment.
const ESCAPES: [&str; 4] =
    ["(@ &)", "(setsid @ &)", "(timeout 300 @ &)", "(env -i setsid @ >&- 2>&- &)"];

#[test]
fn a_task_is_done_only_when_its_writers_are() {
    let sandbox = Sandbox::new();
    // Each writer begins only after the task's own process has gone.
    sandbox.write(
        "late",
        "until ! grep -qs '^State:.[^Z]' /proc/$1/status; do sleep 0.02; done; sleep 0.2; cat >$2",
    );
    let mut lines: Vec<String> =
        ESCAPES.iter().map(|way| way.replace('@', "bash late $$ out$COASTER_TASK_ID")).collect();
    lines.push("bash late $$ out5 &".to_owned());
    lines.push("seq 300 | tee >(bash late $$ out6) >/dev/null".to_owned());
    sandbox.write("t", lines.join("\n"));
    assert_eq!(sandbox.ok("coaster run -j3 t && ls out* | wc -l && wc -l <out6"), "6\n300\n");
    assert!(sandbox.column("warning").iter().all(serde_json::Value::is_null));
}

#[test]
fn what_outlasts_the_wait_is_killed_and_named() {
    let sandbox = Sandbox::new();
    sandbox.write("t", "setsid sleep 300 & echo $! >daemon; await 'grep sleep /proc/$!/comm'; echo end\nawait 'gone $(cat daemon)'\nsleep 300 &");
    let ran = sandbox.sh("coaster run -qj1 --set background_timeout=500ms t");
    ran.exits(1).says("it left sleep running");
    assert_eq!(sandbox.column("state"), ["done", "done", "failed"]);
    let rows = sandbox.results();
    assert!(
        rows[0]["warning"].as_str().unwrap().contains("killed") && rows[1]["warning"].is_null()
    );
}

#[test]
fn a_timeout_holds_for_what_a_task_left_running_and_a_failure_does_not_wait_for_it() {
    let sandbox = Sandbox::new();
    sandbox.write("t", "sleep 900 & echo started");
    sandbox.sh("coaster run -j1 --timeout 500ms t").exits(1).says("timed out");
    sandbox.write("t", "sleep 900 & exit 3");
    sandbox.sh("coaster run -j1 --set background_timeout=1h t").exits(1).says("exit code 3");
}

#[test]
fn a_timeout_or_a_cancellation_ends_all_of_a_task_and_nothing_else() {
    for way in ESCAPES {
        for (timeout, end) in [(r#", "timeout": "2s""#, ":"), ("", "coaster cancel --task 1")] {
            let sandbox = Sandbox::new();
            sandbox.write("stay", "echo $$ >pid$1; exec sleep 300");
            let task = |id| format!("{}; sleep 300", way.replace('@', &format!("bash stay {id}")));
            let lines = format!(
                "{{\"command\": \"{}\"{timeout}}}\n{{\"command\": \"{}\"}}",
                task(1),
                task(2)
            );
            let script = format!(
                "coaster run -j2 t.jsonl 2>/dev/null & await '[ -s pid1 -a -s pid2 ]'; {end} 2>/dev/null
                await 'coaster results --task 1 | grep -E \"failed|cancelled\"'
                for id in 1 2; do gone $(cat pid$id); echo $?; done; coaster cancel 2>/dev/null; wait"
            );
            assert_eq!(sandbox.write("t.jsonl", lines).ok(&script), "0\n1\n", "{way} {end}");
        }
    }
}

#[test]
fn usage_counts_children_that_nobody_waited_for() {
    let sandbox = Sandbox::new();
    sandbox.write("hold", "dd if=/dev/zero bs=100M count=1 2>/dev/null | { head -c1 >/dev/null; : >full$1; sleep 300; }");
    let script = "coaster run -j1 -- 'bash hold 1 & setsid bash hold 2 & wait' & await '[ -e full1 -a -e full2 ]'
        coaster cancel --task 1; wait";
    sandbox.ok(script);
    assert!(
        sandbox.column("max_rss_bytes")[0].as_f64().unwrap() > 200e6,
        "{:?}",
        sandbox.results()
    );
}

#[test]
fn a_shells_codes_for_signals_are_explained() {
    let ran =
        Sandbox::new().sh("coaster run -j2 -- 'bash -c \"kill -{} \\$\\$\"; exit' ::: KILL SEGV");
    ran.exits(1)
        .says("exit code 137 (a command was killed by SIGKILL, often for lack of memory)")
        .says("exit code 139 (a command was killed by SIGSEGV");
}

#[test]
fn tasks_end_when_both_of_a_workers_processes_are_killed() {
    // Once the second task runs, the worker has finished starting the first.
    let tasks = "sleep 300 & echo $PPID $$ $! >pids; wait\ntouch second";
    let script = r#"coaster run --scheduler manual tasks 2>/dev/null & core=$!
        await 'coaster status'; coaster worker --cores 2 --access coaster-runs/001/access & guardian=$!
        await '[ -s pids ] && [ -e second ]'; read worker task child <pids
        kill -STOP $worker $guardian; kill -9 $guardian $worker
        timeout 20 bash -c "await 'gone $task && gone $child'"; code=$?; kill -9 $core $child; exit $code"#;
    Sandbox::new().write("tasks", tasks).ok(script);
}

#[test]
fn a_script_with_no_first_line_runs_where_the_c_library_hides_a_failed_start() {
    let sandbox = Sandbox::new();
    // As in glibc 2.17, whose child exits 127 and tells its parent nothing.
    let old_library = "#define _GNU_SOURCE\n#include <dlfcn.h>\n#include <unistd.h>
        int posix_spawn(pid_t *pid, const char *path, void *a, void *b, char **argv, char **env) {
            int (*real)() = dlsym(RTLD_NEXT, \"posix_spawn\");
            char *fail[] = {\"sh\", \"-c\", \"exit 127\", 0};
            return real(pid, path, a, b, argv, env) ? real(pid, \"/bin/sh\", a, b, fail, env) : 0;
        }";
    let script =
        "cc -std=gnu99 -shared -fPIC -o old.so old.c; echo 'echo ran' >script; chmod +x script
        LD_PRELOAD=$PWD/old.so coaster run -j1 -- ./script";
    assert_eq!(sandbox.write("old.c", old_library).ok(script), "ran\n");
}

#[test]
fn a_worker_goes_on_when_its_log_cannot_be_written() {
    let script = "coaster run --scheduler manual -- 'echo started >>log; await \"[ -e go ]\"' 2>/dev/null & core=$!
        await 'coaster status'; coaster worker --access coaster-runs/001/access 2>/dev/full & worker=$!
        await '[ -s log ]'; kill -9 $core; wait $core; coaster resume --detach >/dev/null
        await \"gone $worker || coaster status | grep '1 running'\"; gone $worker && coaster cancel
        touch go; coaster stop; coaster results | grep -c '\"done\"'; cat log";
    assert_eq!(Sandbox::new().ok(script), "1\nstarted\n");
}

#[test]
fn an_input_that_shows_late_is_waited_for() {
    let sandbox = Sandbox::new();
    // The later task makes it, so it is missing when the first would start.
    let tasks = r#"{"command": "cat late", "inputs": ["late"]}
        {"command": "pwd -P >/dev/null", "cwd": "sub"}
        {"command": "echo there >draft; mv draft late; mkdir sub"}"#;
    assert_eq!(sandbox.write("t.jsonl", tasks).ok("coaster run -j3 t.jsonl"), "there\n");
}

#[test]
fn an_old_output_and_a_link_that_leads_out_are_warned_of() {
    let sandbox = Sandbox::new();
    let tasks = r#"{"command": "true", "outputs": ["old"]}
        {"command": "echo x >away/new", "outputs": ["away/new"]}
        {"command": "echo again >folder/file", "outputs": ["folder"]}"#;
    let script = "mkdir folder ../elsewhere; touch old folder/file; ln -s ../elsewhere away; coaster run -j1 t.jsonl";
    sandbox.write("t.jsonl", tasks).sh(script).exits(0).says("the task did not write it");
    let warnings = sandbox.column("warning");
    assert!(warnings[1].as_str().unwrap().contains("through a link") && warnings[2].is_null());
}
