//! `coaster run --dry-run`: the pilots that would be ordered first, shown instead of submitted.

use coaster_engine::problem::Result;
use coaster_engine::text::count;
use coaster_engine::units::Span;
use coaster_service::api::RunDir;
use coaster_service::driver::{Opening, SitePlan};

use super::{Exit, print};

pub(super) async fn dry_run(opening: Opening, dir: &RunDir) -> Result<Exit> {
    let (tasks, plans) = opening.plan(dir).await?;
    let mut text = format!("{}. Nothing was submitted.\n", count(tasks, "task"));
    for plan in &plans {
        text += &format!("\nsite {}: {}\n{}", plan.site.name, summary(plan), plan.scripts);
    }
    tokio::task::spawn_blocking(|| print(text)).await?
}

fn summary(SitePlan { site, capacity, orders, .. }: &SitePlan) -> String {
    let Some(longest) = capacity.pilot_time else {
        return format!("no job is submitted, since its scheduler is {}", site.scheduler.name());
    };
    let hours = |nodes: f64, time: std::time::Duration| nodes * time.as_secs_f64() / 3600.0;
    let first = orders.iter().fold(0.0, |sum, order| {
        sum + hours(f64::from(order.count * order.nodes), order.walltime.unwrap_or(longest))
    });
    let most = hours(f64::from(capacity.max_pilots) * f64::from(capacity.max_nodes), longest);
    let round = |hours: f64| (hours * 100.0).ceil() / 100.0;
    format!(
        "{} at first, for up to {} node-hours.\nThe run could hold at most {} node-hours at once ({} of {} for {}), {}.",
        count(orders.iter().map(|order| order.count).sum::<u32>(), "pilot"),
        round(first),
        round(site.max_node_hours.map_or(most, |limit| limit.min(most))),
        count(capacity.max_pilots, "pilot"),
        count(capacity.max_nodes, "node"),
        Span(longest),
        match site.max_node_hours {
            Some(limit) => format!("and use at most {limit} in all"),
            None => "and renews them while tasks wait; max_node_hours sets a total".to_owned(),
        },
    )
}
