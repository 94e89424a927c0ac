//! Writing down what the engine records, and reading its pilots and workers back.

use std::time::Duration;

use coaster_engine::problem::Result;
use coaster_engine::units::Time;
use coaster_engine::{EndedAttempt, PilotRecord, Record, State, TaskResult, WorkerRecord};
use coaster_protocol::{Exit, Outcome, PilotId, Size, TaskId, WorkerId};
use rusqlite::types::FromSql;
use rusqlite::{OptionalExtension, params};

use super::Store;

impl Store {
    pub fn record(&mut self, record: Record) -> Result<()> {
        self.begin()?;
        let seconds = |time: Option<Time>| time.map(Time::seconds);
        match record {
            Record::Output(worker, chunk) => self.add_output(worker, &chunk)?,
            Record::Result(result) => self.add_results([result].into_iter())?,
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
                "REPLACE INTO pilots (id, site, first, element, job, nodes, walltime, ordered, submitted, started, ended, cores)
                 VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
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
                    pilot.cores,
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
            "SELECT id, site, first, element, job, nodes, walltime, ordered, submitted, started, ended, cores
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
                cores: row.get(11)?,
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

    /// Several at once save looking their statement up.
    pub(crate) fn add_results(&mut self, results: impl Iterator<Item = TaskResult>) -> Result<()> {
        self.begin()?;
        let mut insert = self.db.prepare_cached(
            "INSERT INTO results (task, state, attempts, error, worker, exit_code, signal, started,
                 ended, cpu_seconds, max_rss_bytes, printout, warning)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        )?;
        for TaskResult { task: TaskId(task), state, error, attempts, last } in results {
            let (worker, outcome) = last.as_ref().map(|(worker, it)| (worker.0, it)).unzip();
            let mut printout = None;
            if outcome.is_some_and(|outcome| outcome.has_output) {
                self.last_printout += 1;
                printout = Some(self.last_printout);
                self.write("INSERT INTO printouts (id, task) VALUES (?, ?)", (printout, task))?;
            }
            if let Some(outcome) = outcome.filter(|_| state == State::Failed) {
                self.note_mishap(task, attempts, outcome)?;
            }
            let (code, signal, started, ended, cpu, rss) = measures(outcome);
            let (name, warning) = (state.name(), outcome.and_then(|it| it.warning.as_ref()));
            insert.execute((
                task, name, attempts, error, worker, code, signal, started, ended, cpu, rss,
                printout, warning,
            ))?;
            self.tally.queued -= 1;
            *self.tally.of(state) += 1;
            self.graph.note_end(task, state);
        }
        Ok(())
    }

    /// One that is known already, be it as its task's result, is left as it is.
    fn add_attempt(&self, EndedAttempt { id, worker, error, outcome }: EndedAttempt) -> Result<()> {
        let (code, signal, started, ended, cpu, rss) = measures(outcome.as_ref());
        self.write(
            "INSERT OR IGNORE INTO earlier_attempts (task, attempt, worker, shape, error, exit_code,
                 signal, started, ended, cpu_seconds, max_rss_bytes)
             SELECT ?1, ?2, ?3, shape, ?, ?, ?, ?, ?, ?, ? FROM tasks WHERE id = ?1
             AND NOT EXISTS (SELECT 1 FROM results WHERE (task, attempts, worker) = (?1, ?2, ?3))",
            (id.task.0, id.number, worker.0, error, code, signal, started, ended, cpu, rss),
        )
    }

    /// The same for a statement that is used often.
    pub(super) fn list<T>(&self, sql: &str, values: impl rusqlite::Params) -> Result<Vec<T>>
    where
        T: for<'a> TryFrom<&'a rusqlite::Row<'a>, Error = rusqlite::Error>,
    {
        let mut select = self.db.prepare_cached(sql)?;
        Ok(select.query_map(values, |row| row.try_into())?.collect::<Result<_, _>>()?)
    }

    /// The first column of the first row, unless there is none or it is null.
    pub(super) fn value<T: FromSql>(
        &self,
        sql: &str,
        values: impl rusqlite::Params,
    ) -> Result<Option<T>> {
        Ok(self.db.prepare_cached(sql)?.query_row(values, |row| row.get(0)).optional()?.flatten())
    }

    pub(super) fn write(&self, sql: &str, values: impl rusqlite::Params) -> Result<()> {
        self.db.prepare_cached(sql)?.execute(values)?;
        Ok(())
    }
}

type Seconds = Option<f64>;

/// The exit code, the signal, the start, the end, the processor time and the peak memory.
fn measures(
    outcome: Option<&Outcome>,
) -> (Option<i32>, Option<i32>, Seconds, Seconds, Seconds, Option<i64>) {
    let Some(Outcome { exit, started, wall, cpu, max_rss, .. }) = outcome else {
        return Default::default();
    };
    let (code, signal) = match *exit {
        Some(Exit::Code(code)) => (Some(code), None),
        Some(Exit::Signal(signal)) => (None, Some(signal)),
        None => (None, None),
    };
    let [started, ended, cpu] =
        [*started, *started + *wall, *cpu].map(|time| Some(time.as_secs_f64()));
    (code, signal, started, ended, exit.and(cpu), exit.and(Some(*max_rss as i64)))
}

fn time(row: &rusqlite::Row, column: usize) -> Result<Option<Time>> {
    Ok(row.get::<_, Option<f64>>(column)?.map(Duration::try_from_secs_f64).transpose()?.map(Time))
}
