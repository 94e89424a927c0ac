//! What a task sees, and how its end is recorded.

use serde_json::{Value, json};

use crate::support::{Sandbox, sorted};

#[test]
fn each_kind_of_failure_says_why_and_the_rest_go_on() {
    let sandbox = Sandbox::new();
    let tasks = r#"{"command": "no-such-program"}
        {"command": ["no-such-program", "x"]}
        {"command": "exit 3", "name": "three"}
        {"command": "kill -SEGV $$"}
        {"command": "kill -TERM $$"}
        {"command": "sleep 300", "timeout": "100ms"}
        {"command": "true", "cwd": "missing"}
        {"command": "true"}"#;
    let ran = sandbox.write("t.jsonl", tasks).sh("coaster run -j2 t.jsonl").exits(1);
    ran.says("task 3 (three): exit code 3").says("coaster explain coaster-runs/001 --task 1");
    let errors = sandbox.column("error");
    let expected =
        ["not found", "not found", "code 3", "SIGSEGV", "SIGTERM", "timed out", "missing"];
    for (error, words) in errors.iter().zip(expected) {
        assert!(error.as_str().unwrap().contains(words), "{error} lacks {words}");
    }
    assert_eq!(
        Value::from(sandbox.column("exit_code")),
        json!([127, 127, 3, null, null, null, null, 0])
    );
    assert_eq!(
        Value::from(sandbox.column("signal")),
        json!([null, null, null, 11, 15, 15, null, null])
    );
    assert_eq!(sandbox.ok("coaster results --failed | wc -l"), "7\n");
}

#[test]
fn a_task_that_ignores_term_is_killed() {
    let sandbox = Sandbox::new();
    // The worker's own TERM cannot come before the trap is set, since the timeout is the grace.
    sandbox.sh("coaster run -j1 --timeout 5s -- 'trap \"\" TERM; sleep 300'").exits(1);
    assert_eq!(sandbox.column("signal"), [9]);
}

#[test]
fn retries_are_further_attempts_and_only_the_last_is_printed() {
    let sandbox = Sandbox::new();
    let task = "'echo try $COASTER_ATTEMPT; [ $COASTER_ATTEMPT = {} ]' ::: 1 3 9";
    let ran = sandbox.sh(&format!("coaster run -kj2 --retries 2 -- {task}")).exits(1);
    assert_eq!(ran.stdout, "try 1\ntry 3\ntry 3\n");
    assert_eq!(sandbox.column("attempts"), [1, 3, 3]);
    assert_eq!(sandbox.column("state"), ["done", "done", "failed"]);
}

#[test]
fn a_task_starts_clean() {
    let sandbox = Sandbox::new();
    sandbox.write("t", "grep ^Sig /proc/self/status\nreadlink /proc/self/fd/0\nls /proc/self/fd\n[ $(cut -d' ' -f5 /proc/$$/stat) = $$ ]");
    let stdout = sandbox.ok("trap '' PIPE QUIT; echo unread | coaster run -kj1 t");
    assert!(stdout.contains("SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n"), "{stdout}");
    let users_own = sandbox.ok("ls /proc/self/fd");
    assert!(stdout.ends_with(&format!("/dev/null\n{users_own}")), "{stdout}");
}

#[test]
fn the_later_source_of_a_variable_wins() {
    let sandbox = Sandbox::new();
    let echo = r#""command": "echo $A $B $C $D $COASTER_TASK_ID $COASTER_CORES $OMP_NUM_THREADS ${PWD##*/}""#;
    sandbox.write("t.jsonl", format!("{{{echo}, \"cores\": 2}}\n{{{echo}, \"cwd\": \"sub\", \"env\": {{\"D\": \"task\", \"OMP_NUM_THREADS\": 7}}}}"));
    let stdout = sandbox.ok("mkdir sub; A=me B=me C=me D=me coaster run -kj2 t.jsonl \
        --set 'setup=export B=setup C=setup D=setup' --set env.C=site --set env.D=site");
    assert_eq!(stdout, "me setup site site 1 2 2 work\nme setup site task 2 1 7 sub\n");
}

#[test]
fn a_direct_start_cannot_be_told_from_bash() {
    let sandbox = Sandbox::new();
    sandbox.ok("echo 'echo no shebang' >script; chmod +x script; touch unrunnable");
    for line in [
        "env",
        "./script",
        "./unrunnable",
        "echo --version",
        "echo a  b",
        "pwd",
        "date",
        "false",
        "-x",
    ] {
        let run = |line: &str| {
            let script = format!(
                "date() {{ echo function; }}; export -f date; echo '{line}' >t; coaster run -j1 t"
            );
            let stdout = sandbox.sh(&script).stdout;
            // Bash writes exported functions anew.
            let lines = sorted(&stdout)
                .into_iter()
                .filter(|line| !line.starts_with([' ', '}']) && !line.starts_with("BASH_FUNC"));
            (lines.map(str::to_owned).collect::<Vec<_>>(), sandbox.column("exit_code"))
        };
        assert_eq!(run(line), run(&format!("{line} # needs bash")), "{line}");
    }
}

#[test]
fn cpu_time_and_peak_memory_are_the_tasks_own() {
    let sandbox = Sandbox::new();
    sandbox.ok("coaster run -j1 -- 'dd if=/dev/zero of=/dev/null bs={}M count=4' ::: 200 1");
    let rows = sandbox.results();
    let number = |row: usize, field: &str| rows[row][field].as_f64().unwrap();
    assert!(number(0, "max_rss_bytes") > 200e6 && number(1, "max_rss_bytes") < 100e6, "{rows:?}");
    assert!(
        number(0, "cpu_seconds") > 0.0 && number(0, "ended") <= number(1, "started"),
        "{rows:?}"
    );
}

#[test]
fn all_slots_are_used_and_no_more() {
    let sandbox = Sandbox::new();
    sandbox.ok("coaster run -j5 --range 1-200 -- 'echo 1 >>log; barrier 5; echo -1 >>log # {}'");
    let steps = sandbox.read("log");
    let at_once = steps.lines().scan(0, |sum, step| {
        *sum += step.parse::<i32>().unwrap();
        Some(*sum)
    });
    assert_eq!(at_once.max(), Some(5));
}

#[test]
fn a_shortage_of_files_costs_no_task() {
    let sandbox = Sandbox::new();
    sandbox.ok("ulimit -n 40; coaster run -j64 --range 1-100 -- 'sleep 0.05 # {}'");
    assert_eq!(sandbox.column("attempts"), vec![json!(1); 100]);
}
