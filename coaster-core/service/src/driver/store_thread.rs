//! The store's threads: one writes, and one reads. Commits that are not urgent wait a moment, to
//! share one disk sync.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use coaster_engine::problem::{Problem, Result};
use coaster_engine::task::{QueueKey, Turn};
use coaster_engine::{Ending, Event, Record, TaskResult};
use coaster_protocol::{TaskId, WorkerId};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot, watch};
use tokio::time::timeout_at;

use super::submission::Submission;
use crate::api::messages::{self, Error, refused, unanswered};
use crate::api::reading::{Reader, Snapshot, Visit};
use crate::net::fence::Fence;
use crate::net::inbox::{Inbox, Input};
use crate::store::Store;

const GROUP_COMMIT: Duration = Duration::from_millis(50);

/// Workers keep little more than this in memory, so such a volume is acknowledged at once.
const GROUP_BYTES: usize = 2 << 20;

/// Batches of jobs, and queries, that may wait for their thread.
const BACKLOG: usize = 1024;

type Edit = Box<dyn FnOnce(&mut Store) -> Result<()> + Send>;

pub(super) enum Job {
    Record(Record),
    Results(Vec<TaskResult>),
    Commit {
        mark: u64,
        is_urgent: bool,
    },
    Load {
        queue: QueueKey,
        after: Turn,
        limit: usize,
    },
    Find(WorkerId, Vec<TaskId>),
    Add(Submission, oneshot::Sender<messages::Result<TaskId>>),
    Foresee(Vec<TaskId>, Duration),
    /// The failed tasks if so wanted, and these.
    Rerun(bool, Vec<TaskId>, oneshot::Sender<messages::Result<u64>>),
    /// A change that the engine has no part in.
    Edit(Edit),
    CloseInput,
    /// Sees only what is on disk.
    Visit(Visit),
    /// Once what came before it is on disk.
    Publish(Snapshot, Arc<()>),
    /// Lets a connection read on, now that its output is written.
    Release(OwnedSemaphorePermit),
    Close(oneshot::Sender<Result<()>>),
}

/// The way to the thread that writes.
#[derive(Clone)]
pub(super) struct Writer(mpsc::Sender<Vec<Job>>);

pub(super) fn start(
    store: Store,
    first: Snapshot,
    inbox: Inbox,
    fence: Fence,
) -> Result<(Writer, Reader)> {
    let ((sender, jobs), (visits, mut visitors)) =
        (mpsc::channel(BACKLOG), mpsc::channel::<Visit>(BACKLOG));
    let ((snapshots, published), writer) = (watch::channel(Arc::new(first)), Writer(sender));
    let job_prefix = store.run()?.job_prefix;
    let second = store.reader()?;
    let has_second = second.is_some();
    let reader = Arc::new(Mutex::new(second));
    if has_second {
        let reader = reader.clone();
        std::thread::Builder::new().name("reader".to_owned()).spawn(move || {
            while let Some(visit) = visitors.blocking_recv()
                && let Ok(Some(store)) = reader.lock().as_deref_mut()
            {
                store.view(visit);
            }
        })?;
    } else {
        let writer = writer.clone();
        tokio::task::spawn_local(async move {
            while let Some(visit) = visitors.recv().await {
                writer.send(Job::Visit(visit)).await;
            }
        });
    }
    let thread = StoreThread {
        store,
        reader,
        inbox,
        fence,
        snapshots,
        snapshot: None,
        is_evicted: false,
        is_input_closed: false,
        has_unsaved_tasks: false,
        due: None,
        mark: None,
        bytes: 0,
        failure: None,
    };
    let timer = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    std::thread::Builder::new().name("store".to_owned()).spawn(move || thread.run(jobs, &timer))?;
    Ok((writer, Reader { job_prefix, snapshots: published, visits }))
}

impl Writer {
    /// Takes the jobs if there is room.
    pub(super) fn offer(&self, jobs: &mut Vec<Job>) {
        if !jobs.is_empty()
            && let Ok(room) = self.0.try_reserve()
        {
            room.send(std::mem::replace(jobs, Vec::with_capacity(jobs.len())));
        }
    }

    pub(super) async fn room(&self) {
        if self.0.reserve().await.is_err() {
            std::future::pending::<()>().await;
        }
    }

    pub(super) async fn send(&self, job: Job) {
        let _ = self.0.send(vec![job]).await;
    }

    /// Adds tasks and tells the engine. Returns the first one's id.
    pub(super) async fn add(&self, submission: Submission) -> messages::Result<TaskId> {
        let (reply, replied) = oneshot::channel();
        self.send(Job::Add(submission, reply)).await;
        replied.await.unwrap_or_else(|_| Err(unanswered()))
    }

