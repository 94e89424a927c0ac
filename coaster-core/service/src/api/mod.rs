//! The way in for clients.

pub(crate) mod client;
pub(crate) mod requests;

pub use client::{Run, UNANSWERED};
pub use requests::{Answer, Query, RunState, RunStatus};

pub use crate::store::{Cause, Cursor, Overview, Stint};
