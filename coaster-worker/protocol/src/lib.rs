//! What Coaster's core and its workers share: the messages and, with the feature `io`, the link
//! that carries them, what relays share, the files by which a run is found, and file transfer.
//!
//! Every item is internal to the Coaster workspace: neither this API nor the wire protocol is
//! stable between releases.

#[cfg(feature = "io")]
pub mod access;
#[cfg(feature = "io")]
pub mod dial;
pub mod files;
#[cfg(feature = "io")]
pub mod link;
#[cfg(feature = "io")]
pub mod listener;
mod messages;
#[cfg(feature = "io")]
pub mod relay;
pub mod shepherd;
#[cfg(feature = "io")]
pub mod threads;
#[cfg(feature = "io")]
pub mod transfer;
pub mod variables;

pub use messages::*;
