//! A run's record: one SQLite database, and one log that holds all tasks' output.
//!
//! Only the run's owner opens the store while it lives, so SQLite needs no locks and no shared
//! memory, which NFS and Lustre do not reliably give. Writes gather in one open transaction until
//! [`Store::commit`].

mod format;
mod output;
mod printing;
mod records;
mod reopen;
mod rows;
mod run_dir;
mod tasks;
mod usage;

use std::cell::RefCell;
use std::fs::{File, OpenOptions};
use std::path::Path;

use format::{APPLICATION_ID, FORMAT};
pub use output::Cursor;
pub(crate) use output::Page;
pub(crate) use printing::{PrintOrder, Selection};
pub use rows::Row;
pub(crate) use rows::Warnings;
pub use run_dir::RunDir;
use rusqlite::{Connection, OpenFlags, OptionalExtension};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use tasks::Added;
pub(crate) use usage::Stint;

use crate::engine::{Config, Ending, State, Tally};
use crate::problem::{At, Problem, Result};
use crate::site::Settings;

/// What a run was started with.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunRecord {
    pub job_prefix: String,
    pub created: f64,
    pub sites: Vec<Settings>,
    pub max_running: Option<u32>,
    pub max_failures: Option<u64>,
    /// The bytes that are kept of each task's stdout, and of its stderr.
    pub max_output: u64,
}

impl RunRecord {
    pub fn config(&self) -> Result<Config> {
        Ok(Config {
            job_prefix: self.job_prefix.clone(),
            sites: self.sites.iter().map(Settings::site).collect::<Result<_>>()?,
            max_running: self.max_running,
            max_failures: self.max_failures,
            env: Vec::new(),
        })
    }
}

pub struct Store {
    db: Connection,
    dir: RunDir,
    log: output::Log,
    /// Knows nothing of running tasks: they count as queued.
    tally: Tally,
    cache: tasks::Cache,
    last_printout: i64,
    max_output: u64,
    overflows: RefCell<Option<output::Overflows>>,
    /// Closing this would drop the lock.
    _lock: Option<File>,
}

impl Store {
    pub fn create(dir: &RunDir, run: &RunRecord) -> Result<Store> {
        let log =
            OpenOptions::new().read(true).append(true).create_new(true).open(dir.output_log());
        let db = connect(
            &dir.database(),
            OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE,
        )?;
        // Until the first commit there is nothing to protect, and a large input loads faster.
        db.execute_batch(&format!(
            "PRAGMA journal_mode = OFF; BEGIN; PRAGMA application_id = {APPLICATION_ID};
             PRAGMA user_version = {FORMAT}; {}",
            include_str!("schema.sql")
        ))?;
        let mut store = Store::new(db, dir, log?)?;
        store._lock = Some(keep_other_programs_out(&dir.database())?);
        store.max_output = run.max_output;
        store.set_meta("run", run)?;
        Ok(store)
    }

    /// Commits what was loaded, and makes every later commit safe against a crash.
    pub fn start_journal(&mut self) -> Result<()> {
        self.commit()?;
        Ok(self.db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")?)
    }

    /// Opens a run that has no owner, and changes nothing in it.
    pub fn read(dir: &RunDir) -> Result<Store> {
        let open = || {
            let db = connect(&dir.database(), OpenFlags::SQLITE_OPEN_READ_ONLY)?;
            format::disguise(&db)?;
            let log = File::open(dir.output_log()).at(dir.output_log().display())?;
            Store::new(db, dir, log).map_err(damaged)
        };
        open().at(dir.database().display())
    }

    fn new(db: Connection, dir: &RunDir, log: File) -> Result<Store> {
        let mut store = Store {
            last_printout: db
                .query_one("SELECT ifnull(max(id), 0) FROM printouts", [], |r| r.get(0))?,
            cache: tasks::Cache::read(&db)?,
            db,
            dir: dir.clone(),
            log: output::Log::new(log)?,
            tally: Tally::default(),
            max_output: 0,
            overflows: RefCell::default(),
            _lock: None,
        };
        store.tally = store.meta("tally")?.unwrap_or_default();
        store.max_output = store.meta::<RunRecord>("run")?.map_or(0, |run| run.max_output);
        Ok(store)
    }

    pub fn dir(&self) -> &RunDir {
        &self.dir
    }

    pub fn run(&self) -> Result<RunRecord> {
        self.meta("run")?.ok_or_else(|| Problem::new("the run was never started"))
    }

    pub fn ending(&self) -> Result<Option<Ending>> {
        self.meta("ending")
    }

    pub fn tally(&self) -> Result<Tally> {
        let Tally { queued, cancelled, .. } = self.tally;
        Ok(match self.ending()? {
            Some(Ending::Cancelled) => {
                Tally { queued: 0, cancelled: cancelled + queued, ..self.tally }
            }
            _ => self.tally,
        })
    }

    pub(crate) fn has_uncommitted(&self) -> bool {
        !self.db.is_autocommit()
    }

    pub fn commit(&mut self) -> Result<()> {
        if self.has_uncommitted() {
            // The database must never point at output that a crash could lose.
            self.log.sync().at(self.dir.output_log().display())?;
            self.set_meta("tally", &self.tally.clone())?;
            self.db.execute_batch("COMMIT")?;
        }
        Ok(())
    }

    /// Leaves one plain file that any SQLite tool opens.
    pub(crate) fn close(mut self) -> Result<()> {
        self.keep_overflow(false);
        self.commit()?;
        // Any other mode would write a journal that a kill could leave for readers to trip on.
        Ok(self.db.execute_batch("PRAGMA journal_mode = OFF")?)
    }

    fn begin(&self) -> Result<()> {
        if !self.has_uncommitted() {
            self.db.execute_batch("BEGIN")?;
        }
        Ok(())
    }

    pub(crate) fn meta<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let mut select = self.db.prepare_cached("SELECT value FROM meta WHERE key = ?")?;
        let json: Option<String> = select.query_one([key], |row| row.get(0)).optional()?;
        Ok(json.map(|json| serde_json::from_str(&json)).transpose()?)
    }

    pub(crate) fn set_meta(&mut self, key: &str, value: &impl Serialize) -> Result<()> {
        self.begin()?;
        let mut replace = self.db.prepare_cached("REPLACE INTO meta VALUES (?, ?)")?;
        replace.execute([key, &serde_json::to_string(value)?])?;
        Ok(())
    }
}

fn connect(path: &Path, flags: OpenFlags) -> Result<Connection> {
    let flags = flags | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let db = Connection::open_with_flags_and_vfs(path, flags, c"unix-none")?;
    // Set before the first read, this keeps the write-ahead log's index in our own memory.
    db.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
    db.set_prepared_statement_cache_capacity(32);
    Ok(db)
}

/// A curious `sqlite3` would wreck the journal. Where locks work, it is told that the file is busy.
fn keep_other_programs_out(path: &Path) -> Result<File> {
    let file = OpenOptions::new().write(true).open(path)?;
    let _ = rustix::fs::fcntl_lock(&file, rustix::fs::FlockOperation::NonBlockingLockExclusive);
    Ok(file)
}

fn damaged(flaw: impl std::fmt::Display) -> Problem {
    Problem::new(format!("the run's record is damaged: {flaw}")).remedy(
        "it was left as it is; restore the run's directory from a backup, or start a new run",
    )
}

fn state(name: &str) -> Result<State> {
    Ok(State::deserialize(serde::de::value::StrDeserializer::<serde::de::value::Error>::new(name))?)
}
