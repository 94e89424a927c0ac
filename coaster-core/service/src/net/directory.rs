//! Sends the workers of a large pilot to relays. The first to call is told to open one, and the next
//! are told where it is, until it is full. Nothing here outlives a core, or needs to: a worker
//! remembers its relay, and one that finds none comes directly.

use std::time::Duration;

use coaster_engine::{Crowd, Gathering};
use coaster_protocol::relay::Line;
use coaster_protocol::{Address, Hello, Redirect, Route, ToWorker, WorkerId};
use rustc_hash::FxHashMap;
use tokio::time::Instant;

/// For a relay to open. Its workers must be back before a broken link costs them their tasks.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Directory {
    filling: FxHashMap<Crowd, Filling>,
    /// By host: since when, and the workers that wait for its address.
    opening: FxHashMap<WorkerId, (Instant, Vec<Box<dyn Line>>)>,
}

/// The relay that takes a crowd's next worker.
struct Filling {
    host: WorkerId,
    address: Option<Address>,
    places: u32,
}

impl Directory {
    /// Gives the line back if the worker is to stay on it.
    pub(super) fn receive(
        &mut self,
        hello: &Hello,
        line: Box<dyn Line>,
        gathering: Option<Gathering>,
    ) -> Option<Box<dyn Line>> {
        let address = if let Route::Hosting(address) = &hello.route { Some(address) } else { None };
        if let Some((_, waiting)) = self.opening.remove(&hello.worker) {
            let way = address.cloned().map_or(Redirect::Direct, Redirect::Join);
            waiting.into_iter().for_each(|line| redirect(line, way.clone()));
        }
        let filling = gathering.and_then(|it| self.filling.get_mut(&it.crowd));
        match (filling.filter(|relay| relay.host == hello.worker), address) {
            (Some(own), Some(address)) => own.address = Some(address.clone()),
            (Some(_), None) => self.forget(hello.worker),
            (None, _) => {}
        }
        let (Route::Open, Some(Gathering { crowd, size, cache_size })) = (&hello.route, gathering)
        else {
            return Some(line);
        };
        let Some(relay) = self.filling.get_mut(&crowd).filter(|relay| relay.places > 0) else {
            let relay = Filling { host: hello.worker, address: None, places: size - 1 };
            self.filling.insert(crowd, relay);
            self.opening.insert(hello.worker, (Instant::now(), Vec::new()));
            redirect(line, Redirect::Host { cache_size });
            return None;
        };
        relay.places -= 1;
        match (&relay.address, self.opening.get_mut(&relay.host)) {
            (Some(address), _) => redirect(line, Redirect::Join(address.clone())),
            (None, Some((_, waiting))) => waiting.push(line),
            (None, None) => return Some(line),
        }
        None
    }

    /// Nobody more is sent to this worker's relay, if it has one.
    pub(super) fn forget(&mut self, host: WorkerId) {
        self.filling.retain(|_, relay| relay.host != host);
    }

    pub(super) fn give_up_on_the_late(&mut self) {
        let is_late = |_: &_, (since, _): &mut (Instant, _)| since.elapsed() >= PATIENCE;
        for (host, (_, waiting)) in Vec::from_iter(self.opening.extract_if(is_late)) {
            waiting.into_iter().for_each(|line| redirect(line, Redirect::Direct));
            self.forget(host);
        }
    }
}

fn redirect(line: Box<dyn Line>, to: Redirect) {
    line.send(vec![ToWorker::Redirect(to)]);
}
