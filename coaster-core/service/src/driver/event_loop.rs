//! The loop around the engine. It beats every worker's heart, so it touches no file and waits for
//! nothing but its inbox.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use coaster_engine::problem::Result;
use coaster_engine::units::Time;
use coaster_engine::{Action, Ending, Engine, Event, Record, SiteId, Status};
use coaster_protocol::{FromWorker, ToWorker};
use rustc_hash::FxHashSet;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::examinations::Examinations;
use super::gateway::Gateways;
use super::staging::Stager;
use super::store_thread::{Job, Writer};
use crate::agent::calls::Call;
use crate::api::Snapshot;
use crate::net::connections::Connections;
use crate::net::fence::Fence;
use crate::net::inbox::{Input, Traffic};
use crate::net::ownership::Ownership;

const SNAPSHOT_INTERVAL: Duration = Duration::from_millis(100);

/// Between two jobs, the store sees whether the run is still ours.
const RESULTS_A_JOB: usize = 256;

/// Messages that wait for a terminal. Further ones are dropped, and counted.
pub(super) const MESSAGE_BACKLOG: usize = 4096;

/// For whoever presents the run.
pub enum Message {
    Tell(String),
    Warn(String),
}

/// With the count of those that found no room.
pub(super) struct Messages(pub(super) mpsc::Sender<Message>, pub(super) Arc<AtomicU64>);

impl Messages {
    fn say(&self, message: Message) {
        if self.0.try_send(message).is_err() {
            self.1.fetch_add(1, Ordering::Relaxed);
        }
    }
}

pub struct Core {
    engine: Engine,
    /// The wall clock may step, so time is counted from one reading of it.
    epoch: (Instant, Time),
    gateways: Gateways,
    connections: Connections,
    stager: Stager,
    examinations: Examinations,
    /// Those whose scheduler is on record.
    noted_sites: FxHashSet<SiteId>,
    writer: Writer,
    /// They wait here while the store's queue is full. With no loads and no acknowledgements
    /// coming back, they soon stop growing.
    jobs: Vec<Job>,
    /// They go last, since a load may commit, and a commit must not fall within one turn's records.
    loads: Vec<Job>,
    ownership: Ownership,
    fence: Fence,
    messages: Messages,
    next_snapshot: Instant,
    is_snapshot_stale: bool,
    must_publish: bool,
    /// Each one that is on its way to the store's thread holds a copy.
    queued_snapshots: Arc<()>,
    ending: Option<Ending>,
}

pub(super) fn snapshot(engine: &Engine, ending: Option<Ending>) -> Snapshot {
    let running = engine.running_tasks().collect();
    let is_recovering = engine.is_recovering();
    Snapshot { status: engine.status(), ending, running, is_recovering, store_failure: None }
}

impl Core {
    pub(super) fn new(
        engine: Engine,
        epoch: (Instant, Time),
        gateways: Gateways,
        writer: Writer,
        ownership: Ownership,
        messages: Messages,
    ) -> Core {
        Core {
            engine,
            epoch,
            stager: Stager::new(&gateways),
            gateways,
            connections: Connections::default(),
            examinations: Examinations::default(),
            noted_sites: FxHashSet::default(),
            writer,
            jobs: Vec::new(),
            loads: Vec::new(),
            fence: ownership.fence(),
            ownership,
            messages,
            next_snapshot: epoch.0,
            is_snapshot_stale: true,
            must_publish: false,
            queued_snapshots: Arc::default(),
            ending: None,
        }
    }

    /// Runs until the engine exits.
    pub async fn run(&mut self) -> (Ending, Status) {
        loop {
            self.turn().await;
            if let Some(ending) = &self.ending {
                return (ending.clone(), self.engine.status());
            }
        }
    }

