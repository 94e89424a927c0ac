//! Finding the core through the run's `access` folder, and connecting to it.

use std::cell::{Cell, OnceCell};
use std::io;
use std::time::{Duration, SystemTime};

use coaster_protocol::access::{Access, OwnerState};
use coaster_protocol::dial::dial;
use coaster_protocol::link::Link;
use tokio::time::timeout;

use crate::state::DialFailure;
use crate::threads::off_thread;

/// A folder that takes longer to read counts as out of reach.
const READ_LIMIT: Duration = Duration::from_secs(60);

pub(crate) struct Dialler {
    access: Access,
    first_beat: Option<SystemTime>,
    first_key: OnceCell<String>,
    /// Until then there is no task that a hanging read could hold up, and no need of a thread.
    has_connected: Cell<bool>,
}

impl Dialler {
    /// The heart of a folder that `is_copy` never beats, which says nothing of the core.
    pub(crate) fn new(access: Access, is_copy: bool) -> Dialler {
        let first_beat = access.heartbeat().filter(|_| !is_copy);
        Dialler { access, first_beat, first_key: OnceCell::new(), has_connected: Cell::new(false) }
    }

    pub(super) async fn dial(&self) -> Result<Link, DialFailure> {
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
    async fn connect(&self) -> io::Result<Option<Link>> {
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
            OwnerState::Running => Ok(Some(dial(&owner, &self.read(Access::key).await?).await?.0)),
        }
    }

    async fn read<T: Send + 'static>(&self, read: fn(&Access) -> io::Result<T>) -> io::Result<T> {
        if !self.has_connected.get() {
            return read(&self.access);
        }
        let access = self.access.clone();
        timeout(READ_LIMIT, off_thread(move || read(&access))).await?
    }
}
