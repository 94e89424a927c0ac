//! Does for one site what the engine asks: surveys it, and submits, lists and cancels its pilots.

pub(crate) mod calls;
mod governed;
mod installed;
mod listing;
mod local;
mod logs;
mod paths;
mod process;
mod submit;
mod survey;

use std::cell::{Cell, RefCell};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::rc::Rc;

use coaster_engine::JobRef;
use coaster_engine::problem::{At, Result};
use coaster_engine::site::{SchedulerKind, Site, SiteCapacity};
use coaster_engine::text::quote;
pub use installed::{installed_scheduler, is_missing, is_on_path};
use local::LocalPilots;
use paths::paths_for;
use process::{blocking, run};
pub use survey::{Survey, survey};

use crate::scheduler::{self, CARRIED_PROGRAM, Paths, Surroundings, current_job};
use crate::store::RunDir;
use coaster_protocol::access::Access;

pub struct Agent {
    /// As the survey completed it.
    site: RefCell<Rc<Site>>,
    /// Known once the site is surveyed.
    cores: Cell<Option<u32>>,
    paths: Paths,
    /// Those that the run started with, which shape its pilots and its `setup`.
    surroundings: Surroundings,
    local: LocalPilots,
}

impl Agent {
    pub fn new(site: Site, dir: &RunDir, surroundings: Surroundings) -> Result<Agent> {
        Ok(Agent {
            site: Rc::new(site).into(),
            cores: Cell::new(None),
            local: LocalPilots::default(),
            paths: paths_for(dir, &surroundings)?,
            surroundings,
        })
    }

    pub fn site(&self) -> Rc<Site> {
        self.site.borrow().clone()
    }

    pub(crate) fn is_prepared(&self) -> bool {
        self.cores.get().is_some()
    }

    /// Finds out what the site offers, and writes the scripts that all its pilots share.
    pub async fn prepare(&self) -> Result<SiteCapacity> {
        self.prepare_as(&self.site()).await
    }

    async fn prepare_as(&self, site: &Site) -> Result<SiteCapacity> {
        let capacity = self.adopt(survey(site, &self.surroundings).await?)?;
        let site = self.site();
        let mut paths = self.paths.clone();
        if !site.customs.shares_files {
            paths.unpack_access = self.pack().await.at(&paths.pilots)?;
        }
        self.replace_file(&paths.node_script(&site), scheduler::node_script(&site, &paths)).await?;
        if let (SchedulerKind::Here, Some(scheduler)) = (&site.scheduler, current_job()) {
            let script = scheduler::here_script(&site, scheduler, &self.paths);
            self.replace_file(&self.here_script(), script).await?;
        }
        Ok(capacity)
    }

    /// Puts the program beside the pilots' scripts, and returns [`Paths::unpack_access`].
    async fn pack(&self) -> std::io::Result<String> {
        let Paths { worker, access, pilots, .. } = self.paths.clone();
        blocking(move || {
            let link =
                tempfile::Builder::new().make_in(&pilots, |draft| symlink(&worker[0], draft))?;
            link.persist(Path::new(&pilots).join(CARRIED_PROGRAM))?;
            scheduler::unpack_access(&Access(access.into()))
        })
        .await
    }

    /// An earlier core's pilot may be reading it. Like the draft, it is private to the user.
    async fn replace_file(&self, path: &str, text: String) -> Result<()> {
        let (folder, target) = (self.paths.pilots.clone(), path.to_owned());
        let write = blocking(move || {
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            draft.write_all(text.as_bytes())?;
            Ok(draft.into_temp_path().persist(target)?)
        });
        write.await.at(path)
    }

    pub(crate) fn adopt(
        &self,
        Survey { site, queue, warnings, .. }: Survey,
    ) -> Result<SiteCapacity> {
        let capacity = SiteCapacity { warnings, ..site.capacity(&queue.facts)? };
        self.site.replace(Rc::new(site));
        self.cores.set(capacity.cores.or(Some(1)));
        Ok(capacity)
    }

    fn here_script(&self) -> String {
        format!("{}/{}.here.sh", self.paths.pilots, self.site().name)
    }

    /// What the user runs on each node of a manual site.
    pub(crate) fn manual_hint(&self, run: &RunDir) -> Option<String> {
        let site = Some(self.site()).filter(|site| site.scheduler == SchedulerKind::Manual)?;
        let worker = format!("{} --site {}", self.paths.worker_command(&site), quote(&site.name));
        let before = Vec::from_iter((!site.setup.is_empty()).then(|| scheduler::note_names(&site)));
        let command = [&before, &site.setup[..], &[worker]].concat().join(" && ");
        let elsewhere = format!(
            "; a machine that does not see this directory needs `coaster invite {}`",
            run.word()
        );
        let elsewhere = if site.ssh.is_none() { &elsewhere } else { "" };
        Some(format!(
            "start this on each node (with --cores N to use only so many{elsewhere}):\n  {command}"
        ))
    }

    /// Whether every call succeeded. One fails on a job that has already ended, too.
    pub async fn cancel(&self, jobs: &[JobRef]) -> bool {
        let (site, mut succeeded) = (self.site(), true);
        match scheduler::named(&site.scheduler) {
            Some(scheduler) => {
                for argv in scheduler.cancel(&site, jobs) {
                    succeeded &= run(&argv).await.succeeded();
                }
            }
            None => {
                for JobRef { job, .. } in jobs {
                    self.local.cancel(job).await;
                }
            }
        }
        succeeded
    }
}
