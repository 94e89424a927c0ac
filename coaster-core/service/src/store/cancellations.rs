//! What the user has cancelled. It is on disk before the command is answered, and so before a
//! running task has ended and has its result.

use coaster_engine::problem::Result;
use coaster_protocol::TaskId;
use rustc_hash::FxHashMap;

use super::Store;

impl Store {
    /// `attempts` has the starts of those that run. An id that is no task's cancels nothing.
    pub(crate) fn note_cancelled_tasks(
        &mut self,
        ids: &[TaskId],
        attempts: &FxHashMap<TaskId, u32>,
    ) -> Result<()> {
        if ids.iter().any(|&id| self.check_id(id).is_err()) {
            return Ok(());
        }
        self.begin()?;
        let unfinished = self.unfinished(ids)?;
        for &id in &unfinished {
            let attempts = attempts.get(&id).copied().unwrap_or(0);
            self.write(
                "INSERT OR IGNORE INTO cancellations (task, attempts) VALUES (?, ?)",
                [id.0, attempts],
            )?;
        }
        self.cancel_held(&unfinished)
    }

    pub(crate) fn note_cancelled_run(&mut self) -> Result<()> {
        self.set_meta("is_cancelled", &true)
    }

    /// Those that a core left without a result. A core that lives gives them theirs.
    pub(super) fn unsettled_cancellations(&self) -> Result<u64> {
        if self.owned.is_some() {
            return Ok(0);
        }
        let select = "SELECT count(*) FROM cancellations c
            WHERE NOT EXISTS (SELECT 1 FROM results r WHERE r.task = c.task)";
        Ok(self.db.query_one(select, [], |row| row.get::<_, u32>(0))?.into())
    }

    pub(crate) fn settle_cancellations(&mut self) -> Result<()> {
        self.begin()?;
        let settled = self.db.execute(
            "INSERT OR IGNORE INTO results (task, state, attempts)
             SELECT task, 'cancelled', max(c.attempts, ifnull(h.attempts, 0))
             FROM cancellations c LEFT JOIN histories h USING (task)",
            [],
        )?;
        self.db.execute_batch("DELETE FROM cancellations")?;
        self.tally.queued -= settled as u64;
        self.tally.cancelled += settled as u64;
        Ok(())
    }
}
