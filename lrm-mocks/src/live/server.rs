//! The server's loop: connections, the clock, the call log, and faults that take time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::jobs::{Launch, Running, Task};
use super::wire::{self, Order, ToServer};
use crate::cluster::{Cluster, strikes};
use crate::dialect::{Call, Reply, Role, Step};
use crate::model::{Exit, JobId, Time};

/// A client's stdin, stdout and stderr.
pub(super) type Streams = Arc<Vec<OwnedFd>>;

/// Numbers a connection.
pub(super) type Peer = u64;

/// The agent of `exec`, which serves every node.
const LOCAL: Peer = 0;

enum Input {
    Connected(UnixStream),
    Message(Peer, ToServer, Streams),
    Closed(Peer),
    Quit,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Alarm {
    Answer(Peer),
    KillStep(Peer),
    LoseNode(usize),
}

pub(super) struct Server {
    pub(super) cluster: Cluster,
    pub(super) alarms: BTreeSet<(Time, Alarm)>,
    pub(super) running: BTreeMap<JobId, Running>,
    pub(super) launches: BTreeMap<Peer, Launch>,
    /// Steps that wait for CPUs.
    pub(super) queued_steps: BTreeMap<Peer, (Call, Step, Streams)>,
    pub(super) tasks: BTreeMap<u64, Task>,
    pub(super) last_id: u64,
    outboxes: BTreeMap<Peer, Sender<(Order, Streams)>>,
    agents: BTreeMap<String, Peer>,
    delayed: BTreeMap<Peer, (Call, Streams)>,
    /// Submissions in progress, and whether each began during another.
    submitting: BTreeMap<Peer, bool>,
    /// The earliest answer to a further one.
    next_submission: Time,
    /// Clients that wait for the end of a job.
    waiting: BTreeMap<Peer, u64>,
    log: Option<File>,
    inputs: Sender<Input>,
}

/// Serves until the returned function is called. Without a `local` agent, a node is down until
/// its own connects.
pub(super) fn start(
    cluster: Cluster,
    log: Option<File>,
    local: Option<UnixStream>,
) -> io::Result<impl FnOnce()> {
    let listener = wire::at_socket(&cluster.host.dir, UnixListener::bind)?;
    let (inputs, receiver) = mpsc::channel();
    let mut server = Server {
        cluster,
        alarms: BTreeSet::new(),
        running: BTreeMap::new(),
        launches: BTreeMap::new(),
        queued_steps: BTreeMap::new(),
        tasks: BTreeMap::new(),
        last_id: LOCAL,
        outboxes: BTreeMap::new(),
        agents: BTreeMap::new(),
        delayed: BTreeMap::new(),
        submitting: BTreeMap::new(),
        next_submission: Time::ZERO,
        waiting: BTreeMap::new(),
        log,
        inputs: inputs.clone(),
    };
    if let Some(agent) = local {
        server.attach(LOCAL, agent);
        server.welcome(LOCAL);
    } else {
        let model = &mut server.cluster.model;
        (0..model.nodes().len()).for_each(|node| model.lose_node(node));
    }
    let accepted = inputs.clone();
    thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .try_for_each(|peer| accepted.send(Input::Connected(peer)).ok())
    });
    let serving = thread::spawn(move || server.serve(&receiver));
    Ok(move || {
        let _ = inputs.send(Input::Quit);
        let _ = serving.join();
    })
}

impl Server {
    fn serve(&mut self, inputs: &Receiver<Input>) {
        let began = Instant::now();
        loop {
            let alarm = self.alarms.first().map(|alarm| alarm.0);
            let deadline = alarm.into_iter().chain(self.cluster.model.next_deadline()).min();
            let timeout = deadline.map_or(Duration::MAX, |at| at.saturating_sub(began.elapsed()));
            let input = inputs.recv_timeout(timeout).ok();
            self.cluster.model.advance(began.elapsed());
            self.act();
            match input {
                Some(Input::Connected(stream)) => {
                    self.last_id += 1;
                    self.attach(self.last_id, stream);
                }
                Some(Input::Message(peer, message, streams)) => match message {
                    ToServer::Call(call) => self.called(peer, call, streams),
                    ToServer::Node(name) => self.join(peer, name),
                    ToServer::Ended(id, result) => self.ended(id, result),
                },
                Some(Input::Closed(peer)) => self.closed(peer),
                Some(Input::Quit) => return,
                None => {}
            }
            self.ring();
            self.act();
            self.launch_queued_steps();
            self.release_waiters();
        }
    }

    /// Gives a connection a thread each way, so that no peer can stall the loop.
    fn attach(&mut self, peer: Peer, stream: UnixStream) {
        let (outbox, orders) = mpsc::channel::<(Order, Streams)>();
        self.outboxes.insert(peer, outbox);
        let (reader, inputs) = (Arc::new(stream), self.inputs.clone());
        let writer = reader.clone();
        thread::spawn(move || {
            while let Ok((message, fds)) = wire::receive(&reader) {
                let _ = inputs.send(Input::Message(peer, message, Arc::new(fds)));
            }
            let _ = inputs.send(Input::Closed(peer));
        });
        thread::spawn(move || {
            let _ = orders.iter().try_for_each(|(order, streams)| {
                wire::send(&writer, &order, &streams.iter().map(AsFd::as_fd).collect::<Vec<_>>())
            });
            let _ = writer.shutdown(Shutdown::Both);
        });
    }

    pub(super) fn send(&self, peer: Peer, order: Order, streams: Streams) {
        if let Some(outbox) = self.outboxes.get(&peer) {
            let _ = outbox.send((order, streams));
        }
    }

    pub(super) fn tell(&self, peer: Peer, order: Order) {
        self.send(peer, order, Streams::default());
    }

