//! Taking a run over from a core that has gone.
//!
//! Dispatches do not wait for the store, so only the workers know which tasks have started. Nothing is
//! dispatched or ordered until each stored worker has said what it holds, or is lost.

use std::collections::BTreeMap;

use coaster_protocol::{AttemptId, Hello, Layout, TaskId, ToWorker, WorkerId};

use super::joining;
use super::membership::stop_awaiting;
use crate::model::{Action, Past, Task};
use crate::parts::{Attempt, Claim, Departure, Parts, Seat, Worker};

pub(crate) fn inherit(parts: &mut Parts, mut past: Past) {
    let now = parts.now();
    past.set_back_to(now);
    let Past { tally, pilots, workers, starts } = past;
    parts.attempts.inherit(starts);
    parts.lifecycle.inherit(tally);
    pilots.into_iter().for_each(|record| parts.sites.inherit_pilot(record, now));
    for record in workers.into_iter().filter(|record| record.left.is_none()) {
        let Some(site) = parts.sites.named(&record.site) else { continue };
        let (id, joined) = (record.id, record.joined);
        let walltime = parts.sites.pilot(record.pilot).and_then(|pilot| pilot.record.walltime);
        parts.sites.inherit_worker(&record);
        parts.add_worker(Worker::new(record, site, walltime, None, now));
        parts.workers.admit(id, joined);
        parts.lifecycle.await_worker(id, None);
    }
}

/// An awaited worker has come. It reports nothing until it is welcomed.
pub(crate) fn look_up(parts: &mut Parts, hello: Hello) {
    let mut tasks: Vec<TaskId> = hello.holding.iter().map(|attempt| attempt.task).collect();
    tasks.sort_unstable();
    tasks.dedup();
    parts.effects.push(Action::Find(hello.worker, tasks));
    parts.lifecycle.await_worker(hello.worker, Some(hello));
}

pub(crate) fn found(parts: &mut Parts, id: WorkerId, tasks: Vec<Task>) {
    let Some(hello) = parts.lifecycle.take_hello(id) else { return };
    refresh(parts, &hello);
    parts.attempts.account_for(id);
    let mut numbers = BTreeMap::<TaskId, Vec<u32>>::new();
    for attempt in &hello.holding {
        numbers.entry(attempt.task).or_default().push(attempt.number);
    }
    for task in tasks {
        let task_id = task.id;
        if numbers.get(&task_id).is_some_and(|numbers| adopt(parts, &hello, task, numbers)) {
            numbers.remove(&task_id);
        }
    }
    // These have a result, or a later attempt elsewhere.
    numbers.into_keys().for_each(|task| parts.effects.send(id, ToWorker::Kill(task)));
    stop_awaiting(parts, id);
    joining::connected(parts, &hello);
}

/// Takes from the hello what the store does not keep, or what new options have changed.
fn refresh(parts: &mut Parts, hello: &Hello) {
    let Worker { record, site, .. } = &parts.workers[hello.worker];
    let state = &parts.sites[*site];
    let size = match &state.capacity {
        Some(capacity) if !state.site.is_batch() => {
            state.site.worker_capacity(capacity, &hello.grant, None)
        }
        _ => record.capacity,
    };
    let deadline = hello.time_left.map(|left| parts.now() + left);
    parts.sites.set_deadline(record.pilot, deadline);
    parts.resize_worker(hello.worker, size, deadline);
}

/// Makes the worker's latest attempt at the task the one that counts, if it is news.
fn adopt(parts: &mut Parts, hello: &Hello, mut task: Task, numbers: &[u32]) -> bool {
    let id = hello.worker;
    let unrecorded = numbers.iter().filter(|&&number| number > task.history.attempts);
    let Some(&number) = unrecorded.clone().max() else { return false };
    let rival = parts.lifecycle.adopted(task.id);
    if rival.is_some_and(|(_, theirs)| theirs >= number) {
        return false;
    }
    let was_held = rival.is_some_and(|(other, _)| {
        parts.effects.send(other, ToWorker::Kill(task.id));
        parts.release(other, task.id).is_some()
    });
    if !was_held && parts.backlog.withdraw(task.ticket()).is_none() {
        return false;
    }
    // The worker had further attempts only because the earlier ones failed.
    task.history.failures += unrecorded.count() as u32 - 1;
    task.history.attempts = number;
    let is_it =
        |(attempt, _): &&(AttemptId, Layout)| *attempt == AttemptId { task: task.id, number };
    let layout = hello.layouts.iter().find(is_it).map(|(_, layout)| layout);
    let (waiting, capacity) =
        (parts.sites.resolve(task, &mut None), parts.workers[id].record.capacity);
    let seat = match layout {
        Some(Layout::World(world)) => Seat::in_world(world.clone()),
        _ => Seat {
            claim: Claim::new(&waiting, capacity, layout.and_then(Layout::shared_gpu)),
            world: None,
        },
    };
    let mut attempt = Attempt::new(Box::new(waiting), seat, parts.now(), false);
    // The welcome that follows has it killed.
    if attempt.seat.other_members().iter().any(|it| parts.workers.get(it.worker).is_none()) {
        attempt.lost_member = Some(Departure::Early);
    }
    parts.lifecycle.adopt(id, attempt.id());
    parts.start(id, attempt);
    true
}
