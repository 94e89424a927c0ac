//! Giving tasks to workers. A task is bound only where there is room for it, except that a worker
//! whose tasks are short beside the round trip holds some ahead, until a slot idles elsewhere.

use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::{Assignment, Context, LINGER, Size, TaskId, ToWorker, WorkerId};
use rustc_hash::FxHashSet;

use super::backlog::{LineId, Waiting};
use super::workers::{Held, Worker};
use super::{Action, Copying, Engine, Record};
use crate::site::Staging;

/// Tasks ahead, shared among the workers. Each may still have enough to make a message worth its cost.
const MAX_AHEAD: usize = 32_768;
const MAX_AHEAD_PER_WORKER: usize = 1024;
const SMALLEST_SHARE: usize = 40;

/// The start of a task is stored if its worker's tasks take this long, and at once if this long.
const WORTH_NOTING: Duration = Duration::from_millis(50);
const WORTH_A_SYNC: Duration = Duration::from_secs(1);

/// No task starts this close to a deadline.
const LAST_MOMENT: Duration = Duration::from_millis(500);

impl Engine {
    pub(super) fn dispatch(&mut self) {
        let mut stirred = std::mem::take(&mut self.stirred);
        for &id in &stirred {
            self.acknowledge(id);
            self.fill(id);
        }
        while std::mem::take(&mut self.backlog.has_news) {
            let mut cursor = Unbounded;
            while !self.backlog.heads.is_empty()
                && let Some(&id) = self.open.range((cursor, Unbounded)).next()
            {
                self.fill(id);
                if !self.open.contains(&id) {
                    stirred.push(id);
                }
                cursor = Excluded(id);
            }
        }
        // Only now, so that no task waits on one worker while another could start it.
        for &id in &stirred {
            self.stock(id);
        }
        if !self.stocked.is_empty() && !self.backlog.is_blind() {
            self.recall_for_idle_slots();
        }
    }

    fn fill(&mut self, id: WorkerId) {
        let mut holds_for = None;
        while let Some(worker) = self.workers.get(&id).filter(|worker| self.may_start_on(worker)) {
            let (line, blocked) = self.choose(worker);
            holds_for = blocked;
            let Some(line) = line else { break };
            self.assign(id, line, false);
        }
        self.hold_for(id, holds_for);
        match self.workers.get(&id) {
            Some(w) if w.takes_tasks() && w.ahead.is_empty() && has_room(w) => self.open.insert(id),
            _ => self.open.remove(&id),
        };
    }

    fn may_start_on(&self, worker: &Worker) -> bool {
        let site = &self.sites[worker.site.0];
        self.is_running()
            && !self.is_recovering()
            && worker.takes_tasks()
            && worker.aside.as_ref().is_none_or(|aside| self.now >= aside.until)
            && worker.ahead.is_empty()
            && has_room(worker)
            && site.site.max_tasks.is_none_or(|cap| site.running < cap.get())
            && self.config.max_running.is_none_or(|cap| self.tally.running < cap.into())
    }

    /// Each line's first task that suits the worker, in input order. Those that want a GPU go
    /// first, since the worker's pilot was ordered for them.
    fn firsts_for(&self, worker: &Worker) -> impl Iterator<Item = (LineId, &Waiting)> {
        let firsts =
            self.backlog.heads.iter().map(|(_, id)| (*id, &self.backlog.lines[id].window[0]));
        let for_gpus = firsts
            .clone()
            .take_while(|_| worker.record.capacity.gpus > 0)
            .filter(|(_, first)| first.needs.size.gpus > 0);
        for_gpus
            .chain(firsts.filter(|(_, first)| first.needs.size.gpus == 0))
            .filter(|(_, first)| self.suits(worker, first))
    }

