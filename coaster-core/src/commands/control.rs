//! `coaster cancel` and `coaster stop`, of a run that is alive or dead, and `coaster set`.

use std::convert::Infallible;
use std::time::Duration;

use coaster_engine::Ending;
use coaster_engine::problem::{Problem, Result};
use coaster_engine::text::{count, quote};
use coaster_service::api::{Run, RunDir, RunState};
use coaster_service::driver::{Changes, Purpose, Vacant};

use super::reporter::Style;
use super::resume::take_over;
use super::start::{CoreArgs, More, host};
use super::wait::{Reminder, why_none_runs};
use super::which::Which;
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
            never = tell_of_waits(&path, drain) => match never {},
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

async fn tell_of_waits(path: &RunDir, drains: bool) -> Infallible {
    let (mut reminder, dir) = (Reminder::first_after(Duration::from_secs(1)), path.word());
    loop {
        reminder.pause().await;
        let status = async { Run::open(path.clone()).await?.status().await };
        if reminder.is_due()
            && let Ok(status) = status.await
        {
            let (tasks, why) = (status.status.tasks, why_none_runs(&status.status));
            let (running, at_once) = (
                count(tasks.running, "running task"),
                format!("`coaster cancel {dir}` ends it at once"),
            );
            match (tasks.running, if drains { 0 } else { tasks.queued }) {
                (0, 0) => say("waiting for the scheduler to remove the pilots"),
                (_, 0) => say(format_args!("waiting for {running}; {at_once}")),
                (_, queued) => say(format_args!(
                    "waiting for {running} and {queued} queued; `coaster stop {dir} --drain` starts no more, and {at_once}{why}"
                )),
            }
        }
    }
}

pub(super) const SET_EXAMPLES: &str = "\
Examples:
  coaster set max_pilots=40
  coaster set coaster-runs/003 --site cluster queue=long pilot_time=12h";

#[derive(clap::Args)]
pub(super) struct SetArgs {
    /// The run [default: the one that is live], and then new values of max_pilots, queue, account,
    /// pilot_time, max_queued_pilots, max_node_hours or idle_timeout
    #[arg(value_name = "[RUN] KEY=VALUE", required = true)]
    words: Vec<String>,
    /// The run, as an option
    #[arg(long, value_name = "RUN")]
    dir: Option<std::path::PathBuf>,
    /// The site to change, if the run has several
    #[arg(long, value_name = "NAME")]
    site: Option<String>,
}

pub(super) async fn set(SetArgs { mut words, dir, site }: SetArgs) -> Result<Exit> {
    let names_run =
        dir.is_none() && (!words[0].contains('=') || RunDir::find(Some(words[0].as_ref())).is_ok());
    let run = names_run.then(|| words.remove(0).into());
    if words.is_empty() {
        return Err(Problem::new("no key to set").remedy("add one, such as max_pilots=8"));
    }
    let mut run = Which { run, dir }.open_only_live().await?;
    let dir = run.dir.word();
    if !run.is_live() {
        let options = String::from_iter(words.iter().map(|word| format!(" --set {}", quote(word))));
        return Err(Problem::new(format!("{dir} is not running"))
            .remedy(format!("`coaster resume {dir}{options}` goes on with that")));
    }
    let names = Vec::from_iter(run.sites().await?.into_iter().map(|site| site.name));
    let site = match (site, &names[..]) {
        (Some(site), _) => site,
        (None, [only]) => only.clone(),
        (None, _) => {
            let remedy = format!("add --site and one of {}", names.join(", "));
            return Err(Problem::new(format!("{dir} has several sites")).remedy(remedy));
        }
    };
    let remarks = run.reconfigure(&site, words.clone()).await?;
    say(format_args!("site {site}: set {}", words.join(" ")));
    remarks.iter().for_each(|remark| say(format_args!("site {site}: {remark}")));
    Ok(Exit::Success)
}
