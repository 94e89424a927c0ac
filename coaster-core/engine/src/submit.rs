//! Getting orders into a scheduler, and a site's health: what each kind of refusal teaches, when
//! to back off, and when to stop.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use coaster_protocol::PilotId;

use super::outbox::AfterCommit;
use super::pilots::{Pilot, Stage};
use super::sites::SiteState;
use super::{Action, Engine, Order, PilotRecord, Record, Refusal, RefusalKind, SiteId};
use crate::problem::Problem;
use crate::site::Site;
use crate::units::Time;

const CONCURRENT_CALLS: usize = 16;

/// Within every scheduler's default limit.
const LARGEST_ARRAY: u32 = 1000;

/// Rounds of failure after which a site stops. An outage gets about five minutes.
const PATIENCE: u32 = 3;
const OUTAGE_PATIENCE: u32 = 10;
const LONGEST_BACK_OFF: Duration = Duration::from_mins(1);

const LOOK_UP_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Submitter {
    /// First pilots of the orders that are stored and wait for their turn.
    ready: VecDeque<PilotId>,
    /// Calls under way, and whether each has overlapped another.
    calls: BTreeMap<PilotId, bool>,
    concurrency: usize,
    next_call: Time,
    uses_arrays: bool,
    /// The most pilots to order at once: halved when the user's job limit is hit.
    pub(super) batch: u32,
    /// How many pilots the site turned out to take, and when to try for more.
    pub(super) ceiling: Option<(u32, Time)>,
    /// What the scheduler said at that limit.
    pub(super) limit_words: String,
    /// Rounds of failure since a pilot last ran a task.
    pub(super) failures: u32,
    last_failure: Option<Time>,
    pub(super) resume_at: Time,
    /// Until a submission succeeds, one is tried at a time.
    pub(super) is_probing: bool,
    /// The latest of those failures.
    pub(super) last_told: Option<String>,
}

impl Submitter {
    pub(super) fn new(site: &Site) -> Submitter {
        Submitter {
            ready: VecDeque::new(),
            calls: BTreeMap::new(),
            concurrency: CONCURRENT_CALLS,
            next_call: Time::default(),
            uses_arrays: site.takes_arrays(),
            batch: u32::MAX,
            ceiling: None,
            limit_words: String::new(),
            failures: 0,
            last_failure: None,
            resume_at: Time::default(),
            is_probing: false,
            last_told: None,
        }
    }

    pub(super) fn note_health(&mut self) {
        (self.failures, self.last_told) = (0, None);
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.calls.is_empty()
    }
}

impl Engine {
    /// Stores `count` like pilots, to be submitted once their names are on disk.
    pub(super) fn order(
        &mut self,
        site: SiteId,
        count: u32,
        nodes: u32,
        walltime: Option<Duration>,
        memory: Option<u64>,
    ) {
        let per_call = if self.sites[site.0].submitter.uses_arrays { LARGEST_ARRAY } else { 1 };
        for offset in (0..count).step_by(per_call as usize) {
            let (first, count) = (PilotId(self.next_pilot), per_call.min(count - offset));
            for index in 1..=count {
                let record = PilotRecord {
                    id: PilotId(self.next_pilot),
                    site: self.sites[site.0].site.name.clone(),
                    first,
                    element: (count > 1).then_some(index),
                    job: None,
                    nodes,
                    walltime,
                    ordered: self.now,
                    submitted: None,
                    started: None,
                    ended: None,
                };
                self.next_pilot += 1;
                self.out.record(Record::Pilot(record.clone()));
                let pilot = Pilot { memory, ..Pilot::new(record, site, Stage::Ordered, self.now) };
                self.pilots.insert(pilot.record.id, pilot);
            }
            self.out.after_commit(AfterCommit::Submit(first));
        }
    }

    pub(super) fn order_stored(&mut self, first: PilotId) {
        if let Some(pilot) = self.pilots.get(&first) {
            self.sites[pilot.site.0].submitter.ready.push_back(first);
            self.review_soon();
        }
    }

    fn members(&self, first: PilotId) -> Vec<PilotId> {
        let later = self.pilots.range(first..).map(|(_, pilot)| &pilot.record);
        later.take_while(|record| record.first == first).map(|record| record.id).collect()
    }

    /// The order that begins with this pilot.
    pub fn order_of(&self, first: PilotId) -> Option<Order> {
        let &Pilot { record: PilotRecord { nodes, walltime, .. }, memory, .. } =
            self.pilots.get(&first)?;
        let count = self.members(first).len() as u32;
        Some(Order { name: self.job_name(first), first, count, nodes, walltime, memory })
    }

