//! What an operator signs with: the report, a baseline, a recorded profile, a matrix, and `--scale`.

use serde_json::Value;

use crate::suite::SUITE;
use crate::support::{Sandbox, assert_ready, at_once};

/// Of the mock `slurm`, by the first release.
const FIRST_RELEASE: &str = include_str!("../fixtures/conformance-6a43ca7.json");

#[test]
fn every_format_says_who_ran_what_where_and_when() {
    let sandbox = Sandbox::new();
    let site = "--mock slurm --set pilot_time=90m --set env.TOKEN=hush --set 'setup=: \"<b>\"'";
    let outputs = "--html report.html --junit report.xml";
    let text = sandbox.ok(&format!("{SUITE} {site} {outputs} --only submit fill"));
    let report = sandbox.json("cat report.json");
    let (user, host) = (sandbox.ok("id -un"), sandbox.ok("uname -n"));
    assert_eq!(
        (&report["run"]["user"], &report["run"]["host"]),
        (&user.trim().into(), &host.trim().into())
    );
    assert_eq!(report["sites"][0]["spent"]["jobs"], 8);
    let load = &report["load"];
    assert_eq!(load["listeners"].as_array().unwrap().len(), 1, "{load:#}");
    for figure in ["calls_in_busiest_minute", "cpu_seconds", "peak_memory_bytes", "file_bytes"] {
        assert!(load[figure].as_f64() > Some(0.0), "{load:#}");
    }
    let files = ["json", "html", "xml"].map(|format| sandbox.read(&format!("report.{format}")));
    for text in files.iter().chain([&text]) {
        for words in [
            report["run"]["date"].as_str().unwrap(),
            host.trim(),
            env!("CARGO_PKG_VERSION"),
            "24.11.5",
            "pilot_time",
            "#SBATCH --time=01:30:00",
            "2 pilots of 1 node, with 16 tasks at once, on node1, node2",
            "20 pilots at once, pilots of 1h30m",
            "TOKEN",
        ] {
            assert!(text.contains(words), "no {words:?} in:\n{text}");
        }
        assert!(!text.contains("hush"), "{text}");
    }
    assert!(!files[1].contains("<b>") && !files[2].contains("<b>"));
}

#[test]
fn the_calls_that_it_reports_are_those_that_the_scheduler_got() {
    let sandbox = Sandbox::new();
    sandbox.on("slurm", &format!("{SUITE} --scheduler slurm --only submit submit-rate")).exits(0);
    let load = &sandbox.json("cat report.json")["load"];
    let by_coaster =
        load["scheduler_calls"].as_object().unwrap().values().filter_map(Value::as_u64);
    let reported = by_coaster.sum::<u64>() + load["calls_by_the_suite"].as_u64().unwrap();
    // The survey before the consent is made by no core, and is not counted.
    let uncounted = sandbox.read("../calls").lines().count() as u64 - reported;
    assert!(uncounted <= 5, "{uncounted} more than {load:#}");
}

#[test]
fn a_baseline_shows_what_got_worse() {
    let sandbox = Sandbox::new();
    let suite = "coaster-conformance --yes --only submit submit-rate --mock slurm";
    sandbox.ok(&format!("{suite} --json base.json"));
    let worse =
        "--mock-set delays.submit=1 --mock-set faults.refuse_arrays=true --set max_pilots=9";
    let text = sandbox
        .sh(&format!("{suite} --baseline base.json {worse} --json base.json"))
        .exits(1)
        .stdout;
    for words in [
        "regression slurm: `submit` was a pass, and is a warn",
        "a submission was 0.",
        "`max_pilots` was unset, and is 9",
        "2 regressions",
    ] {
        assert!(text.contains(words), "no {words:?} in:\n{text}");
    }
    let text = sandbox.ok(&format!("{suite} --baseline base.json"));
    assert!(text.contains("a submission was 1.") && !text.contains("regression"), "{text}");
}

