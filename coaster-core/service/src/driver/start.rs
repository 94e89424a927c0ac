//! From a store that is ready to a core that runs: asking the sites, refusing tasks that fit none,
//! and joining the loop to its threads.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::site::{Site, SiteCapacity};
use coaster_engine::{Config, Ending, Engine, Event, SiteId, misfit};
use coaster_protocol::Variables;
use futures_util::future::{LocalBoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout, timeout_at};

use super::errands::Errands;
use super::event_loop::{Core, MESSAGE_BACKLOG, Message, Messages, snapshot};
use super::gateway::{Gateway, Gateways};
use super::opening::{Note, Opening};
use super::serving::{Handle, Server};
use super::signals::Signals;
use super::store_thread;
use crate::api::Snapshot;
use crate::messages::say;
use crate::net::fence::{Loss, abdicate};
use crate::net::ownership::Ownership;
use crate::net::reception::Reception;
use crate::relay::prompts;
use crate::store::{RunDir, Store};

/// Once one site has answered, the run waits this long for the others before it starts.
const SURVEY_PATIENCE: Duration = Duration::from_secs(2);
/// And says so after this long, if none has.
const SURVEY_SILENCE: Duration = Duration::from_secs(10);

type Surveys = FuturesUnordered<LocalBoxFuture<'static, (SiteId, Result<SiteCapacity>)>>;

/// A run whose tasks and sites have been checked, and that has submitted nothing yet.
pub struct Prepared {
    config: Config,
    store: Store,
    ownership: Ownership,
    gateways: Gateways,
    /// What the engine is told before anything else.
    first_events: Vec<Event>,
    slow_surveys: Surveys,
}

/// What a core tells whoever presents its run.
pub struct Feed {
    pub snapshots: watch::Receiver<Arc<Snapshot>>,
    pub messages: mpsc::Receiver<Message>,
    /// Messages that found no room.
    pub dropped: Arc<AtomicU64>,
    /// How many printouts earlier cores made.
    pub printed_before: i64,
}

impl Opening {
    /// `env` is this core's own, which pilots may inherit.
    pub async fn prepare(mut self, env: Variables) -> Result<Prepared> {
        let ownership = self.take_ownership()?;
        let Opening { record, mut store, samples, origin, surroundings, .. } = self;
        ownership.fence().check()?;
        let mut all_env: BTreeSet<_> = store.meta("core_env")?.unwrap_or_default();
        all_env.extend(env);
        store.set_meta("core_env", &all_env)?;
        let config = Config { env: all_env.into_iter().collect(), ..record.config()? };
        let mut first_events = store.first_news()?;
        let gateways =
            Gateways::open(store.dir(), &record, &store.dir().access().pem()?, &surroundings)?;
        let in_use = store.sites_in_use()?;
        let checked = async {
            let (found, slow_surveys) = survey(&config.sites, &gateways.all).await?;
            let usable =
                config.sites.iter().zip(&found).filter(|(_, it)| !matches!(it, Some(Err(_))));
            let usable =
                usable.map(|(site, it)| (site, it.as_ref().and_then(|it| it.as_ref().ok())));
            samples.finish(&origin).check(|wanted| misfit(wanted, usable.clone()))?;
            // Workers that wait behind a password prompt must not be given up for lost.
            if config.sites.iter().any(|site| site.ssh.is_some() && in_use.contains(&site.name)) {
                prompts::answered().await;
            }
            ownership.fence().check()?;
            store.set_meta("run", &record)?;
            store.start_journal()?;
            let surveyed = |(i, it): (_, Option<Result<_>>)| {
                Some(Event::Surveyed(SiteId(i), it?.map(Box::new)))
            };
            first_events.extend(found.into_iter().enumerate().filter_map(surveyed));
            Ok(slow_surveys)
        };
        match checked.await {
            Ok(slow_surveys) => {
                Ok(Prepared { config, store, ownership, gateways, first_events, slow_surveys })
            }
            Err(problem) => {
                let unused = config
                    .sites
                    .iter()
                    .zip(&gateways.all)
                    .filter(|(site, _)| !in_use.contains(&site.name));
                join_all(unused.map(|(_, gateway)| gateway.dismiss(false))).await;
                Err(problem)
            }
        }
    }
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
    let mut found = vec![None; sites.len()];
    let mut deadline = None;
    while let Some((site, answer)) = match deadline {
        Some(deadline) => timeout_at(deadline, surveys.next()).await.ok().flatten(),
        None => match timeout(SURVEY_SILENCE, surveys.next()).await {
            Ok(answer) => answer,
            Err(_) => {
                let silent = sites.iter().zip(&found).filter(|(_, answer)| answer.is_none());
                for (site, _) in silent.filter(|_| !prompts::is_any_open()) {
                    say(format_args!("site {}: still waiting for it to answer", site.name));
                }
                surveys.next().await
            }
        },
    } {
        deadline = deadline.or(answer.is_ok().then(|| Instant::now() + SURVEY_PATIENCE));
        found[site.0] = Some(answer);
    }
    let problems = sites.iter().zip(&found).filter(|_| deadline.is_none());
    let problems = problems.filter_map(|(site, answer)| {
        Some(answer.clone()?.err()?.at(format_args!("site {}", site.name)))
    });
    problems.reduce(Problem::and).map_or(Ok((found, surveys)), Err)
}

