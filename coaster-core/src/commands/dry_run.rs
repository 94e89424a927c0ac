//! `coaster run --dry-run`: the engine's first planning pass, shown instead of submitted.

use std::fmt::Write;

use coaster_engine::problem::{At, Result};
use coaster_engine::site::{Site, SiteCapacity};
use coaster_engine::task::Requirements;
use coaster_engine::text::count;
use coaster_engine::units::Span;
use coaster_engine::{Action, Config, Engine, Event, Order, Record, SiteId};
use coaster_protocol::link::Key;
use coaster_service::agent::{Survey, survey};
use coaster_service::driver::{Gateway, Inbox};
use coaster_service::scheduler::Surroundings;
use coaster_service::store::{RunDir, RunRecord, Store};
use futures_util::future::join_all;

use super::start::{Work, filled, open_gateways};
use super::{Exit, intake, print, say};
use crate::input::Tasks;

/// `dir` is where the run would be. Nothing is written there.
pub(super) async fn dry_run(
    dir: &RunDir,
    record: &RunRecord,
    tasks: Tasks,
    defaults: Requirements,
) -> Result<Exit> {
    let fill =
        |store: &mut Store| intake::read(Tasks { is_stdin: false, ..tasks }, defaults, store);
    let (mut store, work) = filled(Store::nameless(record)?, fill).await?;
    let (inbox, _inputs) = Inbox::new()?;
    let gateways = open_gateways(dir, record, &Key::generate_pem()?, &work.surroundings(), &inbox)?;
    let text = plan(record.config()?, &gateways, &work, &mut store).await;
    join_all(gateways.iter().map(|gateway| gateway.dismiss(false))).await;
    tokio::task::spawn_blocking(|| print(text?)).await?
}

async fn offer(site: &Site, gateway: &Gateway) -> Result<SiteCapacity> {
    let Gateway::Near(agent) = gateway else { return gateway.prepare().await };
    agent.adopt(match survey(site, &Surroundings::now()).await {
        // The scripts can be shown all the same, as on a laptop.
        Err(problem)
            if site.cores_per_node.is_some() && coaster_service::agent::is_missing(site) =>
        {
            say(format_args!("warning: site {}: {}", site.name, problem.what));
            Survey { site: site.clone(), ..Survey::default() }
        }
        found => found?,
    })
}

async fn plan(
    config: Config,
    gateways: &[Gateway],
    work: &Work,
    store: &mut Store,
) -> Result<String> {
    let mut offers = Vec::new();
    for (site, gateway) in config.sites.iter().zip(gateways) {
        offers.push(offer(site, gateway).await.at(format_args!("site {}", site.name))?);
    }
    work.demands.check(|wants| {
        coaster_engine::misfit(wants, config.sites.iter().zip(offers.iter().map(Some)))
    })?;
    let added = work.added.iter().map(|(&queue, &count)| Event::Added { queue, count });
    let surveyed = offers
        .iter()
        .enumerate()
        .map(|(index, offer)| Event::Surveyed(SiteId(index), Ok(offer.clone().into())));
    let orders = first_orders(config.clone(), added.chain(surveyed).collect(), store)?;
    let mut text = format!("{}. Nothing was submitted.\n", count(store.tally()?.total(), "task"));
    for ((site, gateway), offer) in config.sites.iter().zip(gateways).zip(&offers) {
        let orders: Vec<Order> = orders
            .iter()
            .filter(|(name, _)| *name == site.name)
            .map(|(_, order)| order.clone())
            .collect();
        let _ = writeln!(text, "\nsite {}: {}", site.name, summary(site, offer, &orders));
        text += &gateway.describe(orders).await;
    }
    Ok(text)
}

fn first_orders(
    config: Config,
    mut events: Vec<Event>,
    store: &mut Store,
) -> Result<Vec<(String, Order)>> {
    let now = coaster_service::clock::now();
    let mut engine = Engine::new(config, now);
    let mut orders: Vec<(String, Order)> = Vec::new();
    events.push(Event::InputClosed);
    while !events.is_empty() {
        events.drain(..).for_each(|event| engine.handle(now, event));
        engine.advance(now);
        while let Some(action) = engine.poll_action() {
            match action {
                Action::Load { queue, after, limit } => {
                    events.push(Event::Loaded { queue, tasks: store.load(queue, after, limit)? })
                }
                Action::Record(Record::Pilot(pilot)) if pilot.id == pilot.first => {
                    orders.extend(engine.order_of(pilot.id).map(|order| (pilot.site, order)));
                }
                Action::Tell(text) | Action::Warn(text) => say(text),
                _ => {}
            }
        }
    }
    Ok(orders)
}

fn summary(site: &Site, offer: &SiteCapacity, orders: &[Order]) -> String {
    let Some(longest) = offer.pilot_time else {
        return format!("no job is submitted, since its scheduler is {}", site.scheduler.name());
    };
    let hours = |nodes: f64, time: std::time::Duration| nodes * time.as_secs_f64() / 3600.0;
    let first = orders.iter().fold(0.0, |sum, order| {
        sum + hours(f64::from(order.count * order.nodes), order.walltime.unwrap_or(longest))
    });
    let most = hours(f64::from(offer.max_pilots) * f64::from(offer.max_nodes), longest);
    let round = |hours: f64| (hours * 100.0).ceil() / 100.0;
    format!(
        "{} at first, for up to {} node-hours.\nThe run could hold at most {} node-hours at once ({} of {} for {}), {}.",
        count(orders.iter().map(|order| order.count).sum::<u32>(), "pilot"),
        round(first),
        round(site.max_node_hours.map_or(most, |limit| limit.min(most))),
        count(offer.max_pilots, "pilot"),
        count(offer.max_nodes, "node"),
        Span(longest),
        match site.max_node_hours {
            Some(limit) => format!("and use at most {limit} in all"),
            None => "and renews them while tasks wait; max_node_hours sets a total".to_owned(),
        },
    )
}
