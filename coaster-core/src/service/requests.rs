//! What commands may ask of a run, and how its owner answers.

use std::path::{Path, PathBuf};

use coaster_worker::link::{self, Link};
use coaster_worker::protocol::{Stream, TaskId};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::storage::Job;
use super::{Gateway, Handle, Input, Service};
use crate::engine::{Ending, Event, SiteStatus, State, Status};
use crate::problem::{Problem, Result, unknown};
use crate::store::{Cursor, Page, Row, Store};
use crate::task::ShapeId;

/// A question that the store answers, whether the run is alive or not.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Query {
    Status,
    Rows { after: TaskId, only_failed: bool },
    Output { task: TaskId, stream: Stream, from: Cursor },
    Unfinished(Vec<TaskId>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Request {
    Query(Query),
    CancelTasks(Vec<TaskId>),
    CancelRun,
    Login(String, Option<PathBuf>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Status(RunStatus),
    Rows(Vec<Row>),
    Output(Page),
    Unfinished(Vec<(TaskId, ShapeId)>),
    Login(Option<Vec<String>>, bool),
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

impl Query {
    pub(super) fn answer(&self, store: &Store) -> Result<Answer> {
        Ok(match *self {
            Query::Status => Answer::Status(stored_status(store)?),
            Query::Rows { after, only_failed } => Answer::Rows(store.rows(after, only_failed)?),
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
        Some(Ending::Stopped(problem)) => (RunState::Stopped, Some(problem.one_line())),
        Some(Ending::Interrupted) => (RunState::Interrupted, None),
        Some(Ending::Cancelled) => (RunState::Cancelled, None),
    };
    let sites = store
        .run()?
        .sites
        .into_iter()
        .map(|site| SiteStatus { name: site.name, ..SiteStatus::default() });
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
    pub(super) fn serve(
        &mut self,
        request: Request,
        answer: oneshot::Sender<Result<Answer>>,
    ) -> Option<Job> {
        let query = match &request {
            Request::Query(Query::Status) if self.ending.is_none() => {
                let status = RunStatus {
                    state: RunState::Running,
                    reason: None,
                    job_prefix: self.engine.job_prefix().to_owned(),
                    status: self.engine.status(),
                };
                let _ = answer.send(Ok(Answer::Status(status)));
                return None;
            }
            Request::CancelRun => {
                self.engine.handle(self.now(), Event::End(Ending::Cancelled));
                let _ = answer.send(Ok(Answer::Done));
                return None;
            }
            Request::Login(site, socket) => {
                let _ = answer.send(self.login(site, socket.as_deref()));
                return None;
            }
            Request::Query(query) => query.clone(),
            Request::CancelTasks(ids) => Query::Unfinished(ids.clone()),
        };
        let handle = self.handle.clone();
        Some(Job::Visit(Box::new(move |store| {
            handle.input(Input::Answered(
                request,
                store.and_then(|store| query.answer(store)),
                answer,
            ));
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

    pub(super) fn complete(
        &mut self,
        request: &Request,
        mut found: Result<Answer>,
        answer: oneshot::Sender<Result<Answer>>,
    ) {
        match (request, &mut found) {
            (Request::CancelTasks(_), Ok(Answer::Unfinished(_))) if self.ending.is_some() => {
                found = Err(Problem::new("the run has just ended"));
            }
            (Request::CancelTasks(_), Ok(Answer::Unfinished(tasks))) => {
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
