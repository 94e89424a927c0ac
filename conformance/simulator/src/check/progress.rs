//! Finds a run that stands still in silence, whose pilots keep coming and going to no end, or that
//! does not end as it should.

use std::collections::HashSet;
use std::time::Duration;

use coaster_engine::{Action, Ending, Engine, Record, STALLED};
use coaster_protocol::PilotId;

use super::{Check, require};
use crate::agenda::START;
use crate::cluster::Cluster;
use crate::{Fault, Place, Scenario};

/// A core needs over a minute to give up a node that has vanished with its tasks.
const LONGEST_SILENCE: Duration = Duration::from_mins(2);

/// Pilots that are ordered after others have ended begin a new round.
const MOST_ROUNDS: u32 = 4;

/// A submission that times out passes for an outage, with which a core has more patience.
const MOST_UNCLEAR_ROUNDS: u32 = 11;

/// No result in this long for each core, beyond the longest task, means that none will come.
const PATIENCE: Duration = Duration::from_hours(4);

/// A core that closes gives up on a scheduler that was down this recently.
const LAST_CALL: Duration = Duration::from_secs(25);

/// More steps than this at one instant mean that a real core would spin.
const MOST_STEPS_AT_ONCE: u32 = 100_000;

pub(super) struct Progress<'a> {
    scenario: &'a Scenario,
    pub(super) last_result: Duration,
    patience: Duration,
    steps_at_once: u32,
    /// The rest counts from when a task last ran, or a core started.
    since: Duration,
    was_told: bool,
    /// For each site, its rounds of pilots, and whether one of the last round has ended.
    rounds: Vec<(u32, bool)>,
    /// An earlier core's pilots don't count, since the site's keys may have been mended since.
    ordered_by_this_core: HashSet<PilotId>,
}

impl<'a> Progress<'a> {
    pub(super) fn new(scenario: &'a Scenario) -> Progress<'a> {
        let wait = scenario.places.iter().map(|place| place.profile.delays.queue_wait.0).max();
        let longest = scenario.batches.iter().map(|batch| *batch.duration.end()).max();
        // Pilots that can do nothing may have to go through a small cluster one by one.
        let in_vain = scenario.places.iter().filter(|Place { defects, .. }| {
            !defects.slow_setup.is_zero() || !defects.full_disks.is_empty()
        });
        let in_vain = in_vain.map(|it| it.site.pilot_time.0 * it.site.max_pilots.get()).max();
        Progress {
            scenario,
            last_result: START,
            patience: 4 * wait.into_iter().chain(longest).chain(in_vain).sum::<Duration>(),
            steps_at_once: 0,
            since: START,
            was_told: false,
            rounds: vec![(0, false); scenario.places.len()],
            ordered_by_this_core: HashSet::new(),
        }
    }

    pub(super) fn core_starts(&mut self) {
        self.patience += PATIENCE;
        self.ordered_by_this_core.clear();
    }

    /// Pilots that the user's change has withdrawn were not ordered in vain.
    pub(super) fn site_changes(&mut self) {
        self.ordered_by_this_core.clear();
    }

    pub(super) fn pilot_ends(&mut self, site: usize, pilot: PilotId) {
        self.rounds[site].1 |= self.ordered_by_this_core.contains(&pilot);
    }

    pub(super) fn engine_acts(&mut self, action: &Action, now: Duration) {
        match action {
            Action::Tell(text) | Action::Warn(text) => self.was_told |= text.starts_with(STALLED),
            Action::Record(Record::Result(_)) => self.last_result = now,
            // Under a limit on calls, one round's submissions can take long.
            Action::Record(Record::Pilot(pilot))
                if pilot.submitted.or(pilot.started).or(pilot.ended).is_none() =>
            {
                self.ordered_by_this_core.insert(pilot.id);
                for (place, (rounds, has_ended)) in
                    self.scenario.places.iter().zip(&mut self.rounds)
                {
                    *rounds +=
                        u32::from(place.site.name == pilot.site && std::mem::take(has_ended));
                }
            }
            _ => {}
        }
    }

    /// The run has warned of it, and may believe that tasks run there.
    pub(super) fn link_is_down(&mut self, now: Duration) {
        self.since = now;
    }

    pub(super) fn time_passes(&mut self, span: Duration) -> Check {
        self.steps_at_once = if span.is_zero() { self.steps_at_once + 1 } else { 0 };
        require!(Progress, self.steps_at_once < MOST_STEPS_AT_ONCE, "it never rests");
        Ok(())
    }

    /// `engine` is absent unless tasks wait for it and none is under way.
    pub(super) fn check(&mut self, now: Duration, engine: Option<&Engine>) -> Check {
        let Some(engine) = engine else {
            self.since = now;
            self.was_told = false;
            self.rounds.fill((0, false));
            return Ok(());
        };
        for (Place { site, defects, .. }, (rounds, _)) in
            self.scenario.places.iter().zip(&self.rounds)
        {
            let most =
                if defects.unclear_submission > 0.0 { MOST_UNCLEAR_ROUNDS } else { MOST_ROUNDS };
            require!(
                Progress,
                *rounds <= most,
                "{} keeps ordering pilots that run no task",
                site.name
            );
        }
        if now >= self.since + LONGEST_SILENCE {
            let status = engine.status();
            let is_explained =
                status.sites.iter().all(|site| site.waiting.is_some() || site.running > 0);
            require!(Progress, self.was_told && is_explained, "it waits in silence: {status:?}");
        }
        Ok(())
    }

    pub(super) fn check_end(&self, now: Duration, engine: Option<&Engine>) -> Check {
        let is_alive = now < self.last_result + self.patience;
        require!(End, is_alive, "no progress: {:?}", engine.map(Engine::status));
        Ok(())
    }

    /// The engine names the jobs that a scheduler out of its reach will not let it cancel.
    pub(super) fn check_queues(
        &self,
        ending: &Ending,
        clusters: &[Cluster],
        now: Duration,
    ) -> Check {
        for (cluster, place) in clusters.iter().zip(&self.scenario.places) {
            let is_out_of_reach = [now, now - LAST_CALL].iter().any(|&time| place.is_down_at(time))
                || cluster.link_down_since.is_some();
            let left = cluster.model.jobs().find(|job| !job.is_done());
            let may_leave = is_out_of_reach || matches!(ending, Ending::Left(_));
            require!(End, left.is_none() || may_leave, "{} is left with {left:?}", place.site.name);
        }
        Ok(())
    }

    pub(super) fn check_ending(&self, ending: &Ending) -> Check {
        let Scenario { places, faults, .. } = self.scenario;
        let may_stop = |Place { site, defects, .. }: &Place| {
            defects.refuses_all
                || defects.bad_start > 0.0
                || defects.short_grant > 0
                || defects.memory_cap.is_some()
                || !defects.slow_setup.is_zero()
                || !defects.full_disks.is_empty()
                || site.max_node_hours.is_some()
                || site.max_total_pilots.is_some()
        };
        let mut faults = faults.iter().map(|(_, fault)| fault);
        let has_cause = match ending {
            Ending::Complete => true,
            Ending::Cancelled => faults.any(|fault| *fault == Fault::CancelRun),
            Ending::Stopped(_) => {
                places.iter().any(may_stop)
                    || faults.any(|fault| {
                        matches!(*fault, Fault::LinkDown(site, length) if length > places[site].site.orphan_timeout.0)
                    })
            }
            Ending::Left(_) | Ending::Interrupted => false,
        };
        require!(End, has_cause, "{ending:?}");
        Ok(())
    }
}
