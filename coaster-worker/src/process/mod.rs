//! Starting, watching and ending tasks' processes, and the guardian that outlives the worker.

mod attempt;
mod capture;
mod command;
mod family;
pub(crate) mod guardian;
mod lifeline;
mod sys;
mod tree;

use std::cell::RefCell;
use std::fs::File;
use std::io;

pub(crate) use attempt::Process;
use coaster_protocol::Assignment;
pub(crate) use family::Families;
use lifeline::Lifeline;
use rustc_hash::FxHashMap;
use rustix::process::{self, Resource};
pub(crate) use sys::online_cores;

use crate::environment::{Base, Seat};
use crate::state::StartFailure;

pub(crate) struct Launcher<'a> {
    null: File,
    families: &'a RefCell<Families>,
    /// By slot.
    lifelines: FxHashMap<usize, Lifeline>,
    has_files_for_lifelines: bool,
}

impl<'a> Launcher<'a> {
    pub(crate) fn new(families: &'a RefCell<Families>) -> io::Result<Launcher<'a>> {
        Ok(Launcher {
            null: File::open("/dev/null")?,
            families,
            lifelines: FxHashMap::default(),
            has_files_for_lifelines: false,
        })
    }

    pub(crate) fn provide_for(&mut self, slots: u32) {
        // Two pipes for each task, and both ends of a lifeline.
        self.has_files_for_lifelines = allow_open_files(4 * u64::from(slots) + 512);
    }

    pub(crate) fn start(
        &mut self,
        assignment: &Assignment,
        base: &Base,
        seat: &Seat,
    ) -> Result<Process, StartFailure> {
        let families = &mut self.families.borrow_mut();
        let process = match attempt::start(assignment, base, seat, &self.null, families) {
            Ok(process) => process,
            Err(error) if command::is_shortage(&error) => {
                return Err(StartFailure::Shortage(error.to_string()));
            }
            Err(error) => return Err(StartFailure::Other(error.to_string())),
        };
        if self.has_files_for_lifelines && !self.lifelines.contains_key(&seat.slot) {
            self.lifelines.extend(Lifeline::new().map(|lifeline| (seat.slot, lifeline)));
        }
        if let Some(lifeline) = self.lifelines.get(&seat.slot) {
            lifeline.tie(process.family.root);
        }
        Ok(process)
    }
}

/// Tasks inherit the limit, so it is raised only as far as needed. Returns whether it is enough.
fn allow_open_files(needed: u64) -> bool {
    let mut limit = process::getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < needed) {
        limit.current = Some(limit.maximum.map_or(needed, |maximum| maximum.min(needed)));
        let _ = process::setrlimit(Resource::Nofile, limit);
    }
    limit.current.is_none_or(|current| current >= needed)
}
