//! Where a run keeps its few files.

use std::fmt;
use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use coaster_worker::access::Access;

use crate::problem::{At, Problem, Result};

const RUNS: &str = "coaster-runs";

#[derive(Clone, Debug)]
pub struct RunDir {
    /// As the user would type it.
    shown: PathBuf,
    path: PathBuf,
}

impl RunDir {
    pub fn at(path: &Path) -> Result<RunDir> {
        Ok(RunDir { shown: path.to_owned(), path: std::path::absolute(path).at(path.display())? })
    }

    /// Makes a new run at `path`, or the next numbered one under `./coaster-runs`.
    pub fn create(path: Option<&Path>) -> Result<RunDir> {
        let unwritable = |error| Problem::new(error).remedy("choose another place with --dir");
        let Some(path) = path else {
            fs::create_dir_all(RUNS).map_err(unwritable).at(RUNS)?;
            let numbers = fs::read_dir(RUNS).at(RUNS)?.flatten();
            let numbers =
                numbers.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
            let mut number = u64::from(numbers.max().unwrap_or(0));
            loop {
                number += 1;
                let path = Path::new(RUNS).join(format!("{number:03}"));
                match fs::create_dir(&path) {
                    Ok(()) => return RunDir::create(Some(&path)),
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                    Err(error) => return Err(unwritable(error).at(path.display())),
                }
            }
        };
        let dir = RunDir::at(path)?;
        fs::create_dir_all(path).map_err(unwritable).at(&dir)?;
        let private = |path| DirBuilder::new().mode(0o700).create(path);
        // Of two that start at once, only one makes this folder.
        if fs::read_dir(path).at(&dir)?.next().is_some() || {
            private(dir.access().0).is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
        } {
            return Err(Problem::new(format!("{dir} is already in use"))
                .remedy("give --dir a new or empty directory, or leave it out"));
        }
        private(dir.pilots()).map_err(unwritable).at(&dir)?;
        // The store holds the submitter's environment, and with it their secrets.
        fs::set_permissions(path, fs::Permissions::from_mode(0o700)).at(&dir)?;
        Ok(dir)
    }

    /// The run at `path`, or the newest under `./coaster-runs`.
    pub fn find(path: Option<&Path>) -> Result<RunDir> {
        let remedy = "name the run's directory, which `coaster run` printed";
        let Some(path) = path else {
            return RunDir::all()
                .pop()
                .ok_or(Problem::new(format!("no run under ./{RUNS}")).remedy(remedy));
        };
        let dir = RunDir::at(path)?;
        match fs::metadata(dir.database()) {
            Ok(_) => Ok(dir),
            Err(error) => Err(Problem::new(format!("{dir} is not a run: {error}")).remedy(remedy)),
        }
    }

    /// The runs under `./coaster-runs`, oldest first.
    pub fn all() -> Vec<RunDir> {
        let entries = fs::read_dir(RUNS).into_iter().flatten().flatten();
        let dated = entries.filter_map(|entry| {
            let dir = RunDir::at(&entry.path()).ok()?;
            Some((fs::metadata(dir.access().0.join("key")).ok()?.modified().ok()?, dir))
        });
        let mut dated: Vec<_> = dated.collect();
        dated.sort_by(|a, b| (a.0, &a.1.path).cmp(&(b.0, &b.1.path)));
        dated.into_iter().map(|(_, dir)| dir).collect()
    }

    /// A run may have been copied without its private folders.
    pub(crate) fn make_folders(&self) -> Result<()> {
        let make = |path: &PathBuf| {
            DirBuilder::new().recursive(true).mode(0o700).create(path).at(path.display())
        };
        [self.access().0, self.pilots()].iter().try_for_each(make)
    }

    /// Takes back a run that never started.
    pub(crate) fn discard(&self) {
        let _ = [self.database(), self.output_log()].map(fs::remove_file);
        let _ = [self.access().0, self.pilots()].map(fs::remove_dir_all);
        if self.shown.starts_with(RUNS) {
            let _ = [&self.path, Path::new(RUNS)].map(fs::remove_dir);
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn database(&self) -> PathBuf {
        self.path.join("run.db")
    }

    pub(crate) fn output_log(&self) -> PathBuf {
        self.path.join("output.log")
    }

    /// Output beyond the kept limit, until it is printed.
    pub(super) fn overflow(&self) -> PathBuf {
        self.path.join("overflow")
    }

    pub fn access(&self) -> Access {
        Access(self.path.join("access"))
    }

    /// Pilots' scripts and logs.
    pub fn pilots(&self) -> PathBuf {
        self.path.join("pilots")
    }
}

impl fmt::Display for RunDir {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.shown.display().fmt(f)
    }
}
