//! Tasks' output: appended to one log as it arrives, and read back in bounded pages.
//!
//! The log keeps only so much of each stream. The rest waits in a file of its own until it is printed.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use bstr::BString;
use coaster_worker::protocol::{Chunk, Stream, TaskId, WorkerId};
use rusqlite::{OptionalExtension, params};
use serde::{Deserialize, Serialize};

use super::Store;
use crate::problem::{At, Result};
use crate::units::Bytes;

const PAGE_BYTES: usize = 1 << 20;

pub(super) struct Log {
    file: BufWriter<File>,
    pub(super) end: i64,
    synced: i64,
}

impl Log {
    pub(super) fn new(file: File) -> io::Result<Log> {
        let end = file.metadata()?.len() as i64;
        Ok(Log { file: BufWriter::with_capacity(32 << 10, file), end, synced: end })
    }

    pub(super) fn sync(&mut self) -> io::Result<()> {
        if self.synced < self.end {
            self.file.flush()?;
            self.file.get_ref().sync_data()?;
            self.synced = self.end;
        }
        Ok(())
    }
}

/// Names the output of one attempt: its task, its number and its worker.
type Source = (u32, u32, i64);

pub(super) type Overflows = BTreeSet<(Source, u8)>;

/// How far a reader has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// The last task that is done with: its id, or its place among the ends.
    pub(super) key: i64,
    /// The next stream and position in the task after it.
    pub(super) within: (u8, i64),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Page {
    pub pieces: Vec<(Stream, BString)>,
    pub next: Cursor,
    /// There may be more to read at once.
    pub is_full: bool,
    bytes: usize,
}

impl Page {
    pub(super) fn at(next: Cursor) -> Page {
        Page { pieces: Vec::new(), next, is_full: false, bytes: 0 }
    }

    /// Returns whether there was room.
    fn add(
        &mut self,
        stream: Stream,
        position: i64,
        file: &File,
        offset: u64,
        length: usize,
    ) -> io::Result<bool> {
        self.is_full = self.bytes >= PAGE_BYTES;
        if !self.is_full {
            let mut piece = vec![0; length];
            file.read_exact_at(&mut piece, offset)?;
            self.pieces.push((stream, piece.into()));
            self.bytes += length;
            self.next.within = (number(stream), position + length as i64);
        }
        Ok(!self.is_full)
    }
}

fn number(stream: Stream) -> u8 {
    stream as u8 + 1
}

/// Ties bytes to their place in one attempt's stream, so that no other's can pass for them.
fn checksum(((task, attempt, worker), stream): (Source, u8), position: i64, bytes: &[u8]) -> i64 {
    let mut hasher = blake3::Hasher::new();
    hasher.update(bytes);
    for number in [task.into(), attempt.into(), worker, stream.into(), position] {
        hasher.update(&i64::to_le_bytes(number));
    }
    let [a, b, c, d, e, f, ..] = *hasher.finalize().as_bytes();
    // SQLite keeps such a number in six bytes.
    i64::from_le_bytes([0, 0, a, b, c, d, e, f]) >> 16
}

impl Store {
    /// For output of format 1, which is taken as it is found.
    pub(super) fn add_checksums(&self) -> Result<()> {
        let mut select = self.db.prepare(
            "SELECT task, attempt, worker, stream, position, offset, length FROM output",
        )?;
        let mut pieces = select.query([])?;
        while let Some(piece) = pieces.next()? {
            let (task, attempt, worker, stream, position, offset, length): (
                _,
                _,
                _,
                _,
                _,
                i64,
                u32,
            ) = piece.try_into()?;
            let mut bytes = vec![0; length as usize];
            self.log.file.get_ref().read_exact_at(&mut bytes, offset as u64)?;
            let sum = checksum(((task, attempt, worker), stream), position, &bytes);
            self.write(
                "UPDATE output SET checksum = ?
                 WHERE (task, attempt, worker, stream, position) = (?, ?, ?, ?, ?)",
                params![sum, task, attempt, worker, stream, position],
            )?;
        }
        Ok(())
    }

    /// Whether someone will print what the log does not keep. What waits for that now is dropped.
    pub(crate) fn keep_overflow(&self, is_wanted: bool) {
        let _ = fs::remove_dir_all(self.dir.overflow());
        self.overflows.replace(is_wanted.then(Overflows::new));
    }

    fn overflow_path(&self, ((task, attempt, worker), stream): (Source, u8)) -> PathBuf {
        self.dir.overflow().join(format!("{task}.{attempt}.{worker}.{stream}"))
    }

    fn has_overflow(&self, key: (Source, u8)) -> bool {
        self.overflows.borrow().as_ref().is_some_and(|keys| keys.contains(&key))
    }

