//! `coaster cancel` and `coaster stop`, of a run that is alive or dead.

use coaster_engine::problem::{At, Result};
use coaster_engine::text::{count, quote};
use coaster_engine::{Ending, Record, State, TaskResult};
use coaster_protocol::TaskId;
use coaster_service::api::RunState;
use coaster_service::net::{Ownership, Vacancy};
use coaster_service::store::{RunDir, Store};

use super::inspect::Which;
use super::reporter::Style;
use super::resume::{Changes, take_over};
use super::start::{CoreArgs, More};
use super::{Exit, say};

#[derive(clap::Args)]
pub(super) struct CancelArgs {
    #[command(flatten)]
    which: Which,
    /// Cancel only these tasks, and let the run go on
    #[arg(long, value_name = "ID", num_args = 1.., value_delimiter = ',')]
    task: Vec<u32>,
}

pub(super) async fn cancel(CancelArgs { which, mut task }: CancelArgs) -> Result<Exit> {
    let mut run = which.open_only_live().await?;
    let dir = run.dir.clone();
    task.sort_unstable();
    task.dedup();
    let ids: Vec<TaskId> = task.into_iter().map(TaskId).collect();
    if !ids.is_empty() {
        let cancelled = if run.is_live() {
            run.cancel_tasks(ids).await?
        } else {
            cancel_stored_tasks(&dir, Vacancy::confirm(&dir).await?, &ids)?
        };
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
        let vacancy = Vacancy::confirm(&dir).await?;
        let store = Store::read(&dir)?;
        let is_cancelled = store.last_word()? == Some(Ending::Cancelled);
        if !(store.sites_in_use()?.is_empty() || (was_live && is_cancelled)) {
            let (core, style) =
                (CoreArgs::default(), Style { is_silent: true, ..Style::default() });
            take_over(&dir, vacancy, &core, Changes::default(), More::Cancellation)
                .await?
                .start(style, core.detach)
                .await?;
        } else if store.tally()?.queued > 0 {
            edit(&dir, vacancy, |store| store.record(Record::Ending(Ending::Cancelled)))?;
        } else if !was_live {
            say(format_args!("{dir} has ended already"));
            return Ok(Exit::Success);
        }
    }
    say(format_args!("cancelled {dir}"));
    Ok(Exit::Success)
}

/// Changes a run that has no core, and leaves its workers waiting for one.
fn edit<T>(
    dir: &RunDir,
    vacancy: Vacancy,
    change: impl FnOnce(&mut Store) -> Result<T>,
) -> Result<T> {
    Store::read(dir)?.verify()?;
    dir.make_folders()?;
    let ownership = Ownership::claim(dir, vacancy, &[])?;
    let mut store = ownership.open_store(dir)?;
    let changed = change(&mut store).at(dir)?;
    ownership.fence().check()?;
    store.close().map(|()| changed)
}

/// One that a worker still runs is killed when the run is resumed.
fn cancel_stored_tasks(dir: &RunDir, vacancy: Vacancy, ids: &[TaskId]) -> Result<usize> {
    if Store::read(dir)?.unfinished(ids)?.is_empty() {
        return Ok(0);
    }
    edit(dir, vacancy, |store| {
        let tasks = store.find(ids)?;
        for task in &tasks {
            let (task, attempts) = (task.id, task.history.attempts);
            store.record(Record::Result(TaskResult {
                task,
                state: State::Cancelled,
                error: None,
                attempts,
                last: None,
            }))?;
        }
        Ok(tasks.len())
    })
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
        let state = run.stop(drain).await?;
        if state != RunState::Finished && !(drain && state == RunState::Stopped) {
            say(format_args!(
                "error: {dir} ended before its tasks did; see `coaster status {dir}`"
            ));
            return Ok(Exit::Unfinished);
        }
        say(format_args!("stopped {dir}"));
        return Ok(Exit::Success);
    }
    Vacancy::confirm(&run.dir).await?;
    if Store::read(&run.dir)?.sites_in_use()?.is_empty() {
        say(format_args!("{dir} is not running"));
    } else {
        say(format_args!(
            "{dir} is not running; `coaster cancel {dir}` removes the pilots that it left"
        ));
    }
    Ok(Exit::Success)
}
