//! Every decision of the core, and no I/O: which task goes where, which pilots to order, when to
//! give up.
//!
//! Events and the time go in through [`Engine::handle`]; after [`Engine::advance`], actions come
//! out of [`Engine::poll_action`], with a deadline for the next call. There is no clock, socket,
//! file or randomness in here, so tests and the simulator run this very code in virtual time.
//!
//! `model` has the plain types, `parts` the state, and `policies` the decisions. This file only
//! routes.
//!
//! Every item is internal to the Coaster workspace, and may change in any release.

mod model;
mod parts;
mod policies;
#[cfg(test)]
mod tests;

use coaster_protocol::{Hello, PilotId};
pub use model::events::*;
pub use model::footprint::Footprint;
pub use model::jobs::*;
pub use model::misfit::misfit;
pub use model::records::*;
pub use model::status::*;
use model::units::Time;
pub use model::{problem, site, task, text, units};
pub use parts::end_margin;
use parts::{AfterCommit, Parts, Phase};
pub use policies::progress::STALLED;
use policies::{
    activity, closing, joining, membership, misfits, outlook, pilots, placement, planner, prefetch,
    progress, quarantine, reconfiguring, recovery, relays, results, retry, status,
};

pub struct Engine(Parts);

impl Engine {
    pub fn new(config: Config, now: Time) -> Engine {
        Engine(Parts::new(config, now))
    }

    pub fn handle(&mut self, now: Time, event: Event) {
        let parts = &mut self.0;
        parts.effects.set_time(now);
        let is_from_store = matches!(event, Event::Committed(_) | Event::StoreFailed(_));
        if parts.lifecycle.is_exiting() && !is_from_store {
            return;
        }
        let Parts { backlog, workers, sites, lifecycle, effects, .. } = parts;
        match event {
            Event::Inherited(past) => recovery::inherit(parts, past),
            Event::Found(worker, tasks) => recovery::found(parts, worker, tasks),
            Event::Added { queue, priority, count } => backlog.add(queue, priority, count),
            Event::Held(count) => backlog.hold(count),
            Event::Dropped(count) => lifecycle.count_results(State::Cancelled, count),
            Event::Forgotten(tally) => lifecycle.forget_results(tally),
            Event::Foreseen(tasks) => outlook::foreseen(parts, &tasks),
            Event::InputClosed => lifecycle.close_input(),
            Event::Loaded { queue, tasks } => {
                let mut last = None;
                backlog.loaded(queue, tasks.into_iter().map(|task| sites.resolve(task, &mut last)));
                if workers.open().next().is_none() {
                    effects.review_soon();
                }
                prefetch::recall_for_higher_priority(parts);
            }
            Event::Committed(mark) => committed(parts, mark),
            Event::StoreFailed(problem) => closing::store_failed(parts, problem),
            Event::Surveyed(site, found) => sites.surveyed(site, found.map(|it| *it), effects),
            Event::Reconfigured(site, new) => reconfiguring::apply(parts, site, new.0, new.1),
            Event::Submitted(first, answer) => sites.submitted(first, answer, effects),
            Event::Polled(site, answer) => pilots::polled(parts, site, answer),
            Event::Inspected(site, traces) => pilots::inspected(parts, site, traces),
            Event::CancelReturned(site, worked) => sites.cancel_returned(site, worked, effects),
            Event::Connected(hello) if lifecycle.awaits(hello.worker) => {
                recovery::look_up(parts, hello)
            }
            Event::Connected(hello) => joining::connected(parts, &hello),
            Event::Received(worker, message) => membership::received(parts, worker, message),
            Event::Disconnected(worker) => membership::disconnected(parts, worker),
            Event::Delivered(worker, task, result) => retry::delivered(parts, worker, task, result),
            Event::LinkDown(site, why) => sites.link_down(site, why, effects),
            Event::LinkUp(site) => pilots::link_up(parts, site),
            Event::CancelTasks(tickets) => results::cancel(parts, tickets),
            Event::Drain(reason) => results::drain(parts, reason),
            Event::End(ending) => lifecycle.close(ending, effects),
            Event::Leave(reason) => closing::leave(parts, reason),
        }
    }

    /// Acts on the events handled since the last call, and on the time.
    pub fn advance(&mut self, now: Time) {
        let parts = &mut self.0;
        parts.effects.set_time(now);
        if parts.lifecycle.is_exiting() {
            parts.effects.begin_review();
        } else {
            if now >= parts.workers.next_heartbeat() {
                membership::heartbeat(parts);
            }
            dispatch(parts);
            if parts.effects.begin_review() {
                review(parts);
                dispatch(parts);
            }
            if !prefetch::holds_loads_back(parts) {
                parts.backlog.request_loads(parts.workers.len(), &mut parts.effects);
            }
        }
        closing::close_if_finished(parts);
        parts.effects.seal();
    }

