//! `coaster sites`, and `--dry-run`.

use serde_json::{Value, json};

use crate::EXAMPLES;
use crate::support::Sandbox;

fn show(sandbox: &Sandbox, arguments: &str) -> Vec<Value> {
    serde_json::from_str(&sandbox.ok(&format!("coaster sites show --json {arguments}"))).unwrap()
}

#[test]
fn show_fills_in_defaults_and_lists_problems() {
    let sandbox = Sandbox::new();
    sandbox.write("sites.toml", "\u{feff}[site.b]\r\nscheduler = 'torque'\r\npilot_time = '2h'\r\n[site.a]\r\nscheduler = 'custom'");
    let sites = show(&sandbox, "--set max_nodes=3");
    let b = ["name", "pilot_time", "max_pilots", "max_nodes", "request", "problems"]
        .map(|key| &sites[0][key]);
    assert_eq!(json!(b), json!(["b", 7200, 20, 3, "ppn", []]));
    assert!(sites[1]["problems"][0].as_str().unwrap().contains("`submit`"));
    sandbox.sh("coaster run -- true").exits(2).says("site a: ");
    sandbox.sh("coaster run --site c -- true").exits(2).says("unknown site `c`");
}

#[test]
fn the_example_sites_have_no_problem_and_survive_being_shown() {
    let sandbox = Sandbox::new();
    let sites = show(&sandbox, &format!("'{EXAMPLES}/sites.toml'"));
    assert!(sites.len() > 4 && sites.iter().all(|site| site["problems"] == json!([])), "{sites:?}");
    sandbox.ok(&format!("COASTER_SITES='{EXAMPLES}/sites.toml' coaster sites show >shown.toml"));
    assert_eq!(show(&sandbox, "shown.toml"), sites);
}

#[test]
fn the_example_tasks_run() {
    Sandbox::new().ok(&format!(
        "coaster run -j2 '{EXAMPLES}/tasks.txt' && coaster run -j2 '{EXAMPLES}/tasks.jsonl'"
    ));
}

#[test]
fn detect_writes_a_file_that_works() {
    for profile in
        ["slurm", "pbspro", "torque", "sge", "pads", "orthros", "ranger", "mercury", "cray"]
    {
        let ran = Sandbox::new().on(
            profile,
            "coaster sites detect >sites.toml && coaster run -- 'echo ${LRM_MOCK_NODE:+in a job}'",
        );
        assert!(!ran.stderr.contains("short grant"), "{profile}: {}", ran.stderr);
        assert_eq!(ran.exits(0).stdout, "in a job\n", "{profile}");
    }
}

#[test]
fn a_dry_run_shows_the_pilots_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    let shown = sandbox
        .on("slurm", "coaster run --dry-run --scheduler slurm --range 1-20 -- touch ran")
        .exits(0)
        .stdout;
    for words in [
        "3 pilots at first, for up to 3 node-hours",
        "at most 20 node-hours",
        "$ sbatch ",
        "#SBATCH --array=1-3",
    ] {
        assert!(shown.contains(words), "no {words:?} in {shown}");
    }
    assert_eq!((sandbox.calls("sbatch").len(), &*sandbox.ok("ls")), (0, ""));
}

#[test]
fn a_line_break_cannot_add_a_directive() {
    for option in ["--queue", "--account"] {
        let run = format!(
            "coaster run --dry-run --scheduler slurm {option} $'a\\n#SBATCH --exclusive' -- true"
        );
        Sandbox::new().sh(&run).exits(2).says("line break");
    }
}
