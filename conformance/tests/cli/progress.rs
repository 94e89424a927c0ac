//! What passes is waited out and shown, and nothing waits or loops in silence.

use crate::support::{FAMILIES, Sandbox, at_once, sorted};

/// Runs one task in the background until `status` has these words, and then runs `then`.
fn shows(options: &str, words: &str, then: &str) -> String {
    format!(
        "coaster run {options} --set poll_interval=300ms -- true 2>said & core=$!
        await \"gone $core || coaster status | grep '{words}'\"; gone $core && exit 7; {then}"
    )
}

#[test]
fn a_queue_that_is_down_is_waited_out_and_the_terminal_says_so() {
    let cases = [
        ("slurm", "closed", "PartitionDown"),
        ("pbspro", "stopped", "Queue not started"),
        ("torque", "stopped", "Queue not started"),
    ];
    at_once(cases, |(scheduler, queue, words)| {
        let then = format!(
            "await 'grep \"no task can start yet.*{words}\" said'; lrm-mock queue {queue} start; wait $core"
        );
        let options = format!("--scheduler {scheduler} --queue {queue}");
        Sandbox::new().on(scheduler, &shows(&options, words, &then)).exits(0);
    });
}

#[test]
fn a_rejected_start_and_one_unfit_partition_of_two_stop_nothing() {
    at_once(["pbspro", "torque"], |scheduler| {
        let script =
            shows(&format!("--scheduler {scheduler}"), "Execution server rejected", "wait $core");
        Sandbox::new()
            .on(&format!("{scheduler} --set faults.execution_rejects=5"), &script)
            .exits(0);
    });
    let options = "--scheduler slurm --queue debug,batch --time 30m";
    let busy = "blocker=$(sbatch --parsable -N2 --exclusive --wrap 'sleep 300')";
    let script =
        format!("{busy}\n{}", shows(options, "PartitionTimeLimit", "scancel $blocker; wait $core"));
    Sandbox::new().on("slurm", &script).exits(0);
}

