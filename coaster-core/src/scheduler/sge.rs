//! Grid Engine. A job gets several cores only through a parallel environment, whose names and
//! rules are each site's own.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use super::{
    Argv, Asking, Dialect, Pending, Queue, Replies, Reply, Request, Scheduler, argv, elements,
    node_facts,
};
use crate::engine::RefusalKind::{Limit, Outage, Permanent};
use crate::engine::{JobRef, JobState, Listing, Poll};
use crate::problem::Problem;
use crate::site::{Launcher, Site};
use crate::units::{Span, clock_time};

pub(super) struct Sge;

const DIALECT: Dialect = Dialect {
    marker: "#$",
    index_variable: "SGE_TASK_ID",
    refusals: &[
        ("jobs are allowed per", Limit, ""),
        ("unable to send message to qmaster", Outage, ""),
        ("unable to contact qmaster", Outage, ""),
        ("commlib error", Outage, ""),
        ("failed receiving gdi", Outage, ""),
        ("unknown queue", Permanent, "set `queue` to one that `qconf -sql` lists"),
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
        ("invalid option", Permanent, "correct `directives`, or drop ours with `skip_directives`"),
    ],
};

impl Scheduler for Sge {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn directives(&self, &Request { site, order, cores, walltime }: &Request) -> Vec<String> {
        // `-w e` refuses a job that could never start, which would otherwise wait in silence.
        let fixed = ["-S /bin/bash", "-j y", "-o /dev/null", "-r n", "-w e"].map(str::to_owned);
        let always = [format!("-N {}", order.name), format!("-l h_rt={}", Span(walltime).clock())];
        let sometimes = [
            site.pe
                .as_ref()
                .map(|pe| format!("-pe {pe} {}", u64::from(order.nodes) * u64::from(cores))),
            (order.count > 1).then(|| format!("-t 1-{}", order.count)),
            site.queue.as_ref().map(|queue| format!("-q {queue}")),
            site.account.as_ref().map(|account| format!("-A {account}")),
            // Grid Engine counts memory for each slot.
            site.memory_per_node
                .map(|memory| format!("-l h_vmem={}M", memory.mebibytes().div_ceil(cores.into()))),
            site.gpus_per_node.filter(|&gpus| gpus > 0).map(|gpus| format!("-l gpu={gpus}")),
            site.exclusive.then(|| "-l exclusive=true".to_owned()),
        ];
        always.into_iter().chain(sometimes.into_iter().flatten()).chain(fixed).collect()
    }

    /// Without `-terse`, since a site's banner may well hold a bare number.
    fn submit(&self, _: &Request, script: &str) -> Argv {
        argv(&["qsub", script])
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
        let ids = jobs.iter().map(|JobRef { job, element }| {
            element.map_or(job.clone(), |element| format!("{job}.{element}"))
        });
        vec![["qdel".to_owned()].into_iter().chain(ids).collect()]
    }

    fn queues(&self, site: &Site, replies: &Replies) -> Asking<Vec<Queue>> {
        // This shows the slots on each host with its overrides applied; `qhost` shows hardware.
        let mut hosts = BTreeMap::<&str, Vec<_>>::new();
        for row in whole_document(replies, &["qstat", "-f", "-xml"])?.split("<Queue-List>").skip(1)
        {
            let name = tag(row, "name").and_then(|instance| instance.split('@').next());
            let slots = tag(row, "slots_total").and_then(|slots| slots.parse::<u32>().ok());
            name.zip(slots)
                .into_iter()
                .for_each(|(name, slots)| hosts.entry(name).or_default().push((1, slots, None)));
        }
        let mut queues = Vec::new();
        for (name, hosts) in hosts {
            let mut queue = Queue {
                name: name.to_owned(),
                is_open: true,
                facts: node_facts(hosts),
                ..Queue::default()
            };
            if site.queue.is_none() || queue.is_used_by(site) {
                let settings = settings(&replies.to(&["qconf", "-sq", name])?.stdout);
                let words =
                    |key| settings.get(key).into_iter().flat_map(|value| value.split([' ', ',']));
                let time =
                    |text: &str| clock_time(text).or(text.parse().ok().map(Duration::from_secs));
                queue.facts.max_time =
                    ["h_rt", "s_rt"].into_iter().filter_map(|key| time(words(key).next()?)).min();
                let pes = words("pe_list").take_while(|word| !word.starts_with('['));
                queue.pes =
                    pes.filter(|&pe| !pe.is_empty() && pe != "NONE").map(str::to_owned).collect();
            }
            queues.push(queue);
        }
        // There is no default queue. The roomiest is the best guess at where a pilot will go.
        let suited = queues
            .iter_mut()
            .rev()
            .filter(|queue| site.pe.as_ref().is_none_or(|pe| queue.pes.contains(pe)));
        let room = |queue: &&mut Queue| {
            let slots = u64::from(queue.facts.cores.unwrap_or(0))
                * u64::from(queue.facts.max_nodes.unwrap_or(0));
            (!queue.pes.is_empty(), slots, queue.facts.max_time.unwrap_or(Duration::MAX))
        };
        suited.max_by_key(room).into_iter().for_each(|queue| queue.is_default = true);
        Ok(queues)
    }

