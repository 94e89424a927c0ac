//! Writing down what the engine records, and reading its pilots and workers back.

use std::time::Duration;

use coaster_engine::problem::Result;
use coaster_engine::units::Time;
use coaster_engine::{EndedAttempt, PilotRecord, Record, TaskResult, WorkerRecord};
use coaster_protocol::{Exit, Outcome, PilotId, Size, WorkerId};
use rusqlite::params;

use super::Store;

impl Store {
    pub fn record(&mut self, record: Record) -> Result<()> {
        self.begin()?;
        let seconds = |time: Option<Time>| time.map(Time::seconds);
        match record {
            Record::Output(worker, chunk) => self.add_output(worker, &chunk)?,
            Record::Result(result) => self.add_result(result)?,
            Record::Attempt(attempt) => self.add_attempt(attempt)?,
            Record::Ending(ending) => self.set_meta("ending", &ending)?,
            Record::Started(worker, attempt) => self.write(
                "REPLACE INTO starts (task, attempt, worker) VALUES (?, ?, ?)",
                params![attempt.task.0, attempt.number, worker.0],
            )?,
            Record::Requeued(task, history) => {
                self.forget_overflow(task.0);
                self.write(
                    "REPLACE INTO histories (task, attempts, failures, losses) VALUES (?, ?, ?, ?)",
                    params![task.0, history.attempts, history.failures, history.losses],
                )?;
            }
            Record::Worker(worker) => self.write(
                "REPLACE INTO workers (id, site, pilot, node, slots, cores, memory, gpus, joined, departed)
                 VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                params![
                    worker.id.0,
                    worker.site,
                    worker.pilot.map(|pilot| pilot.0),
                    worker.node,
                    worker.capacity.slots,
                    worker.capacity.cores,
                    i64::try_from(worker.capacity.memory).unwrap_or(i64::MAX),
                    worker.capacity.gpus,
                    worker.joined.seconds(),
                    seconds(worker.left),
                ],
            )?,
            Record::Pilot(pilot) => self.write(
                "REPLACE INTO pilots (id, site, first, element, job, nodes, walltime, ordered, submitted, started, ended)
                 VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                params![
                    pilot.id.0,
                    pilot.site,
                    pilot.first.0,
                    pilot.element,
                    pilot.job,
                    pilot.nodes,
                    pilot.walltime.map(|walltime| walltime.as_secs_f64()),
                    pilot.ordered.seconds(),
                    seconds(pilot.submitted),
                    seconds(pilot.started),
                    seconds(pilot.ended),
                ],
            )?,
        }
        Ok(())
    }

    pub fn pilots(&self) -> Result<Vec<PilotRecord>> {
        self.pilots_after(PilotId(0), u32::MAX)
    }

    pub(crate) fn pilots_after(&self, after: PilotId, most: u32) -> Result<Vec<PilotRecord>> {
        let select = format!(
            "SELECT id, site, first, element, job, nodes, walltime, ordered, submitted, started, ended
             FROM pilots WHERE id > {after} ORDER BY id LIMIT {most}"
        );
        self.all(&select, |row| {
            Ok(PilotRecord {
                id: PilotId(row.get(0)?),
                site: row.get(1)?,
                first: PilotId(row.get(2)?),
                element: row.get(3)?,
                job: row.get(4)?,
                nodes: row.get(5)?,
                walltime: time(row, 6)?.map(|time| time.0),
                ordered: time(row, 7)?.unwrap_or_default(),
                submitted: time(row, 8)?,
                started: time(row, 9)?,
                ended: time(row, 10)?,
            })
        })
    }

    pub fn workers(&self) -> Result<Vec<WorkerRecord>> {
        let mut workers = self.workers_after(None, u32::MAX)?;
        workers.sort_by_key(|worker| worker.joined);
        Ok(workers)
    }

