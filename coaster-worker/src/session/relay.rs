//! A relay in a worker: a thread that carries other workers' links to the core on one of its own,
//! and fetches each of their inputs once.
//!
//! It keeps nothing that matters. If it or its link breaks, its workers dial again and say where they
//! stand, as after any break.

use std::cell::Cell;
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use coaster_protocol::access::host_name;
use coaster_protocol::dial::dial_at;
use coaster_protocol::link::{self, Caller, Key, Link};
use coaster_protocol::listener::{Arrival, accept, bind_anywhere, own_addresses};
use coaster_protocol::relay::{
    ConnectionId, Exchange, OutputBudget, Place, TRUNK_BACKLOG, Up, WORKER_BACKLOG, carry, pump,
};
use coaster_protocol::threads::{Outlet, Thread};
use coaster_protocol::{Address, HEARTBEAT, KILL_GRACE};
use tokio::sync::{Mutex, watch};
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};

/// Output that waits for the link to the core, behind which all else must queue.
const OUTPUT_IN_FLIGHT: u32 = 2 << 20;

/// Below that of its workers, so that they find a new link when they dial again.
const CORE_SILENCE: Duration = HEARTBEAT.saturating_mul(5);

/// A worker that leaves has this long to end its tasks and to report them.
const LAST_WORDS: Duration = KILL_GRACE.saturating_mul(2);

pub(super) struct Relay {
    pub(super) address: Address,
    members: watch::Receiver<usize>,
    _thread: Thread,
}

struct Hub {
    key: Key,
    exchange: Rc<Exchange<Up>>,
    budget: OutputBudget,
    members: watch::Sender<usize>,
    /// Held by whoever dials the core.
    dialling: Mutex<()>,
    last_failure: Cell<Option<Instant>>,
}

impl Relay {
    pub(super) fn open(key: Key, cache: PathBuf, cache_size: u64) -> io::Result<Relay> {
        let listener = bind_anywhere(true, 0)?;
        let port = listener.local_addr()?.port();
        let address = Address { host: host_name(), port, addresses: own_addresses(None)? };
        let (count, members) = watch::channel(0);
        let thread = Thread::start("relay", async move || {
            // Without it, inputs are passed on uncached.
            let _ = DirBuilder::new().recursive(true).mode(0o700).create(&cache);
            let hub = Rc::new(Hub {
                key: key.clone(),
                exchange: Exchange::new(cache, cache_size, Place::ComputeNode),
                budget: OutputBudget::new(OUTPUT_IN_FLIGHT),
                members: count,
                dialling: Mutex::new(()),
                last_failure: Cell::new(None),
            });
            accept(listener, key, move |arrival| drop(spawn_local(hub.clone().serve(arrival))))
                .await;
        })?;
        Ok(Relay { address, members, _thread: thread })
    }

    pub(super) async fn see_out(&self) {
        let _ = timeout(LAST_WORDS, self.members.clone().wait_for(|&count| count == 0)).await;
    }
}

impl Hub {
    async fn serve(self: Rc<Self>, Arrival { caller, stream }: Arrival) -> io::Result<()> {
        let (Caller::Member(core), mut link) = (caller, Link::from(stream)) else { return Ok(()) };
        link::send(&mut link.writer, &self.reach(&core).await).await?;
        let Caller::Worker(hello) = timeout(CORE_SILENCE, link.reader.receive()).await?? else {
            return Ok(());
        };
        let (id, (line, outgoing)) = (ConnectionId::next(), Outlet::new(WORKER_BACKLOG));
        self.exchange.opened(id, hello, Box::new(line));
        self.members.send_modify(|count| *count += 1);
        let Link { mut reader, writer } = link;
        let read = async {
            loop {
                let messages = reader.receive_batch().await?;
                let permit = self.budget.room_for(&messages).await;
                self.exchange.received(id, messages, permit);
            }
        };
        carry(writer, outgoing, std::pin::pin!(read)).await;
        self.exchange.closed(id);
        self.members.send_modify(|count| *count -= 1);
        Ok(())
    }

    /// Returns whether there is a link to the core. One try counts for all who wait for it.
    async fn reach(self: &Rc<Self>, core: &Address) -> bool {
        let (asked, _turn) = (Instant::now(), self.dialling.lock().await);
        let has_trunk = self.exchange.is_attached();
        if has_trunk || self.last_failure.get() > Some(asked) {
            return has_trunk;
        }
        let Ok((Link { mut reader, mut writer }, _)) = dial_at("the core", core, &self.key).await
        else {
            self.last_failure.set(Some(Instant::now()));
            return false;
        };
        let ((trunk, mut queue), exchange) = (Outlet::new(TRUNK_BACKLOG), self.exchange.clone());
        exchange.attach(trunk);
        spawn_local(async move {
            reader.read_much_at_once();
            let write = async {
                link::send(&mut writer, &Caller::Relay).await?;
                pump(&mut queue, &mut writer).await
            };
            let read = async {
                while let Ok(Ok(messages)) = timeout(CORE_SILENCE, reader.receive_batch()).await {
                    exchange.obey(messages);
                }
            };
            tokio::select! {
                _ = write => {}
                () = read => {}
            }
            exchange.detach();
            exchange.hang_up();
        });
        true
    }
}
