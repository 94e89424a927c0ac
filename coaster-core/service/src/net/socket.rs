//! The socket that an owner listens on, and the addresses that lead to it, in IPv4 and IPv6.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::site::{SchedulerKind, Site};
use tokio::net::{TcpListener, TcpSocket};

/// Takes the first free port that every site allows. The `last` owner's is tried first, since a
/// worker with a copy of the access folder knows no other.
pub fn listen(is_public: bool, sites: &[Site], last: Option<u16>) -> Result<TcpListener> {
    let [first, second]: [IpAddr; 2] = match is_public {
        true => [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
        false => [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
    };
    let ranges = sites
        .iter()
        .filter(|site| site.ssh.is_none())
        .filter_map(|site| Some(site.ports.clone()?.0));
    let ports =
        ranges.reduce(|a, b| *a.start().max(b.start())..=*a.end().min(b.end())).unwrap_or(0..=0);
    let mut failure = Problem::new("the sites' `ports` have none in common");
    let last = last.filter(|port| is_public && (ports == (0..=0) || ports.contains(port)));
    for port in last.into_iter().chain(ports) {
        let bound = match bind((first, port).into()) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => bind((second, port).into()),
            bound => bound,
        };
        match bound {
            Ok(listener) => return Ok(listener),
            Err(error) => failure = Problem::new(error).at(format_args!("port {port}")),
        }
    }
    Err(failure.at("cannot listen for workers").remedy("widen `ports`"))
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if address.is_ipv6() {
        socket2::SockRef::from(&socket).set_only_v6(false)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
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

/// Of the interface of that name, or else of all that lead to other hosts.
pub fn own_addresses(name: Option<&str>) -> Result<Vec<String>> {
    let mut own = if_addrs::get_if_addrs().at("cannot list this host's addresses")?;
    own.retain(|interface| match name {
        // Such an address means nothing without the name of the caller's own interface.
        _ if interface.ip().is_ipv6() && interface.is_link_local() => false,
        Some(name) => interface.name == name,
        None => !interface.is_loopback() && !interface.is_link_local(),
    });
    Ok(own.iter().map(|interface| interface.ip().to_string()).collect())
}