    pub(super) fn agent(&self, node: &str) -> Option<Peer> {
        self.agents.get(node).copied().or(self.outboxes.contains_key(&LOCAL).then_some(LOCAL))
    }

    fn welcome(&self, peer: Peer) {
        let kill_daemons = self.cluster.profile.scheduler.kill_daemons;
        self.tell(peer, Order::Welcome { kill_daemons });
    }

    fn join(&mut self, peer: Peer, name: String) {
        let Some(node) =
            self.cluster.model.node_named(&name).filter(|_| self.agent(&name).is_none())
        else {
            let refusal = format!("the cluster has no node `{name}` that lacks an agent");
            return self.tell(peer, Order::Reply(Reply::fail(1, refusal)));
        };
        self.welcome(peer);
        self.agents.insert(name, peer);
        self.cluster.model.restore_node(node);
    }

    fn closed(&mut self, peer: Peer) {
        let name = self.agents.iter().find(|agent| *agent.1 == peer).map(|agent| agent.0.clone());
        self.outboxes.remove(&peer);
        self.delayed.remove(&peer);
        self.submitting.remove(&peer);
        self.waiting.remove(&peer);
        self.queued_steps.remove(&peer);
        self.launcher_died(peer);
        if let Some(node) = name.and_then(|name| self.cluster.model.node_named(&name)) {
            self.agents.retain(|_, agent| *agent != peer);
            self.lose_node(node);
        }
        let orphans = self.tasks.iter().filter(|(_, task)| task.agent == Some(peer));
        for id in orphans.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.ended(id, Ok(Exit::Signal(9)));
        }
    }

    fn called(&mut self, peer: Peer, call: Call, streams: Streams) {
        if call.command == "lrm-mock" {
            let reply = self.control(&call.args);
            return self.tell(peer, Order::Reply(reply));
        }
        if call.input.is_some() {
            return self.answer(peer, call, streams);
        }
        let probe = self.cluster.dialect().probe_name(&call);
        let name = probe.unwrap_or(&call.command);
        self.write_log(name, &call);
        let faults = &mut self.cluster.profile.faults;
        // A probe hangs with its command, but uses up none of a count that is meant for submissions.
        let hangs = |listed: &String| {
            listed == name || (*listed == call.command && faults.hang_calls.is_none())
        };
        if faults.hang.iter().any(hangs) && faults.hang_calls.as_mut().is_none_or(strikes) {
            return;
        }
        let (delays, now) = (&self.cluster.profile.delays, self.cluster.model.now());
        let delay = match self.cluster.role(&call.command) {
            Some(Role::Submit) if probe.is_none() => {
                self.submitting.insert(peer, self.submitting.values().any(|refused| !refused));
                let delay = delays.submit.0.max(self.next_submission.saturating_sub(now));
                let gap = self.cluster.profile.limits.submit_gap.0;
                self.next_submission = now.saturating_add(delay).saturating_add(gap);
                delay
            }
            Some(Role::Status) => delays.status.0,
            _ => Duration::ZERO,
        };
        self.delayed.insert(peer, (call, streams));
        self.set_alarm(delay, Alarm::Answer(peer));
    }

    fn write_log(&mut self, name: &str, call: &Call) {
        let Some(log) = &mut self.log else { return };
        let line = serde_json::json!({
            "command": name,
            "args": call.args,
            "time": jiff::Timestamp::now().as_duration().as_secs_f64(),
            "LC_ALL": call.var("LC_ALL"),
        });
        if let Err(error) = log.write_all(format!("{line}\n").as_bytes()) {
            eprintln!("lrm-mock: cannot write the log: {error}");
        }
    }

    fn answer(&mut self, peer: Peer, call: Call, streams: Streams) {
        self.cluster.overlapping = self.submitting.get(&peer) == Some(&true);
        let mut reply = self.cluster.call(&call);
        if reply.wants.is_none() {
            self.submitting.remove(&peer);
        }
        if let Some(step) = reply.step.take() {
            self.tell(peer, Order::Started { reply, stdin: step.stdin });
            self.launch(peer, call, *step, &streams);
        } else if let Some(wait) = reply.retry_after {
            self.tell(peer, Order::Started { reply, stdin: false });
            self.delayed.insert(peer, (call, streams));
            self.set_alarm(wait, Alarm::Answer(peer));
        } else if let Some(number) = reply.wait_for {
            self.tell(peer, Order::Started { reply, stdin: false });
            self.waiting.insert(peer, number);
        } else {
            self.tell(peer, Order::Reply(reply));
        }
    }

    pub(super) fn set_alarm(&mut self, after: Duration, alarm: Alarm) {
        self.alarms.insert((self.cluster.model.now().saturating_add(after), alarm));
    }

    fn ring(&mut self) {
        let now = self.cluster.model.now();
        while let Some(&(_, alarm)) = self.alarms.first().filter(|alarm| alarm.0 <= now) {
            self.alarms.pop_first();
            match alarm {
                Alarm::Answer(peer) => {
                    if let Some((call, streams)) = self.delayed.remove(&peer) {
                        self.answer(peer, call, streams);
                    }
                }
                Alarm::KillStep(peer) => self.kill_step(peer),
                Alarm::LoseNode(node) => self.lose_node(node),
            }
        }
    }

    fn release_waiters(&mut self) {
        let model = &self.cluster.model;
        let over = |_: &Peer, number: &mut u64| model.elements(*number).all(|job| job.is_done());
        for (peer, number) in self.waiting.extract_if(.., over).collect::<Vec<_>>() {
            let code = model.elements(number).map(|job| job.exit.map_or(1, Exit::code)).max();
            self.tell(peer, Order::Reply(Reply { code: code.unwrap_or(1), ..Reply::default() }));
        }
    }
}
