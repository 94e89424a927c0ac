//! The read path. A live run's status is a snapshot, and its other queries go to a connection of
//! their own, so that no reader waits for dispatch or for the disk to sync.

use std::sync::Arc;

use coaster_engine::problem::{self, Problem};
use coaster_engine::{Ending, RunningTask, SiteStatus, Status};
use tokio::sync::{mpsc, oneshot, watch};

use super::messages::{Query, Reply, Result, RunState, RunStatus, unanswered};
use crate::store::{Fate, Roster, Stint, Store};

const PAGE_ROWS: u32 = 10_000;

/// What the engine knew at one moment. It is published once all that it counts is on disk, so the
/// store is never behind it.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub status: Status,
    pub ending: Option<Ending>,
    pub(crate) running: Vec<RunningTask>,
    pub(crate) is_recovering: bool,
    pub(crate) store_failure: Option<Problem>,
}

pub(crate) type Visit = Box<dyn FnOnce(problem::Result<&Store>) + Send>;

#[derive(Clone)]
pub(crate) struct Reader {
    pub(crate) job_prefix: String,
    pub(crate) snapshots: watch::Receiver<Arc<Snapshot>>,
    /// A client has one query under way, and waits if this is full.
    pub(crate) visits: mpsc::Sender<Visit>,
}

impl Reader {
    pub(crate) async fn answer(&self, query: Query) -> Result<Reply> {
        let snapshot = self.snapshots.borrow().clone();
        // A run may have stopped because the store failed, and then only the engine knows why.
        if let (Query::Status, None | Some(Ending::Stopped(_) | Ending::Left(_))) =
            (&query, &snapshot.ending)
        {
            let (state, reason) =
                snapshot.ending.clone().map_or((RunState::Running, None), state_after);
            let (job_prefix, status) = (self.job_prefix.clone(), snapshot.status.clone());
            return Ok(Reply::Status(RunStatus { state, reason, job_prefix, status }));
        } else if let Some(problem) = &snapshot.store_failure {
            return Err(problem.clone().into());
        }
        let (reply, replied) = oneshot::channel();
        let visit: Visit = Box::new(move |store| {
            let running = snapshot.ending.is_none().then_some(&snapshot.running[..]);
            let mut answer =
                store.map_err(Into::into).and_then(|store| query.answer(store, running));
            if let Ok(Reply::Roster(roster)) = &mut answer {
                roster.knows_what_runs &= !snapshot.is_recovering;
            }
            let _ = reply.send(answer);
        });
        let _ = self.visits.send(visit).await;
        replied.await.unwrap_or_else(|_| Err(unanswered()))
    }
}

impl Query {
    /// `running` is present if the run is live.
    pub(super) fn answer(&self, store: &Store, running: Option<&[RunningTask]>) -> Result<Reply> {
        Ok(match *self {
            Query::Status => Reply::Status(stored_status(store)?),
            Query::Rows { after, only_failed, most } => {
                let mut rows = store.rows(after, only_failed, most)?;
                store.mark_running(&mut rows, running.unwrap_or_default())?;
                Reply::Rows(rows)
            }
            Query::EarlierAttempts { after, last } => {
                Reply::Rows(store.earlier_attempts(after, last)?)
            }
            Query::ParamNames { after, last } => Reply::ParamNames(store.param_names(after, last)?),
            Query::EndedAmong(ref ids) => Reply::Ended(store.ended_among(ids)?),
            Query::Outputs { ref wanted, stream, from } => {
                Reply::Output(store.outputs(wanted, stream, from)?)
            }
            Query::Printable(ref selection, from) => {
                Reply::Output(store.printable(selection, from)?)
            }
            Query::Finished(ref selection, after) => {
                Reply::Finished(store.finished(selection, after)?)
            }
            Query::Printouts => Reply::Printouts(store.printouts()),
            Query::Warnings(ref selection) => {
                Reply::Warnings(store.warnings(&selection.ids)?.into())
            }
            Query::Overview => {
                Reply::Overview(store.overview(running.map(|all| stints(store, all)).transpose()?)?)
            }
            Query::Sites => Reply::Sites(serde_json::json!(store.run()?.sites).to_string()),
            Query::Pilots(after) => Reply::Pilots(store.pilots_after(after, PAGE_ROWS)?),
            Query::Workers(after) => Reply::Workers(store.workers_after(after, PAGE_ROWS)?),
            Query::Stints { after, tasks } => Reply::Stints(store.stints_after(after, tasks)?),
            Query::Account => Reply::Account(store.account(running.is_some())?),
            Query::Causes(ref ids) => Reply::Causes(store.causes(ids)?),
            Query::Glimpses(ref ids, bytes) => {
                Reply::Glimpses(store.glimpses(ids, bytes, running.unwrap_or_default())?)
            }
            Query::Slowest(most) => Reply::Ids(store.slowest(most)?),
            Query::Details(task) => Reply::Details(store.details(task)?.into()),
            Query::JobIds(ref pilots) => Reply::JobIds(
                pilots.iter().map(|&it| store.job_id(it)).collect::<problem::Result<_>>()?,
            ),
            Query::Roster(ref which, after) => Reply::Roster(Roster {
                bundles: store.roster(which, after, running.unwrap_or_default())?,
                knows_what_runs: running.is_some(),
            }),
        })
    }
}

/// Of the attempts that have not ended since the snapshot.
fn stints(store: &Store, running: &[RunningTask]) -> problem::Result<Vec<Stint>> {
    let (mut stints, ended) = (Vec::new(), crate::clock::now().seconds());
    for &RunningTask { attempt, worker, cores, started } in running {
        if !store.unfinished(&[attempt.task])?.is_empty() {
            let started = started.seconds().min(ended);
            let (cpu_seconds, fate) = (None, Fate::Running);
            stints.push(Stint { attempt, worker, cores, started, ended, cpu_seconds, fate });
        }
    }
    Ok(stints)
}

fn state_after(ending: Ending) -> (RunState, Option<String>) {
    match ending {
        Ending::Complete => (RunState::Finished, None),
        Ending::Stopped(problem) | Ending::Left(problem) => {
            (RunState::Stopped, Some(problem.one_line()))
        }
        Ending::Interrupted => (RunState::Interrupted, None),
        Ending::Cancelled => (RunState::Cancelled, None),
    }
}

fn stored_status(store: &Store) -> problem::Result<RunStatus> {
    let (state, reason) = match store.ending()? {
        Some(ending) => state_after(ending),
        // A full disk takes no last word in the store.
        None => match store.dir().access().owner().ok().and_then(|(_, owner)| owner.reason) {
            Some(reason) => (RunState::Stopped, Some(reason)),
            None => (RunState::Dead, None),
        },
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
        status: Status { tasks: store.tally()?, sites: sites.collect(), time_left: None },
    })
}
