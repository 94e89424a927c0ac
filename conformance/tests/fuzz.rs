//! Our own parsers on mutations of sound input, none of which may panic. FUZZ_ROUNDS sets the effort.
#![allow(clippy::unwrap_used)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Duration;

use coaster_core::input::{Input, Labels, Reading, Source, Sweep, Warnings};
use coaster_engine::Poll;
use coaster_engine::site::Facts;
use coaster_protocol::link::{self, Caller, Reader};
use coaster_protocol::*;
use coaster_service::config::Settings;
use coaster_service::scheduler::{self, Asking, Pending, Replies, Reply};
use fastrand::Rng;

const ODDITIES: &str = "0|-1|4294967295|4294967296|18446744073709551615|99999999999999999999999|1e308|nan|inf|\
    é|\u{feff}|\u{1F600}|\0|\r|\n|\t| |\"|'|\\|{|}|[|]|<|>|&|=|:|-|,|.|%|_|*|/|$|#|{}|{9}|{0}|${|&#|1-4000000000";

fn mutate(random: &mut Rng, seeds: &[Vec<u8>]) -> Vec<u8> {
    let oddities: Vec<&str> = ODDITIES.split('|').collect();
    let mut bytes = random.choice(seeds).unwrap().clone();
    for _ in 0..random.u8(..5) {
        let start = random.usize(..=bytes.len());
        let mut span = start..bytes.len().min(start + random.usize(..8));
        let other = random.choice(seeds).unwrap();
        let new = match random.u8(..8) {
            0 => Vec::new(),
            1 => vec![random.u8(..)],
            2 => other[random.usize(..=other.len())..]
                .iter()
                .copied()
                .take(random.usize(..80))
                .collect(),
            3 => bytes[span.clone()].repeat(random.usize(..300)),
            4 => {
                span.end = bytes.len();
                Vec::new()
            }
            5 | 6 => {
                // A whole number, since arithmetic on one is the likeliest to go wrong.
                let first =
                    start + bytes[start..].iter().take_while(|byte| !byte.is_ascii_digit()).count();
                span = first
                    ..first
                        + bytes[first..].iter().take_while(|byte| byte.is_ascii_digit()).count();
                oddities[random.usize(..9)].into()
            }
            _ => random.choice(&oddities).unwrap().as_bytes().to_vec(),
        };
        bytes.splice(span, new);
    }
    bytes
}

/// `parse` says whether it took the input. Some must be taken and some refused.
fn fuzz(seeds: &[Vec<u8>], parse: impl Fn(&[u8], &mut Rng) -> bool) {
    let rounds: u64 = std::env::var("FUZZ_ROUNDS").map_or(2000, |rounds| rounds.parse().unwrap());
    let (mut taken, mut panics) = (0, 0);
    for round in 0..rounds {
        let mut random = Rng::with_seed(round);
        let input = mutate(&mut random, seeds);
        match catch_unwind(AssertUnwindSafe(|| parse(&input, &mut random))) {
            Ok(is_taken) => taken += u64::from(is_taken),
            Err(_) => {
                println!("round {round}: {:?}", String::from_utf8_lossy(&input));
                panics += 1;
                assert!(panics < 20);
            }
        }
    }
    assert!(panics == 0 && 0 < taken && taken < rounds, "{panics} panics, {taken} taken");
}

