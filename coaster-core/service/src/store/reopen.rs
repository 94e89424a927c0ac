//! Opening a run again: making sure that it is whole, and readying its unfinished tasks.

use std::fs::{self, File};
use std::io;

use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::task::{QueueKey, Requirements};
use coaster_engine::{Past, Tally};
use coaster_protocol::{AttemptId, Context, TaskId, WorkerId};
use rusqlite::params;
use rustix::io::Errno;

use super::tasks::{Extra, SubmissionId, stored_env};
use super::{RunDir, Store, damaged, lock, own, private_file};

const PAGE_ROWS: i64 = 4096;

impl Store {
    /// Reads the whole run, and fails if any of it is damaged.
    pub fn verify(&self) -> Result<()> {
        let check = || -> Result<_> {
            let verdict: String =
                self.db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
            let (tasks, results, end): (i64, i64, i64) = self.db.query_one(
                "SELECT (SELECT count(*) FROM tasks), (SELECT count(*) FROM results),
                        (SELECT ifnull(max(offset + length), 0) FROM output)",
                [],
                |row| row.try_into(),
            )?;
            let counts = (self.tally.total() as i64, self.tally.finished() as i64);
            Ok(match () {
                () if verdict != "ok" => Some(verdict.replace('\n', " ")),
                () if (tasks, results) != counts => Some("its counts of tasks disagree".to_owned()),
                () if end > self.log.end => Some("output.log is shorter than it says".to_owned()),
                () => None,
            })
        };
        let flaw = check().unwrap_or_else(|problem| Some(problem.what));
        flaw.map_or(Ok(()), |flaw| Err(damaged(flaw).at(self.dir.database().display())))
    }

    /// For the run's owner only. What it changes is undone unless it is committed.
    pub fn open(dir: &RunDir) -> Result<Store> {
        let open = || -> Result<_> {
            let log = private_file().create(true).open(dir.output_log())?;
            let (db, owned) = own(&dir.database())?;
            let mut store = Store { owned, ..Store::new(db, dir, log)? };
            if store.db.pragma_query_value(None, "journal_mode", |row| row.get::<_, String>(0))?
                != "wal"
            {
                store.db.execute_batch("PRAGMA journal_mode = OFF")?;
            }
            store.start_journal()?;
            store.migrate()?;
            store.settle_cancellations()?;
            Ok(store)
        };
        open().at(dir.database().display())
    }

    /// Opens a copy that has no output, for trying changes out.
    pub(crate) fn copy(dir: &RunDir, to: &RunDir) -> Result<Store> {
        for (file, copy) in [(dir.database(), to.database()), (dir.journal(), to.journal())] {
            if file.exists() {
                fs::copy(file, &copy).at(copy.display())?;
            }
        }
        Store::open(to)
    }

    /// Whether another program, such as `sqlite3`, has a lock on the database.
    pub(crate) fn is_held(dir: &RunDir) -> bool {
        let file = File::options().write(true).open(dir.database());
        file.is_ok_and(|file| matches!(lock(&file), Err(Errno::AGAIN | Errno::ACCESS)))
    }

    /// Puts copies in the place of the database's files. Whoever has them open, be it `sqlite3` or
    /// an earlier owner that was only frozen, then holds files that nobody reads.
    pub(crate) fn disown_files(dir: &RunDir) -> Result<()> {
        let copy = dir.path().join("run.db.new");
        for path in [dir.database(), dir.journal()].iter().filter(|path| path.exists()) {
            let replace = || {
                let mut file = private_file().create(true).truncate(true).open(&copy)?;
                io::copy(&mut File::open(path)?, &mut file)?;
                file.sync_all()?;
                fs::rename(&copy, path)
            };
            replace().inspect_err(|_| drop(fs::remove_file(&copy))).at(copy.display())?;
        }
        // Some file systems cannot sync a folder.
        let _ = File::open(dir.path()).and_then(|folder| folder.sync_all());
        Ok(())
    }

