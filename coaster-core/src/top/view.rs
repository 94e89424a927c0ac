//! What `top` knows of a run. It is bounded, whatever the run's size.

use std::time::{Duration, Instant};

use coaster_engine::Activity;
use coaster_engine::problem::Result;
use coaster_protocol::{TaskId, Vitals};
use coaster_service::api::{Account, Glimpse, Run, RunState, RunStatus};

use crate::pace::Pace;

/// Of each kind of thing.
const MOST: usize = 60;
/// Of each stream, for its last line.
const TAIL: usize = 400;
/// It adds up every worker that the run has had.
const ACCOUNT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct View {
    pub(super) name: String,
    pub(super) status: RunStatus,
    pub(super) account: Account,
    /// The rate and the time left.
    pub(super) pace: [Option<String>; 2],
    pub(super) activity: Activity,
    /// Of its pilots.
    pub(super) jobs: Vec<Option<String>>,
    /// Those that have run longest: among the running ones, or else among all.
    pub(super) slowest: Vec<Glimpse>,
    pub(super) vitals: Vec<Vitals>,
    /// The first of each cause with their number, and then others.
    pub(super) failed: Vec<(Option<u32>, Glimpse)>,
}

impl View {
    pub(super) fn is_live(&self) -> bool {
        self.status.state == RunState::Running
    }
}

pub(super) struct Watcher {
    run: Run,
    pace: Pace,
    accounted: Instant,
    pub(super) view: View,
}

impl Watcher {
    pub(super) async fn start(mut run: Run) -> Result<Watcher> {
        let (name, status, account) =
            (run.dir.to_string(), run.status().await?, run.account().await?);
        let (pace, activity, jobs, slowest, vitals, failed) = Default::default();
        let view = View { name, status, account, pace, activity, jobs, slowest, vitals, failed };
        let mut watcher = Watcher { run, pace: Pace::default(), accounted: Instant::now(), view };
        watcher.read(true).await.map(|()| watcher)
    }

    pub(super) async fn refresh(&mut self) -> Result<()> {
        self.read(false).await
    }

    async fn read(&mut self, is_first: bool) -> Result<()> {
        let Watcher { run, view, .. } = self;
        let before = std::mem::replace(&mut view.status, run.status().await?);
        let has_changed_state = is_first || before.state != view.status.state;
        if has_changed_state || (view.is_live() && self.accounted.elapsed() > ACCOUNT_INTERVAL) {
            view.account = run.account().await?;
            self.accounted = Instant::now();
        }
        if has_changed_state || before.status.tasks.failed != view.status.status.tasks.failed {
            let causes = run.causes(&[1..=u32::MAX]).await?;
            let mut ids = Vec::from_iter(causes.iter().map(|cause| cause.first));
            let others = run.rows(TaskId(0), true, MOST).await?.into_iter().map(|row| row.id);
            ids.extend(others.filter(|id| causes.iter().all(|cause| cause.first != *id)));
            let counts =
                causes.iter().map(|cause| Some(cause.count)).chain(std::iter::repeat(None));
            view.failed = counts.zip(run.glimpses(&ids, TAIL).await?).collect();
        }
        if view.is_live() {
            view.pace = self.pace.update(&view.status.status);
            // It may have ended just now.
            view.activity = run.activity(MOST).await.unwrap_or_default();
            view.jobs =
                run.job_ids(view.activity.pilots.iter().map(|it| it.record.id).collect()).await?;
            let oldest = Vec::from_iter(view.activity.running.iter().map(|it| it.attempt.task));
            view.slowest = run.glimpses(&oldest, TAIL).await?;
            view.slowest.retain(|it| it.row.ended.is_none());
        } else if has_changed_state {
            (view.pace, view.activity, view.jobs, view.vitals) = Default::default();
            let slowest = run.slowest(MOST as u32).await?;
            view.slowest = run.glimpses(&slowest, TAIL).await?;
        }
        Ok(())
    }

    /// Apart from the rest, since the workers take a moment to measure.
    pub(super) async fn examine(&mut self) {
        let ids = Vec::from_iter(self.view.slowest.iter().map(|it| it.row.id));
        if self.view.is_live() && !ids.is_empty() {
            self.view.vitals = self.run.vitals(ids).await.unwrap_or_default();
        }
    }
}
