//! The part of Slurm that lets held jobs go: dependencies, begin times and arrays' limits. It is a
//! client of the core, in the core's process so that it is there whenever that is. It keeps no
//! state, so a new one goes on where the last left off.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coaster_engine::problem::Problem;
use coaster_protocol::TaskId;
use coaster_service::api::{self, Bundles, Run, Snapshot};
use coaster_service::driver::Handle;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::job::TERMS;
use super::job::{Job, Prospects, Wait};
use super::syntax::time::now;

const CANNOT_WATCH: &str = "cannot watch the held jobs";

/// A clock may be set meanwhile.
const LONGEST_SLEEP: f64 = 60.0;

/// What is to become of the unfinished jobs.
#[derive(Default)]
pub(super) struct Plan {
    ready: Vec<TaskId>,
    hopeless: Vec<(TaskId, String)>,
    /// When time alone will free one.
    next_moment: Option<f64>,
    held: Vec<TaskId>,
}

impl Plan {
    pub(super) async fn make(jobs: &[Job], run: &mut Run) -> Result<Plan, api::Error> {
        let (prospects, mut plan) = (Prospects::of(jobs, run).await?, Plan::default());
        for element in jobs.iter().flat_map(Job::elements).filter(|it| it.is_held()) {
            plan.held.push(element.task.id);
            match prospects.of_element(element) {
                Wait::Nothing => plan.ready.push(element.task.id),
                Wait::Never(why) if !element.job.spec.outlives_dependency => {
                    plan.hopeless.push((element.task.id, why.clone()));
                }
                &Wait::Begin(moment) | &Wait::Dependency(Some(moment)) => {
                    plan.next_moment = Some(plan.next_moment.map_or(moment, |it| it.min(moment)));
                }
                _ => {}
            }
        }
        Ok(plan)
    }

    /// The held ones, if there are no others among so many and only the user could free any.
    pub(super) fn stuck_among(self, unfinished: usize) -> Vec<TaskId> {
        let is_still =
            self.ready.is_empty() && self.hopeless.is_empty() && self.next_moment.is_none();
        if is_still && self.held.len() == unfinished { self.held } else { Vec::new() }
    }
}

/// It takes a thread once there is a held job. Where no more can come, it looks only once.
pub(crate) fn start(core: Handle, mut snapshots: watch::Receiver<Arc<Snapshot>>, takes_jobs: bool) {
    tokio::task::spawn_local(async move {
        while core.run().roster(&Bundles::Held).await.is_ok_and(|it| it.bundles.is_empty()) {
            if !takes_jobs || snapshots.changed().await.is_err() {
                return;
            }
        }
        let (runtime, keeper) = (tokio::runtime::Handle::current(), core.clone());
        let thread = std::thread::Builder::new().name("gatekeeper".to_owned());
        if let Err(error) = thread.spawn(move || runtime.block_on(keep(&keeper, snapshots))) {
            core.drain(Problem::new(error).at(CANNOT_WATCH)).await;
        }
    });
}

async fn keep(core: &Handle, mut snapshots: watch::Receiver<Arc<Snapshot>>) {
    while snapshots.borrow_and_update().ending.is_none() {
        let began = Instant::now();
        let next_moment = match let_go(core).await {
            Ok(next_moment) => next_moment,
            Err(error) => return core.drain(error.problem.at(CANNOT_WATCH)).await,
        };
        // With very many held jobs, it takes a third of the time.
        sleep(2 * began.elapsed()).await;
        let until_then =
            next_moment.map_or(LONGEST_SLEEP, |it| (it - now()).clamp(0.0, LONGEST_SLEEP));
        if let Ok(Err(_)) = timeout(Duration::from_secs_f64(until_then), snapshots.changed()).await
        {
            return;
        }
    }
}

async fn let_go(core: &Handle) -> Result<Option<f64>, api::Error> {
    let mut run = core.run();
    let jobs = Job::all_of(run.roster(&Bundles::Held).await?.bundles);
    let Plan { ready, hopeless, next_moment, .. } = Plan::make(&jobs, &mut run).await?;
    if !ready.is_empty() {
        core.release(ready, TERMS).await?;
    }
    if !hopeless.is_empty() {
        core.give_up(hopeless).await?;
    }
    Ok(next_moment)
}
