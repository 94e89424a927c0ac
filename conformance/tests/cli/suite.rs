//! The conformance suite: it passes sound sites, fails unsound ones for the true cause, and is
//! safe to start on a production machine.

use serde_json::Value;

use crate::support::{FAMILIES, Sandbox, assert_ready};

const SUITE: &str = "coaster-conformance --yes --json report.json";

/// The checks that neither hold a pilot for a set time nor submit plain jobs.
const QUICK: [&str; 8] =
    ["submit", "callback", "environment", "emission", "packing", "fill", "ramp-up", "staging"];

/// A sound site passes these checks, or with none named all of them.
fn passes(profile: &str, only: &[&str]) -> Sandbox {
    let sandbox = Sandbox::patient();
    let options: String = only.iter().map(|check| format!(" --only {check}")).collect();
    sandbox.ok(&format!("{SUITE} --mock {profile} --html report.html --junit report.xml{options}"));
    let not_applying: &[&str] =
        if profile == "bgp" { &["multi-site", "emission"] } else { &["multi-site"] };
    let checks = if only.is_empty() { 14 } else { only.len() };
    assert_ready(&sandbox.read("report.json"), checks, not_applying);
    assert_eq!(sandbox.read("report.xml").matches("<testcase ").count(), checks);
    assert!(sandbox.read("report.html").contains(&format!("Packing on {profile}")));
    assert_eq!(sandbox.ok("ls -A"), "report.html\nreport.json\nreport.xml\n");
    sandbox
}

macro_rules! profiles {
    ($($profile:ident),*) => {
        const PROFILES: &[&str] = &[$(stringify!($profile)),*];
        $(mod $profile {
            #[test]
            #[ignore = "a soak: ci/soak runs it"]
            fn soak_passes_every_check() {
                super::keep_reports(&super::passes(stringify!($profile), &[]), stringify!($profile));
            }
        })*
    };
}

profiles!(slurm, pbspro, torque, sge, pads, orthros, ranger, mercury, cray, bgp);

fn keep_reports(sandbox: &Sandbox, profile: &str) {
    let kept = concat!(env!("CARGO_TARGET_TMPDIR"), "/conformance");
    let copy = format!("for file in *; do cp $file {kept}/mock-{profile}.${{file#*.}}; done");
    sandbox.ok(&format!("mkdir -p {kept}; {copy}"));
}

#[test]
fn no_profile_is_left_out() {
    assert_eq!(PROFILES, lrm_mocks::profile::Profile::names().collect::<Vec<_>>());
}

#[test]
fn a_sound_slurm_site_passes_all_but_the_slowest_check() {
    let slower = ["submit-rate", "throughput", "static-pool", "cleanup"];
    passes("slurm", &[&QUICK[..], &slower].concat());
}

#[test]
fn a_sound_pbs_site_passes_the_quick_checks() {
    passes("pbspro", &QUICK);
}

#[test]
fn a_sound_grid_engine_site_passes_the_quick_checks() {
    passes("sge", &QUICK);
}

#[test]
fn a_sound_remote_site_passes_the_quick_checks() {
    passes("mercury", &QUICK);
}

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

