//! Stories of one worker, in virtual time.

use coaster_protocol::files::Entry;
use coaster_protocol::{
    Assignment, Exit, Files, Grant, LINGER, Program, SILENCE, Size, Stream, WorkerId,
};

use super::contact::{FIRST_CONTACT, LONGEST_PAUSE};
use super::outbox::{MEMORY_LIMIT, SPOOL_LIMIT};
use super::queue::LATENESS;
use super::*;

const SECOND: Duration = Duration::from_secs(1);
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(900);
const TASK: Size = Size { slots: 1, cores: 1, memory: 0, gpus: 1 };

struct Story {
    worker: Worker,
    now: Duration,
}

fn attempt(task: u32) -> AttemptId {
    AttemptId { task: TaskId(task), number: 1 }
}

fn success() -> Outcome {
    Outcome { exit: Some(Exit::Code(0)), ..Outcome::default() }
}

fn finished(task: u32) -> FromWorker {
    FromWorker::Report(Report::Finished(attempt(task), success()))
}

impl Story {
    fn dialling(time_left: Option<Duration>) -> Story {
        let hello = Hello {
            route: Route::Open,
            number: 0,
            worker: WorkerId(1),
            pilot: None,
            site: None,
            node: String::new(),
            is_node_named: false,
            is_apart: false,
            grant: Grant::default(),
            time_left,
            holding: Vec::new(),
            layouts: Vec::new(),
            acknowledged: 0,
        };
        let config = Config { hello, orphan_timeout: ORPHAN_TIMEOUT, epoch: Duration::ZERO };
        Story { worker: Worker::new(Duration::ZERO, config), now: Duration::ZERO }
    }

    /// With two slots and two GPUs.
    fn welcomed() -> Story {
        let mut story = Story::dialling(None);
        assert_eq!(story.command(), Some(Command::Dial));
        story.connect();
        story
    }

    fn connect(&mut self) -> Hello {
        let hello = self.worker.connected(self.now, Route::Open);
        assert_eq!(self.sent(), []);
        self.receive(ToWorker::Welcome {
            capacity: TASK.plus(TASK),
            env: Arc::default(),
            cache_size: None,
            background_timeout: SECOND,
        });
        self.receive(ToWorker::Context(Arc::default()));
        hello
    }

    fn receive(&mut self, message: ToWorker) {
        self.worker.receive(self.now, message);
    }

    fn assign(&mut self, task: u32, files: Option<Box<Files>>) {
        self.assign_with(task, files, TASK, None);
    }

    fn assign_with(
        &mut self,
        task: u32,
        files: Option<Box<Files>>,
        size: Size,
        patience: Option<Duration>,
    ) {
        let command = coaster_protocol::Command::Argv(Vec::new());
        let program = Arc::new(Program { files, ..Program::new(command) });
        let assignment = Assignment {
            attempt: attempt(task),
            size,
            layout: None,
            timeout: None,
            memory_limit: None,
            patience,
            program,
        };
        self.receive(ToWorker::Run(assignment));
    }

    fn command(&mut self) -> Option<Command> {
        self.worker.poll_command(self.now)
    }

    #[track_caller]
    fn next_start(&mut self) -> Start {
        match self.command() {
            Some(Command::Start(start)) => start,
            other => panic!("{other:?}"),
        }
    }

    /// Assigns the tasks, and returns the task, slot and GPU of each that starts.
    fn run(&mut self, tasks: impl IntoIterator<Item = u32>) -> Vec<(u32, usize, usize)> {
        for task in tasks {
            self.assign(task, None);
        }
        let mut started = Vec::new();
        while let Some(command) = self.command() {
            let Command::Start(start) = command else { panic!("{command:?}") };
            started.push((start.assignment.attempt.task.0, start.slot, start.gpus[0]));
            self.worker.started(start);
        }
        started
    }

    fn sent(&mut self) -> Vec<FromWorker> {
        let mut sent = Vec::new();
        while let Some(Transmit::Message(message)) = self.worker.poll_transmit() {
            sent.push(message.into_owned());
        }
        sent
    }

    fn wait(&mut self) {
        self.now = self.now.max(self.worker.deadline().unwrap());
        self.worker.advance(self.now);
    }

    /// Every dial fails until then. Returns the first command that is neither a dial nor a log.
    fn be_unreachable(&mut self, until: Duration, is_dead: bool) -> Option<Command> {
        while self.now < until {
            match self.command() {
                Some(Command::Dial) => {
                    let failure = DialFailure::Unreachable { why: "no route".to_owned(), is_dead };
                    self.worker.dial_failed(self.now, failure);
                }
                Some(Command::Log(_)) => {}
                None => self.wait(),
                other => return other,
            }
        }
        None
    }

