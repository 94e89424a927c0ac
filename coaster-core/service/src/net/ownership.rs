//! Owning a run: the owner file that leads workers and commands to us, and its heartbeat.

use std::fs::File;
use std::net::TcpListener;
use std::time::{Duration, SystemTime};

use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::site::Site;
use coaster_engine::text::brief;
use coaster_protocol::access::{Access, Owner, OwnerState, host_name, kernel};
use coaster_protocol::link::Key;
use coaster_protocol::threads::Thread;
use tokio::sync::oneshot;

use super::fence::{Fence, Loss};
use super::presence::{Vacancy, just_taken};
use super::reception::Reception;
use super::socket::{addresses, listen};
use crate::store::{RunDir, Store};

const BEAT: Duration = Duration::from_secs(1);

pub(crate) struct Ownership {
    access: Access,
    number: u32,
    owner: Owner,
    key: Key,
    fence: Fence,
    /// The last owner was not seen to end.
    may_have_rival: bool,
    listener: Option<TcpListener>,
    threads: Option<[Thread; 2]>,
    lost: Option<oneshot::Receiver<Loss>>,
}

impl Ownership {
    pub(crate) fn fence(&self) -> Fence {
        self.fence.clone()
    }

    /// Takes the next number. Of two that try at once, one fails.
    pub(crate) fn claim(dir: &RunDir, vacancy: Vacancy, sites: &[Site]) -> Result<Ownership> {
        let (access, number) = (dir.access(), vacancy.number + 1);
        if !access.0.join("key").exists() {
            access.write_key(&Key::generate_pem()?).at(access.0.display())?;
        }
        let addresses = addresses(sites)?;
        let last_port = access.owner().ok().map(|(_, owner)| owner.port);
        let listener = listen(!addresses.is_empty(), sites, last_port)?;
        let owner = Owner {
            host: host_name(),
            pid: std::process::id(),
            port: listener.local_addr()?.port(),
            addresses,
            state: OwnerState::Running,
            kernel: kernel(),
            beat_ms: BEAT.as_millis() as u32,
            reason: None,
        };
        let (key, fence) = (access.key()?, Fence::new(&access, number)?);
        if vacancy.is_over(dir) {
            return Err(just_taken(dir));
        }
        access.claim(number, &owner).map_err(|error| match error.kind() {
            std::io::ErrorKind::AlreadyExists => just_taken(dir),
            _ => Problem::new(error).at(access.0.display()),
        })?;
        // On its own thread, since a long input or a password prompt may hold this one up.
        let ((notice, lost), path, guard) =
            (oneshot::channel(), access.owner_path(number), fence.clone());
        std::thread::Builder::new()
            .name("heartbeat".to_owned())
            .spawn(move || beat(&path, &guard, notice))?;
        Ok(Ownership {
            access,
            number,
            // If we leave before the run has started again, it is stopped for the old reason.
            owner: Owner { reason: vacancy.reason, ..owner },
            key,
            fence,
            may_have_rival: vacancy.last_beat.is_some(),
            listener: Some(listener),
            threads: None,
            lost: Some(lost),
        })
    }

    pub(crate) fn open_store(&self, dir: &RunDir) -> Result<Store> {
        if self.may_have_rival || Store::is_held(dir) {
            Store::disown_files(dir)?;
        }
        Store::open(dir)
    }

    /// `on_loss` is called if the run stops being ours.
    pub(crate) fn listen(
        &mut self,
        reception: Reception,
        on_loss: impl FnOnce(Loss) + 'static,
    ) -> Result<()> {
        self.owner.reason = None;
        if let Some(listener) = self.listener.take() {
            self.threads = Some(reception.open(listener, self.key.clone())?);
        }
        if let Some(notice) = self.lost.take() {
            tokio::task::spawn_local(async { notice.await.map(on_loss) });
        }
        Ok(())
    }

    pub(crate) fn give_reason(&mut self, problem: &Problem) {
        self.owner.reason = Some(brief(&problem.one_line(), 500));
    }

    /// Tells workers that no core will come for them.
    pub(crate) fn end(mut self) {
        self.owner.state = OwnerState::Ended;
    }
}

fn beat(path: &std::path::Path, fence: &Fence, lost: oneshot::Sender<Loss>) {
    loop {
        std::thread::sleep(BEAT);
        if lost.is_closed() {
            return;
        }
        if let Some(loss) = fence.loss() {
            let _ = lost.send(loss);
            return;
        }
        let file = File::options().write(true).open(path);
        let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
    }
}

impl Drop for Ownership {
    /// If this fails, the owner is found to be dead all the same, only later.
    fn drop(&mut self) {
        if self.owner.state == OwnerState::Running {
            self.owner.state = OwnerState::Left;
        }
        if self.fence.loss().is_none() {
            let _ = self.access.update(self.number, &self.owner);
        }
    }
}
