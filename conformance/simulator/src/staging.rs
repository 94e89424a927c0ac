//! Tasks' declared files. Where they are copied, the core lists the inputs, the node fetches them,
//! and the core fetches the outputs. Elsewhere the node only looks for the inputs.

use std::time::Duration;

use coaster_engine::{Copying, Event};
use coaster_protocol::files::Entry;
use coaster_protocol::{AttemptId, Program, TaskId, ToWorker, Trouble};
use coaster_worker::state::Ticket;

use crate::agenda::Happening;
use crate::link::{id_of, index_of};
use crate::store::task_of;
use crate::worker::Step;
use crate::{FileUse, World};

/// To list a task's files, or look for them.
const LOOK: Duration = Duration::from_millis(2);

/// How often a copy that waits for its link tries again.
const STALL: Duration = Duration::from_millis(500);

/// The core's work.
pub(crate) enum Copy {
    Listed(AttemptId),
    Fetched(AttemptId),
}

pub(crate) struct Directory {
    task: TaskId,
    is_private: bool,
    /// The attempt whose outputs it holds.
    pub(crate) outputs: Option<AttemptId>,
}

fn attempt_of(Copying { task, .. }: &Copying) -> AttemptId {
    AttemptId { task: task.id, number: task.history.attempts }
}

fn listing() -> Vec<Entry> {
    vec![Entry { path: "data".into(), mode: 0o700, content: None }]
}

impl World<'_> {
    fn files_of(&self, task: TaskId) -> FileUse {
        self.batch_of(task).files.expect("only a task that declares files has any copied")
    }

    pub(crate) fn list_inputs(&mut self, copying: &Copying) {
        let listed = Copy::Listed(attempt_of(copying));
        self.agenda.after(LOOK, Happening::Copy(index_of(copying.worker), listed));
    }

    pub(crate) fn deliver(&mut self, copying: &Copying) {
        let time = self.up_to(self.files_of(copying.task.id).copy_time);
        let fetched = Copy::Fetched(attempt_of(copying));
        self.agenda.after(time, Happening::Copy(index_of(copying.worker), fetched));
    }

    pub(crate) fn copy_step(&mut self, index: usize, copy: Copy) {
        match copy {
            Copy::Listed(attempt) => {
                let inputs = self.read_inputs(attempt.task).map(|()| listing());
                self.send_to_worker(index, ToWorker::Inputs(attempt, inputs));
            }
            Copy::Fetched(attempt) => {
                let worker = &self.workers[index];
                let result = if self.checker.is_lost(index) {
                    Err("the other end has gone".to_owned())
                } else if !worker.link.is_up(self.agenda.now) {
                    return self.agenda.after(STALL, Happening::Copy(index, copy));
                } else {
                    let is_there =
                        worker.directories.values().any(|it| it.outputs == Some(attempt));
                    let fails = self.happens(self.files_of(attempt.task).output_failure);
                    self.checker.outputs_are_fetched(index, attempt, is_there, !fails);
                    if fails { Err("permission denied".to_owned()) } else { Ok(()) }
                };
                self.tell(Event::Delivered(id_of(index), attempt.task, result));
            }
        }
    }

    fn read_inputs(&mut self, task: TaskId) -> Result<(), String> {
        if self.happens(self.files_of(task).input_failure) {
            self.checker.input_fails(task);
            return Err("no such file".to_owned());
        }
        Ok(())
    }

    /// With `patience`, the inputs are looked for in place, and otherwise copied.
    pub(crate) fn prepare(
        &mut self,
        index: usize,
        ticket: Ticket,
        program: &Program,
        patience: Option<Duration>,
    ) {
        let task = task_of(program);
        let time = LOOK + self.up_to(patience.unwrap_or(self.files_of(task).copy_time));
        let directory = Directory { task, is_private: patience.is_none(), outputs: None };
        self.workers[index].directories.insert(ticket, directory);
        self.agenda.after(time, Happening::Worker(index, Step::Prepared(ticket)));
    }

    pub(crate) fn prepared(&mut self, index: usize, ticket: Ticket) {
        let worker = &self.workers[index];
        let Some(&Directory { task, is_private, .. }) = worker.directories.get(&ticket) else {
            return;
        };
        let is_full = self.scenario.places[worker.site].defects.full_disks.contains(&worker.node);
        let result = if is_private && is_full {
            Err(Trouble::NoRoom("no space left on device".to_owned()))
        } else {
            self.read_inputs(task).map_err(Trouble::Other)
        };
        self.checker.preparation_ends(index, &self.workers[index], task, &result);
        self.workers[index].state.prepared(ticket, result);
    }

    /// Returns those that are to be copied back.
    pub(crate) fn write_outputs(
        &mut self,
        index: usize,
        ticket: Ticket,
        id: AttemptId,
    ) -> Vec<Entry> {
        match self.workers[index].directories.get_mut(&ticket) {
            Some(directory) if directory.is_private => {
                directory.outputs = Some(id);
                listing()
            }
            _ => Vec::new(),
        }
    }
}
