//! A worker whose tasks are short beside the round trip holds some ahead, until a slot idles
//! elsewhere.

use std::time::Duration;

use coaster_protocol::{LINGER, TaskId, ToWorker, WorkerId};

use super::placement::{LAST_MOMENT, assign, candidates, may_start_on, suits};
use crate::parts::{Attempt, AttemptState, Claim, Parts, Seat, Waiting, Worker};

/// Shared among the workers. Each may still have enough to make a message worth its cost.
const MOST_IN_ALL: usize = 32_768;
const MOST_PER_WORKER: usize = 1024;
const SMALLEST_SHARE: usize = 40;

/// Follows a dispatch, so that no task waits on one worker while another could start it.
pub(crate) fn balance(parts: &mut Parts, changed: Vec<WorkerId>) {
    changed.into_iter().for_each(|id| top_up(parts, id));
    if !parts.workers.prefetching().is_empty() && !parts.backlog.awaits_load() {
        recall_for_idle_slots(parts);
    }
}

/// The tasks match the running ones in size, so that each end starts exactly one, and the caps on
/// tasks at once hold.
fn top_up(parts: &mut Parts, id: WorkerId) {
    let (worker, holdings) = (&parts.workers[id], parts.attempts.on(id));
    let Some(size) = holdings.unfinished().next().map(Attempt::size) else { return };
    let wanted = depth(parts, worker).saturating_sub(worker.prefetched);
    let is_plain = |it: &Waiting| !it.is_mpi() && it.needs.footprint.gpu_part.is_none();
    let is_unlike = |it: &Attempt| it.size() != size || !is_plain(&it.waiting);
    if wanted == 0 || worker.has_room() || holdings.running.values().any(is_unlike) {
        return;
    }
    for _ in 0..wanted {
        let next = candidates(parts, &parts.workers[id]).next();
        // Nobody would know whether it had started, if its worker were lost.
        let next = next.filter(|(_, first)| !first.task.requirements.runs_once);
        let next = next
            .filter(|(_, first)| first.size() == size && is_plain(first) && !first.runs_alone());
        let Some((queue, _)) = next.filter(|_| may_risk_another(parts)) else { break };
        let seat = Seat { claim: Claim::of(size), world: None };
        let Some(attempt) = assign(parts, id, queue, seat) else { break };
        parts.prefetch(id, attempt);
    }
}

/// Whether one more task ahead could not overshoot the limit on failures.
fn may_risk_another(parts: &Parts) -> bool {
    let counts = parts.attempts.counts();
    let at_risk = parts.lifecycle.failures() + counts.running + counts.prefetched;
    parts.lifecycle.failure_limit().is_none_or(|limit| at_risk < limit)
}

/// How many tasks the worker gets through while a refill is on its way.
fn depth(parts: &Parts, worker: &Worker) -> usize {
    let (Some(pace), Some(round_trip)) = (worker.pace, worker.round_trip()) else { return 0 };
    let running = &parts.attempts.on(worker.id()).running;
    // Inputs take a further trip, and may queue.
    let has_files =
        running.values().next().is_some_and(|it| it.waiting.task.program.files.is_some());
    let horizon = if has_files { 4 } else { 2 } * (round_trip + LINGER);
    let is_ending = worker.deadline.is_some_and(|end| end <= parts.now() + horizon + LAST_MOMENT);
    let may_start = parts.lifecycle.starts_tasks() && !parts.lifecycle.spaces_starts();
    if !may_start
        || !worker.is_trusted()
        || worker.recalls > 0
        || !worker.guests.is_empty()
        || is_ending
    {
        return 0;
    }
    let turns = horizon.div_duration_f64(pace.max(Duration::from_micros(1)));
    let share = (MOST_IN_ALL / parts.workers.len()).clamp(SMALLEST_SHARE, MOST_PER_WORKER);
    if turns < 0.05 { 0 } else { ((turns * running.len() as f64).ceil() as usize).min(share) }
}

