//! Assignments that have not started. They take room in their order, but one whose inputs are
//! still on their way lets those behind it start in the rest of the room.

use std::collections::VecDeque;
use std::rc::Rc;

use coaster_protocol::files::{Entry, Result, total_size};
use coaster_protocol::{Assignment, AttemptId, Size, TaskId};
use futures_util::FutureExt;
use tempfile::TempDir;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::environment::Base;
use crate::staging::Staging;

pub(crate) struct Waiting {
    pub(crate) assignment: Assignment,
    pub(crate) base: Rc<Base>,
    pub(crate) stage: Stage,
}

pub(crate) enum Stage {
    /// The core has yet to list its inputs.
    Unlisted,
    Listed(Vec<Entry>),
    Preparing(u64, AbortOnDropHandle<Result<Option<TempDir>>>),
    /// With its private directory, if it has one.
    Ready(Result<Option<TempDir>>),
}

impl Stage {
    /// `size` is what `work` puts on the node's disk.
    pub(crate) fn preparing(
        size: u64,
        changed: &Rc<Notify>,
        work: impl Future<Output = Result<Option<TempDir>>> + 'static,
    ) -> Stage {
        let changed = changed.clone();
        let work = tokio::task::spawn_local(async move {
            let directory = work.await;
            changed.notify_one();
            directory
        });
        Stage::Preparing(size, AbortOnDropHandle::new(work))
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    pub(crate) tasks: VecDeque<Waiting>,
    has_listed: bool,
}

impl Queue {
    pub(crate) fn list(&mut self, attempt: AttemptId, inputs: Result<Vec<Entry>>) {
        let is_it = |task: &&mut Waiting| {
            task.assignment.attempt == attempt && matches!(task.stage, Stage::Unlisted)
        };
        if let Some(task) = self.tasks.iter_mut().rev().find(is_it) {
            task.stage =
                inputs.map_or_else(|why| Stage::Ready(Err(format!("input {why}"))), Stage::Listed);
            self.has_listed = true;
        }
    }

    /// Prepares the tasks that have room, and those behind them as far as the disk should hold.
    pub(crate) fn prepare(&mut self, staging: &Rc<Staging>, mut room: Size, changed: &Rc<Notify>) {
        if !std::mem::take(&mut self.has_listed) {
            return;
        }
        let (mut bytes, mut has_room) = (0, true);
        for Waiting { assignment, stage, .. } in &mut self.tasks {
            has_room &= assignment.size.fits(room);
            room = room.minus(assignment.size);
            match stage {
                Stage::Preparing(size, _) => bytes += *size,
                Stage::Listed(_) if !has_room && bytes > staging.limit / 8 => {
                    return self.has_listed = true;
                }
                Stage::Listed(inputs) => {
                    let (size, inputs) = (total_size(inputs), std::mem::take(inputs));
                    let outputs = assignment
                        .program
                        .files
                        .iter()
                        .flat_map(|files| files.outputs.clone())
                        .collect();
                    let staging = staging.clone();
                    *stage = Stage::preparing(size, changed, async move {
                        let directory = staging.prepare(inputs, outputs).await;
                        directory.map(Some).map_err(|why| format!("input {why}"))
                    });
                    bytes += size;
                }
                Stage::Unlisted | Stage::Ready(_) => {}
            }
        }
    }

    /// The first task that has room and is ready, and its private directory.
    pub(crate) fn pop(
        &mut self,
        mut room: Size,
    ) -> Option<(Assignment, Rc<Base>, Result<Option<TempDir>>)> {
        let with_room = |task: &&Waiting| {
            task.assignment.size.fits(room) && {
                room = room.minus(task.assignment.size);
                true
            }
        };
        let is_ready = |task: &Waiting| match &task.stage {
            Stage::Preparing(_, work) => work.is_finished(),
            stage => matches!(stage, Stage::Ready(_)),
        };
        let place = self.tasks.iter().take_while(with_room).position(is_ready)?;
        let Waiting { assignment, base, stage } = self.tasks.remove(place)?;
        let directory = match stage {
            Stage::Preparing(_, work) => match tokio::task::unconstrained(work).now_or_never() {
                Some(Ok(directory)) => directory,
                _ => Err("its preparation was cut short".to_owned()),
            },
            Stage::Ready(directory) => directory,
            Stage::Unlisted | Stage::Listed(_) => Ok(None),
        };
        Some((assignment, base, directory))
    }

    pub(crate) fn give_up(&mut self, is_meant: impl Fn(TaskId) -> bool) -> Vec<TaskId> {
        let ids = self.tasks.iter().map(|task| task.assignment.attempt.task);
        let given_up = ids.filter(|&id| is_meant(id)).collect();
        self.tasks.retain(|task| !is_meant(task.assignment.attempt.task));
        given_up
    }
}
