//! HTCondor, on its mock.

use crate::support::{Sandbox, sorted};

const RUN: &str = "coaster run --scheduler condor";

/// Tasks that wait for `go`. The mock's nodes can see this folder, but do not start in it.
const WAITING: &str = r#"--range 1-40 -- "await '[ -e $PWD/go ]'; echo {}""#;

const FULL: &str = "await 'coaster status | grep \"16 running\"'";

#[test]
fn a_pool_needs_no_site_file_and_files_make_the_round_trip() {
    let sandbox = Sandbox::new();
    let script = format!(
        "mkdir -p rate=0.1/in; cd rate=0.1; for n in $(seq 40); do seq $n >in/$n; done
        {RUN} --range 1-40 --input in/{{}} --output out/{{}} -- 'tac in/{{}} >out/{{}}' || exit
        for n in $(seq 40); do tac in/$n | cmp - out/$n || exit; done"
    );
    sandbox.on("condor", &script).exits(0).says("share no files");
    assert_eq!(sandbox.calls("condor_submit").len(), 1);
}

#[test]
fn a_task_whose_file_would_be_lost_fails_unless_the_nodes_share_files() {
    let (sandbox, task) = (Sandbox::new(), "-- 'echo 1 >result'");
    sandbox.run_on("condor", task).exits(1).says("it wrote result, which is lost");
    assert!(
        !sandbox
            .run_on("condor --set extra.shares_files=true", task)
            .exits(0)
            .stderr
            .contains("share")
    );
    assert_eq!(sandbox.read("result"), "1\n");
}

#[test]
fn so_does_one_that_writes_beside_its_inputs_or_over_them_or_prints_to_an_absolute_path() {
    crate::support::at_once(
        [
            ("--input data/a -- gzip data/a", 1, "it wrote data/a.gz"),
            ("--input data -- cp data/a data/b", 1, "it wrote data/b"),
            ("--input data/a -- sed -i s/1/2/ data/a", 1, "it wrote data/a,"),
            ("--stdout $PWD/printed -- echo", 1, "has an absolute path"),
            ("--input data --stderr /dev/null -- 'mkdir data/__pycache__; rm data/a'", 0, ""),
        ],
        |(task, code, words)| {
            let script = format!("mkdir data; echo 1 >data/a; {RUN} {task}");
            Sandbox::new().on("condor", &script).exits(code).says(words);
        },
    );
}

#[test]
fn a_dry_run_shows_the_description_and_no_key() {
    let sandbox = Sandbox::new();
    let shown = sandbox
        .run_on("condor", "--dry-run --account 'a$(b)' --range 1-99 -- echo")
        .exits(0)
        .stdout;
    for line in ["request_cpus = 8", "request_memory = 15360", "accounting_group = a$(DOLLAR)(b)"] {
        assert!(shown.contains(&format!("\n{line}\n")), "{shown}");
    }
    assert!(!shown.contains("PRIVATE KEY") && sandbox.calls("condor_submit").is_empty());
}

#[test]
fn an_evicted_pilot_is_replaced_and_each_task_is_recorded_once() {
    // With a slow cycle the job is seen idle, and otherwise it has started again before any poll.
    for cycle in ["0", "2"] {
        let sandbox = Sandbox::new();
        let script = format!(
            "{RUN} --set max_pilots=2 {WAITING} 2>said & core=$!
            for round in 1 2; do {FULL}
                job=$(condor_q -af:j JobStatus | awk '$2 == 2 {{ print $1; exit }}'); condor_vacate_job $job >&2
                await \"[ -z \\\"\\$(condor_q $job -af JobStatus)\\\" ]\"
            done; {FULL}; touch go; wait $core; cat said >&2"
        );
        let ran = sandbox
            .on(&format!("condor --set delays.cycle={cycle}"), &script)
            .exits(0)
            .says("evicted");
        assert_eq!(
            sorted(&ran.stdout),
            sorted(&(1..=40).map(|n| format!("{n}\n")).collect::<String>())
        );
        assert_eq!(sandbox.column("state"), ["done"; 40]);
    }
}

#[test]
fn a_held_job_is_reported_with_its_reason_and_removed() {
    let sandbox = Sandbox::new();
    let missing = "--set 'directives=transfer_input_files = /nosuch' -- true";
    sandbox
        .run_on("condor", missing)
        .exits(3)
        .says("reading from file /nosuch")
        .says("`directives`");
    let script = format!(
        "{RUN} --set max_pilots=2 {WAITING} >/dev/null 2>said & core=$!
        {FULL}; condor_hold 1.1; await 'grep via.condor_hold said'; {FULL}; touch go; wait $core"
    );
    sandbox.on("condor", &script).exits(0);
}

#[test]
fn a_request_that_no_machine_matches_ends_with_the_condition_and_the_key() {
    let picky = "--set 'directives=requirements = HasSingularity' -- true";
    crate::support::at_once(
        [
            (picky, "none has HasSingularity", "`directives`"),
            ("--set gpus_per_node=1 -- true", "GPUs >=", "`gpus_per_node`"),
        ],
        |(options, condition, key)| {
            Sandbox::new()
                .run_on("condor", options)
                .exits(3)
                .says("No machines matched")
                .says(condition)
                .says(key);
        },
    );
    Sandbox::new().run_on("condor --set extra.attributes.HasSingularity=true", picky).exits(0);
    Sandbox::new()
        .run_on("condor", "--set cores_per_node=9 -- true")
        .exits(2)
        .says("cores_per_node = 8");
    Sandbox::new().run_on("condor", "--queue long -- true").exits(2).says("requirements");
}

#[test]
fn where_jobs_flock_it_waits_for_machines_and_says_so() {
    let script = format!(
        "{RUN} --set cores_per_node=9 -- true 2>said & core=$!
        await 'grep \"No machines.*cores_per_node.*yet to come\" said'; coaster cancel; wait $core; true"
    );
    Sandbox::new().on("condor --set extra.flock_to=elsewhere", &script).exits(0);
}

#[test]
fn tasks_get_their_own_gpus_and_not_the_slots_thread_counts() {
    let task = String::from(
        "--set gpus_per_node=2 --set max_pilots=1 --gpus 1 --range 1-2 -- \
        \"cd $PWD; barrier 2; \"'echo $CUDA_VISIBLE_DEVICES ${GOMAXPROCS:-1} ${MKL_NUM_THREADS:-1} # {}'",
    );
    let ran = Sandbox::new().run_on("condor --set nodes.gpus=2", &task).exits(0);
    assert_eq!(sorted(&ran.stdout), ["GPU-a1b2c3d0 1 1", "GPU-a1b2c3d1 1 1"]);
}

#[test]
fn pilots_that_cannot_see_the_run_find_it_again_when_it_is_resumed() {
    let sandbox = Sandbox::new();
    let script = format!(
        "{RUN} --set max_pilots=2 {WAITING} & core=$!
        {FULL}; kill -9 $core; wait; touch go; coaster resume"
    );
    sandbox.on("condor", &script).exits(0);
    assert_eq!(
        (sandbox.column("attempts"), sandbox.calls("condor_submit").len()),
        (vec![1.into(); 40], 1)
    );
}
