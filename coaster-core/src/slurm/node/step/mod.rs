//! One step of a job, as its `srun` runs it.

mod launchers;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coaster_protocol::{Exit, KILL_GRACE};
use coaster_worker::MARK_VARIABLE;
use futures_util::future::select_all;
use launchers::{Abroad, End};
use rustix::process::{Resource, Signal};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{broadcast, mpsc};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until, timeout};

use super::desk::{self, Call, Grant};
use super::seating::Wish;
use super::tasks::{self, CHUNK, Chunk, Event, Input, Orders};
use super::transcript::{Streams, Transcript};
use super::variables::{AGAINST_LONE_RANKS, Environment};
use crate::slurm::failure::{Failure, Result, tell};
use crate::slurm::limits::{self, Limits};
use crate::slurm::syntax::{hosts, pattern};

const PASSED_ON: [Signal; 6] =
    [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];

pub(in crate::slurm) struct Step {
    pub(in crate::slurm) wish: Wish,
    pub(in crate::slurm) command: Vec<OsString>,
    pub(in crate::slurm) directory: PathBuf,
    pub(in crate::slurm) variables: Environment,
    pub(in crate::slurm) input: Input,
    /// In place of stdin.
    pub(in crate::slurm) input_file: Option<std::fs::File>,
    pub(in crate::slurm) streams: Streams,
    /// Whether its tasks are the ranks of one MPI program, if the user has said.
    pub(in crate::slurm) is_mpi: Option<bool>,
    /// Its tasks are told of only the CPUs that it asked for, and not of all the job's.
    pub(in crate::slurm) is_exact: bool,
    pub(in crate::slurm) ends_on_failure: bool,
    pub(in crate::slurm) limit: Option<Duration>,
}

impl Step {
    /// Returns its exit code.
    pub(in crate::slurm) async fn run(mut self, job_folder: &Path) -> Result<u8> {
        let mut desk = Call::for_step(job_folder, self.wish.clone()).await.map_err(|error| {
            Failure::error(format_args!(
                "a step can start only from the first node of a job that runs ({error})"
            ))
        })?;
        let grant = match timeout(Duration::from_secs(2), desk.receive::<Result<Grant, String>>())
            .await
        {
            Ok(grant) => grant,
            Err(_) => {
                tell(
                    "srun: step creation temporarily disabled, retrying (Requested nodes are busy)",
                );
                desk.receive().await
            }
        };
        let grant = grant?.map_err(Failure::error)?;
        let count: u32 = grant.seats.iter().map(|seat| seat.tasks).sum();
        limits::raise(Resource::Nofile, 6 * u64::from(count) + 64);
        let is_mpi = match self.is_mpi {
            Some(false) => false,
            said if count > 1 && (said.is_some() || !grant.job.launching.mpi.is_empty()) => true,
            _ => launchers::is_linked_to_mpi(&self.command[0], &self.directory),
        };
        if !is_mpi && count > 1 && self.is_mpi.is_none() {
            AGAINST_LONE_RANKS
                .into_iter()
                .for_each(|(name, value)| self.variables.set(name, value));
        }
        // The job's default was for one task.
        if count > 1
            && self
                .variables
                .get("OMP_NUM_THREADS")
                .is_some_and(|it| Some(it) == self.variables.get("COASTER_CORES"))
        {
            self.variables.set("OMP_NUM_THREADS", self.wish.cpus_per_task);
        }
        let orders = self.orders(&grant, count);
        let transcript = Transcript::open(&self.streams, count, |name, task| {
            let (job, place) = (&grant.job, orders.seat_of(task).0);
            let facts = job.spec.facts(job.id, job.element, &orders.seats[place].1.name);
            let facts =
                pattern::Facts { node_number: place as u32, task, step: Some(grant.step), ..facts };
            self.directory.join(pattern::fill(name, facts)).to_string_lossy().into_owned()
        })?;

        let (signals, (events, heard)) = (broadcast::Sender::new(64), mpsc::channel(16));
        pass_signals_on(desk, signals.clone())?;
        let here = orders
            .ranks()
            .next()
            .filter(|_| !is_mpi && orders.seats[0].0.node == 0)
            .unwrap_or_default();
        let mut inputs = Vec::new();
        if let Some(files) = transcript.direct().filter(|_| here == (0..1)) {
            let ((stdout, stderr), mut command) = (files?, orders.command_for(0));
            match self.input_file.take() {
                _ if !orders.reads_input(0) => command.stdin(std::process::Stdio::null()),
                Some(file) => command.stdin(file),
                None => &mut command,
            };
            let child = command.stdout(stdout).stderr(stderr).spawn()?;
            spawn_local(tasks::attend(0, child, signals.subscribe(), events.clone()));
        } else {
            inputs = tasks::start(&orders, here.clone(), &signals, &events)?;
        }
        let mut abroad = None;
        if here.end < count {
            let started =
                Abroad::start(&orders, &grant, job_folder, is_mpi, &signals, &events).await?;
            inputs.append(&mut abroad.insert(started).inputs);
        }
        match self.input_file.take() {
            Some(file) => spawn_local(share_input(tokio::fs::File::from_std(file), inputs)),
            None => spawn_local(share_input(tokio::io::stdin(), inputs)),
        };
        let ending = Ending { exits: vec![None; count as usize], signals, kill_at: None, code: 0 };
        self.follow(&orders, job_folder, ending, heard, transcript, abroad).await
    }

