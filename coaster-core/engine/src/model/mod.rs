//! Plain types, which the engine shares with those who drive it.

pub mod problem;
pub mod site;
pub mod task;
pub mod text;
pub mod units;
