//! The page of `coaster report`. Its size is bounded, whatever the run's.

use std::time::Duration;

use coaster_engine::problem::Result;
use coaster_engine::text::{brief, count, printable};
use coaster_engine::units::Span;
use coaster_engine::{PilotRecord, Tally};
use coaster_protocol::TaskId;
use coaster_service::api::{Glimpse, Overview, Run, Stint};
use maud::{Markup, html};
use rustc_hash::FxHashSet;

use super::chart::{bars, timeline};
use super::usage::{CLASSES, Usage, Use};
use crate::phrases::{cost, date, label, last_line};

const TASKS_AT_ONCE: u32 = 4096;
const PILOTS_SHOWN: usize = 300;

/// In the order of [`Usage::idle`].
const IDLE_CAUSES: [(&str, &str); 4] = [
    ("Before a node's first task", "Fewer pilots, if the run had too little that was ready"),
    (
        "Between tasks",
        "Tasks that wait less for each other, that fill a node's cores and memory evenly, or that take over a few milliseconds",
    ),
    (
        "After a node's last task, while others had yet to start",
        "A longer pilot_time, or a shorter idle_timeout",
    ),
    (
        "After the last task had started",
        "A higher priority for the longest tasks, or smaller pilots",
    ),
];

fn span(seconds: f64) -> Span {
    Span(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

fn share(part: f64, whole: f64) -> String {
    if whole > 0.0 {
        format!("{:.0}%", (100.0 * part / whole).clamp(0.0, 100.0))
    } else {
        "–".to_owned()
    }
}

pub(crate) async fn run_page(run: &mut Run) -> Result<String> {
    let Overview { created, tally, last_start, last_end, running } = run.overview().await?;
    let now = running.as_ref().map(|stints| stints.len() as u64);
    let running_now = now.unwrap_or(0).min(tally.queued);
    let Tally { done, failed, cancelled, queued, .. } = tally;
    let states = [
        ("done", done),
        ("failed", failed),
        ("cancelled", cancelled),
        ("running", running_now),
        ("queued", queued - running_now),
    ];
    let (all_pilots, last_end) = (run.pilots().await?, last_end.unwrap_or(created));
    let last = now.map_or(last_end, |_| coaster_service::clock::now().seconds().max(last_end));
    let starts = running.iter().flatten().map(|stint| stint.started).chain(last_start);
    let tail = if queued > running_now { f64::INFINITY } else { starts.fold(created, f64::max) };
    let mut usage = Usage::new((created, tail, last), &all_pilots, run.workers().await?);
    running.iter().flatten().for_each(|stint| usage.add(stint));
    let counted = FxHashSet::from_iter(running.iter().flatten().map(|stint| stint.attempt));
    for after in (0..tally.total() as u32).step_by(TASKS_AT_ONCE as usize) {
        let page = run.stints(TaskId(after), TASKS_AT_ONCE).await?;
        // A live run goes on while it is read.
        let is_new = |stint: &&Stint| stint.ended <= last_end && !counted.contains(&stint.attempt);
        page.iter().filter(is_new).for_each(|stint| usage.add(stint));
    }
    let (failures, account) = (failures(run, failed).await?, run.account().await?);
    let pilots = pilots(run, all_pilots, &usage).await?;
    let Use { granted, used, .. } = usage.total;
    let body = html! {
        p {
            (count(tally.total(), "task")) " in " (span(usage.end - usage.start)) @if now.is_some() { " so far" } ". "
            "Workers held slots for " strong { (span(granted)) } " in all. Of that, "
            strong { (share(used - usage.failed_seconds - usage.repeats.used, granted)) } " ran tasks that did not fail, "
            strong { (share(usage.failed_seconds, granted)) } " ran tasks that failed or were cancelled, "
            @if usage.repeats.tasks > 0 {
                strong { (share(usage.repeats.used, granted)) } " ran " (count(usage.repeats.tasks, "earlier attempt")) ", "
            }
            "and "
            strong { (share(granted - used, granted)) } " was idle."
        }
        p {
            "It was started " (date(created)) @if let Some(start) = &account.start { " by " code { (brief(&start.command, 300)) } }
            ", and used " strong { (cost(&account)) } ". "
            @if let (cpu, held @ 0.001..) = usage.cpu {
                "Its CPU efficiency is " strong { (share(cpu, held)) } ": the tasks that have ended used "
                (span(cpu)) " of processor time, and held cores for " (span(held)) "."
            }
        }
        h2 { "Why slots were idle" }
        table {
            tr { th { "Share of all" } th { "When" } th { "What helps" } }
            @for ((when, cure), seconds) in IDLE_CAUSES.into_iter().zip(usage.idle()) {
                tr { td { (share(seconds, granted)) } td { (when) } td { (cure) } }
            }
        }
        h2 { "Slots over time" }
        (timeline("Since the run began", &[("granted", &usage.granted), ("in use", &usage.used), ("by tasks that failed", &usage.failed), ("by earlier attempts", &usage.repeated)], 200.0))
        h2 { "Tasks by state" }
        (bars("Tasks by state", states.map(|(name, count)| (name.to_owned(), count))))
        h2 { "Task times" }
        (bars("Task times", classes(&usage.times)))
        p.note { "The longest took " (span(usage.longest)) "." }
        (failures)
        (pilots)
    };
    Ok(super::page(&format!("Coaster run {}", run.dir), &body))
}

/// From the first class that has a task to the last.
fn classes(times: &[u64]) -> impl Iterator<Item = (String, u64)> {
    let first = times.iter().position(|&count| count > 0).unwrap_or(times.len());
    let last = times.iter().rposition(|&count| count > 0).unwrap_or(0);
    (first..=last).map(|class| {
        let name = match class {
            0 => format!("under {}", span(CLASSES[0])),
            _ if class == CLASSES.len() - 1 => format!("over {}", span(CLASSES[class - 1])),
            _ => format!("{} to {}", span(CLASSES[class - 1]), span(CLASSES[class])),
        };
        (name, times[class])
    })
}

async fn failures(run: &mut Run, failed: u64) -> Result<Markup> {
    let (mut rows, mut others) = (Vec::new(), failed);
    let causes = run.causes(&[1..=u32::MAX]).await?;
    let examples = run.glimpses(&Vec::from_iter(causes.iter().map(|it| it.first)), 1000).await?;
    for (cause, Glimpse { row, stderr, .. }) in causes.iter().zip(examples) {
        others = others.saturating_sub(cause.count.into());
        rows.push(html! { tr {
            td { (cause.count) }
            td { (printable(&brief(&cause.error, 200))) }
            td { pre { "task " (cause.first) ": " (label(&row, 200)) } pre.note { (last_line(&stderr).unwrap_or_default()) } }
        } });
    }
    Ok(html! { @if failed > 0 {
        h2 { "Failures by cause" }
        table { tr { th { "Tasks" } th { "Cause" } th { "The first, and a line of its stderr" } } @for row in rows { (row) } }
        @if others > 0 { p.note { (count(others, "more task")) " failed for rarer causes." } }
    } })
}

async fn pilots(run: &mut Run, mut pilots: Vec<PilotRecord>, usage: &Usage) -> Result<Markup> {
    pilots.retain(|pilot| pilot.job.is_some() || pilot.started.is_some());
    let use_of = |id| usage.pilots.get(&id).copied().unwrap_or_default();
    let (all, unstarted) =
        (pilots.len(), pilots.iter().filter(|pilot| pilot.started.is_none()).count());
    if all > PILOTS_SHOWN {
        let idle = |id| use_of(id).granted - use_of(id).used;
        pilots.sort_by(|a, b| idle(b.id).total_cmp(&idle(a.id)));
    }
    pilots.retain(|pilot| pilot.started.is_some());
    let jobs =
        run.job_ids(pilots.iter().take(PILOTS_SHOWN).map(|pilot| pilot.id).collect()).await?;
    Ok(html! {
        h2 { "Pilots" }
        table {
            tr { @for name in ["Pilot", "Site", "Job", "Nodes", "Queue wait", "Ran for", "Tasks", "In use"] { th { (name) } } }
            @for (pilot, job) in pilots.iter().zip(jobs) {
                @let (own, started) = (use_of(pilot.id), pilot.started.unwrap_or(pilot.ordered));
                tr {
                    td { (pilot.id) }
                    td { (pilot.site) }
                    td { (job.unwrap_or_default()) }
                    td { (pilot.nodes) }
                    td { (Span(started.since(pilot.submitted.unwrap_or(pilot.ordered)))) }
                    td { @if pilot.ended.is_some() { (Span(pilot.ran())) } @else { (span(usage.end - started.seconds())) " so far" } }
                    td { (own.tasks) }
                    td { (share(own.used, own.granted)) }
                }
            }
        }
        @if pilots.len() > PILOTS_SHOWN { p.note { "These are the " (PILOTS_SHOWN) " with the most idle time, of " (pilots.len()) "." } }
        @if unstarted > 0 { p.note { (count(unstarted as u64, "more pilot")) " never started a worker." } }
    })
}
