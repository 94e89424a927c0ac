//! Turns the model's events and the launchers' steps into orders for the agents.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use rustix::process::Signal;

use super::faults::misconfigure;
use super::server::{Alarm, Peer, Server, Streams};
use super::wire::{Order, Target};
use crate::cluster::HEAD;
use crate::dialect::{Call, Claim, Ended, Failure, Process, Reply, Scope, Stage, Step};
use crate::model::{End, Event, Exit, JobId, State};

/// A job that has processes.
#[derive(Default)]
pub(super) struct Running {
    agents: BTreeSet<Peer>,
    stderr: Option<PathBuf>,
    script_end: Option<Result<Exit, Failure>>,
}

/// A step in progress.
pub(super) struct Launch {
    call: Call,
    step: Step,
    ends: Vec<Option<Ended>>,
}

/// A process that an agent was told to start.
pub(super) struct Task {
    pub(super) agent: Option<Peer>,
    node: String,
    job: Option<JobId>,
    unwarned: bool,
    /// Its launcher and its place in the step; `None` for a job's script.
    rank: Option<(Peer, usize)>,
}

impl Server {
    /// Carries out what the model and the last command have decided.
    pub(super) fn act(&mut self) {
        while let Some(event) = self.cluster.model.poll_event() {
            let (cluster, dialect) = (&self.cluster, self.cluster.dialect());
            match event {
                Event::Start { job, .. } => self.start(job),
                Event::Kill { job } => self.signal(job, Signal::KILL, Scope::All),
                Event::Warn { job: id } => {
                    let Some(job) = cluster.model.job(id) else { continue };
                    let (signal, scope) = dialect.warning(cluster, job);
                    self.signal(id, signal, scope);
                }
                Event::Stop { job: id, .. } => {
                    let Some(job) = cluster.model.job(id) else { continue };
                    let stderr = self.running.get(&id).and_then(|job| job.stderr.as_ref());
                    if let Some((notice, path)) = dialect.stop_notice(cluster, job).zip(stderr) {
                        let file = File::options().append(true).open(path);
                        let _ = file.and_then(|mut file| writeln!(file, "{}", notice.trim_end()));
                    }
                    self.signal(id, dialect.stop_signal(cluster, job), dialect.stop_scope());
                }
            }
        }
        for (job, signal, scope) in std::mem::take(&mut self.cluster.signals) {
            self.signal(job, signal, scope);
        }
    }

    fn start(&mut self, id: JobId) {
        let Some(job) = self.cluster.model.job(id) else { return };
        let nodes = job.shares.iter().map(|share| share.node);
        let doomed = self.cluster.profile.faults.lose_node.as_deref();
        if let Some(node) =
            nodes.into_iter().find(|&node| Some(self.cluster.node_name(node)) == doomed)
        {
            self.cluster.profile.faults.lose_node = None;
            self.set_alarm(self.cluster.profile.faults.lose_node_after.0, Alarm::LoseNode(node));
        }
        let mut process = self.cluster.dialect().script(&mut self.cluster, id);
        let bin = self.cluster.host.dir.join("bin").display().to_string();
        let path = process.env.entry("PATH".into()).or_insert("/usr/bin:/bin".into());
        if path.split(':').next() != Some(&bin) {
            *path = format!("{bin}:{path}");
        }
        misconfigure(&mut process, &self.cluster.profile.faults);
        let stderr = process.stderr.as_ref().map(|path| process.cwd.join(path));
        self.running.insert(id, Running { stderr, ..Running::default() });
        self.spawn(process, Some(id), None, false, &Streams::default());
    }

