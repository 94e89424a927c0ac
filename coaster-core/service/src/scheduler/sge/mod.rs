//! Grid Engine. A job gets several cores only through a parallel environment, whose names and
//! rules are each site's own.

mod job;
mod queues;

use coaster_engine::RefusalKind::{Limit, Outage, Permanent};
use coaster_engine::problem::Problem;
use coaster_engine::site::{Customs, Site};
use coaster_engine::units::Span;
use coaster_engine::{JobRef, JobState, Listing, Poll};
use coaster_protocol::variables::Names;
use queues::{GPUS_PER_SLOT, MEMORY_PER_JOB, MEMORY_RESOURCE};

use super::common::launchers::{Launcher, Shape};
use super::common::{
    Argv, Asking, BAD_OPTION, Dialect, Directives, Inherited, JobVariables, Pending, Probe, Queue,
    Replies, Reply, Request, Scheduler, argv, elements, one_call,
};

pub(super) struct Sge;

/// A finding: the project that has the account's name.
const PROJECT: &str = "project";

/// A finding: verification refuses jobs that would run.
const CANNOT_VERIFY: &str = "cannot verify";

const DIALECT: Dialect = Dialect {
    name: "sge",
    // Without `-terse`, since a site's banner may well hold a bare number.
    program: "qsub",
    sign: Some("qconf"),
    keys: &[("pe", &[])],
    marker: "#$",
    index_variable: Some("SGE_TASK_ID"),
    variables: JobVariables {
        signs: &["SGE_TASK_ID", "SGE_JOB_SPOOL_DIR"],
        own: Names("SGE_*"),
        cluster: Names(
            "SGE_ROOT SGE_CELL SGE_QMASTER_PORT SGE_EXECD_PORT SGE_ARCH SGE_CLUSTER_NAME",
        ),
        plain: Names(
            "JOB_ID JOB_NAME JOB_SCRIPT NSLOTS NHOSTS NQUEUES PE PE_HOSTFILE QUEUE REQNAME REQUEST \
             RESTARTED ENVIRONMENT",
        ),
        field: Some("env_list:"),
        ..JobVariables::NONE
    },
    launchers: &[job::QRSH],
    refusals: &[
        ("jobs are allowed per user", Limit, "ask the site why you may have no jobs"),
        ("jobs are allowed per", Limit, ""),
        ("unable to send message to qmaster", Outage, ""),
        ("unable to contact qmaster", Outage, ""),
        ("commlib error", Outage, ""),
        ("failed receiving gdi", Outage, ""),
        ("unknown queue", Permanent, "set `queue` to one that `qconf -sql` lists"),
        ("project", Permanent, "set `account` to one of the projects that `qconf -sprjl` lists"),
        ("parallel environment", Permanent, "set `pe` to one that `qconf -spl` lists"),
        (
            "unknown resource",
            Permanent,
            "drop the request with `skip_directives`, and add this site's own to `directives`",
        ),
        (
            "no suitable queues",
            Permanent,
            "lower `pilot_time`, `cores_per_node` or `max_nodes`, or change `pe` or `queue`",
        ),
        ("invalid option", Permanent, BAD_OPTION),
    ],
    ..Dialect::PLAIN
};

impl Scheduler for Sge {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn customs(&self, _: &Site) -> Customs {
        Customs {
            counts_memory_per_slot: true,
            // A parallel environment may hand its slots out only by whole nodes.
            shares_nodes: false,
            short_grant_cure: "set `pe` to a parallel environment of the queue".into(),
            ..Customs::default()
        }
    }

    fn directives(&self, request: &Request) -> Vec<String> {
        let &Request { site, order, cores, walltime } = request;
        let found = |finding| site.findings.contains_key(finding);
        // `-w e` refuses a job that could never start, which would otherwise wait in silence.
        let verification = if found(CANNOT_VERIFY) { "-w n" } else { "-w e" };
        let fixed =
            ["-S /bin/bash", "-j y", "-o /dev/null", "-r n", verification].map(str::to_owned);
        // Grid Engine counts most resources for each slot.
        let memory = request.memory().map(|memory| {
            let slots = if found(MEMORY_PER_JOB) { 1 } else { cores };
            let name = site.findings.get(MEMORY_RESOURCE).map_or("h_vmem", String::as_str);
            format!("-l {name}={}M", memory.mebibytes().div_ceil(slots.into()))
        });
        let gpus = site.gpus_per_node.filter(|&gpus| gpus > 0).map(|gpus| {
            let slots = if found(GPUS_PER_SLOT) { cores } else { 1 };
            format!("-l gpu={}", (f64::from(gpus) / f64::from(slots) * 1e6).floor() / 1e6)
        });
        let always = [format!("-N {}", order.name), format!("-l h_rt={}", Span(walltime).clock())];
        let sometimes = [
            site.pe
                .as_ref()
                .map(|pe| format!("-pe {pe} {}", u64::from(order.nodes) * u64::from(cores))),
            (order.count > 1).then(|| format!("-t 1-{}", order.count)),
            site.queue.as_ref().map(|queue| format!("-q {queue}")),
            site.account.as_ref().map(|account| format!("-A {account}")),
            site.findings.get(PROJECT).map(|project| format!("-P {project}")),
            memory,
            gpus,
            site.exclusive.then(|| "-l exclusive=true".to_owned()),
        ];
        always.into_iter().chain(sometimes.into_iter().flatten()).chain(fixed).collect()
    }

