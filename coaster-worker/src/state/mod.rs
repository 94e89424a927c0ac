//! Every decision of a worker, with no I/O and no clock, so that the simulator runs this very code.
//!
//! What has happened goes in through [`Worker`]'s methods, with the time since any fixed moment.
//! Commands, messages for the core and a deadline come out.

mod commands;
mod contact;
mod outbox;
mod queue;
mod slots;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::files::Transfer;
use coaster_protocol::{
    AttemptId, Chunk, Context, FromWorker, Hello, KILL_GRACE, Outcome, Report, Route, TaskId,
    ToWorker, Trouble,
};
pub use commands::{Command, DialFailure, Start, StartFailure, Ticket, Transmit};
use contact::{Contact, Due, Verdict};
use outbox::Outbox;
use queue::{Next, Queue, Waiting};
use slots::Slots;

const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);

/// With nothing of ours running that could end it, a shortage this long fails the task.
const SHORTAGE_LIMIT: Duration = Duration::from_secs(60);

pub struct Config {
    /// What the worker would say at its start.
    pub hello: Hello,
    /// How long to wait for a core that has gone.
    pub orphan_timeout: Duration,
    /// The Unix time at the time zero, by the node's clock.
    pub epoch: Duration,
}

pub struct Worker {
    config: Config,
    phase: Phase,
    pilot_end: Option<Duration>,
    /// Applies to the assignments that follow.
    context: Option<Arc<Context>>,
    /// Present where declared files are copied.
    cache_size: Option<u64>,
    shortage: Option<Shortage>,
    /// The waiting task that keeps cores idle, and when it goes back.
    in_the_way: Option<(AttemptId, Duration)>,
    contact: Contact,
    queue: Queue,
    slots: Slots,
    outbox: Outbox,
    commands: VecDeque<Command>,
}

enum Phase {
    Serving,
    /// Its tasks are cut off. Once they have ended, the core has `until` to take their reports.
    Leaving {
        until: Option<Duration>,
    },
    /// The same with no core to tell, so it exits as soon as they have ended.
    Quitting(Result<(), String>),
    Gone,
}

struct Shortage {
    since: Duration,
    paused_until: Option<Duration>,
}

/// What comes out.
impl Worker {
    pub fn new(now: Duration, config: Config) -> Worker {
        Worker {
            phase: Phase::Serving,
            pilot_end: config.hello.time_left.and_then(|left| now.checked_add(left)),
            context: None,
            cache_size: None,
            shortage: None,
            in_the_way: None,
            contact: Contact::dialling(now, config.orphan_timeout, config.hello.worker.0 as u64),
            queue: Queue::new(config.hello.is_apart),
            slots: Slots::default(),
            outbox: Outbox::default(),
            commands: VecDeque::from([Command::Dial]),
            config,
        }
    }

    /// To be called after every input, until there is none.
    pub fn poll_command(&mut self, now: Duration) -> Option<Command> {
        if self.commands.is_empty() {
            match &mut self.phase {
                Phase::Serving => return self.next_task(now),
                _ if !self.slots.is_empty() => {}
                Phase::Leaving { until } => {
                    if *until.get_or_insert(now + KILL_GRACE) <= now || self.outbox.is_settled() {
                        self.phase = Phase::Gone;
                        return Some(Command::Exit(Ok(())));
                    }
                }
                Phase::Quitting(result) => {
                    let result = result.clone();
                    self.phase = Phase::Gone;
                    return Some(Command::Exit(result));
                }
                Phase::Gone => {}
            }
        }
        self.commands.pop_front()
    }

    /// To be called whenever the link can take more.
    pub fn poll_transmit(&mut self) -> Option<Transmit<'_>> {
        self.outbox.poll_transmit()
    }

    /// When [`Worker::advance`] is next due. It may have passed.
    pub fn deadline(&self) -> Option<Duration> {
        let of_phase = match self.phase {
            Phase::Serving => {
                let pause = self.shortage.as_ref().and_then(|shortage| shortage.paused_until);
                [pause, self.pilot_end, self.in_the_way.map(|it| it.1)].into_iter().flatten().min()
            }
            Phase::Leaving { until: Some(_) } if self.outbox.is_settled() => Some(Duration::ZERO),
            Phase::Leaving { until } => until,
            Phase::Quitting(_) | Phase::Gone => return None,
        };
        [of_phase, self.contact.deadline(), self.outbox.deadline()].into_iter().flatten().min()
    }

    pub fn advance(&mut self, now: Duration) {
        if self.pilot_end.is_some_and(|end| end <= now) {
            self.leave();
        }
        if let Some(shortage) = &mut self.shortage {
            shortage.paused_until.take_if(|until| *until <= now);
        }
        if let Some((first, _)) = self.in_the_way.take_if(|(_, until)| *until <= now) {
            let tasks = self.queue.tasks_from(first);
            self.give_back(|task| tasks.binary_search(&task).is_ok());
        }
        self.outbox.advance(now);
        match self.contact.advance(now) {
            Some(Due::Dial) => self.commands.push_back(Command::Dial),
            Some(Due::Silence) => {
                self.commands.push_back(Command::Hangup);
                self.disconnected(now, "timed out".to_owned());
            }
            None => {}
        }
    }
}

