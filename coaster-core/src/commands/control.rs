//! `coaster cancel` and `coaster stop`, of a run that is alive or dead.

use coaster_engine::Ending;
use coaster_engine::problem::Result;
use coaster_engine::text::{count, quote};
use coaster_service::api::RunState;
use coaster_service::driver::{Changes, Purpose, Vacant};

use super::inspect::Which;
use super::reporter::Style;
use super::resume::take_over;
use super::start::{CoreArgs, More, host};
use super::{Exit, chosen, say};
use crate::input::Numbers;
use crate::slurm::winding_down::{all_ended, left_held, may_have_jobs};

#[derive(clap::Args)]
pub(super) struct CancelArgs {
    #[command(flatten)]
    which: Which,
    /// Cancel only these tasks, such as 1-10,15, and let the run go on
    #[arg(long, value_name = "ID", num_args = 1..)]
    task: Vec<Numbers>,
}

/// So many ids fit one request.
const BATCH: usize = 500_000;

pub(super) async fn cancel(CancelArgs { which, task }: CancelArgs) -> Result<Exit> {
    let mut run = which.open_only_live().await?;
    let dir = run.dir.clone();
    if !task.is_empty() {
        chosen::check(&mut run, &task).await?;
        let (ids, mut cancelled) = (chosen::ids(&task), 0);
        if run.is_live() {
            // The last first, so that none starts in the room that the others leave.
            for some in ids.chunks(BATCH).rev() {
                cancelled += run.cancel_tasks(some.to_vec()).await?;
            }
        } else {
            cancelled = Vacant::confirm(&dir).await?.cancel_tasks(&ids)?;
        }
        say(format_args!("cancelled {}", count(cancelled as u64, "task")));
        return Ok(Exit::Success);
    }
    let was_live = run.is_live();
    if was_live {
        run.cancel().await?;
    }
    // A core that died or was leaving has not cleared up.
    if !run.is_live() {
        drop(run);
        let run = Vacant::confirm(&dir).await?;
        let is_cancelled = run.last_word()? == Some(Ending::Cancelled);
        if run.may_have_pilots()? && !(was_live && is_cancelled) {
            let (core, style) =
                (CoreArgs::default(), Style { is_silent: true, ..Style::default() });
            let changes = Changes { purpose: Purpose::Cancel, ..Changes::default() };
            let prepared = take_over(run, &core, &changes, false).await?;
            host(prepared, More::Cancellation, style, &core).await?;
        } else if run.tally()?.queued > 0 {
            run.mark_cancelled()?;
        } else if !was_live {
            say(format_args!("{dir} has ended already"));
            return Ok(Exit::Success);
        }
    }
    say(format_args!("cancelled {dir}"));
    Ok(Exit::Success)
}

#[derive(clap::Args)]
pub(super) struct StopArgs {
    #[command(flatten)]
    which: Which,
    /// Finish only the running tasks, and keep the others for `coaster resume`
    #[arg(long)]
    drain: bool,
}

pub(super) async fn stop(StopArgs { which, drain }: StopArgs) -> Result<Exit> {
    let mut run = which.open_only_live().await?;
    let dir = quote(run.dir.to_string());
    if run.is_live() {
        let path = run.dir.clone();
        let explain = async {
            if !drain
                && may_have_jobs(&path)
                && let held @ 1.. = all_ended(&path).await
            {
                say(format_args!("still waiting: {}", left_held(&path, held)));
            }
            std::future::pending().await
        };
        let state = tokio::select! {
            state = run.stop(drain) => state?,
            never = explain => never,
        };
        if state != RunState::Finished && !(drain && state == RunState::Stopped) {
            say(format_args!(
                "error: {dir} ended before its tasks did; see `coaster status {dir}`"
            ));
            return Ok(Exit::Unfinished);
        }
        say(format_args!("stopped {dir}"));
        return Ok(Exit::Success);
    }
    if !Vacant::confirm(&run.dir).await?.may_have_pilots()? {
        say(format_args!("{dir} is not running"));
    } else {
        say(format_args!(
            "{dir} is not running; `coaster cancel {dir}` removes the pilots that it left"
        ));
    }
    Ok(Exit::Success)
}
