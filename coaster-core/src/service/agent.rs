//! Does for one site what the engine asks: surveys it, and submits, lists and cancels its pilots.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::rc::Rc;

use coaster_worker::protocol::PilotId;

use super::local::LocalPilots;
use super::process::{ask, run};
use super::survey::{Survey, survey};
use crate::engine::{JobRef, Listing, Order, Poll, Refusal, RefusalKind, Trace};
use crate::place;
use crate::problem::{At, Problem, Result};
use crate::scheduler::{self, Argv, Paths, Request, current_job};
use crate::site::{Offer, SchedulerKind, Site};
use crate::store::RunDir;
use crate::text::{quote, quote_all};

const LOG_TAIL: i64 = 4096;

pub struct Agent {
    /// As the survey completed it.
    site: RefCell<Rc<Site>>,
    /// Known once the site is surveyed.
    cores: Cell<Option<u32>>,
    paths: Paths,
    local: LocalPilots,
}

struct Job {
    path: String,
    script: String,
    submit: Argv,
}

/// Where a run's pilots find things when they share its file system.
pub(crate) fn paths_for(dir: &RunDir) -> Result<Paths> {
    let text = |path: &Path| {
        let problem = || Problem::new("pilot scripts need a path in UTF-8").at(path.display());
        path.to_str().map(str::to_owned).ok_or_else(problem)
    };
    let is_search_path = |name: &str| {
        name.ends_with("PATH") && name.chars().all(|c| c.is_ascii_uppercase() || c == '_')
    };
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    Ok(Paths {
        worker: vec![text(&place::program()?)?, "worker".to_owned()],
        directory: text(&place::directory()?)?,
        access: text(&dir.access().0)?,
        pilots: text(&dir.pilots())?,
        search_paths: variables
            .filter(|(name, value)| is_search_path(name) && !value.is_empty())
            .collect(),
    })
}

impl Agent {
    pub fn new(site: Site, paths: Paths) -> Agent {
        Agent {
            site: Rc::new(site).into(),
            cores: Cell::new(None),
            local: LocalPilots::default(),
            paths,
        }
    }

    pub fn site(&self) -> Rc<Site> {
        self.site.borrow().clone()
    }

    pub(super) fn replace_site(&self, site: Site) {
        self.site.replace(Rc::new(site));
    }

    pub(super) fn is_prepared(&self) -> bool {
        self.cores.get().is_some()
    }

    /// Finds out what the site offers, and writes the scripts that all its pilots share.
    pub async fn prepare(&self) -> Result<Offer> {
        let offer = self.adopt(survey(&self.site()).await?)?;
        let (path, script) = self.node_script();
        // An earlier core's pilot may be reading it.
        let draft = format!("{path}.new");
        fs::write(&draft, script).and_then(|()| fs::rename(&draft, &path)).at(&path)?;
        if let (SchedulerKind::Here, Some(kind)) = (self.site().scheduler, current_job()) {
            fs::write(self.here_script(), scheduler::here_script(&self.site(), kind, &self.paths))
                .at(self.here_script())?;
        }
        Ok(offer)
    }

    pub(crate) fn adopt(&self, Survey { site, queue, .. }: Survey) -> Result<Offer> {
        let offer = site.offer(&queue.facts)?;
        self.site.replace(Rc::new(site));
        self.cores.set(offer.cores.or(Some(1)));
        Ok(offer)
    }

    /// Its path and its text.
    fn node_script(&self) -> (String, String) {
        (self.paths.node_script(&self.site()), scheduler::node_script(&self.site(), &self.paths))
    }

    fn here_script(&self) -> String {
        format!("{}/{}.here.sh", self.paths.pilots, self.site().name)
    }

    /// What the user runs on each node of a manual site.
    pub(crate) fn manual_hint(&self) -> Option<String> {
        let site = Some(self.site()).filter(|site| site.scheduler == SchedulerKind::Manual)?;
        let worker = format!("{} --site {}", self.paths.worker_command(&site), quote(&site.name));
        let command = [&site.setup[..], &[worker]].concat().join(" && ");
        Some(format!("start this on each node (with --cores N to use only so many):\n  {command}"))
    }

