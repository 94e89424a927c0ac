//! Finding out what a site has, from its scheduler or from the machine or job that we run in.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::process::Stdio;

use coaster_engine::problem::{Problem, Result, unknown};
use coaster_engine::site::{Facts, SchedulerKind, Site};
use tokio::process::Command;

use super::installed::is_on_path;
use super::process::{ask, blocking};
use crate::scheduler::{self, Queue, Scheduler, Surroundings, current_job, read_grant};

#[derive(Default)]
pub struct Survey {
    /// With what the user left to us filled in.
    pub site: Site,
    /// The one that the site's jobs will go to, as far as it is known.
    pub queue: Queue,
    pub queues: Vec<Queue>,
    pub warnings: Vec<String>,
}

/// The user's `surroundings` may hold defaults for the scheduler's commands.
pub async fn survey(site: &Site, surroundings: &Surroundings) -> Result<Survey> {
    let mut warnings = Vec::new();
    let facts = match (scheduler::named(&site.scheduler), &site.scheduler) {
        (Some(scheduler), _) => return ask_scheduler(scheduler, site, surroundings).await,
        (None, SchedulerKind::Local) => this_machine(),
        (None, SchedulerKind::Here) => this_job(&mut warnings).await?,
        (None, _) => Facts::default(),
    };
    let queue = Queue { facts, ..Queue::default() };
    checked(Survey { site: site.clone(), queue, queues: Vec::new(), warnings })
}

/// Only now is the scheduler known for sure, on which the other keys depend.
fn checked(survey: Survey) -> Result<Survey> {
    crate::config::problems(&survey.site).into_iter().reduce(Problem::and).map_or(Ok(survey), Err)
}

async fn ask_scheduler(
    scheduler: &dyn Scheduler,
    site: &Site,
    surroundings: &Surroundings,
) -> Result<Survey> {
    let program = scheduler.program(site);
    if !blocking(move || Ok(is_on_path(&program))).await? {
        return Err(Problem::new(format!("`{}` is not on PATH", scheduler.program(site)))
            .remedy("run on the cluster's login node with the scheduler's module loaded, or change `scheduler`"));
    }
    let mut site = site.clone();
    let dropped = scheduler.take_defaults(&mut site, &surroundings.inherited());
    let site = &scheduler::complete(site)?;
    let warnings = Vec::from_iter((!dropped.is_empty()).then(|| {
        let names = dropped.join(", ");
        format!("pilots are submitted without {names}\n  help: say what you need of that in the site's keys or `directives`")
    }));
    let listed = ask(|replies| scheduler.queues(site, replies)).await;
    let queues = listed.clone().unwrap_or_default();
    let found = Queue::best(queues.iter().filter(|queue| queue.is_used_by(site)), site);
    // A queue may be hidden, or route to others. Given its nodes' size, the submission will tell.
    let needs_size = site.cores_per_node.is_none() && scheduler.dialect().lists_nodes;
    if needs_size && found.is_none_or(|queue| queue.facts.cores.is_none()) {
        return Err(match (&site.queue, listed) {
            (Some(name), Ok(_)) if found.is_none() && !queues.is_empty() => {
                unknown("queue", name, queues.iter().map(|queue| &*queue.name))
                    .at("`queue`: the scheduler lists no such name")
            }
            (None, Ok(_)) if let Some(pe) = &site.pe => {
                let known = queues.iter().flat_map(|queue| &queue.pes).map(String::as_str);
                unknown("parallel environment", pe, known.collect::<BTreeSet<_>>())
                    .at("`pe`: no queue has it")
            }
            (None, Ok(_)) if found.is_none() && !queues.is_empty() => {
                let open = queues.iter().filter(|queue| queue.is_open).map(|queue| &*queue.name);
                Problem::new("the scheduler has no default queue")
                    .remedy(format!("set `queue` to one of: {}", Vec::from_iter(open).join(", ")))
            }
            (_, listed) => {
                let why = listed.err().unwrap_or("it lists no nodes for the queue".to_owned());
                Problem::new(format!("cannot learn the nodes' size from the scheduler: {why}"))
                    .remedy("set `queue`, or set `cores_per_node`")
            }
        });
    }
    let settled = ask(|replies| {
        let (mut site, mut queue) = (site.clone(), found.cloned().unwrap_or_default());
        scheduler.settle(&mut site, &mut queue, replies).map(|()| (site, queue))
    });
    let (site, queue) = settled.await.map_err(Problem::new)?;
    checked(Survey { site: scheduler::complete(site)?, queue, queues, warnings })
}

fn this_machine() -> Facts {
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
    let system = rustix::system::sysinfo();
    Facts {
        cores: Some(cores),
        memory: Some(system.totalram * u64::from(system.mem_unit)),
        ..Facts::default()
    }
}

async fn this_job(warnings: &mut Vec<String>) -> Result<Facts> {
    let scheduler = current_job().ok_or_else(|| {
        Problem::new("scheduler = \"here\" uses the nodes of the current job, and this is not inside one")
            .remedy("run coaster from a job script or an interactive job, or name the scheduler to submit pilots")
    })?;
    let script = read_grant(scheduler, false) + "\necho \"${cores[@]}\"";
    let mut bash = Command::new("bash");
    bash.args(["-c", &script]).stdout(Stdio::piped()).stderr(Stdio::piped());
    let listing = blocking(move || bash.spawn()).await?.wait_with_output().await?;
    tracing::debug!(?listing, "read the current job's grant");
    warnings.extend(String::from_utf8_lossy(&listing.stderr).lines().map(str::to_owned));
    let listing = String::from_utf8_lossy(&listing.stdout);
    let cores = listing.split_whitespace().filter_map(|cores| cores.parse::<NonZeroU32>().ok());
    let nodes = Some(cores.clone().count() as u32).filter(|&nodes| nodes > 0);
    Ok(Facts { cores: cores.max().map(NonZeroU32::get), nodes, ..Facts::default() })
}
