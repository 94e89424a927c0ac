//! What commands may ask of a run, and how its owner answers.

use std::io;
use std::path::{Path, PathBuf};

use coaster_worker::link::{self, Link};
use coaster_worker::protocol::{Stream, TaskId};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::storage::{Job, takes_no_more};
use super::submission::{Draft, Submission};
use super::{Gateway, Handle, Input, Service};
use crate::engine::{Ending, Event, RunningTask, SiteStatus, State, Status, Tally};
use crate::problem::{Problem, Result, unknown};
use crate::store::{Cursor, Page, Row, Selection, Stint, Store, Warnings};
use crate::task::{Demands, NewTask, Origin, ShapeId};

/// A question that the store answers, whether the run is alive or not.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Query {
    Status,
    Rows {
        after: TaskId,
        only_failed: bool,
        most: usize,
    },
    Output {
        task: TaskId,
        stream: Stream,
        from: Cursor,
    },
    Unfinished(Vec<TaskId>),
    Printable(Selection, Cursor),
    Finished(Selection, u32),
    Printouts,
    Warnings(Selection),
    /// A live run's owner fills in the running tasks.
    Report(Option<Vec<Stint>>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Request {
    Query(Query),
    CancelTasks(Vec<TaskId>),
    CancelRun,
    Stop {
        drains: bool,
    },
    /// Asks whether such tasks would be taken.
    Offer(Demands),
    /// A batch that is kept aside until this connection's next `Submit`.
    Stage(Origin, Vec<NewTask>),
    Submit(Origin, Vec<NewTask>),
    Login(String, Option<PathBuf>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Status(RunStatus),
    Rows(Vec<Row>),
    Output(Page),
    Unfinished(Vec<(TaskId, ShapeId)>),
    Login(Option<Vec<String>>, bool),
    Finished(u32, Tally),
    Printouts(i64),
    Warnings(Box<Warnings>),
    Report(String),
    Submitted(TaskId),
    Done,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunStatus {
    pub state: RunState,
    /// Why it stopped.
    pub reason: Option<String>,
    pub job_prefix: String,
    pub status: Status,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RunState {
    Running,
    Finished,
    Stopped,
    Interrupted,
    Cancelled,
    /// Its core died without a word.
    Dead,
}

pub(super) type Reply = oneshot::Sender<Result<Answer>>;

impl Query {
    pub(super) fn answer(&self, store: &Store) -> Result<Answer> {
        Ok(match *self {
            Query::Status => Answer::Status(stored_status(store)?),
            Query::Rows { after, only_failed, most } => {
                Answer::Rows(store.rows(after, only_failed, most)?)
            }
            Query::Printable(ref selection, from) => {
                Answer::Output(store.printable(selection, from)?)
            }
            Query::Finished(ref selection, after) => {
                let (last, tally) = store.finished(selection, after)?;
                Answer::Finished(last, tally)
            }
            Query::Report(ref running) => {
                Answer::Report(crate::report::run_page(store, running.clone())?)
            }
            Query::Warnings(ref selection) => {
                Answer::Warnings(Box::new(store.warnings(&selection.ids)?))
            }
            Query::Printouts => Answer::Printouts(store.printouts()),
            Query::Output { task, stream, from } => {
                Answer::Output(store.output(task, stream, from)?)
            }
            Query::Unfinished(ref ids) => Answer::Unfinished(store.unfinished(ids)?),
        })
    }
}

fn state_after(ending: Option<Ending>) -> (RunState, Option<String>) {
    match ending {
        None => (RunState::Dead, None),
        Some(Ending::Complete) => (RunState::Finished, None),
        Some(Ending::Stopped(problem) | Ending::Left(problem)) => {
            (RunState::Stopped, Some(problem.one_line()))
        }
        Some(Ending::Interrupted) => (RunState::Interrupted, None),
        Some(Ending::Cancelled) => (RunState::Cancelled, None),
    }
}

fn stored_status(store: &Store) -> Result<RunStatus> {
    let (state, reason) = state_after(store.ending()?);
    let pilots = store.pilots()?;
    let sites = store.run()?.sites.into_iter().map(|site| {
        let mut status = SiteStatus::default();
        for pilot in pilots.iter().filter(|pilot| pilot.site == site.name && pilot.job.is_some()) {
            let counts = &mut status.pilots;
            *match (pilot.started, pilot.ended) {
                (_, Some(_)) => &mut counts.ended,
                (Some(_), None) => &mut counts.running,
                (None, None) => &mut counts.queued,
            } += 1;
        }
        SiteStatus { name: site.name, ..status }
    });
    Ok(RunStatus {
        state,
        reason,
        job_prefix: store.run()?.job_prefix,
        status: Status { tasks: store.tally()?, sites: sites.collect() },
    })
}

/// `folder` is the run's.
pub(super) async fn serve_client(
    mut link: Link,
    handle: Handle,
    folder: PathBuf,
) -> io::Result<()> {
    let mut draft = Draft::default();
    loop {
        let (sender, receiver) = oneshot::channel();
        match link.reader.receive().await? {
            Request::Stage(origin, tasks) => {
                let (earlier, folder) = (std::mem::take(&mut draft), folder.clone());
                let added = spawn_blocking(move || earlier.add(&origin, &tasks, &folder)).await?;
                let _ = sender.send(added.map(|longer| draft = longer).map(|()| Answer::Done));
            }
            Request::Submit(origin, tasks) => {
                match std::mem::take(&mut draft).finish(origin.into(), tasks) {
                    Ok(submission) => handle.input(Input::Submit(submission, sender)),
                    Err(refusal) => drop(sender.send(Err(refusal))),
                }
            }
            request => handle.input(Input::Request(request, sender)),
        }
        send_answer(&mut link, receiver.await.ok()).await?;
    }
}

async fn send_answer(link: &mut Link, answer: Option<Result<Answer>>) -> io::Result<()> {
    let mut frame = Vec::new();
    link::encode(&answer, &mut frame);
    if frame.len() > link::MAX_FRAME {
        let problem = Problem::new("the answer is too long to send")
            .remedy("ask for less, or once the run has ended");
        return link::send(&mut link.writer, &Some(Err::<Answer, _>(problem))).await;
    }
    link::write(&mut link.writer, &frame).await
}

/// Answers a client's first request with why it cannot stay.
pub(super) async fn turn_away(mut link: Link, problem: Problem) -> io::Result<()> {
    link.reader.receive::<Request>().await?;
    send_answer(&mut link, Some(Err(problem))).await
}

impl Service {
    /// Answers at once, or returns the job by which the store will.
    pub(super) fn serve(&mut self, request: Request, answer: Reply) -> Option<Job> {
        let reply = |answer: Reply, found| answer.send(found).ok().and(None);
        let (query, cancels) = match request {
            Request::Query(Query::Status) if self.ending.is_none() => {
                let (job_prefix, status) =
                    (self.engine.job_prefix().to_owned(), self.engine.status());
                let status =
                    RunStatus { state: RunState::Running, reason: None, job_prefix, status };
                return reply(answer, Ok(Answer::Status(status)));
            }
            // The store may have failed, and the engine knows why.
            Request::Query(Query::Status)
                if matches!(self.ending, Some(Ending::Stopped(_) | Ending::Left(_))) =>
            {
                let (state, reason) = state_after(self.ending.clone());
                let (job_prefix, status) =
                    (self.engine.job_prefix().to_owned(), self.engine.status());
                return reply(
                    answer,
                    Ok(Answer::Status(RunStatus { state, reason, job_prefix, status })),
                );
            }
            Request::CancelRun => {
                self.engine.handle(self.now(), Event::End(Ending::Cancelled));
                self.jobs.push(Job::Edit(Box::new(Store::note_cancelled_run)));
                let stored = |store: Result<&Store>| drop(answer.send(store.map(|_| Answer::Done)));
                return Some(Job::Visit(Box::new(stored)));
            }
            Request::Stop { drains } => {
                self.storage.close_input();
                if drains {
                    self.engine
                        .handle(self.now(), Event::Drain(Problem::new("it was told to drain")));
                }
                return reply(answer, Ok(Answer::Done));
            }
            Request::Login(site, socket) => {
                return reply(answer, self.login(&site, socket.as_deref()));
            }
            Request::Offer(_) if !self.engine.is_running() => {
                return reply(answer, Err(takes_no_more()));
            }
            Request::Offer(demands) => match demands.check(|wants| self.engine.misfit(wants)) {
                Ok(()) => (Query::Printouts, false),
                Err(misfit) => return reply(answer, Err(misfit)),
            },
            // Each connection gathers these for itself.
            Request::Stage(..) | Request::Submit(..) => return None,
            Request::Query(Query::Report(_)) if self.ending.is_none() => {
                let ended = self.now().seconds();
                let stint = |RunningTask { worker, cores, started, .. }| Stint {
                    worker,
                    cores,
                    started,
                    ended,
                    has_failed: false,
                };
                (Query::Report(Some(self.engine.running_tasks().map(stint).collect())), false)
            }
            Request::Query(query) => (query, false),
            Request::CancelTasks(ids) => {
                let running = self.engine.running_tasks().map(|task| (task.id, task.attempts));
                let (attempts, cancelled) = (running.collect(), ids.clone());
                let note =
                    move |store: &mut Store| store.note_cancelled_tasks(&cancelled, &attempts);
                self.jobs.push(Job::Edit(Box::new(note)));
                (Query::Unfinished(ids), true)
            }
        };
        let handle = self.handle.clone();
        Some(Job::Visit(Box::new(move |store| {
            let found = store.and_then(|store| query.answer(store));
            handle.input(Input::Answered { found, cancels, answer });
        })))
    }

    pub(super) fn submit(&self, submission: Submission, answer: Reply) {
        if !self.engine.is_running() {
            return drop(answer.send(Err(takes_no_more())));
        }
        let storage = self.storage.clone();
        let stored = async move {
            let first = storage.submit(submission).await?;
            storage.sync().await.map(|()| Answer::Submitted(first))
        };
        tokio::task::spawn_local(async move { answer.send(stored.await).is_ok() });
    }

    fn login(&self, name: &str, socket: Option<&Path>) -> Result<Answer> {
        let remotes = self.gateways.iter().filter_map(|gateway| match gateway {
            Gateway::Far(remote) => Some(remote),
            Gateway::Near(_) => None,
        });
        let remote = remotes.clone().find(|remote| remote.name().eq_ignore_ascii_case(name));
        let remote = remote
            .ok_or_else(|| unknown("remote site", name, remotes.map(|remote| remote.name())))?;
        let argv = socket
            .filter(|_| !remote.is_connected())
            .map(|socket| remote.accept_login(socket))
            .transpose()?;
        Ok(Answer::Login(argv, remote.is_connected()))
    }

    pub(super) fn complete(&mut self, mut found: Result<Answer>, cancels: bool, answer: Reply) {
        match (cancels, &mut found) {
            (true, Ok(Answer::Unfinished(tasks))) => {
                self.engine.handle(self.now(), Event::CancelTasks(tasks.clone()));
            }
            (_, Ok(Answer::Rows(rows))) => {
                for task in self.engine.running_tasks() {
                    if let Ok(place) = rows.binary_search_by_key(&task.id, |row| row.id)
                        && rows[place].state == State::Queued
                    {
                        rows[place].mark_running(task);
                    }
                }
            }
            _ => {}
        }
        let _ = answer.send(found);
    }
}
