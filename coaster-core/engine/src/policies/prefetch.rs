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

/// While loads are held back, one is let through after so long without a result.
const LULL: Duration = Duration::from_millis(100);

/// A task is brief if a slot gets through so many within the horizon.
const BRIEF_TURNS: u32 = 8;

/// Follows a dispatch, so that no task waits on one worker while another could start it.
pub(crate) fn balance(parts: &mut Parts, changed: Vec<WorkerId>) {
    changed.into_iter().for_each(|id| top_up(parts, id));
    if !parts.workers.prefetching().is_empty() && !parts.backlog.awaits_load() {
        recall_for_idle_slots(parts);
    }
}

/// Only a crowd gets beyond [`MOST_IN_ALL`]. The links or the workers then set the pace, and more would
/// only fill the core's memory. So the backlog's windows are not refilled while results keep coming.
pub(crate) fn holds_loads_back(parts: &mut Parts) -> bool {
    let until = parts.workers.last_result().max(parts.backlog.last_load()) + LULL;
    let is_holding = parts.attempts.counts().prefetched > MOST_IN_ALL as u64 && parts.now() < until;
    if is_holding {
        parts.effects.review_by(until);
    }
    is_holding
}

/// Where the store cannot keep up with brief tasks, giving each worker a few would only multiply the
/// messages. So while it has plenty for all, each gets its whole share in one.
pub(crate) fn top_up_at_once(parts: &mut Parts, id: WorkerId) {
    let slots = || parts.sites.iter().map(|site| u64::from(site.slots)).sum::<u64>();
    let worker = &parts.workers[id];
    let is_plenty = |(queue, _)| parts.backlog.in_store(queue) > slots();
    if brief(parts, worker).is_some() && candidates(parts, worker).next().is_some_and(is_plenty) {
        top_up(parts, id);
    }
}

/// Tasks match the running ones in size, so that each end starts exactly one, and the caps on tasks
/// at once hold. Only brief ones may differ. The worker gives those back if one keeps cores idle.
fn top_up(parts: &mut Parts, id: WorkerId) {
    let (worker, holdings) = (&parts.workers[id], parts.attempts.on(id));
    let Some(size) = holdings.unfinished().next().map(Attempt::size) else { return };
    let wanted = depth(parts, worker).saturating_sub(worker.prefetched);
    let is_plain = |it: &Waiting| !it.is_mpi() && it.needs.footprint.gpu_part.is_none();
    let running = || holdings.running.values();
    if wanted == 0 || !running().all(|it| is_plain(&it.waiting)) {
        return;
    }
    let mut is_uniform =
        !worker.has_room() && !worker.has_mixed_prefetch && running().all(|it| it.size() == size);
    let is_young = |it: &Attempt| Some(parts.now().since(it.since)) <= horizon(parts, worker);
    let has_cap =
        parts.sites[worker.site].site.max_tasks.is_some() || parts.sites.max_running().is_some();
    let brief = brief(parts, worker).filter(|_| !has_cap && running().all(is_young));
    let patience = worker.round_trip().map(|round_trip| round_trip + LINGER);
    for _ in 0..wanted {
        let Some((queue, first)) = candidates(parts, &parts.workers[id]).next() else { break };
        is_uniform &= first.size() == size;
        let time = || parts.backlog.mean_time(first.task.queue);
        let is_brief = || brief.zip(time()).is_some_and(|(brief, time)| time <= brief);
        // Nobody would know whether one that runs once had started, if its worker were lost.
        let may_go = is_plain(first) && !first.runs_alone() && !first.task.requirements.runs_once;
        if !may_go || !(is_uniform || is_brief()) || !may_risk_another(parts) {
            break;
        }
        let seat = Seat { claim: Claim::of(first.size()), world: None };
        let patience = patience.filter(|_| !is_uniform);
        let Some(attempt) = assign(parts, id, queue, seat, patience) else { break };
        parts.prefetch(id, attempt, !is_uniform);
    }
}

/// How long a refill is on its way, and as long again.
fn horizon(parts: &Parts, worker: &Worker) -> Option<Duration> {
    let mut running = parts.attempts.on(worker.id()).running.values();
    // Inputs take a further trip, and may queue.
    let has_files = running.next().is_some_and(|it| it.waiting.task.program.files.is_some());
    Some(if has_files { 4 } else { 2 } * (worker.round_trip()? + LINGER))
}

/// The time up to which a task is brief on this worker, if its tasks have been.
fn brief(parts: &Parts, worker: &Worker) -> Option<Duration> {
    let pace = worker.pace?;
    Some(horizon(parts, worker)? / BRIEF_TURNS).filter(|&brief| pace <= brief)
}

/// Whether one more task ahead could not overshoot the limit on failures.
fn may_risk_another(parts: &Parts) -> bool {
    let counts = parts.attempts.counts();
    let at_risk = parts.lifecycle.failures() + counts.running + counts.prefetched;
    parts.lifecycle.failure_limit().is_none_or(|limit| at_risk < limit)
}

/// How many tasks the worker gets through while a refill is on its way.
fn depth(parts: &Parts, worker: &Worker) -> usize {
    let (Some(pace), Some(horizon)) = (worker.pace, horizon(parts, worker)) else { return 0 };
    let running = &parts.attempts.on(worker.id()).running;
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
        let is_mixed = parts.workers[id].has_mixed_prefetch;
        if !is_mixed && !kinds.iter().any(|other| size.fits(other.free())) {
            continue;
        }
        let has_taker = |Attempt { waiting, .. }: &&Attempt| {
            let would_take = |other: &Worker| {
                waiting.size().fits(other.free())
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