impl Prepared {
    pub fn dir(&self) -> &RunDir {
        self.store.dir()
    }

    pub fn note<T: DeserializeOwned>(&self, note: Note) -> Result<Option<T>> {
        self.store.meta(note.key())
    }

    /// How to start workers, for each site where the user does that.
    pub fn manual_hints(&self) -> impl Iterator<Item = String> {
        self.gateways.all.iter().filter_map(|gateway| match gateway {
            Gateway::Near(agent) => {
                Some(format!("site {}: {}", agent.site().name, agent.manual_hint(self.dir())?))
            }
            Gateway::Far(_) => None,
        })
    }

    /// `last` is told to the engine before any caller is heard. If somebody `prints` the tasks'
    /// output, what is beyond the kept limit waits for them.
    pub fn start(self, prints: bool, last: Option<Event>) -> Result<(Core, Handle, Feed)> {
        let Prepared { config, store, mut ownership, gateways, first_events, mut slow_surveys } =
            self;
        let epoch = (Instant::now(), crate::clock::now());
        let mut engine = Engine::new(config, epoch.1);
        first_events.into_iter().chain(last).for_each(|event| engine.handle(epoch.1, event));
        store.keep_overflow(prints);
        let (dir, printed_before, sites) =
            (store.dir().clone(), store.printouts(), store.run()?.sites);
        let (inbox, fence) = (gateways.inbox.clone(), ownership.fence());
        let (writer, reader) =
            store_thread::start(store, snapshot(&engine, None), inbox.clone(), fence.clone())?;
        let (sender, messages) = mpsc::channel(MESSAGE_BACKLOG);
        let feed = Feed {
            snapshots: reader.snapshots.clone(),
            messages,
            dropped: Arc::default(),
            printed_before,
        };
        let handle = Handle { dir, inbox: inbox.clone(), writer: writer.clone(), reader, fence };

        let errands = Errands::start(handle.clone(), gateways.all.clone(), sites);
        let server = Arc::new(Server { handle: handle.clone(), errands });
        let client =
            Box::new(move |link, refusal| drop(spawn_local(server.clone().serve(link, refusal))));
        let watched = inbox.clone();
        ownership.listen(Reception { inbox: inbox.clone(), client }, move |loss| match loss {
            Loss::Superseded => abdicate(),
            // At its next commit the store finds it out for itself, and ends the run.
            Loss::Gone => drop(spawn_local(async move { watched.settle().await })),
        })?;
        let Signals { interrupt, terminate } = Signals::catch()?;
        let on_signal = [
            (interrupt, Event::End(Ending::Interrupted)),
            (terminate, Event::Leave(Problem::new("it got SIGTERM"))),
        ];
        for (signal, event) in on_signal {
            let inbox = inbox.clone();
            spawn_local(async move {
                signal.cancelled().await;
                inbox.tell(event).await;
            });
        }
        spawn_local(async move {
            while let Some((site, found)) = slow_surveys.next().await {
                inbox.tell(Event::Surveyed(site, found.map(Box::new))).await;
            }
        });
        Ok((
            Core::new(
                engine,
                epoch,
                gateways,
                writer,
                ownership,
                Messages(sender, feed.dropped.clone()),
            ),
            handle,
            feed,
        ))
    }
}
