//! The workers' end of a trunk. It passes their messages on, and answers their requests for inputs
//! from a cache, so that an input that they share crosses the trunk once.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use bstr::BString;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::OwnedSemaphorePermit;

use super::{ConnectionId, Down, Line, Outgoing, Up};
use crate::files::{self, Blob, Transfer};
use crate::threads::Outlet;
use crate::transfer::{Cache, Fetcher};
use crate::{FromWorker, Hello, ToWorker};

const MOST_UNCACHEABLE: usize = 10_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// Its link is slow, so its cache may exceed its size by what tasks wait for.
    LoginNode,
    /// Its `$TMPDIR` is also its tasks', and may be memory. What does not fit is passed on.
    ComputeNode,
}

/// `T` is what the trunk carries towards the core.
pub struct Exchange<T> {
    trunk: RefCell<Option<Outlet<Outgoing<T>>>>,
    workers: RefCell<FxHashMap<ConnectionId, Box<dyn Line>>>,
    fetcher: Rc<Fetcher<()>>,
    cache: Cache,
    place: Place,
    /// Inputs that the cache could not take. This host's full disk must not fail others' tasks.
    uncacheable: RefCell<FxHashSet<[u8; 16]>>,
}

impl<T: From<Up> + 'static> Exchange<T> {
    pub fn new(cache: PathBuf, cache_size: u64, place: Place) -> Rc<Exchange<T>> {
        Rc::new_cyclic(|exchange: &Weak<Exchange<T>>| {
            let exchange = exchange.clone();
            let fetcher = Rc::new(Fetcher::new(move |(), request| {
                if let (Some(exchange), Transfer::Fetch { id, blob, offset }) =
                    (exchange.upgrade(), request)
                {
                    exchange.tell(Up::Fetch { id, blob, offset }, None);
                }
            }));
            Exchange {
                trunk: RefCell::default(),
                workers: RefCell::default(),
                cache: Cache::new(cache, cache_size, fetcher.clone()),
                fetcher,
                place,
                uncacheable: RefCell::default(),
            }
        })
    }

    /// What workers sent since the last trunk broke is lost, so they are hung up on.
    pub fn attach(&self, trunk: Outlet<Outgoing<T>>) {
        self.trunk.replace(Some(trunk));
        self.hang_up();
        self.fetcher.ask_again(());
    }

    pub fn detach(&self) {
        self.trunk.take();
    }

    pub fn is_attached(&self) -> bool {
        self.trunk.borrow().is_some()
    }

    /// All its workers dial again, and say where they stand.
    pub fn hang_up(&self) {
        self.workers.take();
    }

    fn tell(&self, message: Up, permit: Option<OwnedSemaphorePermit>) {
        if let Some(trunk) = &*self.trunk.borrow() {
            trunk.send((vec![message.into()], permit));
        }
    }

    fn send(&self, connection: ConnectionId, messages: Vec<ToWorker>) {
        if let Some(line) = self.workers.borrow().get(&connection) {
            line.send(messages);
        }
    }

    pub fn opened(&self, connection: ConnectionId, hello: Box<Hello>, line: Box<dyn Line>) {
        self.workers.borrow_mut().insert(connection, line);
        self.tell(Up::Opened(connection, hello), None);
    }

    pub fn closed(&self, connection: ConnectionId) {
        self.workers.borrow_mut().remove(&connection);
        self.tell(Up::Closed(connection), None);
    }

    /// The permit is dropped once they are written.
    pub fn received(
        self: &Rc<Self>,
        connection: ConnectionId,
        mut messages: Vec<FromWorker>,
        permit: Option<OwnedSemaphorePermit>,
    ) {
        messages.retain(|message| {
            let FromWorker::Transfer(Transfer::Fetch { id, blob, offset }) = message else {
                return true;
            };
            let (exchange, id, blob, offset) = (self.clone(), *id, blob.clone(), *offset);
            tokio::task::spawn_local(async move {
                if let Some(bytes) = exchange.cached(&blob, offset).await {
                    let piece = Transfer::Piece { id, bytes: Ok(bytes) };
                    exchange.send(connection, vec![ToWorker::Transfer(piece)]);
                } else {
                    let request = FromWorker::Transfer(Transfer::Fetch { id, blob, offset });
                    exchange.tell(Up::Messages(connection, vec![request]), None);
                }
            });
            false
        });
        if !messages.is_empty() {
            self.tell(Up::Messages(connection, messages), permit);
        }
    }

    async fn cached(&self, blob: &Arc<Blob>, offset: u64) -> Option<BString> {
        if self.uncacheable.borrow().contains(&blob.seal) {
            return None;
        }
        let has_room = self.place == Place::LoginNode || self.cache.has_room_for(blob);
        let piece = if has_room { self.read(blob, offset).await.ok() } else { None };
        let mut uncacheable = self.uncacheable.borrow_mut();
        if uncacheable.len() >= MOST_UNCACHEABLE {
            uncacheable.clear();
        }
        if piece.is_none() && uncacheable.insert(blob.seal) {
            self.cache.forget(blob);
        }
        piece
    }

    /// A piece of an input, through the cache.
    pub async fn read(&self, blob: &Arc<Blob>, offset: u64) -> files::Result<BString> {
        self.cache.read(blob, offset).await
    }

    /// Consecutive messages for one worker go to it together.
    pub fn obey(&self, messages: Vec<Down>) {
        let mut messages = messages.into_iter().peekable();
        while let Some(message) = messages.next() {
            match message {
                Down::Message(to, first) => {
                    let is_alike = |next: &Down| matches!(next, Down::Message(it, _) if *it == to);
                    let mut batch = vec![first];
                    while let Some(Down::Message(_, next)) = messages.next_if(is_alike) {
                        batch.push(next);
                    }
                    self.send(to, batch);
                }
                Down::Hangup(connection) => drop(self.workers.borrow_mut().remove(&connection)),
                Down::Piece { id, bytes } => self.fetcher.answered(id, bytes),
            }
        }
    }
}