    pub(super) fn describe(&self, orders: &[Order]) -> String {
        let jobs = orders.iter().filter_map(|order| self.job(order));
        let jobs: String = jobs
            .map(|job| format!("\n$ {}\n--- {}\n{}", quote_all(&job.submit), job.path, job.script))
            .collect();
        let (path, script) = self.node_script();
        if jobs.is_empty() { jobs } else { format!("{jobs}--- {path}\n{script}") }
    }

    /// Absent where pilots are not batch jobs.
    fn job(&self, order: &Order) -> Option<Job> {
        let site = self.site();
        let scheduler = scheduler::named(site.scheduler)?;
        let request =
            Request { site: &site, order, cores: self.cores.get()?, walltime: order.walltime? };
        let path = format!("{}/{}.sh", self.paths.pilots, order.first);
        Some(Job {
            submit: scheduler.submit(&request, &path),
            script: scheduler::job_script(scheduler, &request, &self.paths),
            path,
        })
    }

    pub(super) async fn submit(&self, order: &Order) -> Result<String, Refusal> {
        let cannot = |problem| Refusal { kind: RefusalKind::Permanent, problem };
        let site = self.site();
        let (Some(scheduler), Some(Job { path, script, submit })) =
            (scheduler::named(site.scheduler), self.job(order))
        else {
            let is_here = site.scheduler == SchedulerKind::Here;
            let script = if is_here { self.here_script() } else { self.paths.node_script(&site) };
            let path = format!("{}/{}.log", self.paths.pilots, order.first);
            let log =
                File::options().append(true).create(true).open(&path).at(&path).map_err(cannot)?;
            let job = self.local.start(order.first, &script, log, is_here);
            return job.at("cannot start a worker with bash").map_err(cannot);
        };
        let write = async {
            tokio::fs::write(&path, script).await?;
            // Some schedulers run the file itself.
            tokio::fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).await
        };
        write.await.at(&path).map_err(cannot)?;
        // Whatever a scheduler writes beside a job stays in the run. A user's own command may be relative.
        let directory =
            Some(&*self.paths.pilots).filter(|_| site.scheduler != SchedulerKind::Custom);
        let answer = scheduler::submitted(scheduler, &site, &run(&submit, directory).await);
        if answer.is_err() && directory.is_some() {
            // The last one is kept to look at; a site that refuses all must not leave a pile.
            let _ =
                tokio::fs::rename(&path, format!("{}/{}.refused.sh", self.paths.pilots, site.name))
                    .await;
        }
        answer
    }

    pub(super) async fn poll(&self, poll: &Poll) -> Result<Vec<Listing>, String> {
        let site = self.site();
        match scheduler::named(site.scheduler) {
            Some(scheduler) => ask(|replies| scheduler.poll(&site, poll, replies)).await,
            None => Ok(self.local.list(&poll.jobs)),
        }
    }

    /// Whether every call succeeded. One fails on a job that has already ended, too.
    pub(super) async fn cancel(&self, jobs: &[JobRef]) -> bool {
        let (site, mut succeeded) = (self.site(), true);
        match scheduler::named(site.scheduler) {
            Some(scheduler) => {
                for argv in scheduler.cancel(&site, jobs) {
                    succeeded &= run(&argv, None).await.succeeded();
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

    pub(super) async fn inspect(&self, pilots: Vec<PilotId>) -> Vec<Trace> {
        let codes: Vec<_> = pilots.iter().map(|&pilot| self.local.exit_code(pilot)).collect();
        let folder = self.paths.pilots.clone();
        let read = move || {
            // One listing, since most pilots asked about are still queued and have no log.
            let files: HashSet<_> =
                fs::read_dir(&folder).into_iter().flatten().flatten().map(|f| f.path()).collect();
            let traces = pilots.into_iter().zip(codes).map(|(pilot, local_code)| {
                let path = files.get(&Path::new(&folder).join(format!("{pilot}.log")));
                let (code, log) = scheduler::parse_log(
                    &path.and_then(|path| tail(path).ok()).unwrap_or_default(),
                );
                Trace { pilot, exit_code: code.or(local_code), log }
            });
            traces.collect()
        };
        tokio::task::spawn_blocking(read).await.unwrap_or_default()
    }
}

fn tail(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    // This fails on a shorter file, which is then read whole.
    let _ = file.seek(SeekFrom::End(-LOG_TAIL));
    let mut bytes = Vec::new();
    file.take(2 * LOG_TAIL as u64).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
