//! `coaster run` and `coaster serve`: a new run.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};

use coaster_engine::Status;
use coaster_engine::problem::{Problem, Result};
use coaster_engine::text::{count, quote_all};
use coaster_engine::units::Bytes;
use coaster_service::api::{Run, RunDir, RunRecord, RunState, RunStatus, Start};
use coaster_service::config::Settings;
use coaster_service::driver::{Changes, Note, Opening, Prepared, Purpose, Vacant};
use coaster_service::place;

use super::dry_run::{dry_run, first_commands};
use super::intake::Intake;
use super::reporter::Style;
use super::resume::take_over;
use super::start::{CoreArgs, Invocation, More, host, prepare, unless_interrupted};
use super::task_args::{TaskArgs, WantsArgs};
use super::{Exit, drift, intake, mend, say};
use crate::input::Tasks;

/// So much is kept of the command that started a run, which may list many files.
pub(super) const LONGEST_COMMAND: usize = 4096;

#[derive(clap::Args)]
pub(super) struct RunArgs {
    #[command(flatten)]
    tasks: TaskArgs,
    /// Keep the run here, or mend the one that was started from this file [default: a new directory under ./coaster-runs]
    #[arg(long, value_name = "RUN")]
    dir: Option<PathBuf>,
    /// Print the first commands and pilots, and the node-hours; submit nothing
    #[arg(long, conflicts_with = "detach")]
    dry_run: bool,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    keeping: Keeping,
    #[command(flatten)]
    pub(super) core: CoreArgs,
    #[command(flatten, next_help_heading = "For tasks that do not say")]
    requirements: WantsArgs,
}

#[derive(clap::Args)]
pub(super) struct Keeping {
    /// Keep so much of each task's stdout, and of its stderr
    #[arg(long, value_name = "SIZE", default_value_t = Keeping::USUAL.max_output)]
    max_output: Bytes,
}

impl Keeping {
    pub(super) const USUAL: Keeping = Keeping { max_output: Bytes(1 << 30) };
}

fn new_record(core: &CoreArgs, keeping: &Keeping) -> Result<RunRecord> {
    let sites = core.sites.runnable(core.jobs)?;
    // A job's name may be held to 15 characters, and a pilot's number takes up to six.
    let stem = if sites.iter().any(Settings::needs_short_job_names) { "co" } else { "coaster-" };
    Ok(RunRecord {
        job_prefix: format!("{stem}{:06x}-", fastrand::u32(..1 << 24)),
        created: coaster_service::clock::now().seconds(),
        max_running: core.jobs.map(NonZeroU32::get),
        max_failures: core.failure_limit(),
        max_output: keeping.max_output.0.min(1 << 60),
        start_delay: core.start_delay(None),
        sites,
    })
}

fn start(core: &CoreArgs, invocation: &Invocation) -> Start {
    let words = std::env::args_os().skip(1).filter(|word| word != "--host").map(|word| {
        match word == "--is-detached" {
            true => "--detach".to_owned(),
            false => word.to_string_lossy().into_owned(),
        }
    });
    let ours = || format!("coaster {}", quote_all(&Vec::from_iter(words)));
    Start {
        command: core.client.clone().unwrap_or_else(ours).chars().take(LONGEST_COMMAND).collect(),
        directory: invocation.directory.display().to_string(),
        host: coaster_protocol::access::host_name(),
    }
}

/// A run that is refused or interrupted before it starts leaves nothing behind.
async fn create(
    path: Option<&Path>,
    record: RunRecord,
    core: &CoreArgs,
    fill: impl AsyncFnOnce(Opening) -> Result<(Opening, More)>,
) -> Result<(Prepared, More)> {
    let (mut opening, discard) = Opening::create(path, record).await?;
    let preparing = async {
        let invocation = Invocation { directory: place::directory()?, sites: core.sites.pinned()? };
        opening.note(Note::Invocation, &invocation)?;
        opening.note(Note::Start, &start(core, &invocation))?;
        let (opening, more) = fill(opening).await?;
        Ok((prepare(opening).await?, more))
    };
    unless_interrupted(preparing, &discard).await.inspect_err(|_| discard())
}

