//! `coaster run` and `coaster serve`: a new run.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};

use coaster_engine::problem::Result;
use coaster_engine::units::Bytes;
use coaster_service::config::Settings;
use coaster_service::driver::Signals;
use coaster_service::net::{Ownership, Vacancy};
use coaster_service::place;
use coaster_service::store::{RunDir, RunRecord, Store};

use super::dry_run::dry_run;
use super::reporter::Style;
use super::resume::{Changes, take_over};
use super::start::{
    CoreArgs, Invocation, More, Prepared, Work, filled, prepare, unless_interrupted,
};
use super::task_args::{TaskArgs, WantsArgs};
use super::{Exit, drift, intake, say};

#[derive(clap::Args)]
pub(super) struct RunArgs {
    #[command(flatten)]
    tasks: TaskArgs,
    /// Keep the run here [default: a new directory under ./coaster-runs]
    #[arg(long, value_name = "RUN")]
    dir: Option<PathBuf>,
    /// Print the pilots that would be submitted first, and the node-hours; submit nothing
    #[arg(long, conflicts_with = "detach")]
    dry_run: bool,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    keeping: Keeping,
    #[command(flatten)]
    pub(super) core: CoreArgs,
    #[command(flatten, next_help_heading = "For tasks that do not say")]
    wants: WantsArgs,
}

#[derive(clap::Args)]
struct Keeping {
    /// Keep so much of each task's stdout, and of its stderr
    #[arg(long, value_name = "SIZE", default_value = "1G")]
    max_output: Bytes,
}

fn new_record(core: &CoreArgs, keeping: &Keeping) -> Result<RunRecord> {
    let sites = core.sites.runnable(core.jobs)?;
    // Old PBS allows a job's name 15 characters, and a pilot's number takes up to six.
    let may_be_pbs = |site: &Settings| {
        site.leaves_scheduler_open() || site.site().is_ok_and(|site| site.scheduler.is_pbs())
    };
    let stem = if sites.iter().any(may_be_pbs) { "co" } else { "coaster-" };
    Ok(RunRecord {
        job_prefix: format!("{stem}{:06x}-", fastrand::u32(..1 << 24)),
        created: coaster_service::clock::now().seconds(),
        max_running: core.jobs.map(NonZeroU32::get),
        max_failures: core.max_failures.map(NonZeroU64::get),
        max_output: keeping.max_output.0.min(1 << 60),
        sites,
    })
}

/// A directory for a new run, which may be one that an earlier core left before it had started.
async fn claim(path: Option<&Path>, record: &RunRecord) -> Result<(RunDir, Ownership)> {
    let sites = record.config()?.sites;
    if let Some(dir) = path.map(RunDir::at).transpose()?.filter(RunDir::is_unstarted) {
        let vacancy = Vacancy::confirm(&dir).await.map_err(|_| dir.in_use())?;
        dir.make_folders()?;
        let ownership = Ownership::claim(&dir, vacancy, &sites)?;
        if !dir.is_unstarted() {
            return Err(dir.in_use());
        }
        dir.remove_record();
        return Ok((dir, ownership));
    }
    // From here on, a signal must leave nothing behind.
    Signals::catch()?;
    let dir = RunDir::create(path)?;
    let ownership =
        Ownership::claim(&dir, Vacancy::default(), &sites).inspect_err(|_| dir.discard())?;
    Ok((dir, ownership))
}

async fn create(
    path: Option<&Path>,
    record: &RunRecord,
    core: &CoreArgs,
    fill: impl FnOnce(&mut Store) -> Result<Work> + Send + 'static,
) -> Result<Prepared> {
    let (dir, ownership) = claim(path, record).await?;
    let fence = ownership.fence();
    let preparing = async {
        let mut store = Store::create(&dir, record)?;
        let invocation = Invocation { directory: place::directory()?, sites: core.sites.pinned()? };
        store.set_meta("invocation", &invocation)?;
        let (store, work) = filled(store, fill).await?;
        prepare(record, ownership, store, work).await
    };
    let discard = || {
        if fence.loss().is_none() {
            dir.discard();
        }
    };
    unless_interrupted(preparing, discard).await.inspect_err(|_| discard())
}

pub(super) async fn run(
    RunArgs { tasks, dir, dry_run: is_dry, style, keeping, core, wants }: RunArgs,
) -> Result<Exit> {
    let source = tasks.source()?;
    let files = drift::files_of(&source);
    // A detached run gives its stdin up.
    let tasks =
        source.open(&intake::reading(dir.as_deref(), !is_dry && !core.detach.is_detached))?;
    let record = new_record(&core, &keeping)?;
    if is_dry {
        let dir = RunDir::at(&dir.unwrap_or("coaster-runs/NNN".into()))?;
        return unless_interrupted(dry_run(&dir, &record, tasks, wants.wants()), || ()).await;
    }
    let fill = move |store: &mut Store| {
        let work = intake::read(tasks, wants.wants(), store)?;
        drift::note_files(store, &files).map(|()| work)
    };
    create(dir.as_deref(), &record, &core, fill).await?.start(style, core.detach).await
}

#[derive(clap::Args)]
pub(super) struct ServeArgs {
    /// Keep the service here. If it holds one that has ended, that goes on
    #[arg(long, value_name = "RUN")]
    dir: PathBuf,
    #[command(flatten)]
    keeping: Keeping,
    #[command(flatten)]
    pub(super) core: CoreArgs,
}

pub(super) async fn serve(ServeArgs { dir, keeping, mut core }: ServeArgs) -> Result<Exit> {
    let prepared = match RunDir::find(Some(&dir)) {
        Ok(dir) if !dir.is_unstarted() => {
            let vacancy = Vacancy::confirm(&dir).await?;
            take_over(&dir, vacancy, &core, Changes::default(), More::Submissions).await?
        }
        _ => {
            // One submitter's mistake must not end it for the next.
            core.max_failures = core.max_failures.or(Some(NonZeroU64::MAX));
            let work = Work { more: More::Submissions, ..Work::default() };
            let fill = |store: &mut Store| store.set_meta("is_service", &true).map(|()| work);
            create(Some(&dir), &new_record(&core, &keeping)?, &core, fill).await?
        }
    };
    say(format_args!("{} takes tasks from `coaster submit`, until `coaster stop`", dir.display()));
    let exit =
        prepared.start(Style { hides_output: true, ..Style::default() }, core.detach).await?;
    // Failed tasks are their submitters' to hear of.
    Ok(if exit == Exit::TasksFailed { Exit::Success } else { exit })
}
