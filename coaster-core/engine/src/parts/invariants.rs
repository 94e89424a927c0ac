//! Every count and index worked out afresh, and compared with what the parts keep.

use coaster_protocol::Size;

use super::Parts;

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

        let mut loads = Vec::with_capacity(self.workers.len());
        for worker in self.workers.iter() {
            let (id, holdings) = (worker.id(), self.attempts.on(worker.id()));
            let used =
                holdings.running.values().fold(Size::default(), |sum, it| sum.plus(it.size()));
            require!(used == worker.used, "worker {id} uses {used:?}, not {:?}", worker.used);
            require!(
                holdings.prefetched.len() == worker.prefetched,
                "worker {id} miscounts its prefetch"
            );
            loads.push((worker, holdings.running.len() as u32, holdings.delivering.len() as u32));
        }
        self.sites.check(&loads)
    }
}
