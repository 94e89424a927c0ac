//! A worker with no processes, and its link. It obeys the engine as the real one does: tasks start
//! in order as room appears, and each report is kept until it is acknowledged.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use coaster_engine::{Event, end_margin};
use coaster_protocol::{
    Assignment, AttemptId, Exit, FromWorker, Grant, Hello, KILL_GRACE, LINGER, Outcome, PilotId,
    Report, SILENCE, Size, TaskId, ToWorker, Trouble, WorkerId,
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
    /// The two ends may disagree on which connection there is.
    connection: Option<u32>,
    connection_at_core: Option<u32>,
    dials: u32,
    /// Until it is welcomed, what it has to say waits here.
    unsaid: Option<Vec<FromWorker>>,
    /// Its latest tasks that all failed at once.
    pub(super) streak: u32,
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
        let time_left = walltime - end_margin(walltime);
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
            connection: None,
            connection_at_core: None,
            dials: 0,
            unsaid: Some(Vec::new()),
            streak: 0,
            arrivals: [Duration::ZERO; 2],
            waiting: VecDeque::new(),
            low_water: 0,
            running: BTreeMap::new(),
            reports: VecDeque::new(),
            acknowledged: 0,
            sent: 0,
            is_flush_planned: false,
        });
        let delay = self.up_to(START_TIME) + self.scenario.places[site].faults.slow_setup;
        self.agenda.after(delay, Happening::Worker(index, Step::Dial));
        self.agenda.after(time_left, Happening::Worker(index, Step::Leave));
        index
    }

    fn carry(&mut self, index: usize, direction: usize, step: Step) {
        let latency = self.scenario.places[self.workers[index].site].latency;
        let arrival = self.agenda.now + latency - self.up_to(latency / 2);
        let worker = &mut self.workers[index];
        worker.arrivals[direction] = worker.arrivals[direction].max(arrival);
        self.agenda
            .after(worker.arrivals[direction] - self.agenda.now, Happening::Worker(index, step));
    }

    pub(super) fn send_to_worker(&mut self, worker: WorkerId, message: Option<ToWorker>) {
        let index = worker.0 as usize - 1;
        let worker = &mut self.workers[index];
        let Some(connection) = worker.connection_at_core else { return };
        worker.incoming += u32::from(matches!(message, Some(ToWorker::Run(_))));
        worker.connection_at_core.take_if(|_| message.is_none());
        self.carry(index, 0, Step::Receive(connection, message));
    }

    fn send_to_core(&mut self, index: usize, event: Event) {
        if let Some(connection) = self.workers[index].connection {
            self.carry(index, 1, Step::Arrive(connection, event));
        }
    }

    pub(super) fn cut_off(&mut self, index: usize, length: Duration) {
        let worker = &mut self.workers[index];
        worker.arrivals = worker.arrivals.map(|arrival| arrival.max(self.agenda.now + length));
        if let Some(connection) = worker.connection.filter(|_| length > SILENCE) {
            self.agenda.after(SILENCE, Happening::Worker(index, Step::Receive(connection, None)));
        }
    }

    pub(super) fn reset_link(&mut self, index: usize) {
        if self.workers[index].connection_at_core.take().is_some() && !self.is_down {
            self.tell(Event::Disconnected(id(index)));
        }
        if let Some(connection) = self.workers[index].connection {
            self.agenda
                .after(Duration::ZERO, Happening::Worker(index, Step::Receive(connection, None)));
        }
    }

    fn flush(&mut self, index: usize) {
        while let worker = &mut self.workers[index]
            && worker.unsaid.is_none()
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
        if let Some(unsaid) = &mut self.workers[index].unsaid {
            return unsaid.push(message);
        }
        self.flush(index);
        self.send_to_core(index, Event::Received(id(index), message));
    }

    pub(super) fn worker_step(&mut self, index: usize, step: Step) {
        let worker = &mut self.workers[index];
        match step {
            Step::Arrive(..) if self.is_down => return,
            Step::Arrive(connection, event @ Event::Connected(_))
                if Some(connection) == worker.connection =>
            {
                worker.connection_at_core = Some(connection);
                return self.tell(event);
            }
            Step::Arrive(connection, event) if Some(connection) == worker.connection_at_core => {
                return self.tell(event);
            }
            _ if worker.is_gone => return,
            Step::Arrive(..) => {}
            Step::Dial => self.dial(index),
            Step::Receive(connection, message) => {
                worker.incoming -= u32::from(matches!(message, Some(ToWorker::Run(_))));
                match message {
                    _ if Some(connection) != worker.connection => {}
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
                    .for_each(|task| self.checker.task_stops(index, site, task, false));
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
        (worker.dials, worker.sent, worker.unsaid) = (worker.dials + 1, 0, Some(Vec::new()));
        worker.connection = (!self.is_down).then_some(worker.dials);
        worker
            .waiting
            .drain(..)
            .for_each(|held| self.checker.task_is_out_of_reach(held.attempt.task));
        if self.is_down {
            let pause = self.up_to(Duration::from_secs(2));
            return self.agenda.after(pause, Happening::Worker(index, Step::Dial));
        }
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
        if self.workers[index].is_leaving {
            self.say(index, FromWorker::Leaving);
        }
    }

    fn obey(&mut self, index: usize, message: ToWorker) {
        let worker = &mut self.workers[index];
        match message {
            ToWorker::Welcome { capacity, .. } => {
                worker.capacity = capacity;
                worker
                    .unsaid
                    .take()
                    .into_iter()
                    .flatten()
                    .for_each(|message| self.say(index, message));
                self.flush(index);
            }
            ToWorker::Kill(task) => self.end_task(index, task, Some(Trouble::Killed)),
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
            self.checker.task_starts(index, worker, attempt);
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
        worker.streak = if fails && outcome.wall.as_secs() < 2 { worker.streak + 1 } else { 0 };
        let is_urgent = worker.waiting.len() <= worker.low_water || !outcome.succeeded();
        self.checker.task_stops(index, worker.site, task, outcome.succeeded());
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
