//! A job: what `sbatch` keeps of it, what has become of it, and what it waits for.

mod prospects;
mod spec;
mod state;

pub(super) use prospects::{Prospects, Wait};
pub(super) use spec::{Body, CLUSTER, Memory, Shape, Spec, TERMS, USER_HOLD, id_offset};
pub(super) use state::{Element, Job, State};
