//! A run whose last core has gone: reading it, changing it, and taking it over.

use std::path::Path;

use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::task::Requirements;
use coaster_engine::text::quote;
use coaster_engine::{Ending, Record, Tally};
use coaster_protocol::TaskId;
use serde::de::DeserializeOwned;

use super::opening::{Note, Opening};
use crate::config::Settings;
use crate::net::ownership::Ownership;
use crate::net::presence::{Vacancy, just_taken};
use crate::store::{RunDir, RunRecord, Store};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Purpose {
    #[default]
    Finish,
    Serve,
    /// To be given its task file again.
    Mend,
    /// Only to clear its pilots away.
    Cancel,
}

#[derive(Default)]
pub struct Changes {
    pub purpose: Purpose,
    pub repeats_failures: bool,
    pub repeated: Vec<TaskId>,
    /// For every unfinished task.
    pub requirements: Requirements,
}

pub struct Vacant {
    dir: RunDir,
    vacancy: Vacancy,
    store: Store,
}

impl Vacant {
    /// Fails if the run's owner lives.
    pub async fn confirm(dir: &RunDir) -> Result<Vacant> {
        let vacancy = Vacancy::confirm(dir).await?;
        let store = unless_taken(dir, &vacancy, Store::read(dir))?;
        Ok(Vacant { dir: dir.clone(), vacancy, store })
    }

    /// Reads all of it, and fails if any is damaged.
    pub fn verify(&self) -> Result<()> {
        unless_taken(&self.dir, &self.vacancy, self.store.verify())
    }

    pub fn record(&self) -> Result<RunRecord> {
        self.store.run()
    }

    pub fn note<T: DeserializeOwned>(&self, note: Note) -> Result<Option<T>> {
        self.store.meta(note.key())
    }

    pub fn tally(&self) -> Result<Tally> {
        self.store.tally()
    }

    /// How the last core ended, if it lived to say so.
    pub fn last_word(&self) -> Result<Option<Ending>> {
        self.store.last_word()
    }

    pub fn may_have_pilots(&self) -> Result<bool> {
        Ok(!self.store.sites_in_use()?.is_empty())
    }

    pub fn mark_cancelled(self) -> Result<()> {
        self.edit(|store| store.record(Record::Ending(Ending::Cancelled)))
    }

    /// Returns how many were unfinished. One that a worker still runs is killed when the run is resumed.
    pub fn cancel_tasks(self, ids: &[TaskId]) -> Result<usize> {
        let unfinished = self.store.unfinished(ids)?;
        if !unfinished.is_empty() {
            self.edit(|store| {
                store.note_cancelled_tasks(&unfinished, &Default::default())?;
                store.settle_cancellations()
            })?;
        }
        Ok(unfinished.len())
    }

    /// Leaves its workers waiting for a core.
    fn edit<T>(self, change: impl FnOnce(&mut Store) -> Result<T>) -> Result<T> {
        self.verify()?;
        let dir = self.dir.clone();
        let (ownership, mut store) = self.claim(&RunRecord::default())?;
        let changed = change(&mut store).at(dir)?;
        ownership.fence().check()?;
        store.close().map(|()| changed)
    }

    fn claim(self, record: &RunRecord) -> Result<(Ownership, Store)> {
        drop(self.store);
        self.dir.make_folders()?;
        let ownership = Ownership::claim(&self.dir, self.vacancy, &record.config()?.sites)?;
        let store = ownership.open_store(&self.dir)?;
        Ok((ownership, store))
    }

    /// For a run that was verified. It goes on as `record` says.
    pub fn take_over(self, record: RunRecord, changes: &Changes) -> Result<Opening> {
        check_pilots_stay_in_reach(&self.store, &self.record()?.sites, &record.sites)?;
        let (ownership, store) = self.claim(&record)?;
        Opening::new(record, store, Some(ownership)).with(changes)
    }

    /// The same for a dry run, on a copy of its database in `scratch`.
    pub fn rehearse(self, record: RunRecord, changes: &Changes, scratch: &Path) -> Result<Opening> {
        check_pilots_stay_in_reach(&self.store, &self.record()?.sites, &record.sites)?;
        let copy =
            unless_taken(&self.dir, &self.vacancy, Store::copy(&self.dir, &RunDir::at(scratch)?))?;
        Opening::new(record, copy, None).with(changes)
    }

    pub fn check_no_pilots(&self) -> Result<()> {
        if self.may_have_pilots()? {
            let remedy = format!("`coaster cancel {}` removes them", self.dir.word());
            return Err(Problem::new(format!("{} may still have pilots", self.dir)).remedy(remedy));
        }
        Ok(())
    }

    /// Deletes it, unless it may have pilots.
    pub fn remove(self) -> Result<()> {
        self.check_no_pilots()?;
        drop(self.store);
        self.dir.make_folders()?;
        // Nobody can resume it from here on.
        let _ownership = Ownership::claim(&self.dir, self.vacancy, &[])?;
        self.dir.remove().at(&self.dir)
    }
}

impl Opening {
    fn with(mut self, changes: &Changes) -> Result<Opening> {
        let Opening { store, samples, is_mending, .. } = &mut self;
        if changes.purpose == Purpose::Mend {
            *is_mending = true;
            return store.begin_mending().map(|()| self);
        }
        // Their submitters were told so, and may have submitted them again.
        if changes.purpose == Purpose::Serve && store.ending()? == Some(Ending::Cancelled) {
            store.cancel_unfinished()?;
        }
        store.forget_results(changes.repeats_failures, &changes.repeated)?;
        let will_run = changes.purpose != Purpose::Cancel;
        store.reopen(&changes.requirements, |wanted, id| {
            if will_run {
                samples.add(wanted, id.0.into());
            }
        })?;
        if !will_run {
            store.note_cancelled_run()?;
        }
        self.origin = "task ".to_owned();
        Ok(self)
    }
}

/// A rival that has just won would make the files seem damaged.
fn unless_taken<T>(dir: &RunDir, vacancy: &Vacancy, read: Result<T>) -> Result<T> {
    read.map_err(|damage| if vacancy.is_over(dir) { just_taken(dir) } else { damage })
}

/// Another scheduler would take our jobs' ids for those of its own.
fn check_pilots_stay_in_reach(store: &Store, old: &[Settings], new: &[Settings]) -> Result<()> {
    for name in store.sites_in_use()? {
        let place = |sites: &[Settings]| {
            let site = sites.iter().find(|site| site.name == name)?.site().ok()?;
            Some((site.scheduler, site.ssh, site.workdir))
        };
        if place(old) != place(new) {
            let dir = quote(store.dir().to_string());
            return Err(Problem::new("it may still have pilots, so it cannot be dropped or moved")
                .remedy(format!("remove them with `coaster cancel {dir}`, and then resume")))
            .at(format_args!("site {name}"));
        }
    }
    Ok(())
}