    /// Goes on answering clients while the last output is printed.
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
        // Or the store's thread could wait for room in it.
        self.gateways.inputs.close();
        let closed = self.writer.close(self.jobs).await;
        if let Some(Ending::Stopped(problem) | Ending::Left(problem)) = &self.ending {
            self.ownership.give_reason(problem);
        }
        if !matches!(self.ending, Some(Ending::Left(_))) {
            let keeps_logs = matches!(self.ending, Some(Ending::Stopped(_)));
            let dismissals = self.gateways.all.iter().map(|gateway| gateway.dismiss(keeps_logs));
            futures_util::future::join_all(dismissals).await;
            self.ownership.end();
        }
        closed
    }

    async fn turn(&mut self) {
        let mut deadline = self.epoch.0 + self.engine.next_deadline().since(self.epoch.1);
        if self.is_snapshot_stale {
            deadline = deadline.min(self.next_snapshot);
        }
        let mut inputs = Vec::new();
        tokio::select! {
            biased;
            _ = self.gateways.inputs.recv_many(&mut inputs, 256) => {}
            () = self.writer.room(), if !self.jobs.is_empty() => {}
            () = sleep_until(deadline) => {}
        }
        self.fence.pass_without_blocking().await;
        let now = self.epoch.1 + self.epoch.0.elapsed();
        let last: Vec<Job> = inputs.into_iter().filter_map(|input| self.take(now, input)).collect();
        self.engine.advance(now);
        while let Some(action) = self.engine.poll_action() {
            self.act(action);
        }
        self.connections.flush();
        self.jobs.append(&mut self.loads);
        self.publish_if_due();
        self.jobs.extend(last);
        self.writer.offer(&mut self.jobs);
    }

    fn publish_if_due(&mut self) {
        let (began, is_forced) = (Instant::now(), std::mem::take(&mut self.must_publish));
        self.is_snapshot_stale = true;
        if !is_forced && began < self.next_snapshot {
            return;
        }
        // They must not pile up behind a disk that hangs.
        if is_forced || Arc::strong_count(&self.queued_snapshots) == 1 {
            let snapshot = snapshot(&self.engine, self.ending.clone());
            self.jobs.push(Job::Publish(snapshot, self.queued_snapshots.clone()));
            self.is_snapshot_stale = false;
        }
        // In a very large run, they get about a hundredth of the time.
        let pause = (100 * began.elapsed()).clamp(SNAPSHOT_INTERVAL, 10 * SNAPSHOT_INTERVAL);
        self.next_snapshot = began + pause;
    }

    /// Returns a job that must follow the records that this input leads to.
    fn take(&mut self, now: Time, input: Input) -> Option<Job> {
        match input {
            Input::Event(event) => tell(&mut self.engine, now, event),
            Input::Events(events) => {
                events.into_iter().for_each(|event| tell(&mut self.engine, now, event))
            }
            Input::Traffic(traffic) => return self.take_traffic(now, traffic),
            Input::Send(worker, message) => self.connections.send(worker, message),
            Input::Examine(worker, tasks, asker) => {
                self.examinations.begin(worker, asker);
                self.connections.send(worker, ToWorker::Examine(tasks));
            }
            Input::Warn(text) => self.messages.say(Message::Warn(text)),
            Input::Look(look) => look(&self.engine),
            Input::Settle(reply) => {
                self.must_publish = true;
                return Some(Job::Visit(Box::new(|store| drop(reply.send(store.map(drop))))));
            }
        }
        None
    }

    fn take_traffic(&mut self, now: Time, traffic: Traffic) -> Option<Job> {
        let Core { engine, connections, stager, examinations, .. } = self;
        let pass_on = |engine: &mut Engine, event| {
            if let Some(event) = stager.intercept(event) {
                tell(engine, now, event);
            }
        };
        match traffic {
            Traffic::Opened(_, hello, _) if engine.is_outdated(&hello) => {}
            Traffic::Opened(id, hello, line) => {
                let gathering = engine.gathering(&hello);
                pass_on(engine, connections.opened(id, *hello, line, gathering)?);
            }
            Traffic::Messages(id, worker, batch) if connections.is_current(id, worker) => {
                for message in batch.messages {
                    match message {
                        FromWorker::Vitals(vitals) => examinations.answer(worker, vitals),
                        message => pass_on(engine, Event::Received(worker, message)),
                    }
                }
                return batch.permit.map(Job::Release);
            }
            Traffic::Messages(..) => {}
            Traffic::Closed(id, worker) => pass_on(engine, connections.closed(id, worker)?),
            Traffic::Read(blob, offset, taker) => {
                let piece = self.gateways.source.clone().read(blob, offset);
                tokio::task::spawn_local(async move { taker(piece.await) });
            }
        }
        None
    }

    #[inline]
    fn act(&mut self, action: Action) {
        // The others hold users' variables and output.
        if !matches!(
            action,
            Action::Send(..)
                | Action::ListInputs(_)
                | Action::Deliver(..)
                | Action::Record(Record::Output(..))
        ) {
            tracing::debug!(?action);
        }
        match action {
            Action::Send(worker, message) => self.connections.send(worker, message),
            Action::Hangup(worker) => self.connections.hang_up(worker),
            Action::Load { queue, after, limit } => {
                self.loads.push(Job::Load { queue, after, limit })
            }
            Action::Find(worker, tasks) => self.jobs.push(Job::Find(worker, tasks)),
            Action::Foresee(ending, horizon) => self.loads.push(Job::Foresee(ending, horizon)),
            Action::ListInputs(copying) => self.stager.list_inputs(copying),
            Action::Deliver(copying, outputs) => self.stager.deliver(copying, outputs),
            Action::Record(Record::Result(result)) => match self.jobs.last_mut() {
                Some(Job::Results(results)) if results.len() < RESULTS_A_JOB => {
                    results.push(result)
                }
                _ => self.jobs.push(Job::Results(vec![result])),
            },
            Action::Record(record) => {
                if let Record::Worker(worker) = &record
                    && worker.left.is_some()
                {
                    self.stager.give_up(worker.id);
                }
                self.jobs.push(Job::Record(record));
            }
            Action::Commit { mark, is_urgent } => self.jobs.push(Job::Commit { mark, is_urgent }),
            Action::Submit(site, order) => {
                if self.noted_sites.insert(site) {
                    let keys = self.engine.site(site);
                    let era = (keys.name.clone(), order.first, keys.scheduler.clone());
                    self.jobs.push(Job::Edit(Box::new(|store| store.note_scheduler(era))));
                }
                self.call(site, Call::Submit(order));
            }
            Action::Poll(site, poll) => self.call(site, Call::Poll(poll)),
            Action::Inspect(site, pilots) => self.call(site, Call::Inspect(pilots)),
            Action::Cancel(site, jobs) => self.call(site, Call::Cancel(jobs)),
            Action::Tell(text) => self.messages.say(Message::Tell(text)),
            Action::Warn(text) => self.messages.say(Message::Warn(text)),
            Action::Exit(ending) => {
                self.ending = Some(ending);
                self.must_publish = true;
            }
        }
    }

    fn call(&self, site: SiteId, call: Call) {
        let (gateway, inbox) = (self.gateways.all[site.0].clone(), self.gateways.inbox.clone());
        tokio::task::spawn_local(async move {
            if let Some(event) = gateway.call(call).await.into_event(site) {
                inbox.tell(event).await;
            }
        });
    }
}

#[inline]
fn tell(engine: &mut Engine, now: Time, event: Event) {
    // The others hold users' variables and output.
    if !matches!(event, Event::Received(..) | Event::Loaded { .. } | Event::Found(..)) {
        tracing::debug!(?event);
    }
    engine.handle(now, event);
}
