//! Tasks that wait for a client's word, and not for other tasks.

use coaster_engine::problem::Result;
use coaster_protocol::TaskId;
use rusqlite::params;

use crate::intake::Holds;
use crate::store::Store;

impl Store {
    /// Ends a submission whose tasks, from `first` on, wait for no other.
    pub(in crate::store) fn hold_from(&mut self, first: u32, holds: Holds) -> Result<()> {
        let last = self.tally.total() as u32;
        self.graph.draft = None;
        self.graph.held += u64::from(last - first + 1);
        self.write("INSERT INTO spans (first, last) VALUES (?, ?)", [first, last])?;
        self.write(
            "INSERT INTO holds (task, bits) SELECT id, ? FROM tasks WHERE id >= ?",
            params![holds.0, first],
        )
    }

    /// For tasks that have lost their results.
    pub(in crate::store) fn hold_again(&mut self, tasks: &[u32]) -> Result<()> {
        if self.value::<u8>("SELECT 1 FROM bundles WHERE holds != 0", [])?.is_none() {
            return Ok(());
        }
        for &task in tasks {
            let insert = "INSERT OR IGNORE INTO holds (task, bits) SELECT ?1, holds FROM bundles
                WHERE last = (SELECT min(last) FROM bundles WHERE last >= ?1)
                AND first <= ?1 AND holds != 0 RETURNING task";
            if self.value::<u32>(insert, [task])?.is_some() {
                self.withhold(task, task)?;
            }
        }
        Ok(())
    }

    /// Those that have no other hold take their turns. One that has ended keeps its holds, in case
    /// it is run again.
    pub(crate) fn lift_holds(&mut self, tasks: &[TaskId], holds: Holds) -> Result<()> {
        self.begin()?;
        let mut freed = Vec::new();
        for &TaskId(task) in tasks {
            let update = "UPDATE holds SET bits = bits & ~?1 WHERE task = ?2
                AND NOT EXISTS (SELECT 1 FROM results WHERE task = ?2) RETURNING bits";
            if self.value::<u8>(update, params![holds.0, task])? == Some(0) {
                self.write("DELETE FROM holds WHERE task = ?", [task])?;
                freed.push(task);
            }
        }
        for run in freed.chunk_by(|a, b| a + 1 == *b) {
            let (first, last) = (run[0], run[run.len() - 1]);
            self.withhold(first, last)?;
            self.release(first, last)?;
        }
        Ok(())
    }

    /// Cancels those that are held, as if by a failure: `resume --failed` brings them back.
    pub(crate) fn give_up_held(&mut self, tasks: &[(TaskId, String)]) -> Result<()> {
        self.begin()?;
        for (TaskId(task), why) in tasks {
            if self.value::<u8>("SELECT bits FROM holds WHERE task = ?", [task])?.is_some() {
                self.drop_held(*task, *task, Some(why))?;
            }
        }
        Ok(())
    }
}
