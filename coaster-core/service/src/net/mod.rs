//! Owning a run, and the sockets of its owner.

pub(crate) mod connections;
pub(crate) mod fence;
pub(crate) mod listener;
pub(crate) mod ownership;
pub(crate) mod presence;
pub(crate) mod socket;

pub use ownership::Ownership;
pub use presence::{Vacancy, living_owner};
