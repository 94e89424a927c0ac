//! Whether a task that died of KILL was the kernel's victim.
//!
//! The kernel only counts its victims. Reading that count at each start would slow every task, so
//! it is read now and then, and each rise is dated and explains one death.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// A task ends this soon after the kill that it dies of.
const AFTERMATH: Duration = Duration::from_secs(10);

pub(super) struct Kills {
    count: u64,
    /// When each was noticed, the oldest first.
    unexplained: VecDeque<Instant>,
}

impl Kills {
    pub(super) fn new(count: u64) -> Kills {
        Kills { count, unexplained: VecDeque::new() }
    }

    pub(super) fn note(&mut self, count: u64, now: Instant) {
        self.unexplained.retain(|&noticed| now - noticed < AFTERMATH);
        self.unexplained.extend((self.count..count).map(|_| now).take(4096));
        self.count = count;
    }

    /// Takes one that may have hit a task that started then.
    pub(super) fn claim(&mut self, started: Instant) -> bool {
        let place = self.unexplained.iter().position(|&noticed| noticed > started);
        place.and_then(|place| self.unexplained.remove(place)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_explains_one_death_of_a_task_that_ran_just_then() {
        let origin = Instant::now();
        let at = |seconds| origin + Duration::from_secs(seconds);
        let mut kills = Kills::new(5);
        kills.note(5, at(1));
        assert!(!kills.claim(at(0)));
        kills.note(6, at(2));
        assert!(!kills.claim(at(3)), "it started later");
        assert!(kills.claim(at(0)) && !kills.claim(at(0)));
        kills.note(7, at(4));
        kills.note(7, at(60));
        assert!(!kills.claim(at(0)), "it lived on for long");
    }
}
