//! Getting tasks into the store: a file whole before the run starts, and stdin as it comes.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use coaster_engine::problem::{At, Result};
use coaster_engine::task::Requirements;
use coaster_protocol::Context;
use coaster_service::driver::Storage;
use coaster_service::intake::{NewTask, Origin, Samples};
use coaster_service::scheduler::Surroundings;
use coaster_service::store::{Added, Store};
use rustix::fs::Mode;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc};

use super::say;
use super::start::{More, Work};
use crate::input::{Reading, Tasks, Warnings, beware_of_signals};

const BATCH: usize = 512;
/// A batch ends at this weight too, and no more than this waits on its way from stdin.
const BATCH_BYTES: usize = 1 << 20;

/// The submitter's directory, environment and umask.
pub(super) fn context() -> Result<Context> {
    let directory = coaster_service::place::directory().at("the current directory")?;
    let surroundings = Surroundings::now();
    let bytes = |text: &OsString| text.as_bytes().into();
    let env = surroundings.users().map(|(name, value)| (bytes(name), bytes(value))).collect();
    Ok(Context { directory: bytes(&directory.into_os_string()), env, umask: Some(umask()) })
}

/// It can be read only by setting it, so for a moment it is the safest.
fn umask() -> u32 {
    let umask = rustix::process::umask(Mode::RWXG | Mode::RWXO);
    rustix::process::umask(umask);
    umask.bits()
}

pub(super) fn reading(run: Option<&Path>, may_stream: bool) -> Reading<'_> {
    let warnings = Warnings::to(|problem| say(format_args!("warning: {problem}")));
    Reading { run, may_stream, warnings }
}

/// Of stdin it reads only the first task, so that plainly wrong input starts no pilot.
pub(super) fn read(mut tasks: Tasks, defaults: Requirements, store: &mut Store) -> Result<Work> {
    let origin = Origin { context: context()?, defaults };
    let (mut added, mut samples) = (Added::new(), Samples::default());
    let is_whole = loop {
        let batch = next_batch(&mut tasks)?;
        let is_last = batch.is_empty();
        for alike in batch.chunk_by(|a, b| a.wants == b.wants) {
            samples.add(&alike[0].wants.or(&origin.defaults), alike[0].line);
        }
        store.add_tasks(&origin, batch, &mut added)?;
        if is_last || tasks.is_stdin {
            break is_last;
        }
    };
    store.set_meta("awaits_stdin", &!is_whole)?;
    let demands = samples.finish(&tasks.origin);
    Ok(Work {
        added,
        demands,
        more: if is_whole { More::Nothing } else { More::Stdin(tasks, origin.into()) },
        inherited: None,
    })
}

fn next_batch(tasks: &mut Tasks) -> Result<Vec<NewTask>> {
    let (mut batch, mut weight) = (Vec::new(), 0);
    for task in tasks.stream.by_ref().take(if tasks.is_stdin { 1 } else { BATCH }) {
        let task = task?;
        weight += task.weight();
        batch.push(task);
        if weight >= BATCH_BYTES {
            break;
        }
    }
    Ok(batch)
}

/// Feeds the run from stdin. A bad line ends the input; the tasks before it still run.
pub(super) async fn stream(tasks: Tasks, origin: Arc<Origin>, storage: Storage) -> Result<()> {
    let (sender, mut receiver) = mpsc::channel(BATCH);
    let feed = async {
        let was_signalled = beware_of_signals()?;
        let (room, runtime) = (Arc::new(Semaphore::new(BATCH_BYTES)), Handle::current());
        let read = move || {
            for task in tasks.stream {
                let weight = task.as_ref().map_or(0, NewTask::weight).min(BATCH_BYTES);
                let share = runtime.block_on(room.clone().acquire_many_owned(weight as u32));
                if sender.blocking_send((task, share)).is_err() {
                    break;
                }
            }
        };
        std::thread::Builder::new().name("stdin".to_owned()).spawn(read)?;
        let mut lines = Vec::new();
        while receiver.recv_many(&mut lines, BATCH).await > 0 {
            let mut batch = Vec::new();
            let read =
                lines.drain(..).try_for_each(|(task, _share)| task.map(|task| batch.push(task)));
            storage.add(origin.clone(), batch).await?;
            read?;
        }
        if !was_signalled.load(Ordering::SeqCst) {
            storage.note_end_of_stdin();
        }
        Ok(())
    };
    let fed = feed.await;
    storage.close_input();
    fed
}
