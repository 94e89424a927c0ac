//! What `coaster report` reads: every result in turn, and the failures by cause.

use coaster_worker::protocol::{TaskId, WorkerId};

use super::Store;
use crate::problem::Result;

/// A task's last attempt, in Unix seconds.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Stint {
    pub worker: WorkerId,
    pub cores: u32,
    pub started: f64,
    pub ended: f64,
    pub has_failed: bool,
}

pub(crate) struct Cause {
    pub error: String,
    pub count: u32,
    pub first: TaskId,
}

impl Store {
    pub(crate) fn each_stint(&self, mut visit: impl FnMut(Stint)) -> Result<()> {
        let cores =
            self.all("SELECT shape ->> 'cores' FROM shapes ORDER BY id", |row| Ok(row.get(0)?))?;
        let mut select = self.db.prepare(
            "SELECT worker, shape, started, ended, state != 'done' FROM results JOIN tasks ON id = task WHERE started NOT NULL",
        )?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            let (worker, shape, started, ended, has_failed): (i64, u32, f64, f64, bool) =
                row.try_into()?;
            let cores = cores.get(shape as usize).copied().unwrap_or(1);
            visit(Stint { worker: WorkerId(worker), cores, started, ended, has_failed });
        }
        Ok(())
    }

    /// The commonest first.
    pub(crate) fn causes(&self, most: usize) -> Result<Vec<Cause>> {
        let select = format!(
            "SELECT ifnull(error, ''), count(*), min(task) FROM results WHERE state = 'failed' GROUP BY 1 ORDER BY 2 DESC, 3 LIMIT {most}"
        );
        self.all(&select, |row| {
            Ok(Cause { error: row.get(0)?, count: row.get(1)?, first: TaskId(row.get(2)?) })
        })
    }

    pub(crate) fn last_end(&self) -> Result<Option<f64>> {
        Ok(self.db.query_one("SELECT max(ended) FROM results", [], |row| row.get(0))?)
    }
}
