//! The engine's decisions, as functions over its parts. None keeps any state.
//!
//! In the order of a run: `recovery` takes over from an earlier core; `planner` orders pilots
//! for the `demand` and keeps them for the `outlook`, and `pilots` follows them; `joining` and
//! `membership` take their workers in and see them out; `placement`, `backfill`, `mpi` and `prefetch`
//! give those tasks, and `misfits` fails any that none could take; `results`, `retry` and
//! `quarantine` judge what comes back; and `closing` ends it all. `status`, `activity` and `progress`
//! say what is going on, and `reconfiguring` takes a site's new keys.

pub(crate) mod activity;
mod backfill;
pub(crate) mod closing;
mod demand;
pub(crate) mod joining;
pub(crate) mod membership;
pub(crate) mod misfits;
mod mpi;
pub(crate) mod outlook;
pub(crate) mod pilots;
pub(crate) mod placement;
pub(crate) mod planner;
pub(crate) mod prefetch;
pub(crate) mod progress;
pub(crate) mod quarantine;
pub(crate) mod reconfiguring;
pub(crate) mod recovery;
pub(crate) mod relays;
pub(crate) mod results;
pub(crate) mod retry;
pub(crate) mod status;