    pub(super) fn forget_overflow(&self, task: u32) {
        if let Some(keys) = self.overflows.borrow_mut().as_mut() {
            for key in
                keys.extract_if(((task, 0, i64::MIN), 0)..((task + 1, 0, i64::MIN), 0), |_| true)
            {
                let _ = fs::remove_file(self.overflow_path(key));
            }
        }
    }

    pub(super) fn add_output(&mut self, worker: WorkerId, chunk: &Chunk) -> Result<()> {
        let Chunk { attempt, stream, position, bytes } = chunk;
        let (key, limit) =
            (((attempt.task.0, attempt.number, worker.0), number(*stream)), self.max_output);
        let (kept, rest) =
            bytes.split_at(bytes.len().min(limit.saturating_sub(*position) as usize));
        self.append(key, *position, kept)?;
        if !rest.is_empty() && *position <= limit {
            let mark = format!("\n[coaster: cut here, at the {} of --max-output]\n", Bytes(limit));
            self.append(key, limit, mark.as_bytes())?;
            if self.overflows.get_mut().as_mut().is_some_and(|keys| keys.insert(key)) {
                fs::create_dir_all(self.dir.overflow())?;
            }
        }
        if !rest.is_empty() && self.has_overflow(key) {
            // Opened each time, since very many may wait for a slow reader.
            let file = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(self.overflow_path(key))?;
            file.write_all_at(rest, position.saturating_sub(limit))?;
        }
        Ok(())
    }

    fn append(
        &mut self,
        (source, stream): (Source, u8),
        position: u64,
        bytes: &[u8],
    ) -> Result<()> {
        let mut insert = self
            .db
            .prepare_cached("INSERT OR IGNORE INTO output VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?;
        let length = bytes.len() as i64;
        let sum = checksum((source, stream), position as i64, bytes);
        let values = params![
            source.0,
            source.1,
            source.2,
            stream,
            position as i64,
            self.log.end,
            length,
            sum
        ];
        // A worker that reconnects sends some chunks again.
        if length > 0 && insert.execute(values)? > 0 {
            self.log.file.write_all(bytes).at(self.dir.output_log().display())?;
            self.log.end += length;
        }
        Ok(())
    }

    /// One stream of a task's final attempt, or of its latest while it has no result.
    pub fn output(&self, task: TaskId, stream: Stream, from: Cursor) -> Result<Page> {
        self.check_id(task)?;
        let latest = |sql| self.db.query_row(sql, [task.0], |row| row.try_into()).optional();
        let source = match latest(
            "SELECT task, attempts, worker FROM results WHERE task = ? AND worker NOT NULL",
        )? {
            None => latest(
                "SELECT task, attempt, worker FROM output WHERE task = ? ORDER BY attempt DESC",
            )?,
            found => found,
        };
        let mut page = Page::at(from);
        source
            .into_iter()
            .try_for_each(|source| self.read_into(&mut page, source, stream, false))?;
        Ok(page)
    }

    /// Goes on from the page's cursor to the stream's end, or until the page is full.
    pub(super) fn read_into(
        &self,
        page: &mut Page,
        source: Source,
        stream: Stream,
        with_overflow: bool,
    ) -> Result<()> {
        let (cursor, ours) = (page.next.within, number(stream));
        if page.is_full || cursor.0 > ours {
            return Ok(());
        }
        let (start, limit) = (if cursor.0 == ours { cursor.1 } else { 0 }, self.max_output as i64);
        let overflow = with_overflow && self.has_overflow((source, ours));
        let overflow =
            overflow.then(|| File::open(self.overflow_path((source, ours)))).transpose()?;
        let mut select = self.db.prepare_cached(
            "SELECT position, offset, length FROM output
             WHERE task = ? AND attempt = ? AND worker = ? AND stream = ? AND position BETWEEN ? AND ?
             ORDER BY position",
        )?;
        // The mark of a cut lies at the limit.
        let last = limit - i64::from(overflow.is_some());
        let mut chunks = select.query(params![source.0, source.1, source.2, ours, start, last])?;
        while let Some(chunk) = chunks.next()? {
            let (position, offset, length): (i64, i64, u32) = chunk.try_into()?;
            let added =
                page.add(stream, position, self.log.file.get_ref(), offset as u64, length as usize);
            if !added.at(self.dir.output_log().display())? {
                return Ok(());
            }
        }
        if let Some(file) = overflow {
            let size = file.metadata()?.len();
            for offset in ((start - limit).max(0) as u64..size).step_by(PAGE_BYTES) {
                let length = PAGE_BYTES.min((size - offset) as usize);
                if !page.add(stream, limit + offset as i64, &file, offset, length)? {
                    break;
                }
            }
        }
        Ok(())
    }
}
