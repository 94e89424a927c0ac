//! A task whose outputs are on their way back. Its slot is free for the next, but it has no result
//! yet, and its worker is not told to forget it.

use std::path::PathBuf;

use coaster_protocol::files::as_path;
use coaster_protocol::{Outcome, TaskId, Trouble, WorkerId};

use super::mishaps::MAX_LOSSES;
use super::workers::Held;
use super::{Action, Copying, Engine, Record, State, Task};

pub(super) struct Delivery {
    held: Held,
    outcome: Outcome,
    /// The number of the report that announced it.
    pub(super) report: u64,
}

impl Task {
    /// Where its declared files are on this host.
    pub fn directory(&self) -> PathBuf {
        let mut directory = as_path(&self.context.directory).to_owned();
        directory.extend(self.program.cwd.iter().map(|cwd| as_path(cwd)));
        directory
    }
}

impl Engine {
    pub(super) fn deliver(&mut self, id: WorkerId, held: Held, mut outcome: Outcome) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        let (task, outputs) = (held.waiting.task.clone(), std::mem::take(&mut outcome.outputs));
        worker.deliveries.insert(task.id, Delivery { held, outcome, report: worker.reports });
        self.out.push(Action::Deliver(Copying { site: worker.site, worker: id, task }, outputs));
        self.count_delivery(id, 1);
    }

    pub(super) fn delivered(&mut self, id: WorkerId, task: TaskId, result: Result<(), String>) {
        let found = self.workers.get_mut(&id).and_then(|worker| worker.deliveries.remove(&task));
        let Some(Delivery { held, outcome, .. }) = found else { return };
        self.count_delivery(id, -1);
        self.stirred.push(id);
        let trouble = result.err().map(|why| Trouble::Other(format!("output {why}")));
        self.conclude(id, held, Outcome { trouble, ..outcome });
    }

    /// The worker has gone with the outputs. No retry is spent, but they may never fit into a pilot.
    pub(super) fn abandon_deliveries(&mut self, id: WorkerId) {
        while let Some((task, Delivery { mut held, outcome, .. })) =
            self.workers.get_mut(&id).and_then(|worker| worker.deliveries.pop_first())
        {
            self.count_delivery(id, -1);
            let history = &mut held.waiting.task.history;
            history.losses += u32::from(self.is_running());
            if history.losses >= MAX_LOSSES {
                let error = format!(
                    "{MAX_LOSSES} workers ended under it, the last before its outputs were back; raise pilot_time"
                );
                self.settle(
                    task,
                    State::Failed,
                    Some(error),
                    history.attempts,
                    Some((id, outcome)),
                );
            } else {
                self.out.record(Record::Requeued(task, *history));
                self.requeue(held);
            }
        }
    }

    /// A pilot is not idle while it delivers.
    fn count_delivery(&mut self, id: WorkerId, change: i32) {
        self.deliveries = self.deliveries.saturating_add_signed(change.into());
        if let Some(pilot) =
            self.workers[&id].record.pilot.and_then(|pilot| self.pilots.get_mut(&pilot))
        {
            (pilot.running, pilot.last_busy) =
                (pilot.running.saturating_add_signed(change), self.now);
        }
    }
}