    pub(super) fn launch(&mut self, peer: Peer, call: Call, mut step: Step, streams: &Streams) {
        if !step.claims.iter().all(|claim| self.has_cpus(step.job, claim)) {
            if let Some(words) = step.if_busy {
                return self.tell(peer, Order::Reply(Reply::fail(1, words)));
            }
            self.queued_steps.insert(peer, (call, step, streams.clone()));
            return;
        }
        let (tasks, job, stdin) = (std::mem::take(&mut step.tasks), step.job, step.stdin);
        if tasks.is_empty() || job.is_some_and(|job| !self.running.contains_key(&job)) {
            let reply = match tasks.is_empty() {
                true => self.cluster.dialect().step_ended(&self.cluster, &call, &[]),
                false => Reply::fail(1, format!("{}: the job is not running", call.command)),
            };
            return self.tell(peer, Order::Reply(reply));
        }
        self.launches.insert(peer, Launch { call, step, ends: vec![None; tasks.len()] });
        for (rank, mut task) in tasks.into_iter().enumerate() {
            if job.is_some() {
                misconfigure(&mut task, &self.cluster.profile.faults);
            }
            self.spawn(task, job, Some((peer, rank)), stdin && rank == 0, streams);
        }
    }

    fn has_cpus(&self, job: Option<JobId>, wanted: &Claim) -> bool {
        let steps = self
            .launches
            .values()
            .map(|launch| &launch.step)
            .filter(|step| step.job == job && !step.overlaps);
        let claims = steps.flat_map(|step| &step.claims).filter(|claim| claim.node == wanted.node);
        claims.map(|claim| claim.cpus).sum::<u32>() + wanted.cpus <= wanted.out_of
    }

    pub(super) fn launch_queued_steps(&mut self) {
        for (peer, (call, step, streams)) in std::mem::take(&mut self.queued_steps) {
            self.launch(peer, call, step, &streams);
        }
    }

    fn spawn(
        &mut self,
        mut process: Process,
        job: Option<JobId>,
        rank: Option<(Peer, usize)>,
        stdin: bool,
        streams: &Streams,
    ) {
        let (node, mark) = (process.node.clone(), job.map(|job| self.cluster.mark(job)));
        let bin = self.cluster.host.dir.join("bin").display().to_string();
        process.env.retain(|name, _| !name.starts_with("LRM_MOCK_"));
        process.env.insert("LRM_MOCK_BIN".into(), bin);
        process.env.extend(mark.clone().map(|mark| ("LRM_MOCK_JOB".into(), mark)));
        process.env.extend((node != HEAD).then(|| ("LRM_MOCK_NODE".into(), node.clone())));
        let model = &self.cluster.model;
        let lost = model.node_named(&node).is_some_and(|node| model.nodes()[node].lost);
        let agent = self.agent(&node).filter(|_| !lost);
        self.last_id += 1;
        let id = self.last_id;
        self.tasks
            .insert(id, Task { agent, node: node.clone(), job, unwarned: process.unwarned, rank });
        let Some(agent) = agent else {
            let why = "No route to host".into();
            return self.ended(id, Err(Failure { stage: Stage::Program, path: node.into(), why }));
        };
        if let Some(running) = job.and_then(|job| self.running.get_mut(&job)) {
            running.agents.insert(agent);
        }
        let order = Order::Spawn { id, mark, process: Box::new(process), stdin };
        self.send(agent, order, streams.clone());
    }

    fn signal(&self, job: JobId, signal: Signal, scope: Scope) {
        let ours = |task: &Task| task.job == Some(job);
        match scope {
            Scope::All => {
                for &agent in self.running.get(&job).into_iter().flat_map(|job| &job.agents) {
                    let target = Target::Job(self.cluster.mark(job));
                    self.tell(agent, Order::Signal(target, signal.as_raw()));
                }
            }
            Scope::Script => {
                self.signal_tasks(signal, Target::Process, |task| {
                    ours(task) && task.rank.is_none()
                });
            }
            Scope::Steps => {
                self.signal_tasks(signal, Target::Tree, |task| ours(task) && task.rank.is_some());
            }
        }
    }

    fn signal_tasks(
        &self,
        signal: Signal,
        target: fn(u64) -> Target,
        which: impl Fn(&Task) -> bool,
    ) {
        for (&id, task) in self.tasks.iter().filter(|(_, task)| which(task)) {
            if let Some(agent) = task.agent {
                self.tell(agent, Order::Signal(target(id), signal.as_raw()));
            }
        }
    }

