//! A run as other commands see it: through its owner while that lives, and from disk afterwards.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use coaster_worker::access::{Owner, OwnerState, host_name};
use coaster_worker::dial::dial;
use coaster_worker::link::{self, Caller, Link};
use coaster_worker::protocol::TaskId;
use rustix::process::{Pid, test_kill_process};

use super::ownership::STALE;
use super::requests::{Answer, Query, Request, RunState};
use crate::problem::{Problem, Result};
use crate::store::{Row, RunDir, Store};
use crate::task::{Demands, NewTask, Origin};

const PAUSE: Duration = Duration::from_millis(50);
/// A core that has ended still owns its run while a slow reader takes its output.
const PRINTING_PATIENCE: Duration = Duration::from_secs(3);

pub(crate) const UNANSWERED: &str =
    "the service ended before it answered, and may have stored more";

pub struct Run {
    pub dir: RunDir,
    way: Way,
}

enum Way {
    Live(Box<Link>),
    Ended(Box<Store>),
}

impl Run {
    pub async fn open(dir: RunDir) -> Result<Run> {
        let way = Way::find(&dir).await?;
        Ok(Run { dir, way })
    }

    pub(crate) fn is_live(&self) -> bool {
        matches!(self.way, Way::Live(_))
    }

    pub async fn ask(&mut self, query: Query) -> Result<Answer> {
        self.request(Request::Query(query)).await
    }

    /// Returns how many of them were unfinished.
    pub(crate) async fn cancel_tasks(&mut self, ids: Vec<TaskId>) -> Result<usize> {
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

    /// Fails if the service could not run such tasks. Returns how many printouts precede theirs.
    pub async fn offer(&mut self, demands: Demands) -> Result<i64> {
        match self.request(Request::Offer(demands)).await? {
            Answer::Printouts(count) => Ok(count),
            _ => Err(Answer::unexpected()),
        }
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
                            .remedy("look at `coaster results` before you submit the rest again"));
                    }
                }
                (Way::Ended(store), Request::Query(query)) => return query.answer(store),
                (Way::Ended(_), Request::CancelTasks(_)) => {
                    return Ok(Answer::Unfinished(Vec::new()));
                }
                (Way::Ended(_), Request::CancelRun | Request::Stop { .. }) => {
                    return Ok(Answer::Done);
                }
                (Way::Ended(_), Request::Login(..) | Request::Offer(_) | Request::Submit(..)) => {
                    return Err(Problem::new(format!("{} is not running", self.dir)));
                }
            }
            // The run may have ended under us.
            tokio::time::sleep(PAUSE).await;
            self.way = Way::find(&self.dir).await?;
        }
        Err(Problem::new(format!("the core of {} keeps breaking the connection", self.dir)))
    }
}

impl Answer {
    pub(crate) fn unexpected() -> Problem {
        Problem::new("the run's core answered another question")
    }
}

impl Way {
    async fn find(dir: &RunDir) -> Result<Way> {
        let access = dir.access();
        let mut tries = 0;
        while let Some(owner) = living_owner(dir)? {
            match dial(&owner, &access.key()?).await {
                Ok((mut link, _)) => {
                    let _ = link::send(&mut link.writer, &Caller::Client).await;
                    return Ok(Way::Live(Box::new(link)));
                }
                // It may be just ending.
                Err(_) if tries < 2 => tries += 1,
                Err(error) => {
                    return Err(Problem::new(format!(
                        "{dir} is owned by process {} on {}: {error}",
                        owner.pid, owner.host
                    ))
                    .remedy(format!(
                        "run this command on {}; if that process is dead, wait a minute",
                        owner.host
                    )));
                }
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(Way::Ended(Box::new(Store::read(dir)?)))
    }
}

pub(crate) fn living_owner(dir: &RunDir) -> Result<Option<Owner>> {
    let access = dir.access();
    // A run that was copied without its private folder can still be read.
    if !access.0.exists() || access.newest()?.is_none() {
        return Ok(None);
    }
    let (number, owner) = access.owner()?;
    let age =
        std::fs::metadata(access.owner_path(number))?.modified()?.elapsed().unwrap_or_default();
    let is_alive = if owner.host == host_name() {
        // The port tells it from another process with a reused id, and from a zombie.
        Pid::from_raw(owner.pid as i32).is_some_and(|pid| test_kill_process(pid).is_ok())
            && std::net::TcpStream::connect(("127.0.0.1", owner.port)).is_ok()
    } else {
        age < STALE
    };
    Ok((owner.state == OwnerState::Running && is_alive).then_some(owner))
}
