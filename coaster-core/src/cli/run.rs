//! `coaster run`.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{LocalBoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, timeout_at};

use super::dry_run::dry_run;
use super::intake::{self, Intake};
use super::reporter::{Reporter, Style};
use super::task_args::{TaskArgs, WantsArgs};
use super::{Exit, SiteArgs, say};
use crate::engine::{Config, Ending, Event, SiteId};
use crate::problem::{Problem, Result};
use crate::service::{Agent, Gateway, Inbox, Inputs, Ownership, Remote, Service, paths_for};
use crate::site::{Offer, Site};
use crate::store::{RunDir, RunRecord, Store};
use crate::task::{Tasks, Wants};
use crate::units::Time;

/// Once one site has answered, the run waits this long for the others before it starts.
const SURVEY_PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(super) struct RunArgs {
    #[command(flatten)]
    tasks: TaskArgs,
    /// Keep the run here [default: a new directory under ./coaster-runs]
    #[arg(long, value_name = "RUN")]
    dir: Option<PathBuf>,
    /// Run at most N tasks at once. On this machine, N is the number of slots
    #[arg(short = 'j', long, value_name = "N")]
    jobs: Option<NonZeroU32>,
    /// Start no more tasks once N have failed [default: stop if the first 100 all fail]
    #[arg(long, value_name = "N")]
    max_failures: Option<NonZeroU64>,
    /// Print the pilots that would be submitted first, and the node-hours; submit nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    wants: WantsArgs,
    #[command(flatten)]
    sites: SiteArgs,
}

pub(super) async fn run(arguments: RunArgs) -> Result<Exit> {
    let record = RunRecord {
        job_prefix: format!("coaster-{:06x}-", fastrand::u32(..1 << 24)),
        created: Time::now().seconds(),
        max_running: arguments.jobs.map(NonZeroU32::get),
        max_failures: arguments.max_failures.map(NonZeroU64::get),
        sites: Vec::new(),
    };
    let tasks = arguments.tasks.source()?.open()?;
    let record = RunRecord { sites: arguments.sites.runnable(arguments.jobs)?, ..record };
    if arguments.dry_run {
        let dir = RunDir::at(&arguments.dir.unwrap_or("coaster-runs/NNN".into()))?;
        return unless_interrupted(dry_run(&dir, &record, tasks, &arguments.wants.wants()), || ())
            .await;
    }
    let dir = RunDir::create(arguments.dir.as_deref())?;
    let prepared =
        unless_interrupted(prepare(&dir, &record, tasks, &arguments.wants.wants()), || {
            dir.discard()
        })
        .await;
    prepared.inspect_err(|_| dir.discard())?.start(arguments.style).await
}

type Surveys = FuturesUnordered<LocalBoxFuture<'static, (SiteId, Result<Offer>)>>;

/// A run whose input and sites have been checked, and that has submitted nothing yet.
struct Prepared {
    config: Config,
    store: Store,
    ownership: Ownership,
    intake: Intake,
    gateways: Vec<Gateway>,
    inbox: (Inbox, Inputs),
    offers: Vec<Option<Result<Offer>>>,
    slow_surveys: Surveys,
}

async fn prepare(
    dir: &RunDir,
    record: &RunRecord,
    tasks: Tasks,
    defaults: &Wants,
) -> Result<Prepared> {
    let config = record.config()?;
    let sites = &config.sites;
    let ownership = Ownership::claim(dir, sites)?;
    let inbox = Inbox::new()?;
    let mut store = Store::create(dir, record)?;
    let intake = Intake::read(tasks, defaults, &mut store)?;
    let gateways = open_gateways(dir, record, &dir.access().pem()?, &inbox.0).await?;
    let checked = async {
        let (offers, slow_surveys) = survey(sites, &gateways).await?;
        let usable = sites.iter().zip(&offers).filter(|(_, offer)| !matches!(offer, Some(Err(_))));
        intake
            .check_fit(usable.map(|(site, offer)| {
                (site, offer.as_ref().and_then(|offer| offer.as_ref().ok()))
            }))?;
        store.start_journal().map(|()| (offers, slow_surveys))
    };
    match checked.await {
        Ok((offers, slow_surveys)) => {
            Ok(Prepared { config, store, ownership, intake, gateways, inbox, offers, slow_surveys })
        }
        Err(problem) => {
            join_all(gateways.iter().map(|gateway| gateway.dismiss(false))).await;
            Err(problem)
        }
    }
}

/// An ssh ignores Ctrl-C, so one that is still logging in must be ended from here.
async fn unless_interrupted<T>(work: impl Future<Output = T>, undo: impl FnOnce()) -> T {
    // The handler is installed only once the work has had to wait, since it would deafen a blocking read.
    tokio::select! { biased; done = work => return done, _ = tokio::signal::ctrl_c() => {} }
    undo();
    std::process::exit(Exit::Interrupted as i32)
}

