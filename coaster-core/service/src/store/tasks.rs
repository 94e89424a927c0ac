//! The backlog on disk: adding tasks, and loading them for the engine a window at a time.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use bstr::{BString, ByteSlice};
use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::task::{History, Position, QueueKey, Requirements, Shape, Task, Ticket, Turn};
use coaster_protocol::shepherd::Bundle;
use coaster_protocol::{Command, Context, Files, Program, Streams, TaskId, Variables};
use rusqlite::{Connection, params};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::Store;
use crate::intake::{Bulk, NewTask, Origin};

/// A load stops at this, however many tasks were asked for.
const LOAD_BYTES: usize = 1 << 20;

/// Tasks beside their spans: found by id, or those whose turns come after `?1`, in that order.
const BY_ID: &str =
    "tasks CROSS JOIN spans ON first = (SELECT max(first) FROM spans WHERE first <= id)";
const BY_TURN: &str = "spans CROSS JOIN tasks ON id BETWEEN first + max(0, ?1 + 1 - turn) AND last";
const AFTER_TURN: &str = "turn >= (SELECT ifnull(max(turn), 0) FROM spans WHERE turn <= ?1)
    ORDER BY turn, first, id";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct SubmissionId(pub(super) i64);

pub(super) struct Cache {
    pub(super) shapes: FxHashMap<Shape, QueueKey>,
    by_id: Vec<Shape>,
    /// Those of the unfinished tasks, and perhaps more.
    pub(super) shapes_in_use: FxHashSet<QueueKey>,
    pub(super) submissions: FxHashMap<SubmissionId, (Arc<Context>, Arc<Requirements>)>,
    last_submission: Option<SubmissionId>,
}

/// A task's keys other than its command.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Extra {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    env: Vec<(String, String)>,
    #[serde(rename = "wants")]
    pub(super) requirements: Requirements,
    /// The inputs and the outputs. A name that is not UTF-8 is a list of bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    files: Option<[Vec<Name>; 2]>,
    /// The files for stdin, stdout and stderr.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) streams: Option<[Option<Name>; 3]>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) params: Vec<(String, String)>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_bundled: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    call: Option<Box<str>>,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Name {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<BString> for Name {
    fn from(path: BString) -> Name {
        String::from_utf8(path.into())
            .map_or_else(|error| Name::Bytes(error.into_bytes()), Name::Text)
    }
}

impl From<Name> for BString {
    fn from(name: Name) -> BString {
        match name {
            Name::Text(text) => text.into(),
            Name::Bytes(bytes) => bytes.into(),
        }
    }
}

fn convert<A: Into<B>, B>(paths: Vec<A>) -> Vec<B> {
    paths.into_iter().map(Into::into).collect()
}

impl Extra {
    pub(super) fn parse(json: Option<&str>) -> Result<Extra> {
        Ok(json.map(serde_json::from_str).transpose()?.unwrap_or_default())
    }

    pub(super) fn json(&self) -> Result<Option<String>> {
        Ok((*self != Extra::default()).then(|| serde_json::to_string(self)).transpose()?)
    }

    pub(super) fn into_program(self, command: Command) -> Program {
        let files = |[inputs, outputs]: [Vec<Name>; 2]| Files {
            inputs: convert(inputs),
            outputs: convert(outputs),
        };
        let streams = |names: [Option<Name>; 3]| {
            let [stdin, stdout, stderr] = names.map(|name| name.map(BString::from));
            Streams { stdin, stdout, stderr }
        };
        Program {
            command,
            cwd: self.cwd.map(Into::into),
            env: self.env.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
            files: self.files.map(files).map(Box::new),
            streams: self.streams.map(streams).map(Box::new),
            bundle: None,
            call: self.call,
        }
    }
}

impl Cache {
    pub(super) fn shape(&self, queue: QueueKey) -> &Shape {
        &self.by_id[queue.0 as usize]
    }

    fn position(&self, queue: QueueKey, turn: i64) -> Position {
        Position { priority: self.shape(queue).priority(), turn: Turn(turn as u64) }
    }

    /// To when there were so many shapes.
    pub(super) fn roll_back(&mut self, shapes: usize) {
        for shape in self.by_id.drain(shapes..) {
            self.shapes.remove(&shape).map(|id| self.shapes_in_use.remove(&id));
        }
        self.submissions.clear();
        self.last_submission = None;
    }

