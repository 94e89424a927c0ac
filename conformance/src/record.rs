//! `--record`: a mock's profile of the site that was checked. It may travel with a bug report, so it
//! is made of numbers and of chosen keys, and no user's, account's or host's name gets into it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::process::CommandExt;
use std::process::Command;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::site::{Facts, Memory};
use coaster_service::agent::survey;
use coaster_service::driver::block_on;
use coaster_service::scheduler::{Queue, Surroundings};
use lrm_mocks::profile::{FORMAT, MOST_NODES};
use toml::{Table, Value};

use crate::mock::PLAIN_KEYS;
use crate::report::document::Report;
use crate::suite::direct::{Direct, GROUP, TIMED, seconds_timed};
use crate::suite::{Subject, Suite, median};

/// The checks whose evidence it takes.
pub(crate) const CHECKS: [&str; 4] = ["submit", "ramp-up", "submit-rate", "accounting"];

const DIALECTS: [&str; 4] = ["slurm", "pbspro", "torque", "sge"];

const ACCOUNT: &str = "project1";

pub(crate) fn check_is_possible(suite: &Suite) -> Result<()> {
    match &suite.subjects[..] {
        [one] if DIALECTS.contains(&one.site.scheduler.name()) => Ok(()),
        [one] => Err(Problem::new(format!(
            "--record cannot make a profile of a `{}` site",
            one.site.scheduler.name()
        ))
        .remedy(format!("record a site of {}", DIALECTS.join(", ")))),
        _ => {
            Err(Problem::new("--record: a profile is of one site").remedy("choose it with --site"))
        }
    }
}

