//! Tasks on their way into the store. All of a submission is gathered first, so that it is taken
//! whole or not at all.

use std::fs::File;
use std::io::{BufReader, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use coaster_engine::problem::{At, Result};
use coaster_protocol::{TaskId, link};

use crate::intake::{Bulk, NewTask, Origin};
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
        Ok(Submission { origin, earlier: self, last })
    }
}

impl Submission {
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
            store.insert(&self.origin, self.last)
        })
    }
}
