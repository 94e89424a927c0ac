//! Reaching a core. Compute nodes often see only one of its networks, so all addresses are tried
//! together, and a failure names each.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::TcpStream;

use crate::Address;
use crate::access::{Owner, host_name};
use crate::link::{Key, Link};

const LOOPBACK: &str = "127.0.0.1";
const PATIENCE: Duration = Duration::from_secs(20);

/// To be tried in turn, since a host may have only one of them.
pub fn loopback(port: u16) -> [SocketAddr; 2] {
    [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]
}

async fn connect(address: &str, port: u16) -> io::Result<TcpStream> {
    let first = TcpStream::connect((address.trim_matches(['[', ']']), port)).await;
    match first {
        Err(error) if address == LOOPBACK => {
            TcpStream::connect(loopback(port)[1]).await.or(Err(error))
        }
        first => first,
    }
}

/// Returns the link and the address that worked.
pub async fn dial(owner: &Owner, key: &Key) -> io::Result<(Link, String)> {
    dial_at("the core", &owner.address(), key).await
}

/// The same for any listener, which a failure calls `whom`.
pub async fn dial_at(whom: &str, owner: &Address, key: &Key) -> io::Result<(Link, String)> {
    let addresses =
        if owner.host == host_name() { &[LOOPBACK.to_owned()][..] } else { &owner.addresses };
    let mut tries: FuturesUnordered<_> = addresses
        .iter()
        .map(|address| async move {
            let connect = async { key.connect(connect(address, owner.port).await?).await };
            let result = tokio::time::timeout(PATIENCE, connect).await;
            (address, result.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())))
        })
        .collect();
    let mut failures = Vec::new();
    while let Some((address, result)) = tries.next().await {
        match result {
            Ok(link) => return Ok((link, address.clone())),
            Err(error) if error.kind() == io::ErrorKind::Unsupported => return Err(error),
            Err(error) => failures.push(format!("{address} port {}: {error}", owner.port)),
        }
    }
    if failures.is_empty() {
        failures.push("it listens on loopback only".to_owned());
    }
    Err(io::Error::other(format!(
        "cannot reach {whom} on {} ({})",
        owner.host,
        failures.join("; ")
    )))
}
