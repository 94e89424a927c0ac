//! Which run a command means, and `coaster status` and `report`.

use std::path::PathBuf;

use coaster_engine::Status;
use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::text::{count, printable, printable_json};
use coaster_service::api::{Run, RunDir, RunState, RunStatus, is_live};
use futures_util::future::join_all;

use super::{Exit, abandoned, print, say};

#[derive(clap::Args)]
pub(super) struct Which {
    /// The run's directory [default: the newest under ./coaster-runs]
    run: Option<PathBuf>,
}

impl Which {
    pub(super) fn dir(&self) -> Result<RunDir> {
        RunDir::find(self.run.as_deref())
    }

    pub(super) async fn open(&self) -> Result<Run> {
        Ok(Run::open(self.dir()?).await?)
    }

    /// For commands that change a run, where a guess could end the wrong one.
    pub(super) async fn open_only_live(&self) -> Result<Run> {
        let if_live = async |dir: RunDir| is_live(&dir).await.then_some(dir);
        let all = if self.run.is_none() { RunDir::all() } else { Vec::new() };
        let live =
            Vec::from_iter(join_all(all.into_iter().map(if_live)).await.into_iter().flatten());
        match &live[..] {
            [] => self.open().await,
            [only] => Ok(Run::open(only.clone()).await?),
            several => {
                let names: Vec<String> = several.iter().map(RunDir::to_string).collect();
                Err(Problem::new("several runs are live")
                    .remedy(format!("name one of {}", names.join(", "))))
            }
        }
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
    let RunStatus { state, reason, job_prefix, status: Status { tasks, sites } } =
        run.status().await?;
    let left: u32 = sites.iter().map(|site| site.pilots.queued + site.pilots.running).sum();
    let is_stale = state == RunState::Dead || (!run.is_live() && left > 0);
    let warning = async |dir: RunDir| Some((dir.to_string(), abandoned::warning(&dir).await?));
    let (dead_runs, warnings): (Vec<_>, Vec<_>) =
        join_all(run.dir.neighbours().into_iter().map(warning)).await.into_iter().flatten().unzip();
    let json = serde_json::json!({
        "run": run.dir.to_string(), "state": state, "reason": reason, "job_prefix": job_prefix, "tasks": tasks, "sites": sites,
        "stale": is_stale, "dead_runs": dead_runs,
    });
    if arguments.json {
        return print(printable_json(&format!("{json}\n")));
    }
    let mut text = format!("{}: {}", run.dir, json["state"].as_str().unwrap_or_default());
    text.extend(reason.map(|reason| format!(": {reason}")));
    text += &format!(
        "\ntasks: {} queued, {} running, {} done, {} failed, {} cancelled",
        tasks.queued, tasks.running, tasks.done, tasks.failed, tasks.cancelled
    );
    if is_stale {
        text += " (stale: as its core last stored them)";
    }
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
    if !run.is_live() && (tasks.queued > 0 || left > 0) {
        let dir = coaster_engine::text::quote(run.dir.to_string());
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
