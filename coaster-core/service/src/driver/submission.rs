//! Tasks on their way into the store. All of a submission is gathered first, so that it is taken
//! whole or not at all.

use std::fs::File;
use std::io::{BufReader, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use coaster_engine::problem::{At, Problem, Result};
use coaster_protocol::{TaskId, link};

use crate::intake::{Bulk, NewBundle, NewTask, Origin};
use crate::store::Store;

/// All batches but the last, in a file with no name.
#[derive(Default)]
pub(super) struct Draft {
    file: Option<File>,
    batches: u64,
    bulk: Bulk,
}

pub(super) struct Submission {
    origin: Arc<Origin>,
    earlier: Draft,
    last: Vec<NewTask>,
    bundle: Option<Box<NewBundle>>,
}

impl Draft {
    /// Blocks.
    pub(super) fn add(
        mut self,
        origin: &Origin,
        tasks: &[NewTask],
        folder: &Path,
    ) -> Result<Draft> {
        self.bulk.add(tasks, &origin.defaults)?;
        let mut frame = Vec::new();
        link::encode(&tasks, &mut frame);
        let mut file =
            self.file.map_or_else(|| tempfile::tempfile_in(folder), Ok).at(folder.display())?;
        file.write_all(&frame).at(folder.display())?;
        Ok(Draft { file: Some(file), batches: self.batches + 1, ..self })
    }

    pub(super) fn finish(mut self, origin: Arc<Origin>, last: Vec<NewTask>) -> Result<Submission> {
        self.bulk.add(&last, &origin.defaults)?;
        Ok(Submission { origin, earlier: self, last, bundle: None })
    }
}

impl Submission {
    pub(super) fn of_bundle(origin: Origin, bundle: Box<NewBundle>) -> Result<Submission> {
        let mut earlier = Draft::default();
        earlier.bulk.tasks = bundle.count.checked_sub(1).ok_or(Problem::new("no task"))?.into();
        earlier.bulk.add(std::slice::from_ref(&bundle.each), &origin.defaults)?;
        Ok(Submission { origin: origin.into(), earlier, last: Vec::new(), bundle: Some(bundle) })
    }

    pub(super) fn bulk(&self) -> &Bulk {
        &self.earlier.bulk
    }

    /// Returns the first id, or why the tasks are refused.
    pub(super) fn insert(self, store: &mut Store) -> Result<Result<TaskId>> {
        store.submit(&self.origin.source, |store| {
            if let Some(mut file) = self.earlier.file {
                file.rewind()?;
                let mut file = BufReader::new(file);
                for _ in 0..self.earlier.batches {
                    store.insert(&self.origin, link::decode(&mut file)?)?;
                }
            }
            match self.bundle {
                Some(bundle) => store.insert_bundle(&self.origin, *bundle),
                None => store.insert(&self.origin, self.last),
            }
        })
    }
}
