//! Assignments that have not started. They take room in their order, but one whose inputs are
//! still on their way lets those behind it start in the rest of the room.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::files::{self, Entry, total_size};
use coaster_protocol::{Assignment, AttemptId, Context, Program, Size, TaskId, Trouble};

use super::slots::Slots;
use super::{Command, Start, Ticket};

/// A new file can be this slow to show on another NFS client.
pub(super) const LATENESS: Duration = Duration::from_secs(10);

pub(super) struct Waiting {
    pub(super) assignment: Assignment,
    pub(super) context: Arc<Context>,
    pub(super) ticket: Option<Ticket>,
    stage: Stage,
}

enum Stage {
    /// Its inputs are copied, and the core has yet to list them.
    Unlisted,
    Listed(Vec<Entry>),
    /// So many bytes are on their way to the node's disk.
    Copying(u64),
    /// Its files are used in place, and looked for this long once it has room.
    Unchecked(Duration),
    Checking(Duration),
    Ready,
    Failed(Trouble),
}

/// What is to be done for the first task that has room and waits for nothing.
pub(super) enum Next {
    Start(Waiting),
    Check(Command),
    Refuse(Waiting, Trouble),
}

pub(super) struct Queue {
    tasks: VecDeque<Waiting>,
    /// Some may be [`Stage::Listed`].
    has_listed: bool,
    tickets: u64,
    /// Results go out at once when this few wait, so that the core refills in time.
    low_water: usize,
    /// How long an input that is missing is looked for. Each search in vain halves it.
    patience: Duration,
    /// See [`coaster_protocol::Hello::is_apart`].
    is_apart: bool,
}

fn prints_to_a_place(program: &Program) -> bool {
    let paths = program.streams.iter().flat_map(|streams| [&streams.stdout, &streams.stderr]);
    paths.flatten().any(|path| path.starts_with(b"/") && !path.starts_with(b"/dev/"))
}

impl Queue {
    pub(super) fn new(is_apart: bool) -> Queue {
        Queue {
            is_apart,
            tasks: VecDeque::new(),
            has_listed: false,
            tickets: 0,
            low_water: 0,
            patience: LATENESS,
        }
    }

    pub(super) fn push(&mut self, assignment: Assignment, context: Arc<Context>, copies: bool) {
        let program = &assignment.program;
        let names_a_place = program.cwd.as_ref().is_some_and(|cwd| cwd.starts_with(b"/"));
        let stage = match program.files {
            _ if self.is_apart && prints_to_a_place(program) => Stage::Failed(Trouble::Other(
                "its stdout or stderr has an absolute path, and would stay on a node that shares no \
                 files with you; make the path relative, and name it in `outputs` (--output)"
                    .into(),
            )),
            _ if self.is_apart && program.bundle.is_some() => Stage::Failed(Trouble::Other(
                "a job of `coaster slurm` needs its directory, which this node does not see".into(),
            )),
            None if self.is_apart && !names_a_place => {
                self.has_listed = true;
                Stage::Listed(Vec::new())
            }
            None => Stage::Ready,
            Some(_) if copies => Stage::Unlisted,
            Some(_) => Stage::Unchecked(Duration::ZERO),
        };
        self.tasks.push_back(Waiting { assignment, context, ticket: None, stage });
        self.low_water = self.tasks.len() / 2;
    }

    /// For a task that could not start, and will be the next to try.
    pub(super) fn put_back(&mut self, start: Start) {
        let Start { assignment, context, ticket, .. } = start;
        self.tasks.push_front(Waiting { assignment, context, ticket, stage: Stage::Ready });
    }

    /// The same, for one whose directory may yet appear.
    pub(super) fn put_back_to_search(&mut self, start: Start) {
        self.put_back(start);
        self.tasks[0].stage = Stage::Unchecked(self.patience);
    }

    pub(super) fn list(&mut self, attempt: AttemptId, inputs: files::Result<Vec<Entry>>) {
        let is_it = |task: &&mut Waiting| {
            task.assignment.attempt == attempt && matches!(task.stage, Stage::Unlisted)
        };
        if let Some(task) = self.tasks.iter_mut().rev().find(is_it) {
            task.stage = match inputs {
                Ok(inputs) => Stage::Listed(inputs),
                Err(why) => Stage::Failed(Trouble::Other(format!("input {why}"))),
            };
            self.has_listed = true;
        }
    }