    pub(super) fn read(db: &Connection) -> Result<Cache> {
        let mut select = db.prepare("SELECT shape FROM shapes ORDER BY id")?;
        let shapes = select
            .query_and_then([], |row| Ok(serde_json::from_str(row.get_ref(0)?.as_str()?)?))?;
        let by_id: Vec<Shape> = shapes.collect::<Result<_>>()?;
        Ok(Cache {
            shapes: by_id.iter().cloned().zip((0..).map(QueueKey)).collect(),
            by_id,
            shapes_in_use: FxHashSet::default(),
            submissions: FxHashMap::default(),
            last_submission: None,
        })
    }
}

impl Store {
    /// Most submitters send much from one place, so the last entry is used again where it can be.
    pub(super) fn submission_id(
        &mut self,
        Origin { context, defaults, .. }: &Origin,
    ) -> Result<SubmissionId> {
        if let Some(last) = self.cache.last_submission
            && let known = self.submission(last)?
            && (&*known.0, &*known.1) == (context, defaults)
        {
            return Ok(last);
        }
        self.db.execute(
            "INSERT INTO submissions (directory, env, defaults, umask) VALUES (?, ?, ?, ?)",
            params![
                context.directory.as_slice(),
                stored_env(&context.env),
                serde_json::to_string(defaults)?,
                context.umask
            ],
        )?;
        Ok(*self.cache.last_submission.insert(SubmissionId(self.db.last_insert_rowid())))
    }

    /// For a submission that [`Store::link`] ends.
    pub fn add_tasks(&mut self, origin: &Origin, tasks: Vec<NewTask>) -> Result<()> {
        let mut bulk = Bulk::default();
        bulk.add(&tasks, &origin.defaults)?;
        self.admit(&bulk)?;
        self.insert(origin, tasks).at(format_args!("cannot store the tasks in {}", self.dir))
    }

    /// Takes the tasks that `fill` inserts, and returns the first id. If what they wait for is
    /// refused, it takes none.
    pub(crate) fn submit(
        &mut self,
        source: &str,
        fill: impl FnOnce(&mut Store) -> Result<()>,
    ) -> Result<Result<TaskId>> {
        let first = TaskId(self.tally.total() as u32 + 1);
        let linked =
            self.tentatively(|store| fill(store).and_then(|()| store.link(source)), Result::is_ok)?;
        Ok(linked.map(|()| first))
    }

    /// Gives admitted tasks the next ids.
    pub(crate) fn insert(&mut self, origin: &Origin, tasks: Vec<NewTask>) -> Result<()> {
        self.begin()?;
        let mut rows = Vec::with_capacity(tasks.len());
        for alike in tasks.chunk_by(|a, b| a.requirements == b.requirements) {
            let shape = self.shape_id(alike[0].requirements.or(&origin.defaults).shape())?;
            for task in alike {
                self.tally.queued += 1;
                let id = self.tally.total() as u32;
                self.place(id, shape, task, &origin.context)?;
                rows.push((id, shape));
            }
        }
        let submission = self.submission_id(origin)?;
        let mut insert = self.db.prepare_cached(
            "INSERT INTO tasks (id, submission, shape, command, extra) VALUES (?, ?, ?, ?, ?)",
        )?;
        for (task, (id, shape)) in tasks.into_iter().zip(rows) {
            let (command, extra) = stored(task);
            insert.execute(params![id, submission.0, shape.0, command, extra.json()?])?;
        }
        Ok(())
    }

    pub(super) fn shape_id(&mut self, shape: Shape) -> Result<QueueKey> {
        if let Some(&id) = self.cache.shapes.get(&shape) {
            self.cache.shapes_in_use.insert(id);
            return Ok(id);
        }
        let id = QueueKey(self.cache.shapes.len() as u32);
        self.db.execute(
            "INSERT INTO shapes (id, shape) VALUES (?, ?)",
            params![id.0, serde_json::to_string(&shape)?],
        )?;
        self.cache.by_id.push(shape.clone());
        self.cache.shapes.insert(shape, id);
        self.cache.shapes_in_use.insert(id);
        Ok(id)
    }

