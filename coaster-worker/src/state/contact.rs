//! The link to the core: when to dial again, and when to give up.

use std::time::Duration;

use coaster_protocol::{RELAY_SILENCE, SILENCE};

/// New files can be slow to show on another NFS client; a wrong network never mends.
pub(super) const FIRST_CONTACT: Duration = Duration::from_secs(15);

pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Pausing { until: Duration },
    Dialling,
    Up { last_heard: Duration },
    Abandoned,
}

pub(super) struct Contact {
    link: Link,
    /// How much of it ends the link.
    silence: Duration,
    /// It waits for a core to come back, and not for its first sight of one.
    is_orphan: bool,
    orphan_timeout: Duration,
    /// Since when it has had neither a core nor work.
    idle_since: Duration,
    pause: Duration,
    /// Keeps a run's workers from dialling all at once.
    jitter: fastrand::Rng,
}

/// What has come of waiting until [`Contact::deadline`].
pub(super) enum Due {
    Dial,
    Silence,
}

/// What follows a failure.
pub(super) enum Verdict {
    DialAgain,
    AwaitSuccessor,
    GiveUp,
}

impl Contact {
    pub(super) fn dialling(now: Duration, orphan_timeout: Duration, seed: u64) -> Contact {
        Contact {
            link: Link::Dialling,
            silence: SILENCE,
            is_orphan: false,
            orphan_timeout,
            idle_since: now,
            pause: Duration::ZERO,
            jitter: fastrand::Rng::with_seed(seed),
        }
    }

    pub(super) fn connect(&mut self, now: Duration, is_relayed: bool) {
        self.silence = if is_relayed { RELAY_SILENCE } else { SILENCE };
        self.hear(now);
    }

    pub(super) fn is_up(&self) -> bool {
        matches!(self.link, Link::Up { .. })
    }

    pub(super) fn redial(&mut self) {
        self.link = Link::Dialling;
    }

    pub(super) fn hear(&mut self, now: Duration) {
        self.link = Link::Up { last_heard: now };
    }

    pub(super) fn lose(&mut self, now: Duration) {
        self.is_orphan = true;
        self.idle_since = now;
        self.pause = Duration::ZERO;
    }

    /// A worker that `is_busy` has all the patience that its tasks take.
    pub(super) fn fail(&mut self, now: Duration, is_busy: bool, is_core_dead: bool) -> Verdict {
        let patience = if self.is_orphan { self.orphan_timeout } else { FIRST_CONTACT };
        let mut verdict = Verdict::DialAgain;
        if is_busy {
            self.idle_since = now;
        } else if now - self.idle_since >= patience {
            if !is_core_dead || self.orphan_timeout <= patience {
                return Verdict::GiveUp;
            }
            self.is_orphan = true;
            verdict = Verdict::AwaitSuccessor;
        }
        let jitter = Duration::from_millis(self.jitter.u64(20..100));
        self.pause = (self.pause * 3 / 2).min(LONGEST_PAUSE) + jitter;
        self.link = Link::Pausing { until: now + self.pause };
        verdict
    }

    pub(super) fn abandon(&mut self) {
        self.link = Link::Abandoned;
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        match self.link {
            Link::Pausing { until } => Some(until),
            Link::Up { last_heard } => Some(last_heard + self.silence),
            Link::Dialling | Link::Abandoned => None,
        }
    }

    pub(super) fn advance(&mut self, now: Duration) -> Option<Due> {
        self.deadline().filter(|&deadline| deadline <= now)?;
        if let Link::Up { .. } = self.link {
            return Some(Due::Silence);
        }
        self.link = Link::Dialling;
        Some(Due::Dial)
    }
}
