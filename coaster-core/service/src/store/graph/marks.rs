//! What a task can be waited for by: its name, and the files that it declares as outputs.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use bstr::BString;
use coaster_engine::problem::Result;
use coaster_protocol::files::as_path;
use coaster_protocol::{Command, Context, Program, Streams};
use rusqlite::params;

use super::PAGE;
use crate::store::Store;
use crate::store::tasks::{Extra, SubmissionId};

pub(super) const NAME: &str = "name:";
/// The task writes this file or folder.
const AT: &str = "at:";
/// It writes something within this folder.
const WITHIN: &str = "within:";
/// The same, and it reads the folder too. Such tasks do not wait for each other, or a sweep that
/// writes beside its inputs would run one task at a time.
const AMONG: &str = "among:";

fn key(kind: &str, path: &Path) -> String {
    format!("{kind}{}", path.as_os_str().as_bytes().escape_ascii())
}

/// A task's declared files and those of its streams, by their text alone: they may be on another
/// host, and not exist yet.
pub(super) struct Paths<'a> {
    /// This folder and those above it get no marks, which would be the same for all tasks.
    top: &'a Path,
    inputs: Vec<PathBuf>,
    outputs: Vec<PathBuf>,
}

impl<'a> Paths<'a> {
    /// Only in a service can tasks come from other directories.
    fn of(program: &Program, context: &'a Context, is_service: bool) -> Paths<'a> {
        let here = as_path(&context.directory);
        let whole = |file: &BString| {
            let mut whole = here.to_owned();
            for part in program.cwd.iter().chain([file]).flat_map(|path| as_path(path).components())
            {
                match part {
                    Component::CurDir => {}
                    Component::ParentDir => drop(whole.pop()),
                    _ => whole.push(part),
                }
            }
            whole
        };
        let (files, streams) = (program.files.iter(), program.streams.iter());
        let is_file = |path: &&BString| !Streams::is_device(path);
        let stdin = streams.clone().flat_map(|it| &it.stdin).filter(is_file);
        let sinks = streams.flat_map(|it| it.sinks()).filter(is_file);
        Paths {
            top: if is_service { Path::new("/") } else { here },
            inputs: files.clone().flat_map(|it| &it.inputs).chain(stdin).map(whole).collect(),
            outputs: files.flat_map(|it| &it.outputs).chain(sinks).map(whole).collect(),
        }
    }

    fn folders<'p>(&self, path: &'p Path) -> impl Iterator<Item = &'p Path> {
        path.ancestors().skip(1).take_while(|folder| !self.top.starts_with(folder))
    }

    /// For each output, its own mark and then those of the folders that hold it.
    pub(super) fn written(&self) -> impl Iterator<Item = Vec<String>> {
        self.outputs.iter().map(|path| self.marks(path))
    }

    /// The same for the outputs that it makes anew, with nothing read from them.
    pub(super) fn replaced(&self) -> impl Iterator<Item = Vec<String>> {
        let is_unread = |path: &&PathBuf| !self.inputs.iter().any(|it| it.starts_with(path));
        self.outputs.iter().filter(is_unread).map(|path| self.marks(path))
    }

    fn marks(&self, output: &Path) -> Vec<String> {
        let holder = |folder| {
            key(if self.inputs.iter().any(|it| it == folder) { AMONG } else { WITHIN }, folder)
        };
        [key(AT, output)].into_iter().chain(self.folders(output).map(holder)).collect()
    }

    /// The marks of the tasks that write its inputs.
    pub(super) fn read(&self) -> Vec<String> {
        let mut keys = Vec::new();
        for path in &self.inputs {
            keys.extend(
                [path.as_path()].into_iter().chain(self.folders(path)).map(|it| key(AT, it)),
            );
            keys.push(key(WITHIN, path));
            if !self.outputs.iter().any(|output| output.starts_with(path)) {
                keys.push(key(AMONG, path));
            }
        }
        keys
    }
}

impl Store {
    pub(super) fn paths<'a>(
        &self,
        program: &Program,
        context: &'a Context,
    ) -> Result<Option<Paths<'a>>> {
        if program.files.is_none() && program.streams.is_none() {
            return Ok(None);
        }
        Ok(Some(Paths::of(program, context, self.meta("is_service")? == Some(true))))
    }

    pub(super) fn mark(&self, key: &str, task: u32) -> Result<()> {
        self.write("INSERT OR IGNORE INTO marks (key, task) VALUES (?, ?)", params![key, task])
    }

    pub(super) fn last_marked(&self, key: &str) -> Result<Option<u32>> {
        self.value("SELECT max(task) FROM marks WHERE key = ?", [key])
    }

    /// A task that is submitted to write an output again takes the place of those that ended
    /// without it. Else nothing could ever read that file in this run.
    pub(super) fn supersede(&mut self, marks: &[String]) -> Result<()> {
        let select =
            "SELECT task FROM marks JOIN results USING (task) WHERE key = ? AND state != 'done'";
        for (task,) in self.list::<(u32,)>(select, [&marks[0]])? {
            self.end_span()?;
            for key in marks {
                if self.writes_within(task, key)? {
                    break;
                }
                // Those that it held back must still wait for it, should it be run again.
                self.write(
                    "INSERT OR IGNORE INTO waits (gate, cohort, up_to, must_succeed)
                     SELECT gate, 0, ?2, must_succeed FROM cohorts JOIN waits ON cohort = id
                     WHERE key = ?1 AND up_to >= ?2",
                    params![key, task],
                )?;
                self.write("DELETE FROM marks WHERE key = ? AND task = ?", params![key, task])?;
                self.find_first_bad("key = ?1 AND first_bad = ?2", params![key, task])?;
            }
        }
        Ok(())
    }

    /// Whether the task still has the mark of an output in the folder of this one.
    fn writes_within(&mut self, task: u32, mark: &str) -> Result<bool> {
        let Some(folder) = mark.strip_prefix(WITHIN).or(mark.strip_prefix(AMONG)) else {
            return Ok(false);
        };
        let (prefix, select) =
            (format!("{AT}{folder}/"), "SELECT task FROM marks WHERE key = ? AND task = ?");
        for key in self.marks_of(task)?.iter().filter(|key| key.starts_with(&prefix)) {
            if self.value::<u32>(select, params![key, task])?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Of a stored task.
    pub(super) fn marks_of(&mut self, task: u32) -> Result<Vec<String>> {
        let select = "SELECT submission, extra FROM tasks WHERE id = ? AND extra NOT NULL";
        let Some((submission, extra)) = self.list::<(i64, String)>(select, [task])?.pop() else {
            return Ok(Vec::new());
        };
        let mut extra = Extra::parse(Some(&extra))?;
        let mut marks = Vec::from_iter(extra.name.take().map(|name| format!("{NAME}{name}")));
        let context = self.submission(SubmissionId(submission))?.0;
        if let Some(paths) = self.paths(&extra.into_program(Command::Argv(Vec::new())), &context)? {
            marks.extend(paths.written().flatten());
        }
        Ok(marks)
    }

    /// For a run from before there were marks.
    pub(in crate::store) fn mark_stored_tasks(&mut self) -> Result<()> {
        let select = "SELECT id FROM tasks WHERE id > ? AND extra NOT NULL ORDER BY id LIMIT ?";
        let mut after = 0;
        while let page @ [.., (last,)] = &self.list::<(u32,)>(select, [after, PAGE])?[..] {
            for &(task,) in page {
                self.marks_of(task)?.iter().try_for_each(|key| self.mark(key, task))?;
            }
            after = *last;
        }
        Ok(())
    }
}
