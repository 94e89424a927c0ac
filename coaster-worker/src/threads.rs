//! Work on a shared file system, which may hang, kept off the thread that answers pings.
//!
//! Each piece gets a thread of its own, since tokio's pool panics on a node that has no process to
//! spare.

use tokio::sync::{Semaphore, oneshot};

/// Further work waits for one of these to end.
static THREADS: Semaphore = Semaphore::const_new(8);

pub(crate) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Clone + Send + 'static,
) -> T {
    let turn = THREADS.acquire().await;
    let (answer, answered) = oneshot::channel();
    let copy = work.clone();
    let _ = std::thread::Builder::new().spawn(move || {
        let _ = answer.send(copy());
        drop(turn);
    });
    // With no thread to be had, blocking is better than failing.
    answered.await.unwrap_or_else(|_| work())
}