/// On a terminal, remote sites log in here and in turn, so that their prompts do not mix.
pub(super) async fn open_gateways(
    dir: &RunDir,
    record: &RunRecord,
    key: &str,
    inbox: &Inbox,
) -> Result<Vec<Gateway>> {
    let mut gateways = Vec::new();
    for (index, settings) in record.sites.iter().enumerate() {
        let site = settings.site()?;
        if site.ssh.is_none() {
            gateways.push(Gateway::Near(Rc::new(Agent::new(site, paths_for(dir)?))));
            continue;
        }
        let remote = Rc::new(Remote::new(
            SiteId(index),
            settings,
            &record.job_prefix,
            key.to_owned(),
            inbox,
        )?);
        if std::fs::File::open("/dev/tty").is_ok() {
            let _ = remote.log_in().await;
        }
        gateways.push(Gateway::Far(remote));
    }
    Ok(gateways)
}

/// Asks all sites at once what they offer. Fails only if none is of use.
async fn survey(
    sites: &[Site],
    gateways: &[Gateway],
) -> Result<(Vec<Option<Result<Offer>>>, Surveys)> {
    let surveys = gateways.iter().cloned().enumerate();
    let mut surveys: Surveys = surveys
        .map(|(index, gateway)| {
            async move { (SiteId(index), gateway.prepare().await) }.boxed_local()
        })
        .collect();
    let mut offers = vec![None; sites.len()];
    let mut deadline = None;
    while let Some((site, offer)) = match deadline {
        Some(deadline) => timeout_at(deadline, surveys.next()).await.ok().flatten(),
        None => surveys.next().await,
    } {
        deadline = deadline.or(offer.is_ok().then(|| Instant::now() + SURVEY_PATIENCE));
        offers[site.0] = Some(offer);
    }
    let problems = sites.iter().zip(&offers).filter(|_| deadline.is_none());
    let problems = problems.filter_map(|(site, offer)| {
        Some(offer.clone()?.err()?.at(format_args!("site {}", site.name)))
    });
    problems.reduce(Problem::and).map_or(Ok((offers, surveys)), Err)
}

impl Prepared {
    async fn start(self, style: Style) -> Result<Exit> {
        let Prepared {
            config,
            store,
            ownership,
            intake,
            gateways,
            inbox,
            offers,
            mut slow_surveys,
        } = self;
        let dir = store.dir().clone();
        for gateway in &gateways {
            if let Gateway::Near(agent) = gateway
                && let Some(hint) = agent.manual_hint()
            {
                say(format_args!("site {}: {hint}", agent.site().name));
            }
        }
        let ((news, told), handle) = (std::sync::mpsc::channel(), inbox.0.handle.clone());
        let mut service = Service::new(config, gateways, inbox, store, ownership, news)?;
        let reporter = Reporter::start(dir, style, told, service.storage(), handle.clone())?;

        intake
            .added
            .into_iter()
            .for_each(|(shape, count)| handle.send(Event::Added { shape, count }));
        for (index, offer) in offers.into_iter().enumerate() {
            offer.into_iter().for_each(|offer| handle.send(Event::Surveyed(SiteId(index), offer)));
        }
        let feeder = intake.rest.map(|rest| {
            tokio::task::spawn_local(intake::stream(
                rest,
                intake.submission,
                service.storage(),
                handle.clone(),
            ))
        });
        if feeder.is_none() {
            handle.send(Event::InputClosed);
        }
        tokio::task::spawn_local(async move {
            while let Some((site, offer)) = slow_surveys.next().await {
                handle.send(Event::Surveyed(site, offer));
            }
        });

        let (ending, status) = service.run().await;
        let was_printed = service.linger(reporter.finished()).await;
        let closed = service.close().await;
        let bad_line = feeder.and_then(FutureExt::now_or_never).and_then(|fed| fed.ok()?.err());
        if let Some(problem) = &bad_line {
            say(format_args!(
                "error: {problem}\n  the tasks before that line were run, and none after it"
            ));
        }
        if let Err(problem) = closed {
            say(format_args!("warning: {problem}"));
        }
        Ok(match ending {
            Ending::Interrupted | Ending::Cancelled => Exit::Interrupted,
            Ending::Stopped(_) => Exit::Unfinished,
            Ending::Complete if bad_line.is_some() => Exit::BadInput,
            Ending::Complete if !was_printed => Exit::Unfinished,
            Ending::Complete if status.tasks.done < status.tasks.total() => Exit::TasksFailed,
            Ending::Complete => Exit::Success,
        })
    }
}
