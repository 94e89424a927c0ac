//! Getting pilots into a scheduler's queue.

use std::time::Duration;

use coaster_protocol::PilotId;

use super::{Pilot, SiteState, Sites, Stage};
use crate::model::{Action, Order, PilotRecord, Record, Refusal, RefusalKind, SiteId};
use crate::parts::effects::{AfterCommit, Effects};

/// Within every scheduler's default limit.
const LARGEST_ARRAY: u32 = 1000;

/// What each pilot of an order asks for.
#[derive(Clone, Copy)]
pub(crate) struct PilotSize {
    pub(crate) nodes: u32,
    pub(crate) cores: Option<u32>,
    pub(crate) walltime: Option<Duration>,
    pub(crate) memory: Option<u64>,
}

impl Sites {
    /// Stores `count` like pilots, to be submitted once their names are on disk.
    pub(crate) fn order(
        &mut self,
        site: SiteId,
        count: u32,
        PilotSize { nodes, cores, walltime, memory }: PilotSize,
        effects: &mut Effects,
    ) {
        let per_call = if self[site].submitter.uses_arrays { LARGEST_ARRAY } else { 1 };
        let now = effects.now();
        for offset in (0..count).step_by(per_call as usize) {
            let (first, count) = (PilotId(self.next_pilot), per_call.min(count - offset));
            for index in 1..=count {
                let record = PilotRecord {
                    id: PilotId(self.next_pilot),
                    site: self[site].site.name.clone(),
                    first,
                    element: (count > 1).then_some(index),
                    job: None,
                    nodes,
                    cores,
                    walltime,
                    ordered: now,
                    submitted: None,
                    started: None,
                    ended: None,
                };
                self.next_pilot += 1;
                effects.record(Record::Pilot(record.clone()));
                self.pilots.insert(
                    record.id,
                    Pilot { memory, ..Pilot::new(record, site, Stage::Ordered, now) },
                );
            }
            effects.after_commit(AfterCommit::Submit(first));
        }
    }

    pub(crate) fn order_stored(&mut self, first: PilotId, effects: &mut Effects) {
        if let Some(pilot) = self.pilots.get(&first) {
            self.all[pilot.site.0].submitter.ready.push_back(first);
            effects.review_soon();
        }
    }

    fn members(&self, first: PilotId) -> Vec<PilotId> {
        let later = self.pilots.range(first..).map(|(_, pilot)| &pilot.record);
        later.take_while(|record| record.first == first).map(|record| record.id).collect()
    }

    /// The order that begins with this pilot.
    pub(crate) fn order_of(&self, first: PilotId) -> Option<Order> {
        let &Pilot { record: PilotRecord { nodes, cores, walltime, .. }, memory, .. } =
            self.pilots.get(&first)?;
        let count = self.members(first).len() as u32;
        Some(Order { name: self.job_name(first), first, count, nodes, cores, walltime, memory })
    }

    pub(crate) fn send_orders(&mut self, site: SiteId, effects: &mut Effects) {
        loop {
            let SiteState { site: keys, submitter, .. } = &mut self.all[site.0];
            if effects.now() < submitter.next_call {
                return effects.review_by(submitter.next_call);
            }
            if submitter.calls.len() >= submitter.concurrency {
                return;
            }
            let Some(first) = submitter.ready.pop_front() else { return };
            if !self.pilots.contains_key(&first) {
                continue;
            }
            let overlaps = !submitter.calls.is_empty();
            submitter.calls.values_mut().for_each(|overlapped| *overlapped = true);
            submitter.calls.insert(first, overlaps);
            if let Some(rate) = keys.max_submit_rate {
                submitter.next_call =
                    effects.now() + Duration::from_secs_f64((1.0 / rate).min(1e6));
            }
            let members = self.members(first);
            // An array that shrank to one pilot before its turn goes as a plain job.
            if let Some(only) = self.pilots.get_mut(&first).filter(|_| members.len() == 1) {
                only.record.element = None;
            }
            members.into_iter().for_each(|id| self.set_stage(id, Stage::Submitting, effects));
            if let Some(order) = self.order_of(first) {
                effects.push(Action::Submit(site, order));
            }
        }
    }

    pub(crate) fn submitted(
        &mut self,
        first: PilotId,
        answer: Result<String, Refusal>,
        effects: &mut Effects,
    ) {
        let call = |state: &mut SiteState| Some((state.id, state.submitter.calls.remove(&first)?));
        let Some((site, overlapped)) = self.all.iter_mut().find_map(call) else { return };
        effects.review_soon();
        match answer {
            Ok(job) => self.accepted(first, &job, effects),
            Err(refusal) => self.refused(site, first, refusal, overlapped, effects),
        }
    }

    fn refused(
        &mut self,
        site: SiteId,
        first: PilotId,
        mut refusal: Refusal,
        overlapped: bool,
        effects: &mut Effects,
    ) {
        let mut members = self.members(first);
        let was_array = members.len() > 1;
        let was_small = self.pilot(first).is_some_and(|pilot| pilot.record.cores.is_some());
        members.retain(|id| self.pilots[id].stage == Stage::Submitting);
        // What waits behind it would most likely fail alike.
        for id in self.pilot_ids(site, |pilot| pilot.stage == Stage::Ordered) {
            self.forget_pilot(id, effects);
        }
        if matches!(refusal.kind, RefusalKind::Outage | RefusalKind::Unclear) {
            // Some sites refuse overlapping calls, each in words of its own.
            if refusal.kind == RefusalKind::Unclear && overlapped {
                self.all[site.0].submitter.concurrency = 1;
                refusal.kind = RefusalKind::Outage;
            }
            members
                .iter()
                .for_each(|&id| self.set_stage(id, Stage::Unclear(refusal.clone(), 0), effects));
            return self.all[site.0].watch.poll_first_at(effects.now());
        }
        let has_taken_jobs =
            self[site].pilots_ended > 0 || self.pilots_of(site).any(|p| p.record.job.is_some());
        members.iter().for_each(|&id| self.forget_pilot(id, effects));
        if refusal.kind == RefusalKind::Limit {
            self.hit_limit(site, members.len() as u32, &refusal.problem, effects);
        } else if refusal.kind == RefusalKind::Closed && has_taken_jobs {
            // A queue that has taken this run's jobs will open again.
            self.hit_limit(site, 1, &refusal.problem, effects);
        } else if let Some(capacity) = self.all[site.0].capacity.as_mut().filter(|_| was_small) {
            // A submit filter may take only whole nodes, and no command shows that.
            capacity.may_shrink = false;
        } else if !self.all[site.0].submitter.try_plain_job(was_array) {
            self.stop(site, refusal.problem, effects);
        }
    }

    pub(super) fn accepted(&mut self, first: PilotId, job: &str, effects: &mut Effects) {
        let now = effects.now();
        for id in self.members(first) {
            let Some(pilot) = self.pilots.get_mut(&id) else { continue };
            pilot.record.job = Some(job.to_owned());
            pilot.record.submitted = Some(now);
            if matches!(pilot.stage, Stage::Submitting | Stage::Unclear(..)) {
                pilot.enter(Stage::Queued, now);
            }
            effects.record(Record::Pilot(pilot.record.clone()));
            if id == first {
                let SiteState { submitter, watch, .. } = &mut self.all[pilot.site.0];
                submitter.is_probing = false;
                submitter.batch = submitter.batch.saturating_add(1);
                watch.begin(now);
            }
        }
    }
}
