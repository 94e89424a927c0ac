//! Swift's site files, from the command line.

use serde_json::Value;

use crate::support::{Sandbox, fill, peaks};

const POOLS: &str = r#"<config>
  <pool handle="cluster"> <execution provider="coaster" jobmanager="local:pbs"/>
    <profile key="jobsPerNode">3</profile> <profile key="jobThrottle">0.04</profile>
    <profile key="queue">_QUEUE_</profile> <profile key="initialScore">10000</profile> </pool>
  <pool handle="grid"> <execution provider="coaster" jobmanager="local:oar"/> </pool>
</config>"#;

#[test]
fn a_pool_that_cannot_run_is_an_error_only_when_selected() {
    let sandbox = Sandbox::new();
    sandbox.write("sites.xml", POOLS);
    let run = |options| {
        sandbox.on("torque --cores 4", &fill(&format!("--sites sites.xml {options}"), 5, 30))
    };
    run("").exits(2).says("sites.xml:4: queue is `_QUEUE_`");
    run("--queue batch --site grid").exits(2).says("no support of its own for oar");
    run("--queue batch").exits(0).says("site grid is left out");
    assert!(matches!(peaks(&sandbox.read("log"))[..], [2..=3, 2..=3]));
}

#[test]
fn the_command_line_may_name_another_way_to_a_pools_scheduler() {
    let custom = "--set 'submit=bsub {script}' --set status=bjobs --set 'cancel=bkill {ids}'";
    for (manager, options, scheduler, directives) in [
        ("gt2:gt2:slurm", "", "gram", 0),
        ("gt2:gt2:slurm", "--set ssh=login", "slurm", 1),
        ("gt2:gt2:slurm", "--scheduler slurm", "slurm", 1),
        ("gt2:gt2:slurm", "--scheduler gram --set ssh=login", "gram", 0),
        ("local:lsf", custom, "custom", 0),
    ] {
        let pool = format!(
            "<pool handle='a'><execution provider='coaster' url='host' jobmanager='{manager}'/>
            <profile key='slurm.qos'>high</profile></pool>"
        );
        let site = &Sandbox::new()
            .write("s.xml", pool)
            .json(&format!("coaster sites show --json s.xml {options}"))[0];
        let count = |key: &str| site[key].as_array().unwrap().len();
        assert!(
            site["scheduler"] == scheduler
                && (count("directives"), count("problems")) == (directives, 0),
            "{options}: {site}"
        );
    }
}

#[test]
fn an_imported_file_means_the_same_and_says_what_was_left() {
    let sandbox = Sandbox::new();
    sandbox
        .write("sites.xml", POOLS.replace("_QUEUE_", "batch"))
        .ok("coaster sites import sites.xml >new.toml");
    let show =
        |file| sandbox.ok(&format!("coaster sites show --site cluster {file} | grep -v '^# note'"));
    assert_eq!(show("sites.xml"), show("new.toml"));
    let imported = sandbox.read("new.toml");
    assert!(
        imported.contains("# note: no longer needed: initialScore\n")
            && imported.contains("\n# [site.grid]\n"),
        "{imported}"
    );
}

