//! `scancel`.

use std::ffi::OsString;

use coaster_service::api::Bundles;
use rustix::process::Signal;

use super::listing;
use crate::slurm::failure::{Failure, Result};
use crate::slurm::job::{Job, State};
use crate::slurm::node::{Notice, Scope};
use crate::slurm::service::{FOR_CHANGES, Service};
use crate::slurm::syntax::array::JobRef;
use crate::slurm::syntax::options::Syntax;
use crate::slurm::syntax::values::signal_number;

const SYNTAX: Syntax = Syntax {
    tool: "scancel",
    honoured: "account/A= batch/b full/f me name|jobname/n= nodelist/w= partition/p= qos/q= \
        quiet/Q signal/s= state/t= user/u=",
    ignored: "clusters|cluster/M= cron/c ctld hurry/H verbose/v",
    refused: "interactive/i reservation/R= sibling= wckey=",
};

const FILTERS: [&str; 8] =
    ["account", "me", "name", "nodelist", "partition", "qos", "state", "user"];

pub(super) async fn main(words: Vec<OsString>) -> Result<()> {
    let options = SYNTAX.parse(words)?;
    let words = Vec::from_iter(options.words.iter().map(|word| word.to_string_lossy()));
    let wanted = JobRef::parse_all(words.iter().map(|word| &**word))
        .map_err(|word| Failure::error(format_args!("Invalid job id {word}")))?;
    if wanted.is_empty() && !(words.is_empty() && FILTERS.iter().any(|name| options.has(name))) {
        return Err(Failure::error("No job identification provided"));
    } else if wanted.iter().any(|job| job.step.as_ref().is_some_and(|step| step != "batch")) {
        return Err(Failure::unsupported("naming a step"));
    }
    let unknown = |text| Failure::bare(format_args!("Unknown job signal: {text}"));
    let signal = options
        .get("signal")
        .map(|text| signal_number(text).ok_or_else(|| unknown(text)))
        .transpose()?;
    let states = State::parse_all(&options.list("state"))
        .map_err(|word| Failure::error(format_args!("Invalid job state specified: {word}")))?;

    let mut service = Service::find()?;
    let jobs = service.jobs(&wanted, Bundles::Unfinished, FOR_CHANGES).await?;
    let (mut elements, is_chosen) = (Job::chosen(&jobs, &wanted), listing::filter(&options)?);
    elements.retain(|it| {
        !it.state().has_ended()
            && is_chosen(it)
            && (!options.has("state") || states.contains(&it.state()))
    });
    let ids = Vec::from_iter(elements.iter().map(|it| it.task.id));
    let Some(signal) = signal.filter(|&signal| signal != Signal::KILL.as_raw()) else {
        if !ids.is_empty() {
            service.change(async |run| run.cancel_tasks(ids.clone()).await.map(drop)).await?;
        }
        return Ok(());
    };
    let scope = match () {
        () if options.has("full") => Scope::All,
        () if options.has("batch") || wanted.iter().any(|job| job.step.is_some()) => Scope::Script,
        () => Scope::Steps,
    };
    if !ids.is_empty() {
        let notice = Notice::Signal(signal, scope).to_bytes();
        service.change(async |run| run.notify(ids.clone(), notice.clone()).await).await?;
    }
    let missed = wanted.iter().filter_map(|job| {
        let states = Vec::from_iter(Job::named(&jobs, job).into_iter().map(|it| it.state()));
        let (why, code) = match states.iter().all(|state| state.has_ended()) {
            true => ("Invalid job id specified", 1),
            false
                if states
                    .iter()
                    .any(|state| matches!(state, State::Running | State::Completing)) =>
            {
                return None;
            }
            false => ("Job can not be altered now, try again later", 228),
        };
        let failure = Failure::error(format_args!("Kill job error on job id {}: {why}", job.id));
        Some(if options.has("quiet") { Failure::silent(code) } else { failure.with_code(code) })
    });
    missed.reduce(Failure::then).map_or(Ok(()), Err)
}
