//! What `squeue`, `sacct`, `scontrol` and `scancel` share: choosing jobs, and their rows.

use std::path::Path;

use crate::slurm::failure::Result;
use crate::slurm::job::{Element, Job, Memory, Prospects, State, Wait};
use crate::slurm::service::{FOR_QUESTIONS, Service};
use crate::slurm::syntax::array::ranges;
use crate::slurm::syntax::dependency::{Dependency, Term};
use crate::slurm::syntax::options::Options;
use crate::slurm::syntax::pattern;
use crate::slurm::syntax::values::show_mebibytes;
use crate::slurm::{syntax, user};

/// The options that choose jobs by what they were submitted with, or by their node. One that is
/// empty, as from a variable that is not set, chooses none.
pub(super) fn filter(options: &Options) -> Result<impl Fn(&Element) -> bool> {
    let is_ours = !options.has("user") || user::is_among(&options.list("user"));
    let [names, partitions, accounts, levels] =
        ["name", "partition", "account", "qos"].map(|it| options.has(it).then(|| options.list(it)));
    let hosts = options.parsed("nodelist", syntax::hosts::expand)?;
    Ok(move |Element { job, task }: &Element| {
        let allows = |list: &Option<Vec<&str>>, value: Option<&str>| {
            list.as_ref().is_none_or(|list| value.is_some_and(|value| list.contains(&value)))
        };
        let is_there = |hosts: &Vec<_>| task.host.as_ref().is_some_and(|it| hosts.contains(it));
        is_ours
            && allows(&names, Some(&job.spec.name))
            && job.spec.partition.split(',').any(|partition| allows(&partitions, Some(partition)))
            && allows(&accounts, job.spec.account.as_deref())
            && allows(&levels, job.spec.qos.as_deref())
            && hosts.as_ref().is_none_or(is_there)
    })
}

pub(super) async fn prospects(jobs: &[Job], service: &mut Service) -> Result<Prospects> {
    service.ask(FOR_QUESTIONS, async |run, _| Prospects::of(jobs, run).await.map(Some)).await
}

/// A job, an element, or all the pending elements of an array.
pub(super) struct Row<'a> {
    /// The first of them.
    pub(super) it: Element<'a>,
    /// Present if they are folded into one.
    pub(super) indexes: Option<Vec<u32>>,
    pub(super) wait: &'a Wait,
}

pub(super) fn rows<'a>(
    elements: Vec<Element<'a>>,
    prospects: &'a Prospects,
    folds: bool,
) -> Vec<Row<'a>> {
    let (mut rows, mut fold) = (Vec::<Row>::new(), None::<usize>);
    for it in elements {
        let index =
            it.index().filter(|_| folds && it.state() == State::Pending && it.restarts() == 0);
        let wait = prospects.of_element(it);
        match (index, fold.map(|place| &mut rows[place]).filter(|row| row.it.job.id == it.job.id)) {
            (Some(index), Some(row)) => {
                row.indexes.get_or_insert_default().push(index);
                row.wait = if row.wait == &Wait::Nothing { wait } else { row.wait };
            }
            _ => {
                fold = index.map_or(fold, |_| Some(rows.len()));
                rows.push(Row { it, indexes: index.map(|index| vec![index]), wait });
            }
        }
    }
    rows
}

pub(super) fn or_null(text: Option<impl ToString>) -> String {
    text.map_or("(null)".to_owned(), |text| text.to_string())
}

