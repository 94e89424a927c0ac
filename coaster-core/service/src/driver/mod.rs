//! A core in this process. [`Opening`] and [`Vacant`] ready a run, and [`Core`] is the loop that
//! feeds the engine and carries out its actions. Nothing here decides.

mod dry_run;
mod errands;
mod event_loop;
mod examinations;
mod gateway;
mod opening;
mod serving;
mod signals;
mod staging;
mod start;
mod store_thread;
mod submission;
mod vacant;

use coaster_engine::problem::Result;
pub use dry_run::SitePlan;
pub use event_loop::{Core, Message};
pub use gateway::capacity_of;
pub use opening::{Note, Opening};
pub use serving::Handle;
pub use signals::{Signals, catch_interrupt};
pub use start::{Feed, Prepared};
pub use vacant::{Changes, Purpose, Vacant};

pub use crate::store::Mended;

/// Runs `work` on this thread, with a few more for file access.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(4)
        .build()?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, work);
    runtime.shutdown_background();
    result
}
