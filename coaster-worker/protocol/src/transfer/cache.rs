//! Inputs on a node or a relay. Each is fetched once, however many tasks want it, and the least
//! recently used go when the cache is full.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bstr::BString;
use tokio::sync::watch;

use super::source::read_piece;
use super::{Fetcher, PIECE, blocking, close_for_exec};
use crate::files::{Blob, Result};

const MAX_ITEMS: usize = 10_000;
/// Whoever has read part of an item will want the rest.
const READER_PATIENCE: Duration = Duration::from_secs(30);

pub struct Cache {
    folder: PathBuf,
    limit: u64,
    fetcher: Rc<Fetcher<()>>,
    items: RefCell<HashMap<[u8; 16], Rc<Item>>>,
    bytes: Cell<u64>,
    made: Cell<u64>,
}

/// It stays in the cache as long as anyone holds it.
pub struct Item {
    pub path: PathBuf,
    size: u64,
    /// The bytes that have arrived, once the file exists.
    progress: watch::Sender<Result<Option<u64>>>,
    wanted_until: Cell<Instant>,
}

impl Drop for Item {
    fn drop(&mut self) {
        // With no runtime, the cache's whole folder is on its way out.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let path = std::mem::take(&mut self.path);
            runtime.spawn_blocking(|| std::fs::remove_file(path));
        }
    }
}

impl Item {
    /// Waits until the file is there up to `end`.
    pub async fn arrival(&self, end: u64) -> Result<()> {
        let mut progress = self.progress.subscribe();
        let state = progress
            .wait_for(|state| !matches!(state, Ok(have) if *have < Some(end.min(self.size))))
            .await;
        state.map_err(|error| error.to_string())?.clone().map(drop)
    }
}

impl Cache {
    pub fn new(folder: PathBuf, limit: u64, fetcher: Rc<Fetcher<()>>) -> Cache {
        Cache {
            folder,
            limit,
            fetcher,
            items: RefCell::default(),
            bytes: Cell::new(0),
            made: Cell::new(0),
        }
    }

    /// Starts fetching the blob, unless it is here or on its way.
    pub fn get(&self, blob: &Arc<Blob>) -> Rc<Item> {
        let mut items = self.items.borrow_mut();
        if let Some(item) = items.get(&blob.seal).filter(|item| item.progress.borrow().is_ok()) {
            item.wanted_until.set(item.wanted_until.get().max(Instant::now()));
            return item.clone();
        }
        self.made.set(self.made.get() + 1);
        let item = Rc::new(Item {
            path: self.folder.join(self.made.get().to_string()),
            size: blob.size,
            progress: watch::Sender::new(Ok(None)),
            wanted_until: Cell::new(Instant::now()),
        });
        let failed = items.insert(blob.seal, item.clone()).map_or(0, |failed| failed.size);
        self.bytes.set(self.bytes.get() - failed + blob.size);
        if self.bytes.get() > self.limit || items.len() > MAX_ITEMS {
            self.evict(&mut items, 0);
        }
        let (fetcher, blob, arriving) = (self.fetcher.clone(), blob.clone(), item.clone());
        tokio::task::spawn_local(async move {
            let Item { path, progress, .. } = &*arriving;
            let file = fetcher
                .download((), &blob, path, |have| drop(progress.send_replace(Ok(Some(have)))))
                .await;
            let path = path.clone();
            let closed = blocking(move || file.map(|file| close_for_exec(file, &path))).await;
            drop(progress.send_replace(closed.map(|()| Some(blob.size))));
        });
        item
    }

    /// Whether the blob is here, or would leave the cache within its limit.
    pub fn has_room_for(&self, blob: &Blob) -> bool {
        let mut items = self.items.borrow_mut();
        let fits = || self.bytes.get().saturating_add(blob.size) <= self.limit;
        if !items.contains_key(&blob.seal) && !fits() && blob.size <= self.limit {
            self.evict(&mut items, blob.size);
        }
        items.contains_key(&blob.seal) || fits()
    }

    /// Frees the disk of what a failed download has left.
    pub fn forget(&self, blob: &Blob) {
        let size = self.items.borrow_mut().remove(&blob.seal).map_or(0, |item| item.size);
        self.bytes.update(|bytes| bytes - size);
    }

    /// Goes well below the limits, so that sorting is rare.
    fn evict(&self, items: &mut HashMap<[u8; 16], Rc<Item>>, coming: u64) {
        let now = Instant::now();
        let unused = items
            .iter()
            .filter(|(_, item)| Rc::strong_count(item) == 1 && item.wanted_until.get() <= now);
        let mut unused: Vec<_> =
            unused.map(|(seal, item)| (item.wanted_until.get(), *seal)).collect();
        unused.sort_unstable();
        for (_, seal) in unused {
            if self.bytes.get() + coming > self.limit / 8 * 7 || items.len() > MAX_ITEMS / 8 * 7 {
                self.bytes.set(self.bytes.get() - items.remove(&seal).map_or(0, |item| item.size));
            }
        }
    }

    /// A piece, as soon as it is here.
    pub async fn read(&self, blob: &Arc<Blob>, offset: u64) -> Result<BString> {
        let (item, end) = (self.get(blob), offset.saturating_add(PIECE));
        item.arrival(end).await?;
        item.wanted_until
            .set(Instant::now() + if end < item.size { READER_PATIENCE } else { Duration::ZERO });
        let (path, size) = (item.path.clone(), item.size);
        blocking(move || read_piece(&path, size, offset)).await
    }
}
