//! Tasks that shepherds run: taking a bundle of them in, and listing bundles.

use std::sync::Arc;

use coaster_engine::problem::Result;
use coaster_engine::{Ending, RunningTask, State};
use coaster_protocol::shepherd::Bundle;
use coaster_protocol::{Outcome, TaskId, Trouble};
use rusqlite::params;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Store;
use super::rows::PAGE_BYTES;
use crate::intake::{Holds, NewBundle, Origin};

const INSERTED_AT_ONCE: u32 = 4096;

/// Which bundles to list, and which of their tasks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Bundles {
    All,
    /// The unfinished tasks of all.
    Unfinished,
    /// The unfinished tasks of those that have a held one.
    Held,
    /// Those that have any of these tasks.
    Around(Vec<TaskId>),
    /// Those whose label holds any of these texts.
    Labelled(Vec<String>),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Roster {
    pub bundles: Vec<Listed>,
    /// If not, a task that is listed as queued may run.
    pub knows_what_runs: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Listed {
    pub first: TaskId,
    pub last: TaskId,
    pub label: String,
    /// In order of id, and never empty.
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub id: TaskId,
    pub state: State,
    pub holds: Holds,
    /// It was cancelled, though it may not have ended yet.
    pub is_cancelled: bool,
    pub attempts: u32,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub error: Option<String>,
    pub mishap: Option<Mishap>,
    pub host: Option<String>,
    pub started: Option<f64>,
    pub ended: Option<f64>,
    pub cpu_seconds: Option<f64>,
    pub max_rss_bytes: Option<i64>,
}

/// What ended a failed task, if it did not end by itself.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mishap {
    Time,
    Memory,
    Node,
}

pub(super) const MISHAPS: [(Mishap, &str); 3] =
    [(Mishap::Time, "time"), (Mishap::Memory, "memory"), (Mishap::Node, "node")];

impl Mishap {
    fn of(outcome: &Outcome) -> Option<Mishap> {
        match outcome.trouble {
            Some(Trouble::TimedOut) => Some(Mishap::Time),
            Some(Trouble::OutOfMemory(_)) => Some(Mishap::Memory),
            Some(Trouble::CutOff | Trouble::Killed) => Some(Mishap::Node),
            None if outcome.exit.is_none() => Some(Mishap::Node),
            _ => None,
        }
    }
}

impl Store {
    /// For an admitted bundle, within [`Store::submit`].
    pub(crate) fn insert_bundle(&mut self, origin: &Origin, new: NewBundle) -> Result<()> {
        let NewBundle { mut each, count, holds, holds_again, label, body } = new;
        let first = self.tally.total() as u32 + 1;
        let (last, ids) = (first + count - 1, (TaskId(first), TaskId(first + count - 1)));
        let insert = "INSERT INTO bundles (last, first, holds, label) VALUES (?, ?, ?, ?)";
        self.write(insert, params![last, first, holds_again.0, label])?;
        let insert = "INSERT INTO bundle_bodies (last, body) VALUES (?, ?)";
        self.write(insert, params![last, body.as_slice()])?;
        each.program.bundle = Some(Arc::new(Bundle { first: ids.0, last: ids.1, label, body }));
        for done in (0..count).step_by(INSERTED_AT_ONCE as usize) {
            self.insert(origin, vec![each.clone(); INSERTED_AT_ONCE.min(count - done) as usize])?;
        }
        if holds == Holds::default() { Ok(()) } else { self.hold_from(first, holds) }
    }

    pub(super) fn bundle_of(&self, task: TaskId) -> Result<Bundle> {
        let mut select = self.db.prepare_cached(
            "SELECT first, last, label, body FROM bundles JOIN bundle_bodies USING (last)
             WHERE last >= ? ORDER BY last LIMIT 1",
        )?;
        let (first, last, label, body): (u32, u32, String, Vec<u8>) =
            select.query_one([task.0], |row| row.try_into())?;
        Ok(Bundle { first: TaskId(first), last: TaskId(last), label, body: body.into() })
    }

    pub(super) fn note_mishap(&self, task: u32, attempt: u32, outcome: &Outcome) -> Result<()> {
        let mishap = Mishap::of(outcome);
        MISHAPS.iter().filter(|(it, _)| Some(*it) == mishap).try_for_each(|(_, kind)| {
            let replace = "REPLACE INTO mishaps (task, attempt, kind) VALUES (?, ?, ?)";
            self.write(replace, params![task, attempt, kind])
        })
    }

