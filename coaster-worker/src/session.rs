//! The worker's life: find the core, obey it, find it again when the link breaks, and leave.

use std::cell::{Cell, OnceCell};
use std::convert::Infallible;
use std::io;
use std::path::Path;
use std::time::Duration;

use coaster_protocol::access::{Access, OwnerState};
use coaster_protocol::dial::dial;
use coaster_protocol::files::Transfer;
use coaster_protocol::link::{self, Caller, Link};
use coaster_protocol::{
    FromWorker, Hello, KILL_GRACE, LINGER, PilotId, SILENCE, ToWorker, WorkerId,
};
use tokio::io::AsyncWrite;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::guardian::EndSignals;
use crate::outbox::Outbox;
use crate::runner::Runner;
use crate::{Options, log, until};

/// New files can be slow to show on another NFS client; a wrong network never mends.
const FIRST_CONTACT: Duration = Duration::from_secs(15);

pub(crate) async fn serve(options: &Options, scratch: &Path) -> io::Result<()> {
    let mut ending = EndSignals::new()?;

    let runner = Runner::new(options.node_name(), scratch)?;
    let session = Session {
        options,
        // Starting a task changes the current directory.
        access: Access(std::path::absolute(&options.access)?),
        id: WorkerId(fastrand::i64(1..)),
        runner: &runner,
        dismissed: Notify::new(),
        is_leaving: Cell::new(false),
        first_key: OnceCell::new(),
    };
    let deadline = options.time_left().and_then(|left| Instant::now().checked_add(left));
    let (tasks, talk) = (runner.run(), session.stay_in_touch());
    tokio::pin!(tasks, talk);
    tokio::select! {
        // A task may answer the same signal by exiting 0, with its work cut short.
        biased;
        () = ending.next() => {}
        failure = &mut tasks => return failure,
        parting = &mut talk => {
            runner.close();
            return tasks.await.and(parting);
        }
        () = session.dismissed.notified() => {}
        () = until(deadline) => {}
    }
    session.is_leaving.set(true);
    runner.close();
    tokio::select! {
        stopped = &mut tasks => stopped?,
        _ = &mut talk => return tasks.await,
    }
    tokio::select! {
        biased;
        _ = talk => {}
        _ = timeout(KILL_GRACE, runner.outbox.all_acknowledged()) => {}
    }
    Ok(())
}

struct Session<'a> {
    options: &'a Options,
    access: Access,
    id: WorkerId,
    runner: &'a Runner,
    dismissed: Notify,
    is_leaving: Cell<bool>,
    first_key: OnceCell<String>,
}

