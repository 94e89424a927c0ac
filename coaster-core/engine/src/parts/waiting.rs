//! A task in the engine's hands, with what this core has learnt of it.

use std::rc::Rc;
use std::time::Duration;

use coaster_protocol::{Command, PilotId, Size};

use crate::model::{Footprint, SiteId, Task};

/// A task runs alone once so many workers have died under it, or so many pilots were signalled.
const SUSPICIOUS_LOSSES: u32 = 2;
const SUSPICIOUS_SIGNALS: u32 = 4;

/// What decides where a task can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Needs {
    pub(crate) footprint: Footprint,
    pub(crate) time: Option<Duration>,
    /// A bit for each site that the task names.
    pub(crate) named_sites: Option<u64>,
}

impl Needs {
    pub(crate) fn allows(&self, site: SiteId) -> bool {
        self.named_sites.is_none_or(|sites| sites >> site.0 & 1 == 1)
    }
}

/// What has befallen a task, beyond what is stored.
#[derive(Debug, Default)]
pub(crate) struct Mishaps {
    /// The last pilot that counted against it. None counts twice.
    pub(crate) pilot: Option<PilotId>,
    pub(crate) signals: u32,
    /// How long it had run when the last signal came.
    pub(crate) signalled_after: Duration,
    /// The nodes whose disks did not hold its inputs, and the last one's error.
    pub(crate) full_nodes: Vec<(SiteId, String)>,
    pub(crate) no_room: String,
}

#[derive(Debug)]
pub(crate) struct Waiting {
    pub(crate) task: Task,
    /// Like tasks share them.
    pub(crate) needs: Rc<Needs>,
    pub(crate) mishaps: Option<Box<Mishaps>>,
}

impl Waiting {
    pub(crate) fn size(&self) -> Size {
        self.needs.footprint.size
    }

    pub(crate) fn is_mpi(&self) -> bool {
        self.needs.footprint.is_mpi()
    }

    /// So that the next death of its worker can be laid to it.
    pub(crate) fn runs_alone(&self) -> bool {
        self.task.history.losses >= SUSPICIOUS_LOSSES
            || self.mishaps.as_ref().is_some_and(|mishaps| mishaps.signals >= SUSPICIOUS_SIGNALS)
    }

    pub(crate) fn has_lacked_room(&self) -> bool {
        self.mishaps.as_ref().is_some_and(|mishaps| !mishaps.full_nodes.is_empty())
    }

    pub(crate) fn has_lacked_room_at(&self, site: SiteId) -> bool {
        self.mishaps.iter().flat_map(|mishaps| &mishaps.full_nodes).any(|full| full.0 == site)
    }

    /// The error, if it has.
    pub(crate) fn lacked_room_on(&self, site: SiteId, node: &str) -> Option<&str> {
        let mishaps = self.mishaps.as_ref()?;
        let is_it = |full: &(SiteId, String)| full.0 == site && full.1 == node;
        mishaps.full_nodes.iter().any(is_it).then_some(&mishaps.no_room)
    }

    /// Roughly the bytes that it takes in memory.
    pub(super) fn weight(&self) -> usize {
        let program = &self.task.program;
        let command = match &program.command {
            Command::Shell(line) => line.len(),
            Command::Argv(argv) => argv.iter().map(|word| word.len() + 48).sum(),
        };
        let env = program.env.iter().map(|(name, value)| name.len() + value.len() + 96);
        let paths =
            program.files.iter().flat_map(|files| files.inputs.iter().chain(&files.outputs));
        let call = program.call.as_ref().map_or(0, |call| call.len());
        300 + command + call + env.sum::<usize>() + paths.map(|path| path.len() + 48).sum::<usize>()
    }
}