    #[inline]
    pub fn poll_action(&mut self) -> Option<Action> {
        self.0.effects.pop()
    }

    /// When to call [`Engine::advance`] again if nothing happens.
    pub fn next_deadline(&self) -> Time {
        let Parts { workers, lifecycle, effects, .. } = &self.0;
        let review = effects.next_review();
        if lifecycle.is_exiting() { review } else { review.min(workers.next_heartbeat()) }
    }

    pub fn status(&self) -> Status {
        status::status(&self.0)
    }

    /// Those whose outputs are on their way back too.
    pub fn running_tasks(&self) -> impl Iterator<Item = RunningTask> {
        status::running_tasks(&self.0)
    }

    /// Up to `most` of each kind of thing.
    pub fn activity(&self, most: usize) -> Activity {
        activity::activity(&self.0, self.running_tasks(), most)
    }

    /// Why a site cannot be given these keys.
    pub fn objection(
        &self,
        id: SiteId,
        site: &site::Site,
        capacity: &site::SiteCapacity,
    ) -> Option<problem::Problem> {
        reconfiguring::objection(&self.0, id, site, capacity)
    }

    /// Whether new tasks would be run.
    pub fn is_running(&self) -> bool {
        self.0.lifecycle.is_running()
    }

    /// Whether tasks may run that it has yet to hear of.
    pub fn is_recovering(&self) -> bool {
        self.0.lifecycle.is_recovering()
    }

    pub fn site(&self, id: SiteId) -> &site::Site {
        &self.0.sites[id].site
    }

    /// Of the sites that have answered.
    pub fn capacities(&self) -> impl Iterator<Item = &site::SiteCapacity> {
        self.0.sites.iter().filter_map(|state| state.capacity.as_ref())
    }

    /// Why no site could hold such a task.
    pub fn misfit(&self, wanted: &task::Requirements) -> Option<problem::Problem> {
        misfits::misfit(&self.0, wanted)
    }

    /// Whether a later hello has overtaken this one, which must then be dropped with its link.
    pub fn is_outdated(&self, hello: &Hello) -> bool {
        self.0.workers.get(hello.worker).is_some_and(|worker| worker.has_spoken_since(hello))
    }

    /// Present if this worker should come through a relay.
    pub fn gathering(&self, hello: &Hello) -> Option<Gathering> {
        relays::gathering(&self.0, hello)
    }

    /// The order that begins with this pilot.
    pub fn order_of(&self, first: PilotId) -> Option<Order> {
        self.0.sites.order_of(first)
    }

    /// Says which count or index is wrong, if any is. It is slow, and holds only after
    /// [`Engine::advance`].
    pub fn check_invariants(&self) -> Result<(), String> {
        self.0.check_invariants()
    }
}

fn committed(parts: &mut Parts, mark: u64) {
    while let Some(step) = parts.effects.next_released(mark) {
        let Parts { workers, sites, effects, .. } = parts;
        match step {
            AfterCommit::Acknowledge(id, count) => workers.reports_are_stored(id, count, effects),
            AfterCommit::Admit(id) => joining::admit(parts, id),
            AfterCommit::Submit(first) => sites.order_stored(first, effects),
            AfterCommit::Exit(ending) => effects.push(Action::Exit(ending)),
        }
    }
}

fn dispatch(parts: &mut Parts) {
    let changed = placement::dispatch(parts, prefetch::top_up_at_once);
    prefetch::balance(parts, changed);
}

/// All that is not done for each task, but once a second or when something has befallen a site.
fn review(parts: &mut Parts) {
    match parts.lifecycle.phase() {
        Phase::Running | Phase::Draining(_) if parts.lifecycle.is_recovering() => {}
        Phase::Running => misfits::refuse(parts),
        _ => closing::wind_down(parts),
    }
    quarantine::review(parts);
    placement::review(parts);
    for site in parts.sites.ids() {
        if !pilots::check_link(parts, site) || parts.sites[site].awaits_survey() {
            continue;
        }
        pilots::expire(parts, site);
        if parts.lifecycle.starts_tasks() && !parts.backlog.awaits_load() {
            planner::plan(parts, site);
        }
        parts.sites.send_orders(site, &mut parts.effects);
        parts.sites.send_cancels(site, &mut parts.effects);
        parts.sites.watch(site, &mut parts.effects);
    }
    closing::stop_if_stranded(parts);
    progress::review(parts);
}
