//! Moving files between the core, a relay and a worker.
//!
//! Whoever needs a file pulls it in pieces, so no end holds more than it asked for, and a transfer
//! goes on where it was after a reconnection.

mod cache;
mod fetch;
mod source;

use std::fs::File;
use std::path::Path;

pub use cache::{Cache, Item};
pub use fetch::Fetcher;
pub use source::FileSource;

use crate::files::Result;

const PIECE: u64 = 64 << 10;

/// Closes a file that was written, and waits until it can be run. Linux refuses that while anyone has
/// it open for writing, as a child does that another thread is starting. Such a child shares our lock.
pub fn close_for_exec(file: File, path: &Path) {
    if file.try_lock().is_ok() {
        drop(file);
        let _ = File::open(path).and_then(|again| again.lock_shared());
    }
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| error.to_string())?
}
