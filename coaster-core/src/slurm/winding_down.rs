//! Waiting for a run's jobs, which may submit further ones.

use std::time::{Duration, Instant};

use coaster_engine::problem::Problem;
use coaster_engine::text::{count, quote};
use coaster_protocol::TaskId;
use coaster_protocol::variables::LOOK_ALIKES;
use coaster_service::api::{self, Bundles, Run, RunDir};
use coaster_service::driver::Handle;

use super::gatekeeper::Plan;
use super::job::Job;

const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Whether `coaster slurm` has been used on it.
pub(crate) fn may_have_jobs(dir: &RunDir) -> bool {
    dir.path().join(LOOK_ALIKES).exists()
}

/// Returns when no task is left but jobs that only the user could release, and says how many those
/// are. It outlasts any restart of the core.
pub(crate) async fn all_ended(dir: &RunDir) -> u64 {
    let (began, mut were_stuck) = (Instant::now(), Vec::new());
    loop {
        match unfinished(dir).await {
            Ok(None) => return 0,
            // Twice, since what it reads is not of one moment.
            Ok(Some(stuck)) if !stuck.is_empty() && stuck == were_stuck => {
                return stuck.len() as u64;
            }
            Ok(Some(stuck)) => were_stuck = stuck,
            Err(_) => {}
        }
        tokio::time::sleep((began.elapsed() / 100).clamp(LONGEST_PAUSE / 20, LONGEST_PAUSE)).await;
    }
}

/// Absent if no task is. It has them if all are stuck.
async fn unfinished(dir: &RunDir) -> Result<Option<Vec<TaskId>>, api::Error> {
    let mut run = Run::open(dir.clone()).await?;
    // The status must count the job that the last one has just submitted.
    run.settle().await?;
    let tasks = run.status().await?.status.tasks;
    if tasks.running > 0 || tasks.queued == 0 {
        return Ok((tasks.running > 0).then(Vec::new));
    }
    let jobs = Job::all_of(run.roster(&Bundles::Held).await?.bundles);
    Ok(Some(Plan::make(&jobs, &mut run).await?.stuck_among(tasks.queued as usize)))
}

pub(crate) fn left_held(dir: &RunDir, jobs: u64) -> Problem {
    let (jobs, dir) = (count(jobs, "held job"), quote(dir.to_string()));
    Problem::new(format!("nothing is left but {jobs}")).remedy(format!(
        "`coaster slurm --dir {dir} -- bash` has squeue, scancel and scontrol release"
    ))
}

/// Ends the run once its jobs have ended. Until then they may submit more.
pub(crate) async fn end_with_jobs(core: Handle) {
    let dir = core.run().dir;
    match all_ended(&dir).await {
        0 => core.close_input().await,
        held => core.drain(left_held(&dir, held)).await,
    }
}
