//! What clients ask of a run, and what they hear back.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use bstr::BString;
use coaster_engine::problem::Problem;
use coaster_engine::site::SiteCapacity;
use coaster_engine::{Activity, PilotRecord, Status, Tally, WorkerRecord};
use coaster_protocol::{AttemptId, PilotId, Stream, TaskId, Vitals, WorkerId};
use serde::{Deserialize, Serialize};

use crate::intake::{Demands, Holds, NewBundle, NewTask, Origin};
use crate::store::{
    Account, Bundles, Cause, Cursor, Details, Glimpse, Overview, Page, Roster, Row, Selection,
    Stint, Wanted, Warnings,
};

/// A question that changes nothing, and that is answered whether the run is alive or not.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Query {
    Status,
    Rows { after: TaskId, only_failed: bool, most: usize },
    EarlierAttempts { after: AttemptId, last: TaskId },
    ParamNames { after: TaskId, last: TaskId },
    EndedAmong(Vec<RangeInclusive<u32>>),
    Outputs { wanted: Vec<Wanted>, stream: Stream, from: Cursor },
    Printable(Selection, Cursor),
    Finished(Selection, u32),
    Printouts,
    Warnings(Selection),
    Overview,
    Sites,
    Pilots(PilotId),
    Workers(Option<WorkerId>),
    Stints { after: TaskId, tasks: u32 },
    Roster(Bundles, TaskId),
    Account,
    Causes(Vec<RangeInclusive<u32>>),
    Glimpses(Vec<TaskId>, usize),
    Slowest(u32),
    Details(TaskId),
    JobIds(Vec<PilotId>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Query(Query),
    CancelTasks(Vec<TaskId>),
    CancelRun,
    Settle,
    Stop {
        drains: bool,
    },
    /// Asks whether such tasks would be taken.
    Propose(Demands),
    /// A batch that is kept aside until this connection's next `Submit`.
    Stage(Origin, Vec<NewTask>),
    Submit(Origin, Vec<NewTask>),
    SubmitBundle(Origin, Box<NewBundle>),
    Release(Vec<TaskId>, Holds),
    /// For the shepherds of those that run.
    Notify(Vec<TaskId>, BString),
    Capacities,
    /// Queues the failed tasks again if so wanted, and these however they ended.
    Rerun {
        failures: bool,
        tasks: Vec<TaskId>,
    },
    Login(String, Option<PathBuf>),
    /// Up to so many of each kind of thing.
    Activity(usize),
    Vitals(Vec<TaskId>),
    /// Gives a site further `KEY=VALUE`s.
    Reconfigure(String, Vec<String>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Status(RunStatus),
    Rows(Vec<Row>),
    ParamNames((Option<TaskId>, Vec<String>)),
    Ended(Vec<(Row, i64)>),
    Output(Page),
    Finished((u32, Tally)),
    Printouts(i64),
    Warnings(Box<Warnings>),
    Overview(Overview),
    /// As JSON, since their keys have no fixed types.
    Sites(String),
    Pilots(Vec<PilotRecord>),
    Workers(Vec<WorkerRecord>),
    Stints(Vec<Stint>),
    Roster(Roster),
    Capacities(Vec<SiteCapacity>),
    Cancelled(usize),
    Submitted(TaskId),
    Requeued(u64),
    Login((Option<Vec<String>>, bool)),
    Account(Account),
    Causes(Vec<Cause>),
    Glimpses(Vec<Glimpse>),
    Ids(Vec<TaskId>),
    Details(Box<Details>),
    JobIds(Vec<Option<String>>),
    Activity(Activity),
    Vitals(Vec<Vitals>),
    Remarks(Vec<String>),
    Done(()),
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// The request cannot be met, and nothing was changed.
    Refused,
    /// It needs a core, and the run has none, or one that is ending.
    NotRunning,
    /// The core went before it answered, and may have carried the request out.
    Unanswered,
    /// The run's files or the link to its core failed.
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    pub problem: Problem,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl ErrorKind {
    pub(crate) fn of(self, problem: Problem) -> Error {
        Error { kind: self, problem }
    }
}

pub(crate) fn refused(problem: Problem) -> Error {
    ErrorKind::Refused.of(problem)
}

pub(crate) fn unanswered() -> Error {
    let problem = Problem::new("the service ended before it answered, and may have stored more");
    ErrorKind::Unanswered
        .of(problem.remedy("look at the run's results before you submit them again"))
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Error {
        ErrorKind::Failed.of(problem)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Problem {
        error.problem
    }
}
