//! Pilots on this machine: processes in the place of batch jobs. A job's id names its process, so
//! that a later core can adopt it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use bstr::ByteSlice;
use coaster_engine::{JobRef, JobState, Listing};
use coaster_protocol::PilotId;
use coaster_protocol::variables::INHERITED;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::process::blocking;
use crate::scheduler::Surroundings;

const CANCEL_LIMIT: Duration = Duration::from_secs(10);

struct Child {
    pilot: PilotId,
    exit_code: watch::Receiver<Option<i32>>,
}

#[derive(Default)]
pub(super) struct LocalPilots {
    children: RefCell<BTreeMap<String, Child>>,
}

/// A living process's id and start time, which no later process shares.
fn job_id(pid: u32) -> Option<String> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<&[u8]> = stat.rsplit_once_str(") ")?.1.split_str(" ").collect();
    (fields[0] != b"Z").then_some(format!("{pid}.{}", fields.get(19)?.as_bstr()))
}

fn pid_of(job: &str) -> Option<u32> {
    job.split('.').next()?.parse().ok()
}

impl LocalPilots {
    /// A script that does not leave the terminal's process group by itself is started `as_group`,
    /// out of the reach of Ctrl-C.
    pub(super) async fn start(
        &self,
        pilot: PilotId,
        script: &str,
        log: File,
        as_group: bool,
    ) -> io::Result<String> {
        let mut command = Command::new("bash");
        command.arg(script).arg(pilot.to_string()).stdin(Stdio::null());
        command.env_clear().envs(Surroundings::now().all()).env(INHERITED, "1");
        if as_group {
            command.process_group(0);
        }
        let mut child =
            blocking(move || command.stdout(log.try_clone()?).stderr(log).spawn()).await?;
        let (exited, exit_code) = watch::channel(None);
        let job = child.id().and_then(job_id).unwrap_or_else(|| format!("ended.{pilot}"));
        tokio::task::spawn_local(async move {
            exited.send_replace(Some(
                child.wait().await.ok().and_then(|status| status.code()).unwrap_or(-1),
            ));
        });
        self.children.borrow_mut().insert(job.clone(), Child { pilot, exit_code });
        Ok(job)
    }

    pub(super) fn exit_code(&self, pilot: PilotId) -> Option<i32> {
        *self.children.borrow().values().find(|child| child.pilot == pilot)?.exit_code.borrow()
    }

    fn is_alive(&self, job: &str) -> bool {
        match self.children.borrow().get(job) {
            Some(child) => child.exit_code.borrow().is_none(),
            None => pid_of(job).and_then(job_id).is_some_and(|found| found == job),
        }
    }

    pub(super) fn list(&self, jobs: &[String]) -> Vec<Listing> {
        let listing = |job: &String| Listing {
            id: JobRef { job: job.clone(), element: None },
            name: String::new(),
            state: JobState::Running,
        };
        jobs.iter().filter(|job| self.is_alive(job)).map(listing).collect()
    }

    pub(super) async fn cancel(&self, job: &str) {
        let Some(pid) =
            pid_of(job).and_then(|pid| Pid::from_raw(pid as i32)).filter(|_| self.is_alive(job))
        else {
            return;
        };
        let _ = kill_process_group(pid, Signal::TERM).or_else(|_| kill_process(pid, Signal::TERM));
        let exit_code = self.children.borrow().get(job).map(|child| child.exit_code.clone());
        let ended = async {
            if let Some(mut exit_code) = exit_code {
                let _ = exit_code.wait_for(Option::is_some).await;
            }
            while self.is_alive(job) {
                sleep(Duration::from_millis(20)).await;
            }
        };
        let _ = timeout(CANCEL_LIMIT, ended).await;
    }
}