    /// The earliest task that can start, and the line of an earlier, wider one for which the
    /// worker keeps room. Only as many workers keep room as there are such tasks.
    fn choose(&self, worker: &Worker) -> (Option<LineId>, Option<LineId>) {
        let free = worker.free();
        let mut blocked: Option<(LineId, Size)> = None;
        let mut holds_for = None;
        for (id, first) in self.firsts_for(worker) {
            let (task, size) = (first.task.id, first.size_on(worker.record.capacity));
            if !size.fits(free) {
                blocked.get_or_insert((id, size));
                continue;
            }
            if let Some((wide_id, wide_size)) = blocked
                && !size.fits(free.minus(wide_size))
                && let wide = &self.backlog.lines[&wide_id]
                && let others = wide.holders - usize::from(worker.holds_for == Some(wide_id))
                && wide.window.get(others).is_some_and(|unserved| unserved.task.id < task)
            {
                holds_for = Some(wide_id);
                continue;
            }
            return (Some(id), holds_for);
        }
        (None, holds_for)
    }

    pub(super) fn hold_for(&mut self, id: WorkerId, line: Option<LineId>) {
        let Some(worker) = self.workers.get_mut(&id).filter(|w| w.holds_for != line) else {
            return;
        };
        let before = std::mem::replace(&mut worker.holds_for, line);
        if let Some(line) = before.and_then(|id| self.backlog.lines.get_mut(&id)) {
            line.holders -= 1;
        }
        if let Some(line) = line.and_then(|id| self.backlog.lines.get_mut(&id)) {
            line.holders += 1;
        }
    }

    /// Whether the worker could run the task, were it empty.
    pub(super) fn suits(&self, worker: &Worker, waiting: &Waiting) -> bool {
        let Waiting { task, needs, .. } = waiting;
        if !needs.allows(worker.site)
            || !needs.size.fits(worker.record.capacity)
            || waiting.lacked_room_on(worker).is_some()
        {
            return false;
        }
        let Some(left) = worker.deadline.map(|deadline| deadline.since(self.now)) else {
            return true;
        };
        let site = &self.sites[worker.site.0].site;
        // A pilot's margins must not bar a task from the very pilots that were ordered for it.
        let is_fresh = self.is_fresh(worker);
        match needs.time {
            _ if left < LAST_MOMENT => false,
            Some(time) => time <= left || (is_fresh && Some(time) <= worker.walltime),
            None => {
                let guess = site.task_time.map(|time| time.0);
                is_fresh || guess.or(self.backlog.mean_time(task.shape)) <= Some(left)
            }
        }
    }

    fn is_fresh(&self, worker: &Worker) -> bool {
        let youth = worker.walltime.unwrap_or_default() / 50;
        self.now <= worker.admitted + youth.max(Duration::from_secs(1))
    }

    /// Sends tasks ahead. They match the running ones in size, so that each end starts exactly
    /// one, and the caps on tasks at once hold.
    fn stock(&mut self, id: WorkerId) {
        let Some(worker) = self.workers.get(&id) else { return };
        let Some(size) = worker.held().next().map(|held| held.waiting.needs.size) else { return };
        let wanted = self.depth(worker).saturating_sub(worker.ahead.len());
        if wanted == 0
            || has_room(worker)
            || worker.running.values().any(|held| held.waiting.needs.size != size)
        {
            return;
        }
        for _ in 0..wanted {
            let worker = &self.workers[&id];
            let first = self
                .firsts_for(worker)
                .next()
                .filter(|(_, first)| first.needs.size == size && !first.runs_alone());
            let Some((line, _)) = first.filter(|_| self.may_risk_another()) else { break };
            self.assign(id, line, true);
        }
    }

    /// How many tasks the worker gets through while a refill is on its way.
    fn depth(&self, worker: &Worker) -> usize {
        let (Some(pace), Some(round_trip)) = (worker.pace, worker.round_trip) else { return 0 };
        // Inputs take a further trip, and may queue.
        let has_files = worker
            .running
            .values()
            .next()
            .is_some_and(|held| held.waiting.task.program.files.is_some());
        let horizon = if has_files { 4 } else { 2 } * (round_trip + LINGER);
        let is_ending = worker.deadline.is_some_and(|end| end <= self.now + horizon + LAST_MOMENT);
        if !self.is_running()
            || self.is_recovering()
            || worker.streak >= super::suspects::DOUBTFUL_STREAK
            || !worker.takes_tasks()
            || worker.recalls > 0
            || is_ending
        {
            return 0;
        }
        let turns = horizon.div_duration_f64(pace.max(Duration::from_micros(1)));
        let share = (MAX_AHEAD / self.workers.len()).clamp(SMALLEST_SHARE, MAX_AHEAD_PER_WORKER);
        if turns < 0.05 {
            0
        } else {
            ((turns * worker.running.len() as f64).ceil() as usize).min(share)
        }
    }

