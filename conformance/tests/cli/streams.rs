//! Files in place of a task's stdin, stdout and stderr.

use crate::support::Sandbox;

fn errors(sandbox: &Sandbox) -> Vec<String> {
    sandbox.column("error").iter().map(|it| it.as_str().unwrap_or_default().to_owned()).collect()
}

#[test]
fn streams_are_files_in_the_tasks_directory() {
    let sandbox = Sandbox::new();
    let tasks = r#"{"command": "tr a-z A-Z; echo aside >&2", "cwd": "sub", "stdin": "in", "stdout": "new/$(x) y"}
        {"command": "echo 1; echo 2 >&2; echo 3", "stdout": "both", "stderr": "./both"}
        {"command": "echo 4 >&2; echo 5", "stderr": "/dev/stdout"}
        {"command": ["echo", "nothing"], "stdout": "/dev/null"}"#;
    let script = "umask 027; mkdir sub; echo text >sub/in; seq 100 >both; coaster run -j2 t.jsonl";
    let ran = sandbox.write("t.jsonl", tasks).sh(script).exits(0).says("aside");
    assert_eq!(ran.stdout, "4\n5\n");
    assert_eq!([sandbox.read("sub/new/$(x) y"), sandbox.read("both")], ["TEXT\n", "1\n2\n3\n"]);
    assert_eq!(sandbox.ok("stat -c %a sub/new sub/new/*"), "750\n640\n");
}

#[test]
fn a_retry_reads_from_the_start_and_writes_afresh() {
    let sandbox = Sandbox::new();
    let task = r#"{"command": "cat; echo $COASTER_ATTEMPT; [ $COASTER_ATTEMPT = 2 ]", "retries": 1, "stdin": "in", "stdout": "out"}"#;
    assert_eq!(
        sandbox.write("t.jsonl", task).ok("echo a >in; coaster run t.jsonl; cat out"),
        "a\n2\n"
    );
}

#[test]
fn a_file_that_cannot_be_used_fails_the_task_before_it_runs() {
    let sandbox = Sandbox::new();
    let tasks = r#"{"command": "touch ran", "stdin": "missing", "stdout": "kept"}
        {"command": "touch ran", "stdin": "."}
        {"command": "touch ran", "stderr": "t.jsonl/log"}
        {"command": "touch ran", "stdin": "own", "stdout": "./own"}
        {"command": "touch ran", "cwd": "nowhere", "stdout": "log"}"#;
    sandbox
        .write("t.jsonl", tasks)
        .sh("echo old | tee kept >own; coaster run -j5 t.jsonl")
        .exits(1);
    let expected = [
        "stdin missing: No such file",
        "stdin .: Is a directory",
        "stderr t.jsonl/log: Not a directory",
        "stdout ./own: it is the task's stdin too",
        "nowhere: No such file",
    ];
    let errors = errors(&sandbox);
    assert!(errors.iter().zip(expected).all(|(error, words)| error.contains(words)), "{errors:?}");
    assert_eq!(sandbox.ok("ls; cat kept own"), "coaster-runs\nkept\nown\nt.jsonl\nold\nold\n");
}

#[test]
fn a_stdin_and_a_directory_that_show_late_are_waited_for() {
    let tasks = r#"{"command": "cat", "stdin": "late"}
        {"command": "true", "cwd": "sub", "stdout": "log"}
        {"command": "echo there >draft; mv draft late; mkdir sub"}"#;
    assert_eq!(Sandbox::new().write("t.jsonl", tasks).ok("coaster run -j3 t.jsonl"), "there\n");
}

#[test]
fn a_task_waits_for_the_other_end_of_a_fifo_and_holds_up_no_other() {
    let sandbox = Sandbox::new();
    let lonely = r#"{"command": "true", "stdin": "silent"}"#.to_owned() + "\n";
    let tasks = r#"{"command": "cat", "stdin": "fifo"}
        {"command": "true", "stdout": "deaf", "timeout": "1s"}
        {"command": "echo through", "stdout": "fifo"}"#;
    let script = "mkfifo fifo silent deaf; coaster run -j13 t.jsonl &
        await 'coaster status | grep \"2 done\" | grep \"1 failed\"'; coaster cancel >&2; wait";
    sandbox.write("t.jsonl", lonely.repeat(10) + tasks).ok(script);
    assert_eq!(sandbox.ok("coaster output --task 11"), "through\n");
    assert_eq!(errors(&sandbox)[11], "timed out after 1s");
    assert_eq!(sandbox.column("state")[..10], ["cancelled"; 10]);
}

#[test]
fn where_files_are_copied_a_stream_is_declared_and_never_lost_in_silence() {
    let sandbox = Sandbox::new();
    let tasks = r#"{"command": "cat", "stdin": "in", "stdout": "out/a", "inputs": ["in"], "outputs": ["out"]}
        {"command": "cat in", "stdout": "lost", "inputs": ["in"]}
        {"command": "cat", "stdin": "in", "stdout": "b", "outputs": ["b"]}"#;
    sandbox
        .write("t.jsonl", tasks)
        .sh("echo a >in; coaster run --set staging=copy t.jsonl")
        .exits(1);
    assert_eq!(sandbox.read("out/a"), "a\n");
    let errors = errors(&sandbox);
    assert!(errors[1].contains("in `outputs`") && errors[2].contains("in `inputs`"), "{errors:?}");
}
