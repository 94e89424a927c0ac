//! `coaster resume`: a new core for a run whose last one has gone.

use std::num::{NonZeroU32, NonZeroU64};

use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::task::Requirements;
use coaster_engine::text::quote;
use coaster_engine::{Ending, Tally};
use coaster_protocol::TaskId;
use coaster_service::config::Settings;
use coaster_service::intake::Samples;
use coaster_service::net::{Ownership, Vacancy};
use coaster_service::place;
use coaster_service::store::{RunDir, RunRecord, Store};

use super::inspect::Which;
use super::reporter::Style;
use super::start::{CoreArgs, Invocation, More, Prepared, Work, prepare, unless_interrupted};
use super::task_args::WantsArgs;
use super::{Exit, SiteArgs, drift, say};

#[derive(clap::Args)]
pub(super) struct ResumeArgs {
    #[command(flatten)]
    which: Which,
    /// Run the failed tasks again too
    #[arg(long)]
    failed: bool,
    /// Run these tasks again too, however they ended
    #[arg(long, value_name = "ID", num_args = 1.., value_delimiter = ',')]
    task: Vec<u32>,
    /// Give the unfinished tasks this shell's environment, in place of the one they were submitted with
    #[arg(long)]
    current_env: bool,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    pub(super) core: CoreArgs,
    #[command(flatten, next_help_heading = "For every unfinished task, whatever it says")]
    wants: WantsArgs,
}

#[derive(Default)]
pub(super) struct Changes {
    repeats_failures: bool,
    repeated: Vec<TaskId>,
    takes_environment: bool,
    wants: Requirements,
}

pub(super) async fn resume(
    ResumeArgs { which, failed, task, current_env, style, core, wants }: ResumeArgs,
) -> Result<Exit> {
    let dir = which.dir()?;
    let vacancy = Vacancy::confirm(&dir).await?;
    let store = Store::read(&dir)?;
    drift::warn_of_files(&store)?;
    let tally = store.tally()?;
    if store.ending()? == Some(Ending::Complete) && !(failed && tally.failed > 0) && task.is_empty()
    {
        let hint = match tally {
            Tally { failed: 1.., .. } => "; --failed runs its failed tasks again",
            Tally { cancelled: 1.., .. } => "; --task ID runs a cancelled task again",
            _ => "",
        };
        say(format_args!("{dir} has finished{hint}"));
        return store.verify().map(|()| Exit::of(tally));
    }
    if store.meta("is_service")? == Some(true) {
        let dir = quote(dir.to_string());
        say(format_args!(
            "this finishes the service's tasks and takes no more; `coaster serve --dir {dir}` keeps it open"
        ));
    }
    drop(store);
    let changes = Changes {
        repeats_failures: failed,
        repeated: task.into_iter().map(TaskId).collect(),
        takes_environment: current_env,
        wants: wants.wants(),
    };
    take_over(&dir, vacancy, &core, changes, More::Nothing).await?.start(style, core.detach).await
}

/// Nothing is written before the run is known to be whole, and nothing is kept if it is refused.
pub(super) async fn take_over(
    dir: &RunDir,
    vacancy: Vacancy,
    core: &CoreArgs,
    changes: Changes,
    more: More,
) -> Result<Prepared> {
    let old = Store::read(dir)?;
    // A rival that has just won would make the files seem damaged.
    if let Err(damage) = old.verify() {
        return Vacancy::confirm(dir).await.and(Err(damage));
    }
    let earlier = old.run()?;
    let mut invocation: Invocation =
        old.meta("invocation")?.ok_or(Problem::new("the run was never started"))?;
    let jobs = core.jobs.or(earlier.max_running.and_then(NonZeroU32::new));
    let sites = if matches!(more, More::Cancellation) {
        earlier.sites.clone()
    } else {
        invocation.sites = core.sites.after(&invocation.sites)?;
        sites_now(&invocation.sites, &core.sites, &earlier.sites, jobs)?
    };
    check_pilots_stay_in_reach(&old, &earlier.sites, &sites)?;
    drop(old);
    let record = RunRecord {
        sites,
        max_running: jobs.map(NonZeroU32::get),
        max_failures: core.max_failures.map(NonZeroU64::get).or(earlier.max_failures),
        ..earlier
    };
    // `setup` and a custom scheduler's commands may name files there.
    let _ = place::enter(&invocation.directory);

    dir.make_folders()?;
    let ownership = Ownership::claim(dir, vacancy, &record.config()?.sites)?;
    let mut store = ownership.open_store(dir)?;
    if store.meta("awaits_stdin")? == Some(true) && !matches!(more, More::Cancellation) {
        let total = store.tally()?.total();
        say(format_args!(
            "warning: the run's stdin had not ended, so any task after the first {total} is missing"
        ));
    }
    // Their submitters were told so, and may have submitted them again.
    if matches!(more, More::Submissions) && store.ending()? == Some(Ending::Cancelled) {
        store.cancel_unfinished()?;
    }
    if changes.repeats_failures {
        store.forget_failures()?;
    }
    store.forget_results(&changes.repeated)?;
    // A service's tasks have their submitters' environments, and a remote site's have none of ours.
    let is_compared = matches!(more, More::Nothing)
        && store.meta("is_service")? != Some(true)
        && record.config()?.sites.iter().any(|site| site.ssh.is_none());
    let mut inherited = None;
    if changes.takes_environment {
        drift::take_environment(&mut store)?;
    } else if is_compared {
        inherited = drift::keep_environment(&mut store)?;
    }
    let mut samples = Samples::default();
    let is_checked = !matches!(more, More::Cancellation);
    let added = store.reopen(&changes.wants, |wants, id| {
        if is_checked {
            samples.add(wants, id.0.into());
        }
    })?;
    if !is_checked {
        store.note_cancelled_run()?;
    }
    store.set_meta("invocation", &invocation)?;
    let work = Work { added, demands: samples.finish("task "), more, inherited };
    unless_interrupted(prepare(&record, ownership, store, work), || ()).await
}

fn sites_now(
    all: &SiteArgs,
    new: &SiteArgs,
    stored: &[Settings],
    jobs: Option<NonZeroU32>,
) -> Result<Vec<Settings>> {
    match all.file().filter(|file| !file.is_file() && new.sites.is_none()) {
        None => all.runnable(jobs),
        Some(file) => {
            say(format_args!(
                "warning: {} has gone, so the sites are as they were",
                file.display()
            ));
            new.ready(new.choose(stored.to_vec())?, jobs)
        }
    }
}

/// Another scheduler would take our jobs' ids for those of its own.
fn check_pilots_stay_in_reach(store: &Store, old: &[Settings], new: &[Settings]) -> Result<()> {
    for name in store.sites_in_use()? {
        let place = |sites: &[Settings]| {
            let site = sites.iter().find(|site| site.name == name)?.site().ok()?;
            Some((site.scheduler, site.ssh, site.workdir))
        };
        if place(old) != place(new) {
            let dir = quote(store.dir().to_string());
            return Err(Problem::new("it may still have pilots, so it cannot be dropped or moved")
                .remedy(format!("remove them with `coaster cancel {dir}`, and then resume")))
            .at(format_args!("site {name}"));
        }
    }
    Ok(())
}
