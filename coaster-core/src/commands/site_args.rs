//! The options that say where to run.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use coaster_engine::problem::{At, Problem, Result, unknown};
use coaster_engine::site::SchedulerKind;
use coaster_engine::text::printable;
use coaster_service::agent::installed_scheduler;
use coaster_service::config::{Policy, Settings};
use coaster_service::scheduler::{self, current_job};

#[derive(Clone, Default, PartialEq, clap::Args, serde::Serialize, serde::Deserialize)]
#[command(next_help_heading = "Where to run")]
pub struct SiteArgs {
    /// The site file [default: $COASTER_SITES, then ./sites.toml, then this machine]
    #[arg(long, value_name = "FILE")]
    pub sites: Option<PathBuf>,
    /// Use only this site of the file; may be repeated [default: all]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub site: Vec<String>,
    #[arg(long, value_name = "NAME", help = scheduler_help())]
    pub scheduler: Option<String>,
    /// The queue, or partition
    #[arg(long, value_name = "Q")]
    pub queue: Option<String>,
    /// The account to charge
    #[arg(long, value_name = "A")]
    pub account: Option<String>,
    /// Set a site key, such as max_pilots=8; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// No file is looked for, other than `sites`.
    #[arg(skip)]
    pub is_pinned: bool,
}

fn scheduler_help() -> String {
    let mut names = scheduler::names();
    let last = names.pop().unwrap_or_default();
    // The batch schedulers lead, and `local` joins `here` and `manual`.
    let batch = names.len() - 2;
    names[..batch].rotate_left(1);
    format!("{} or {last}. Needs no site file", names.join(", "))
}

impl SiteArgs {
    pub fn file(&self) -> Option<PathBuf> {
        let named =
            std::env::var_os("COASTER_SITES").filter(|path| !path.is_empty()).map(PathBuf::from);
        let nearby = Some(Path::new("sites.toml")).filter(|path| path.exists());
        let found = named.or(nearby.map(Path::to_owned)).filter(|_| !self.is_pinned);
        self.sites.clone().or(found)
    }

    /// The same in any directory and environment, and with all overrides in one list.
    pub(super) fn pinned(&self) -> Result<SiteArgs> {
        let named =
            self.named_keys().map(|(key, value)| format!("{key}={}", toml::Value::from(value)));
        Ok(SiteArgs {
            sites: self.file().map(std::path::absolute).transpose()?,
            site: self.site.clone(),
            set: named.chain(self.set.iter().cloned()).collect(),
            is_pinned: true,
            ..SiteArgs::default()
        })
    }

    /// These options on top of a run's earlier ones, unless they name a file of their own.
    pub(super) fn after(&self, earlier: &SiteArgs) -> Result<SiteArgs> {
        let new = self.pinned()?;
        if self.sites.is_some() {
            return Ok(new);
        }
        let site = if new.site.is_empty() { earlier.site.clone() } else { new.site };
        Ok(SiteArgs { site, set: [&earlier.set[..], &new.set].concat(), ..earlier.clone() })
    }

    fn named_keys(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let keys =
            [("scheduler", &self.scheduler), ("queue", &self.queue), ("account", &self.account)];
        keys.into_iter().filter_map(|(key, value)| Some((key, value.as_deref()?)))
    }

    /// The chosen sites with the overrides applied, whether they can run or not.
    pub fn chosen(&self) -> Result<Vec<Settings>> {
        self.chosen_for(None)
    }

    /// With `jobs`, which is `-j`, a site that names no scheduler is this machine whatever the policy.
    pub(super) fn chosen_for(&self, jobs: Option<NonZeroU32>) -> Result<Vec<Settings>> {
        let (mut site, policy) = (Settings::named("local"), Policy::read()?);
        let complete = |site: &mut Settings| {
            if jobs.is_none() && !site.keys.contains_key("ssh") {
                policy.choose_scheduler(site);
            }
        };
        self.apply(&mut site)?;
        let Some(path) = self.file() else {
            complete(&mut site);
            site.name = if site.leaves_scheduler_open() {
                "remote".to_owned()
            } else {
                site.site()?.scheduler.into()
            };
            return self.choose(vec![site]);
        };
        let mut sites = self.choose(crate::site_file::read(&path, &site)?)?;
        sites.iter_mut().for_each(complete);
        Ok(sites)
    }

