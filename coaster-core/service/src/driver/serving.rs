//! How a core answers its clients. What changes a run is answered only once the change shows, so
//! that a client always reads its own writes.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use coaster_engine::problem::Problem;
use coaster_engine::{Ending, Event};
use coaster_protocol::link::{self, Link};
use coaster_protocol::{TaskId, ToWorker, Vitals};
use rustc_hash::FxHashSet;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use super::errands::{Errand, Errands};
use super::opening::Note;
use super::store_thread::{Job, Writer, takes_no_more};
use super::submission::{Draft, Submission};
use crate::api::Run;
use crate::api::messages::{ErrorKind, Query, Reply, Request, Result, refused, unanswered};
use crate::api::reading::Reader;
use crate::intake::{Holds, NewTask, Origin};
use crate::net::fence::{Fence, Loss};
use crate::net::inbox::{Inbox, Input};
use crate::store::{RunDir, Store};

/// How long a client that is turned away may take to ask.
const TURNING_AWAY: Duration = Duration::from_secs(20);

const WORKERS_PATIENCE: Duration = Duration::from_millis(1500);

/// A core as its own process sees it, from any thread.
#[derive(Clone)]
pub struct Handle {
    pub(super) dir: RunDir,
    pub(super) inbox: Inbox,
    pub(super) writer: Writer,
    pub(super) reader: Reader,
    pub(super) fence: Fence,
}

impl Handle {
    /// For queries.
    pub fn run(&self) -> Run {
        Run::here(self.dir.clone(), self.reader.clone())
    }

    pub async fn end(&self, ending: Ending) {
        self.inbox.tell(Event::End(ending)).await;
    }

    /// Running tasks finish, and no more start.
    pub async fn drain(&self, reason: Problem) {
        self.inbox.tell(Event::Drain(reason)).await;
    }

    pub async fn warn(&self, text: String) {
        self.inbox.send(Input::Warn(text)).await;
    }

    /// Without waiting for the disk.
    pub async fn add(&self, origin: Arc<Origin>, tasks: Vec<NewTask>) -> Result<TaskId> {
        self.writer.add(Draft::default().finish(origin, tasks).map_err(refused)?).await
    }

    /// The same for all of `batches` or none, so that any may name another. They are read on
    /// another thread.
    pub async fn add_whole(
        &self,
        origin: Arc<Origin>,
        mut batches: impl Iterator<Item = coaster_engine::problem::Result<Vec<NewTask>>>
        + Send
        + 'static,
    ) -> Result<TaskId> {
        let (dir, (reply, replied)) = (self.dir.clone(), oneshot::channel());
        let gather = move || {
            let draft = batches
                .try_fold(Draft::default(), |draft, tasks| draft.add(&origin, &tasks?, dir.path()));
            let _ = reply.send(draft.and_then(|draft| draft.finish(origin, Vec::new())));
        };
        std::thread::Builder::new()
            .name("stdin".to_owned())
            .spawn(gather)
            .map_err(Problem::from)?;
        self.writer.add(replied.await.map_err(Problem::from)?.map_err(refused)?).await
    }

    /// Returns once that shows.
    pub async fn release(&self, ids: Vec<TaskId>, holds: Holds) -> Result<()> {
        self.writer.send(Job::Edit(Box::new(move |store| store.lift_holds(&ids, holds)))).await;
        self.settle().await
    }

    /// Cancels held tasks, each for its reason.
    pub async fn give_up(&self, tasks: Vec<(TaskId, String)>) -> Result<()> {
        self.writer.send(Job::Edit(Box::new(move |store| store.give_up_held(&tasks)))).await;
        self.settle().await
    }

    pub async fn note_end_of_stdin(&self) {
        let note = |store: &mut Store| store.set_meta(Note::AwaitsStdin.key(), &false);
        self.writer.send(Job::Edit(Box::new(note))).await;
    }

    /// Refuses all later tasks, and tells the engine.
    pub async fn close_input(&self) {
        self.writer.send(Job::CloseInput).await;
    }