    pub fn past(&self) -> Result<Past> {
        let select = "SELECT s.worker, s.task, s.attempt FROM starts s LEFT JOIN histories h ON h.task = s.task
                      WHERE s.attempt > ifnull(h.attempts, 0)
                      AND NOT EXISTS (SELECT 1 FROM results r WHERE r.task = s.task)";
        let starts = self.all(select, |row| {
            Ok((
                WorkerId(row.get(0)?),
                AttemptId { task: TaskId(row.get(1)?), number: row.get(2)? },
            ))
        })?;
        Ok(Past { tally: self.tally, pilots: self.pilots()?, workers: self.workers()?, starts })
    }

    /// The sites where pilots or workers may still be alive.
    pub(crate) fn sites_in_use(&self) -> Result<Vec<String>> {
        let select = "SELECT site FROM pilots WHERE ended ISNULL UNION SELECT site FROM workers WHERE departed ISNULL";
        self.all(select, |row| Ok(row.get(0)?))
    }

    /// Queues the failed tasks again if so wanted, and these however they ended, with all their
    /// retries. What they held back comes back, and is held back again if it has another cause.
    /// What a client gave up comes back only with the failures.
    pub(crate) fn forget_results(
        &mut self,
        failures: bool,
        ids: &[TaskId],
    ) -> Result<(Vec<u32>, Tally)> {
        if !failures && ids.is_empty() {
            return Ok(Default::default());
        }
        ids.iter().try_for_each(|&id| self.check_id(id))?;
        self.propagate()?;
        let list = serde_json::to_string(ids)?;
        let forgotten = self.forget_results_where(&format!(
            "(({failures} AND state = 'failed') OR (state = 'cancelled' AND error NOT NULL
                  AND ({failures} OR task NOT IN (SELECT task FROM holds)))
              OR task IN (SELECT value FROM json_each('{list}')))"
        ))?;
        self.hold_again(&forgotten.0)?;
        self.warn_those_behind(ids)?;
        self.count_retired()?;
        Ok(forgotten)
    }

    /// The same while an engine runs. Returns how many are queued again, or a refusal.
    pub(crate) fn rerun(&mut self, failures: bool, ids: &[TaskId]) -> Result<Result<u64>> {
        if let Some((task, cause)) = self.ready_behind(ids)? {
            let what = format!("task {task} comes after task {cause}, and may have started");
            return Ok(Err(Problem::new(what).remedy("wait until it has ended, or cancel it")));
        }
        let before = self.tally.queued;
        let (tasks, forgotten) = self.forget_results(failures, ids)?;
        self.requeue(&tasks, forgotten)?;
        Ok(Ok(self.tally.queued.saturating_sub(before)))
    }

    /// Returns those tasks, and how they had ended.
    pub(super) fn forget_results_where(&mut self, filter: &str) -> Result<(Vec<u32>, Tally)> {
        self.begin()?;
        let select = format!("SELECT state, count(*) FROM results WHERE {filter} GROUP BY state");
        let counts = self.all(&select, |row| {
            Ok((super::state(row.get_ref(0)?.as_str()?)?, row.get::<_, u32>(1)?))
        })?;
        let tasks = self
            .all(&format!("SELECT task FROM results WHERE {filter} ORDER BY task"), |row| {
                Ok(row.get(0)?)
            })?;
        self.db.execute_batch(&format!(
            "INSERT OR IGNORE INTO earlier_attempts (task, attempt, worker, shape, error, exit_code,
                 signal, started, ended, cpu_seconds, max_rss_bytes)
             SELECT task, attempts, worker, shape, ifnull(error, nullif(state, 'done')), exit_code,
                 signal, started, ended, cpu_seconds, max_rss_bytes
             FROM results JOIN tasks ON id = task WHERE worker NOT NULL AND {filter};
             REPLACE INTO histories (task, attempts, failures, losses)
             SELECT task, max(r.attempts, ifnull(h.attempts, 0)), 0, 0
             FROM results r LEFT JOIN histories h USING (task) WHERE {filter};
             DELETE FROM cancellations WHERE task IN (SELECT task FROM results WHERE {filter});
             DELETE FROM results WHERE {filter}"
        ))?;
        let mut forgotten = Tally::default();
        for (state, count) in counts {
            *self.tally.of(state) -= u64::from(count);
            *forgotten.of(state) += u64::from(count);
            self.tally.queued += u64::from(count);
        }
        Ok((tasks, forgotten))
    }

    /// Shows `change` what each submission with unfinished tasks shares, and keeps the
    /// environment and the umask that it returns.
    pub fn review_contexts(
        &mut self,
        mut change: impl FnMut(&Context) -> Option<Context>,
    ) -> Result<()> {
        self.begin()?;
        let select = "SELECT DISTINCT submission FROM tasks
            WHERE NOT EXISTS (SELECT 1 FROM results WHERE task = id)";
        for id in self.all(select, |row| Ok(SubmissionId(row.get(0)?)))? {
            if let Some(new) = change(&self.submission(id)?.0) {
                let update = "UPDATE submissions SET env = ?, umask = ? WHERE id = ?";
                self.write(update, params![stored_env(&new.env), new.umask, id.0])?;
                self.cache.submissions.remove(&id);
            }
        }
        Ok(())
    }

    pub(crate) fn cancel_unfinished(&mut self) -> Result<()> {
        self.begin()?;
        self.db.execute_batch(
            "INSERT OR IGNORE INTO results (task, state, attempts)
             SELECT id, 'cancelled', ifnull(attempts, 0) FROM tasks LEFT JOIN histories ON task = id",
        )?;
        self.tally =
            Tally { queued: 0, cancelled: self.tally.cancelled + self.tally.queued, ..self.tally };
        Ok(())
    }

    /// Applies `changes` to every unfinished task, shows each to `visit`, and queues them.
    pub(crate) fn reopen(
        &mut self,
        changes: &Requirements,
        mut visit: impl FnMut(&Requirements, TaskId),
    ) -> Result<()> {
        self.begin()?;
        self.db.execute_batch("DELETE FROM meta WHERE key IN ('ending', 'is_cancelled')")?;
        if *changes != Requirements::default() {
            let defaults = self.all("SELECT id, defaults FROM submissions", |row| {
                Ok((
                    row.get::<_, i64>(0)?,
                    serde_json::from_str::<Requirements>(row.get_ref(1)?.as_str()?)?,
                ))
            })?;
            for (id, defaults) in defaults {
                let defaults = serde_json::to_string(&changes.or(&defaults))?;
                self.write(
                    "UPDATE submissions SET defaults = ? WHERE id = ?",
                    params![defaults, id],
                )?;
            }
            self.cache.submissions.clear();
        }
        let mut after = 0;
        loop {
            let select = format!(
                "SELECT id, submission, shape, extra FROM tasks WHERE id > {after}
                 AND NOT EXISTS (SELECT 1 FROM results WHERE task = id) ORDER BY id LIMIT {PAGE_ROWS}"
            );
            let page = self.all(&select, |row| {
                let extra = Extra::parse(row.get_ref(3)?.as_str_or_null()?)?;
                Ok((row.get(0)?, SubmissionId(row.get(1)?), QueueKey(row.get(2)?), extra))
            })?;
            if page.is_empty() {
                return self.restart_graph();
            }
            for (id, submission, old_shape, mut extra) in page {
                after = id;
                let own = changes.or(&extra.requirements);
                if extra.requirements != Requirements::default() && extra.requirements != own {
                    extra.requirements = own.clone();
                    self.write(
                        "UPDATE tasks SET extra = ? WHERE id = ?",
                        params![serde_json::to_string(&extra)?, id],
                    )?;
                }
                let requirements = own.or(&self.submission(submission)?.1);
                let shape = self.shape_id(requirements.shape())?;
                if shape != old_shape {
                    self.write("UPDATE tasks SET shape = ? WHERE id = ?", params![shape.0, id])?;
                }
                visit(&requirements, TaskId(id));
            }
        }
    }
}
