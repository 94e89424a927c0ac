//! The store's own thread. Commits that are not urgent wait a moment, to share one disk sync.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use coaster_engine::problem::{Problem, Result};
use coaster_engine::task::{Position, QueueKey};
use coaster_engine::{Ending, Event, Record};
use coaster_protocol::{TaskId, WorkerId};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::driver::submission::{Draft, Submission};
use crate::driver::{Handle, Input};
use crate::intake::{NewTask, Origin};
use crate::net::fence::{Fence, Loss};
use crate::store::{Added, Store};

const GROUP_COMMIT: Duration = Duration::from_millis(50);

/// Workers keep little more than this in memory, so such a volume is acknowledged at once.
const GROUP_BYTES: usize = 2 << 20;

type Visit = Box<dyn FnOnce(Result<&Store>) + Send>;
type Edit = Box<dyn FnOnce(&mut Store) -> Result<()> + Send>;

pub enum Job {
    Record(Record),
    Commit {
        mark: u64,
        is_urgent: bool,
    },
    Load {
        queue: QueueKey,
        after: Position,
        limit: usize,
    },
    Find(WorkerId, Vec<TaskId>),
    Add(Submission, oneshot::Sender<Result<TaskId>>),
    /// A change that the engine has no part in.
    Edit(Edit),
    CloseInput,
    /// Sees only what is on disk.
    Visit(Visit),
    /// Lets a connection read on, now that its output is written.
    Release(OwnedSemaphorePermit),
    Close(oneshot::Sender<Result<()>>),
}

#[derive(Clone)]
pub struct Storage(mpsc::Sender<Vec<Job>>, Fence);

impl Storage {
    pub fn start(store: Store, handle: Handle, fence: Fence) -> Result<Storage> {
        let (sender, jobs) = mpsc::channel();
        let keeper = StoreThread {
            store,
            handle,
            fence: fence.clone(),
            is_evicted: false,
            is_input_closed: false,
            has_unsaved_tasks: false,
            due: None,
            mark: None,
            bytes: 0,
            failure: None,
        };
        std::thread::Builder::new().name("store".to_owned()).spawn(move || keeper.run(&jobs))?;
        Ok(Storage(sender, fence))
    }

    /// Whether the run's directory was deleted or moved.
    pub fn has_lost_directory(&self) -> bool {
        self.1.loss() == Some(Loss::Gone)
    }

    pub fn send(&self, jobs: Vec<Job>) {
        if !jobs.is_empty() {
            let _ = self.0.send(jobs);
        }
    }

    /// Adds tasks and tells the engine. Returns the first one's id.
    pub async fn add(&self, origin: Arc<Origin>, tasks: Vec<NewTask>) -> Result<TaskId> {
        self.submit(Draft::default().finish(origin, tasks)?).await
    }

    pub async fn submit(&self, submission: Submission) -> Result<TaskId> {
        let (sender, receiver) = oneshot::channel();
        self.send(vec![Job::Add(submission, sender)]);
        receiver.await?
    }

    /// Returns when all that was sent so far is on disk.
    pub async fn sync(&self) -> Result<()> {
        let (sender, receiver) = oneshot::channel();
        self.send(vec![Job::Visit(Box::new(|store| drop(sender.send(store.map(drop)))))]);
        receiver.await?
    }

    pub fn note_end_of_stdin(&self) {
        self.send(vec![Job::Edit(Box::new(|store| store.set_meta("awaits_stdin", &false)))]);
    }

    /// Refuses all later tasks, and tells the engine.
    pub fn close_input(&self) {
        self.send(vec![Job::CloseInput]);
    }

    /// Blocks, so it is for other threads than the service's.
    pub fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = oneshot::channel();
        self.send(vec![Job::Visit(Box::new(|store| drop(sender.send(store.and_then(read)))))]);
        receiver.blocking_recv()?
    }

    pub async fn close(&self) -> Result<()> {
        let (sender, receiver) = oneshot::channel();
        self.send(vec![Job::Close(sender)]);
        receiver.await?
    }
}

