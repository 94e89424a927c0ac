//! The site's `pin`: each task is bound to cores of its own.

mod cores;
#[cfg(test)]
mod tests;
mod topology;

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

use cores::Cores;
use rustix::thread::{CpuSet, sched_getaffinity};
use topology::Topology;

pub(crate) struct Pinner {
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
        Ok(Pinner { cores: Rc::new(RefCell::new(cores)) })
    }

    /// Also returns the CPUs to bind the task to.
    pub(crate) fn take(&self, count: u32, gpus: &[usize]) -> (Pin, Box<CpuSet>) {
        let units = self.cores.borrow_mut().take(count as usize, gpus);
        let mut mask = Box::new(CpuSet::new());
        self.cores.borrow().cpus(&units).for_each(|cpu| mask.set(cpu));
        (Pin { units, cores: self.cores.clone() }, mask)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.cores.borrow_mut().give_back(&self.units);
    }
}
