//! Sites as users describe them: their keys, checked one by one and together, and files in TOML.

mod check;
mod file;
mod settings;

pub(crate) use check::problems;
pub use file::{check_name, parse};
pub use settings::{Import, Settings};
