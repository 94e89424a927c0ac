//! The site's `pin`: each task is bound to cores of its own.

mod cores;
#[cfg(test)]
mod tests;
mod topology;

use std::cell::RefCell;
use std::io;
use std::path::Path;
use std::rc::Rc;

use cores::Cores;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use topology::Topology;

pub(crate) struct Pinner {
    own: CpuSet,
    cores: Rc<RefCell<Cores>>,
}

/// A task's cores, until this is dropped.
pub(crate) struct Pin {
    units: Vec<usize>,
    cores: Rc<RefCell<Cores>>,
}

impl Pinner {
    /// `granted` is present where other jobs may run on the node. Fails with what to tell the user.
    pub(crate) fn new(
        capacity: u32,
        granted: Option<u32>,
        gpus: &[String],
    ) -> Result<Pinner, String> {
        let own = sched_getaffinity(None).map_err(|error| error.to_string())?;
        let allowed: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&cpu| own.is_set(cpu)).collect();
        let topology = Topology(Path::new("/"));
        let cores = topology.cores(&allowed);
        // Every pilot on the node would choose the same ones.
        if let Some(granted) = granted.filter(|&granted| (granted as usize) < cores.len()) {
            return Err(format!(
                "the job has {granted} of {} cores, and the scheduler does not say which; set \
                 exclusive = true",
                cores.len()
            ));
        }
        let cores = Cores::new(&cores, topology.gpu_nodes(gpus), capacity as usize);
        Ok(Pinner { own, cores: Rc::new(RefCell::new(cores)) })
    }

    /// Calls `start` with this thread on the task's cores, for its child to inherit.
    pub(crate) fn start<T>(
        &self,
        count: u32,
        gpus: &[usize],
        start: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<(T, Pin)> {
        let units = self.cores.borrow_mut().take(count as usize, gpus);
        let pin = Pin { units, cores: self.cores.clone() };
        let mut mask = CpuSet::new();
        self.cores.borrow().cpus(&pin.units).for_each(|cpu| mask.set(cpu));
        sched_setaffinity(None, &mask)
            .map_err(|error| io::Error::other(format!("cannot pin it to its cores: {error}")))?;
        let started = start();
        let _ = sched_setaffinity(None, &self.own);
        Ok((started?, pin))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.cores.borrow_mut().give_back(&self.units);
    }
}
