//! Tasks, as the jobs that they are.
//!
//! A job's id is its task's plus its run's offset. An array's is that of its last element, as in
//! Slurm, where the element that starts last keeps the array's id. Snakemake relies on that.

use coaster_engine::State as TaskState;
use coaster_service::api::{Listed, Member, Mishap};
use coaster_service::intake::Holds;

use super::spec::Spec;
use crate::slurm::syntax::array::{Array, JobRef};
use crate::slurm::syntax::time::now;

/// All that one `sbatch` submitted.
pub(in crate::slurm) struct Job {
    pub(in crate::slurm) id: u32,
    first: u32,
    pub(in crate::slurm) spec: Spec,
    pub(in crate::slurm) array: Option<Array>,
    /// Those that were listed.
    members: Vec<Member>,
}

/// A job, or one element of an array.
#[derive(Clone, Copy)]
pub(in crate::slurm) struct Element<'a> {
    pub(in crate::slurm) job: &'a Job,
    pub(in crate::slurm) task: &'a Member,
}

/// In the order in which `squeue` sorts them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::slurm) enum State {
    Cancelled,
    Completed,
    Completing,
    Failed,
    NodeFail,
    OutOfMemory,
    Pending,
    Running,
    Timeout,
}

/// In that order too.
const STATES: [(State, &str, &str); 9] = [
    (State::Cancelled, "CANCELLED", "CA"),
    (State::Completed, "COMPLETED", "CD"),
    (State::Completing, "COMPLETING", "CG"),
    (State::Failed, "FAILED", "F"),
    (State::NodeFail, "NODE_FAIL", "NF"),
    (State::OutOfMemory, "OUT_OF_MEMORY", "OOM"),
    (State::Pending, "PENDING", "PD"),
    (State::Running, "RUNNING", "R"),
    (State::Timeout, "TIMEOUT", "TO"),
];

/// Slurm's others, which no job here ever has.
const FOREIGN_STATES: &str = "BOOT_FAIL BF CONFIGURING CF DEADLINE DL PREEMPTED PR REQUEUED RQ \
    REQUEUE_FED RF REQUEUE_HOLD RH RESIZING RS RESV_DEL_HOLD RD REVOKED RV SIGNALING SI \
    SPECIAL_EXIT SE STAGE_OUT SO STOPPED ST SUSPENDED S";

impl State {
    pub(in crate::slurm) fn name(self) -> &'static str {
        STATES[self as usize].1
    }

    pub(in crate::slurm) fn code(self) -> &'static str {
        STATES[self as usize].2
    }

    pub(in crate::slurm) fn has_ended(self) -> bool {
        !matches!(self, State::Pending | State::Running | State::Completing)
    }

    /// The error is the first word that names no state.
    pub(in crate::slurm) fn parse_all<'a>(words: &[&'a str]) -> Result<Vec<State>, &'a str> {
        let mut states = Vec::new();
        for &word in words {
            let (is_it, before) = (|name: &str| name.eq_ignore_ascii_case(word), states.len());
            let meant =
                STATES.iter().filter(|(_, name, code)| is_it(name) || is_it(code) || is_it("all"));
            states.extend(meant.map(|(state, ..)| *state));
            if states.len() == before && !FOREIGN_STATES.split_whitespace().any(is_it) {
                return Err(word);
            }
        }
        Ok(states)
    }
}

impl Job {
    pub(in crate::slurm) fn all_of(bundles: Vec<Listed>) -> Vec<Job> {
        let job = |Listed { first, last, label, members }| {
            let spec: Spec = serde_json::from_str(&label).ok()?;
            let (id, first) = (spec.id_offset + last.0, spec.id_offset + first.0);
            Some(Job { id, first, array: spec.array(), spec, members })
        };
        bundles.into_iter().filter_map(job).collect()
    }

    /// Among jobs that are in order.
    pub(in crate::slurm) fn with_id(jobs: &[Job], id: u32) -> Option<&Job> {
        jobs.get(jobs.partition_point(|job| job.id < id)).filter(|job| job.first <= id)
    }

