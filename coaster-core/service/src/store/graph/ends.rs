//! What results mean for the tasks that wait: a turn, or the end of their hopes.

use coaster_engine::State;
use coaster_engine::problem::Result;
use coaster_engine::text::printable;
use coaster_protocol::TaskId;
use rusqlite::params;

use super::{ONE_TASK, PAGE};
use crate::store::Store;

/// Ends that are this near each other are looked up together.
const NEAR: u32 = 64;

/// Waits beside what is known of their targets.
const TARGETS: &str =
    "waits LEFT JOIN cohorts ON id = cohort LEFT JOIN results ON cohort = 0 AND task = up_to";

impl Store {
    /// Follows the results through that have come since the last call.
    pub(in crate::store) fn propagate(&mut self) -> Result<()> {
        // All that a failure takes with it first, or a gate could open on a cohort with such a task.
        while let Some(task) = self.graph.bad.pop() {
            for (gate, must_succeed) in self.gates_newly_behind(task)? {
                if must_succeed {
                    self.hold_back(gate, task)?;
                }
            }
        }
        let mut ended = std::mem::take(&mut self.graph.ended);
        ended.sort_unstable();
        for near in ended.chunk_by(|a, b| b - a <= NEAR) {
            let (low, high) = (near[0], near[near.len() - 1]);
            self.pass(ONE_TASK, low, high, |task| near.binary_search(&task).is_ok())?;
            let select = "SELECT id, frontier FROM cohorts WHERE frontier BETWEEN ? AND ?";
            for (cohort, frontier) in self.list::<(u32, u32)>(select, [low, high])? {
                if near.binary_search(&frontier).is_ok() {
                    let next = self.advance(cohort)?;
                    self.pass(cohort, frontier, next - 1, |_| true)?;
                }
            }
        }
        Ok(())
    }

    /// The gates that wait for a task, and whether for its success. It becomes the first bad one
    /// of its cohorts, and so no gate is found twice through one cohort.
    pub(super) fn gates_newly_behind(&mut self, task: u32) -> Result<Vec<(u32, bool)>> {
        let select =
            "SELECT gate, must_succeed FROM waits WHERE cohort = ? AND up_to BETWEEN ? AND ?";
        let mut gates = self.list(select, [ONE_TASK, task, task])?;
        for key in self.marks_of(task)? {
            let cohort = "SELECT id, first_bad FROM cohorts JOIN marks USING (key)
                WHERE key = ?1 AND task = ?2 AND ifnull(first_bad > ?2, true)";
            for (cohort, earlier) in self.list::<(u32, Option<u32>)>(cohort, params![key, task])? {
                self.write("UPDATE cohorts SET first_bad = ? WHERE id = ?", [task, cohort])?;
                gates.extend(self.list::<(u32, bool)>(
                    select,
                    [cohort, task, earlier.unwrap_or(u32::MAX) - 1],
                )?);
            }
        }
        Ok(gates)
    }

