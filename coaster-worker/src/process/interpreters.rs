//! Processes that stay for one call after another, so that a call costs no start and no import.
//!
//! An interpreter's stdin is a socket. On that it reads `TASK ATTEMPT SLOT LENGTH`, a line break and
//! the call, and answers `CODE MICROSECONDS PEAK LENGTH`, a line break and the value. Other
//! languages rely on this: see `docs/api.md`.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::{
    AttemptId, Chunk, Context, Exit, KILL_GRACE, MAX_VALUE, Outcome, Stream, Trouble,
};
use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep};

use super::attempt::Process;
use super::capture::CHUNK_SIZE;
use super::launch::Order;
use super::launcher::{Launcher, NoStart, Stop, Wiring, allow_open_files, failed};
use super::lifeline::Lifeline;
use super::memory::Meter;
use crate::clock::unix_time;
use crate::shared::Shared;

const LONGEST_HEADER: u64 = 100;

#[derive(Default)]
pub(crate) struct Interpreters {
    /// The one that has waited longest comes first.
    idle: RefCell<Vec<Interpreter>>,
    busy: Cell<usize>,
}

pub(crate) struct Interpreter {
    /// Of its first call.
    order: Arc<Order>,
    context: Arc<Context>,
    process: Process,
    socket: BufReader<UnixStream>,
    /// By its calls so far.
    cpu: Duration,
    _lifeline: Arc<Lifeline>,
}

struct Answer {
    code: i32,
    cpu: Duration,
    peak: u64,
}

impl Interpreters {
    /// Comes before every start. Returns an interpreter that can take this call, and ends those that
    /// hold what the task has been promised.
    pub(crate) fn claim(&self, order: &Order, context: &Arc<Context>) -> Option<Box<Interpreter>> {
        let mut idle = self.idle.borrow_mut();
        let is_call = order.assignment.program.call.is_some();
        self.busy.update(|busy| busy + usize::from(is_call));
        idle.retain(|it| it.is_well() && (!it.holds_a_share() || it.is_like(order, context)));
        let suits =
            |it: &Interpreter| it.is_like(order, context) && it.order.seat.gpus == order.seat.gpus;
        let found = idle.iter().rposition(suits).map(|place| Box::new(idle.remove(place)));
        let room = (order.base.capacity.slots as usize).saturating_sub(self.busy.get());
        let surplus = idle.len().saturating_sub(room);
        idle.drain(..surplus);
        found
    }

    /// Follows [`Interpreters::claim`].
    pub(crate) async fn call(
        &self,
        warm: Option<Box<Interpreter>>,
        (order, context): (&Arc<Order>, Arc<Context>),
        stop: &mut Stop,
        launcher: &Launcher,
        shared: &Shared,
    ) -> Result<Outcome, NoStart> {
        let called = async {
            let mut interpreter = match warm {
                Some(warm) => *warm,
                None => Box::pin(Interpreter::start(order, context, stop, launcher)).await?,
            };
            let outcome = interpreter.call(order, stop, launcher, shared).await;
            // A private directory goes with its task.
            self.idle.borrow_mut().extend((!order.seat.is_private).then_some(interpreter));
            Ok(outcome)
        };
        let outcome = called.await;
        self.busy.update(|busy| busy - 1);
        outcome
    }
}

impl Interpreter {
    async fn start(
        order: &Arc<Order>,
        context: Arc<Context>,
        stop: &mut Stop,
        launcher: &Launcher,
    ) -> Result<Interpreter, NoStart> {
        // Each has a socket, two pipes and a lifeline, beside what a command in its slot has.
        allow_open_files(9 * u64::from(order.base.capacity.slots) + 512);
        let (ours, theirs) = std::os::unix::net::UnixStream::pair().map_err(failed)?;
        let socket = ours.set_nonblocking(true).and_then(|()| UnixStream::from_std(ours));
        let (socket, lifeline) =
            (socket.map_err(failed)?, Arc::new(Lifeline::new().map_err(failed)?));
        let wiring =
            Wiring { files: None, socket: Some(theirs.into()), lifeline: Some(lifeline.clone()) };
        Ok(Interpreter {
            process: launcher.spawn(order, wiring, stop).await?,
            order: order.clone(),
            context,
            socket: BufReader::new(socket),
            cpu: Duration::ZERO,
            _lifeline: lifeline,
        })
    }

    fn is_well(&self) -> bool {
        let family = &self.process.family;
        family.exit.get().is_none() && !family.was_signalled.get()
    }

    /// Whether it may be using memory, a GPU or cores that the core has since given to another task.
    fn holds_a_share(&self) -> bool {
        let Order { assignment, seat, .. } = &*self.order;
        assignment.size.memory > 0 || !seat.gpus.is_empty() || self.process.held.0.is_some()
    }

