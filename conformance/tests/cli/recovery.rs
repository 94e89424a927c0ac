//! The core dies or leaves, and another takes its place.

use coaster_protocol::{Stream, TaskId};
use coaster_service::store::{Cursor, RunDir, Store, Wanted};

use crate::support::{FAMILIES, Sandbox, assert_hellos, json_lines, sorted};

/// Logs its start, prints on both sides of a wait for the file `go` or `go` and its number.
const TASK: &str = r#"'echo {} >>log; printf "hello "; until [ -e go -o -e go{} ]; do sleep 0.02; done; echo {}; : >end{}'"#;

/// Starts 6 tasks, of which 4 run.
fn started(site: &str) -> String {
    format!(
        "coaster run {site} -j4 --dir r --range 1-6 -- {TASK} & core=$!; await '[ $(wc -l <log) = 4 ]'"
    )
}

#[track_caller]
fn assert_each_ran_once(sandbox: &Sandbox) {
    assert_eq!(sorted(&sandbox.read("log")), ["1", "2", "3", "4", "5", "6"]);
    let rows = json_lines(&sandbox.ok("coaster results r"));
    assert!(rows.iter().all(|row| row["state"] == "done" && row["attempts"] == 1), "{rows:?}");
}

#[test]
fn running_tasks_go_on_and_those_that_ended_meanwhile_are_collected() {
    let remote = "--set ssh=head --set workdir=. --set remote_command=$(which coaster)";
    for (site, signal) in [
        ("", "KILL"),
        ("--scheduler slurm", "KILL"),
        ("--scheduler slurm", "TERM"),
        (remote, "KILL"),
        (remote, "TERM"),
    ] {
        let sandbox = Sandbox::new();
        let script = format!(
            "{}; kill -{signal} $core; wait $core; echo $? >code; touch go1 go2; await '[ -e end1 -a -e end2 ]'
            coaster status r --json >status; mkdir elsewhere; cd elsewhere; coaster resume ../r & core=$!
            await '[ $(wc -l <../log) = 6 ]'; touch ../go; wait $core",
            started(site)
        );
        assert_hellos(&sandbox.on("slurm", &script).exits(0).stdout, 6);
        assert_each_ran_once(&sandbox);
        assert_eq!(sandbox.calls("sbatch").len(), usize::from(!site.is_empty()));
        let (code, state) = if signal == "KILL" { ("137\n", "dead") } else { ("3\n", "stopped") };
        assert_eq!(
            (&*sandbox.read("code"), &json_lines(&sandbox.read("status"))[0]["state"]),
            (code, &state.into())
        );
    }
}

#[test]
fn a_pilot_is_adopted_although_the_core_died_before_it_knew_the_id() {
    for (profile, submit) in FAMILIES {
        let sandbox = Sandbox::new();
        sandbox.write(submit, "#!/bin/bash\n$REAL \"$@\"; [[ $* != *.sh ]] || kill -9 $PPID");
        let script = format!(
            "chmod +x {submit}; REAL=$(which {submit}) PATH=$PWD:$PATH coaster run --scheduler {profile} --range 1-16 -- echo hello
            [ $? = 137 ] && coaster resume"
        );
        assert_hellos(&sandbox.on(profile, &script).exits(0).stdout, 16);
        let jobs = sandbox
            .calls(submit)
            .into_iter()
            .filter(|call| call["args"].to_string().contains(".sh"));
        assert_eq!(jobs.count(), 1, "{profile}");
    }
}

#[test]
fn a_worker_that_starts_while_no_core_lives_waits_for_one() {
    let script = "coaster run --scheduler manual --dir r -- echo ran 2>/dev/null & await 'coaster status r'; kill -9 $!; wait
        coaster worker --access r/access & await 'grep -q . /proc/$!/task/$!/children'; coaster resume r; wait $!";
    assert_eq!(Sandbox::new().ok(script), "ran\n");
}

