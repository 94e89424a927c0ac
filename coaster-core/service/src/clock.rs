//! The wall clock, which the engine never reads.

use std::time::{SystemTime, UNIX_EPOCH};

use coaster_engine::units::Time;

pub fn now() -> Time {
    Time(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
}