    /// Chooses the parallel environment, and what follows from its rules.
    fn settle(&self, site: &mut Site, queue: &mut Queue, replies: &Replies) -> Asking<()> {
        let is_one_node = site.max_nodes.get() == 1;
        let asked = site.cores_per_node.map(NonZeroU32::get);
        if site.pe.is_none() && is_one_node && asked == Some(1) {
            return Ok(());
        }
        let cores = asked.or(queue.facts.cores);
        let mut best: Option<((bool, u8), _, _, _)> = None;
        for name in site.pe.as_ref().map_or(&queue.pes[..], std::slice::from_ref) {
            let pe = settings(&replies.to(&["qconf", "-sp", name])?.stdout);
            let rule = pe.get("allocation_rule").map_or("", String::as_str);
            let per_host = rule.parse::<NonZeroU32>().ok();
            let fit = match (rule, per_host) {
                ("$pe_slots", _) if is_one_node => 4,
                (_, Some(per_host)) if Some(per_host.get()) == cores => 3,
                ("$fill_up", _) => 2,
                ("$round_robin", _) => 1,
                _ if site.pe.is_some() || (per_host.is_some() && asked.is_none()) => 0,
                _ => continue,
            };
            let has_qrsh =
                pe.get("control_slaves").is_none_or(|value| value.eq_ignore_ascii_case("true"));
            let rank = (has_qrsh || fit == 4 || (fit == 3 && is_one_node), fit);
            if best.as_ref().is_none_or(|(other, ..)| rank > *other) {
                best = Some((rank, name.clone(), per_host, has_qrsh));
            }
        }
        match best {
            Some((_, name, per_host, has_qrsh)) => {
                site.pe = Some(name);
                queue.facts.cores = per_host.map(NonZeroU32::get).or(queue.facts.cores);
                site.launcher = site.launcher.take().or((!has_qrsh).then_some(Launcher::Ssh));
            }
            None if is_one_node && asked.is_none() => {
                queue.facts.cores = queue.facts.cores.and(Some(1))
            }
            None => {
                return Err(Pending::Failed(
                    "no parallel environment gives a job such nodes, so set `pe`, or set cores_per_node = 1 and max_nodes = 1".to_owned(),
                ));
            }
        }
        Ok(())
    }
}

fn whole_document<'a>(replies: &'a Replies, command: &[&str]) -> Asking<&'a str> {
    let reply = replies.to(command)?;
    if reply.succeeded() && reply.stdout.contains("</job_info>") && !reply.stderr.contains("error")
    {
        Ok(&reply.stdout)
    } else {
        Err(Pending::Failed(reply.words()))
    }
}

/// An XML parser would give the whole listing up over one job's odd name.
fn tag<'a>(row: &'a str, name: &str) -> Option<&'a str> {
    Some(row.split_once(&format!("<{name}>"))?.1.split_once('<')?.0.trim())
}

/// What `qconf` prints: a name and its value on each line, continued after a backslash.
fn settings(text: &str) -> BTreeMap<String, String> {
    let joined = text.replace("\\\n", " ");
    let pairs = joined.lines().filter_map(|line| line.split_once(' '));
    pairs.map(|(name, value)| (name.to_owned(), value.trim().to_owned())).collect()
}