#[test]
fn a_core_that_never_returns_leaves_no_worker() {
    let sandbox = Sandbox::new();
    let script = format!(
        "{}; kill -9 $core; touch go; await '! squeue -h | grep .'; ls end*",
        started("--scheduler slurm --set orphan_timeout=1s")
    );
    assert_eq!(sandbox.on("slurm", &script).exits(0).stdout, "end1\nend2\nend3\nend4\n");
    sandbox.on("slurm", "coaster resume r").exits(0).says("has gone, so its tasks run again");
}

#[test]
fn cancel_removes_the_pilots_and_tasks_of_a_dead_run() {
    for site in ["", "--scheduler slurm --set allocation=static --set max_pilots=5"] {
        let sandbox = Sandbox::new();
        let script = format!(
            "coaster run {site} -j1 -- 'echo $$ >pid; sleep 300' & await '[ -s pid ]'; kill -9 $!; wait
            coaster status | grep 'coaster cancel' && coaster cancel && await 'gone $(cat pid)'"
        );
        sandbox.on("slurm", &script).exits(0);
        assert_eq!(sandbox.column("state"), ["cancelled"]);
    }
}

#[test]
fn a_task_that_is_cancelled_in_a_dead_run_is_killed_on_resuming() {
    let sandbox = Sandbox::new();
    let script = format!(
        "{}; kill -9 $core; wait; coaster cancel r --task 1,6; coaster resume r &
        await 'grep 5 log'; touch go; wait $!",
        started("")
    );
    sandbox.sh(&script).exits(1);
    assert_eq!(sandbox.ok("ls end*"), "end2\nend3\nend4\nend5\n");
}

#[test]
fn only_one_core_ever_owns_a_run() {
    let sandbox = Sandbox::new();
    let script = format!(
        "{}; coaster resume r; echo $? >codes; kill -9 $core; wait
        for n in 1 2 3 4; do (coaster resume r -q; echo $? >>codes) & done
        await '[ $(wc -l <codes) = 4 ]'; touch go; wait",
        started("")
    );
    sandbox.sh(&script).exits(0).says("is owned by process");
    assert_eq!(sandbox.read("codes"), "2\n2\n2\n2\n0\n");
    assert_each_ran_once(&sandbox);
}

#[test]
fn a_frozen_core_on_another_host_is_replaced_once_its_heartbeat_stands_still_and_cannot_write() {
    let sandbox = Sandbox::new();
    // Its clock is ahead, and it claims a quick heartbeat, which keeps the watch short.
    let script = format!(
        r#"{}; kill -STOP $core; exec 8<r/run.db
        sed -i 's/"host":"[^"]*"/"host":"login2"/; s/"beat_ms":[0-9]*/"beat_ms":150/' r/access/owner.1
        touch -d tomorrow r/access/owner.1; coaster resume r -q &
        await "gone $! || coaster status r | grep reconnect"; [ /dev/fd/8 -ef r/run.db ] && echo same file
        kill -CONT $core; gone $! && kill -INT $core; wait $core; echo $?; touch go; wait $!"#,
        started("-q")
    );
    let ran = sandbox.sh(&script).exits(0).says("another core has taken the run over");
    assert_eq!(ran.stdout, "3\n");
    assert_each_ran_once(&sandbox);
}

