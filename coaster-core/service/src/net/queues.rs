//! A rule for a full queue, for senders that cannot wait.

use tokio::sync::mpsc::Sender;
use tokio::sync::mpsc::error::TrySendError;

/// Lets a task wait for room. It is for messages whose order does not matter, and whose number
/// is bounded by what their senders have under way.
pub(crate) fn post<T: 'static>(queue: &Sender<T>, message: T) {
    if let Err(TrySendError::Full(message)) = queue.try_send(message) {
        let queue = queue.clone();
        tokio::task::spawn_local(async move { queue.send(message).await.is_ok() });
    }
}