    #[track_caller]
    fn assert_gives_up_at(&mut self, time: Duration, is_dead: bool) {
        let exit = self.be_unreachable(2 * time, is_dead);
        assert_eq!(exit, Some(Command::Exit(Err("no route".to_owned()))));
        assert!((time..time + LONGEST_PAUSE + SECOND).contains(&self.now), "{:?}", self.now);
    }
}

#[test]
fn a_live_core_that_was_never_reached_is_given_up_after_15_seconds() {
    Story::dialling(None).assert_gives_up_at(FIRST_CONTACT, false);
}

#[test]
fn a_core_that_died_before_the_first_contact_gets_the_orphan_timeout() {
    Story::dialling(None).assert_gives_up_at(ORPHAN_TIMEOUT, true);
}

#[test]
fn an_orphans_patience_counts_from_its_last_task() {
    let mut story = Story::welcomed();
    story.run([1]);
    story.worker.disconnected(story.now, String::new());
    assert_eq!(story.be_unreachable(3 * ORPHAN_TIMEOUT, false), None);
    story.worker.finished(story.now, 1, success());
    story.assert_gives_up_at(4 * ORPHAN_TIMEOUT - LONGEST_PAUSE, false);
}

#[test]
fn a_silent_core_is_hung_up_on_and_dialled_again() {
    let mut story = Story::welcomed();
    story.now = SECOND;
    story.receive(ToWorker::Ping);
    assert_eq!(story.sent(), [FromWorker::Pong]);
    story.wait();
    assert_eq!((story.now, story.command()), (SECOND + SILENCE, Some(Command::Hangup)));
    assert_eq!(story.command(), Some(Command::Log("lost the core: timed out".to_owned())));
    story.wait();
    assert_eq!(story.command(), Some(Command::Dial));
}

#[test]
fn tasks_start_in_order_in_the_slots_and_on_the_gpus_that_are_free() {
    let mut story = Story::welcomed();
    assert_eq!(story.run(1..=4), [(1, 1, 0), (2, 2, 1)]);
    story.worker.finished(story.now, 2, success());
    assert_eq!(story.run([]), [(3, 2, 1)]);
}

#[test]
fn a_recall_returns_only_what_waits_and_a_kill_stops_what_runs() {
    let mut story = Story::welcomed();
    story.run(1..=4);
    story.receive(ToWorker::Recall(vec![TaskId(3), TaskId(1)]));
    story.receive(ToWorker::Kill(TaskId(4)));
    story.receive(ToWorker::Kill(TaskId(2)));
    assert_eq!(story.sent(), [3, 4].map(|task| FromWorker::Returned(vec![TaskId(task)])));
    assert_eq!(story.command(), Some(Command::Stop(2, Trouble::Killed)));
}

#[test]
fn results_linger_until_the_queue_runs_low() {
    let mut story = Story::welcomed();
    story.run(1..=6);
    story.sent();
    story.worker.finished(story.now, 1, success());
    assert_eq!(story.sent(), []);
    story.wait();
    assert_eq!((story.now, story.sent()), (LINGER, vec![finished(1)]));
    story.run([]);
    story.worker.finished(story.now, 2, success());
    assert_eq!(story.sent(), [finished(2)]);
}

#[test]
fn a_new_link_gets_what_was_not_acknowledged_and_nothing_that_only_waited() {
    let mut story = Story::welcomed();
    story.run(1..=2);
    story.worker.finished(story.now, 1, success());
    story.worker.finished(story.now, 2, success());
    story.run(3..=5);
    assert_eq!(story.sent(), [finished(1), finished(2)]);
    story.receive(ToWorker::Ack(1));
    story.receive(ToWorker::Ping);
    story.worker.disconnected(story.now, String::new());
    assert!(matches!(story.command(), Some(Command::Log(_))));

    let hello = story.connect();
    assert_eq!((hello.acknowledged, hello.holding), (1, [2, 3, 4].map(attempt).to_vec()));
    assert_eq!(story.sent(), [finished(2)]);
    story.worker.finished(story.now, 1, success());
    assert_eq!(story.run([]), []);
}

#[test]
fn output_fills_memory_and_then_the_spool_and_then_holds_tasks_back() {
    let mut story = Story::welcomed();
    let bytes = vec![0; MEMORY_LIMIT].into();
    assert_eq!(story.worker.spool_offset(), None);
    let chunk = Chunk { attempt: attempt(1), stream: Stream::Stdout, position: 0, bytes };
    story.worker.output(story.now, chunk);
    assert_eq!(story.worker.spool_offset(), Some(0));
    story.worker.output_spooled(story.now, SPOOL_LIMIT as usize);
    assert!(!story.worker.has_room_for_output());
    assert_eq!(story.run([2]), []);

    story.receive(ToWorker::Ack(1));
    let spooled = Transmit::Spooled { offset: 0, length: SPOOL_LIMIT as usize };
    assert_eq!(story.worker.poll_transmit(), Some(spooled));
    story.receive(ToWorker::Ack(2));
    assert_eq!(story.command(), Some(Command::EmptySpool));
    assert_eq!(story.run([]), [(2, 1, 0)]);
}