    /// Nobody will print the output beyond what is kept.
    pub async fn drop_overflow(&self) {
        let drop_it = |store: &Store| {
            store.keep_overflow(false);
            Ok(())
        };
        let _ = self.writer.visit(drop_it).await;
    }

    /// Whether the run's directory was deleted or moved. It blocks.
    pub fn has_lost_directory(&self) -> bool {
        self.fence.loss() == Some(Loss::Gone)
    }

    pub(super) async fn check_running(&self) -> Result<()> {
        match self.inbox.look(|engine| engine.is_running()).await {
            Some(true) => Ok(()),
            _ => Err(ErrorKind::NotRunning.of(takes_no_more())),
        }
    }

    pub(super) async fn settle(&self) -> Result<()> {
        Ok(self.inbox.settle().await.ok_or_else(unanswered)??)
    }

    async fn submit(&self, submission: Submission) -> Result<Reply> {
        self.check_running().await?;
        let first = self.writer.add(submission).await?;
        self.settle().await.map(|()| Reply::Submitted(first))
    }

    async fn notify(&self, ids: Vec<TaskId>, notice: BString) -> Result<()> {
        let ids = FxHashSet::from_iter(ids);
        let running = self.inbox.look(move |engine| {
            Vec::from_iter(engine.running_tasks().filter(|it| ids.contains(&it.attempt.task)))
        });
        for task in running.await.ok_or_else(unanswered)? {
            let message = ToWorker::Notify(task.attempt.task, notice.clone());
            self.inbox.send(Input::Send(task.worker, message)).await;
        }
        Ok(())
    }

    async fn vitals(&self, ids: Vec<TaskId>) -> Vec<Vitals> {
        let (ids, snapshot) = (FxHashSet::from_iter(ids), self.reader.snapshots.borrow().clone());
        let mut tasks =
            Vec::from_iter(snapshot.running.iter().filter(|it| ids.contains(&it.attempt.task)));
        let (mut answers, mut all) = (Vec::new(), Vec::new());
        tasks.sort_by_key(|task| task.worker);
        for together in tasks.chunk_by(|a, b| a.worker == b.worker) {
            let (ids, (asker, answer)) =
                (together.iter().map(|it| it.attempt.task), oneshot::channel());
            self.inbox.send(Input::Examine(together[0].worker, ids.collect(), asker)).await;
            answers.push(answer);
        }
        let deadline = Instant::now() + WORKERS_PATIENCE;
        for answer in answers {
            all.extend(timeout_at(deadline, answer).await.into_iter().flatten().flatten());
        }
        all
    }

    async fn cancel_tasks(&self, ids: Vec<TaskId>) -> Result<usize> {
        let ids = self.writer.visit(move |store| {
            ids.iter().try_for_each(|&id| store.check_id(id)).map_err(refused)?;
            Ok(store.unfinished(&ids)?)
        });
        let ids = ids.await?;
        let running = self.inbox.look(|engine| {
            engine.running_tasks().map(|task| (task.attempt.task, task.attempt.number)).collect()
        });
        let (attempts, cancelled) = (running.await.ok_or_else(unanswered)?, ids.clone());
        let note = move |store: &mut Store| store.note_cancelled_tasks(&cancelled, &attempts);
        self.writer.send(Job::Edit(Box::new(note))).await;
        let count = ids.len();
        let tickets = self.writer.visit(move |store| {
            let tickets =
                store.unfinished(&ids)?.into_iter().filter_map(|id| store.ticket(id).transpose());
            Ok(tickets.collect::<std::result::Result<_, _>>()?)
        });
        let tickets = tickets.await?;
        self.inbox.tell(Event::CancelTasks(tickets)).await;
        // The cancellation is on disk, whatever becomes of this core.
        let _ = self.settle().await;
        Ok(count)
    }
}

pub(super) struct Server {
    pub(super) handle: Handle,
    pub(super) errands: Errands,
}

