//! A run as its clients see it: through its owner while that lives, and from disk afterwards.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bstr::BString;
use coaster_engine::problem::{self, Problem};
use coaster_engine::site::SiteCapacity;
use coaster_engine::{Activity, PilotRecord, Tally, WorkerRecord};
use coaster_protocol::access::OwnerState;
use coaster_protocol::link::{self, Caller, Link};
use coaster_protocol::{AttemptId, PilotId, Stream, TaskId, Vitals};

use super::messages::{ErrorKind, Query, Reply, Request, Result, RunState, RunStatus, unanswered};
use super::reading::Reader;
use crate::config::Settings;
use crate::intake::{Demands, Holds, NewBundle, NewTask, Origin};
use crate::net::presence::{Sighting, Vacancy, living_owner, reach, sight};
use crate::store::{
    Account, Bundles, Cause, Cursor, Details, Glimpse, Overview, Page, Roster, Row, RunDir,
    Selection, Stint, Store, Wanted, Warnings,
};

const PAUSE: Duration = Duration::from_millis(50);
/// A core that has ended still owns its run while a slow reader takes its output.
const PRINTING_PATIENCE: Duration = Duration::from_secs(3);
const DIALS: u32 = 8;
const DIALLING_PATIENCE: Duration = Duration::from_secs(45);

pub struct Run {
    pub dir: RunDir,
    way: Way,
    waits: bool,
    /// Tells it from a later run of the same name. A copy may lack one until it is resumed.
    key: Option<String>,
}

enum Way {
    Live(Box<Link>),
    /// Its core is in this process.
    Here(Reader),
    /// The files are read without a lock, so they can be trusted only while the vacancy lasts.
    Ended(Box<Store>, Vacancy),
}

/// Makes a request, and takes the value out of the one kind of reply that it has.
macro_rules! ask {
    ($run:expr, $request:expr => $reply:ident) => {
        match $run.request($request.into()).await? {
            Reply::$reply(value) => Ok(value),
            _ => Result::Err(Problem::new("the run's core answered another question").into()),
        }
    };
}

impl From<Query> for Request {
    fn from(query: Query) -> Request {
        Request::Query(query)
    }
}

pub async fn is_live(dir: &RunDir) -> bool {
    matches!(living_owner(dir).await, Ok(Some(_)))
}

/// How many pilots were left by a core that did not end its run. Absent unless `dir` is such a run.
pub async fn abandoned_pilots(dir: &RunDir) -> Option<u64> {
    let (_, owner) = dir.access().owner().ok()?;
    if owner.state == OwnerState::Ended || living_owner(dir).await.ok()?.is_some() {
        return None;
    }
    let pilots = Store::read(dir).ok()?.pilots().ok()?;
    Some(pilots.iter().filter(|pilot| pilot.ended.is_none()).count() as u64)
}

impl Run {
    pub async fn open(dir: RunDir) -> Result<Run> {
        Run::open_as(dir, false).await
    }

    /// A crowded service may turn away a client that `waits` until tasks end.
    pub async fn open_as(dir: RunDir, waits: bool) -> Result<Run> {
        Ok(Run { way: Way::find(&dir, waits).await?, key: dir.access().pem().ok(), dir, waits })
    }

    pub(crate) fn here(dir: RunDir, reader: Reader) -> Run {
        Run { dir, way: Way::Here(reader), waits: false, key: None }
    }

    pub async fn reconnect(&mut self, waits: bool) -> Result<()> {
        let way = Way::find(&self.dir, waits).await;
        if self.key.is_some() && self.dir.access().pem().ok() != self.key {
            return Err(Problem::new(format!("{} was deleted or replaced", self.dir)).into());
        }
        self.way = way?;
        self.waits = waits;
        Ok(())
    }

    pub fn is_live(&self) -> bool {
        !matches!(self.way, Way::Ended(..))
    }

    pub async fn status(&mut self) -> Result<RunStatus> {
        ask!(self, Query::Status => Status)
    }

    /// The next page of up to so many rows.
    pub async fn rows(
        &mut self,
        after: TaskId,
        only_failed: bool,
        most: usize,
    ) -> Result<Vec<Row>> {
        ask!(self, Query::Rows { after, only_failed, most } => Rows)
    }

