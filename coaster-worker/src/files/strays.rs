//! Files that a task wrote without declaring any output. Where nothing else comes back from its
//! node, they may be its whole result.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use coaster_protocol::files::Result;
use walkdir::{DirEntry, WalkDir};

/// A file's inode, size and time of writing. Its `ctime` changes when another task links to it.
type Version = (u64, u64, i64, i64);

/// What a task's directory holds, less the caches that programs make unasked.
pub(super) struct Contents(BTreeSet<(PathBuf, Option<Version>)>);

impl Contents {
    pub(super) fn of(directory: &Path) -> Contents {
        let is_a_cache = |entry: &DirEntry| {
            let name = entry.file_name().as_encoded_bytes();
            name.starts_with(b".") || name == b"__pycache__"
        };
        let describe = |entry: DirEntry| {
            let file = entry.metadata().ok().filter(|facts| !facts.is_dir());
            let version = file.map(|it| (it.ino(), it.size(), it.mtime(), it.mtime_nsec()));
            Some((entry.path().strip_prefix(directory).ok()?.to_owned(), version))
        };
        let walk = WalkDir::new(directory).min_depth(1).into_iter();
        // A task may have removed its directory.
        Contents(walk.filter_entry(|it| !is_a_cache(it)).flatten().filter_map(describe).collect())
    }

    /// Fails if anything has been added or rewritten since.
    pub(super) fn refuse_changes(&self, directory: &Path) -> Result<()> {
        Contents::of(directory).0.difference(&self.0).next().map_or(Ok(()), |(path, _)| {
            Err(format!(
                "it wrote {}, which is lost, since its node shares no files with you; name it in \
                 `outputs` (--output), or keep scratch files in $TMPDIR",
                path.display()
            ))
        })
    }
}
