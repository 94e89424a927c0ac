//! How much of a node a task takes, or of how many.

use coaster_protocol::Size;

use super::units::Gpus;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// Of the task, or of each of its ranks. Part of a GPU counts as one here.
    pub size: Size,
    /// In thousandths.
    pub gpu_part: Option<u16>,
    pub ranks: Option<u32>,
    pub nodes: Option<u32>,
}

impl Footprint {
    pub fn is_mpi(&self) -> bool {
        self.ranks.is_some() || self.nodes.is_some()
    }

    /// How many such tasks, or ranks, an empty node holds.
    pub fn count_in(&self, node: Size) -> u32 {
        let per_gpu = self.gpu_part.map_or(1, |part| Gpus::ONE / part);
        self.size.count_in(Size { gpus: node.gpus.saturating_mul(per_gpu.into()), ..node })
    }

    /// The ranks that a node must hold to be of any use.
    pub fn least_per_node(&self) -> u32 {
        self.ranks.zip(self.nodes).map_or(1, |(ranks, nodes)| ranks.div_ceil(nodes))
    }

    /// How many such nodes it must have at once.
    pub fn width_on(&self, node: Size) -> u32 {
        self.nodes.unwrap_or(self.ranks.unwrap_or(1).div_ceil(self.count_in(node).max(1)))
    }

    /// How many such nodes it keeps busy, beside others of its kind.
    pub(crate) fn nodes_filled(&self, node: Size) -> f64 {
        let per_node = self.count_in(node).max(1);
        match (self.nodes, self.ranks) {
            (Some(nodes), _) => nodes.into(),
            (_, Some(ranks)) if self.size.gpus > 0 || ranks > per_node => {
                self.width_on(node).into()
            }
            (_, ranks) => 1.0 / f64::from(per_node / ranks.unwrap_or(1)),
        }
    }

    /// How many times it takes `size`, on such nodes.
    pub(crate) fn copies_on(&self, node: Size) -> u32 {
        let filling = |nodes: u32| nodes.saturating_mul(self.count_in(node).max(1));
        self.ranks.or(self.nodes.map(filling)).unwrap_or(1)
    }
}
