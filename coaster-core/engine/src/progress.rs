//! The one rule for progress. While tasks wait and none runs, the run says why; and a pilot that
//! comes and goes without running a task counts against its site, whatever the cause.

use std::time::Duration;

use coaster_protocol::PilotId;

use super::backlog::Waiting;
use super::workers::Worker;
use super::{Action, Engine, SiteId};
use crate::problem::Problem;
use crate::text::count;
use crate::units::{Bytes, Span, Time};

/// Begins what is said of a run in which no task can start.
pub const STALLED: &str = "no task can start yet";

/// A standstill is told after this long, and again when its reason changes.
const PATIENCE: Duration = Duration::from_secs(5);

/// After this long it is a warning, once, which `--quiet` does not hide.
const LONG: Duration = Duration::from_secs(30);

pub(super) struct Standstill {
    since: Time,
    told: String,
    next_telling: Time,
    has_warned: bool,
}

impl Engine {
    pub(super) fn review_progress(&mut self) {
        if !self.is_running() || self.tally.queued == 0 || self.tally.running + self.deliveries > 0
        {
            self.standstill = None;
            return;
        }
        let fresh = || Standstill {
            since: self.now,
            told: String::new(),
            next_telling: self.now + PATIENCE,
            has_warned: false,
        };
        let mut standstill = self.standstill.take().unwrap_or_else(fresh);
        let age = self.now.since(standstill.since);
        let is_long = age >= LONG && !standstill.has_warned;
        if is_long || self.now >= standstill.next_telling {
            let sites = self.status().sites.into_iter();
            let reasons =
                sites.filter_map(|site| Some(format!("site {}: {}", site.name, site.waiting?)));
            let why = format!("{STALLED}: {}", Vec::from_iter(reasons).join("\n  "));
            if is_long || why != standstill.told {
                self.out.push(if is_long { Action::Warn } else { Action::Tell }(why.clone()));
                // A reason that keeps changing must not fill the log.
                standstill.next_telling = self.now + (age / 4).max(PATIENCE);
                standstill.has_warned |= is_long;
                standstill.told = why;
            }
        }
        self.standstill = Some(standstill);
    }

    pub(super) fn is_capped(&self, site: SiteId) -> bool {
        let state = &self.sites[site.0];
        state.site.max_tasks.is_some_and(|cap| state.running >= cap.get())
            || self.config.max_running.is_some_and(|cap| self.tally.running >= cap.into())
    }

    /// The earliest waiting task that the site should be able to run.
    pub(super) fn first_for(&self, site: SiteId) -> Option<&Waiting> {
        self.backlog.firsts().find(|first| self.sites[site.0].could_hold(site, &first.needs))
    }

    /// The pilot is on its way out, and has run no task.
    pub(super) fn note_barren(&mut self, id: PilotId, why: Problem) {
        let pilot = &self.pilots[&id];
        let is_to_blame = self.is_running() && !self.is_recovering() && !self.is_capped(pilot.site);
        if is_to_blame && !pilot.has_run_task && self.first_for(pilot.site).is_some() {
            self.pilot_was_barren(id, why.at(format_args!("pilot {id} ran no task")));
        }
    }

    /// Why the worker could not run the task, even if it were empty.
    pub(super) fn why_unsuited(
        &self,
        worker: &Worker,
        Waiting { task, needs, .. }: &Waiting,
    ) -> Problem {
        let (size, has, node) = (needs.size, worker.record.capacity, &worker.record.node);
        let site = &self.sites[worker.site.0].site;
        let lacks = |needed: String, granted: String, remedy: &str| {
            let what = format!("task {} needs {needed}, and {node} was granted {granted}", task.id);
            Problem::new(what).remedy(remedy)
        };
        if size.memory > has.memory {
            let (needed, granted) = (Bytes(size.memory), Bytes(has.memory));
            let remedy = match site.is_batch() {
                true => "set `memory_per_node`, and name no memory in `directives`",
                false => "resume the run in a job with more memory, or with a lower --memory",
            };
            lacks(format!("{needed} of memory"), granted.to_string(), remedy)
        } else if size.gpus > has.gpus {
            lacks(
                count(size.gpus, "GPU"),
                has.gpus.to_string(),
                "check `gpus_per_node` and `directives`",
            )
        } else if size.cores > has.cores {
            lacks(count(size.cores, "core"), has.cores.to_string(), site.short_grant_cure())
        } else if let Some(error) =
            self.backlog.firsts().find_map(|first| first.lacked_room_on(worker))
        {
            Problem::new(format!("{node} has no room for a task's files: {error}"))
                .remedy("export a larger TMPDIR in `setup`")
        } else {
            let left = worker.deadline.map_or(Duration::ZERO, |deadline| deadline.since(self.now));
            let remedy = match site.is_batch() {
                true => "raise `pilot_time`, or shorten `setup`",
                false => "resume the run in a new job",
            };
            let left = Span(Duration::from_secs(left.as_secs()));
            Problem::new(format!(
                "task {} would not end in the {left} that {node} has left",
                task.id
            ))
            .remedy(remedy)
        }
    }

    /// Why cores of the site are idle although tasks wait.
    pub(super) fn why_idle(&self, site: SiteId) -> Option<String> {
        let first = self.first_for(site).filter(|_| self.is_running() && !self.is_capped(site))?;
        let open = self.open.iter().map(|id| &self.workers[id]);
        let mut open =
            open.filter(|worker| worker.site == site && worker.aside.is_none()).peekable();
        let worker = *open.peek()?;
        let idle = count(open.map(|worker| worker.free().cores).sum::<u32>(), "idle core");
        let Some(next) = self.backlog.firsts().find(|first| self.suits(worker, first)) else {
            return Some(format!("{idle}: {}", self.why_unsuited(worker, first).one_line()));
        };
        let (size, free) = (next.size_on(worker.record.capacity), worker.free());
        let needs = match () {
            () if size.cores > free.cores => count(size.cores, "core"),
            () if size.memory > free.memory => format!("{} of memory", Bytes(size.memory)),
            () if size.gpus > free.gpus => count(size.gpus, "GPU"),
            () if size.slots > free.slots => "a worker to itself".to_owned(),
            () => return None,
        };
        Some(format!("{idle} held for task {}, which needs {needs}", next.task.id))
    }
}
