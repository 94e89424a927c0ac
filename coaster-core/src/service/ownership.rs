//! Owning a run: the listening socket, and the owner file that leads workers and commands to it.

use std::collections::BTreeSet;
use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, SystemTime};

use coaster_worker::access::{Access, Owner, OwnerState, host_name};
use coaster_worker::link::Key;
use tokio::net::{TcpListener, TcpSocket};

use super::{Handle, connections};
use crate::problem::{At, Problem, Result};
use crate::site::{SchedulerKind, Site};

const BEAT: Duration = Duration::from_secs(10);

/// An owner on another host whose file is this old is taken for dead.
pub(super) const STALE: Duration = Duration::from_secs(60);

pub struct Ownership {
    access: Access,
    number: u32,
    owner: Owner,
    key: Key,
    listener: Option<TcpListener>,
}

impl Ownership {
    pub fn claim(access: Access, sites: &[Site]) -> Result<Ownership> {
        let addresses = addresses(sites)?;
        let interface =
            if addresses.is_empty() { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
        let listener = listen(interface, sites)?;
        let owner = Owner {
            host: host_name(),
            pid: std::process::id(),
            port: listener.local_addr()?.port(),
            addresses,
            state: OwnerState::Running,
        };
        let key = access.create_key().at(access.0.display())?;
        access.claim(1, &owner).at(access.0.display())?;
        Ok(Ownership { access, number: 1, owner, key, listener: Some(listener) })
    }

    pub(super) fn listen(&mut self, handle: Handle) -> Result<()> {
        let path = self.access.owner_path(self.number);
        if let Some(listener) = self.listener.take() {
            tokio::task::spawn_local(connections::accept(listener, self.key.clone(), handle));
        }
        tokio::task::spawn_local(async move {
            loop {
                tokio::time::sleep(BEAT).await;
                let path = path.clone();
                let touch =
                    move || File::options().write(true).open(path)?.set_modified(SystemTime::now());
                let _ = tokio::task::spawn_blocking(touch).await;
            }
        });
        Ok(())
    }

    /// If this fails, the owner is found to be dead all the same, only later.
    pub(super) fn release(self) {
        let _ = self.access.update(self.number, &Owner { state: OwnerState::Ended, ..self.owner });
    }
}

/// Takes the first free port that every site allows.
fn listen(interface: Ipv4Addr, sites: &[Site]) -> Result<TcpListener> {
    let ranges = sites.iter().filter_map(|site| Some(site.ports.clone()?.0));
    let ports =
        ranges.reduce(|a, b| *a.start().max(b.start())..=*a.end().min(b.end())).unwrap_or(0..=0);
    let mut failure = Problem::new("the sites' `ports` have none in common");
    for port in ports {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        match socket
            .bind(SocketAddr::new(interface.into(), port))
            .and_then(|()| socket.listen(4096))
        {
            Ok(listener) => return Ok(listener),
            Err(error) => failure = Problem::new(error).at(format_args!("port {port}")),
        }
    }
    Err(failure.at("cannot listen for workers").remedy("widen `ports`"))
}

/// Where workers on other hosts should look for us. Empty if there will be none.
fn addresses(sites: &[Site]) -> Result<Vec<String>> {
    let mut addresses = BTreeSet::new();
    for site in sites.iter().filter(|site| site.scheduler != SchedulerKind::Local) {
        let mut own = if_addrs::get_if_addrs().at("cannot list this host's addresses")?;
        own.retain(|interface| match &site.address {
            _ if !interface.ip().is_ipv4() => false,
            Some(name) => interface.name == *name,
            None => !interface.is_loopback() && !interface.is_link_local(),
        });
        // What is not an interface's name is a host's name or an address.
        addresses.extend(site.address.clone().filter(|_| own.is_empty()));
        addresses.extend(own.iter().map(|interface| interface.ip().to_string()));
    }
    Ok(addresses.into_iter().collect())
}
