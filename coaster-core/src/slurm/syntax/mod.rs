//! The small languages of Slurm's commands.

pub(super) mod array;
pub(super) mod dependency;
pub(super) mod export;
pub(super) mod hosts;
pub(super) mod options;
pub(super) mod pattern;
pub(super) mod script;
#[cfg(test)]
mod tests;
pub(super) mod time;
pub(super) mod values;
