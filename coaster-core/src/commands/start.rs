//! What `run`, `resume` and `serve` share: from a store that is ready, to the run's end.

use std::collections::BTreeSet;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::site::{Site, SiteCapacity};
use coaster_engine::{Config, Ending, Event, SiteId, misfit};
use coaster_service::agent::Agent;
use coaster_service::driver::{Gateway, Inbox, Inputs, News, Service, Signals};
use coaster_service::intake::{Demands, Origin};
use coaster_service::messages::say_in_parting;
use coaster_service::net::Ownership;
use coaster_service::relay::{Remote, prompts};
use coaster_service::scheduler::Surroundings;
use coaster_service::store::{Added, RunDir, RunRecord, Store};
use futures_util::future::{LocalBoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout, timeout_at};

use super::detach::DetachArgs;
use super::reporter::{Reporter, Style};
use super::{Exit, SiteArgs, abandoned, intake, say};
use crate::input::Tasks;

/// Once one site has answered, the run waits this long for the others before it starts.
const SURVEY_PATIENCE: Duration = Duration::from_secs(2);
/// And says so after this long, if none has.
const SURVEY_SILENCE: Duration = Duration::from_secs(10);

/// How long output may hold up a core that has been told to go.
const PRINTING_PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Args, Default)]
pub(super) struct CoreArgs {
    /// Run at most N tasks at once. On this machine, N is the number of slots
    #[arg(short = 'j', long, value_name = "N")]
    pub(super) jobs: Option<NonZeroU32>,
    /// Start no more tasks once N have failed [default: stop if a run's first 100 all fail]
    #[arg(long, value_name = "N")]
    pub(super) max_failures: Option<NonZeroU64>,
    #[command(flatten)]
    pub(super) detach: DetachArgs,
    #[command(flatten)]
    pub(super) sites: SiteArgs,
}

/// Kept in the store, so that a later core reads the site file as this one did.
#[derive(Serialize, Deserialize)]
pub(super) struct Invocation {
    pub(super) directory: PathBuf,
    pub(super) sites: SiteArgs,
}

/// What a core is to do with its store.
#[derive(Default)]
pub(super) struct Work {
    pub(super) added: Added,
    pub(super) demands: Demands,
    pub(super) more: More,
    /// The variables that a resumed run started with.
    pub(super) inherited: Option<Surroundings>,
}

impl Work {
    pub(super) fn surroundings(&self) -> Surroundings {
        self.inherited.clone().unwrap_or_else(Surroundings::now)
    }
}

#[derive(Default)]
pub(super) enum More {
    #[default]
    Nothing,
    Stdin(Tasks, Arc<Origin>),
    Submissions,
    /// It only clears the pilots away.
    Cancellation,
}

type Surveys = FuturesUnordered<LocalBoxFuture<'static, (SiteId, Result<SiteCapacity>)>>;

/// A run whose tasks and sites have been checked, and that has submitted nothing yet.
pub(super) struct Prepared {
    config: Config,
    store: Store,
    ownership: Ownership,
    work: Work,
    gateways: Vec<Gateway>,
    inbox: (Inbox, Inputs),
    offers: Vec<Option<Result<SiteCapacity>>>,
    slow_surveys: Surveys,
}

