//! Moving a task's fetched outputs to their places: all of them, or none.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use coaster_protocol::files::{Entry, Result, about, as_path};

use crate::store::is_part_of_record;

/// Tasks take turns, since undoing one's new folder would take another's files with it.
static TURN: Mutex<()> = Mutex::new(());

/// A folder that is new appears at once. One that exists gains or changes files, each at once.
pub(super) fn put_in_place(draft: &Path, root: &Path, outputs: &[Entry]) -> Result<()> {
    for entry in outputs {
        let path = as_path(&entry.path);
        check_place(root, entry).map_err(about(path))?;
        let mode = entry.mode & 0o777 | if entry.content.is_none() { 0o700 } else { 0 };
        fs::set_permissions(draft.join(path), Permissions::from_mode(mode)).map_err(about(path))?;
    }
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let old = tempfile::tempdir_in(draft).map_err(about(draft))?;
    let mut moves = Moves { draft, root, old: old.path(), made: Vec::new() };
    for entry in outputs {
        if let Err(error) = moves.make(entry) {
            let error = about(as_path(&entry.path))(error);
            return Err(match moves.undo() {
                Ok(()) => error,
                Err(left) => format!("{error}; and this could not be taken back: {left}"),
            });
        }
    }
    Ok(())
}

fn check_place(root: &Path, entry: &Entry) -> std::result::Result<(), &'static str> {
    let place = root.join(as_path(&entry.path));
    let mut ancestors = place.ancestors().skip(entry.content.is_some().into());
    let real = ancestors.find_map(|folder| {
        Some(folder.canonicalize().ok()?.join(place.strip_prefix(folder).ok()?))
    });
    let Some(real) = real.filter(|real| real.starts_with(root)) else {
        return Err("it leads out of the task's directory, through a link");
    };
    let is_in_record = |path: &Path| {
        path.file_name().is_some_and(is_part_of_record)
            && ["run.db", "access/key"].iter().all(|part| path.with_file_name(part).exists())
    };
    if real.ancestors().any(is_in_record) {
        return Err("this is where Coaster keeps a run's record");
    }
    Ok(())
}

struct Moves<'a> {
    draft: &'a Path,
    root: &'a Path,
    /// Holds what was replaced, until all is in place.
    old: &'a Path,
    /// Each place that was filled, and where what it held is now.
    made: Vec<(PathBuf, Option<PathBuf>)>,
}

impl Moves<'_> {
    fn make(&mut self, entry: &Entry) -> io::Result<()> {
        let path = as_path(&entry.path);
        let is_folder = entry.content.is_none();
        if !self.draft.join(path).exists() || (is_folder && self.root.join(path).is_dir()) {
            return Ok(());
        }
        let is_missing = |it: &&Path| self.root.join(it).symlink_metadata().is_err();
        let path = path.ancestors().take_while(is_missing).last().unwrap_or(path);
        let (from, to) = (self.draft.join(path), self.root.join(path));
        let mut kept = None;
        if !is_folder && to.symlink_metadata().is_ok_and(|file| !file.is_dir()) {
            let aside = self.old.join(self.made.len().to_string());
            // A link leaves no moment without the file, but not every file system has them.
            fs::hard_link(&to, &aside).or_else(|_| fs::rename(&to, &aside))?;
            kept = Some(aside);
        }
        let moved = fs::rename(&from, &to);
        if moved.is_ok() || kept.is_some() {
            self.made.push((to, kept));
        }
        moved
    }

    fn undo(self) -> Result<()> {
        let mut outcome = Ok(());
        for (index, (place, kept)) in self.made.iter().enumerate().rev() {
            let undone = match kept {
                Some(kept) => fs::rename(kept, place),
                None => fs::rename(place, self.old.join(index.to_string())),
            };
            outcome = outcome.and(undone.map_err(about(place)));
        }
        outcome
    }
}