#[test]
fn a_report_of_the_first_release_is_a_baseline_and_a_matrix_row() {
    let sandbox = Sandbox::new();
    sandbox.write("old.json", format!("\u{feff}{}", FIRST_RELEASE.replace('\n', "\r\n")));
    let slower = "--mock slurm --mock-set delays.submit=0.5 --only submit-rate --baseline old.json";
    let text = sandbox.sh(&format!("{SUITE} {slower}")).exits(1).stdout;
    assert!(text.contains("regression slurm: a submission was 0."), "{text}");

    let matrix = sandbox.ok("coaster-conformance matrix old.json report.json --html matrix.html");
    let rows = Vec::from_iter(matrix.lines().map(|row| Vec::from_iter(row.split_whitespace())));
    assert_eq!((rows[1][0], rows[1][3], rows[1][7]), ("old", "ready", "8"), "{matrix}");
    assert!(rows[2].contains(&"--ntasks-per-node=8") && rows[2].contains(&"not"), "{matrix}");
    assert!(sandbox.read("matrix.html").contains("--ntasks-per-node=8"));
}

#[test]
fn a_wrong_baseline_is_refused_before_any_job() {
    let sandbox = Sandbox::new();
    let with = |head: &str| FIRST_RELEASE.replacen('{', &format!("{{{head},"), 1);
    for (text, cause) in [
        (String::new(), "it is empty"),
        ("[site.slurm]".to_owned(), "not a JSON report"),
        (FIRST_RELEASE[..500].to_owned(), "cut short"),
        (FIRST_RELEASE.replacen("\"pass\"", "\"fine\"", 1), "damaged: unknown variant `fine`"),
        (r#"{"format": 2, "checks": 7}"#.to_owned(), "a later release wrote it"),
        (FIRST_RELEASE.replace("\"slurm\"", "\"frontier\""), "another site: it has only frontier"),
        (with(r#""sites": [{"name": "slurm", "scheduler": "sge"}]"#), "had the scheduler sge"),
        (
            with(r#""sites": [{"name": "slurm", "cluster": "big"}]"#),
            "the cluster big, and this is test",
        ),
    ] {
        sandbox.write("base.json", text);
        let script = format!("{SUITE} --scheduler slurm --baseline base.json");
        sandbox.on("slurm", &script).exits(2).says("base.json").says(cause);
        assert!(sandbox.calls("sbatch").is_empty());
    }
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_ten_runs_tell_noise_from_a_doubled_delay() {
    let suite = "coaster-conformance --yes --mock slurm --mock-set delays.submit";
    let first = Sandbox::patient();
    first.ok(&format!("{suite}=0.25 --json base.json"));
    for _ in 0..10 {
        at_once([(0.25, 0), (0.5, 1)], |(delay, code)| {
            let sandbox = Sandbox::patient();
            sandbox.write("base.json", first.read("base.json"));
            let text =
                sandbox.sh(&format!("{suite}={delay} --baseline base.json")).exits(code).stdout;
            assert_eq!(text.contains("regression slurm: a submission was"), code == 1, "{text}");
        });
    }
}

#[test]
fn a_recorded_profile_replays_the_site_and_names_nobody() {
    let sandbox = Sandbox::new();
    let (user, host) = (sandbox.ok("id -un"), sandbox.ok("uname -n"));
    let (user, host) = (user.trim(), host.trim());
    let cluster = format!(
        "slurm --cores 4 --set nodes.prefix=zermatt --set delays.submit=0.3 --set faults.refuse_arrays=true \
         --set extra.def_mem_per_cpu_mb=700 --set extra.accounting=true \
         --set 'queue.\"lab-{user}\".max_time=3h' --set 'queue.\"{host}-only\".closed=true'"
    );
    let site =
        format!("--scheduler slurm --queue lab-{user} --account grant77 --set 'setup=: {host}'");
    sandbox.on(&cluster, &format!("{SUITE} {site} --only submit --record profile")).exits(0);
    let profile = sandbox.read("profile");
    for name in [user, host, "zermatt", "grant77"] {
        assert!(
            !profile.split(|c: char| !c.is_alphanumeric()).any(|word| word == name),
            "{profile}"
        );
    }
    let keys: toml::Table = profile.parse().unwrap();
    assert!(keys["delays"]["submit"].as_float() > Some(0.1), "{profile}");
    assert_eq!(keys["extra"]["def_mem_per_cpu_mb"].as_integer(), Some(700));

    let detected = sandbox.ok("lrm-mock exec --profile ./profile -- coaster sites detect");
    for words in [
        "renamed1: 4 cores a node, up to 2 nodes a job, up to 3h",
        "debug: 4 cores a node, up to 1 node a job, up to 10m",
    ] {
        assert!(detected.contains(words), "{detected}");
    }
    let text = sandbox.ok(&format!("{SUITE} --mock ./profile --only submit"));
    assert!(text.contains("the site refuses arrays"), "{text}");
}

#[test]
fn a_wrong_profile_is_refused_with_its_cause() {
    let sandbox = Sandbox::new();
    let sound = "description = ''\ndialect = 'sge'\nnodes = {}\n[[queue]]\nname = 'all.q'\n";
    sandbox.write("profile", format!("\u{feff}{}", sound.replace('\n', "\r\n")));
    assert_eq!(sandbox.ok("lrm-mock exec --profile ./profile -- qconf -sql"), "all.q\n");
    sandbox
        .sh(&format!("{SUITE} --mock ./profile --scheduler slurm"))
        .exits(2)
        .says("from another site");
    for (text, cause) in [
        (String::new(), "it is empty"),
        (sound[..30].to_owned(), "line 2"),
        (format!("{sound}max_tim = 5"), "line 6"),
        (format!("format = 2\nnovelty = 1\n{sound}"), "a later release wrote it"),
        (sound.replace("{}", "{ count = 4000000000 }"), "at most 1000000 nodes"),
        (FIRST_RELEASE.to_owned(), "this is JSON"),
        ("[site.a]\nscheduler = 'sge'".to_owned(), "this is a site file"),
        (format!("{sound}[site]\nsetup = 'touch ran'"), "may not set `setup`"),
    ] {
        sandbox.write("profile", text);
        sandbox.sh(&format!("{SUITE} --mock ./profile")).exits(2).says("./profile").says(cause);
    }
}

#[test]
fn scale_goes_as_far_as_the_budget_and_feeds_the_forecast() {
    let sandbox = Sandbox::new();
    let site = "--mock slurm --mock-set nodes.cores=1 --mock-set delays.queue_wait=1";
    let ran = sandbox.sh(&format!("{SUITE} {site} --only scale --scale 64 --max-jobs 20")).exits(3);
    assert!(
        ran.stdout.contains("16 nodes in") && ran.stdout.contains("raise --max-jobs"),
        "{ran:?}"
    );
    ran.says("could take --max-jobs 84");
    let forecast = "coaster-conformance forecast --measured report.json --tasks 10000 --time 1ms";
    let text = sandbox.ok(&format!("{forecast} --mock slurm --mock-set nodes.count=500"));
    assert!(text.contains("limiting factor: dispatch, which `scale` measured"), "{text}");
    sandbox.sh(&format!("{forecast} --mock sge")).exits(2).says("another site");
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_scale_reaches_256_nodes() {
    let sandbox = Sandbox::patient();
    let text =
        sandbox.ok(&format!("{SUITE} --mock slurm --set max_pilots=256 --only scale --scale 256"));
    assert_ready(&sandbox.read("report.json"), 1, &[]);
    assert!(text.contains("256 nodes with 2048 slots at once"), "{text}");
}

#[test]
fn pilots_that_all_end_at_once_are_not_replaced_beyond_the_budget() {
    let sandbox = Sandbox::new();
    let script = "coaster-conformance --scheduler slurm --yes --max-jobs 3 --only walltime \
        --set 'setup=exit 1' >table; lrm-mock jobs | wc -l
        coaster run --scheduler slurm --set max_total_pilots=2 --set 'setup=exit 1' --range 1-99 -- true
        lrm-mock jobs | wc -l";
    let ran = sandbox.on("slurm", script).says("max_total_pilots (2) is used up");
    let counts = Vec::from_iter(ran.stdout.lines().map(|line| line.parse::<u32>().unwrap()));
    assert!((1..=3).contains(&counts[0]) && counts[1] == counts[0] + 2, "{counts:?}");
}
