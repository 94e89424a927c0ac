//! Short stories of the engine, told with no store, scheduler or socket.

use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::files::Entry;
use coaster_protocol::{
    AttemptId, Command, Exit, FromWorker, Grant, Hello, Outcome, Program, Report, TaskId, ToWorker,
    WorkerId,
};

use super::*;
use crate::problem::Problem;
use crate::site::{Facts, Site};
use crate::task::{History, Position, QueueKey, Requirements, Task, Turn};

struct Story {
    engine: Engine,
    now: Time,
    /// What the engine did, other than load tasks and ask for commits.
    actions: Vec<Action>,
    uncommitted: Option<u64>,
}

impl Story {
    /// One Slurm site with 2-core nodes, and its first order submitted.
    fn new(tasks: u64) -> Story {
        let site = Site {
            scheduler: crate::site::SchedulerKind::Batch("slurm".into()),
            ..Site::default()
        };
        let capacity = site.capacity(&Facts { cores: Some(2), ..Facts::default() });
        let now = Time(Duration::from_secs(1000));
        let engine = Engine::new(Config { sites: vec![site], ..Config::default() }, now);
        let mut story = Story { engine, now, actions: Vec::new(), uncommitted: None };
        story.engine.handle(
            now,
            Event::Added { queue: QueueKey(0), priority: Default::default(), count: tasks },
        );
        story.engine.handle(now, Event::InputClosed);
        story.tell(Event::Surveyed(SiteId(0), capacity.map(Box::new)));
        story
    }

    fn tell(&mut self, event: Event) {
        self.engine.handle(self.now, event);
        self.engine.advance(self.now);
        assert_eq!(self.engine.check_invariants(), Ok(()));
        while let Some(action) = self.engine.poll_action() {
            match action {
                Action::Load { queue, after, limit } => {
                    let tasks = (after.0 as u32 + 1..).take(limit).map(task).collect();
                    self.tell(Event::Loaded { queue, tasks });
                }
                Action::Commit { mark, .. } => self.uncommitted = Some(mark),
                other => self.actions.push(other),
            }
        }
    }

    fn commit(&mut self) {
        let mark = self.uncommitted.take().unwrap();
        self.tell(Event::Committed(mark));
    }

    fn connect(&mut self, worker: i64, cores: u32, holding: Vec<AttemptId>) {
        self.tell(Event::Connected(hello(worker, cores, holding)));
        self.tell(Event::Received(WorkerId(worker), FromWorker::Pong));
    }

    fn with_worker(tasks: u64) -> Story {
        let mut story = Story::new(tasks);
        story.commit();
        story.tell(Event::Submitted(PilotId(1), Ok("77".to_owned())));
        story.connect(1, 2, Vec::new());
        story.commit();
        story
    }

    fn finish(&mut self, task: u32, wall: Duration) {
        let outcome = Outcome { exit: Some(Exit::Code(0)), wall, ..Outcome::default() };
        let report = Report::Finished(first_attempt(task), outcome);
        self.tell(Event::Received(WorkerId(1), FromWorker::Report(report)));
    }

    fn take<T>(&mut self, pick: impl Fn(Action) -> Option<T>) -> Vec<T> {
        self.actions.drain(..).filter_map(pick).collect()
    }

    fn dispatched(&mut self) -> Vec<u32> {
        self.take(|action| match action {
            Action::Send(_, ToWorker::Run(assignment)) => Some(assignment.attempt.task.0),
            _ => None,
        })
    }
}

fn hello(worker: i64, cores: u32, holding: Vec<AttemptId>) -> Hello {
    Hello {
        route: coaster_protocol::Route::Open,
        number: 0,
        worker: WorkerId(worker),
        pilot: Some(PilotId(worker as u32)),
        node: format!("node{worker}"),
        is_node_named: true,
        is_apart: false,
        site: None,
        grant: Grant { cores: Some(cores), ..Grant::default() },
        time_left: None,
        holding,
        layouts: Vec::new(),
        acknowledged: 0,
    }
}

fn task(id: u32) -> Task {
    Task {
        id: TaskId(id),
        queue: QueueKey(0),
        position: Position { turn: Turn(id.into()), ..Position::default() },
        requirements: Arc::new(Requirements::default()),
        program: Arc::new(Program::new(Command::Shell("true".into()))),
        context: Arc::default(),
        history: History::default(),
    }
}

fn first_attempt(task: u32) -> AttemptId {
    AttemptId { task: TaskId(task), number: 1 }
}

const LONG: Duration = Duration::from_secs(100);

#[test]
fn all_demand_is_one_array_submitted_after_its_name_is_stored() {
    let mut story = Story::new(13);
    let orders =
        |action| if let Action::Submit(_, order) = action { Some(order.count) } else { None };
    assert_eq!(story.take(orders), [0; 0]);
    story.commit();
    assert_eq!(story.take(orders), [7]);
}

