//! Questions to workers about their running tasks. The engine has no part in them.

use coaster_protocol::{Vitals, WorkerId};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

/// Who waits for each worker's answers, in the order of their questions.
#[derive(Default)]
pub(super) struct Examinations(FxHashMap<WorkerId, Vec<oneshot::Sender<Vec<Vitals>>>>);

impl Examinations {
    pub(super) fn begin(&mut self, worker: WorkerId, asker: oneshot::Sender<Vec<Vitals>>) {
        self.0.retain(|_, askers| {
            askers.retain(|asker| !asker.is_closed());
            !askers.is_empty()
        });
        self.0.entry(worker).or_default().push(asker);
    }

    pub(super) fn answer(&mut self, worker: WorkerId, vitals: Vec<Vitals>) {
        if let Some(askers) = self.0.get_mut(&worker).filter(|askers| !askers.is_empty()) {
            let _ = askers.remove(0).send(vitals);
        }
    }
}
