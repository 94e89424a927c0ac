//! The mocks against the recordings: the same commands, in order, must get the same replies.

#![allow(clippy::unwrap_used)]

use std::collections::HashMap;

use lrm_mocks::model::{Exit, State};
use lrm_mocks::{Call, Cluster, Host, Profile, Reply};

#[derive(Debug, PartialEq)]
struct Exchange {
    command: String,
    stdout: String,
    stderr: String,
    code: i32,
}

fn recording(folder: &str, file: &str) -> Vec<Exchange> {
    let path = format!("{}/recordings/{folder}/{file}.txt", env!("CARGO_MANIFEST_DIR"));
    let text = format!("\n{}", String::from_utf8_lossy(&std::fs::read(path).unwrap()));
    let exchanges = text.split("\n$ ").skip(1).filter_map(|call| {
        let (command, rest) = call.split_once("\n--- stdout\n")?;
        let (stdout, rest) = rest.rsplit_once("--- stderr\n")?;
        let (stderr, code) = rest.rsplit_once("--- exit ")?;
        let code = code.lines().next()?.parse().ok()?;
        Some(Exchange {
            command: command.into(),
            stdout: stdout.into(),
            stderr: stderr.into(),
            code,
        })
    });
    exchanges.collect()
}

fn cluster(profile: &str) -> Cluster {
    Cluster::new(Profile::load(profile, &[]).unwrap(), Host::default())
}

/// `None` for what needs a shell, another user or a file, and for what the mock says it lacks.
fn ask(cluster: &mut Cluster, line: &str, files: &HashMap<String, String>) -> Option<Reply> {
    let (line, comment) = line.split_once("  #").unwrap_or((line, ""));
    let words = shlex::split(line)
        .filter(|_| !line.contains(['|', ';', '$', '<', '>']) && !comment.starts_with(" as "))?;
    let (command, args) =
        words.split_first().filter(|(command, _)| lrm_mocks::answers_to(command))?;
    let input = match args
        .iter()
        .find(|arg| [".sh", ".sub", ".rsl"].iter().any(|end| arg.ends_with(end)))
    {
        Some(name) if name.starts_with("nosuch") || name.starts_with("missing") => {
            Err("No such file or directory".into())
        }
        Some(name) => Ok(files.get(name)?.clone()),
        None => Ok(String::new()),
    };
    let call = Call {
        command: command.clone(),
        args: args.into(),
        cwd: "/home/alice".into(),
        input: Some(input),
        ..Call::default()
    };
    Some(cluster.call(&call))
        .filter(|reply| !reply.stderr.contains("does not imitate") && reply.code != 127)
}

/// Job numbers and times differ, and the mocks cut usage messages and repeats short.
fn gist(stdout: &str, stderr: &str, code: i32) -> (String, String, i32) {
    let plain = |line: &str| {
        let words = line.split_whitespace().map(|word| word.trim_start_matches(char::is_numeric));
        words.collect::<Vec<_>>().join(" ")
    };
    let first = stderr.lines().find(|line| !line.is_empty()).unwrap_or_default();
    (
        plain(stdout),
        plain(first.split(" [-a ").next().unwrap().split(" to start at").next().unwrap()),
        code,
    )
}

/// Submits each recorded job to an idle cluster, and looks at it where the recording did.
fn assert_submissions(profile: &str, folder: &str, files: &[&str], unlike: &[&str]) {
    let (mut differences, mut compared) = (Vec::new(), 0);
    for file in files {
        let (mut scripts, mut mock, mut is_as_set_up) = (HashMap::new(), None, true);
        for real in recording(folder, file) {
            let command = real.command.as_str();
            if let Some(name) = command.strip_prefix("cat ") {
                scripts.insert(name.to_owned(), real.stdout.clone());
            }
            is_as_set_up &= !command.contains("# as root");
            if command.starts_with("qsub ") || command.starts_with("sbatch ") {
                let mut idle = cluster(profile);
                let is_alike = is_as_set_up && !unlike.iter().any(|part| command.contains(part));
                let reply = ask(&mut idle, command, &scripts).filter(|_| is_alike);
                mock = reply.as_ref().map(|_| idle);
                let Some(reply) = reply else { continue };
                compared += 1;
                let gists = [
                    gist(&real.stdout, &real.stderr, real.code),
                    gist(&reply.stdout, &reply.stderr, reply.code),
                ];
                differences.extend((gists[0] != gists[1]).then(|| format!("{command}: {gists:?}")));
            } else if let Some(mock) =
                mock.as_mut().filter(|_| command.contains("grep -E 'job_state|exec_host"))
            {
                let listed = ask(
                    mock,
                    if profile == "torque" { "qstat -f -1 1" } else { "qstat -f -w 1" },
                    &scripts,
                )
                .unwrap();
                let facts = |text: &str| {
                    let is_fact = |line: &&str| {
                        ["job_state", "exec_host", "= Not Running", "= Can Never"]
                            .iter()
                            .chain(command.contains("exec_vnode").then_some(&"exec_vnode"))
                            .any(|part| line.contains(part))
                    };
                    text.lines().filter(is_fact).map(String::from).collect::<Vec<_>>()
                };
                let facts = [facts(&real.stdout), facts(&listed.stdout)];
                differences.extend((facts[0] != facts[1]).then(|| format!("{command}: {facts:?}")));
            }
        }
    }
    assert!(differences.is_empty(), "recorded, then mock:\n{}", differences.join("\n"));
    assert!(compared >= 40, "only {compared} commands were compared");
}

