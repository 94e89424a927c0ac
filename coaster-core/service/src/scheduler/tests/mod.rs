//! Scripts as snapshots, and parsers against what real schedulers printed.

use std::fmt::Write;
use std::time::Duration;

use coaster_engine::site::Site;
use coaster_engine::text::{brief, quote_all};
use coaster_engine::{JobRef, JobState, Listing, Order, Poll, Refusal, RefusalKind};
use coaster_protocol::PilotId;

use super::common::{Submission, argv};
use super::*;

mod manuals;
mod recorded;

/// From `KEY=VALUE; ...`, where text needs no quotes.
fn site(settings: &str) -> Site {
    let pairs = settings.split(';').filter_map(|one| one.trim().split_once('='));
    let value = |text: &str| text.parse().unwrap_or(toml::Value::from(text));
    let keys: toml::Table = pairs.map(|(key, text)| (key.to_owned(), value(text))).collect();
    complete(Site { name: "s".to_owned(), ..keys.try_into().unwrap() }).unwrap()
}

fn paths() -> Paths {
    let variables = |a: &str| {
        [("PATH", "/home/bin:/usr/bin"), ("A", a), ("DISPLAY", ":0")]
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .into()
    };
    Paths {
        linked_program: None,
        unpack_access: "unpack the key\n".to_owned(),
        worker: vec!["/opt/coaster".to_owned(), "worker".to_owned()],
        directory: "/home/a b".to_owned(),
        access: "/home/a b/run/access".to_owned(),
        pilots: "/home/a b/run/pilots".to_owned(),
        env: variables("it's"),
        core_env: variables("changed since"),
    }
}

/// The submit command, the files that it reads, and the job script.
fn job(site: &Site, count: u32, nodes: u32) -> String {
    let walltime = Duration::from_secs(5400);
    let order = Order {
        cores: None,
        name: "coaster-x-7".to_owned(),
        first: PilotId(7),
        count,
        nodes,
        walltime: Some(walltime),
        memory: None,
    };
    let request = Request { site, order: &order, cores: 8, walltime };
    let scheduler = named(&site.scheduler).unwrap();
    let Submission { argv, files, stdin, .. } = scheduler.submit(&request, "/run/7.sh");
    format!(
        "$ {}{}\n{}{}",
        quote_all(&argv),
        stdin.map(|path| format!(" <{path}")).unwrap_or_default(),
        String::from_iter(files.into_iter().map(|(_, text)| text)),
        job_script(scheduler, &request, &paths())
    )
}

#[test]
fn the_job_for_every_scheduler_dialect_and_shape() {
    let shapes = [
        ("one node", "", 1, 1),
        ("an array", "queue=q; account=a", 3, 1),
        ("two nodes", "", 1, 2),
        ("memory", "memory_per_node=16G", 1, 2),
        ("gpus", "gpus_per_node=2", 1, 2),
        ("exclusive", "exclusive=true", 1, 2),
    ];
    let dialects = ["ppn", "select", "size", "mpp", "cores-as-nodes", "nodes"]
        .map(|name| format!("request={name}"));
    let custom = "submit=bsub -J {name} -n {total_cores} -W {minutes}; status=bjobs; cancel=bkill"
        .to_owned();
    for (scheduler, dialects) in [
        ("slurm", &[String::new()][..]),
        ("sge", &["pe=mpi".to_owned()]),
        ("pbspro", &dialects),
        ("torque", &dialects),
        ("custom", &[custom]),
        ("lsf", &[String::new()]),
        ("cobalt", &[String::new()]),
        ("condor", &["staging=copy".to_owned(), "staging=shared".to_owned()]),
        ("gram", &["gateway=host/jobmanager-pbs".to_owned()]),
    ] {
        let (mut text, mut launches) = (String::new(), Vec::new());
        for dialect in dialects {
            for (shape, settings, count, nodes) in shapes {
                let settings = if scheduler == "condor" {
                    settings.trim_start_matches("queue=q")
                } else {
                    settings
                };
                let site = site(&format!("scheduler={scheduler};{dialect};{settings}"));
                let _ = writeln!(text, "=== {dialect} {shape}");
                if let Some(problem) = problems(&site).first() {
                    let _ = writeln!(text, "refused: {problem}");
                    continue;
                }
                // Most jobs end alike, so each ending is spelt out once.
                let count = if site.takes_arrays() { count } else { 1 };
                let job = job(&site, count, if site.customs.has_one_node_jobs { 1 } else { nodes });
                let (head, launch) = job.split_at(job.find("\nexec ").unwrap() + 1);
                let known = launches.iter().position(|other| other == launch);
                let _ = writeln!(text, "{head}[launch {}]", known.unwrap_or(launches.len()));
                if known.is_none() {
                    text += launch;
                    launches.push(launch.to_owned());
                }
            }
        }
        insta::assert_snapshot!(scheduler, text);
    }
}

