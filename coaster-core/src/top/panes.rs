//! The four tables of `top`, as text. Whatever a task or a scheduler wrote is made harmless here.

use std::time::Duration;

use coaster_engine::text::count;
use coaster_engine::units::{Bytes, Span};
use coaster_engine::{NodeActivity, SiteStatus};
use coaster_protocol::TaskId;
use coaster_service::api::Glimpse;

use super::view::View;
use crate::phrases::{age, hours, label, last_line, one_cell, pilot_age, request, roughly};

/// A task that is this old, and neither computes nor prints, may hang.
const QUIET: f64 = 60.0;
const BAR: usize = 8;

pub(super) struct Pane {
    pub(super) title: String,
    /// Lines above the table.
    pub(super) notes: Vec<String>,
    pub(super) heading: &'static [&'static str],
    pub(super) entries: Vec<Entry>,
}

pub(super) struct Entry {
    pub(super) cells: Vec<String>,
    pub(super) task: Option<TaskId>,
    pub(super) needs_a_look: bool,
}

fn entry<const N: usize>(cells: [Option<String>; N], needs_a_look: bool) -> Entry {
    let cells = cells.iter().map(|cell| one_cell(cell.as_deref().unwrap_or_default())).collect();
    Entry { cells, task: None, needs_a_look }
}

fn text(it: impl ToString) -> Option<String> {
    Some(it.to_string())
}

pub(super) fn all(view: &View) -> [Pane; 4] {
    [pilots(view), nodes(view), slowest(view), failed(view)]
}

fn pilots(view: &View) -> Pane {
    let sites = &view.status.status.sites;
    let site = |SiteStatus { name, pilots, slots, waiting, .. }: &SiteStatus| {
        let cost =
            view.account.sites.iter().find(|it| it.name == *name).map_or(0.0, |it| it.core_hours);
        let why = waiting.as_ref().map(|why| format!("; {why}")).unwrap_or_default();
        one_cell(&match view.is_live() {
            true => format!(
                "{name}: {} running, {} queued, {}/{} slots{why}",
                pilots.running, pilots.queued, slots.used, slots.total
            ),
            false => format!(
                "{name}: {} ended, {} left, {} core-hours",
                pilots.ended,
                pilots.queued + pilots.running,
                hours(cost)
            ),
        })
    };
    let entries = view.activity.pilots.iter().zip(&view.jobs).map(|(pilot, job)| {
        let (age, waits) = (pilot_age(pilot), pilot.waiting.is_some());
        let cells = [
            job.clone().or(text(format_args!("({})", pilot.record.id))),
            (sites.len() > 1).then(|| pilot.record.site.clone()),
            text(request(pilot)),
            text(format_args!("{} {age}", if waits { "waited" } else { "up" })),
            pilot.expected_start.clone(),
            pilot
                .waiting
                .as_ref()
                .map(|why| format!("waits: {why}"))
                .or(text(count(pilot.tasks, "task"))),
        ];
        entry(cells, waits)
    });
    Pane {
        title: "Pilots".to_owned(),
        notes: sites.iter().map(site).collect(),
        heading: &["JOB", "SITE", "REQUEST", "TIME", "EXPECTED START", "DOING"],
        entries: entries.collect(),
    }
}

fn nodes(View { status, activity, .. }: &View) -> Pane {
    let all: u32 = status.status.sites.iter().map(|site| site.workers).sum();
    let node =
        |NodeActivity { name, site, slots, memory, gpus, time_left, trouble }: &NodeActivity| {
            let full = (BAR * slots.used as usize).div_ceil(slots.total.max(1) as usize).min(BAR);
            let cells = [
                text(name),
                (status.status.sites.len() > 1).then(|| site.clone()),
                text(format_args!(
                    "{}{} {}/{}",
                    "█".repeat(full),
                    "░".repeat(BAR - full),
                    slots.used,
                    slots.total
                )),
                (memory.0 > 0).then(|| format!("{}/{}", Bytes(memory.0), Bytes(memory.1))),
                (gpus.1 > 0).then(|| format!("{}/{}", gpus.0, gpus.1)),
                time_left.map(|time| roughly(time.as_secs_f64()).to_string()),
                trouble.clone(),
            ];
            entry(cells, trouble.is_some())
        };
    Pane {
        title: match all {
            0 => "Nodes: none".to_owned(),
            _ => format!(
                "Nodes: {all}, of which {} full and {} idle; least used first",
                activity.full_nodes, activity.idle_nodes
            ),
        },
        notes: Vec::new(),
        heading: &["NODE", "SITE", "SLOTS", "RESERVED", "GPUS", "ENDS IN", "NOTE"],
        entries: activity.nodes.iter().map(node).collect(),
    }
}

fn slowest(view: &View) -> Pane {
    let now = coaster_service::clock::now().seconds();
    let task = |Glimpse { row, stdout, stderr }: &Glimpse| {
        let vitals = view.vitals.iter().find(|it| it.task == row.id);
        let so_far = now - row.started.unwrap_or(now);
        let quiet = vitals.map(|it| it.silence.map_or(so_far, |time| time.as_secs_f64()));
        let mean_cpu = row
            .cpu_seconds
            .zip(row.duration())
            .map(|(cpu, time)| (100.0 * cpu / time.max(1e-3)) as u32);
        let cells = [
            text(row.id),
            row.duration()
                .and_then(|it| Duration::try_from_secs_f64(it).ok())
                .map(Span)
                .or(row.started.map(age))
                .and_then(text),
            vitals.map(|it| it.cpu_percent).or(mean_cpu).map(|cpu| format!("{cpu}%")),
            vitals
                .map(|it| it.memory)
                .or(row.max_rss_bytes.map(|it| it as u64))
                .map(Bytes)
                .and_then(text),
            quiet.map(roughly).and_then(text),
            row.host.clone(),
            text(label(row, 100)),
            last_line(stdout).or_else(|| last_line(stderr)),
        ];
        let may_hang = vitals.is_some_and(|it| it.cpu_percent < 2) && quiet > Some(QUIET);
        Entry { task: Some(row.id), ..entry(cells, may_hang) }
    };
    Pane {
        title: match view.is_live() {
            true => format!("Running: {}; oldest first", view.status.status.tasks.running),
            false => "Slowest".to_owned(),
        },
        notes: Vec::new(),
        heading: &["ID", "TIME", "CPU", "MEMORY", "SILENT", "NODE", "TASK", "LAST OUTPUT"],
        entries: view.slowest.iter().map(task).collect(),
    }
}

fn failed(view: &View) -> Pane {
    let task = |(alike, Glimpse { row, stderr, .. }): &(Option<u32>, Glimpse)| {
        let alike = alike.filter(|&it| it > 1).and_then(text);
        let cells = [
            text(row.id),
            alike,
            row.error.clone(),
            row.host.clone(),
            text(label(row, 100)),
            last_line(stderr),
        ];
        Entry { task: Some(row.id), ..entry(cells, false) }
    };
    Pane {
        title: format!("Failed: {}", view.status.status.tasks.failed),
        notes: Vec::new(),
        heading: &["ID", "ALIKE", "CAUSE", "NODE", "TASK", "STDERR"],
        entries: view.failed.iter().map(task).collect(),
    }
}
