//! What answers "why?": the failures by cause, a task's last words, and what it waits for.

use std::ops::RangeInclusive;

use bstr::BString;
use coaster_engine::RunningTask;
use coaster_engine::problem::Result;
use coaster_engine::task::Requirements;
use coaster_engine::text::brief;
use coaster_protocol::{Stream, TaskId};
use serde::{Deserialize, Serialize};

use super::bundles::MISHAPS;
use super::tasks::Extra;
use super::{Mishap, Row, Store};

const CAUSES: u32 = 20;
const AWAITED: u32 = 10;
const LONGEST_COMMAND: usize = 2000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cause {
    pub error: String,
    pub count: u32,
    pub first: TaskId,
    pub mishap: Option<Mishap>,
}

/// A task with its command cut short, no params, and the ends of its output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Glimpse {
    pub row: Row,
    pub stdout: BString,
    pub stderr: BString,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Details {
    #[serde(with = "crate::intake::as_json")]
    pub requirements: Requirements,
    /// Some unfinished tasks that it waits for. Of a group, only the first is here.
    pub awaited: Vec<TaskId>,
    /// It waits for a client's word.
    pub is_held: bool,
    pub has_files_for_output: bool,
}

impl Store {
    /// The commonest among these tasks, with the most common first.
    pub(crate) fn causes(&self, ids: &[RangeInclusive<u32>]) -> Result<Vec<Cause>> {
        // Each task that ran out of memory has a peak of its own in its error.
        let select =
            "SELECT iif(count(*) > 1 AND kind IS 'memory', 'out of memory', ifnull(error, '')),
                count(*), min(r.task), kind
            FROM json_each(?) ids CROSS JOIN results r
            ON state = 'failed' AND r.task BETWEEN ids.value ->> 'start' AND ids.value ->> 'end'
            LEFT JOIN mishaps m ON (m.task, m.attempt) = (r.task, r.attempts)
            GROUP BY iif(kind IS 'memory', NULL, ifnull(error, '')) ORDER BY 2 DESC, 3 LIMIT ?";
        let found = self.list(select, (serde_json::to_string(ids)?, CAUSES))?.into_iter();
        let cause = |(error, count, first, kind): (String, u32, u32, Option<String>)| {
            let mishap = MISHAPS.iter().find(|(_, name)| Some(*name) == kind.as_deref());
            Cause { error, count, first: TaskId(first), mishap: mishap.map(|it| it.0) }
        };
        Ok(found.map(cause).collect())
    }

    /// In the order of their ids, with up to so many bytes of each stream.
    pub(crate) fn glimpses(
        &self,
        ids: &[TaskId],
        bytes: usize,
        running: &[RunningTask],
    ) -> Result<Vec<Glimpse>> {
        let mut rows = Vec::new();
        for id in ids {
            let row = self.rows(TaskId(id.0.saturating_sub(1)), false, 1)?.pop();
            rows.extend(row.map(|row| Row {
                command: brief(&row.command, LONGEST_COMMAND),
                params: Vec::new(),
                ..row
            }));
        }
        rows.sort_by_key(|row| row.id);
        self.mark_running(&mut rows, running)?;
        let glimpse = |row| {
            let [stdout, stderr] =
                [Stream::Stdout, Stream::Stderr].map(|it| self.tail(&row, it, bytes));
            Ok(Glimpse { stdout: stdout?, stderr: stderr?, row })
        };
        rows.into_iter().map(glimpse).collect()
    }

    /// Of those that have ended. It reads every result.
    pub(crate) fn slowest(&self, most: u32) -> Result<Vec<TaskId>> {
        let select =
            "SELECT task FROM results WHERE started NOT NULL ORDER BY ended - started DESC LIMIT ?";
        Ok(self.list(select, [most])?.into_iter().map(|(task,)| TaskId(task)).collect())
    }

    pub(crate) fn details(&self, task: TaskId) -> Result<Details> {
        self.check_id(task)?;
        let select = "SELECT extra, defaults FROM tasks t JOIN submissions s ON s.id = submission WHERE t.id = ?";
        let (extra, defaults): (Option<String>, String) =
            self.db.query_one(select, [task.0], |row| row.try_into())?;
        let extra = Extra::parse(extra.as_deref())?;
        let select = "SELECT DISTINCT ifnull(frontier, up_to) AS task
            FROM waits LEFT JOIN cohorts ON id = cohort
            WHERE gate = (SELECT first FROM (SELECT first, last FROM gates WHERE first <= ?1 ORDER BY first DESC LIMIT 1) WHERE last >= ?1)
            AND ifnull(frontier, up_to) <= up_to
            AND NOT EXISTS (SELECT 1 FROM results r WHERE r.task = ifnull(frontier, up_to)) ORDER BY 1 LIMIT ?2";
        // A run of an old format has no graph.
        let has_graph = self.db.table_exists(None, "gates")?;
        let awaited = if has_graph { self.list(select, [task.0, AWAITED])? } else { Vec::new() };
        Ok(Details {
            requirements: extra.requirements.or(&serde_json::from_str(&defaults)?),
            awaited: awaited.into_iter().map(|(task,)| TaskId(task)).collect(),
            is_held: self.value::<u8>("SELECT bits FROM holds WHERE task = ?", [task.0])?.is_some(),
            has_files_for_output: extra.streams.is_some_and(|[_, out, err]| out.or(err).is_some()),
        })
    }
}