    fn job_ids(&self, _: &Site, reply: &Reply) -> Vec<String> {
        let number = |word: &str| {
            let (job, range) = word.split_once('.').unwrap_or((word, ":"));
            (job.parse::<u64>().is_ok() && range.contains(':')).then(|| job.to_owned())
        };
        let announced = reply
            .stdout
            .lines()
            .filter_map(|line| number(line.split_once("Your job")?.1.split(' ').nth(1)?));
        let ids: Vec<String> = announced.collect();
        if ids.is_empty() {
            reply.stdout.lines().filter_map(|line| number(line.trim())).collect()
        } else {
            ids
        }
    }

    fn poll(&self, _: &Site, poll: &Poll, replies: &Replies) -> Asking<Vec<Listing>> {
        let mut listings = Vec::new();
        for row in whole_document(replies, &["qstat", "-xml"])?.split("<job_list").skip(1) {
            let Some(job) = tag(row, "JB_job_number") else { continue };
            let letters = tag(row, "state").unwrap_or_default();
            let state = match letters {
                _ if letters.contains('d') => JobState::Ending,
                _ if letters.contains('E') && poll.jobs.iter().any(|ours| ours == job) => {
                    let details = &replies.to(&["qstat", "-j", job])?.stdout;
                    let reason = details
                        .lines()
                        .find_map(|line| line.strip_prefix("error reason")?.split_once(':'));
                    let reason = reason.map_or("no reason given", |(_, reason)| reason.trim());
                    JobState::Stuck(
                        Problem::new(format!("job {job} will never start ({letters}): {reason}"))
                            .remedy("check `directives`, and that your account and home directory exist on the nodes"),
                    )
                }
                "z" => JobState::Ended,
                _ if letters.contains(['r', 't']) => JobState::Running,
                _ => JobState::Waiting(if letters.contains('h') { "held" } else { "" }.to_owned()),
            };
            let name = tag(row, "JB_name").unwrap_or_default();
            listings.extend(elements::listings(job, tag(row, "tasks"), name, &state));
        }
        Ok(listings)
    }

    fn cancel(&self, _: &Site, jobs: &[JobRef]) -> Vec<Argv> {
        one_call(&["qdel"], jobs.iter().map(|job| self.spell(job)))
    }

    fn spell(&self, JobRef { job, element }: &JobRef) -> String {
        element.map_or(job.clone(), |element| format!("{job}.{element}"))
    }

    fn details(&self, job: &str) -> Option<Argv> {
        Some(argv(&["qstat", "-j", job]))
    }

    fn free_cores(&self, site: &Site, reason: &str, replies: &Replies) -> Asking<Option<u32>> {
        if reason.is_empty() { queues::free_cores(site, replies) } else { Ok(None) }
    }

    fn take_defaults(&self, site: &mut Site, _: &Inherited) -> Vec<String> {
        site.queue = Directives::of(site).queue().or(site.queue.take());
        Vec::new()
    }

    fn queues(&self, site: &Site, replies: &Replies) -> Asking<Vec<Queue>> {
        queues::list(site, replies)
    }

    fn settle(&self, site: &mut Site, queue: &mut Queue, replies: &Replies) -> Asking<()> {
        site.findings.clear();
        queues::choose_pe(site, queue, replies)?;
        if queue.name.is_empty() {
            return Ok(());
        }
        queues::read_consumables(site, queue, replies)?;
        if let Some(account) = &site.account {
            let mut projects = replies.optional(&["qconf", "-sprjl"])?.lines();
            if projects.any(|project| project.trim() == account) {
                site.findings.insert(PROJECT, account.clone());
            }
        }
        // The later `-w` counts.
        let command: [&[&str]; 2] = [&["qsub"], &["-w", "v", "-b", "y", "true"]];
        let probe = Probe { scheduler: self, command, replies };
        if let Ok(capacity) = site.capacity(&queue.facts) {
            // Verification sees no load values, such as `mem_free`, and says so only without a PE.
            let said = probe.ask(&Site { pe: None, ..site.clone() }, &capacity, None)?.words();
            if said.contains("job requests unknown resource") {
                site.findings.insert(CANNOT_VERIFY, String::new());
                return Ok(());
            }
        }
        probe.narrow(site, queue)
    }

    fn read_end(&self) -> String {
        job::READ_END.to_owned()
    }

    fn read_grant(&self, is_as_we_ask: bool) -> String {
        if is_as_we_ask {
            job::READ_SLOTS.to_owned()
        } else {
            [job::READ_SLOTS, job::READ_MEMORY].join("\n")
        }
    }

    fn launch(&self, _: Option<Shape>, by: &dyn Fn(&Launcher) -> String) -> String {
        by(&job::QRSH)
    }
}

fn whole_document<'a>(replies: &'a Replies, command: &[&str]) -> Asking<&'a str> {
    let reply = replies.to(command)?;
    let has_rows = reply.stdout.contains("<job_list") || reply.stdout.contains("<Queue-List>");
    let is_unreached = ["commlib", "qmaster", "gdi"].iter().any(|it| reply.stderr.contains(it));
    if reply.succeeded() && reply.stdout.contains("</job_info>") && (has_rows || !is_unreached) {
        Ok(&reply.stdout)
    } else {
        Err(Pending::Failed(reply.words()))
    }
}

/// An XML parser would give the whole listing up over one job's odd name.
fn tag<'a>(row: &'a str, name: &str) -> Option<&'a str> {
    Some(row.split_once(&format!("<{name}>"))?.1.split_once('<')?.0.trim())
}
