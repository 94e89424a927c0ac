//! Virtual time, and what is yet to happen in it.

use std::collections::BTreeMap;
use std::time::Duration;

use coaster_engine::Event;

use crate::Fault;
use crate::cluster::Call;
use crate::link::Traffic;
use crate::staging::Copy;
use crate::store::StoreStep;
use crate::worker::Step;

/// Late enough for a clock to be behind it.
pub(crate) const START: Duration = Duration::from_hours(24);

/// Sites and workers go by their index.
pub(crate) enum Happening {
    Engine(Event),
    Store(StoreStep),
    Cluster(usize, Call),
    Worker(usize, Step),
    Link(usize, Traffic),
    Copy(usize, Copy),
    Fault(Fault),
    /// A remote site's link has been down for its `orphan_timeout`, unless it has come back.
    RelayGivesUp(usize),
    LinkMends(usize),
    CoreStarts,
}

pub(crate) struct Agenda {
    pub(crate) now: Duration,
    planned: u64,
    /// In order of time, and then of planning.
    happenings: BTreeMap<(Duration, u64), Box<Happening>>,
}

impl Agenda {
    pub(crate) fn new() -> Agenda {
        Agenda { now: START, planned: 0, happenings: BTreeMap::new() }
    }

    pub(crate) fn at(&mut self, time: Duration, happening: Happening) {
        self.planned += 1;
        self.happenings.insert((time, self.planned), Box::new(happening));
    }

    pub(crate) fn after(&mut self, delay: Duration, happening: Happening) {
        self.at(self.now + delay, happening);
    }

    pub(crate) fn next_time(&self) -> Option<Duration> {
        self.happenings.keys().next().map(|&(time, _)| time)
    }

    pub(crate) fn pop_due(&mut self) -> Option<Happening> {
        Some(*self.happenings.first_entry().filter(|next| next.key().0 <= self.now)?.remove())
    }

    pub(crate) fn retain(&mut self, mut keeps: impl FnMut(&mut Happening) -> bool) {
        self.happenings.retain(|_, happening| keeps(happening));
    }
}
