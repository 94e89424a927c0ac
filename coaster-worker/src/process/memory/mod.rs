//! Tasks' memory: each one's limit, the limit on all of them together, and the kernel's kills.
//!
//! The worker has no cgroup to give, so it looks at `/proc` from time to time. Nothing here runs
//! for a short task without a `memory_limit`, unless it dies of KILL.

mod cgroup;
mod guard;
mod kills;
mod meter;

pub(crate) use guard::Guard;
pub(super) use meter::Meter;

/// More than one task is likely to take in a second, so that a look comes before a limit is reached.
const FASTEST_GROWTH: f64 = (4u64 << 30) as f64;

fn time_to_fill(room: u64) -> std::time::Duration {
    std::time::Duration::from_secs_f64(room as f64 / FASTEST_GROWTH)
}
