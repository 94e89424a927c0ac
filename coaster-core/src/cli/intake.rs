//! Getting tasks into the store: a file whole before the run starts, and stdin as it comes.

use std::collections::HashMap;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use coaster_worker::protocol::Context;
use tokio::sync::mpsc;

use crate::engine::{Event, misfit};
use crate::problem::{At, Result};
use crate::scheduler::{current_job, is_job_variable};
use crate::service::{Handle, Storage};
use crate::site::{Offer, Site};
use crate::store::{Added, Store, SubmissionId};
use crate::task::{NewTask, Shape, Tasks, Wants};

const BATCH: usize = 512;

/// The submitter's directory and environment.
pub(super) fn context() -> Result<Context> {
    let real = std::env::current_dir().at("the current directory")?;
    // The shell's name for it, links and all, is the one more likely to hold on other nodes.
    let identity = |path: &PathBuf| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let named = std::env::var_os("PWD").map(PathBuf::from);
    let directory = named
        .filter(|named| named.is_absolute() && identity(named) == identity(&real))
        .unwrap_or(real);
    let is_inside_job = current_job().is_some();
    let env = std::env::vars_os()
        .filter(|(name, _)| !is_job_variable(&name.to_string_lossy(), is_inside_job));
    let env = env.map(|(name, value)| (name.into_vec().into(), value.into_vec().into()));
    Ok(Context { directory: directory.into_os_string().into_vec().into(), env: env.collect() })
}

/// The tasks that were read before the run.
pub(super) struct Intake {
    pub(super) submission: SubmissionId,
    pub(super) added: Added,
    /// For each shape, the tasks with the most memory and the most time, and their lines.
    largest: HashMap<Shape, [(Wants, u64); 2]>,
    origin: String,
    /// What stdin has yet to bring.
    pub(super) rest: Option<Tasks>,
}

impl Intake {
    /// Of stdin it reads only the first task, so that plainly wrong input starts no pilot.
    pub(super) fn read(mut tasks: Tasks, defaults: &Wants, store: &mut Store) -> Result<Intake> {
        let submission = store.add_submission(&context()?, defaults)?;
        let (mut added, mut largest) = (Added::new(), HashMap::new());
        loop {
            let batch = tasks.stream.by_ref().take(if tasks.is_stdin { 1 } else { BATCH });
            let batch: Vec<NewTask> = batch.collect::<Result<_>>()?;
            let is_last = batch.is_empty();
            for alike in batch.chunk_by(|a, b| a.wants == b.wants) {
                let sample = (alike[0].wants.or(defaults), alike[0].line);
                let [by_memory, by_time] = largest
                    .entry(sample.0.shape())
                    .or_insert_with(|| [sample.clone(), sample.clone()]);
                if sample.0.memory > by_memory.0.memory {
                    by_memory.clone_from(&sample);
                }
                if sample.0.time > by_time.0.time {
                    *by_time = sample;
                }
            }
            store.add_tasks(submission, batch, &mut added)?;
            if is_last || tasks.is_stdin {
                let origin = tasks.origin.clone();
                return Ok(Intake {
                    submission,
                    added,
                    largest,
                    origin,
                    rest: (!is_last).then_some(tasks),
                });
            }
        }
    }

    /// Refuses the first task that no site could hold.
    pub(super) fn check_fit<'a>(
        &self,
        sites: impl Iterator<Item = (&'a Site, Option<&'a Offer>)> + Clone,
    ) -> Result<()> {
        let misfits = self
            .largest
            .values()
            .flatten()
            .filter_map(|(wants, line)| Some((line, misfit(wants, sites.clone())?)));
        match misfits.min_by_key(|&(line, _)| line) {
            Some((line, problem)) => Err(problem.at(format_args!("{}{line}", self.origin))),
            None => Ok(()),
        }
    }
}

/// Feeds the run from stdin. A bad line ends the input; the tasks before it still run.
pub(super) async fn stream(
    tasks: Tasks,
    submission: SubmissionId,
    storage: Storage,
    handle: Handle,
) -> Result<()> {
    let (sender, mut receiver) = mpsc::channel(BATCH);
    let feed = async {
        let read = move || {
            tasks.stream.into_iter().try_for_each(|task| sender.blocking_send(task).map_err(drop))
        };
        std::thread::Builder::new().name("stdin".to_owned()).spawn(read)?;
        let mut lines = Vec::new();
        while receiver.recv_many(&mut lines, BATCH).await > 0 {
            let mut batch = Vec::new();
            let read = lines
                .drain(..)
                .try_for_each(|task: Result<NewTask>| task.map(|task| batch.push(task)));
            storage.add(submission, batch).await?;
            read?;
        }
        Ok(())
    };
    let fed = feed.await;
    handle.send(Event::InputClosed);
    fed
}