/// The third job there meets a limit that an idle cluster does not.
const LIMITED: &str = "-q limited job.sh";

#[test]
fn pbs_pro_grants_and_refuses_as_recorded() {
    assert_submissions(
        "pbspro",
        "openpbs-23.06.06",
        &["submit", "reject", "resources", "array"],
        &[LIMITED],
    );
}

#[test]
fn torque_grants_and_refuses_as_recorded() {
    // The mock does not place a job on a named host.
    assert_submissions(
        "torque",
        "torque-6.1.3",
        &["submit", "reject", "resources", "array"],
        &[LIMITED, "nodes=node2"],
    );
}

#[test]
fn sge_accepts_and_refuses_as_recorded() {
    assert_submissions("sge", "sge-8.1.9", &["submit", "reject", "array"], &["cluster is full"]);
}

#[test]
fn slurm_accepts_and_refuses_as_recorded() {
    // No job runs here, so none can be waited for.
    assert_submissions("slurm", "slurm-24.11", &["submit", "reject", "array"], &["--wait"]);
}

/// Replays a recording on one cluster, from its start to the first command that holds `until`.
fn assert_story(profile: &str, folder: &str, file: &str, until: &str) {
    let (mut mock, mut scripts, mut compared) = (cluster(profile), HashMap::new(), 0);
    for real in recording(folder, file).into_iter().take_while(|real| !real.command.contains(until))
    {
        scripts.extend(
            real.command.strip_prefix("cat ").map(|name| (name.to_owned(), real.stdout.clone())),
        );
        // Its job gets the recorded number.
        let printed = real
            .stdout
            .split(|c: char| !c.is_ascii_digit())
            .find_map(|digits| digits.parse::<u64>().ok());
        if let Some(number) = printed.filter(|_| real.command.starts_with("qsub")) {
            while mock.model.clone().take_number() < number {
                mock.model.take_number();
            }
        }
        let command = real.command.trim_start_matches("time ").split(';').next().unwrap();
        let Some(reply) = ask(&mut mock, command, &scripts) else { continue };
        let is_over = |job: &&lrm_mocks::model::Job| {
            matches!(job.state, State::Ending(_))
                || (job.id.number == 1 && command.ends_with("true"))
        };
        for id in mock.model.jobs().filter(is_over).map(|job| job.id).collect::<Vec<_>>() {
            mock.model.finish(id, Exit::Signal(15));
        }
        if command == real.command
            && (command.starts_with("qdel") || real.code != 0)
            && !command.ends_with("qdel")
        {
            compared += 1;
            assert_eq!(
                (&reply.stdout, &reply.stderr, reply.code),
                (&real.stdout, &real.stderr, real.code),
                "{command}"
            );
        }
    }
    assert!(compared >= 4, "only {compared} commands were compared");
}

#[test]
fn jobs_are_deleted_as_recorded() {
    assert_story("pbspro", "openpbs-23.06.06", "cancel", "enable = True");
    assert_story("torque", "torque-6.1.3", "cancel", "keep_completed = 300");
    assert_story("sge", "sge-8.1.9", "cancel", "qdel -u");
}

#[test]
fn a_server_that_is_down_fails_as_recorded() {
    for (profile, folder) in
        [("pbspro", "openpbs-23.06.06"), ("torque", "torque-6.1.3"), ("sge", "sge-8.1.9")]
    {
        let mut mock = cluster(profile);
        mock.outage = true;
        let scripts = HashMap::from([("job.sh".to_owned(), "true".to_owned())]);
        let failed: Vec<_> = recording(folder, "down")
            .into_iter()
            .filter(|real| real.stderr.contains("Connection refused"))
            .collect();
        for real in &failed[..2] {
            let reply =
                ask(&mut mock, real.command.trim_start_matches("time timeout 100 "), &scripts)
                    .unwrap();
            assert_eq!(
                gist(&reply.stdout, &reply.stderr, reply.code),
                gist(&real.stdout, &real.stderr, real.code)
            );
        }
    }
}

