//! What the queues and the policy allow a request.

use std::collections::BTreeSet;

use super::{Chunk, Model, NodeSpec, Obstacle, Refusal, Request, Shape, State};

impl Model {
    /// How many nodes the shape takes on an idle cluster, if it fits.
    pub fn width(&self, shape: &Shape) -> Option<u32> {
        let plan = self.pool.plan_when_idle(shape, usize::MAX)?;
        Some(plan.iter().map(|share| share.0).collect::<BTreeSet<_>>().len() as u32)
    }

    /// Whether the shape fits on so many idle nodes.
    pub(crate) fn fits_on(&self, shape: &Shape, nodes: usize) -> bool {
        self.pool.plan_when_idle(shape, nodes).is_some()
    }

    /// What would keep the request from ever starting. `submit` lets such a job pend; a scheduler
    /// that refuses it asks here first.
    pub fn obstacle(&self, request: &Request) -> Option<Obstacle> {
        let queue = self.queue(&request.queue)?;
        let Some(width) = self.width(&request.shape) else {
            let lacks = |enough: fn(&NodeSpec, &Chunk) -> bool| {
                let fits = |chunk| self.nodes().iter().any(|node| enough(&node.spec, chunk));
                !request.shape.chunks().iter().all(fits)
            };
            return Some(if lacks(|node, chunk| node.cores >= chunk.cores) {
                Obstacle::NodeCores
            } else if lacks(|node, chunk| node.memory_mb >= chunk.memory_mb) {
                Obstacle::NodeMemory
            } else if lacks(|node, chunk| node.gpus >= chunk.gpus) {
                Obstacle::NodeGpus
            } else {
                Obstacle::ClusterSize
            });
        };
        if request.walltime.zip(queue.max_time).is_some_and(|(asked, most)| asked > most) {
            Some(Obstacle::QueueTime)
        } else if queue.max_nodes.is_some_and(|most| width > most) || Some(width) < queue.min_nodes
        {
            Some(Obstacle::QueueNodes)
        } else if queue.max_cores.is_some_and(|most| request.shape.cores() > most.into()) {
            Some(Obstacle::QueueCores)
        } else {
            queue.stopped.then_some(Obstacle::QueueStopped)
        }
    }

    /// Moves the request to the first of its queues that can run it, if there is one.
    pub(crate) fn choose_queue(&self, request: &mut Request) {
        let suits = |name: &String| {
            let moved = Request { queue: name.clone(), ..request.clone() };
            self.queue(name).is_some_and(|queue| !queue.closed) && self.obstacle(&moved).is_none()
        };
        if let Some(at) = request.alternatives.iter().position(suits)
            && !suits(&request.queue)
        {
            std::mem::swap(&mut request.queue, &mut request.alternatives[at]);
        }
    }

    /// The cores that the request takes from others.
    pub(crate) fn cost(&self, request: &Request) -> u64 {
        match request.exclusive {
            true => {
                u64::from(self.width(&request.shape).unwrap_or(1))
                    * u64::from(self.nodes()[0].spec.cores)
            }
            false => request.shape.cores(),
        }
    }

    /// Whether the request would take the running jobs past a limit on their cores.
    pub(crate) fn exceeds_running_cores(&self, request: &Request) -> bool {
        let exceeds = |most: Option<u32>, queue: Option<&str>| {
            let Some(most) = most else { return false };
            let placed = self.placed.keys().flat_map(|&number| self.elements(number));
            let running = placed
                .filter(|job| !job.is_done() && job.state != State::Pending)
                .filter(|job| queue.is_none_or(|name| job.request.queue == name));
            let used: u64 = running.map(|job| self.cost(&job.request)).sum();
            used + self.cost(request) > most.into()
        };
        let in_queue = self.queue(&request.queue).and_then(|queue| queue.max_running_cores);
        exceeds(self.policy.max_running_cores, None) || exceeds(in_queue, Some(&request.queue))
    }

    /// Whether the request has room at this moment.
    pub(crate) fn has_room(&self, request: &Request) -> bool {
        self.pool.plan(request).is_some()
    }

    /// Whether `submit` would take the request.
    pub(crate) fn admit(&self, request: &Request) -> Result<(), Refusal> {
        let policy = &self.policy;
        let queue = self.queue(&request.queue).ok_or(Refusal::UnknownQueue)?;
        if queue.closed {
            return Err(Refusal::QueueClosed);
        }
        let elements = request.array.as_ref().map(|array| array.indices.len());
        if let Some((elements, most)) = elements.zip(policy.max_array)
            && elements > most as usize
        {
            return Err(Refusal::ArrayLimit(most));
        }
        if (policy.min_nodes.is_some() || policy.node_multiple.is_some())
            && let Some(width) = self.width(&request.shape)
            && (width < policy.min_nodes.unwrap_or(1)
                || !width.is_multiple_of(policy.node_multiple.unwrap_or(1)))
        {
            return Err(Refusal::NodeCount);
        }
        let exceeds = |most: u32, queue: Option<&str>| {
            let live = self.jobs().filter(|job| !job.is_done());
            let live = live.filter(|job| queue.is_none_or(|name| job.request.queue == name));
            let count = match policy.array_counts_once {
                true => live.map(|job| job.id.number).collect::<BTreeSet<_>>().len() + 1,
                false => live.count() + elements.unwrap_or(1),
            };
            count > most as usize
        };
        if let Some(most) = queue.max_jobs.filter(|&most| exceeds(most, Some(&queue.name))) {
            return Err(Refusal::QueueJobLimit(most));
        }
        match policy.max_jobs.filter(|&most| exceeds(most, None)) {
            Some(most) => Err(Refusal::UserJobLimit(most)),
            None => Ok(()),
        }
    }
}
