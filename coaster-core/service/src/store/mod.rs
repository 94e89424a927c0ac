//! A run's record: one SQLite database, and one log that holds all tasks' output.
//!
//! Only the run's owner opens the store while it lives, so SQLite needs no shared memory and can do
//! without locks, which NFS and Lustre do not reliably give. Writes gather in one open transaction
//! until [`Store::commit`].

mod account;
mod admission;
mod bundles;
mod cancellations;
mod explaining;
mod format;
mod graph;
mod listing;
mod log;
mod mending;
mod output;
mod printing;
mod records;
mod reopen;
mod rows;
mod run_dir;
mod tasks;
mod usage;

use std::fs::{File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use account::{Account, SiteAccount, Start};
pub use bundles::{Bundles, Listed, Member, Mishap, Roster};
use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::{Config, Ending, State, Tally};
pub use explaining::{Cause, Details, Glimpse};
use format::{APPLICATION_ID, FORMAT};
pub use mending::Mended;
pub use output::{Cursor, Page, Piece, Wanted};
pub use printing::{PrintOrder, Selection};
pub use rows::{Row, Warnings};
pub use run_dir::{RunDir, is_part_of_record};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags, OptionalExtension};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use usage::{Fate, Overview, Stint};

use crate::config::Settings;
use crate::place::is_replaced;

/// What a run was started with.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunRecord {
    pub job_prefix: String,
    pub created: f64,
    pub sites: Vec<Settings>,
    pub max_running: Option<u32>,
    pub max_failures: Option<u64>,
    /// The least time between two starts.
    #[serde(default)]
    pub start_delay: Option<Duration>,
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
            start_delay: self.start_delay,
            env: Vec::new(),
        })
    }
}

pub struct Store {
    db: Connection,
    dir: RunDir,
    log: log::Log,
    /// Knows nothing of running tasks: they count as queued.
    tally: Tally,
    cache: tasks::Cache,
    graph: graph::Graph,
    last_printout: i64,
    max_output: u64,
    overflows: Arc<Mutex<Option<output::Overflows>>>,
    owned: Option<Arc<Owned>>,
}

/// The database of a run that this process owns.
struct Owned {
    /// Closing this would drop the lock.
    file: File,
    is_locked: bool,
}

impl Store {
    pub fn create(dir: &RunDir, run: &RunRecord) -> Result<Store> {
        let create = |path: &Path| private_file().create_new(true).open(path).at(path.display());
        let log = create(&dir.output_log())?;
        create(&dir.database())?;
        let made = || -> Result<_> {
            let (db, owned) = own(&dir.database())?;
            Ok(Store { owned, ..Store::fresh(db, dir, log, run)? })
        };
        made().at(dir.database().display())
    }

    /// One whose files have no names, so that nobody else can read them and nothing is ever left.
    pub(crate) fn nameless(run: &RunRecord) -> Result<Store> {
        let dir = RunDir::at(&std::env::temp_dir())?;
        let made = || Store::fresh(Connection::open("")?, &dir, tempfile::tempfile()?, run);
        made().at(&dir)
    }

    fn fresh(db: Connection, dir: &RunDir, log: File, run: &RunRecord) -> Result<Store> {
        // Until the first commit there is nothing to protect, and a large input loads faster.
        db.execute_batch(&format!(
            "PRAGMA journal_mode = OFF; BEGIN; PRAGMA application_id = {APPLICATION_ID};
             PRAGMA user_version = {FORMAT}; {}",
            include_str!("schema.sql")
        ))?;
        let mut store = Store::new(db, dir, log)?;
        store.max_output = run.max_output;
        store.set_meta("run", run)?;
        Ok(store)
    }

    /// Commits what was loaded, and makes every later commit safe against a crash.
    pub fn start_journal(&mut self) -> Result<()> {
        self.commit()?;
        // Tasks of many shapes are read a shape at a time, and so each page again and again.
        let pragmas =
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -8192";
        self.db.execute_batch(pragmas).at(self.dir.database().display())
    }

