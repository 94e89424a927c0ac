//! The worker's one loop: it tells the state machine what happens, and carries out its commands.

use std::future::poll_fn;
use std::io;
use std::path::Path;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Duration;

use coaster_protocol::access::Access;
use coaster_protocol::{FromWorker, Job, KILL_GRACE, Outcome, ToWorker, Trouble};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep, sleep};

use crate::Options;
use crate::clock::unix_time;
use crate::environment::{Bases, Seat};
use crate::files::{Files, Outputs};
use crate::log::log;
use crate::mpi;
use crate::pinning::Pinner;
use crate::process::guardian::{EndSignals, end_flag};
use crate::process::{Ends, Interpreters, Launcher, NoStart, Order, Stop, ranks, vitals};
use crate::session::{Dialler, News, Session};
use crate::shared::Shared;
use crate::state::{Command, Start, StartFailure};

struct Driver<'a> {
    shared: &'a Rc<Shared>,
    scratch: &'a Path,
    /// By the scheduler, which is not told of a whole node.
    granted_cores: Option<u32>,
    dialler: &'a Dialler,
    session: Session<'a>,
    launcher: &'a Launcher,
    interpreters: &'a Interpreters,
    files: Files,
    bases: Bases,
    background_timeout: Duration,
    /// By slot.
    stops: FxHashMap<usize, oneshot::Sender<Trouble>>,
}

type End = Result<Outcome, StartFailure>;

pub(crate) async fn serve(options: &Options, scratch: &Path) -> io::Result<()> {
    let (mut signals, is_ending) = (EndSignals::new()?, end_flag()?);
    // In this, it is polled only when it was woken.
    let mut ending = FuturesUnordered::from_iter([signals.next()]);
    let children = Ends::new()?;
    // Shepherds are told of it, and run elsewhere.
    let access = std::path::absolute(&options.access)?;
    let dialler = Dialler::new(Access(access.clone()), options.apart, scratch);
    let config = options.config();
    let (worker, grant) = (config.hello.worker, config.hello.grant);
    let launcher = Rc::new(Launcher::new(grant.memory)?);
    let watched = launcher.clone();
    tokio::task::spawn_local(async move { watched.guard.watch(&watched.families).await });
    let shared = Rc::new(Shared::new(config));
    let interpreters = Interpreters::default();
    let mut driver = Driver {
        shared: &shared,
        scratch,
        granted_cores: grant.cores,
        dialler: &dialler,
        session: Session::Down,
        launcher: &launcher,
        interpreters: &interpreters,
        files: Files::new(options.apart),
        bases: Bases::new(worker, options, scratch, access),
        background_timeout: Duration::ZERO,
        stops: FxHashMap::default(),
    };
    let mut attempts = FuturesUnordered::new();
    let mut timer = pin!(sleep(Duration::MAX));
    loop {
        loop {
            let Some(command) = shared.state().poll_command(shared.now()) else { break };
            match command {
                Command::Dial => driver.session = Session::dial(&dialler),
                Command::Hangup => driver.session = Session::Down,
                Command::Stage { ticket, program, inputs } => {
                    driver.files.stage(ticket, &program, inputs);
                }
                Command::Check { ticket, program, context, patience } => {
                    let directory = driver.bases.of(&context).directory_of(&program);
                    driver.files.check(ticket, program, directory, patience);
                }
                Command::Discard(ticket) => driver.files.discard(ticket),
                Command::Start(start) => attempts.push(driver.start(start)),
                Command::Stop(slot, cause) => {
                    if let Some(stop) = driver.stops.remove(&slot) {
                        let _ = stop.send(cause);
                    }
                }
                Command::EmptySpool => shared.empty_spool(),
                Command::Log(message) => log(message),
                Command::Exit(result) => {
                    driver.session = Session::Down;
                    dialler.see_relay_out().await;
                    return result.map_err(io::Error::other);
                }
            }
        }
        // The session and the timer come after the attempts, whose output they must see.
        tokio::select! {
            biased;
            Some(()) = ending.next() => shared.state().leave(),
            () = children.next() => {
                launcher.families.borrow_mut().reap();
                // A task may answer the same signal by exiting 0, with its work cut short.
                if is_ending.load(Ordering::SeqCst) {
                    shared.state().leave();
                }
            }
            Some((slot, end)) = attempts.next() => match end {
                Ok(outcome) => shared.state().finished(shared.now(), slot, outcome),
                Err(failure) => shared.state().start_failed(shared.now(), slot, failure),
            },
            Some((ticket, result)) = driver.files.next_prepared() => {
                shared.state().prepared(ticket, result);
            }
            news = driver.session.next(&shared) => driver.hear(news),
            () = poll_fn(|cx| poll_deadline(cx, timer.as_mut(), &shared)) => {
                shared.state().advance(shared.now());
            }
            () = shared.has_message.notified() => {}
        }
    }
}

/// A timer that is early does no harm, so it is left alone when the deadline moves away.
fn poll_deadline(cx: &mut Context, mut timer: Pin<&mut Sleep>, shared: &Shared) -> Poll<()> {
    let Some(deadline) = shared.state().deadline().and_then(|at| shared.origin.checked_add(at))
    else {
        return Poll::Pending;
    };
    if timer.is_elapsed() || deadline < timer.deadline() {
        if deadline <= Instant::now() {
            return Poll::Ready(());
        }
        timer.as_mut().reset(deadline);
    }
    timer.poll(cx)
}