    pub async fn row(&mut self, task: TaskId) -> Result<Option<Row>> {
        let mut rows = self.rows(TaskId(task.0.saturating_sub(1)), false, 1).await?;
        Ok(rows.pop().filter(|row| row.id == task))
    }

    /// The attempts that are not their tasks' results, in order. `attempts` is each one's number.
    pub async fn earlier_attempts(&mut self, first: TaskId, last: TaskId) -> Result<Vec<Row>> {
        let (mut all, mut after) = (Vec::new(), AttemptId { task: first, number: 0 });
        while let page = ask!(self, Query::EarlierAttempts { after, last } => Rows)?
            && let Some(row) = page.last()
        {
            after = AttemptId { task: row.id, number: row.attempts };
            all.extend(page);
        }
        Ok(all)
    }

    /// Of some tasks that follow one, up to `last`. Also says which it came to, if there are any.
    pub async fn param_names(
        &mut self,
        after: TaskId,
        last: TaskId,
    ) -> Result<(Option<TaskId>, Vec<String>)> {
        ask!(self, Query::ParamNames { after, last } => ParamNames)
    }

    /// The first tasks among `ids` that have a result, each with the bytes of its kept stdout.
    pub async fn ended_among(&mut self, ids: Vec<RangeInclusive<u32>>) -> Result<Vec<(Row, i64)>> {
        ask!(self, Query::EndedAmong(ids) => Ended)
    }

    /// The next page of one stream of each in turn.
    pub async fn outputs(
        &mut self,
        wanted: Vec<Wanted>,
        stream: Stream,
        from: Cursor,
    ) -> Result<Page> {
        ask!(self, Query::Outputs { wanted, stream, from } => Output)
    }

    /// The next page of the output of those selected tasks that have ended.
    pub async fn printable(&mut self, selection: &Selection, from: Cursor) -> Result<Page> {
        ask!(self, Query::Printable(selection.clone(), from) => Output)
    }

    /// Counts the selected tasks that follow one, up to the first that is unfinished. Returns the
    /// last id counted too.
    pub async fn finished(&mut self, selection: &Selection, after: u32) -> Result<(u32, Tally)> {
        ask!(self, Query::Finished(selection.clone(), after) => Finished)
    }

    pub async fn warnings(&mut self, selection: &Selection) -> Result<Box<Warnings>> {
        ask!(self, Query::Warnings(selection.clone()) => Warnings)
    }

    pub async fn sites(&mut self) -> Result<Vec<Settings>> {
        let json = ask!(self, Query::Sites => Sites)?;
        Ok(serde_json::from_str(&json).map_err(Problem::new)?)
    }

    pub async fn overview(&mut self) -> Result<Overview> {
        ask!(self, Query::Overview => Overview)
    }

    /// The attempts that have ended, of so many tasks that follow one.
    pub async fn stints(&mut self, after: TaskId, tasks: u32) -> Result<Vec<Stint>> {
        ask!(self, Query::Stints { after, tasks } => Stints)
    }

    pub async fn pilots(&mut self) -> Result<Vec<PilotRecord>> {
        let mut all = Vec::<PilotRecord>::new();
        while let page =
            ask!(self, Query::Pilots(all.last().map_or(PilotId(0), |it| it.id)) => Pilots)?
            && !page.is_empty()
        {
            all.extend(page);
        }
        Ok(all)
    }

    /// In the order in which they joined.
    pub async fn workers(&mut self) -> Result<Vec<WorkerRecord>> {
        let mut all = Vec::<WorkerRecord>::new();
        while let page = ask!(self, Query::Workers(all.last().map(|it| it.id)) => Workers)?
            && !page.is_empty()
        {
            all.extend(page);
        }
        all.sort_by_key(|worker| worker.joined);
        Ok(all)
    }

    pub async fn roster(&mut self, which: &Bundles) -> Result<Roster> {
        let (mut all, mut after) = (Roster { knows_what_runs: true, bundles: vec![] }, TaskId(0));
        loop {
            let page = ask!(self, Query::Roster(which.clone(), after) => Roster)?;
            all.knows_what_runs &= page.knows_what_runs;
            let Some(member) = page.bundles.last().and_then(|it| it.members.last()) else {
                return Ok(all);
            };
            after = member.id;
            for bundle in page.bundles {
                match all.bundles.last_mut().filter(|begun| begun.last == bundle.last) {
                    Some(begun) => begun.members.extend(bundle.members),
                    None => all.bundles.push(bundle),
                }
            }
        }
    }

