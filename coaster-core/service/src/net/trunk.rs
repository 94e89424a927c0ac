//! The upper end of a relay's link, which makes the workers behind it look like any others.

use std::pin::pin;

use coaster_engine::Event;
use coaster_protocol::relay::{ConnectionId, Down, Line, Outgoing, Up};
use coaster_protocol::threads::Outlet;
use coaster_protocol::{FromWorker, HEARTBEAT, ToWorker, WorkerId};
use rustc_hash::FxHashMap;
use tokio::time::timeout;

use super::inbox::Inbox;

/// `T` is what the link carries towards the relay.
pub(crate) struct Trunk<T> {
    inbox: Inbox,
    outlet: Outlet<Outgoing<T>>,
    /// From the relay's connections to ours.
    workers: FxHashMap<ConnectionId, (ConnectionId, WorkerId)>,
}

struct Strand<T: From<Down>>(ConnectionId, Outlet<Outgoing<T>>);

impl<T: From<Down> + Send + 'static> Trunk<T> {
    pub(crate) fn new(inbox: Inbox, outlet: Outlet<Outgoing<T>>) -> Trunk<T> {
        Trunk { inbox, outlet, workers: FxHashMap::default() }
    }

    pub(crate) async fn take(&mut self, message: Up) {
        let inbox = &self.inbox;
        match message {
            Up::Opened(theirs, hello) => {
                let (worker, line) = (hello.worker, Strand(theirs, self.outlet.clone()));
                self.workers.insert(theirs, (inbox.opened(hello, Box::new(line)).await, worker));
            }
            Up::Messages(theirs, messages) => {
                let Some(&(ours, worker)) = self.workers.get(&theirs) else { return };
                let mut passed = pin!(inbox.received(ours, worker, messages, inbox.turn().await));
                // While one worker's output waits for the disk, the others cannot be heard.
                while timeout(HEARTBEAT, &mut passed).await.is_err() {
                    for &(_, worker) in self.workers.values() {
                        inbox.tell(Event::Received(worker, FromWorker::Pong)).await;
                    }
                }
            }
            Up::Closed(theirs) => {
                if let Some((ours, worker)) = self.workers.remove(&theirs) {
                    inbox.closed(ours, worker).await;
                }
            }
            Up::Fetch { id, blob, offset } => {
                let outlet = self.outlet.clone();
                let answer = move |bytes| {
                    outlet.send((vec![Down::Piece { id, bytes }.into()], None));
                };
                inbox.read(blob, offset, Box::new(answer)).await;
            }
        }
    }

    pub(crate) async fn close(self) {
        for (id, worker) in self.workers.into_values() {
            self.inbox.closed(id, worker).await;
        }
    }
}

impl<T: From<Down> + Send> Line for Strand<T> {
    fn send(&self, messages: Vec<ToWorker>) {
        let addressed = messages.into_iter().map(|message| Down::Message(self.0, message).into());
        self.1.send((addressed.collect(), None));
    }
}

impl<T: From<Down>> Drop for Strand<T> {
    fn drop(&mut self) {
        self.1.send((vec![Down::Hangup(self.0).into()], None));
    }
}
