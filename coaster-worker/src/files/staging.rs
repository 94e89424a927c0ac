//! A task's private directory on the node: its inputs go in before it starts, and its outputs are
//! offered from there until the core has them.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bstr::BString;
use coaster_protocol::access::at;
use coaster_protocol::files::{Entry, Result, about, as_path, stays_inside};
use coaster_protocol::transfer::{Cache, Fetcher, FileSource, blocking, close_for_exec};
use tempfile::TempDir;

use super::strays::Contents;

/// A smaller file is always copied, since programs such as gzip refuse one that has other links.
const WORTH_A_LINK: u64 = 64 << 20;

pub(super) struct Staging {
    folder: PathBuf,
    cache: Cache,
    pub(super) fetcher: Rc<Fetcher<()>>,
    pub(super) source: FileSource,
}

impl Staging {
    pub(super) fn new(folder: &Path, limit: u64, fetcher: Fetcher<()>) -> io::Result<Staging> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
        made.map_err(|error| at(folder, &error))?;
        let fetcher = Rc::new(fetcher);
        let cache = Cache::new(folder.to_owned(), limit, fetcher.clone());
        Ok(Staging { folder: folder.to_owned(), cache, fetcher, source: FileSource::new()? })
    }

    /// Also returns what the directory holds, if the task `must_write_nothing` there.
    pub(super) async fn prepare(
        &self,
        inputs: Vec<Entry>,
        outputs: Vec<BString>,
        must_write_nothing: bool,
    ) -> Result<(TempDir, Option<Contents>)> {
        let items: Vec<_> =
            inputs.iter().map(|entry| Some(self.cache.get(entry.content.as_ref()?))).collect();
        for item in items.iter().flatten() {
            item.arrival(u64::MAX).await?;
        }
        let sources: Vec<_> = items.iter().map(|item| Some(item.as_ref()?.path.clone())).collect();
        let folder = self.folder.clone();
        blocking(move || {
            let directory = tempfile::Builder::new()
                .prefix("task-")
                .tempdir_in(&folder)
                .map_err(about(&folder))?;
            for path in outputs
                .iter()
                .chain(inputs.iter().map(|entry| &entry.path))
                .map(|path| as_path(path))
            {
                let parent = path
                    .parent()
                    .filter(|_| stays_inside(path))
                    .ok_or_else(|| about(path)("it leaves the task's directory"))?;
                fs::create_dir_all(directory.path().join(parent)).map_err(about(path))?;
            }
            for (entry, source) in inputs.iter().zip(sources) {
                let to = directory.path().join(as_path(&entry.path));
                place(source, &to, entry).map_err(about(&to))?;
            }
            let contents = must_write_nothing.then(|| Contents::of(directory.path()));
            Ok((directory, contents))
        })
        .await
    }
}

/// A task gets its own copy of a file that it could change, and a link to a large one that it cannot.
fn place(source: Option<PathBuf>, to: &Path, entry: &Entry) -> io::Result<()> {
    let is_large = entry.content.as_ref().is_some_and(|blob| blob.size >= WORTH_A_LINK);
    let mut mode = entry.mode;
    match source {
        None => {
            mode |= 0o700;
            fs::create_dir_all(to)?;
        }
        Some(source) if is_large && mode & 0o222 == 0 && fs::hard_link(&source, to).is_ok() => {}
        Some(source) if mode & 0o111 != 0 => {
            let mut copy = File::create(to)?;
            io::copy(&mut File::open(source)?, &mut copy)?;
            close_for_exec(copy, to);
        }
        Some(source) => drop(fs::copy(source, to)?),
    }
    fs::set_permissions(to, Permissions::from_mode(mode))
}

/// Whether a copy failed for want of space. Such errors cross links as text.
pub(super) fn is_about_room(error: &str) -> bool {
    let codes = [libc::ENOSPC, libc::EDQUOT, libc::EFBIG];
    codes.iter().any(|&code| error.ends_with(&io::Error::from_raw_os_error(code).to_string()))
}
