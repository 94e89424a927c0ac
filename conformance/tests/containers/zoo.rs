//! Real schedulers, set up as sites commonly set them up. With no site file, a run either does its
//! tasks or stops within seconds and names the key to set.
//!
//! Each kind has one cluster, which `cluster-set` reconfigures for every case.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;
use std::{env, thread};

use regex_lite::Regex;

use crate::cluster::{Cluster, Kind, Output};
use crate::support::{BINARY, assert_hellos, json_lines, peaks, sorted};

/// The seconds after which a run is taken to hang.
const RUN_LIMIT: u32 = 90;
/// The seconds within which a request that cannot be granted must stop the run.
const STOP_LIMIT: u32 = 30;
/// Enough to fill any of these clusters twice.
const TASKS: u32 = 64;
const TWO_NODE_PILOT: &str = "--set max_nodes=2 --set max_pilots=1";
const GIB: u64 = 1 << 30;

/// `bash task N ID` logs its start and end, and ends only once N tasks have started.
const TASK: &str = r#"
# The elements of a Grid Engine array share a JOB_ID; the folder's name is JOB.ELEMENT.
job=$(basename "${SLURM_JOB_ID:-${SGE_JOB_SPOOL_DIR:?}}") node=$(uname -n)
ulimit -v >"address-space.$job"
echo "$job $node 1" >>log
until [ "$(wc -l <log)" -ge "$1" ]; do sleep 0.3; done
echo "hello $2"
echo "$job $node -1" >>log
"#;

/// Fails if another task holds its GPU. It keeps the GPU until the cluster's four are taken. Fewer
/// at once may be right too, and then only the clock can end the wait.
const GPU_TASK: &str = r#"
gpu=gpu.$(uname -n).${CUDA_VISIBLE_DEVICES:?}
mkdir "$gpu" || exit
echo "$gpu" >>taken
until [ "$(wc -l <taken)" -ge 4 ] || [ $SECONDS -ge 15 ]; do sleep 0.3; done
rmdir "$gpu"
"#;

/// A name, the arguments of `cluster-set`, and what must hold then.
type Case = (&'static str, &'static str, fn(&Site));

