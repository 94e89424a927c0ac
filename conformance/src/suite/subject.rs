//! A site under test, and what has been learnt of it so far.

use std::cell::{Cell, OnceCell, RefCell};
use std::path::PathBuf;
use std::time::Duration;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::site::{SchedulerKind, Site, SiteCapacity};
use coaster_service::config::Settings;
use coaster_service::driver::{block_on, capacity_of};

use super::about::About;
use super::admission::Admission;
use super::direct::Direct;
use super::pool::Pool;
use super::scale::Step;
use super::{Cost, Halt, Shape, Trial};

pub(crate) struct Subject {
    /// As the operator gave them, and as the suite uses them.
    pub(crate) given: Settings,
    pub(crate) settings: Settings,
    pub(crate) site: Site,
    pub(crate) capacity: SiteCapacity,
    pub(crate) pool: OnceCell<Trial<Pool>>,
    pub(crate) direct: OnceCell<Trial<Direct>>,
    pub(crate) steps: OnceCell<Trial<Vec<Step>>>,
    pub(super) admission: OnceCell<Trial<Admission>>,
    pub(super) about: OnceCell<About>,
    /// The beginnings of our jobs' names.
    pub(crate) prefixes: RefCell<Vec<String>>,
    /// Each trial's prefix, with its folder.
    pub(super) runs: RefCell<Vec<(String, PathBuf)>>,
    pub(crate) spent: Cell<Cost>,
    /// The scheduler's commands that the suite ran itself.
    pub(crate) own_calls: Cell<u32>,
    /// Set once the queue has outlasted `--wait`, so that no later check waits again.
    pub(super) is_busy: Cell<bool>,
}

impl Subject {
    pub(super) fn new(given: Settings, mut settings: Settings) -> Result<Subject> {
        leave_names_to_us(&mut settings)?;
        let capacity = block_on(capacity_of(&settings))?;
        refuse_uncounted(&given.site()?, capacity.facts.most_cores)?;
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
            steps: OnceCell::new(),
            admission: OnceCell::new(),
            about: OnceCell::new(),
            prefixes: RefCell::default(),
            runs: RefCell::default(),
            spent: Cell::default(),
            own_calls: Cell::new(0),
            is_busy: Cell::new(false),
        })
    }

    /// Up to `pilots` of the smallest size, as far as the cluster can run them at once.
    pub(crate) fn shape(&self, pilots: u32, time: Duration) -> Shape {
        let facts = &self.capacity.facts;
        let nodes = self.capacity.min_nodes;
        // Such a job takes the second thread of each of its cores too.
        let threads = 1 + u32::from(self.shuns_threads());
        let share = facts
            .cores
            .zip(self.capacity.cores)
            .filter(|_| !self.site.exclusive)
            .map_or(1, |(all, ours)| (all / ours / threads).max(1));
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
        shape.all_nodes() * self.capacity.node.slots
    }

    pub(super) fn shuns_threads(&self) -> bool {
        self.site.directives.iter().any(|line| line.contains("nomultithread"))
    }

    pub(crate) fn has_whole_nodes(&self) -> bool {
        self.site.exclusive || self.capacity.cores >= self.capacity.facts.most_cores
    }

    pub(crate) fn needs_a_scheduler(&self) -> Trial<()> {
        self.site.is_batch().then_some(()).ok_or(Halt::DoesNotApply("the site has no scheduler"))
    }

    pub(super) fn note_spent(&self, cost: Cost) {
        self.spent.set(self.spent.get().plus(cost));
    }
}

/// The suite knows its jobs by their names, and could not cancel one that had another.
fn leave_names_to_us(settings: &mut Settings) -> Result<()> {
    let site = settings.site()?;
    let option = match site.scheduler.name() {
        "slurm" | "lsf" => "--job-name[= ]+|-J *",
        "condor" => "(?i)batch_name *= *",
        "cobalt" => "--jobname[= ]+",
        _ => "-N +",
    };
    let name = regex_lite::Regex::new(&format!(r#"(^|\s)({option})("[^"]*"|'[^']*'|\S+)"#))?;
    if site.submit.is_some() || !site.directives.iter().any(|line| name.is_match(line)) {
        return Ok(());
    }
    let lines = site.directives.iter().map(|line| name.replace_all(line, "").trim().to_owned());
    settings.set("directives", Vec::from_iter(lines.filter(|line| line.contains(['-', '=']))))
}

/// Such a directive would replace a trial's own request, and so escape the budget.
fn refuse_uncounted(site: &Site, node_cores: Option<u32>) -> Result<()> {
    let time = r"(^|\s)(--time[= ]|-t *\d)|\b(walltime|h_rt)=";
    let nodes = r"(\b(nodes|select)=|--nodes +|-N *)([2-9]|1\d)";
    let array = r"(^|\s)(--array|-[atJ] *\d+[-,])";
    let own = match site.scheduler.name() {
        "lsf" => r"|(^|\s)-(W|n|nnodes) *\d",
        "cobalt" => r"|(^|\s)(-n *\d|--nodecount)",
        "gram" => r"|host_?count|max_?(wall_?)?time",
        _ => "",
    };
    let uncounted = regex_lite::Regex::new(&format!("{time}|{nodes}|{array}{own}"))?;
    let slots = regex_lite::Regex::new(r"(?:^|\s)-pe +\S+ +(?:\d*-)?(\d+)")?;
    let escapes = |line: &&String| {
        let slots = slots.captures(line).and_then(|found| found[1].parse::<u32>().ok());
        uncounted.is_match(line) || slots.zip(node_cores).is_some_and(|(all, one)| all > one)
    };
    site.directives.iter().find(escapes).map_or(Ok(()), |line| {
        Err(Problem::new(format!("the directive `{line}` would take the suite beyond its budget"))
            .remedy(
                "say that with `pilot_time`, `max_pilots`, or `max_nodes` and `node_granularity`",
            ))
    })
}