    pub(in crate::slurm) fn elements(&self) -> impl Iterator<Item = Element<'_>> + Clone {
        self.members.iter().map(|task| Element { job: self, task })
    }

    fn element(&self, id: u32) -> Option<Element<'_>> {
        let place =
            self.members.binary_search_by_key(&id, |it| self.spec.id_offset + it.id.0).ok()?;
        Some(Element { job: self, task: &self.members[place] })
    }

    pub(in crate::slurm) fn at_index(&self, index: u32) -> Option<Element<'_>> {
        self.element(self.first + self.array.as_ref()?.indexes.binary_search(&index).ok()? as u32)
    }

    /// The elements that it names, among jobs that are in order.
    pub(in crate::slurm) fn named<'a>(jobs: &'a [Job], wanted: &JobRef) -> Vec<Element<'a>> {
        match (Job::with_id(jobs, wanted.id), &wanted.indexes) {
            (Some(job), None) if job.id == wanted.id => job.elements().collect(),
            (Some(job), None) => job.element(wanted.id).into_iter().collect(),
            (Some(job), Some(indexes)) if job.id == wanted.id => {
                indexes.iter().filter_map(|&index| job.at_index(index)).collect()
            }
            _ => Vec::new(),
        }
    }

    /// In order, and each once. With nothing `wanted`, that is all.
    pub(in crate::slurm) fn chosen<'a>(jobs: &'a [Job], wanted: &[JobRef]) -> Vec<Element<'a>> {
        if wanted.is_empty() {
            return jobs.iter().flat_map(Job::elements).collect();
        }
        let mut elements = Vec::from_iter(wanted.iter().flat_map(|it| Job::named(jobs, it)));
        elements.sort_by_key(|element| element.task.id);
        elements.dedup_by_key(|element| element.task.id);
        elements
    }
}

impl Element<'_> {
    /// Its own, where it is an element.
    pub(in crate::slurm) fn raw_id(self) -> u32 {
        self.job.spec.id_offset + self.task.id.0
    }

    pub(in crate::slurm) fn index(self) -> Option<u32> {
        self.job.array.as_ref()?.indexes.get((self.raw_id() - self.job.first) as usize).copied()
    }

    /// `12` or `12_3`.
    pub(in crate::slurm) fn name(self) -> String {
        self.index().map_or(self.job.id.to_string(), |index| format!("{}_{index}", self.job.id))
    }

    pub(in crate::slurm) fn state(self) -> State {
        match (self.task.state, self.task.mishap) {
            (TaskState::Queued | TaskState::Running, _) if self.task.is_cancelled => {
                State::Completing
            }
            (TaskState::Queued, _) => State::Pending,
            (TaskState::Running, _) => State::Running,
            (TaskState::Done, _) => State::Completed,
            (TaskState::Cancelled, _) => State::Cancelled,
            (TaskState::Failed, Some(Mishap::Time)) => State::Timeout,
            (TaskState::Failed, Some(Mishap::Memory)) => State::OutOfMemory,
            (TaskState::Failed, Some(Mishap::Node)) => State::NodeFail,
            (TaskState::Failed, None) => State::Failed,
        }
    }

    pub(in crate::slurm) fn has(self, hold: Holds) -> bool {
        self.task.holds.0 & hold.0 != 0
    }

    pub(in crate::slurm) fn is_held(self) -> bool {
        self.task.holds != Holds::default()
    }

    /// Its code and its signal. A job that has failed never has two zeros.
    pub(in crate::slurm) fn exit(self) -> (i32, i32) {
        match (self.task.exit_code.unwrap_or(0), self.task.signal.unwrap_or(0)) {
            (0, 0) if self.task.state == TaskState::Failed => (1, 0),
            exit => exit,
        }
    }

    pub(in crate::slurm) fn elapsed(self) -> u64 {
        self.task
            .started
            .map_or(0, |started| (self.task.ended.unwrap_or_else(now) - started) as u64)
    }

    pub(in crate::slurm) fn restarts(self) -> u32 {
        self.task.attempts.saturating_sub((self.task.state != TaskState::Queued).into())
    }
}
