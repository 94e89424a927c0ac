//! A worker with no processes, and its link. It obeys the engine as the real one does: tasks start
//! in order as room appears, and each report is kept until it is acknowledged.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use coaster_core::engine::Event;
use coaster_worker::protocol::{
    Assignment, AttemptId, Exit, FromWorker, Grant, Hello, KILL_GRACE, LINGER, Outcome, PilotId,
    Report, Size, TaskId, ToWorker, Trouble, WorkerId,
};
use lrm_mocks::model::JobId;

use super::{Happening, World};

const START_TIME: Duration = Duration::from_millis(200);

pub(super) enum Step {
    Dial,
    /// A message on the numbered connection, or its end.
    Receive(u32, Option<ToWorker>),
    /// The same in the other direction.
    Arrive(u32, Event),
    TaskEnds(AttemptId),
    Flush,
    /// Its deadline, or TERM.
    Leave,
    /// KILL, or its own exit.
    Die,
    /// Its node dies, and nobody is told.
    Vanish,
}

pub(super) struct Worker {
    pub(super) site: usize,
    pub(super) node: usize,
    pub(super) deadline: Duration,
    /// What the scheduler gave it, and what the engine allows it.
    pub(super) grant: Size,
    pub(super) capacity: Size,
    pub(super) used: Size,
    pub(super) is_leaving: bool,
    pub(super) is_gone: bool,
    /// Assignments that are on their way to it.
    pub(super) incoming: u32,
    job: JobId,
    pilot: PilotId,
    connection: u32,
    /// When the last message in each direction arrives, since none overtakes another.
    arrivals: [Duration; 2],
    waiting: VecDeque<Assignment>,
    low_water: usize,
    running: BTreeMap<TaskId, (Assignment, Duration)>,
    reports: VecDeque<(AttemptId, Outcome)>,
    acknowledged: u64,
    sent: usize,
    is_flush_planned: bool,
}

fn id(index: usize) -> WorkerId {
    WorkerId(index as i64 + 1)
}

