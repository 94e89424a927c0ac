//! The store's formats. A reader sees an older one through views, and only an owner migrates it.

use coaster_engine::problem::{Problem, Result};
use rusqlite::Connection;

use super::{Store, damaged};

pub(super) const APPLICATION_ID: u32 = u32::from_be_bytes(*b"COAS");
pub(super) const FORMAT: u32 = STEPS.len() as u32 + 1;

/// From one format to the next.
struct Step {
    /// Temporary views and tables hide the stored ones of the same name, and write nothing.
    disguise: &'static str,
    migrate: fn(&mut Store) -> Result<()>,
}

/// In order: the first leads from format 1. A step that is released never changes.
const STEPS: [Step; 4] = [TO_FORMAT_2, TO_FORMAT_3, TO_FORMAT_4, TO_FORMAT_5];

const TO_FORMAT_2: Step = Step {
    disguise: "
        CREATE TEMP VIEW submissions AS SELECT *, NULL AS umask FROM main.submissions;
        CREATE TEMP VIEW results AS SELECT *, NULL AS warning FROM main.results;
        CREATE TEMP VIEW output AS SELECT *, NULL AS checksum FROM main.output;
        CREATE TEMP TABLE starts (task, attempt, worker);
        CREATE TEMP TABLE cancellations (task INTEGER PRIMARY KEY, attempts INTEGER NOT NULL)",
    migrate: |store| {
        store.db.execute_batch(
            "ALTER TABLE submissions ADD umask INTEGER;
             ALTER TABLE results ADD warning TEXT;
             ALTER TABLE output ADD checksum INTEGER;
             CREATE INDEX warned_results ON results (task) WHERE warning NOT NULL;
             CREATE TABLE starts (
                 task INTEGER PRIMARY KEY, attempt INTEGER NOT NULL, worker INTEGER NOT NULL
             );
             CREATE TABLE cancellations (task INTEGER PRIMARY KEY, attempts INTEGER NOT NULL)",
        )?;
        store.add_checksums()
    },
};

const TO_FORMAT_3: Step = Step {
    disguise: "
        CREATE TEMP TABLE earlier_attempts (
            task, attempt, worker, shape, error, exit_code, signal, started, ended,
            cpu_seconds, max_rss_bytes
        )",
    migrate: |store| {
        Ok(store.db.execute_batch(
            "CREATE TABLE earlier_attempts (
                 task INTEGER, attempt INTEGER, worker INTEGER, shape INTEGER NOT NULL, error TEXT,
                 exit_code INTEGER, signal INTEGER, started REAL, ended REAL, cpu_seconds REAL,
                 max_rss_bytes INTEGER,
                 PRIMARY KEY (task, attempt, worker)
             ) WITHOUT ROWID",
        )?)
    },
};

const TO_FORMAT_4: Step = Step {
    disguise: "CREATE TEMP VIEW pilots AS SELECT *, NULL AS cores FROM main.pilots",
    migrate: |store| {
        store.db.execute_batch(
            "ALTER TABLE pilots ADD cores INTEGER;
             CREATE TABLE spans (first INTEGER PRIMARY KEY, last INTEGER NOT NULL, turn INTEGER);
             CREATE INDEX spans_by_turn ON spans (turn);
             CREATE TABLE gates (
                 first INTEGER PRIMARY KEY, last INTEGER NOT NULL, line INTEGER NOT NULL,
                 prerequisites TEXT NOT NULL, unmet INTEGER NOT NULL
             );
             CREATE TABLE marks (key TEXT, task INTEGER, PRIMARY KEY (key, task)) WITHOUT ROWID;
             CREATE TABLE cohorts (
                 id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, frontier INTEGER NOT NULL, first_bad INTEGER
             );
             CREATE INDEX cohorts_by_frontier ON cohorts (frontier);
             CREATE TABLE waits (
                 gate INTEGER, cohort INTEGER, up_to INTEGER, must_succeed INTEGER NOT NULL,
                 PRIMARY KEY (gate, cohort, up_to)
             ) WITHOUT ROWID;
             CREATE INDEX waits_by_target ON waits (cohort, up_to);
             INSERT INTO spans (first, last, turn) SELECT 1, id, 1 FROM tasks ORDER BY id DESC LIMIT 1",
        )?;
        store.mark_stored_tasks()
    },
};

const TO_FORMAT_5: Step = Step {
    disguise: "
        CREATE TEMP TABLE bundles (last, first, label);
        CREATE TEMP TABLE holds (task, bits);
        CREATE TEMP TABLE mishaps (task, attempt, kind)",
    migrate: |store| {
        Ok(store.db.execute_batch(
            "CREATE TABLE bundles (last INTEGER PRIMARY KEY, first INTEGER NOT NULL, holds INTEGER NOT NULL, label TEXT NOT NULL);
             CREATE TABLE bundle_bodies (last INTEGER PRIMARY KEY, body BLOB NOT NULL);
             CREATE TABLE holds (task INTEGER PRIMARY KEY, bits INTEGER NOT NULL);
             CREATE TABLE mishaps (task INTEGER PRIMARY KEY, attempt INTEGER NOT NULL, kind TEXT NOT NULL)",
        )?)
    },
};

fn steps_to_take(db: &Connection) -> Result<&'static [Step]> {
    let pragma =
        |name| db.pragma_query_value(None, name, |row| row.get::<_, u32>(0)).map_err(damaged);
    match (pragma("application_id")?, pragma("user_version")?) {
        (APPLICATION_ID, format @ 1..=FORMAT) => Ok(&STEPS[format as usize - 1..]),
        (APPLICATION_ID, newer) => Err(Problem::new(format!(
            "the run has format {newer}, and this Coaster reads up to {FORMAT}"
        ))
        .remedy("use the release that wrote it, or a later one")),
        _ => Err(Problem::new("not a Coaster run")),
    }
}

/// Makes any format that we know read like the newest.
pub(super) fn disguise(db: &Connection) -> Result<()> {
    for step in steps_to_take(db)? {
        db.execute_batch("PRAGMA temp_store = MEMORY")?;
        db.execute_batch(step.disguise).map_err(damaged)?;
    }
    Ok(())
}

impl Store {
    /// Within the open transaction, so that a run that is then refused keeps its format.
    pub(super) fn migrate(&mut self) -> Result<()> {
        for step in steps_to_take(&self.db)? {
            self.begin()?;
            (step.migrate)(self)?;
            self.db.pragma_update(None, "user_version", FORMAT)?;
        }
        Ok(())
    }
}
