//! Each check fails for the true cause of a fault, and passes once its own advice is taken.

use serde_json::Value;

use crate::suite::SUITE;
use crate::support::{Sandbox, assert_ready};

/// The row of a check that must fail with these options.
#[track_caller]
fn failure(sandbox: &Sandbox, check: &str, options: &str) -> Value {
    sandbox.sh(&format!("{SUITE} --only {check} --write-sites cured.toml {options}")).exits(1);
    let report: Value = serde_json::from_str(&sandbox.read("report.json")).unwrap();
    let rows = report["checks"].as_array().unwrap();
    rows.iter().find(|row| row["verdict"] == "fail").unwrap().clone()
}

#[track_caller]
fn has(row: &Value, field: &str, words: &str) {
    assert!(row[field].to_string().contains(words), "no {words:?} in the {field} of {row:#}");
}

/// These checks all pass, or at worst warn of the speed of a loaded machine.
#[track_caller]
fn passes(sandbox: &Sandbox, checks: &str, options: &str) {
    sandbox.ok(&format!("{SUITE} --only {checks} {options}"));
    assert_ready(&sandbox.read("report.json"), checks.split(' ').count(), &[]);
}

/// The corrected file passes the checks that its original failed.
#[track_caller]
fn is_cured(sandbox: &Sandbox, mock: &str, checks: &str) {
    passes(sandbox, checks, &format!("--mock {mock} --sites cured.toml"));
}

/// The check fails with these words in its advice, and passes with the file that it wrote.
#[track_caller]
fn cures(sandbox: &Sandbox, check: &str, mock: &str, site: &str, words: &[&str]) {
    let row = failure(sandbox, check, &format!("--mock {mock} {site}"));
    has(&row, "name", check);
    words.iter().for_each(|words| has(&row, "advice", words));
    is_cured(sandbox, mock, check);
}

#[test]
fn pads_packs_pilots_onto_one_node() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "pads.toml",
        "[site.pads]\nscheduler = 'torque'\nqueue = 'fast'\nrequest = 'nodes'\ntasks_per_node = 8\noversubscribe = true\n",
    );
    let options = "--mock pads --sites pads.toml";
    let packing = failure(&sandbox, "packing", options);
    let most: u32 = packing["measured"].as_str().unwrap()[..2].parse().unwrap();
    assert!(most >= 56, "{packing:#}");
    has(&packing, "expected", "8 at once");
    has(&packing, "advice", "pads.toml:6: remove `oversubscribe = true`");

    let emission = failure(&sandbox, "emission packing", options);
    has(&emission, "measured", "1 granted of 8");
    has(&emission, "advice", r#"pads.toml:4: change `request = \"nodes\"` to `request = \"ppn\"`"#);
    is_cured(&sandbox, "pads", "emission packing fill");
}

#[test]
fn orthros_submits_one_pilot_a_second() {
    let sandbox = Sandbox::new();
    let options = "--mock orthros --set arrays=false --set max_submit_rate=1";
    let row = failure(&sandbox, "submit-rate", options);
    has(&row, "measured", "limited by max_submit_rate");
    has(&row, "advice", "change `arrays = false` to `arrays = true`");
    is_cured(&sandbox, "orthros", "submit-rate ramp-up");
}

#[test]
fn ranger_runs_six_tasks_on_whole_nodes() {
    let sandbox = Sandbox::new();
    let row = failure(&sandbox, "fill", "--mock ranger --set max_tasks=6");
    has(&row, "advice", "remove `max_tasks = 6`");
    is_cured(&sandbox, "ranger", "fill packing");
}