    fn orders(&self, Grant { step, seats, job }: &Grant, count: u32) -> Orders {
        let seats =
            Vec::from_iter(seats.iter().map(|seat| (seat.clone(), job.nodes[seat.node].clone())));
        let names = hosts::compress(&Vec::from_iter(seats.iter().map(|(_, node)| &node.name)));
        let umask = crate::context::umask();
        let mut variables = self.variables.clone();
        variables.set("SLURM_STEP_ID SLURM_STEPID", step);
        variables.set("SLURM_STEP_NODELIST", names);
        variables.set("SLURM_STEP_NUM_NODES SLURM_NNODES", seats.len());
        variables.set("SLURM_STEP_NUM_TASKS SLURM_NTASKS SLURM_NPROCS", count);
        let counts = hosts::counts(seats.iter().map(|(seat, _)| seat.tasks));
        variables.set("SLURM_STEP_TASKS_PER_NODE SLURM_TASKS_PER_NODE", counts);
        variables.set("SLURM_LAUNCH_NODE_IPADDR SLURM_SRUN_COMM_HOST", &job.nodes[0].name);
        variables.set("SLURM_UMASK", format!("{umask:04o}"));
        variables.set(MARK_VARIABLE, &job.launching.mark);
        Orders {
            command: self.command.clone(),
            directory: self.directory.clone(),
            variables,
            devices: job.devices.clone(),
            gpus_per_task: self.wish.gpus.per_task,
            is_exact: self.is_exact,
            seats,
            input: self.input,
            umask,
            limits: Limits::current(),
            look_alikes: job.look_alikes.clone(),
        }
    }

