//! The parsers on excerpts of real schedulers' output, which the mocks are held to as well.

use super::*;

const SLURM: (&str, &str) = ("slurm", "slurm-22.05");
const PBS_PRO: (&str, &str) = ("pbspro", "openpbs-23.06.06");
const TORQUE: (&str, &str) = ("torque", "torque-6.1.3");
const SGE: (&str, &str) = ("sge", "sge-8.1.9");
const CONDOR: (&str, &str) = ("condor", "htcondor-23.9.6");
const GRAM: (&str, &str) = ("gram", "gram-15.8");

/// Each command of an excerpt, without its trailing comment, and what it replied.
fn recording(folder: &str, file: &str) -> Vec<(String, Reply)> {
    let path =
        format!("{}/../../lrm-mocks/recordings/{folder}/{file}.txt", env!("CARGO_MANIFEST_DIR"));
    let text = format!("\n{}", String::from_utf8_lossy(&std::fs::read(path).unwrap()));
    let calls = text.split("\n$ ").skip(1).filter_map(|call| {
        let (command, rest) = call.split_once("\n--- stdout\n")?;
        let (stdout, rest) = rest.rsplit_once("--- stderr\n")?;
        let (stderr, code) = rest.rsplit_once("--- exit ")?;
        let command = command.split("  #").next()?.to_owned();
        Some((command, reply(code.lines().next()?.parse().ok()?, stdout, stderr)))
    });
    calls.collect()
}

#[track_caller]
fn replied(folder: &str, file: &str, command: &str) -> Reply {
    let found = recording(folder, file).into_iter().find(|(recorded, _)| recorded == command);
    found.unwrap_or_else(|| panic!("{folder}/{file} has no `{command}`")).1
}

#[test]
fn every_accepted_submission_yields_the_id_that_was_printed() {
    for (scheduler, folder) in [SLURM, PBS_PRO, TORQUE, SGE] {
        let calls = [recording(folder, "submit"), recording(folder, "array")].concat();
        let is_plain = |command: &str| {
            ["sbatch ", "qsub "].iter().any(|name| command.starts_with(name))
                && !command.contains(['|', ';'])
                && !command.contains("--version")
        };
        let accepted = calls.iter().filter(|(command, reply)| {
            is_plain(command) && reply.succeeded() && reply.stdout.lines().count() == 1
        });
        let checked = accepted.filter(|(_, reply)| reply.stdout.contains(char::is_numeric)).map(
            |(command, reply)| {
                let id = submission(scheduler, reply)
                    .unwrap_or_else(|kind| panic!("{command}: {kind:?}"));
                let mut words = reply
                    .stdout
                    .split_whitespace()
                    .filter(|word| word.starts_with(char::is_numeric));
                let printed = words.next().unwrap();
                assert_eq!(
                    id,
                    if scheduler == "sge" { printed.split('.').next().unwrap() } else { printed },
                    "{command}"
                );
            },
        );
        assert!(checked.count() >= 3, "{folder}");
    }
}

#[test]
fn every_refusal_has_its_kind_and_remedy() {
    let mut text = String::new();
    for (scheduler, folder) in [SLURM, PBS_PRO, TORQUE, SGE, CONDOR, GRAM] {
        let site = site(&format!("scheduler={scheduler}"));
        let files = if folder == GRAM.1 { &["site"][..] } else { &["reject", "down"] };
        let mut lines = Vec::new();
        for (command, reply) in files.iter().flat_map(|file| recording(folder, file)) {
            if ["sbatch ", "qsub ", "condor_submit ", "globusrun -b"]
                .iter()
                .any(|it| command.contains(it))
                && !command.contains("--test-only")
                && !reply.succeeded()
            {
                let Refusal { kind, problem } =
                    submitted(named(&site.scheduler).unwrap(), &site, &reply).unwrap_err();
                let remedy =
                    problem.remedy.filter(|_| kind == RefusalKind::Permanent).unwrap_or_default();
                lines.push(format!("{kind:?}: {} => {remedy}\n", brief(&reply.words(), 110)));
            }
        }
        lines.sort();
        lines.dedup();
        let _ = write!(text, "=== {scheduler}\n{}", lines.concat());
    }
    insta::assert_snapshot!(text);
}

#[test]
fn a_scheduler_that_is_down_never_reads_as_an_empty_queue() {
    for (scheduler, folder) in [SLURM, PBS_PRO, TORQUE, SGE] {
        let calls = recording(folder, "down");
        let failed = calls.iter().filter(|(command, reply)| {
            (command.contains("squeue") || command.contains("qstat")) && !reply.succeeded()
        });
        let checked = failed.map(|(command, reply)| {
            assert!(poll(scheduler, &["1"], |_| reply.clone()).is_err(), "{command}")
        });
        assert!(checked.count() >= 2, "{folder}");
    }
}

