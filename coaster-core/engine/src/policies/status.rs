//! How far the run has come, and in words why a site waits.

use std::time::Duration;

use coaster_protocol::WorkerId;

use super::activity::time_left;
use super::mpi::{crew, pilot_holds, wanted};
use super::placement::suits;
use crate::model::{
    Bytes, PilotCounts, Problem, RunningTask, SchedulerKind, SiteId, SiteStatus, SlotCounts, Span,
    Status, Tally, count,
};
use crate::parts::{Claim, Parts, Stage, Waiting, Worker};

pub(crate) fn status(parts: &Parts) -> Status {
    Status {
        tasks: Tally {
            queued: parts.queued(),
            running: parts.under_way(),
            ..parts.lifecycle.finished()
        },
        sites: parts.sites.ids().map(|site| site_status(parts, site)).collect(),
        time_left: time_left(parts),
    }
}

pub(crate) fn running_tasks(parts: &Parts) -> impl Iterator<Item = RunningTask> {
    parts.attempts.all_running().map(|(worker, attempt)| RunningTask {
        attempt: attempt.id(),
        worker,
        cores: attempt.claims(worker).map(|(_, claim)| claim.size.cores).sum(),
        started: attempt.since,
    })
}

fn site_status(parts: &Parts, site: SiteId) -> SiteStatus {
    let state = &parts.sites[site];
    let pilots = PilotCounts {
        queued: parts.sites.pilots_of(site).filter(|pilot| pilot.is_on_order()).count() as u32,
        running: parts.sites.pilots_of(site).filter(|p| p.stage == Stage::Working).count() as u32,
        ended: state.pilots_ended,
    };
    let workers = parts.workers.iter().filter(|worker| worker.site == site);
    let used = workers.clone().map(Worker::used_slots).sum();
    let on_site = |ids: &mut dyn Iterator<Item = WorkerId>| {
        let here = ids.filter(|&id| parts.workers[id].site == site).count() as u64;
        (here > 0).then(|| count(here, "worker"))
    };
    let reasons = [
        state.stopped.as_ref().map(|problem| format!("stopped: {}", problem.one_line())),
        state
            .link_down
            .as_ref()
            .filter(|_| state.stopped.is_none())
            .map(|outage| outage.why.one_line()),
        (!parts.lifecycle.is_running()).then(|| "the run is ending".to_owned()),
        state.awaits_survey().then(|| "asking the scheduler about the site".to_owned()),
        why_idle(parts, site),
        (pilots.queued > 0 && state.site.is_batch())
            .then(|| format!("{} in the queue", count(pilots.queued, "pilot"))),
        (state.site.scheduler == SchedulerKind::Manual && state.slots == 0)
            .then(|| "waiting for you to start workers".to_owned()),
        on_site(&mut parts.lifecycle.awaited())
            .map(|workers| format!("waiting for {workers} to reconnect")),
        on_site(&mut parts.workers.quarantined().iter().copied())
            .map(|workers| format!("{workers} set aside, where tasks fail at once")),
        state.scheduler_says.clone(),
        state.is_capped().then(|| "at max_tasks".to_owned()),
        state.held_back.clone().filter(|_| state.site.is_batch() && state.stopped.is_none()),
    ];
    let mut waiting = reasons.into_iter().flatten().reduce(|all, next| format!("{all}; {next}"));
    if waiting.is_none() && used < state.slots.max(1) && parts.queued() == 0 {
        waiting = Some("no task is waiting".to_owned());
    } else if waiting.is_none()
        && used < state.slots.max(1)
        && parts.queued() == parts.backlog.held()
    {
        waiting = Some("the remaining tasks wait for others to end, or are held".to_owned());
    } else if waiting.is_none() && pilots.queued + pilots.running == 0 && state.slots == 0 {
        let why = if parts.backlog.awaits_load() {
            "reading the tasks"
        } else if parts.lifecycle.is_recovering() {
            "waiting for other sites' workers to reconnect"
        } else {
            "no waiting task calls for a pilot here"
        };
        waiting = Some(why.to_owned());
    } else if waiting.is_none() && state.running == 0 {
        let is_there = |worker: &&Worker| worker.site == site && worker.takes_tasks();
        let why = match parts.workers.iter().find(is_there) {
            _ if parts.lifecycle.is_recovering() => "waiting for other sites' workers to reconnect",
            _ if parts.lifecycle.delays_start(parts.now()) => "waiting out --delay",
            _ if parts.is_capped(site) => "at the limit of -j",
            None if pilots.queued > 0 => "its worker is starting",
            None => "its workers are leaving, or have lost their link",
            Some(_) if first_for(parts, site).is_none() => "no waiting task can run here",
            Some(_) => "reading the tasks",
        };
        waiting = Some(why.to_owned());
    }
    SiteStatus {
        name: state.site.name.clone(),
        pilots,
        workers: workers.count() as u32,
        slots: SlotCounts { total: state.slots, used },
        running: state.running,
        waiting,
    }
}

