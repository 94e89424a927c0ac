//! What the engine does after a long wait, in virtual time.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;
use std::time::Duration;

use coaster_engine::site::{Facts, SchedulerKind, Site};
use coaster_engine::task::{History, Position, QueueKey, Task, Turn};
use coaster_engine::units::Time;
use coaster_engine::{Action, Config, Ending, Engine, Event, STALLED, SiteId};
use coaster_protocol::{
    AttemptId, Command, Exit, FromWorker, Grant, Hello, Outcome, PilotId, Program, Report, TaskId,
    ToWorker, WorkerId,
};

const SITE: SiteId = SiteId(0);
const FIRST: WorkerId = WorkerId(1);
const SECOND: WorkerId = WorkerId(2);

/// A run of one task, on a scheduler that takes jobs and answers nothing else.
struct Story {
    engine: Engine,
    now: Time,
    frozen: Option<WorkerId>,
    /// What the engine did that nobody answers.
    actions: Vec<Action>,
}

impl Story {
    fn new() -> Story {
        let site = Site { scheduler: SchedulerKind::Batch("slurm".into()), ..Site::default() };
        let capacity = site.capacity(&Facts { cores: Some(1), ..Facts::default() });
        let now = Time(Duration::from_secs(1000));
        let engine = Engine::new(Config { sites: vec![site], ..Config::default() }, now);
        let mut story = Story { engine, now, frozen: None, actions: Vec::new() };
        story.tell(Event::Added { queue: QueueKey(0), priority: Default::default(), count: 1 });
        story.tell(Event::Surveyed(SITE, capacity.map(Box::new)));
        story
    }

    fn tell(&mut self, event: Event) {
        self.engine.handle(self.now, event);
        self.settle();
    }

    fn settle(&mut self) {
        self.engine.advance(self.now);
        assert_eq!(self.engine.check_invariants(), Ok(()));
        while let Some(action) = self.engine.poll_action() {
            match action {
                Action::Load { queue, after, .. } => {
                    let tasks = Vec::from_iter((after.0 == 0).then(task));
                    self.tell(Event::Loaded { queue, tasks });
                }
                Action::Commit { mark, .. } => self.tell(Event::Committed(mark)),
                Action::Submit(_, order) => {
                    self.tell(Event::Submitted(order.first, Ok(format!("job{}", order.first))));
                }
                Action::Poll(..) => self.tell(Event::Polled(SITE, Err("down".to_owned()))),
                Action::Cancel(..) => self.tell(Event::CancelReturned(SITE, false)),
                Action::Send(worker, ToWorker::Ping) if self.frozen != Some(worker) => {
                    self.tell(Event::Received(worker, FromWorker::Pong));
                }
                other => self.actions.push(other),
            }
        }
    }

    fn connect(&mut self, worker: WorkerId, pilot: u32) {
        self.tell(Event::Connected(Hello {
            route: coaster_protocol::Route::Open,
            number: 0,
            worker,
            pilot: Some(PilotId(pilot)),
            node: format!("node{}", worker.0),
            is_node_named: true,
            is_apart: false,
            site: None,
            grant: Grant { cores: Some(1), ..Grant::default() },
            time_left: None,
            holding: Vec::new(),
            layouts: Vec::new(),
            acknowledged: 0,
        }));
        self.tell(Event::Received(worker, FromWorker::Pong));
    }

    fn finish(&mut self, worker: WorkerId, number: u32) {
        let outcome = Outcome { exit: Some(Exit::Code(0)), ..Outcome::default() };
        let report = Report::Finished(AttemptId { task: TaskId(1), number }, outcome);
        self.tell(Event::Received(worker, FromWorker::Report(report)));
    }

    /// Lets time pass until the engine does this, which must be after `seconds`, or a heartbeat more.
    #[track_caller]
    fn after(&mut self, seconds: u64, is_awaited: impl Fn(&Action) -> bool) {
        let began = self.now;
        while !self.actions.iter().any(&is_awaited) {
            assert!(self.now.since(began).as_secs() <= seconds + 5, "{:?}", self.actions);
            self.now = self.now + Duration::from_millis(100);
            self.settle();
        }
        assert!(self.now.since(began).as_secs() >= seconds, "early: {:?}", self.actions);
    }
}

fn task() -> Task {
    let command = Command::Shell("true".into());
    Task {
        id: TaskId(1),
        queue: QueueKey(0),
        position: Position { turn: Turn(1), ..Position::default() },
        requirements: Arc::default(),
        program: Arc::new(Program::new(command)),
        context: Arc::default(),
        history: History::default(),
    }
}

fn warns(words: &str) -> impl Fn(&Action) -> bool {
    move |action| matches!(action, Action::Warn(text) if text.contains(words))
}

fn starts(worker: WorkerId, attempt: u32) -> impl Fn(&Action) -> bool {
    move |action| {
        matches!(action, Action::Send(to, ToWorker::Run(assignment))
            if *to == worker && assignment.attempt.number == attempt)
    }
}

#[test]
fn a_frozen_worker_is_replaced_after_a_minute_and_its_late_result_is_ignored() {
    let mut story = Story::new();
    story.connect(FIRST, 1);
    story.after(0, starts(FIRST, 1));
    story.frozen = Some(FIRST);
    story.after(60, warns("lost the worker"));
    story.connect(SECOND, 2);
    story.after(0, starts(SECOND, 2));
    story.finish(FIRST, 1);
    assert_eq!(story.engine.status().tasks.done, 0);
    story.finish(SECOND, 2);
    assert_eq!(story.engine.status().tasks.done, 1);
}

#[test]
fn a_worker_whose_link_stays_broken_is_lost_and_the_rest_of_its_pilot_goes_on() {
    let mut story = Story::new();
    story.connect(FIRST, 1);
    story.connect(SECOND, 1);
    story.tell(Event::Disconnected(FIRST));
    story.after(20, warns("lost the worker on node1, with 1 running"));
    story.after(0, starts(SECOND, 2));
}

#[test]
fn a_run_that_cannot_cancel_its_jobs_names_them_and_ends() {
    let mut story = Story::new();
    story.tell(Event::End(Ending::Interrupted));
    story.after(45, warns("these jobs may still be in the queue; cancel them by hand: job1"));
    story.after(0, |action| matches!(action, Action::Exit(Ending::Interrupted)));
}

#[test]
fn a_standstill_is_told_soon_and_becomes_a_warning() {
    let mut story = Story::new();
    story.after(5, |action| matches!(action, Action::Tell(text) if text.contains(STALLED)));
    story.after(25, warns(STALLED));
}
