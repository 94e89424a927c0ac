//! What listings add to the tasks' rows: earlier attempts, the names of params, and recent ends.

use std::ops::RangeInclusive;

use coaster_engine::State;
use coaster_engine::problem::Result;
use coaster_protocol::{AttemptId, TaskId};
use rustc_hash::FxHashSet;

use super::Store;
use super::rows::{PAGE_BYTES, PAGE_ROWS, Row};
use super::tasks::Extra;

/// So many tasks are searched for params in one query.
const PAGE_TASKS: u32 = 50_000;

impl Store {
    /// The next page, up to a task. `attempts` is each one's number, and what belongs to the task
    /// is left empty.
    pub(crate) fn earlier_attempts(&self, after: AttemptId, last: TaskId) -> Result<Vec<Row>> {
        let mut select = self.db.prepare_cached(
            "SELECT task, attempt, error, exit_code, signal, site, pilot, node, started, ended,
                    cpu_seconds, max_rss_bytes
             FROM earlier_attempts LEFT JOIN workers w ON w.id = worker
             WHERE (task, attempt) > (?, ?) AND task <= ? ORDER BY task, attempt",
        )?;
        let mut found = select.query([after.task.0, after.number, last.0])?;
        let (mut rows, mut bytes) = (Vec::<Row>::new(), 0);
        while let Some(row) = found.next()? {
            let (id, attempts, error) = (TaskId(row.get(0)?), row.get(1)?, row.get(2)?);
            let shares_number =
                rows.last().is_some_and(|it| (it.id, it.attempts) == (id, attempts));
            if bytes >= PAGE_BYTES && !shares_number {
                break;
            }
            let row = Row {
                id,
                name: None,
                command: String::new(),
                state: if Option::is_none(&error) { State::Done } else { State::Failed },
                exit_code: row.get(3)?,
                signal: row.get(4)?,
                error,
                attempts,
                site: row.get(5)?,
                pilot: row.get(6)?,
                job_id: None,
                host: row.get(7)?,
                started: row.get(8)?,
                ended: row.get(9)?,
                cpu_seconds: row.get(10)?,
                max_rss_bytes: row.get(11)?,
                warning: None,
                params: Vec::new(),
            };
            bytes += row.bytes();
            rows.push(row);
        }
        self.add_job_ids(&mut rows)?;
        Ok(rows)
    }

    /// Of some tasks that follow one, up to `last`. Also says which it came to, if there are any.
    pub(crate) fn param_names(
        &self,
        after: TaskId,
        last: TaskId,
    ) -> Result<(Option<TaskId>, Vec<String>)> {
        let mut select = self
            .db
            .prepare_cached("SELECT id, extra FROM tasks WHERE id > ? AND id <= ? ORDER BY id")?;
        let mut found = select.query([after.0, last.0.min(after.0.saturating_add(PAGE_TASKS))])?;
        let (mut reached, mut names, mut known, mut bytes) =
            (None, vec![], FxHashSet::default(), 0);
        while bytes < PAGE_BYTES
            && let Some(row) = found.next()?
        {
            reached = Some(TaskId(row.get(0)?));
            for (name, _) in Extra::parse(row.get_ref(1)?.as_str_or_null()?)?.params {
                if !known.contains(&name) {
                    bytes += name.len() + 4;
                    known.insert(name.clone());
                    names.push(name);
                }
            }
        }
        Ok((reached, names))
    }

    /// The first tasks among `ids` that have a result, each with the bytes of its kept stdout.
    pub(crate) fn ended_among(&self, ids: &[RangeInclusive<u32>]) -> Result<Vec<(Row, i64)>> {
        let select = "SELECT task, (SELECT ifnull(sum(length), 0) FROM output o
                 WHERE (o.task, o.attempt, o.worker, stream) = (r.task, r.attempts, r.worker, 1))
             FROM results r WHERE task BETWEEN ? AND ? ORDER BY task LIMIT ?";
        let (mut rows, mut bytes) = (Vec::new(), 0);
        for ids in ids {
            let room = (PAGE_ROWS - rows.len()) as u32;
            let ended = self.list::<(u32, i64)>(select, [ids.start(), ids.end(), &room])?;
            for adjacent in ended.chunk_by(|a, b| a.0 + 1 == b.0) {
                let page = self.rows(TaskId(adjacent[0].0 - 1), false, adjacent.len())?;
                bytes += page.iter().map(Row::bytes).sum::<usize>();
                rows.extend(page.into_iter().zip(adjacent.iter().map(|&(_, length)| length)));
                // So also if the page was cut short.
                if rows.len() >= PAGE_ROWS || bytes >= PAGE_BYTES {
                    return Ok(rows);
                }
            }
        }
        Ok(rows)
    }
}
