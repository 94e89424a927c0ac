//! Accepting callers. Until one has shown the key it may be a stranger, who must cost little and
//! keep nobody else out.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use crate::link::{Caller, Key, Stream};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(20);
/// With so many callers in their handshakes, a new one takes the place of the oldest.
const MOST_STRANGERS: usize = 256;
/// But only once that has had the time that a worker needs.
const FAIR_CHANCE: Duration = Duration::from_millis(300);
/// Open files that callers never get, for the store and the scheduler's commands.
const RESERVED_FILES: u64 = 128;

/// A caller that has shown the key.
pub struct Arrival {
    pub caller: Caller,
    pub stream: Stream,
}

impl Arrival {
    /// Whether so many more files, out of the limit, could be opened beside it.
    pub fn leaves_files(&self, spare: impl Fn(u64) -> u64) -> bool {
        let limit = most_files();
        leaves_spare(self.stream.file(), spare(limit), limit)
    }
}

pub fn most_files() -> u64 {
    getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX)
}

/// On all addresses or on loopback, in whichever of IPv4 and IPv6 the host has.
pub fn bind_anywhere(is_public: bool, port: u16) -> io::Result<std::net::TcpListener> {
    let [first, second]: [IpAddr; 2] = match is_public {
        true => [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
        false => [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
    };
    match bind((first, port).into()) {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => bind((second, port).into()),
        bound => bound,
    }
}

fn bind(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_nonblocking(true)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    Ok(socket.into())
}

/// Of the interface of that name, or else of all that lead to other hosts.
pub fn own_addresses(name: Option<&str>) -> io::Result<Vec<String>> {
    let mut own = if_addrs::get_if_addrs().map_err(|error| {
        io::Error::new(error.kind(), format!("cannot list this host's addresses: {error}"))
    })?;
    own.retain(|interface| match name {
        // Such an address means nothing without the name of the caller's own interface.
        _ if interface.ip().is_ipv6() && interface.is_link_local() => false,
        Some(name) => interface.name == name,
        None => !interface.is_loopback() && !interface.is_link_local(),
    });
    Ok(own.iter().map(|interface| interface.ip().to_string()).collect())
}

type Strangers = VecDeque<(Instant, JoinHandle<io::Result<()>>)>;

pub async fn accept(
    listener: std::net::TcpListener,
    key: Key,
    receive: impl Fn(Arrival) + 'static,
) {
    let listener = TcpListener::from_std(listener).expect("a new runtime can watch one socket");
    let receive = Rc::new(receive);
    let mut strangers = Strangers::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        if let Ok(Some(socket)) = make_room(socket, &mut strangers).await {
            let greeting = spawn_local(greet(socket, key.clone(), receive.clone()));
            strangers.push_back((Instant::now(), greeting));
        }
    }
}

/// Gives the caller up if no file can be found for it.
async fn make_room(socket: TcpStream, strangers: &mut Strangers) -> io::Result<Option<TcpStream>> {
    let (mut socket, arrival) = (socket.into_std()?, Instant::now());
    loop {
        strangers.retain(|(_, greeting)| !greeting.is_finished());
        if !is_within_limit(socket.as_raw_fd())
            && let Ok(copy) = socket.try_clone()
            && copy.as_raw_fd() < socket.as_raw_fd()
        {
            socket = copy;
        }
        if strangers.len() < MOST_STRANGERS && is_within_limit(socket.as_raw_fd()) {
            return TcpStream::from_std(socket).map(Some);
        }
        match strangers.front() {
            Some((since, oldest)) if since.elapsed() >= FAIR_CHANCE => {
                oldest.abort();
                tokio::task::yield_now().await;
            }
            None if arrival.elapsed() >= FAIR_CHANCE => return Ok(None),
            _ => sleep(Duration::from_millis(2)).await,
        }
    }
}

/// A new file has the lowest number that is free, so its number tells how many are open.
fn leaves_spare(file: RawFd, spare: u64, limit: u64) -> bool {
    file as u64 + RESERVED_FILES.min(limit / 4) + spare < limit
}

/// The limit is raised only at need, since pilots inherit it.
fn is_within_limit(file: RawFd) -> bool {
    let limit = getrlimit(Resource::Nofile);
    let fits = |limit: Option<u64>| limit.is_none_or(|most| leaves_spare(file, 0, most));
    fits(limit.current)
        || (fits(limit.maximum)
            && setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).is_ok())
}

async fn greet(socket: TcpStream, key: Key, receive: Rc<impl Fn(Arrival)>) -> io::Result<()> {
    let handshake = async {
        let mut stream = key.admit(socket).await?;
        io::Result::Ok(Arrival { caller: stream.caller().await?, stream })
    };
    receive(timeout(HANDSHAKE_LIMIT, handshake).await??);
    Ok(())
}
