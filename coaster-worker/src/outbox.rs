//! Reports that the core has not acknowledged: in memory while they are few, then in a bounded
//! file on the node. When both are full, tasks block on their own output.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use coaster_protocol::link::encode;
use coaster_protocol::{AttemptId, FromWorker, Report};
use tempfile::TempDir;
use tokio::sync::Notify;

const MEMORY_LIMIT: usize = 4 << 20;
const SPOOL_LIMIT: u64 = 256 << 20;
const WRITE_SIZE: usize = 128 << 10;

#[derive(Default)]
pub(crate) struct Outbox {
    queue: RefCell<Queue>,
    /// There is something to send.
    pub(crate) filled: Notify,
    /// It should go without lingering.
    pub(crate) hurry: Notify,
    emptied: Notify,
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<Entry>,
    acknowledged: u64,
    /// How many entries the current connection has carried.
    sent: usize,
    /// Frames that matter to the current connection only, each after so many reports.
    passing: VecDeque<(u64, Vec<u8>)>,
    in_memory: usize,
    spool: Spool,
    /// The size of the outputs that wait in tasks' directories.
    kept: u64,
}

struct Entry {
    frame: Frame,
    finishes: Option<AttemptId>,
    directory: Option<(TempDir, u64)>,
}

enum Frame {
    Memory(Vec<u8>),
    Spooled { offset: u64, length: usize },
}

/// Grows until every frame in it is acknowledged, then starts again.
#[derive(Default)]
struct Spool {
    file: Option<File>,
    end: u64,
    frames: usize,
    is_full: bool,
}

impl Spool {
    fn append(&mut self, frame: &[u8]) -> io::Result<Frame> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile()?),
        };
        let offset = self.end;
        file.write_all_at(frame, offset)?;
        self.end += frame.len() as u64;
        self.frames += 1;
        self.is_full = self.end >= SPOOL_LIMIT;
        Ok(Frame::Spooled { offset, length: frame.len() })
    }
}

impl Outbox {
    pub(crate) fn report(&self, report: Report) {
        self.report_keeping(report, None);
    }

    /// The directory, with so many bytes of outputs, is removed once the report is acknowledged.
    pub(crate) fn report_keeping(&self, report: Report, directory: Option<(TempDir, u64)>) {
        let finishes = match &report {
            Report::Finished(attempt, _) => Some(*attempt),
            Report::Output(_) => None,
        };
        let mut bytes = Vec::with_capacity(64);
        encode(&FromWorker::Report(report), &mut bytes);
        let mut queue = self.queue.borrow_mut();
        if bytes.len() > WRITE_SIZE / 4 {
            self.hurry.notify_one();
        }
        let spooled = (queue.in_memory >= MEMORY_LIMIT && !queue.spool.is_full)
            // A node without room on its disk blocks its tasks sooner, and loses nothing.
            .then(|| queue.spool.append(&bytes).inspect_err(|_| queue.spool.is_full = true).ok());
        let frame = spooled.flatten().unwrap_or_else(|| {
            queue.in_memory += bytes.len();
            Frame::Memory(bytes)
        });
        queue.kept += directory.as_ref().map_or(0, |(_, size)| *size);
        queue.entries.push_back(Entry { frame, finishes, directory });
        self.filled.notify_one();
    }

    /// Sends `message` after the reports so far, unless the connection breaks first.
    pub(crate) fn say(&self, message: &FromWorker) {
        let mut bytes = Vec::new();
        encode(message, &mut bytes);
        let mut queue = self.queue.borrow_mut();
        let after = queue.acknowledged + queue.entries.len() as u64;
        queue.passing.push_back((after, bytes));
        self.filled.notify_one();
        self.hurry.notify_one();
    }

    pub(crate) fn has_room(&self) -> bool {
        let queue = self.queue.borrow();
        queue.in_memory < MEMORY_LIMIT || !queue.spool.is_full
    }

    pub(crate) fn kept_bytes(&self) -> u64 {
        self.queue.borrow().kept
    }

    pub(crate) async fn room(&self) {
        while !self.has_room() {
            self.emptied.notified().await;
        }
    }

    pub(crate) async fn all_acknowledged(&self) {
        while !self.queue.borrow().entries.is_empty() {
            self.emptied.notified().await;
        }
    }

