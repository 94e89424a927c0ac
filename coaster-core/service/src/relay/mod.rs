//! Remote sites: one outbound ssh to a relay, which stands in for this host on the cluster.

mod attach;
pub mod prompts;
mod remote;
mod serve;
pub mod ssh;
mod wire;

pub use attach::attach;
pub(crate) use remote::Remote;
pub use serve::serve;
