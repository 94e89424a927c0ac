//! Tasks' declared files: made ready before a start, and collected after a success. Where a site
//! copies them that is `staging`, and elsewhere `declared`. Neither blocks the worker's thread.

mod declared;
mod staging;
mod strays;

use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::files::{Entry, Transfer};
use coaster_protocol::transfer::{Fetcher, FileSource, blocking};
use coaster_protocol::{Outcome, Program, Trouble};
use declared::Versions;
use rustc_hash::FxHashMap;
use staging::{Staging, is_about_room};
use strays::Contents;
use tempfile::TempDir;
use tokio::task::{AbortHandle, JoinSet};

use crate::shared::Shared;
use crate::state::Ticket;
use crate::threads::off_thread;

pub(crate) struct Files {
    /// Nothing that a task leaves on this node will ever be seen.
    is_apart: bool,
    staging: Option<Rc<Staging>>,
    tickets: FxHashMap<Ticket, Preparation>,
    work: JoinSet<(Ticket, Result<Preparation, Trouble>)>,
}

enum Preparation {
    UnderWay(AbortHandle),
    /// The task's own directory, with copies of its inputs, and its contents if it may not add to them.
    Staged(TempDir, Option<Arc<Contents>>),
    /// Its outputs as they were before it.
    Checked(Versions),
}

/// What is to be done about a task's outputs, should it succeed.
pub(crate) struct Outputs {
    program: Arc<Program>,
    directory: PathBuf,
    way: Way,
}

enum Way {
    List(FileSource),
    Check(Versions),
    /// It declares none, and so must have made none.
    Forbid(Arc<Contents>),
}

impl Files {
    pub(crate) fn new(is_apart: bool) -> Files {
        Files { is_apart, staging: None, tickets: FxHashMap::default(), work: JoinSet::new() }
    }

    /// For each new link. `cache_size` is present where files are copied.
    pub(crate) fn welcome(
        &mut self,
        cache_size: Option<u64>,
        scratch: &Path,
        shared: &Rc<Shared>,
    ) -> io::Result<()> {
        if let Some(staging) = &self.staging {
            staging.fetcher.ask_again(());
        } else if let Some(limit) = cache_size {
            let shared = shared.clone();
            let fetcher = Fetcher::new(move |(), transfer| shared.send_transfer(transfer));
            self.staging = Some(Rc::new(Staging::new(scratch, limit, fetcher)?));
        }
        Ok(())
    }

    pub(crate) fn transfer(&self, transfer: Transfer, shared: &Rc<Shared>) {
        let Some(staging) = &self.staging else { return };
        match transfer {
            Transfer::Piece { id, bytes } => staging.fetcher.answered(id, bytes),
            // The core's window bounds how many of these there are at once.
            Transfer::Fetch { id, blob, offset } => {
                let (source, shared) = (staging.source.clone(), shared.clone());
                tokio::task::spawn_local(async move {
                    let bytes = source.read(blob, offset).await;
                    shared.send_transfer(Transfer::Piece { id, bytes });
                });
            }
        }
    }

    pub(crate) fn stage(&mut self, ticket: Ticket, program: &Program, inputs: Vec<Entry>) {
        let Some(staging) = self.staging.clone() else { return };
        let outputs = declared::outputs(program).to_vec();
        let must_write_nothing = self.is_apart && outputs.is_empty();
        self.begin(ticket, async move {
            let prepared = staging.prepare(inputs, outputs, must_write_nothing).await;
            let (directory, contents) = prepared.map_err(|why| {
                let trouble = if is_about_room(&why) { Trouble::NoRoom } else { Trouble::Other };
                trouble(format!("input {why}"))
            })?;
            Ok(Preparation::Staged(directory, contents.map(Arc::new)))
        });
    }

    pub(crate) fn check(
        &mut self,
        ticket: Ticket,
        program: Arc<Program>,
        directory: PathBuf,
        patience: Duration,
    ) {
        self.begin(ticket, async move {
            let versions = declared::await_inputs(directory, program, patience).await;
            versions.map(Preparation::Checked).map_err(Trouble::Other)
        });
    }

    fn begin(
        &mut self,
        ticket: Ticket,
        work: impl Future<Output = Result<Preparation, Trouble>> + 'static,
    ) {
        let handle = self.work.spawn_local(async move { (ticket, work.await) });
        self.tickets.insert(ticket, Preparation::UnderWay(handle));
    }

    /// The next ticket whose work has ended, or nothing if there is no work.
    pub(crate) async fn next_prepared(&mut self) -> Option<(Ticket, Result<(), Trouble>)> {
        loop {
            match self.work.join_next().await? {
                Ok((ticket, result)) if self.tickets.remove(&ticket).is_some() => {
                    return Some((
                        ticket,
                        result.map(|done| drop(self.tickets.insert(ticket, done))),
                    ));
                }
                Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                _ => {}
            }
        }
    }

    pub(crate) fn discard(&mut self, ticket: Ticket) {
        match self.tickets.remove(&ticket) {
            Some(Preparation::UnderWay(work)) => work.abort(),
            Some(Preparation::Staged(directory, _)) => {
                tokio::task::spawn_blocking(|| drop(directory));
            }
            Some(Preparation::Checked(_)) | None => {}
        }
    }

    pub(crate) fn private_directory(&self, ticket: Ticket) -> Option<&Path> {
        match self.tickets.get(&ticket)? {
            Preparation::Staged(directory, _) => Some(directory.path()),
            _ => None,
        }
    }

    pub(crate) fn outputs(
        &self,
        ticket: Ticket,
        program: &Arc<Program>,
        directory: PathBuf,
    ) -> Option<Box<Outputs>> {
        let way = match self.tickets.get(&ticket)? {
            Preparation::Staged(_, Some(contents)) => Way::Forbid(contents.clone()),
            _ if program.files.is_none() => return None,
            Preparation::Checked(before) => Way::Check(before.clone()),
            _ => Way::List(self.staging.as_ref()?.source.clone()),
        };
        Some(Box::new(Outputs { program: program.clone(), directory, way }))
    }
}

impl Outputs {
    /// Lists them where they are copied, and checks them where they are not.
    pub(crate) async fn collect(self, outcome: &mut Outcome) {
        let Outputs { program, directory, way } = self;
        let collected = match way {
            Way::List(source) => {
                let list = move || source.list(&directory, declared::outputs(&program));
                let listed = blocking(list).await.map_err(|why| format!("output {why}"));
                listed.map(|entries| outcome.outputs = entries)
            }
            Way::Forbid(before) => blocking(move || before.refuse_changes(&directory)).await,
            Way::Check(before) => {
                let doubt = off_thread(move || before.check_outputs(&directory, &program)).await;
                doubt.map(|doubt| outcome.warning = outcome.warning.take().or(doubt))
            }
        };
        outcome.trouble = collected.err().map(Trouble::Other);
    }
}