pub(super) async fn prepare(
    record: &RunRecord,
    ownership: Ownership,
    mut store: Store,
    work: Work,
) -> Result<Prepared> {
    ownership.fence().check()?;
    let mut env: BTreeSet<_> = store.meta("core_env")?.unwrap_or_default();
    env.extend(intake::context()?.env);
    store.set_meta("core_env", &env)?;
    let config = Config { env: env.into_iter().collect(), ..record.config()? };
    let (inbox, dir) = (Inbox::new()?, store.dir().clone());
    // Before any login, since a relay's workers call at once.
    inbox.0.handle.send(Event::Inherited(store.past()?));
    work.added
        .iter()
        .for_each(|(&queue, &count)| inbox.0.handle.send(Event::Added { queue, count }));
    let gateways =
        open_gateways(&dir, record, &dir.access().pem()?, &work.surroundings(), &inbox.0)?;
    let in_use = store.sites_in_use()?;
    let checked = async {
        let (offers, slow_surveys) = survey(&config.sites, &gateways).await?;
        let usable =
            config.sites.iter().zip(&offers).filter(|(_, offer)| !matches!(offer, Some(Err(_))));
        let usable = usable
            .map(|(site, offer)| (site, offer.as_ref().and_then(|offer| offer.as_ref().ok())));
        work.demands.check(|wants| misfit(wants, usable.clone()))?;
        // Workers that wait behind a password prompt must not be given up for lost.
        if config.sites.iter().any(|site| site.ssh.is_some() && in_use.contains(&site.name)) {
            prompts::answered().await;
        }
        ownership.fence().check()?;
        store.set_meta("run", record)?;
        store.start_journal().map(|()| (offers, slow_surveys))
    };
    match checked.await {
        Ok((offers, slow_surveys)) => {
            Ok(Prepared { config, store, ownership, work, gateways, inbox, offers, slow_surveys })
        }
        Err(problem) => {
            let unused =
                config.sites.iter().zip(&gateways).filter(|(site, _)| !in_use.contains(&site.name));
            join_all(unused.map(|(_, gateway)| gateway.dismiss(false))).await;
            Err(problem)
        }
    }
}

/// Reads the input on another thread, so that this one hears signals.
pub(super) async fn filled(
    mut store: Store,
    fill: impl FnOnce(&mut Store) -> Result<Work> + Send + 'static,
) -> Result<(Store, Work)> {
    tokio::task::spawn_blocking(move || fill(&mut store).map(|work| (store, work))).await?
}

/// An ssh ignores Ctrl-C, so one that is still logging in must be ended from here.
pub(super) async fn unless_interrupted<T>(
    work: impl Future<Output = Result<T>>,
    undo: impl FnOnce(),
) -> Result<T> {
    let signals = Signals::catch()?;
    let exit = tokio::select! {
        biased;
        () = signals.interrupt.cancelled() => Exit::Interrupted,
        () = signals.terminate.cancelled() => Exit::Terminated,
        done = work => return done,
    };
    undo();
    std::process::exit(exit as i32)
}

/// A remote site logs in when it is first asked something.
pub(super) fn open_gateways(
    dir: &RunDir,
    record: &RunRecord,
    key: &str,
    surroundings: &Surroundings,
    inbox: &Inbox,
) -> Result<Vec<Gateway>> {
    let mut gateways = Vec::new();
    for (index, settings) in record.sites.iter().enumerate() {
        let site = settings.site()?;
        if site.ssh.is_none() {
            gateways.push(Gateway::Near(Rc::new(Agent::new(site, dir, surroundings.clone())?)));
            continue;
        }
        let remote = Rc::new(Remote::new(
            SiteId(index),
            settings,
            &record.job_prefix,
            key.to_owned(),
            inbox,
        )?);
        gateways.push(Gateway::Far(remote));
    }
    Ok(gateways)
}