    pub(crate) fn workers_after(
        &self,
        after: Option<WorkerId>,
        most: u32,
    ) -> Result<Vec<WorkerRecord>> {
        let filter = after.map_or(String::new(), |after| format!("WHERE id > {after}"));
        let select = format!(
            "SELECT id, site, pilot, node, slots, cores, memory, gpus, joined, departed
             FROM workers {filter} ORDER BY id LIMIT {most}"
        );
        self.all(&select, |row| {
            Ok(WorkerRecord {
                id: WorkerId(row.get(0)?),
                site: row.get(1)?,
                pilot: row.get::<_, Option<u32>>(2)?.map(PilotId),
                node: row.get(3)?,
                capacity: Size {
                    slots: row.get(4)?,
                    cores: row.get(5)?,
                    memory: row.get::<_, i64>(6)? as u64,
                    gpus: row.get(7)?,
                },
                joined: time(row, 8)?.unwrap_or_default(),
                left: time(row, 9)?,
            })
        })
    }

    pub(super) fn all<T>(
        &self,
        sql: &str,
        read: impl FnMut(&rusqlite::Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.db.prepare(sql)?.query_and_then([], read)?.collect()
    }

    fn add_result(&mut self, result: TaskResult) -> Result<()> {
        let (worker, outcome) = result.last.unzip();
        let outcome = outcome.as_ref();
        let mut printout = None;
        if outcome.is_some_and(|outcome| outcome.has_output) {
            self.last_printout += 1;
            printout = Some(self.last_printout);
            self.write(
                "INSERT INTO printouts (id, task) VALUES (?, ?)",
                params![printout, result.task.0],
            )?;
        }
        let Measures { exit_code, signal, started, ended, cpu, rss } = Measures::of(outcome);
        self.write(
            "INSERT INTO results (task, state, attempts, error, worker, exit_code, signal, started, ended,
                                  cpu_seconds, max_rss_bytes, printout, warning)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                result.task.0,
                result.state.name(),
                result.attempts,
                result.error,
                worker.map(|worker| worker.0),
                exit_code,
                signal,
started, ended, cpu, rss,
                printout,
                outcome.and_then(|outcome| outcome.warning.as_ref()),
            ],
        )?;
        self.tally.queued -= 1;
        *self.tally.of(result.state) += 1;
        Ok(())
    }

    /// One that is known already, be it as its task's result, is left as it is.
    fn add_attempt(&self, EndedAttempt { id, worker, error, outcome }: EndedAttempt) -> Result<()> {
        let Measures { exit_code, signal, started, ended, cpu, rss } =
            Measures::of(outcome.as_ref());
        self.write(
            "INSERT OR IGNORE INTO earlier_attempts (task, attempt, worker, error, exit_code, signal,
                                                     started, ended, cpu_seconds, max_rss_bytes)
             SELECT ?1, ?2, ?3, ?, ?, ?, ?, ?, ?, ?
             WHERE NOT EXISTS (SELECT 1 FROM results WHERE (task, attempts, worker) = (?1, ?2, ?3))",
            params![id.task.0, id.number, worker.0, error, exit_code, signal, started, ended, cpu, rss],
        )
    }

    pub(super) fn write(&self, sql: &str, values: impl rusqlite::Params) -> Result<()> {
        self.db.prepare_cached(sql)?.execute(values)?;
        Ok(())
    }
}

/// The columns that a result and an earlier attempt share.
struct Measures {
    exit_code: Option<i32>,
    signal: Option<i32>,
    started: Option<f64>,
    ended: Option<f64>,
    cpu: Option<f64>,
    rss: Option<i64>,
}

impl Measures {
    fn of(outcome: Option<&Outcome>) -> Measures {
        let (exit_code, signal) = match outcome.and_then(|outcome| outcome.exit) {
            Some(Exit::Code(code)) => (Some(code), None),
            Some(Exit::Signal(signal)) => (None, Some(signal)),
            None => (None, None),
        };
        let measured = outcome.filter(|outcome| outcome.exit.is_some());
        Measures {
            exit_code,
            signal,
            started: outcome.map(|outcome| outcome.started.as_secs_f64()),
            ended: outcome.map(|outcome| (outcome.started + outcome.wall).as_secs_f64()),
            cpu: measured.map(|outcome| outcome.cpu.as_secs_f64()),
            rss: measured.map(|outcome| outcome.max_rss as i64),
        }
    }
}

fn time(row: &rusqlite::Row, column: usize) -> Result<Option<Time>> {
    Ok(row.get::<_, Option<f64>>(column)?.map(Duration::try_from_secs_f64).transpose()?.map(Time))
}
