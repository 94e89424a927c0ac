//! A worker that has joined: what it says, its silence, and its going.

use coaster_protocol::{FromWorker, Report, ToWorker, WorkerId};

use super::mpi::end_guests;
use super::prefetch::recall_all;
use super::progress::blame_for_no_task;
use super::results::{take_back, try_again};
use super::retry::{finished, interrupted, undelivered};
use crate::model::{Action, EndedAttempt, Problem, Record, count};
use crate::parts::{Attempt, Parts, Presence, Stage, Worker};

const UNHEARD: &str = "its worker was lost, and may have started it";

pub(crate) fn received(parts: &mut Parts, id: WorkerId, message: FromWorker) {
    if !parts.workers.hear(id, parts.effects.now()) {
        return;
    }
    match message {
        FromWorker::Report(report) => {
            parts.workers.note_report(id, &report);
            match report {
                Report::Finished(attempt, outcome) => finished(parts, id, attempt, outcome),
                Report::Output(chunk) if parts.attempts.on(id).find(chunk.attempt).is_some() => {
                    parts.effects.record(Record::Output(id, chunk));
                }
                // A repeat.
                Report::Output(_) => {}
            }
        }
        FromWorker::Returned(tasks) => {
            parts.workers.count_recall(id, -1);
            take_back(parts, id, tasks);
        }
        FromWorker::Transfer(_) | FromWorker::Vitals(_) => {}
        FromWorker::Pong => parts.workers.note_pong(id, parts.effects.now()),
        FromWorker::Leaving => {
            let worker = &parts.workers[id];
            let is_signalled =
                worker.presence == Presence::Staying && !worker.is_at_deadline(parts.now());
            parts.workers.set_presence(id, Presence::Leaving);
            if is_signalled {
                doom_pilot_of(parts, id);
            }
        }
    }
}

/// A signal has ended the worker, and what sent it will end its fellows, perhaps unannounced.
fn doom_pilot_of(parts: &mut Parts, id: WorkerId) {
    let Worker { record, site, is_doomed, room, .. } = &parts.workers[id];
    if let Some(pilot) = record.pilot.filter(|_| !is_doomed && !room.is_empty()) {
        let may_be_evicted = parts.sites[*site].site.customs.restarts_jobs;
        let how = if may_be_evicted { "evicted or stopped" } else { "cancelled" };
        let text = format!(
            "pilot {pilot} was {how} before its time, by the scheduler, by you or by one of \
             its tasks, which run again"
        );
        parts.sites[*site].warn(text, &mut parts.effects);
    }
    parts.sites.await_reason(record.pilot, parts.effects.now());
    for id in parts.sites.pilot(record.pilot).map_or([id].into(), |pilot| pilot.workers.clone()) {
        parts.workers.doom(id);
        recall_all(parts, id);
    }
}

pub(crate) fn disconnected(parts: &mut Parts, id: WorkerId) {
    let Some(worker) = parts.workers.get(id) else { return };
    parts.lifecycle.take_hello(id);
    let is_over = !worker.is_staying() || worker.deadline.is_some_and(|end| parts.now() >= end);
    if is_over && parts.sites[worker.site].link_down.is_none() {
        return remove(parts, id);
    }
    parts.sites.note_broken_link(worker.record.pilot, true);
    parts.sites.ask_about_halt(worker.site, parts.effects.now());
    parts.workers.disconnect(id, parts.effects.now());
    parts.effects.review_soon();
}

pub(super) fn dismiss(parts: &mut Parts, id: WorkerId) {
    match parts.workers.get(id) {
        Some(worker) if !worker.is_connected() => remove(parts, id),
        Some(Worker { presence: Presence::Staying, .. }) => {
            parts.workers.set_presence(id, Presence::Dismissed);
            parts.effects.send(id, ToWorker::Dismiss);
        }
        _ => {}
    }
}

pub(crate) fn heartbeat(parts: &mut Parts) {
    let is_out_of_reach = |site| parts.sites[site].link_down.is_some();
    let (is_awaited, is_dry) = (|id| parts.lifecycle.awaits(id), parts.backlog.awaits_load());
    let pulse = parts.workers.beat(is_out_of_reach, is_awaited, is_dry, &mut parts.effects);
    // Tasks held behind a long one should count as demand again.
    pulse.stalled.into_iter().for_each(|id| recall_all(parts, id));
    for id in pulse.lost {
        parts.effects.push(Action::Hangup(id));
        remove(parts, id);
    }
}

/// Forgets a worker, and queues whatever it still held.
pub(super) fn remove(parts: &mut Parts, id: WorkerId) {
    let Some(worker) = parts.workers.get(id) else { return };
    let (site, node, was_staying) = (worker.site, worker.record.node.clone(), worker.is_staying());
    let prefetched = Vec::from_iter(parts.attempts.on(id).prefetched.iter().map(Attempt::task));
    if worker.presence == Presence::Leaving {
        take_back(parts, id, prefetched);
    } else {
        for task in prefetched.into_iter().rev() {
            let Some(attempt) = parts.release(id, task) else { continue };
            try_again(parts, id, attempt, UNHEARD.to_owned(), None);
        }
    }
    let running = parts.attempts.on(id).tasks_where(|_| true);
    if stop_awaiting(parts, id) {
        parts.effects.push(Action::Hangup(id));
        for attempt in parts.attempts.unaccounted_on(id) {
            let ended =
                EndedAttempt { id: attempt, worker: id, error: UNHEARD.to_owned(), outcome: None };
            parts.effects.record(Record::Attempt(ended));
        }
        if parts.lifecycle.is_running() {
            let text = format!("the worker on {node} has gone, so its tasks run again");
            parts.sites[site].warn(text, &mut parts.effects);
        }
    } else if was_staying {
        let tasks = count((running.len() + parts.workers[id].guests.len()) as u64, "running task");
        parts.sites[site]
            .warn(format_args!("lost the worker on {node}, with {tasks}"), &mut parts.effects);
    }
    end_guests(parts, id);
    running.into_iter().for_each(|task| interrupted(parts, id, task, None));
    for task in Vec::from_iter(parts.attempts.on(id).delivering.keys().copied()) {
        undelivered(parts, id, task);
    }
    let Some(mut record) = parts.remove_worker(id) else { return };
    record.left = Some(parts.now());
    parts.sites.node_has_left(&record);
    if let Some(pilot) = parts.sites.pilot(record.pilot)
        && pilot.workers.is_empty()
        && pilot.stage == Stage::Working
    {
        let (pilot, why) =
            (pilot.record.id, Problem::new(format!("its worker on {node} ended first")));
        blame_for_no_task(parts, pilot, why.remedy("see its log, in the run's pilots folder"));
        parts.sites.release_pilot(pilot, &mut parts.effects);
    }
    parts.effects.record(Record::Worker(record));
    parts.effects.review_soon();
}

/// Returns whether the worker was awaited. With the last one, the run goes on.
pub(super) fn stop_awaiting(parts: &mut Parts, id: WorkerId) -> bool {
    let was_awaited = parts.lifecycle.stop_awaiting(id);
    if was_awaited && !parts.lifecycle.is_recovering() {
        for id in parts.workers.ids_where(|_| true) {
            parts.workers.request_dispatch(id);
        }
        parts.sites.forgive_idleness(parts.effects.now());
        parts.effects.review_soon();
    }
    was_awaited
}
