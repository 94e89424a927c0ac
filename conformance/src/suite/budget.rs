//! What trials cost.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Cost {
    pub(crate) jobs: u32,
    pub(crate) node_hours: f64,
}

impl Cost {
    pub(crate) fn plus(self, other: Cost) -> Cost {
        Cost {
            jobs: self.jobs.saturating_add(other.jobs),
            node_hours: self.node_hours + other.node_hours,
        }
    }

    pub(crate) fn sum(costs: impl IntoIterator<Item = Cost>) -> Cost {
        costs.into_iter().fold(Cost::default(), Cost::plus)
    }

    pub(crate) fn is_within(self, budget: Cost) -> bool {
        self.jobs <= budget.jobs && self.node_hours <= budget.node_hours + 1e-9
    }

    pub(crate) fn cut_to(self, budget: Cost) -> Cost {
        Cost {
            jobs: self.jobs.min(budget.jobs),
            node_hours: self.node_hours.min(budget.node_hours),
        }
    }
}

/// The pilots of one run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) pilots: u32,
    pub(crate) nodes: u32,
    pub(crate) time: Duration,
}

impl Shape {
    pub(crate) fn all_nodes(self) -> u32 {
        self.pilots * self.nodes
    }

    pub(crate) fn cost(self) -> Cost {
        Cost {
            jobs: self.pilots,
            node_hours: f64::from(self.all_nodes()) * self.time.as_secs_f64() / 3600.0,
        }
    }
}