    pub(super) fn submission(
        &mut self,
        id: SubmissionId,
    ) -> Result<(Arc<Context>, Arc<Requirements>)> {
        if let Some(known) = self.cache.submissions.get(&id) {
            return Ok(known.clone());
        }
        let select = "SELECT directory, env, defaults, umask FROM submissions WHERE id = ?";
        let (directory, env, defaults, umask): (Vec<u8>, Vec<u8>, String, Option<u32>) =
            self.db.query_one(select, [id.0], |row| row.try_into())?;
        let env = words(&env).filter_map(|entry| entry.split_once_str("="));
        let env = env.map(|(name, value)| (name.into(), value.into())).collect();
        let context = Context { directory: directory.into(), env, umask };
        let found = (Arc::new(context), Arc::new(serde_json::from_str(&defaults)?));
        if self.cache.submissions.len() >= 256 {
            self.cache.submissions.clear();
        }
        self.cache.submissions.insert(id, found.clone());
        Ok(found)
    }

    /// The next ready tasks of a shape that have no result.
    pub fn load(&mut self, shape: QueueKey, after: Turn, limit: usize) -> Result<Vec<Task>> {
        // Only this wording lets SQLite use the partial index, and make no index of its own.
        let of_shape = if shape.0 == 0 { "+shape = ?2" } else { "shape = ?2 AND shape != 0" };
        let filter = format!("{of_shape} AND {AFTER_TURN} LIMIT ?3");
        self.unfinished_where(
            BY_TURN,
            &filter,
            params![after.0 as i64, shape.0, limit as i64],
            LOAD_BYTES,
        )
    }

    /// The same, of every shape.
    pub(super) fn load_all(&mut self, after: Turn) -> Result<Vec<Task>> {
        self.unfinished_where(BY_TURN, AFTER_TURN, [after.0 as i64], LOAD_BYTES)
    }

    /// Those of `ids` that are ready, and have no result.
    pub fn find(&mut self, ids: &[TaskId]) -> Result<Vec<Task>> {
        let filter = "turn NOT NULL AND id IN (SELECT value FROM json_each(?))";
        self.unfinished_where(BY_ID, filter, [serde_json::to_string(ids)?], usize::MAX)
    }

    fn unfinished_where(
        &mut self,
        source: &str,
        filter: &str,
        values: impl rusqlite::Params,
        most_bytes: usize,
    ) -> Result<Vec<Task>> {
        let (bytes, mut last_bundle) = (Cell::new(0), None::<Arc<Bundle>>);
        // Tasks of one shape mostly ask for the very same, which is then parsed and kept once.
        let mut only_wants = None::<(String, Rc<Requirements>)>;
        let mut select = self.db.prepare_cached(&format!(
            "SELECT id, submission, command, extra, h.attempts, failures, losses, shape, turn + id - first
             FROM {source} LEFT JOIN histories h ON h.task = id
             WHERE NOT EXISTS (SELECT 1 FROM results r WHERE r.task = id) AND {filter}"
        ))?;
        let rows = select.query_and_then(values, |row| -> Result<_> {
            let count = |column| row.get::<_, Option<u32>>(column).map(Option::unwrap_or_default);
            let history = History { attempts: count(4)?, failures: count(5)?, losses: count(6)? };
            let (stored, extra) = (row.get_ref(2)?.as_blob()?, row.get_ref(3)?.as_str_or_null()?);
            let before = bytes.replace(bytes.get() + stored.len() + extra.map_or(0, str::len));
            if before > most_bytes {
                return Ok(None);
            }
            let is_repeat = extra.is_some() && extra == only_wants.as_ref().map(|it| &*it.0);
            let (text, mut extra) = (extra, Extra::parse(extra.filter(|_| !is_repeat))?);
            let mut own = (extra.requirements != Requirements::default())
                .then(|| Rc::new(std::mem::take(&mut extra.requirements)));
            if is_repeat {
                own = only_wants.as_ref().map(|it| it.1.clone());
            } else if let (Some(text), Some(own)) = (text, &own)
                && extra == Extra::default()
            {
                only_wants = Some((text.to_owned(), own.clone()));
            }
            let (id, is_bundled) = (TaskId(row.get(0)?), extra.is_bundled);
            let mut program = extra.into_program(command(stored));
            if is_bundled {
                if !last_bundle.as_ref().is_some_and(|it| (it.first..=it.last).contains(&id)) {
                    let bundle = last_bundle.insert(Arc::new(self.bundle_of(id)?));
                    bytes.update(|bytes| bytes + bundle.body.len());
                }
                program.bundle.clone_from(&last_bundle);
            }
            Ok(Some((
                id,
                (QueueKey(row.get(7)?), row.get(8)?),
                SubmissionId(row.get(1)?),
                Arc::new(program),
                own,
                history,
            )))
        });
        let rows: Vec<_> = rows?.map_while(Result::transpose).collect::<Result<_>>()?;
        drop(select);
        let mut last = None::<(SubmissionId, Rc<Requirements>, Arc<Requirements>)>;
        let tasks =
            rows.into_iter().map(|(id, (queue, turn), submission, program, own, history)| {
                let (context, defaults) = self.submission(submission)?;
                let requirements = match (own, &last) {
                    (None, _) => defaults,
                    (Some(own), Some(it)) if it.0 == submission && Rc::ptr_eq(&it.1, &own) => {
                        it.2.clone()
                    }
                    (Some(own), _) => {
                        let whole = Arc::new(own.or(&defaults));
                        last.insert((submission, own, whole)).2.clone()
                    }
                };
                let position = self.cache.position(queue, turn);
                Ok(Task { id, queue, position, requirements, program, context, history })
            });
        tasks.collect()
    }

