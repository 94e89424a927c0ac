//! A pilot's two scripts. The job script is submitted, and starts the node script once on each
//! node; that runs the site's `setup` and becomes the worker.

use std::fmt::Write;
use std::time::Duration;

use super::launcher::launch;
use super::{Request, Scheduler};
use crate::site::{SchedulerKind, Site};
use crate::text::{quote, quote_all};

/// The last line of a pilot's log. PBS would deliver a job's own output too late to help.
const EXIT_MARKER: &str = "coaster: pilot exited with code ";

/// Where things are, as the site's nodes see them.
#[derive(Clone, Debug, Default)]
pub struct Paths {
    /// Starts a worker.
    pub worker: Vec<String>,
    /// Where `setup` runs.
    pub directory: String,
    pub access: String,
    pub pilots: String,
    /// The submitter's `PATH` and its like, which `setup` should add to rather than replace.
    pub search_paths: Vec<(String, String)>,
}

impl Paths {
    pub(crate) fn worker_command(&self, site: &Site) -> String {
        let (worker, access) = (quote_all(&self.worker), quote(&self.access));
        format!("{worker} --access {access} --orphan-timeout {}", site.orphan_timeout.0.as_secs())
    }

    pub(crate) fn node_script(&self, site: &Site) -> String {
        format!("{}/{}.node.sh", self.pilots, site.name)
    }
}

pub fn job_script(scheduler: &dyn Scheduler, request: &Request, paths: &Paths) -> String {
    let Request { site, order, walltime, .. } = request;
    let dialect = scheduler.dialect();
    let mut script = "#!/bin/bash\n".to_owned();
    for directive in with_site_changes(scheduler.directives(request), site, dialect.marker) {
        let _ = writeln!(script, "{}", format!("{} {directive}", dialect.marker).trim());
    }
    let pilot = match order.count {
        1 => order.first.to_string(),
        _ => format!("$(({} + {}))", order.first.0 - 1, dialect.index_variable),
    };
    // Workers stop this long before the scheduler would, since not every one gives notice.
    let margin = (*walltime / 6).min(Duration::from_secs(30));
    let deadline = format!("$((now + {}))", (*walltime - margin).as_secs());
    let launch = launch(site, site.scheduler, Some((order.nodes, request.cores)));
    script + &body(site, paths, &pilot, &deadline, &launch)
}

/// Starts workers in the job, of scheduler `kind`, that Coaster runs in. Takes the pilot's id.
pub(crate) fn here_script(site: &Site, kind: SchedulerKind, paths: &Paths) -> String {
    let deadline = "$((${SLURM_JOB_END_TIME:-0} - 30)); ((deadline > 0)) || deadline=0";
    "#!/bin/bash\n".to_owned() + &body(site, paths, "$1", deadline, &launch(site, kind, None))
}

fn body(site: &Site, paths: &Paths, pilot: &str, deadline: &str, launch: &str) -> String {
    format!(
        "# If the user exported one of these names, tasks must not get our value.\n\
         unset pilot now deadline node_script cores hosts host slots counts count times run total i started failed pid code\n\
         pilot={pilot}\n\
         exec >>{logs}/\"$pilot\".log 2>&1\n\
         trap 'echo \"{EXIT_MARKER}$?\"' EXIT\n\
         trap : TERM USR1 USR2\n\
         printf -v now '%(%s)T' -1\n\
         deadline={deadline}\n\
         node_script={node_script}\n\
         {launch}\n",
        logs = quote(&paths.pilots),
        node_script = quote(paths.node_script(site)),
    )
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

/// Takes the pilot's id and deadline, the node's name and cores, and all nodes' cores. Some
/// launchers drop an empty argument, so 0 stands for one that is unknown.
pub(crate) fn node_script(site: &Site, paths: &Paths) -> String {
    let mut script = "#!/bin/bash\n".to_owned();
    script += "coaster_options=(--pilot \"$1\")\n";
    script += "coaster_pass() { [ \"${2:-0}\" = 0 ] || coaster_options+=(\"$1\" \"$2\"); }\n";
    script += "coaster_pass --deadline \"$2\"\n";
    let may_be_slurm = matches!(site.scheduler, SchedulerKind::Slurm | SchedulerKind::Here);
    let (node, cores) = if may_be_slurm {
        ("${3:-$SLURMD_NODENAME}", "${4:-$SLURM_CPUS_ON_NODE}")
    } else {
        ("$3", "$4")
    };
    let _ = writeln!(script, "coaster_pass --node \"{node}\"");
    // On a whole node, the scheduler may count only the cores that were named.
    if !site.exclusive {
        let _ =
            writeln!(script, "coaster_pass --cores \"{cores}\"\ncoaster_pass --pilot-cores \"$5\"");
    }
    if may_be_slurm {
        script += "coaster_memory=${SLURM_MEM_PER_NODE:-$((SLURM_MEM_PER_CPU * SLURM_CPUS_ON_NODE))}\n\
                   ((coaster_memory <= 1)) || coaster_pass --memory \"$coaster_memory\"\n";
    }
    let _ = writeln!(script, "set --\ncd {}", quote(&paths.directory));
    if site.scheduler != SchedulerKind::Local {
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
    let detach = if site.scheduler == SchedulerKind::Local { " --detach" } else { "" };
    script + &format!("exec {}{detach} \"${{coaster_options[@]}}\"\n", paths.worker_command(site))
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
