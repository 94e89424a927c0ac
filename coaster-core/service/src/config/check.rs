//! Keys that contradict each other, or that the site's scheduler cannot honour.

use coaster_engine::problem::{Problem, unknown};
use coaster_engine::site::{Launcher, RequestStyle, SchedulerKind, Site};

use crate::scheduler::SUBMIT_PLACEHOLDERS;

/// What would stop the site from running, as far as that shows without its scheduler.
pub fn problems(site: &Site) -> Vec<Problem> {
    use SchedulerKind::{Custom, PbsPro, Sge};
    let mut problems = Vec::new();
    let mut check = |is_wrong: bool, what: String, remedy: &str| {
        problems.extend(is_wrong.then(|| Problem::new(what).remedy(remedy)));
    };
    let scheduler = site.scheduler.name();
    let is_pbs = site.scheduler.is_pbs();
    let is_custom = site.scheduler == Custom;
    for (key, is_set, applies) in [
        ("queue", site.queue.is_some(), site.is_batch()),
        ("account", site.account.is_some(), site.is_batch()),
        ("directives", !site.directives.is_empty(), site.is_batch()),
        ("pe", site.pe.is_some(), site.scheduler == Sge),
        ("request", site.request.is_some(), is_pbs),
        ("submit", site.submit.is_some(), is_custom),
        ("status", site.status.is_some(), is_custom),
        ("cancel", site.cancel.is_some(), is_custom),
    ] {
        let what = format!("`{key}` means nothing with scheduler = \"{scheduler}\"");
        check(is_set && !applies, what, "set the right `scheduler`, or remove the key");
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
            site.scheduler == coaster_engine::site::SchedulerKind::Here,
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
    if let Some(queued) = site
        .max_queued_pilots
        .filter(|_| site.allocation == coaster_engine::site::Allocation::Static)
    {
        let what = format!(
            "allocation = \"static\" orders max_pilots ({}) at once, but max_queued_pilots is {queued}",
            site.max_pilots
        );
        check(queued < site.max_pilots, what, "raise max_queued_pilots, or remove it");
    }
    let style = site.request_style();
    let lacks_gpus =
        !matches!(style, RequestStyle::Ppn | RequestStyle::Select | RequestStyle::Nodes);
    let what = "this `request` has no way to ask for gpus_per_node".to_owned();
    check(
        is_pbs && lacks_gpus && site.gpus_per_node > Some(0),
        what,
        "use request = \"ppn\" or \"select\"",
    );
    let what = "PBS Pro takes `exclusive` only with request = \"select\"".to_owned();
    let is_whole_node = matches!(style, RequestStyle::Select | RequestStyle::Nodes);
    check(site.scheduler == PbsPro && site.exclusive && !is_whole_node, what, "remove `request`");
    let needs = match site.launcher {
        Some(Launcher::Pbsdsh | Launcher::PbsTmrsh) => Some((is_pbs, "PBS")),
        Some(Launcher::Qrsh) => Some((site.scheduler == Sge, "Grid Engine")),
        _ => None,
    };
    if let Some((is_right, family)) = needs.filter(|_| site.is_batch()) {
        check(
            !is_right,
            format!("this `launcher` belongs to {family}, and scheduler is \"{scheduler}\""),
            "remove `launcher`",
        );
    }
    if is_custom {
        problems.extend(template_problems(site));
    }
    problems
}

fn template_problems(site: &Site) -> Vec<Problem> {
    let templates: [(_, _, &[&str]); 3] = [
        ("submit", &site.submit, &SUBMIT_PLACEHOLDERS),
        ("status", &site.status, &["ids"]),
        ("cancel", &site.cancel, &["ids", "id"]),
    ];
    let mut problems = Vec::new();
    for (key, template, known) in templates {
        let template = template.as_deref().unwrap_or_default();
        if shlex::split(template).is_none_or(|words| words.is_empty()) {
            let what = format!("scheduler = \"custom\" needs a command in `{key}`");
            problems.push(Problem::new(what).remedy("give one, with its quotes closed"));
        }
        let names = template.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
        let names = names.filter(|name| name.chars().all(|c| c.is_ascii_alphabetic() || c == '_'));
        let mistyped = names.filter(|name| !name.is_empty() && !known.contains(name));
        problems.extend(mistyped.map(|name| {
            unknown("placeholder", name, known.iter().copied()).at(format_args!("`{key}`"))
        }));
    }
    if let Some(Err(error)) = site.job_id.as_deref().map(regex_lite::Regex::new) {
        problems.push(
            Problem::new(error)
                .at("`job_id`")
                .remedy("write a regular expression, with the id in its first group"),
        );
    }
    if let Some(line) = site.directives.iter().find(|line| !line.starts_with('#')) {
        problems.push(
            Problem::new(format!("the directive `{line}` lacks its marker"))
                .remedy("write the whole line, such as \"#BSUB -x\""),
        );
    }
    problems
}
