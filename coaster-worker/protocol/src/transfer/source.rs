//! The giving end: listing a task's declared paths, and reading pieces of what was listed.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bstr::BString;
use walkdir::WalkDir;

use super::{PIECE, blocking};
use crate::files::{Blob, Entry, Result, about, as_path};

/// Files, and as many folders. A listing travels as one frame.
const MAX_ENTRIES: usize = 10_000;
const MAX_NAME_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct FileSource {
    secret: [u8; 32],
}

impl FileSource {
    pub fn new() -> io::Result<FileSource> {
        let mut secret = [0; 32];
        io::Read::read_exact(&mut File::open("/dev/urandom")?, &mut secret)?;
        Ok(FileSource { secret })
    }

    fn seal(&self, source: &[u8], file: &Metadata) -> [u8; 16] {
        let mut hasher = blake3::Hasher::new_keyed(&self.secret);
        for number in [
            file.ino(),
            file.size(),
            file.mode().into(),
            file.mtime() as u64,
            file.mtime_nsec() as u64,
        ] {
            hasher.update(&number.to_le_bytes());
        }
        let mut seal = [0; 16];
        hasher.update(source).finalize_xof().fill(&mut seal);
        seal
    }

    /// Links are followed as long as they stay under `root`.
    pub fn list(&self, root: &Path, declared: &[BString]) -> Result<Vec<Entry>> {
        let root = root.canonicalize().map_err(about(root))?;
        let mut entries = BTreeMap::new();
        let (mut files, mut folders, mut name_bytes) = (0, 0, 0);
        for found in declared
            .iter()
            .flat_map(|path| WalkDir::new(root.join(as_path(path))).follow_links(true))
        {
            let within = |path: &Path| {
                path.strip_prefix(&root).unwrap_or(path).components().collect::<PathBuf>()
            };
            let found = found.map_err(|error| {
                let why = error
                    .io_error()
                    .map_or("it links to a folder above it".to_owned(), ToString::to_string);
                about(&within(error.path().unwrap_or(&root)))(why)
            })?;
            let path = within(found.path());
            let name = BString::from(path.as_os_str().as_bytes());
            // One declared path may lie within another.
            if entries.contains_key(&name) {
                continue;
            }
            let source = found.path().canonicalize().map_err(about(&path))?;
            let file = source.metadata().map_err(about(&path))?;
            if !source.starts_with(&root) {
                return Err(about(&path)("it leads out of the task's directory, through a link"));
            } else if !file.is_file() && !file.is_dir() {
                return Err(about(&path)("it is neither a file nor a folder"));
            }
            let source = source.as_os_str().as_bytes();
            name_bytes += source.len() + path.as_os_str().len();
            *(if file.is_file() { &mut files } else { &mut folders }) += 1;
            let excess = if files > MAX_ENTRIES {
                Some(format!("{MAX_ENTRIES} files"))
            } else if folders > MAX_ENTRIES {
                Some(format!("{MAX_ENTRIES} folders"))
            } else {
                (name_bytes > MAX_NAME_BYTES).then(|| "4 MiB of file names".to_owned())
            };
            if let Some(limit) = excess {
                return Err(format!("more than the limit of {limit}; pack them into an archive"));
            }
            let blob = || {
                Arc::new(Blob {
                    source: source.into(),
                    size: file.size(),
                    seal: self.seal(source, &file),
                })
            };
            let (mode, content) = (file.mode() & 0o777, file.is_file().then(blob));
            entries.insert(name.clone(), Entry { path: name, mode, content });
        }
        Ok(entries.into_values().collect())
    }

    pub async fn read(self, blob: Arc<Blob>, offset: u64) -> Result<BString> {
        blocking(move || {
            let path = as_path(&blob.source);
            let is_as_listed =
                || path.metadata().is_ok_and(|file| self.seal(&blob.source, &file) == blob.seal);
            if !is_as_listed() {
                return Err(about(path)("it changed while it was being copied"));
            }
            read_piece(path, blob.size, offset)
        })
        .await
    }
}

pub(super) fn read_piece(path: &Path, size: u64, offset: u64) -> Result<BString> {
    let mut bytes = vec![0; size.saturating_sub(offset).min(PIECE) as usize];
    File::open(path)
        .and_then(|file| file.read_exact_at(&mut bytes, offset))
        .map_err(about(path))?;
    Ok(bytes.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_what_was_listed_can_be_read() {
        let root = tempfile::tempdir().unwrap();
        ["offered", "private"]
            .iter()
            .for_each(|name| std::fs::write(root.path().join(name), name).unwrap());
        let source = FileSource::new().unwrap();
        let blob =
            source.list(root.path(), &["offered".into()]).unwrap().remove(0).content.unwrap();
        assert_eq!(source.clone().read(blob.clone(), 0).await.unwrap(), "offered");
        let other = root.path().join("private").as_os_str().as_bytes().into();
        assert!(source.read(Arc::new(Blob { source: other, ..(*blob).clone() }), 0).await.is_err());
    }
}