    /// Opens a run that has no owner, and changes nothing in it.
    pub fn read(dir: &RunDir) -> Result<Store> {
        let open = || {
            let db = connect(&dir.database(), OpenFlags::SQLITE_OPEN_READ_ONLY, false)?;
            format::disguise(&db)?;
            let log = match File::open(dir.output_log()) {
                // The results can still be read, and the output is found to be lost.
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                    File::open("/dev/null")
                }
                log => log,
            };
            let log = log.at(dir.output_log().display())?;
            Store::new(db, dir, log).map_err(damaged)
        };
        match open() {
            Err(_) if dir.is_unstarted() => Err(Problem::new(format!(
                "{dir} was stopped while it read its input, and nothing has run"
            ))
            .remedy("start it again; the same --dir can be used")),
            opened => opened.at(dir.database().display()),
        }
    }

    fn new(db: Connection, dir: &RunDir, log: File) -> Result<Store> {
        let mut store = Store {
            last_printout: 0,
            cache: tasks::Cache::read(&db)?,
            graph: graph::Graph::default(),
            db,
            dir: dir.clone(),
            log: log::Log::new(log)?,
            tally: Tally::default(),
            max_output: 0,
            overflows: Arc::default(),
            owned: None,
        };
        store.read_counts()?;
        store.max_output = store.meta::<RunRecord>("run")?.map_or(0, |run| run.max_output);
        Ok(store)
    }

    fn read_counts(&mut self) -> Result<()> {
        let mut select = self.db.prepare_cached("SELECT ifnull(max(id), 0) FROM printouts")?;
        self.last_printout = select.query_one([], |row| row.get(0))?;
        self.tally = self.meta("tally")?.unwrap_or_default();
        Ok(())
    }

    /// A second connection, which sees each commit and never waits for this one. SQLite allows
    /// one only where the file system has locks.
    pub(crate) fn reader(&self) -> Result<Option<Store>> {
        if !self.owned.as_ref().is_some_and(|owned| owned.is_locked) {
            return Ok(None);
        }
        let log = File::open(self.dir.output_log()).at(self.dir.output_log().display())?;
        let open = || {
            // One that is opened read-only would let go of the process's lock.
            let db = connect(&self.dir.database(), OpenFlags::SQLITE_OPEN_READ_WRITE, true)?;
            db.execute_batch("PRAGMA query_only = ON")?;
            Store::new(db, &self.dir, log)
        };
        let reader = open().at(self.dir.database().display())?;
        Ok(Some(Store { owned: self.owned.clone(), overflows: self.overflows.clone(), ..reader }))
    }

    /// For a reader: shows `read` the latest commit, and no later one.
    pub(crate) fn view(&mut self, read: impl FnOnce(Result<&Store>)) {
        let begun = self.begin().and_then(|()| self.read_counts());
        self.log.follow(&self.dir.output_log());
        read(begun.map(|()| &*self));
        let _ = self.db.execute_batch("COMMIT");
    }

    pub fn dir(&self) -> &RunDir {
        &self.dir
    }

    pub fn run(&self) -> Result<RunRecord> {
        self.meta("run")?.ok_or_else(|| Problem::new("the run was never started"))
    }

    pub fn ending(&self) -> Result<Option<Ending>> {
        Ok(match self.last_word()? {
            Some(Ending::Complete) => Some(Ending::Complete),
            _ if self.meta("is_cancelled")? == Some(true) => Some(Ending::Cancelled),
            other => other,
        })
    }

    /// How the last core ended, if it lived to say so.
    pub fn last_word(&self) -> Result<Option<Ending>> {
        self.meta("ending")
    }

    /// Whether the database has lost its name, which may be another run's by now.
    pub(crate) fn is_displaced(&self) -> bool {
        self.owned.as_ref().is_some_and(|db| is_replaced(&db.file, self.dir.database().metadata()))
    }

    pub fn tally(&self) -> Result<Tally> {
        let Tally { queued, cancelled, .. } = self.tally;
        let more = match self.ending()? {
            Some(Ending::Cancelled) => queued,
            _ => self.unsettled_cancellations()?.min(queued),
        };
        Ok(Tally { queued: queued - more, cancelled: cancelled + more, ..self.tally })
    }

    pub(crate) fn has_uncommitted(&self) -> bool {
        !self.db.is_autocommit()
    }

    pub fn commit(&mut self) -> Result<()> {
        if self.has_uncommitted() {
            self.propagate()?;
            // The database must never point at output that a crash could lose.
            let log = self.dir.output_log();
            self.log.sync(&log).at(log.display())?;
            self.set_meta("tally", &self.tally.clone())?;
            self.db.execute_batch("COMMIT").at(self.dir.database().display())?;
        }
        Ok(())
    }

    /// Whether the log has been found emptied or removed since this was last asked.
    pub(crate) fn take_loss_of_output(&mut self) -> bool {
        std::mem::take(&mut self.log.was_cut)
    }

    /// Leaves one plain file that any SQLite tool opens.
    pub fn close(mut self) -> Result<()> {
        self.keep_overflow(false);
        self.commit()?;
        let database = self.dir.database();
        self.db.execute_batch("PRAGMA wal_checkpoint").at(database.display())?;
        // If the disk held us up for long, the journal's name may be a successor's by now.
        if self.is_displaced() {
            return Err(Problem::new("it was replaced as the run ended").at(database.display()));
        }
        // Any other mode would write a journal that a kill could leave for readers to trip on.
        self.db.execute_batch("PRAGMA journal_mode = OFF").at(database.display())
    }

    fn begin(&self) -> Result<()> {
        if !self.has_uncommitted() {
            self.db.execute_batch("BEGIN")?;
        }
        Ok(())
    }

    /// Undoes all that `work` has changed, unless it is to be kept.
    fn tentatively<T>(
        &mut self,
        work: impl FnOnce(&mut Store) -> Result<T>,
        is_kept: impl FnOnce(&T) -> bool,
    ) -> Result<T> {
        self.begin()?;
        self.propagate()?;
        let (tally, graph, shapes) = (self.tally, self.graph.clone(), self.cache.shapes.len());
        self.write("SAVEPOINT tentative", [])?;
        let outcome = work(self)?;
        if !is_kept(&outcome) {
            self.write("ROLLBACK TO tentative", [])?;
            self.tally = tally;
            self.graph = graph;
            self.cache.roll_back(shapes);
        }
        self.write("RELEASE tentative", [])?;
        Ok(outcome)
    }

    pub fn meta<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let mut select = self.db.prepare_cached("SELECT value FROM meta WHERE key = ?")?;
        let json: Option<String> = select.query_one([key], |row| row.get(0)).optional()?;
        Ok(json.map(|json| serde_json::from_str(&json)).transpose()?)
    }

    pub(crate) fn set_meta(&mut self, key: &str, value: &impl Serialize) -> Result<()> {
        self.begin()?;
        let mut replace = self.db.prepare_cached("REPLACE INTO meta (key, value) VALUES (?, ?)")?;
        replace.execute([key, &serde_json::to_string(value)?])?;
        Ok(())
    }
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options
}

