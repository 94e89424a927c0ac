//! Owning a run, and the sockets and queues of its owner, be that a core or a relay.

pub(crate) mod connections;
mod directory;
pub(crate) mod fence;
pub(crate) mod inbox;
pub(crate) mod ownership;
pub(crate) mod presence;
pub(crate) mod queues;
pub(crate) mod reception;
pub(crate) mod socket;
pub(crate) mod trunk;
