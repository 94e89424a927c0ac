//! Plain types, which the engine shares with those who drive it.

pub(crate) mod events;
pub(crate) mod jobs;
pub(crate) mod misfit;
pub mod problem;
pub(crate) mod records;
pub mod site;
pub(crate) mod status;
pub mod task;
pub mod text;
pub mod units;
