//! A site's health: what each kind of refusal teaches, when to back off, and when to stop.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use coaster_protocol::PilotId;

use super::{Pilot, Sites, Stage};
use crate::model::{Problem, RefusalKind, Site, SiteId, Time, brief};
use crate::parts::effects::Effects;

/// The submit command of a core that has died may go on for so long.
const STRAY_CALL: Duration = Duration::from_secs(3);

const CONCURRENT_CALLS: usize = 16;

/// Rounds of failure after which a site stops. An outage gets about five minutes.
const PATIENCE: u32 = 3;
const OUTAGE_PATIENCE: u32 = 10;
const LONGEST_BACK_OFF: Duration = Duration::from_mins(1);

pub(super) struct Submitter {
    /// First pilots of the orders that are stored and wait for their turn.
    pub(super) ready: VecDeque<PilotId>,
    /// Calls under way, and whether each has overlapped another.
    pub(super) calls: BTreeMap<PilotId, bool>,
    pub(super) concurrency: usize,
    pub(super) next_call: Time,
    pub(super) uses_arrays: bool,
    /// The most pilots to order at once: halved when the user's job limit is hit.
    pub(super) batch: u32,
    /// How many pilots the site turned out to take, and when to try for more.
    ceiling: Option<(u32, Time)>,
    /// What the scheduler said at that limit.
    limit_words: String,
    /// Rounds of failure since a pilot last ran a task.
    failures: u32,
    last_failure: Option<Time>,
    resume_at: Time,
    /// Until a submission succeeds, one is tried at a time.
    pub(super) is_probing: bool,
    /// The latest of those failures.
    last_told: Option<String>,
    /// Pilots that were given up for lost, and whose jobs may exist all the same.
    unaccounted: u32,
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
            unaccounted: 0,
        }
    }

    pub(super) fn note_health(&mut self) {
        self.failures = 0;
        self.last_told = None;
    }

    pub(super) fn start_afresh(&mut self) {
        self.note_health();
        self.ceiling = None;
        self.resume_at = Time::default();
    }

    /// Some sites refuse arrays, each in words of its own. So whatever the words, a plain job is
    /// tried before a refusal is believed. Returns whether there is one to try.
    pub(super) fn try_plain_job(&mut self, was_array: bool) -> bool {
        self.uses_arrays &= !was_array;
        self.is_probing |= was_array;
        was_array
    }
}

impl Sites {
    /// What is left of `max_total_pilots`.
    pub(crate) fn pilots_left(&self, site: SiteId) -> Option<u32> {
        let state = &self[site];
        let most = state.site.max_total_pilots.filter(|_| state.site.is_batch())?;
        let live = self.pilots_of(site).filter(|pilot| pilot.stage != Stage::Gone).count() as u32;
        Some(most.get().saturating_sub(live + state.pilots_ended + state.submitter.unaccounted))
    }

    /// How many more pilots the site may have now, and the limit that says so.
    pub(crate) fn room_for_pilots(
        &self,
        site: SiteId,
        max_pilots: u32,
        now: Time,
    ) -> (u32, String) {
        let state = &self[site];
        let submitter = &state.submitter;
        let count =
            |filter: fn(&Pilot) -> bool| self.pilots_of(site).filter(|p| filter(p)).count() as u32;
        let live = count(|pilot| pilot.stage != Stage::Gone);
        let on_order = count(Pilot::is_on_order);
        let unanswered =
            count(|p| matches!(p.stage, Stage::Ordered | Stage::Submitting | Stage::Unclear(..)));
        let ceiling = submitter.ceiling.filter(|&(_, until)| now < until);
        let queued_cap = state.site.max_queued_pilots.map(|cap| cap.get());
        let at_limit = format!("at the scheduler's limit on jobs ({})", submitter.limit_words);
        let failure = brief(submitter.last_told.as_deref().unwrap_or_default(), 200);
        let backing_off = format!("backing off after a failure ({failure})");
        // Under a limit on calls, demand gathers until the next is due, and then goes as one array.
        let awaits_turn = state.site.max_submit_rate.is_some()
            && submitter.uses_arrays
            && (now < submitter.next_call || count(|pilot| pilot.stage == Stage::Ordered) > 0);
        let limits = [
            (state.stopped.is_some().then_some(0), "the site has stopped"),
            ((now < submitter.resume_at).then_some(0), &*backing_off),
            (awaits_turn.then_some(0), "at max_submit_rate"),
            (Some(max_pilots.saturating_sub(live)), "at max_pilots"),
            (self.pilots_left(site), "at max_total_pilots"),
            (queued_cap.map(|cap| cap.saturating_sub(on_order)), "at max_queued_pilots"),
            (ceiling.map(|(most, _)| most.saturating_sub(live)), &*at_limit),
            (
                (submitter.failures > 0)
                    .then(|| 1u32.saturating_sub(on_order + count(Pilot::is_untried))),
                "trying one pilot after a failure",
            ),
            (
                submitter.is_probing.then(|| 1u32.saturating_sub(unanswered)),
                "trying one submission",
            ),
            (
                Some(submitter.batch.saturating_sub(unanswered)),
                "finding the scheduler's limit on jobs",
            ),
        ];
        let limits = limits.into_iter().filter_map(|(room, name)| Some((room?, name)));
        limits
            .min_by_key(|&(room, _)| room)
            .map_or((0, String::new()), |(room, name)| (room, name.to_owned()))
    }