#[test]
fn failed_tasks_run_again_with_a_longer_timeout_and_a_corrected_site_file() {
    let sandbox = Sandbox::new();
    sandbox.write("sites.toml", "[site.a]\nscheduler = 'slurm'\nenv.PAUSE = '300'").write(
        "tasks.jsonl",
        r#"{"command": "echo once"}
        {"command": "sleep $PAUSE; echo $COASTER_CORES", "timeout": "0.2s", "cores": 1}"#,
    );
    assert_eq!(sandbox.on("slurm", "coaster run tasks.jsonl").exits(1).stdout, "once\n");
    sandbox.sh("coaster resume").exits(1).says("--failed");
    sandbox
        .on("slurm", "coaster resume --failed --cores 99")
        .exits(2)
        .says("task 2: the task asks for 99 cores");
    assert_eq!(sandbox.column("state"), ["done", "failed"]);
    let script = "sed -i s/300/0.4/ sites.toml; coaster resume --failed --timeout 1h --cores 2 --account lab -k";
    assert_eq!(sandbox.on("slurm --set 'faults.demand=[\"lab\"]'", script).exits(0).stdout, "2\n");
    assert_eq!(sandbox.column("attempts"), [1, 2]);
}

#[test]
fn a_site_with_live_pilots_cannot_be_moved() {
    let script = format!(
        "{}; kill $core; wait; coaster resume r --scheduler local; echo $?; coaster cancel r
        touch go; coaster resume r --scheduler local -q",
        started("--scheduler slurm")
    );
    assert_eq!(
        Sandbox::new().on("slurm", &script).exits(0).says("cannot be dropped or moved").stdout,
        "2\n"
    );
}

#[test]
fn resuming_says_that_stdin_had_not_ended() {
    let script = "mkfifo in; exec 9<>in; echo 'touch ran' >&9; coaster run -j1 - <in &
        await '[ -e ran ]'; kill $!; wait; coaster resume";
    Sandbox::new().sh(script).exits(0).says("any task after the first 1 is missing");
}

#[test]
fn a_detached_run_reports_bad_input_first_and_then_needs_no_terminal() {
    let sandbox = Sandbox::new();
    sandbox.sh("coaster run --detach -j1 --cores 9 -- true").exits(2).says("9 cores");
    let script = format!(
        "dir=$(seq 6 | coaster run --detach -j4 --dir r -- {TASK} 2>&1 | tail -1); touch go; coaster stop $dir"
    );
    sandbox.ok(&script);
    assert_each_ran_once(&sandbox);
    assert!(sandbox.read("r/coaster.log").contains("6 of 6 tasks done"));
}

