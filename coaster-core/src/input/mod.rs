//! Tasks as users give them: lines of a file, JSON Lines, or a template with its items or table.

mod foreign;
mod items;
mod job_scripts;
mod json;
mod lines;
mod numbers;
mod outputs;
mod parallel;
mod shells;
mod source;
mod spool;
mod stream;
mod sweep;
mod table;
mod template;
mod warnings;

pub(crate) use json::task_of;
pub(crate) use lines::beware_of_signals;
pub use numbers::{Numbers, Steps};
pub(crate) use outputs::Outputs as OutputCheck;
pub use source::{Input, Source};
pub use stream::{Reading, Tasks};
pub use sweep::Sweep;
pub(crate) use table::MAX_COLUMNS;
pub use template::Labels;
pub use warnings::Warnings;