    async fn follow(
        &self,
        orders: &Orders,
        job_folder: &Path,
        mut ending: Ending,
        mut heard: mpsc::Receiver<Event>,
        mut transcript: Transcript,
        mut abroad: Option<Abroad>,
    ) -> Result<u8> {
        let mut deadline = self.limit.map(|limit| Instant::now() + limit);
        let node_of = |rank| &orders.seats[orders.seat_of(rank).0].1.name;
        while ending.exits.contains(&None) || abroad.as_ref().is_some_and(Abroad::is_busy) {
            let alarm = ending.kill_at.or(deadline);
            tokio::select! {
                biased;
                () = sleep_until(alarm.unwrap_or_else(Instant::now)), if alarm.is_some() => {
                    if ending.kill_at.take().is_some() {
                        let _ = ending.signals.send(Signal::KILL.as_raw());
                        abroad.iter_mut().for_each(Abroad::give_up);
                    } else {
                        tell("srun: error: *** STEP CANCELLED DUE TO TIME LIMIT ***");
                        ending.fail(1);
                    }
                    deadline = None;
                }
                Some(event) = heard.recv() => match event {
                    Event::Output(rank, stream, bytes) => transcript.write(rank, stream, &bytes)?,
                    Event::Ended(rank, exit) => {
                        transcript.finish(rank)?;
                        if ending.note(rank, exit, node_of(rank)) && self.ends_on_failure {
                            ending.fail(0);
                        }
                    }
                },
                Some(end) = async { abroad.as_mut()?.next_end().await } => {
                    let is_expected = end.is_mpi || ending.kill_at.is_some();
                    if let Some(node) = ending.note_launcher(end).map(node_of) {
                        tell(format_args!("srun: error: {node}: its tasks were lost"));
                        if !is_expected {
                            desk::report_lost(job_folder, node).await?;
                        }
                    }
                }
            }
        }
        Ok(ending.code)
    }
}

struct Ending {
    exits: Vec<Option<Exit>>,
    signals: broadcast::Sender<i32>,
    kill_at: Option<Instant>,
    /// The highest so far.
    code: u8,
}

impl Ending {
    /// Returns whether the task has failed.
    fn note(&mut self, rank: u32, exit: Exit, node: &str) -> bool {
        self.exits[rank as usize] = Some(exit);
        let (code, words) = match exit {
            Exit::Code(0) => return false,
            Exit::Code(code) => (code, format!("Exited with exit code {code}")),
            Exit::Signal(number) => (128 + number, format!("Killed by signal {number}")),
        };
        tell(format_args!("srun: error: {node}: task {rank}: {words}"));
        self.code = self.code.max(code as u8);
        true
    }

    /// Returns the first of its tasks that is lost with it.
    fn note_launcher(&mut self, End { ranks, code, .. }: End) -> Option<u32> {
        let lost = Vec::from_iter(ranks.filter(|&rank| self.exits[rank as usize].is_none()));
        for &rank in &lost {
            self.exits[rank as usize] = Some(Exit::Code(1));
            self.fail(1);
        }
        self.code = if self.code == 0 { code } else { self.code };
        lost.first().copied()
    }

    fn fail(&mut self, code: u8) {
        self.code = self.code.max(code);
        if self.kill_at.is_none() {
            let _ = self.signals.send(Signal::TERM.as_raw());
            self.kill_at = Some(Instant::now() + KILL_GRACE);
        }
    }
}

/// Those for the step, and those that `srun` itself gets. The step ends with its shepherd.
fn pass_signals_on(mut desk: Call, signals: broadcast::Sender<i32>) -> Result<()> {
    let catch = |it: Signal| Ok((it.as_raw(), signal(SignalKind::from_raw(it.as_raw()))?));
    let mut caught: Vec<_> = PASSED_ON.into_iter().map(catch).collect::<Result<_>>()?;
    spawn_local(async move {
        loop {
            let own = caught
                .iter_mut()
                .map(|(number, it)| Box::pin(async { it.recv().await.map(|()| *number) }));
            let number = tokio::select! {
                (number, ..) = select_all(own) => number,
                number = desk.receive() => number.ok(),
            };
            let _ = signals.send(number.unwrap_or(Signal::KILL.as_raw()));
            if number.is_none() {
                return;
            }
        }
    });
    Ok(())
}

async fn share_input(mut source: impl AsyncRead + Unpin, mut inputs: Vec<mpsc::Sender<Chunk>>) {
    let mut buffer = vec![0; CHUNK];
    while !inputs.is_empty()
        && let Ok(length @ 1..) = source.read(&mut buffer).await
    {
        let chunk = Chunk::from(&buffer[..length]);
        for input in &inputs {
            let _ = input.send(chunk.clone()).await;
        }
        inputs.retain(|input| !input.is_closed());
    }
}