#[test]
fn a_run_outlives_its_terminal() {
    let sandbox = Sandbox::new();
    sandbox.write("job", format!("coaster run -j4 --dir r --range 1-6 -- {TASK}"));
    sandbox.ok("SHELL=/bin/bash script -qc 'bash job' /dev/null < <(await '[ -e go ]') & await '[ $(wc -l <log) = 4 ]'; kill -9 $!
        await 'grep gone r/coaster.log'; touch go; coaster stop r");
    assert_each_ran_once(&sandbox);
}

#[test]
fn draining_finishes_only_the_running_tasks() {
    let sandbox = Sandbox::new();
    let script = format!(
        "{}; coaster stop r --drain & await 'coaster status r | grep ending'; touch go; wait $!; wait $core",
        started("--scheduler slurm")
    );
    assert_hellos(&sandbox.on("slurm", &script).exits(3).stdout, 4);
    assert_eq!(
        sorted(&sandbox.on("slurm", "coaster resume r").exits(0).stdout),
        ["hello 5", "hello 6"]
    );
    assert_each_ran_once(&sandbox);
}

/// Kills fall in turn just after a core's start, and after a random amount of its work.
fn kill_often(tasks: u32, kills: u32) {
    let (sandbox, mut random) = (Sandbox::patient(), fastrand::Rng::with_seed(7));
    let mut script = format!(
        "touch log; coaster run -q --scheduler slurm --set cores_per_node=4 --set arrays=false --dir r \
            --range 1-{tasks} -- 'echo {{}} >>log; echo out {{}}; sleep 0.02; echo err {{}} >&2' &
        await '[ -e r/run.db-wal ]'\n"
    );
    for kill in 0..kills {
        script += &match kill % 2 {
            0 => format!("sleep 0.{:03}", random.u32(..120)),
            _ => format!(
                "goal=$(($(wc -l <log) + {})); await '[ $(wc -l <log) -ge $goal ]'",
                random.u32(1..tasks / kills)
            ),
        };
        script += "; kill -9 $!; wait $!; [ $? = 137 ] || exit 9; coaster resume -q r &\n";
    }
    sandbox.on("slurm --set delays.submit=100ms", &(script + "wait $!")).exits(0);

    let mut started: Vec<u32> =
        sandbox.read("log").lines().map(|line| line.parse().unwrap()).collect();
    started.sort_unstable();
    assert!(started == Vec::from_iter(1..=tasks), "{} starts", started.len());
    let rows = json_lines(&sandbox.stdout("coaster results r"));
    assert!(rows.len() == tasks as usize && rows.iter().all(|row| row["state"] == "done"));
    let store = Store::read(&RunDir::at(&sandbox.path("r")).unwrap()).unwrap();
    for (id, (stream, word)) in
        (1..=tasks).flat_map(|id| [(id, (Stream::Stdout, "out")), (id, (Stream::Stderr, "err"))])
    {
        let page = store
            .outputs(&[Wanted { task: TaskId(id), attempt: None }], stream, Cursor::default())
            .unwrap();
        let text: String = page.pieces.iter().map(|piece| piece.bytes.to_string()).collect();
        assert_eq!(text, format!("{word} {id}\n"));
    }
    let mut jobs: Vec<String> =
        sandbox.calls("sbatch").iter().map(|call| call["args"].to_string()).collect();
    let submitted = jobs.len();
    jobs.sort_unstable();
    jobs.dedup();
    assert!(jobs.len() == submitted && submitted <= 20, "{submitted} submissions of {jobs:?}");
}

#[test]
fn a_few_kills_at_random_moments_lose_and_repeat_nothing() {
    kill_often(1000, 8);
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_a_hundred_kills_lose_and_repeat_nothing() {
    kill_often(20_000, 100);
}

#[test]
fn a_relays_workers_are_kept_although_they_call_before_the_survey_ends() {
    let sandbox = Sandbox::new();
    sandbox.write(".bash_profile", "PATH=$HOME/slow:$PATH").ok("mkdir slow");
    let script = format!(
        r#"printf '#!/bin/sh\nsleep 1; exec %s "$@"' $(which sinfo) >slow/sinfo; chmod +x slow/sinfo
        {}; kill -9 $core; wait; coaster resume r -q & await 'coaster status r | grep "4 running"'; touch go; wait $!"#,
        started("--set ssh=head --set workdir=. --set remote_command=$(which coaster)")
    );
    sandbox.on("slurm", &script).exits(0);
    assert_each_ran_once(&sandbox);
}

#[test]
fn sigterm_ends_a_core_whose_reader_has_stalled() {
    let script = "mkfifo stalled; exec 9<>stalled; coaster run -j2 -- 'seq 999999; sleep {}' ::: 0 300 >stalled &
        await 'coaster status | grep \"1 done\"'; kill $!; wait $!; echo $?; coaster cancel";
    assert_eq!(Sandbox::new().ok(script), "3\n");
}

#[test]
fn a_site_that_cannot_be_surveyed_any_more_harms_no_other() {
    let sandbox = Sandbox::new();
    sandbox.write("sites.toml", "[site.a]\nscheduler = 'slurm'\nmax_pilots = 1\nsetup = 'until [ -e late ]; do sleep 0.02; done'\n[site.b]\nscheduler = 'local'");
    let script = "coaster run --range 1-99 -- 'await \"[ -e go ]\" # {}' & await 'squeue -h | grep -w R'; kill $!; wait
        sed -i \"2a queue = 'none'\" sites.toml; coaster resume & await 'coaster status | grep stopped:.*none'
        touch late; await '! squeue -h | grep .'; touch go; wait $!";
    sandbox.on("slurm", script).exits(0);
}
