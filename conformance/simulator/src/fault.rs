//! What befalls a run from outside.

use std::ops::RangeInclusive;
use std::time::Duration;

use coaster_engine::problem::Problem;
use coaster_engine::{Ending, Event, SiteId};

use crate::agenda::Happening;
use crate::cluster::Call;
use crate::core::Life;
use crate::store::StoreStep;
use crate::{Fault, World};

impl World<'_> {
    pub(crate) fn plan_faults(&mut self) {
        for (site, place) in self.scenario.places.iter().enumerate() {
            for &time in &place.defects.node_losses {
                self.agenda.after(time, Happening::Cluster(site, Call::LoseNode));
            }
        }
        for (time, fault) in &self.scenario.faults {
            self.agenda.after(*time, Happening::Fault(fault.clone()));
        }
    }

    pub(crate) fn inflict(&mut self, fault: Fault) {
        self.trace(&fault);
        self.checker.note_fault(&fault);
        let alive = (0..self.workers.len()).filter(|&index| !self.workers[index].is_gone);
        match (fault, self.random.choice(Vec::from_iter(alive))) {
            (Fault::Partition(length), Some(index)) => self.cut_off(index, length),
            (Fault::Reset, Some(index)) => self.reset_link(index),
            (Fault::LinkDown(site, length), _) => self.break_link(site, length),
            (Fault::CancelTasks(ids), _) => self.cancel_tasks(ids),
            (Fault::Crash(downtime), _) if self.core.is_up() => {
                self.stop_core(Life::Left, downtime)
            }
            _ if self.core.life != Life::Serving => {}
            (Fault::Terminate(downtime), _) => {
                self.core.life = Life::Exiting;
                self.core.downtime = Some(downtime);
                self.tell(Event::Leave(Problem::new("it got SIGTERM")));
            }
            (Fault::FullDisk(downtime), _) => {
                self.core.life = Life::Exiting;
                self.core.downtime = Some(downtime);
                self.store.is_full = true;
                self.tell(Event::StoreFailed(Problem::new("the disk is full")));
            }
            (Fault::Drain(downtime), _) => {
                self.core.downtime = Some(downtime);
                self.tell(Event::Drain(Problem::new("it was told to drain")));
                self.mark_all();
            }
            (Fault::NewAccount(id), _) => {
                let place = &self.scenario.places[id];
                let mut site = place.site.clone();
                site.account = Some(format!("{:?}", self.agenda.now));
                if let Ok(capacity) = place.capacity() {
                    self.tell(Event::Reconfigured(SiteId(id), Box::new((site, capacity))));
                }
            }
            (Fault::CancelRun, _) => {
                self.tell(Event::End(Ending::Cancelled));
                self.mark_all();
            }
            (Fault::Partition(_) | Fault::Reset | Fault::Crash(_), _) => {}
        }
    }

    /// With no core to take the command, the store keeps it for the next.
    fn cancel_tasks(&mut self, ids: RangeInclusive<u32>) {
        let mut tasks = self.store.cancel(ids);
        self.checker.user_cancels(&tasks);
        if self.core.is_up() {
            let tickets = tasks.iter().filter_map(|&task| self.store.ticket(task)).collect();
            tasks.retain(|&task| self.store.ticket(task).is_none());
            self.store_step(StoreStep::Cancel(tasks));
            self.tell(Event::CancelTasks(tickets));
            self.mark_all();
        }
    }

    fn break_link(&mut self, site: usize, length: Duration) {
        if self.clusters[site].link_down_since.is_some() {
            return;
        }
        self.clusters[site].link_down_since = Some(self.agenda.now);
        self.tell(Event::LinkDown(SiteId(site), Problem::new("the ssh connection broke")));
        for index in 0..self.workers.len() {
            if self.workers[index].site == site {
                self.reset_link(index);
            }
        }
        self.agenda.after(length, Happening::LinkMends(site));
        let patience = self.scenario.places[site].site.orphan_timeout.0;
        self.agenda.after(patience, Happening::RelayGivesUp(site));
    }

    pub(crate) fn mend_link(&mut self, site: usize) {
        self.clusters[site].link_down_since = None;
        self.tell(Event::LinkUp(SiteId(site)));
    }

    pub(crate) fn relay_gives_up(&mut self, site: usize) {
        let patience = self.scenario.places[site].site.orphan_timeout.0;
        let cluster = &mut self.clusters[site];
        if cluster.link_down_since == Some(self.agenda.now - patience) {
            let jobs = cluster.model.jobs().filter(|job| !job.is_done()).map(|job| job.id);
            for job in Vec::from_iter(jobs) {
                cluster.model.cancel(job);
            }
            self.run_scheduler(site);
        }
    }
}
