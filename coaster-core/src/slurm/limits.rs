//! The limits of a process that a job and its steps take over, as in Slurm. One is only ever
//! raised, since those of a login node are often the tighter.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

/// The soft ones. The largest number stands for none.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Limits {
    stack: u64,
    core: u64,
    open_files: u64,
}

impl Limits {
    pub(super) fn current() -> Limits {
        let [stack, core, open_files] = [Resource::Stack, Resource::Core, Resource::Nofile]
            .map(|it| getrlimit(it).current.unwrap_or(u64::MAX));
        Limits { stack, core, open_files }
    }

    pub(super) fn adopt(self) {
        raise(Resource::Stack, self.stack);
        raise(Resource::Core, self.core);
        raise(Resource::Nofile, self.open_files);
    }
}

/// As far as the hard limit allows.
pub(super) fn raise(resource: Resource, wanted: u64) {
    let limit = getrlimit(resource);
    if limit.current.is_some_and(|current| current < wanted) {
        let current = Some(limit.maximum.map_or(wanted, |most| most.min(wanted)));
        let _ =
            setrlimit(resource, Rlimit { current: current.filter(|&it| it < u64::MAX), ..limit });
    }
}