    /// Under a limit on calls, demand gathers until the next is due, and then goes as one array.
    pub(super) fn awaits_turn(&self, site: SiteId) -> bool {
        let SiteState { site: keys, submitter, .. } = &self.sites[site.0];
        keys.max_submit_rate.is_some()
            && submitter.uses_arrays
            && (self.now < submitter.next_call
                || self.pilots_of(site).any(|pilot| pilot.stage == Stage::Ordered))
    }

    pub(super) fn send_orders(&mut self, site: SiteId) {
        loop {
            let state = &mut self.sites[site.0];
            let submitter = &mut state.submitter;
            if self.now < submitter.next_call {
                let time = submitter.next_call;
                return self.review_by(time);
            }
            if submitter.calls.len() >= submitter.concurrency || submitter.ready.is_empty() {
                return;
            }
            let next = submitter.ready.pop_front();
            let Some(first) = next.filter(|first| self.pilots.contains_key(first)) else {
                continue;
            };
            let overlaps = !submitter.calls.is_empty();
            submitter.calls.values_mut().for_each(|overlapped| *overlapped = true);
            submitter.calls.insert(first, overlaps);
            if let Some(rate) = state.site.max_submit_rate {
                submitter.next_call = self.now + Duration::from_secs_f64((1.0 / rate).min(1e6));
            }
            let members = self.members(first);
            let count = members.len() as u32;
            for id in members {
                self.set_stage(id, Stage::Submitting);
                // An array that shrank to one pilot before its turn goes as a plain job.
                if let Some(pilot) = self.pilots.get_mut(&id).filter(|_| count == 1) {
                    pilot.record.element = None;
                }
            }
            self.out.actions.extend(self.order_of(first).map(|order| Action::Submit(site, order)));
        }
    }

    pub(super) fn submitted(&mut self, first: PilotId, answer: Result<String, Refusal>) {
        let mut calls = self.sites.iter_mut().enumerate();
        let call =
            calls.find_map(|(i, state)| Some((SiteId(i), state.submitter.calls.remove(&first)?)));
        let Some((site, overlapped)) = call else { return };
        self.review_soon();
        let refusal = match answer {
            Ok(job) => return self.accepted(first, &job),
            Err(refusal) => refusal,
        };
        let mut members = self.members(first);
        let was_array = members.len() > 1;
        members.retain(|id| self.pilots[id].stage == Stage::Submitting);
        // What waits behind it would most likely fail alike.
        self.pilot_ids(site, |p| p.stage == Stage::Ordered)
            .into_iter()
            .for_each(|id| self.forget_pilot(id));
        match refusal.kind {
            RefusalKind::Limit => {
                members.iter().for_each(|&id| self.forget_pilot(id));
                self.hit_limit(site, members.len() as u32, &refusal.problem);
            }
            // A queue that has taken this run's jobs will open again.
            RefusalKind::Closed
                if self.sites[site.0].pilots_ended > 0
                    || self.pilots_of(site).any(|p| p.record.job.is_some()) =>
            {
                members.into_iter().for_each(|id| self.forget_pilot(id));
                self.hit_limit(site, 1, &refusal.problem);
            }
            RefusalKind::Permanent | RefusalKind::Closed => {
                members.into_iter().for_each(|id| self.forget_pilot(id));
                if !self.try_plainer_calls(site, was_array, false) {
                    self.stop_site(site, refusal.problem);
                }
            }
            RefusalKind::Outage | RefusalKind::Unclear => {
                let is_excused = refusal.kind == RefusalKind::Unclear && overlapped;
                let kind = match is_excused && self.try_plainer_calls(site, false, true) {
                    true => RefusalKind::Outage,
                    false => refusal.kind,
                };
                let refusal = Refusal { kind, ..refusal };
                members
                    .into_iter()
                    .for_each(|id| self.set_stage(id, Stage::Unclear(refusal.clone(), 0)));
                self.sites[site.0].extra_polls.push_front(self.now);
            }
        }
    }

    /// Some sites refuse arrays or overlapping calls, each in words of its own. So whatever the
    /// words, the plainest call is tried before a refusal is believed.
    fn try_plainer_calls(&mut self, site: SiteId, was_array: bool, overlapped: bool) -> bool {
        let submitter = &mut self.sites[site.0].submitter;
        submitter.uses_arrays &= !was_array;
        if overlapped {
            submitter.concurrency = 1;
        }
        submitter.is_probing |= was_array;
        was_array || overlapped
    }

