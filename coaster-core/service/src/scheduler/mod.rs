//! Batch schedulers, one small module each. All of it is pure: a request becomes a script and an
//! argv, and a reply becomes states. To add one, write its module and list it in [`named`].

mod custom;
mod elements;
mod environment;
mod launcher;
mod pbs;
mod probe;
mod script;
mod sge;
mod slurm;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::time::Duration;

use coaster_engine::problem::Problem;
use coaster_engine::site::{Bounds, Facts, Limits, SchedulerKind, Site};
use coaster_engine::text::brief;
use coaster_engine::units::Bytes;
use coaster_engine::{JobRef, JobState, Listing, Order, Poll, Refusal, RefusalKind};
pub(crate) use custom::SUBMIT_PLACEHOLDERS;
pub use environment::{Surroundings, current_job};
pub(crate) use launcher::{SSH_OVERRIDES, read_grant};
pub use script::{Paths, job_script, parse_log};
pub(crate) use script::{here_script, node_script, note_names};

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

    /// Whether the user has any job at all in the queue.
    fn has_jobs(&self, site: &Site, replies: &Replies) -> Asking<bool> {
        let jobs = self.poll(site, &Poll::default(), replies)?;
        Ok(jobs.iter().any(|job| job.state != JobState::Ended))
    }

    /// The command that prints all about a job, the path of its script included.
    fn details(&self, _job: &str) -> Option<Argv> {
        None
    }

    /// The most cores that are free on one node, if that could be why a job waits for this reason.
    fn free_cores(&self, _: &Site, _reason: &str, _: &Replies) -> Asking<Option<u32>> {
        Ok(None)
    }

    /// Fills the site's keys from its directives and the user's variables. Returns the names of
    /// variables that would change a submission, and cannot be honoured.
    fn take_defaults(&self, _: &mut Site, _: &Surroundings) -> Vec<String> {
        Vec::new()
    }

    fn queues(&self, site: &Site, replies: &Replies) -> Asking<Vec<Queue>>;

    /// Completes the site's keys and the facts of the queue that it uses.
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
    /// A limit has a remedy only if it counts this user's jobs alone.
    pub refusals: &'static [(&'static str, RefusalKind, &'static str)],
}

pub struct Request<'a> {
    pub site: &'a Site,
    pub order: &'a Order,
    pub cores: u32,
    pub walltime: Duration,
}

impl Request<'_> {
    /// For each node.
    fn memory(&self) -> Option<Bytes> {
        self.site.memory_per_node.or(self.order.memory.map(Bytes))
    }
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
    pub fn is_used_by(&self, site: &Site) -> bool {
        match &site.queue {
            Some(names) => names.split(',').any(|name| name.split('@').next() == Some(&self.name)),
            None => self.is_default,
        }
    }

    /// Of several that a job may go to, the first whose pilots are nearest to what the site wants.
    pub fn best<'a>(
        queues: impl DoubleEndedIterator<Item = &'a Queue>,
        site: &Site,
    ) -> Option<&'a Queue> {
        queues.rev().max_by_key(|queue| {
            let offer = site.offer(&queue.facts).ok().filter(|offer| offer.cores.is_some());
            offer.map(|offer| {
                let is_raised = offer.max_nodes > site.max_nodes.get()
                    || offer.pilot_time > Some(site.pilot_time.0);
                let is_small = std::cmp::Reverse(offer.min_nodes);
                (
                    queue.is_open,
                    !is_raised,
                    offer.pilot_time,
                    is_small,
                    offer.cores,
                    offer.max_nodes,
                )
            })
        })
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

    fn unreadable(&self) -> Pending {
        Pending::Failed(format!("its reply is not a list of jobs: {}", brief(&self.words(), 200)))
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

    /// The stdout of a command that a site may well keep from its users, and then nothing.
    fn optional(&self, words: &[&str]) -> Asking<&str> {
        let reply = self.to(words)?;
        Ok(if reply.succeeded() { &reply.stdout } else { "" })
    }

    fn user(&self) -> Asking<&str> {
        Ok(self.optional(&["id", "-un"])?.trim())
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
        limits: Limits { nodes: Bounds::at_most(nodes), ..Limits::default() },
        ..Facts::default()
    }
}
