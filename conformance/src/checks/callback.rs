use std::net::Ipv4Addr;

use super::{Check, Finding, of_pool};
use crate::suite::{Halt, Subject, Suite, Trial};

pub(super) const CHECK: Check =
    of_pool("callback", "a worker reaches the core, and by which address", judge);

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
    // The kernel prints an address as a number in the machine's byte order.
    let decode = |peer: &String| {
        let (address, port) = peer.split_once(':')?;
        Some(format!(
            "{}:{}",
            Ipv4Addr::from(u32::from_str_radix(address, 16).ok()?.to_ne_bytes()),
            u16::from_str_radix(port, 16).ok()?
        ))
    };
    let peers: Vec<String> =
        pool.facts.get("peer").into_iter().flatten().filter_map(decode).collect();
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
    Ok(match lacking {
        Some(pilot) => finding
            .because([format!(
                "pilot {} ran tasks on {} of its {} nodes",
                pilot.id,
                pool.nodes_of(pilot.id.0),
                pilot.nodes
            )])
            .fail("try another `launcher`"),
        None => finding.because([format!(
            "{} probe tasks ran, and read this from their worker's socket",
            pool.probes.len()
        )]),
    })
}