impl World<'_> {
    pub(super) fn start_worker(
        &mut self,
        site: usize,
        job: JobId,
        pilot: PilotId,
        node: usize,
        grant: Size,
        walltime: Duration,
    ) -> usize {
        let index = self.workers.len();
        let time_left = walltime - (walltime / 6).min(Duration::from_secs(30));
        self.workers.push(Worker {
            site,
            node,
            deadline: self.agenda.now + time_left,
            grant,
            capacity: Size::default(),
            used: Size::default(),
            is_leaving: false,
            is_gone: false,
            incoming: 0,
            job,
            pilot,
            connection: 0,
            arrivals: [Duration::ZERO; 2],
            waiting: VecDeque::new(),
            low_water: 0,
            running: BTreeMap::new(),
            reports: VecDeque::new(),
            acknowledged: 0,
            sent: 0,
            is_flush_planned: false,
        });
        let delay = self.up_to(START_TIME);
        self.agenda.after(delay, Happening::Worker(index, Step::Dial));
        self.agenda.after(time_left, Happening::Worker(index, Step::Leave));
        index
    }

    fn carry(&mut self, index: usize, direction: usize, step: impl FnOnce(u32) -> Step) {
        let latency = self.scenario.places[self.workers[index].site].latency;
        let arrival = self.agenda.now + latency - self.up_to(latency / 2);
        let worker = &mut self.workers[index];
        worker.arrivals[direction] = worker.arrivals[direction].max(arrival);
        self.agenda.after(
            worker.arrivals[direction] - self.agenda.now,
            Happening::Worker(index, step(worker.connection)),
        );
    }

    pub(super) fn send_to_worker(&mut self, worker: WorkerId, message: Option<ToWorker>) {
        let index = worker.0 as usize - 1;
        self.workers[index].incoming += u32::from(matches!(message, Some(ToWorker::Run(_))));
        self.carry(index, 0, |connection| Step::Receive(connection, message));
    }

    fn send_to_core(&mut self, index: usize, event: Event) {
        self.carry(index, 1, |connection| Step::Arrive(connection, event));
    }

    fn flush(&mut self, index: usize) {
        while let worker = &mut self.workers[index]
            && let Some((attempt, outcome)) = worker.reports.get(worker.sent).cloned()
        {
            worker.sent += 1;
            self.send_to_core(
                index,
                Event::Received(id(index), FromWorker::Report(Report::Finished(attempt, outcome))),
            );
        }
    }

    fn say(&mut self, index: usize, message: FromWorker) {
        self.flush(index);
        self.send_to_core(index, Event::Received(id(index), message));
    }

    pub(super) fn worker_step(&mut self, index: usize, step: Step) {
        let worker = &mut self.workers[index];
        match step {
            Step::Arrive(connection, event) if connection == worker.connection => {
                return self.tell(event);
            }
            _ if worker.is_gone => return,
            Step::Arrive(..) => {}
            Step::Dial => self.dial(index),
            Step::Receive(connection, message) => {
                worker.incoming -= u32::from(matches!(message, Some(ToWorker::Run(_))));
                match message {
                    _ if connection != worker.connection => {}
                    Some(message) => self.obey(index, message),
                    None if worker.is_leaving => self.worker_step(index, Step::Die),
                    None => self.dial(index),
                }
            }
            Step::TaskEnds(attempt) => {
                if worker
                    .running
                    .get(&attempt.task)
                    .is_some_and(|(running, _)| running.attempt == attempt)
                {
                    self.end_task(index, attempt.task, None);
                }
            }
            Step::Flush => {
                worker.is_flush_planned = false;
                self.flush(index);
            }
            Step::Leave => self.leave(index),
            Step::Die | Step::Vanish => {
                worker.is_gone = true;
                let (site, job, was_leaving) = (worker.site, worker.job, worker.is_leaving);
                worker
                    .waiting
                    .drain(..)
                    .for_each(|held| self.checker.task_is_out_of_reach(held.attempt.task));
                std::mem::take(&mut worker.running)
                    .into_keys()
                    .for_each(|task| self.checker.task_stops(site, task, false));
                if matches!(step, Step::Die) {
                    self.send_to_core(index, Event::Disconnected(id(index)));
                }
                self.finish_if_deserted(site, job, !was_leaving);
            }
        }
        self.start_tasks(index);
        let worker = &self.workers[index];
        self.checker.worker_changed(index, worker);
        if worker.is_leaving && worker.reports.is_empty() && !worker.is_gone {
            self.worker_step(index, Step::Die);
        }
    }

    fn dial(&mut self, index: usize) {
        let worker = &mut self.workers[index];
        (worker.connection, worker.sent) = (worker.connection + 1, 0);
        worker
            .waiting
            .drain(..)
            .for_each(|held| self.checker.task_is_out_of_reach(held.attempt.task));
        let running = worker.running.values().map(|(running, _)| running.attempt);
        let Size { cores, memory, gpus, .. } = worker.grant;
        let hello = Hello {
            worker: id(index),
            pilot: Some(worker.pilot),
            site: None,
            node: format!("node{}", worker.node),
            is_node_named: true,
            grant: Grant {
                cores: Some(cores),
                memory: Some(memory),
                visible_gpus: Some(gpus),
                affinity: cores,
                ..Grant::default()
            },
            time_left: Some(worker.deadline.saturating_sub(self.agenda.now)),
            holding: worker.reports.iter().map(|report| report.0).chain(running).collect(),
            acknowledged: worker.acknowledged,
        };
        self.send_to_core(index, Event::Connected(hello));
        self.flush(index);
    }

    fn obey(&mut self, index: usize, message: ToWorker) {
        let worker = &mut self.workers[index];
        match message {
            ToWorker::Welcome { capacity, .. } => worker.capacity = capacity,
            ToWorker::Run(assignment) if !worker.is_leaving => {
                self.checker.task_waits(assignment.attempt.task, true);
                worker.waiting.push_back(assignment);
                worker.low_water = worker.waiting.len() / 2;
            }
            ToWorker::Recall(tasks) => {
                let (returned, kept): (VecDeque<_>, _) =
                    worker.waiting.drain(..).partition(|held| tasks.contains(&held.attempt.task));
                worker.waiting = kept;
                self.say(
                    index,
                    FromWorker::Returned(returned.iter().map(|held| held.attempt.task).collect()),
                );
            }
            ToWorker::Ack(count) => {
                while worker.acknowledged < count && worker.reports.pop_front().is_some() {
                    (worker.acknowledged, worker.sent) =
                        (worker.acknowledged + 1, worker.sent.saturating_sub(1));
                }
            }
            ToWorker::Ping => self.say(index, FromWorker::Pong),
            ToWorker::Dismiss => self.leave(index),
            _ => {}
        }
    }

    fn leave(&mut self, index: usize) {
        let worker = &mut self.workers[index];
        if std::mem::replace(&mut worker.is_leaving, true) {
            return;
        }
        let unstarted = worker.waiting.drain(..).map(|held| held.attempt.task).collect();
        let running: Vec<TaskId> = worker.running.keys().copied().collect();
        self.say(index, FromWorker::Leaving);
        self.say(index, FromWorker::Returned(unstarted));
        running.into_iter().for_each(|task| self.end_task(index, task, Some(Trouble::CutOff)));
        self.agenda.after(KILL_GRACE, Happening::Worker(index, Step::Die));
    }

    fn start_tasks(&mut self, index: usize) {
        while let worker = &mut self.workers[index]
            && let room = worker.capacity.minus(worker.used)
            && let Some(next) = worker.waiting.pop_front_if(|next| next.size.fits(room))
        {
            let attempt = next.attempt;
            worker.used = worker.used.plus(next.size);
            worker.running.insert(attempt.task, (next, self.agenda.now));
            self.checker.task_starts(index, worker, attempt.task);
            self.agenda.after(
                self.store.row(attempt.task).duration,
                Happening::Worker(index, Step::TaskEnds(attempt)),
            );
        }
    }

    fn end_task(&mut self, index: usize, task: TaskId, trouble: Option<Trouble>) {
        let worker = &mut self.workers[index];
        let Some((assignment, started)) = worker.running.remove(&task) else { return };
        worker.used = worker.used.minus(assignment.size);
        let fails = self.random.f64() < self.scenario.batches[self.store.row(task).batch].failure;
        let outcome = Outcome {
            exit: Some(Exit::Code(fails.into())),
            trouble,
            started,
            wall: self.agenda.now - started,
            ..Outcome::default()
        };
        let is_urgent = worker.waiting.len() <= worker.low_water || !outcome.succeeded();
        self.checker.task_stops(worker.site, task, outcome.succeeded());
        self.checker.worker_changed(index, worker);
        worker.reports.push_back((assignment.attempt, outcome));
        if is_urgent {
            worker.low_water = 0;
            self.flush(index);
        } else if !std::mem::replace(&mut worker.is_flush_planned, true) {
            self.agenda.after(LINGER, Happening::Worker(index, Step::Flush));
        }
    }
}