    /// The next page of tasks. A bundle may go on in the one after it.
    pub(crate) fn roster(
        &self,
        which: &Bundles,
        after: TaskId,
        running: &[RunningTask],
    ) -> Result<Vec<Listed>> {
        let bundle_of = "SELECT (SELECT min(last) FROM bundles WHERE last >= task)";
        let (filter, values) = match which {
            Bundles::All => ("true".to_owned(), None),
            Bundles::Unfinished => {
                let ended = "SELECT count(*) FROM results WHERE task BETWEEN first AND last";
                (format!("({ended}) <= last - first"), None)
            }
            Bundles::Held => {
                let ended = "SELECT 1 FROM results r WHERE r.task = h.task";
                (format!("last IN ({bundle_of} FROM holds h WHERE NOT EXISTS ({ended}))"), None)
            }
            Bundles::Around(ids) => (
                format!("last IN ({bundle_of} FROM (SELECT value AS task FROM json_each(?2)))"),
                Some(serde_json::to_string(ids)?),
            ),
            Bundles::Labelled(texts) => (
                "EXISTS (SELECT 1 FROM json_each(?2) WHERE instr(label, value))".to_owned(),
                Some(serde_json::to_string(texts)?),
            ),
        };
        let mut select = self.db.prepare_cached(&format!(
            "SELECT first, last, label, ?2 FROM bundles WHERE last > ?1 AND {filter} ORDER BY last"
        ))?;
        let mut found = select.query(params![after.0, values])?;
        let mut reading = Reading {
            skips_finished: matches!(which, Bundles::Unfinished | Bundles::Held),
            is_run_cancelled: self.ending()? == Some(Ending::Cancelled),
            running: running.iter().map(|task| (task.attempt.task, task)).collect(),
            bytes: 0,
        };
        let mut page = Vec::new();
        while reading.bytes < PAGE_BYTES
            && let Some(row) = found.next()?
        {
            let (first, last, label): (u32, u32, String) = (row.get(0)?, row.get(1)?, row.get(2)?);
            let members = self.members(first.max(after.0 + 1), last, &mut reading)?;
            if !members.is_empty() {
                reading.bytes += label.len();
                page.push(Listed { first: TaskId(first), last: TaskId(last), label, members });
            }
        }
        Ok(page)
    }

    fn members(&self, first: u32, last: u32, reading: &mut Reading) -> Result<Vec<Member>> {
        let mut select = self.db.prepare_cached(
            "SELECT t.id, state, ifnull(bits, 0), c.task NOT NULL,
                    ifnull(r.attempts, ifnull(h.attempts, 0)), exit_code, signal, error, kind, node,
                    started, ended, cpu_seconds, max_rss_bytes
             FROM tasks t LEFT JOIN results r ON r.task = t.id LEFT JOIN holds ON holds.task = t.id
             LEFT JOIN cancellations c ON c.task = t.id LEFT JOIN histories h ON h.task = t.id
             LEFT JOIN mishaps m ON m.task = t.id AND m.attempt = r.attempts
             LEFT JOIN workers w ON w.id = worker
             WHERE t.id BETWEEN ?1 AND ?2 AND NOT (?3 AND state NOT NULL) ORDER BY t.id",
        )?;
        let mut found = select.query(params![first, last, reading.skips_finished])?;
        let mut members = Vec::new();
        while reading.bytes < PAGE_BYTES
            && let Some(row) = found.next()?
        {
            let state = row.get_ref(1)?.as_str_or_null()?.map(super::state).transpose()?;
            let kind = row.get_ref(8)?.as_str_or_null()?;
            let mut member = Member {
                id: TaskId(row.get(0)?),
                state: state.unwrap_or(State::Queued),
                holds: Holds(row.get(2)?),
                is_cancelled: row.get(3)?,
                attempts: row.get(4)?,
                exit_code: row.get(5)?,
                signal: row.get(6)?,
                error: row.get(7)?,
                mishap: MISHAPS.iter().find(|(_, it)| Some(*it) == kind).map(|(it, _)| *it),
                host: row.get(9)?,
                started: row.get(10)?,
                ended: row.get(11)?,
                cpu_seconds: row.get(12)?,
                max_rss_bytes: row.get(13)?,
            };
            match reading.running.get(&member.id) {
                _ if state.is_some() => {}
                // The snapshot may still have an attempt that has ended.
                Some(task) if task.attempt.number > member.attempts => {
                    member.state = State::Running;
                    member.attempts = task.attempt.number;
                    member.started = Some(task.started.seconds());
                    member.host =
                        self.value("SELECT node FROM workers WHERE id = ?", [task.worker.0])?;
                }
                _ if reading.is_run_cancelled => member.state = State::Cancelled,
                _ => {}
            }
            let texts = member.error.iter().chain(&member.host);
            reading.bytes += 64 + texts.map(String::len).sum::<usize>();
            members.push(member);
        }
        Ok(members)
    }
}

struct Reading<'a> {
    skips_finished: bool,
    is_run_cancelled: bool,
    running: FxHashMap<TaskId, &'a RunningTask>,
    bytes: usize,
}