#[test]
#[ignore = "needs SWIFT_SITES: ci/swift-sites runs it"]
fn real_files_have_their_expected_values() {
    let (folder, sandbox) = (std::env::var("SWIFT_SITES").unwrap(), Sandbox::new());
    let table = std::fs::read_to_string(format!("{folder}/expected.tsv")).unwrap();
    let keys = [
        "scheduler",
        "access",
        "queue",
        "max_pilots",
        "max_nodes",
        "node_granularity",
        "tasks_per_node",
        "pilot_time",
        "task_time",
        "max_tasks",
    ];
    let mut wrong = Vec::new();
    for row in table.lines().skip(1).map(|row| row.split('\t').collect::<Vec<_>>()) {
        let shown: Vec<Value> = serde_json::from_str(
            &sandbox.ok(&format!("coaster sites show --json '{folder}/{}'", row[0])),
        )
        .unwrap();
        let site = shown.iter().find(|site| site["name"] == row[1]).unwrap();
        let said = format!("{}{}", site["problems"], site["notes"]);
        for (key, &expected) in
            keys.iter().zip(&row[2..]).filter(|(_, expected)| !expected.is_empty())
        {
            let is_right = match (*key, expected) {
                ("scheduler", _) if row[3] == "gram" => {
                    site["gateway"].to_string().contains(&format!("/jobmanager-{expected}"))
                }
                ("scheduler", "local") if row[0].contains("passive") => {
                    site["scheduler"] == "manual"
                }
                ("access", "gram") => site["scheduler"] == "gram",
                ("access", "persistent") => said.contains("persistent"),
                ("access", _) => {
                    site["ssh"].is_string() == (expected == "ssh") && !site["gateway"].is_string()
                }
                _ => site[key].to_string().trim_matches('"') == expected,
            };
            wrong.extend(
                (!is_right).then(|| {
                    format!("{} {}: {key} is {}, not {expected}", row[0], row[1], site[key])
                }),
            );
        }
    }
    assert!(wrong.is_empty() && table.lines().count() > 1, "{}", wrong.join("\n"));
}

#[test]
#[ignore = "needs SWIFT_SITES: ci/swift-sites runs it"]
fn real_orthros_file_starts_256_workers_at_once() {
    let sandbox = Sandbox::new();
    let site = format!(
        "--sites '{}/63-sge-stray-comment-ends.xml' --site cluster",
        std::env::var("SWIFT_SITES").unwrap()
    );
    sandbox.on("orthros --set delays.submit=100ms", &fill(&site, 256, 256)).exits(0);
    assert_eq!(
        (peaks(&sandbox.read("log")).iter().sum::<i32>(), sandbox.calls("qsub").len()),
        (256, 1)
    );
}

/// The options of a mock that is like a pool's site, and those that put the pool there.
fn stand_in(site: &Value) -> (String, String) {
    let text = |key: &str| site[key].as_str().unwrap_or_default();
    let mut options = "--set workdir=remote ".repeat(site["ssh"].is_string().into());
    options += &"--set ssh=head ".repeat(site["ssh"].is_string().into());
    let mock = match text("scheduler") {
        "gram" => {
            let service = text("gateway").split_once('/').unwrap().1;
            options += &format!("--set gateway=head/{service}");
            format!("gram --cores 16 --set \"extra.services=['{service}']\"")
        }
        "cobalt" => format!("bgp --nodes {} --cores 32", site["max_nodes"]),
        "condor" => "condor --set extra.attributes.UidDomain=host2.example.org".to_owned(),
        "manual" => "slurm".to_owned(),
        other => other.to_owned(),
    };
    for (key, value) in [
        ("queue", "default"),
        ("account", "a"),
        ("address", "localhost"),
        ("tasks_per_node", "1"),
        ("max_tasks", "1"),
        ("directives", "[]"),
    ] {
        let problems = site["problems"].to_string();
        options += &format!(" --set {key}={value}").repeat(problems.contains(key).into());
    }
    match text("queue") {
        "" | "_QUEUE_" => (mock, options),
        queue => (format!("{mock} --set queue.{queue}.max_time=2h"), options),
    }
}

