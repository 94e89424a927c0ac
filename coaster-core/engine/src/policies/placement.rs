//! Which task goes to which worker. A task is bound only where there is room for it.
//!
//! [`suits`] says where a task may run at all, and [`choose`] which of several goes first.

use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::{Assignment, Context, Member, ToWorker, WorkerId};

use super::backfill::Forecast;
use super::mpi;
use crate::model::{Action, Copying};
use crate::parts::{Attempt, Keeper, Parts, QueueId, Seat, Waiting, Worker};

/// No task starts this close to a deadline.
pub(super) const LAST_MOMENT: Duration = Duration::from_millis(500);

/// Fills every free slot that can be filled, and calls `top_up` on each worker as soon as it has been
/// served. Returns the workers that may now want tasks ahead.
pub(crate) fn dispatch(parts: &mut Parts, top_up: fn(&mut Parts, WorkerId)) -> Vec<WorkerId> {
    let mut changed = parts.workers.take_those_needing_dispatch();
    changed.retain(|&id| parts.workers.get(id).is_some());
    for &id in &changed {
        let undelivered = parts.attempts.on(id).first_undelivered();
        parts.workers.acknowledge(id, undelivered, &mut parts.effects);
        fill(parts, id);
        top_up(parts, id);
    }
    while parts.backlog.has_heads() && parts.backlog.take_need_of_dispatch() {
        // While the store sets the pace, workers take turns.
        let resumed = parts.workers.take_last_served();
        let mut cursor = resumed.map_or(Unbounded, Excluded);
        while parts.backlog.has_heads()
            && let Some(id) = parts.workers.next_open(cursor)
        {
            if !fill(parts, id) {
                changed.push(id);
            }
            top_up(parts, id);
            cursor = Excluded(id);
            if !parts.backlog.has_heads() && parts.backlog.awaits_load() {
                parts.workers.note_last_served(id);
            }
        }
        if resumed.is_some() {
            parts.backlog.request_dispatch();
        }
    }
    changed
}

/// The passing of time alone may let a task start.
pub(crate) fn review(parts: &mut Parts) {
    if parts.lifecycle.delays_start(parts.now()) {
        parts.effects.review_by(parts.lifecycle.next_start());
    } else if parts.lifecycle.spaces_starts() || parts.backlog.has_reservations() {
        parts.backlog.request_dispatch();
    }
}

