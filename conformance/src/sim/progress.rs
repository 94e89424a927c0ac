//! Finds a run that stands still in silence, or whose pilots keep coming and going to no end.

use std::time::Duration;

use coaster_core::engine::{Action, Engine, STALLED};

use super::START;

/// A core needs over a minute to give up a node that has vanished with its tasks.
const LONGEST_SILENCE: Duration = Duration::from_mins(2);

/// Pilots that are ordered after others have ended begin a new round.
const MOST_ROUNDS: u32 = 4;

/// All of it counts from when a task last ran, or a core started.
pub(super) struct Progress {
    since: Duration,
    was_told: bool,
    /// For each site, its rounds of pilots, and whether one of the last round has ended.
    rounds: Vec<(u32, bool)>,
}

impl Progress {
    pub(super) fn new(sites: usize) -> Progress {
        Progress { since: START, was_told: false, rounds: vec![(0, false); sites] }
    }

    pub(super) fn restart(&mut self, now: Duration) {
        self.since = now;
        self.was_told = false;
        self.rounds.fill((0, false));
    }

    pub(super) fn pilot_ends(&mut self, site: usize) {
        self.rounds[site].1 = true;
    }

    pub(super) fn engine_acts(&mut self, action: &Action) {
        match action {
            Action::Tell(text) | Action::Warn(text) => self.was_told |= text.starts_with(STALLED),
            Action::Submit(site, _) => {
                let (rounds, has_ended) = &mut self.rounds[site.0];
                *rounds += u32::from(std::mem::take(has_ended));
            }
            _ => {}
        }
    }

    /// For a moment at which tasks wait and none runs.
    pub(super) fn flaw(&self, now: Duration, engine: &Engine) -> Option<String> {
        if let Some(site) = self.rounds.iter().position(|&(rounds, _)| rounds > MOST_ROUNDS) {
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
