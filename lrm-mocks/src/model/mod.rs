//! The scheduling model: queues, limits, placement and walltime, for one user.
//!
//! It has no process, clock or file, and no randomness, so a simulator can run it in virtual time.
//! Call `advance` with the time, make changes, drain `poll_event`, and come back at `next_deadline`.

mod limits;
mod place;
mod types;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

pub use place::Node;
use place::Pool;
pub use types::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Booted(JobId),
    Warn(JobId),
    Walltime(JobId),
    Kill(JobId),
    Retry(JobId),
    Release(JobId),
    Cycle,
}

#[derive(Clone, Debug)]
pub struct Model {
    policy: Policy,
    queues: Vec<Queue>,
    pool: Pool,
    now: Time,
    last_number: u64,
    jobs: BTreeMap<JobId, Job>,
    /// Pending and not blocked.
    waiting: BTreeSet<JobId>,
    /// How many elements of each job hold nodes.
    placed: BTreeMap<u64, u32>,
    timers: BTreeSet<(Time, Timer)>,
    due: BTreeMap<Timer, Time>,
    events: VecDeque<Event>,
}

impl Model {
    pub fn new(nodes: Vec<NodeSpec>, queues: Vec<Queue>, policy: Policy) -> Self {
        Self {
            pool: Pool::new(nodes, policy.spread),
            policy,
            queues,
            now: Time::ZERO,
            last_number: 0,
            jobs: BTreeMap::new(),
            waiting: BTreeSet::new(),
            placed: BTreeMap::new(),
            timers: BTreeSet::new(),
            due: BTreeMap::new(),
            events: VecDeque::new(),
        }
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub(crate) fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn nodes(&self) -> &[Node] {
        &self.pool.nodes
    }

    pub(crate) fn node_named(&self, name: &str) -> Option<usize> {
        self.nodes().iter().position(|node| node.spec.name == name)
    }

    pub fn queues(&self) -> &[Queue] {
        &self.queues
    }

    pub fn queue(&self, name: &str) -> Option<&Queue> {
        self.queues.iter().find(|queue| queue.name == name)
    }

    /// Every job and array element, finished ones too, in order of id.
    pub fn jobs(&self) -> impl DoubleEndedIterator<Item = &Job> + Clone {
        self.jobs.values()
    }

    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id)
    }

    /// The job with this number, or its elements.
    pub fn elements(&self, number: u64) -> impl DoubleEndedIterator<Item = &Job> + Clone {
        let id = |index| JobId { number, index };
        self.jobs.range(id(None)..=id(Some(u32::MAX))).map(|(_, job)| job)
    }

    /// The nodes of a job, each once, with the cores that it may use there.
    pub fn grant(&self, job: &Job) -> Vec<(usize, u32)> {
        let mut grant: Vec<(usize, u32)> = Vec::new();
        let mut seen = BTreeMap::new();
        for share in &job.shares {
            let at = *seen.entry(share.node).or_insert_with(|| {
                grant.push((share.node, 0));
                grant.len() - 1
            });
            grant[at].1 = match job.request.exclusive {
                true => self.nodes()[share.node].spec.cores,
                false => grant[at].1 + share.cores.len() as u32,
            };
        }
        grant
    }

    /// Uses up a job number.
    pub fn take_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Queues a job or an array, and returns its number.
    pub fn submit(&mut self, mut request: Request) -> Result<u64, Refusal> {
        self.admit(&request)?;
        let queue = self.queue(&request.queue).ok_or(Refusal::UnknownQueue)?;
        request.walltime = request.walltime.or(queue.default_time).or(queue.max_time);
        request.exclusive |= queue.exclusive;
        let obstacle = request.blocked.clone().or_else(|| self.obstacle(&request));
        let (indices, runnable) = match &request.array {
            Some(array) => (
                array.indices.iter().copied().map(Some).collect(),
                self.policy.array_runs_first.filter(|_| array.limit.is_none()),
            ),
            None => (vec![None], None),
        };
        let (number, request) = (self.take_number(), Arc::new(request));
        for (position, index) in (0..).zip(indices) {
            let id = JobId { number, index };
            let starved = runnable.is_some_and(|first| position >= first);
            let blocked = obstacle.clone().or(starved.then_some(Obstacle::Starved));
            if blocked.is_none() {
                self.waiting.insert(id);
            }
            let job = Job {
                id,
                request: request.clone(),
                state: State::Pending,
                blocked,
                shares: Vec::new(),
                submitted: self.now,
                started: None,
                ended: None,
                exit: None,
                restarts: 0,
            };
            self.jobs.insert(id, job);
        }
        self.want_cycle(self.now + self.policy.queue_wait);
        Ok(number)
    }

    pub fn cancel(&mut self, id: JobId) {
        self.stop(id, End::Cancelled);
    }

    /// Ends a job: at once if its script has not started, else by way of `Event::Stop`.
    pub fn stop(&mut self, id: JobId, why: End) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        match job.state {
            State::Pending | State::Booting => self.close(id, why, None),
            State::Running => {
                job.state = State::Ending(why);
                let grace = job.request.grace.unwrap_or(self.policy.grace);
                self.events.push_back(Event::Stop { job: id, why });
                self.set(Timer::Kill(id), grace);
            }
            // Or a job cancelled while it is being requeued would come back.
            State::Ending(End::NodeLost) if why == End::Cancelled => job.state = State::Ending(why),
            State::Ending(_) | State::Done(_) => {}
        }
    }

    /// The job's processes are gone, and its script ended so.
    pub fn finish(&mut self, id: JobId, exit: Exit) {
        match self.job(id).map(|job| job.state) {
            Some(State::Running) => self.close(id, End::Finished, Some(exit)),
            Some(State::Ending(why)) => self.close(id, why, Some(exit)),
            _ => {}
        }
    }

    /// As `finish`, but the job keeps its nodes for a while, with its `exit` known.
    pub(crate) fn finish_after(&mut self, id: JobId, exit: Exit, delay: Time) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        match job.state {
            State::Running => job.state = State::Ending(End::Finished),
            State::Ending(_) => {}
            _ => return,
        }
        job.exit = Some(exit);
        self.set(Timer::Release(id), delay);
    }

    /// Stops or starts a queue. Its running jobs go on.
    pub(crate) fn set_stopped(&mut self, queue: usize, stopped: bool) {
        self.queues[queue].stopped = stopped;
        let is_affected = |job: &&Job| {
            job.state == State::Pending
                && (job.blocked.is_none() || job.blocked == self.obstacle(&job.request))
        };
        let was_stopped =
            |job: &&Job| job.state == State::Pending && job.blocked == Some(Obstacle::QueueStopped);
        let jobs = self.jobs().filter(|job| is_affected(job) || was_stopped(job));
        for mut job in jobs.cloned().collect::<Vec<_>>() {
            self.choose_queue(Arc::make_mut(&mut job.request));
            let id = job.id;
            self.jobs.insert(id, job);
            self.requeue(id, None);
        }
    }

    /// Puts a job that has no processes back in the queue, to wait there if `blocked`.
    pub fn requeue(&mut self, id: JobId, blocked: Option<Obstacle>) {
        self.vacate(id);
        let Some(job) = self.jobs.get(&id) else { return };
        let blocked = blocked.or_else(|| self.obstacle(&job.request));
        if blocked.is_none() {
            self.waiting.insert(id);
        }
        self.jobs.entry(id).and_modify(|job| {
            job.restarts += u32::from(job.started.take().is_some());
            job.state = State::Pending;
            job.blocked = blocked;
            job.shares = Vec::new();
        });
    }

    /// Drops a job without a trace. A running one gets no event.
    pub(crate) fn forget(&mut self, id: JobId) {
        self.vacate(id);
        self.jobs.remove(&id);
    }

    /// Takes a node out of service and stops the jobs on it.
    pub fn lose_node(&mut self, node: usize) {
        self.pool.change(node, |node| node.lost = true);
        let hit = self.jobs().filter(|job| {
            let vital = if job.request.survives { 1 } else { usize::MAX };
            job.shares.iter().take(vital).any(|share| share.node == node)
        });
        for id in hit.map(|job| job.id).collect::<Vec<_>>() {
            self.stop(id, End::NodeLost);
        }
    }

    pub fn restore_node(&mut self, node: usize) {
        self.pool.change(node, |node| node.lost = false);
        self.want_cycle(self.now);
    }

    /// Does all that is due by `now`, in order. Time never runs backwards.
    pub fn advance(&mut self, now: Time) {
        while let Some(&(at, timer)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.timers.pop_first();
            self.due.remove(&timer);
            self.now = self.now.max(at);
            match timer {
                Timer::Cycle => self.cycle(),
                Timer::Booted(job) => self.start(job),
                Timer::Warn(job) => self.events.push_back(Event::Warn { job }),
                Timer::Walltime(job) => self.stop(job, End::Walltime),
                Timer::Kill(job) => self.events.push_back(Event::Kill { job }),
                Timer::Retry(job) => self.requeue(job, None),
                Timer::Release(job) => {
                    if let Some(exit) = self.job(job).and_then(|job| job.exit) {
                        self.finish(job, exit);
                    }
                }
            }
        }
        self.now = self.now.max(now);
    }

    /// When `advance` next has work. After a change, that may be the present.
    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    fn set(&mut self, timer: Timer, after: Time) {
        let at = self.now.saturating_add(after);
        self.timers.insert((at, timer));
        self.due.insert(timer, at);
    }

    fn want_cycle(&mut self, earliest: Time) {
        let at = match self.policy.cycle.as_nanos() {
            0 => earliest,
            cycle => Time::from_nanos(earliest.as_nanos().next_multiple_of(cycle) as u64),
        };
        self.timers.insert((at, Timer::Cycle));
    }

    /// First come, first served, but a job that does not fit holds up no other.
    fn cycle(&mut self) {
        let mut too_big: Vec<Arc<Request>> = Vec::new();
        let mut room = self.policy.max_running.map(|most| most - self.placed.values().sum::<u32>());
        let mut chosen = Vec::new();
        for &id in &self.waiting {
            let Some(job) = self.jobs.get(&id) else { continue };
            let too_new = job.submitted + self.policy.queue_wait > self.now;
            if too_new || self.pool.is_full() || room == Some(0) {
                break;
            }
            let request = &job.request;
            let limit = request.array.as_ref().and_then(|array| array.limit);
            let alike = |other: &Arc<Request>| {
                (&other.shape, &other.hosts, other.exclusive)
                    == (&request.shape, &request.hosts, request.exclusive)
            };
            if limit.is_some_and(|limit| self.placed.get(&id.number) >= Some(&limit))
                || too_big.iter().any(alike)
                || self.exceeds_running_cores(request)
            {
                continue;
            }
            let Some(plan) = self.pool.plan(request) else {
                too_big.push(request.clone());
                continue;
            };
            let shares = self.pool.take(plan, request.exclusive);
            self.jobs
                .entry(id)
                .and_modify(|job| (job.shares, job.state) = (shares, State::Booting));
            *self.placed.entry(id.number).or_default() += 1;
            room = room.map(|room| room - 1);
            chosen.push(id);
        }
        for id in chosen {
            self.waiting.remove(&id);
            self.set(Timer::Booted(id), self.policy.boot);
        }
    }

    fn start(&mut self, id: JobId) {
        if self.policy.rejected_starts > 0 {
            self.policy.rejected_starts -= 1;
            self.requeue(id, Some(Obstacle::Rejected));
            return self.set(Timer::Retry(id), self.policy.cycle.max(Time::from_secs(1)));
        }
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.state = State::Running;
        job.started = Some(self.now);
        self.events.push_back(Event::Start { job: id, shares: job.shares.clone() });
        let request = &job.request;
        let walltime = request.walltime.into_iter().chain(self.policy.cut_walltime).min();
        let timers = [(Timer::Walltime(id), walltime), (Timer::Warn(id), request.warn_after)];
        for (timer, after) in timers {
            if let Some(after) = after {
                self.set(timer, after);
            }
        }
    }

    fn close(&mut self, id: JobId, why: End, exit: Option<Exit>) {
        if why == End::NodeLost && self.job(id).is_some_and(|job| job.request.requeue) {
            return self.requeue(id, None);
        }
        self.vacate(id);
        let now = self.now;
        self.jobs.entry(id).and_modify(|job| {
            job.state = State::Done(why);
            job.ended = Some(now);
            job.exit = exit;
        });
    }

    /// Gives up the job's place in the queue, its nodes and its timers.
    fn vacate(&mut self, id: JobId) {
        self.waiting.remove(&id);
        let kinds = [
            Timer::Booted,
            Timer::Warn,
            Timer::Walltime,
            Timer::Kill,
            Timer::Retry,
            Timer::Release,
        ];
        for timer in kinds.map(|kind| kind(id)) {
            if let Some(at) = self.due.remove(&timer) {
                self.timers.remove(&(at, timer));
            }
        }
        let Some(job) = self.jobs.get(&id) else { return };
        if matches!(job.state, State::Booting | State::Running | State::Ending(_)) {
            self.pool.release(&job.shares);
            self.placed.entry(id.number).and_modify(|count| *count -= 1);
            if self.placed.get(&id.number) == Some(&0) {
                self.placed.remove(&id.number);
            }
        }
        self.want_cycle(self.now);
    }
}
