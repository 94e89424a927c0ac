//! Does for one site what the engine asks: surveys it, and submits, lists and cancels its pilots.

pub(crate) mod calls;
mod local;
mod process;
mod survey;

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::rc::Rc;

use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::site::{SchedulerKind, Site, SiteCapacity};
use coaster_engine::text::{quote, quote_all};
use coaster_engine::{JobRef, JobState, Listing, Order, Poll, Refusal, RefusalKind, Trace};
use coaster_protocol::PilotId;
use process::ask;
pub use process::is_on_path;
pub use survey::{Survey, installed_scheduler, is_missing, survey};

use crate::agent::local::LocalPilots;
use crate::agent::process::run;
use crate::place;
use crate::scheduler::{self, Argv, Paths, Request, Scheduler, Surroundings, current_job};
use crate::store::RunDir;

const LOG_TAIL: i64 = 4096;

/// So many are asked about in the search for a job that was renamed, whatever their names.
const NEWEST_JOBS: usize = 16;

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

struct Job {
    path: String,
    script: String,
    submit: Argv,
}

/// Where a run's pilots find things when they share its file system.
fn paths_for(dir: &RunDir, surroundings: &Surroundings) -> Result<Paths> {
    let text = |path: &Path| {
        let problem = || Problem::new("pilot scripts need a path in UTF-8").at(path.display());
        path.to_str().map(str::to_owned).ok_or_else(problem)
    };
    let variables = |surroundings: &Surroundings| {
        let texts =
            surroundings.for_scheduler().map(|(name, value)| name.to_str().zip(value.to_str()));
        texts.flatten().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    };
    let (named, real) = (place::program()?, std::env::current_exe()?);
    Ok(Paths {
        worker: vec![text(&named)?, "worker".to_owned()],
        linked_program: text(&real).ok().filter(|_| real != named),
        directory: text(&place::directory()?)?,
        access: text(&dir.access().0)?,
        pilots: text(&dir.pilots())?,
        env: variables(surroundings),
        core_env: variables(&Surroundings::now()),
    })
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

    pub fn replace_site(&self, site: Site) {
        self.site.replace(Rc::new(site));
    }

    pub fn is_prepared(&self) -> bool {
        self.cores.get().is_some()
    }

    /// Finds out what the site offers, and writes the scripts that all its pilots share.
    pub async fn prepare(&self) -> Result<SiteCapacity> {
        let offer = self.adopt(survey(&self.site(), &self.surroundings).await?)?;
        let path = self.paths.node_script(&self.site());
        // An earlier core's pilot may be reading it. Like the draft, it is private to the user.
        let write = || -> io::Result<_> {
            let mut draft = tempfile::NamedTempFile::new_in(&self.paths.pilots)?;
            draft.write_all(scheduler::node_script(&self.site(), &self.paths).as_bytes())?;
            Ok(draft.persist(&path)?)
        };
        write().at(&path)?;
        if let (SchedulerKind::Here, Some(kind)) = (self.site().scheduler, current_job()) {
            fs::write(self.here_script(), scheduler::here_script(&self.site(), kind, &self.paths))
                .at(self.here_script())?;
        }
        Ok(offer)
    }

    pub fn adopt(&self, Survey { site, queue, warnings, .. }: Survey) -> Result<SiteCapacity> {
        let offer = SiteCapacity { warnings, ..site.offer(&queue.facts)? };
        self.site.replace(Rc::new(site));
        self.cores.set(offer.cores.or(Some(1)));
        Ok(offer)
    }

    fn here_script(&self) -> String {
        format!("{}/{}.here.sh", self.paths.pilots, self.site().name)
    }

    /// What the user runs on each node of a manual site.
    pub fn manual_hint(&self) -> Option<String> {
        let site = Some(self.site()).filter(|site| site.scheduler == SchedulerKind::Manual)?;
        let worker = format!("{} --site {}", self.paths.worker_command(&site), quote(&site.name));
        let before = Vec::from_iter((!site.setup.is_empty()).then(|| scheduler::note_names(&site)));
        let command = [&before, &site.setup[..], &[worker]].concat().join(" && ");
        Some(format!("start this on each node (with --cores N to use only so many):\n  {command}"))
    }

    pub fn describe(&self, orders: &[Order]) -> String {
        let jobs = orders.iter().filter_map(|order| self.job(order));
        let jobs: String = jobs
            .map(|job| format!("\n$ {}\n--- {}\n{}", quote_all(&job.submit), job.path, job.script))
            .collect();
        // The user's variables may be secrets.
        let paths = Paths { env: <_>::default(), core_env: <_>::default(), ..self.paths.clone() };
        let (path, script) =
            (paths.node_script(&self.site()), scheduler::node_script(&self.site(), &paths));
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

    pub async fn submit(&self, order: &Order) -> Result<String, Refusal> {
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
        let submit =
            async || scheduler::submitted(scheduler, &site, &run(&submit, directory).await);
        // A limit on a user's jobs that refuses their first will never pass. It is tried twice,
        // since their last job may have ended in between.
        let refuses_the_first = async |answer: &Result<String, Refusal>| {
            matches!(answer, Err(Refusal { kind: RefusalKind::Limit, problem }) if problem.remedy.is_some())
                && order.count == 1
                && ask(|replies| scheduler.has_jobs(&site, replies)).await == Ok(false)
        };
        let mut answer = submit().await;
        if refuses_the_first(&answer).await {
            answer = submit().await;
            if refuses_the_first(&answer).await {
                answer = answer.map_err(|Refusal { problem, .. }| {
                    cannot(problem.at("a limit refuses even your first job"))
                });
            }
        }
        if answer.is_err() && directory.is_some() {
            // The last one is kept to look at; a site that refuses all must not leave a pile.
            let _ =
                tokio::fs::rename(&path, format!("{}/{}.refused.sh", self.paths.pilots, site.name))
                    .await;
        }
        answer
    }

    pub async fn poll(&self, poll: &Poll) -> Result<Vec<Listing>, String> {
        let site = self.site();
        let Some(scheduler) = scheduler::named(site.scheduler) else {
            return Ok(self.local.list(&poll.jobs));
        };
        let mut rows = ask(|replies| scheduler.poll(&site, poll, replies)).await?;
        if poll.wants_names {
            self.restore_names(scheduler, poll, &mut rows).await?;
        }
        self.suggest_smaller_pilots(scheduler, poll, &mut rows).await;
        Ok(rows)
    }

    /// A job of ours that the site's directives or its filter have renamed is known by its script.
    async fn restore_names(
        &self,
        scheduler: &dyn Scheduler,
        poll: &Poll,
        rows: &mut [Listing],
    ) -> Result<(), String> {
        let site = self.site();
        let may_be_ours = |name: &str| {
            let is_scripts = name.strip_suffix(".sh").is_some_and(|id| id.parse::<u32>().is_ok());
            is_scripts || site.directives.iter().any(|line| line.contains(name))
        };
        let mut jobs = Vec::from_iter(rows.chunk_by_mut(|a, b| a.id.job == b.id.job));
        jobs.retain(|job| {
            !poll.jobs.contains(&job[0].id.job) && !job[0].name.starts_with(&poll.prefix)
        });
        let number = |id: &str| id.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u64>().ok();
        jobs.sort_by_key(|job| std::cmp::Reverse(number(&job[0].id.job)));
        for (rank, job) in jobs.into_iter().enumerate() {
            let Listing { id, name, .. } = &job[0];
            let is_likely = may_be_ours(name);
            let details = scheduler.details(&id.job);
            let Some(details) = details.filter(|_| is_likely || rank < NEWEST_JOBS) else {
                continue;
            };
            let reply = run(&details, None).await;
            if is_likely && !reply.succeeded() {
                return Err(reply.words());
            }
            // PBS wraps long lines, and escapes some characters.
            let plain = |text: &str| text.replace("\n\t", "").replace('\\', "");
            let (details, folder) = (plain(&reply.stdout), plain(&self.paths.pilots) + "/");
            let mut scripts = details.split(&folder).skip(1);
            let first = scripts.find_map(|rest| rest.split_once(".sh")?.0.parse::<u32>().ok());
            if let Some(first) = first {
                job.iter_mut().for_each(|row| row.name = format!("{}{first}", poll.prefix));
            }
        }
        Ok(())
    }

    /// Only while no pilot runs, since it costs the scheduler a further call.
    async fn suggest_smaller_pilots(
        &self,
        scheduler: &dyn Scheduler,
        poll: &Poll,
        rows: &mut [Listing],
    ) {
        let (site, cores) = (self.site(), self.cores.get().unwrap_or(1));
        let mut reasons = Vec::new();
        for row in rows.iter_mut().filter(|row| poll.jobs.contains(&row.id.job)) {
            match &mut row.state {
                JobState::Waiting(reason) => reasons.push(reason),
                JobState::Running => return,
                _ => {}
            }
        }
        let Some(reason) = reasons.first().filter(|_| cores > 1 && !site.exclusive) else { return };
        let free = ask(|replies| scheduler.free_cores(&site, reason, replies)).await;
        let Some(free) = free.ok().flatten().filter(|free| (1..cores).contains(free)) else {
            return;
        };
        for reason in reasons {
            let words = if reason.is_empty() { "no node is free" } else { reason.trim() };
            *reason = format!(
                "{words}; a smaller pilot would start now: set cores_per_node = {free}, if no task needs more"
            );
        }
    }

    /// Whether every call succeeded. One fails on a job that has already ended, too.
    pub async fn cancel(&self, jobs: &[JobRef]) -> bool {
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

    pub async fn inspect(&self, pilots: Vec<PilotId>) -> Vec<Trace> {
        let codes: Vec<_> = pilots.iter().map(|&pilot| self.local.exit_code(pilot)).collect();
        let folder = self.paths.pilots.clone();
        let read = move || {
            // One listing, since most pilots asked about are still queued and have no log.
            let files: HashSet<_> =
                fs::read_dir(&folder).into_iter().flatten().flatten().map(|f| f.path()).collect();
            let traces = pilots.into_iter().zip(codes).map(|(pilot, local_code)| {
                let path = files.get(&Path::new(&folder).join(format!("{pilot}.log")));
                let log = path.and_then(|path| tail(path).ok()).unwrap_or_default();
                let trace = scheduler::parse_log(pilot, &log);
                Trace { exit_code: trace.exit_code.or(local_code), ..trace }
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
