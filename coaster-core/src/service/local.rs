//! Pilots on this machine: child processes in the place of batch jobs.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use coaster_worker::protocol::PilotId;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::process::Command;
use tokio::sync::watch;

use crate::engine::{JobRef, JobState, Listing};

struct Child {
    pid: Option<Pid>,
    exit_code: watch::Receiver<Option<i32>>,
}

#[derive(Default)]
pub(super) struct LocalPilots(RefCell<BTreeMap<String, Child>>);

impl LocalPilots {
    /// A local job's id is its pilot's. A script that does not leave the terminal's process group
    /// by itself is started `as_group`, out of the reach of Ctrl-C.
    pub(super) fn start(
        &self,
        pilot: PilotId,
        script: &str,
        log: File,
        as_group: bool,
    ) -> io::Result<String> {
        let mut command = Command::new("bash");
        command.arg(script).arg(pilot.to_string()).stdin(Stdio::null());
        if as_group {
            command.process_group(0);
        }
        let mut child = command.stdout(log.try_clone()?).stderr(log).spawn()?;
        let (exited, exit_code) = watch::channel(None);
        let pid = child.id().and_then(|pid| Pid::from_raw(pid as i32));
        tokio::task::spawn_local(async move {
            exited.send_replace(Some(
                child.wait().await.ok().and_then(|status| status.code()).unwrap_or(-1),
            ));
        });
        self.0.borrow_mut().insert(pilot.to_string(), Child { pid, exit_code });
        Ok(pilot.to_string())
    }

    pub(super) fn exit_code(&self, pilot: PilotId) -> Option<i32> {
        *self.0.borrow().get(&pilot.to_string())?.exit_code.borrow()
    }

    pub(super) fn list(&self) -> Vec<Listing> {
        let children = self.0.borrow();
        let alive = children.iter().filter(|(_, child)| child.exit_code.borrow().is_none());
        let listing = |job: &String| Listing {
            id: JobRef { job: job.clone(), element: None },
            name: String::new(),
            state: JobState::Running,
        };
        alive.map(|(job, _)| listing(job)).collect()
    }

    pub(super) async fn cancel(&self, job: &str) {
        let found = self.0.borrow().get(job).map(|child| (child.pid, child.exit_code.clone()));
        let Some((Some(pid), mut exit_code)) = found else { return };
        if exit_code.borrow().is_none() {
            let _ =
                kill_process_group(pid, Signal::TERM).or_else(|_| kill_process(pid, Signal::TERM));
            let _ = tokio::time::timeout(Duration::from_secs(10), exit_code.changed()).await;
        }
    }
}