#[test]
#[ignore = "needs SWIFT_SITES: ci/swift-sites runs it"]
fn real_pools_of_condor_lsf_cobalt_gram_and_passive_workers_run() {
    let folder = std::env::var("SWIFT_SITES").unwrap();
    let table = std::fs::read_to_string(format!("{folder}/expected.tsv")).unwrap();
    let pools = table.lines().map(|row| Vec::from_iter(row.split('\t'))).filter(|row| {
        ["condor", "lsf", "cobalt"].contains(&row[2])
            || row[3] == "gram"
            || row[0].contains("passive")
    });
    let ran = pools.map(|row| {
        let (sandbox, file) = (Sandbox::new(), format!("--site {} '{folder}/{}'", row[1], row[0]));
        let shown: Value =
            serde_json::from_str(&sandbox.ok(&format!("USER=me coaster sites show --json {file}")))
                .unwrap();
        let (mock, options) = stand_in(&shown[0]);
        let invite = "(await 'coaster invite >invitation'; bash invitation) &";
        let invite = if shown[0]["scheduler"] == "manual" { invite } else { "" };
        let run = format!(
            "{invite} USER=me coaster run --site {} --sites '{folder}/{}' {options} -- echo ran",
            row[1], row[0]
        );
        let ran = sandbox.on(&mock, &run);
        (ran.code != 0 || ran.stdout != "ran\n").then(|| format!("{mock}\n{run}\n{}", ran.stderr))
    });
    let ran = Vec::from_iter(ran);
    let failures = Vec::from_iter(ran.iter().flatten().cloned());
    assert!(ran.len() > 20 && failures.is_empty(), "of {}:\n{}", ran.len(), failures.join("\n"));
}

/// `sites show`, within limits that only linear time and memory keep to.
fn show_within_limits(name: &str, text: String) -> crate::support::Ran {
    let script = format!("ulimit -t 30 -d 400000; coaster sites show --json {name}");
    Sandbox::new().write(name, text).sh(&script)
}

fn numbered(count: u32, pattern: &str) -> String {
    (0..count).map(|number| pattern.replace('@', &number.to_string())).collect()
}

#[test]
fn a_file_that_expands_or_nests_without_measure_is_refused() {
    let long = "x".repeat(4000);
    let uses = "{v}".repeat(300_000);
    let shared = numbered(60_000, "k@=1\n") + &numbered(60, "site.s@.a=1\n");
    for (name, text) in [
        ("s.xml", format!("<set name='v' value='{long}'/><pool handle='a'><a>{uses}</a></pool>")),
        ("s.xml", format!("{}<pool handle='a'/>{}", "<a>".repeat(99_000), "</a>".repeat(99_000))),
        ("s.xml", numbered(30_000, "<pool handle='p@'/>")),
        ("s.conf", format!("v={long}\nsite.a.b=[{}]", "${v},".repeat(200_000))),
        ("s.conf", format!("site.a.{} {{ {} }}", long.repeat(100), "b=1,".repeat(100_000))),
        ("s.conf", shared),
    ] {
        show_within_limits(name, text).exits(2).says("than the limit of");
    }
}

#[test]
fn thousands_of_settings_are_read_in_linear_time() {
    let pool = |inside: String| {
        let execution = "<execution provider='coaster' jobmanager='local:slurm'/>";
        format!("<pool handle='a'>{execution}{inside}</pool>")
    };
    for (name, text) in [
        ("s.xml", pool(numbered(30_000, "<env name='V@'>1</env>"))),
        ("s.xml", pool(numbered(20_000, "<profile key='slurm.V@'>1</profile>"))),
        ("s.xml", pool(format!("<env name='V19999' {}>1</env>", numbered(90_000, "a@='' ")))),
        ("s.conf", format!("v=1\nsite.a.app.x.env {{ {} }}", numbered(60_000, "V@=${v}\n"))),
    ] {
        assert!(show_within_limits(name, text).exits(0).stdout.contains("V19999"));
    }
}

#[test]
fn an_unset_variable_is_noticed_in_any_of_a_pools_environment_settings() {
    let pool = "<pool handle='a'><execution provider='local'/>
        <env name='A'>{env.UNSET}</env><env name='B'>1</env></pool>";
    Sandbox::new()
        .write("s.xml", pool)
        .sh("coaster run --sites s.xml -- true")
        .exits(2)
        .says("UNSET");
}

#[test]
fn the_lines_of_a_conf_may_end_in_carriage_returns_alone() {
    let sandbox = Sandbox::new();
    sandbox.write("s.conf", "# note\rsite.a {\r  maxParallelTasks: 7\r}\r");
    assert!(sandbox.ok("coaster sites show s.conf").contains("max_tasks = 7"));
}
