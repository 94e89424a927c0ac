//! Runs Coaster's tasks on one node.
//!
//! [`state`] decides, and with the feature `io` the rest carries its decisions out.
//!
//! Every item is internal to the Coaster workspace: neither this API nor the wire protocol is
//! stable between releases.

pub mod state;

#[cfg(feature = "io")]
mod clock;
#[cfg(feature = "io")]
mod driver;
#[cfg(feature = "io")]
mod environment;
#[cfg(feature = "io")]
mod files;
#[cfg(feature = "io")]
mod log;
#[cfg(all(test, feature = "io"))]
mod made_up;
#[cfg(feature = "io")]
mod mpi;
#[cfg(feature = "io")]
mod options;
#[cfg(feature = "io")]
mod pinning;
#[cfg(feature = "io")]
mod process;
#[cfg(feature = "io")]
mod program;
#[cfg(feature = "io")]
mod session;
#[cfg(feature = "io")]
mod shared;
#[cfg(feature = "io")]
mod threads;

#[cfg(feature = "io")]
pub use {
    mpi::MARK_VARIABLE, mpi::WorldFiles, options::Options, process::descendants, program::main,
    program::run, session::Dialler,
};
