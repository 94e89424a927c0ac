//! Keys that contradict each other, or that the site's scheduler cannot honour.

use coaster_engine::problem::Problem;
use coaster_engine::site::{Allocation, SchedulerKind, Site};

use crate::scheduler;

/// What would stop the site from running, as far as that shows without its scheduler.
pub(crate) fn problems(site: &Site) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut check = |is_wrong: bool, what: String, remedy: &str| {
        problems.extend(is_wrong.then(|| Problem::new(what).remedy(remedy)));
    };
    let of_any_batch = [
        ("queue", site.queue.is_some()),
        ("account", site.account.is_some()),
        ("directives", !site.directives.is_empty()),
    ];
    let of_some = [
        ("pe", &site.pe),
        ("request", &site.request),
        ("gateway", &site.gateway),
        ("submit", &site.submit),
        ("status", &site.status),
        ("cancel", &site.cancel),
    ];
    let of_any_batch = of_any_batch.map(|(key, is_set)| (key, is_set && !site.is_batch()));
    let of_some =
        of_some.map(|(key, value)| (key, value.is_some() && !scheduler::takes_key(site, key)));
    for (key, is_stray) in of_any_batch.into_iter().chain(of_some) {
        let what = format!("`{key}` means nothing with scheduler = \"{}\"", site.scheduler.name());
        check(is_stray, what, "set the right `scheduler`, or remove the key");
    }
    for (key, is_set) in
        [("workdir", site.workdir.is_some()), ("remote_command", site.remote_command.is_some())]
    {
        check(
            is_set && site.ssh.is_none(),
            format!("`{key}` is for a remote site, and there is no `ssh`"),
            "name the host in `ssh`, or remove the key",
        );
    }
    if let Some(host) = &site.ssh {
        let is_odd = host.is_empty() || host.starts_with('-') || host.contains(' ');
        check(
            is_odd,
            format!("ssh = {host:?} is not a host"),
            "write [USER@]HOST, and put options into `ssh_command`",
        );
        check(site.ssh_command.is_empty(), "`ssh_command` is empty".to_owned(), "remove it");
        check(
            site.scheduler == SchedulerKind::Here,
            "scheduler = \"here\" cannot be reached by `ssh`".to_owned(),
            "remove one of them",
        );
    }
    if let (Some(tasks), Some(cores)) = (site.tasks_per_node, site.cores_per_node) {
        let what = format!("tasks_per_node ({tasks}) is more than cores_per_node ({cores})");
        check(
            tasks > cores && !site.oversubscribe,
            what,
            "change either, or set oversubscribe = true",
        );
    }
    let (step, nodes) = (site.node_granularity, site.max_nodes);
    check(
        step > nodes,
        format!("node_granularity ({step}) is more than max_nodes ({nodes})"),
        "raise max_nodes",
    );
    let too_short = site.is_batch() && site.pilot_time.0.as_secs() < 5;
    check(
        too_short,
        format!("pilot_time ({}) is too short for a pilot to start", site.pilot_time),
        "give it 5s at least",
    );
    check(
        site.poll_interval.0.is_zero(),
        "poll_interval is zero".to_owned(),
        "most centres ask for 60s or more",
    );
    if let Some(time) = site.task_time.filter(|_| site.is_batch()) {
        let what = format!("task_time ({time}) is longer than pilot_time ({})", site.pilot_time);
        check(time > site.pilot_time, what, "raise pilot_time");
    }
    if let Some(queued) = site.max_queued_pilots.filter(|_| site.allocation == Allocation::Static) {
        let what = format!(
            "allocation = \"static\" orders max_pilots ({}) at once, but max_queued_pilots is {queued}",
            site.max_pilots
        );
        check(queued < site.max_pilots, what, "raise max_queued_pilots, or remove it");
    }
    problems.extend(site.mpi.as_deref().and_then(mpi_problem));
    problems.extend(scheduler::problems(site));
    problems
}

/// The worker's `mpirun.sh` knows the same words.
fn mpi_problem(mpi: &str) -> Option<Problem> {
    const LAUNCHERS: [&str; 3] = ["srun", "openmpi", "mpich"];
    const PLACEHOLDERS: [&str; 6] =
        ["ranks", "nodes", "ranks_per_node", "cores", "hosts", "nodefile"];
    let mpi = mpi.trim();
    if !mpi.contains([' ', '/']) {
        let is_known = LAUNCHERS.iter().any(|name| name.eq_ignore_ascii_case(mpi));
        return (!is_known).then(|| {
            Problem::new(format!("mpi = {mpi:?} names no launcher")).remedy(
                "give srun, openmpi, mpich, or a template such as \"mpiexec -n {ranks} -f {nodefile}\"",
            )
        });
    }
    // `${NAME}` is the shell's.
    let braces = mpi.match_indices('{').filter(|(at, _)| !mpi[..*at].ends_with('$'));
    let mut words = braces.filter_map(|(at, _)| Some(mpi[at + 1..].split_once('}')?.0));
    let is_word = |word: &str| word.chars().all(|c| c.is_alphanumeric() || c == '_');
    let stray = words.find(|word| is_word(word) && !PLACEHOLDERS.contains(word))?;
    Some(
        Problem::new(format!("`mpi` has the unknown placeholder {{{stray}}}"))
            .remedy(format!("use {{{}}}", PLACEHOLDERS.join("}, {"))),
    )
}
