//! The service's part: it starts an engine, carries out its actions, and ends.

use std::time::Duration;

use coaster_engine::problem::Problem;
use coaster_engine::units::Time;
use coaster_engine::{Action, Config, Ending, Engine, Event, SiteId};

use crate::agenda::Happening;
use crate::cluster::Call;
use crate::link::{Traffic, index_of};
use crate::store::StoreStep;
use crate::{Scenario, World, shift};

pub(crate) struct Core {
    engine: Engine,
    /// How many came before it.
    generation: usize,
    /// How many seconds its clock is ahead.
    skew: i64,
    has_news: bool,
    pub(crate) life: Life,
    /// A successor starts this long after its end.
    pub(crate) downtime: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Life {
    Serving,
    /// It takes no more commands.
    Exiting,
    /// Gone, leaving its pilots to a successor.
    Left,
    /// Gone, and wants no workers.
    Ended,
}

impl Core {
    pub(crate) fn new(scenario: &Scenario, generation: usize, now: Duration) -> Core {
        let config = Config {
            job_prefix: "sim-".to_owned(),
            sites: scenario.places.iter().map(|place| place.site.clone()).collect(),
            max_running: scenario.max_running,
            ..Config::default()
        };
        let skew = scenario.core_clocks.get(generation).copied().unwrap_or(0);
        let engine = Engine::new(config, Time(shift(now, skew)));
        Core { engine, generation, skew, has_news: false, life: Life::Serving, downtime: None }
    }

    pub(crate) fn is_up(&self) -> bool {
        matches!(self.life, Life::Serving | Life::Exiting)
    }

    pub(crate) fn engine(&self) -> Option<&Engine> {
        self.is_up().then_some(&self.engine)
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        Some(shift(self.engine()?.next_deadline().0, -self.skew))
    }
}

impl World<'_> {
    /// The first core starts as any later one does.
    pub(crate) fn start_core(&mut self) {
        self.store.reopen();
        let [released, _] = self.store.review_held();
        let past = self.store.past();
        self.checker.core_starts(&past, &self.store);
        self.checker.tasks_are_ready(&released);
        self.tell(Event::Inherited(past));
        for (site, place) in self.scenario.places.iter().enumerate() {
            self.tell(Event::Surveyed(SiteId(site), place.capacity().map(Box::new)));
            if self.clusters[site].link_down_since.is_some() {
                self.tell(Event::LinkDown(SiteId(site), Problem::new("no route")));
            }
        }
        for added in self.store.news(&released) {
            self.tell(added);
        }
        self.tell(Event::InputClosed);
    }

    pub(crate) fn resume(&mut self) {
        self.core = Core::new(self.scenario, self.core.generation + 1, self.agenda.now);
        self.start_core();
    }

    /// With no core, the event is lost.
    pub(crate) fn tell(&mut self, event: Event) {
        if self.core.is_up() {
            self.trace(&event);
            (self.observer)(&event);
            self.checker.engine_hears(&event);
            self.core.engine.handle(Time(shift(self.agenda.now, self.core.skew)), event);
            self.core.has_news = true;
        }
    }

    pub(crate) fn advance_core(&mut self) {
        let Some(deadline) = self.core.deadline() else { return };
        if !std::mem::take(&mut self.core.has_news) && self.agenda.now < deadline {
            return;
        }
        self.core.engine.advance(Time(shift(self.agenda.now, self.core.skew)));
        self.checker.check_books(&self.core.engine);
        while self.core.is_up()
            && let Some(action) = self.core.engine.poll_action()
        {
            match self.scenario.tamper {
                Some(tamper) => tamper(action).into_iter().for_each(|action| self.act(action)),
                None => self.act(action),
            }
        }
        self.send_markers();
    }

    fn act(&mut self, action: Action) {
        self.trace(&action);
        self.checker.engine_acts(&action, &self.workers);
        match action {
            Action::Send(worker, message) => self.send_to_worker(index_of(worker), message),
            Action::Hangup(worker) => self.hang_up(index_of(worker)),
            Action::ListInputs(copying) => self.list_inputs(&copying),
            Action::Deliver(copying, _) => self.deliver(&copying),
            Action::Load { queue, after, limit } => {
                self.ask_store(StoreStep::Load { queue, after, limit })
            }
            Action::Find(worker, tasks) => self.ask_store(StoreStep::Find(worker, tasks)),
            Action::Foresee(ending, _) => self.ask_store(StoreStep::Foresee(ending)),
            Action::Record(record) => self.store.record(record),
            Action::Commit { mark, .. } => self.ask_store(self.store.commit(mark)),
            Action::Submit(site, order) => self.call(site, Call::Submit(order)),
            Action::Poll(site, _) => self.call(site, Call::Poll),
            Action::Inspect(site, pilots) => self.call(site, Call::Inspect(pilots)),
            Action::Cancel(site, jobs) => self.call(site, Call::Cancel(jobs)),
            Action::Tell(_) | Action::Warn(_) => {}
            Action::Exit(ending) => self.exit(ending),
        }
    }

    fn exit(&mut self, ending: Ending) {
        self.checker.core_exits(&ending, &self.clusters);
        match (&ending, self.core.downtime) {
            (Ending::Left(_), Some(downtime)) => self.stop_core(Life::Left, downtime),
            (Ending::Stopped(_), Some(downtime)) => self.stop_core(Life::Ended, downtime),
            _ => self.ending = Some(ending),
        }
    }

    pub(crate) fn stop_core(&mut self, life: Life, downtime: Duration) {
        self.core.life = life;
        self.agenda.retain(|happening| match happening {
            // The scheduler's commands outlive the core.
            Happening::Cluster(_, call @ (Call::Submit(_) | Call::Cancel(_))) => {
                *call = Call::Unheard(Box::new(std::mem::replace(call, Call::Poll)));
                true
            }
            Happening::Cluster(_, Call::Poll | Call::Inspect(_))
            | Happening::Engine(_)
            | Happening::Store(_)
            | Happening::Copy(..)
            | Happening::Link(_, Traffic::ToCore(..)) => false,
            _ => true,
        });
        for index in 0..self.workers.len() {
            self.reset_link(index);
        }
        self.agenda.after(downtime, Happening::CoreStarts);
    }
}
