//! Where a run keeps its few files.

use std::ffi::OsStr;
use std::fmt;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use coaster_engine::problem::{At, Problem, Result};
use coaster_protocol::access::Access;
use coaster_protocol::variables::LOOK_ALIKES;

use crate::place;

const RUNS: &str = "coaster-runs";
const IGNORE: &str = ".gitignore";
const IGNORE_ALL: &[u8] =
    b"# Each run holds a key, and the environment that it was started in.\n*\n";

/// A folder of runs may also be one of very many files.
const ENTRIES_SEARCHED: usize = 5000;
const NEIGHBOURS: usize = 32;

/// `coaster-calls` is for the large calls of clients.
const RECORD: [&str; 7] =
    ["output.log", "coaster-calls", "overflow", "access", "pilots", "coaster.log", LOOK_ALIKES];

/// Whether a run keeps something of this name in its directory.
pub fn is_part_of_record(name: &OsStr) -> bool {
    let is_database = |stem: &str| {
        ["", "-wal", "-shm", "-journal"].iter().any(|end| *name == *format!("{stem}{end}"))
    };
    is_database("run.db") || is_database("run.db.new") || RECORD.iter().any(|part| name == *part)
}

#[derive(Clone, Debug)]
pub struct RunDir {
    /// As the user would type it.
    shown: PathBuf,
    path: PathBuf,
}