impl Session<'_> {
    /// Returns when the worker is no longer wanted, or has been an orphan for too long.
    async fn stay_in_touch(&self) -> io::Result<()> {
        let mut patience = FIRST_CONTACT;
        let mut idle_since = Instant::now();
        let mut pause = Duration::ZERO;
        let (mut is_orphan, first_beat) = (false, self.access.heartbeat());
        let orphan_timeout = Duration::from_secs(self.options.orphan_timeout);
        loop {
            sleep_if_any(pause).await;
            let error = match self.connect().await {
                Ok(None) => return Ok(()),
                Ok(Some(link)) => match self.converse(link).await {
                    Err(_) if self.is_leaving.get() => return Ok(()),
                    Err(error) if error.kind() == io::ErrorKind::Unsupported => return Err(error),
                    Err(error) => {
                        log(format_args!("lost the core: {error}"));
                        (patience, is_orphan) = (orphan_timeout, true);
                        (idle_since, pause) = (Instant::now(), Duration::ZERO);
                        error
                    }
                },
                Err(error) if error.kind() == io::ErrorKind::Unsupported => return Err(error),
                Err(error) => error,
            };
            // Tasks that are blocked on their output would never end.
            if !self.runner.keep_only_running().is_empty() && self.runner.outbox.has_room() {
                idle_since = Instant::now();
            } else if idle_since.elapsed() >= patience {
                // A core whose heartbeat stands still is dead, and not out of reach.
                let is_dead = first_beat.is_some() && first_beat == self.access.heartbeat();
                if is_orphan || !is_dead || orphan_timeout <= patience {
                    return Err(error);
                }
                log(format_args!("waiting for the run to be resumed: {error}"));
                (patience, is_orphan) = (orphan_timeout, true);
            }
            let jitter = Duration::from_millis(fastrand::u64(20..100));
            pause = (pause * 3 / 2).min(Duration::from_secs(2)) + jitter;
        }
    }

    /// No link means that the run has ended.
    async fn connect(&self) -> io::Result<Option<Link>> {
        let (_, owner) = self.access.owner()?;
        if self.access.pem().is_ok_and(|key| *self.first_key.get_or_init(|| key.clone()) != key) {
            let words = "the run's directory is now another run's";
            return Err(io::Error::new(io::ErrorKind::Unsupported, words));
        }
        match owner.state {
            OwnerState::Ended => Ok(None),
            OwnerState::Left => {
                Err(io::Error::other("the core left, and none has resumed the run"))
            }
            OwnerState::Running => Ok(Some(dial(&owner, &self.access.key()?).await?.0)),
        }
    }

    /// Returns only when the link breaks.
    async fn converse(&self, link: Link) -> io::Result<Infallible> {
        let Link { mut reader, mut writer } = link;
        link::send(&mut writer, &Caller::Worker(self.hello())).await?;
        if self.is_leaving.get() {
            self.runner.outbox.say(&FromWorker::Leaving);
        }
        // A new core must look our tasks up before it can take their results.
        let welcomed = Notify::new();
        let listen = async {
            loop {
                for message in timeout(SILENCE, reader.receive_batch()).await?? {
                    if matches!(message, ToWorker::Welcome { .. }) {
                        welcomed.notify_one();
                    }
                    self.obey(message)?;
                }
            }
        };
        tokio::select! {
            biased;
            broken = listen => broken,
            broken = async { welcomed.notified().await; speak(&self.runner.outbox, &mut writer).await } => broken,
        }
    }

    fn hello(&self) -> Hello {
        let (acknowledged, mut holding) = self.runner.outbox.rewind();
        holding.extend(self.runner.keep_only_running());
        Hello {
            worker: self.id,
            pilot: self.options.pilot.map(PilotId),
            node: self.options.node_name(),
            is_node_named: self.options.node.is_some(),
            site: self.options.site.clone(),
            grant: self.options.grant(),
            time_left: self.options.time_left(),
            holding,
            acknowledged,
        }
    }

    fn obey(&self, message: ToWorker) -> io::Result<()> {
        let (runner, outbox) = (self.runner, &self.runner.outbox);
        match message {
            ToWorker::Welcome { capacity, env, cache_size, background_timeout } => {
                let unfit = |error| {
                    io::Error::new(
                        io::ErrorKind::Unsupported,
                        format!("cannot stage files: {error}"),
                    )
                };
                runner.configure(capacity, env, cache_size, background_timeout).map_err(unfit)?;
            }
            ToWorker::Inputs(attempt, inputs) => runner.list_inputs(attempt, inputs),
            ToWorker::Transfer(transfer) => self.transfer(transfer),
            ToWorker::Context(context) => runner.enter(&context),
            ToWorker::Run(assignment) => runner.assign(assignment),
            ToWorker::Recall(tasks) => outbox.say(&FromWorker::Returned(runner.recall(tasks))),
            ToWorker::Kill(task) => match runner.recall(vec![task]) {
                returned if returned.is_empty() => runner.kill(task),
                returned => outbox.say(&FromWorker::Returned(returned)),
            },
            ToWorker::Ack(count) => runner.acknowledge(count),
            ToWorker::Ping => outbox.say(&FromWorker::Pong),
            ToWorker::Dismiss => {
                self.is_leaving.set(true);
                self.dismissed.notify_one();
            }
        }
        Ok(())
    }

    fn transfer(&self, transfer: Transfer) {
        let Some(staging) = self.runner.staging.get() else { return };
        match transfer {
            Transfer::Piece { id, bytes } => staging.fetcher.answered(id, bytes),
            Transfer::Fetch { id, blob, offset } => {
                let (shelf, outbox) = (staging.shelf.clone(), self.runner.outbox.clone());
                tokio::task::spawn_local(async move {
                    outbox.say(&FromWorker::Transfer(Transfer::Piece {
                        id,
                        bytes: shelf.read(blob, offset).await,
                    }));
                });
            }
        }
    }
}

async fn speak(outbox: &Outbox, writer: &mut (impl AsyncWrite + Unpin)) -> io::Result<Infallible> {
    let mut buffer = Vec::new();
    loop {
        outbox.filled.notified().await;
        let _ = timeout(LINGER, outbox.hurry.notified()).await;
        loop {
            outbox.take(&mut buffer)?;
            if buffer.is_empty() {
                break;
            }
            link::write(writer, &buffer).await?;
        }
    }
}

/// Even a sleep of zero waits for the timer's next tick.
async fn sleep_if_any(pause: Duration) {
    if !pause.is_zero() {
        sleep(pause).await;
    }
}