#[test]
fn the_node_script() {
    insta::assert_snapshot!(node_script(
        &site("scheduler=slurm; setup=['module load gcc']"),
        &paths()
    ));
}

#[test]
fn any_directive_can_be_added_replaced_or_dropped() {
    let slurm = job(
        &site(
            r##"scheduler=slurm; directives=["--mem=4G", "#SBATCH --output x"]; skip_directives=["no-requeue"]"##,
        ),
        1,
        1,
    );
    assert!(slurm.contains("#SBATCH --mem=4G\n#SBATCH --output x\n"), "{slurm}");
    assert!(!slurm.contains("--output=/dev/null") && !slurm.contains("requeue"), "{slurm}");
    let pbs = job(
        &site(
            r#"scheduler=pbspro; directives=["-l select=1:model=rom"]; skip_directives=["-l walltime", "-m"]"#,
        ),
        1,
        1,
    );
    assert_eq!(
        pbs.lines()
            .filter(|line| line.starts_with("#PBS -l") || line.contains("-m "))
            .collect::<Vec<_>>(),
        ["#PBS -l select=1:model=rom"]
    );
}

#[test]
fn the_engine_is_told_what_differs_between_schedulers() {
    let told = |settings| {
        let site = site(settings);
        let customs = &site.customs;
        (site.takes_arrays(), customs.takes_memory_requests, customs.counts_memory_per_slot)
    };
    assert_eq!(told("scheduler=slurm"), (true, true, false));
    assert_eq!(told("scheduler=slurm; directives=['--mem=4G']"), (true, false, false));
    assert_eq!(told("scheduler=sge"), (true, true, true));
    assert_eq!(told("scheduler=custom"), (false, false, false));
    assert_eq!(
        site("scheduler=pbspro; request=ppn").short_grant_cure(),
        "set request = \"select\""
    );
    assert_eq!(site("scheduler=torque").short_grant_cure(), Site::default().short_grant_cure());
}

#[test]
fn a_qsub_counts_only_where_nothing_else_says_whose_it_is() {
    let found = |is_on_path| installed(is_on_path).map(|scheduler| scheduler.dialect().name);
    assert_eq!(found(|_| true), Some("slurm"));
    assert_eq!(found(|command| ["qsub", "qconf"].contains(&command)), Some("sge"));
    assert_eq!(found(|command| ["qsub", "partlist"].contains(&command)), Some("cobalt"));
    assert_eq!(found(|command| command == "qsub"), Some("pbs"));
    assert_eq!(found(|_| false), None);
}

#[test]
fn a_logged_reply_shows_no_variables() {
    let pbs = "Job Id: 1.h\n    Variable_List = A=1,\n\tTOKEN=x,KEY=two\n\nlines\n    queue = q\n";
    assert_eq!(without_variables(pbs), "Job Id: 1.h\n    queue = q\n");
    let sge = "job_number: 1\nenv_list:   TOKEN=x\nscript_file: 1.sh\n";
    assert_eq!(without_variables(sge), "job_number: 1\nscript_file: 1.sh\n");
}

fn reply(code: i32, stdout: &str, stderr: &str) -> Reply {
    Reply { code: Some(code), stdout: stdout.to_owned(), stderr: stderr.to_owned() }
}

fn submission(scheduler: &str, reply: &Reply) -> Result<String, RefusalKind> {
    let site = site(&format!("scheduler={scheduler}"));
    submitted(named(&site.scheduler).unwrap(), &site, reply).map_err(|refusal| refusal.kind)
}

