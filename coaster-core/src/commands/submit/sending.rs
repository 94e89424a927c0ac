//! Getting tasks to a service: a file all or none, and stdin as it comes.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::ops::RangeInclusive;

use coaster_engine::problem::{At, Result};
use coaster_protocol::TaskId;
use coaster_protocol::link::{self, Reader};
use coaster_service::api::{Error, Run};
use coaster_service::intake::{Bulk, Demands, NewTask, Origin, Samples};
use tokio::sync::mpsc;

use crate::commands::intake::{awaits_the_end, looks_ahead};
use crate::commands::say;
use crate::input::Tasks;

/// With the longest task and the largest environment, a batch still fits a frame.
const BATCH_BYTES: usize = 256 << 10;
/// So many lines of stdin are read ahead.
const LINES: usize = 256;

/// Tasks that have been checked, in bounded memory.
pub(super) struct Submission {
    spool: File,
    total: u64,
    pub(super) last_line: u64,
    demands: Demands,
}

impl Submission {
    pub(super) fn of(
        tasks: impl Iterator<Item = Result<NewTask>>,
        Origin { source, defaults, .. }: &Origin,
    ) -> Result<Submission> {
        let place = format!("a temporary file in {}", std::env::temp_dir().display());
        let mut file = BufWriter::new(tempfile::tempfile().at(&place)?);
        let mut bulk = Bulk::default();
        let (mut samples, mut total, mut frame) = (Samples::default(), 0, Vec::new());
        let mut last_line = 0;
        for task in tasks {
            let task = task?;
            bulk.add(std::slice::from_ref(&task), defaults)?;
            samples.add(&task.requirements.or(defaults), task.line);
            frame.clear();
            link::encode(&task, &mut frame);
            file.write_all(&frame).at(&place)?;
            (total, last_line) = (total + 1, task.line);
        }
        let mut spool = file.into_inner().at(&place)?;
        spool.rewind()?;
        Ok(Submission { spool, total, last_line, demands: samples.finish(source) })
    }

    /// The service stores none without the last batch. Returns their ids, if there are any.
    pub(super) async fn send(
        self,
        run: &mut Run,
        origin: &Origin,
    ) -> Result<Option<RangeInclusive<u32>>, Error> {
        run.propose(self.demands).await?;
        let mut spool = Reader::with_capacity(tokio::fs::File::from_std(self.spool), BATCH_BYTES);
        let mut left = self.total;
        while left > 0 {
            let batch: Vec<NewTask> = spool.receive_batch().await.at("a temporary file")?;
            left -= batch.len() as u64;
            if left == 0 {
                let TaskId(first) = run.submit(origin.clone(), batch).await?;
                return Ok(Some(first..=first + (self.total as u32 - 1)));
            }
            run.stage(origin.clone(), batch).await?;
        }
        Ok(None)
    }
}

/// Reads stdin on other threads. Each submission has the lines that came while the last was sent,
/// and an error ends them. The service has had so many tasks `before`.
pub(super) fn stream(
    mut tasks: Tasks,
    origin: Origin,
    before: u32,
) -> Result<mpsc::Receiver<Result<Submission>>> {
    let ((lines, mut read), (submissions, ready)) = (mpsc::channel(LINES), mpsc::channel(1));
    std::thread::Builder::new()
        .name("stdin".to_owned())
        .spawn(move || tasks.stream.by_ref().try_for_each(|task| lines.blocking_send(task).ok()))?;
    let gather = move || {
        let (mut batch, mut number) = (Vec::<Result<NewTask>>::new(), before);
        while read.blocking_recv_many(&mut batch, LINES) > 0 {
            let is_plain = |task: &Result<NewTask>| {
                number += 1;
                task.as_ref().is_ok_and(|task| !looks_ahead(task, number))
            };
            let plain = batch.iter().map(is_plain).take_while(|&it| it).count();
            submissions.blocking_send(Submission::of(batch.drain(..plain), &origin)).ok()?;
            if let Some(first) = batch.first() {
                first.iter().for_each(|first| say(awaits_the_end(&origin.source, first)));
                let rest = batch.into_iter().chain(std::iter::from_fn(|| read.blocking_recv()));
                return submissions.blocking_send(Submission::of(rest, &origin)).ok();
            }
        }
        None
    };
    std::thread::Builder::new().name("batches".to_owned()).spawn(gather)?;
    Ok(ready)
}