    fn is_like(&self, Order { assignment, seat, .. }: &Order, context: &Arc<Context>) -> bool {
        let (ours, theirs) = (&self.order.assignment.program, &assignment.program);
        theirs.call.is_some()
            && (&ours.command, &ours.env) == (&theirs.command, &theirs.env)
            && self.order.assignment.size == assignment.size
            && self.order.assignment.memory_limit == assignment.memory_limit
            && self.order.seat.directory == seat.directory
            && self.order.seat.gpus.len() == seat.gpus.len()
            && self.context == *context
    }

    async fn call(
        &mut self,
        order: &Order,
        stop: &mut Stop,
        Launcher { families, guard, .. }: &Launcher,
        shared: &Shared,
    ) -> Outcome {
        let Interpreter { process, socket, .. } = self;
        let (assignment, family) = (&order.assignment, process.family.clone());
        process.started = unix_time();
        process.clock = Instant::now();
        process.timeout = assignment.timeout;
        process.meter = Meter::new(assignment, process.clock);
        process.captures.iter_mut().for_each(|capture| capture.begin(assignment.attempt));
        family.task.set(assignment.attempt.task);
        family.max_rss.take();
        family.last_output.take();

        let flaw = Cell::new(None);
        let answered = async {
            match exchange(socket, order, shared).await {
                // Having been told to end, it may have cut its work short.
                Ok(_) if family.was_signalled.get() => {}
                Ok(answer) => return answer,
                Err(error) => {
                    // One that has hung up is most likely exiting, and its code says why.
                    if error.kind() != io::ErrorKind::InvalidData {
                        sleep(KILL_GRACE).await;
                    }
                    let is_alive = !family.was_signalled.get() && family.exit.get().is_none();
                    flaw.set(is_alive.then_some(error));
                    family.signal(Signal::KILL);
                }
            }
            std::future::pending().await
        };
        let end = match process.end_at_first_sight(stop) {
            Some(end) => end,
            None => tokio::select! {
                biased;
                Answer { code, cpu, peak } = answered => {
                    self.cpu += cpu;
                    let [stdout, stderr] = &mut process.captures;
                    return Outcome {
                        exit: Some(Exit::Code(code)),
                        warning: process.warning.take(),
                        started: process.started,
                        wall: process.clock.elapsed(),
                        cpu,
                        max_rss: peak.max(family.max_rss.get()),
                        has_output: stdout.drain(shared) | stderr.drain(shared),
                        ..Outcome::default()
                    };
                }
                end = process.follow(stop, Duration::ZERO, families, shared) => end,
            },
        };
        let mut outcome = process.conclude(end, stop, Duration::ZERO, guard, shared).await;
        outcome.cpu = outcome.cpu.saturating_sub(self.cpu);
        outcome.warning = None;
        let why = match (flaw.take(), outcome.exit) {
            (Some(flaw), _) => Some(format!("its interpreter gave no proper answer: {flaw}")),
            (_, Some(Exit::Code(code @ 0..126))) => {
                Some(format!("its interpreter exited with code {code}, and gave no answer"))
            }
            _ => None,
        };
        Outcome { trouble: outcome.trouble.or(why.map(Trouble::Other)), ..outcome }
    }
}

impl Drop for Interpreter {
    fn drop(&mut self) {
        if !self.process.family.is_over() {
            self.process.family.signal(Signal::KILL);
        }
    }
}

/// Hands the call over, and passes its value on.
async fn exchange(
    socket: &mut BufReader<UnixStream>,
    Order { assignment, seat, .. }: &Order,
    shared: &Shared,
) -> io::Result<Answer> {
    let attempt @ AttemptId { task, number } = assignment.attempt;
    let call = assignment.program.call.as_deref().unwrap_or_default();
    let request = format!("{task} {number} {} {}\n{call}", seat.slot, call.len());
    socket.write_all(request.as_bytes()).await?;
    let mut header = Vec::new();
    if (&mut *socket).take(LONGEST_HEADER).read_until(b'\n', &mut header).await? == 0 {
        return Err(io::Error::other("it closed its stdin"));
    }
    let header = String::from_utf8_lossy(&header);
    let numbers: Result<Vec<u64>, _> = header.split_whitespace().map(str::parse).collect();
    let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
    let Ok(&[code @ ..256, cpu, peak, length]) = numbers.as_deref() else {
        return Err(invalid(format!("{header:?} is not CODE MICROSECONDS PEAK LENGTH")));
    };
    if length > MAX_VALUE {
        return Err(invalid(format!("its value is past the limit of {} MiB", MAX_VALUE >> 20)));
    }
    for position in (0..length).step_by(CHUNK_SIZE) {
        let mut bytes = vec![0; CHUNK_SIZE.min((length - position) as usize)];
        socket.read_exact(&mut bytes).await?;
        shared.output(Chunk { attempt, stream: Stream::Value, position, bytes: bytes.into() });
        shared.room_for_output().await;
    }
    let cpu = Duration::from_micros(cpu.min(u64::MAX >> 16));
    Ok(Answer { code: code as i32, cpu, peak })
}
