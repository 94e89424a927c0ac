//! The two threads that keep TLS and framing off an owner's loop. `listener` greets callers and
//! answers commands, and `links` carries the traffic of workers, however much that is.

use std::io;
use std::net::TcpListener;

use coaster_engine::problem::Problem;
use coaster_protocol::link::{Caller, Key, Link};
use coaster_protocol::listener::{Arrival, accept};
use coaster_protocol::relay::{TRUNK_BACKLOG, WORKER_BACKLOG, carry, pump};
use coaster_protocol::threads::{Outlet, Thread};
use coaster_protocol::{Hello, SILENCE};
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::inbox::Inbox;
use super::queues::post;
use super::trunk::Trunk;

/// Open files that workers never get, so that a run can always be watched and ended.
const FILES_FOR_COMMANDS: u64 = 8;

/// What a core or a relay does with its callers.
pub(crate) struct Reception {
    pub(crate) inbox: Inbox,
    /// Is called on `listener`. It also gets why the client cannot stay, if it cannot.
    pub(crate) client: Box<dyn Fn(Link, Option<Problem>) + Send>,
}

impl Reception {
    pub(super) fn open(self, listener: TcpListener, key: Key) -> io::Result<[Thread; 2]> {
        let (Reception { inbox, client }, (to_links, mut arrivals)) = (self, mpsc::channel(256));
        let links = Thread::start("links", async move || {
            while let Some(Arrival { caller, stream }) = arrivals.recv().await {
                let Ok(link) = stream.move_here() else { continue };
                match caller {
                    Caller::Worker(hello) => spawn_local(serve_worker(hello, link, inbox.clone())),
                    _ => spawn_local(serve_relay(link, inbox.clone())),
                };
            }
        })?;
        let receive = move |arrival: Arrival| match arrival.caller {
            // The last eighth is for workers and for commands that return at once.
            Caller::Waiter if !arrival.leaves_files(|limit| limit / 8) => {
                client(arrival.stream.into(), Some(too_many_waiters()));
            }
            Caller::Client | Caller::Waiter => client(arrival.stream.into(), None),
            Caller::Member(_) => {}
            _ if !arrival.leaves_files(|limit| FILES_FOR_COMMANDS.min(limit / 16)) => {}
            Caller::Worker(_) | Caller::Relay => post(&to_links, arrival),
        };
        Ok([Thread::start("listener", async || accept(listener, key, receive).await)?, links])
    }
}

fn too_many_waiters() -> Problem {
    let limit = coaster_protocol::listener::most_files();
    Problem::new(format!(
        "too many clients wait on the service, which may open {limit} files (`ulimit -n`)"
    ))
    .remedy("submit without --wait, or several tasks at once, or serve under a higher limit")
}

async fn serve_worker(hello: Box<Hello>, Link { mut reader, writer }: Link, inbox: Inbox) {
    let (worker, (line, outgoing)) = (hello.worker, Outlet::new(WORKER_BACKLOG));
    let id = Box::pin(inbox.opened(hello, Box::new(line))).await;
    let read = std::pin::pin!(async {
        loop {
            // Until its turn, a batch waits as bytes, which take a tenth of the room.
            let (first, reader, inbox) = (reader.receive_first().await?, &mut reader, &inbox);
            let pass_on = Box::pin(async move {
                let turn = inbox.turn().await;
                inbox.received(id, worker, reader.batch_with(first)?, turn).await;
                io::Result::Ok(())
            });
            pass_on.await?;
        }
    });
    carry(writer, outgoing, read).await;
    Box::pin(inbox.closed(id, worker)).await;
}

async fn serve_relay(Link { mut reader, mut writer }: Link, inbox: Inbox) {
    let (outlet, mut queue) = Outlet::new(TRUNK_BACKLOG);
    let mut trunk = Trunk::<coaster_protocol::relay::Down>::new(inbox, outlet);
    reader.read_much_at_once();
    let read = async {
        while let Ok(Ok(message)) = timeout(SILENCE, reader.receive()).await {
            trunk.take(message).await;
        }
    };
    tokio::select! {
        () = read => {}
        _ = pump(&mut queue, &mut writer) => {}
    }
    trunk.close().await;
}
