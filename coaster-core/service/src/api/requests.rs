//! What commands may ask of a run, and how its owner answers.

use std::io;
use std::path::PathBuf;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::task::Ticket;
use coaster_engine::{Ending, PilotRecord, SiteStatus, Status, Tally, WorkerRecord};
use coaster_protocol::link::{self, Link};
use coaster_protocol::{PilotId, Stream, TaskId, WorkerId};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use crate::driver::submission::Draft;
use crate::driver::{Handle, Input};
use crate::intake::{Demands, NewTask, Origin};
use crate::store::{Cursor, Overview, Page, Row, Selection, Stint, Store, Warnings};

const PAGE_ROWS: u32 = 10_000;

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
    Overview(Option<Vec<Stint>>),
    Pilots(PilotId),
    Workers(Option<WorkerId>),
    Stints(TaskId),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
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
    Unfinished(Vec<Ticket>),
    Login(Option<Vec<String>>, bool),
    Finished(u32, Tally),
    Printouts(i64),
    Warnings(Box<Warnings>),
    Overview(Overview),
    Pilots(Vec<PilotRecord>),
    Workers(Vec<WorkerRecord>),
    Stints(Vec<Stint>),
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

pub(crate) type Reply = oneshot::Sender<Result<Answer>>;

impl Query {
    pub fn answer(&self, store: &Store) -> Result<Answer> {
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
            Query::Overview(ref running) => Answer::Overview(store.overview(running.clone())?),
            Query::Pilots(after) => Answer::Pilots(store.pilots_after(after, PAGE_ROWS)?),
            Query::Workers(after) => Answer::Workers(store.workers_after(after, PAGE_ROWS)?),
            Query::Stints(after) => Answer::Stints(store.stints_after(after, PAGE_ROWS)?),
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

pub fn state_after(ending: Option<Ending>) -> (RunState, Option<String>) {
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
pub async fn serve_client(mut link: Link, handle: Handle, folder: PathBuf) -> io::Result<()> {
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
pub async fn turn_away(mut link: Link, problem: Problem) -> io::Result<()> {
    link.reader.receive::<Request>().await?;
    send_answer(&mut link, Some(Err(problem))).await
}
