//! Bringing a run into line with its edited task file.
//!
//! A line is the task that does the same work, wherever it now stands. Any other line takes the id
//! of the task whose place it has taken, so that a mended file still has a row for each line.

use coaster_engine::problem::{Problem, Result};
use coaster_engine::task::Requirements;
use coaster_protocol::{Context, link};
use rusqlite::params;

use super::Store;
use super::tasks::{Extra, SubmissionId, stored};
use crate::intake::{NewTask, Origin, Target};

const PAGE: u32 = 512;

const RETIRED: &str = "its line has left the task file";

/// How many tasks of each kind.
#[derive(Debug, Default)]
pub struct Mended {
    pub new: u64,
    pub changed: u64,
    /// They were done, and come after a new or changed one.
    pub outdated: u64,
    /// They were unfinished, and have no line any more.
    pub removed: u64,
    /// They are done, and stay so.
    pub kept: u64,
}

/// Of the work that a task does, and not of what it asks for or waits for.
fn digest(context: &Context, command: &[u8], mut extra: Extra) -> Result<[u8; 32]> {
    extra.requirements = Requirements::default();
    let mut hasher = blake3::Hasher::new();
    for part in [&context.directory, command, extra.json()?.unwrap_or_default().as_bytes()] {
        hasher.update(&part.len().to_le_bytes()).update(part);
    }
    Ok(hasher.finalize().into())
}

impl Store {
    pub(crate) fn begin_mending(&mut self) -> Result<()> {
        self.begin()?;
        self.db.execute_batch(
            "CREATE TEMP TABLE unclaimed (task INTEGER PRIMARY KEY, digest BLOB NOT NULL);
             CREATE INDEX temp.unclaimed_by_digest ON unclaimed (digest);
             CREATE TEMP TABLE lines (number INTEGER PRIMARY KEY, task INTEGER, is_same INTEGER, encoded BLOB NOT NULL);
             CREATE TEMP TABLE stale (task INTEGER PRIMARY KEY)",
        )?;
        let select =
            "SELECT id, submission, command, extra FROM tasks WHERE id > ? ORDER BY id LIMIT ?";
        let mut after = 0;
        while let page @ [.., (last, ..)] =
            &self.list::<(u32, i64, Vec<u8>, Option<String>)>(select, [after, PAGE])?[..]
        {
            for (task, submission, command, extra) in page {
                let context = self.submission(SubmissionId(*submission))?.0;
                let digest = digest(&context, command, Extra::parse(extra.as_deref())?)?;
                self.write(
                    "INSERT INTO unclaimed (task, digest) VALUES (?, ?)",
                    params![task, digest],
                )?;
            }
            after = *last;
        }
        Ok(())
    }

    pub(crate) fn add_lines(&mut self, origin: &Origin, tasks: Vec<NewTask>) -> Result<()> {
        for task in tasks {
            let mut encoded = Vec::new();
            link::encode(&task, &mut encoded);
            let (command, extra) = stored(task);
            let select = "SELECT min(task) FROM unclaimed WHERE digest = ?";
            let same: Option<u32> =
                self.value(select, [digest(&origin.context, &command, extra)?])?;
            self.write("DELETE FROM unclaimed WHERE task = ?", [same])?;
            let insert = "INSERT INTO lines (task, is_same, encoded) VALUES (?1, ?1 NOT NULL, ?2)";
            self.write(insert, params![same, encoded])?;
        }
        Ok(())
    }

    /// Leaves the graph to be restarted.
    pub(crate) fn finish_mending(&mut self, origin: &Origin) -> Result<Mended> {
        let mut mended = Mended::default();
        self.give_lines_ids(&mut mended)?;
        self.forget_results_where(
            "task IN (SELECT task FROM lines WHERE state != 'done' OR NOT is_same)",
        )?;
        self.clear_graph()?;
        self.write_lines(origin)?;
        mended.removed = self.retire_unclaimed()?;
        self.bind(&origin.source)??;
        self.find_stale()?;
        mended.outdated = self.forget_results_where("task IN (SELECT task FROM stale)")?.1.done;
        let kept = "SELECT count(*) FROM lines JOIN results USING (task)";
        mended.kept = self.value::<u32>(kept, [])?.unwrap_or(0).into();
        self.db.execute_batch("DROP TABLE unclaimed; DROP TABLE lines; DROP TABLE stale")?;
        Ok(mended)
    }

