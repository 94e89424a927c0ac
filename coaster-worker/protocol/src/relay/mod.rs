//! Many workers' links on one, called a *trunk*. A relay on a login node or on a pilot's node has the
//! workers' end of it, which is an [`Exchange`].

mod exchange;

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bstr::BString;
pub use exchange::{Exchange, Place};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use crate::files::{self, Blob};
use crate::threads::{Outlet, Receiver};
use crate::{FromWorker, Hello, Report, SILENCE, ToWorker, link};

/// Batches that may wait for one worker.
pub const WORKER_BACKLOG: usize = 4096;

/// The same for a trunk: a few for every worker.
pub const TRUNK_BACKLOG: usize = 1 << 19;

/// Further batches join a write until it has so many bytes.
const WRITE_SIZE: usize = 64 << 10;

/// A worker may be on its second connection before the first is seen to have broken.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConnectionId(u64);

impl ConnectionId {
    pub fn next() -> ConnectionId {
        static LAST: AtomicU64 = AtomicU64::new(0);
        ConnectionId(LAST.fetch_add(1, Ordering::Relaxed))
    }
}

/// From a relay towards the core.
#[derive(Serialize, Deserialize)]
pub enum Up {
    Opened(ConnectionId, Box<Hello>),
    Messages(ConnectionId, Vec<FromWorker>),
    Closed(ConnectionId),
    /// For its cache.
    Fetch {
        id: u64,
        blob: Arc<Blob>,
        offset: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Down {
    /// One at a time, since each may nearly fill a frame.
    Message(ConnectionId, ToWorker),
    Hangup(ConnectionId),
    Piece {
        id: u64,
        bytes: files::Result<BString>,
    },
}

/// Messages for a trunk, and a permit to hold until they are written.
pub type Outgoing<T> = (Vec<T>, Option<OwnedSemaphorePermit>);

/// The way to one worker, be it on a link of its own or on a trunk. Dropping it hangs up.
pub trait Line: Send {
    fn send(&self, messages: Vec<ToWorker>);
}

impl Line for Outlet<Vec<ToWorker>> {
    fn send(&self, messages: Vec<ToWorker>) {
        Outlet::send(self, messages);
    }
}

/// Bytes of tasks' output that may have been received and not yet passed on.
#[derive(Clone)]
pub struct OutputBudget(Arc<Semaphore>, u32);

impl OutputBudget {
    pub fn new(bytes: u32) -> OutputBudget {
        OutputBudget(Arc::new(Semaphore::new(bytes as usize)), bytes)
    }

    /// Absent if they hold no output.
    pub async fn room_for(&self, messages: &[FromWorker]) -> Option<OwnedSemaphorePermit> {
        match output_in(messages).min(self.1 as usize) {
            0 => None,
            bytes => self.0.clone().acquire_many_owned(bytes as u32).await.ok(),
        }
    }
}

pub fn output_in(messages: &[FromWorker]) -> usize {
    let sizes = messages.iter().map(|message| match message {
        FromWorker::Report(Report::Output(chunk)) => chunk.bytes.len(),
        _ => 0,
    });
    sizes.sum()
}

/// Writes to a worker while `read` reads from it, until either end hangs up. Each step is boxed, so
/// that a link that waits takes little memory.
pub async fn carry(
    mut writer: impl AsyncWrite + Unpin,
    mut outgoing: Receiver<Vec<ToWorker>>,
    read: Pin<&mut impl Future<Output = io::Result<()>>>,
) {
    let write = async {
        while let Some(first) = outgoing.recv().await {
            let frames = gather(first, || outgoing.try_recv());
            Box::pin(timeout(SILENCE, link::write(&mut writer, &frames))).await??;
        }
        // Closing on unread data would reset the connection, and lose our last words.
        Box::pin(timeout(SILENCE, writer.shutdown())).await??;
        Box::pin(sleep(Duration::from_secs(2))).await;
        io::Result::Ok(())
    };
    tokio::select! {
        _ = read => {}
        _ = write => {}
    }
}

/// Writes to a trunk, until the queue closes.
pub async fn pump<T: Serialize>(
    queue: &mut Receiver<Outgoing<T>>,
    writer: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    while let Some((first, permit)) = queue.recv().await {
        let mut permits = Vec::from_iter(permit);
        let frames = gather(first, || {
            let (messages, permit) = queue.try_recv()?;
            permits.extend(permit);
            Some(messages)
        });
        link::write(writer, &frames).await?;
    }
    Ok(())
}

fn gather<T: Serialize>(first: Vec<T>, mut next: impl FnMut() -> Option<Vec<T>>) -> Vec<u8> {
    let (mut frames, mut batch) = (Vec::with_capacity(80 * first.len()), Some(first));
    while let Some(messages) = batch {
        messages.iter().for_each(|message| link::encode(message, &mut frames));
        batch = if frames.len() < WRITE_SIZE { next() } else { None };
    }
    frames
}