#[test]
fn queues_and_nodes_are_described_in_recorded_lines() {
    for (profile, folder, commands) in [
        (
            "pbspro",
            "openpbs-23.06.06",
            &["qstat -Bf", "qstat -Qf", "qstat -Qf nosuch", "pbsnodes -a", "qstat --version"][..],
        ),
        (
            "torque",
            "torque-6.1.3",
            &["qstat -Bf", "qstat -Qf", "qstat -Qf nosuch", "pbsnodes -a", "qstat --version"],
        ),
        (
            "sge",
            "sge-8.1.9",
            &[
                "qconf -sql",
                "qconf -sq all.q",
                "qconf -spl",
                "qconf -sp loose",
                "qconf -sp nosuch",
                "qstat -f -xml",
            ],
        ),
    ] {
        let recorded = recording(folder, "discovery");
        for command in commands {
            let real = recorded.iter().find(|real| real.command == *command).unwrap();
            let reply = ask(&mut cluster(profile), command, &HashMap::new()).unwrap();
            assert_eq!(
                (&reply.stderr, reply.code, reply.stdout.is_empty()),
                (&real.stderr, real.code, real.stdout.is_empty()),
                "{command}"
            );
            // A node's status is mostly its load.
            for line in reply.stdout.lines().filter(|line| !line.contains("status = opsys")) {
                assert!(
                    real.stdout.lines().any(|real| real == line),
                    "{profile}: `{command}` never printed {line:?}"
                );
            }
        }
    }
}

/// Replays a whole recording on one cluster, whose jobs get the recorded ids. Of each reply, the
/// lines that hold one of `telling` must be the same, or all lines if none does.
fn assert_replay(profile: &str, folder: &str, file: &str, telling: &[&str], unlike: &[&str]) {
    let (mut mock, mut files, mut contacts) = (cluster(profile), HashMap::new(), HashMap::new());
    let (mut differences, mut compared) = (Vec::new(), 0);
    for real in recording(folder, file) {
        let command = &*real.command;
        files.extend(
            command.strip_prefix("cat ").map(|name| (name.to_owned(), real.stdout.clone())),
        );
        let number = real.stdout.split_once("to cluster ").map_or("", |(_, rest)| rest);
        while number
            .trim_end_matches(['.', '\n'])
            .parse()
            .is_ok_and(|it: u64| mock.model.clone().take_number() < it)
        {
            mock.model.take_number();
        }
        let words = command.split(' ').map(|word| contacts.get(word).map_or(word, String::as_str));
        let Some(mut reply) = ask(&mut mock, &Vec::from_iter(words).join(" "), &files) else {
            continue;
        };
        let ending = mock.model.jobs().filter(|job| matches!(job.state, State::Ending(_)));
        for id in Vec::from_iter(ending.map(|job| job.id)) {
            mock.model.finish(id, Exit::Signal(15));
        }
        if [&real.stdout, &reply.stdout].iter().all(|text| text.starts_with("https:")) {
            let own = std::mem::replace(&mut reply.stdout, real.stdout.clone());
            contacts.insert(real.stdout.trim().to_owned(), own.trim().to_owned());
        }
        let lines = |text: &str| {
            let tells = |line: &str| telling.iter().any(|words| line.contains(words));
            let kept = text.lines().filter(|line| tells(line) || !tells(text));
            // The steps of an analysis have other numbers.
            Vec::from_iter(
                kept.flat_map(str::split_whitespace).filter(|word| !word.starts_with('[')),
            )
            .join(" ")
        };
        let gists =
            [(&real.stdout, &real.stderr, real.code), (&reply.stdout, &reply.stderr, reply.code)]
                .map(|(stdout, stderr, code)| (lines(stdout), lines(stderr), code));
        if !unlike.iter().any(|part| command.contains(part) || real.stdout.contains(part)) {
            compared += 1;
            differences.extend((gists[0] != gists[1]).then(|| format!("{command}: {gists:#?}")));
        }
    }
    assert!(differences.is_empty(), "recorded, then mock:\n{}", differences.join("\n"));
    assert!(compared >= 5, "only {compared} commands were compared");
}