    pub(super) async fn rerun(&self, failures: bool, ids: Vec<TaskId>) -> messages::Result<u64> {
        let (reply, replied) = oneshot::channel();
        self.send(Job::Rerun(failures, ids, reply)).await;
        replied.await.unwrap_or_else(|_| Err(unanswered()))
    }

    /// Reads once all that was sent so far is on disk.
    pub(super) async fn visit<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Store) -> messages::Result<T> + Send + 'static,
    ) -> messages::Result<T> {
        let (reply, replied) = oneshot::channel();
        self.send(Job::Visit(Box::new(|store| {
            drop(reply.send(store.map_err(Error::from).and_then(read)))
        })))
        .await;
        replied.await.unwrap_or_else(|_| Err(unanswered()))
    }

    pub(super) async fn close(&self, mut last: Vec<Job>) -> Result<()> {
        let (reply, replied) = oneshot::channel();
        last.push(Job::Close(reply));
        let _ = self.0.send(last).await;
        replied.await?
    }
}

pub(super) fn takes_no_more() -> Problem {
    Problem::new("the run takes no more tasks")
        .remedy("submit to one that `coaster serve` started, and that is not stopping")
}

struct StoreThread {
    store: Store,
    /// The other thread's connection, which this one closes.
    reader: Arc<Mutex<Option<Store>>>,
    inbox: Inbox,
    snapshots: watch::Sender<Arc<Snapshot>>,
    /// It waits for the next commit.
    snapshot: Option<Snapshot>,
    fence: Fence,
    /// The store's paths may be another run's by now.
    is_evicted: bool,
    is_input_closed: bool,
    has_unsaved_tasks: bool,
    due: Option<Instant>,
    mark: Option<u64>,
    bytes: usize,
    /// After a failed write nothing more is written, so that the last commit stays whole.
    failure: Option<Problem>,
}

impl StoreThread {
    fn run(mut self, mut jobs: mpsc::Receiver<Vec<Job>>, timer: &tokio::runtime::Runtime) {
        loop {
            let first = timer.block_on(async {
                match self.due {
                    Some(due) => timeout_at(due.into(), jobs.recv()).await.unwrap_or(Some(vec![])),
                    None => jobs.recv().await,
                }
            });
            let Some(first) = first else { return std::mem::forget((self.store, self.reader)) };
            // What comes meanwhile joins this commit, within bounds: each costs every worker a message.
            let later = std::iter::from_fn(|| jobs.try_recv().ok()).take(64);
            for job in first.into_iter().chain(later.flatten()) {
                if let Job::Close(done) = job {
                    let _ = done.send(self.close());
                    return;
                }
                self.fence.pass();
                self.work(job);
            }
            self.tell_news();
            if self.bytes >= GROUP_BYTES || self.due.is_some_and(|due| due <= Instant::now()) {
                self.commit();
            }
        }
    }

    fn work(&mut self, job: Job) {
        match job {
            Job::Record(record) => {
                if let Record::Output(_, chunk) = &record {
                    self.bytes += chunk.bytes.len();
                }
                self.attempt(|store| store.record(record));
            }
            Job::Results(results) => {
                self.attempt(|store| store.add_results(results.into_iter()));
            }
            Job::Commit { mark, is_urgent } => {
                self.mark = Some(mark);
                self.commit_within(if is_urgent { Duration::ZERO } else { GROUP_COMMIT });
            }
            Job::Load { queue, after, limit } => {
                // A task that a crash could lose must not run, since its id would go to another.
                // Nor must one whose prerequisite a crash could make run again.
                if self.has_unsaved_tasks {
                    self.commit();
                }
                if let Some(tasks) = self.attempt(|store| store.load(queue, after, limit)) {
                    self.tell(Event::Loaded { queue, tasks });
                }
            }
            Job::Find(worker, ids) => {
                if let Some(tasks) = self.attempt(|store| store.find(&ids)) {
                    self.tell(Event::Found(worker, tasks));
                }
            }
            Job::Add(_, done) if self.is_input_closed => {
                drop(done.send(Err(refused(takes_no_more()))))
            }
            Job::Add(submission, done) => {
                let admitted = self
                    .healthy()
                    .map_err(Error::from)
                    .and_then(|store| store.admit(submission.bulk()).map_err(refused));
                let first = admitted
                    .and_then(|()| self.change(|store| submission.insert(store))?.map_err(refused));
                let _ = done.send(first);
            }
            Job::Foresee(ending, horizon) => {
                self.tell_news();
                if let Some(tasks) = self.attempt(|store| store.foresee(ending, horizon)) {
                    self.tell(Event::Foreseen(tasks));
                }
                self.commit_within(GROUP_COMMIT);
            }
            Job::Rerun(.., done) if self.is_input_closed => {
                let problem = Problem::new("the run is still running, and is no open service");
                let dir = self.store.dir().word();
                let remedy =
                    format!("wait until it has ended, or end it with `coaster stop {dir} --drain`");
                drop(done.send(Err(refused(problem.remedy(remedy)))))
            }
            Job::Rerun(failures, ids, done) => {
                self.tell_news();
                let queued = self.change(|store| store.rerun(failures, &ids));
                let _ = done.send(queued.and_then(|queued| queued.map_err(refused)));
            }
            Job::Edit(edit) => {
                self.attempt(edit);
                self.commit_within(GROUP_COMMIT);
            }
            Job::CloseInput => {
                self.is_input_closed = true;
                self.tell(Event::InputClosed);
            }
            Job::Visit(visit) => {
                self.commit();
                visit(self.healthy().map(|store| &*store));
            }
            Job::Publish(snapshot, _counted) => {
                self.snapshot = Some(snapshot);
                if self.store.has_uncommitted() && self.failure.is_none() {
                    self.commit_within(GROUP_COMMIT);
                } else {
                    self.publish();
                }
            }
            Job::Release(permit) => drop(permit),
            Job::Close(_) => {}
        }
    }