/// Calls `question` with `answer`'s reply to each command that it needs.
fn answered<T>(
    question: impl Fn(&Replies) -> Asking<T>,
    answer: impl Fn(&str) -> Reply,
) -> Result<T, String> {
    let mut replies = Replies::default();
    loop {
        match question(&replies) {
            Ok(value) => return Ok(value),
            Err(Pending::Failed(words)) => return Err(words),
            Err(Pending::Needs(argv)) => replies.0.insert(argv.clone(), answer(&argv.join(" "))),
        };
    }
}

/// Each listed job as `ID[ELEMENT] NAME STATE`.
fn poll(
    scheduler: &str,
    jobs: &[&str],
    answer: impl Fn(&str) -> Reply,
) -> Result<Vec<String>, String> {
    let site = site(&format!("scheduler={scheduler}"));
    let poll = Poll { jobs: argv(jobs), ..Poll::default() };
    let listings =
        answered(|replies| named(&site.scheduler).unwrap().poll(&site, &poll, replies), answer)?;
    let row = |Listing { id, name, state }: Listing| {
        let state = match state {
            JobState::Waiting(_) => "waiting".to_owned(),
            JobState::Halted(problem) => format!("halted: {}", problem.one_line()),
            JobState::Doubtful(_, problem) => format!("doubtful: {}", problem.one_line()),
            JobState::Stuck(problem) => format!("stuck: {}", problem.one_line()),
            other => format!("{other:?}").to_lowercase(),
        };
        format!(
            "{}{} {name} {state}",
            id.job,
            id.element.map(|element| format!("/{element}")).unwrap_or_default()
        )
    };
    Ok(listings.into_iter().map(row).collect())
}

#[test]
fn the_id_is_found_among_banners_on_either_stream() {
    let banner = "sbatch: INFO: 128 GB needs a larger node\n";
    for (scheduler, line, id) in [
        ("slurm", "Submitted batch job 38100001", "38100001"),
        ("slurm", "Submitted batch job 7 on cluster far", "7;far"),
        ("pbspro", "94001[].pbs01", "94001[].pbs01"),
        ("torque", "94001.pbs-01.hsn.example", "94001.pbs-01.hsn.example"),
        ("lsf", "Job <7> is submitted to default queue <normal>.", "7"),
        ("condor", "3 job(s) submitted to cluster 24.", "24"),
        ("gram", "https://head:36333/174/144/", "https://head:36333/174/144/"),
        ("sge", "Your job-array 90700001.2-10:1 (\"x\") has been submitted", "90700001"),
    ] {
        let noisy =
            reply(0, &format!("{banner}42\n{line}\n3.5\nJobs over 24 h cost double\n"), banner);
        assert_eq!(submission(scheduler, &noisy), Ok(id.to_owned()));
        assert!(
            submission(scheduler, &Reply { code: Some(1), ..noisy }).is_err(),
            "the exit code decides"
        );
    }
}

#[test]
fn a_doubtful_id_is_looked_up_and_not_guessed() {
    for reply in [reply(0, "", ""), reply(0, "41\n42\n", "")] {
        assert_eq!(submission("sge", &reply), Err(RefusalKind::Unclear));
    }
    assert_eq!(submission("slurm", &Reply::default()), Err(RefusalKind::Outage), "it timed out");
}

#[test]
fn decorated_ids_reach_status_and_cancel_as_arguments() {
    let cancel = |scheduler, job: &str| {
        let site = site(&format!("scheduler={scheduler}"));
        let jobs = [None, Some(3)].map(|element| JobRef { job: job.to_owned(), element });
        named(&site.scheduler).unwrap().cancel(&site, &jobs)
    };
    assert_eq!(cancel("slurm", "7;far"), [["scancel", "-M", "far", "7", "7_3"]]);
    assert_eq!(cancel("pbspro", "9[].pbs01"), [["qdel", "9[].pbs01", "9[3].pbs01"]]);
    assert_eq!(cancel("sge", "9"), [["qdel", "9", "9.3"]]);
    assert_eq!(cancel("lsf", "9"), [["env", "LSB_NTRIES=1", "bkill", "9", "9[3]"]]);
    assert_eq!(cancel("condor", "9"), [["condor_rm", "9", "9.2"]]);
    let far = |command: &str| {
        reply(
            0,
            if command.starts_with("squeue -M far") {
                "CLUSTER: far\n7|RUNNING|None|x\n"
            } else {
                ""
            },
            "",
        )
    };
    assert_eq!(poll("slurm", &["7;far"], far).unwrap(), ["7;far x running"]);
}

