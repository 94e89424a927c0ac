//! Room that is kept for a wide task, and what may use it meanwhile: a task that should end before
//! the wide one can start, or one that leaves it enough.

use coaster_protocol::WorkerId;
use rustc_hash::FxHashMap;

use super::mpi::{crew, spread, wanted, worth};
use crate::model::Time;
use crate::parts::{Attempt, Claim, Parts, Room, Waiting, Worker};

/// A task that says nothing of its time is taken to go on for this share of what it has run. So a
/// wrong guess adds little to the wait that it has caused anyway.
const SHARE_TO_COME: u32 = 10;

/// When a wide task could start, and what it would then need of one worker.
pub(super) struct Forecast {
    start: Time,
    room: Room,
    places: u32,
}

impl Forecast {
    /// Lets attempts end in their expected order until the task fits. Backfill counts as gone, or
    /// tasks that outrun their `time` could put the start off for ever.
    pub(super) fn new(parts: &Parts, worker: &Worker, wide: &Waiting) -> Forecast {
        let workers = if wide.is_mpi() { crew(parts, worker).collect() } else { vec![worker] };
        let mut rooms: FxHashMap<WorkerId, Room> =
            workers.iter().map(|worker| (worker.id(), worker.room.clone())).collect();
        let mut attempts: Vec<(WorkerId, &Attempt)> = Vec::new();
        for worker in &workers {
            attempts.extend(
                parts.attempts.on(worker.id()).running.values().map(|it| (worker.id(), it)),
            );
            let guests = worker.guests.iter().filter(|_| !wide.is_mpi());
            attempts.extend(
                guests.map(|(lead, task)| (*lead, &parts.attempts.on(*lead).running[task])),
            );
        }
        let due = |attempt: &Attempt| Some(attempt.since + attempt.waiting.needs.time?);
        attempts.sort_unstable_by_key(|(_, it)| {
            (!it.is_backfill, due(it).is_none(), due(it), it.since, it.task())
        });

        let worth = |room: &Room| worth(wide, room.places_for(wide));
        let (mut found, now) = (rooms.values().map(worth).sum::<u32>(), parts.now());
        let mut start = now;
        for (lead, attempt) in attempts {
            if !attempt.is_backfill {
                if found >= wanted(wide) {
                    break;
                }
                let guess = || now + now.since(attempt.since) / SHARE_TO_COME;
                start = start.max(due(attempt).unwrap_or_else(guess));
            }
            for (id, claim) in attempt.claims(lead) {
                let Some(room) = rooms.get_mut(&id) else { continue };
                found -= worth(room);
                room.vacate(claim);
                found += worth(room);
            }
        }
        let offers =
            workers.iter().map(|worker| (worker.id(), rooms[&worker.id()].places_for(wide)));
        // While nodes have yet to join, nothing is spare.
        let places = spread(wide, offers.collect()).map_or(u32::MAX, |shares| {
            shares.iter().find(|(id, _)| *id == worker.id()).map_or(0, |share| share.1)
        });
        let room = rooms.remove(&worker.id()).unwrap_or_else(|| worker.room.clone());
        Forecast { start, room, places }
    }

    pub(super) fn ends_in_time(&self, parts: &Parts, waiting: &Waiting) -> bool {
        let observed = parts.backlog.mean_time(waiting.task.queue).unwrap_or_default();
        waiting.needs.time.is_some_and(|time| parts.now() + time.max(observed) <= self.start)
    }

    /// Whether the wide task would still fit if this were taken for good.
    pub(super) fn can_spare(&self, claim: Claim, wide: &Waiting) -> bool {
        let mut room = self.room.clone();
        room.occupy(claim);
        room.places_for(wide) >= self.places
    }
}