    pub async fn account(&mut self) -> Result<Account> {
        ask!(self, Query::Account => Account)
    }

    /// Of the failures among these tasks, with the most common first.
    pub async fn causes(&mut self, ids: &[RangeInclusive<u32>]) -> Result<Vec<Cause>> {
        ask!(self, Query::Causes(ids.to_vec()) => Causes)
    }

    /// In the order of `ids`, with up to so many of the last bytes of each stream.
    pub async fn glimpses(&mut self, ids: &[TaskId], bytes: usize) -> Result<Vec<Glimpse>> {
        let mut all = ask!(self, Query::Glimpses(ids.to_vec(), bytes) => Glimpses)?;
        all.sort_by_cached_key(|glimpse| ids.iter().position(|&id| id == glimpse.row.id));
        Ok(all)
    }

    /// Of the tasks that have ended. It reads every result.
    pub async fn slowest(&mut self, most: u32) -> Result<Vec<TaskId>> {
        ask!(self, Query::Slowest(most) => Ids)
    }

    pub async fn details(&mut self, task: TaskId) -> Result<Box<Details>> {
        ask!(self, Query::Details(task) => Details)
    }

    /// As their schedulers spell them.
    pub async fn job_ids(&mut self, pilots: Vec<PilotId>) -> Result<Vec<Option<String>>> {
        ask!(self, Query::JobIds(pilots) => JobIds)
    }

    /// Up to so many pilots, nodes and running tasks.
    pub async fn activity(&mut self, most: usize) -> Result<Activity> {
        ask!(self, Request::Activity(most) => Activity)
    }

    /// It takes a moment, and leaves out those whose workers do not answer soon.
    pub async fn vitals(&mut self, tasks: Vec<TaskId>) -> Result<Vec<Vitals>> {
        ask!(self, Request::Vitals(tasks) => Vitals)
    }

    /// Gives a site further `KEY=VALUE`s. Returns what the user should know of the result.
    pub async fn reconfigure(&mut self, site: &str, keys: Vec<String>) -> Result<Vec<String>> {
        ask!(self, Request::Reconfigure(site.to_owned(), keys) => Remarks)
    }

    pub async fn capacities(&mut self) -> Result<Vec<SiteCapacity>> {
        ask!(self, Request::Capacities => Capacities)
    }

    /// Fails if the service could not run such tasks. Returns how many printouts precede theirs.
    pub async fn propose(&mut self, demands: Demands) -> Result<i64> {
        ask!(self, Request::Propose(demands) => Printouts)
    }

    /// Sends a batch ahead, which is stored only with the next `submit`.
    pub async fn stage(&mut self, origin: Origin, tasks: Vec<NewTask>) -> Result<()> {
        ask!(self, Request::Stage(origin, tasks) => Done)
    }

    /// Returns the first task's id, once they are on disk.
    pub async fn submit(&mut self, origin: Origin, tasks: Vec<NewTask>) -> Result<TaskId> {
        ask!(self, Request::Submit(origin, tasks) => Submitted)
    }

    /// Returns its first task's id, once it is on disk.
    pub async fn submit_bundle(&mut self, origin: Origin, bundle: NewBundle) -> Result<TaskId> {
        ask!(self, Request::SubmitBundle(origin, bundle.into()) => Submitted)
    }

    pub async fn release(&mut self, ids: Vec<TaskId>, holds: Holds) -> Result<()> {
        ask!(self, Request::Release(ids, holds) => Done)
    }

    /// Sends a notice to the shepherds of those that run.
    pub async fn notify(&mut self, ids: Vec<TaskId>, notice: BString) -> Result<()> {
        ask!(self, Request::Notify(ids, notice) => Done)
    }

    /// Has a service run tasks again. Returns how many, with those that they held back.
    pub async fn rerun(&mut self, failures: bool, tasks: Vec<TaskId>) -> Result<u64> {
        ask!(self, Request::Rerun { failures, tasks } => Requeued)
    }