/// Asks all sites at once what they offer. Fails only if none is of use.
async fn survey(
    sites: &[Site],
    gateways: &[Gateway],
) -> Result<(Vec<Option<Result<SiteCapacity>>>, Surveys)> {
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
        None => match timeout(SURVEY_SILENCE, surveys.next()).await {
            Ok(answer) => answer,
            Err(_) => {
                let silent = sites.iter().zip(&offers).filter(|(_, offer)| offer.is_none());
                for (site, _) in silent.filter(|_| !prompts::is_any_open()) {
                    say(format_args!("site {}: still waiting for it to answer", site.name));
                }
                surveys.next().await
            }
        },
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
    pub(super) async fn start(self, mut style: Style, detach: DetachArgs) -> Result<Exit> {
        let Prepared { config, store, ownership, work, gateways, inbox, offers, mut slow_surveys } =
            self;
        for gateway in &gateways {
            if let Gateway::Near(agent) = gateway
                && let Some(hint) = agent.manual_hint()
            {
                say(format_args!("site {}: {hint}", agent.site().name));
            }
        }
        let ((news, told), handle) = (std::sync::mpsc::channel(), inbox.0.handle.clone());
        for (index, offer) in offers.into_iter().enumerate() {
            offer
                .into_iter()
                .for_each(|offer| handle.send(Event::Surveyed(SiteId(index), offer.map(Box::new))));
        }
        if detach.is_detached {
            Signals::catch()?.interrupt.run_until_cancelled(prompts::answered()).await;
        }
        if !style.is_silent {
            for neighbour in store.dir().neighbours() {
                let news = news.clone();
                tokio::task::spawn_local(async move {
                    let warning = abandoned::warning(&neighbour).await?;
                    news.send(News::Warn(warning)).ok()
                });
            }
        }
        style.hides_output |= detach.is_detached;
        store.keep_overflow(style.prints());
        let (dir, since) = (store.dir().clone(), store.printouts());
        if since > 0 && style.prints() {
            let note = "the output of tasks that ended earlier is not printed again; `coaster output` has it";
            let _ = news.send(News::Tell(note.to_owned()));
        }
        let mut service = Service::new(config, gateways, inbox, store, ownership, news)?;
        detach.let_go(&dir)?;
        let reporter = Reporter::start(dir, style, since, told, service.storage(), handle.clone())?;
        let mut feeder = None;
        match work.more {
            More::Nothing => {
                handle.send(Event::InputClosed);
                service.storage().close_input();
            }
            More::Stdin(tasks, origin) => {
                feeder = Some(tokio::task::spawn_local(intake::stream(
                    tasks,
                    origin,
                    service.storage(),
                )));
            }
            More::Submissions => {}
            More::Cancellation => handle.send(Event::End(Ending::Cancelled)),
        }
        tokio::task::spawn_local(async move {
            while let Some((site, offer)) = slow_surveys.next().await {
                handle.send(Event::Surveyed(site, offer.map(Box::new)));
            }
        });

        let (ending, status) = service.run().await;
        let signals = Signals::catch()?;
        let patience = || async {
            // The pilots that were left can get no new core until this one has gone.
            if !matches!(ending, Ending::Left(_)) {
                signals.any().await;
            }
            tokio::time::sleep(PRINTING_PATIENCE).await;
        };
        let printing = async {
            tokio::select! {
                was_printed = reporter.finished() => Some(was_printed),
                () = patience() => None,
            }
        };
        let printed = service.linger(printing).await;
        let closed = service.close().await;
        let bad_line = feeder.and_then(FutureExt::now_or_never).and_then(|fed| fed.ok()?.err());
        let mut last_words =
            Vec::from_iter(closed.err().map(|problem| format!("warning: {problem}")));
        if let Some(problem) = &bad_line {
            last_words.push(format!(
                "error: {problem}\n  the tasks before that line were taken, and no others"
            ));
        }
        if printed.is_none() {
            last_words
                .push("not all output was printed; `coaster output` has what was kept".to_owned());
            last_words.into_iter().for_each(say_in_parting);
        } else if !last_words.is_empty() {
            tokio::select! {
                _ = tokio::task::spawn_blocking(|| last_words.into_iter().for_each(say)) => {}
                () = patience() => {}
            }
        }
        Ok(match ending {
            Ending::Interrupted | Ending::Cancelled => Exit::Interrupted,
            Ending::Stopped(_) | Ending::Left(_) => Exit::Unfinished,
            Ending::Complete if bad_line.is_some() => Exit::BadInput,
            Ending::Complete if printed.is_none() && signals.interrupt.is_cancelled() => {
                Exit::Interrupted
            }
            Ending::Complete if printed != Some(true) => Exit::Unfinished,
            Ending::Complete => Exit::of(status.tasks),
        })
    }
}
