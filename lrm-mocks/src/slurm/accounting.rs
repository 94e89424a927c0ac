//! The user's accounts, and the limits of the associations and of the QOS.

use super::{Extra, extra};
use crate::cluster::Cluster;
use crate::getopt::Options;
use crate::model::{Obstacle, Request};

pub(super) const QOS: &str = "normal";

/// The default account of a user who must name another.
const UNFUNDED: &str = "unfunded";

pub(super) const VIOLATION: &str =
    "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)";

pub(super) fn is_on(site: &Extra) -> bool {
    let limits = [site.qos_max_cpus_per_user, site.qos_min_nodes, site.max_submit_jobs];
    site.accounting || site.deny_on_limit || !site.accounts.is_empty() || limits != [None; 3]
}

/// The default is the first.
pub(super) fn accounts(site: &Extra) -> Vec<&str> {
    let unfunded = (site.max_submit_jobs == Some(0)).then_some(UNFUNDED);
    let usual = site.accounts.is_empty().then_some("physics");
    unfunded.into_iter().chain(usual).chain(site.accounts.iter().map(String::as_str)).collect()
}

pub(super) fn max_submit_jobs(site: &Extra, account: &str) -> Option<u32> {
    site.max_submit_jobs.filter(|&most| most > 0 || account == UNFUNDED)
}

/// Gives the job its account and QOS, and holds it to their limits. A refusal is a detail and a reason.
pub(super) fn admit(
    cluster: &Cluster,
    options: &mut Options,
    request: &mut Request,
) -> Result<(), (&'static str, &'static str)> {
    let site = extra(cluster);
    if !is_on(&site) {
        return Ok(());
    }
    options.entry("qos".into()).or_insert(QOS.into());
    let account = options.entry("account".into()).or_insert(accounts(&site)[0].into()).as_str();
    if !site.accounts.is_empty() && !accounts(&site).contains(&account) {
        return Err(("", "Invalid account or account/partition combination specified"));
    }
    let unfinished = cluster.model.jobs().filter(|job| {
        !job.is_done() && cluster.submission(job.id.number).attr("account") == Some(account)
    });
    let jobs = unfinished.count() + request.array.as_ref().map_or(1, |array| array.indices.len());
    if max_submit_jobs(&site, account).is_some_and(|most| jobs > most as usize) {
        return Err(("AssocMaxSubmitJobLimit", VIOLATION));
    }
    if cluster.model.width(&request.shape).is_some_and(|width| Some(width) < site.qos_min_nodes) {
        if site.deny_on_limit {
            return Err(("QOSMinNode", VIOLATION));
        }
        request.blocked.get_or_insert(Obstacle::Other("QOSMinNode".into()));
    }
    // The rest of an exclusive job's nodes counts only when it is to start.
    let is_too_big =
        site.qos_max_cpus_per_user.is_some_and(|most| request.shape.cores() > most.into());
    if is_too_big && site.deny_on_limit {
        return Err(("QOSMaxCpuPerUserLimit", VIOLATION));
    }
    Ok(())
}
