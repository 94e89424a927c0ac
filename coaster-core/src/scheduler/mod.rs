//! Batch schedulers, one small module each. All of it is pure: a request becomes a script and an
//! argv, and a reply becomes states. To add one, write its module and list it in [`named`].

mod custom;
mod elements;
mod environment;
mod launcher;
mod pbs;
mod script;
mod sge;
mod slurm;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::time::Duration;

pub(crate) use custom::SUBMIT_PLACEHOLDERS;
pub(crate) use environment::{current_job, is_job_variable};
pub(crate) use launcher::read_grant;
pub use script::{Paths, job_script, parse_log};
pub(crate) use script::{here_script, node_script};

use crate::engine::{JobRef, Listing, Order, Poll, Refusal, RefusalKind};
use crate::problem::Problem;
use crate::site::{Facts, RequestStyle, SchedulerKind, Site};
use crate::text::brief;

pub fn named(kind: SchedulerKind) -> Option<&'static dyn Scheduler> {
    match kind {
        SchedulerKind::Local | SchedulerKind::Here | SchedulerKind::Manual => None,
        SchedulerKind::PbsPro => Some(&pbs::Pbs::Pro),
        SchedulerKind::Torque | SchedulerKind::Pbs => Some(&pbs::Pbs::Torque),
        SchedulerKind::Sge => Some(&sge::Sge),
        SchedulerKind::Custom => Some(&custom::Custom),
        SchedulerKind::Slurm => Some(&slurm::Slurm),
    }
}

pub type Argv = Vec<String>;

pub trait Scheduler: Sync {
    fn dialect(&self) -> &'static Dialect;

    /// The command that submits.
    fn program(&self, _: &Site) -> String {
        "qsub".to_owned()
    }

    /// The job's options, one for each directive line.
    fn directives(&self, request: &Request) -> Vec<String>;

    fn submit(&self, request: &Request, script: &str) -> Argv;

    /// Every job id that a successful submission's reply could be taken to name.
    fn job_ids(&self, site: &Site, reply: &Reply) -> Vec<String>;

    /// Lists the user's jobs. Anything doubtful is an error, never an empty queue.
    fn poll(&self, site: &Site, poll: &Poll, replies: &Replies) -> Asking<Vec<Listing>>;

    fn cancel(&self, site: &Site, jobs: &[JobRef]) -> Vec<Argv>;

    fn queues(&self, site: &Site, replies: &Replies) -> Asking<Vec<Queue>>;

    /// Fills in the keys that the user left to us, given the queue that the site uses.
    fn settle(&self, _: &mut Site, _: &mut Queue, _: &Replies) -> Asking<()> {
        Ok(())
    }
}

/// The fixed words of a scheduler.
pub struct Dialect {
    /// Begins a directive line.
    pub marker: &'static str,
    /// Holds an array element's index.
    pub index_variable: &'static str,
    /// Phrases of refusals in lower case, each with its kind and the remedy. The first match counts.
    pub refusals: &'static [(&'static str, RefusalKind, &'static str)],
}

pub struct Request<'a> {
    pub site: &'a Site,
    pub order: &'a Order,
    pub cores: u32,
    pub walltime: Duration,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Queue {
    pub name: String,
    pub is_default: bool,
    pub is_open: bool,
    pub facts: Facts,
    /// Grid Engine's parallel environments.
    pub pes: Vec<String>,
}

impl Queue {
    pub(crate) fn is_used_by(&self, site: &Site) -> bool {
        match &site.queue {
            Some(names) => names.split([',', '@']).next() == Some(&self.name),
            None => self.is_default,
        }
    }
}