/// The earliest waiting task that the site should be able to run.
pub(super) fn first_for(parts: &Parts, site: SiteId) -> Option<&Waiting> {
    parts.backlog.firsts().find(|first| parts.sites[site].could_hold(&first.needs))
}

/// Why the worker could not run the task, even if it were empty.
pub(super) fn why_unsuited(
    parts: &Parts,
    worker: &Worker,
    waiting @ Waiting { task, .. }: &Waiting,
) -> Problem {
    let (size, has, node) = (waiting.size(), worker.record.capacity, &worker.record.node);
    let site = &parts.sites[worker.site].site;
    let lacks = |needed: String, granted: String, remedy: &str| {
        let what = format!("task {} needs {needed}, and {node} was granted {granted}", task.id);
        Problem::new(what).remedy(remedy)
    };
    if size.memory > has.memory {
        let (needed, granted) = (Bytes(size.memory), Bytes(has.memory));
        let remedy = match site.is_batch() {
            true => "set `memory_per_node`, and name no memory in `directives`",
            false => "resume the run in a job with more memory, or with a lower --memory",
        };
        lacks(format!("{needed} of memory"), granted.to_string(), remedy)
    } else if size.gpus > has.gpus {
        lacks(
            count(size.gpus, "GPU"),
            has.gpus.to_string(),
            "check `gpus_per_node` and `directives`",
        )
    } else if size.cores > has.cores {
        lacks(count(size.cores, "core"), has.cores.to_string(), site.short_grant_cure())
    } else if waiting.is_mpi() && !pilot_holds(parts, worker, waiting) {
        let (needs, nodes) =
            (ranks_or_nodes(waiting), count(crew(parts, worker).count() as u64, "node"));
        let what = format!(
            "task {} needs {needs}, more than the {nodes} of the pilot on {node} hold",
            task.id
        );
        Problem::new(what)
            .remedy("if no larger pilot comes, check `max_pilots`, `launcher` and `directives`")
    } else if let Some(error) =
        parts.backlog.firsts().find_map(|first| first.lacked_room_on(worker.site, node))
    {
        Problem::new(format!("{node} has no room for a task's files: {error}"))
            .remedy("export a larger TMPDIR in `setup`")
    } else {
        let left = worker.deadline.map_or(Duration::ZERO, |deadline| deadline.since(parts.now()));
        let remedy = match site.is_batch() {
            true => "raise `pilot_time`, or shorten `setup`",
            false => "resume the run in a new job",
        };
        let left = Span(Duration::from_secs(left.as_secs()));
        Problem::new(format!("task {} would not end in the {left} that {node} has left", task.id))
            .remedy(remedy)
    }
}

fn ranks_or_nodes(waiting: &Waiting) -> String {
    count(
        wanted(waiting),
        if waiting.needs.footprint.nodes.is_some() { "whole node" } else { "rank" },
    )
}

/// Why cores of the site are idle although tasks wait.
fn why_idle(parts: &Parts, site: SiteId) -> Option<String> {
    let first = first_for(parts, site)
        .filter(|_| parts.lifecycle.is_running() && !parts.is_capped(site))?;
    let open = parts.workers.open();
    let mut open =
        open.filter(|worker| worker.site == site && worker.quarantine.is_none()).peekable();
    let worker = *open.peek()?;
    let idle = count(open.map(|worker| worker.free().cores).sum::<u32>(), "idle core");
    let Some(next) = parts.backlog.firsts().find(|first| suits(parts, worker, first)) else {
        return Some(format!("{idle}: {}", why_unsuited(parts, worker, first).one_line()));
    };
    let (size, free) = (Claim::new(next, worker.record.capacity, None).size, worker.free());
    let needs = match () {
        () if next.is_mpi() => ranks_or_nodes(next),
        () if worker.room.claim_for(next).is_some() => return None,
        () if size.cores > free.cores => count(size.cores, "core"),
        () if size.memory > free.memory => format!("{} of memory", Bytes(size.memory)),
        () if size.gpus > free.gpus => count(size.gpus, "GPU"),
        () => "a worker to itself".to_owned(),
    };
    Some(format!("{idle} held for task {}, which needs {needs}", next.task.id))
}
