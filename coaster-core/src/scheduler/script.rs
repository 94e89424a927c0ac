//! A pilot's two scripts. The job script is submitted, and starts the node script once on each
//! node; that runs the site's `setup` and becomes the worker.

use std::fmt::Write;
use std::time::Duration;

use super::{Request, Scheduler};
use crate::site::{SchedulerKind, Site};
use crate::text::{quote, quote_all};

/// The last line of a pilot's log. PBS would deliver a job's own output too late to help.
const EXIT_MARKER: &str = "coaster: pilot exited with code ";

/// Where things are, as the site's nodes see them.
#[derive(Clone, Debug)]
pub struct Paths {
    /// Starts a worker.
    pub worker: Vec<String>,
    pub access: String,
    pub pilots: String,
    /// The submitter's `PATH` and its like, which `setup` should add to rather than replace.
    pub search_paths: Vec<(String, String)>,
}

impl Paths {
    pub fn node_script(&self, site: &Site) -> String {
        format!("{}/{}.node.sh", self.pilots, site.name)
    }
}

pub fn job_script(scheduler: &dyn Scheduler, request: &Request, paths: &Paths) -> String {
    let Request { site, order, walltime, .. } = request;
    let dialect = scheduler.dialect();
    let mut script = "#!/bin/bash\n".to_owned();
    for directive in with_site_changes(scheduler.directives(request), site, dialect.marker) {
        let _ = writeln!(script, "{} {directive}", dialect.marker);
    }
    let pilot = match order.count {
        1 => order.first.to_string(),
        _ => format!("$(({} + {}))", order.first.0 - 1, dialect.index_variable),
    };
    // Workers stop this long before the scheduler would, since not every one gives notice.
    let margin = (*walltime / 6).min(Duration::from_secs(30));
    let node = format!("/bin/bash {} \"$pilot\" \"$deadline\"", quote(paths.node_script(site)));
    let launch = match order.nodes {
        1 => node,
        n => format!(
            "srun --nodes={n} --ntasks={n} --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=0 --wait=0 {node}"
        ),
    };
    let _ = write!(
        script,
        "pilot={pilot}\n\
         exec >>{logs}/\"$pilot\".log 2>&1\n\
         deadline=$(($(date +%s) + {usable}))\n\
         trap : TERM USR1 USR2\n\
         {launch}\n\
         echo \"{EXIT_MARKER}$?\"\n",
        logs = quote(&paths.pilots),
        usable = (*walltime - margin).as_secs(),
    );
    script
}

/// Our directives, less those that the site drops or replaces, and then its own.
fn with_site_changes(mut ours: Vec<String>, site: &Site, marker: &str) -> Vec<String> {
    let bare = |line: &String| line.trim().trim_start_matches(marker).trim().to_owned();
    let added: Vec<String> = site.directives.iter().map(bare).collect();
    let dropped: Vec<String> = site.skip_directives.iter().map(bare).collect();
    ours.retain(|line| {
        !added.iter().chain(&dropped).any(|other| option_name(other) == option_name(line))
    });
    ours.into_iter().chain(added).collect()
}

/// `time` for `--time=5`, and `walltime` for `-l walltime=5`.
fn option_name(directive: &str) -> &str {
    let option =
        ["-l ", "-W "].iter().find_map(|flag| directive.strip_prefix(flag)).unwrap_or(directive);
    option.trim().trim_start_matches('-').split(['=', ' ']).next().unwrap_or_default()
}

/// Takes the pilot's id and its deadline, and then the node's name and cores where the node
/// cannot read them for itself.
pub fn node_script(site: &Site, paths: &Paths) -> String {
    let (node, cores) = match site.scheduler {
        SchedulerKind::Slurm => ("${3:-$SLURMD_NODENAME}", "${4:-$SLURM_CPUS_ON_NODE}"),
        SchedulerKind::Local => ("$3", "$4"),
    };
    let cores = if site.exclusive { "" } else { cores };
    let mut script = format!(
        "#!/bin/bash\ncoaster_pilot=$1 coaster_deadline=$2 coaster_node={node} coaster_cores={cores}\nset --\n"
    );
    if site.is_batch() {
        script += "# These were meant for the scheduler's commands, or for the job as a whole.\n\
                   unset LC_ALL OMP_NUM_THREADS\n";
        if site.setup.iter().any(|line| line.contains("module ")) {
            script += "type module >/dev/null 2>&1 || . /etc/profile\n";
        }
        for (name, value) in &paths.search_paths {
            let value = quote(value);
            let _ = writeln!(
                script,
                "[[ ${name} == *{value}* ]] || export {name}={value}${{{name}:+:${name}}}"
            );
        }
    }
    for (number, line) in (1..).zip(&site.setup).filter(|(_, line)| !line.trim().is_empty()) {
        let _ = writeln!(
            script,
            "{line}\n[ $? = 0 ] || {{ echo 'coaster: line {number} of `setup` failed' >&2; exit 1; }}"
        );
    }
    let _ = write!(
        script,
        "exec {worker} --access {access} --orphan-timeout {orphan}{detach} \\\n",
        worker = quote_all(&paths.worker),
        access = quote(&paths.access),
        orphan = site.orphan_timeout.0.as_secs(),
        detach = if site.is_batch() { "" } else { " --detach" },
    );
    let options = ["pilot", "deadline", "node", "cores"]
        .map(|name| format!("    ${{coaster_{name}:+--{name} \"$coaster_{name}\"}}"));
    script + &options.join(" \\\n") + "\n"
}

/// The exit code that a pilot's log ends with, if it has ended, and the lines before it.
pub fn parse_log(log: &str) -> (Option<i32>, String) {
    let (said, code) = match log.rsplit_once(EXIT_MARKER) {
        Some((said, rest)) => (said, rest.lines().next().and_then(|code| code.parse().ok())),
        None => (log, None),
    };
    let lines: Vec<&str> = said.lines().collect();
    (code, lines[lines.len().saturating_sub(12)..].join("\n"))
}