#[test]
fn a_shortage_that_nothing_of_ours_could_end_fails_the_task_after_a_minute() {
    let mut story = Story::welcomed();
    story.assign(1, None);
    while story.sent().is_empty() {
        story.receive(ToWorker::Ack(0));
        let start = story.next_start();
        story.worker.started(start);
        story.worker.start_failed(story.now, 1, StartFailure::Shortage(String::new()));
        assert_eq!(story.command(), None);
        if story.worker.deadline() == Some(story.now + SHORTAGE_PAUSE) {
            story.wait();
        }
    }
    assert_eq!(story.now, SHORTAGE_LIMIT);
}

#[test]
fn a_missing_input_keeps_its_room_and_each_search_in_vain_is_shorter() {
    let mut story = Story::welcomed();
    let mut searches = Vec::new();
    for task in 1..=2 {
        story.assign(task, Some(Box::default()));
        while let Some(Command::Check { ticket, patience, .. }) = story.command() {
            searches.push(patience);
            story.worker.prepared(ticket, Err(Trouble::Other(String::new())));
        }
    }
    assert_eq!(searches, [Duration::ZERO, LATENESS, Duration::ZERO, LATENESS / 2]);
    assert_eq!(story.sent().len(), 2);

    story.assign(3, Some(Box::default()));
    assert!(matches!(story.command(), Some(Command::Check { .. })));
    assert_eq!(story.run(4..=5), [(4, 1, 0)]);
}

#[test]
fn a_directory_with_outputs_stays_until_its_result_is_acknowledged() {
    let mut story = Story::welcomed();
    story.worker.cache_size = Some(1 << 20);
    story.assign(1, Some(Box::default()));
    assert_eq!(story.command(), None);
    story.receive(ToWorker::Inputs(attempt(1), Ok(Vec::new())));
    let Some(Command::Stage { ticket, .. }) = story.command() else { panic!() };
    story.worker.prepared(ticket, Ok(()));
    story.run([]);
    let outputs = vec![Entry { path: "out".into(), mode: 0, content: None }];
    story.worker.finished(story.now, 1, Outcome { outputs, ..success() });
    assert_eq!(story.command(), None);
    story.receive(ToWorker::Ack(1));
    assert_eq!(story.command(), Some(Command::Discard(ticket)));
}

#[test]
fn at_its_deadline_it_cuts_its_tasks_off_and_waits_a_little_for_the_core_to_hear() {
    for (is_heard, end) in [(true, SECOND), (false, SECOND + KILL_GRACE)] {
        let mut story = Story::dialling(Some(SECOND));
        story.command();
        story.connect();
        story.run(1..=3);
        story.wait();
        assert_eq!(story.sent(), [FromWorker::Leaving, FromWorker::Returned(vec![TaskId(3)])]);
        for slot in 1..=2 {
            assert_eq!(story.command(), Some(Command::Stop(slot, Trouble::CutOff)));
            story.worker.finished(story.now, slot, Outcome::default());
        }
        assert_eq!((story.command(), story.sent().len()), (None, 2));
        if is_heard {
            story.receive(ToWorker::Ack(2));
        }
        story.wait();
        assert_eq!((story.now, story.command()), (end, Some(Command::Exit(Ok(())))));
    }
}

#[test]
fn a_task_that_keeps_cores_idle_goes_back_with_those_behind_it() {
    let mut story = Story::welcomed();
    assert_eq!(story.run([1]).len(), 1);
    story.assign_with(2, None, Size { cores: 2, ..TASK }, Some(SECOND));
    assert_eq!(story.run([3]), []);
    story.wait();
    assert_eq!(
        (story.now, story.sent()),
        (SECOND, vec![FromWorker::Returned(vec![TaskId(2), TaskId(3)])])
    );
}

#[test]
fn a_start_that_fails_while_the_core_is_away_is_not_tried_again_behind_its_back() {
    let mut story = Story::welcomed();
    story.run([1]);
    story.worker.disconnected(story.now, String::new());
    story.worker.start_failed(story.now, 1, StartFailure::Shortage(String::new()));
    assert!(matches!(story.command(), Some(Command::Log(_))));
    assert_eq!(story.connect().holding, []);
    story.wait();
    assert!(!matches!(story.command(), Some(Command::Start(_))));
}
