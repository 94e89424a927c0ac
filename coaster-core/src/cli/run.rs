//! `coaster run` and `coaster serve`: a new run.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};

use super::dry_run::dry_run;
use super::reporter::Style;
use super::resume::{Changes, take_over};
use super::start::{CoreArgs, Invocation, More, Prepared, Work, prepare, unless_interrupted};
use super::task_args::{TaskArgs, WantsArgs};
use super::{Exit, intake, say};
use crate::problem::Result;
use crate::service::Ownership;
use crate::store::{RunDir, RunRecord, Store};
use crate::task::Tasks;
use crate::units::{Bytes, Time};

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
    Ok(RunRecord {
        job_prefix: format!("coaster-{:06x}-", fastrand::u32(..1 << 24)),
        created: Time::now().seconds(),
        max_running: core.jobs.map(NonZeroU32::get),
        max_failures: core.max_failures.map(NonZeroU64::get),
        max_output: keeping.max_output.0.min(1 << 60),
        sites: core.sites.runnable(core.jobs)?,
    })
}

async fn create(
    path: Option<&Path>,
    record: &RunRecord,
    core: &CoreArgs,
    fill: impl FnOnce(&mut Store) -> Result<Work>,
) -> Result<Prepared> {
    let dir = RunDir::create(path)?;
    let preparing = async {
        let ownership = Ownership::claim(&dir, &record.config()?.sites)?;
        let mut store = Store::create(&dir, record)?;
        let invocation =
            Invocation { directory: std::env::current_dir()?, sites: core.sites.pinned()? };
        store.set_meta("invocation", &invocation)?;
        let work = fill(&mut store)?;
        prepare(record, ownership, store, work).await
    };
    unless_interrupted(preparing, || dir.discard()).await.inspect_err(|_| dir.discard())
}

pub(super) async fn run(
    RunArgs { tasks, dir, dry_run: is_dry, style, keeping, core, wants }: RunArgs,
) -> Result<Exit> {
    let tasks = tasks.source()?.open()?;
    let record = new_record(&core, &keeping)?;
    if is_dry {
        let dir = RunDir::at(&dir.unwrap_or("coaster-runs/NNN".into()))?;
        return unless_interrupted(dry_run(&dir, &record, tasks, wants.wants()), || ()).await;
    }
    // A detached run gives its stdin up.
    let tasks = Tasks { is_stdin: tasks.is_stdin && !core.detach.is_detached, ..tasks };
    let fill = |store: &mut Store| intake::read(tasks, wants.wants(), store);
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
        Ok(dir) => take_over(&dir, &core, Changes::default(), More::Submissions).await?,
        Err(_) => {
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
