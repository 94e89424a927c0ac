//! The rows of `coaster results`.

use std::ops::RangeInclusive;

use coaster_engine::problem::Result;
use coaster_engine::text::command_line;
use coaster_engine::{Ending, RunningTask, State, Tally};
use coaster_protocol::TaskId;
use serde::{Deserialize, Serialize};

use super::Store;
use super::tasks::{Extra, command};

pub(super) const PAGE_ROWS: usize = 2000;
pub(super) const PAGE_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub id: TaskId,
    pub name: Option<String>,
    pub command: String,
    pub state: State,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub error: Option<String>,
    pub attempts: u32,
    pub site: Option<String>,
    pub pilot: Option<u32>,
    pub job_id: Option<String>,
    pub host: Option<String>,
    pub started: Option<f64>,
    pub ended: Option<f64>,
    pub cpu_seconds: Option<f64>,
    pub max_rss_bytes: Option<i64>,
    pub warning: Option<String>,
    pub params: Vec<(String, String)>,
}

/// How many tasks have a warning, and the first of them.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Warnings {
    pub count: u64,
    pub first: Option<Row>,
    /// The first that was cancelled because of another.
    pub held_back: Option<Row>,
}

impl Row {
    /// In seconds, to the microsecond.
    pub fn duration(&self) -> Option<f64> {
        Some(((self.ended? - self.started?) * 1e6).round() / 1e6)
    }

    /// No less than it takes in a reply.
    pub(super) fn bytes(&self) -> usize {
        let texts = [&self.name, &self.error, &self.site, &self.job_id, &self.host, &self.warning];
        let params = self.params.iter().flat_map(|(name, value)| [name, value]);
        let texts = texts.into_iter().flatten().chain(params).chain([&self.command]);
        100 + texts.map(|text| text.len() + 3).sum::<usize>()
    }
}

impl Store {
    /// Adds to a page of rows what only the engine knows.
    pub(crate) fn mark_running(&self, rows: &mut [Row], running: &[RunningTask]) -> Result<()> {
        let mut select =
            self.db.prepare_cached("SELECT site, pilot, node FROM workers WHERE id = ?")?;
        for RunningTask { attempt, worker, started, .. } in running {
            if let Ok(place) = rows.binary_search_by_key(&attempt.task, |row| row.id)
                && let row @ Row { state: State::Queued, .. } = &mut rows[place]
            {
                (row.site, row.pilot, row.host) =
                    select.query_one([worker.0], |found| found.try_into())?;
                row.state = State::Running;
                row.attempts = attempt.number;
                row.started = Some(started.seconds());
            }
        }
        self.add_job_ids(rows)
    }

    pub fn warnings(&self, ids: &[RangeInclusive<u32>]) -> Result<Warnings> {
        let mut select = self.db.prepare_cached(
            "SELECT count(*), min(task) FROM results WHERE warning NOT NULL AND task BETWEEN ? AND ?",
        )?;
        let mut warnings = Warnings::default();
        // No index has these.
        let has_cancelled = self.meta::<Tally>("tally")?.is_some_and(|tally| tally.cancelled > 0);
        let held_back = "SELECT task FROM results
            WHERE task BETWEEN ? AND ? AND state = 'cancelled' AND error NOT NULL LIMIT 1";
        for ids in ids {
            if has_cancelled
                && warnings.held_back.is_none()
                && let Some(task) = self.value::<u32>(held_back, [ids.start(), ids.end()])?
            {
                warnings.held_back = self.rows(TaskId(task - 1), false, 1)?.pop();
            }
            let (count, first): (u32, Option<u32>) =
                select.query_one([ids.start(), ids.end()], |row| row.try_into())?;
            warnings.count += u64::from(count);
            if let (None, Some(first)) = (&warnings.first, first) {
                warnings.first = self.rows(TaskId(first - 1), false, 1)?.pop();
            }
        }
        Ok(warnings)
    }

    /// The next page of rows in id order; empty at the end.
    pub fn rows(&self, after: TaskId, only_failed: bool, most: usize) -> Result<Vec<Row>> {
        let unfinished = match self.ending()? {
            Some(Ending::Cancelled) => State::Cancelled,
            _ => State::Queued,
        };
        let (source, filter) = if only_failed {
            ("results r CROSS JOIN tasks t", "state = 'failed' AND r.task > ? ORDER BY r.task")
        } else {
            ("tasks t LEFT JOIN results r", "t.id > ? ORDER BY t.id")
        };
        let mut select = self.db.prepare_cached(&format!(
            "SELECT t.id, extra, command, state, exit_code, signal, error,
                    ifnull(r.attempts, max(ifnull(h.attempts, 0), ifnull(c.attempts, 0))), site, pilot, node, started, ended,
                    cpu_seconds, max_rss_bytes, warning, c.task NOT NULL
             FROM {source} ON r.task = t.id LEFT JOIN histories h ON h.task = t.id
             LEFT JOIN cancellations c ON c.task = t.id
             LEFT JOIN workers w ON w.id = worker WHERE {filter}"
        ))?;
        let mut found = select.query([after.0])?;
        let (mut rows, mut bytes) = (Vec::new(), 0);
        while rows.len() < PAGE_ROWS.min(most)
            && bytes < PAGE_BYTES
            && let Some(row) = found.next()?
        {
            let state = row.get_ref(3)?.as_str_or_null()?.map(super::state);
            let is_cancelled = self.owned.is_none() && row.get(16)?;
            let unfinished = if is_cancelled { State::Cancelled } else { unfinished };
            let Extra { name, params, .. } = Extra::parse(row.get_ref(1)?.as_str_or_null()?)?;
            let row = Row {
                id: TaskId(row.get(0)?),
                name,
                command: command_line(&command(row.get_ref(2)?.as_blob()?)),
                state: state.transpose()?.unwrap_or(unfinished),
                exit_code: row.get(4)?,
                signal: row.get(5)?,
                error: row.get(6)?,
                attempts: row.get(7)?,
                site: row.get(8)?,
                pilot: row.get(9)?,
                job_id: None,
                host: row.get(10)?,
                started: row.get(11)?,
                ended: row.get(12)?,
                cpu_seconds: row.get(13)?,
                max_rss_bytes: row.get(14)?,
                warning: row.get(15)?,
                params,
            };
            bytes += row.bytes();
            rows.push(row);
        }
        self.add_job_ids(&mut rows)?;
        Ok(rows)
    }
}
