//! What the core and a relay say to each other, over ssh's stdin and stdout.

use std::io;
use std::time::Duration;

use bstr::BString;
use coaster_protocol::files::Transfer;
use coaster_protocol::{FromWorker, Hello, link};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWrite;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use crate::agent::calls::{Call, Response};
use crate::net::inbox::ConnectionId;

/// Below the silence after which a worker is lost, so that the link is blamed first.
pub(super) const LINK_SILENCE: Duration = Duration::from_secs(40);

/// Messages that may wait for the link: a few for every worker.
pub(super) const LINK_BACKLOG: usize = 1 << 19;

/// Begins each line of the bootstrap, which login scripts may surround with anything.
pub(super) const MARK: &str = "COASTER-BOOTSTRAP:";

#[derive(Serialize, Deserialize)]
pub(super) struct Setup {
    /// Names the relay's folder.
    pub(super) name: String,
    pub(super) key: String,
    /// The site's settings, as JSON.
    pub(super) site: String,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToRelay {
    Call(u64, Call),
    /// Encoded frames for a worker, and whether they end at a frame's end.
    Frames(ConnectionId, BString, bool),
    Hangup(ConnectionId),
    Transfer(Transfer),
    Ping,
    Dismiss {
        keeps_logs: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum FromRelay {
    Response(u64, Response),
    Opened(ConnectionId, Box<Hello>),
    Messages(ConnectionId, Vec<FromWorker>),
    Closed(ConnectionId),
    Transfer(Transfer),
    Pong,
}

/// A message, and a permit to hold until it is written.
pub(super) type Outgoing<T> = (T, Option<OwnedSemaphorePermit>);

/// Writes whatever has gathered, until the queue closes.
pub(super) async fn pump<T: Serialize>(
    queue: &mut mpsc::Receiver<Outgoing<T>>,
    writer: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let (mut batch, mut frames) = (Vec::new(), Vec::new());
    while queue.recv_many(&mut batch, 64).await > 0 {
        batch.iter().for_each(|(message, _)| link::encode(message, &mut frames));
        link::write(writer, &frames).await?;
        batch.clear();
        frames.clear();
    }
    Ok(())
}
