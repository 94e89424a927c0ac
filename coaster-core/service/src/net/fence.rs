//! Whether an owner still has its run, which it asks before it writes there.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coaster_engine::problem::{At, Problem, Result};
use coaster_protocol::access::Access;

use crate::messages::say_in_parting;
use crate::place::is_replaced;

/// Far less than a successor waits before it takes over.
const TRUSTED_FOR: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Loss {
    /// Another core has the run.
    Superseded,
    /// The directory was deleted or moved, and its name may be another run's.
    Gone,
}

#[derive(Clone)]
pub(crate) struct Fence {
    folder: PathBuf,
    /// While this is open, no new folder can pass for it.
    held: Arc<File>,
    successor: PathBuf,
    passed: Instant,
}

impl Fence {
    pub(crate) fn new(access: &Access, number: u32) -> Result<Fence> {
        Ok(Fence {
            folder: access.0.clone(),
            held: Arc::new(File::open(&access.0).at(access.0.display())?),
            successor: access.owner_path(number + 1),
            passed: Instant::now(),
        })
    }

    pub(crate) fn loss(&self) -> Option<Loss> {
        // Opened, since NFS may answer a bare `stat` from its cache.
        if is_replaced(&self.held, File::open(&self.folder).and_then(|folder| folder.metadata())) {
            return Some(Loss::Gone);
        }
        self.successor.exists().then_some(Loss::Superseded)
    }

    /// Ends the process if the run has a new owner, and fails if its directory has gone.
    pub(crate) fn check(&self) -> Result<()> {
        match self.loss() {
            None => Ok(()),
            Some(Loss::Superseded) => abdicate(),
            Some(Loss::Gone) => Err(self.gone()),
        }
    }

    pub(crate) fn gone(&self) -> Problem {
        let dir = self.folder.parent().unwrap_or(&self.folder).display();
        Problem::new(format!("its record in {dir} was deleted or moved while it ran")).remedy(
            "nothing more could be kept, so its tasks were stopped and its pilots cancelled",
        )
    }

    /// Stops a thread that was frozen for so long that the run may have a new owner.
    pub(crate) fn pass(&mut self) {
        if self.was_frozen() && self.loss() == Some(Loss::Superseded) {
            abdicate();
        }
    }

    /// The same for the loop's thread, which touches no file.
    pub(crate) async fn pass_without_blocking(&mut self) {
        if self.was_frozen() {
            let fence = self.clone();
            if let Ok(Some(Loss::Superseded)) =
                tokio::task::spawn_blocking(move || fence.loss()).await
            {
                abdicate();
            }
            self.passed = Instant::now();
        }
    }

    fn was_frozen(&mut self) -> bool {
        let last = std::mem::replace(&mut self.passed, Instant::now());
        self.passed - last > TRUSTED_FOR
    }
}

/// At once, since even closing the store would write to it.
pub(crate) fn abdicate() -> ! {
    say_in_parting("error: another core has taken the run over");
    std::process::exit(3)
}
