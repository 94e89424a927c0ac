//! Requests that the engine has a part in.

use std::path::Path;

use coaster_engine::problem::{Problem, Result, unknown};
use coaster_engine::{Ending, Event, RunningTask, State};

use crate::api::requests::*;
use crate::driver::store_thread::{Job, takes_no_more};
use crate::driver::submission::Submission;
use crate::driver::{Gateway, Input, Service};
use crate::store::{Stint, Store};

impl Service {
    /// Answers at once, or returns the job by which the store will.
    pub fn serve(&mut self, request: Request, answer: Reply) -> Option<Job> {
        let reply = |answer: Reply, found| answer.send(found).ok().and(None);
        let (query, cancels) = match request {
            Request::Query(Query::Status) if self.ending.is_none() => {
                let (job_prefix, status) = (self.job_prefix.clone(), self.engine.status());
                let status =
                    RunStatus { state: RunState::Running, reason: None, job_prefix, status };
                return reply(answer, Ok(Answer::Status(status)));
            }
            // The store may have failed, and the engine knows why.
            Request::Query(Query::Status)
                if matches!(self.ending, Some(Ending::Stopped(_) | Ending::Left(_))) =>
            {
                let (state, reason) = state_after(self.ending.clone());
                let (job_prefix, status) = (self.job_prefix.clone(), self.engine.status());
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
            Request::Query(Query::Overview(_)) if self.ending.is_none() => {
                let ended = self.now().seconds();
                let stint = |RunningTask { attempt, worker, cores, started }| Stint {
                    task: attempt.task,
                    worker,
                    cores,
                    started: started.seconds(),
                    ended,
                    has_failed: false,
                };
                (Query::Overview(Some(self.engine.running_tasks().map(stint).collect())), false)
            }
            Request::Query(query) => (query, false),
            Request::CancelTasks(ids) => {
                let running = self
                    .engine
                    .running_tasks()
                    .map(|task| (task.attempt.task, task.attempt.number));
                let (attempts, cancelled) = (running.collect(), ids.clone());
                let note =
                    move |store: &mut Store| store.note_cancelled_tasks(&cancelled, &attempts);
                self.jobs.push(Job::Edit(Box::new(note)));
                (Query::Unfinished(ids), true)
            }
        };
        let (handle, running) = (self.handle.clone(), Vec::from_iter(self.engine.running_tasks()));
        Some(Job::Visit(Box::new(move |store| {
            let found = store.and_then(|store| {
                let mut answer = query.answer(store)?;
                if let Answer::Rows(rows) = &mut answer {
                    store.mark_running(rows, &running)?;
                }
                Ok(answer)
            });
            handle.input(Input::Answered { found, cancels, answer });
        })))
    }

    pub fn submit(&self, submission: Submission, answer: Reply) {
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

    pub fn complete(&mut self, mut found: Result<Answer>, cancels: bool, answer: Reply) {
        match (cancels, &mut found) {
            (true, Ok(Answer::Unfinished(tasks))) => {
                self.engine.handle(self.now(), Event::CancelTasks(tasks.clone()));
            }
            _ => {}
        }
        let _ = answer.send(found);
    }
}