impl Row<'_> {
    /// `3`, or `1-9%2`.
    pub(super) fn index(&self) -> Option<String> {
        let Some(indexes) = &self.indexes else { return Some(self.it.index()?.to_string()) };
        let most = self.it.job.array.as_ref()?.most.map(|most| format!("%{most}"));
        Some(ranges(indexes) + &most.unwrap_or_default())
    }

    pub(super) fn name(&self) -> String {
        match self.indexes.as_ref().and(self.index()) {
            Some(indexes) => format!("{}_[{indexes}]", self.it.job.id),
            None => self.it.name(),
        }
    }

    pub(super) fn raw_id(&self) -> u32 {
        if self.indexes.is_some() { self.it.job.id } else { self.it.raw_id() }
    }

    /// PSI/J stalls on any other reason for a failure than these.
    pub(super) fn reason(&self) -> &'static str {
        match (self.it.state(), self.wait) {
            (State::Pending, Wait::Nothing) => "Resources",
            (State::Pending, Wait::User) => "JobHeldUser",
            (State::Pending, Wait::Begin(_)) => "BeginTime",
            (State::Pending, Wait::Dependency(_)) => "Dependency",
            (State::Pending, Wait::ArrayLimit) => "JobArrayTaskLimit",
            (State::Pending, Wait::Never(_)) => "DependencyNeverSatisfied",
            (State::Cancelled, _) if self.it.task.error.is_some() => "DependencyNeverSatisfied",
            (State::Cancelled, _) if self.it.has(crate::slurm::job::USER_HOLD) => "JobHeldUser",
            (State::Failed | State::OutOfMemory, _) => "NonZeroExitCode",
            (State::Timeout, _) => "TimeLimit",
            (State::NodeFail, _) => "NodeDown",
            _ => "None",
        }
    }

    /// While it is not met.
    pub(super) fn dependency(&self) -> Option<String> {
        let verdict = match self.wait {
            Wait::Never(_) => "failed",
            Wait::Dependency(_) | Wait::User => "unfulfilled",
            _ => return None,
        };
        let dependency = Dependency::parse(self.it.job.spec.dependency.as_ref()?)?;
        let terms = dependency.terms.iter().map(|term| match term {
            Term::Singleton => format!("singleton({verdict})"),
            Term::After(kind, job) => {
                let indexes = job.indexes.as_ref().map(|indexes| format!("_{}", ranges(indexes)));
                format!("{}:{}{}({verdict})", kind.name(), job.id, indexes.unwrap_or_default())
            }
        });
        Some(Vec::from_iter(terms).join(if dependency.is_either { "?" } else { "," }))
    }

    /// In seconds.
    pub(super) fn limit(&self) -> Option<u64> {
        self.it.job.spec.limit()
    }

    /// When it ended, or at the latest will.
    pub(super) fn end(&self) -> Option<f64> {
        self.it.task.ended.or_else(|| Some(self.it.task.started? + self.limit()? as f64))
    }

    pub(super) fn exit_code(&self) -> String {
        let (code, signal) = self.it.exit();
        format!("{code}:{signal}")
    }

    /// As it was asked for.
    pub(super) fn memory(&self) -> String {
        match self.it.job.spec.shape.memory {
            Some(Memory::Node(amount) | Memory::Cpu(amount) | Memory::Gpu(amount)) => {
                show_mebibytes(amount)
            }
            None => show_mebibytes(0),
        }
    }

    fn gpus(&self) -> u32 {
        let shape = &self.it.job.spec.shape;
        shape
            .gpus
            .on_node(1, shape.task_count())
            .max(shape.gpus.per_node.saturating_mul(shape.node_count()))
    }

    /// On all its nodes together.
    pub(super) fn total_memory(&self) -> Option<String> {
        let shape = &self.it.job.spec.shape;
        let times =
            if matches!(shape.memory, Some(Memory::Node(_))) { shape.node_count() } else { 1 };
        Some(show_mebibytes(
            shape.memory_for(shape.cpus(), self.gpus())?.saturating_mul(times.into()),
        ))
    }

    pub(super) fn resources(&self) -> String {
        let shape = &self.it.job.spec.shape;
        let memory = self.total_memory().map(|it| format!(",mem={it}")).unwrap_or_default();
        let gpus = Some(self.gpus()).filter(|&it| it > 0).map(|it| format!(",gres/gpu={it}"));
        format!(
            "cpu={}{memory},node={}{}",
            shape.cpus(),
            shape.node_count(),
            gpus.unwrap_or_default()
        )
    }

    /// The path of one of its files.
    pub(super) fn path(&self, name: &str) -> String {
        let Element { job, task } = self.it;
        let element = self.it.index().map(|index| (job.id, index));
        let facts = job.spec.facts(self.it.raw_id(), element, task.host.as_deref().unwrap_or("%N"));
        Path::new(&job.spec.directory).join(pattern::fill(name, facts)).display().to_string()
    }

    pub(super) fn output(&self) -> String {
        self.path(&self.it.job.spec.output)
    }

    pub(super) fn error(&self) -> String {
        self.path(self.it.job.spec.error.as_ref().unwrap_or(&self.it.job.spec.output))
    }

    pub(super) fn host(&self) -> String {
        self.it.task.host.clone().unwrap_or_default()
    }
}
