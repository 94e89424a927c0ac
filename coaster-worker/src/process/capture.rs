//! One stream of a task's output, on its way from a pipe to the outbox.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use coaster_protocol::{AttemptId, Chunk, Stream};
use rustix::fs::OFlags;
use tokio::net::unix::pipe::Receiver;
use tokio::time::Instant;

use crate::clock::until;
use crate::shared::Shared;

pub(super) const CHUNK_SIZE: usize = 64 << 10;

/// How long a little output waits for more, so that a chatty task does not make a row per line.
const OUTPUT_DELAY: Duration = Duration::from_secs(2);

pub(super) struct Capture {
    attempt: AttemptId,
    stream: Stream,
    unwatched: Option<OwnedFd>,
    watched: Option<Receiver>,
    pending: Pending,
}

#[derive(Default)]
struct Pending {
    position: u64,
    bytes: Vec<u8>,
}

impl Capture {
    /// A stream that goes to a file has no pipe.
    pub(super) fn new(attempt: AttemptId, stream: Stream, pipe: Option<OwnedFd>) -> Capture {
        Capture { attempt, stream, unwatched: pipe, watched: None, pending: Pending::default() }
    }

    /// For an interpreter's next call, once it was drained.
    pub(super) fn begin(&mut self, attempt: AttemptId) {
        self.attempt = attempt;
        self.pending.position = 0;
    }

    pub(super) async fn pump(&mut self, shared: &Shared, last_output: &Cell<Option<Instant>>) {
        // If this fails the pipe closes, and the task fails at its next write.
        if let Some(pipe) = self.unwatched.take()
            && rustix::fs::fcntl_setfl(&pipe, OFlags::NONBLOCK).is_ok()
        {
            self.watched = Receiver::from_owned_fd_unchecked(pipe).ok();
        }
        let Some(pipe) = &self.watched else { return };
        let mut due = None;
        loop {
            shared.room_for_output().await;
            let is_due = tokio::select! {
                Ok(()) = pipe.readable() => match pipe.try_io(|| self.pending.read(pipe)) {
                    Ok(1..) => {
                        last_output.set(Some(Instant::now()));
                        self.pending.bytes.len() >= CHUNK_SIZE
                    }
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                    _ => return,
                },
                () = until(due) => true,
            };
            if is_due {
                self.pending.flush(self.attempt, self.stream, shared);
                due = None;
            } else {
                due.get_or_insert_with(|| Instant::now() + OUTPUT_DELAY);
            }
        }
    }

    /// Takes what the pipe holds now. Returns whether the stream had any output.
    pub(super) fn drain(&mut self, shared: &Shared) -> bool {
        let pipe =
            self.unwatched.as_ref().map(AsFd::as_fd).or(self.watched.as_ref().map(AsFd::as_fd));
        let mut left =
            pipe.and_then(|pipe| rustix::io::ioctl_fionread(pipe).ok()).unwrap_or(0) as usize;
        while left > 0
            && let Some(Ok(count @ 1..)) = pipe.map(|pipe| self.pending.read(pipe))
        {
            left = left.saturating_sub(count);
        }
        self.pending.flush(self.attempt, self.stream, shared);
        self.pending.position > 0
    }
}

impl Pending {
    fn read(&mut self, pipe: impl AsFd) -> io::Result<usize> {
        // Most tasks print little, and a chatty one soon earns a large buffer.
        let wanted = (self.position as usize + self.bytes.len()).clamp(512, CHUNK_SIZE);
        self.bytes.reserve(wanted);
        Ok(rustix::io::read(pipe, rustix::buffer::spare_capacity(&mut self.bytes))?)
    }

    fn flush(&mut self, attempt: AttemptId, stream: Stream, shared: &Shared) {
        if !self.bytes.is_empty() {
            let (position, bytes) = (self.position, std::mem::take(&mut self.bytes));
            self.position += bytes.len() as u64;
            shared.output(Chunk { attempt, stream, position, bytes: bytes.into() });
        }
    }
}
