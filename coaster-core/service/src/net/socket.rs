//! The socket that an owner listens on, and the addresses that lead to it, in IPv4 and IPv6.

use std::collections::BTreeSet;
use std::net::TcpListener;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::site::{SchedulerKind, Site};
use coaster_protocol::listener::{bind_anywhere, own_addresses};

/// Takes the first free port that every site allows. The `last` owner's is tried first, since a
/// worker with a copy of the access folder knows no other.
pub fn listen(is_public: bool, sites: &[Site], last: Option<u16>) -> Result<TcpListener> {
    let ranges = sites
        .iter()
        .filter(|site| site.ssh.is_none())
        .filter_map(|site| Some(site.ports.clone()?.0));
    let ports =
        ranges.reduce(|a, b| *a.start().max(b.start())..=*a.end().min(b.end())).unwrap_or(0..=0);
    let mut failure = Problem::new("the sites' `ports` have none in common");
    let last = last.filter(|port| is_public && (ports == (0..=0) || ports.contains(port)));
    for port in last.into_iter().chain(ports) {
        match bind_anywhere(is_public, port) {
            Ok(listener) => return Ok(listener),
            Err(error) => failure = Problem::new(error).at(format_args!("port {port}")),
        }
    }
    Err(failure.at("cannot listen for workers").remedy("widen `ports`"))
}

/// Where workers on other hosts should look for us. Empty if there will be none.
pub(crate) fn addresses(sites: &[Site]) -> Result<Vec<String>> {
    let mut addresses = BTreeSet::new();
    for site in
        sites.iter().filter(|site| site.scheduler != SchedulerKind::Local && site.ssh.is_none())
    {
        let own = own_addresses(site.address.as_deref())?;
        // What is not an interface's name is a host's name or an address.
        addresses.extend(site.address.clone().filter(|_| own.is_empty()));
        addresses.extend(own);
    }
    Ok(addresses.into_iter().collect())
}
