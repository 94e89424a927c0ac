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

/// The mark of a task that has no line.
const GONE: &str = "gone";

/// Results show a task's attempts beside its present command.
const BEFORE_CHANGE: &str = "before its line was changed: ";

/// How many tasks of each kind.
#[derive(Debug, Default)]
pub struct Mended {
    pub new: u64,
    pub changed: u64,
    /// They were done, and what they come after has changed or runs again.
    pub outdated: u64,
    /// They were unfinished, and have no line any more.
    pub removed: u64,
    /// They are done, and stay so.
    pub kept: u64,
}

/// Of the work that a task does, and of that with all else that its line says of it.
fn digests(
    (context, defaults): (&Context, &Requirements),
    command: &[u8],
    mut extra: Extra,
) -> Result<[[u8; 32]; 2]> {
    let digest = |extra: &Extra| -> Result<[u8; 32]> {
        let mut hasher = blake3::Hasher::new();
        for part in [&context.directory, command, extra.json()?.unwrap_or_default().as_bytes()] {
            hasher.update(&part.len().to_le_bytes()).update(part);
        }
        Ok(hasher.finalize().into())
    };
    let Requirements { ranks, nodes, .. } = extra.requirements.or(defaults);
    extra.requirements = Requirements { ranks, nodes, ..extra.requirements };
    let whole = digest(&extra)?;
    extra.requirements = Requirements { ranks, nodes, ..Requirements::default() };
    extra.params.clear();
    Ok([digest(&extra)?, whole])
}

impl Store {
    pub(crate) fn begin_mending(&mut self) -> Result<()> {
        self.begin()?;
        self.db.execute_batch(
            "CREATE TEMP TABLE unclaimed (task INTEGER PRIMARY KEY, work BLOB NOT NULL, whole BLOB NOT NULL);
             CREATE INDEX temp.unclaimed_by_work ON unclaimed (work);
             CREATE INDEX temp.unclaimed_by_whole ON unclaimed (whole);
             CREATE TEMP TABLE lines (
                 number INTEGER PRIMARY KEY, task INTEGER, is_same INTEGER, work BLOB NOT NULL,
                 encoded BLOB NOT NULL
             )",
        )?;
        let select =
            "SELECT id, submission, command, extra FROM tasks WHERE id > ? ORDER BY id LIMIT ?";
        let mut after = 0;
        while let page @ [.., (last, ..)] =
            &self.list::<(u32, i64, Vec<u8>, Option<String>)>(select, [after, PAGE])?[..]
        {
            for (task, submission, command, extra) in page {
                let (context, defaults) = self.submission(SubmissionId(*submission))?;
                let [work, whole] =
                    digests((&context, &defaults), command, Extra::parse(extra.as_deref())?)?;
                self.write(
                    "INSERT INTO unclaimed (task, work, whole) VALUES (?, ?, ?)",
                    params![task, work, whole],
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
            let [work, whole] = digests((&origin.context, &origin.defaults), &command, extra)?;
            let same = self.claim("SELECT min(task) FROM unclaimed WHERE whole = ?", &whole)?;
            let insert =
                "INSERT INTO lines (task, is_same, work, encoded) VALUES (?1, ?1 NOT NULL, ?2, ?3)";
            self.write(insert, params![same, work, encoded])?;
        }
        Ok(())
    }

    fn claim(&self, select: &str, digest: &[u8]) -> Result<Option<u32>> {
        let task = self.value(select, [digest])?;
        self.write("DELETE FROM unclaimed WHERE task = ?", [task])?;
        Ok(task)
    }

    /// Leaves the graph to be restarted.
    pub(crate) fn finish_mending(&mut self, origin: &Origin) -> Result<Mended> {
        let mut mended = Mended::default();
        self.match_by_work()?;
        // What it wrote may have been overwritten since it left.
        mended.new = self.db.execute(
            "UPDATE lines SET is_same = false WHERE task IN (SELECT task FROM marks WHERE key = ?)",
            [GONE],
        )? as u64;
        let changed = self.give_lines_ids(&mut mended)?;
        self.forget_results_where(
            "(task IN (SELECT task FROM lines WHERE NOT is_same)
              OR state != 'done' AND task IN (SELECT task FROM lines))",
        )?;
        for task in changed {
            self.write(
                "UPDATE earlier_attempts SET error = ?2 || ifnull(error, 'done')
                 WHERE task = ?1 AND instr(ifnull(error, ''), ?2) = 0",
                params![task, BEFORE_CHANGE],
            )?;
        }
        self.note_old_waits()?;
        self.clear_graph()?;
        self.write_lines(origin)?;
        mended.removed = self.retire_unclaimed()?;
        self.bind(&origin.source)??;
        mended.outdated = self.forget_outdated()?;
        let kept = "SELECT count(*) FROM lines JOIN results USING (task)";
        mended.kept = self.value::<u32>(kept, [])?.unwrap_or(0).into();
        self.db.execute_batch("DROP TABLE unclaimed; DROP TABLE lines")?;
        Ok(mended)
    }

    /// After every line that has not changed at all has found its task, so that none gets another's result.
    fn match_by_work(&mut self) -> Result<()> {
        let select = "SELECT number, work FROM lines WHERE number > ? AND task ISNULL ORDER BY number LIMIT ?";
        let mut after = 0;
        while let page @ [.., (last, _)] = &self.list::<(u32, Vec<u8>)>(select, [after, PAGE])?[..]
        {
            for (number, work) in page {
                let same = self.claim("SELECT min(task) FROM unclaimed WHERE work = ?", work)?;
                let update = "UPDATE lines SET task = ?1, is_same = ?1 NOT NULL WHERE number = ?2";
                self.write(update, params![same, number])?;
            }
            after = *last;
        }
        Ok(())
    }

    /// Returns the tasks whose lines have changed.
    fn give_lines_ids(&mut self, mended: &mut Mended) -> Result<Vec<u32>> {
        let select = "SELECT min(number) FROM lines WHERE number > ? AND task ISNULL";
        let (mut number, mut changed) = (0, Vec::new());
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
                changed.push(before + 1);
                before + 1
            } else {
                mended.new += 1;
                self.tally.queued += 1;
                self.tally.total() as u32
            };
            self.write("UPDATE lines SET task = ? WHERE number = ?", [id, number])?;
        }
        mended.changed = changed.len() as u64;
        Ok(changed)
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
        self.write("INSERT INTO marks (key, task) SELECT ?, task FROM unclaimed", [GONE])?;
        Ok(unfinished.into())
    }

    /// For when some of them are run after all.
    pub(super) fn count_retired(&self) -> Result<()> {
        let update = "UPDATE meta SET value = (SELECT count(*) FROM results WHERE warning = ?)
            WHERE key = 'retired'";
        self.write(update, [RETIRED])
    }
}