#[test]
fn status_says_that_a_smaller_pilot_would_start() {
    for (scheduler, other_job) in [
        ("slurm", "sbatch -N1 -n5 job"),
        ("pbspro", "qsub -l select=1:ncpus=5 job"),
        ("torque", "qsub -l nodes=1:ppn=5 job"),
        ("sge", "qsub -pe smp 5 job"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write(
            "job",
            format!(
                "#!/bin/sh\nuntil [ -e {} ]; do sleep 0.05; done",
                sandbox.path("go").display()
            ),
        );
        let then = r#"touch go; wait $core && await '! lrm-mock jobs | grep -i "\"running\""'"#;
        let script = shows(
            &format!("--scheduler {scheduler} --range 1-8"),
            "would start now: set cores_per_node = 3",
            then,
        );
        sandbox.on(scheduler, &format!("{other_job}; {other_job}\n{script}")).exits(0);
    }
}

#[test]
fn status_counts_cores_and_names_the_task_that_they_are_held_for() {
    let sandbox = Sandbox::new();
    let task = |cores| format!("{{\"command\": \"sleep 300\", \"cores\": {cores}}}\n");
    sandbox.write("t.jsonl", [task(2), task(8), task(1)].concat());
    let script = "coaster run -j8 t.jsonl 2>/dev/null & await 'coaster status | grep \"1 running\"'
        coaster status | grep -A1 slots; coaster cancel 2>/dev/null; wait";
    let status = sandbox.ok(script);
    assert!(
        status.ends_with(
            "2 of 8 slots in use\n  6 idle cores held for task 2, which needs 8 cores\n"
        ),
        "{status}"
    );
}

#[test]
fn a_usage_text_is_no_empty_queue() {
    at_once(FAMILIES, |(scheduler, submit)| {
        let sandbox = Sandbox::new();
        let cluster = format!("{scheduler} --set delays.queue_wait=3 --set faults.status_usage=12");
        let run = "--set cores_per_node=1 --set poll_interval=100ms -- true";
        sandbox.run_on(&cluster, run).exits(0);
        assert_eq!(sandbox.calls(submit).len(), 1, "{scheduler}");
    });
}

#[test]
fn a_good_list_is_believed_despite_noise_and_in_old_slurm() {
    let noise = "--set 'faults.status_stderr=error: plugin x.so is missing'";
    let clusters = ["slurm", "pbspro", "torque", "sge"].map(|name| format!("{name} {noise}"));
    for cluster in clusters.iter().map(String::as_str).chain(["slurm --set extra.has_me=false"]) {
        let run =
            format!("coaster run -q --scheduler {} -- true", cluster.split(' ').next().unwrap());
        assert_eq!(Sandbox::new().on(cluster, &run).exits(0).stderr, "", "{cluster}");
    }
}

#[test]
fn a_job_with_the_users_name_is_not_submitted_twice() {
    let cases = [
        ("slurm", "sbatch", "directives=--job-name=mine"),
        ("slurm", "sbatch", "skip_directives=job-name"),
        ("pbspro", "qsub", "directives=-N mine"),
        ("torque", "qsub", "directives=-N mine"),
        ("sge", "qsub", "directives=-N mine"),
    ];
    at_once(cases, |(scheduler, submit, option)| {
        let sandbox = Sandbox::new();
        let cluster =
            format!("{scheduler} --set faults.submit_fails_yet_exists=1 --set delays.queue_wait=4");
        sandbox.run_on(&cluster, &format!("--set '{option}' -- true")).exits(0);
        assert_eq!(sandbox.calls(submit).len(), 1, "{scheduler} {option}");
    });
}

#[test]
fn a_slurm_pilot_outlives_one_of_its_nodes() {
    let sandbox = Sandbox::new();
    let script = r#"set -m; coaster run --scheduler slurm --set max_nodes=2 --set max_pilots=1 --cores 8 --range 1-2 -- \
            'echo $$ >$LRM_MOCK_NODE; until [ -e go ]; do sleep 0.02; done # {}' &
        await '[ -s node1 ] && [ -s node2 ]'; lrm-mock lose-node node2; await "gone $(cat node2)"
        squeue -h -o %T; touch go; await 'coaster status | grep "1 done"'; kill -INT $!; wait $!"#;
    assert_eq!(sandbox.on("slurm", script).exits(130).stdout, "RUNNING\n");
    let done = sandbox.results().into_iter().find(|row| row["state"] == "done").unwrap();
    assert_eq!((&done["pilot"], &done["attempts"]), (&1.into(), &1.into()));
}

#[test]
fn a_task_that_cancels_its_own_job_is_named_as_the_cause() {
    for (scheduler, cancel) in [("slurm", "scancel $SLURM_JOB_ID"), ("torque", "qdel $PBS_JOBID")] {
        let run = format!("-- 'false || {cancel}; sleep 300'");
        let ran = Sandbox::new().run_on(scheduler, &run).exits(1).says("its job is the pilot");
        assert!(!ran.stderr.contains("memory"), "{}", ran.stderr);
    }
}

#[test]
fn a_pilot_that_is_ending_on_one_node_takes_no_task_on_another() {
    let sandbox = Sandbox::new();
    // One slot of the second node, which hears nothing of the `qdel`, is free to take a task.
    let script = r#"coaster run --scheduler pbspro --set max_nodes=2 --set max_pilots=1 --cores 4 --range 1-3 -- \
            'echo $PBS_JOBID >>log; [ $PBS_JOBID != $(head -1 log) ] || sleep 300 # {}' &
        await '[ $(wc -l <log) = 3 ]'; qdel $(head -1 log); wait $!"#;
    sandbox
        .on("pbspro --set scheduler.grace=3s", script)
        .exits(0)
        .says("was cancelled before its time");
    assert_eq!(sandbox.column("attempts"), [2, 2, 2]);
}

#[test]
fn an_attempts_number_is_not_used_again_after_its_worker_and_core_have_died() {
    let script = r#"coaster run -j1 -- 'echo $COASTER_ATTEMPT >>log; echo $PPID >worker; [ -e go ] || sleep 300' & core=$!
        await '[ -s worker ] && coaster status | grep "1 running"'; coaster results >/dev/null
        kill -9 $core; wait $core; kill -9 $(cat worker)
        touch go; coaster resume; cat log"#;
    assert_eq!(Sandbox::new().ok(script), "1\n2\n");
}

#[test]
fn an_attempts_number_is_not_used_again_after_a_worker_is_lost_with_tasks_ahead() {
    let sandbox = Sandbox::new();
    // The worker starts task 201 of itself, and is killed before it has reported task 200.
    let task = "'echo {} $COASTER_ATTEMPT >>log; [ {} != 201 ] || ! mkdir once 2>/dev/null || kill -9 $PPID'";
    sandbox.ok(&format!("coaster run -j1 --range 1-400 -- {task}"));
    let log = sandbox.read("log");
    assert!(
        log.contains("201 2\n") && sorted(&log).windows(2).all(|pair| pair[0] != pair[1]),
        "{log}"
    );
}

#[test]
fn an_input_that_does_not_fit_one_node_goes_to_another() {
    let sandbox = Sandbox::new();
    let site = |name, setup| {
        format!("[site.{name}]\nscheduler = 'local'\nstaging = 'copy'\nsetup = \"{setup}\"\n")
    };
    let small = site("small", "trap '' XFSZ; ulimit -f 100");
    let large = site("large", "await 'coaster results | grep attempts.:1'");
    sandbox.write("sites.toml", small + &large);
    let run = "head -c 1M /dev/zero >big; coaster run --input big";
    assert_eq!(sandbox.ok(&format!("{run} -- wc -c big")), "1048576 big\n");
    assert_eq!(sandbox.column("site"), ["large"]);
    sandbox.sh(&format!("{run} --site small -- wc -c big")).exits(1).says("File too large");
}

/// Shell text that puts a site's wrapper before a command. `$real` is the mock's.
fn wrap(command: &str, body: &str) -> String {
    format!(
        "mkdir -p wrappers; cat >wrappers/{command} <<'END'\n#!/bin/bash\n{body}\nEND
        chmod +x wrappers/*; export real=$(type -p {command}) PATH=$PWD/wrappers:$PATH"
    )
}

#[test]
fn a_pilot_that_a_stale_list_lacks_is_not_left_in_the_queue() {
    let stale = wrap("squeue", "echo 'JOBID|STATE|REASON|NAME'");
    let script =
        format!("{stale}; coaster run --scheduler slurm --set poll_interval=300ms -- true");
    Sandbox::new().on("slurm --set delays.queue_wait=1h", &script).exits(3);
}

#[test]
fn a_job_that_the_site_renames_is_not_submitted_twice() {
    let sandbox = Sandbox::new();
    let filter = wrap("sbatch", r#"exec $real --job-name=site-job "$@""#);
    let cluster = "slurm --set faults.submit_fails_yet_exists=1 --set delays.queue_wait=4";
    sandbox.on(cluster, &format!("{filter}; coaster run --scheduler slurm -- true")).exits(0);
    assert_eq!(sandbox.calls("sbatch").len(), 1);
}

#[test]
fn a_limit_of_pbs_is_fitted_or_named_whoever_it_is_set_for() {
    let run = "coaster run --scheduler pbspro -- true";
    for whom in ["g", "p"] {
        let limit =
            wrap("qstat", &format!(r#"set -o pipefail; $real "$@" | sed 's/\[u:/[{whom}:/'"#));
        let cluster = "pbspro --set queue.workq.extra.max_run_ncpus=4";
        Sandbox::new().on(cluster, &format!("{limit}; {run}")).exits(0).says("4 cores a node");
    }
    for (words, key) in [
        ("would exceed user al limit on resource ncpus in queue workq", "`cores_per_node`"),
        ("Maximum number of jobs for user al already in queue workq", "`account`"),
    ] {
        let refusal = wrap("qsub", &format!("echo qsub: {words} >&2; exit 39"));
        Sandbox::new().on("pbspro", &format!("{refusal}; {run}")).exits(3).says(words).says(key);
    }
}

#[test]
fn pilots_are_fitted_to_the_queue_that_a_directive_names() {
    for (scheduler, directive) in [("pbspro", "-q short"), ("sge", "-q short.q")] {
        let run = format!("--set 'directives={directive}' -- true");
        Sandbox::new().run_on(scheduler, &run).exits(0);
    }
}
