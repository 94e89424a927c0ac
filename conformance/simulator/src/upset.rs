//! The death of the core, and trouble on the workers' links.

use std::time::Duration;

use coaster_engine::units::Time;
use coaster_engine::{Engine, Event, SiteId};

use super::cluster::Call;
use super::worker::Step;
use super::{Happening, Upset, World, config};

impl World<'_> {
    pub(super) fn upset(&mut self, upset: Upset) {
        self.trace(&upset);
        self.checker.notes(upset);
        let alive: Vec<usize> =
            (0..self.workers.len()).filter(|&index| !self.workers[index].is_gone).collect();
        match (upset, self.random.choice(&alive)) {
            (Upset::Crash(downtime), _) if !self.is_down => self.crash(downtime),
            (Upset::Partition(length), Some(&index)) => self.cut_off(index, length),
            (Upset::Reset, Some(&index)) => self.reset_link(index),
            _ => {}
        }
    }

    fn crash(&mut self, downtime: Duration) {
        self.is_down = true;
        self.store.lose_uncommitted();
        self.checker.records_are(&self.store);
        self.agenda.happenings.retain(|_, happening| match happening {
            // The scheduler's commands outlive the core.
            Happening::Cluster(_, call @ (Call::Submit(_) | Call::Cancel(_))) => {
                *call = Call::Unheard(Box::new(std::mem::replace(call, Call::Poll)));
                true
            }
            Happening::Cluster(_, Call::Poll | Call::Inspect(_))
            | Happening::Engine(_)
            | Happening::Store(_) => false,
            other => !matches!(other, Happening::Worker(_, Step::Arrive(..))),
        });
        (0..self.workers.len()).for_each(|index| self.reset_link(index));
        self.agenda.after(downtime, Happening::Start);
    }

    /// The first core starts as any later one does.
    pub(super) fn start_core(&mut self) {
        (self.engine, self.is_down) =
            (Engine::new(config(self.scenario), Time(self.agenda.now)), false);
        self.tell(Event::Inherited(self.store.past()));
        for (site, place) in self.scenario.places.iter().enumerate() {
            self.tell(Event::Surveyed(SiteId(site), place.offer().map(Box::new)));
        }
        self.store.backlog().into_iter().for_each(|added| self.tell(added));
        self.tell(Event::InputClosed);
    }
}