    fn tell(&self, event: Event) {
        self.inbox.send_blocking(Input::Event(event));
    }

    /// Adds tasks, or queues them again.
    fn change<T>(&mut self, work: impl FnOnce(&mut Store) -> Result<T>) -> messages::Result<T> {
        let changed = self.attempt(work);
        self.has_unsaved_tasks = true;
        self.tell_news();
        self.commit_within(GROUP_COMMIT);
        changed.ok_or_else(|| self.failure.clone().unwrap_or_else(takes_no_more).into())
    }

    fn tell_news(&mut self) {
        if let Some(events) = self.attempt(Store::news).filter(|events| !events.is_empty()) {
            self.has_unsaved_tasks = true;
            self.inbox.send_blocking(Input::Events(events));
        }
    }

    fn publish(&mut self) {
        if let Some(snapshot) = self.snapshot.take() {
            let store_failure = self.failure.clone();
            self.snapshots.send_replace(Arc::new(Snapshot { store_failure, ..snapshot }));
        }
    }

    fn commit_within(&mut self, delay: Duration) {
        let due = Instant::now() + delay;
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
    }

    fn commit(&mut self) {
        self.tell_news();
        self.due = None;
        self.bytes = 0;
        self.has_unsaved_tasks = false;
        let has_news = self.store.has_uncommitted();
        self.check_tenure();
        self.attempt(Store::commit);
        // A successor that came meanwhile may not have this commit, so nobody may be told of it.
        if has_news {
            self.check_tenure();
        }
        if let Some(mark) = self.mark.take()
            && self.failure.is_none()
        {
            self.tell(Event::Committed(mark));
        }
        self.publish();
        if self.store.take_loss_of_output() {
            let log = self.store.dir().output_log();
            let warning = format!(
                "{} was cut short or removed; the output that it held is lost",
                log.display()
            );
            self.inbox.send_blocking(Input::Warn(warning));
        }
    }

    /// No successor could find the pilots of a run whose record has gone, so they are not left.
    fn check_tenure(&mut self) {
        if !self.is_evicted && (self.fence.check().is_err() || self.store.is_displaced()) {
            self.is_evicted = true;
            let problem = self.failure.insert(self.fence.gone()).clone();
            self.tell(Event::End(Ending::Stopped(problem.clone())));
            self.tell(Event::StoreFailed(problem));
        }
    }

    fn close(mut self) -> Result<()> {
        // Only a database's last connection can fold its journal in.
        drop(self.reader.lock().map(|mut reader| reader.take()));
        let was_evicted = self.is_evicted;
        self.check_tenure();
        if self.is_evicted {
            // Dropping it would write out what its log has buffered.
            std::mem::forget(self.store);
            return if was_evicted { Ok(()) } else { Err(self.fence.gone()) };
        }
        if self.failure.is_none() { self.store.close() } else { Ok(()) }
    }

    fn healthy(&mut self) -> Result<&mut Store> {
        self.failure.clone().map_or(Ok(&mut self.store), Err)
    }

    fn attempt<T>(&mut self, work: impl FnOnce(&mut Store) -> Result<T>) -> Option<T> {
        let failure = match work(self.healthy().ok()?) {
            Ok(value) => return Some(value),
            Err(failure) => failure,
        };
        self.check_tenure();
        if self.is_evicted {
            return None;
        }
        let problem = failure
            .at(format_args!(
                "cannot keep the run's record in {}",
                self.store.dir().path().display()
            ))
            .remedy("check the free space and your quota there");
        self.tell(Event::StoreFailed(problem.clone()));
        self.failure = Some(problem);
        self.store.keep_overflow(false);
        None
    }
}
