//! One client's tasks: from its keys to ids, and back when they end.

use coaster_engine::problem::{Problem, Result};
use coaster_engine::task::Requirements;
use coaster_protocol::TaskId;
use coaster_service::api::{Error, ErrorKind, Run};
use coaster_service::intake::{MAX_CALL, NewTask, Origin, Prerequisite, Samples, Target};
use rustc_hash::{FxHashMap, FxHashSet};

use super::messages::{Event, Events, Key, Submit};
use crate::commands::chosen;
use crate::commands::intake::reading;
use crate::commands::results::{Entry, Follower};
use crate::input::{OutputCheck, task_of};

/// With the longest call and the largest environment, a batch still fits a frame.
const BATCH_BYTES: usize = 1 << 20;

pub(super) struct Tasks {
    origin: Origin,
    outputs: OutputCheck,
    /// They are submitted together, and so share a disk sync.
    batch: Vec<(Key, NewTask)>,
    batch_bytes: usize,
    in_batch: FxHashSet<Key>,
    ids: FxHashMap<Key, TaskId>,
    unfinished: FxHashMap<TaskId, Key>,
    follower: Follower,
}

impl Tasks {
    pub(super) fn new(run: &Run) -> Result<Tasks> {
        let (context, defaults) = (crate::context::context()?, Requirements::default());
        Ok(Tasks {
            origin: Origin { source: "task with the key ".to_owned(), context, defaults },
            outputs: OutputCheck::new(Some(run.dir.path()), reading(None, false).warnings),
            batch: Vec::new(),
            batch_bytes: 0,
            in_batch: FxHashSet::default(),
            ids: FxHashMap::default(),
            unfinished: FxHashMap::default(),
            follower: Follower::default(),
        })
    }

    pub(super) fn unfinished(&self) -> usize {
        self.unfinished.len()
    }

    pub(super) async fn add(
        &mut self,
        request: Submit,
        run: &mut Run,
        events: &mut Events,
    ) -> Result<()> {
        let (key, mut awaited) =
            (request.key, request.after_keys.iter().chain(&request.after_any_keys));
        if self.batch_bytes >= BATCH_BYTES || awaited.any(|key| self.in_batch.contains(key)) {
            self.submit(run, events).await?;
        }
        match self.check(request) {
            Ok(task) => {
                self.batch_bytes += task.weight();
                self.in_batch.insert(key);
                self.batch.push((key, task));
            }
            Err(problem) => events.send(&Event::Refused { key, message: problem.one_line() }),
        }
        Ok(())
    }

    fn check(
        &mut self,
        Submit { key, task, call, after_keys, after_any_keys }: Submit,
    ) -> Result<NewTask> {
        if self.ids.contains_key(&key) || self.in_batch.contains(&key) {
            return Err(Problem::new("its key was used before"));
        }
        let mut task = task_of(task, key)?;
        for (keys, must_succeed) in [(after_keys, true), (after_any_keys, false)] {
            for key in keys {
                let unknown = || {
                    Problem::new(format!(
                        "it comes after the key {key}, which no accepted task has"
                    ))
                };
                let target = Target::Id(*self.ids.get(&key).ok_or_else(unknown)?);
                task.after.push(Prerequisite { target, must_succeed });
            }
        }
        self.outputs.check(&task.program, &|| format!("{}{key}", self.origin.source))?;
        let Some(call) = call else { return Ok(task) };
        if call.len() > MAX_CALL {
            return Err(Problem::new(format!(
                "its call is longer than the limit of {} MiB",
                MAX_CALL >> 20
            )));
        } else if task.program.files.is_some()
            || task.program.streams.is_some()
            || task.requirements.footprint().is_mpi()
        {
            return Err(Problem::new(
                "a call cannot have inputs, outputs, stdin, stdout, stderr, ranks or nodes",
            )
            .remedy("make it a command"));
        }
        task.program.call = Some(call);
        Ok(task)
    }

    /// One task that is refused takes no other with it.
    pub(super) async fn submit(&mut self, run: &mut Run, events: &mut Events) -> Result<()> {
        self.batch_bytes = 0;
        self.in_batch.clear();
        let batch = std::mem::take(&mut self.batch);
        let mut parts = Vec::from_iter(Some(&batch[..]).filter(|all| !all.is_empty()));
        while let Some(part) = parts.pop() {
            match (self.submit_whole(part, run).await, part) {
                (Ok(first), _) => {
                    self.follower.ends.add(first..=first + (part.len() as u32 - 1));
                    for (id, &(key, _)) in (first..).zip(part) {
                        self.ids.insert(key, TaskId(id));
                        self.unfinished.insert(TaskId(id), key);
                        events.send(&Event::Accepted { key, id });
                    }
                }
                (Err(Error { kind: ErrorKind::Unanswered | ErrorKind::Failed, problem }), _) => {
                    return Err(problem);
                }
                (Err(Error { problem, .. }), &[(key, _)]) => {
                    let place = format!("{}{key}: ", self.origin.source);
                    events.send(&Event::Refused {
                        key,
                        message: problem.one_line().replacen(&place, "", 1),
                    });
                }
                (Err(_), _) => {
                    let (first, second) = part.split_at(part.len() / 2);
                    parts.extend([second, first]);
                }
            }
        }
        Ok(())
    }

    async fn submit_whole(&self, tasks: &[(Key, NewTask)], run: &mut Run) -> Result<u32, Error> {
        let mut samples = Samples::default();
        tasks.iter().for_each(|(_, task)| samples.add(&task.requirements, task.line));
        run.propose(samples.finish(&self.origin.source)).await?;
        let tasks = tasks.iter().map(|(_, task)| task.clone()).collect();
        Ok(run.submit(self.origin.clone(), tasks).await?.0)
    }

    /// Those with these keys, or all.
    pub(super) async fn cancel(&self, keys: Option<&[Key]>, run: &mut Run) -> Result<()> {
        let mut ids = match keys {
            Some(keys) => Vec::from_iter(keys.iter().filter_map(|key| self.ids.get(key).copied())),
            None => self.unfinished.keys().copied().collect(),
        };
        ids.retain(|id| self.unfinished.contains_key(id));
        ids.sort_unstable();
        ids.dedup();
        chosen::cancel(run, &ids).await
    }

    /// Tells of those that have ended, and returns whether there were any.
    pub(super) async fn report(&mut self, run: &mut Run, events: &mut Events) -> Result<bool> {
        let before = self.unfinished();
        while let entries = self.follower.next(run, true).await?
            && !entries.is_empty()
        {
            for entry @ Entry { row, value, .. } in &entries {
                if let Some(key) = self.unfinished.remove(&row.id) {
                    events.send(&Event::Ended {
                        key,
                        result: entry.as_json(),
                        value: value.as_deref(),
                    });
                }
            }
            events.flush();
        }
        Ok(self.unfinished() < before)
    }
}