/// A table of those keys that have a value.
fn table<const N: usize>(keys: [(&str, Option<Value>); N]) -> Table {
    keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

fn value(value: Option<impl Into<Value>>) -> Option<Value> {
    value.map(Into::into)
}

fn flag(is_on: bool) -> Option<Value> {
    is_on.then_some(true.into())
}

fn mebibytes(bytes: u64) -> i64 {
    (bytes >> 20) as i64
}

fn seconds(seconds: f64) -> Value {
    ((seconds.max(0.0) * 1e4).round() / 1e4).into()
}

/// Queues and parallel environments are often named after their owners or their hosts.
struct Names {
    private: Vec<String>,
    replaced: BTreeMap<String, String>,
}

impl Names {
    fn of(subject: &Subject, report: &Report) -> Names {
        let pool = subject.pool.get().and_then(|pool| pool.as_ref().ok());
        let nodes = pool.iter().flat_map(|pool| &pool.record.workers).map(|it| it.node.clone());
        let facts = pool.and_then(|pool| pool.facts().ok()).unwrap_or_default().iter();
        let payers = facts.flat_map(|sight| [sight.all("account"), sight.all("project")].concat());
        let listed = pool.iter().flat_map(|pool| &pool.jobs).filter_map(|job| job.account.clone());
        let nodes = nodes.chain(payers).chain(listed);
        let far_user = subject.shell("id -un; uname -n").unwrap_or_default();
        let all =
            [report.run.user.clone(), report.run.host.clone(), far_user].into_iter().chain(nodes);
        let all = all.chain(
            [&subject.site.account, &subject.site.ssh, &subject.about().cluster]
                .into_iter()
                .flatten()
                .cloned(),
        );
        let all = Vec::from_iter(all).join(" ").to_lowercase();
        let words = all.split([' ', '\n', '@']).filter_map(|name| name.split('.').next());
        Names {
            private: words.filter(|it| !it.is_empty()).map(String::from).collect(),
            replaced: BTreeMap::new(),
        }
    }

    fn public(&mut self, name: &str) -> String {
        let plain = name.to_lowercase();
        if !self.private.iter().any(|private| plain.contains(private)) {
            return name.to_owned();
        }
        let next = format!("renamed{}", self.replaced.len() + 1);
        self.replaced.entry(name.to_owned()).or_insert(next).clone()
    }
}

/// The site's own queue comes first, and so is the mock's default.
fn queues(subject: &Subject) -> Vec<Queue> {
    let found = (subject.site.ssh.is_none())
        .then(|| block_on(async { survey(&subject.site, &Surroundings::now()).await }).ok())
        .flatten();
    let (mut own, mut others) = found.map(|it| (it.queue, it.queues)).unwrap_or_default();
    if own.name.is_empty() {
        own.name = subject.site.queue.clone().unwrap_or("batch".to_owned());
        own.pes = Vec::from_iter(subject.site.pe.clone());
    }
    (own.facts, own.is_open) = (subject.capacity.facts.clone(), true);
    others.retain(|other| other.name != own.name);
    [vec![own], others].concat()
}

fn queue(subject: &Subject, queue: &Queue, names: &mut Names) -> Value {
    let (limits, dialect) = (queue.facts.limits, subject.site.scheduler.name());
    let time = |time: Option<std::time::Duration>| value(time.map(|it| it.as_secs() as i64));
    let is_pbs = ["pbspro", "torque"].contains(&dialect);
    let pes = Vec::from_iter(queue.pes.iter().map(|pe| names.public(pe))).join(" ");
    let default_memory = queue.facts.default_memory.filter(|_| dialect == "pbspro");
    let extra = table([
        ("pe_list", value(Some(pes).filter(|pes| !pes.is_empty()))),
        (
            "default_mem_mb",
            value(default_memory.map(|(Memory::PerCore(it) | Memory::PerNode(it))| mebibytes(it))),
        ),
    ]);
    let sharing = subject.about().setting(&format!("{}.OverSubscribe", queue.name));
    Value::Table(table([
        ("name", Some(names.public(&queue.name).into())),
        ("max_time", time(limits.time.most)),
        ("min_time", time(limits.time.least)),
        (
            "max_nodes",
            value(limits.nodes.most.filter(|&most| Some(most) != subject.capacity.facts.nodes)),
        ),
        ("min_nodes", value(limits.nodes.least)),
        ("max_cores", value(limits.cores.most.filter(|_| is_pbs))),
        ("min_cores", value(limits.cores.least.filter(|_| is_pbs))),
        ("exclusive", flag(sharing == "EXCLUSIVE")),
        ("closed", flag(!queue.is_open)),
        ("extra", value(Some(extra).filter(|extra| !extra.is_empty()))),
    ]))
}

/// The keys that only the dialect knows.
fn extra(subject: &Subject, queues: &[Queue], names: &mut Names) -> Table {
    let (about, Facts { cores, default_memory, limits, .. }) =
        (subject.about(), &subject.capacity.facts);
    match subject.site.scheduler.name() {
        "slurm" => table([
            (
                "def_mem_per_cpu_mb",
                value(default_memory.map(|memory| match memory {
                    Memory::PerCore(bytes) => mebibytes(bytes),
                    Memory::PerNode(bytes) => mebibytes(bytes / u64::from(cores.unwrap_or(1))),
                })),
            ),
            (
                "core_spec",
                value(
                    cores.zip(limits.cores_per_node).and_then(|(all, ours)| all.checked_sub(ours)),
                ),
            ),
            ("qos_max_cpus_per_user", value(limits.cores.most)),
            ("accounting", flag(about.setting("AccountingStorageType").contains("slurmdbd"))),
            (
                "mpi_default",
                value(about.setting("MpiDefault").starts_with("pmix").then_some("pmix")),
            ),
        ]),
        "sge" => {
            let mut pes = Table::new();
            for name in BTreeSet::from_iter(queues.iter().flat_map(|queue| &queue.pes)) {
                let pe = subject.parallel_environment(name);
                let has_qrsh =
                    pe.get("control_slaves").is_none_or(|it| it.eq_ignore_ascii_case("true"));
                let rule = pe.get("allocation_rule").map_or("$fill_up", String::as_str);
                let pe = table([
                    ("allocation_rule", Some(rule.into())),
                    ("control_slaves", Some(has_qrsh.into())),
                ]);
                pes.insert(names.public(name), pe.into());
            }
            let consumables = ["h_vmem", "gpu"].into_iter();
            let consumables =
                consumables.filter(|name| !about.setting(&format!("consumable.{name}")).is_empty());
            table([
                ("pe", Some(pes.into())),
                ("consumables", Some(Vec::from_iter(consumables).into())),
                ("projects", value(subject.site.account.as_ref().map(|_| vec![ACCOUNT]))),
                ("enforce_project", flag(about.setting("enforce_project") == "true")),
            ])
        }
        _ => Table::new(),
    }
}

/// The seconds that a mock's command takes with no delay. A recorded delay comes on top of it.
fn overhead_of_the_mock(dialect: &str) -> Result<f64> {
    let command = if dialect == "slurm" { "sbatch" } else { "qsub" };
    let script = format!(
        "{TIMED}; for _ in {{1..9}}; do timed {command} {}; done",
        if dialect == "sge" { "-help" } else { "--version" }
    );
    let mut mock = Command::new(std::env::current_exe()?);
    mock.arg0("lrm-mock").env("LC_ALL", "C").args([
        "exec",
        "--profile",
        dialect,
        "--",
        "bash",
        "-c",
        &script,
    ]);
    Ok(median(&seconds_timed(&String::from_utf8_lossy(&mock.output()?.stdout))).unwrap_or(0.0))
}

pub(crate) fn profile(suite: &Suite, report: &Report) -> Result<String> {
    let subject = &suite.subjects[0];
    let (site, facts, dialect) =
        (&subject.site, &subject.capacity.facts, subject.site.scheduler.name());
    let figure = |check, name| report.figure(&site.name, check, name);
    let direct = subject.direct.get().and_then(|direct| direct.as_ref().ok());
    let overhead = overhead_of_the_mock(dialect)?;
    let limit = figure("accounting", "job_limit").map(|most| most as u32);
    let is_refused = |way: fn(&Direct) -> Option<f64>| {
        direct.is_some_and(|it| way(it).is_none() && !it.has_met_a_limit)
            && limit.is_none_or(|most| most > 4 * GROUP)
    };
    let single = direct.and_then(Direct::single);
    // Calls that are made together and take longer than one alone were answered in turn.
    let gap = direct.and_then(|it| Some((it.together? - single?) / f64::from(GROUP - 1)));
    let (mut names, queues) = (Names::of(subject, report), queues(subject));

    let given = PLAIN_KEYS
        .split_whitespace()
        .filter_map(|key| Some((key.to_owned(), subject.given.keys.get(key)?.clone())));
    let mut keys = table([
        ("scheduler", Some(dialect.into())),
        ("queue", value(site.queue.as_ref().map(|_| names.public(&queues[0].name)))),
        ("pe", value(site.pe.as_ref().map(|pe| names.public(pe)))),
        ("account", value(site.account.as_ref().map(|_| ACCOUNT))),
    ]);
    keys.extend(given);
    let pool = subject.pool.get().and_then(|pool| pool.as_ref().ok());
    let offered =
        pool.and_then(|pool| pool.record.workers.iter().map(|it| it.capacity.memory).max());
    let aftermath = pool.and_then(|pool| pool.aftermath.as_ref()).filter(|it| it.watched > 0);
    let mut profile = table([
        ("format", Some(FORMAT.into())),
        (
            "description",
            Some(
                format!(
                    "{}, recorded on {:.10}",
                    report.sites[0].scheduler_in_words(),
                    report.run.date
                )
                .into(),
            ),
        ),
        ("dialect", Some(dialect.into())),
        (
            "nodes",
            Some(
                table([
                    ("count", value(facts.nodes.map(|count| count.min(MOST_NODES)))),
                    ("cores", value(facts.cores.or(subject.capacity.cores))),
                    ("memory_mb", value(facts.memory.or(offered).map(mebibytes))),
                    ("gpus", value(site.gpus_per_node)),
                ])
                .into(),
            ),
        ),
        (
            "queue",
            Some(Vec::from_iter(queues.iter().map(|it| queue(subject, it, &mut names))).into()),
        ),
        (
            "scheduler",
            Some(
                table([
                    ("grace", Some(5.into())),
                    ("kill_daemons", flag(aftermath.is_some_and(|it| it.sights.is_empty()))),
                ])
                .into(),
            ),
        ),
        (
            "limits",
            Some(
                table([
                    (
                        "max_jobs",
                        value(limit.filter(|_| {
                            facts.limits.cores.most.is_none()
                                || direct.is_some_and(|it| it.has_met_a_limit)
                        })),
                    ),
                    ("submit_gap", gap.filter(|&gap| gap > overhead).map(seconds)),
                ])
                .into(),
            ),
        ),
        (
            "delays",
            Some(
                table([
                    ("submit", single.map(|single| seconds(single - overhead))),
                    ("queue_wait", figure("ramp-up", "queue_seconds").map(seconds)),
                ])
                .into(),
            ),
        ),
        (
            "faults",
            Some(
                table([
                    ("refuse_arrays", flag(is_refused(|direct| direct.array))),
                    ("refuse_overlap", flag(is_refused(|direct| direct.together))),
                ])
                .into(),
            ),
        ),
        ("extra", Some(extra(subject, &queues, &mut names).into())),
        ("site", Some(keys.into())),
    ]);
    profile.retain(|_, value| value.as_table().is_none_or(|table| !table.is_empty()));
    let how = "# Replay it with `coaster-conformance --mock ./FILE`, or `lrm-mock exec --profile ./FILE -- COMMAND`.";
    Ok(format!("{how}\n{}", toml::to_string(&profile)?))
}
