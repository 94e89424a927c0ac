//! Plain types, which the engine shares with those who drive it.

pub(crate) mod events;
pub(crate) mod footprint;
pub(crate) mod jobs;
pub(crate) mod misfit;
pub mod problem;
pub(crate) mod records;
pub mod site;
pub(crate) mod status;
pub mod task;
pub mod text;
pub mod units;

pub(crate) use self::events::*;
pub(crate) use self::footprint::*;
pub(crate) use self::jobs::*;
pub(crate) use self::problem::Problem;
pub(crate) use self::records::*;
pub(crate) use self::site::*;
pub(crate) use self::status::*;
pub(crate) use self::task::*;
pub(crate) use self::text::*;
pub(crate) use self::units::*;
