//! The options that say where to run.

use std::num::NonZeroU32;

use crate::problem::{At, Problem, Result};
use crate::scheduler::is_inside_job;
use crate::service::is_on_path;
use crate::site::Settings;

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Where to run")]
pub struct SiteArgs {
    /// Submit pilots to this scheduler: slurm, or local for this machine
    #[arg(long, value_name = "NAME")]
    scheduler: Option<String>,
    /// The queue, or partition
    #[arg(long, value_name = "Q")]
    queue: Option<String>,
    /// The account to charge
    #[arg(long, value_name = "A")]
    account: Option<String>,
    /// Set a site key, such as max_pilots=8
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl SiteArgs {
    /// `jobs` is `-j`, which on this machine sets the slots.
    pub fn settings(&self, jobs: Option<NonZeroU32>) -> Result<Vec<Settings>> {
        let mut settings = Settings::named("local");
        for (key, value) in
            [("scheduler", &self.scheduler), ("queue", &self.queue), ("account", &self.account)]
        {
            value
                .iter()
                .try_for_each(|value| settings.set(key, value.as_str()))
                .at(format_args!("--{key}"))?;
        }
        for assignment in &self.set {
            settings.assign(assignment).at(format_args!("--set {}", assignment.escape_debug()))?;
        }
        match settings.keys.get("scheduler").and_then(|name| name.as_str()) {
            Some(scheduler) => settings.name = scheduler.to_owned(),
            None if self.queue.is_some() || self.account.is_some() => {
                return Err(Problem::new("--queue and --account need a scheduler")
                    .remedy("add --scheduler NAME"));
            }
            None if jobs.is_none() => guard_login_node()?,
            None => {}
        }
        if let Some(jobs) = jobs
            && !settings.site()?.is_batch()
        {
            settings.set("tasks_per_node", jobs.get())?;
            settings.set("oversubscribe", true)?;
        }
        Ok(vec![settings])
    }
}

/// Nobody should flood a login node by forgetting an option.
fn guard_login_node() -> Result<()> {
    let schedulers = [("sbatch", "slurm"), ("qconf", "sge"), ("qsub", "pbs")];
    match schedulers.into_iter().find(|(command, _)| is_on_path(command)) {
        Some((command, name)) if !is_inside_job() => Err(Problem::new(format!(
            "`{command}` is on PATH, so this may be a login node, and no site was given"
        ))
        .remedy(format!(
            "add `--scheduler {name}` to run on the cluster, or `-j N` to run N tasks at once here"
        ))),
        _ => Ok(()),
    }
}
