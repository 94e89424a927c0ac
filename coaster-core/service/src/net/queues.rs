//! Two rules for a full queue, for senders that cannot wait.

use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::mpsc::{self, Receiver, Sender};

/// Lets a task wait for room. It is for messages whose order does not matter, and whose number
/// is bounded by what their senders have under way.
pub(crate) fn post<T: 'static>(queue: &Sender<T>, message: T) {
    if let Err(TrySendError::Full(message)) = queue.try_send(message) {
        let queue = queue.clone();
        tokio::task::spawn_local(async move { queue.send(message).await.is_ok() });
    }
}

/// The queue to a peer. One that falls this far behind gets what was queued, and is then hung up
/// on. It dials again and says where it stands, so nothing is lost.
pub(crate) struct Outlet<T>(Arc<Mutex<Option<Sender<T>>>>);

impl<T> Outlet<T> {
    pub(crate) fn new(capacity: usize) -> (Outlet<T>, Receiver<T>) {
        let (sender, receiver) = mpsc::channel(capacity);
        (Outlet(Arc::new(Mutex::new(Some(sender)))), receiver)
    }

    /// Returns whether the link stands.
    pub(crate) fn send(&self, message: T) -> bool {
        let mut sender = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        sender.take_if(|sender| sender.try_send(message).is_err());
        sender.is_some()
    }
}

impl<T> Clone for Outlet<T> {
    fn clone(&self) -> Outlet<T> {
        Outlet(self.0.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_peer_that_falls_behind_gets_no_message_after_a_gap() {
        let (outlet, mut peer) = Outlet::new(2);
        assert_eq!([1, 2, 3].map(|message| outlet.send(message)), [true, true, false]);
        assert_eq!(peer.recv().await, Some(1));
        assert!(!outlet.send(4));
        assert_eq!((peer.recv().await, peer.recv().await), (Some(2), None));
    }
}
