//! A standing service.

use crate::support::{Sandbox, json_lines};

#[test]
fn pilots_come_with_demand_are_reused_and_go() {
    let sandbox = Sandbox::new();
    let script = "coaster serve --dir s --detach --scheduler slurm --set idle_timeout=5s >/dev/null; squeue -h
        for n in 1 2 3; do coaster submit --dir s --wait -- echo $n; done
        await '! squeue -h | grep .'; coaster submit --dir s --wait -- echo again; coaster stop s";
    assert_eq!(sandbox.on("slurm", script).exits(0).stdout, "1\n2\n3\nagain\n");
    assert_eq!(sandbox.calls("sbatch").len(), 2);
}

#[test]
fn a_task_has_its_submitters_directory_and_environment() {
    let script = "WHO=service ONLY=service coaster serve --dir s -j2 & await 'coaster status s'; mkdir a b
        for who in a b; do (cd $who; WHO=$who coaster submit --dir ../s --wait -- 'echo $WHO ${PWD##*/} ${ONLY:-unset}'); done
        coaster stop s; wait $!";
    assert_eq!(Sandbox::new().ok(script), "a a unset\nb b unset\n");
}

#[test]
fn setup_adds_to_each_submitters_path() {
    let script = "coaster serve --dir s --detach --scheduler slurm --set 'setup=export PATH=/module:$PATH' >/dev/null
        PATH=/mine:$PATH coaster submit --dir s --wait -- 'echo $PATH'; coaster stop s";
    let path = Sandbox::new().on("slurm", script).exits(0).stdout;
    assert!(path.starts_with("/module:/mine:"), "{path}");
}

#[test]
fn waiting_prints_only_its_own_tasks_and_exits_as_run_would() {
    let sandbox = Sandbox::new();
    let script = "coaster serve --dir s -j3 --detach >/dev/null
        coaster submit --dir s -- 'await \"[ -e go ]\"; echo other'
        coaster submit --dir s --wait -k -- 'touch go; echo {}; [ {} = a ]' ::: a b; echo $?
        set -m; coaster submit --dir s --wait -- 'touch started; sleep 300' & await '[ -e started ]'
        kill -INT $!; wait $!; echo $?; coaster stop s";
    assert_eq!(
        sandbox.sh(script).exits(0).says("1 of 2 tasks done, 1 failed").stdout,
        "1\na\nb\n1\n130\n"
    );
    assert_eq!(sandbox.json("coaster results s --task 4")["state"], "cancelled");
}

#[test]
fn bad_input_submits_nothing_and_a_stopped_service_says_so() {
    let sandbox = Sandbox::new();
    sandbox.sh("coaster submit --dir s -- true").exits(2).says("coaster serve --dir s");
    sandbox.ok("coaster serve --dir s -j1 --detach");
    let bad_line =
        sandbox.sh("{ yes true | head -n 99999; echo 'a \\'; } >t; coaster submit --dir s t");
    let too_large = sandbox.sh("coaster submit --dir s --cores 999 -- true");
    assert_eq!(sandbox.ok("coaster stop s; coaster results s"), "");
    bad_line.exits(2).says("t:100000");
    too_large.exits(2).says("999 cores");
    sandbox.sh("coaster submit --dir s -- true").exits(2).says("is not running");
}

#[test]
fn a_restart_loses_nothing_that_was_acknowledged_and_reuses_no_id() {
    let sandbox = Sandbox::new();
    let script = "coaster serve --dir s -j2 & await 'coaster status s'
        for n in 1 2 3; do coaster submit --dir s --range 1-200 -- 'await \"[ -e go ]\"; echo $COASTER_TASK_ID >>log # {}' >ids$n & pids+=($!); done
        wait ${pids[@]}; kill -9 %1; wait; coaster serve --dir s --detach >/dev/null
        coaster submit --dir s -- 'echo 601 >>log' >ids4; touch go; coaster stop s
        sort -n ids? | cmp - <(seq 601) && sort -n log | cmp - <(seq 601)";
    sandbox.ok(script);
}

#[test]
fn a_restart_from_another_shell_keeps_the_submitters_environment() {
    let script = "WHO=first coaster serve --dir s -j1 & await 'coaster status s'; coaster submit --dir s --wait -- true
        kill $!; wait; WHO=second coaster serve --dir s --detach >/dev/null
        WHO=me coaster submit --dir s --wait -- 'echo $WHO'; coaster stop s";
    assert_eq!(Sandbox::new().ok(script), "me\n");
}

