//! A node on which every task fails at once would eat the queue. It is quarantined, and tried with
//! one task now and then, since the tasks may have been to blame.

use std::time::Duration;

use coaster_protocol::{Outcome, Trouble, WorkerId};

use super::placement::suits;
use super::prefetch::recall_all;
use crate::parts::{Parts, Waiting, Worker};

/// A failure within this time of its start came at once.
const AT_ONCE: Duration = Duration::from_secs(2);
/// So many of them in a row are the node's doing.
const STREAK: u32 = 10;

fn trusted_on_other_nodes<'a>(
    parts: &'a Parts,
    worker: &'a Worker,
) -> impl Iterator<Item = &'a Worker> {
    parts
        .workers
        .iter()
        .filter(|other| other.is_trusted() && other.record.node != worker.record.node)
}

pub(super) fn judge_node(parts: &mut Parts, id: WorkerId, task: &Waiting, outcome: &Outcome) {
    if outcome.succeeded() || outcome.wall >= AT_ONCE {
        parts.workers.acquit(id);
        if outcome.succeeded() && !parts.workers.quarantined().is_empty() {
            confirm(parts);
        }
    } else if !matches!(
        outcome.trouble,
        Some(Trouble::Killed | Trouble::TimedOut | Trouble::OutOfMemory(_))
    ) {
        parts.workers.lengthen_streak(id);
        let worker = &parts.workers[id];
        if worker.streak.is_multiple_of(STREAK)
            && worker.quarantine.is_none()
            && trusted_on_other_nodes(parts, worker).any(|other| suits(parts, other, task))
        {
            parts.workers.quarantine(id, parts.effects.now());
            recall_all(parts, id);
        }
    }
}

fn confirm(parts: &mut Parts) {
    for id in parts.workers.confirm_quarantines() {
        let Worker { site, record, .. } = &parts.workers[id];
        let text = format!(
            "{} is set aside until a task works there, since {STREAK} in a row failed at once\n  \
             help: resuming the run with --failed runs them again",
            record.node
        );
        parts.sites[*site].warn(text, &mut parts.effects);
    }
}

pub(crate) fn review(parts: &mut Parts) {
    for id in parts.workers.quarantined().clone() {
        let worker = &parts.workers[id];
        let Some(quarantine) = &worker.quarantine else { continue };
        let trial = quarantine.trial.and_then(|task| parts.attempts.on(id).running.get(&task));
        if trial.is_some_and(|attempt| parts.now() >= attempt.since + AT_ONCE)
            || (!quarantine.is_confirmed && trusted_on_other_nodes(parts, worker).next().is_none())
        {
            parts.workers.acquit(id);
        } else if parts.now() >= quarantine.next_trial {
            parts.workers.request_dispatch(id);
        }
    }
}