pub fn takes_no_more() -> Problem {
    Problem::new("the run takes no more tasks")
        .remedy("submit to one that `coaster serve` started, and that is not stopping")
}

struct StoreThread {
    store: Store,
    handle: Handle,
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
    fn run(mut self, jobs: &mpsc::Receiver<Vec<Job>>) {
        loop {
            let wait =
                self.due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            let batch = match jobs.recv_timeout(wait) {
                Ok(batch) => batch,
                Err(RecvTimeoutError::Timeout) => Vec::new(),
                Err(RecvTimeoutError::Disconnected) => return std::mem::forget(self.store),
            };
            // What is waiting already joins this commit, within bounds.
            for job in batch.into_iter().chain(jobs.try_iter().take(64).flatten()) {
                if let Job::Close(done) = job {
                    let _ = done.send(self.close());
                    return;
                }
                self.fence.pass();
                self.work(job);
            }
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
            Job::Commit { mark, is_urgent } => {
                self.mark = Some(mark);
                self.commit_within(if is_urgent { Duration::ZERO } else { GROUP_COMMIT });
            }
            Job::Load { queue, after, limit } => {
                // A task that a crash could lose must not run, since its id would go to another.
                if self.has_unsaved_tasks {
                    self.commit();
                }
                if let Some(tasks) = self.attempt(|store| store.load(queue, after, limit)) {
                    self.handle.send(Event::Loaded { queue, tasks });
                }
            }
            Job::Find(worker, ids) => {
                if let Some(tasks) = self.attempt(|store| store.find(&ids)) {
                    self.handle.send(Event::Found(worker, tasks));
                }
            }
            Job::Add(_, done) if self.is_input_closed => drop(done.send(Err(takes_no_more()))),
            Job::Add(submission, done) => {
                let mut added = Added::new();
                self.has_unsaved_tasks = true;
                let admitted = self.healthy().and_then(|store| store.admit(submission.bulk()));
                let first = admitted.and_then(|()| {
                    let first = self.attempt(|store| submission.insert(store, &mut added));
                    first.ok_or_else(|| self.failure.clone().unwrap_or_else(takes_no_more))
                });
                added
                    .into_iter()
                    .for_each(|(queue, count)| self.handle.send(Event::Added { queue, count }));
                self.commit_within(GROUP_COMMIT);
                let _ = done.send(first);
            }
            Job::Edit(edit) => {
                self.attempt(edit);
                self.commit_within(GROUP_COMMIT);
            }
            Job::CloseInput => {
                self.is_input_closed = true;
                self.handle.send(Event::InputClosed);
            }
            Job::Visit(visit) => {
                self.commit();
                visit(self.healthy().map(|store| &*store));
            }
            Job::Release(permit) => drop(permit),
            Job::Close(_) => {}
        }
    }

    fn commit_within(&mut self, delay: Duration) {
        let due = Instant::now() + delay;
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
    }

    fn commit(&mut self) {
        (self.due, self.bytes, self.has_unsaved_tasks) = (None, 0, false);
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
            self.handle.send(Event::Committed(mark));
        }
        if self.store.take_loss_of_output() {
            let log = self.store.dir().output_log();
            let warning = format!(
                "{} was cut short or removed; the output that it held is lost",
                log.display()
            );
            self.handle.input(Input::Warn(warning));
        }
    }

    /// No successor could find the pilots of a run whose record has gone, so they are not left.
    fn check_tenure(&mut self) {
        if !self.is_evicted && (self.fence.check().is_err() || self.store.is_displaced()) {
            self.is_evicted = true;
            let problem = self.failure.insert(self.fence.gone()).clone();
            self.handle.send(Event::End(Ending::Stopped(problem.clone())));
            self.handle.send(Event::StoreFailed(problem));
        }
    }

    fn close(mut self) -> Result<()> {
        let was_evicted = self.is_evicted;
        self.check_tenure();
        if self.is_evicted {
            // SQLite would remove its journal by name.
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
        self.handle.send(Event::StoreFailed(problem.clone()));
        self.failure = Some(problem);
        self.store.keep_overflow(false);
        None
    }
}
