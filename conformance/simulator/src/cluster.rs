//! A site's scheduler: the mocks' model, with calls that take time and sometimes fail.

use std::collections::BTreeMap;
use std::time::Duration;

use coaster_engine::problem::Problem;
use coaster_engine::{
    Event, JobRef, JobState, Listing, Order, Refusal, RefusalKind, SiteId, Trace,
};
use coaster_protocol::PilotId;
use lrm_mocks::model::{
    self, Array, Chunk, End, Exit, JobId, Model, Obstacle, Request, Shape, State,
};

use crate::agenda::{Happening, START};
use crate::worker::Step;
use crate::{Place, World};

const REPAIR_TIME: Duration = Duration::from_mins(2);

pub(crate) enum Call {
    Submit(Order),
    Poll,
    Inspect(Vec<PilotId>),
    Cancel(Vec<JobRef>),
    /// The job's time in the queue is over.
    Release(JobId),
    /// Its caller has died.
    Unheard(Box<Call>),
    LoseNode,
    RestoreNode(usize),
}

pub(crate) struct Cluster {
    pub(crate) model: Model,
    /// For a remote site.
    pub(crate) link_down_since: Option<Duration>,
    orders: BTreeMap<u64, Order>,
    /// The workers of each job that runs.
    crews: BTreeMap<JobId, Vec<usize>>,
    exit_codes: BTreeMap<PilotId, i32>,
}

impl Cluster {
    pub(crate) fn new(place: &Place) -> Cluster {
        let mut model = place.profile.model();
        model.advance(START);
        Cluster {
            model,
            link_down_since: None,
            orders: BTreeMap::new(),
            crews: BTreeMap::new(),
            exit_codes: BTreeMap::new(),
        }
    }

    fn pilot(&self, job: JobId) -> PilotId {
        PilotId(self.orders[&job.number].first.0 + job.index.unwrap_or(1) - 1)
    }

    fn listings(&self) -> Vec<Listing> {
        let jobs = self.model.jobs().filter(|job| !job.is_done()).map(|job| Listing {
            id: JobRef { job: job.id.number.to_string(), element: job.id.index },
            name: self.orders[&job.id.number].name.clone(),
            state: match (job.state, &job.blocked) {
                (State::Pending, None | Some(Obstacle::Held)) => JobState::Waiting(String::new()),
                (State::Pending, Some(obstacle)) => {
                    JobState::Stuck(Problem::new(format!("{obstacle:?}")))
                }
                (State::Ending(_), _) => JobState::Ending,
                _ => JobState::Running,
            },
        });
        jobs.collect()
    }
}

fn refusal(kind: RefusalKind, words: impl std::fmt::Debug) -> Refusal {
    Refusal { kind, problem: Problem::new(format!("{words:?}")) }
}