#[test]
fn odd_ids_and_states_are_parsed_and_an_unknown_state_is_alive() {
    let squeue = "123456_[60-89,91-94%5]|PENDING|JobArrayTaskLimit|a\n5|CANCELLED by 54321|None|b\n\
                  6|MEDITATING|None|c\n7_[1-3,5,7,9,11,13,15,17,19,21...|PENDING|Priority|d\n";
    let rows = poll("slurm", &[], |_| reply(0, squeue, "")).unwrap();
    assert_eq!((rows.len(), &*rows[30]), (37, "123456/91 a waiting"));
    assert_eq!(rows[34..], ["5 b ended", "6 c waiting", "7 d waiting"]);

    let qstat = "Job Id: 123.pbs-01.hs*\n    Job_Name = a\n    job_state = Z\n";
    assert_eq!(
        poll("pbspro", &["123.pbs-01.hsn"], |_| reply(0, qstat, "")).unwrap(),
        ["123.pbs-01.hsn a waiting"]
    );

    let row = |state| {
        format!(
            "<job_list><JB_job_number>1</JB_job_number><JB_name>a</JB_name><state>{state}</state></job_list>"
        )
    };
    let xml = format!("<job_info>{}</job_info>", ["Rr", "hr", "hqw", "dr", "?"].map(row).concat());
    assert_eq!(
        poll("sge", &[], |_| reply(0, &xml, "")).unwrap(),
        ["running", "running", "waiting", "ending", "waiting"].map(|state| format!("1 a {state}"))
    );
}

#[test]
fn a_job_that_a_federation_runs_elsewhere_is_alive() {
    let rows = poll("slurm", &["8"], |_| reply(0, "8|REVOKED|None|a\n", ""));
    assert_eq!(rows.unwrap(), ["8 a waiting"]);
}

#[test]
fn one_bad_row_hides_no_other() {
    let squeue = "1|RUNNING|None|odd|name\nwith a line break\n2|RUNNING|None|ours\n";
    assert_eq!(
        poll("slurm", &[], |_| reply(0, squeue, "")).unwrap(),
        ["1 odd|name running", "2 ours running"]
    );
    let qstat = "Job Id: 1.h\n    Job_Name = x\n    job_state = Q\n    Variable_List = V=\u{1b}\u{fffd}\n    job_state = F\n\
                 Job Id: 2.h\n\nJob Id: 2.h\n    Job_Name = ou\n\trs\n    job_state = R\n\n";
    assert_eq!(
        poll("torque", &[], |_| reply(0, qstat, "")).unwrap(),
        ["1.h x waiting", "2.h ours running"]
    );
    let xml = "<job_info><job_list><JB_name>a<&\u{1b}</JB_name></job_list><job_list><JB_job_number>2</JB_job_number><state>r</state></job_list></job_info>";
    assert_eq!(poll("sge", &[], |_| reply(0, xml, "")).unwrap(), ["2  running"]);
}

#[test]
fn a_poll_that_complains_has_failed_whatever_its_exit_code() {
    for (scheduler, stdout, stderr) in [
        ("slurm", "", "slurm_load_jobs error: Socket timed out on send/recv operation"),
        ("pbspro", "", "Connection refused\nqstat: cannot connect to server head (errno=15010)"),
        ("slurm", "", "squeue: please do not poll more than once a minute"),
        ("torque", "", "qstat: server busy, try again later"),
        ("lsf", "", "LSF is down. Please wait ..."),
        ("lsf", "", ""),
        ("cobalt", "", "Failed to connect to queue manager"),
        ("condor", "", "-- Failed to fetch ads from: <10.0.0.1:9618> : head"),
        ("sge", "", ""),
        ("sge", "<job_info><job_list>", ""),
    ] {
        assert!(poll(scheduler, &["1"], |_| reply(0, stdout, stderr)).is_err(), "{scheduler}");
    }
    for (scheduler, empty) in
        [("slurm", "JOBID|STATE|REASON|NAME\n"), ("sge", "<job_info></job_info>")]
    {
        let noisy = |_: &str| reply(0, empty, "error: failed to load plugin x.so");
        assert_eq!(poll(scheduler, &["1"], noisy), Ok(Vec::new()));
    }
}
