//! What held jobs wait for, by Slurm's rules. The gatekeeper acts on it, and `squeue` shows it.

use coaster_protocol::TaskId;
use coaster_service::api::{self, Bundles, Run};
use rustc_hash::FxHashMap;

use super::spec::{TERMS, USER_HOLD};
use super::state::{Element, Job, State};
use crate::slurm::syntax::array::JobRef;
use crate::slurm::syntax::dependency::{Dependency, Kind, Term};
use crate::slurm::syntax::time::now;

#[derive(Clone, Debug, PartialEq)]
pub(in crate::slurm) enum Wait {
    Nothing,
    User,
    Begin(f64),
    /// With the moment at which it will be met, if that is only a matter of time.
    Dependency(Option<f64>),
    /// Why its dependency cannot be met.
    Never(String),
    ArrayLimit,
}

/// From best to worst.
#[derive(Clone, Debug, PartialEq, PartialOrd)]
enum Verdict {
    Met,
    MetAt(f64),
    Open,
    Never(String),
}

/// Of the elements that have a hold.
#[derive(Default)]
pub(in crate::slurm) struct Prospects(FxHashMap<TaskId, Wait>);

/// The unfinished jobs of one name.
struct Namesakes {
    lowest: TaskId,
    /// One that has no hold.
    free: Option<TaskId>,
}

struct Others {
    targets: Vec<Job>,
    namesakes: FxHashMap<String, Namesakes>,
}

impl Prospects {
    /// `jobs` must have all their unfinished elements.
    pub(in crate::slurm) async fn of(jobs: &[Job], run: &mut Run) -> Result<Prospects, api::Error> {
        let waits = |it: Element| it.is_held() && it.state() == State::Pending;
        let held = jobs.iter().filter(|job| job.elements().any(waits)).map(|job| {
            (job, job.spec.dependency.as_deref().and_then(Dependency::parse).unwrap_or_default())
        });
        let held = Vec::from_iter(held);
        let mut others = Others { targets: Vec::new(), namesakes: FxHashMap::default() };
        if held.iter().any(|(_, dependency)| dependency.terms.contains(&Term::Singleton)) {
            for job in Job::all_of(run.roster(&Bundles::Unfinished).await?.bundles) {
                for it in job.elements() {
                    let first = Namesakes { lowest: it.task.id, free: None };
                    let all = others.namesakes.entry(job.spec.name.clone()).or_insert(first);
                    all.free = all.free.or((!it.is_held()).then_some(it.task.id));
                }
            }
        }
        let targets = held.iter().flat_map(|(job, dependency)| {
            dependency.jobs().map(|target| TaskId(target.id.saturating_sub(job.spec.id_offset)))
        });
        let mut targets = Vec::from_iter(targets);
        targets.sort_unstable();
        targets.dedup();
        if !targets.is_empty() {
            others.targets = Job::all_of(run.roster(&Bundles::Around(targets)).await?.bundles);
        }
        let waits = held.iter().flat_map(|(job, dependency)| others.judge(job, dependency));
        Ok(Prospects(waits.collect()))
    }

    pub(in crate::slurm) fn of_element(&self, element: Element) -> &Wait {
        self.0.get(&element.task.id).unwrap_or(&Wait::Nothing)
    }
}

impl Others {
    fn judge(&self, job: &Job, dependency: &Dependency) -> Vec<(TaskId, Wait)> {
        let unfinished = job.elements().filter(|it| !it.state().has_ended());
        let free = unfinished.clone().filter(|it| !it.is_held()).count();
        let most = job.array.as_ref().and_then(|array| array.most);
        let mut room = most.map_or(usize::MAX, |most| (most as usize).saturating_sub(free));
        // What all elements share is worked out once.
        let shared = Vec::from_iter(dependency.terms.iter().map(|term| match term {
            Term::After(kind, target) => after(*kind, &Job::named(&self.targets, target)),
            Term::Singleton => Verdict::Open,
        }));
        let now = now();
        let wait = |element: Element| {
            let verdicts = dependency.terms.iter().zip(&shared).map(|(term, shared)| match term {
                Term::Singleton => self.singleton(element),
                Term::After(Kind::Corresponding, target) => (self.corresponding(element, target))
                    .map_or_else(|| shared.clone(), |other| after(Kind::Ok, &[other])),
                Term::After(..) => shared.clone(),
            });
            let decisive = |a, b| if (a < b) == dependency.is_either { a } else { b };
            let wait = match verdicts.reduce(decisive).filter(|_| element.has(TERMS)) {
                Some(Verdict::Never(why)) => Wait::Never(why),
                _ if element.has(USER_HOLD) => Wait::User,
                Some(Verdict::Open) => Wait::Dependency(None),
                Some(Verdict::MetAt(moment)) if moment > now => Wait::Dependency(Some(moment)),
                _ if let Some(begin) = job.spec.begin.filter(|&it| it > now) => Wait::Begin(begin),
                _ if room == 0 => Wait::ArrayLimit,
                _ => {
                    room -= 1;
                    Wait::Nothing
                }
            };
            (element.task.id, wait)
        };
        unfinished.filter(|it| it.is_held()).map(wait).collect()
    }

    fn corresponding(&self, element: Element, target: &JobRef) -> Option<Element<'_>> {
        Job::with_id(&self.targets, target.id)?.at_index(element.index()?)
    }

    fn singleton(&self, element: Element) -> Verdict {
        let id = element.task.id;
        match self.namesakes.get(&element.job.spec.name) {
            Some(all) if all.lowest < id || all.free.is_some_and(|it| it != id) => Verdict::Open,
            _ => Verdict::Met,
        }
    }
}

fn after(kind: Kind, targets: &[Element]) -> Verdict {
    let have_ended = targets.iter().all(|it| it.state().has_ended());
    let bad = targets.iter().find(|it| it.state().has_ended() && it.state() != State::Completed);
    match (kind, bad, targets.first()) {
        (_, _, None) => Verdict::Never("a job of its dependency is unknown".to_owned()),
        (Kind::Start { minutes }, ..) => {
            let start = |it: &Element| {
                it.task.started.or(it.state().has_ended().then_some(it.job.spec.submitted))
            };
            match targets.iter().map(start).try_fold(0.0, |last: f64, it| Some(last.max(it?))) {
                // The node's clock may be ahead of ours.
                Some(_) if minutes == 0 => Verdict::Met,
                Some(last) => Verdict::MetAt(last + 60.0 * f64::from(minutes)),
                None => Verdict::Open,
            }
        }
        (Kind::Ok | Kind::Corresponding, Some(bad), _) => Verdict::Never(format!(
            "held back by job {}, which is {}",
            bad.name(),
            bad.state().name()
        )),
        _ if !have_ended => Verdict::Open,
        (Kind::NotOk, None, Some(first)) => {
            Verdict::Never(format!("it was to run only if job {} failed", first.job.id))
        }
        _ => Verdict::Met,
    }
}
