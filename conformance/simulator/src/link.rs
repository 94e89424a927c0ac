//! A worker's connections to the core. Each carries messages in order, until it breaks.

use std::time::Duration;

use coaster_engine::Event;
use coaster_protocol::{ToWorker, WorkerId};
use coaster_worker::state::DialFailure;

use crate::World;
use crate::agenda::Happening;
use crate::core::Life;

const DIAL_LIMIT: Duration = Duration::from_secs(20);

/// Connections go by number.
pub(crate) enum Traffic {
    Dial {
        since: Duration,
    },
    ToWorker(u32, ToWorker),
    ToCore(u32, Event),
    /// The worker finds the connection closed.
    Closed(u32),
    /// No message, but the point by which the core's answers to so many of the user's commands
    /// have arrived.
    Marker(u32, u32),
}

#[derive(Default)]
pub(crate) struct Link {
    /// The two ends may disagree on which connection there is.
    at_worker: Option<u32>,
    at_core: Option<u32>,
    /// The latest on which the core has sent a welcome.
    welcomed: Option<u32>,
    dials: u32,
    /// When the last message in each direction arrives, since none overtakes another.
    last_to_worker: Duration,
    last_to_core: Duration,
    pub(crate) cut_until: Option<Duration>,
    /// Assignments that are on their way.
    pub(crate) incoming: u32,
}

impl Link {
    pub(crate) fn is_up(&self, now: Duration) -> bool {
        self.at_worker.is_some()
            && (self.at_core, self.welcomed) == (self.at_worker, self.at_worker)
            && self.cut_until.is_none_or(|end| end <= now)
    }
}

pub(crate) fn id_of(index: usize) -> WorkerId {
    WorkerId(index as i64 + 1)
}

pub(crate) fn index_of(id: WorkerId) -> usize {
    id.0 as usize - 1
}

impl World<'_> {
    fn carry(&mut self, index: usize, traffic: Traffic) {
        let latency = self.scenario.places[self.workers[index].site].latency;
        let arrival = self.agenda.now + latency - self.up_to(latency / 2);
        let link = &mut self.workers[index].link;
        let last = match traffic {
            Traffic::ToCore(..) => &mut link.last_to_core,
            _ => &mut link.last_to_worker,
        };
        *last = arrival.max(*last).max(link.cut_until.unwrap_or_default());
        self.agenda.at(*last, Happening::Link(index, traffic));
    }

    pub(crate) fn send_to_worker(&mut self, index: usize, message: ToWorker) {
        let link = &mut self.workers[index].link;
        let Some(connection) = link.at_core else { return };
        match message {
            ToWorker::Run(_) => link.incoming += 1,
            ToWorker::Welcome { .. } => {
                link.welcomed = Some(connection);
                self.unmarked.push(index);
            }
            _ => {}
        }
        self.carry(index, Traffic::ToWorker(connection, message));
    }

    pub(crate) fn send_to_core(&mut self, index: usize, event: Event) {
        if let Some(connection) = self.workers[index].link.at_worker {
            self.carry(index, Traffic::ToCore(connection, event));
        }
    }

    pub(crate) fn hang_up(&mut self, index: usize) {
        if let Some(connection) = self.workers[index].link.at_core.take() {
            self.carry(index, Traffic::Closed(connection));
        }
    }

    /// The worker's end goes. If `is_heard`, the core learns of it after what was sent.
    pub(crate) fn drop_link(&mut self, index: usize, is_heard: bool) {
        if is_heard {
            self.send_to_core(index, Event::Disconnected(id_of(index)));
        }
        self.workers[index].link.at_worker = None;
        self.checker.worker_drops_its_queue(index);
    }

    /// Both ends learn at once, and what was on its way is lost.
    pub(crate) fn reset_link(&mut self, index: usize) {
        if self.workers[index].link.at_core.take().is_some() {
            self.tell(Event::Disconnected(id_of(index)));
        }
        if let Some(connection) = self.workers[index].link.at_worker {
            self.link_step(index, Traffic::Closed(connection));
        }
    }

    pub(crate) fn cut_off(&mut self, index: usize, length: Duration) {
        let worker = &mut self.workers[index];
        worker.link.cut_until = worker.link.cut_until.max(Some(self.agenda.now + length));
        self.checker.worker_is_cut_off(index, worker);
    }

    pub(crate) fn mark_all(&mut self) {
        self.unmarked.extend(0..self.workers.len());
    }

    pub(crate) fn send_markers(&mut self) {
        while let Some(index) = self.unmarked.pop() {
            let (link, commands) = (&self.workers[index].link, self.checker.user_commands());
            if let Some(connection) = link.at_core.filter(|&it| link.welcomed == Some(it))
                && commands > 0
            {
                self.carry(index, Traffic::Marker(connection, commands));
            }
        }
    }

    pub(crate) fn link_step(&mut self, index: usize, traffic: Traffic) {
        let (now, link) = (self.worker_time(index), &mut self.workers[index].link);
        link.incoming -= u32::from(matches!(traffic, Traffic::ToWorker(_, ToWorker::Run(_))));
        match traffic {
            Traffic::ToCore(connection, event) => {
                if matches!(event, Event::Connected(_)) && link.at_worker == Some(connection) {
                    link.at_core = Some(connection);
                }
                if link.at_core == Some(connection) {
                    link.at_core.take_if(|_| matches!(event, Event::Disconnected(_)));
                    self.tell(event);
                }
                return;
            }
            Traffic::Dial { since } => self.dial(index, since),
            Traffic::ToWorker(connection, _)
            | Traffic::Closed(connection)
            | Traffic::Marker(connection, _)
                if link.at_worker != Some(connection) =>
            {
                return;
            }
            Traffic::ToWorker(_, message) => self.receive(index, message),
            Traffic::Closed(_) => {
                self.drop_link(index, false);
                self.workers[index].state.disconnected(now, String::new());
            }
            Traffic::Marker(_, count) => self.checker.worker_has_heard(index, count, &self.workers),
        }
        self.drive(index);
    }

    fn dial(&mut self, index: usize, since: Duration) {
        let (now, worker) = (self.worker_time(index), &mut self.workers[index]);
        let unreachable = |is_dead| DialFailure::Unreachable { why: String::new(), is_dead };
        let failure = match worker.link.cut_until.filter(|&end| end > self.agenda.now) {
            _ if worker.is_gone => return,
            Some(end) if self.agenda.now < since + DIAL_LIMIT => {
                let again = Happening::Link(index, Traffic::Dial { since });
                return self.agenda.at(end.min(since + DIAL_LIMIT), again);
            }
            _ if self.core.life == Life::Ended => DialFailure::RunEnded,
            // A relay with no core keeps its workers waiting, as a dead core does.
            _ if !self.core.is_up() || self.clusters[worker.site].link_down_since.is_some() => {
                unreachable(true)
            }
            Some(_) => unreachable(false),
            None => {
                worker.link.dials += 1;
                worker.link.at_worker = Some(worker.link.dials);
                let hello = worker.state.connected(now, coaster_protocol::Route::Open);
                return self.send_to_core(index, Event::Connected(hello));
            }
        };
        worker.state.dial_failed(now, failure);
    }
}
