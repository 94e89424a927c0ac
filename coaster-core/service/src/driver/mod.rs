//! The shell around the engine: sockets, the store's thread, scheduler commands and timers.
//!
//! One loop on one thread feeds the engine and carries out its actions. Nothing here decides.

pub(crate) mod gateway;
mod offer;
mod serving;
mod signals;
mod staging;
pub(crate) mod store_thread;
pub(crate) mod submission;

use std::time::Duration;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::units::Time;
use coaster_engine::{Action, Config, Ending, Engine, Event, Record, SiteId, Status, Tally};
use coaster_protocol::transfer::FileSource;
use coaster_protocol::{ToWorker, WorkerId};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::api::requests::{Answer, Reply, Request};
use crate::driver::gateway::Call;
pub use crate::driver::gateway::Gateway;
pub use crate::driver::offer::offer_of;
pub use crate::driver::signals::{Signals, catch_interrupt};
use crate::driver::staging::Stager;
use crate::driver::store_thread::Job;
pub use crate::driver::store_thread::Storage;
use crate::driver::submission::Submission;
use crate::net::connections::{Budget, Connections, Reception, Traffic};
use crate::net::fence::{Fence, Loss};
use crate::net::ownership::Ownership;
use crate::store::Store;

const OUTPUT_IN_FLIGHT: u32 = 8 << 20;
const STATUS_INTERVAL: Duration = Duration::from_millis(100);

/// What the service tells whoever presents the run.
pub enum News {
    Status(Status),
    /// More results are on disk.
    Committed,
    Tell(String),
    Warn(String),
    Ended(Ending, Tally),
}

pub enum Input {
    Event(Event),
    Traffic(Traffic),
    /// From the stager.
    Send(WorkerId, ToWorker),
    Request(Request, Reply),
    Submit(Submission, Reply),
    Warn(String),
    /// The store has answered a request, and the engine has its part to add.
    Answered {
        found: Result<Answer>,
        cancels: bool,
        answer: Reply,
    },
}

/// Passes events to the engine from any thread.
#[derive(Clone)]
pub struct Handle(mpsc::UnboundedSender<Input>);

impl Handle {
    pub fn send(&self, event: Event) {
        self.input(Input::Event(event));
    }

    /// Input that comes after the service has ended is of no interest.
    pub fn input(&self, input: Input) {
        let _ = self.0.send(input);
    }
}

/// What those who feed the service share. It is made first, since remote sites log in before the run.
#[derive(Clone)]
pub struct Inbox {
    pub handle: Handle,
    pub(crate) budget: Budget,
    pub(crate) shelf: FileSource,
}

pub struct Inputs(mpsc::UnboundedReceiver<Input>);

impl Inbox {
    pub fn new() -> Result<(Inbox, Inputs)> {
        let (sender, inputs) = mpsc::unbounded_channel();
        Ok((
            Inbox {
                handle: Handle(sender),
                budget: Budget::new(OUTPUT_IN_FLIGHT),
                shelf: FileSource::new()?,
            },
            Inputs(inputs),
        ))
    }
}

pub struct Service {
    engine: Engine,
    job_prefix: String,
    epoch: (Instant, Time),
    handle: Handle,
    inputs: mpsc::UnboundedReceiver<Input>,
    connections: Connections,
    storage: Storage,
    jobs: Vec<Job>,
    gateways: Vec<Gateway>,
    stager: Stager,
    ownership: Ownership,
    fence: Fence,
    news: std::sync::mpsc::Sender<News>,
    ending: Option<Ending>,
}

impl Service {
    pub fn new(
        config: Config,
        gateways: Vec<Gateway>,
        (inbox, Inputs(inputs)): (Inbox, Inputs),
        store: Store,
        mut ownership: Ownership,
        news: std::sync::mpsc::Sender<News>,
    ) -> Result<Service> {
        let handle = inbox.handle.clone();
        let epoch = (Instant::now(), crate::clock::now());
        let [for_workers, for_clients] = [(); 2].map(|()| handle.clone());
        let folder = store.dir().path().to_owned();
        let reception = Reception {
            budget: inbox.budget.clone(),
            traffic: Box::new(move |traffic| for_workers.input(Input::Traffic(traffic))),
            client: Box::new(move |link| {
                drop(tokio::task::spawn_local(crate::api::requests::serve_client(
                    link,
                    for_clients.clone(),
                    folder.clone(),
                )))
            }),
        };
        let storage = Storage::start(store, handle.clone(), ownership.fence())?;
        let keeper = storage.clone();
        ownership.listen(reception, move |loss| match loss {
            Loss::Superseded => crate::net::fence::abdicate(),
            // The store finds it out for itself, and ends the run.
            Loss::Gone => keeper.send(vec![Job::Visit(Box::new(|_| ()))]),
        });
        pass_signals_on(Signals::catch()?, handle.clone());
        Ok(Service {
            job_prefix: config.job_prefix.clone(),
            engine: Engine::new(config, epoch.1),
            epoch,
            storage,
            fence: ownership.fence(),
            handle,
            inputs,
            connections: Connections::default(),
            jobs: Vec::new(),
            stager: Stager::new(&inbox, gateways.len()),
            gateways,
            ownership,
            news,
            ending: None,
        })
    }

    pub fn storage(&self) -> Storage {
        self.storage.clone()
    }

