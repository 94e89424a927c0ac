//! `scancel`: cancels or signals jobs, by id or by filter.

use rustix::process::Signal;

use super::job::{self, Selector};
use super::{is_selected, passes, query, text};
use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Reply, Scope};
use crate::getopt::Options;
use crate::model::{Job, State};

const OPTIONS: &str = "A:account= b:batch f:full me n:name= jobname= p:partition= Q:quiet s:signal= \
    t:state= u:user= v:verbose";

pub(super) fn error(id: &str, why: &str) -> String {
    format!("scancel: error: Kill job error on job id {id}: {why}")
}

pub(super) fn call(cluster: &mut Cluster, call: &Call) -> Answer {
    let (options, operands) = query(cluster, call, OPTIONS, "")?;
    let has = |name: &str| options.contains_key(name);
    let invalid = |what: String| Reply::fail(1, format!("scancel: error: {what}"));
    let signal = |name: &String| {
        text::parse_signal(name)
            .ok_or_else(|| Reply::fail(1, format!("Unknown job signal: {name}")))
    };
    let signal =
        options.get("signal").map(signal).transpose()?.filter(|&signal| signal != Signal::KILL);
    let mut ids = Vec::new();
    for id in operands.iter().flat_map(|list| text::split_list(list)) {
        ids.push((
            id,
            Some(Selector::parse(id).ok_or_else(|| invalid(format!("Invalid job id {id}")))?),
        ));
    }
    if ids.is_empty() {
        if !["account", "me", "name", "jobname", "partition", "state", "user"].into_iter().any(has)
        {
            return Err(invalid("No job identification provided".into()));
        }
        ids.push(("", None));
    }
    let scope = match (has("full"), has("batch")) {
        (true, _) => Scope::All,
        (_, true) => Scope::Script,
        _ => Scope::Steps,
    };
    let mut reply = Reply::default();
    for (id, selector) in ids {
        let named = |job: &&Job| selector.as_ref().is_none_or(|id| id.matches(cluster, job));
        let found: Vec<_> = job::known(cluster).filter(named).collect();
        let live: Vec<_> = found.iter().filter(|job| !job.is_done()).collect();
        let failure = match signal {
            _ if selector.is_none() => None,
            Some(_) if live.is_empty() => Some((1, "Invalid job id specified")),
            Some(_) if live.iter().all(|job| job.state == State::Pending) => {
                Some((228, "Job can not be altered now, try again later"))
            }
            None if found.is_empty() => Some((0, "Invalid job id specified")),
            None if live.is_empty() => Some((0, "Job/step already completing or completed")),
            _ => None,
        };
        if has("verbose") && selector.is_some() {
            reply.stderr += &format!("scancel: Terminating job {id}\n");
        }
        if let Some((code, why)) = failure.filter(|failure| failure.0 != 0 || has("verbose")) {
            reply.stderr += &(error(id, why) + "\n");
            reply.code = reply.code.max(code);
        }
        let chosen = live.into_iter().filter(|job| passes_filters(cluster, &options, job));
        for (job, reason) in
            chosen.map(|job| (job.id, job::reason(cluster, job))).collect::<Vec<_>>()
        {
            if let Some(signal) = signal {
                cluster.signals.push((job, signal, scope));
            } else {
                cluster.notes.insert((job, "reason"), reason);
                cluster.model.cancel(job);
            }
        }
    }
    Ok(reply)
}

fn passes_filters(cluster: &Cluster, options: &Options, job: &Job) -> bool {
    options.get("state").is_none_or(|state| job::state(job).contains(&&*state.to_uppercase()))
        && passes(options, "jobname", &[&cluster.submission(job.id.number).name])
        && is_selected(cluster, options, job)
}
