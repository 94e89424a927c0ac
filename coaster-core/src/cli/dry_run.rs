//! `coaster run --dry-run`: the engine's first planning pass, shown instead of submitted.

use std::fmt::Write;

use super::intake::Intake;
use super::{Exit, print, say};
use crate::engine::{Action, Config, Engine, Event, Order, Record, SiteId};
use crate::problem::{At, Result};
use crate::service::{Agent, Survey, paths_for, survey};
use crate::site::{Offer, Site};
use crate::store::{RunDir, RunRecord, Store};
use crate::task::{Tasks, Wants};
use crate::text::{count, quote_all};
use crate::units::{Span, Time};

/// `dir` is where the run would be. Nothing is written there.
pub(super) async fn dry_run(
    dir: &RunDir,
    record: &RunRecord,
    tasks: Tasks,
    defaults: &Wants,
) -> Result<Exit> {
    let scratch = tempfile::tempdir()?;
    let mut store = Store::create(&RunDir::at(scratch.path())?, record)?;
    let intake = Intake::read(Tasks { is_stdin: false, ..tasks }, defaults, &mut store)?;
    let config = record.config()?;
    let mut agents = Vec::new();
    for site in &config.sites {
        let found = match survey(site).await {
            // The scripts can be shown all the same, as on a laptop.
            Err(problem) if site.cores_per_node.is_some() && crate::service::is_missing(site) => {
                say(format_args!("warning: site {}: {}", site.name, problem.what));
                Ok(Survey { site: site.clone(), ..Survey::default() })
            }
            found => found,
        };
        let agent = Agent::new(site.clone(), paths_for(dir)?);
        let offer =
            found.and_then(|found| agent.adopt(found)).at(format_args!("site {}", site.name))?;
        agents.push((agent, offer));
    }
    intake.check_fit(config.sites.iter().zip(agents.iter().map(|(_, offer)| Some(offer))))?;
    let mut events: Vec<Event> =
        intake.added.iter().map(|(&shape, &count)| Event::Added { shape, count }).collect();
    events.extend(
        agents
            .iter()
            .enumerate()
            .map(|(i, (_, offer))| Event::Surveyed(SiteId(i), Ok(offer.clone()))),
    );
    let orders = first_orders(config.clone(), events, &mut store)?;

    let mut text = format!("{}. Nothing was submitted.\n", count(store.tally()?.total(), "task"));
    for (site, (agent, offer)) in config.sites.iter().zip(&agents) {
        let orders: Vec<&Order> =
            orders.iter().filter(|(name, _)| *name == site.name).map(|(_, order)| order).collect();
        let _ = writeln!(text, "\nsite {}: {}", site.name, summary(site, offer, &orders));
        for job in orders.iter().filter_map(|order| agent.job(order)) {
            let _ =
                write!(text, "\n$ {}\n--- {}\n{}", quote_all(&job.submit), job.path, job.script);
        }
        if site.is_batch() && !orders.is_empty() {
            let (path, script) = agent.node_script();
            let _ = write!(text, "--- {path}\n{script}");
        }
    }
    print(text)
}

fn first_orders(
    config: Config,
    mut events: Vec<Event>,
    store: &mut Store,
) -> Result<Vec<(String, Order)>> {
    let (now, prefix) = (Time::now(), config.job_prefix.clone());
    let mut engine = Engine::new(config, now);
    let mut orders: Vec<(String, Order)> = Vec::new();
    events.push(Event::InputClosed);
    while !events.is_empty() {
        events.drain(..).for_each(|event| engine.handle(now, event));
        engine.advance(now);
        while let Some(action) = engine.poll_action() {
            match action {
                Action::Load { shape, after, limit } => {
                    events.push(Event::Loaded { shape, tasks: store.load(shape, after, limit)? })
                }
                Action::Record(Record::Pilot(pilot)) => match orders.last_mut() {
                    Some((_, order)) if order.first == pilot.first => order.count += 1,
                    _ => {
                        let (first, nodes, walltime) = (pilot.first, pilot.nodes, pilot.walltime);
                        orders.push((
                            pilot.site,
                            Order {
                                name: format!("{prefix}{first}"),
                                first,
                                count: 1,
                                nodes,
                                walltime,
                            },
                        ));
                    }
                },
                Action::Tell(text) | Action::Warn(text) => say(text),
                _ => {}
            }
        }
    }
    Ok(orders)
}

fn summary(site: &Site, offer: &Offer, orders: &[&Order]) -> String {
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