    pub(super) fn choose(&self, mut sites: Vec<Settings>) -> Result<Vec<Settings>> {
        let is_it = |site: &Settings, name: &String| site.name.eq_ignore_ascii_case(name);
        sites.iter_mut().try_for_each(|site| self.apply(site))?;
        if let Some(name) =
            self.site.iter().find(|name| !sites.iter().any(|site| is_it(site, name)))
        {
            return Err(unknown("site", name, sites.iter().map(|site| &*site.name)));
        }
        sites.retain(|site| self.site.is_empty() || self.site.iter().any(|name| is_it(site, name)));
        Ok(sites)
    }

    pub fn apply(&self, site: &mut Settings) -> Result<()> {
        for (key, value) in self.named_keys() {
            site.set(key, value).at(format_args!("--{key}"))?;
        }
        self.set.iter().try_for_each(|setting| {
            site.assign(setting).at(format_args!("--set {}", setting.escape_debug()))
        })
    }

    /// The sites of a run. `jobs` is `-j`, which on this machine sets the slots.
    pub fn runnable(&self, jobs: Option<NonZeroU32>) -> Result<Vec<Settings>> {
        self.ready(self.chosen_for(jobs)?, jobs)
    }

    pub(super) fn ready(
        &self,
        mut sites: Vec<Settings>,
        jobs: Option<NonZeroU32>,
    ) -> Result<Vec<Settings>> {
        if self.site.is_empty() {
            sites = without_unusable(sites);
        }
        obey_policy(&mut sites)?;
        for settings in &mut sites {
            let is_remote = settings.keys.contains_key("ssh");
            if let (Some(jobs), SchedulerKind::Local, false) =
                (jobs, settings.site()?.scheduler, is_remote)
            {
                settings.set("tasks_per_node", jobs.get())?;
                settings.set("oversubscribe", true)?;
            }
            settings.check().at(format_args!("site {}", settings.name))?;
            if jobs.is_none() && !is_remote && !settings.keys.contains_key("scheduler") {
                guard_login_node()?;
            }
        }
        Ok(sites)
    }
}

/// A remote site obeys that of its own host.
pub(super) fn obey_policy(sites: &mut [Settings]) -> Result<()> {
    let policy = Policy::read()?;
    for site in sites.iter_mut().filter(|site| !site.keys.contains_key("ssh")) {
        if let Some(capped) = policy.apply(site)? {
            super::say(format_args!("site {}: {capped}", site.name));
        }
    }
    Ok(())
}

/// A Swift file often holds pools that are not meant to run. Each is an error only if it is named,
/// or if no other is left.
fn without_unusable(mut sites: Vec<Settings>) -> Vec<Settings> {
    if sites.iter().any(|site| !site.import.is_unlisted) {
        sites.retain(|site| !site.import.is_unlisted);
    }
    if sites.iter().any(|site| site.import.flaws.is_empty()) {
        for site in sites.extract_if(.., |site| !site.import.flaws.is_empty()) {
            let why = printable(&site.import.flaws[0].1.what);
            super::say(format_args!("warning: site {} is left out: {why}", site.name));
        }
    }
    sites
}

/// Nobody should flood a login node by forgetting an option.
fn guard_login_node() -> Result<()> {
    let Some(kind) = installed_scheduler().filter(|_| current_job().is_none()) else {
        return Ok(());
    };
    let name = kind.name();
    let problem = Problem::new(format!(
        "this may be a login node, since it has the commands of {name}, and no site was given"
    ))
    .remedy(format!(
        "add `--scheduler {name}` to run on the cluster, or `--scheduler local` to run here; \
         `coaster` also takes `-j N` to run N tasks at once here"
    ));
    if scheduler::named(&kind).is_some_and(|scheduler| scheduler.dialect().is_on_desktops) {
        super::say(format_args!("warning: {problem}"));
        return Ok(());
    }
    Err(problem)
}