    fn give_lines_ids(&mut self, mended: &mut Mended) -> Result<()> {
        let select = "SELECT min(number) FROM lines WHERE number > ? AND task ISNULL";
        let mut number = 0;
        while let Some(next) = self.value::<u32>(select, [number])? {
            number = next;
            let before =
                self.value("SELECT task FROM lines WHERE number = ?", [number - 1])?.unwrap_or(0);
            let id = if self
                .db
                .prepare_cached("DELETE FROM unclaimed WHERE task = ?")?
                .execute([before + 1])?
                > 0
            {
                mended.changed += 1;
                before + 1
            } else {
                mended.new += 1;
                self.tally.queued += 1;
                self.tally.total() as u32
            };
            self.write("UPDATE lines SET task = ? WHERE number = ?", [id, number])?;
        }
        Ok(())
    }

    /// What is not done will run with this submission's environment and options.
    fn write_lines(&mut self, origin: &Origin) -> Result<()> {
        let submission = self.submission_id(origin)?;
        let select =
            "SELECT number, task, encoded FROM lines WHERE number > ? ORDER BY number LIMIT ?";
        let mut after = 0;
        while let page @ [.., (last, ..)] =
            &self.list::<(u32, u32, Vec<u8>)>(select, [after, PAGE])?[..]
        {
            for (_, id, encoded) in page {
                let mut task: NewTask = link::decode(&mut &encoded[..])?;
                // The file counts its own tasks.
                for prerequisite in &mut task.after {
                    if let Target::Id(id) = &mut prerequisite.target {
                        let select = "SELECT task FROM lines WHERE number = ?";
                        id.0 = self.value(select, [id.0])?.ok_or_else(|| {
                            let what =
                                format!("the task comes after task {id}, and the file has fewer");
                            Problem::new(what)
                                .remedy("give a name")
                                .at(format_args!("{}{}", origin.source, task.line))
                        })?;
                    }
                }
                let shape = self.shape_id(task.requirements.or(&origin.defaults).shape())?;
                self.place(*id, shape, &task, &origin.context)?;
                let (command, extra) = stored(task);
                self.write(
                    "REPLACE INTO tasks (id, submission, shape, command, extra) VALUES (?, ?, ?, ?, ?)",
                    params![id, submission.0, shape.0, command, extra.json()?],
                )?;
            }
            after = *last;
        }
        Ok(())
    }

    /// Tasks without a line keep their ids, and nothing waits for them. Those that are not done are
    /// cancelled. Returns how many of them were unfinished.
    fn retire_unclaimed(&mut self) -> Result<u64> {
        let unfinished =
            "SELECT count(*) FROM unclaimed LEFT JOIN results USING (task) WHERE state ISNULL";
        let unfinished = self.value::<u32>(unfinished, [])?.unwrap_or(0);
        self.forget_results_where("state != 'done' AND task IN (SELECT task FROM unclaimed)")?;
        let retired = self.db.execute(
            "INSERT OR IGNORE INTO results (task, state, attempts, warning)
             SELECT task, 'cancelled', ifnull(attempts, 0), ? FROM unclaimed LEFT JOIN histories USING (task)",
            [RETIRED],
        )? as u64;
        self.tally.queued -= retired;
        self.tally.cancelled += retired;
        self.set_meta("retired", &retired)?;
        self.write("INSERT INTO spans (first, last) SELECT task, task FROM unclaimed", [])?;
        Ok(unfinished.into())
    }

    /// Finds all that comes after a new or changed task, however far.
    fn find_stale(&mut self) -> Result<()> {
        if self.value::<u32>("SELECT 1 FROM gates", [])?.is_none() {
            return Ok(());
        }
        self.write("UPDATE cohorts SET first_bad = NULL", [])?;
        let mut causes = self.list::<(u32,)>("SELECT task FROM lines WHERE NOT is_same", [])?;
        while let Some((task,)) = causes.pop() {
            for (gate, _) in self.gates_newly_behind(task)? {
                let insert = "INSERT OR IGNORE INTO stale (task)
                    SELECT id FROM gates JOIN tasks ON id BETWEEN first AND last WHERE first = ?1
                    AND NOT EXISTS (SELECT 1 FROM stale WHERE task = ?1) RETURNING task";
                causes.extend(self.list::<(u32,)>(insert, [gate])?.into_iter().rev());
            }
        }
        Ok(())
    }
}