impl World<'_> {
    pub(crate) fn call(&mut self, SiteId(site): SiteId, call: Call) {
        let delays = &self.scenario.places[site].profile.delays;
        let delay = match call {
            Call::Submit(_) => delays.submit.0,
            Call::Inspect(_) => Duration::ZERO,
            _ => delays.status.0,
        };
        self.agenda.after(delay / 2, Happening::Cluster(site, call));
    }

    /// A call takes effect half-way through its time.
    pub(crate) fn cluster_step(&mut self, site: usize, call: Call, is_heard: bool) {
        let (place, id) = (&self.scenario.places[site], SiteId(site));
        let is_cut_off = self.clusters[site].link_down_since.is_some();
        let is_down = is_cut_off || place.is_down_at(self.agenda.now);
        let (cluster, mut delay) = (&mut self.clusters[site], place.profile.delays.status.0);
        let answer = match call {
            Call::Submit(order) => {
                delay = place.profile.delays.submit.0;
                Event::Submitted(
                    order.first,
                    if is_down {
                        Err(refusal(RefusalKind::Outage, "down"))
                    } else {
                        self.submit(site, order)
                    },
                )
            }
            Call::Poll => Event::Polled(
                id,
                if is_down { Err("down".to_owned()) } else { Ok(cluster.listings()) },
            ),
            Call::Inspect(pilots) => {
                let trace = |pilot| Trace {
                    pilot,
                    exit_code: cluster.exit_codes.get(&pilot).copied(),
                    ran: None,
                    log: String::new(),
                };
                return self.agenda.after(
                    Duration::from_millis(1),
                    Happening::Engine(Event::Inspected(
                        id,
                        pilots.into_iter().filter(|_| !is_cut_off).map(trace).collect(),
                    )),
                );
            }
            Call::Cancel(jobs) => {
                for JobRef { job, element } in jobs.into_iter().filter(|_| !is_down) {
                    let meant = cluster.model.elements(job.parse().unwrap_or(0)).map(|job| job.id);
                    let meant: Vec<JobId> =
                        meant.filter(|id| element.is_none() || id.index == element).collect();
                    meant.into_iter().for_each(|id| cluster.model.cancel(id));
                }
                Event::CancelReturned(id, !is_down)
            }
            Call::Release(job) => {
                let is_held = cluster.model.job(job).is_some_and(|job| job.state == State::Pending);
                return if is_held {
                    cluster.model.requeue(job, None)
                };
            }
            Call::LoseNode => {
                let node = self.random.usize(..cluster.model.nodes().len());
                let on_node = cluster
                    .crews
                    .values()
                    .flatten()
                    .copied()
                    .filter(|&index| self.workers[index].node == node);
                on_node
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|index| self.worker_step(index, Step::Vanish));
                self.clusters[site].model.lose_node(node);
                return self
                    .agenda
                    .after(REPAIR_TIME, Happening::Cluster(site, Call::RestoreNode(node)));
            }
            Call::Unheard(call) => return self.cluster_step(site, *call, false),
            Call::RestoreNode(node) => return cluster.model.restore_node(node),
        };
        if is_heard {
            self.agenda.after(delay / 2, Happening::Engine(answer));
        }
    }

    fn submit(&mut self, site: usize, order: Order) -> Result<String, Refusal> {
        let place = &self.scenario.places[site];
        let capacity = place.capacity().ok().filter(|_| !place.defects.refuses_all);
        let capacity =
            capacity.ok_or(refusal(RefusalKind::Permanent, "the project has expired"))?;
        let (usual, asked) =
            (capacity.cores.unwrap_or(1), order.cores.or(capacity.cores).unwrap_or(1));
        let cores = asked.saturating_sub(place.defects.short_grant).max(1);
        let memory = capacity.default_memory.unwrap_or(capacity.node.memory);
        let memory = order.memory.unwrap_or(memory * u64::from(asked) / u64::from(usual));
        let chunk = Chunk {
            count: order.nodes,
            cores,
            memory_mb: memory.min(place.defects.memory_cap.unwrap_or(u64::MAX)) >> 20,
            gpus: capacity.node.gpus,
        };
        let is_delayed = !place.queue_jitter.is_zero();
        let request = Request {
            walltime: order.walltime,
            array: (order.count > 1)
                .then(|| Array { indices: (1..=order.count).collect(), limit: None }),
            blocked: is_delayed.then_some(Obstacle::Held),
            ..Request::new(
                &place.profile.queues[0].name,
                Shape::Chunks { chunks: vec![chunk], scatter: true },
            )
        };
        let cluster = &mut self.clusters[site];
        let number = cluster.model.submit(request).map_err(|why| match why {
            model::Refusal::UserJobLimit(_) | model::Refusal::QueueJobLimit(_) => {
                refusal(RefusalKind::Limit, why)
            }
            _ => refusal(RefusalKind::Permanent, why),
        })?;
        self.checker.order_is_accepted(site, &order, &cluster.model);
        cluster.orders.insert(number, order);
        let jobs: Vec<JobId> =
            cluster.model.elements(number).map(|job| job.id).filter(|_| is_delayed).collect();
        for job in jobs {
            let delay = self.up_to(place.queue_jitter) + place.profile.delays.queue_wait.0;
            self.agenda.after(delay, Happening::Cluster(site, Call::Release(job)));
        }
        if self.happens(place.defects.unclear_submission) {
            return Err(refusal(RefusalKind::Outage, "timed out"));
        }
        Ok(number.to_string())
    }

    pub(crate) fn run_scheduler(&mut self, site: usize) {
        self.clusters[site].model.advance(self.agenda.now);
        while let Some(event) = self.clusters[site].model.poll_event() {
            let (job, is_kill) = match event {
                model::Event::Start { job, shares } => {
                    self.start_job(site, job, &shares);
                    continue;
                }
                model::Event::Stop { job, why } => (
                    job,
                    why == End::NodeLost || self.scenario.places[site].defects.kills_unannounced,
                ),
                model::Event::Kill { job } | model::Event::Warn { job } => (job, true),
            };
            for index in self.clusters[site].crews.get(&job).cloned().unwrap_or_default() {
                self.worker_step(index, if is_kill { Step::Kill } else { Step::Term });
            }
            self.finish_if_deserted(site, job, is_kill);
        }
    }

    fn start_job(&mut self, site: usize, job: JobId, shares: &[model::Share]) {
        let cluster = &self.clusters[site];
        let (pilot, walltime) =
            (cluster.pilot(job), cluster.orders[&job.number].walltime.unwrap_or_default());
        self.checker.job_starts(site, shares);
        let starts = !self.happens(self.scenario.places[site].defects.bad_start);
        let crew = shares.iter().filter(|_| starts);
        let crew = crew
            .map(|share| self.start_worker((site, job, pilot), share, shares[0].node, walltime));
        let crew = crew.collect();
        self.clusters[site].crews.insert(job, crew);
        self.finish_if_deserted(site, job, false);
    }

    /// A script that is killed leaves no exit marker.
    pub(crate) fn finish_if_deserted(&mut self, site: usize, job: JobId, is_killed: bool) {
        let cluster = &mut self.clusters[site];
        if !cluster
            .crews
            .get(&job)
            .is_some_and(|crew| crew.iter().all(|&index| self.workers[index].is_gone))
        {
            return;
        }
        let code = cluster.crews.remove(&job).is_some_and(|crew| crew.is_empty()).into();
        let pilot = cluster.pilot(job);
        cluster.exit_codes.extend((!is_killed).then_some((pilot, code)));
        cluster.model.finish(job, Exit::Code(code));
        self.checker.job_ends(site, pilot, cluster.model.job(job).map_or(&[], |job| &job.shares));
    }
}
