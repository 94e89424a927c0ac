//! Owning a run: the listening socket, and the owner file that leads workers and commands to it.

use std::collections::BTreeSet;
use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use coaster_worker::access::{Access, Owner, OwnerState, host_name};
use coaster_worker::link::Key;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::oneshot;

use super::connections::Reception;
use super::living_owner;
use crate::problem::{At, Problem, Result};
use crate::site::{SchedulerKind, Site};
use crate::store::RunDir;

const BEAT: Duration = Duration::from_secs(10);

/// An owner on another host whose file is this old is taken for dead.
pub(super) const STALE: Duration = Duration::from_secs(60);

pub struct Ownership {
    access: Access,
    number: u32,
    owner: Owner,
    key: Key,
    listener: Option<TcpListener>,
    superseded: Option<oneshot::Receiver<()>>,
}

impl Ownership {
    pub(crate) fn check_vacant(dir: &RunDir) -> Result<()> {
        let Some(Owner { pid, host, .. }) = living_owner(dir)? else { return Ok(()) };
        let remedy = match host == host_name() {
            true => "end that first, with `coaster stop --drain` or SIGTERM",
            false => "end that first; if it has died, try again a minute after its death",
        };
        Err(Problem::new(format!("{dir} is owned by process {pid} on {host}")).remedy(remedy))
    }

    pub(super) fn fence(&self) -> Fence {
        Fence { successor: self.access.owner_path(self.number + 1), passed: Instant::now() }
    }

    /// Takes the next number, unless the last owner lives. Of two that try at once, one fails.
    pub(crate) fn claim(dir: &RunDir, sites: &[Site]) -> Result<Ownership> {
        let access = dir.access();
        let number = access.newest()?.unwrap_or(0) + 1;
        Ownership::check_vacant(dir)?;
        if !access.0.join("key").exists() {
            access.write_key(&Key::generate_pem()?).at(access.0.display())?;
        }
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
        let key = access.key()?;
        access.claim(number, &owner).map_err(|error| match error.kind() {
            std::io::ErrorKind::AlreadyExists => {
                Problem::new(format!("another process has just taken {dir}"))
            }
            _ => Problem::new(error).at(access.0.display()),
        })?;
        // On its own thread, since a long input or a password prompt may hold this one up.
        let ((notice, superseded), beating) = (oneshot::channel(), access.clone());
        std::thread::Builder::new()
            .name("heartbeat".to_owned())
            .spawn(move || beat(&beating, number, notice))?;
        Ok(Ownership {
            access,
            number,
            owner,
            key,
            listener: Some(listener),
            superseded: Some(superseded),
        })
    }

    /// `superseded` is called if a successor appears, as it may while this process is frozen.
    pub(super) fn listen(&mut self, reception: Reception, superseded: impl FnOnce() + 'static) {
        if let Some(listener) = self.listener.take() {
            tokio::task::spawn_local(super::door::accept(listener, self.key.clone(), reception));
        }
        if let Some(notice) = self.superseded.take() {
            tokio::task::spawn_local(async { notice.await.map(|()| superseded()) });
        }
    }

    pub(crate) fn check_not_superseded(&self) {
        if self.fence().successor.exists() {
            abdicate();
        }
    }

    /// Tells workers that no core will come for them.
    pub(super) fn end(mut self) {
        self.owner.state = OwnerState::Ended;
    }
}

fn beat(access: &Access, number: u32, superseded: oneshot::Sender<()>) {
    while !superseded.is_closed() && !access.owner_path(number + 1).exists() {
        let file = File::options().write(true).open(access.owner_path(number));
        let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
        std::thread::sleep(BEAT);
    }
    let _ = superseded.send(());
}

impl Drop for Ownership {
    /// If this fails, the owner is found to be dead all the same, only later.
    fn drop(&mut self) {
        if self.owner.state == OwnerState::Running {
            self.owner.state = OwnerState::Left;
        }
        let _ = self.access.update(self.number, &self.owner);
    }
}

/// Stops a thread that was frozen for so long that the run may have a new owner.
#[derive(Clone)]
pub(super) struct Fence {
    successor: PathBuf,
    passed: Instant,
}

impl Fence {
    pub(super) fn pass(&mut self) {
        let last = std::mem::replace(&mut self.passed, Instant::now());
        if self.passed - last > BEAT && self.successor.exists() {
            abdicate();
        }
    }
}

/// At once, since even closing the store would write to it.
pub(super) fn abdicate() {
    let _ = std::io::Write::write_all(
        &mut std::io::stderr(),
        b"coaster: error: another core has taken the run over\n",
    );
    std::process::exit(3)
}

/// Takes the first free port that every site allows.
fn listen(interface: Ipv4Addr, sites: &[Site]) -> Result<TcpListener> {
    let ranges = sites
        .iter()
        .filter(|site| site.ssh.is_none())
        .filter_map(|site| Some(site.ports.clone()?.0));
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
    for site in
        sites.iter().filter(|site| site.scheduler != SchedulerKind::Local && site.ssh.is_none())
    {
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
