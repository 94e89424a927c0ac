//! What commands may ask of a run, and how its owner answers.

use std::path::{Path, PathBuf};

use coaster_worker::link::{self, Link};
use coaster_worker::protocol::{Stream, TaskId};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::storage::Job;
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

fn stored_status(store: &Store) -> Result<RunStatus> {
    let (state, reason) = match store.ending()? {
        None => (RunState::Dead, None),
        Some(Ending::Complete) => (RunState::Finished, None),
        Some(Ending::Stopped(problem) | Ending::Left(problem)) => {
            (RunState::Stopped, Some(problem.one_line()))
        }
        Some(Ending::Interrupted) => (RunState::Interrupted, None),
        Some(Ending::Cancelled) => (RunState::Cancelled, None),
    };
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

pub(super) async fn serve_client(mut link: Link, handle: Handle) -> std::io::Result<()> {
    loop {
        let (sender, receiver) = oneshot::channel();
        handle.input(Input::Request(link.reader.receive().await?, sender));
        link::send(&mut link.writer, &receiver.await.ok()).await?;
    }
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
            Request::CancelRun => {
                self.engine.handle(self.now(), Event::End(Ending::Cancelled));
                return reply(answer, Ok(Answer::Done));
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
            Request::Offer(_) | Request::Submit(..) if !self.engine.is_running() => {
                return reply(answer, Err(super::storage::takes_no_more()));
            }
            Request::Offer(demands) => match demands.check(|wants| self.engine.misfit(wants)) {
                Ok(()) => (Query::Printouts, false),
                Err(misfit) => return reply(answer, Err(misfit)),
            },
            Request::Submit(origin, tasks) => {
                let storage = self.storage.clone();
                let stored = async move {
                    let first = storage.add(origin.into(), tasks).await?;
                    storage.sync().await.map(|()| Answer::Submitted(first))
                };
                tokio::task::spawn_local(async move { reply(answer, stored.await) });
                return None;
            }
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
            Request::CancelTasks(ids) => (Query::Unfinished(ids), true),
        };
        let handle = self.handle.clone();
        Some(Job::Visit(Box::new(move |store| {
            let found = store.and_then(|store| query.answer(store));
            handle.input(Input::Answered { found, cancels, answer });
        })))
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
            (true, Ok(Answer::Unfinished(_))) if self.ending.is_some() => {
                found = Err(Problem::new("the run has just ended"));
            }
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
