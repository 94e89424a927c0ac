//! Accepting callers. Until one has shown the key it may be a stranger, who must cost little and
//! keep nobody else out.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::time::Duration;

use coaster_engine::problem::Problem;
use coaster_protocol::link::{Caller, Key, Link};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::connections::serve_worker;
use super::inbox::Inbox;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(20);
/// With so many callers in their handshakes, a new one takes the place of the oldest.
const MOST_STRANGERS: usize = 256;
/// But only once that has had the time that a worker needs.
const FAIR_CHANCE: Duration = Duration::from_millis(300);
/// Open files that callers never get, for the store and the scheduler's commands.
const RESERVED_FILES: u64 = 128;
/// And those that workers never get, so that a run can always be watched and ended.
const FILES_FOR_COMMANDS: u64 = 8;

/// What a core or a relay does with its callers.
pub(crate) struct Reception {
    pub(crate) inbox: Inbox,
    /// Also gets why the client cannot stay, if it cannot.
    pub(crate) client: Box<dyn Fn(Link, Option<Problem>)>,
}

type Strangers = VecDeque<(Instant, JoinHandle<io::Result<()>>)>;

pub(crate) async fn accept(listener: TcpListener, key: Key, reception: Reception) {
    let reception = Rc::new(reception);
    let mut strangers = Strangers::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        if let Ok(Some(socket)) = make_room(socket, &mut strangers).await {
            let greeting = spawn_local(greet(socket, key.clone(), reception.clone()));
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

async fn greet(socket: TcpStream, key: Key, reception: Rc<Reception>) -> io::Result<()> {
    let file = socket.as_raw_fd();
    let handshake = async {
        let mut link = key.accept(socket).await?;
        io::Result::Ok((link.reader.receive().await?, link))
    };
    let (caller, link) = timeout(HANDSHAKE_LIMIT, handshake).await??;
    let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    match caller {
        // The last eighth is for workers and for commands that return at once.
        Caller::Waiter if !leaves_spare(file, limit / 8, limit) => {
            let problem = Problem::new(format!(
                "too many clients wait on the service, which may open {limit} files (`ulimit -n`)"
            ))
            .remedy(
                "submit without --wait, or several tasks at once, or serve under a higher limit",
            );
            (reception.client)(link, Some(problem));
        }
        Caller::Client | Caller::Waiter => (reception.client)(link, None),
        Caller::Worker(_) if !leaves_spare(file, FILES_FOR_COMMANDS.min(limit / 16), limit) => {}
        Caller::Worker(hello) => {
            drop(spawn_local(serve_worker(*hello, link, reception.inbox.clone())))
        }
    }
    Ok(())
}