#[test]
fn a_worker_gets_its_grant_and_only_once_it_is_stored() {
    let mut story = Story::new(9);
    story.commit();
    story.connect(1, 1, Vec::new());
    assert!(
        story
            .actions
            .iter()
            .any(|action| matches!(action, Action::Warn(text) if text.contains("short grant")))
    );
    assert_eq!(story.dispatched(), [0; 0]);
    story.commit();
    assert_eq!(story.dispatched(), [1]);
}

#[test]
fn a_slot_is_refilled_at_once_and_its_result_acknowledged_after_the_commit() {
    let mut story = Story::with_worker(9);
    let is_ack = |action: &Action| matches!(action, Action::Send(_, ToWorker::Ack(1)));
    story.finish(1, LONG);
    assert!(!story.actions.iter().any(is_ack));
    assert_eq!(story.dispatched(), [1, 2, 3]);
    story.commit();
    assert!(story.actions.iter().any(is_ack));
}

#[test]
fn after_a_reconnection_a_result_counts_once_and_a_lost_assignment_is_sent_again() {
    let mut story = Story::with_worker(9);
    story.finish(1, LONG);
    story.tell(Event::Disconnected(WorkerId(1)));
    story.dispatched();
    story.connect(1, 2, vec![first_attempt(1), first_attempt(2)]);
    story.finish(1, LONG);
    assert_eq!(story.dispatched(), [3]);
    assert_eq!(
        story.engine.status().tasks,
        Tally { queued: 6, running: 2, done: 1, ..Tally::default() }
    );
}

#[test]
fn short_tasks_are_held_ahead_and_recalled_for_an_idle_slot() {
    let mut story = Story::with_worker(6);
    story.finish(1, Duration::from_millis(1));
    assert_eq!(story.dispatched(), [1, 2, 3, 4, 5, 6]);
    assert_eq!(story.engine.status().tasks.running, 2);
    story.connect(2, 2, Vec::new());
    story.commit();
    let recalled = story.take(|action| {
        if let Action::Send(_, ToWorker::Recall(tasks)) = action { Some(tasks) } else { None }
    });
    assert_eq!(recalled, [[TaskId(5), TaskId(6)]]);
    story.tell(Event::Received(WorkerId(1), FromWorker::Returned(recalled.concat())));
    assert_eq!(story.dispatched(), [5, 6]);
}

#[test]
fn a_task_whose_outputs_never_come_back_fails_in_the_end() {
    let mut story = Story::new(1);
    for round in 1..=4 {
        story.commit();
        story.tell(Event::Submitted(PilotId(round), Ok(round.to_string())));
        story.connect(round.into(), 2, Vec::new());
        story.commit();
        assert_eq!(story.dispatched(), [1]);
        let outputs = vec![Entry { path: "out".into(), mode: 0o755, content: None }];
        let outcome = Outcome { exit: Some(Exit::Code(0)), outputs, ..Outcome::default() };
        let (worker, attempt) =
            (WorkerId(round.into()), AttemptId { task: TaskId(1), number: round });
        story.tell(Event::Received(worker, FromWorker::Report(Report::Finished(attempt, outcome))));
        story.tell(Event::Received(worker, FromWorker::Leaving));
        story.tell(Event::Disconnected(worker));
        story.now = story.now + Duration::from_secs(1);
        story.tell(Event::CancelReturned(SiteId(0), true));
    }
    assert_eq!(story.engine.status().tasks, Tally { failed: 1, ..Tally::default() });
}

#[test]
fn a_site_that_was_out_of_reach_orders_again_whatever_its_last_error() {
    let (site, start) = (SiteId(0), Time(Duration::from_secs(1000)));
    let mut engine =
        Engine::new(Config { sites: vec![Site::default()], ..Config::default() }, start);
    let mut is_stopped_after = |hours, event| {
        engine.handle(start + Duration::from_hours(hours), event);
        engine.advance(start + Duration::from_hours(hours));
        engine.0.sites[site].stopped.is_some()
    };
    assert!(!is_stopped_after(0, Event::LinkDown(site, Problem::new("unreachable"))));
    assert!(is_stopped_after(1, Event::LinkDown(site, Problem::new("permission denied"))));
    assert!(!is_stopped_after(1, Event::LinkUp(site)));
}

#[test]
fn a_site_is_not_called_unneeded_before_the_tasks_are_read() {
    let site = Site::default();
    let (capacity, now) = (site.capacity(&Facts::default()), Time(Duration::from_secs(1000)));
    let mut engine = Engine::new(Config { sites: vec![site], ..Config::default() }, now);
    engine.handle(now, Event::Added { queue: QueueKey(0), priority: Default::default(), count: 5 });
    engine.handle(now, Event::Surveyed(SiteId(0), capacity.map(Box::new)));
    engine.advance(now);
    assert_eq!(engine.status().sites[0].waiting.as_deref(), Some("reading the tasks"));
}

#[test]
fn a_hello_that_a_later_one_has_overtaken_is_outdated() {
    let mut story = Story::with_worker(2);
    let numbered = |number| Hello { number, ..hello(1, 2, [1, 2].map(first_attempt).into()) };
    story.tell(Event::Connected(numbered(2)));
    assert_eq!([1, 3].map(|number| story.engine.is_outdated(&numbered(number))), [true, false]);
}
