//! A worker: the production state machine, with tasks that take time and have no processes.

use std::collections::BTreeMap;
use std::time::Duration;

use coaster_engine::{Event, end_margin};
use coaster_protocol::{
    Assignment, AttemptId, Chunk, Exit, FromWorker, Grant, Hello, Outcome, PilotId, Report, Size,
    Stream, ToWorker, Trouble,
};
use coaster_worker::state::{self, Command, Config, Start, Ticket, Transmit};
use lrm_mocks::model::{JobId, Share};

use crate::agenda::Happening;
use crate::link::{Link, Traffic, id_of, index_of};
use crate::{World, shift};

const START_TIME: Duration = Duration::from_millis(200);

pub(crate) enum Step {
    /// Its start, or a deadline of its state.
    Wake,
    TaskEnds(usize, AttemptId),
    Prepared(Ticket),
    Term,
    Kill,
    /// Its node dies, and nobody is told.
    Vanish,
}

pub(crate) struct Worker {
    pub(crate) state: state::Worker,
    pub(crate) link: Link,
    pub(crate) site: usize,
    pub(crate) node: usize,
    /// When it starts, once `setup` is through.
    pub(crate) boot: Duration,
    pub(crate) walltime: Duration,
    pub(crate) deadline: Duration,
    /// What the scheduler gave it, and what the engine allows it.
    pub(crate) grant: Size,
    pub(crate) capacity: Size,
    pub(crate) used: Size,
    pub(crate) guests: Vec<Guest>,
    /// By slot.
    pub(crate) running: BTreeMap<usize, Running>,
    /// What is on its disk, or on its way there.
    pub(crate) directories: BTreeMap<Ticket, crate::staging::Directory>,
    pub(crate) is_leaving: bool,
    pub(crate) is_gone: bool,
    /// Its latest tasks that all failed at once.
    pub(crate) streak: u32,
    pub(crate) job: JobId,
    /// The Unix time at its start, by its node's clock.
    epoch: Duration,
    /// The wake-ups that are planned, the earliest last.
    wakes: Vec<Duration>,
}

/// Ranks of a task that another worker runs.
pub(crate) struct Guest {
    pub(crate) lead: usize,
    attempt: AttemptId,
    pub(crate) size: Size,
}

pub(crate) fn all_cores(assignment: &Assignment) -> u32 {
    let world = assignment.world().map(|world| world.members.iter().map(|it| it.size.cores).sum());
    world.unwrap_or(assignment.size.cores)
}

pub(crate) struct Running {
    pub(crate) attempt: AttemptId,
    pub(crate) size: Size,
    /// On all its nodes.
    pub(crate) cores: u32,
    pub(crate) gpus: Vec<usize>,
    pub(crate) gpu_part: u16,
    pub(crate) hosts: Vec<usize>,
    ticket: Option<Ticket>,
    started: Duration,
}

