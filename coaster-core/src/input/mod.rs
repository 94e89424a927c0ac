//! Tasks as users give them: lines of a file, JSON Lines, or a template with its items.

mod foreign;
mod items;
mod job_scripts;
mod json;
mod lines;
mod outputs;
mod shells;
mod source;
mod spool;
mod template;
mod warnings;

pub(crate) use lines::beware_of_signals;
pub use source::{Reading, Source, Tasks};
pub use warnings::Warnings;
