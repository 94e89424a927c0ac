//! Taking a submission in. A name may stand for tasks that come later in it, so what each gate
//! waits for is settled only at its end.

use std::collections::BTreeMap;

use coaster_engine::problem::{Problem, Result, unknown};
use coaster_engine::site::lower;
use coaster_engine::task::QueueKey;
use coaster_protocol::{Context, TaskId};
use rusqlite::params;

use super::marks::NAME;
use super::{ONE_TASK, PAGE};
use crate::intake::{NewTask, Target};
use crate::store::Store;

/// Of an unknown name, so many known ones are looked at for a likeness, and so many are listed.
const NAMES_COMPARED: u32 = 1000;
const NAMES_LISTED: usize = 10;

#[derive(Clone, PartialEq)]
enum Wanted {
    Named(Target),
    /// The tasks of a mark, up to this one.
    Writers(String, u32),
}

/// A submission's latest tasks, which wait for the same and are not yet in a span.
#[derive(Clone)]
pub(super) struct Draft {
    first: u32,
    last: u32,
    line: u64,
    /// Each with whether it must succeed.
    wanted: Vec<(Wanted, bool)>,
    /// Of those tasks, if they wait for nothing.
    shapes: BTreeMap<QueueKey, u64>,
}

impl Store {
    /// Notes what a task is known by, and what it waits for.
    pub(in crate::store) fn place(
        &mut self,
        id: u32,
        shape: QueueKey,
        task: &NewTask,
        context: &Context,
    ) -> Result<()> {
        let mut wanted = Vec::from_iter(
            task.after.iter().map(|it| (Wanted::Named(it.target.clone()), it.must_succeed)),
        );
        if let Some(paths) = self.paths(&task.program, context)? {
            if self.tally.failed + self.tally.cancelled > 0 {
                paths.replaced().try_for_each(|marks| self.supersede(&marks))?;
            }
            for key in paths.read() {
                wanted
                    .extend(self.last_marked(&key)?.map(|last| (Wanted::Writers(key, last), true)));
            }
            for key in paths.written().flatten() {
                if self.last_marked(&key)? > Some(id) {
                    self.spell_out(&key, id, &mut wanted)?;
                }
                self.mark(&key, id)?;
            }
        }
        if let Some(name) = &task.name {
            self.mark(&format!("{NAME}{name}"), id)?;
        }
        let goes_on = |draft: &&mut Draft| {
            let is_next_line = draft.line + u64::from(id.wrapping_sub(draft.first)) == task.line;
            draft.last + 1 == id && draft.wanted == wanted && (wanted.is_empty() || is_next_line)
        };
        if let Some(draft) = self.graph.draft.as_mut().filter(goes_on) {
            draft.last = id;
            *draft.shapes.entry(shape).or_default() += 1;
            return Ok(());
        }
        self.end_span()?;
        let (line, shapes) = (task.line, [(shape, 1)].into());
        self.graph.draft = Some(Draft { first: id, last: id, line, wanted, shapes });
        Ok(())
    }

    /// In a mended file a later line can have a lower id, and would join the writers that earlier
    /// lines wait for. So those waits, and its own, are first turned into one for each writer.
    fn spell_out(&mut self, key: &str, id: u32, wanted: &mut Vec<(Wanted, bool)>) -> Result<()> {
        self.end_span()?;
        self.write(
            "REPLACE INTO waits (gate, cohort, up_to, must_succeed)
             SELECT gate, 0, task, true FROM cohorts JOIN waits ON cohort = id JOIN marks USING (key)
             WHERE key = ?1 AND up_to > ?2 AND task <= up_to",
            params![key, id],
        )?;
        let delete =
            "DELETE FROM waits WHERE cohort = (SELECT id FROM cohorts WHERE key = ?) AND up_to > ?";
        self.write(delete, params![key, id])?;
        let is_it =
            |(it, _): &mut (Wanted, bool)| matches!(it, Wanted::Writers(its, _) if its == key);
        if wanted.extract_if(.., is_it).count() > 0 {
            let writers = self.list::<(u32,)>("SELECT task FROM marks WHERE key = ?", [key])?;
            let by_id = |(task,)| (Wanted::Named(Target::Id(TaskId(task))), true);
            wanted.extend(writers.into_iter().map(by_id));
        }
        Ok(())
    }

