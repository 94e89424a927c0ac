//! What somebody who watches a run is shown beyond its status.

use std::time::Duration;

use crate::model::{Activity, NodeActivity, PilotActivity, RunningTask, SlotCounts};
use crate::parts::{Parts, Pilot, Stage, Waiting, Worker};

/// Of pilots, of nodes and of running tasks, up to `most` each.
pub(crate) fn activity(
    parts: &Parts,
    running: impl Iterator<Item = RunningTask>,
    most: usize,
) -> Activity {
    let pilots = parts.sites.pilots().filter(|it| it.is_on_order() || it.stage == Stage::Working);
    let pilots = first(pilots, most, |pilot| (!pilot.is_on_order(), pilot.record.id));
    let is_full = |worker: &&Worker| worker.used_slots() == worker.record.capacity.slots;
    let workers = first(parts.workers.iter(), most, |worker| {
        let share =
            100 * u64::from(worker.used_slots()) / u64::from(worker.record.capacity.slots.max(1));
        (trouble(worker).is_none(), share, worker.record.joined, worker.id())
    });
    Activity {
        pilots: pilots.into_iter().map(|it| pilot(parts, it)).collect(),
        nodes: workers.into_iter().map(|it| node(parts, it)).collect(),
        full_nodes: parts.workers.iter().filter(is_full).count() as u32,
        idle_nodes: parts.workers.iter().filter(|it| it.used_slots() == 0).count() as u32,
        running: first(running, most, |task| (task.started, task.attempt.task)),
    }
}

fn first<T, K: Ord>(all: impl Iterator<Item = T>, most: usize, key: impl Fn(&T) -> K) -> Vec<T> {
    let mut all = Vec::from_iter(all);
    if all.len() > most {
        all.select_nth_unstable_by_key(most, &key);
        all.truncate(most);
    }
    all.sort_unstable_by_key(key);
    all
}

fn pilot(parts: &Parts, pilot: &Pilot) -> PilotActivity {
    let state = &parts.sites[pilot.site];
    let waiting = match &pilot.stage {
        Stage::Working => None,
        Stage::Ordered | Stage::Submitting => Some("being submitted"),
        Stage::Unclear(..) => Some("its submission got no clear answer"),
        Stage::Starting => Some("its job runs, and its worker has yet to call"),
        Stage::Vanished => Some("its job has left the queue"),
        _ if pilot.reason.is_empty() => Some("in the queue"),
        _ => Some(&*pilot.reason),
    };
    PilotActivity {
        record: pilot.record.clone(),
        cores: pilot.record.cores.or(state.capacity.as_ref().and_then(|it| it.cores)),
        memory: pilot.memory.or(state.site.memory_per_node.map(|bytes| bytes.0)),
        gpus: state.site.gpus_per_node,
        // The site's may have changed since a working pilot was submitted.
        queue: state.site.queue.clone().filter(|_| pilot.is_on_order()),
        waiting: waiting.map(str::to_owned),
        tasks: pilot.busy,
        expected_start: None,
    }
}

fn trouble(worker: &Worker) -> Option<&'static str> {
    match () {
        () if !worker.is_connected() => Some("its link is down"),
        () if worker.quarantine.is_some() => Some("set aside: tasks fail at once"),
        () if !worker.is_staying() || worker.is_doomed => Some("leaving"),
        () => None,
    }
}

fn node(parts: &Parts, worker: &Worker) -> NodeActivity {
    let has = worker.record.capacity;
    let used = has.minus(worker.free());
    NodeActivity {
        name: worker.record.node.clone(),
        site: worker.record.site.clone(),
        slots: SlotCounts { total: has.slots, used: worker.used_slots() },
        memory: (used.memory, has.memory),
        gpus: (used.gpus, has.gpus),
        time_left: worker.deadline.map(|deadline| deadline.since(parts.now())),
        trouble: trouble(worker).map(str::to_owned),
    }
}

/// If as many cores stay busy as now. A kind of task is taken at its word until some have ended, and
/// one of which nothing is known, at the mean of the others.
pub(super) fn time_left(parts: &Parts) -> Option<Duration> {
    let usual = parts.sites.iter().find_map(|state| state.site.task_time).map(|time| time.0);
    let declared = |waiting: &Waiting| waiting.needs.time.or(usual);
    let running = || parts.attempts.all_running().map(|(_, attempt)| attempt);
    running().map(|it| &*it.waiting).chain(parts.backlog.firsts()).find_map(declared)?;

    let seconds = |waiting: &Waiting| {
        parts
            .backlog
            .proven_time(waiting.task.queue)
            .or(declared(waiting))
            .map(|it| it.as_secs_f64())
    };
    let cores = |it: &Waiting| {
        f64::from(it.size().cores) * f64::from(it.needs.footprint.ranks.unwrap_or(1))
    };
    let (mut busy, mut spent, mut longest) = (0.0, 0.0, 0.0_f64);
    let (mut known, mut work) = (0.0, 0.0);
    for attempt in running() {
        busy += cores(&attempt.waiting);
        if let Some(whole) = seconds(&attempt.waiting) {
            let age = parts.now().since(attempt.since).as_secs_f64().min(whole);
            known += 1.0;
            work += whole * cores(&attempt.waiting);
            spent += age * cores(&attempt.waiting);
            longest = longest.max(whole - age);
        }
    }
    for (queue, first) in parts.backlog.heads() {
        if let Some(whole) = seconds(first) {
            let tasks = parts.backlog.len_of(queue) as f64;
            known += tasks;
            work += tasks * whole * cores(first);
            longest = longest.max(whole);
        }
    }
    let all = (parts.queued() + parts.under_way()) as f64;
    let left = (busy > 0.0).then(|| (work * all / known - spent) / busy)?;
    Duration::try_from_secs_f64(left.max(longest)).ok()
}