/// Tasks that were sent ahead give way to one that has become ready since.
pub(crate) fn recall_for_higher_priority(parts: &mut Parts) {
    let priority = |waiting: &Waiting| waiting.task.position.priority;
    let Some(first) = parts.backlog.firsts().next() else { return };
    let gives_way = |&id: &WorkerId| {
        let (worker, last) = (&parts.workers[id], parts.attempts.on(id).prefetched.back());
        last.is_some_and(|last| priority(&last.waiting) > priority(first))
            && worker.recalls == 0
            && suits(parts, worker, first)
    };
    for id in Vec::from_iter(parts.workers.prefetching().iter().copied().filter(gives_way)) {
        recall_all(parts, id);
    }
}

pub(super) fn recall_all(parts: &mut Parts, id: WorkerId) {
    recall(parts, id, parts.attempts.on(id).prefetched.iter().map(Attempt::task).collect());
}

/// Those too that count as running, but may still wait for their files.
pub(super) fn recall_unstarted(parts: &mut Parts, id: WorkerId) {
    let may_wait = |attempt: &Attempt| {
        matches!(attempt.state, AttemptState::Prefetched { .. })
            || attempt.waiting.task.program.files.is_some()
    };
    recall(parts, id, parts.attempts.on(id).tasks_where(may_wait));
}

fn recall(parts: &mut Parts, id: WorkerId, tasks: Vec<TaskId>) {
    if !tasks.is_empty() {
        parts.attempts.mark_recalled(id, &tasks);
        parts.workers.count_recall(id, 1);
        parts.effects.send(id, ToWorker::Recall(tasks));
    }
}

/// Asks every worker for the later half of what idle ones could run, and at least for enough to
/// fill all slots that have nothing ahead. What is not needed goes out again when it is back.
fn recall_for_idle_slots(parts: &mut Parts) {
    let idle = || parts.workers.open().filter(|worker| may_start_on(parts, worker)).take(256);
    let kept_for = |worker: &Worker| Some(parts.backlog.reserved_on(worker.id())?.1);
    // Idle workers are much alike, so one speaks for each kind.
    let kind = |worker: &Worker| (worker.site, worker.free(), kept_for(worker));
    let mut kinds: Vec<&Worker> = Vec::new();
    let mut slots = parts.attempts.counts().running as usize;
    for worker in idle() {
        slots += worker.free().slots as usize;
        match kinds.iter_mut().find(|other| kind(other) == kind(worker)) {
            Some(other) if other.deadline < worker.deadline => *other = worker,
            Some(_) => {}
            None => kinds.push(worker),
        }
    }
    if kinds.is_empty() {
        return;
    }
    let prefetching = parts.workers.prefetching().iter().map(|&id| (id, parts.attempts.on(id)));
    slots -= prefetching.clone().map(|(_, holdings)| holdings.running.len()).sum::<usize>();
    let mut recalls = Vec::new();
    for (id, holdings) in prefetching {
        let size = holdings.prefetched[0].size();
        if !kinds.iter().any(|other| size.fits(other.free())) {
            continue;
        }
        let has_taker = |Attempt { waiting, .. }: &&Attempt| {
            let would_take = |other: &Worker| {
                size.fits(other.free())
                    && suits(parts, other, waiting)
                    && kept_for(other).is_none_or(|wider| waiting.task.position < wider)
            };
            // To a task that shuns some nodes, no worker speaks for another.
            match waiting.has_lacked_room() {
                true => idle().any(would_take),
                false => kinds.iter().copied().any(would_take),
            }
        };
        let (asked, wanted): (Vec<&Attempt>, Vec<&Attempt>) =
            (holdings.prefetched.iter()).filter(has_taker).partition(|attempt| {
                matches!(attempt.state, AttemptState::Prefetched { is_recalled: true })
            });
        // Halving again and again would empty the worker before its answer is here.
        let count = if asked.is_empty() {
            slots.max(wanted.len() / 2)
        } else {
            slots.saturating_sub(asked.len())
        };
        let later = &wanted[wanted.len().saturating_sub(count)..];
        recalls.push((id, later.iter().map(|attempt| attempt.task()).collect()));
    }
    recalls.into_iter().for_each(|(id, tasks)| recall(parts, id, tasks));
}
