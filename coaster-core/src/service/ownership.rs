//! Owning a run: the listening socket, and the owner file that leads workers and commands to it.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, SystemTime};

use coaster_worker::access::{Access, Owner, OwnerState, host_name};
use coaster_worker::link::Key;
use tokio::net::{TcpListener, TcpSocket};

use super::{Handle, connections};
use crate::problem::{At, Result};
use crate::site::Site;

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
        let socket = TcpSocket::new_v4()?;
        socket.bind(SocketAddr::new(interface.into(), 0)).at("cannot listen for workers")?;
        let listener = socket.listen(4096)?;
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

/// Where workers on other hosts should look for us. Empty if there will be none.
fn addresses(sites: &[Site]) -> Result<Vec<String>> {
    let outside: Vec<&Site> = sites.iter().filter(|site| site.is_batch()).collect();
    let mut addresses: Vec<String> =
        outside.iter().filter_map(|site| site.address.clone()).collect();
    if addresses.len() < outside.len() {
        let own = if_addrs::get_if_addrs().at("cannot list this host's addresses")?;
        let usable = own.iter().map(if_addrs::Interface::ip).filter(|ip| match ip {
            IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
            IpAddr::V6(_) => false,
        });
        addresses.extend(usable.map(|ip| ip.to_string()));
    }
    Ok(addresses)
}
