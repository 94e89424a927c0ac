//! Sites as users describe them: their keys, checked one by one and together, files in TOML,
//! and the operator's policy.

mod check;
mod file;
mod policy;
mod settings;

pub(crate) use check::problems;
pub use file::{check_name, parse};
pub use policy::Policy;
pub use settings::{Import, Settings};
