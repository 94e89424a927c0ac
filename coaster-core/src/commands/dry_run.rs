//! `--dry-run`: the first commands and pilots, shown instead of submitted.

use std::sync::mpsc::{Receiver, channel};

use bstr::ByteSlice;
use coaster_engine::problem::Result;
use coaster_engine::text::{command_line, count, printable, quote};
use coaster_engine::units::Span;
use coaster_service::api::RunDir;
use coaster_service::driver::{Opening, SitePlan};
use coaster_service::intake::{NewTask, Target};

use super::{Exit, print};
use crate::input::Tasks;

pub(super) const COMMANDS_SHOWN: u64 = 10;

/// The commands come as the tasks are read.
pub(super) fn first_commands(tasks: Tasks) -> (Tasks, Receiver<String>) {
    let (shown, commands) = channel();
    let stream = tasks.stream.zip(1..).map(move |(task, number)| {
        if let (Ok(task), ..=COMMANDS_SHOWN) = (&task, number) {
            let _ = shown.send(as_it_will_run(task));
        }
        task
    });
    (Tasks { stream: Box::new(stream), ..tasks }, commands)
}

/// What is not part of the command follows it as a comment.
fn as_it_will_run(NewTask { name, after, program, .. }: &NewTask) -> String {
    let mut notes = Vec::from_iter(name.iter().map(|name| format!("name {}", quote(name))));
    notes.extend(after.iter().map(|it| {
        let how = if it.must_succeed { "after" } else { "after_any" };
        match &it.target {
            Target::Id(id) => format!("{how} {id}"),
            Target::Name(name) => format!("{how} {}", quote(name)),
        }
    }));
    let streams = program.streams.iter().flat_map(|it| [&it.stdin, &it.stdout, &it.stderr]);
    let paths = std::iter::once(&program.cwd).chain(streams);
    for (key, path) in ["cwd", "stdin", "stdout", "stderr"].into_iter().zip(paths) {
        notes.extend(path.iter().map(|path| format!("{key} {}", quote(path.to_str_lossy()))));
    }
    let notes = if notes.is_empty() { String::new() } else { format!("  # {}", notes.join(", ")) };
    printable(&(command_line(&program.command) + &notes))
}

pub(super) async fn dry_run(opening: Opening, commands: Vec<String>, dir: &RunDir) -> Result<Exit> {
    let (tasks, plans) = opening.plan(dir).await?;
    let mut text = format!("{}. Nothing was submitted.\n", count(tasks, "task"));
    text.extend(commands.iter().map(|command| format!("  {command}\n")));
    if tasks > COMMANDS_SHOWN {
        text += &format!("  … and {} more\n", tasks - COMMANDS_SHOWN);
    }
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