impl World<'_> {
    /// The script works the deadline out on its first node, and each node reads it by its own clock.
    pub(crate) fn start_worker(
        &mut self,
        (site, job, pilot): (usize, JobId, PilotId),
        share: &Share,
        first_node: usize,
        walltime: Duration,
    ) -> usize {
        let (index, place) = (self.workers.len(), &self.scenario.places[site]);
        let skew = |node: usize| place.defects.node_clocks.get(node).copied().unwrap_or(0);
        let boot = self.agenda.now + self.up_to(START_TIME) + place.defects.slow_setup;
        let end = self.agenda.now + walltime - end_margin(walltime);
        let deadline = shift(end, skew(first_node) - skew(share.node));
        let (cores, gpus) = (share.cores.len() as u32, share.gpus.len() as u32);
        let grant = Size { slots: cores, cores, memory: share.memory_mb << 20, gpus };
        let hello = Hello {
            route: coaster_protocol::Route::Open,
            number: 0,
            worker: id_of(index),
            pilot: Some(pilot),
            site: None,
            node: format!("node{}", share.node),
            is_node_named: true,
            is_apart: false,
            grant: Grant {
                cores: Some(cores),
                memory: Some(grant.memory),
                visible_gpus: Some(gpus),
                affinity: cores,
                ..Grant::default()
            },
            time_left: Some(deadline.saturating_sub(boot)),
            holding: Vec::new(),
            layouts: Vec::new(),
            acknowledged: 0,
        };
        let epoch = shift(boot, skew(share.node));
        let config = Config { hello, orphan_timeout: place.site.orphan_timeout.0, epoch };
        self.workers.push(Worker {
            state: state::Worker::new(Duration::ZERO, config),
            link: Link::default(),
            site,
            node: share.node,
            boot,
            walltime,
            deadline: deadline.min(end),
            grant,
            capacity: Size::default(),
            used: Size::default(),
            guests: Vec::new(),
            running: BTreeMap::new(),
            directories: BTreeMap::new(),
            is_leaving: false,
            is_gone: false,
            streak: 0,
            job,
            epoch,
            wakes: vec![boot],
        });
        self.agenda.at(boot, Happening::Worker(index, Step::Wake));
        index
    }

    pub(crate) fn worker_time(&self, index: usize) -> Duration {
        self.agenda.now.saturating_sub(self.workers[index].boot)
    }

    pub(crate) fn worker_step(&mut self, index: usize, step: Step) {
        let (now, worker) = (self.worker_time(index), &mut self.workers[index]);
        match step {
            _ if worker.is_gone => return,
            Step::Wake => {
                worker.wakes.pop();
                worker.state.advance(now);
            }
            Step::TaskEnds(slot, attempt) => {
                if worker.running.get(&slot).is_some_and(|running| running.attempt == attempt) {
                    self.end_task(index, slot, None);
                }
            }
            Step::Prepared(ticket) => self.prepared(index, ticket),
            Step::Term if self.agenda.now >= worker.boot => worker.state.leave(),
            Step::Term | Step::Kill => self.end_worker(index, true, true),
            Step::Vanish => self.end_worker(index, true, false),
        }
        self.drive(index);
    }

    pub(crate) fn receive(&mut self, index: usize, message: ToWorker) {
        let (now, worker) = (self.worker_time(index), &mut self.workers[index]);
        if let ToWorker::Welcome { capacity, .. } = message {
            worker.capacity = capacity;
        }
        self.checker.worker_receives(index, worker, &message);
        worker.state.receive(now, message);
    }

    /// Carries out what the state asks for, as the worker's driver does.
    pub(crate) fn drive(&mut self, index: usize) {
        let now = self.worker_time(index);
        while !self.workers[index].is_gone {
            if let Some(command) = self.workers[index].state.poll_command(now) {
                self.obey(index, command);
            } else if let Some(Transmit::Message(message)) =
                self.workers[index].state.poll_transmit()
            {
                let message = message.into_owned();
                self.transmit(index, message);
            } else {
                let worker = &mut self.workers[index];
                if let Some(time) = worker.state.deadline().map(|time| worker.boot + time.max(now))
                    && worker.wakes.last().is_none_or(|&next| time < next)
                {
                    worker.wakes.push(time);
                    self.agenda.at(time, Happening::Worker(index, Step::Wake));
                }
                break;
            }
        }
        self.checker.worker_changed(index, &self.workers[index]);
    }

    fn obey(&mut self, index: usize, command: Command) {
        if self.scenario.is_traced {
            self.trace(&(id_of(index), &command));
        }
        match command {
            Command::Dial => {
                let dial = Traffic::Dial { since: self.agenda.now };
                self.agenda.after(Duration::ZERO, Happening::Link(index, dial));
            }
            Command::Hangup => self.drop_link(index, true),
            Command::Stage { ticket, program, .. } => self.prepare(index, ticket, &program, None),
            Command::Check { ticket, program, patience, .. } => {
                self.prepare(index, ticket, &program, Some(patience));
            }
            Command::Discard(ticket) => drop(self.workers[index].directories.remove(&ticket)),
            Command::Start(start) => self.start_task(index, start),
            Command::Stop(slot, trouble) => self.end_task(index, slot, Some(trouble)),
            Command::EmptySpool | Command::Log(_) => {}
            Command::Exit(_) => {
                self.checker.worker_exits(index, &self.workers[index]);
                self.end_worker(index, false, true);
            }
        }
    }

    fn transmit(&mut self, index: usize, message: FromWorker) {
        let worker = &mut self.workers[index];
        match &message {
            FromWorker::Leaving => worker.is_leaving = true,
            FromWorker::Report(Report::Finished(_, outcome)) => {
                let has_failed_at_once = !outcome.succeeded() && outcome.wall.as_secs() < 2;
                worker.streak = if has_failed_at_once { worker.streak + 1 } else { 0 };
            }
            _ => {}
        }
        self.checker.worker_sends(index, &message);
        self.send_to_core(index, Event::Received(id_of(index), message));
    }

    fn start_task(&mut self, index: usize, start: Start) {
        let (attempt, size) = (start.assignment.attempt, start.assignment.size);
        self.checker.task_starts(index, &self.workers, &start, &self.store);
        let mut hosts = Vec::new();
        for member in start.assignment.world().into_iter().flat_map(|world| &world.members[1..]) {
            let host = index_of(member.worker);
            self.workers[host].guests.push(Guest { lead: index, attempt, size: member.size });
            self.checker.worker_changed(host, &self.workers[host]);
            hosts.push(host);
        }
        let running = Running {
            attempt,
            size,
            cores: all_cores(&start.assignment),
            gpus: start.gpus.clone(),
            gpu_part: gpu_part(&self.batch_of(attempt.task).requirements.footprint()),
            hosts,
            ticket: start.ticket,
            started: self.worker_time(index),
        };
        let worker = &mut self.workers[index];
        worker.used = worker.used.plus(size);
        worker.running.insert(start.slot, running);
        let end = Happening::Worker(index, Step::TaskEnds(start.slot, attempt));
        self.agenda.after(self.store.row(attempt.task).duration, end);
        worker.state.started(start);
    }

    /// A task that is stopped may still exit 0.
    fn end_task(&mut self, index: usize, slot: usize, trouble: Option<Trouble>) {
        let Some(running) = self.workers[index].running.remove(&slot) else { return };
        let (now, attempt) = (self.worker_time(index), running.attempt);
        self.end_ranks(index, &running);
        let fails = self.happens(self.batch_of(attempt.task).failure);
        let mut outcome = Outcome {
            exit: Some(Exit::Code(fails.into())),
            trouble,
            started: self.workers[index].epoch + running.started,
            wall: now - running.started,
            has_output: !self.scenario.is_forecast,
            ..Outcome::default()
        };
        if let Some(ticket) = running.ticket.filter(|_| outcome.succeeded()) {
            outcome.outputs = self.write_outputs(index, ticket, attempt);
        }
        let worker = &mut self.workers[index];
        worker.used = worker.used.minus(running.size);
        self.checker.task_ends(index, worker, &running, Some(&outcome));
        if outcome.has_output {
            let chunk = Chunk { attempt, stream: Stream::Stdout, position: 0, bytes: "".into() };
            worker.state.output(now, chunk);
        }
        worker.state.finished(now, slot, outcome);
    }

    fn end_ranks(&mut self, lead: usize, running: &Running) {
        for &host in &running.hosts {
            self.workers[host]
                .guests
                .retain(|guest| (guest.lead, guest.attempt) != (lead, running.attempt));
            self.checker.worker_changed(host, &self.workers[host]);
        }
    }

    fn end_worker(&mut self, index: usize, is_killed: bool, is_heard: bool) {
        self.drop_link(index, is_heard);
        self.workers[index].is_gone = true;
        for running in std::mem::take(&mut self.workers[index].running).into_values() {
            self.end_ranks(index, &running);
            self.checker.task_ends(index, &self.workers[index], &running, None);
        }
        let Worker { site, job, .. } = self.workers[index];
        self.finish_if_deserted(site, job, is_killed);
    }
}

/// Of each GPU that it is shown.
pub(crate) fn gpu_part(wanted: &coaster_engine::Footprint) -> u16 {
    wanted.gpu_part.filter(|_| !wanted.is_mpi()).unwrap_or(coaster_engine::units::Gpus::ONE)
}