    /// Stages the tasks that have room, and those behind them up to `prefetch` bytes.
    pub(super) fn stage(&mut self, mut room: Size, prefetch: u64, out: &mut VecDeque<Command>) {
        if !self.has_listed {
            return;
        }
        let (mut bytes, mut has_room) = (0, true);
        for task in &mut self.tasks {
            has_room &= task.assignment.size.fits(room);
            room = room.minus(task.assignment.size);
            match &mut task.stage {
                Stage::Copying(size) => bytes += *size,
                Stage::Listed(_) if !has_room && bytes > prefetch => return,
                Stage::Listed(inputs) => {
                    let (size, inputs) = (total_size(inputs), std::mem::take(inputs));
                    let ticket = task.issue_ticket(&mut self.tickets);
                    let program = task.assignment.program.clone();
                    out.push_back(Command::Stage { ticket, program, inputs });
                    task.stage = Stage::Copying(size);
                    bytes += size;
                }
                _ => {}
            }
        }
        self.has_listed = false;
    }

    pub(super) fn prepared(&mut self, ticket: Ticket, result: Result<(), Trouble>) {
        let Some(task) = self.tasks.iter_mut().find(|task| task.ticket == Some(ticket)) else {
            return;
        };
        match (&task.stage, &result) {
            (Stage::Checking(Duration::ZERO), Err(_)) => {
                task.stage = Stage::Unchecked(self.patience);
                return;
            }
            (Stage::Checking(Duration::ZERO), Ok(())) => {}
            (Stage::Checking(_), Ok(())) => self.patience = LATENESS,
            (Stage::Checking(waited), Err(_)) => self.patience = (*waited / 2).max(LATENESS / 10),
            _ => {}
        }
        task.stage = result.map_or_else(Stage::Failed, |()| Stage::Ready);
    }

    pub(super) fn next(&mut self, slots: &Slots) -> Option<Next> {
        let mut room = slots.room();
        let with_room = |task: &&Waiting| {
            let fits = slots.size_of(&task.assignment).fits(room);
            room = room.minus(task.assignment.size);
            fits
        };
        let is_due = |task: &Waiting| {
            matches!(task.stage, Stage::Unchecked(_) | Stage::Ready | Stage::Failed(_))
        };
        let place = self.tasks.iter().take_while(with_room).position(is_due)?;
        let task = &mut self.tasks[place];
        if let Stage::Unchecked(patience) = task.stage {
            task.stage = Stage::Checking(patience);
            return Some(Next::Check(Command::Check {
                ticket: task.issue_ticket(&mut self.tickets),
                program: task.assignment.program.clone(),
                context: task.context.clone(),
                patience,
            }));
        }
        let mut task = self.tasks.remove(place)?;
        Some(match std::mem::replace(&mut task.stage, Stage::Ready) {
            Stage::Failed(trouble) => Next::Refuse(task, trouble),
            _ => Next::Start(task),
        })
    }

    /// The first task that has no room although cores are free, and how long it may wait so.
    pub(super) fn in_the_way(&self, slots: &Slots) -> Option<(AttemptId, Duration)> {
        let mut room = slots.room();
        for Waiting { assignment, .. } in &self.tasks {
            if room.slots == 0 || room.cores == 0 {
                break;
            } else if !slots.size_of(assignment).fits(room) {
                return Some((assignment.attempt, assignment.patience?));
            }
            room = room.minus(assignment.size);
        }
        None
    }

    /// This one and all behind it, in order of id.
    pub(super) fn tasks_from(&self, first: AttemptId) -> Vec<TaskId> {
        let attempts = self.tasks.iter().map(|task| task.assignment.attempt);
        let mut tasks = Vec::from_iter(attempts.skip_while(|&it| it != first).map(|it| it.task));
        tasks.sort_unstable();
        tasks
    }

    /// True once for each refill, and then again only when the slots are about to run dry.
    pub(super) fn take_low_water(&mut self) -> bool {
        let is_low = self.tasks.len() <= self.low_water;
        if is_low {
            self.low_water = 0;
        }
        is_low
    }

    pub(super) fn give_up(
        &mut self,
        is_meant: impl Fn(TaskId) -> bool,
        out: &mut VecDeque<Command>,
    ) -> Vec<TaskId> {
        let mut given_up = Vec::new();
        self.tasks.retain(|task| {
            let id = task.assignment.attempt.task;
            let is_meant = is_meant(id);
            if is_meant {
                given_up.push(id);
                out.extend(task.ticket.map(Command::Discard));
            }
            !is_meant
        });
        given_up
    }
}

impl Waiting {
    fn issue_ticket(&mut self, issued: &mut u64) -> Ticket {
        *self.ticket.get_or_insert_with(|| {
            *issued += 1;
            Ticket(*issued)
        })
    }
}
