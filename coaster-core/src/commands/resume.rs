//! `coaster resume`: a new core for a run whose last one has gone.

use std::io::IsTerminal;
use std::num::NonZeroU32;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::task::Requirements;
use coaster_engine::text::count;
use coaster_engine::{Ending, Tally};
use coaster_service::api::{Run, RunDir, RunRecord};
use coaster_service::config::Settings;
use coaster_service::driver::{Changes, Note, Opening, Prepared, Purpose, Vacant};
use coaster_service::place;

use super::dry_run::{COMMANDS_SHOWN, dry_run};
use super::reporter::Style;
use super::run::{host_service, say_that_it_is_open};
use super::start::{CoreArgs, Invocation, More, host, prepare, unless_interrupted};
use super::task_args::WantsArgs;
use super::which::Which;
use super::{Exit, chosen, drift, say};
use crate::input::Numbers;
use crate::phrases::one_cell;
use crate::slurm::winding_down::may_have_jobs;

#[derive(clap::Args)]
pub(super) struct ResumeArgs {
    #[command(flatten)]
    which: Which,
    /// Run the failed tasks again too, and those that they held back. A live service does so itself
    #[arg(long)]
    failed: bool,
    /// Run these tasks again too, such as 1-10,15, however they ended
    #[arg(long, value_name = "ID", num_args = 1..)]
    task: Vec<Numbers>,
    /// Give the unfinished tasks this shell's environment, in place of the one they were submitted with
    #[arg(long)]
    current_env: bool,
    /// Print the first tasks that would run, and the pilots; change nothing
    #[arg(long, conflicts_with = "detach")]
    dry_run: bool,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    pub(super) core: CoreArgs,
    #[command(flatten, next_help_heading = "For every unfinished task, whatever it says")]
    requirements: WantsArgs,
}

pub(super) async fn resume(
    ResumeArgs { which, failed, task, current_env, dry_run: is_dry, style, core, requirements }: ResumeArgs,
) -> Result<Exit> {
    let dir = which.dir()?;
    let vacant = Vacant::confirm(&dir).await;
    match &vacant {
        _ if task.is_empty() => {}
        Ok(run) => chosen::check_within(&dir, &task, run.tally()?.total())?,
        Err(_) => chosen::check(&mut Run::open(dir.clone()).await?, &task).await?,
    }
    let changes = Changes {
        repeats_failures: failed,
        repeated: chosen::ids(&task),
        purpose: Purpose::Finish,
        requirements: requirements.requirements(),
    };
    let run = match vacant {
        Err(is_live) if !is_dry && (failed || !changes.repeated.is_empty()) => {
            let has_options = current_env
                || !core.is_default()
                || changes.requirements != Requirements::default();
            return rerun_live(dir, changes, has_options, is_live).await;
        }
        run => run?,
    };
    drift::warn_of_files(&run, &dir)?;
    let tally = run.tally()?;
    if run.last_word()? == Some(Ending::Complete)
        && !(failed && tally.failed > 0)
        && changes.repeated.is_empty()
    {
        let hint = match tally {
            Tally { failed: 1.., .. } => "; --failed runs its failed tasks again",
            Tally { cancelled: 1.., .. } => "; --task ID runs a cancelled task again",
            _ => "",
        };
        say(format_args!("{dir} has finished{hint}"));
        let retired = run.note(Note::Retired)?;
        return run.verify().map(|()| Exit::without(retired, tally));
    }
    if is_dry {
        return unless_interrupted(rehearse(run, &dir, &core, &changes), || ()).await;
    }
    let was_open = run.note(Note::IsService)? == Some(true)
        && run.note(Note::IsStopping)? != Some(true)
        && run.last_word()? != Some(Ending::Complete);
    // A script that has put it in the foreground waits for it to end.
    let is_attended = core.detach.is_detached || std::io::stderr().is_terminal();
    let has_jobs = may_have_jobs(&dir);
    let prepared = take_over(run, &core, &changes, current_env).await?;
    if was_open && is_attended && !has_jobs {
        say_that_it_is_open(&dir);
        return host_service(prepared, More::Submissions, style, &core).await;
    } else if was_open && !has_jobs {
        say(format_args!(
            "the service takes tasks until none is left; `coaster resume {} --detach` keeps it open",
            dir.word()
        ));
    }
    let more = if has_jobs || was_open { More::Jobs(Box::pin(async {})) } else { More::Nothing };
    host(prepared, more, style, &core).await
}

async fn rehearse(run: Vacant, dir: &RunDir, core: &CoreArgs, changes: &Changes) -> Result<Exit> {
    run.verify()?;
    if run.may_have_pilots()? {
        say("it would take over the pilots that it has, and order more only as they are needed");
    }
    let (record, _, _) = with_options(&run, core, changes)?;
    let scratch = place::private_tempdir()?;
    let opening = run.rehearse(record, changes, scratch.path())?;
    // The files are open, and so nothing is left however this ends.
    drop(scratch);
    let rows = opening.unfinished_rows(COMMANDS_SHOWN as usize)?;
    let commands = rows.iter().map(|row| one_cell(&format!("{}  # task {}", row.command, row.id)));
    dry_run(opening, commands.collect(), dir).await
}

