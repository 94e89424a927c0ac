//! The listening end of workers' links, which carries their messages in batches.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use coaster_engine::Event;
use coaster_protocol::link::{self, Link};
use coaster_protocol::{FromWorker, Hello, Report, SILENCE, ToWorker, WorkerId};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{sleep, timeout};

/// A worker may be on its second connection before the first is seen to have broken.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConnectionId(u64);

impl ConnectionId {
    pub fn next() -> ConnectionId {
        static LAST: AtomicU64 = AtomicU64::new(0);
        ConnectionId(LAST.fetch_add(1, Ordering::Relaxed))
    }
}

/// Bytes of output that may be received and not yet passed on. Beyond it, workers are made to wait.
#[derive(Clone)]
pub(crate) struct Budget(Arc<Semaphore>, u32);

impl Budget {
    pub fn new(bytes: u32) -> Budget {
        Budget(Arc::new(Semaphore::new(bytes as usize)), bytes)
    }

    pub async fn admit(&self, messages: &[FromWorker]) -> Option<OwnedSemaphorePermit> {
        let sizes = messages.iter().map(|message| match message {
            FromWorker::Report(Report::Output(chunk)) => chunk.bytes.len(),
            _ => 0,
        });
        match sizes.sum::<usize>().min(self.1 as usize) {
            0 => None,
            bytes => self.0.clone().acquire_many_owned(bytes as u32).await.ok(),
        }
    }
}

/// What a core or a relay does with its callers.
pub struct Reception {
    pub(crate) budget: Budget,
    pub(crate) traffic: Box<dyn Fn(Traffic)>,
    pub(crate) client: Box<dyn Fn(Link)>,
}

pub enum Traffic {
    Opened(ConnectionId, Box<Hello>, mpsc::UnboundedSender<Vec<u8>>),
    Messages(ConnectionId, WorkerId, Vec<FromWorker>, Option<OwnedSemaphorePermit>),
    Closed(ConnectionId, WorkerId),
}

struct Connection {
    id: ConnectionId,
    writer: mpsc::UnboundedSender<Vec<u8>>,
    unsent: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Connections {
    by_worker: FxHashMap<WorkerId, Connection>,
    with_unsent: Vec<WorkerId>,
}

impl Connections {
    /// Turns traffic into events. The permit, if any, is to be dropped once its output is written.
    pub fn take(
        &mut self,
        traffic: Traffic,
        mut handle: impl FnMut(Event),
    ) -> Option<OwnedSemaphorePermit> {
        let is_current =
            |id, worker| self.by_worker.get(&worker).is_some_and(|current| current.id == id);
        match traffic {
            Traffic::Opened(id, hello, writer) => {
                self.by_worker.insert(hello.worker, Connection { id, writer, unsent: Vec::new() });
                handle(Event::Connected(*hello));
            }
            Traffic::Messages(id, worker, messages, permit) if is_current(id, worker) => {
                messages.into_iter().for_each(|message| handle(Event::Received(worker, message)));
                return permit;
            }
            Traffic::Closed(id, worker) if is_current(id, worker) => {
                self.by_worker.remove(&worker);
                handle(Event::Disconnected(worker));
            }
            Traffic::Messages(..) | Traffic::Closed(..) => {}
        }
        None
    }

    pub fn send(&mut self, worker: WorkerId, message: &ToWorker) {
        if let Some(connection) = self.by_worker.get_mut(&worker) {
            if connection.unsent.is_empty() {
                self.with_unsent.push(worker);
            }
            link::encode(message, &mut connection.unsent);
        }
    }

    pub fn hang_up(&mut self, worker: WorkerId) {
        if let Some(Connection { writer, unsent, .. }) = self.by_worker.remove(&worker) {
            let _ = writer.send(unsent);
        }
    }

    pub fn flush(&mut self) {
        for worker in self.with_unsent.drain(..) {
            if let Some(connection) = self.by_worker.get_mut(&worker) {
                let _ = connection.writer.send(std::mem::take(&mut connection.unsent));
            }
        }
    }
}

pub async fn serve_worker(hello: Hello, link: Link, reception: Rc<Reception>) {
    let Link { mut reader, mut writer } = link;
    let (sender, mut outgoing) = mpsc::unbounded_channel::<Vec<u8>>();
    let (id, worker) = (ConnectionId::next(), hello.worker);
    (reception.traffic)(Traffic::Opened(id, Box::new(hello), sender));
    let read = async {
        loop {
            let messages = reader.receive_batch().await?;
            let permit = reception.budget.admit(&messages).await;
            (reception.traffic)(Traffic::Messages(id, worker, messages, permit));
        }
    };
    let write = async {
        while let Some(frames) = outgoing.recv().await {
            timeout(SILENCE, link::write(&mut writer, &frames)).await??;
        }
        // Closing on unread data would reset the connection, and lose our last words.
        timeout(SILENCE, writer.shutdown()).await??;
        sleep(Duration::from_secs(2)).await;
        Ok(())
    };
    let _: io::Result<()> = tokio::select! {
        ended = read => ended,
        ended = write => ended,
    };
    (reception.traffic)(Traffic::Closed(id, worker));
}
