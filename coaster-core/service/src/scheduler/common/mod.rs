//! What every scheduler's module is written with. Nothing here knows which schedulers there are.

mod dialect;
mod directives;
pub(super) mod elements;
mod interface;
pub(super) mod launchers;
mod probe;
mod queue;
mod replies;

pub(super) use dialect::{BAD_OPTION, Dialect, JobVariables, NodeVariables};
pub(crate) use directives::Directives;
pub(crate) use interface::CARRIED_PROGRAM;
pub(super) use interface::{Inherited, is_set, luggage, node_script_name};
pub use interface::{Request, Scheduler, Submission};
pub(super) use probe::Probe;
pub use queue::Queue;
pub(super) use queue::node_facts;
pub use replies::{Argv, Asking, Pending, Replies, Reply};
pub(super) use replies::{argv, one_call};