impl Server {
    /// With a `refusal`, that is the answer to the first request, and the last.
    pub(super) async fn serve(
        self: Arc<Self>,
        mut link: Link,
        refusal: Option<Problem>,
    ) -> io::Result<()> {
        if let Some(problem) = refusal {
            tokio::time::timeout(TURNING_AWAY, link.reader.receive::<Request>()).await??;
            return link::send(&mut link.writer, &Result::<Reply>::Err(refused(problem))).await;
        }
        let mut draft = Draft::default();
        loop {
            let (request, mut frame) = (link.reader.receive().await?, Vec::new());
            let reply = self.answer(request, &mut draft).await;
            if reply.as_ref().is_err_and(|error| error.kind == ErrorKind::Unanswered) {
                // The link breaks when the process ends, and then the client can read the disk.
                std::future::pending::<()>().await;
            }
            link::encode(&reply, &mut frame);
            if frame.len() > link::MAX_FRAME {
                let problem = Problem::new("the answer is too long to send")
                    .remedy("ask for less, or once the run has ended");
                frame.clear();
                link::encode(&Result::<Reply>::Err(refused(problem)), &mut frame);
            }
            link::write(&mut link.writer, &frame).await?;
        }
    }

    async fn answer(&self, request: Request, draft: &mut Draft) -> Result<Reply> {
        let core = &self.handle;
        match request {
            Request::Query(query) => core.reader.answer(query).await,
            Request::CancelTasks(ids) => core.cancel_tasks(ids).await.map(Reply::Cancelled),
            Request::Settle => core.settle().await.map(Reply::Done),
            Request::CancelRun => {
                core.end(Ending::Cancelled).await;
                core.writer.send(Job::Edit(Box::new(Store::note_cancelled_run))).await;
                core.settle().await.map(Reply::Done)
            }
            Request::Stop { drains } => {
                if drains {
                    core.inbox.tell(Event::Drain(Problem::new("it was told to drain"))).await;
                }
                let note = |store: &mut Store| store.set_meta(Note::IsStopping.key(), &true);
                core.writer.send(Job::Edit(Box::new(note))).await;
                core.close_input().await;
                Ok(Reply::Done(()))
            }
            Request::Propose(demands) => {
                let verdict = core.inbox.look(move |engine| match engine.is_running() {
                    true => demands.check(|wanted| engine.misfit(wanted)).map_err(refused),
                    false => Err(ErrorKind::NotRunning.of(takes_no_more())),
                });
                verdict.await.ok_or_else(unanswered)??;
                core.reader.answer(Query::Printouts).await
            }
            Request::Stage(origin, tasks) => {
                let (earlier, dir) = (std::mem::take(draft), core.dir.clone());
                let longer = spawn_blocking(move || earlier.add(&origin, &tasks, dir.path()));
                *draft = longer.await.map_err(Problem::from)?.map_err(refused)?;
                Ok(Reply::Done(()))
            }
            Request::Submit(origin, tasks) => {
                let submission =
                    std::mem::take(draft).finish(origin.into(), tasks).map_err(refused)?;
                core.submit(submission).await
            }
            Request::SubmitBundle(origin, bundle) => {
                core.submit(Submission::of_bundle(origin, bundle).map_err(refused)?).await
            }
            Request::Release(ids, holds) => core.release(ids, holds).await.map(Reply::Done),
            Request::Notify(ids, notice) => core.notify(ids, notice).await.map(Reply::Done),
            Request::Capacities => {
                let all = core.inbox.look(|engine| engine.capacities().cloned().collect());
                all.await.map(Reply::Capacities).ok_or_else(unanswered)
            }
            Request::Rerun { failures, tasks } => {
                let check = move |store: &Store| {
                    tasks.iter().try_for_each(|&id| store.check_id(id)).map_err(refused)?;
                    Ok(tasks)
                };
                let tasks = core.writer.visit(check).await?;
                core.check_running().await?;
                let count = core.writer.rerun(failures, tasks).await?;
                core.settle().await.map(|()| Reply::Requeued(count))
            }
            Request::Login(site, socket) => self.errands.run(Errand::Login(site, socket)).await,
            Request::Reconfigure(site, keys) => {
                self.errands.run(Errand::Reconfigure(site, keys)).await
            }
            Request::Activity(most) => self.errands.run(Errand::Activity(most)).await,
            Request::Vitals(tasks) => Ok(Reply::Vitals(core.vitals(tasks).await)),
        }
    }
}