/// Either way, the write-ahead log's index stays in our own memory.
fn connect(path: &Path, flags: OpenFlags, is_locked: bool) -> Result<Connection> {
    let vfs = if is_locked { c"unix-excl" } else { c"unix-none" };
    let db =
        Connection::open_with_flags_and_vfs(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX, vfs)?;
    // Only `Store::close` may remove the journal. A reader, which takes no lock, would think itself
    // the last connection, and remove that of an owner who has come meanwhile.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    if !is_locked {
        db.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
    }
    db.set_prepared_statement_cache_capacity(96);
    Ok(db)
}

/// A curious `sqlite3` would wreck the journal. Where locks work, it is told that the file is busy.
fn own(path: &Path) -> Result<(Connection, Option<Arc<Owned>>)> {
    let file = OpenOptions::new().write(true).open(path)?;
    let is_locked = lock(&file).is_ok();
    let db = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE, is_locked)?;
    Ok((db, Some(Arc::new(Owned { file, is_locked }))))
}

fn lock(file: &File) -> rustix::io::Result<()> {
    rustix::fs::fcntl_lock(file, rustix::fs::FlockOperation::NonBlockingLockExclusive)
}

fn damaged(flaw: impl std::fmt::Display) -> Problem {
    Problem::new(format!("the run's record is damaged: {flaw}")).remedy(
        "it was left as it is; restore the run's directory from a backup, or start a new run",
    )
}

fn state(name: &str) -> Result<State> {
    Ok(State::deserialize(serde::de::value::StrDeserializer::<serde::de::value::Error>::new(name))?)
}

#[cfg(test)]
mod tests {
    use coaster_protocol::Command;

    use super::*;
    use crate::intake::{NewTask, Origin};

    fn new_run() -> (tempfile::TempDir, RunDir, Store) {
        let scratch = tempfile::tempdir().unwrap();
        let dir = RunDir::create(Some(&scratch.path().join("run"))).unwrap();
        let store = Store::create(&dir, &RunRecord::default()).unwrap();
        (scratch, dir, store)
    }

    fn add_task(store: &mut Store) {
        let origin = Origin::default();
        let task = NewTask::new(Command::Shell("true".into()), 1).unwrap();
        store.add_tasks(&origin, vec![task]).unwrap();
        store.link("").unwrap().unwrap();
    }

    #[test]
    fn a_reader_that_overlaps_a_new_owner_leaves_it_its_journal() {
        let (_scratch, dir, first) = new_run();
        first.close().unwrap();
        let mut owner = Store::open(&dir).unwrap();
        let early_reader = Store::read(&dir).unwrap();
        add_task(&mut owner);
        owner.commit().unwrap();
        drop(early_reader);

        // This is what a successor would find if the owner were killed now.
        assert_eq!(Store::read(&dir).unwrap().tally().unwrap().total(), 1);
        assert_eq!(owner.reader().unwrap().unwrap().tally().unwrap().total(), 1);
    }

    #[test]
    fn an_owner_that_was_replaced_leaves_its_successor_its_journal() {
        let (_scratch, dir, first) = new_run();
        first.close().unwrap();
        let frozen = Store::open(&dir).unwrap();
        Store::disown_files(&dir).unwrap();
        let mut successor = Store::open(&dir).unwrap();
        add_task(&mut successor);
        successor.commit().unwrap();

        assert!(frozen.close().is_err());
        assert_eq!(Store::read(&dir).unwrap().tally().unwrap().total(), 1);
    }

    #[test]
    fn a_reader_sees_the_last_commit_while_the_next_is_being_written() {
        let (_scratch, _, mut store) = new_run();
        store.start_journal().unwrap();
        let mut reader = store.reader().unwrap().unwrap();
        for committed in 0..3 {
            add_task(&mut store);
            reader.view(|seen| {
                let seen = seen.unwrap();
                store.commit().unwrap();
                let rows = seen.rows(coaster_protocol::TaskId(0), false, 9).unwrap();
                assert_eq!(
                    (seen.tally().unwrap().total(), rows.len() as u64),
                    (committed, committed)
                );
            });
        }
    }
}
