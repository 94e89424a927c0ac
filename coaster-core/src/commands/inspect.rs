//! `coaster status`, `top` and `report`.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use coaster_engine::Status;
use coaster_engine::problem::{At, Result};
use coaster_engine::text::{brief, count, printable, printable_json};
use coaster_service::api::{Account, RunDir, RunState, RunStatus};
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::which::Which;
use super::{Exit, abandoned, print, say};
use crate::phrases::{self, cost, date, roughly};

/// The counts come from memory, and must not wait for a disk that hangs.
const DISK_PATIENCE: Duration = Duration::from_secs(3);

/// What `status --json`, `list --json` and the API say of a run.
pub(super) fn as_json(dir: &RunDir, status: &RunStatus, account: Option<&Account>) -> Value {
    let RunStatus { state, reason, job_prefix, status: Status { tasks, sites, time_left } } =
        status;
    let sites = sites.iter().map(|site| {
        let own = account.and_then(|it| it.sites.iter().find(|own| own.name == site.name));
        let mut site = json!(site);
        site["scheduler"] = json!(own.map(|own| &own.scheduler));
        site["core_hours"] = json!(own.map(|own| own.core_hours));
        site
    });
    let start = account.and_then(|it| it.start.as_ref());
    json!({
        "run": dir.to_string(), "state": state, "reason": reason, "job_prefix": job_prefix,
        "tasks": tasks, "sites": Value::from_iter(sites), "seconds_left": time_left.map(|it| it.as_secs()),
        "started": account.map(|it| it.created), "ended": account.map(|it| it.ended),
        "core_hours": account.map(Account::core_hours), "command": start.map(|it| &it.command),
        "directory": start.map(|it| &it.directory), "host": start.map(|it| &it.host),
    })
}

fn history(account: &Account) -> String {
    let mut text = format!("\nstarted {}", date(account.created));
    if let Some(start) = &account.start {
        text += &format!(
            " on {}, in {}\n  by: {}",
            start.host,
            start.directory,
            brief(&start.command, 300)
        );
    }
    text + &match account.ended {
        Some(time) => format!("\nended {}, and used {}", date(time), cost(account)),
        None => format!("\nit has used {}", cost(account)),
    }
}

#[derive(clap::Args)]
pub(super) struct StatusArgs {
    #[command(flatten)]
    which: Which,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn status(arguments: StatusArgs) -> Result<Exit> {
    let mut run = arguments.which.open().await?;
    let status = run.status().await?;
    let account =
        tokio::time::timeout(DISK_PATIENCE, run.account()).await.ok().and_then(Result::ok);
    let mut json = as_json(&run.dir, &status, account.as_ref());
    let RunStatus { state, reason, status: Status { tasks, sites, time_left }, .. } = status;
    let left: u32 = sites.iter().map(|site| site.pilots.queued + site.pilots.running).sum();
    let is_stale = state == RunState::Dead || (!run.is_live() && left > 0);
    let warning = async |dir: RunDir| Some((dir.to_string(), abandoned::warning(&dir).await?));
    let (dead_runs, warnings): (Vec<_>, Vec<_>) =
        join_all(run.dir.neighbours().into_iter().map(warning)).await.into_iter().flatten().unzip();
    json["stale"] = is_stale.into();
    json["dead_runs"] = dead_runs.into();
    if arguments.json {
        return print(printable_json(&format!("{json}\n")));
    }
    let mut text = format!("{}: {}", run.dir, phrases::state(state));
    text.extend(reason.map(|reason| format!(": {reason}")));
    text += &format!(
        "\ntasks: {} queued, {} running, {} done, {} failed, {} cancelled",
        tasks.queued, tasks.running, tasks.done, tasks.failed, tasks.cancelled
    );
    if is_stale {
        text += " (stale: as its core last stored them)";
    }
    text.extend(time_left.map(|time| format!("; about {} left", roughly(time.as_secs_f64()))));
    for site in sites.iter().filter(|_| run.is_live()) {
        text += &format!(
            "\nsite {}: {} running, {} queued; {} of {} in use",
            site.name,
            count(site.pilots.running, "pilot"),
            site.pilots.queued,
            site.slots.used,
            count(site.slots.total, "slot"),
        );
        text.extend(site.waiting.iter().map(|why| format!("\n  {why}")));
    }
    text.extend(account.as_ref().map(history));
    if !run.is_live() && (tasks.queued > 0 || left > 0) {
        let dir = run.dir.word();
        text += &format!("\n`coaster resume {dir}` goes on with it");
        if left > 0 {
            text += &format!(
                ", and `coaster cancel {dir}` removes the {} that it left",
                count(left, "pilot")
            );
        }
    }
    text.extend(warnings.iter().map(|warning| format!("\nwarning: {warning}")));
    print(printable(&text) + "\n")
}

#[derive(clap::Args)]
pub(super) struct TopArgs {
    #[command(flatten)]
    which: Which,
    /// Print one picture as text, $COLUMNS wide. That is the default without a terminal
    #[arg(long)]
    once: bool,
}

pub(super) async fn top(TopArgs { which, once }: TopArgs) -> Result<Exit> {
    let run = which.open().await?;
    if once || !std::io::stdout().is_terminal() {
        return print(crate::top::picture(run).await?);
    }
    crate::top::watch(run).await.map(|()| Exit::Success)
}

#[derive(clap::Args)]
pub(super) struct ReportArgs {
    #[command(flatten)]
    which: Which,
    /// The HTML file to write
    #[arg(short, long, value_name = "FILE", default_value = "report.html")]
    output: PathBuf,
}

pub(super) async fn report(ReportArgs { which, output }: ReportArgs) -> Result<Exit> {
    let page = crate::report::run_page(&mut which.open().await?).await?;
    std::fs::write(&output, page).at(output.display())?;
    say(format_args!("wrote {}", output.display()));
    Ok(Exit::Success)
}
