//! Other runs whose cores have gone, and whose pilots may hold the nodes that this one waits for.

use coaster_engine::text::{count, quote};
use coaster_protocol::access::OwnerState;
use coaster_service::net::living_owner;
use coaster_service::store::{RunDir, Store};

/// Absent unless `dir` is such a run.
pub(super) async fn warning(dir: &RunDir) -> Option<String> {
    let (_, owner) = dir.access().owner().ok()?;
    if owner.state == OwnerState::Ended || living_owner(dir).await.ok()?.is_some() {
        return None;
    }
    let pilots = Store::read(dir).ok()?.pilots().ok()?;
    let left = pilots.iter().filter(|pilot| pilot.ended.is_none()).count() as u64;
    let dir = quote(dir.to_string());
    (left > 0).then(|| {
        format!(
            "the core of {dir} is dead, and the {} that it left may still hold nodes; go on with \
             `coaster resume {dir}`, or remove them with `coaster cancel {dir}`",
            count(left, "pilot")
        )
    })
}
