//! Tasks that say where and when they ran. They need nothing on a node but bash and `sleep`.

use std::time::Duration;

use coaster_engine::site::Site;
use serde_json::{Value, json};

pub(super) const NOW: &str = "${EPOCHREALTIME:-$(date +%s.%N)}";

/// The site's `setup`, between lines that tell the probes of their job, and that it all ran.
/// `first` is further shell text, which ends in a line break.
pub(crate) fn around_setup(site: &Site, first: &str) -> Vec<String> {
    // The node script's first option is the pilot's number. If it fails, its log names the node.
    let before = format!(
        r#"export PROBE_BEGAN={NOW} PROBE_PILOT=${{coaster_options[1]}} PROBE_SITE={}
export PROBE_NODE=${{LRM_MOCK_NODE:-$(</proc/sys/kernel/hostname)}} PROBE_OWNER=$BASHPID-$PROBE_BEGAN
export PROBE_MEBIBYTES=${{SLURM_MEM_PER_NODE:-$((SLURM_MEM_PER_CPU * SLURM_CPUS_ON_NODE))}}
unset COASTER_LOG; echo "on the node $PROBE_NODE:" >&2
{first}"#,
        site.name
    );
    let mut lines = [&site.setup[..], &["export PROBE_SETUP=ran".to_owned()]].concat();
    // So the site's lines keep their numbers.
    lines[0].insert_str(0, &before);
    lines
}

pub(crate) fn task(time: Duration) -> Value {
    around(&format!("sleep {}", time.as_secs_f64()))
}

/// A probe that lasts as long as `command` does.
pub(crate) fn around(command: &str) -> Value {
    let fields = "$COASTER_TASK_ID $PROBE_SITE $PROBE_NODE $PROBE_PILOT $COASTER_ATTEMPT $PROBE_BEGAN $start";
    json!({ "command": format!("start={NOW}; {command}; echo probe {fields} {NOW}") })
}

#[derive(Clone, Debug)]
pub(crate) struct Probe {
    pub(crate) task: u64,
    pub(crate) site: String,
    pub(crate) node: String,
    pub(crate) pilot: u32,
    pub(crate) attempt: u32,
    /// When its job's script began on the node.
    pub(crate) job_began: f64,
    pub(crate) start: f64,
    pub(crate) end: f64,
    /// How far the node's clock is ahead of ours, at least.
    pub(crate) lead: f64,
}

/// The probes among what a run printed. Times from a node whose clock is wrong are put right.
pub(crate) fn read(heard: &[(f64, String)]) -> Vec<Probe> {
    let parse = |(arrival, line): &(f64, String)| {
        let ["probe", task, site, node, pilot, attempt, began, start, end] =
            line.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let [job_began, start, end] =
            [began, start, end].map(|time| time.replace(',', ".").parse::<f64>().ok());
        Some(Probe {
            task: task.parse().ok()?,
            site: site.into(),
            node: node.into(),
            pilot: pilot.parse().ok()?,
            attempt: attempt.parse().ok()?,
            job_began: job_began?,
            start: start?,
            end: end?,
            lead: end? - arrival,
        })
    };
    let mut probes: Vec<Probe> = heard.iter().filter_map(parse).collect();
    probes.sort_by(|a, b| {
        (&a.node, b.lead).partial_cmp(&(&b.node, a.lead)).unwrap_or(std::cmp::Ordering::Equal)
    });
    for of_node in probes.chunk_by_mut(|a, b| a.node == b.node) {
        // A result takes a moment to arrive, which looks like a small lag.
        let lead = Some(of_node[0].lead).filter(|lead| !(-3.0..0.1).contains(lead)).unwrap_or(0.0);
        for probe in of_node {
            probe.job_began -= lead;
            probe.start -= lead;
            probe.end -= lead;
            probe.lead = lead;
        }
    }
    probes
}

/// The most of these probes that ran at once.
pub(crate) fn peak<'a>(probes: impl IntoIterator<Item = &'a Probe>) -> u32 {
    levels(probes).map(|(_, level)| level).max().unwrap_or(0)
}

/// How many ran, after each start and each end.
pub(crate) fn levels<'a>(
    probes: impl IntoIterator<Item = &'a Probe>,
) -> impl Iterator<Item = (f64, u32)> {
    let mut edges: Vec<(f64, i32)> =
        probes.into_iter().flat_map(|probe| [(probe.start, 1), (probe.end, -1)]).collect();
    edges.sort_by(|a, b| a.0.total_cmp(&b.0));
    edges.into_iter().scan(0u32, |level, (time, change)| {
        *level = level.saturating_add_signed(change);
        Some((time, *level))
    })
}
