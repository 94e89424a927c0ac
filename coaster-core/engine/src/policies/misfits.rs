//! Tasks that no worker will ever take.

use super::placement::suits;
use super::results::settle;
use crate::model::{Problem, Requirements, State, TaskResult};
use crate::parts::{Parts, SiteState, Waiting};

const UNSHARED: &str = "an MPI task's files cannot be copied to its nodes; put them on the site's \
    own file system, and leave `inputs` and `outputs` out";

/// Fails tasks that came too late for the check before the run, or that no disk has room for.
pub(crate) fn refuse(parts: &mut Parts) {
    for queue in Vec::from_iter(parts.backlog.heads().map(|(queue, _)| queue)) {
        while let Some(first) = parts.backlog.window(queue).front()
            && let Some(error) = has_room_nowhere(parts, first)
                .or_else(|| Some(misfit(parts, &first.task.requirements)?.one_line()))
                .or_else(|| (first.needs.named_sites == Some(0)).then(|| UNSHARED.to_owned()))
            && let Some(task) = parts.backlog.pop(queue).map(|waiting| waiting.task)
        {
            let (task, attempts, error) = (task.id, task.history.attempts, Some(error));
            settle(parts, TaskResult { task, state: State::Failed, error, attempts, last: None });
        }
    }
}

pub(crate) fn misfit(parts: &Parts, wanted: &Requirements) -> Option<Problem> {
    let sites = parts.sites.iter().map(|state| (&state.site, state.capacity.as_ref()));
    crate::model::misfit::misfit(wanted, sites)
}

/// The error of a task for whose inputs no node is left to try.
fn has_room_nowhere(parts: &Parts, waiting: &Waiting) -> Option<String> {
    let mishaps = waiting.mishaps.as_ref().filter(|_| waiting.has_lacked_room())?;
    let may_bring_more = |state: &SiteState| {
        let is_untried = state.stopped.is_none() && !waiting.has_lacked_room_at(state.id);
        state.could_hold(&waiting.needs)
            && (is_untried
                || parts
                    .sites
                    .pilots_of(state.id)
                    .any(|pilot| pilot.nodes_to_come(parts.now()) > 0))
    };
    let has_hope = parts.workers.iter().any(|worker| suits(parts, worker, waiting))
        || parts.sites.iter().any(may_bring_more);
    let nodes = Vec::from_iter(mishaps.full_nodes.iter().map(|(_, node)| node.as_str()));
    (!has_hope).then(|| format!("{} (tried on {})", mishaps.no_room, nodes.join(", ")))
}
