//! Keys that contradict each other, or that the site's scheduler cannot honour.

use super::{Launcher, RequestStyle, SchedulerKind, Site};
use crate::problem::{Problem, unknown};
use crate::scheduler::SUBMIT_PLACEHOLDERS;

impl Site {
    /// What would stop the site from running, as far as that shows without its scheduler.
    pub fn problems(&self) -> Vec<Problem> {
        use SchedulerKind::{Custom, PbsPro, Sge};
        let mut problems = Vec::new();
        let mut check = |is_wrong: bool, what: String, remedy: &str| {
            problems.extend(is_wrong.then(|| Problem::new(what).remedy(remedy)));
        };
        let scheduler = self.scheduler.name();
        let is_pbs = self.scheduler.is_pbs();
        let is_custom = self.scheduler == Custom;
        for (key, is_set, applies) in [
            ("queue", self.queue.is_some(), self.is_batch()),
            ("account", self.account.is_some(), self.is_batch()),
            ("directives", !self.directives.is_empty(), self.is_batch()),
            ("pe", self.pe.is_some(), self.scheduler == Sge),
            ("request", self.request.is_some(), is_pbs),
            ("submit", self.submit.is_some(), is_custom),
            ("status", self.status.is_some(), is_custom),
            ("cancel", self.cancel.is_some(), is_custom),
        ] {
            let what = format!("`{key}` means nothing with scheduler = \"{scheduler}\"");
            check(is_set && !applies, what, "set the right `scheduler`, or remove the key");
        }
        for (key, is_set) in
            [("workdir", self.workdir.is_some()), ("remote_command", self.remote_command.is_some())]
        {
            check(
                is_set && self.ssh.is_none(),
                format!("`{key}` is for a remote site, and there is no `ssh`"),
                "name the host in `ssh`, or remove the key",
            );
        }
        if let Some(host) = &self.ssh {
            let is_odd = host.is_empty() || host.starts_with('-') || host.contains(' ');
            check(
                is_odd,
                format!("ssh = {host:?} is not a host"),
                "write [USER@]HOST, and put options into `ssh_command`",
            );
            check(self.ssh_command.is_empty(), "`ssh_command` is empty".to_owned(), "remove it");
            check(
                self.scheduler == super::SchedulerKind::Here,
                "scheduler = \"here\" cannot be reached by `ssh`".to_owned(),
                "remove one of them",
            );
        }
        if let (Some(tasks), Some(cores)) = (self.tasks_per_node, self.cores_per_node) {
            let what = format!("tasks_per_node ({tasks}) is more than cores_per_node ({cores})");
            check(
                tasks > cores && !self.oversubscribe,
                what,
                "change either, or set oversubscribe = true",
            );
        }
        let (step, nodes) = (self.node_granularity, self.max_nodes);
        check(
            step > nodes,
            format!("node_granularity ({step}) is more than max_nodes ({nodes})"),
            "raise max_nodes",
        );
        let too_short = self.is_batch() && self.pilot_time.0.as_secs() < 5;
        check(
            too_short,
            format!("pilot_time ({}) is too short for a pilot to start", self.pilot_time),
            "give it 5s at least",
        );
        check(
            self.poll_interval.0.is_zero(),
            "poll_interval is zero".to_owned(),
            "most centres ask for 60s or more",
        );
        if let Some(time) = self.task_time.filter(|_| self.is_batch()) {
            let what =
                format!("task_time ({time}) is longer than pilot_time ({})", self.pilot_time);
            check(time > self.pilot_time, what, "raise pilot_time");
        }
        if let Some(queued) =
            self.max_queued_pilots.filter(|_| self.allocation == super::Allocation::Static)
        {
            let what = format!(
                "allocation = \"static\" orders max_pilots ({}) at once, but max_queued_pilots is {queued}",
                self.max_pilots
            );
            check(queued < self.max_pilots, what, "raise max_queued_pilots, or remove it");
        }
        let style = self.request_style();
        let lacks_gpus =
            !matches!(style, RequestStyle::Ppn | RequestStyle::Select | RequestStyle::Nodes);
        let what = "this `request` has no way to ask for gpus_per_node".to_owned();
        check(
            is_pbs && lacks_gpus && self.gpus_per_node > Some(0),
            what,
            "use request = \"ppn\" or \"select\"",
        );
        let what = "PBS Pro takes `exclusive` only with request = \"select\"".to_owned();
        let is_whole_node = matches!(style, RequestStyle::Select | RequestStyle::Nodes);
        check(
            self.scheduler == PbsPro && self.exclusive && !is_whole_node,
            what,
            "remove `request`",
        );
        let needs = match self.launcher {
            Some(Launcher::Pbsdsh | Launcher::PbsTmrsh) => Some((is_pbs, "PBS")),
            Some(Launcher::Qrsh) => Some((self.scheduler == Sge, "Grid Engine")),
            _ => None,
        };
        if let Some((is_right, family)) = needs.filter(|_| self.is_batch()) {
            check(
                !is_right,
                format!("this `launcher` belongs to {family}, and scheduler is \"{scheduler}\""),
                "remove `launcher`",
            );
        }
        if is_custom {
            problems.extend(self.template_problems());
        }
        problems
    }

    fn template_problems(&self) -> Vec<Problem> {
        let templates: [(_, _, &[&str]); 3] = [
            ("submit", &self.submit, &SUBMIT_PLACEHOLDERS),
            ("status", &self.status, &["ids"]),
            ("cancel", &self.cancel, &["ids", "id"]),
        ];
        let mut problems = Vec::new();
        for (key, template, known) in templates {
            let template = template.as_deref().unwrap_or_default();
            if shlex::split(template).is_none_or(|words| words.is_empty()) {
                let what = format!("scheduler = \"custom\" needs a command in `{key}`");
                problems.push(Problem::new(what).remedy("give one, with its quotes closed"));
            }
            let names =
                template.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
            let names =
                names.filter(|name| name.chars().all(|c| c.is_ascii_alphabetic() || c == '_'));
            let mistyped = names.filter(|name| !name.is_empty() && !known.contains(name));
            problems.extend(mistyped.map(|name| {
                unknown("placeholder", name, known.iter().copied()).at(format_args!("`{key}`"))
            }));
        }
        if let Some(Err(error)) = self.job_id.as_deref().map(regex_lite::Regex::new) {
            problems.push(
                Problem::new(error)
                    .at("`job_id`")
                    .remedy("write a regular expression, with the id in its first group"),
            );
        }
        if let Some(line) = self.directives.iter().find(|line| !line.starts_with('#')) {
            problems.push(
                Problem::new(format!("the directive `{line}` lacks its marker"))
                    .remedy("write the whole line, such as \"#BSUB -x\""),
            );
        }
        problems
    }
}
