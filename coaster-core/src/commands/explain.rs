//! `coaster explain`: why a task waits, or what became of each of its attempts.

use std::time::Duration;

use coaster_engine::State;
use coaster_engine::problem::Result;
use coaster_engine::task::Requirements;
use coaster_engine::text::{count, printable};
use coaster_engine::units::{Bytes, Gpus, Span};
use coaster_protocol::TaskId;
use coaster_service::api::{Details, Glimpse, Row, Run, RunState};

use super::results::attempts;
use super::which::Which;
use super::{Exit, chosen, print};
use crate::input::{Numbers, Steps};
use crate::phrases::{self, age, aligned, date, label, lines, pilot_age, request, roughly};

const OUTPUT_LINES: usize = 10;
const PILOTS_SHOWN: usize = 5;

#[derive(clap::Args)]
pub(super) struct ExplainArgs {
    #[command(flatten)]
    which: Which,
    /// The task's id
    #[arg(long, value_name = "ID")]
    task: u32,
}

pub(super) async fn explain(ExplainArgs { which, task }: ExplainArgs) -> Result<Exit> {
    let (mut run, id) = (which.open().await?, TaskId(task));
    chosen::check(&mut run, &[Numbers(vec![Steps::all(task.into(), task.into())])]).await?;
    let details = run.details(id).await?;
    let Glimpse { row, stdout, stderr } = run.glimpses(&[id], 4000).await?.remove(0);
    let dir = run.dir.word();

    let name = row.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    let mut text = format!("task {id}{name}: {}", row.state.name());
    text.extend(row.error.iter().map(|error| format!(": {error}")));
    text += &format!("\ncommand: {}\nasks for: {}\n", row.command, asked(&details.requirements));
    text.extend(row.warning.iter().map(|warning| format!("warning: {warning}\n")));
    match row.state {
        State::Queued => text += &why_it_waits(&mut run, &details).await?,
        State::Running => text += &how_it_runs(&mut run, id).await?,
        _ => {}
    }
    let all = attempts(&mut run, vec![row.clone()]).await?;
    let heading = ["ATTEMPT", "STARTED", "TIME", "CPU", "MEMORY", "HOST", "JOB", "OUTCOME"];
    let table = aligned(&heading, all.into_iter().map(|(row, number)| cells(row, number)));
    text.extend((!table.is_empty()).then(|| format!("\n{table}")));
    for (name, option, output) in [("stdout", "", stdout), ("stderr", " --stderr", stderr)] {
        let mut last = Vec::from_iter(lines(output.trim_ascii_end()).rev().take(OUTPUT_LINES));
        last.reverse();
        if !output.trim_ascii().is_empty() {
            text += &format!(
                "\nThe end of its {name} (`coaster output {dir} --task {id}{option}` has it all):\n"
            );
            text.extend(last.iter().map(|line| format!("  {line}\n")));
        }
    }
    if details.has_files_for_output {
        text += "\nIt writes to files of its own, which are not shown here.\n";
    }
    match row.state {
        State::Cancelled if row.error.is_some() => {
            text += &format!(
                "\n`coaster resume {dir} --failed` runs the failed tasks again, and then this one.\n"
            );
        }
        State::Failed | State::Cancelled => {
            text += &format!("\n`coaster resume {dir} --task {id}` runs it again.\n");
        }
        _ => {}
    }
    print(printable(&text))
}