    fn assign(&mut self, id: WorkerId, line: LineId, is_ahead: bool) {
        let had_whole_pilot = self.is_fresh(&self.workers[&id]);
        let Some(worker) = self.workers.get_mut(&id) else { return };
        let Some(mut waiting) = self.backlog.pop(line) else { return };
        let unaccounted = self.unaccounted.remove(&waiting.task.id).map_or(0, |(_, number)| number);
        waiting.task.history.attempts = waiting.task.history.attempts.max(unaccounted) + 1;
        worker.aside.iter_mut().for_each(|aside| aside.begin_trial(waiting.task.id, self.now));
        let held = Held::new(waiting, worker, self.now, had_whole_pilot);
        let Waiting { task, needs, .. } = &held.waiting;
        let site = &self.sites[worker.site.0].site;
        if !worker.context.as_ref().is_some_and(|known| Arc::ptr_eq(known, &task.context)) {
            worker.context = Some(task.context.clone());
            // This host's directory and environment mean nothing on another machine.
            let context = match site.ssh {
                Some(_) => Arc::new(Context { umask: task.context.umask, ..Context::default() }),
                None => task.context.clone(),
            };
            self.out.send(id, ToWorker::Context(context));
        }
        let assignment = Assignment {
            attempt: held.attempt(),
            size: needs.size,
            timeout: task.wants.timeout,
            program: task.program.clone(),
        };
        self.out.send(id, ToWorker::Run(assignment));
        if task.program.files.is_some() && site.staging() == Staging::Copy {
            self.out.push(Action::Offer(Copying {
                site: worker.site,
                worker: id,
                task: task.clone(),
            }));
        }
        if is_ahead {
            if worker.ahead.is_empty() {
                self.stocked.insert(id);
                self.open.remove(&id);
            }
            worker.ahead.push_back(held);
            self.tasks_ahead += 1;
        } else {
            self.start(id, held);
        }
    }