    pub(super) fn hit_limit(
        &mut self,
        site: SiteId,
        refused: u32,
        problem: &Problem,
        effects: &mut Effects,
    ) {
        let live = self.pilots_of(site).filter(|pilot| pilot.stage != Stage::Gone).count() as u32;
        let state = &mut self.all[site.0];
        state.submitter.batch = (refused / 2).max(1);
        if refused > 1 {
            return;
        }
        // The user's other jobs count too, and they will end.
        let ceiling = (live, effects.now() + state.site.poll_interval.0);
        state.submitter.limit_words.clone_from(&problem.what);
        if state.submitter.ceiling.replace(ceiling).is_none() {
            let words = &problem.what;
            state.tell(
                format_args!("takes no more jobs for now, so more follow as others end ({words})"),
                effects,
            );
        }
    }

    /// A poll did not show a pilot whose submission was unclear. Two such polls settle it.
    pub(super) fn not_found(&mut self, id: PilotId, effects: &mut Effects) {
        let pilot = &self.pilots[&id];
        let Stage::Unclear(refusal, misses) = pilot.stage.clone() else { return };
        if misses == 0 {
            return self.set_stage(id, Stage::Unclear(refusal, 1), effects);
        } else if pilot.is_inherited && effects.now() < pilot.since + STRAY_CALL {
            return;
        }
        let was_array = pilot.record.element.is_some();
        self.all[pilot.site.0].submitter.unaccounted += u32::from(refusal.may_hide_a_job());
        if refusal.kind == RefusalKind::Outage {
            self.fail(id, refusal.problem, OUTAGE_PATIENCE, effects);
        } else if !self.all[pilot.site.0].submitter.try_plain_job(was_array) {
            self.pilot_failed(id, refusal.problem, effects);
        }
        self.forget_pilot(id, effects);
    }

    pub(crate) fn pilot_failed(&mut self, id: PilotId, problem: Problem, effects: &mut Effects) {
        self.fail(id, problem, PATIENCE, effects);
    }

    /// Unlike one that fails on a bad node, it stops its site however well the other pilots do.
    pub(crate) fn pilot_ran_no_task(
        &mut self,
        id: PilotId,
        problem: Problem,
        effects: &mut Effects,
    ) {
        self.pilot_failed(id, problem.clone(), effects);
        let pilot = &self.pilots[&id];
        if !pilot.is_inherited && self[pilot.site].submitter.failures >= PATIENCE {
            self.stop(pilot.site, problem, effects);
        }
    }

    /// Pilots that were ordered together fail as one round.
    fn fail(&mut self, id: PilotId, problem: Problem, patience: u32, effects: &mut Effects) {
        let (pilot, now) = (&self.pilots[&id], effects.now());
        let state = &mut self.all[pilot.site.0];
        let submitter = &mut state.submitter;
        if pilot.is_inherited || submitter.last_failure >= Some(pilot.record.ordered) {
            return;
        }
        submitter.last_failure = Some(now);
        submitter.failures += 1;
        let pause = Duration::from_millis(500 << submitter.failures.min(10));
        submitter.resume_at = now + pause.min(LONGEST_BACK_OFF);
        if submitter.failures >= patience && state.running == 0 {
            self.stop(pilot.site, problem, effects);
        } else if submitter.last_told.replace(problem.what.clone()).is_none() {
            state.warn(problem, effects);
        }
    }
}