/// The core.
impl Worker {
    /// Returns the first message for the new link.
    pub fn connected(&mut self, now: Duration, route: Route) -> Hello {
        self.config.hello.number += 1;
        self.contact.connect(now, route.is_relayed());
        self.outbox.rewind();
        if !matches!(self.phase, Phase::Serving) {
            self.outbox.say(FromWorker::Leaving);
        }
        let running = self.slots.running().map(|(_, running)| running.assignment.attempt);
        let assignments = self.slots.running().map(|(_, running)| &running.assignment);
        let layouts = assignments.filter_map(|it| Some((it.attempt, it.layout.clone()?)));
        Hello {
            route,
            layouts: layouts.collect(),
            time_left: self.pilot_end.map(|end| end.saturating_sub(now)),
            holding: self.outbox.results().chain(running).collect(),
            acknowledged: self.outbox.acknowledged(),
            ..self.config.hello.clone()
        }
    }

    pub fn dial_failed(&mut self, now: Duration, failure: DialFailure) {
        match failure {
            DialFailure::RunEnded => self.quit(Ok(())),
            DialFailure::Refused(why) => self.quit(Err(why)),
            DialFailure::Unreachable { why, is_dead } => self.retry(now, why, is_dead),
        }
    }

    pub fn disconnected(&mut self, now: Duration, why: String) {
        if !matches!(self.phase, Phase::Serving) {
            return self.quit(Ok(()));
        }
        self.commands.push_back(Command::Log(format!("lost the core: {why}")));
        self.forget_link();
        self.contact.lose(now);
        self.retry(now, why, false);
    }

    fn forget_link(&mut self) {
        // The core will place them anew.
        self.queue.give_up(|_| true, &mut self.commands);
        self.outbox.rewind();
    }

    fn retry(&mut self, now: Duration, why: String, is_core_dead: bool) {
        // Tasks that are blocked on their output would never end.
        let is_busy = !self.slots.is_empty() && self.outbox.has_room();
        match self.contact.fail(now, is_busy, is_core_dead) {
            Verdict::DialAgain => {}
            Verdict::AwaitSuccessor => {
                let words = format!("waiting for the run to be resumed: {why}");
                self.commands.push_back(Command::Log(words));
            }
            Verdict::GiveUp => self.quit(Err(why)),
        }
    }

    /// A transfer comes straight back, since moving a file's pieces takes no decision.
    pub fn receive(&mut self, now: Duration, message: ToWorker) -> Option<Transfer> {
        self.contact.hear(now);
        match message {
            ToWorker::Welcome { capacity, cache_size, .. } => {
                self.cache_size = self.cache_size.or(cache_size);
                self.slots.resize(capacity);
                self.outbox.welcome();
            }
            ToWorker::Redirect(_) => {
                self.forget_link();
                self.contact.lose(now);
                self.contact.redial();
                self.commands.push_back(Command::Dial);
            }
            ToWorker::Context(context) => self.context = Some(context),
            ToWorker::Run(assignment) => {
                if let (Phase::Serving, Some(context)) = (&self.phase, &self.context) {
                    self.queue.push(assignment, context.clone(), self.cache_size.is_some());
                }
            }
            ToWorker::Inputs(attempt, inputs) => self.queue.list(attempt, inputs),
            ToWorker::Recall(mut tasks) => {
                tasks.sort_unstable();
                self.give_back(|task| tasks.binary_search(&task).is_ok());
            }
            ToWorker::Kill(task) => self.kill(task),
            ToWorker::EndRanks(..) | ToWorker::Notify(..) | ToWorker::Examine(_) => {}
            ToWorker::Ack(count) => self.outbox.acknowledge(count, &mut self.commands),
            ToWorker::Ping => self.outbox.say(FromWorker::Pong),
            ToWorker::Dismiss => self.leave(),
            ToWorker::Transfer(transfer) => return Some(transfer),
        }
        None
    }

    /// For what takes no decision, and may be lost with the link.
    pub fn say(&mut self, message: FromWorker) {
        self.outbox.say(message);
    }

    fn give_back(&mut self, is_meant: impl Fn(TaskId) -> bool) {
        let returned = self.queue.give_up(is_meant, &mut self.commands);
        self.outbox.say(FromWorker::Returned(returned));
    }

    fn kill(&mut self, task: TaskId) {
        let returned = self.queue.give_up(|other| other == task, &mut self.commands);
        if !returned.is_empty() {
            self.outbox.say(FromWorker::Returned(returned));
        }
        // An earlier attempt may still be dying beside the latest.
        let running = self.slots.running().filter(|(_, it)| it.assignment.attempt.task == task);
        self.commands.extend(running.map(|(slot, _)| Command::Stop(slot, Trouble::Killed)));
    }

    /// The pilot is ending: every task is cut off, and the core is told.
    pub fn leave(&mut self) {
        if let Phase::Serving = self.phase {
            self.phase = Phase::Leaving { until: None };
            self.outbox.say(FromWorker::Leaving);
            self.give_back(|_| true);
            let stops = self.slots.running().map(|(slot, _)| Command::Stop(slot, Trouble::CutOff));
            self.commands.extend(stops);
        }
    }