    /// Those of `ids` that have no result.
    pub fn unfinished(&self, ids: &[TaskId]) -> Result<Vec<TaskId>> {
        let mut select = self.db.prepare_cached("SELECT 1 FROM results WHERE task = ?")?;
        let mut found = Vec::new();
        for &id in ids {
            self.check_id(id)?;
            found.extend((!select.exists([id.0])?).then_some(id));
        }
        Ok(found)
    }

    pub(crate) fn first_unfinished(&self, most: usize) -> Result<Vec<TaskId>> {
        let select = "SELECT id FROM tasks WHERE NOT EXISTS (SELECT 1 FROM results WHERE task = id) ORDER BY id LIMIT ?";
        Ok(self.list(select, [most as i64])?.into_iter().map(|(id,)| TaskId(id)).collect())
    }

    /// Absent if the task waits for others.
    pub(crate) fn ticket(&self, task: TaskId) -> Result<Option<Ticket>> {
        let select =
            format!("SELECT shape, turn + id - first FROM {BY_ID} WHERE id = ? AND turn NOT NULL");
        Ok(self.list(&select, [task.0])?.pop().map(|(shape, turn): (u32, i64)| {
            let queue = QueueKey(shape);
            Ticket { task, queue, position: self.cache.position(queue, turn) }
        }))
    }

    pub(crate) fn check_id(&self, id: TaskId) -> Result<()> {
        let total = self.tally.total();
        if (1..=total).contains(&id.0.into()) {
            return Ok(());
        }
        Err(Problem::new(format!("{} has no task {id}", self.dir))
            .remedy(format!("its ids are 1 to {total}")))
    }
}

/// A task's `command` and `extra` columns.
pub(super) fn stored(
    NewTask { name, params, program, requirements, .. }: NewTask,
) -> (Vec<u8>, Extra) {
    let env = program.env.iter().map(|(name, value)| (name.to_string(), value.to_string()));
    let extra = Extra {
        name,
        cwd: program.cwd.map(|cwd| cwd.to_string()),
        env: env.collect(),
        requirements,
        files: program.files.map(|files| [files.inputs, files.outputs].map(convert)),
        streams: (program.streams)
            .map(|it| [it.stdin, it.stdout, it.stderr].map(|path| path.map(Name::from))),
        params,
        is_bundled: program.bundle.is_some(),
        call: program.call,
    };
    match program.command {
        Command::Shell(line) => (line.into(), extra),
        Command::Argv(argv) => (nul_ended(argv.iter()), extra),
    }
}

pub(super) fn command(stored: &[u8]) -> Command {
    match stored.last() {
        Some(0) => Command::Argv(words(stored).map(BString::from).collect()),
        _ => Command::Shell(stored.into()),
    }
}

pub(super) fn stored_env(env: &Variables) -> Vec<u8> {
    nul_ended(env.iter().map(|(name, value)| [name, &b"="[..], value].concat()))
}

fn nul_ended(words: impl Iterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    words.fold(Vec::new(), |mut all, word| {
        all.extend(word.as_ref());
        all.push(0);
        all
    })
}

fn words(nul_ended: &[u8]) -> impl Iterator<Item = &[u8]> {
    nul_ended.split_inclusive(|&byte| byte == 0).map(|word| &word[..word.len() - 1])
}
