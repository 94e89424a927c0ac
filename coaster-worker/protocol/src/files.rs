//! A task's declared files, as messages name them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};
use std::sync::Arc;

use bstr::BString;
use serde::{Deserialize, Serialize};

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
    pub(crate) source: BString,
    pub size: u64,
    /// Names the version, and proves that the lister offered it: no other file can be asked for.
    pub(crate) seal: [u8; 16],
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transfer {
    Fetch { id: u64, blob: Arc<Blob>, offset: u64 },
    Piece { id: u64, bytes: Result<BString> },
}

pub fn total_size(entries: &[Entry]) -> u64 {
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
