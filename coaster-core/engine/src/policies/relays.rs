//! Which workers come through relays.

use coaster_protocol::Hello;

use super::joining::manual_site;
use crate::model::{Crowd, Gathering};
use crate::parts::Parts;

/// Unless the site says otherwise, pilots of so many nodes have a relay for so many workers. Twenty
/// smaller pilots fit the 4,096 open files that login nodes often allow, and a relay the 1,024.
const LARGE_PILOT: u32 = 64;
const WORKERS_PER_RELAY: u32 = 256;

pub(crate) fn gathering(parts: &Parts, hello: &Hello) -> Option<Gathering> {
    let (id, nodes) = match hello.pilot {
        Some(_) => parts.sites.pilot(hello.pilot).map(|it| (it.site, Some(it.record.nodes)))?,
        None => (manual_site(parts, hello)?, None),
    };
    let site = &parts.sites[id].site;
    let usual = (nodes >= Some(LARGE_PILOT)).then_some(WORKERS_PER_RELAY);
    let size = site.workers_per_relay.or(usual)?.min(nodes.unwrap_or(u32::MAX));
    let crowd = Crowd(id, hello.pilot);
    (size > 1).then_some(Gathering { crowd, size, cache_size: site.cache_size.0 })
}
