//! The one queue into an owner's loop. Whoever finds it full waits, and so in the end does TCP.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use coaster_engine::problem::Result;
use coaster_engine::{Engine, Event};
use coaster_protocol::{FromWorker, Hello, Report, ToWorker, WorkerId};
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::queues::{Outlet, post};

/// A relay passes every worker's hello on before the loop has begun. Room costs nothing unused.
const CAPACITY: usize = 1 << 18;

/// Writes that may wait for one worker.
const WORKER_BACKLOG: usize = 4096;

/// A worker may be on its second connection before the first is seen to have broken.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct ConnectionId(u64);

impl ConnectionId {
    pub(crate) fn next() -> ConnectionId {
        static LAST: AtomicU64 = AtomicU64::new(0);
        ConnectionId(LAST.fetch_add(1, Ordering::Relaxed))
    }
}

pub(crate) enum Traffic {
    Opened(ConnectionId, Box<Hello>, Outlet<Vec<u8>>),
    /// The permit is to be dropped once their output is written.
    Messages(ConnectionId, WorkerId, Vec<FromWorker>, Option<OwnedSemaphorePermit>),
    Closed(ConnectionId, WorkerId),
}

pub(crate) enum Input {
    Event(Event),
    /// The engine must not act between them.
    Events(Vec<Event>),
    Traffic(Traffic),
    Send(WorkerId, ToWorker),
    Warn(String),
    Look(Box<dyn FnOnce(&Engine) + Send>),
    /// Is answered once all that came before it is on disk, and in the published snapshot.
    Settle(oneshot::Sender<Result<()>>),
}

/// Input that comes after the loop has ended is of no interest, so no send fails.
#[derive(Clone)]
pub(crate) struct Inbox {
    sender: mpsc::Sender<Input>,
    /// Bytes of output that may be received and not yet passed on, and their limit.
    budget: (Arc<Semaphore>, u32),
}

impl Inbox {
    pub(crate) fn new(output_in_flight: u32) -> (Inbox, mpsc::Receiver<Input>) {
        let (sender, inputs) = mpsc::channel(CAPACITY);
        let budget = (Arc::new(Semaphore::new(output_in_flight as usize)), output_in_flight);
        (Inbox { sender, budget }, inputs)
    }

    pub(crate) async fn send(&self, input: Input) {
        let _ = self.sender.send(input).await;
    }

    pub(crate) async fn tell(&self, event: Event) {
        self.send(Input::Event(event)).await;
    }

    /// For other threads than the loop's.
    pub(crate) fn send_blocking(&self, input: Input) {
        let _ = self.sender.blocking_send(input);
    }

    pub(crate) fn post(&self, input: Input) {
        post(&self.sender, input);
    }

    pub(crate) async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Engine) -> T + Send + 'static,
    ) -> Option<T> {
        let (answer, answered) = oneshot::channel();
        self.send(Input::Look(Box::new(|engine| drop(answer.send(look(engine)))))).await;
        answered.await.ok()
    }

    /// Absent if the loop ended first.
    pub(crate) async fn settle(&self) -> Option<Result<()>> {
        let (answer, answered) = oneshot::channel();
        self.send(Input::Settle(answer)).await;
        answered.await.ok()
    }

    /// Returns the new connection, and the frames that are to be written to it.
    pub(crate) async fn opened(
        &self,
        hello: Box<Hello>,
    ) -> (ConnectionId, mpsc::Receiver<Vec<u8>>) {
        let (id, (outlet, frames)) = (ConnectionId::next(), Outlet::new(WORKER_BACKLOG));
        self.send(Input::Traffic(Traffic::Opened(id, hello, outlet))).await;
        (id, frames)
    }

    pub(crate) async fn received(
        &self,
        id: ConnectionId,
        worker: WorkerId,
        messages: Vec<FromWorker>,
    ) {
        let sizes = messages.iter().map(|message| match message {
            FromWorker::Report(Report::Output(chunk)) => chunk.bytes.len(),
            _ => 0,
        });
        let permit = match sizes.sum::<usize>().min(self.budget.1 as usize) {
            0 => None,
            bytes => self.budget.0.clone().acquire_many_owned(bytes as u32).await.ok(),
        };
        self.send(Input::Traffic(Traffic::Messages(id, worker, messages, permit))).await;
    }

    pub(crate) async fn closed(&self, id: ConnectionId, worker: WorkerId) {
        self.send(Input::Traffic(Traffic::Closed(id, worker))).await;
    }
}