#[test]
fn htcondor_replies_as_recorded() {
    let replay =
        |file, telling, unlike| assert_replay("condor", "htcondor-23.9.6", file, telling, unlike);
    replay("discovery", &[], &["condor_version"]);
    // The mock looks for the executable only when a job starts, and warns of no unused line.
    replay("reject", &["ERROR"], &["missing.sub", "typo.sub"]);
    // A hold of a job that has started takes processes, so the containers' scenarios compare it.
    let holds =
        ["via condor_hold", "files failure", "condor_vacate_job 24.1", "-better-analyze 99"];
    replay("status", &["   0  ", "rejected by", "No machines"], &holds);
}

#[test]
fn a_gateway_replies_as_recorded() {
    // The mock fetches a job's files only when it starts.
    assert_replay("gram", "gram-15.8", "site", &["(error code", "ERROR"], &["input.rsl"]);
}

/// Replays the recording of a cluster that root reconfigures. `configure` gets each of root's
/// commands, and changes the settings to match. Submissions must get the recorded reply; any other
/// command may print only part of it.
fn assert_site(profile: &str, folder: &str, unlike: &[&str], configure: fn(&str, &mut Vec<&str>)) {
    let scripts = HashMap::from([("job.sh".to_owned(), "#!/bin/sh\nsleep 300\n".to_owned())]);
    let (mut mock, mut settings, mut differences) = (cluster(profile), Vec::new(), Vec::new());
    let mut compared = 0;
    for real in recording(folder, "site") {
        let command = real.command.as_str();
        if command.ends_with("# as root") {
            configure(command, &mut settings);
            mock = Cluster::new(Profile::load(profile, &settings).unwrap(), Host::default());
            continue;
        }
        let Some(reply) = ask(&mut mock, command, &scripts) else { continue };
        let texts = [[&real.stdout, &real.stderr], [&reply.stdout, &reply.stderr]].map(|texts| {
            // Ids and times differ.
            let words = texts.into_iter().flat_map(|text| text.split_whitespace());
            let mut before = "";
            let mut varies = |word| {
                let follows = ["Job", "job", "at"].contains(&std::mem::replace(&mut before, word));
                (follows || before.len() + 1 == texts[0].len())
                    && word.starts_with(char::is_numeric)
            };
            words.filter(|word| !varies(*word)).collect::<Vec<_>>()
        });
        let is_alike = match command.starts_with("qsub") || command.starts_with("sbatch") {
            true => texts[0] == texts[1],
            false => texts[1].iter().all(|word| texts[0].contains(word)),
        };
        compared += 1;
        if !(is_alike && real.code == reply.code
            || unlike.iter().any(|part| command.contains(part)))
        {
            differences.push(format!("{real:?}\n    {reply:?}"));
        }
    }
    assert!(differences.is_empty(), "recorded, then mock:\n{}", differences.join("\n"));
    assert!(compared >= 25, "only {compared} commands were compared");
}

#[test]
fn sge_has_projects_and_consumables_as_recorded() {
    // The real hosts had other memory, and the mock does not list the instances that -q leaves out.
    let unlike = ["mem_free=1000G", "qconf -se", "-q all.q@node2"];
    assert_site("sge", "sge-8.1.9", &unlike, |command, settings| {
        let changes = [
            ("-Aprj", "extra.projects=['p1']"),
            ("enforce_project true", "extra.enforce_project=true"),
            ("enforce_project false", "extra.enforce_project=false"),
            ("-Mc ", "extra.consumables=['h_vmem', 'gpu']"),
            ("-Mc ", "nodes.gpus=2"),
            ("pe_list", "queue.'all.q'.extra.pe_list=NONE,[node1=smp]"),
        ];
        settings.extend(
            changes.iter().filter(|change| command.contains(change.0)).map(|change| change.1),
        );
    });
}

#[test]
fn slurm_has_limits_and_defaults_as_recorded() {
    // The mock checks a held job's nodes too, has one QOS, and knows its own cluster without a database.
    let unlike = [
        "-H -c8",
        "-H -N1",
        "-H --hint",
        "-H --threads",
        "--test-only -M",
        "squeue -M other",
        "-M test",
        "show assoc",
    ];
    assert_site("slurm", "slurm-24.11", &unlike, |command, settings| {
        let changes = [
            ("accounting", "extra.accounting=true"),
            ("def-mem", "extra.def_mem_per_cpu_mb=256"),
            ("core-spec", "extra.core_spec=2"),
            ("threads", "extra.threads_per_core=2"),
            ("qos-cpus", "extra.qos_max_cpus_per_user=4"),
            ("qos-min-nodes", "extra.qos_min_nodes=2"),
            ("deny-on-limit", "extra.deny_on_limit=true"),
            ("no-default-account", "extra.max_submit_jobs=0"),
        ];
        *settings = changes
            .iter()
            .filter(|change| command.contains(change.0))
            .map(|change| change.1)
            .collect();
    });
}
