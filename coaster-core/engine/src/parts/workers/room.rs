//! What is taken of one worker, and what a task would take of the rest.

use coaster_protocol::{GpuLabel, Size};

use crate::model::Gpus;
use crate::parts::Waiting;

/// What one attempt takes of one worker.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Claim {
    /// Without a shared GPU.
    pub(crate) size: Size,
    /// With its thousandths of it.
    pub(crate) shared_gpu: Option<(GpuLabel, u16)>,
}

impl Claim {
    pub(crate) fn of(size: Size) -> Claim {
        Claim { size, shared_gpu: None }
    }

    /// Of a task that is not an MPI one.
    pub(crate) fn new(waiting: &Waiting, capacity: Size, label: Option<GpuLabel>) -> Claim {
        let shared_gpu = label.zip(waiting.needs.footprint.gpu_part);
        let size = Size {
            slots: if waiting.runs_alone() { capacity.slots } else { 1 },
            gpus: if shared_gpu.is_some() { 0 } else { waiting.size().gpus },
            ..waiting.size()
        };
        Claim { size, shared_gpu }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Room {
    pub(super) capacity: Size,
    /// A GPU is used if any part of it is.
    used: Size,
    /// The thousandths that are taken of each shared GPU, in order of label.
    shared_gpus: Vec<(GpuLabel, u16)>,
}

impl Room {
    pub(crate) fn empty(capacity: Size) -> Room {
        Room { capacity, used: Size::default(), shared_gpus: Vec::new() }
    }

    pub(crate) fn free(&self) -> Size {
        self.capacity.minus(self.used)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.used.slots == 0
    }

    /// For a task that is not an MPI one, if it could start. Part of a GPU goes to the fullest one
    /// that has room, so that others stay whole.
    #[inline]
    pub(crate) fn claim_for(&self, waiting: &Waiting) -> Option<Claim> {
        let label = match waiting.needs.footprint.gpu_part {
            Some(part) => Some(self.label_for(part)?),
            None => None,
        };
        Some(Claim::new(waiting, self.capacity, label)).filter(|claim| claim.size.fits(self.free()))
    }

    fn label_for(&self, part: u16) -> Option<GpuLabel> {
        let roomy = self.shared_gpus.iter().filter(|(_, taken)| taken + part <= Gpus::ONE);
        let is_new = |label: &GpuLabel| self.shared_gpus.iter().all(|(other, _)| other != label);
        match roomy.max_by_key(|(_, taken)| taken) {
            Some(&(label, _)) => Some(label),
            None => (0..).map(GpuLabel).find(is_new).filter(|_| self.free().gpus > 0),
        }
    }

    /// How many of an MPI task's ranks could start. For any other task, 1 if it could.
    pub(crate) fn places_for(&self, waiting: &Waiting) -> u32 {
        let footprint = &waiting.needs.footprint;
        if !footprint.is_mpi() {
            return self.claim_for(waiting).is_some().into();
        }
        let is_barred = (takes_whole_nodes(waiting) && !self.is_empty())
            || (footprint.size.gpus > 0 && self.used.gpus > 0);
        let ranks = footprint.count_in(self.free());
        if is_barred || ranks < footprint.least_per_node() { 0 } else { ranks }
    }

    /// What so many of an MPI task's ranks take. Only the worker that runs a task picks its GPUs, so
    /// the ranks on other nodes can be sure of theirs only by having all.
    pub(crate) fn size_of_ranks(&self, waiting: &Waiting, ranks: u32) -> Size {
        let Size { cores, memory, gpus, .. } = waiting.size();
        let gpus = if gpus > 0 { self.capacity.gpus } else { 0 };
        match takes_whole_nodes(waiting) {
            true => Size { gpus, ..self.capacity },
            false => {
                Size { slots: ranks, cores: ranks * cores, memory: u64::from(ranks) * memory, gpus }
            }
        }
    }

    #[inline]
    pub(crate) fn occupy(&mut self, Claim { size, shared_gpu }: Claim) {
        self.used = self.used.plus(size);
        let Some((label, part)) = shared_gpu else { return };
        match self.shared_gpus.binary_search_by_key(&label, |gpu| gpu.0) {
            Ok(place) => self.shared_gpus[place].1 += part,
            Err(place) => {
                self.shared_gpus.insert(place, (label, part));
                self.used.gpus += 1;
            }
        }
    }

    #[inline]
    pub(crate) fn vacate(&mut self, Claim { size, shared_gpu }: Claim) {
        self.used = self.used.minus(size);
        if let Some((label, part)) = shared_gpu
            && let Ok(place) = self.shared_gpus.binary_search_by_key(&label, |gpu| gpu.0)
        {
            self.shared_gpus[place].1 -= part;
            if self.shared_gpus[place].1 == 0 {
                self.shared_gpus.remove(place);
                self.used.gpus -= 1;
            }
        }
    }
}

fn takes_whole_nodes(waiting: &Waiting) -> bool {
    waiting.needs.footprint.nodes.is_some() || waiting.runs_alone()
}