    /// Leaves with no further word to the core. A worker that was leaving anyway has not failed.
    pub fn quit(&mut self, result: Result<(), String>) {
        let result = match self.phase {
            Phase::Serving => result,
            Phase::Leaving { .. } => Ok(()),
            Phase::Quitting(_) | Phase::Gone => return,
        };
        self.leave();
        self.phase = Phase::Quitting(result);
        self.contact.abandon();
        self.outbox.rewind();
    }
}

/// The tasks.
impl Worker {
    fn next_task(&mut self, now: Duration) -> Option<Command> {
        let room = self.slots.room();
        if let Some(cache_size) = self.cache_size {
            self.queue.stage(room, cache_size / 8, &mut self.commands);
        }
        // Tasks must not fill the disk with outputs faster than the link takes them away.
        let may_start = self.cache_size.is_none_or(|limit| self.outbox.undelivered() <= limit)
            && self.outbox.has_room()
            && self.shortage.as_ref().is_none_or(|shortage| shortage.paused_until.is_none());
        while may_start && self.commands.is_empty() {
            match self.queue.next(&self.slots) {
                Some(Next::Start(Waiting { assignment, context, ticket, .. })) => {
                    let (slot, gpus) = self.slots.offer(&assignment);
                    return Some(Command::Start(Start { assignment, context, slot, gpus, ticket }));
                }
                Some(Next::Check(command)) => return Some(command),
                Some(Next::Refuse(task, trouble)) => {
                    self.refuse(now, task.assignment.attempt, task.ticket, trouble);
                }
                None => {
                    self.shortage.take_if(|_| self.slots.is_empty());
                    break;
                }
            }
        }
        self.in_the_way = self.queue.in_the_way(&self.slots).map(|(first, patience)| {
            self.in_the_way.filter(|it| it.0 == first).unwrap_or((first, now + patience))
        });
        self.commands.pop_front()
    }

    pub fn prepared(&mut self, ticket: Ticket, result: Result<(), Trouble>) {
        self.queue.prepared(ticket, result);
    }

    pub fn started(&mut self, start: Start) {
        self.slots.occupy(start);
    }

    /// Not for a task that it was told to stop.
    pub fn start_failed(&mut self, now: Duration, slot: usize, failure: StartFailure) {
        let Some(start) = self.slots.vacate(slot) else { return };
        let since = self.shortage.take().map_or(now, |shortage| shortage.since);
        match failure {
            // The next hello leaves it out, so the core will place it anew.
            _ if !self.contact.is_up() => self.commands.extend(start.ticket.map(Command::Discard)),
            StartFailure::Shortage(_) if !self.slots.is_empty() || now < since + SHORTAGE_LIMIT => {
                self.shortage = Some(Shortage { since, paused_until: Some(now + SHORTAGE_PAUSE) });
                self.queue.put_back(start);
            }
            StartFailure::Other(_)
                if start.assignment.program.cwd.is_some() && start.ticket.is_none() =>
            {
                self.queue.put_back_to_search(start);
            }
            _ => self.refuse(now, start.assignment.attempt, start.ticket, failure.into()),
        }
    }

    fn refuse(&mut self, now: Duration, id: AttemptId, ticket: Option<Ticket>, trouble: Trouble) {
        let started = self.config.epoch + now;
        self.report(
            now,
            id,
            ticket,
            Outcome { trouble: Some(trouble), started, ..Outcome::default() },
        );
    }

    /// Follows all of the task's output.
    pub fn finished(&mut self, now: Duration, slot: usize, outcome: Outcome) {
        let Some(running) = self.slots.vacate(slot) else { return };
        self.shortage = None;
        self.report(now, running.assignment.attempt, running.ticket, outcome);
    }

    fn report(
        &mut self,
        now: Duration,
        id: AttemptId,
        mut ticket: Option<Ticket>,
        outcome: Outcome,
    ) {
        if let Some(ticket) = ticket.take_if(|_| outcome.outputs.is_empty()) {
            self.commands.push_back(Command::Discard(ticket));
        }
        if self.queue.take_low_water() || !outcome.succeeded() {
            self.outbox.hurry();
        }
        self.outbox.report(now, Report::Finished(id, outcome), ticket);
    }
}

/// The tasks' output.
impl Worker {
    /// Without room, none should be read from a task that still runs.
    pub fn has_room_for_output(&self) -> bool {
        self.outbox.has_room()
    }

    /// Where in the spool the next output belongs, if not in memory.
    pub fn spool_offset(&self) -> Option<u64> {
        self.outbox.spool_offset()
    }

    pub fn output_spooled(&mut self, now: Duration, length: usize) {
        self.outbox.spooled(now, length);
    }

    /// A node without room on its disk blocks its tasks sooner, and loses nothing.
    pub fn spool_failed(&mut self) {
        self.outbox.close_spool();
    }

    pub fn output(&mut self, now: Duration, chunk: Chunk) {
        self.outbox.report(now, Report::Output(chunk), None);
    }
}
