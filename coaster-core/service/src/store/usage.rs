//! What a report is made from: attempts a page at a time.

use coaster_engine::Tally;
use coaster_engine::problem::Result;
use coaster_protocol::{AttemptId, TaskId, WorkerId};
use serde::{Deserialize, Serialize};

use super::Store;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fate {
    Running,
    Done,
    /// Or was cancelled.
    Failed,
    /// It is not its task's last.
    Repeated,
}

/// The time that an attempt held on a worker, in Unix seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stint {
    pub attempt: AttemptId,
    pub worker: WorkerId,
    pub cores: u32,
    pub started: f64,
    pub ended: f64,
    pub cpu_seconds: Option<f64>,
    pub fate: Fate,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Overview {
    pub created: f64,
    pub tally: Tally,
    /// Among the attempts that have ended.
    pub last_start: Option<f64>,
    pub last_end: Option<f64>,
    /// Present if the run is live.
    pub running: Option<Vec<Stint>>,
}

impl Store {
    pub fn overview(&self, running: Option<Vec<Stint>>) -> Result<Overview> {
        let select = "SELECT max(started), max(ended) FROM
            (SELECT started, ended FROM results UNION ALL SELECT started, ended FROM earlier_attempts)";
        let (last_start, last_end) = self.db.query_one(select, [], |row| row.try_into())?;
        Ok(Overview {
            created: self.run()?.created,
            tally: self.tally()?,
            last_end,
            last_start,
            running,
        })
    }

    /// All attempts at the `most` tasks that follow one.
    pub(crate) fn stints_after(&self, after: TaskId, most: u32) -> Result<Vec<Stint>> {
        let cores =
            self.all("SELECT shape ->> 'cores' FROM shapes ORDER BY id", |row| Ok(row.get(0)?))?;
        let filter = format!("started NOT NULL AND task > {after} AND task <= {after} + {most}");
        let select = format!(
            "SELECT task, attempts, worker, shape, started, ended, cpu_seconds, state = 'done'
             FROM results JOIN tasks ON id = task WHERE {filter} UNION ALL
             SELECT task, attempt, worker, shape, started, ended, cpu_seconds, NULL
             FROM earlier_attempts WHERE {filter}"
        );
        self.all(&select, |row| {
            let (task, number, worker, shape, started, ended, cpu_seconds, is_done) =
                row.try_into()?;
            let cores = cores.get::<usize>(u32::try_into(shape)?).copied().unwrap_or(1);
            let fate = match is_done {
                Some(true) => Fate::Done,
                Some(false) => Fate::Failed,
                None => Fate::Repeated,
            };
            let attempt = AttemptId { task: TaskId(task), number };
            Ok(Stint {
                attempt,
                worker: WorkerId(worker),
                cores,
                started,
                ended,
                cpu_seconds,
                fate,
            })
        })
    }
}