    pub(super) fn start(&mut self, id: WorkerId, mut held: Held) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        held.is_noted = worker.pace.is_none_or(|pace| pace >= WORTH_NOTING);
        if held.is_noted {
            self.out.record(Record::Started(id, held.attempt()));
        }
        if worker.pace.is_none_or(|pace| pace >= WORTH_A_SYNC) {
            self.out.hurry();
        }
        self.standstill = None;
        worker.used = worker.used.plus(held.waiting.needs.size);
        worker.running.insert(held.waiting.task.id, Held { since: self.now, ..held });
        self.tally.queued -= 1;
        self.tally.running += 1;
        self.sites[worker.site.0].running += 1;
        if let Some(pilot) = worker.record.pilot {
            self.pilot_took_task(pilot);
        }
    }

    /// Takes a task off a worker. It counts as queued until the caller settles it.
    pub(super) fn release(&mut self, id: WorkerId, task: TaskId) -> Option<Held> {
        let worker = self.workers.get_mut(&id)?;
        let held = if let Some(held) = worker.running.remove(&task) {
            let site = &mut self.sites[worker.site.0];
            let was_capped = site.site.max_tasks.is_some_and(|cap| cap.get() == site.running)
                || self.config.max_running.is_some_and(|cap| self.tally.running == u64::from(cap));
            self.backlog.has_news |= was_capped;
            worker.used = worker.used.minus(held.waiting.needs.size);
            site.running -= 1;
            self.tally.running -= 1;
            self.tally.queued += 1;
            if let Some(pilot) = worker.record.pilot.and_then(|pilot| self.pilots.get_mut(&pilot)) {
                pilot.running -= 1;
                pilot.last_busy = self.now;
            }
            held
        } else {
            let place = worker.ahead.iter().rposition(|held| held.waiting.task.id == task)?;
            self.tasks_ahead -= 1;
            worker.ahead.remove(place)?
        };
        let worker = self.workers.get_mut(&id)?;
        let free = worker.free();
        let next = worker.ahead.pop_front_if(|next| next.waiting.needs.size.fits(free));
        if worker.ahead.is_empty() {
            self.stocked.remove(&id);
        }
        if let Some(next) = next {
            self.tasks_ahead -= 1;
            self.start(id, next);
        }
        Some(held)
    }

    /// Queues tasks again that never started on this worker.
    pub(super) fn take_back(&mut self, id: WorkerId, tasks: Vec<TaskId>) {
        // The last first, so that none seems to start in the place of another.
        for task in tasks.into_iter().rev() {
            if let Some(mut held) = self.release(id, task) {
                held.waiting.task.history.attempts -= 1;
                if held.is_noted {
                    self.out.record(Record::Started(id, held.attempt()));
                }
                self.requeue(held);
            }
        }
        self.stirred.push(id);
    }

    pub(super) fn recall_all(&mut self, id: WorkerId) {
        let ahead = self.workers.get(&id).into_iter().flat_map(|worker| &worker.ahead);
        self.recall(id, ahead.map(|held| held.waiting.task.id).collect());
    }

    fn recall(&mut self, id: WorkerId, tasks: Vec<TaskId>) {
        let Some(worker) = self.workers.get_mut(&id).filter(|_| !tasks.is_empty()) else { return };
        let asked: FxHashSet<_> = tasks.iter().collect();
        worker
            .ahead
            .iter_mut()
            .for_each(|held| held.is_recalled |= asked.contains(&held.waiting.task.id));
        worker.recalls += 1;
        self.out.send(id, ToWorker::Recall(tasks));
    }

    /// Asks every worker for the later half of what idle ones could run, and at least for enough to
    /// fill all slots that have nothing ahead. What is not needed goes out again when it is back.
    fn recall_for_idle_slots(&mut self) {
        // Idle workers are much alike, so one speaks for each kind.
        let idle = self.open.iter().map(|id| &self.workers[id]).filter(|w| self.may_start_on(w));
        let mut kinds: Vec<&Worker> = Vec::new();
        let mut slots = self.tally.running as usize;
        for worker in idle.take(256) {
            slots += worker.free().slots as usize;
            match kinds
                .iter_mut()
                .find(|other| (other.site, other.free()) == (worker.site, worker.free()))
            {
                Some(other) if other.deadline < worker.deadline => *other = worker,
                Some(_) => {}
                None => kinds.push(worker),
            }
        }
        if kinds.is_empty() {
            return;
        }
        slots -= self.stocked.iter().map(|id| self.workers[id].running.len()).sum::<usize>();
        let mut recalls = Vec::new();
        for &id in &self.stocked {
            let ahead = &self.workers[&id].ahead;
            let size = ahead[0].waiting.needs.size;
            let takers = kinds.iter().filter(|other| size.fits(other.free()));
            if takers.clone().next().is_none() {
                continue;
            }
            let wanted = ahead
                .iter()
                .filter(|held| takers.clone().any(|other| self.suits(other, &held.waiting)));
            let (asked, wanted): (Vec<&Held>, Vec<&Held>) =
                wanted.partition(|held| held.is_recalled);
            // Halving again and again would empty the worker before its answer is here.
            let count = if asked.is_empty() {
                slots.max(wanted.len() / 2)
            } else {
                slots.saturating_sub(asked.len())
            };
            let later = &wanted[wanted.len().saturating_sub(count)..];
            recalls.push((id, later.iter().map(|held| held.waiting.task.id).collect()));
        }
        recalls.into_iter().for_each(|(id, tasks)| self.recall(id, tasks));
    }
}

fn has_room(worker: &Worker) -> bool {
    let free = worker.free();
    free.slots > 0 && free.cores > 0
}
