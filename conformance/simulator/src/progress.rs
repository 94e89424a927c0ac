//! Finds a run that stands still in silence, or whose pilots keep coming and going to no end.

use std::collections::HashSet;
use std::time::Duration;

use coaster_engine::{Action, Engine, STALLED};
use coaster_protocol::PilotId;

use super::{START, Scenario};

/// A core needs over a minute to give up a node that has vanished with its tasks.
const LONGEST_SILENCE: Duration = Duration::from_mins(2);

/// Pilots that are ordered after others have ended begin a new round.
const MOST_ROUNDS: u32 = 4;

/// A submission that times out passes for an outage, with which a core has more patience.
const MOST_UNCLEAR_ROUNDS: u32 = 11;

/// All of it counts from when a task last ran, or a core started.
pub(super) struct Progress {
    since: Duration,
    was_told: bool,
    /// For each site, its rounds of pilots, and whether one of the last round has ended.
    rounds: Vec<(u32, bool)>,
    most_rounds: Vec<u32>,
    /// An earlier core's pilots don't count, since the site's keys may have been mended since.
    ordered_by_this_core: HashSet<u32>,
}

impl Progress {
    pub(super) fn new(scenario: &Scenario) -> Progress {
        let is_unclear = scenario.places.iter().map(|place| place.faults.unclear_submission > 0.0);
        Progress {
            since: START,
            was_told: false,
            rounds: vec![(0, false); scenario.places.len()],
            most_rounds: is_unclear
                .map(|is| if is { MOST_UNCLEAR_ROUNDS } else { MOST_ROUNDS })
                .collect(),
            ordered_by_this_core: HashSet::new(),
        }
    }

    pub(super) fn core_dies(&mut self) {
        self.ordered_by_this_core.clear();
    }

    pub(super) fn restart(&mut self, now: Duration) {
        self.since = now;
        self.was_told = false;
        self.rounds.fill((0, false));
    }

    pub(super) fn pilot_ends(&mut self, site: usize, pilot: PilotId) {
        self.rounds[site].1 |= self.ordered_by_this_core.contains(&pilot.0);
    }

    pub(super) fn engine_acts(&mut self, action: &Action) {
        match action {
            Action::Tell(text) | Action::Warn(text) => self.was_told |= text.starts_with(STALLED),
            Action::Submit(site, order) => {
                self.ordered_by_this_core.extend(order.first.0..order.first.0 + order.count);
                let (rounds, has_ended) = &mut self.rounds[site.0];
                *rounds += u32::from(std::mem::take(has_ended));
            }
            _ => {}
        }
    }

    /// For a moment at which tasks wait and none runs.
    pub(super) fn flaw(&self, now: Duration, engine: &Engine) -> Option<String> {
        let mut sites = self.rounds.iter().zip(&self.most_rounds);
        if let Some(site) = sites.position(|((rounds, _), most)| rounds > most) {
            return Some(format!("site {site} keeps ordering pilots that run no task"));
        } else if now < self.since + LONGEST_SILENCE {
            return None;
        }
        let status = engine.status();
        let is_explained =
            status.sites.iter().all(|site| site.waiting.is_some() || site.running > 0);
        (!self.was_told || !is_explained).then(|| format!("it waits in silence: {status:?}"))
    }
}