/// What a scheduler's command did. One that was killed or timed out has no code.
#[derive(Clone, Debug, Default)]
pub struct Reply {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Reply {
    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    /// The scheduler's own words, on one line and without repeats.
    pub fn words(&self) -> String {
        let mut lines: Vec<&str> =
            self.stderr.lines().chain(self.stdout.lines()).map(str::trim).collect();
        lines.retain(|line| line.contains(char::is_alphanumeric));
        lines.dedup();
        match (lines.is_empty(), self.code) {
            (true, Some(code)) => format!("exit code {code} and no message"),
            _ => brief(&lines.join(" / "), 1000),
        }
    }
}

/// The commands that have been run so far for one question.
///
/// A function that needs another fails with [`Pending::Needs`], and is called again once that has
/// been run. So it reads as a plain sequence of calls, and does no I/O.
#[derive(Default)]
pub struct Replies(pub HashMap<Argv, Reply>);

#[derive(Debug)]
pub enum Pending {
    Needs(Argv),
    Failed(String),
}

pub type Asking<T> = Result<T, Pending>;

impl Replies {
    pub fn to(&self, words: &[&str]) -> Asking<&Reply> {
        let argv = argv(words);
        self.0.get(&argv).ok_or(Pending::Needs(argv))
    }

    /// The stdout of a command that must succeed.
    pub fn stdout(&self, words: &[&str]) -> Asking<&str> {
        let reply = self.to(words)?;
        if reply.succeeded() { Ok(&reply.stdout) } else { Err(Pending::Failed(reply.words())) }
    }
}

fn argv(words: &[&str]) -> Argv {
    words.iter().map(|&word| word.to_owned()).collect()
}

/// The job that a submission made. The exit code decides; a doubtful id is looked up by name.
pub fn submitted(scheduler: &dyn Scheduler, site: &Site, reply: &Reply) -> Result<String, Refusal> {
    let words = reply.words();
    if reply.succeeded() {
        let mut ids = scheduler.job_ids(site, reply);
        ids.dedup();
        let problem = Problem::new(format!("no clear job id in the scheduler's reply: {words}"));
        return <[String; 1]>::try_from(ids)
            .map(|[id]| id)
            .or(Err(Refusal { kind: RefusalKind::Unclear, problem }));
    }
    let said = format!("{}\n{}", reply.stderr, reply.stdout).to_lowercase();
    let known = scheduler.dialect().refusals.iter().find(|(phrase, ..)| said.contains(phrase));
    let (kind, remedy) = match known {
        _ if reply.code.is_none() => (RefusalKind::Outage, ""),
        Some(&(_, kind, remedy)) => (kind, remedy),
        None => (
            RefusalKind::Unclear,
            "check `queue` and `account`, and add what the site demands to `directives`",
        ),
    };
    let remedy = (!remedy.is_empty()).then(|| remedy.to_owned());
    Err(Refusal {
        kind,
        problem: Problem { what: format!("the submission failed: {words}"), remedy },
    })
}

/// The facts of a set of nodes, given as how many have which cores and memory.
fn node_facts(nodes: impl IntoIterator<Item = (u32, u32, Option<u64>)>) -> Facts {
    let mut by_cores = std::collections::BTreeMap::<u32, (u32, Option<u64>)>::new();
    for (count, cores, memory) in
        nodes.into_iter().filter(|&(count, cores, _)| count > 0 && cores > 0)
    {
        let (total, least) = by_cores.entry(cores).or_default();
        *total = total.saturating_add(count);
        *least = least.iter().copied().chain(memory).min();
    }
    let nodes = by_cores.values().map(|&(count, _)| count).reduce(u32::saturating_add);
    let commonest = by_cores.iter().rev().max_by_key(|(_, (count, _))| count);
    Facts {
        cores: commonest.map(|(&cores, _)| cores),
        memory: commonest.and_then(|(_, &(_, memory))| memory),
        most_cores: by_cores.keys().copied().max(),
        nodes,
        max_nodes: nodes,
        ..Facts::default()
    }
}

/// The setting to try when workers are granted fewer cores than were asked for.
pub fn short_grant_cure(site: &Site) -> &'static str {
    match (site.scheduler, site.request_style()) {
        (SchedulerKind::PbsPro, style) if style != RequestStyle::Select => {
            "set request = \"select\""
        }
        (SchedulerKind::Torque | SchedulerKind::Pbs, style) if style != RequestStyle::Ppn => {
            "set request = \"ppn\" (\"select\" on PBS Pro); if the site always gives whole nodes, set exclusive = true"
        }
        (SchedulerKind::Sge, _) => "set `pe` to a parallel environment of the queue",
        _ => "check `directives` and `skip_directives`, or set exclusive = true",
    }
}
