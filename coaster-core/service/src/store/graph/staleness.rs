//! Results that are out of date, since what their tasks come after is no longer what it was.

use std::collections::{BTreeMap, BTreeSet};

use coaster_engine::problem::Result;
use coaster_protocol::TaskId;
use rusqlite::params;

use super::ONE_TASK;
use crate::store::Store;

impl Store {
    /// Before a mend makes the graph anew. Each task gets a random weight, so that a set of them is
    /// known by its sum, and m tasks that wait for n are still compared in m + n.
    pub(in crate::store) fn note_old_waits(&self) -> Result<()> {
        self.db.execute_batch(
            "CREATE TEMP TABLE weights (task INTEGER PRIMARY KEY, weight INTEGER NOT NULL);
             INSERT INTO weights (task, weight) SELECT id, random() >> 32 FROM tasks",
        )?;
        self.sum_waits("old_sums")
    }

    fn sum_waits(&self, table: &str) -> Result<()> {
        Ok(self.db.execute_batch(&format!(
            "CREATE TEMP TABLE totals (cohort INTEGER, task INTEGER, total INTEGER, PRIMARY KEY (cohort, task));
             INSERT INTO totals (cohort, task, total)
             SELECT id, task, sum(weight) OVER (PARTITION BY id ORDER BY task)
             FROM cohorts JOIN marks USING (key) JOIN weights USING (task);
             CREATE TEMP TABLE {table} (first INTEGER PRIMARY KEY, last INTEGER, total INTEGER);
             INSERT INTO {table} (first, last, total)
             SELECT first, last, sum(ifnull(total, weight)) FROM gates JOIN waits w ON gate = first
             JOIN weights ON weights.task = up_to LEFT JOIN totals t ON t.cohort = w.cohort AND t.task = up_to
             GROUP BY first;
             DROP TABLE totals"
        ))?)
    }

    /// At the end of a mend, with its table of `lines`. Returns how many were done.
    pub(in crate::store) fn forget_outdated(&mut self) -> Result<u64> {
        self.sum_waits("new_sums")?;
        let [old, new] = ["old_sums", "new_sums"].map(|table| {
            format!("(SELECT iif(last >= task, total, NULL) FROM {table} WHERE first <= task ORDER BY first DESC LIMIT 1)")
        });
        self.db.execute_batch(&format!(
            "CREATE TEMP TABLE stale (task INTEGER PRIMARY KEY);
             CREATE TEMP TABLE passed (gate INTEGER PRIMARY KEY);
             INSERT INTO stale (task) SELECT task FROM lines JOIN results USING (task) WHERE {old} IS NOT {new};
             UPDATE cohorts SET first_bad = NULL"
        ))?;
        if self.stores_gates()? {
            let changed = "SELECT task FROM lines WHERE NOT is_same UNION SELECT task FROM stale";
            self.spread_staleness(changed, true)?;
            let repeated =
                "SELECT task FROM lines LEFT JOIN results USING (task) WHERE state ISNULL";
            self.spread_staleness(repeated, false)?;
        }
        let outdated = self.forget_results_where("task IN (SELECT task FROM stale)")?.1.done;
        self.db.execute_batch(
            "DROP TABLE stale; DROP TABLE passed; DROP TABLE weights; DROP TABLE old_sums; DROP TABLE new_sums",
        )?;
        Ok(outdated)
    }

    /// To all that comes after these tasks, however far, and perhaps by `after_any` too.
    fn spread_staleness(&mut self, select: &str, through_any: bool) -> Result<()> {
        let mut causes = self.list::<(u32,)>(select, [])?;
        causes.sort_unstable_by(|a, b| b.cmp(a));
        while let Some((task,)) = causes.pop() {
            for (gate, must_succeed) in self.gates_newly_behind(task)? {
                let pass = "INSERT OR IGNORE INTO passed (gate) VALUES (?)";
                if (must_succeed || through_any)
                    && self.db.prepare_cached(pass)?.execute([gate])? > 0
                {
                    let insert = "INSERT OR IGNORE INTO stale (task)
                        SELECT id FROM gates JOIN tasks ON id BETWEEN first AND last WHERE first = ? RETURNING task";
                    causes.extend(self.list::<(u32,)>(insert, [gate])?.into_iter().rev());
                }
            }
        }
        Ok(())
    }

    /// The gates that need the success of any of these tasks, each with one of them.
    fn gates_behind(&mut self, tasks: &[TaskId]) -> Result<BTreeMap<u32, u32>> {
        let (mut gates, mut seen) = (BTreeMap::new(), BTreeSet::new());
        if !self.stores_gates()? {
            return Ok(gates);
        }
        for task in BTreeSet::from_iter(tasks.iter().map(|task| task.0)) {
            let mut targets = vec![(ONE_TASK, task)];
            for key in self.marks_of(task)? {
                let select =
                    "SELECT id FROM cohorts JOIN marks USING (key) WHERE key = ? AND task = ?";
                let cohort = self.value::<u32>(select, params![key, task])?;
                targets.extend(cohort.filter(|&it| seen.insert(it)).map(|it| (it, u32::MAX)));
            }
            for (cohort, last) in targets {
                let select = "SELECT gate FROM waits WHERE cohort = ? AND up_to BETWEEN ? AND ? AND must_succeed";
                let found = self.list::<(u32,)>(select, [cohort, task, last])?;
                gates.extend(found.into_iter().map(|(gate,)| (gate, task)));
            }
        }
        Ok(gates)
    }

    /// For tasks that the user runs again by their ids. What was done after them stays done, since
    /// it may be dear and still right, and says so.
    pub(in crate::store) fn warn_those_behind(&mut self, tasks: &[TaskId]) -> Result<()> {
        for (gate, cause) in self.gates_behind(tasks)? {
            self.write(
                "UPDATE results SET warning = concat_ws('; ', warning, ?2) WHERE state = 'done'
                 AND task BETWEEN ?1 AND (SELECT last FROM gates WHERE first = ?1)
                 AND instr(ifnull(warning, ''), ?2) = 0",
                params![
                    gate,
                    format!("it may be out of date, since task {cause} was run again after it; to run it again as well, give its id to `resume --task`")
                ],
            )?;
        }
        Ok(())
    }

    /// A task that the engine has already, and one of these that it should come after.
    pub(in crate::store) fn ready_behind(
        &mut self,
        tasks: &[TaskId],
    ) -> Result<Option<(u32, u32)>> {
        let select = "SELECT id FROM gates g JOIN spans s ON s.first BETWEEN g.first AND g.last
            JOIN tasks ON id BETWEEN s.first AND s.last
            WHERE g.first = ? AND +turn NOT NULL AND NOT EXISTS (SELECT 1 FROM results WHERE task = id) LIMIT 1";
        for (gate, cause) in self.gates_behind(tasks)? {
            if let Some(task) = self.value(select, [gate])? {
                return Ok(Some((task, cause)));
            }
        }
        Ok(None)
    }
}