/// A service runs the tasks again itself. Any other run that `is_live` is left alone.
async fn rerun_live(
    dir: RunDir,
    changes: Changes,
    has_options: bool,
    is_live: Problem,
) -> Result<Exit> {
    let Some(mut run) = Run::open_as(dir, false).await.ok().filter(Run::is_live) else {
        return Err(is_live);
    };
    if has_options {
        return Err(is_live.remedy(
            "a live service takes only --failed and --task; for other options, stop it first",
        ));
    }
    let tasks = run.rerun(changes.repeats_failures, changes.repeated).await?;
    say(format_args!("{} has queued {} again", run.dir, count(tasks, "task")));
    Ok(Exit::Success)
}

pub(super) async fn take_over(
    run: Vacant,
    core: &CoreArgs,
    changes: &Changes,
    takes_environment: bool,
) -> Result<Prepared> {
    unless_interrupted(prepare(reopen(run, core, changes, takes_environment)?), || ()).await
}

/// Nothing is written before the run is known to be whole, and nothing is kept if it is refused.
pub(super) fn reopen(
    run: Vacant,
    core: &CoreArgs,
    changes: &Changes,
    takes_environment: bool,
) -> Result<Opening> {
    run.verify()?;
    let (record, invocation, changed_keys) = with_options(&run, core, changes)?;
    let will_run = changes.purpose != Purpose::Cancel;
    let (lacks_tasks, total) = (run.note(Note::AwaitsStdin)? == Some(true), run.tally()?.total());
    // A service's tasks have their submitters' environments, and a remote site's have none of ours.
    let keeps_environment = changes.purpose == Purpose::Finish
        && run.note(Note::IsService)? != Some(true)
        && record.config()?.sites.iter().any(|site| site.ssh.is_none());
    // `setup` and a custom scheduler's commands may name files there.
    let _ = place::enter(&invocation.directory);

    let mut opening = run.take_over(record, changes)?;
    if lacks_tasks && will_run {
        say(format_args!(
            "warning: the run's stdin had not ended, so any task after the first {total} is missing"
        ));
    }
    if takes_environment {
        drift::take_environment(&mut opening)?;
    } else if keeps_environment {
        drift::keep_environment(&mut opening)?;
    }
    opening.note(Note::Invocation, &invocation)?;
    opening.note(Note::ChangedKeys, &changed_keys)?;
    if changes.purpose == Purpose::Serve {
        opening.note(Note::IsStopping, &false)?;
    }
    Ok(opening)
}

/// What the run goes on with, and those keys of `coaster set` that no new option replaces.
fn with_options(
    run: &Vacant,
    core: &CoreArgs,
    changes: &Changes,
) -> Result<(RunRecord, Invocation, Vec<Settings>)> {
    let earlier = run.record()?;
    let mut invocation: Invocation =
        run.note(Note::Invocation)?.ok_or(Problem::new("the run was never started"))?;
    let mut changed: Vec<Settings> = run.note(Note::ChangedKeys)?.unwrap_or_default();
    let jobs = core.jobs.or(earlier.max_running.and_then(NonZeroU32::new));
    let mut record = RunRecord {
        max_running: jobs.map(NonZeroU32::get),
        max_failures: core.failure_limit().or(earlier.max_failures),
        start_delay: core.start_delay(earlier.start_delay),
        ..earlier
    };
    if changes.purpose == Purpose::Cancel {
        return Ok((record, invocation, changed));
    }
    let (new, mut given) = (&core.sites, Settings::default());
    new.apply(&mut given)?;
    let moves = new.sites.is_some() || given.keys.contains_key("scheduler");
    changed
        .iter_mut()
        .for_each(|site| site.keys.retain(|key, _| !moves && !given.keys.contains_key(key)));
    invocation.sites = new.after(&invocation.sites)?;
    let (options, mut sites) =
        match invocation.sites.file().filter(|file| !file.is_file() && new.sites.is_none()) {
            None => (&invocation.sites, invocation.sites.chosen_for(jobs)?),
            Some(file) => {
                say(format_args!(
                    "warning: {} has gone, so the sites are as they were",
                    file.display()
                ));
                (new, new.choose(record.sites)?)
            }
        };
    for change in &changed {
        sites
            .iter_mut()
            .filter(|site| site.name == change.name)
            .for_each(|site| site.keys.extend(change.keys.clone()));
    }
    record.sites = options.ready(sites, jobs)?;
    Ok((record, invocation, changed))
}
