//! The ways in which a PBS job asks for its nodes.

use coaster_engine::problem::Problem;
use coaster_engine::site::Site;
use coaster_engine::units::Bytes;

use super::Pbs;
use crate::scheduler::common::Request;

/// The values of a site's `request`.
pub(super) const STYLES: [&str; 6] = ["ppn", "select", "size", "mpp", "cores-as-nodes", "nodes"];

impl Pbs {
    pub(super) fn usual_style(self) -> &'static str {
        if self == Pbs::Pro { "select" } else { "ppn" }
    }

    pub(super) fn style(self, site: &Site) -> &str {
        site.request.as_deref().unwrap_or(self.usual_style())
    }

    pub(super) fn request_problems(self, site: &Site) -> Vec<Problem> {
        let (style, mut problems) = (self.style(site), Vec::new());
        if site.gpus_per_node > Some(0) && !matches!(style, "ppn" | "select" | "nodes") {
            let problem = Problem::new("this `request` has no way to ask for gpus_per_node");
            problems.push(problem.remedy("use request = \"ppn\" or \"select\""));
        }
        if self == Pbs::Pro && site.exclusive && !matches!(style, "select" | "nodes") {
            let problem = Problem::new("PBS Pro takes `exclusive` only with request = \"select\"");
            problems.push(problem.remedy("remove `request`"));
        }
        problems
    }

    pub(super) fn resources(self, request: &Request) -> Vec<String> {
        let &Request { site, order, cores, .. } = request;
        let (nodes, total) = (order.nodes, u64::from(order.nodes) * u64::from(cores));
        let memory = request.memory().map(Bytes::mebibytes);
        let gpus = site.gpus_per_node.filter(|&gpus| gpus > 0);
        let suffix = |name: &str, value: Option<String>| {
            value.map(|value| format!(":{name}={value}")).unwrap_or_default()
        };
        let with_gpus = suffix("gpus", gpus.map(|gpus| gpus.to_string()));
        let mut resources = match self.style(site) {
            "select" => {
                let memory = suffix("mem", memory.map(|memory| format!("{memory}mb")));
                let gpus = suffix("ngpus", gpus.map(|gpus| gpus.to_string()));
                // With a rank for each core, the node file shows how many were granted.
                let select = format!("select={nodes}:ncpus={cores}:mpiprocs={cores}{memory}{gpus}");
                let place = match (site.exclusive && self == Pbs::Pro, nodes > 1) {
                    (true, _) => Some("place=scatter:exclhost".to_owned()),
                    (false, is_several) => is_several.then(|| "place=scatter".to_owned()),
                };
                return [select].into_iter().chain(place).collect();
            }
            "nodes" => vec![format!("nodes={nodes}{with_gpus}")],
            "cores-as-nodes" => vec![format!("nodes={total}")],
            "size" => vec![format!("size={total}")],
            "mpp" => vec![format!("mppwidth={total}"), format!("mppnppn={cores}")],
            _ => vec![format!("nodes={nodes}:ppn={cores}{with_gpus}")],
        };
        resources.extend(memory.map(|memory| format!("mem={}mb", memory * u64::from(nodes))));
        resources
    }
}
