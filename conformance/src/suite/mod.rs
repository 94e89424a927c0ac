//! What the checks share: the sites under test, the budget, and the trials that several draw on.

pub(crate) mod direct;
pub(crate) mod driver;
pub(crate) mod load;
pub(crate) mod observer;
pub(crate) mod pool;
pub(crate) mod probe;
pub(crate) mod together;

use std::cell::{Cell, OnceCell, RefCell};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::site::{SchedulerKind, Site, SiteCapacity};
use coaster_service::config::Settings;
use coaster_service::driver::{block_on, capacity_of};
use tempfile::TempDir;

/// Why a check has no verdict of its own.
#[derive(Clone, Debug)]
pub(crate) enum Halt {
    DoesNotApply(&'static str),
    /// The queue was too slow, or the budget too small.
    CouldNotRun(String),
    /// A run went wrong, in these words.
    Broken(String),
    Interrupted,
}

impl<E: Into<Problem>> From<E> for Halt {
    fn from(error: E) -> Halt {
        Halt::CouldNotRun(error.into().one_line())
    }
}

pub(crate) type Trial<T> = Result<T, Halt>;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    pub(crate) jobs: u32,
    pub(crate) node_hours: f64,
}

impl Cost {
    pub(crate) fn plus(self, other: Cost) -> Cost {
        Cost { jobs: self.jobs + other.jobs, node_hours: self.node_hours + other.node_hours }
    }
}

/// The pilots of one run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) pilots: u32,
    pub(crate) nodes: u32,
    pub(crate) time: Duration,
}

impl Shape {
    pub(crate) fn cost(self) -> Cost {
        Cost {
            jobs: self.pilots,
            node_hours: f64::from(self.pilots * self.nodes) * self.time.as_secs_f64() / 3600.0,
        }
    }
}

/// A site under test.
pub(crate) struct Subject {
    /// As the operator gave them, and as the suite uses them.
    pub(crate) given: Settings,
    pub(crate) settings: Settings,
    pub(crate) site: Site,
    pub(crate) capacity: SiteCapacity,
    pub(crate) pool: OnceCell<Trial<pool::Pool>>,
    direct: OnceCell<Trial<direct::Direct>>,
    /// The beginnings of our jobs' names.
    pub(crate) prefixes: RefCell<Vec<String>>,
    /// Set once the queue has outlasted `--wait`, so that no later check waits again.
    is_busy: Cell<bool>,
}

impl Subject {
    /// Up to `pilots` of the smallest size, as far as the cluster can run them at once.
    pub(crate) fn shape(&self, pilots: u32, time: Duration) -> Shape {
        let facts = &self.capacity.facts;
        let nodes = self.capacity.min_nodes;
        let share = facts
            .cores
            .zip(self.capacity.cores)
            .filter(|_| !self.site.exclusive)
            .map_or(1, |(all, ours)| (all / ours).max(1));
        let room = facts.nodes.map_or(u32::MAX, |all| (all / nodes).saturating_mul(share).max(1));
        Shape {
            pilots: pilots.min(room),
            nodes,
            time: time
                .max(self.capacity.min_time)
                .min(facts.limits.time.most.unwrap_or(Duration::MAX)),
        }
    }

    pub(crate) fn slots(&self, shape: Shape) -> u32 {
        shape.pilots * shape.nodes * self.capacity.node.slots
    }

    pub(crate) fn needs_a_scheduler(&self) -> Trial<()> {
        self.site.is_batch().then_some(()).ok_or(Halt::DoesNotApply("the site has no scheduler"))
    }
}

/// Such a directive would replace a trial's own request, and so escape the budget.
fn refuse_uncounted(site: &Site) -> Result<()> {
    let time = r"(^|\s)(--time[= ]|-t *\d+:)|\b(walltime|h_rt)=";
    let nodes = r"(\b(nodes|select)=|--nodes +|-N *)([2-9]|1\d)";
    let uncounted = regex_lite::Regex::new(&format!("{time}|{nodes}"))?;
    site.directives.iter().find(|line| uncounted.is_match(line)).map_or(Ok(()), |line| {
        Err(Problem::new(format!("the directive `{line}` would take the suite beyond its budget"))
            .remedy("say that with `pilot_time`, or with `max_nodes` and `node_granularity`"))
    })
}

pub(crate) struct Suite {
    pub(crate) subjects: Vec<Subject>,
    pub(crate) wait: Duration,
    pub(crate) is_mock: bool,
    /// The operator named the checks to run.
    pub(crate) is_selective: bool,
    /// In the current directory, since the nodes must see the runs.
    pub(crate) scratch: TempDir,
    together: OnceCell<Trial<together::Together>>,
    sockets: TempDir,
    budget: Cell<Cost>,
    is_interrupted: Arc<AtomicBool>,
}