    /// For the cohorts that pass the filter.
    pub(super) fn find_first_bad(&self, filter: &str, values: impl rusqlite::Params) -> Result<()> {
        if self.tally.failed + self.tally.cancelled == 0 {
            return self
                .write(&format!("UPDATE cohorts SET first_bad = NULL WHERE {filter}"), values);
        }
        let update = format!(
            "UPDATE cohorts SET first_bad = (
                 SELECT task FROM marks CROSS JOIN results USING (task) WHERE marks.key = cohorts.key
                 AND task >= ifnull(first_bad, 0) AND state != 'done' ORDER BY marks.task LIMIT 1
             ) WHERE {filter}"
        );
        self.write(&update, values)
    }

    /// Moves a cohort's frontier past its tasks that have ended, and returns it.
    pub(super) fn advance(&self, cohort: u32) -> Result<u32> {
        let select = "SELECT coalesce(
                (SELECT task FROM marks m WHERE m.key = c.key AND task >= frontier
                 AND NOT EXISTS (SELECT 1 FROM results r WHERE r.task = m.task) ORDER BY task LIMIT 1),
                (SELECT max(task) + 1 FROM marks m WHERE m.key = c.key)
            ) FROM cohorts c WHERE id = ?";
        let frontier = self.value(select, [cohort])?.unwrap_or(1);
        self.write(
            "UPDATE cohorts SET frontier = ?1 WHERE id = ?2 AND frontier != ?1",
            [frontier, cohort],
        )?;
        Ok(frontier)
    }

    /// The waits for a cohort that end within these ids are over.
    fn pass(
        &mut self,
        cohort: u32,
        low: u32,
        high: u32,
        is_meant: impl Fn(u32) -> bool,
    ) -> Result<()> {
        let select = "SELECT up_to, gate FROM waits WHERE cohort = ?1 AND (up_to, gate) > (?2, ?3) AND up_to <= ?4
            ORDER BY up_to, gate LIMIT ?5";
        let mut after = (low, 0);
        loop {
            let page = self.list::<(u32, u32)>(select, [cohort, after.0, after.1, high, PAGE])?;
            for &(_, gate) in page.iter().filter(|(up_to, _)| is_meant(*up_to)) {
                self.write("UPDATE gates SET unmet = unmet - 1 WHERE first = ?", [gate])?;
                if let Some(last) =
                    self.value("SELECT last FROM gates WHERE first = ? AND unmet = 0", [gate])?
                {
                    self.release(gate, last)?;
                }
            }
            match page.get(PAGE as usize - 1) {
                Some(&last) => after = last,
                None => return Ok(()),
            }
        }
    }

    /// Cancels a gate's waiting tasks. Their error names the task at the root of it.
    fn hold_back(&mut self, gate: u32, cause: u32) -> Result<()> {
        let select = "SELECT state, error, extra ->> 'name' FROM results JOIN tasks ON id = task WHERE task = ?";
        let Some((state, error, name)) =
            self.list::<(String, Option<String>, Option<String>)>(select, [cause])?.pop()
        else {
            return Ok(());
        };
        let name = name.map(|name| format!(" ({})", printable(&name))).unwrap_or_default();
        let error = match (crate::store::state(&state)?, error) {
            (State::Cancelled, Some(error)) => error,
            (State::Cancelled, None) => {
                format!("held back by task {cause}{name}, which was cancelled")
            }
            _ => format!("held back by task {cause}{name}, which failed"),
        };
        let select =
            "SELECT s.first, s.last FROM gates g JOIN spans s ON s.first BETWEEN g.first AND g.last
            WHERE g.first = ? AND +turn ISNULL";
        for (first, last) in self.list(select, [gate])? {
            self.drop_held(first, last, Some(&error))?;
        }
        Ok(())
    }

    /// Cancels those of these unfinished tasks that the engine does not have, since they wait for others.
    pub(crate) fn cancel_held(&mut self, tasks: &[TaskId]) -> Result<()> {
        for &task in tasks {
            if self.graph.held > 0 && self.ticket(task)?.is_none() {
                self.drop_held(task.0, task.0, None)?;
            }
        }
        Ok(())
    }

    pub(super) fn drop_held(&mut self, first: u32, last: u32, error: Option<&str>) -> Result<()> {
        let insert = "INSERT OR IGNORE INTO results (task, state, attempts, error)
            SELECT id, 'cancelled', ifnull(attempts, 0), ? FROM tasks LEFT JOIN histories ON task = id
            WHERE id BETWEEN ? AND ? RETURNING task";
        let tasks = self.list::<(u32,)>(insert, params![error, first, last])?;
        tasks.iter().rev().for_each(|&(task,)| self.graph.note_end(task, State::Cancelled));
        let count = tasks.len() as u64;
        self.tally.queued -= count;
        self.tally.cancelled += count;
        self.graph.held -= count;
        self.graph.news.dropped += count;
        Ok(())
    }

    /// Works every cohort and gate out from the results as they are now.
    pub(super) fn reassess(&mut self) -> Result<()> {
        self.write("UPDATE cohorts SET frontier = 0, first_bad = NULL", [])?;
        self.find_first_bad("true", [])?;
        for cohort in 1..=self.value("SELECT max(id) FROM cohorts", [])?.unwrap_or(0) {
            self.advance(cohort)?;
        }
        self.assess(0)
    }

    /// Counts what the gates from one on still wait for, and acts on those that need not wait.
    pub(super) fn assess(&mut self, lowest: u32) -> Result<()> {
        self.write(
            &format!(
                "UPDATE gates SET unmet = (
                     SELECT count(*) FROM {TARGETS} WHERE gate = first AND ifnull(up_to >= frontier, task ISNULL)
                 ) WHERE first >= ?"
            ),
            [lowest],
        )?;
        if self.tally.failed + self.tally.cancelled > 0 {
            let select = format!(
                "SELECT gate, min(ifnull(first_bad, up_to)) FROM {TARGETS}
                 WHERE gate >= ? AND must_succeed AND (first_bad <= up_to OR state != 'done') GROUP BY gate"
            );
            for (gate, cause) in self.list(&select, [lowest])? {
                self.hold_back(gate, cause)?;
            }
            self.propagate()?;
        }
        self.release_all_from(lowest)
    }
}
