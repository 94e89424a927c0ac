//! Moving files between the core, a relay and a worker.
//!
//! Whoever needs a file pulls it in pieces, so no end holds more than it asked for, and a transfer
//! goes on where it was after a reconnection.

mod cache;
mod fetch;
mod shelf;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};
use std::sync::Arc;

use bstr::BString;
pub use cache::Cache;
pub use fetch::Fetcher;
use serde::{Deserialize, Serialize};
pub use shelf::Shelf;

const PIECE: u64 = 64 << 10;

/// Failures here cross links, and end as a task's error.
pub type Result<T> = std::result::Result<T, String>;

/// A file, or with no content a folder. Folders come before what is in them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Within the task's directory.
    pub path: BString,
    pub mode: u32,
    pub content: Option<Arc<Blob>>,
}

/// One version of a file on the end that listed it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    source: BString,
    pub size: u64,
    /// Names the version, and proves that the lister offered it: no other file can be asked for.
    seal: [u8; 16],
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transfer {
    Fetch { id: u64, blob: Arc<Blob>, offset: u64 },
    Piece { id: u64, bytes: Result<BString> },
}

pub(crate) fn total_size(entries: &[Entry]) -> u64 {
    entries
        .iter()
        .filter_map(|entry| Some(entry.content.as_ref()?.size))
        .fold(0, u64::saturating_add)
}

pub fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Whether the path, by its text, names something within a directory.
pub fn stays_inside(path: &Path) -> bool {
    let mut parts = path.components().filter(|part| *part != Component::CurDir).peekable();
    parts.peek().is_some() && parts.all(|part| matches!(part, Component::Normal(_)))
}

/// Words an error with the path that it is about.
pub fn about<E: ToString>(path: &Path) -> impl FnOnce(E) -> String {
    move |error| format!("{}: {}", path.display(), error.to_string())
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| error.to_string())?
}
