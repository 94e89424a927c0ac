//! The run's record: when the disk fills, when it is damaged, its size, and old formats.

use crate::support::{Sandbox, at_once, json_lines, sorted};

#[test]
fn a_full_disk_stops_the_run_and_no_task_runs_twice() {
    let sandbox = Sandbox::new();
    let script = "coaster run -q -j2 --dir r --range 1-300 -- 'echo {} >>log; await \"[ -e go ]\"; seq 2000' &
        await '[ -s log ]'; prlimit --pid $! --fsize=300000; touch go; wait $!";
    let ran =
        sandbox.sh(script).exits(3).says("/work/r").says("free space").says("coaster resume r");
    assert!(!ran.stderr.contains("lost the worker"), "{}", ran.stderr);
    sandbox.ok("coaster resume r -q && coaster output r --task 300 | cmp - <(seq 2000)");
    assert_eq!(sandbox.ok("wc -l <log; sort -u log | wc -l"), "300\n300\n");
}

#[test]
fn a_damaged_or_newer_run_is_refused_and_left_as_it_is() {
    let poke = |bytes: &str, at: u32| {
        format!("printf '{bytes}' | dd of=r/run.db bs=1 seek={at} conv=notrunc 2>/dev/null")
    };
    for (damage, words) in [
        (poke("garbage", 0), "damaged"),
        (poke(r"\0\0\0\77", 60), "has format 63"),
        ("truncate -s 20480 r/run.db".to_owned(), "damaged"),
        ("dd if=/dev/zero of=r/run.db bs=4096 seek=$(($(stat -c %s r/run.db) / 4096 - 1)) count=1 2>/dev/null".to_owned(), "damaged"),
        (": >r/output.log".to_owned(), "output.log is shorter"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.sh("coaster run -j2 --dir r --range 1-300 -- 'echo {}; [ {} != 1 ]'").exits(1);
        let look = "find r -type f | sort | xargs sha256sum";
        let before = sandbox.ok(&format!("{damage}; {look}"));
        sandbox.sh("coaster resume r --failed").exits(2).says(words);
        assert_eq!(sandbox.ok(look), before, "{damage}");
    }
}

#[test]
fn the_record_grows_with_tasks_and_output_only() {
    let script = "coaster run -q -j2 --dir r --range 1-3000 -- echo; find r -type f | wc -l; cat r/run.db r/output.log | wc -c";
    let sizes: Vec<u32> =
        Sandbox::new().ok(script).lines().map(|line| line.parse().unwrap()).collect();
    assert!(sizes[0] < 10 && sizes[1] < 3000 * 200 + 100_000, "{sizes:?}");
}

#[test]
fn output_past_the_limit_is_printed_whole_and_kept_cut() {
    let sandbox = Sandbox::new();
    sandbox.ok("coaster run -k -j2 --max-output 100K -- 'seq {}; seq {} >&2' ::: 900000 5 >out 2>err
        cmp out <(seq 900000; seq 5) && head -n 900005 err | cmp - out && coaster output --task 1 >kept");
    let kept = sandbox.read("kept");
    let (start, mark) = kept.split_at(100 << 10);
    assert!(
        sandbox.read("out").starts_with(start)
            && mark.starts_with("\n[coaster: cut here")
            && mark.len() < 99,
        "{mark}"
    );
    assert_eq!(sandbox.ok("find coaster-runs -size +300k"), "");
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_ten_gigabytes_of_output_grow_neither_core_nor_worker() {
    let task =
        "head -c 10G /dev/zero; grep -h VmHWM /proc/$PPID/status /proc/$(cat core)/status >peaks";
    let sandbox = Sandbox::patient();
    sandbox.ok(&format!("echo $$ >core; exec coaster run -q -j1 --max-output 100M -- '{task}'"));
    let peaks = sandbox.read("peaks");
    println!("{peaks}");
    let kilobytes: Vec<u32> =
        peaks.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    assert!(kilobytes.len() == 2 && kilobytes.iter().all(|&peak| peak < 100_000), "{peaks}");
}

/// Each folder of `fixtures` is a run of one format, and is never changed. This copies one to `r`,
/// and sees that it is read whole and left as it was.
fn read_fixture(format: u32) -> Sandbox {
    let sandbox = Sandbox::new();
    let fixture = format!("{}/tests/fixtures/format-{format}", env!("CARGO_MANIFEST_DIR"));
    sandbox.ok(&format!("cp -r '{fixture}' r"));
    let (rows, expected) = (
        json_lines(&sandbox.ok("coaster results r")),
        json_lines(&sandbox.read("r/results.jsonl")),
    );
    assert_eq!(rows.len(), 5);
    for (row, expected) in rows.iter().zip(expected) {
        expected
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(field, value)| assert_eq!(&row[field], value));
    }
    assert_eq!(
        sandbox.ok("coaster output r --task 1; coaster output r --task 2 --stderr"),
        "hello é\nbroken\n"
    );
    let status = &json_lines(&sandbox.ok("coaster status r --json"))[0];
    assert_eq!((&status["state"], &status["tasks"]["queued"]), (&"dead".into(), &2.into()));
    sandbox.ok(&format!("coaster report r && diff -r '{fixture}' r"));
    sandbox
}

#[test]
fn a_run_of_format_2_goes_on_and_its_warning_is_shown_even_when_quiet() {
    let sandbox = read_fixture(2);
    let warning =
        "1 task has a warning: task 1 (=first): 1 process that it left running was killed";
    sandbox.sh("coaster resume r --quiet").exits(1).says(warning);
    let states: Vec<_> = json_lines(&sandbox.ok("coaster results r"))
        .iter()
        .map(|row| row["state"].clone())
        .collect();
    assert_eq!(states, ["done", "failed", "cancelled", "done", "done"]);
    assert!(sandbox.ok("coaster results r --task 1 --format csv").contains("was killed,"));
}

#[test]
fn a_run_of_format_3_goes_on_and_keeps_its_earlier_attempts() {
    let sandbox = read_fixture(3);
    assert!(sandbox.read("report.html").contains("ran 1 earlier attempt,"));
    sandbox.sh("coaster resume r --quiet").exits(1);
    assert_eq!(sandbox.ok("coaster results r | grep -c '\"done\"'"), "3\n");
}

#[test]
fn a_run_of_format_4_goes_on_in_the_order_of_its_graph() {
    let sandbox = read_fixture(4);
    let printed = sandbox.ok("MENDED=yes coaster resume r --failed --current-env");
    assert_eq!(printed, "slow\nlast\nsum\n");
}

#[test]
fn a_run_of_format_5_keeps_its_jobs_and_their_holds() {
    let script = "squeue -h -o '%i %r'; scontrol release 317527205; await '! squeue -h | grep .'
        sacct -nXP -o JobID,JobName,ExitCode";
    assert_eq!(
        read_fixture(5)
            .ok(&format!("cat >inner <<'END'\n{script}\nEND\ncoaster slurm --dir r -- bash inner")),
        "317527205_[1-2%1] JobHeldUser\n317527203|bad|5:0\n317527205_1|held|1:0\n317527205_2|held|2:0\n"
    );
}

#[test]
fn a_task_can_wait_for_those_of_an_earlier_format() {
    let sandbox = read_fixture(3);
    let script =
        "coaster resume r -q; coaster serve --dir r --detach >/dev/null; trap 'coaster stop r' EXIT
        coaster submit --dir r --wait --after =first --after 5 -- echo next
        coaster submit --dir r --wait --after 2 -- echo never; echo $?";
    assert_eq!(sandbox.sh(script).says("held back by task 2").stdout, "next\n1\n");
}

#[test]
fn every_attempt_is_stored_and_the_report_accounts_for_it() {
    let sandbox = Sandbox::new();
    let task = "sleep 0.3; [ $COASTER_ATTEMPT = 4 ]";
    sandbox.sh(&format!("coaster run -j1 --dir r --retries 1 -- '{task}'")).exits(1);
    sandbox.ok("coaster resume r --failed && coaster resume r --task 1; coaster report r");
    let page = sandbox.read("report.html");
    assert!(page.contains("ran 5 earlier attempts,"), "{page}");
    assert_eq!(json_lines(&sandbox.ok("coaster results r"))[0]["attempts"], 6);
}

/// Gives this thread's programs the answer of a file system that has no locks.
fn refuse_locks() {
    use seccompiler::{SeccompAction as Action, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition};
    let sets_lock =
        SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, libc::F_SETLK as u64);
    let rule = seccompiler::SeccompRule::new(vec![sets_lock.unwrap()]).unwrap();
    let filter = seccompiler::SeccompFilter::new(
        [(libc::SYS_fcntl, vec![rule])].into(),
        Action::Allow,
        Action::Errno(libc::ENOLCK as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let program = seccompiler::BpfProgram::try_from(filter.unwrap()).unwrap();
    seccompiler::apply_filter(&program).unwrap();
}

#[test]
fn a_run_whose_database_cannot_be_locked_is_still_read_while_it_lives() {
    at_once([Sandbox::new()], |sandbox| {
        refuse_locks();
        let task =
            "[ -e again ] && cat /proc/$(cat core)/task/*/comm >threads && coaster results r";
        sandbox.sh(&format!("coaster run --dir r -- '{task}'")).exits(1);
        let rows = sandbox.ok("touch again; echo $$ >core; exec coaster resume r --failed");
        assert_eq!(json_lines(&rows)[0]["id"], 1);
        let threads = sandbox.read("threads");
        assert!(threads.contains("store") && !threads.contains("reader"), "{threads}");
    });
}

#[test]
fn a_database_that_is_open_in_another_program_is_resumed_safely() {
    let sandbox = Sandbox::new();
    let serve = "coaster serve --scheduler manual --dir r >/dev/null 2>&1 & echo $! >core
        await 'coaster status r | grep running$'";
    let submit_and_kill =
        "coaster submit --dir r -- true && kill -9 $(cat core) && await 'gone $(cat core)'";
    sandbox.ok(&format!("{serve}; {submit_and_kill}"));
    let notebook = rusqlite::Connection::open(sandbox.path("r/run.db")).unwrap();
    assert_eq!(notebook.query_one("SELECT count(*) FROM tasks", [], |row| row.get(0)), Ok(1));
    sandbox.ok(serve);
    notebook.close().unwrap();
    sandbox.ok(submit_and_kill);
    assert_eq!(sandbox.json("coaster status r --json")["tasks"]["queued"], 2);
}

#[test]
fn a_slow_reader_gets_one_attempts_output_although_the_task_runs_again() {
    let again = "coaster resume r -q --task 1";
    let run = "coaster run -q -j1 --dir r -- 'yes $COASTER_ATTEMPT | head -n 1500000'";
    let script =
        format!("{run}; coaster output r --task 1 | {{ read -r _; {again}; uniq -c | xargs; }}");
    assert_eq!(Sandbox::new().ok(&script), "1499999 1\n");
}

/// As under `coaster results | less`, which holds it up after its first page of 2,000 rows.
#[test]
fn a_reader_that_is_overtaken_by_a_resume_goes_on_with_the_new_results() {
    let sandbox = Sandbox::new();
    sandbox.write("tasks", "true\n".repeat(2000) + &"test -e again\n".repeat(200));
    sandbox.sh("coaster run -q -j2 --dir r tasks").exits(1);
    let rows = json_lines(&sandbox.ok("set -o pipefail; touch again
        coaster results r | { read -r _; coaster resume r -q --failed && cat; }"));
    assert_eq!(rows.iter().filter(|row| row["state"] == "done").count(), 2199);
}

#[test]
fn the_debug_log_has_each_command_of_the_scheduler_and_no_variable() {
    let sandbox = Sandbox::new();
    let ran = sandbox
        .on("slurm", "SECRET=hunter2 COASTER_LOG=Debug coaster run --scheduler slurm -- true");
    let log = ran.exits(0).says("sbatch").says("Submitted(").says("Exit(Complete)").stderr;
    assert!(!log.contains("hunter2"), "{log}");
    sandbox.sh("COASTER_LOG=debgu coaster run -- true").exits(2).says("did you mean `debug`?");
}

#[test]
fn a_run_of_format_1_opens_whole_and_goes_on() {
    let sandbox = read_fixture(1);
    sandbox.on("slurm", "coaster resume r --cores 99").exits(2);
    assert_eq!(sandbox.ok("[ ! -s r/run.db-wal ] && od -An -tu1 -j63 -N1 r/run.db | xargs"), "1\n");
    let printed = sandbox.on("slurm", "coaster resume r --failed").exits(1).stdout;
    assert_eq!(sorted(&printed), ["a b", "attempt 1 in /usr with x"]);
    assert_eq!(sandbox.ok("coaster output r --task 1"), "hello é\n");
    sandbox.sh("printf X 1<>r/output.log; coaster output r --task 1").exits(3).says("is lost");
}

#[test]
fn many_cut_outputs_can_wait_for_their_turn() {
    let sandbox = Sandbox::new();
    sandbox.ok("ulimit -n 100; coaster run -k -j2 --dir r --max-output 1K --range 1-200 -- \
        'seq 999; : >{}; [ {} != 1 ] || await \"[ -e 200 ]\"' >out; [ ! -e r/overflow ]");
    assert_eq!(sandbox.read("out").lines().count(), 200 * 999);
}

#[test]
fn on_a_disk_with_no_byte_left_errors_name_the_place_and_status_keeps_the_reason() {
    // A task shows as running once all is on disk, so that its output is the first write to fail.
    let script = r#"mkdir disk; mount -t tmpfs -o size=1m none disk
        coaster run -j1 --dir disk/big --range 1-999999 -- echo 2>&1 | grep -c 'disk/big.*full'
        coaster run -j1 --dir disk/r -- 'mkdir once && await "coaster results disk/r | grep -q running" && cat /dev/zero >disk/filler; seq 9999' 2>disk/said; echo $?
        coaster status disk/r; rm disk/filler; coaster resume disk/r | wc -l"#;
    let sandbox = Sandbox::new();
    let shown = sandbox.write("t", script).ok("unshare -rm bash t");
    assert!(shown.starts_with("1\n3\ndisk/r: stopped: ") && shown.ends_with("\n9999\n"), "{shown}");
    assert!(shown.contains("/work/disk/r/output.log: No space left"), "{shown}");
}
