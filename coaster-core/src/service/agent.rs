//! Does for one site what the engine asks: surveys it, and submits, lists and cancels its pilots.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use coaster_worker::protocol::PilotId;

use super::local::LocalPilots;
use super::process::{ask, is_on_path, run};
use crate::engine::{JobRef, Listing, Order, Refusal, RefusalKind, Trace};
use crate::problem::{At, Problem, Result, unknown};
use crate::scheduler::{self, Argv, Paths, Request, Scheduler};
use crate::site::{Facts, Offer, Site};
use crate::store::RunDir;

const LOG_TAIL: i64 = 4096;

pub struct Agent {
    pub site: Site,
    paths: Paths,
    scheduler: Option<&'static dyn Scheduler>,
    offer: RefCell<Option<Offer>>,
    local: LocalPilots,
}

/// Where a run's pilots find things when they share its file system.
pub fn paths_for(dir: &RunDir) -> Result<Paths> {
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
        worker: vec![text(&std::env::current_exe()?)?, "worker".to_owned()],
        access: text(&dir.access().0)?,
        pilots: text(&dir.pilots())?,
        search_paths: variables
            .filter(|(name, value)| is_search_path(name) && !value.is_empty())
            .collect(),
    })
}

impl Agent {
    pub fn new(site: Site, paths: Paths) -> Agent {
        let scheduler = scheduler::named(site.scheduler);
        Agent { site, paths, scheduler, offer: RefCell::default(), local: LocalPilots::default() }
    }

    pub async fn survey(&self) -> Result<Offer> {
        let facts = match self.scheduler {
            Some(scheduler) => self.ask_for_facts(scheduler).await?,
            None => {
                let cores =
                    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
                let system = rustix::system::sysinfo();
                let memory = Some(system.totalram * u64::from(system.mem_unit));
                Facts { cores: Some(cores), memory, ..Facts::default() }
            }
        };
        let offer = self.site.offer(&facts)?;
        let path = self.paths.node_script(&self.site);
        fs::write(&path, self.node_script()).at(&path)?;
        self.offer.replace(Some(offer.clone()));
        Ok(offer)
    }

    async fn ask_for_facts(&self, scheduler: &dyn Scheduler) -> Result<Facts> {
        let program = &scheduler.submit(&self.site, "")[0];
        if !is_on_path(program) {
            return Err(Problem::new(format!("`{program}` is not on PATH"))
                .remedy("run on the cluster's login node with the scheduler's module loaded, or change `scheduler`"));
        }
        let queues = ask(|replies| scheduler.queues(replies)).await;
        let facts =
            queues.as_ref().ok().and_then(|queues| scheduler::facts_for(&self.site, queues));
        match (facts, queues, &self.site.queue) {
            (Some(facts), ..) if facts.cores.is_some() => Ok(facts),
            // A queue may be hidden, or route to others. The submission will tell.
            (facts, ..) if self.site.cores_per_node.is_some() => Ok(facts.unwrap_or_default()),
            (None, Ok(queues), Some(name)) if !queues.is_empty() => {
                Err(unknown("queue", name, queues.iter().map(|queue| &*queue.name)))
            }
            (_, queues, _) => {
                let why = queues.err().unwrap_or("it names no such nodes".to_owned());
                Err(Problem::new(format!("cannot learn the nodes' size from the scheduler: {why}"))
                    .remedy("set `queue`, or set `cores_per_node`"))
            }
        }
    }

    pub fn node_script(&self) -> String {
        scheduler::node_script(&self.site, &self.paths)
    }

    /// The job script's path and text, and the command that submits it.
    pub fn job(&self, order: &Order) -> Option<(String, String, Argv)> {
        let (scheduler, cores) = (self.scheduler?, self.offer.borrow().as_ref()?.cores);
        let request = Request {
            site: &self.site,
            order,
            cores: cores.unwrap_or(1),
            walltime: order.walltime?,
        };
        let path = format!("{}/{}.sh", self.paths.pilots, order.first);
        let argv = scheduler.submit(&self.site, &path);
        Some((path, scheduler::job_script(scheduler, &request, &self.paths), argv))
    }

    pub(super) async fn submit(&self, order: &Order) -> Result<String, Refusal> {
        let cannot = |problem| Refusal { kind: RefusalKind::Permanent, problem };
        let (Some(scheduler), Some((path, script, argv))) = (self.scheduler, self.job(order))
        else {
            let log = File::create(format!("{}/{}.log", self.paths.pilots, order.first));
            let job = log.and_then(|log| {
                self.local.start(order.first, &self.paths.node_script(&self.site), log)
            });
            return job.at("cannot start a worker with bash").map_err(cannot);
        };
        tokio::fs::write(&path, script).await.at(&path).map_err(cannot)?;
        let answer = scheduler::submitted(scheduler, &self.site, &run(&argv).await);
        if answer.is_err() {
            // The last one is kept to look at; a site that refuses all must not leave a pile.
            let _ = tokio::fs::rename(
                &path,
                format!("{}/{}.refused.sh", self.paths.pilots, self.site.name),
            )
            .await;
        }
        answer
    }

    pub(super) async fn poll(&self, jobs: &[String]) -> Result<Vec<Listing>, String> {
        match self.scheduler {
            Some(scheduler) => ask(|replies| scheduler.poll(&self.site, jobs, replies)).await,
            None => Ok(self.local.list()),
        }
    }

    /// The exit codes say little, so the next poll is the judge.
    pub(super) async fn cancel(&self, jobs: &[JobRef]) {
        match self.scheduler {
            Some(scheduler) => {
                for argv in scheduler.cancel(&self.site, jobs) {
                    run(&argv).await;
                }
            }
            None => {
                for JobRef { job, .. } in jobs {
                    self.local.cancel(job).await;
                }
            }
        }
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
