//! Every count and index worked out afresh, and compared with what the parts keep.

use rustc_hash::FxHashMap;

use super::{Parts, Room, Worker};

pub(super) type Check<T = ()> = Result<T, String>;

macro_rules! require {
    ($holds:expr, $($what:tt)+) => {
        if !$holds {
            return Err(format!($($what)+));
        }
    };
}
pub(super) use require;

impl Parts {
    pub(crate) fn check_invariants(&self) -> Check {
        let is_worker = |id| self.workers.get(id).is_some();
        self.effects.check()?;
        self.lifecycle.check(is_worker)?;
        self.backlog.check(is_worker)?;
        self.workers.check(self.lifecycle.is_recovering())?;
        let sent = self.attempts.check()?;
        let twice =
            self.backlog.loaded_tasks().map(|waiting| waiting.task.id).find(|id| sent.contains(id));
        require!(twice.is_none(), "task {twice:?} is both in the backlog and on a worker");

        let empty = |worker: &Worker| (worker.id(), Room::empty(worker.record.capacity));
        let mut rooms = FxHashMap::from_iter(self.workers.iter().map(empty));
        for worker in self.workers.iter() {
            let running = self.attempts.on(worker.id()).running.values();
            for (id, claim) in running.flat_map(|attempt| attempt.claims(worker.id())) {
                rooms.entry(id).and_modify(|room| room.occupy(claim));
            }
        }
        let mut loads = Vec::with_capacity(self.workers.len());
        for worker in self.workers.iter() {
            let (id, holdings) = (worker.id(), self.attempts.on(worker.id()));
            require!(
                rooms[&id] == worker.room,
                "worker {id} has {:?}, not {:?}",
                rooms[&id],
                worker.room
            );
            require!(
                worker.guests.is_empty() || worker.prefetched == 0,
                "worker {id} would start a task in another's ranks' room"
            );
            require!(
                holdings.prefetched.len() == worker.prefetched,
                "worker {id} miscounts its prefetch"
            );
            loads.push((worker, holdings.running.len() as u32, holdings.delivering.len() as u32));
        }
        self.sites.check(&loads)
    }
}