#[test]
fn pbs_listings() {
    let listed = |(scheduler, folder), file, command| {
        poll(scheduler, &[], |_| replied(folder, file, command)).unwrap()
    };
    assert_eq!(
        listed(PBS_PRO, "status", "qstat -f 86.head 87.head 88.head 89.head"),
        [
            "86.head pilot-with-a-rather-long-name-0001 running",
            "87.head job.sh waiting",
            "88.head job.sh waiting",
            "89.head job.sh waiting"
        ]
    );
    assert_eq!(
        listed(PBS_PRO, "array", "qstat -f '323[0].head' '323[4].head'")[0],
        "323[].head/0 arr running"
    );
    assert_eq!(
        listed(TORQUE, "array", "qstat -f '696[0].head' '696[4].head'"),
        ["696[].head/0 arr running", "696[].head/4 arr waiting"]
    );
    assert!(
        listed(TORQUE, "status", "qstat -f 704.head 705.head 706.head")
            .iter()
            .all(|row| row.ends_with("ended"))
    );
    // Their variables hold lines that look like a job's.
    assert_eq!(listed(PBS_PRO, "status", "qstat -f 297.head").len(), 1);
    assert_eq!(listed(TORQUE, "status", "qstat -f 911.head").len(), 1);
    // An unknown id is a job that has ended, and no failure.
    assert_eq!(listed(PBS_PRO, "status", "qstat 99999.head"), [""; 0]);
    assert_eq!(listed(TORQUE, "status", "qstat 99999.head"), [""; 0]);
}

#[test]
fn pbs_jobs_that_can_never_run() {
    for (scheduler, folder) in [PBS_PRO, TORQUE] {
        let comments = recording(folder, "reject")
            .into_iter()
            .filter(|(_, reply)| reply.stdout.contains("job_state = Q"));
        let checked = comments.map(|(_, found)| {
            let rows =
                poll(scheduler, &[], |_| reply(0, &format!("Job Id: 1.h\n{}", found.stdout), ""))
                    .unwrap();
            // A busy cluster says this too. The check of cores_per_node catches it beforehand.
            let may_pass = found.stdout.contains("Not Running: Insufficient")
                || found.stdout.contains("Queue not started");
            assert_eq!(rows[0].contains("stuck"), !may_pass, "{rows:?}");
        });
        assert!(checked.count() >= 2, "{folder}");
    }
}

#[test]
fn slurm_jobs_that_can_never_run() {
    let calls = recording(SLURM.1, "reject");
    let (_, table) = calls.iter().find(|(command, _)| command.starts_with("squeue -h -o")).unwrap();
    let rows = table.stdout.lines().map(|row| row.split('|').collect::<Vec<_>>());
    let ours: String = rows.map(|row| format!("{}|{}|{}|x\n", row[0], row[6], row[7])).collect();
    let rows = poll("slurm", &[], |_| reply(0, &ours, "")).unwrap();
    assert_eq!(
        rows[0],
        "5 x stuck: job 5 will never start: PartitionTimeLimit; lower `pilot_time`"
    );
    assert_eq!(
        rows.iter().filter(|row| row.contains("stuck")).count(),
        ours.matches("PENDING").count() - ours.matches("PartitionDown").count()
    );
}

#[test]
fn sge_listings() {
    let answer = |command: &str| {
        replied(
            SGE.1,
            "status",
            if command.contains("-j") { command } else { "qstat -xml -g d -u alice" },
        )
    };
    let rows = poll("sge", &["3"], answer).unwrap();
    let stuck: Vec<_> = rows.iter().filter(|row| row.contains("stuck")).collect();
    assert!(
        matches!(&stuck[..], [only] if only.starts_with("3 ") && only.contains("/nosuch")),
        "{rows:?}"
    );
    let held = poll("sge", &[], |_| replied(SGE.1, "array", "qstat -xml")).unwrap();
    assert_eq!((held.len(), &*held[23]), (24, "1/24 job.sh waiting"));
}

#[test]
fn condor_listings() {
    let listings =
        recording(CONDOR.1, "status").into_iter().filter(|call| call.0.ends_with("HoldReason"));
    let rows = listings.flat_map(|(_, listed)| poll("condor", &[], |_| listed.clone()).unwrap());
    insta::assert_snapshot!(Vec::from_iter(rows).join("\n"));
    let down = replied(CONDOR.1, "down", "condor_q -af:jt JobStatus");
    assert!(poll("condor", &["1"], |_| down.clone()).is_err());
}

