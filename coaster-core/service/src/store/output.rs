//! Tasks' output: appended to one log as it arrives, and read back in bounded pages.
//!
//! The log keeps only so much of each stream. The rest waits in a file of its own until it is printed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{MutexGuard, PoisonError};

use bstr::BString;
use coaster_engine::problem::{At, Result};
use coaster_engine::units::Bytes;
use coaster_protocol::access::at;
use coaster_protocol::{AttemptId, Chunk, MAX_VALUE, Stream, TaskId, WorkerId};
use rusqlite::{OptionalExtension, params};
use serde::{Deserialize, Serialize};

use super::{Store, private_file};

const PAGE_BYTES: usize = 1 << 20;

/// The position after a piece that is lost. What follows it would pass for whole output.
const GIVEN_UP: i64 = i64::MAX;

/// Names the output of one attempt: its task, its number and its worker.
type Source = (u32, u32, i64);

/// The length of each stream's file.
pub(super) type Overflows = BTreeMap<(Source, u8), u64>;

/// How far a reader has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// The last task that is done with: its id, or its place among the ends or the wanted.
    pub(super) key: i64,
    /// The next stream and position in the task after it.
    pub(super) within: (u8, i64),
    /// The attempt in which a page ended. It is read to its end, even if the task has run again.
    pub(super) begun: Option<Source>,
}

impl Cursor {
    /// For a stream of the first that is wanted, of which so much has been read.
    pub fn within(stream: Stream, position: u64) -> Cursor {
        Cursor { within: (number(stream), position as i64), ..Cursor::default() }
    }
}

