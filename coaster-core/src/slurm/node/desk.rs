//! The socket in a job's folder, at which its own `srun` and `scontrol` reach its shepherd. So they
//! work while the core is away, and on a remote site.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use coaster_protocol::Trouble;
use coaster_protocol::link::{self, Reader};
use coaster_protocol::variables::LOOK_ALIKE_JOB;
use rustix::process::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Notify, broadcast};

use super::allocation::Allocation;
use super::seating::{Seat, Seating, Wish};
use crate::slurm::syntax::array::JobRef;

#[derive(Serialize, Deserialize)]
enum Ask {
    /// It is answered when the step can start, and then with each signal for the step.
    Step(Wish),
    /// The answer is absent if that is another job, and otherwise says whether it may be.
    Requeue(u32, Option<Vec<u32>>),
    /// A step has lost this node.
    NodeLost(String),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Grant {
    pub(super) step: u32,
    pub(super) seats: Vec<Seat>,
    pub(super) job: Allocation,
}

pub(super) struct Desk {
    pub(super) job: Allocation,
    seating: RefCell<Seating>,
    freed: Notify,
    steps: Cell<u32>,
    signals: broadcast::Sender<i32>,
    /// The `srun` of each step that runs.
    pub(super) sruns: RefCell<Vec<Pid>>,
    /// Why the job is to end before its script does.
    pub(super) verdict: RefCell<Option<Trouble>>,
    pub(super) has_verdict: Notify,
}

/// The path of a socket may have only 107 bytes.
fn socket_in(folder: &File) -> String {
    format!("/proc/self/fd/{}/socket", folder.as_raw_fd())
}

impl Desk {
    pub(super) fn open(folder: &Path, job: Allocation) -> io::Result<Rc<Desk>> {
        let listener = UnixListener::bind(socket_in(&File::open(folder)?))?;
        let desk = Rc::new(Desk {
            seating: RefCell::new(Seating::new(job.nodes.clone())),
            job,
            freed: Notify::new(),
            steps: Cell::new(0),
            signals: broadcast::Sender::new(64),
            sruns: RefCell::default(),
            verdict: RefCell::default(),
            has_verdict: Notify::new(),
        });
        let shared = desk.clone();
        tokio::task::spawn_local(async move {
            loop {
                match listener.accept().await {
                    Ok((socket, _)) => {
                        drop(tokio::task::spawn_local(shared.clone().attend(socket)))
                    }
                    // Out of files, until a step ends.
                    Err(_) => tokio::time::sleep(std::time::Duration::from_millis(50)).await,
                }
            }
        });
        Ok(desk)
    }

    pub(super) fn signal_steps(&self, signal: i32) {
        let _ = self.signals.send(signal);
    }

    /// Returns whether the job may be.
    pub(super) fn requeue(&self) -> bool {
        if self.job.spec.may_requeue {
            self.end_job(Trouble::Requeued);
        }
        self.job.spec.may_requeue
    }

    fn end_job(&self, why: Trouble) {
        self.verdict.borrow_mut().get_or_insert(why);
        self.has_verdict.notify_one();
    }

    async fn attend(self: Rc<Self>, socket: UnixStream) -> io::Result<()> {
        let srun = socket.peer_cred()?.pid().and_then(Pid::from_raw);
        let Call { mut reader, mut writer } = Call::over(socket);
        let wish = match reader.receive().await? {
            Ask::Step(wish) => wish,
            Ask::NodeLost(node) => {
                self.end_job(Trouble::Other(format!("a step lost {node}, or could not reach it")));
                return link::send(&mut writer, &()).await;
            }
            Ask::Requeue(id, indexes) => {
                let is_us = match (indexes, self.job.element) {
                    (Some(indexes), Some((array, index))) => id == array && indexes == [index],
                    (indexes, _) => indexes.is_none() && id == self.job.id,
                };
                return link::send(&mut writer, &is_us.then(|| self.requeue())).await;
            }
        };
        let mut hang_up = std::pin::pin!(reader.receive::<()>());
        let seats = loop {
            let seats = self.seating.borrow_mut().take(&wish);
            match seats {
                Ok(Some(seats)) => break seats,
                Ok(None) => tokio::select! {
                    () = self.freed.notified() => {}
                    end = &mut hang_up => return end,
                },
                Err(why) => {
                    let why = format!("Unable to create step for job {}: {why}", self.job.id);
                    return link::send(&mut writer, &Err::<Grant, _>(why)).await;
                }
            }
        };
        let (step, mut signals) =
            (self.steps.replace(self.steps.get() + 1), self.signals.subscribe());
        self.sruns.borrow_mut().extend(srun);
        let serve = async {
            let grant = Grant { step, seats: seats.clone(), job: self.job.clone() };
            link::send(&mut writer, &Ok::<_, String>(grant)).await?;
            loop {
                if let Ok(signal) = signals.recv().await {
                    link::send(&mut writer, &signal).await?;
                }
            }
        };
        let end = tokio::select! { end = serve => end, end = hang_up => end };
        self.sruns.borrow_mut().retain(|&other| Some(other) != srun);
        self.seating.borrow_mut().give_back(&wish, &seats);
        self.freed.notify_waiters();
        end
    }
}

/// Of the job that this process is in.
pub(in crate::slurm) fn job_folder() -> Option<PathBuf> {
    std::env::var_os(LOOK_ALIKE_JOB).map(PathBuf::from)
}

pub(super) struct Call {
    reader: Reader<OwnedReadHalf>,
    writer: OwnedWriteHalf,
}

impl Call {
    fn over(socket: UnixStream) -> Call {
        let (reader, writer) = socket.into_split();
        Call { reader: Reader::new(reader), writer }
    }

    async fn make(folder: &Path, ask: &Ask) -> io::Result<Call> {
        let mut call = Call::over(UnixStream::connect(socket_in(&File::open(folder)?)).await?);
        link::send(&mut call.writer, ask).await.map(|()| call)
    }

    pub(super) async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        self.reader.receive().await
    }

    /// The step has its seats for as long as this lasts.
    pub(super) async fn for_step(folder: &Path, wish: Wish) -> io::Result<Call> {
        Call::make(folder, &Ask::Step(wish)).await
    }
}

/// Whether the job may be requeued, and so now is. Absent unless this process is in that job.
pub(in crate::slurm) async fn requeue_own(job: &JobRef) -> Option<bool> {
    let call = Call::make(&job_folder()?, &Ask::Requeue(job.id, job.indexes.clone())).await;
    call.ok()?.reader.receive().await.ok()?
}

/// Ends the job, whose script might go on as if the step's work were done. The core requeues it if
/// it has lost that node too.
pub(super) async fn report_lost(folder: &Path, node: &str) -> io::Result<()> {
    Call::make(folder, &Ask::NodeLost(node.to_owned())).await?.receive().await
}