impl Suite {
    pub(crate) fn new(
        sites: Vec<Settings>,
        budget: Cost,
        wait: Duration,
        is_mock: bool,
        is_selective: bool,
    ) -> Result<Suite> {
        let scratch = tempfile::Builder::new()
            .prefix("conformance-")
            .tempdir_in(".")
            .at("cannot write in the current directory")?;
        let sockets = tempfile::tempdir()?;
        let subject = |given: Settings| {
            refuse_uncounted(&given.site()?)?;
            let mut settings = given.clone();
            if given.keys.contains_key("ssh") {
                // The suite's many runs share one login.
                let path = format!("ControlPath={}/%C", sockets.path().display());
                let sharing = ["-o", "ControlMaster=auto", "-o", &path, "-o", "ControlPersist=30m"]
                    .map(String::from);
                settings.set("ssh_command", [&given.site()?.ssh_command[..], &sharing].concat())?;
                if is_mock && !given.keys.contains_key("workdir") {
                    settings.set("workdir", scratch.path().join("far").display().to_string())?;
                }
            }
            let capacity = block_on(capacity_of(&settings))?;
            if capacity.scheduler == SchedulerKind::Manual {
                return Err(Problem::new("a manual site has no pilots to check")
                    .remedy("choose others with --site"));
            }
            let mut site = settings.site()?;
            site.adopt_scheduler(&capacity);
            Ok(Subject {
                given,
                settings,
                site,
                capacity,
                pool: OnceCell::new(),
                direct: OnceCell::new(),
                prefixes: RefCell::default(),
                is_busy: Cell::new(false),
            })
        };
        let subjects = sites
            .into_iter()
            .map(|site| subject(site.clone()).at(format_args!("site {}", site.name)))
            .collect::<Result<_>>()?;
        // It is made again after the consent, since Ctrl-C at that question would leave it.
        let _ = std::fs::remove_dir(&scratch);
        Ok(Suite {
            subjects,
            wait,
            is_mock,
            is_selective,
            scratch,
            together: OnceCell::new(),
            sockets,
            budget: Cell::new(budget),
            is_interrupted: Arc::default(),
        })
    }

    pub(crate) fn within_budget(&self, wanted: Cost) -> Cost {
        let budget = self.budget.get();
        Cost {
            jobs: wanted.jobs.min(budget.jobs),
            node_hours: wanted.node_hours.min(budget.node_hours),
        }
    }

    /// From here on, no more is spent than was announced, and a signal leads to a clean end.
    pub(crate) fn begin(&self, announced: Cost) -> Result<()> {
        use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
        self.budget.set(announced);
        std::fs::create_dir_all(&self.scratch)?;
        Ok([SIGINT, SIGTERM, SIGHUP].into_iter().try_for_each(|signal| {
            signal_hook::flag::register(signal, self.is_interrupted.clone()).map(drop)
        })?)
    }

    pub(crate) fn can_afford(&self, cost: Cost) -> bool {
        let left = self.budget.get();
        cost.jobs <= left.jobs && cost.node_hours <= left.node_hours + 1e-9
    }

    pub(crate) fn spend(&self, subject: &Subject, cost: Cost) -> Trial<()> {
        let left = self.budget.get();
        if subject.is_busy.get() {
            return Err(self.busy(subject));
        } else if !subject.site.is_batch() {
            return Ok(());
        } else if !self.can_afford(cost) {
            return Err(Halt::CouldNotRun(format!(
                "it needs {} jobs and {:.2} node-hours, and {} and {:.2} are left; raise --max-jobs or --max-node-hours",
                cost.jobs,
                cost.node_hours,
                left.jobs,
                left.node_hours.max(0.0)
            )));
        }
        self.budget.set(Cost {
            jobs: left.jobs - cost.jobs,
            node_hours: left.node_hours - cost.node_hours,
        });
        Ok(())
    }

    pub(crate) fn busy(&self, subject: &Subject) -> Halt {
        subject.is_busy.set(true);
        Halt::CouldNotRun(format!(
            "jobs waited in the queue for longer than --wait ({})",
            coaster_engine::units::Span(self.wait)
        ))
    }

    /// Asks until the answer is yes or the time is up, ever less often, as a scheduler would want.
    pub(crate) fn ask_until(
        &self,
        limit: Duration,
        mut question: impl FnMut() -> Trial<bool>,
    ) -> Trial<bool> {
        let began = Instant::now();
        while !question()? {
            if began.elapsed() > limit {
                return Ok(false);
            }
            self.pause(
                (began.elapsed() / 4).clamp(Duration::from_millis(100), Duration::from_secs(30)),
            )?;
        }
        Ok(true)
    }

    pub(crate) fn pause(&self, time: Duration) -> Trial<()> {
        let end = Instant::now() + time;
        while !self.is_interrupted.load(Ordering::Relaxed) {
            match end.checked_duration_since(Instant::now()) {
                Some(left) => std::thread::sleep(left.min(Duration::from_millis(50))),
                None => return Ok(()),
            }
        }
        Err(Halt::Interrupted)
    }

    pub(crate) fn pool<'a>(&self, subject: &'a Subject) -> Trial<&'a pool::Pool> {
        subject.pool.get_or_init(|| pool::run(self, subject)).as_ref().map_err(Halt::clone)
    }

    pub(crate) fn direct<'a>(&self, subject: &'a Subject) -> Trial<&'a direct::Direct> {
        subject.direct.get_or_init(|| direct::run(self, subject)).as_ref().map_err(Halt::clone)
    }

    pub(crate) fn together(&self) -> Trial<&together::Together> {
        self.together.get_or_init(|| together::run(self)).as_ref().map_err(Halt::clone)
    }
}

/// Ends the shared logins.
impl Drop for Suite {
    fn drop(&mut self) {
        let has_logins = std::fs::read_dir(&self.sockets).is_ok_and(|files| files.count() > 0);
        for Subject { site, .. } in self.subjects.iter().filter(|_| has_logins) {
            if let (Some(host), [ssh, options @ ..]) = (&site.ssh, &site.ssh_command[..]) {
                let _ = Command::new(ssh).args(options).args(["-O", "exit", host]).output();
            }
        }
    }
}