impl<'a> Driver<'a> {
    fn hear(&mut self, news: News) {
        let (shared, now) = (self.shared, self.shared.now());
        match news {
            News::Dialled(Ok((link, route))) => {
                self.session = Session::open(link, shared.state().connected(now, route));
            }
            News::Dialled(Err(failure)) => shared.state().dial_failed(now, failure),
            News::Broken(error) => shared.state().disconnected(now, error.to_string()),
            News::Received(messages) => {
                for message in messages {
                    if let Err(error) = self.apply(&message) {
                        self.session = Session::Down;
                        return shared.state().quit(Err(format!("cannot stage files: {error}")));
                    }
                    let transfer = shared.state().receive(now, message);
                    if let Some(transfer) = transfer {
                        self.files.transfer(transfer, shared);
                    }
                }
            }
        }
    }

    /// What a message means beyond the state machine.
    fn apply(&mut self, message: &ToWorker) -> io::Result<()> {
        match message {
            ToWorker::Welcome { capacity, env, cache_size, background_timeout } => {
                self.files.welcome(*cache_size, self.scratch, self.shared)?;
                self.bases.configure(env.clone(), *capacity);
                self.launcher.provide_for(capacity.slots);
                if env.pins {
                    let granted = self.granted_cores.filter(|_| env.job != Job::None);
                    let gpus = self.bases.gpu_names(capacity.gpus);
                    self.launcher.pin_with(|| Pinner::new(capacity.cores, granted, &gpus));
                }
                self.background_timeout = *background_timeout;
            }
            ToWorker::Redirect(to) => self.dialler.redirect(to),
            ToWorker::EndRanks(first, attempt) => {
                tokio::task::spawn_local(ranks::end(mpi::mark(*first, *attempt)));
            }
            ToWorker::Notify(task, notice) => self.launcher.leashes.notify(*task, notice),
            ToWorker::Examine(tasks) => {
                let (vitals, shared) = (vitals::of(tasks, self.launcher), self.shared.clone());
                tokio::task::spawn_local(
                    async move { shared.say(FromWorker::Vitals(vitals.await)) },
                );
            }
            ToWorker::Ack(_) => self.shared.acknowledged.notify_waiters(),
            _ => {}
        }
        Ok(())
    }

    fn start(&mut self, start: Start) -> impl Future<Output = (usize, End)> + use<'a> {
        let Start { assignment, context, slot, gpus, ticket } = &start;
        let base = self.bases.of(context);
        let private = ticket.and_then(|ticket| self.files.private_directory(ticket));
        let directory =
            private.map_or_else(|| base.directory_of(&assignment.program), Path::to_owned);
        // In Slurm a job that has a node to itself has its GPUs too, asked for or not.
        let has_all = assignment.program.bundle.is_some()
            && assignment.world().is_some()
            && assignment.size.slots == base.capacity.slots;
        let mut gpus =
            if has_all { (0..base.capacity.gpus as usize).collect() } else { gpus.clone() };
        gpus.sort_unstable();
        let seat = Seat { slot: *slot, gpus, directory, is_private: private.is_some() };
        let outputs = ticket.and_then(|ticket| {
            self.files.outputs(ticket, &assignment.program, seat.directory.clone())
        });
        let order = Arc::new(Order { assignment: assignment.clone(), base: base.clone(), seat });
        let (slot, (stop, mut stopped)) = (*slot, oneshot::channel());
        self.stops.insert(slot, stop);
        let Driver { launcher, interpreters, shared, background_timeout, .. } = *self;
        let warm = interpreters.claim(&order, context);
        let context = assignment.program.call.as_ref().map(|_| context.clone());
        shared.state().started(start);
        async move {
            let began = Instant::now();
            let outcome = match context {
                Some(context) => {
                    let call =
                        interpreters.call(warm, (&order, context), &mut stopped, launcher, shared);
                    Box::pin(call).await
                }
                None => {
                    attend(&order, outputs, stopped, background_timeout, launcher, shared).await
                }
            };
            (slot, outcome.or_else(|no_start| end_without_start(no_start, began)))
        }
    }
}

async fn attend(
    order: &Arc<Order>,
    outputs: Option<Box<Outputs>>,
    mut stop: Stop,
    background_timeout: Duration,
    launcher @ Launcher { families, guard, .. }: &Launcher,
    shared: &Shared,
) -> Result<Outcome, NoStart> {
    let process = launcher.start(order, &mut stop).await?;
    let mut outcome = process.attend(&mut stop, background_timeout, families, guard, shared).await;
    if let Some(outputs) = outputs.filter(|_| outcome.succeeded()) {
        Box::pin(collect(*outputs, &mut outcome, stop)).await;
    }
    Ok(outcome)
}

fn end_without_start(no_start: NoStart, began: Instant) -> End {
    match no_start {
        NoStart::Failed(failure) => Err(failure),
        NoStart::Ended(trouble) => {
            let (trouble, wall) = (Some(trouble), began.elapsed());
            let started = unix_time().saturating_sub(wall);
            Ok(Outcome { trouble, started, wall, ..Outcome::default() })
        }
    }
}

/// A file system that hangs must not keep a task that is stopped from ending.
async fn collect(outputs: Outputs, outcome: &mut Outcome, stop: Stop) {
    let stopped = async {
        let cause = stop.await.unwrap_or(Trouble::Killed);
        sleep(KILL_GRACE).await;
        cause
    };
    tokio::select! {
        () = outputs.collect(outcome) => {}
        cause = stopped => outcome.trouble = Some(cause),
    }
}
