//! Accepting callers. Until one has shown the key it may be a stranger, who must cost little and
//! keep nobody else out.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::time::Duration;

use coaster_worker::link::{Caller, Key};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::connections::{Reception, serve_worker};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(20);
/// With so many callers in their handshakes, a new one takes the place of the oldest.
const MOST_STRANGERS: usize = 256;
/// But only once that has had the time that a worker needs.
const FAIR_CHANCE: Duration = Duration::from_millis(300);
/// Open files that callers never get, for the store and the scheduler's commands.
const RESERVED_FILES: u64 = 128;

pub(super) async fn accept(listener: TcpListener, key: Key, reception: Reception) {
    let reception = Rc::new(reception);
    let mut strangers: VecDeque<(Instant, JoinHandle<_>)> = VecDeque::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        loop {
            strangers.retain(|(_, greeting)| !greeting.is_finished());
            let is_crowded = strangers.len() >= MOST_STRANGERS || !leaves_files_spare(&socket);
            match strangers.front().filter(|_| is_crowded) {
                Some((since, _)) if since.elapsed() < FAIR_CHANCE => {
                    sleep(Duration::from_millis(2)).await
                }
                Some((_, oldest)) => break oldest.abort(),
                None => break,
            }
        }
        if leaves_files_spare(&socket) {
            strangers.push_back((
                Instant::now(),
                spawn_local(greet(socket, key.clone(), reception.clone())),
            ));
        }
    }
}

/// A new file has the lowest number that is free. The limit is raised only at need, since pilots
/// inherit it.
fn leaves_files_spare(socket: &TcpStream) -> bool {
    let limit = getrlimit(Resource::Nofile);
    let fits = |limit: Option<u64>| {
        limit.is_none_or(|most| socket.as_raw_fd() as u64 + RESERVED_FILES.min(most / 4) < most)
    };
    fits(limit.current)
        || (fits(limit.maximum)
            && setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).is_ok())
}

async fn greet(socket: TcpStream, key: Key, reception: Rc<Reception>) -> io::Result<()> {
    let handshake = async {
        let mut link = key.accept(socket).await?;
        io::Result::Ok((link.reader.receive().await?, link))
    };
    match timeout(HANDSHAKE_LIMIT, handshake).await?? {
        (Caller::Client, link) => (reception.client)(link),
        (Caller::Worker(hello), link) => drop(spawn_local(serve_worker(hello, link, reception))),
    }
    Ok(())
}
