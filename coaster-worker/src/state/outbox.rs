//! What is to be sent, and when. Reports stay until the core acknowledges them: in memory while
//! they are few, then in a bounded spool on the node. When both are full, tasks block on their own
//! output.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::time::Duration;

use coaster_protocol::files::total_size;
use coaster_protocol::{AttemptId, FromWorker, LINGER, Report};

use super::{Command, Ticket, Transmit};

pub(super) const MEMORY_LIMIT: usize = 4 << 20;
pub(super) const SPOOL_LIMIT: u64 = 256 << 20;

/// A report of this size gains nothing by waiting for company.
const WORTH_A_WRITE: usize = 32 << 10;

#[derive(Default)]
pub(super) struct Outbox {
    reports: VecDeque<Kept>,
    acknowledged: u64,
    /// How many of `reports` the current link has carried.
    sent: usize,
    /// Messages that matter to the current link only, each after so many reports.
    passing: VecDeque<(u64, FromWorker)>,
    /// A new core must look our tasks up before it can take their results.
    is_welcome: bool,
    pace: Pace,
    in_memory: usize,
    spool: Spool,
    /// The size of the outputs that wait in tasks' directories.
    undelivered: u64,
}

#[derive(Default, PartialEq)]
enum Pace {
    #[default]
    Idle,
    LingerUntil(Duration),
    Hurry,
}

enum Kept {
    InMemory { message: FromWorker, weight: usize, outputs: Option<(Ticket, u64)> },
    Spooled { offset: u64, length: usize },
}

/// Grows until every report in it is acknowledged, then starts again.
#[derive(Default)]
struct Spool {
    end: u64,
    reports: usize,
    is_full: bool,
}

impl Outbox {
    /// The `directory` holds the report's outputs, and is discarded once it is acknowledged.
    pub(super) fn report(&mut self, now: Duration, mut report: Report, directory: Option<Ticket>) {
        let (bytes, outputs) = match &mut report {
            Report::Output(chunk) => {
                let length = chunk.bytes.len();
                chunk.bytes.shrink_to(2 * length);
                (length, 0)
            }
            Report::Finished(_, outcome) => {
                // Each is named twice: within the directory, and on the node.
                let names = outcome.outputs.iter().map(|entry| 2 * entry.path.len() + 128);
                (names.sum(), total_size(&outcome.outputs))
            }
        };
        let weight = size_of::<Kept>() + bytes;
        self.in_memory += weight;
        self.undelivered += outputs;
        let outputs = directory.map(|ticket| (ticket, outputs));
        let message = FromWorker::Report(report);
        self.keep(now, Kept::InMemory { message, weight, outputs }, bytes);
    }

    pub(super) fn spool_offset(&self) -> Option<u64> {
        (self.in_memory >= MEMORY_LIMIT && !self.spool.is_full).then_some(self.spool.end)
    }

    pub(super) fn spooled(&mut self, now: Duration, length: usize) {
        self.keep(now, Kept::Spooled { offset: self.spool.end, length }, length);
        self.spool.end += length as u64;
        self.spool.reports += 1;
        self.spool.is_full = self.spool.end >= SPOOL_LIMIT;
    }

    pub(super) fn close_spool(&mut self) {
        self.spool.is_full = true;
    }

    fn keep(&mut self, now: Duration, report: Kept, bytes: usize) {
        self.reports.push_back(report);
        if bytes > WORTH_A_WRITE {
            self.hurry();
        } else if self.pace == Pace::Idle {
            self.pace = Pace::LingerUntil(now + LINGER);
        }
    }

    /// Sends `message` after the reports so far, unless the link breaks first.
    pub(super) fn say(&mut self, message: FromWorker) {
        self.passing.push_back((self.acknowledged + self.reports.len() as u64, message));
        self.hurry();
    }

    pub(super) fn hurry(&mut self) {
        self.pace = Pace::Hurry;
    }

    pub(super) fn has_room(&self) -> bool {
        self.in_memory < MEMORY_LIMIT || !self.spool.is_full
    }

    pub(super) fn undelivered(&self) -> u64 {
        self.undelivered
    }

    /// The core has all reports, and has been told all else that it can be told now.
    pub(super) fn is_settled(&self) -> bool {
        self.reports.is_empty() && (self.passing.is_empty() || !self.is_welcome)
    }

    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// The attempts whose results are yet to be acknowledged.
    pub(super) fn results(&self) -> impl Iterator<Item = AttemptId> {
        self.reports.iter().filter_map(|kept| match kept {
            Kept::InMemory { message: FromWorker::Report(Report::Finished(id, _)), .. } => {
                Some(*id)
            }
            _ => None,
        })
    }

    /// Starts again from the first report that was not acknowledged.
    pub(super) fn rewind(&mut self) {
        self.sent = 0;
        self.passing.clear();
        self.is_welcome = false;
    }

    pub(super) fn welcome(&mut self) {
        self.is_welcome = true;
        self.hurry();
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        match self.pace {
            Pace::LingerUntil(time) => Some(time),
            Pace::Idle | Pace::Hurry => None,
        }
    }

    pub(super) fn advance(&mut self, now: Duration) {
        if self.deadline().is_some_and(|time| time <= now) {
            self.hurry();
        }
    }

    pub(super) fn poll_transmit(&mut self) -> Option<Transmit<'_>> {
        if !self.is_welcome || self.pace != Pace::Hurry {
            return None;
        }
        let carried = self.acknowledged + self.sent as u64;
        if let Some((_, message)) = self.passing.pop_front_if(|(after, _)| *after <= carried) {
            return Some(Transmit::Message(Cow::Owned(message)));
        }
        let Some(kept) = self.reports.get(self.sent) else {
            self.pace = Pace::Idle;
            return None;
        };
        self.sent += 1;
        Some(match *kept {
            Kept::InMemory { ref message, .. } => Transmit::Message(Cow::Borrowed(message)),
            Kept::Spooled { offset, length } => Transmit::Spooled { offset, length },
        })
    }

    pub(super) fn acknowledge(&mut self, count: u64, out: &mut VecDeque<Command>) {
        while self.acknowledged < count
            && let Some(kept) = self.reports.pop_front()
        {
            match kept {
                Kept::InMemory { weight, outputs, .. } => {
                    self.in_memory -= weight;
                    if let Some((ticket, size)) = outputs {
                        self.undelivered -= size;
                        out.push_back(Command::Discard(ticket));
                    }
                }
                Kept::Spooled { .. } => self.spool.reports -= 1,
            }
            self.acknowledged += 1;
            self.sent = self.sent.saturating_sub(1);
        }
        if self.spool.reports == 0 && (self.spool.end > 0 || self.spool.is_full) {
            self.spool = Spool::default();
            out.push_back(Command::EmptySpool);
        }
    }
}
