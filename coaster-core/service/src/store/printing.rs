//! Following some of a run's tasks as they end: their output, each whole, and their states.

use std::ops::RangeInclusive;

use coaster_engine::Tally;
use coaster_engine::problem::Result;
use coaster_protocol::Stream;
use serde::{Deserialize, Serialize};

use super::output::{Cursor, Page};
use super::{Store, state};

const PAGE_TASKS: i64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PrintOrder {
    AsEnded,
    /// Waits for each task in turn.
    ById,
    /// Passes over unfinished tasks, for the end of a run.
    ByIdWithGaps,
}

/// The tasks that a reader follows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Selection {
    /// In order. A submission has several where another came between its batches.
    pub ids: Vec<RangeInclusive<u32>>,
    /// What had ended before the reader came is not printed.
    pub since: i64,
    pub order: PrintOrder,
}

impl Selection {
    fn first_from(&self, id: i64) -> Option<i64> {
        let range = self.ids.get(self.ids.partition_point(|range| i64::from(*range.end()) < id))?;
        Some(id.max((*range.start()).into()))
    }
}

impl Store {
    /// For [`Selection::since`].
    pub(crate) fn printouts(&self) -> i64 {
        self.last_printout
    }

    pub fn printable(&self, selection: &Selection, from: Cursor) -> Result<Page> {
        let (sql, before) = match selection.order {
            PrintOrder::AsEnded => (
                "SELECT p.id, p.task, attempts, worker, printout IS p.id FROM printouts p
                 LEFT JOIN results r ON r.task = p.task WHERE p.id > max(?1, ?2) ORDER BY p.id",
                from.key,
            ),
            PrintOrder::ById | PrintOrder::ByIdWithGaps => (
                "SELECT task, task, attempts, worker, ifnull(printout > ?2, 0) FROM results
                 WHERE task > ?1 ORDER BY task",
                selection.first_from(from.key + 1).map_or(i64::MAX, |id| id - 1),
            ),
        };
        let mut select = self.db.prepare_cached(sql)?;
        let mut rows = select.query([before, selection.since])?;
        let (mut page, mut tasks) = (Page::at(from), 0);
        while !page.is_full
            && let Some(row) = rows.next()?
        {
            let (key, task): (i64, u32) = (row.get(0)?, row.get(1)?);
            let awaited = selection.first_from(page.next.key + 1);
            if selection.order == PrintOrder::ById && awaited.is_none_or(|id| id < key) {
                break;
            }
            let is_due = row.get(4)? && selection.first_from(task.into()) == Some(task.into());
            let source = match page.next.begun {
                None if is_due => Some((task, row.get(2)?, row.get(3)?)),
                begun => begun,
            };
            if let Some(source) = source {
                for stream in [Stream::Stdout, Stream::Stderr] {
                    self.read_into(&mut page, source, stream, true)?;
                }
                if page.is_full {
                    break;
                }
                self.forget_overflow(task);
            }
            tasks += 1;
            page.next = Cursor { key, ..Cursor::default() };
            page.is_full = tasks >= PAGE_TASKS;
        }
        Ok(page)
    }

    /// Counts the selected tasks from `after` up to the first that is unfinished, and returns the last id counted.
    pub fn finished(&self, selection: &Selection, mut after: u32) -> Result<(u32, Tally)> {
        let mut select = self.db.prepare_cached("SELECT state FROM results WHERE task = ?")?;
        let mut tally = Tally::default();
        while tally.total() < 16 * PAGE_TASKS as u64
            && let Some(id) = selection.first_from(i64::from(after) + 1)
            && let Some(row) = select.query([id])?.next()?
        {
            *tally.of(state(row.get_ref(0)?.as_str()?)?) += 1;
            after = id as u32;
        }
        Ok((after, tally))
    }
}