    pub(super) fn end_span(&mut self) -> Result<()> {
        let Some(Draft { first, last, line, wanted, shapes }) = self.graph.draft.take() else {
            return Ok(());
        };
        self.write("INSERT INTO spans (first, last) VALUES (?, ?)", [first, last])?;
        self.graph.held += u64::from(last - first + 1);
        if wanted.is_empty() {
            return self.give_turn(first, last, shapes);
        }
        let mut named = Vec::new();
        for (wanted, must_succeed) in wanted {
            match wanted {
                Wanted::Writers(key, last) => {
                    let target = self.cohort_of(&key, last)?;
                    self.add_wait(first, target, must_succeed)?;
                }
                Wanted::Named(target) => named.push((target, must_succeed)),
            }
        }
        self.graph.has_gates = true;
        self.graph.first_unlinked = lower(self.graph.first_unlinked, Some(first));
        self.write(
            "INSERT INTO gates (first, last, line, prerequisites, unmet) VALUES (?, ?, ?, ?, 0)",
            params![first, last, line as i64, serde_json::to_string(&named)?],
        )
    }

    fn add_wait(&self, gate: u32, (cohort, up_to): (u32, u32), must_succeed: bool) -> Result<()> {
        self.write(
            "INSERT INTO waits (gate, cohort, up_to, must_succeed) VALUES (?, ?, ?, ?)
             ON CONFLICT DO UPDATE SET must_succeed = must_succeed OR excluded.must_succeed",
            params![gate, cohort, up_to, must_succeed],
        )
    }

    /// Ends a submission. The inner error refuses it, and names a line after `source`.
    pub fn link(&mut self, source: &str) -> Result<Result<()>> {
        Ok(match self.bind(source)? {
            Ok(Some(lowest)) => Ok(self.assess(lowest)?),
            bound => bound.map(drop),
        })
    }

    /// Turns the names and ids into waits. Returns the first gate, if the submission has any.
    pub(in crate::store) fn bind(&mut self, source: &str) -> Result<Result<Option<u32>>> {
        self.end_span()?;
        let Some(lowest) = self.graph.first_unlinked.take() else { return Ok(Ok(None)) };
        let select =
            "SELECT first, line, prerequisites FROM gates WHERE first >= ? ORDER BY first LIMIT ?";
        let mut next = lowest;
        while let page @ [.., (last, ..)] =
            &self.list::<(u32, i64, String)>(select, [next, PAGE])?[..]
        {
            for (gate, line, json) in page {
                for (target, must_succeed) in serde_json::from_str::<Vec<(Target, bool)>>(json)? {
                    match self.resolve(&target)? {
                        Ok(target) => self.add_wait(*gate, target, must_succeed)?,
                        Err(problem) => return Ok(Err(problem.at(format_args!("{source}{line}")))),
                    }
                }
            }
            next = last + 1;
        }
        Ok(self.find_cycle(lowest, source)?.map_or(Ok(Some(lowest)), Err))
    }

    /// The cohort, and the last of its tasks that is meant.
    fn resolve(&mut self, target: &Target) -> Result<Result<(u32, u32)>> {
        let total = self.tally.total();
        Ok(match target {
            Target::Id(id) if (1..=total).contains(&id.0.into()) => Ok((ONE_TASK, id.0)),
            Target::Id(id) => {
                Err(Problem::new(format!("the task comes after task {id}, and there is none"))
                    .remedy(format!("give a name, or an id from 1 to {total}")))
            }
            Target::Name(name) => {
                let key = format!("{NAME}{name}");
                match self.last_marked(&key)? {
                    Some(last) => Ok(self.cohort_of(&key, last)?),
                    None => Err(self.unknown_name(name)?),
                }
            }
        })
    }

    fn cohort_of(&mut self, key: &str, up_to: u32) -> Result<(u32, u32)> {
        if self.value("SELECT min(task) FROM marks WHERE key = ?", [key])? == Some(up_to) {
            return Ok((ONE_TASK, up_to));
        }
        let cohort = match self.value("SELECT id FROM cohorts WHERE key = ?", [key])? {
            Some(cohort) => cohort,
            None => {
                self.write("INSERT INTO cohorts (key, frontier) VALUES (?, 0)", [key])?;
                let cohort = self.db.last_insert_rowid() as u32;
                self.find_first_bad("id = ?1", [cohort])?;
                cohort
            }
        };
        // It may have new tasks that have ended unwatched.
        self.advance(cohort)?;
        Ok((cohort, up_to))
    }

    fn unknown_name(&self, name: &str) -> Result<Problem> {
        let select = "SELECT DISTINCT substr(key, ?2) FROM marks WHERE key >= ?1 AND key < ?1 || x'ff' LIMIT ?3";
        let known =
            self.list::<(String,)>(select, params![NAME, NAME.len() as u32 + 1, NAMES_COMPARED])?;
        let problem = unknown("task name", name, known.iter().map(|(name,)| name.as_str()));
        let is_list = problem.remedy.as_ref().is_some_and(|remedy| !remedy.ends_with('?'));
        Ok(match known.len() {
            1..=NAMES_LISTED => problem,
            _ if !is_list => problem,
            _ => problem.remedy("give the `name` of a task in this file or an earlier submission"),
        })
    }
}
