//! Threads that serve sockets, and the queues that lead to them.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::thread::JoinHandle;

use tokio::sync::oneshot;
use tokio::task::{LocalSet, yield_now};

/// A thread with a runtime of its own, until this is dropped.
pub struct Thread(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Thread {
    /// The tasks that `work` spawns go on after it.
    pub fn start(name: &str, work: impl AsyncFnOnce() + Send + 'static) -> io::Result<Thread> {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().max_blocking_threads(2).build()?;
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            let tasks = LocalSet::new();
            tasks.spawn_local(async move { work().await });
            tasks.block_on(&runtime, async {
                let _ = stopped.await;
                // An answer that is ready is still written.
                for _ in 0..4 {
                    yield_now().await;
                }
            });
            // Closing thousands of sockets one by one would only delay the exit.
            std::mem::forget(tasks);
            runtime.shutdown_background();
        })?;
        Ok(Thread(Some((stop, thread))))
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// The queue to a peer. One that falls this far behind gets what was queued, and is then hung up
/// on. It dials again and says where it stands, so nothing is lost.
///
/// A core has one for each worker, and a channel of tokio's would take ten times the memory.
pub struct Outlet<T>(Arc<Sender<T>>);

struct Sender<T>(Arc<Mutex<Queue<T>>>);

pub struct Receiver<T>(Arc<Mutex<Queue<T>>>);

struct Queue<T> {
    messages: VecDeque<T>,
    capacity: usize,
    is_closed: bool,
    receiver: Option<Waker>,
}

/// Changes the queue, and then wakes its receiver.
fn change<T, R>(queue: &Mutex<Queue<T>>, change: impl FnOnce(&mut Queue<T>) -> R) -> R {
    let mut queue = queue.lock().unwrap_or_else(PoisonError::into_inner);
    let (result, receiver) = (change(&mut queue), queue.receiver.take());
    drop(queue);
    if let Some(receiver) = receiver {
        receiver.wake();
    }
    result
}

impl<T> Outlet<T> {
    pub fn new(capacity: usize) -> (Outlet<T>, Receiver<T>) {
        let queue = Queue { messages: VecDeque::new(), capacity, is_closed: false, receiver: None };
        let queue = Arc::new(Mutex::new(queue));
        (Outlet(Arc::new(Sender(queue.clone()))), Receiver(queue))
    }

    /// Returns whether the link stands.
    pub fn send(&self, message: T) -> bool {
        change(&self.0.0, |queue| {
            queue.is_closed |= queue.messages.len() >= queue.capacity;
            queue.messages.extend((!queue.is_closed).then_some(message));
            !queue.is_closed
        })
    }
}

impl<T> Clone for Outlet<T> {
    fn clone(&self) -> Outlet<T> {
        Outlet(self.0.clone())
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        change(&self.0, |queue| queue.is_closed = true);
    }
}

impl<T> Receiver<T> {
    pub async fn recv(&mut self) -> Option<T> {
        poll_fn(|cx| {
            let mut queue = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            if queue.messages.is_empty() && !queue.is_closed {
                queue.receiver = Some(cx.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(queue.messages.pop_front())
        })
        .await
    }

    pub fn try_recv(&mut self) -> Option<T> {
        change(&self.0, |queue| queue.messages.pop_front())
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        change(&self.0, |queue| {
            queue.is_closed = true;
            queue.messages.clear();
        });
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
