//! Finding the core through the run's `access` folder, and connecting to it: directly, or through
//! the relay that it names. A relay is only a short cut, so whatever fails there leads to the core.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use coaster_protocol::access::{Access, OwnerState};
use coaster_protocol::dial::dial_at;
use coaster_protocol::link::{self, Caller, Key, Link};
use coaster_protocol::{Address, Redirect, Route};
use tokio::time::timeout;

use super::relay::Relay;
use crate::log::log;
use crate::state::DialFailure;
use crate::threads::off_thread;

/// A folder that takes longer to read counts as out of reach.
const READ_LIMIT: Duration = Duration::from_secs(60);

/// For each of a relay's two answers. It leaves time to reach the core before that gives us up.
const RELAY_PATIENCE: Duration = Duration::from_secs(5);

pub struct Dialler {
    access: Access,
    first_beat: Option<SystemTime>,
    first_key: OnceCell<String>,
    /// Until then there is no task that a hanging read could hold up, and no need of a thread.
    has_connected: Cell<bool>,
    way: RefCell<Way>,
    own_relay: OnceCell<Relay>,
    scratch: PathBuf,
}

#[derive(Clone)]
enum Way {
    /// Wherever the core sends us.
    Open,
    /// As the core has said, or directly once that was of no use.
    Told(Redirect),
    /// A relay that has answered before.
    Through(Address),
}

impl Dialler {
    /// The heart of a folder that `is_copy` never beats, which says nothing of the core. A relay's
    /// cache goes below `scratch`.
    pub fn new(access: Access, is_copy: bool, scratch: &Path) -> Dialler {
        Dialler {
            first_beat: access.heartbeat().filter(|_| !is_copy),
            access,
            first_key: OnceCell::new(),
            has_connected: Cell::new(false),
            way: RefCell::new(Way::Open),
            own_relay: OnceCell::new(),
            scratch: scratch.to_owned(),
        }
    }

    /// For the next dial.
    pub fn redirect(&self, to: &Redirect) {
        self.way.replace(Way::Told(to.clone()));
    }

    /// If this worker has a relay, waits a while for the others to get their last words through.
    pub async fn see_relay_out(&self) {
        if let Some(relay) = self.own_relay.get() {
            relay.see_out().await;
        }
    }

    pub async fn dial(&self) -> Result<(Link, Route), DialFailure> {
        match self.connect().await {
            Ok(Some(link)) => {
                self.has_connected.set(true);
                Ok(link)
            }
            Ok(None) => Err(DialFailure::RunEnded),
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                Err(DialFailure::Refused(error.to_string()))
            }
            Err(error) => {
                let is_dead = !self.has_connected.get()
                    && self.first_beat.is_some()
                    && self.first_beat == self.access.heartbeat();
                Err(DialFailure::Unreachable { why: error.to_string(), is_dead })
            }
        }
    }

    /// No link means that the run has ended.
    async fn connect(&self) -> io::Result<Option<(Link, Route)>> {
        let (owner, pem) = self.read(|access| Ok((access.owner()?.1, access.pem()))).await?;
        if pem.is_ok_and(|key| *self.first_key.get_or_init(|| key.clone()) != key) {
            let words = "the run's directory is now another run's";
            return Err(io::Error::new(io::ErrorKind::Unsupported, words));
        }
        match owner.state {
            OwnerState::Ended => Ok(None),
            OwnerState::Left => {
                Err(io::Error::other("the core left, and none has resumed the run"))
            }
            OwnerState::Running => {
                let (core, key) = (owner.address(), self.read(Access::key).await?);
                if let Some(relayed) = self.through_relay(&core, &key).await {
                    return Ok(Some(relayed));
                }
                let link = dial_at("the core", &core, &key).await?.0;
                let is_open = matches!(*self.way.borrow(), Way::Open);
                Ok(Some((link, if is_open { Route::Open } else { Route::Direct })))
            }
        }
    }

    async fn through_relay(&self, core: &Address, key: &Key) -> Option<(Link, Route)> {
        let way = self.way.borrow().clone();
        let direct = Way::Told(Redirect::Direct);
        let (address, fallback) = match way {
            Way::Open | Way::Told(Redirect::Direct) => return None,
            Way::Told(Redirect::Host { cache_size }) => (self.host(key, cache_size), direct),
            Way::Told(Redirect::Join(address)) => (Ok(address), direct),
            // If it has died, the core finds us another.
            Way::Through(address) => (Ok(address), Way::Open),
        };
        let reach = async {
            let address = address?;
            let link = timeout(RELAY_PATIENCE, dial_at("the relay", &address, key)).await??.0;
            io::Result::Ok((address, link))
        };
        let (address, mut link) = match reach.await {
            Ok(reached) => reached,
            Err(error) => {
                log(format_args!("going on without its relay: {error}"));
                self.way.replace(fallback);
                return None;
            }
        };
        self.way.replace(Way::Through(address.clone()));
        link::send(&mut link.writer, &Caller::Member(core.clone())).await.ok()?;
        let has_core: bool = timeout(RELAY_PATIENCE, link.reader.receive()).await.ok()?.ok()?;
        let is_own = self.own_relay.get().is_some_and(|relay| relay.address == address);
        has_core.then_some((link, if is_own { Route::Hosting(address) } else { Route::Relayed }))
    }

    fn host(&self, key: &Key, cache_size: u64) -> io::Result<Address> {
        let relay = match self.own_relay.get() {
            Some(relay) => relay,
            None => {
                let relay = Relay::open(key.clone(), self.scratch.join("relay"), cache_size)?;
                self.own_relay.get_or_init(|| relay)
            }
        };
        Ok(relay.address.clone())
    }

    async fn read<T: Send + 'static>(&self, read: fn(&Access) -> io::Result<T>) -> io::Result<T> {
        if !self.has_connected.get() {
            return read(&self.access);
        }
        let access = self.access.clone();
        timeout(READ_LIMIT, off_thread(move || read(&access))).await?
    }
}
