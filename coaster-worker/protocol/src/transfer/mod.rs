//! Moving files between the core, a relay and a worker.
//!
//! Whoever needs a file pulls it in pieces, so no end holds more than it asked for, and a transfer
//! goes on where it was after a reconnection.

mod cache;
mod fetch;
mod source;

pub use cache::{Cache, Item};
pub use fetch::Fetcher;
pub use source::FileSource;

use crate::files::Result;

const PIECE: u64 = 64 << 10;

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| error.to_string())?
}
