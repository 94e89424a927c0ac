//! The state machine as the futures of the worker's first thread share it, with its clock and with
//! the file that holds its spool.

use std::cell::{RefCell, RefMut};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use coaster_protocol::files::Transfer;
use coaster_protocol::link::encode;
use coaster_protocol::{Chunk, FromWorker, Report};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::state::{Config, Transmit, Worker};

const WRITE_SIZE: usize = 128 << 10;

pub(crate) struct Shared {
    state: RefCell<Worker>,
    /// The state machine's time zero.
    pub(crate) origin: Instant,
    spool: RefCell<Option<File>>,
    /// A spawned future has left something to send.
    pub(crate) has_message: Notify,
    pub(crate) acknowledged: Notify,
}

impl Shared {
    pub(crate) fn new(config: Config) -> Shared {
        Shared {
            state: RefCell::new(Worker::new(Duration::ZERO, config)),
            origin: Instant::now(),
            spool: RefCell::default(),
            has_message: Notify::new(),
            acknowledged: Notify::new(),
        }
    }

    pub(crate) fn state(&self) -> RefMut<'_, Worker> {
        self.state.borrow_mut()
    }

    pub(crate) fn now(&self) -> Duration {
        self.origin.elapsed()
    }

    pub(crate) fn send_transfer(&self, transfer: Transfer) {
        self.say(FromWorker::Transfer(transfer));
    }

    pub(crate) fn say(&self, message: FromWorker) {
        self.state().say(message);
        self.has_message.notify_one();
    }

    pub(crate) async fn room_for_output(&self) {
        while !self.state().has_room_for_output() {
            self.acknowledged.notified().await;
        }
    }

    pub(crate) fn output(&self, chunk: Chunk) {
        let mut state = self.state();
        let Some(offset) = state.spool_offset() else { return state.output(self.now(), chunk) };
        let (message, mut frame) = (FromWorker::Report(Report::Output(chunk)), Vec::new());
        encode(&message, &mut frame);
        if self.write_spool(&frame, offset).is_ok() {
            state.output_spooled(self.now(), frame.len());
        } else if let FromWorker::Report(Report::Output(chunk)) = message {
            state.spool_failed();
            state.output(self.now(), chunk);
        }
    }

    fn write_spool(&self, frame: &[u8], offset: u64) -> io::Result<()> {
        match &mut *self.spool.borrow_mut() {
            Some(file) => file.write_all_at(frame, offset),
            none => none.insert(tempfile::tempfile()?).write_all_at(frame, offset),
        }
    }

    pub(crate) fn empty_spool(&self) {
        self.spool.take();
    }

    /// Appends the frames that are due, up to one write's worth.
    pub(crate) fn take_frames(&self, buffer: &mut Vec<u8>) -> io::Result<()> {
        let mut state = self.state();
        while buffer.len() < WRITE_SIZE
            && let Some(transmit) = state.poll_transmit()
        {
            match transmit {
                Transmit::Message(message) => encode(&message, buffer),
                Transmit::Spooled { offset, length } => {
                    let (start, spool) = (buffer.len(), self.spool.borrow());
                    buffer.resize(start + length, 0);
                    let file = spool.as_ref().ok_or(io::ErrorKind::NotFound)?;
                    file.read_exact_at(&mut buffer[start..], offset)?;
                }
            }
        }
        Ok(())
    }
}
