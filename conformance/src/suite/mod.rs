//! What the checks share: the sites under test, the budget, and the trials that several draw on.

pub(crate) mod about;
pub(crate) mod admission;
mod budget;
pub(crate) mod direct;
pub(crate) mod driver;
pub(crate) mod files;
pub(crate) mod footprint;
pub(crate) mod leftovers;
pub(crate) mod load;
pub(crate) mod nodes;
pub(crate) mod observer;
pub(crate) mod pool;
pub(crate) mod probe;
pub(crate) mod scale;
pub(crate) mod script;
mod shell;
mod subject;
pub(crate) mod together;

use std::cell::{Cell, OnceCell, RefCell};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub(crate) use budget::{Cost, Shape};
use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::text::{count, printable};
use coaster_engine::units::Span;
use coaster_service::config::Settings;
pub(crate) use subject::Subject;
use tempfile::TempDir;

/// Of a check that takes longer, the operator hears so often.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

/// A rate is judged on no fewer.
pub(crate) const FEWEST_SAMPLES: usize = 4;

pub(crate) fn median(samples: &[f64]) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get(sorted.len().checked_sub(1)? / 2).copied()
}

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

/// Evidence that several checks share. It is gathered once, and only if a chosen check needs it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    Admission,
    Direct,
    Pool,
    // The pool's later phases.
    Facts,
    Files,
    Hellos,
    Filesystem,
    Gpus,
    Leftovers,
}

pub(crate) struct Options {
    pub(crate) needs: Vec<Need>,
    pub(crate) wait: Duration,
    pub(crate) scale: Option<u32>,
    pub(crate) is_mock: bool,
    /// The operator named the checks to run.
    pub(crate) is_selective: bool,
}

pub(crate) struct Suite {
    pub(crate) subjects: Vec<Subject>,
    pub(crate) options: Options,
    /// In the current directory, since the nodes must see the runs.
    pub(crate) scratch: TempDir,
    pub(crate) footprint: RefCell<footprint::Footprint>,
    together: OnceCell<Trial<together::Together>>,
    sockets: TempDir,
    budget: Cell<Cost>,
    is_interrupted: Arc<AtomicBool>,
    /// What the present check waits for, when it began, and when that was last told.
    doing: RefCell<String>,
    check_began: Cell<Instant>,
    last_told: Cell<Instant>,
}

impl Suite {
    pub(crate) fn new(sites: Vec<Settings>, options: Options) -> Result<Suite> {
        let scratch = tempfile::Builder::new()
            .prefix("conformance-")
            .tempdir_in(".")
            .at("cannot write in the current directory")?;
        let sockets = tempfile::tempdir()?;
        let subject = |given: Settings| {
            let mut settings = given.clone();
            if given.keys.contains_key("ssh") {
                // The suite's many runs share one login.
                let path = format!("ControlPath={}/%C", sockets.path().display());
                let sharing = ["-o", "ControlMaster=auto", "-o", &path, "-o", "ControlPersist=30m"]
                    .map(String::from);
                settings.set("ssh_command", [&given.site()?.ssh_command[..], &sharing].concat())?;
                if options.is_mock && !given.keys.contains_key("workdir") {
                    settings.set("workdir", scratch.path().join("far").display().to_string())?;
                }
            }
            Subject::new(given, settings)
        };
        let subjects = sites
            .into_iter()
            .map(|site| subject(site.clone()).at(format_args!("site {}", site.name)))
            .collect::<Result<Vec<_>>>()?;
        for subject in &subjects {
            subject.about();
        }
        // It is made again after the consent, since Ctrl-C at that question would leave it.
        let _ = std::fs::remove_dir(&scratch);
        Ok(Suite {
            subjects,
            options,
            scratch,
            footprint: RefCell::default(),
            together: OnceCell::new(),
            sockets,
            budget: Cell::default(),
            is_interrupted: Arc::default(),
            doing: RefCell::default(),
            check_began: Instant::now().into(),
            last_told: Instant::now().into(),
        })
    }

    pub(crate) fn needs(&self, need: Need) -> bool {
        self.options.needs.contains(&need)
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

    /// As many of these pilots as the budget still allows, and at least one.
    fn affordable(&self, subject: &Subject, mut shape: Shape) -> Shape {
        while shape.pilots > 1
            && subject.site.is_batch()
            && !shape.cost().is_within(self.budget.get())
        {
            shape.pilots -= 1;
        }
        shape
    }

    /// Nothing comes back to the budget, so no doubt about a job can make it overrun.
    fn spend(&self, subject: &Subject, cost: Cost) -> Trial<()> {
        let left = self.budget.get();
        if subject.is_busy.get() {
            return Err(self.busy(subject, None));
        } else if !subject.site.is_batch() {
            return Ok(());
        } else if !cost.is_within(left) {
            return Err(Halt::CouldNotRun(format!(
                "it needs {} and {:.2} node-hours, and {} and {:.2} are left; raise --max-jobs or --max-node-hours",
                count(cost.jobs, "job"),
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

    pub(crate) fn busy(&self, subject: &Subject, why: Option<String>) -> Halt {
        subject.is_busy.set(true);
        let why = why.map(|why| format!(": {why}")).unwrap_or_default();
        let wait = Span(self.options.wait);
        Halt::CouldNotRun(format!("jobs waited in the queue for longer than --wait ({wait}){why}"))
    }

    pub(crate) fn announce(&self, check: &str) {
        eprintln!("checking {check}");
        self.check_began.set(Instant::now());
        self.last_told.set(Instant::now());
        self.note_progress("working");
    }

    pub(crate) fn note_progress(&self, doing: impl Into<String>) {
        self.doing.replace(doing.into());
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
        if self.last_told.get().elapsed() >= PROGRESS_INTERVAL {
            self.last_told.set(Instant::now());
            let taken = Span(Duration::from_secs(self.check_began.get().elapsed().as_secs()));
            eprintln!("    after {taken}: {}", printable(&self.doing.borrow()));
        }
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

    pub(crate) fn admission<'a>(&self, subject: &'a Subject) -> Trial<&'a admission::Admission> {
        subject
            .admission
            .get_or_init(|| admission::run(self, subject))
            .as_ref()
            .map_err(Halt::clone)
    }

    pub(crate) fn steps<'a>(&self, subject: &'a Subject) -> Trial<&'a Vec<scale::Step>> {
        subject.steps.get_or_init(|| scale::run(self, subject)).as_ref().map_err(Halt::clone)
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