    pub(super) fn kill_step(&self, peer: Peer) {
        let in_step = |task: &Task| task.rank.is_some_and(|rank| rank.0 == peer);
        self.signal_tasks(Signal::KILL, Target::Tree, in_step);
    }

    pub(super) fn launcher_died(&mut self, peer: Peer) {
        let Some(Launch { step, .. }) = self.launches.remove(&peer) else { return };
        // In a job that is being stopped, the tasks keep their grace.
        let job = step.job.and_then(|job| self.cluster.model.job(job));
        if step.die_with_launcher && job.is_none_or(|job| job.state == State::Running) {
            self.kill_step(peer);
        }
    }

    pub(super) fn lose_node(&mut self, node: usize) {
        let name = self.cluster.node_name(node);
        self.signal_tasks(Signal::KILL, Target::Tree, |task| task.node == name);
        let on_node = self.tasks.values().filter(|task| task.node == name);
        let steps: BTreeSet<Peer> = on_node.filter_map(|task| Some(task.rank?.0)).collect();
        self.cluster.model.lose_node(node);
        for peer in steps {
            let Some(Launch { step, .. }) = self.launches.get(&peer) else { continue };
            let job = step.job.and_then(|job| self.cluster.model.job(job));
            if !step.survives && job.is_some_and(|job| job.state == State::Running) {
                self.kill_step(peer);
            }
        }
    }

    pub(super) fn ended(&mut self, id: u64, result: Result<Exit, Failure>) {
        let Some(task) = self.tasks.remove(&id) else { return };
        if let Some((peer, rank)) = task.rank {
            self.task_ended(peer, rank, Ended { node: task.node, result });
        } else if let Some(running) = task.job.and_then(|job| self.running.get_mut(&job)) {
            running.script_end = Some(result);
        }
        let Some(job) = task.job else { return };
        if !self.tasks.values().any(|task| task.job == Some(job)) {
            self.finish(job);
        } else if task.rank.is_none() && self.cluster.dialect().steps_get_grace() {
            self.cluster.model.stop(job, End::Finished);
        } else if task.rank.is_none() && !self.awaits_kill(job) {
            self.signal(job, Signal::KILL, Scope::All);
        }
    }

    /// Whether the job is being stopped, and has tasks that learn of it only when the grace is over.
    fn awaits_kill(&self, id: JobId) -> bool {
        self.cluster.model.job(id).is_some_and(|job| job.state != State::Running)
            && self.tasks.values().any(|task| task.job == Some(id) && task.unwarned)
    }

    fn task_ended(&mut self, peer: Peer, rank: usize, end: Ended) {
        let Some(launch) = self.launches.get_mut(&peer) else { return };
        let failed = !matches!(end.result, Ok(Exit::Code(0)));
        launch.ends[rank] = Some(end);
        if launch.ends.iter().all(Option::is_some) {
            let ends: Vec<_> = launch.ends.drain(..).flatten().collect();
            let reply = match launch.call.command.as_str() {
                "ssh" => Reply::of_tasks(&ends),
                _ => self.cluster.dialect().step_ended(&self.cluster, &launch.call, &ends),
            };
            self.launches.remove(&peer);
            self.tell(peer, Order::Reply(reply));
        } else if failed && std::mem::take(&mut launch.step.kill_on_failure) {
            self.kill_step(peer);
        } else if let Some(wait) = launch.step.wait.take() {
            self.set_alarm(wait, Alarm::KillStep(peer));
        }
    }

    fn finish(&mut self, job: JobId) {
        let Some(Running { agents, script_end, .. }) = self.running.remove(&job) else { return };
        for agent in agents {
            self.tell(agent, Order::Sweep(self.cluster.mark(job)));
        }
        let _ = fs::remove_dir_all(self.cluster.spool(job));
        match script_end.unwrap_or(Ok(Exit::Code(1))) {
            Ok(exit) => self.cluster.finish(job, exit),
            Err(failure) => self.cluster.dialect().script_failed(&mut self.cluster, job, &failure),
        }
    }
}
