//! The loop's end of workers' links, which gathers their messages into batches.

use coaster_engine::{Event, Gathering};
use coaster_protocol::relay::{ConnectionId, Line};
use coaster_protocol::{Hello, Route, ToWorker, WorkerId};
use rustc_hash::FxHashMap;

use super::directory::Directory;

/// It saves growing a batch of tasks step by step.
const USUAL_BATCH: usize = 32;

struct Connection {
    id: ConnectionId,
    line: Box<dyn Line>,
    unsent: Vec<ToWorker>,
    has_relay: bool,
}

#[derive(Default)]
pub(crate) struct Connections {
    by_worker: FxHashMap<WorkerId, Connection>,
    with_unsent: Vec<WorkerId>,
    directory: Directory,
}

impl Connections {
    /// Absent if the worker is sent to a relay.
    pub(crate) fn opened(
        &mut self,
        id: ConnectionId,
        hello: Hello,
        line: Box<dyn Line>,
        gathering: Option<Gathering>,
    ) -> Option<Event> {
        let line = self.directory.receive(&hello, line, gathering)?;
        let has_relay = matches!(hello.route, Route::Hosting(_));
        self.by_worker.insert(hello.worker, Connection { id, line, unsent: Vec::new(), has_relay });
        Some(Event::Connected(hello))
    }

    pub(crate) fn is_current(&self, id: ConnectionId, worker: WorkerId) -> bool {
        self.by_worker.get(&worker).is_some_and(|current| current.id == id)
    }

    pub(crate) fn closed(&mut self, id: ConnectionId, worker: WorkerId) -> Option<Event> {
        self.is_current(id, worker).then(|| {
            self.hang_up(worker);
            Event::Disconnected(worker)
        })
    }

    pub(crate) fn send(&mut self, worker: WorkerId, message: ToWorker) {
        if let Some(Connection { unsent, .. }) = self.by_worker.get_mut(&worker) {
            if unsent.is_empty() {
                self.with_unsent.push(worker);
            } else if unsent.len() == unsent.capacity() {
                unsent.reserve(USUAL_BATCH);
            }
            unsent.push(message);
        }
    }

    pub(crate) fn hang_up(&mut self, worker: WorkerId) {
        if let Some(Connection { line, unsent, has_relay, .. }) = self.by_worker.remove(&worker) {
            line.send(unsent);
            if has_relay {
                self.directory.forget(worker);
            }
        }
    }

    pub(crate) fn flush(&mut self) {
        for worker in self.with_unsent.drain(..) {
            if let Some(connection) = self.by_worker.get_mut(&worker) {
                connection.line.send(std::mem::take(&mut connection.unsent));
            }
        }
        self.directory.give_up_on_the_late();
    }
}