fn repository(path: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

#[test]
fn task_lines_and_templates() {
    let seeds = [
        "# note\necho a 'b c'\r\n\ngzip -9 x.dat",
        r#"{"command": ["a", 1], "name": "n", "cwd": "d", "env": {"A": 1}, "cores": 2, "gpus": "1", "retries": 3, "params": {"a": 1}}"#,
        r#"{"command": "a", "memory": "1.5G", "time": "1-02:03:04", "timeout": "1h30m", "sites": ["s"], "inputs": "i", "outputs": ["o/p"]}"#,
        "dock \"{/.}\" '{1}' $({//}) >{.}.log {#} {2/}\n:::\nd/a.b\nc\n:::\nx",
        "cat <<'E' <<-F; a[{}]=$((1+{})) `x \\`{}\\`` ${v:-{%}} # {}\n:::\na b",
        "sh\n-c\ncase {} in a) trap 'x {}' 0; [[ {} -gt 1 ]];; esac\n{%}\n:::\n1",
        "#!/bin/sh\n#SBATCH -n 1\ncd a; sbatch 'b c' $LAUNCHER_JID\n#DISBATCH BARRIER",
        "cp\n{}\n{.}.{#}\n:::\na.b\n:::+\nc d",
    ];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tasks");
    fuzz(&seeds.map(Vec::from), |input, random| {
        is_taken(if input.windows(3).any(|three| three == b":::") {
            // `::::` would name a file.
            let words = input.split(|&byte| byte == b'\n').filter(|it| !it.starts_with(b"::::"));
            Input::Template(Box::new(Sweep {
                words: words.map(Into::into).collect(),
                range: "1-1".parse().ok(),
                separator: random.bool().then(|| regex_lite::Regex::new(" ").unwrap()),
                ..Sweep::default()
            }))
        } else {
            std::fs::write(&path, input).unwrap();
            Input::File { path: path.clone(), is_json: input.starts_with(b"{") }
        })
    });
}

fn is_taken(input: Input) -> bool {
    let source = Source { input, labels: Labels::default(), after: Vec::new() };
    let reading = Reading { run: None, may_stream: false, warnings: Warnings::to(drop) };
    source.open(&reading).is_ok_and(|tasks| {
        tasks.stream.take(50).all(|task| task.map(|task| task.requirements.shape()).is_ok())
    })
}

#[test]
fn tables_and_their_templates() {
    let tables = [
        "a,b c\n1,x\n\n-0.5,\"y,\"\"z\"\"\r\nw\"\n",
        "\u{feff}sep=;\r\na;b c;\r\n;;\r\n1,5; d/e.f ;\r\n",
        "\ta\tb c\r0\t2\t3\r",
    ];
    let commands = [
        "echo {a} '{b c/.}' $(({a})) `x \"{{a}}\"` ${a} {2} | awk '{print}' <<E\n{a//} {{b}}\nE",
        "sh\0-c\0echo {a} {{x}} {}\0{b c.}{#}\0:::+\0p\0q",
    ];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("table");
    let sweep = |table: &[u8], command: &[u8]| {
        std::fs::write(&path, table).unwrap();
        let words = command.split(|&byte| byte == 0).filter(|word| !word.starts_with(b"::::"));
        let words = words.map(Into::into).collect();
        let sweep = Sweep { words, table: Some(path.clone()), ..Sweep::default() };
        is_taken(Input::Template(Box::new(sweep)))
    };
    fuzz(&tables.map(Vec::from), |input, random| {
        sweep(input, commands[random.usize(..2)].as_ref())
    });
    fuzz(&commands.map(Vec::from), |input, random| {
        sweep(tables[random.usize(..3)].as_ref(), input)
    });
}

#[test]
fn ranges() {
    fuzz(&["1-10,15", "0-100:5", "008-010"].map(Vec::from), |input, _| {
        let range = String::from_utf8_lossy(input).parse().ok();
        let sweep = Sweep { words: vec!["echo".into()], range, ..Sweep::default() };
        sweep.range.is_some() && is_taken(Input::Template(Box::new(sweep)))
    });
}

#[test]
fn site_files() {
    let xml = r#"<config><set name="w" value="/w"/><pool handle="a"><execution provider="coaster" jobmanager="local:pbs" url="h:22"/>
        <profile key="maxtime">3600</profile><profile key="maxWalltime">00:05:00</profile><profile key="jobsPerNode">8</profile>
        <profile key="slots">4</profile><profile key="maxNodes">2</profile><profile key="nodeGranularity">2</profile>
        <profile key="ppn">8:x</profile><profile key="pe">smp 4</profile><profile key="jobThrottle">0.31</profile>
        <profile key="providerAttributes">pbs.aprun;pbs.mpp;depth=24</profile><workdirectory>{w}/x</workdirectory></pool></config>"#;
    let conf = r#"sites: [a] // note
        site.a { execution { type: "coaster", jobManager: "local:slurm", options { maxJobs: 2, maxJobTime: "01:00:00",
        tasksPerNode = 4, maxNodesPerJob: 2, jobOptions.slurm { mem: "4G" } } }, maxParallelTasks: 9, workDirectory: "/w/"${env.USER} }"#;
    let examples = std::fs::read_to_string(repository("examples/sites.toml")).unwrap();
    let tables = examples.split("\n[site.").skip(1).map(|table| format!("[site.{table}").into());
    let seeds: Vec<Vec<u8>> =
        tables.chain([xml, conf].repeat(4).into_iter().map(Vec::from)).collect();
    let folder = tempfile::tempdir().unwrap();
    fuzz(&seeds, |input, _| {
        let path = folder.path().join(if input.starts_with(b"[") { "s.toml" } else { "s.conf" });
        std::fs::write(&path, input).unwrap();
        let has_capacity = |site: &Settings| {
            site.check()
                .and_then(|()| site.site()?.capacity(&Facts { cores: Some(8), ..Facts::default() }))
                .is_ok()
        };
        coaster_core::site_file::read(&path, &Settings::default())
            .is_ok_and(|sites| sites.iter().all(has_capacity))
    });
}

/// Answers each command with the input, or with a sound reply of the same scheduler.
fn converse<T>(
    input: &[u8],
    sound: &[Vec<u8>],
    random: &mut Rng,
    mut question: impl FnMut(&Replies) -> Asking<T>,
) -> Option<T> {
    let mut replies = Replies::default();
    for _ in 0..20 {
        match question(&replies) {
            Err(Pending::Needs(argv)) => {
                let stdout = String::from_utf8_lossy(if random.bool() {
                    input
                } else {
                    random.choice(sound).unwrap()
                });
                replies.0.insert(
                    argv,
                    Reply { code: Some(0), stdout: stdout.into(), stderr: String::new() },
                );
            }
            answer => return answer.ok(),
        }
    }
    None
}

fn recorded_replies(folder: &str) -> Vec<Vec<u8>> {
    let files = std::fs::read_dir(repository("lrm-mocks/recordings").join(folder)).unwrap();
    let mut seeds = Vec::new();
    for text in files.map(|file| {
        String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap()).into_owned()
    }) {
        seeds.extend(
            text.split("\n--- stdout\n")
                .skip(1)
                .filter_map(|rest| Some(rest.split_once("--- stderr")?.0.into())),
        );
    }
    seeds
}

