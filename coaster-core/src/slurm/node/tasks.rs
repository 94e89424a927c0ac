//! A step's tasks on one node, for `srun` itself or for its deputy there.

use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;

use bstr::BString;
use coaster_protocol::{Exit, Stream};
use coaster_worker::descendants;
use rustix::process::{Pid, Signal, kill_process, kill_process_group, test_kill_process_group};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStdin, Command};
use tokio::sync::{broadcast, mpsc, watch};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use super::allocation::Node;
use super::seating::Seat;
use super::trampoline::{self, exit_of};
use super::variables::Environment;
use crate::slurm::limits::Limits;

pub(super) const CHUNK: usize = 32 << 10;

/// Tasks share these, and one may fall so many behind before it holds the others up.
pub(super) type Chunk = Rc<[u8]>;
pub(super) const CHUNKS_BEHIND: usize = 2048;

/// How long the other processes of a script or a task may outlast it. Slurm gives them none, which
/// can cut the end off `| tee log`.
pub(super) const LINGER: Duration = Duration::from_millis(500);

/// More than a pipe holds. What comes after them is from a process that has left its task's group.
const LAST_CHUNKS: usize = 64;

/// Which tasks read the stdin of `srun`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(in crate::slurm) enum Input {
    All,
    One(u32),
    None,
}

/// All that the tasks of a step need, on any node.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Orders {
    pub(super) command: Vec<OsString>,
    pub(super) directory: PathBuf,
    pub(super) variables: Environment,
    pub(super) devices: Environment,
    pub(super) gpus_per_task: u32,
    pub(super) is_exact: bool,
    pub(super) seats: Vec<(Seat, Node)>,
    pub(super) input: Input,
    pub(super) umask: u32,
    pub(super) limits: Limits,
    pub(super) look_alikes: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    Output(u32, Stream, BString),
    /// It follows all of the task's output.
    Ended(u32, Exit),
}

impl Orders {
    /// Of each seat in turn.
    pub(super) fn ranks(&self) -> impl Iterator<Item = Range<u32>> {
        self.seats
            .iter()
            .scan(0, |next, (seat, _)| Some(std::mem::replace(next, *next + seat.tasks)..*next))
    }

    /// Its place among the step's, and all the ranks on it.
    pub(super) fn seat_of(&self, rank: u32) -> (usize, Range<u32>) {
        self.ranks().enumerate().find(|(_, ranks)| ranks.contains(&rank)).unwrap_or_default()
    }

    pub(super) fn reads_input(&self, rank: u32) -> bool {
        self.input == Input::All || self.input == Input::One(rank)
    }

    pub(super) fn command_for(&self, rank: u32) -> Command {
        let (place, ranks) = self.seat_of(rank);
        let ((seat, node), local) = (&self.seats[place], rank - ranks.start);
        let mut variables = self.variables.clone();
        variables.set("SLURM_PROCID", rank);
        variables.set("SLURM_LOCALID", local);
        variables.set("SLURM_NODEID", place);
        variables.set("SLURM_GTIDS", Vec::from_iter(ranks.map(|it| it.to_string())).join(","));
        variables.set("SLURM_CPUS_ON_NODE", if self.is_exact { seat.cpus } else { node.cpus });
        variables.set("SLURMD_NODENAME", &node.name);
        variables.set("SLURM_TOPOLOGY_ADDR", &node.name);
        let gpus = match self.gpus_per_task as usize {
            _ if seat.gpus.is_empty() => Vec::from_iter(0..node.gpus),
            0 => seat.gpus.clone(),
            each => seat.gpus.iter().copied().skip(local as usize * each).take(each).collect(),
        };
        if !gpus.is_empty() {
            variables.add(self.devices.narrowed(&gpus));
            variables.set("SLURM_GPUS_ON_NODE", gpus.len());
        }
        let mut command = trampoline::command(self.command.iter().cloned(), &variables);
        command.current_dir(&self.directory);
        command.into()
    }
}

/// Returns where their input goes, in chunks. It ends when those are dropped.
pub(super) fn start(
    orders: &Orders,
    ranks: Range<u32>,
    signals: &broadcast::Sender<i32>,
    events: &mpsc::Sender<Event>,
) -> io::Result<Vec<mpsc::Sender<Chunk>>> {
    let mut inputs = Vec::new();
    for rank in ranks {
        let stdin = if orders.reads_input(rank) { Stdio::piped() } else { Stdio::null() };
        let mut command = orders.command_for(rank);
        let mut child =
            command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        if let Some(stdin) = child.stdin.take() {
            let (input, chunks) = mpsc::channel(CHUNKS_BEHIND);
            inputs.push(input);
            spawn_local(feed(stdin, chunks));
        }
        spawn_local(attend(rank, child, signals.subscribe(), events.clone()));
    }
    Ok(inputs)
}

async fn feed(mut stdin: ChildStdin, mut chunks: mpsc::Receiver<Chunk>) {
    while let Some(chunk) = chunks.recv().await
        && stdin.write_all(&chunk).await.is_ok()
    {}
}

pub(super) async fn attend(
    rank: u32,
    mut child: Child,
    mut signals: broadcast::Receiver<i32>,
    events: mpsc::Sender<Event>,
) {
    let (has_ended, end) = watch::channel(false);
    let stdout = pump(
        child.stdout.take(),
        |it| Event::Output(rank, Stream::Stdout, it),
        &events,
        end.clone(),
    );
    let stderr =
        pump(child.stderr.take(), |it| Event::Output(rank, Stream::Stderr, it), &events, end);
    let pid = child.id().and_then(|pid| Pid::from_raw(pid as i32));
    let wait = async {
        loop {
            tokio::select! {
                status = child.wait() => {
                    if let Some(group) = pid {
                        end_group(group).await;
                    }
                    has_ended.send_replace(true);
                    return status.map_or(Exit::Code(1), exit_of);
                }
                Ok(number) = signals.recv() => {
                    if let Some((pid, signal)) = pid.zip(Signal::from_named_raw(number)) {
                        for pid in [pid].into_iter().chain(descendants(pid)) {
                            let _ = kill_process(pid, signal);
                        }
                    }
                }
            }
        }
    };
    let (exit, (), ()) = tokio::join!(wait, stdout, stderr);
    let _ = events.send(Event::Ended(rank, exit)).await;
}

async fn pump(
    pipe: Option<impl AsyncRead + Unpin>,
    event: impl Fn(BString) -> Event,
    events: &mpsc::Sender<Event>,
    mut end: watch::Receiver<bool>,
) {
    let (Some(mut pipe), mut buffer, mut left) = (pipe, vec![0; CHUNK], LAST_CHUNKS) else {
        return;
    };
    let has_ended = end.clone();
    let mut silence = std::pin::pin!(async {
        let _ = end.wait_for(|has_ended| *has_ended).await;
        sleep(LINGER).await;
    });
    while left > 0 {
        let length = tokio::select! {
            biased;
            length = pipe.read(&mut buffer) => length.unwrap_or(0),
            () = &mut silence => 0,
        };
        if length == 0 || events.send(event(buffer[..length].into())).await.is_err() {
            return;
        }
        left -= usize::from(*has_ended.borrow());
    }
}

async fn end_group(group: Pid) {
    let began = Instant::now();
    while test_kill_process_group(group).is_ok() {
        if began.elapsed() >= LINGER {
            let _ = kill_process_group(group, Signal::KILL);
            return;
        }
        sleep(LINGER / 50).await;
    }
}
