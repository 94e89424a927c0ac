//! Which task goes to which worker. A task is bound only where there is room for it.
//!
//! [`suits`] says where a task may run at all, and [`choose`] which of several goes first.

use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::{Assignment, Context, Size, ToWorker, WorkerId};

use crate::model::{Action, Copying, Staging};
use crate::parts::{Attempt, Parts, QueueId, Waiting, Worker};

/// No task starts this close to a deadline.
pub(super) const LAST_MOMENT: Duration = Duration::from_millis(500);

/// Fills every free slot that can be filled. Returns the workers that may now want tasks ahead.
pub(crate) fn dispatch(parts: &mut Parts) -> Vec<WorkerId> {
    let mut changed = parts.workers.take_those_needing_dispatch();
    changed.retain(|&id| parts.workers.get(id).is_some());
    for &id in &changed {
        let undelivered = parts.attempts.on(id).first_undelivered();
        parts.workers.acknowledge(id, undelivered, &mut parts.effects);
        fill(parts, id);
    }
    while parts.backlog.take_need_of_dispatch() {
        let mut cursor = Unbounded;
        while parts.backlog.has_heads()
            && let Some(id) = parts.workers.next_open(cursor)
        {
            if !fill(parts, id) {
                changed.push(id);
            }
            cursor = Excluded(id);
        }
    }
    changed
}

/// Returns whether the worker has room left.
fn fill(parts: &mut Parts, id: WorkerId) -> bool {
    let mut reserved_for = None;
    while let worker = &parts.workers[id]
        && may_start_on(parts, worker)
    {
        let (queue, wider) = choose(parts, worker);
        reserved_for = wider;
        let Some(attempt) = queue.and_then(|queue| assign(parts, id, queue)) else { break };
        parts.start(id, attempt);
    }
    parts.backlog.reserve(id, reserved_for);
    parts.workers.index_if_open(id)
}

pub(super) fn may_start_on(parts: &Parts, worker: &Worker) -> bool {
    worker.is_open()
        && parts.lifecycle.starts_tasks()
        && worker.quarantine.as_ref().is_none_or(|it| parts.now() >= it.next_trial)
        && !parts.is_capped(worker.site)
}

/// Whether the worker could run the task, were it empty.
pub(super) fn suits(parts: &Parts, worker: &Worker, waiting: &Waiting) -> bool {
    let Waiting { task, needs, .. } = waiting;
    if !needs.allows(worker.site)
        || !needs.size.fits(worker.record.capacity)
        || waiting.lacked_room_on(worker.site, &worker.record.node).is_some()
    {
        return false;
    }
    let Some(left) = worker.deadline.map(|deadline| deadline.since(parts.now())) else {
        return true;
    };
    // A pilot's margins must not bar a task from the very pilots that were ordered for it.
    let is_fresh = worker.is_fresh(parts.now());
    match needs.time {
        _ if left < LAST_MOMENT => false,
        Some(time) => time <= left || (is_fresh && Some(time) <= worker.walltime),
        None => {
            let guess = parts.sites[worker.site].site.task_time.map(|time| time.0);
            is_fresh || guess.or(parts.backlog.mean_time(task.queue)) <= Some(left)
        }
    }
}

/// Each queue's first task that suits the worker, in order of position. Those that want a GPU go
/// first, since the worker's pilot was ordered for them.
pub(super) fn candidates<'a>(
    parts: &'a Parts,
    worker: &'a Worker,
) -> impl Iterator<Item = (QueueId, &'a Waiting)> {
    let heads = parts.backlog.heads();
    let for_gpus = heads
        .clone()
        .take_while(|_| worker.record.capacity.gpus > 0)
        .filter(|(_, first)| first.needs.size.gpus > 0);
    for_gpus
        .chain(heads.filter(|(_, first)| first.needs.size.gpus == 0))
        .filter(|(_, first)| suits(parts, worker, first))
}

/// The queue of the earliest task that can start, and that of an earlier, wider one for which the
/// worker keeps room. Only as many workers keep room as there are such tasks.
fn choose(parts: &Parts, worker: &Worker) -> (Option<QueueId>, Option<QueueId>) {
    let free = worker.free();
    let mut blocked: Option<(QueueId, Size)> = None;
    let mut reserved_for = None;
    for (id, first) in candidates(parts, worker) {
        let size = first.size_on(worker.record.capacity);
        if !size.fits(free) {
            blocked.get_or_insert((id, size));
        } else if let Some((wide_id, wide_size)) = blocked
            && !size.fits(free.minus(wide_size))
            && let Some(wide) = parts.backlog.first_unreserved(wide_id, worker.id())
            && wide.task.position < first.task.position
        {
            reserved_for = Some(wide_id);
        } else {
            return (Some(id), reserved_for);
        }
    }
    (None, reserved_for)
}

/// Sends the queue's first task to the worker. The caller files the attempt as running or prefetched.
pub(super) fn assign(parts: &mut Parts, id: WorkerId, queue: QueueId) -> Option<Attempt> {
    let (mut waiting, now) = (parts.backlog.pop(queue)?, parts.now());
    parts.attempts.number(&mut waiting);
    let worker = &parts.workers[id];
    let (state, is_on_trial) = (&parts.sites[worker.site], worker.quarantine.is_some());
    let has_whole_pilot = worker.is_fresh(now)
        && parts.sites.pilot(worker.record.pilot).is_none_or(|pilot| !pilot.was_unattended);
    let attempt = Attempt::new(waiting, worker.record.capacity, now, has_whole_pilot);
    let task = &attempt.waiting.task;
    if is_on_trial {
        parts.workers.begin_trial(id, task.id, now);
    }
    if parts.workers.enter_context(id, &task.context) {
        // This host's directory and environment mean nothing on another machine.
        let context = match state.site.ssh {
            Some(_) => Arc::new(Context { umask: task.context.umask, ..Context::default() }),
            None => task.context.clone(),
        };
        parts.effects.send(id, ToWorker::Context(context));
    }
    let assignment = Assignment {
        attempt: attempt.id(),
        size: attempt.size(),
        layout: None,
        timeout: task.requirements.timeout,
        memory_limit: task.requirements.memory_limit,
        program: task.program.clone(),
    };
    parts.effects.send(id, ToWorker::Run(assignment));
    if task.program.files.is_some() && state.site.staging() == Staging::Copy {
        parts.effects.push(Action::ListInputs(Copying {
            site: state.id,
            worker: id,
            task: task.clone(),
        }));
    }
    Some(attempt)
}
