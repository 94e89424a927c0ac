//! Getting tasks into the store: a file whole before the run starts, and stdin as it comes.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use coaster_engine::problem::{At, Result};
use coaster_engine::task::Requirements;
use coaster_service::driver::{Handle, Mended, Note, Opening};
use coaster_service::intake::{NewTask, Origin, Target};
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::{drift, say};
use crate::context::context;
use crate::input::{Reading, Tasks, Warnings, beware_of_signals};

const BATCH: usize = 512;
/// A batch ends at this weight too, and no more than this waits on its way from stdin.
const BATCH_BYTES: usize = 1 << 20;

pub(super) fn reading(run: Option<&Path>, may_stream: bool) -> Reading<'_> {
    let warnings = Warnings::to(|problem| say(format_args!("warning: {problem}")));
    Reading { run, may_stream, warnings }
}

/// The rest of an input that is read while the run goes on.
pub(super) struct Stdin(Tasks, Arc<Origin>);

pub(super) struct Intake {
    pub(super) opening: Opening,
    pub(super) stdin: Option<Stdin>,
    pub(super) mended: Option<Mended>,
}

/// Whether the task, which has this number, may wait for one that has yet to be read.
pub(super) fn looks_ahead(task: &NewTask, number: u32) -> bool {
    task.after.iter().any(|it| !matches!(it.target, Target::Id(id) if id.0 < number))
}

pub(super) fn awaits_the_end(source: &str, task: &NewTask) -> String {
    format!(
        "{source}{}: this task may wait for later ones, so from it on none starts until stdin ends",
        task.line
    )
}

/// Of stdin it reads only the first task, so that plainly wrong input starts no pilot. It reads on
/// another thread, so that this one hears signals.
pub(super) async fn read(
    mut tasks: Tasks,
    defaults: Requirements,
    files: Vec<PathBuf>,
    mut opening: Opening,
) -> Result<Intake> {
    let read = move || {
        let origin = Origin { source: tasks.origin.clone(), context: context()?, defaults };
        let is_whole = loop {
            let batch = next_batch(&mut tasks)?;
            let is_last = batch.is_empty();
            if let Some(first) =
                batch.first().filter(|first| tasks.is_stdin && looks_ahead(first, 1))
            {
                say(awaits_the_end(&origin.source, first));
                tasks.is_stdin = false;
            }
            opening.add(&origin, batch)?;
            if is_last || tasks.is_stdin {
                break is_last;
            }
        };
        opening.note(Note::AwaitsStdin, &!is_whole)?;
        opening.note(Note::TaskFiles, &drift::digests(&files))?;
        let mended = opening.end_input(&origin)?;
        Ok(Intake { opening, stdin: (!is_whole).then(|| Stdin(tasks, origin.into())), mended })
    };
    tokio::task::spawn_blocking(read).await?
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

impl Stdin {
    /// A bad line ends the input; the tasks before it still run.
    pub(super) async fn feed(self, core: Handle) -> Result<()> {
        let Stdin(mut tasks, origin) = self;
        let (sender, mut receiver) = mpsc::channel(BATCH);
        let feed = async {
            let was_signalled = beware_of_signals()?;
            let (room, runtime) =
                (Arc::new(Semaphore::new(BATCH_BYTES)), tokio::runtime::Handle::current());
            let (leftover, left) = oneshot::channel();
            let read = move || {
                for (number, task) in (2..).zip(tasks.stream.by_ref()) {
                    if task.as_ref().is_ok_and(|task| looks_ahead(task, number)) {
                        return drop(leftover.send(task.map(|task| (task, tasks))));
                    }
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
                let read = lines
                    .drain(..)
                    .try_for_each(|(task, _share)| task.map(|task| batch.push(task)));
                core.add(origin.clone(), batch).await?;
                read?;
            }
            if let Ok(Ok((first, mut rest))) = left.await {
                core.warn(awaits_the_end(&origin.source, &first)).await;
                let place = format!("{}{} and all after it", origin.source, first.line);
                rest.is_stdin = false;
                let batches = std::iter::repeat_with(move || next_batch(&mut rest));
                let batches = batches.take_while(|batch| !batch.as_ref().is_ok_and(Vec::is_empty));
                core.add_whole(origin, [Ok(vec![first])].into_iter().chain(batches))
                    .await
                    .at(place)?;
            }
            if !was_signalled.load(Ordering::SeqCst) {
                core.note_end_of_stdin().await;
            }
            Ok(())
        };
        let fed = feed.await;
        core.close_input().await;
        fed
    }
}
