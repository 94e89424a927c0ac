//! A run as other commands see it: through its owner while that lives, and from disk afterwards.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use coaster_engine::problem::{Problem, Result};
use coaster_engine::{PilotRecord, WorkerRecord};
use coaster_protocol::link::{self, Caller, Link};
use coaster_protocol::{PilotId, Stream, TaskId};

use crate::api::requests::{Answer, Query, Request, RunState};
use crate::intake::{Demands, NewTask, Origin};
use crate::net::presence::{living_owner, reach};
use crate::store::{Cursor, Overview, Page, Row, RunDir, Stint, Store};

const PAUSE: Duration = Duration::from_millis(50);
/// A core that has ended still owns its run while a slow reader takes its output.
const PRINTING_PATIENCE: Duration = Duration::from_secs(3);
const DIALS: u32 = 8;
const DIALLING_PATIENCE: Duration = Duration::from_secs(45);

pub const UNANSWERED: &str = "the service ended before it answered, and may have stored more";

pub struct Run {
    pub dir: RunDir,
    way: Way,
    waits: bool,
    /// Tells it from a later run of the same name.
    key: Option<String>,
}

enum Way {
    Live(Box<Link>),
    Ended(Box<Store>),
}

impl Run {
    pub async fn open(dir: RunDir) -> Result<Run> {
        Ok(Run {
            way: Way::find(&dir, false).await?,
            key: dir.access().pem().ok(),
            dir,
            waits: false,
        })
    }

    /// For a command that stays until tasks end. A crowded service may turn it away.
    pub async fn open_to_wait(dir: RunDir) -> Result<Run> {
        Ok(Run {
            way: Way::find(&dir, true).await?,
            key: dir.access().pem().ok(),
            dir,
            waits: true,
        })
    }

    pub async fn reconnect(&mut self, waits: bool) -> Result<()> {
        let way = Way::find(&self.dir, waits).await;
        if self.dir.access().pem().ok() != self.key {
            return Err(Problem::new(format!("{} was deleted or replaced", self.dir)));
        }
        self.way = way?;
        self.waits = waits;
        Ok(())
    }

    pub fn is_live(&self) -> bool {
        matches!(self.way, Way::Live(_))
    }

    pub async fn ask(&mut self, query: Query) -> Result<Answer> {
        self.request(Request::Query(query)).await
    }

    /// Returns how many of them were unfinished.
    pub async fn cancel_tasks(&mut self, ids: Vec<TaskId>) -> Result<usize> {
        match self.request(Request::CancelTasks(ids)).await? {
            Answer::Unfinished(tasks) => Ok(tasks.len()),
            _ => Err(Answer::unexpected()),
        }
    }

    /// Returns when the owner has cleared its pilots away.
    pub async fn cancel(&mut self) -> Result<()> {
        self.request(Request::CancelRun).await?;
        self.await_end().await
    }

    /// Returns when the run has ended, and says how.
    pub async fn stop(&mut self, drains: bool) -> Result<RunState> {
        self.request(Request::Stop { drains }).await?;
        self.await_end().await?;
        match self.ask(Query::Status).await? {
            Answer::Status(status) => Ok(status.state),
            _ => Err(Answer::unexpected()),
        }
    }

    /// Until the owner has let go, so that the run can be resumed at once.
    async fn await_end(&mut self) -> Result<()> {
        let began = Instant::now();
        let mut ended = None;
        while self.is_live()
            && ended.is_none_or(|ended: Instant| ended.elapsed() < PRINTING_PATIENCE)
        {
            tokio::time::sleep((began.elapsed() / 10).clamp(PAUSE / 5, 10 * PAUSE)).await;
            if !matches!(self.ask(Query::Status).await?, Answer::Status(status) if status.state == RunState::Running)
            {
                ended.get_or_insert_with(Instant::now);
            }
        }
        Ok(())
    }

    /// The next page of rows.
    pub async fn rows(&mut self, after: TaskId, only_failed: bool) -> Result<Vec<Row>> {
        match self.ask(Query::Rows { after, only_failed, most: usize::MAX }).await? {
            Answer::Rows(rows) => Ok(rows),
            _ => Err(Answer::unexpected()),
        }
    }

    pub async fn overview(&mut self) -> Result<Overview> {
        match self.ask(Query::Overview(None)).await? {
            Answer::Overview(overview) => Ok(overview),
            _ => Err(Answer::unexpected()),
        }
    }

    pub async fn pilots(&mut self) -> Result<Vec<PilotRecord>> {
        let mut all = Vec::<PilotRecord>::new();
        loop {
            match self.ask(Query::Pilots(all.last().map_or(PilotId(0), |last| last.id))).await? {
                Answer::Pilots(page) if page.is_empty() => return Ok(all),
                Answer::Pilots(page) => all.extend(page),
                _ => return Err(Answer::unexpected()),
            }
        }
    }

    pub async fn workers(&mut self) -> Result<Vec<WorkerRecord>> {
        let mut all = Vec::<WorkerRecord>::new();
        loop {
            match self.ask(Query::Workers(all.last().map(|last| last.id))).await? {
                Answer::Workers(page) if page.is_empty() => return Ok(all),
                Answer::Workers(page) => all.extend(page),
                _ => return Err(Answer::unexpected()),
            }
        }
    }

