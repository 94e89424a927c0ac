//! The listening end of workers' links, which carries their messages in batches.

use std::io;
use std::time::Duration;

use coaster_engine::Event;
use coaster_protocol::link::{self, Link};
use coaster_protocol::{Hello, SILENCE, ToWorker, WorkerId};
use rustc_hash::FxHashMap;
use tokio::io::AsyncWriteExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{sleep, timeout};

use super::inbox::{ConnectionId, Inbox, Traffic};
use super::queues::Outlet;

/// Bytes. It saves growing the buffer step by step for each batch of tasks.
const USUAL_WRITE: usize = 1000;

struct Connection {
    id: ConnectionId,
    writer: Outlet<Vec<u8>>,
    unsent: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Connections {
    by_worker: FxHashMap<WorkerId, Connection>,
    with_unsent: Vec<WorkerId>,
}

impl Connections {
    /// Turns traffic into events. The permit, if any, is to be dropped once its output is written.
    pub(crate) fn take(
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

    pub(crate) fn send(&mut self, worker: WorkerId, message: &ToWorker) {
        if let Some(connection) = self.by_worker.get_mut(&worker) {
            if connection.unsent.is_empty() {
                self.with_unsent.push(worker);
                connection.unsent.reserve(USUAL_WRITE);
            }
            link::encode(message, &mut connection.unsent);
        }
    }

    pub(crate) fn hang_up(&mut self, worker: WorkerId) {
        if let Some(Connection { writer, unsent, .. }) = self.by_worker.remove(&worker) {
            writer.send(unsent);
        }
    }

    pub(crate) fn flush(&mut self) {
        for worker in self.with_unsent.drain(..) {
            if let Some(connection) = self.by_worker.get_mut(&worker) {
                connection.writer.send(std::mem::take(&mut connection.unsent));
            }
        }
    }
}

pub(crate) async fn serve_worker(hello: Hello, link: Link, inbox: Inbox) {
    let Link { mut reader, mut writer } = link;
    let worker = hello.worker;
    let (id, mut outgoing) = inbox.opened(Box::new(hello)).await;
    let read = async {
        loop {
            inbox.received(id, worker, reader.receive_batch().await?).await;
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
    inbox.closed(id, worker).await;
}