impl RunDir {
    pub fn at(path: &Path) -> Result<RunDir> {
        Ok(RunDir { shown: path.to_owned(), path: place::absolute(path).at(path.display())? })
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
                match private_folder().create(&path) {
                    Ok(()) => return RunDir::create(Some(&path)),
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                    Err(error) => return Err(unwritable(error).at(path.display())),
                }
            }
        };
        let dir = RunDir::at(path)?;
        if let Some(parent) = dir.path.parent() {
            fs::create_dir_all(parent).map_err(unwritable).at(&dir)?;
        }
        if let Some(runs) = path.parent().filter(|parent| parent.ends_with(RUNS)) {
            let _ =
                fs::File::create_new(runs.join(IGNORE)).and_then(|mut it| it.write_all(IGNORE_ALL));
        }
        private_folder().recursive(true).create(path).map_err(unwritable).at(&dir)?;
        if fs::read_dir(path).at(&dir)?.next().is_some() {
            return Err(dir.in_use());
        }
        dir.shut_others_out().map_err(unwritable).at(&dir)?;
        // Of two that start at once, only one makes this folder.
        match private_folder().create(dir.access().0) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Err(dir.in_use()),
            made => made.and_then(|()| private_folder().create(dir.pilots())),
        }
        .map_err(unwritable)
        .at(&dir)?;
        Ok(dir)
    }

    pub fn in_use(&self) -> Problem {
        Problem::new(format!("{self} is already in use"))
            .remedy("give --dir a new or empty directory, or leave it out")
    }

    /// The store holds the submitter's environment, and with it their secrets. The setgid bit
    /// stays, since it decides whose quota the files count against.
    fn shut_others_out(&self) -> io::Result<()> {
        let mode = fs::metadata(&self.path)?.permissions().mode();
        if mode & 0o777 == 0o700 {
            return Ok(());
        }
        fs::set_permissions(&self.path, fs::Permissions::from_mode(mode & 0o7000 | 0o700))
    }

    /// Whether a core began a run here and got no further than its input. A database gets its
    /// header with its first commit, and no pilot is ordered before that.
    pub fn is_unstarted(&self) -> bool {
        let names = |folder: &Path| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
        };
        let has_no_header = || {
            let mut header = [0; 100];
            match fs::File::open(self.database()).and_then(|db| db.read_at(&mut header, 0)) {
                Ok(_) => header == [0; 100],
                Err(error) => error.kind() == ErrorKind::NotFound,
            }
        };
        self.access().owner_path(1).exists()
            && names(&self.path)
                .all(|name| ["access", "pilots", "run.db", "output.log"].contains(&&*name))
            && !names(&self.pilots()).any(|name| name.ends_with(".log"))
            && !fs::metadata(self.output_log()).is_ok_and(|log| log.len() > 0)
            && has_no_header()
    }

    /// The run at `path`, or the newest under `./coaster-runs`.
    pub fn find(path: Option<&Path>) -> Result<RunDir> {
        let remedy = "name the run's directory, which `coaster run` printed";
        let Some(path) = path else {
            return RunDir::all().pop().ok_or_else(|| {
                let mut here = fs::read_dir(".").into_iter().flatten().flatten();
                let near = here.find(|entry| entry.path().join("run.db").exists());
                let near = near.map(|it| format!(", such as {}", it.file_name().display()));
                let remedy = format!("{remedy}{}", near.unwrap_or_default());
                Problem::new(format!("no run under ./{RUNS}")).remedy(remedy)
            });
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

    /// Those, and any that `--dir` has put directly into the current directory.
    pub fn all_here() -> Vec<RunDir> {
        let entries = fs::read_dir(".").into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let mut all = Vec::from_iter(folders.flat_map(|it| RunDir::at(it.file_name().as_ref())));
        all.retain(|dir| dir.database().exists() && dir.access().0.exists());
        [RunDir::all(), all].concat()
    }

    /// The last few other folders beside this one and under `./coaster-runs`, which may be runs.
    pub fn neighbours(&self) -> Vec<RunDir> {
        let mut folders = vec![Path::new(RUNS)];
        folders.extend(self.shown.parent().filter(|parent| !parent.ends_with(RUNS)));
        let mut found = Vec::new();
        for folder in folders {
            let entries = fs::read_dir(Path::new(".").join(folder)).into_iter().flatten().flatten();
            let entries = entries.take(ENTRIES_SEARCHED);
            let entries = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            let mut names: Vec<_> = entries.map(|entry| entry.file_name()).collect();
            names.sort_by(|a, b| (b.len(), b).cmp(&(a.len(), a)));
            found.extend(
                names.iter().take(NEIGHBOURS).flat_map(|name| RunDir::at(&folder.join(name))),
            );
        }
        found.retain(|other| other.path != self.path);
        found
    }

    /// A run may have been copied without its private folders, or their modes.
    pub(crate) fn make_folders(&self) -> Result<()> {
        let make =
            |path: &PathBuf| private_folder().recursive(true).create(path).at(path.display());
        [self.access().0, self.pilots()].iter().try_for_each(make)?;
        self.shut_others_out().at(self)
    }

    pub(crate) fn remove_record(&self) {
        let _ = [self.database(), self.output_log()].map(fs::remove_file);
    }

    /// Takes back a run that never started.
    pub fn discard(&self) {
        self.remove_record();
        let _ = fs::remove_file(self.journal());
        let _ = [self.access().0, self.pilots()].map(fs::remove_dir_all);
        if self.shown.starts_with(RUNS) {
            let _ = fs::remove_dir(&self.path);
            let mut others = fs::read_dir(RUNS).into_iter().flatten().flatten();
            let ignore = Path::new(RUNS).join(IGNORE);
            if others.all(|it| it.file_name() == IGNORE)
                && fs::read(&ignore).is_ok_and(|it| it == IGNORE_ALL)
            {
                let _ = fs::remove_file(ignore).and_then(|()| fs::remove_dir(RUNS));
            }
        }
    }

    /// Removes what Coaster keeps here, and then the folder unless the user has files in it.
    pub(crate) fn remove(&self) -> io::Result<()> {
        let mut entries = fs::read_dir(&self.path)?.collect::<io::Result<Vec<_>>>()?;
        entries.retain(|entry| is_part_of_record(&entry.file_name()));
        // Without its database no core can take it, and until its `access` goes none will try.
        entries.sort_by_key(|entry| (entry.file_name() == "access", entry.file_name() != "run.db"));
        for entry in entries {
            match entry.file_type()?.is_dir() {
                true => fs::remove_dir_all(entry.path())?,
                false => fs::remove_file(entry.path())?,
            }
        }
        let _ = fs::remove_dir(&self.path);
        Ok(())
    }

    /// As a command takes it.
    pub fn word(&self) -> String {
        let dash = if self.to_string().starts_with('-') { "./" } else { "" };
        coaster_engine::text::quote(format!("{dash}{self}"))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn database(&self) -> PathBuf {
        self.path.join("run.db")
    }

    pub(super) fn journal(&self) -> PathBuf {
        self.path.join("run.db-wal")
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

    /// The core's messages, once it has no terminal.
    pub fn log(&self) -> PathBuf {
        self.path.join("coaster.log")
    }

    /// Pilots' scripts and logs.
    pub fn pilots(&self) -> PathBuf {
        self.path.join("pilots")
    }
}

fn private_folder() -> DirBuilder {
    let mut builder = DirBuilder::new();
    builder.mode(0o700);
    builder
}

impl fmt::Display for RunDir {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.shown.display().fmt(f)
    }
}
