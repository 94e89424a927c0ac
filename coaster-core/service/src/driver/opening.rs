//! A run that this process owns, and whose core has not started.

use std::path::Path;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::task::Requirements;
use coaster_engine::text::quote;
use coaster_protocol::Context;
use serde::Serialize;

use super::signals::Signals;
use crate::intake::{NewTask, Origin, Samples};
use crate::net::ownership::Ownership;
use crate::net::presence::Vacancy;
use crate::scheduler::Surroundings;
use crate::store::{Mended, RunDir, RunRecord, Store};

/// What the program keeps in a run for its own use.
#[derive(Clone, Copy)]
pub enum Note {
    Invocation,
    TaskFiles,
    AwaitsStdin,
    IsService,
    /// How many tasks were cancelled since their lines had left the task file.
    Retired,
    /// How it was started.
    Start,
    /// The keys that sites were given while it was live.
    ChangedKeys,
    /// A service was told to stop.
    IsStopping,
}

impl Note {
    pub(super) fn key(self) -> &'static str {
        match self {
            Note::Invocation => "invocation",
            Note::TaskFiles => "task_files",
            Note::AwaitsStdin => "awaits_stdin",
            Note::IsService => "is_service",
            Note::Retired => "retired",
            Note::Start => "start",
            Note::ChangedKeys => "changed_keys",
            Note::IsStopping => "is_stopping",
        }
    }
}

/// Its changes are kept only once it is prepared.
pub struct Opening {
    pub(super) record: RunRecord,
    pub(super) store: Store,
    /// Absent in a dry run.
    pub(super) ownership: Option<Ownership>,
    /// Its tasks come from an edited file, and take the place of those that it has.
    pub(super) is_mending: bool,
    pub(super) samples: Samples,
    /// Names the tasks' source in a refusal, before a line's number.
    pub(super) origin: String,
    /// The variables for its pilots and its scheduler's commands.
    pub surroundings: Surroundings,
}

impl Opening {
    pub(super) fn new(record: RunRecord, store: Store, ownership: Option<Ownership>) -> Opening {
        let (is_mending, samples, origin) = Default::default();
        Opening {
            record,
            store,
            ownership,
            is_mending,
            samples,
            origin,
            surroundings: Surroundings::now(),
        }
    }

    /// A new run at `path`, or the next numbered one. Also returns what takes it back.
    pub async fn create(
        path: Option<&Path>,
        record: RunRecord,
    ) -> Result<(Opening, impl Fn() + use<>)> {
        let (dir, ownership) = claim(path, &record).await?;
        let (fence, store) = (ownership.fence(), Store::create(&dir, &record));
        let discard = move || {
            if fence.loss().is_none() {
                dir.discard();
            }
        };
        Ok((Opening::new(record, store.inspect_err(|_| discard())?, Some(ownership)), discard))
    }

    /// One that has no directory, and leaves nothing behind.
    pub fn for_dry_run(record: RunRecord) -> Result<Opening> {
        let store = Store::nameless(&record)?;
        Ok(Opening::new(record, store, None))
    }

    pub fn add(&mut self, origin: &Origin, tasks: Vec<NewTask>) -> Result<()> {
        for alike in tasks.chunk_by(|a, b| a.requirements == b.requirements) {
            self.samples.add(&alike[0].requirements.or(&origin.defaults), alike[0].line);
        }
        match self.is_mending {
            true => self.store.add_lines(origin, tasks),
            false => self.store.add_tasks(origin, tasks),
        }
    }

    /// Follows the last `add`. Fails if the tasks wait for one that is unknown, or for each other.
    pub fn end_input(&mut self, origin: &Origin) -> Result<Option<Mended>> {
        self.origin.clone_from(&origin.source);
        if !self.is_mending {
            return self.store.link(&origin.source)?.map(|()| None);
        }
        let mended = self.store.finish_mending(origin)?;
        // A worker's result would be taken for that of the new command.
        if mended.changed + mended.outdated + mended.removed > 0
            && !self.store.sites_in_use()?.is_empty()
        {
            let dir = quote(self.store.dir().to_string());
            return Err(Problem::new(format!("{dir} has pilots that may still run its old tasks"))
                .remedy(format!(
                    "finish it with `coaster resume {dir}`, or end them with `coaster cancel {dir}`"
                )));
        }
        self.store.reopen(&Requirements::default(), |_, _| ())?;
        Ok(Some(mended))
    }

    pub fn note(&mut self, note: Note, value: &impl Serialize) -> Result<()> {
        self.store.set_meta(note.key(), value)
    }

    /// Shows `change` what each submission with unfinished tasks shares, and keeps the
    /// environment and the umask that it returns.
    pub fn review_contexts(
        &mut self,
        change: impl FnMut(&Context) -> Option<Context>,
    ) -> Result<()> {
        self.store.review_contexts(change)
    }

    pub(super) fn take_ownership(&mut self) -> Result<Ownership> {
        self.ownership.take().ok_or_else(|| Problem::new("a dry run cannot start"))
    }
}

/// A directory for a new run, which may be one that an earlier core left before it had started.
async fn claim(path: Option<&Path>, record: &RunRecord) -> Result<(RunDir, Ownership)> {
    let sites = record.config()?.sites;
    if let Some(dir) = path.map(RunDir::at).transpose()?.filter(RunDir::is_unstarted) {
        let vacancy = Vacancy::confirm(&dir).await.map_err(|_| dir.in_use())?;
        dir.make_folders()?;
        let ownership = Ownership::claim(&dir, vacancy, &sites)?;
        if !dir.is_unstarted() {
            return Err(dir.in_use());
        }
        dir.remove_record();
        return Ok((dir, ownership));
    }
    // From here on, a signal must leave nothing behind.
    Signals::catch()?;
    let dir = RunDir::create(path)?;
    let ownership =
        Ownership::claim(&dir, Vacancy::default(), &sites).inspect_err(|_| dir.discard())?;
    Ok((dir, ownership))
}
