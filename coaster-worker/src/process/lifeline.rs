//! Ends a task's process group if the worker and its guardian are both killed.
//!
//! When one end of a pipe closes, Linux signals the owner of the other. The worker holds both ends,
//! in the name of the group and with KILL as their signal, so whichever closes first ends the group.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::pipe::{PipeFlags, pipe_with};

use super::sys;

pub(super) struct Lifeline([OwnedFd; 2]);

impl Lifeline {
    pub(super) fn new() -> io::Result<Lifeline> {
        let ends: [OwnedFd; 2] = pipe_with(PipeFlags::CLOEXEC)?.into();
        ends.iter().try_for_each(|end| sys::kill_owner_on_news(end.as_fd()))?;
        Ok(Lifeline(ends))
    }

    /// A new task makes its group their owner. The kernel remembers the group itself, so a later one
    /// with the same id is safe.
    pub(super) fn ends(&self) -> &[OwnedFd] {
        &self.0
    }
}