#[test]
fn torque_ignores_select() {
    let sandbox = Sandbox::new();
    let row = failure(&sandbox, "emission", "--mock torque --set request=select");
    has(&row, "measured", "1 granted of 8");
    has(&row, "advice", r#"to `request = \"ppn\"`"#);
    is_cured(&sandbox, "torque", "emission packing");
}

#[test]
fn a_pool_grows_where_a_static_one_is_needed() {
    let mock = "bgp --mock-set nodes.count=8 --mock-set limits.node_multiple=4";
    let site = "--set node_granularity=4 --set max_nodes=4 --set allocation=dynamic";
    cures(&Sandbox::new(), "static-pool", mock, site, &[r#"to `allocation = \"static\"`"#]);
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_staging_dominates_on_a_slow_link() {
    let sandbox = Sandbox::new();
    let options = "--mock mercury --set 'ssh_command=lrm-mock link --rate 80000 -- ssh'";
    has(&failure(&sandbox, "staging", options), "advice", "staging dominates");
    let table = sandbox.ok(&format!("{SUITE} --mock mercury --sites cured.toml --only staging"));
    assert!(table.contains("nothing is copied"), "{table}");
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_one_stall_does_not_fail_staging() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "stall",
        "if [[ $BASH_EXECUTION_STRING = *staged* ]] && mkdir ~/stalled 2>/dev/null; then sleep 8; fi",
    );
    let site = "--set staging=copy --set 'setup=export BASH_ENV=~/stall'";
    passes(&sandbox, "staging", &format!("--mock slurm {site}"));
    sandbox.ok("test -d stalled");
}

#[test]
fn copies_with_no_room_fail_staging() {
    let mock = "slurm --mock-set faults.tmpdir=/proc";
    cures(&Sandbox::new(), "staging", mock, "--set staging=copy", &["export TMPDIR="]);
}

#[test]
fn a_refused_submission_fails_submit_and_no_other_check() {
    let (sandbox, mock) =
        (Sandbox::new(), r#"--mock slurm --mock-set 'extra.accounts=["physics"]'"#);
    let row = failure(&sandbox, "submit packing", &format!("{mock} --account expired"));
    has(&row, "name", "submit");
    has(&row, "evidence", "Invalid account");
    has(&row, "advice", "set `account`");
    assert!(sandbox.read("report.json").contains("it needs working pilots; see `submit`"));
    passes(&sandbox, "submit", &format!("{mock} --account physics"));
}

#[test]
fn a_job_that_never_starts_does_not_pass_submit() {
    let sandbox = Sandbox::new();
    let row = failure(&sandbox, "submit", "--mock pbspro --set memory_per_node=900G");
    has(&row, "advice", "`memory_per_node`");
    let starved = "--mock slurm --mock-set faults.pend_for_ever=1 --only submit --wait 2s";
    let table = sandbox.sh(&format!("{SUITE} {starved}")).exits(3).stdout;
    assert!(table.contains("PENDING, CPUs=8 Nodes=1 (Priority)"), "{table}");
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_nodes_that_cannot_reach_the_core_fail_callback() {
    let sandbox = Sandbox::new();
    // To this worker the core is on another host, which offers no address.
    sandbox.write(
        "elsewhere",
        r#"far=$(mktemp -dp ~); cp ~/conformance-*/trial-*/run/access/* $far
        sed -i 's/"host":"[^"]*"/"host":"login"/; s/"addresses":[^]]*]/"addresses":[]/' $far/owner.1
        exec coaster-worker --access $far --orphan-timeout 0"#,
    );
    let row = failure(&sandbox, "callback", "--mock slurm --set 'setup=. ~/elsewhere'");
    has(&row, "evidence", "cannot reach the core on login");
    has(&row, "advice", "`address`");
}

/// One pilot of two nodes, on the second of which `setup` runs this first.
fn two_nodes(sandbox: &Sandbox, on_second_node: &str) -> &'static str {
    sandbox.write("node", format!("mkdir ~/first-$PROBE_PILOT 2>/dev/null || {on_second_node}"));
    "--mock slurm --set max_pilots=1 --set max_nodes=2 --set node_granularity=2 \
     --set 'setup=. ~/node'"
}

#[test]
fn a_node_that_comes_late_is_waited_for() {
    let sandbox = Sandbox::new();
    let after_five_waves = r#"until [ "$(coaster results ~/conformance-*/trial-*/run |
        grep -c '"state":"done"')" -ge 40 ]; do sleep 0.1; done"#;
    let options = two_nodes(&sandbox, after_five_waves);
    let table = sandbox.ok(&format!("{SUITE} --only callback packing fill {options}"));
    assert!(table.contains("% of 16 cores"), "{table}");
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_a_node_that_never_comes_fails_callback() {
    let sandbox = Sandbox::new();
    let site = "--set max_pilots=1 --set max_nodes=2 --set 'launcher=env FIRST_NODE=only'";
    let row = failure(&sandbox, "callback", &format!("--mock slurm {site}"));
    has(&row, "evidence", "pilot 1 ran tasks on 1 of its 2 nodes");
    has(&row, "evidence", "node[1-2]");
    is_cured(&sandbox, "slurm", "callback");
}

#[test]
fn a_broken_setup_fails_environment() {
    let sandbox = Sandbox::new();
    let row = failure(&sandbox, "environment packing", "--mock sge --set 'setup=modul load gcc'");
    for words in ["on the node node", "modul: command not found", "line 1 of `setup` failed"] {
        has(&row, "evidence", words);
    }
}

#[test]
fn a_tmpdir_that_cannot_be_used_fails_environment_and_filesystem() {
    for (check, place) in [("environment", "/nowhere"), ("filesystem", "/proc")] {
        let mock = format!("slurm --mock-set faults.tmpdir={place}");
        cures(&Sandbox::new(), check, &mock, "", &["node1", "export TMPDIR="]);
    }
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_a_slow_setup_fails_ramp_up() {
    let sandbox = Sandbox::new();
    let row = failure(&sandbox, "ramp-up", "--mock slurm --set 'setup=sleep 11'");
    has(&row, "advice", "`setup` keeps paid nodes idle");
    passes(&sandbox, "ramp-up", "--mock slurm --set 'setup=sleep 1'");
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_a_slow_start_of_each_task_fails_throughput() {
    let sandbox = Sandbox::new();
    sandbox.write("slow", "sleep 0.5");
    let row = failure(&sandbox, "throughput", "--mock slurm --set 'setup=export BASH_ENV=~/slow'");
    has(&row, "advice", "`setup` add to each start");
    passes(&sandbox, "throughput", "--mock slurm --set 'setup=export BASH_ENV='");
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_pilots_that_are_cut_short_fail_walltime() {
    let mock = "slurm --mock-set limits.cut_walltime=9s";
    cures(&Sandbox::new(), "walltime", mock, "", &["before their time", "add `pilot_time = "]);
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_files_of_the_scheduler_fail_cleanup() {
    let words = ["remove `skip_directives"];
    cures(&Sandbox::new(), "cleanup", "sge", "--set skip_directives=-o", &words);
}

#[test]
fn a_hidden_limit_on_each_process_fails_memory() {
    let mock = "slurm --mock-set faults.address_space_mb=1500";
    let words = ["on node1, `ulimit -v`", r#"add `memory_per_node = \"1500M\"`"#];
    cures(&Sandbox::new(), "memory", mock, "", &words);
}

#[test]
fn a_request_that_is_left_out_fails_memory() {
    let mock = "slurm --mock-set extra.def_mem_per_cpu_mb=256";
    let site = "--set memory_per_node=8G --set skip_directives=--mem";
    cures(&Sandbox::new(), "memory", mock, site, &["granted less", "remove `skip_directives"]);
}

#[test]
fn a_pilot_on_one_cpu_fails_binding() {
    assert!(std::thread::available_parallelism().unwrap().get() > 1, "this test needs two cores");
    let mock = "slurm --mock-set faults.one_cpu=true";
    cures(&Sandbox::new(), "binding", mock, "", &["on node1", "share 1 CPU", "taskset -pc"]);
}

#[test]
fn pilots_on_the_same_cpu_fail_binding() {
    let mock = "slurm --mock-set faults.one_cpu=true";
    let words = ["on node1, pilots 1 and 2", "add `exclusive = true`"];
    cures(&Sandbox::new(), "binding", mock, "--set cores_per_node=1 --set max_pilots=2", &words);
}

#[test]
fn one_device_for_two_pilots_fails_gpus() {
    let (sandbox, mock) = (Sandbox::new(), "slurm --mock-set nodes.gpus=2");
    let site = "--set cores_per_node=2 --set gpus_per_node=1 --set max_pilots=2";
    passes(&sandbox, "gpus", &format!("--mock {mock} {site}"));
    let mock = format!("{mock} --mock-set faults.same_gpus=true");
    cures(&sandbox, "gpus", &mock, site, &["add `exclusive = true`"]);
}

#[test]
fn a_launchers_rank_fails_isolation() {
    let mock = "slurm --mock-set faults.leak_rank=true";
    cures(&Sandbox::new(), "isolation", mock, "", &["on node1", "unset MV2_COMM_WORLD_RANK"]);
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_a_daemon_that_outlives_its_pilot_fails_isolation() {
    let (sandbox, site) = (Sandbox::new(), "--mock slurm --set 'setup=(setsid sleep 170 &)'");
    let row = failure(&sandbox, "isolation", site);
    has(&row, "evidence", "node2: `sleep 170` outlived its pilot");
    has(&row, "advice", "track jobs by cgroup");
    passes(&sandbox, "isolation", &format!("{site} --mock-set scheduler.kill_daemons=true"));
}

#[test]
fn the_default_account_in_place_of_ours_fails_accounting() {
    let mock = r#"slurm --mock-set 'extra.accounts=["physics","chemistry"]'"#;
    let site = "--account chemistry --set skip_directives=--account";
    let words = ["on node1 ran under the account physics, and not chemistry"];
    cures(&Sandbox::new(), "accounting", mock, site, &words);
}

#[test]
fn a_filter_that_changes_the_queue_fails_accounting() {
    let (sandbox, mock) = (Sandbox::new(), "slurm --mock-set faults.reroute=debug");
    let site = "--queue batch --set directives=--mem-per-cpu=1G";
    cures(&sandbox, "accounting", mock, site, &[r#"to `queue = \"debug\"`"#]);
    assert!(sandbox.read("cured.toml").contains("--mem-per-cpu"));
}

#[test]
fn what_the_queue_will_not_give_is_a_finding() {
    let (sandbox, mock) = (Sandbox::new(), "slurm --mock-set limits.max_jobs=3");
    let site = "--set pilot_time=48h --only accounting --write-sites cured.toml";
    let table = sandbox.ok(&format!("{SUITE} --mock {mock} {site}"));
    for words in
        ["`pilot_time` is 48h, and the queue allows 2h", "add `max_pilots = 3`", "1 with a warning"]
    {
        assert!(table.contains(words), "{table}");
    }
    is_cured(&sandbox, mock, "accounting");
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_files_that_show_late_fail_filesystem() {
    let sandbox = Sandbox::new();
    // A mock has one file system, so tasks get a `test` that overlooks young files, as NFS does.
    sandbox.write("nfs", r#"test() { builtin test "$@" && [[ $1 != -e || $(stat -c %Y "$2") -lt $((EPOCHSECONDS - 12)) ]]; }"#);
    let site = "--set 'setup=export BASH_ENV=~/nfs'";
    cures(&sandbox, "filesystem", "slurm", site, &["on node", r#"add `staging = \"copy\"`"#]);
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_workers_that_do_not_wait_fail_recovery() {
    let words = ["on node1", "remove `orphan_timeout"];
    cures(&Sandbox::new(), "recovery", "slurm", "--set orphan_timeout=1s", &words);
}

#[test]
fn one_bad_node_among_many_fails_scale() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "broken",
        r#"[[ $LRM_MOCK_NODE != node3 || $BASH_EXECUTION_STRING != *hello* ]] || exit 9"#,
    );
    let site =
        "--mock slurm --mock-set nodes.cores=1 --scale 4 --set 'setup=export BASH_ENV=~/broken'";
    has(&failure(&sandbox, "scale", site), "evidence", "on node3: exit code 9");
}

#[test]
fn a_limit_on_jobs_fails_scale() {
    let mock = "slurm --scale 16 --mock-set nodes.cores=1 --mock-set limits.max_jobs=4";
    cures(&Sandbox::new(), "scale", mock, "", &["only 4 jobs", "add `max_nodes = 4`"]);
}

#[test]
fn two_sites_work_together_unless_one_is_held_back() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "two.toml",
        "[site.a]\nscheduler = 'slurm'\n[site.b]\nscheduler = 'slurm'\nmax_tasks = 2",
    );
    let row = failure(&sandbox, "multi-site", "--mock slurm --sites two.toml");
    has(&row, "site", "b");
    has(&row, "advice", "two.toml:5: remove `max_tasks = 2`");
    is_cured(&sandbox, "slurm", "multi-site");
}

#[test]
fn a_launcher_that_makes_no_world_on_two_nodes_fails_mpi() {
    let launchers = [
        ("srun -N1 -n{ranks}", "does not start 2 ranks on each of node"),
        ("srun -n{ranks} -c1 env SLURM_PROCID=0", "worlds of their own"),
        ("mpiexec.none -n {ranks}", "command not found"),
    ];
    let sandbox = Sandbox::new();
    for (launcher, words) in launchers {
        let row = failure(&sandbox, "mpi", &format!("--mock slurm --set 'mpi={launcher}'"));
        has(&row, "advice", words);
        has(&row, "advice", r#"to `mpi = \"srun\"`"#);
    }
    is_cured(&sandbox, "slurm", "mpi");
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_ranks_that_outlive_their_task_fail_mpi() {
    let sandbox = Sandbox::new();
    // ssh passes on neither a signal nor the variables.
    let launcher = r#"rank=0; for node in $(cat "$1"); do
        ssh -n $node "PMI_RANK=$rank setsid $(printf '%q ' "${@:2}")" & ((rank++)); done; wait"#;
    let path = sandbox.write("launcher", launcher).path("launcher");
    let site = format!("--set 'mpi=bash {} {{nodefile}}'", path.display());
    cures(&sandbox, "mpi", "slurm", &site, &["on node1, node2", "neither end with it"]);
}

#[test]
fn mpi_does_not_apply_without_mpi_or_pilots_of_several_nodes() {
    let sandbox = Sandbox::new();
    for (site, why) in [
        ("torque", "no mpiexec"),
        ("sge", "several nodes"),
        ("slurm --set max_nodes=1", "several nodes"),
    ] {
        assert!(sandbox.ok(&format!("{SUITE} --only mpi --mock {site}")).contains(why));
        assert_ready(&sandbox.read("report.json"), 1, &["mpi"]);
    }
}