    /// Starts again for a new connection. Returns the count acknowledged and the results held.
    pub(crate) fn rewind(&self) -> (u64, Vec<AttemptId>) {
        let mut queue = self.queue.borrow_mut();
        queue.sent = 0;
        queue.passing.clear();
        self.filled.notify_one();
        (queue.acknowledged, queue.entries.iter().filter_map(|entry| entry.finishes).collect())
    }

    /// Fills `buffer` with the next frames to send, leaving it empty if there are none.
    pub(crate) fn take(&self, buffer: &mut Vec<u8>) -> io::Result<()> {
        let queue = &mut *self.queue.borrow_mut();
        buffer.clear();
        while buffer.len() < WRITE_SIZE {
            let carried = queue.acknowledged + queue.sent as u64;
            if let Some((_, frame)) = queue.passing.pop_front_if(|(after, _)| *after <= carried) {
                buffer.extend(frame);
                continue;
            }
            match (queue.entries.get(queue.sent).map(|entry| &entry.frame), &queue.spool.file) {
                (Some(Frame::Memory(frame)), _) => buffer.extend(frame),
                (Some(&Frame::Spooled { offset, length }), Some(file)) => {
                    let start = buffer.len();
                    buffer.resize(start + length, 0);
                    file.read_exact_at(&mut buffer[start..], offset)?;
                }
                _ => break,
            }
            queue.sent += 1;
        }
        Ok(())
    }

    pub(crate) fn acknowledge(&self, count: u64) {
        let queue = &mut *self.queue.borrow_mut();
        while queue.acknowledged < count
            && let Some(entry) = queue.entries.pop_front()
        {
            match entry.frame {
                Frame::Memory(frame) => queue.in_memory -= frame.len(),
                Frame::Spooled { .. } => queue.spool.frames -= 1,
            }
            queue.kept -= entry.directory.map_or(0, |(_, size)| size);
            queue.acknowledged += 1;
            queue.sent = queue.sent.saturating_sub(1);
        }
        if queue.spool.frames == 0 {
            queue.spool = Spool::default();
        }
        self.emptied.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use coaster_protocol::link::Reader;
    use coaster_protocol::{Chunk, Outcome, Stream, TaskId};

    use super::*;

    const ATTEMPT: AttemptId = AttemptId { task: TaskId(1), number: 1 };

    fn output(position: u64) -> Report {
        let bytes = vec![position as u8; 1 << 20].into();
        Report::Output(Chunk { attempt: ATTEMPT, stream: Stream::Stdout, position, bytes })
    }

    async fn sent(outbox: &Outbox) -> Vec<FromWorker> {
        let (mut all, mut buffer) = (Vec::new(), vec![0]);
        while !buffer.is_empty() {
            outbox.take(&mut buffer).unwrap();
            let mut reader = Reader::new(&buffer[..]);
            while let Ok(message) = reader.receive().await {
                all.push(message);
            }
        }
        all
    }

    #[tokio::test]
    async fn a_new_connection_gets_what_was_not_acknowledged_from_memory_and_spool() {
        let outbox = Outbox::default();
        let mut reports: Vec<_> = (0..8).map(output).collect();
        reports.push(Report::Finished(ATTEMPT, Outcome::default()));
        reports.iter().cloned().for_each(|report| outbox.report(report));
        outbox.say(&FromWorker::Pong);
        assert!(outbox.queue.borrow().in_memory < MEMORY_LIMIT + (1 << 20));
        assert_eq!(sent(&outbox).await.last(), Some(&FromWorker::Pong));

        outbox.acknowledge(2);
        assert_eq!(outbox.rewind(), (2, vec![ATTEMPT]));
        let again: Vec<_> = reports.into_iter().skip(2).map(FromWorker::Report).collect();
        assert!(sent(&outbox).await == again);
    }

    #[test]
    fn a_full_spool_leaves_no_room_until_the_core_acknowledges() {
        let outbox = Outbox::default();
        outbox.queue.borrow_mut().spool.end = SPOOL_LIMIT - 1;
        (0..5).for_each(|position| outbox.report(output(position)));
        assert!(!outbox.has_room());
        outbox.acknowledge(5);
        assert!(outbox.has_room());
    }
}