    pub(super) fn accepted(&mut self, first: PilotId, job: &str) {
        for id in self.members(first) {
            let Some(pilot) = self.pilots.get_mut(&id) else { continue };
            (pilot.record.job, pilot.record.submitted) = (Some(job.to_owned()), Some(self.now));
            if matches!(pilot.stage, Stage::Submitting | Stage::Unclear(..)) {
                (pilot.stage, pilot.since) = (Stage::Queued, self.now);
            }
            self.out.record(Record::Pilot(pilot.record.clone()));
            let state = &mut self.sites[pilot.site.0];
            if id == first {
                state.submitter.is_probing = false;
                state.submitter.batch = state.submitter.batch.saturating_add(1);
                if state.last_poll == Time::default() {
                    state.last_poll = self.now;
                }
                state.poll_early(self.now);
            }
        }
    }

    fn hit_limit(&mut self, site: SiteId, refused: u32, problem: &Problem) {
        let live = self.pilots_of(site).filter(|pilot| pilot.stage != Stage::Gone).count() as u32;
        let state = &mut self.sites[site.0];
        state.submitter.batch = (refused / 2).max(1);
        if refused <= 1 {
            // The user's other jobs count too, and they will end.
            let is_news = state.submitter.ceiling.is_none();
            state.submitter.ceiling = Some((live, self.now + state.site.poll_interval.0));
            state.submitter.limit_words.clone_from(&problem.what);
            if is_news {
                let name = &state.site.name;
                let words = &problem.what;
                self.out.push(Action::Tell(format!(
                    "site {name}: takes no more jobs for now, so more follow as others end ({words})"
                )));
            }
        }
    }

    /// A poll did not show a pilot whose submission was unclear. Two such polls settle it.
    pub(super) fn not_found(&mut self, id: PilotId) {
        let pilot = &self.pilots[&id];
        let Stage::Unclear(refusal, misses) = pilot.stage.clone() else { return };
        if misses == 0 {
            return self.set_stage(id, Stage::Unclear(refusal, 1));
        }
        let (site, was_array) = (pilot.site, pilot.record.element.is_some());
        if pilot.is_inherited {
            return self.forget_pilot(id);
        } else if refusal.kind == RefusalKind::Outage {
            self.fail(site, pilot.record.ordered, refusal.problem, OUTAGE_PATIENCE);
        } else if !self.try_plainer_calls(site, was_array, false) {
            self.pilot_failed(id, refusal.problem);
        }
        self.forget_pilot(id);
    }

    /// Keeps polling while a submission is unclear, ever more slowly.
    pub(super) fn look_up_again(&mut self, site: SiteId) {
        let unclear =
            self.pilots_of(site).filter(|pilot| matches!(pilot.stage, Stage::Unclear(..)));
        if let Some(since) = unclear.map(|pilot| pilot.since).max() {
            let pause = self.now.since(since).max(LOOK_UP_INTERVAL);
            self.sites[site.0].extra_polls = [self.now + pause].into();
        }
    }

    pub(super) fn pilot_failed(&mut self, id: PilotId, problem: Problem) {
        let pilot = &self.pilots[&id];
        if !pilot.is_inherited {
            self.fail(pilot.site, pilot.record.ordered, problem, PATIENCE);
        }
    }

    /// Unlike one that fails on a bad node, it stops its site however well the other pilots do.
    pub(super) fn pilot_was_barren(&mut self, id: PilotId, problem: Problem) {
        self.pilot_failed(id, problem.clone());
        let pilot = &self.pilots[&id];
        if !pilot.is_inherited && self.sites[pilot.site.0].submitter.failures >= PATIENCE {
            self.stop_site(pilot.site, problem);
        }
    }

    /// Pilots that were ordered together fail as one round.
    fn fail(&mut self, site: SiteId, ordered: Time, problem: Problem, patience: u32) {
        let is_working = self.sites[site.0].running > 0;
        let submitter = &mut self.sites[site.0].submitter;
        if submitter.last_failure >= Some(ordered) {
            return;
        }
        submitter.last_failure = Some(self.now);
        submitter.failures += 1;
        let pause = Duration::from_millis(500 << submitter.failures.min(10));
        submitter.resume_at = self.now + pause.min(LONGEST_BACK_OFF);
        if submitter.failures >= patience && !is_working {
            self.stop_site(site, problem);
        } else if submitter.last_told.replace(problem.what.clone()).is_none() {
            self.warn(site, problem);
        }
    }

    pub(super) fn stop_site(&mut self, site: SiteId, problem: Problem) {
        if self.sites[site.0].stopped.is_none() {
            // Where the run ends with this, its last words give the reason.
            if self.sites.len() > 1 || self.sites[site.0].running > 0 {
                self.warn(site, format_args!("orders no more pilots: {problem}"));
            }
            self.sites[site.0].stopped = Some(problem);
        }
        self.review_soon();
    }
}