/// Returns whether the worker has room left.
fn fill(parts: &mut Parts, id: WorkerId) -> bool {
    let mut reserved_for = None;
    while let worker = &parts.workers[id]
        && may_start_on(parts, worker)
    {
        let (choice, wider) = choose(parts, worker);
        reserved_for = wider;
        let Some(Choice { queue, seat, is_backfill }) = choice else { break };
        let lead = seat.world.as_ref().map_or(id, |world| world.members[0].worker);
        let Some(attempt) = assign(parts, lead, queue, seat, None) else { break };
        parts.start(lead, Attempt { is_backfill, ..attempt });
        if lead != id {
            parts.workers.index_if_open(lead);
        }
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

/// Whether the worker could run the task, were it empty, and for an MPI task its whole pilot.
pub(super) fn suits(parts: &Parts, worker: &Worker, waiting: &Waiting) -> bool {
    waiting.needs.allows(worker.site)
        && waiting.size().fits(worker.record.capacity)
        && waiting.lacked_room_on(worker.site, &worker.record.node).is_none()
        && has_time_for(parts, worker, waiting)
        && (!waiting.is_mpi() || mpi::pilot_holds(parts, worker, waiting))
}

fn has_time_for(parts: &Parts, worker: &Worker, Waiting { task, needs, .. }: &Waiting) -> bool {
    let Some(left) = worker.deadline.map(|deadline| deadline.since(parts.now())) else {
        return true;
    };
    // A pilot's margins must not bar a task from the very pilots that were ordered for it.
    let is_fresh = match needs.footprint.is_mpi() {
        true => mpi::crew(parts, worker).any(|fellow| fellow.is_fresh(parts.now())),
        false => worker.is_fresh(parts.now()),
    };
    match needs.time {
        _ if left < LAST_MOMENT => false,
        Some(time) => time <= left || (is_fresh && Some(time) <= worker.walltime),
        None => {
            let guess = parts.sites[worker.site].site.task_time.map(|time| time.0);
            is_fresh || guess.or(parts.backlog.mean_time(task.queue)) <= Some(left)
        }
    }
}

/// Each queue's first task that suits the worker, in order of position. Within the highest priority
/// those that want a GPU go first, since the worker's pilot was ordered for them.
pub(super) fn candidates<'a>(
    parts: &'a Parts,
    worker: &'a Worker,
) -> impl Iterator<Item = (QueueId, &'a Waiting)> {
    let (awaited, priority) =
        (parts.backlog.awaited_priority(), |it: &Waiting| it.task.position.priority);
    let heads = parts.backlog.heads();
    let heads = heads.take_while(move |(_, first)| awaited.is_none_or(|it| priority(first) <= it));
    let suited = heads.filter(|(_, first)| suits(parts, worker, first));
    let highest = match worker.record.capacity.gpus {
        0 => None,
        _ => suited.clone().next().map(|(_, first)| priority(first)),
    };
    let leads = move |first: &Waiting| first.size().gpus > 0 && Some(priority(first)) == highest;
    let for_gpus = highest.map(|_| suited.clone().filter(move |(_, first)| leads(first)));
    for_gpus.into_iter().flatten().chain(suited.filter(move |(_, first)| !leads(first)))
}

struct Choice {
    queue: QueueId,
    seat: Seat,
    is_backfill: bool,
}

/// The earliest task that can start, and the queue of an earlier, wider one for which the worker
/// keeps room. Only as many keep room as there are such tasks.
fn choose(parts: &Parts, worker: &Worker) -> (Option<Choice>, Option<(QueueId, Keeper)>) {
    let mut blocked: Option<(QueueId, Keeper, &Waiting)> = None;
    let (mut forecast, mut reserved_for) = (None, None);
    for (queue, first) in candidates(parts, worker) {
        let Some(seat) = seat_for(parts, worker, first, [Some(queue), blocked.map(|it| it.0)])
        else {
            let pilot = worker.record.pilot.filter(|_| first.is_mpi());
            let keeper = pilot.map_or(Keeper::Worker(worker.id()), Keeper::Pilot);
            let wide = || Some((queue, keeper, parts.backlog.first_unreserved(queue, keeper)?));
            blocked = blocked.or_else(wide);
            continue;
        };
        let earlier = blocked.filter(|(.., wide)| wide.task.position < first.task.position);
        let Some((wide_queue, keeper, wide)) = earlier else {
            return (Some(Choice { queue, seat, is_backfill: false }), reserved_for);
        };
        let forecast = forecast.get_or_insert_with(|| Forecast::new(parts, worker, wide));
        let is_backfill = forecast.ends_in_time(parts, first);
        let is_here =
            seat.world.iter().flat_map(|it| &it.members).all(|it| it.worker == worker.id());
        if is_backfill || (is_here && forecast.can_spare(seat.claim, wide)) {
            return (Some(Choice { queue, seat, is_backfill }), reserved_for);
        }
        reserved_for = Some((wide_queue, keeper));
    }
    (None, reserved_for)
}

/// Where the task could start now. An MPI task stays off workers that keep room for an earlier
/// one, unless that is of a queue which the caller has `weighed`, such as its own.
fn seat_for(
    parts: &Parts,
    worker: &Worker,
    waiting: &Waiting,
    weighed: [Option<QueueId>; 2],
) -> Option<Seat> {
    if !waiting.is_mpi() {
        return Some(Seat { claim: worker.room.claim_for(waiting)?, world: None });
    }
    let is_kept = |other: &Worker| {
        let kept = parts.backlog.reserved_on(other.id()).filter(|_| other.id() != worker.id());
        kept.is_some_and(|(queue, position)| {
            !weighed.contains(&Some(queue)) && position < waiting.task.position
        })
    };
    let is_usable = |other: &&Worker| {
        may_start_on(parts, other) && has_time_for(parts, other, waiting) && !is_kept(other)
    };
    Some(Seat::in_world(mpi::world(waiting, mpi::crew(parts, worker).filter(is_usable))?.into()))
}

/// Sends the queue's first task to the worker. The caller files the attempt as running or prefetched.
pub(super) fn assign(
    parts: &mut Parts,
    id: WorkerId,
    queue: QueueId,
    seat: Seat,
    patience: Option<Duration>,
) -> Option<Attempt> {
    let (mut waiting, now) = (parts.backlog.pop(queue)?, parts.now());
    parts.attempts.number(&mut waiting);
    let worker = &parts.workers[id];
    let (state, is_on_trial) = (&parts.sites[worker.site], worker.quarantine.is_some());
    let is_fresh = |member: &Member| parts.workers[member.worker].is_fresh(now);
    let has_whole_pilot = (worker.is_fresh(now) || seat.other_members().iter().any(is_fresh))
        && parts.sites.pilot(worker.record.pilot).is_none_or(|pilot| !pilot.was_unattended);
    let attempt = Attempt::new(waiting, seat, now, has_whole_pilot);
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
        layout: attempt.seat.layout(),
        timeout: task.requirements.timeout,
        memory_limit: task.requirements.memory_limit,
        patience,
        program: task.program.clone(),
    };
    parts.effects.send(id, ToWorker::Run(assignment));
    if task.program.files.is_some() && parts.workers[id].gets_copies(&state.site) {
        parts.effects.push(Action::ListInputs(Copying {
            site: state.id,
            worker: id,
            task: task.clone(),
        }));
    }
    Some(attempt)
}