#[test]
fn a_full_pool_is_told_from_one_that_has_no_such_machine() {
    let state = |id: &str| {
        let answer = |command: &str| match command.contains("analyze") {
            true => replied(CONDOR.1, "status", command),
            false => reply(0, &format!("{id}\t1\t3\t0\tx\tundefined\n"), ""),
        };
        poll("condor", &[&id[..2]], answer).unwrap().concat()
    };
    assert_eq!(state("24.2"), "24/3 x waiting");
    for (id, words) in [
        ("25.0", "none has TARGET.Cpus >= RequestCpus; lower `cores_per_node`"),
        ("26.0", "none has HasSingularity == true; correct `directives`"),
        ("27.0", "RequestMemory; lower `cores_per_node`, `memory_per_node`"),
        ("28.0", "RequestGPUs; lower `gpus_per_node`"),
    ] {
        assert!(state(id).contains("doubtful") && state(id).contains(words), "{}", state(id));
    }
}

#[test]
fn machines_that_refuse_a_job_for_now_are_waited_for_though_an_alternative_matches_none() {
    let analysis = "[0]  0  OpSysMajorVer == 8\n[1]  2  OpSysMajorVer == 9\n[2]  2  [0] || [1]\n\n\
                    WARNING:  Be advised:\n   Job did not match any machines's constraints\n";
    let answer = |command: &str| {
        reply(0, if command.contains("analyze") { analysis } else { "7.0\t1\t1\t0\tx\t\n" }, "")
    };
    assert_eq!(poll("condor", &["7"], answer).unwrap(), ["7 x waiting"]);
}

#[test]
fn a_gateway_that_cannot_be_asked_ends_no_job() {
    let recorded = |command| replied(GRAM.1, "site", command);
    let listed = |knock| {
        let answer = |command: &str| {
            recorded(if command.contains(" -a ") {
                knock
            } else {
                "globusrun -status https://head:1/1/1/"
            })
        };
        poll("gram", &["job"], answer)
    };
    assert_eq!(listed("globusrun -a -r head").unwrap(), ["job  ended"]);
    assert!(listed("globusrun -a -r nosuch/jobmanager-slurm").is_err());
    let expired = listed("X509_USER_PROXY=old globusrun -a -r head/jobmanager-slurm").unwrap_err();
    assert!(expired.contains("expired") && expired.contains("grid-proxy-init"), "{expired}");
}

#[test]
fn queues_and_their_limits() {
    let mut text = String::new();
    for (scheduler, folder, settings) in [
        ("slurm", SLURM.1, ""),
        ("pbs", PBS_PRO.1, ""),
        ("pbs", TORQUE.1, ""),
        ("sge", SGE.1, ""),
        ("sge", SGE.1, "max_nodes=2"),
        ("sge", SGE.1, "max_nodes=2; cores_per_node=4"),
        ("sge", SGE.1, "max_nodes=2; pe=loose"),
    ] {
        let site = site(&format!("scheduler={scheduler};{settings}"));
        let answer = |command: &str| {
            let sinfo = "sinfo -h -o '%P|%a|%l|%L|%D|%c|%m|%s|%h|%z|%C|%f|%G'";
            let is_recorded = recording(folder, "discovery").iter().any(|call| call.0 == command);
            if !is_recorded && !command.starts_with("sinfo") {
                return reply(1, "", "not recorded");
            }
            replied(folder, "discovery", if command.starts_with("sinfo") { sinfo } else { command })
        };
        let scheduler = named(&site.scheduler).unwrap();
        let queues = answered(|replies| scheduler.queues(&site, replies), answer).unwrap();
        let settle = |replies: &Replies| {
            let (mut site, mut queue) =
                (site.clone(), queues.iter().find(|queue| queue.is_default).unwrap().clone());
            scheduler.settle(&mut site, &mut queue, replies).map(|()| (site, queue.name))
        };
        let (site, default) = answered(settle, answer).unwrap();
        let _ = writeln!(
            text,
            "=== {folder} {settings}: {}, {default}, {:?}, {:?}",
            site.scheduler.name(),
            site.pe,
            site.launcher
        );
        for Queue { name, is_open, facts, .. } in queues.iter().filter(|_| settings.is_empty()) {
            let _ = writeln!(text, "{name} open={is_open} {facts:?}");
        }
    }
    insta::assert_snapshot!(text);
}