    pub async fn stints(&mut self, after: TaskId) -> Result<Vec<Stint>> {
        match self.ask(Query::Stints(after)).await? {
            Answer::Stints(page) => Ok(page),
            _ => Err(Answer::unexpected()),
        }
    }

    pub async fn output(&mut self, task: TaskId, stream: Stream, from: Cursor) -> Result<Page> {
        match self.ask(Query::Output { task, stream, from }).await? {
            Answer::Output(page) => Ok(page),
            _ => Err(Answer::unexpected()),
        }
    }

    pub async fn row(&mut self, task: TaskId) -> Result<Option<Row>> {
        let after = TaskId(task.0.saturating_sub(1));
        match self.ask(Query::Rows { after, only_failed: false, most: 1 }).await? {
            Answer::Rows(mut rows) => Ok(rows.pop().filter(|row| row.id == task)),
            _ => Err(Answer::unexpected()),
        }
    }

    /// Fails if the service could not run such tasks. Returns how many printouts precede theirs.
    pub async fn offer(&mut self, demands: Demands) -> Result<i64> {
        match self.request(Request::Offer(demands)).await? {
            Answer::Printouts(count) => Ok(count),
            _ => Err(Answer::unexpected()),
        }
    }

    /// Sends a batch ahead, which is stored only with the next `submit`.
    pub async fn stage(&mut self, origin: Origin, tasks: Vec<NewTask>) -> Result<()> {
        self.request(Request::Stage(origin, tasks)).await.map(drop)
    }

    /// Returns the first task's id, once they are on disk.
    pub async fn submit(&mut self, origin: Origin, tasks: Vec<NewTask>) -> Result<TaskId> {
        match self.request(Request::Submit(origin, tasks)).await? {
            Answer::Submitted(first) => Ok(first),
            _ => Err(Answer::unexpected()),
        }
    }

    /// Offers a socket for a new login to a site. Returns the ssh to run on it if one is wanted,
    /// and whether the site is connected.
    pub async fn login(
        &mut self,
        site: &str,
        socket: Option<PathBuf>,
    ) -> Result<(Option<Vec<String>>, bool)> {
        match self.request(Request::Login(site.to_owned(), socket)).await? {
            Answer::Login(argv, is_connected) => Ok((argv, is_connected)),
            _ => Err(Answer::unexpected()),
        }
    }

    async fn request(&mut self, request: Request) -> Result<Answer> {
        for _ in 0..3 {
            match (&mut self.way, &request) {
                (Way::Live(link), _) => {
                    let _ = link::send(&mut link.writer, &request).await;
                    if let Ok(Some(answer)) = link.reader.receive::<Option<Result<Answer>>>().await
                    {
                        return answer;
                    } else if matches!(request, Request::Submit(..)) {
                        return Err(Problem::new(UNANSWERED)
                            .remedy("look at `coaster results` before you submit them again"));
                    } else if matches!(request, Request::Stage(..)) {
                        return Err(Problem::new("the connection to the service broke"));
                    }
                }
                (Way::Ended(store), Request::Query(query)) => {
                    let mut answer = query.answer(store)?;
                    // A full disk takes no last word in the store.
                    if let Answer::Status(status) = &mut answer
                        && status.state == RunState::Dead
                        && let Some(reason) =
                            self.dir.access().owner().ok().and_then(|(_, owner)| owner.reason)
                    {
                        status.state = RunState::Stopped;
                        status.reason = Some(reason);
                    }
                    return Ok(answer);
                }
                (Way::Ended(_), Request::CancelTasks(_)) => {
                    return Ok(Answer::Unfinished(Vec::new()));
                }
                (Way::Ended(_), Request::CancelRun | Request::Stop { .. }) => {
                    return Ok(Answer::Done);
                }
                (
                    Way::Ended(_),
                    Request::Login(..)
                    | Request::Offer(_)
                    | Request::Stage(..)
                    | Request::Submit(..),
                ) => {
                    return Err(Problem::new(format!("{} is not running", self.dir)));
                }
            }
            // The run may have ended under us.
            tokio::time::sleep(PAUSE).await;
            self.reconnect(self.waits).await?;
        }
        Err(Problem::new(format!("the core of {} keeps breaking the connection", self.dir)))
    }
}

impl Answer {
    pub fn unexpected() -> Problem {
        Problem::new("the run's core answered another question")
    }
}

impl Way {
    async fn find(dir: &RunDir, waits: bool) -> Result<Way> {
        let access = dir.access();
        let (mut tries, began) = (0, Instant::now());
        while let Some(owner) = living_owner(dir).await? {
            match reach(&owner, &access).await {
                Ok(mut link) => {
                    let caller = if waits { Caller::Waiter } else { Caller::Client };
                    let _ = link::send(&mut link.writer, &caller).await;
                    return Ok(Way::Live(Box::new(link)));
                }
                // It may be just ending, or have a crowd at its door.
                Err(_) if tries < DIALS && began.elapsed() < DIALLING_PATIENCE => tries += 1,
                Err(error) => {
                    return Err(Problem::new(format!(
                        "{dir} is owned by process {} on {}: {error}",
                        owner.pid, owner.host
                    ))
                    .remedy(format!(
                        "it lives; run this command on {}, with the release that started it",
                        owner.host
                    )));
                }
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(50..150))).await;
        }
        Ok(Way::Ended(Box::new(Store::read(dir)?)))
    }
}
