//! What a scheduler says of itself and of the user's limits. Any of it may be kept from users.

use std::collections::BTreeMap;

use coaster_engine::text::quote;
use regex_lite::Regex;

use super::Subject;

#[derive(Default)]
pub(crate) struct About {
    pub(crate) version: Option<String>,
    /// The same from every login node.
    pub(crate) cluster: Option<String>,
    /// The scheduler's settings by name, and a queue's as `QUEUE.NAME`.
    pub(crate) settings: BTreeMap<String, String>,
    pub(crate) job_limits: Vec<JobLimit>,
}

/// The most jobs that the user may have, waiting or running.
pub(crate) struct JobLimit {
    pub(crate) most: u32,
    /// It holds for jobs whose `account`, `qos` or `queue` is this, or else for all.
    pub(crate) scope: Option<(&'static str, String)>,
    pub(crate) name: String,
}

impl About {
    pub(crate) fn setting(&self, name: &str) -> &str {
        self.settings.get(name).map_or("", String::as_str)
    }
}

impl Subject {
    pub(crate) fn about(&self) -> &About {
        self.about.get_or_init(|| {
            let ask = |command: &str| self.ask(1, command).unwrap_or_default();
            let (mut about, version) = match self.site.scheduler.name() {
                "slurm" => (slurm(&ask), ask("sinfo --version")),
                "sge" => (sge(&ask), ask("qstat -help | head -n 1")),
                "pbspro" | "torque" => (pbs(&ask), ask("qstat --version 2>&1")),
                "condor" => (About::default(), ask("condor_version")),
                "lsf" => (About::default(), ask("bsub -V 2>&1")),
                "gram" => (About::default(), ask("globusrun -version 2>&1")),
                _ => return About::default(),
            };
            let number = Regex::new(r"\d+(\.\d+)+").expect("the pattern is valid");
            about.version = number.find(&version).map(|found| found.as_str().to_owned());
            about
        })
    }

    /// The settings of one of Grid Engine's.
    pub(crate) fn parallel_environment(&self, name: &str) -> BTreeMap<String, String> {
        pairs(&self.ask(1, &format!("qconf -sp {}", quote(name))).unwrap_or_default(), ' ')
    }
}

fn pairs(text: &str, separator: char) -> BTreeMap<String, String> {
    let pairs = text.lines().filter_map(|line| line.trim().split_once(separator));
    pairs.map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned())).collect()
}

fn slurm(ask: &dyn Fn(&str) -> String) -> About {
    let mut settings = pairs(&ask("scontrol show config"), '=');
    for partition in ask("scontrol -o show partition").lines() {
        let own = pairs(&partition.replace(' ', "\n"), '=');
        let Some(name) = own.get("PartitionName") else { continue };
        settings.extend(own.iter().map(|(key, value)| (format!("{name}.{key}"), value.clone())));
    }
    let mut about =
        About { cluster: settings.get("ClusterName").cloned(), settings, ..About::default() };
    if !["limits", "safe"].iter().any(|it| about.setting("AccountingStorageEnforce").contains(it)) {
        return about;
    }
    let cluster = quote(about.setting("ClusterName"));
    for (scope, records, fields) in [
        (
            "account",
            format!("assoc user=\"$(id -un)\" cluster={cluster}"),
            "Account,MaxSubmitJobs,MaxJobs",
        ),
        ("qos", "qos".to_owned(), "Name,MaxSubmitJobsPU,MaxJobsPU"),
    ] {
        for row in ask(&format!("sacctmgr -nP show {records} format={fields}")).lines() {
            let owner = row.split('|').next().unwrap_or_default();
            let limits = fields.split(',').zip(row.split('|')).skip(1);
            about.job_limits.extend(limits.filter_map(|(field, value)| {
                let (scope, name) =
                    (Some((scope, owner.to_owned())), format!("{field} of {owner}"));
                Some(JobLimit { most: value.parse().ok()?, scope, name })
            }));
        }
    }
    about
}

fn sge(ask: &dyn Fn(&str) -> String) -> About {
    let mut settings = pairs(&ask("qconf -sconf"), ' ');
    settings.extend(pairs(&ask("qconf -ssconf"), ' '));
    // A row's sixth word says whether the resource is consumable, and its seventh is the default.
    for row in ask("qconf -sc").lines() {
        if let [name, _, _, _, _, "YES", default, ..] =
            row.split_whitespace().collect::<Vec<_>>()[..]
        {
            settings.insert(format!("consumable.{name}"), default.to_owned());
        }
    }
    settings.extend(
        ask("qconf -sprjl")
            .lines()
            .map(|it| (format!("project.{}", it.trim()), "exists".to_owned())),
    );
    let job_limits = ["max_u_jobs", "maxujobs"].into_iter().filter_map(|name| {
        let most = settings.get(name)?.parse().ok().filter(|&most| most > 0)?;
        Some(JobLimit { most, scope: None, name: name.to_owned() })
    });
    let name =
        ask(r#"cat "${SGE_ROOT:-/var/lib/gridengine}/${SGE_CELL:-default}/common/cluster_name""#);
    let cluster = Some(name.trim().to_owned()).filter(|name| !name.is_empty());
    About { version: None, cluster, job_limits: job_limits.collect(), settings }
}

fn pbs(ask: &dyn Fn(&str) -> String) -> About {
    let mut about = About::default();
    let listing = (ask("qstat -Bf") + "\n\n" + &ask("qstat -Qf")).replace("\n\t", "");
    // PBS Pro writes `[u:PBS_GENERIC=4]`, and Torque a bare number.
    let for_users = Regex::new(r"(?:^|u:PBS_GENERIC=)(\d+)").expect("the pattern is valid");
    for block in listing.split("\n\n") {
        let heading = block.trim().lines().next().and_then(|line| line.split_once(": "));
        let Some((kind, owner)) = heading else { continue };
        let scope = (kind == "Queue").then(|| ("queue", owner.to_owned()));
        if scope.is_none() {
            about.cluster = Some(owner.to_owned());
        }
        for (key, value) in pairs(block, '=') {
            if ["max_queued", "max_run", "max_user_queuable", "max_user_run"].contains(&&*key)
                && let Some(most) = for_users.captures(&value).and_then(|it| it[1].parse().ok())
            {
                let name = format!("{key} of {owner}");
                about.job_limits.push(JobLimit { most, scope: scope.clone(), name });
            }
            about.settings.insert(format!("{owner}.{key}"), value);
        }
    }
    about
}
