//! What PBS allows a job: by its server, its queue, and the queues that this one routes to.

use coaster_engine::site::{Bounds, Facts, Limits, Memory, Site, lower};
use coaster_engine::units::{Bytes, clock_time};

use super::listing::{Attributes, blocks};
use crate::scheduler::common::{Asking, Directives, Queue, Replies, node_facts};

/// Routes may run in a circle.
const LONGEST_ROUTE: usize = 4;

pub(super) fn list(site: &Site, replies: &Replies) -> Asking<Vec<Queue>> {
    let server = blocks(replies.stdout(&["qstat", "-Bf"])?).pop().unwrap_or_default().1;
    let described = blocks(replies.stdout(&["qstat", "-Qf"])?);
    let (nodes, project) =
        (nodes(replies)?, Directives::of(site).value("project", "P").unwrap_or_default());
    let user = [replies.user()?, replies.optional(&["id", "-gn"])?.trim(), &project];
    let (mut queues, mut routes) = (Vec::new(), Vec::new());
    for (heading, queue) in &described {
        let Some(name) = heading.strip_prefix("Queue:").map(str::trim) else { continue };
        let own = nodes_of(name, &nodes).filter_map(|node| Some((1, cores(node)?, memory(node))));
        let facts = node_facts(own);
        let size = |key| Some(queue.get(key).or(server.get(key))?.parse::<Bytes>().ok()?.0);
        let default = size("default_chunk.mem").or(size("resources_default.mem"));
        let is_on = |key| queue.get(key).is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let limits = limits(queue, &server, user);
        if let Some(destinations) = queue.get("route_destinations") {
            routes.push((queues.len(), limits, destinations));
        }
        queues.push(Queue {
            name: name.to_owned(),
            is_default: server.get("default_queue").is_some_and(|default| default == name),
            is_open: is_on("enabled") && is_on("started"),
            facts: Facts {
                default_memory: default.map(Memory::PerNode),
                limits: facts.limits.and(limits),
                ..facts
            },
            ..Queue::default()
        });
    }
    // A routing queue is as good as the best place to which it sends jobs.
    for &(place, own, destinations) in routes.iter().cycle().take(LONGEST_ROUTE * routes.len()) {
        let names = destinations.split(',').filter_map(|name| name.trim().split('@').next());
        let mut reached: Vec<Queue> = names
            .filter_map(|name| queues.iter().find(|queue| queue.name == name).cloned())
            .collect();
        reached.iter_mut().for_each(|queue| queue.facts.limits = queue.facts.limits.and(own));
        if let Some(best) = Queue::best(reached.iter(), site) {
            queues[place].facts = best.facts.clone();
        }
    }
    Ok(queues)
}

/// The names of a user, their group and their project.
type User<'a> = [&'a str; 3];

fn limits(queue: &Attributes, server: &Attributes, user: User) -> Limits {
    let get = |key: String| queue.get(&key).or(server.get(&key));
    // What a user may have at once is also the most for one job.
    let at_once = |resource: &str| {
        let keys = ["max_run_res", "max_queued_res", "queued_jobs_threshold_res", "max_user_res"];
        let values = keys.iter().flat_map(|key| {
            [queue, server].map(|attributes| attributes.get(&format!("{key}.{resource}")))
        });
        values.flatten().flat_map(|value| for_user(value, user)).collect::<Vec<_>>()
    };
    let count = |resources: &[&str]| {
        let numbers = |key: &str| {
            let values = resources.iter().filter_map(|resource| get(format!("{key}.{resource}")));
            values.filter_map(|value| value.parse::<u32>().ok()).collect::<Vec<_>>()
        };
        let shared = at_once(resources[0]).into_iter().filter_map(|value| value.parse().ok());
        Bounds {
            least: numbers("resources_min").into_iter().max(),
            most: shared.chain(numbers("resources_max")).filter(|&most| most > 0).min(),
        }
    };
    let time = |key: &str| clock_time(get(format!("{key}.walltime"))?);
    let bytes = |size: &str| size.parse().ok().map(|Bytes(bytes)| bytes);
    let most_memory = get("resources_max.mem".to_owned()).and_then(|size| bytes(size));
    Limits {
        time: Bounds { least: time("resources_min"), most: time("resources_max") },
        nodes: count(&["nodect"]),
        cores: count(&["ncpus", "procct"]),
        memory_per_node: at_once("mem").into_iter().map(bytes).fold(most_memory, lower),
        ..Limits::default()
    }
}

/// The parts of a limit such as `[u:PBS_GENERIC=4],[u:bob=8],[o:PBS_ALL=64]` that bind the user.
fn for_user<'a>(limit: &'a str, user: User) -> Vec<&'a str> {
    let of = |whom: &str| Some(limit.split_once(&format!("[{whom}="))?.1.split_once(']')?.0);
    let own = ["u", "g", "p"].into_iter().zip(user).filter_map(|(kind, name)| {
        of(&format!("{kind}:{name}")).or(of(&format!("{kind}:PBS_GENERIC")))
    });
    own.chain(of("o:PBS_ALL")).chain((!limit.contains('[')).then_some(limit)).collect()
}

/// Some sites keep their nodes from users.
fn nodes(replies: &Replies) -> Asking<Vec<Attributes>> {
    let nodes = blocks(&replies.to(&["pbsnodes", "-a"])?.stdout);
    Ok(nodes.into_iter().map(|(_, node)| node).collect())
}

/// A queue that has nodes of its own uses no others.
fn nodes_of<'a>(queue: &str, nodes: &'a [Attributes]) -> impl Iterator<Item = &'a Attributes> {
    let own = nodes.iter().find_map(|node| node.get("queue").filter(|tied| *tied == queue));
    nodes.iter().filter(move |node| node.get("queue") == own)
}

fn cores(node: &Attributes) -> Option<u32> {
    node.get("resources_available.ncpus").or(node.get("np"))?.parse().ok()
}

fn memory(node: &Attributes) -> Option<u64> {
    let torques = || node.get("status")?.split(',').find_map(|pair| pair.strip_prefix("physmem="));
    let size = node.get("resources_available.mem").map(String::as_str).or_else(torques)?;
    size.parse().ok().map(|Bytes(bytes)| bytes)
}

pub(super) fn free_cores(site: &Site, replies: &Replies) -> Asking<Option<u32>> {
    let nodes = nodes(replies)?;
    // Torque lists the cores of each job, as in `0-2,5/12.head`.
    let range = |range: &str| {
        let range = range.split('/').next()?.trim();
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        (last.parse::<u32>().ok()? + 1).checked_sub(first.parse().ok()?)
    };
    let used = |node: &Attributes| match node.get("resources_assigned.ncpus") {
        Some(count) => count.parse().ok(),
        None => node.get("jobs").map_or(Some(0), |jobs| jobs.split(',').map(range).sum()),
    };
    let open = nodes_of(site.queue.as_deref().unwrap_or_default(), &nodes)
        .filter(|node| node.get("state").is_some_and(|state| state == "free"));
    Ok(open.filter_map(|node| cores(node)?.checked_sub(used(node)?)).max())
}