#[test]
fn a_pilot_that_an_earlier_core_queued_keeps_the_submitters_environment() {
    let script = "WHO=first coaster serve --dir s --scheduler slurm --set 'setup=touch up; await \"[ -e go ]\"' &
        await 'coaster status s'
        WHO=me coaster submit --dir s -- 'echo $WHO' >/dev/null; await '[ -e up ]'; kill $!; wait
        WHO=second coaster serve --dir s --detach >/dev/null; touch go; coaster stop s; coaster output s --task 1";
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.on("slurm", script).exits(0).stdout, "me\n");
    assert_eq!(sandbox.calls("sbatch").len(), 1);
}

#[test]
fn cancelled_tasks_stay_so_when_it_is_served_again() {
    let sandbox = Sandbox::new();
    sandbox.ok("coaster serve --dir s -j1 --detach; coaster submit --dir s -- 'await \"[ -e go ]\" # {}' ::: 1 2
        coaster cancel s; touch go; coaster serve --dir s --detach; coaster submit --dir s -- true; coaster stop s");
    let rows = json_lines(&sandbox.ok("coaster results s"));
    let states: Vec<_> = rows.iter().map(|row| &row["state"]).collect();
    assert_eq!(states, ["cancelled", "cancelled", "done"]);
}

#[test]
fn stop_fails_if_the_service_dies_first() {
    let script = "coaster serve --dir s -j1 & core=$!; await 'coaster status s'
        coaster submit --dir s -- 'await \"[ -e go ]\"'; coaster stop s & stop=$!
        await '! coaster submit --dir s -- true'; kill -9 $core; wait $stop; code=$?
        touch go; coaster resume s && exit $code";
    Sandbox::new().sh(script).exits(3).says("ended before its tasks did");
}

#[test]
fn a_refused_submission_stores_nothing_and_finished_kinds_do_not_count() {
    let sandbox = Sandbox::new();
    let kinds = |cores: std::ops::Range<u32>| -> String {
        let padding = "x".repeat(200);
        cores.map(|n| format!("{{\"command\": \"true {padding}\", \"cores\": {n}}}\n")).collect()
    };
    sandbox
        .write("a.jsonl", kinds(2..3000))
        .write("b.jsonl", kinds(3000..6000))
        .write("all.jsonl", kinds(2..6000));
    let script = "coaster serve --dir s --scheduler manual --detach >/dev/null
        submit() { coaster submit --dir s \"$@\" | tail -n 1; echo \"${PIPESTATUS[0]} $(coaster results s | wc -l)\"; }
        submit all.jsonl; submit a.jsonl; submit b.jsonl; submit -- echo
        coaster cancel s --task $(seq 2998); submit b.jsonl; coaster cancel s";
    let ran = sandbox.sh(script).exits(0).says("more than 4096 combinations");
    assert_eq!(ran.stdout, "2 0\n2998\n0 2998\n2 2998\n2999\n0 2999\n5999\n0 5999\n");
}

#[test]
fn waiting_clients_leave_files_for_workers_and_commands() {
    let sandbox = Sandbox::new();
    let script =
        "(ulimit -n 80; coaster serve --dir s --scheduler manual --detach >/dev/null); touch codes
        for n in $(seq 60); do (coaster submit --dir s --wait -q -- true; echo $? >>codes) & done
        for _ in $(seq 1500); do
            taken=$(coaster results s | wc -l; exit ${PIPESTATUS[0]}) || break
            [ $((taken + $(wc -l <codes))) = 60 ] && break
        done
        coaster worker --access s/access & await '[ $(wc -l <codes) = 60 ]'; coaster stop s
        [ $(grep -c 0 codes) = $taken ] && sort -u codes";
    let ran = sandbox.sh(script).exits(0).says("may open 80 files (`ulimit -n`)");
    assert_eq!(ran.stdout, "0\n2\n");
}

#[test]
fn status_counts_what_a_client_has_just_been_told() {
    let script = "coaster serve --dir s -j1 --detach >/dev/null
        for n in $(seq 20); do coaster submit --dir s --wait -q -- true; coaster status s --json; done
        coaster stop s";
    let statuses = json_lines(&Sandbox::new().ok(script));
    let done = statuses.iter().map(|status| status["tasks"]["done"].as_u64().unwrap());
    assert_eq!(Vec::from_iter(done), Vec::from_iter(1..=20));
}