/// Whose output a reader wants.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Wanted {
    pub task: TaskId,
    /// Without it, the task's final attempt, or its latest while it has no result.
    pub attempt: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Piece {
    pub attempt: AttemptId,
    pub stream: Stream,
    pub bytes: BString,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Page {
    pub pieces: Vec<Piece>,
    pub next: Cursor,
    /// There may be more to read at once.
    pub is_full: bool,
    /// Tasks whose stored output is not what they wrote.
    pub lost: BTreeSet<TaskId>,
    /// Tasks whose output ends at `--max-output`.
    pub cut: BTreeSet<TaskId>,
    bytes: usize,
}

impl Page {
    pub(super) fn at(next: Cursor) -> Page {
        Page { next, ..Page::default() }
    }

    fn has_room_for(&mut self, source: Source) -> bool {
        self.is_full = self.bytes >= PAGE_BYTES;
        self.next.begun = self.is_full.then_some(source);
        !self.is_full
    }

    fn add(&mut self, source: Source, stream: Stream, position: i64, piece: Vec<u8>) {
        // What goes with a piece counts too, since each may be one byte.
        self.bytes += piece.len() + 16;
        self.next.within = (number(stream), position + piece.len() as i64);
        let attempt = AttemptId { task: TaskId(source.0), number: source.1 };
        self.pieces.push(Piece { attempt, stream, bytes: piece.into() });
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
            let (task, attempt, worker, stream, position, offset, length) = piece.try_into()?;
            let bytes = self.log.read(offset, length)?.unwrap_or_default();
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
        if !self.is_displaced() {
            let _ = fs::remove_dir_all(self.dir.overflow());
        }
        *self.overflows() = is_wanted.then(Overflows::new);
    }

    /// A value is of no use unless it is whole.
    fn limit_of(&self, stream: Stream) -> u64 {
        if stream == Stream::Value { MAX_VALUE } else { self.max_output }
    }

    fn overflows(&self) -> MutexGuard<'_, Option<Overflows>> {
        self.overflows.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn overflow_path(&self, ((task, attempt, worker), stream): (Source, u8)) -> PathBuf {
        self.dir.overflow().join(format!("{task}.{attempt}.{worker}.{stream}"))
    }

    /// The file and its length, if all that came beyond the limit is in it. It is opened each
    /// time, since very many may wait for a slow reader.
    fn whole_overflow(&self, key: (Source, u8)) -> Option<(File, u64)> {
        let length = *self.overflows().as_ref()?.get(&key)?;
        let file = private_file().open(self.overflow_path(key)).ok()?;
        (file.metadata().ok()?.len() == length && !self.is_displaced()).then_some((file, length))
    }

    pub(super) fn forget_overflow(&self, task: u32) {
        if let Some(keys) = self.overflows().as_mut() {
            for (key, _) in
                keys.extract_if(((task, 0, i64::MIN), 0)..((task + 1, 0, i64::MIN), 0), |_, _| true)
            {
                let _ = fs::remove_file(self.overflow_path(key));
            }
        }
    }

    pub(super) fn add_output(&mut self, worker: WorkerId, chunk: &Chunk) -> Result<()> {
        let Chunk { attempt, stream, position, bytes } = chunk;
        let (key, limit) =
            (((attempt.task.0, attempt.number, worker.0), number(*stream)), self.limit_of(*stream));
        let (kept, rest) =
            bytes.split_at(bytes.len().min(limit.saturating_sub(*position) as usize));
        self.append(key, *position, kept)?;
        if !rest.is_empty() && *position <= limit {
            let mark = format!("\n[coaster: cut here, at the {} of --max-output]\n", Bytes(limit));
            self.append(key, limit, mark.as_bytes())?;
            self.start_overflow(key)?;
        }
        if !rest.is_empty()
            && let Some((file, length)) = self.whole_overflow(key)
            && let offset = position.saturating_sub(limit)
            && let Some(lengths) = self.overflows().as_mut()
        {
            lengths.insert(key, length.max(offset + rest.len() as u64));
            file.write_all_at(rest, offset).at(self.overflow_path(key).display())?;
        }
        Ok(())
    }

    fn start_overflow(&mut self, key: (Source, u8)) -> Result<()> {
        if !self.is_displaced()
            && let Some(lengths) = self.overflows().as_mut()
            && !lengths.contains_key(&key)
        {
            lengths.insert(key, 0);
            let path = self.overflow_path(key);
            let _ = fs::create_dir(self.dir.overflow());
            private_file().create(true).truncate(true).open(&path).at(path.display())?;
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
            .prepare_cached("INSERT OR IGNORE INTO output (task, attempt, worker, stream, position, offset, length, checksum)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?;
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
            self.log.append(bytes).map_err(|error| at(&self.dir.output_log(), &error))?;
        }
        Ok(())
    }

    /// One stream of each in turn.
    pub fn outputs(&self, wanted: &[Wanted], stream: Stream, from: Cursor) -> Result<Page> {
        let mut page = Page::at(from);
        for &Wanted { task, attempt } in wanted.iter().skip(from.key as usize) {
            let source = match (page.next.begun, attempt) {
                (None, None) => self.latest_source(task)?,
                (None, Some(number)) => self.source_of(task, number)?,
                (begun, _) => begun,
            };
            if let Some(source) = source {
                self.read_into(&mut page, source, stream, false)?;
            }
            if page.is_full {
                break;
            }
            page.next = Cursor { key: page.next.key + 1, ..Cursor::default() };
        }
        Ok(page)
    }

    /// Up to so many of the last bytes that the task's latest attempt wrote.
    pub(super) fn tail(&self, row: &super::Row, stream: Stream, most: usize) -> Result<BString> {
        let Some(source @ (task, attempt, worker)) = self.source_of(row.id, row.attempts)? else {
            return Ok(BString::default());
        };
        let select = "SELECT position, length FROM output
            WHERE (task, attempt, worker, stream) = (?, ?, ?, ?) AND position <= ?
            ORDER BY position DESC LIMIT 1";
        let last_from = |position: i64| -> Result<Option<(i64, i64)>> {
            Ok(self.list(select, params![task, attempt, worker, number(stream), position])?.pop())
        };
        let end = last_from(i64::MAX)?.map_or(0, |(position, length)| position + length);
        let start = last_from(end - most as i64)?.map_or(0, |(position, _)| position);
        let mut page = Page::at(Cursor::within(stream, start as u64));
        self.read_into(&mut page, source, stream, false)?;
        let mut bytes =
            Vec::from_iter(page.pieces.into_iter().flat_map(|piece| Vec::from(piece.bytes)));
        Ok(bytes.split_off(bytes.len().saturating_sub(most)).into())
    }

    /// Two workers may have had one number, and then it is that of the result.
    fn source_of(&self, task: TaskId, number: u32) -> Result<Option<Source>> {
        let mut select = self.db.prepare_cached(
            "SELECT task, attempts, worker FROM results WHERE (task, attempts) = (?1, ?2) AND worker NOT NULL
             UNION ALL SELECT task, attempt, worker FROM output WHERE (task, attempt) = (?1, ?2)",
        )?;
        Ok(select.query_row([task.0, number], |row| row.try_into()).optional()?)
    }

    fn latest_source(&self, task: TaskId) -> Result<Option<Source>> {
        let first =
            |sql| self.db.prepare_cached(sql)?.query_row([task.0], |row| row.try_into()).optional();
        let of_result =
            "SELECT task, attempts, worker FROM results WHERE task = ? AND worker NOT NULL";
        let of_output =
            "SELECT task, attempt, worker FROM output WHERE task = ? ORDER BY attempt DESC";
        Ok(match first(of_result)? {
            None => first(of_output)?,
            found => found,
        })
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
        if page.is_full || cursor >= (ours, GIVEN_UP) {
            return Ok(());
        }
        let (start, limit) =
            (if cursor.0 == ours { cursor.1 } else { 0 }, self.limit_of(stream) as i64);
        let (key, task) = ((source, ours), TaskId(source.0));
        let overflow = if with_overflow { self.whole_overflow(key) } else { None };
        if start > limit && overflow.is_none() {
            page.cut.insert(task);
        }
        let mut select = self.db.prepare_cached(
            "SELECT position, offset, length, checksum FROM output
             WHERE task = ? AND attempt = ? AND worker = ? AND stream = ? AND position BETWEEN ? AND ?
             ORDER BY position",
        )?;
        // The mark of a cut lies at the limit.
        let last = limit - i64::from(overflow.is_some());
        let mut chunks = select.query(params![source.0, source.1, source.2, ours, start, last])?;
        while let Some(chunk) = chunks.next()? {
            if !page.has_room_for(source) {
                return Ok(());
            }
            let (position, offset, length, sum): (i64, i64, u32, Option<i64>) = chunk.try_into()?;
            let piece = self
                .log
                .read(offset, length)
                .map_err(|error| at(&self.dir.output_log(), &error))?;
            let is_whole =
                |piece: &Vec<u8>| sum.is_none_or(|sum| sum == checksum(key, position, piece));
            let Some(piece) = piece.filter(is_whole) else {
                page.lost.insert(task);
                page.next.within = (ours, GIVEN_UP);
                return Ok(());
            };
            page.add(source, stream, position, piece);
            if position == limit {
                page.cut.insert(task);
            }
        }
        if let Some((file, size)) = overflow {
            for offset in ((start - limit).max(0) as u64..size).step_by(PAGE_BYTES) {
                if !page.has_room_for(source) {
                    break;
                }
                let mut piece = vec![0; PAGE_BYTES.min((size - offset) as usize)];
                file.read_exact_at(&mut piece, offset).at(self.overflow_path(key).display())?;
                page.add(source, stream, limit + offset as i64, piece);
            }
        }
        Ok(())
    }
}