const SLURM: &[Case] = &[
    ("default-account", "accounting", |site| {
        site.fills("", 16);
        site.assert_charged("physics|batch|normal");
    }),
    ("no-default-account", "no-default-account", |site| {
        site.stops("", "AssocMaxSubmitJobLimit", "account");
        site.fills("--account chemistry", 16);
        site.assert_charged("chemistry|batch|normal");
    }),
    ("account-filter", "accounting account-filter", |site| {
        site.stops("", "Please say which allocation pays", "account");
        site.fills("--account chemistry", 16);
        site.assert_charged("chemistry|batch|normal");
    }),
    ("sbatch-variables", "accounting", |site| {
        site.export("SBATCH_ACCOUNT=chemistry SBATCH_PARTITION=debug SBATCH_QOS=high");
        site.fills("", 16);
        site.assert_charged("chemistry|debug|high");
        site.fills("--account physics --queue whole", 16);
        site.assert_charged("physics|whole|high");
    }),
    ("qos-cpus", "qos-cpus", |site| site.fills("", 4)),
    ("qos-cpus-denied", "qos-cpus deny-on-limit", |site| site.fills("", 4)),
    ("qos-min-nodes", "qos-min-nodes", |site| site.fills("", 16)),
    ("qos-min-nodes-denied", "qos-min-nodes deny-on-limit", |site| site.fills("", 16)),
    // Three jobs of two cores.
    ("association", "assoc-wall assoc-jobs assoc-cpus", |site| site.fills("", 6)),
    ("association-denied", "assoc-wall assoc-jobs assoc-cpus deny-on-limit", |site| {
        site.fills("", 6);
    }),
    ("default-memory", "accounting def-mem", |site| {
        site.fills("", 16);
        // A node has a little under 16 GiB.
        site.fills("--memory 4G", 6);
        site.assert_pilots_had(4 * GIB);
    }),
    ("core-spec", "core-spec", |site| site.fills("", 12)),
    ("threads", "threads", |site| site.fills("", 16)),
    ("no-multithread", "threads", |site| {
        // Four cores a node are asked for, and Slurm grants their eight threads.
        site.greets(r#"--set 'directives=["--hint=nomultithread"]'"#, "bash task 8");
    }),
    ("whole-node", "whole-node", |site| site.fills("", 16)),
    // Each core is granted to two jobs.
    ("shared", "shared", |site| site.fills("", 32)),
    ("partition-down", "down", a_partition_that_is_down_is_waited_out),
    ("banner", "banner", |site| site.fills("", 16)),
    ("gpus", "gpus", |site| {
        site.assert_four_gpus_were_used(&site.run_on_gpus("--set gpus_per_node=2"));
    }),
    ("pmix", "pmix", |site| {
        // The site does give its steps these variables.
        site.ok("srun env | grep ^PMIX_");
        site.greets(TWO_NODE_PILOT, "env | grep ^PMI; bash task 16");
        assert_eq!(site.peaks_by_node(), [8, 8]);
    }),
    ("srun-on-one-node", "", |site| {
        site.greets("--set max_pilots=1", "srun bash task 8");
        assert_eq!(site.peaks_by_node(), [8]);
    }),
    ("srun-on-two-nodes", "", |site| {
        site.greets(TWO_NODE_PILOT, "srun bash task 16");
        assert_eq!(site.peaks_by_node(), [8, 8]);
    }),
    ("here-one-task", "", |site| here_fills(site, "--cpus-per-task=8", &[8])),
    ("here-eight-tasks", "", |site| here_fills(site, "--ntasks=8 --cpus-per-task=1", &[8])),
    ("here-two-nodes", "", |site| {
        here_fills(site, "--nodes=2 --ntasks-per-node=4 --cpus-per-task=2", &[8, 8]);
    }),
    ("node-death", "", a_pilot_outlives_one_of_its_nodes),
];

const SLURM_24_ONLY: &[Case] = &[
    ("mpi-worlds", "pmix", each_mpi_task_is_a_world_of_its_own),
    ("gzip", "accounting def-mem", a_thousand_oddly_named_files_are_compressed),
];

const MEM_FREE: &str = r#"--set 'directives=["-l mem_free=100M"]'"#;

const SGE: &[Case] = &[
    ("projects", "projects", |site| {
        site.stops("", "no project assigned", "account");
        // From the job's own record, since a new master does not always write the file for qacct.
        let in_project = "grep -qx acct_project=p1 $SGE_JOB_SPOOL_DIR/config && bash task 16";
        site.greets("--account p1", in_project);
    }),
    ("verify", "verify", |site| site.fills("", 16)),
    ("mem-free", "", |site| site.fills(MEM_FREE, 16)),
    ("verify-mem-free", "verify", |site| site.fills(MEM_FREE, 16)),
    ("default-memory", "h-vmem", |site| {
        site.fills("", 16);
        site.fills("--memory 4G", 8);
        site.assert_pilots_had(4 * GIB);
    }),
    ("memory-per-slot", "h-vmem", |site| {
        site.fills("--set memory_per_node=12G", 16);
        for job in site.peaks_by_job().keys() {
            assert_eq!(site.memory_of(job), 12 * GIB);
        }
    }),
    ("memory-by-directive", "h-vmem", |site| {
        site.fills("--set 'directives=-l h_vmem=512M' --memory 2G", 4);
    }),
    ("here-memory", "h-vmem", here_keeps_within_its_memory),
    ("here-time", "submit-nodes", here_starts_no_task_that_would_not_end),
    ("gpus-per-slot", "gpus", |site| {
        let ran =
            site.run_on_gpus("--set gpus_per_node=2 --set cores_per_node=2 --set exclusive=true");
        site.assert_four_gpus_were_used(&ran);
    }),
    ("gpus-on-a-shared-node", "gpus", |site| {
        // Nothing tells a pilot which of its node's two GPUs it was granted.
        let ran = site.run_on_gpus("--set gpus_per_node=1 --set cores_per_node=1");
        if ran.code != 0 {
            assert_stopped(&ran, "gpus_per_node|exclusive");
            assert_eq!(site.ok("cat taken"), "");
        }
    }),
    ("host-pes", "host-pes", |site| {
        site.fills("", 8);
        assert_eq!(site.peaks_by_job().into_values().max(), Some(8));
    }),
];

fn a_partition_that_is_down_is_waited_out(site: &Site) {
    site.start("", "bash task 16");
    site.await_in_run("coaster status r | grep -q PartitionDown");
    site.cluster.as_root("scontrol update partition=batch state=up");
    site.finish();
}

/// `--scheduler here` in a job of this shape must run so many tasks at once on its nodes.
fn here_fills(site: &Site, shape: &str, at_once: &[i32]) {
    let total: i32 = at_once.iter().sum();
    let run = format!("coaster run --scheduler here --range 1-{TASKS} -- bash task {total}");
    site.write("job", &format!("#!/bin/sh\ntimeout {RUN_LIMIT} {run}; echo $? >code"));
    site.ok(&format!("sbatch --output=out --error=err {shape} job"));
    site.finish();
    assert_eq!(site.peaks_by_node(), at_once);
    site.await_empty_queue();
}

fn here_keeps_within_its_memory(site: &Site) {
    let run = format!("coaster run --scheduler here --memory 2G --range 1-{TASKS} -- bash task 2");
    site.write("job", &format!("timeout {RUN_LIMIT} {run}; echo $? >code"));
    site.ok("qsub -cwd -S /bin/bash -o out -e err -pe smp 8 -l h_vmem=512M job");
    site.finish();
    assert_eq!(site.peaks_by_node(), [2]);
    site.await_empty_queue();
}

fn here_starts_no_task_that_would_not_end(site: &Site) {
    site.write(
        "job",
        &format!("timeout {RUN_LIMIT} coaster run --scheduler here --time 1h -- true"),
    );
    for (request, left) in [("-q all.q -l h_rt=1200", "19m"), ("-q short.q", "9m")] {
        let said = site.ok(&format!(
            "qsub -sync y -cwd -S /bin/bash -o out -e err {request} job >/dev/null; cat err; rm err"
        ));
        assert!(said.contains(&format!("task 1 would not end in the {left}")), "{said}");
    }
    site.await_empty_queue();
}

fn a_pilot_outlives_one_of_its_nodes(site: &Site) {
    // The seventeenth line of the log is the test's.
    site.start(TWO_NODE_PILOT, "bash task 17");
    site.await_in_run("[ $(wc -l <log) = 16 ]");
    site.cluster
        .as_root_on("node2", "pkill -STOP -u alice; cluster-kill ^slurm; cluster-kill -u alice");
    // What Slurm does by itself after five minutes of silence.
    site.cluster.as_root("scontrol update nodename=node2 state=down reason=dead");
    assert_eq!(site.ok("squeue --noheader --states=all --format=%T"), "RUNNING\n");
    site.await_in_run("grep -q 'lost the worker on node2' err");
    site.ok("echo >>log");
    site.finish();
    let rows = json_lines(&site.ok("coaster results r"));
    assert_eq!(rows.iter().filter(|row| row["attempts"] != 1).count(), 8, "{rows:?}");
    assert!(rows.iter().all(|row| row["pilot"] == rows[0]["pilot"]), "{rows:?}");
}

fn each_mpi_task_is_a_world_of_its_own(site: &Site) {
    site.write("world.py", "from mpi4py import MPI; print(MPI.COMM_WORLD.size)");
    let options = format!("{TWO_NODE_PILOT} --set tasks_per_node=2 --range 1-4");
    let ran =
        site.run(RUN_LIMIT, &format!("{options} -- 'bash task 4 {{}} >&2; python3 world.py'"));
    assert_eq!((ran.code, &*ran.stdout), (0, "1\n1\n1\n1\n"), "{}", ran.stderr);
    assert_eq!(site.peaks_by_node(), [2, 2]);
}

fn a_thousand_oddly_named_files_are_compressed(site: &Site) {
    let names: Vec<String> = (1..=250)
        .flat_map(|number| {
            ["two  spaces", "it's \"quoted\"", "$(touch ran)", "'$(touch ran)' \"$( )"]
                .map(|name| format!("{name} {number}.dat"))
        })
        .collect();
    site.write("names", &names.join("\n"));
    site.ok(r#"while read -r name; do echo "$name" >"$name"; done <names"#);
    site.export("SBATCH_ACCOUNT=chemistry");

    let ran = site.run(RUN_LIMIT, "--memory 1G -- gzip {} ::: *.dat");
    assert_eq!(ran.code, 0, "{}", ran.stderr);

    site.ok("gzip -t -- *.gz");
    let archives: String = names.iter().map(|name| format!("{name}.gz\n")).collect();
    assert!(sorted(&site.ok("ls | grep -E '[.]dat|^ran$'")) == sorted(&archives));
    assert!(site.ok(r#"sed 's/$/.gz/' names | xargs -d '\n' zcat"#) == names.join("\n") + "\n");
    let accounts = site.once_printed("sacct --allocations --noheader --parsable2 --format=Account");
    assert!(accounts.lines().all(|account| account == "chemistry"), "{accounts}");
}

/// A cluster in one case's configuration, and a folder there to work in.
struct Site<'a> {
    cluster: &'a Cluster,
    kind: Kind,
    folder: &'a str,
}

impl Site<'_> {
    fn check(&self, settings: &str, check: fn(&Site)) {
        // A case that failed may have left its run behind.
        self.cluster.as_root(&format!("pkill -KILL -u alice; cluster-set {settings}"));
        self.cluster.sh(&format!("mkdir {0}; touch {0}/profile", self.folder));
        self.write("task", TASK);
        check(self);
        assert_eq!(self.cluster.queue(), [""; 0]);
    }

    fn sh(&self, script: &str) -> Output {
        self.cluster.sh(&format!("cd {} && . ./profile || exit\n{script}", self.folder))
    }

    #[track_caller]
    fn ok(&self, script: &str) -> String {
        let ran = self.sh(script);
        assert_eq!(ran.code, 0, "{script}\n{}", ran.stderr);
        ran.stdout
    }

    fn write(&self, name: &str, text: &str) {
        self.ok(&format!("cat >{name} <<'END'\n{text}\nEND"));
    }

    /// Sets variables for the rest of the case.
    fn export(&self, variables: &str) {
        self.write("profile", &format!("export {variables}"));
    }

    /// Waits for a command to print something: accounting lags behind the jobs.
    #[track_caller]
    fn once_printed(&self, command: &str) -> String {
        self.ok(&format!(
            "until {command} | grep .; do [ $SECONDS -lt {RUN_LIMIT} ] || exit; sleep 0.2; done"
        ))
    }

    fn command(&self, limit: u32, arguments: &str) -> String {
        let scheduler = self.kind.scheduler();
        format!(
            "timeout --verbose --kill-after=5 {limit} coaster run --scheduler {scheduler} {arguments}"
        )
    }

    fn run(&self, limit: u32, arguments: &str) -> Output {
        self.sh(&format!(": >log; {}", self.command(limit, arguments)))
    }

    /// Every task must print its greeting, once, and nothing else.
    #[track_caller]
    fn greets(&self, options: &str, task: &str) {
        let ran = self.run(RUN_LIMIT, &format!("{options} --range 1-{TASKS} -- '{task} {{}}'"));
        assert_eq!(ran.code, 0, "at once: {:?}\n{}", self.peaks_by_node(), ran.stderr);
        assert_hellos(&ran.stdout, TASKS);
        assert_eq!(self.cluster.queue(), [""; 0]);
    }

    /// The run must succeed, with just so many tasks at once on the cluster.
    #[track_caller]
    fn fills(&self, options: &str, at_once: i32) {
        self.greets(options, &format!("bash task {at_once}"));
        assert_eq!(peaks(&self.ok("awk '{ print \"all\", $3 }' log")), [at_once]);
    }

    /// The run must stop at once, with the scheduler's words and the key to set.
    #[track_caller]
    fn stops(&self, options: &str, words: &str, key: &str) {
        let ran = self.run(STOP_LIMIT, &format!("{options} --range 1-{TASKS} -- bash task 1"));
        assert_stopped(&ran, key);
        assert!(ran.stderr.contains(words), "no {words:?} in:\n{}", ran.stderr);
        assert_eq!(self.cluster.queue(), [""; 0]);
    }

    /// Starts the run `r` in the background.
    fn start(&self, options: &str, task: &str) {
        let run =
            self.command(RUN_LIMIT, &format!("--dir r {options} --range 1-{TASKS} -- {task}"));
        self.ok(&format!(": >log; ({run}; echo $? >code) >out 2>err &"));
    }

    /// Waits for a condition, which must come true while `r` is still running.
    #[track_caller]
    fn await_in_run(&self, condition: &str) {
        let ran = self.sh(&format!(
            "until [ -s code ]; do {condition} && exit; sleep 0.2; done; cat err; exit 1"
        ));
        assert_eq!(ran.code, 0, "the run ended before: {condition}\n{}", ran.stdout);
    }

    /// Waits for the run in the background, which must succeed.
    #[track_caller]
    fn finish(&self) {
        let greetings =
            self.ok("until [ -s code ]; do sleep 0.2; done; cat out; cat err >&2; exit $(<code)");
        assert_hellos(&greetings, TASKS);
    }

    fn await_empty_queue(&self) {
        self.ok("while cluster-queue | grep -q .; do sleep 0.2; done");
    }

    fn run_on_gpus(&self, options: &str) -> Output {
        self.write("gpu-task", GPU_TASK);
        self.ok(": >taken");
        self.run(RUN_LIMIT, &format!("{options} --gpus 1 --range 1-4 -- bash gpu-task"))
    }

    #[track_caller]
    fn assert_four_gpus_were_used(&self, ran: &Output) {
        assert_eq!(ran.code, 0, "{}", ran.stderr);
        let all = ["gpu.node1.0", "gpu.node1.1", "gpu.node2.0", "gpu.node2.1"];
        assert_eq!(sorted(&self.ok("cat taken")), all);
    }

    /// The most tasks at once on each node, in the last run.
    fn peaks_by_node(&self) -> Vec<i32> {
        peaks(&self.ok("cut -d ' ' -f 2,3 log"))
    }

    /// The most tasks at once in each job of the last run.
    fn peaks_by_job(&self) -> BTreeMap<String, i32> {
        let jobs = self.ok("cut -d ' ' -f 1 log | LC_ALL=C sort -u");
        jobs.lines().map(str::to_owned).zip(peaks(&self.ok("cut -d ' ' -f 1,3 log"))).collect()
    }

    /// Fields of a job's record. Slurm takes an array's id for all of its elements.
    fn sacct(&self, job: &str, fields: &str) -> String {
        let format = format!("--noheader --parsable2 --units=M --format=JobIDRaw,{fields}");
        self.once_printed(&format!("sacct --allocations --state=R --starttime=now-1hour --endtime=now+1hour {format} | sed -n 's/^{job}|//p'"))
    }

    /// `payer` is an account, a partition and a QOS.
    #[track_caller]
    fn assert_charged(&self, payer: &str) {
        for job in self.peaks_by_job().keys() {
            assert_eq!(self.sacct(job, "Account,Partition,QOS").trim(), payer, "job {job}");
        }
    }

    /// The bytes that the scheduler granted a job.
    fn memory_of(&self, job: &str) -> u64 {
        if self.kind == Kind::Sge {
            return self.ok(&format!("cat address-space.{job}")).trim().parse::<u64>().unwrap()
                << 10;
        }
        let granted = self.sacct(job, "AllocTRES");
        Regex::new(r"mem=(\d+)").unwrap().captures(&granted).unwrap()[1].parse::<u64>().unwrap()
            << 20
    }

    /// Each pilot must have been granted so much for each task that it ran at once.
    #[track_caller]
    fn assert_pilots_had(&self, bytes: u64) {
        for (job, at_once) in self.peaks_by_job() {
            let granted = self.memory_of(&job);
            let needed = bytes * u64::try_from(at_once).unwrap();
            assert!(granted >= needed, "job {job} ran {at_once} at once in {granted} bytes");
        }
    }
}

/// `key` must be a word of its own, since Slurm's refusals speak of "accounting".
#[track_caller]
fn assert_stopped(ran: &Output, key: &str) {
    assert!(matches!(ran.code, 2 | 3), "exit code {}:\n{}", ran.code, ran.stderr);
    let word = Regex::new(&format!(r"[ `-]({key})\b")).unwrap();
    assert!(word.is_match(&ran.stderr), "{key} is not named in:\n{}", ran.stderr);
}

/// Runs the cases that `ZOO` selects, and gives each one's name and whether it passed.
fn visit(kind: Kind, cases: &[Case]) -> Vec<(String, bool)> {
    let selection = Regex::new(&env::var("ZOO").unwrap_or_default()).unwrap();
    let binary = env::var("COASTER_UNDER_TEST").unwrap_or(BINARY.to_owned());
    let mut cluster = None;
    let mut verdicts = Vec::new();
    for &(folder, settings, check) in cases {
        let name = format!("{}/{folder}", kind.name());
        if !selection.is_match(&name) {
            continue;
        }
        let cluster = cluster.get_or_insert_with(|| Cluster::start(kind, Path::new(&binary)));
        let (site, began) = (Site { cluster, kind, folder }, Instant::now());
        // In a thread, so that a panic bears the case's name and ends only that case.
        let passed = thread::scope(|scope| {
            let case = thread::Builder::new().name(name.clone());
            case.spawn_scoped(scope, || site.check(settings, check)).unwrap().join().is_ok()
        });
        println!("{name}: {} in {:.0?}", if passed { "ok" } else { "FAILED" }, began.elapsed());
        verdicts.push((name, passed));
    }
    verdicts
}

#[test]
#[ignore = "needs Docker"]
fn every_configuration_runs_its_tasks_or_names_the_key_to_set() {
    let slurm24 = [SLURM, SLURM_24_ONLY].concat();
    // Side by side, since most of the time is spent waiting for the schedulers.
    let verdicts = thread::scope(|scope| {
        [(Kind::Slurm, SLURM), (Kind::Slurm24, &slurm24), (Kind::Sge, SGE)]
            .map(|(kind, cases)| scope.spawn(move || visit(kind, cases)))
            .map(|visitor| visitor.join().unwrap())
            .concat()
    });
    assert!(!verdicts.is_empty(), "ZOO selects no case");
    let failed: Vec<_> =
        verdicts.iter().filter(|(_, passed)| !passed).map(|(name, _)| name).collect();
    assert!(failed.is_empty(), "these cases failed: {failed:#?}");
}
