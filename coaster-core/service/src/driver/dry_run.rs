//! The engine's first planning pass, with nothing submitted.

use coaster_engine::problem::{At, Result};
use coaster_engine::site::{Site, SiteCapacity};
use coaster_engine::{Action, Config, Engine, Event, Order, Record, SiteId, misfit};
use coaster_protocol::TaskId;
use coaster_protocol::link::Key;
use futures_util::future::join_all;

use super::gateway::{Gateway, Gateways};
use super::opening::Opening;
use crate::agent::{Survey, survey};
use crate::messages::say;
use crate::scheduler::Surroundings;
use crate::store::{Row, RunDir, Store};

pub struct SitePlan {
    pub site: Site,
    pub capacity: SiteCapacity,
    pub orders: Vec<Order>,
    /// The orders' commands and scripts.
    pub scripts: String,
}

impl Opening {
    /// The first that have no result.
    pub fn unfinished_rows(&self, most: usize) -> Result<Vec<Row>> {
        let select = |id: &TaskId| self.store.rows(TaskId(id.0 - 1), false, 1);
        let rows =
            self.store.first_unfinished(most)?.iter().map(select).collect::<Result<Vec<_>>>()?;
        Ok(rows.concat())
    }

    /// `dir` is where the run would be, and nothing is written there. Also counts the unfinished tasks.
    pub async fn plan(self, dir: &RunDir) -> Result<(u64, Vec<SitePlan>)> {
        let gateways =
            Gateways::open(dir, &self.record, &Key::generate_pem()?, &self.surroundings)?;
        let plans = self.plan_through(&gateways.all).await;
        join_all(gateways.all.iter().map(|gateway| gateway.dismiss(false))).await;
        plans
    }

    async fn plan_through(mut self, gateways: &[Gateway]) -> Result<(u64, Vec<SitePlan>)> {
        let (config, mut plans) = (self.record.config()?, Vec::new());
        let mut events = self.store.first_news()?;
        for (site, gateway) in config.sites.iter().cloned().zip(gateways) {
            let capacity = capacity(&site, gateway).await.at(format_args!("site {}", site.name))?;
            events.push(Event::Surveyed(SiteId(plans.len()), Ok(capacity.clone().into())));
            plans.push(SitePlan { site, capacity, orders: Vec::new(), scripts: String::new() });
        }
        let sites = plans.iter().map(|plan| (&plan.site, Some(&plan.capacity)));
        self.samples.finish(&self.origin).check(|wanted| misfit(wanted, sites.clone()))?;
        let orders = first_orders(config, events, &mut self.store)?;
        for (plan, gateway) in plans.iter_mut().zip(gateways) {
            let own = orders.iter().filter(|(name, _)| *name == plan.site.name);
            plan.orders = own.map(|(_, order)| order.clone()).collect();
            plan.scripts = gateway.describe(plan.orders.clone()).await;
        }
        Ok((self.store.tally()?.queued, plans))
    }
}

async fn capacity(site: &Site, gateway: &Gateway) -> Result<SiteCapacity> {
    let Gateway::Near(agent) = gateway else { return gateway.prepare().await };
    agent.adopt(match survey(site, &Surroundings::now()).await {
        // The scripts can be shown all the same, as on a laptop.
        Err(problem) if site.cores_per_node.is_some() && crate::agent::is_missing(site) => {
            say(format_args!("warning: site {}: {}", site.name, problem.what));
            Survey { site: site.clone(), ..Survey::default() }
        }
        found => found?,
    })
}

fn first_orders(
    config: Config,
    mut events: Vec<Event>,
    store: &mut Store,
) -> Result<Vec<(String, Order)>> {
    let now = crate::clock::now();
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
                Action::Record(Record::Pilot(pilot))
                    if pilot.id == pilot.first && pilot.ordered == now =>
                {
                    orders.extend(engine.order_of(pilot.id).map(|order| (pilot.site, order)));
                }
                Action::Tell(text) | Action::Warn(text) => say(text),
                _ => {}
            }
        }
    }
    Ok(orders)
}