/// The corrected file passes the checks that its original failed.
#[track_caller]
fn is_cured(sandbox: &Sandbox, profile: &str, checks: &str) {
    sandbox.ok(&format!("{SUITE} --mock {profile} --sites cured.toml --only {checks}"));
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
    let options = "--mock bgp --mock-set nodes.count=8 --mock-set limits.node_multiple=4 \
        --set node_granularity=4 --set max_nodes=4 --set allocation=dynamic";
    let row = failure(&Sandbox::new(), "static-pool", options);
    has(&row, "advice", r#"to `allocation = \"static\"`"#);
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_staging_dominates_on_a_slow_link() {
    let options = "--mock mercury --set 'ssh_command=lrm-mock link --rate 80000 -- ssh'";
    has(&failure(&Sandbox::new(), "staging", options), "advice", "staging dominates");
}

#[test]
fn a_refused_submission_fails_submit_and_no_other_check() {
    let sandbox = Sandbox::new();
    let options = "--mock slurm --mock-set 'faults.refuse_all=Invalid account'";
    let row = failure(&sandbox, "submit packing", options);
    has(&row, "name", "submit");
    has(&row, "evidence", "Invalid account");
    assert!(sandbox.read("report.json").contains("it needs working pilots; see `submit`"));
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
    let row = failure(&sandbox, "callback", two_nodes(&sandbox, "exec sleep 600"));
    has(&row, "evidence", "pilot 1 ran tasks on 1 of its 2 nodes");
}

#[test]
fn a_broken_setup_fails_environment() {
    let row = failure(&Sandbox::new(), "environment", "--mock sge --set 'setup=modul load gcc'");
    has(&row, "evidence", "modul: command not found");
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_a_slow_setup_fails_ramp_up() {
    let row = failure(&Sandbox::new(), "ramp-up", "--mock slurm --set 'setup=sleep 11'");
    has(&row, "advice", "`setup` keeps paid nodes idle");
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_a_slow_start_of_each_task_fails_throughput() {
    let sandbox = Sandbox::new();
    sandbox.write("slow", "sleep 0.5");
    let row = failure(&sandbox, "throughput", "--mock slurm --set 'setup=export BASH_ENV=~/slow'");
    has(&row, "advice", "tasks start slowly");
}

#[test]
fn pilots_that_are_cut_short_fail_walltime() {
    let row =
        failure(&Sandbox::new(), "walltime", "--mock slurm --mock-set limits.cut_walltime=7s");
    has(&row, "advice", "before their time");
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_files_of_the_scheduler_fail_cleanup() {
    let row = failure(&Sandbox::new(), "cleanup", "--mock sge --set skip_directives=-o");
    has(&row, "advice", "`skip_directives`");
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
fn nothing_is_submitted_without_consent() {
    let sandbox = Sandbox::new();
    let suite = "coaster-conformance --scheduler slurm";
    sandbox.on("slurm", suite).exits(2).says("will submit at most").says("--yes");
    assert!(sandbox.calls("sbatch").is_empty());
    assert!(
        sandbox.on("slurm", &format!("{suite} --dry-run")).exits(0).stdout.contains("node-hours")
    );
    sandbox.on("slurm", &format!("echo n | script -qec '{suite}' /dev/null")).exits(2);
    sandbox.on("slurm", &format!("{suite} --yes --json missing/report.json")).exits(2);
    assert!(sandbox.calls("sbatch").is_empty());
    sandbox
        .on("slurm", &format!("echo Y | script -qec '{suite} --only submit' /dev/null"))
        .exits(0);
}

#[test]
fn the_budget_is_kept() {
    let sandbox = Sandbox::new();
    let script = "coaster-conformance --scheduler slurm --yes --max-jobs 4 >table; code=$?
        lrm-mock jobs | wc -l; exit $code";
    let jobs: u32 = sandbox.on("slurm", script).exits(3).stdout.trim().parse().unwrap();
    assert!((1..=4).contains(&jobs), "{jobs}");
    assert!(sandbox.read("table").contains("raise --max-jobs"));
}

#[test]
fn nothing_is_submitted_beyond_the_node_hours() {
    let sandbox = Sandbox::new();
    let suite = "coaster-conformance --scheduler slurm --yes";
    let table = sandbox.on("slurm", &format!("{suite} --max-node-hours 0.001")).exits(3).stdout;
    assert!(table.contains("--max-node-hours"), "{table}");
    for directive in ["--nodes=64", "--time=48:00:00", "-N 12"] {
        let ran = sandbox.on("slurm", &format!("{suite} --set 'directives={directive}'"));
        ran.exits(2).says("beyond its budget");
    }
    assert!(sandbox.calls("sbatch").is_empty());
}

#[test]
fn ctrl_c_clears_up_after_a_core_that_died() {
    for (profile, _) in FAMILIES {
        let script = format!(
            "coaster-conformance --scheduler {profile} --yes --only fill &
            await 'lrm-mock jobs | grep -i pending'
            kill -STOP $!; kill -9 $(grep -oP '\"pid\":\\K\\d+' conformance-*/*/run/access/owner.1)
            kill -TERM $!; kill -CONT $!; wait $!"
        );
        // A job that is left makes it 99.
        let ran = Sandbox::new().on(&format!("{profile} --set delays.queue_wait=1h"), &script);
        assert!(![0, 99, 124].contains(&ran.code), "{profile}: {ran:?}");
    }
}

#[test]
fn plain_jobs_are_waited_for_under_their_short_names() {
    let slow_queue = "--mock torque --mock-set delays.queue_wait=2";
    Sandbox::new().ok(&format!("{SUITE} {slow_queue} --only submit-rate"));
}

#[test]
fn a_busy_queue_is_neither_failure_nor_approval() {
    let suite = "coaster-conformance --scheduler slurm --yes --wait 1s";
    let table = Sandbox::new().on("slurm --set delays.queue_wait=1h", suite).exits(3).stdout;
    assert!(table.contains("longer than --wait") && !table.contains(" fail "), "{table}");
}

#[test]
fn ctrl_c_leaves_nothing() {
    let sandbox = Sandbox::new();
    let script = "set -m; coaster-conformance --scheduler slurm --yes --only fill &
        await 'squeue -h | grep -w R'; kill -INT -$!; wait $!";
    sandbox.on("slurm", script).exits(130);
    assert_eq!(sandbox.ok("ls -A"), "");
}

#[test]
fn the_forecast_names_the_limit() {
    let forecast = |options: &str| {
        Sandbox::new()
            .stdout(&format!("coaster-conformance forecast --tasks 640 --time 1m {options}"))
    };
    let capped = forecast("--mock ranger --set max_tasks=6 --set pilot_time=2h");
    assert!(capped.contains("duration: 1h47m") && capped.contains("factor: max_tasks"), "{capped}");
    let free = forecast("--mock ranger");
    assert!(
        free.contains("duration: 10m") && free.contains("factor: the size of the cluster"),
        "{free}"
    );
}
