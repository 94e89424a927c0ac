//! Tasks' output: appended to one log as it arrives, and read back in bounded pages.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;

use bstr::BString;
use coaster_worker::protocol::{Chunk, Stream, TaskId, WorkerId};
use rusqlite::{OptionalExtension, params};
use serde::{Deserialize, Serialize};

use super::Store;
use crate::problem::{At, Result};

const PAGE_BYTES: usize = 1 << 20;
const PAGE_TASKS: i64 = 4096;

pub(super) struct Log {
    file: BufWriter<File>,
    end: i64,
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

/// How far a reader has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// The last task that is done with: its id, or its place among the ends.
    key: i64,
    /// The next stream and position in the task after it.
    within: (u8, i64),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Page {
    pub pieces: Vec<(Stream, BString)>,
    pub next: Cursor,
    /// There may be more to read at once.
    pub is_full: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PrintOrder {
    AsEnded,
    /// Waits for each task in turn.
    ById,
    /// Passes over unfinished tasks, for the end of a run.
    ByIdWithGaps,
}

/// Names the output of one attempt.
type Source = (u32, u32, i64);

fn number(stream: Stream) -> u8 {
    stream as u8 + 1
}

impl Store {
    pub(super) fn add_output(&mut self, worker: WorkerId, chunk: &Chunk) -> Result<()> {
        let Chunk { attempt, stream, position, bytes } = chunk;
        let mut insert =
            self.db.prepare_cached("INSERT OR IGNORE INTO output VALUES (?, ?, ?, ?, ?, ?, ?)")?;
        let (position, length) = (*position as i64, bytes.len() as i64);
        let values = params![
            attempt.task.0,
            attempt.number,
            worker.0,
            number(*stream),
            position,
            self.log.end,
            length
        ];
        // A worker that reconnects sends some chunks again.
        if insert.execute(values)? > 0 {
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
        let mut page = Page { pieces: Vec::new(), next: from, is_full: false };
        if let Some(source) = source {
            page.next.within.0 = number(stream);
            self.read_into(&mut page, &mut 0, source, stream)?;
        }
        Ok(page)
    }

    /// The output of finished tasks, each whole.
    pub fn printable(&self, order: PrintOrder, from: Cursor) -> Result<Page> {
        let mut select = self.db.prepare_cached(match order {
            PrintOrder::AsEnded => {
                "SELECT p.id, p.task, attempts, worker, printout IS p.id FROM printouts p
                 LEFT JOIN results r ON r.task = p.task WHERE p.id > ? ORDER BY p.id LIMIT ?"
            }
            PrintOrder::ById | PrintOrder::ByIdWithGaps => {
                "SELECT task, task, attempts, worker, printout NOT NULL FROM results
                 WHERE task > ? ORDER BY task LIMIT ?"
            }
        })?;
        let mut rows = select.query([from.key, PAGE_TASKS])?;
        let (mut page, mut bytes) = (Page { pieces: Vec::new(), next: from, is_full: false }, 0);
        while let Some(row) = rows.next()? {
            let key = row.get(0)?;
            if order == PrintOrder::ById && key != page.next.key + 1 {
                break;
            }
            if row.get(4)? {
                let source = (row.get(1)?, row.get(2)?, row.get(3)?);
                self.read_into(&mut page, &mut bytes, source, Stream::Stderr)?;
                if page.is_full {
                    break;
                }
            }
            page.next = Cursor { key, within: (0, 0) };
            if key - from.key >= PAGE_TASKS {
                page.is_full = true;
                break;
            }
        }
        Ok(page)
    }

    /// Goes on from the page's cursor to the end of `last`. Stops when the page is full.
    fn read_into(
        &self,
        page: &mut Page,
        bytes: &mut usize,
        source: Source,
        last: Stream,
    ) -> Result<()> {
        let mut select = self.db.prepare_cached(
            "SELECT stream, position, offset, length FROM output
             WHERE task = ? AND attempt = ? AND worker = ? AND (stream, position) >= (?, ?)
             ORDER BY stream, position",
        )?;
        let (stream, position) = page.next.within;
        let mut chunks = select.query(params![source.0, source.1, source.2, stream, position])?;
        while let Some(chunk) = chunks.next()? {
            let (stream, position, offset, length): (u8, i64, i64, u32) = chunk.try_into()?;
            if stream > number(last) {
                break;
            }
            if *bytes >= PAGE_BYTES {
                page.is_full = true;
                break;
            }
            let mut piece = vec![0; length as usize];
            let read = self.log.file.get_ref().read_exact_at(&mut piece, offset as u64);
            read.at(self.dir.output_log().display())?;
            *bytes += piece.len();
            page.pieces
                .push((if stream == 1 { Stream::Stdout } else { Stream::Stderr }, piece.into()));
            page.next.within = (stream, position + i64::from(length));
        }
        Ok(())
    }
}
