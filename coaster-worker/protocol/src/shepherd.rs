//! Tasks that a worker does not run itself, such as the jobs of `coaster slurm`.
//!
//! For these it starts its own program as a *shepherd*, whose stdin is a socket. On that the worker
//! sends a [`Briefing`], and then whatever clients have for the task. The shepherd may leave a
//! [`Trouble`](crate::Trouble) there before it exits.

use std::sync::Arc;

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::{AttemptId, Size, TaskId, World};

/// Of `coaster`.
pub const SUBCOMMAND: &str = "shepherd";

/// What the consecutive tasks of one submission share. Only clients and shepherds can read it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bundle {
    pub first: TaskId,
    pub last: TaskId,
    /// It comes back in listings.
    pub label: String,
    pub body: BString,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Briefing {
    pub bundle: Arc<Bundle>,
    pub attempt: AttemptId,
    pub node: String,
    /// What the task has of this node.
    pub size: Size,
    pub world: Option<World>,
    /// A folder on the node, which may not exist yet, and which goes when the worker ends.
    pub scratch: BString,
    /// The worker's `access` folder.
    pub access: BString,
    pub launching: Launching,
}

/// What it takes to start an attempt's processes on its other nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launching {
    /// Tells them from all others.
    pub mark: String,
    /// `srun`, `pbs`, `qrsh` or `ssh`.
    pub reach: String,
    /// The pilot's `SGE_TASK_ID`.
    pub array_task: String,
    /// The pilot's `QUEUE`.
    pub queue: String,
    /// The site's `mpi`.
    pub mpi: String,
}