    /// Returns once the status counts every result that could be read before.
    pub async fn settle(&mut self) -> Result<()> {
        ask!(self, Request::Settle => Done)
    }

    /// Returns how many of them were unfinished.
    pub async fn cancel_tasks(&mut self, ids: Vec<TaskId>) -> Result<usize> {
        ask!(self, Request::CancelTasks(ids) => Cancelled)
    }

    /// Returns when the owner has cleared its pilots away.
    pub async fn cancel(&mut self) -> Result<()> {
        ask!(self, Request::CancelRun => Done)?;
        self.await_end().await
    }

    /// Returns when the run has ended, and says how.
    pub async fn stop(&mut self, drains: bool) -> Result<RunState> {
        ask!(self, Request::Stop { drains } => Done)?;
        self.await_end().await?;
        Ok(self.status().await?.state)
    }

    /// Offers a socket for a new login to a site. Returns the ssh to run on it if one is wanted,
    /// and whether the site is connected.
    pub async fn login(
        &mut self,
        site: &str,
        socket: Option<PathBuf>,
    ) -> Result<(Option<Vec<String>>, bool)> {
        ask!(self, Request::Login(site.to_owned(), socket) => Login)
    }

    /// Until the owner has let go, so that the run can be resumed at once.
    async fn await_end(&mut self) -> Result<()> {
        let began = Instant::now();
        let mut ended = None;
        while self.is_live()
            && ended.is_none_or(|ended: Instant| ended.elapsed() < PRINTING_PATIENCE)
        {
            tokio::time::sleep((began.elapsed() / 10).clamp(PAUSE / 5, 10 * PAUSE)).await;
            if self.status().await?.state != RunState::Running {
                ended.get_or_insert_with(Instant::now);
            }
        }
        Ok(())
    }

    async fn request(&mut self, request: Request) -> Result<Reply> {
        for _ in 0..3 {
            let link = match (&mut self.way, &request) {
                (Way::Live(link), _) => link,
                (Way::Here(reader), Request::Query(query)) => {
                    return reader.answer(query.clone()).await;
                }
                (Way::Ended(store, vacancy), Request::Query(query)) => {
                    let answer = query.answer(store, None);
                    if !vacancy.is_over(&self.dir) {
                        return answer;
                    }
                    self.reconnect(self.waits).await?;
                    continue;
                }
                (Way::Ended(..), Request::CancelTasks(_)) => return Ok(Reply::Cancelled(0)),
                (Way::Ended(..), Request::CancelRun | Request::Settle | Request::Stop { .. }) => {
                    return Ok(Reply::Done(()));
                }
                _ => {
                    return Err(ErrorKind::NotRunning
                        .of(Problem::new(format!("{} is not running", self.dir))));
                }
            };
            let _ = link::send(&mut link.writer, &request).await;
            if let Ok(reply) = link.reader.receive().await {
                return reply;
            } else if matches!(
                request,
                Request::Submit(..) | Request::SubmitBundle(..) | Request::Rerun { .. }
            ) {
                return Err(unanswered());
            } else if matches!(request, Request::Stage(..)) {
                return Err(Problem::new("the connection to the service broke").into());
            }
            // The run may have ended under us.
            tokio::time::sleep(PAUSE).await;
            self.reconnect(self.waits).await?;
        }
        Err(Problem::new(format!("the core of {} keeps breaking the connection", self.dir)).into())
    }
}

impl Way {
    async fn find(dir: &RunDir, waits: bool) -> problem::Result<Way> {
        let access = dir.access();
        let (mut tries, began) = (0, Instant::now());
        loop {
            let owner = match sight(dir).await? {
                Sighting::Alive(owner) => owner,
                Sighting::Gone(vacancy) => match Store::read(dir) {
                    Err(_) if vacancy.is_over(dir) => continue,
                    store => return Ok(Way::Ended(Box::new(store?), vacancy)),
                },
            };
            match reach(&owner, &access).await {
                Ok(mut link) => {
                    let caller = if waits { Caller::Waiter } else { Caller::Client };
                    let _ = link::send(&mut link.writer, &caller).await;
                    return Ok(Way::Live(Box::new(link)));
                }
                // It may be just ending, or have a crowd of callers.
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
    }
}
