use std::collections::BTreeSet;

use super::{Check, Finding, of_pool};
use crate::suite::footprint::socket_address;
use crate::suite::{Halt, Need, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    needs: &[Need::Pool, Need::Facts],
    ..of_pool("callback", "a worker reaches the core, and by which address", judge)
};

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let pool = match suite.pool(subject) {
        Err(Halt::Broken(words)) if words.contains("cannot reach the core") => {
            let finding = Finding::broken(&words, CHECK.shows).fail("name an address or interface that the nodes reach in `address`, and open ports in `ports`");
            return Ok(if subject.site.address.is_some() {
                finding.remove("address")
            } else {
                finding
            });
        }
        pool => pool?,
    };
    let peers = pool.facts()?.iter().flat_map(|sight| sight.all("peer"));
    let peers = BTreeSet::from_iter(peers.filter_map(|peer| socket_address(peer)));
    let peers = Vec::from_iter(peers.iter().map(ToString::to_string));
    let by = if peers.is_empty() {
        "an address that the nodes hide".to_owned()
    } else {
        peers.join(", ")
    };
    let finding = Finding::new(format!("by {by}"), "every node of a pilot runs tasks");
    let is_capped = subject.site.max_tasks.is_some();
    let grants = pool.grants(subject);
    let lacking = pool.record.pilots.iter().find(|pilot| {
        let is_granted_all = grants.get(&pilot.id.0)
            >= subject.capacity.facts.cores.map(|cores| cores * pilot.nodes).as_ref();
        (1..pilot.nodes).contains(&pool.nodes_of(pilot.id.0)) && is_granted_all && !is_capped
    });
    let judged = match lacking {
        Some(pilot) => finding
            .because([format!(
                "pilot {} ran tasks on {} of its {} nodes",
                pilot.id,
                pool.nodes_of(pilot.id.0),
                pilot.nodes
            )])
            .because(
                pool.jobs
                    .iter()
                    .filter(|job| job.pilot == Some(pilot.id.0))
                    .map(|job| job.record.clone()),
            )
            .because(
                pool.record
                    .workers
                    .iter()
                    .filter(|worker| worker.pilot == Some(pilot.id))
                    .map(|worker| format!("a worker came from {}", worker.node)),
            )
            .fail("try another `launcher`, and see that `setup` ends on the other nodes"),
        None => finding.because([format!(
            "{} probe tasks ran, and read this from their worker's socket",
            pool.probes.len()
        )]),
    };
    let blames_launcher = lacking.is_some() && subject.given.keys.contains_key("launcher");
    Ok(if blames_launcher { judged.remove("launcher") } else { judged })
}
