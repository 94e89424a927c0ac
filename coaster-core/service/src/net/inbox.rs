//! The one queue into an owner's loop. Whoever finds it full waits, and so in the end does TCP.

use std::sync::Arc;

use bstr::BString;
use coaster_engine::problem::Result;
use coaster_engine::{Engine, Event};
use coaster_protocol::files::{self, Blob};
use coaster_protocol::relay::{ConnectionId, Line, OutputBudget, output_in};
use coaster_protocol::{FromWorker, Hello, TaskId, ToWorker, Vitals, WorkerId};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::queues::post;

/// A relay passes every worker's hello on before the loop has begun. Room costs nothing unused.
const CAPACITY: usize = 1 << 18;

/// Batches of workers' messages that may wait for the loop.
const TURNS: usize = 128;

pub(crate) enum Traffic {
    Opened(ConnectionId, Box<Hello>, Box<dyn Line>),
    Messages(ConnectionId, WorkerId, Batch),
    Closed(ConnectionId, WorkerId),
    /// A relay wants a piece of an input, from this offset.
    Read(Arc<Blob>, u64, PieceTaker),
}

pub(crate) type PieceTaker = Box<dyn FnOnce(files::Result<BString>) + Send>;

pub(crate) struct Batch {
    pub(crate) messages: Vec<FromWorker>,
    /// To be dropped once their output is written.
    pub(crate) permit: Option<OwnedSemaphorePermit>,
    _turn: Turn,
}

type Turn = Option<OwnedSemaphorePermit>;

pub(crate) enum Input {
    Event(Event),
    /// The engine must not act between them.
    Events(Vec<Event>),
    Traffic(Traffic),
    Send(WorkerId, ToWorker),
    Examine(WorkerId, Vec<TaskId>, oneshot::Sender<Vec<Vitals>>),
    Warn(String),
    Look(Box<dyn FnOnce(&Engine) + Send>),
    /// Is answered once all that came before it is on disk, and in the published snapshot.
    Settle(oneshot::Sender<Result<()>>),
}

/// Input that comes after the loop has ended is of no interest, so no send fails.
#[derive(Clone)]
pub(crate) struct Inbox {
    sender: mpsc::Sender<Input>,
    budget: OutputBudget,
    turns: Arc<Semaphore>,
}

impl Inbox {
    pub(crate) fn new(output_in_flight: u32) -> (Inbox, mpsc::Receiver<Input>) {
        let (sender, inputs) = mpsc::channel(CAPACITY);
        let (budget, turns) =
            (OutputBudget::new(output_in_flight), Arc::new(Semaphore::new(TURNS)));
        (Inbox { sender, budget, turns }, inputs)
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

    pub(crate) async fn opened(&self, hello: Box<Hello>, line: Box<dyn Line>) -> ConnectionId {
        let id = ConnectionId::next();
        self.send(Input::Traffic(Traffic::Opened(id, hello, line))).await;
        id
    }

    pub(crate) async fn turn(&self) -> Turn {
        self.turns.clone().acquire_owned().await.ok()
    }

    pub(crate) async fn received(
        &self,
        id: ConnectionId,
        worker: WorkerId,
        messages: Vec<FromWorker>,
        mut turn: Turn,
    ) {
        // Output may wait long for the disk, and must not keep other workers' heartbeats out.
        turn.take_if(|_| output_in(&messages) > 0);
        let batch = Batch { permit: self.budget.room_for(&messages).await, messages, _turn: turn };
        self.send(Input::Traffic(Traffic::Messages(id, worker, batch))).await;
    }

    pub(crate) async fn read(&self, blob: Arc<Blob>, offset: u64, taker: PieceTaker) {
        self.send(Input::Traffic(Traffic::Read(blob, offset, taker))).await;
    }

    pub(crate) async fn closed(&self, id: ConnectionId, worker: WorkerId) {
        self.send(Input::Traffic(Traffic::Closed(id, worker))).await;
    }
}