/// For a scheduler that has no recordings.
fn mock_replies(scheduler: &str) -> Vec<Vec<u8>> {
    let (profile, commands) = match scheduler {
        "lsf" => ("lsf", "bsub;bqueues -l;bhosts -w -X;lshosts -w;bparams -a"),
        _ => ("bgp", "qsub -n 64 -t 5 job.sh;qstat -Q;partlist;qstat --header JobID:State:JobName"),
    };
    let profile = lrm_mocks::Profile::load(profile, &[]).unwrap();
    let mut mock = lrm_mocks::Cluster::new(profile, lrm_mocks::Host::default());
    let ask =
        |line: &str| mock.run(&Vec::from_iter(line.split(' ')), "#!/bin/sh\ntrue").stdout.into();
    commands.split(';').map(ask).chain([b"7|1|PEND|-|a[1]\n".into()]).collect()
}

#[test]
fn scheduler_replies() {
    for (name, folder) in [
        ("slurm", "slurm-22.05"),
        ("pbspro", "openpbs-23.06.06"),
        ("torque", "torque-6.1.3"),
        ("sge", "sge-8.1.9"),
        ("condor", "htcondor-23.9.6"),
        ("gram", "gram-15.8"),
        ("lsf", ""),
        ("cobalt", ""),
    ] {
        let mut settings = Settings::named("s");
        settings.set("scheduler", name).unwrap();
        let site = settings.site().unwrap();
        let parser = scheduler::named(&site.scheduler).unwrap();
        let mut seeds =
            if folder.is_empty() { mock_replies(name) } else { recorded_replies(folder) };
        seeds.retain(|seed: &Vec<u8>| !seed.is_empty());
        seeds.sort_unstable();
        fuzz(&seeds, |input, random| {
            let poll = Poll {
                jobs: vec!["1".to_owned()],
                wants_names: random.bool(),
                prefix: "coaster-".to_owned(),
            };
            converse(input, &seeds, random, |replies| parser.poll(&site, &poll, replies));
            for mut queue in
                converse(input, &seeds, random, |replies| parser.queues(&site, replies))
                    .into_iter()
                    .flatten()
                    .take(2)
            {
                converse(input, &seeds, random, |replies| {
                    parser.settle(&mut site.clone(), &mut queue, replies)
                });
                let _ = site.capacity(&queue.facts);
            }
            let reply = Reply {
                code: Some(0),
                stdout: String::from_utf8_lossy(input).into(),
                stderr: String::new(),
            };
            scheduler::parse_log(coaster_protocol::PilotId(1), &reply.stdout);
            scheduler::submitted(parser, &site, &reply).is_ok()
        });
    }
}

#[test]
fn frames() {
    let attempt = AttemptId { task: TaskId(300), number: 1 };
    let program = Program {
        command: Command::Argv(vec!["a".into()]),
        cwd: Some("d".into()),
        env: vec![("A".into(), "1".into())],
        files: None,
        streams: None,
        bundle: None,
        call: None,
    };
    let mut seeds = vec![Vec::new(); 3];
    link::encode(
        &ToWorker::Run(Assignment {
            patience: None,
            attempt,
            size: Size::default(),
            layout: None,
            timeout: Some(Duration::MAX),
            memory_limit: None,
            program: program.into(),
        }),
        &mut seeds[0],
    );
    link::encode(&FromWorker::Report(Report::Finished(attempt, Outcome::default())), &mut seeds[1]);
    link::encode(
        &FromWorker::Report(Report::Output(Chunk {
            attempt,
            stream: Stream::Stdout,
            position: 9,
            bytes: "hi".into(),
        })),
        &mut seeds[2],
    );
    fuzz(&seeds, |input, _| {
        coaster_service::driver::block_on(async {
            let _ = Reader::new(input).receive::<Caller>().await;
            let to_worker = Reader::new(input).receive_batch::<ToWorker>().await;
            Ok(to_worker.is_ok() | Reader::new(input).receive_batch::<FromWorker>().await.is_ok())
        })
        .unwrap()
    });
}