pub(super) async fn run(
    RunArgs { tasks, dir, dry_run: is_dry, style, keeping, core, requirements }: RunArgs,
) -> Result<Exit> {
    let source = tasks.source(style.tag)?;
    let files = drift::files_of(&source);
    let tasks = source.open(&intake::reading(dir.as_deref(), !is_dry && core.may_stream()))?;
    let record = new_record(&core, &keeping)?;
    if is_dry {
        let dir = RunDir::at(&dir.unwrap_or("coaster-runs/NNN".into()))?;
        let (whole, commands) = first_commands(Tasks { is_stdin: false, ..tasks });
        let opening = Opening::for_dry_run(record)?;
        let planning = async {
            let read =
                intake::read(whole, requirements.requirements(), Vec::new(), opening).await?;
            dry_run(read.opening, commands.try_iter().collect(), &dir).await
        };
        return unless_interrupted(planning, || ()).await;
    }
    if let Some(run) = mend::run_of(dir.as_deref(), &files).await? {
        let prepared = mend::mend(run, tasks, requirements.requirements(), files, &core).await?;
        return host(prepared, More::Nothing, style, &core).await;
    }
    let fill = async |opening| {
        let Intake { opening, stdin, .. } =
            intake::read(tasks, requirements.requirements(), files, opening).await?;
        Ok((opening, stdin.map_or(More::Nothing, More::Stdin)))
    };
    let (prepared, more) = create(dir.as_deref(), record, &core, fill).await?;
    host(prepared, more, style, &core).await
}

#[derive(clap::Args)]
pub(super) struct ServeArgs {
    /// Keep the service here. If it holds one that has ended, that goes on [default: a new directory under ./coaster-runs]
    run: Option<PathBuf>,
    /// The same, as an option
    #[arg(long, value_name = "RUN", conflicts_with = "run")]
    dir: Option<PathBuf>,
    /// The command line of the program whose own service this is.
    #[arg(long, hide = true, require_equals = true)]
    client: Option<String>,
    #[command(flatten)]
    keeping: Keeping,
    #[command(flatten)]
    pub(super) core: CoreArgs,
}

pub(super) async fn serve(
    ServeArgs { run, dir, client, keeping, mut core }: ServeArgs,
) -> Result<Exit> {
    let style = Style { quiet: client.is_some(), ..Style::default() };
    let path = run.or(dir);
    if client.is_some()
        && path.is_some()
        && let Ok(dir) = RunDir::find(path.as_deref())
    {
        refuse_leftovers(dir).await?;
    }
    core.client = client;
    let prepared = open_service(path.as_deref(), &keeping, &mut core).await?;
    if !style.quiet {
        say_that_it_is_open(prepared.dir());
    }
    host_service(prepared, More::Submissions, style, &core).await
}

/// They would run ahead of the client's own, with nobody to take their results.
async fn refuse_leftovers(dir: RunDir) -> Result<()> {
    if dir.is_unstarted() {
        return Ok(());
    }
    let word = dir.word();
    let RunStatus { status: Status { tasks, .. }, state, .. } =
        Run::open(dir).await?.status().await?;
    let left = tasks.total() - tasks.finished();
    if left == 0 || state == RunState::Running {
        return Ok(());
    }
    let what = format!("{word} has {} of an earlier run", count(left, "unfinished task"));
    Err(Problem::new(what).remedy(format!(
        "choose another directory, or remove this run with `coaster clean {word}`"
    )))
}

pub(super) fn say_that_it_is_open(dir: &RunDir) {
    let dir = dir.word();
    say(format_args!("{dir} takes tasks from `coaster submit {dir}`, until `coaster stop {dir}`"));
}

/// The one that `path` holds, or else a new one.
pub(super) async fn open_service(
    path: Option<&Path>,
    keeping: &Keeping,
    core: &mut CoreArgs,
) -> Result<Prepared> {
    if let Some(Ok(dir)) = path.map(|path| RunDir::find(Some(path)))
        && !dir.is_unstarted()
    {
        let changes = Changes { purpose: Purpose::Serve, ..Changes::default() };
        return take_over(Vacant::confirm(&dir).await?, core, &changes, false).await;
    }
    // One submitter's mistake must not end it for the next.
    core.max_failures = core.max_failures.or(Some(NonZeroU64::MAX));
    let fill = async |mut opening: Opening| {
        opening.note(Note::IsService, &true).map(|()| (opening, More::Submissions))
    };
    Ok(create(path, new_record(core, keeping)?, core, fill).await?.0)
}

pub(super) async fn host_service(
    prepared: Prepared,
    more: More,
    style: Style,
    core: &CoreArgs,
) -> Result<Exit> {
    let exit = host(prepared, more, Style { hides_output: true, ..style }, core).await?;
    // Failed tasks are their submitters' to hear of.
    Ok(if exit == Exit::TasksFailed { Exit::Success } else { exit })
}
