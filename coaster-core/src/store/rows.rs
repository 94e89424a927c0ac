//! The rows of `coaster results`.

use coaster_worker::protocol::TaskId;
use serde::{Deserialize, Serialize};

use super::Store;
use super::tasks::{Extra, command};
use crate::engine::{Ending, RunningTask, State};
use crate::problem::Result;
use crate::text::command_line;

const PAGE_ROWS: usize = 2000;
const PAGE_BYTES: usize = 1 << 20;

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
    pub host: Option<String>,
    pub started: Option<f64>,
    pub ended: Option<f64>,
    pub cpu_seconds: Option<f64>,
    pub max_rss_bytes: Option<i64>,
}

impl Row {
    /// Adds what only the engine knows.
    pub(crate) fn mark_running(&mut self, task: RunningTask) {
        (self.state, self.attempts, self.started) =
            (State::Running, task.attempts, Some(task.started));
        (self.site, self.host) = (Some(task.site), Some(task.host));
        self.pilot = task.pilot.map(|pilot| pilot.0);
    }
}

impl Store {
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
                    coalesce(r.attempts, h.attempts, 0), site, pilot, node, started, ended,
                    cpu_seconds, max_rss_bytes
             FROM {source} ON r.task = t.id LEFT JOIN histories h ON h.task = t.id
             LEFT JOIN workers w ON w.id = worker WHERE {filter}"
        ))?;
        let mut found = select.query([after.0])?;
        let (mut rows, mut bytes) = (Vec::new(), 0);
        while rows.len() < PAGE_ROWS.min(most)
            && bytes < PAGE_BYTES
            && let Some(row) = found.next()?
        {
            let state = row.get_ref(3)?.as_str_or_null()?.map(super::state);
            let row = Row {
                id: TaskId(row.get(0)?),
                name: Extra::parse(row.get_ref(1)?.as_str_or_null()?)?.name,
                command: command_line(&command(row.get_ref(2)?.as_blob()?)),
                state: state.transpose()?.unwrap_or(unfinished),
                exit_code: row.get(4)?,
                signal: row.get(5)?,
                error: row.get(6)?,
                attempts: row.get(7)?,
                site: row.get(8)?,
                pilot: row.get(9)?,
                host: row.get(10)?,
                started: row.get(11)?,
                ended: row.get(12)?,
                cpu_seconds: row.get(13)?,
                max_rss_bytes: row.get(14)?,
            };
            bytes += row.command.len() + row.name.as_ref().map_or(0, String::len);
            rows.push(row);
        }
        Ok(rows)
    }
}
