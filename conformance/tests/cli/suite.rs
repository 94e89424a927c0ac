//! The conformance suite: it passes sound sites, and is safe to start on a production machine.

use crate::support::{CHECKS, FAMILIES, Sandbox, assert_ready};

pub(crate) const SUITE: &str = "coaster-conformance --yes --json report.json";

/// The checks that neither hold a pilot for a set time nor submit plain jobs.
const QUICK: [&str; 12] = [
    "submit",
    "callback",
    "environment",
    "emission",
    "packing",
    "fill",
    "ramp-up",
    "staging",
    "memory",
    "binding",
    "accounting",
    "filesystem",
];

/// A sound site passes these checks, or with none named all of them.
fn passes(profile: &str, only: &[&str]) -> Sandbox {
    let sandbox = Sandbox::patient();
    let options: String = only.iter().map(|check| format!(" --only {check}")).collect();
    sandbox.ok(&format!("{SUITE} --mock {profile} --html report.html --junit report.xml{options}"));
    let mut not_applying = vec!["multi-site", "gpus", "scale"];
    not_applying.extend((profile != "slurm").then_some("mpi"));
    not_applying.extend(["emission", "submit-rate"].iter().filter(|_| profile == "gram"));
    let checks = if only.is_empty() { CHECKS } else { only.len() };
    assert_ready(&sandbox.read("report.json"), checks, &not_applying);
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

profiles!(slurm, pbspro, torque, sge, pads, orthros, ranger, mercury, cray, bgp, lsf, condor, gram);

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
    let slower = ["submit-rate", "throughput", "static-pool", "isolation", "cleanup"];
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
fn a_sound_htcondor_pool_passes_the_quick_checks() {
    passes("condor", &QUICK);
}

#[test]
fn a_sound_remote_site_passes_the_quick_checks() {
    passes("mercury", &QUICK);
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
    let slots = "coaster-conformance --mock sge --dry-run --set directives=-pe\\ fill\\";
    sandbox.ok(&format!("{slots} 8"));
    sandbox.sh(&format!("{slots} 16")).exits(2).says("beyond its budget");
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