    /// Runs until the engine exits.
    pub async fn run(&mut self) -> (Ending, Status) {
        let mut next_status = Instant::now();
        loop {
            self.turn().await;
            if let Some(ending) = &self.ending {
                let status = self.engine.status();
                let _ = self.news.send(News::Ended(ending.clone(), status.tasks));
                return (ending.clone(), status);
            }
            if Instant::now() >= next_status {
                next_status = Instant::now() + STATUS_INTERVAL;
                let _ = self.news.send(News::Status(self.engine.status()));
            }
        }
    }

    /// Goes on answering commands while the last output is printed.
    pub async fn linger<T>(&mut self, printing: impl Future<Output = T>) -> T {
        tokio::pin!(printing);
        loop {
            tokio::select! {
                printed = &mut printing => return printed,
                () = self.turn() => {}
            }
        }
    }

    pub async fn close(mut self) -> Result<()> {
        let closed = self.storage.close().await;
        if let Some(Ending::Stopped(problem) | Ending::Left(problem)) = &self.ending {
            self.ownership.give_reason(problem);
        }
        if !matches!(self.ending, Some(Ending::Left(_))) {
            let keeps_logs = matches!(self.ending, Some(Ending::Stopped(_)));
            futures_util::future::join_all(
                self.gateways.iter().map(|gateway| gateway.dismiss(keeps_logs)),
            )
            .await;
            self.ownership.end();
        }
        closed
    }

    /// The wall clock may step, so time is counted from one reading of it.
    pub fn now(&self) -> Time {
        self.epoch.1 + self.epoch.0.elapsed()
    }

    async fn turn(&mut self) {
        let deadline = self.epoch.0 + self.engine.next_deadline().since(self.epoch.1);
        let mut inputs = Vec::new();
        let _ = tokio::time::timeout_at(deadline, self.inputs.recv_many(&mut inputs, 256)).await;
        self.fence.pass();
        let now = self.now();
        let permits: Vec<_> =
            inputs.into_iter().filter_map(|input| self.take(now, input)).collect();
        self.engine.advance(now);
        while let Some(action) = self.engine.poll_action() {
            self.act(action);
        }
        // A load may commit, and a commit must not fall within one turn's records.
        self.jobs.sort_by_key(|job| matches!(job, Job::Load { .. }));
        self.jobs.extend(permits);
        self.connections.flush();
        self.storage.send(std::mem::take(&mut self.jobs));
    }

    /// Returns a job that must follow the records that this input leads to.
    fn take(&mut self, now: Time, input: Input) -> Option<Job> {
        match input {
            Input::Event(event) => {
                if matches!(event, Event::Committed(_)) {
                    let _ = self.news.send(News::Committed);
                }
                self.engine.handle(now, event);
            }
            Input::Traffic(traffic) => {
                let (engine, stager) = (&mut self.engine, &self.stager);
                return self
                    .connections
                    .take(traffic, |event| {
                        stager
                            .intercept(event)
                            .into_iter()
                            .for_each(|event| engine.handle(now, event))
                    })
                    .map(Job::Release);
            }
            Input::Send(worker, message) => self.connections.send(worker, &message),
            Input::Request(request, answer) => return self.serve(request, answer),
            Input::Submit(submission, answer) => self.submit(submission, answer),
            Input::Warn(text) => drop(self.news.send(News::Warn(text))),
            Input::Answered { found, cancels, answer } => self.complete(found, cancels, answer),
        }
        None
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Send(worker, message) => self.connections.send(worker, &message),
            Action::Hangup(worker) => self.connections.hang_up(worker),
            Action::Load { queue, after, limit } => {
                self.jobs.push(Job::Load { queue, after, limit })
            }
            Action::Find(worker, tasks) => self.jobs.push(Job::Find(worker, tasks)),
            Action::ListInputs(copying) => self.stager.offer(copying),
            Action::Deliver(copying, outputs) => self.stager.deliver(copying, outputs),
            Action::Record(record) => {
                if let Record::Worker(worker) = &record
                    && worker.left.is_some()
                {
                    self.stager.give_up(worker.id);
                }
                self.jobs.push(Job::Record(record));
            }
            Action::Commit { mark, is_urgent } => self.jobs.push(Job::Commit { mark, is_urgent }),
            Action::Submit(site, order) => self.call(site, Call::Submit(order)),
            Action::Poll(site, poll) => self.call(site, Call::Poll(poll)),
            Action::Inspect(site, pilots) => self.call(site, Call::Inspect(pilots)),
            Action::Cancel(site, jobs) => self.call(site, Call::Cancel(jobs)),
            Action::Tell(text) => drop(self.news.send(News::Tell(text))),
            Action::Warn(text) => drop(self.news.send(News::Warn(text))),
            Action::Exit(ending) => self.ending = Some(ending),
        }
    }

    fn call(&self, site: SiteId, call: Call) {
        let (gateway, handle) = (self.gateways[site.0].clone(), self.handle.clone());
        tokio::task::spawn_local(async move {
            gateway.call(call).await.into_event(site).map(|event| handle.send(event))
        });
    }
}

fn pass_signals_on(Signals { interrupt, terminate }: Signals, handle: Handle) {
    let leaver = handle.clone();
    tokio::task::spawn_local(async move {
        terminate.cancelled().await;
        leaver.send(Event::Leave(Problem::new("it got SIGTERM")));
    });
    tokio::task::spawn_local(async move {
        interrupt.cancelled().await;
        handle.send(Event::End(Ending::Interrupted));
    });
}

/// Runs `work` on this thread, with a few more for file access.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(4)
        .build()?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, work);
    runtime.shutdown_background();
    result
}