fn asked(wanted: &Requirements) -> String {
    let gpus = wanted.gpus.map(|gpus| match gpus {
        Gpus::Whole(devices) => count(devices, "GPU"),
        Gpus::Part { thousandths } => format!("{} of a GPU", f64::from(thousandths) / 1000.0),
    });
    let parts = [
        wanted.nodes.map(|nodes| count(nodes, "node")),
        wanted.ranks.map(|ranks| count(ranks, "rank")),
        Some(count(wanted.cores.unwrap_or(1), "core")),
        wanted.memory.map(|bytes| format!("{} of memory", Bytes(bytes))),
        gpus,
        wanted.time.map(|time| format!("time {}", Span(time))),
        wanted.timeout.map(|time| format!("timeout {}", Span(time))),
        wanted.memory_limit.map(|bytes| format!("memory_limit {}", Bytes(bytes))),
        wanted.retries.map(|retries| format!("retries {retries}")),
        wanted.priority.map(|priority| format!("priority {priority}")),
        (!wanted.sites.is_empty()).then(|| format!("site {}", wanted.sites.join(" or "))),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

fn cells(row: Row, number: Option<u32>) -> Vec<String> {
    let span =
        |seconds: f64| Span(Duration::try_from_secs_f64(seconds).unwrap_or_default()).to_string();
    let so_far =
        row.started.filter(|_| row.state == State::Running).map(|time| age(time).to_string());
    let cells = [
        number.map(|number| number.to_string()),
        row.started.map(date),
        row.duration().map(span).or(so_far),
        row.cpu_seconds.map(span),
        row.max_rss_bytes.map(|bytes| Bytes(bytes as u64).to_string()),
        row.host,
        row.job_id,
        row.error.or(Some(row.state.name().to_owned())),
    ];
    cells.map(Option::unwrap_or_default).into()
}

async fn how_it_runs(run: &mut Run, id: TaskId) -> Result<String> {
    let vitals = run.vitals(vec![id]).await?;
    Ok(vitals.first().map_or(String::new(), |it| {
        let output = it.silence.map_or("it has printed nothing".to_owned(), |time| {
            format!("it last printed {} ago", roughly(time.as_secs_f64()))
        });
        format!("now: {}% of a core and {} of memory; {output}\n", it.cpu_percent, Bytes(it.memory))
    }))
}

async fn why_it_waits(run: &mut Run, details: &Details) -> Result<String> {
    let (status, dir, mut text) = (run.status().await?, run.dir.word(), String::new());
    if status.state != RunState::Running {
        let state = phrases::state(status.state);
        text += &format!(
            "\nNothing runs, since the run is {state}. `coaster resume {dir}` goes on with it.\n"
        );
    }
    if !details.awaited.is_empty() {
        text += "\nIt waits for these tasks, and for any later ones of their groups:\n";
        for Glimpse { row, .. } in run.glimpses(&details.awaited, 0).await? {
            text += &format!(
                "  task {} ({}), which is {}\n",
                row.id,
                label(&row, 60),
                row.state.name()
            );
        }
        return Ok(text);
    } else if details.is_held {
        return Ok(text
            + &format!("\nIt is a job that is held. `coaster slurm {dir} -- squeue` says why.\n"));
    } else if status.state != RunState::Running {
        return Ok(text);
    }
    let others = count(status.status.tasks.queued.saturating_sub(1), "other queued task");
    text += &format!("\nIt is ready, and waits for room on a node, beside {others}.\n");
    let sites = &details.requirements.sites;
    let is_allowed =
        |name: &str| sites.is_empty() || sites.iter().any(|it| it.eq_ignore_ascii_case(name));
    for site in status.status.sites.iter().filter(|site| is_allowed(&site.name)) {
        let why = site.waiting.as_ref().map(|why| format!("; {why}")).unwrap_or_default();
        text += &format!(
            "  site {}: {} of {} in use{why}\n",
            site.name,
            site.slots.used,
            count(site.slots.total, "slot")
        );
    }
    let mut pilots = run.activity(PILOTS_SHOWN).await?.pilots;
    pilots.retain(|pilot| pilot.waiting.is_some() && is_allowed(&pilot.record.site));
    let jobs = run.job_ids(pilots.iter().map(|pilot| pilot.record.id).collect()).await?;
    let rows = pilots.iter().zip(jobs).map(|(pilot, job)| {
        let (start, why) = (pilot.expected_start.clone(), pilot.waiting.clone());
        let cells = [
            Some(pilot.record.id.to_string()),
            job,
            Some(request(pilot)),
            Some(pilot_age(pilot).to_string()),
            start,
            why,
        ];
        cells.map(Option::unwrap_or_default).into()
    });
    let table = aligned(&["PILOT", "JOB", "REQUEST", "WAITED", "EXPECTED START", "WHY"], rows);
    Ok(if table.is_empty() { text } else { text + "\n" + &table })
}
