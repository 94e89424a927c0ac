//! `--mock`: this same program, run again beside a mock cluster.

use std::os::unix::process::CommandExt;
use std::process::Command;

use coaster_core::commands::SiteArgs;
use coaster_engine::problem::{At, Problem, Result};
use coaster_service::config::Settings;
use lrm_mocks::Profile;

/// A site's keys that can hold neither a name nor a command.
pub(crate) const PLAIN_KEYS: &str = "request cores_per_node tasks_per_node oversubscribe exclusive \
    memory_per_node gpus_per_node max_pilots pilot_time max_nodes node_granularity max_tasks \
    task_time allocation idle_timeout orphan_timeout arrays max_submit_rate poll_interval \
    max_queued_pilots staging";

fn is_harmless(key: &str) -> bool {
    PLAIN_KEYS.split_whitespace().chain(["scheduler", "queue", "pe", "account"]).any(|it| it == key)
}

/// Otherwise the site's commands would go past the mock, to whatever else is on PATH.
fn check_speaks(site: &Settings, profile: &str, dialect: &str) -> Result<()> {
    let keys = site.site()?;
    let wanted = keys.scheduler.name();
    let is_pbs = |name: &str| ["pbs", "pbspro", "torque"].contains(&name);
    if !keys.is_batch()
        || [dialect, "custom"].contains(&wanted)
        || (is_pbs(wanted) && is_pbs(dialect))
    {
        return Ok(());
    }
    Err(Problem::new(format!("profile {profile} is from another site: it speaks as {dialect}, and site {} has the scheduler {wanted}", site.name))
        .remedy("name this site's own profile"))
}

#[derive(clap::Args)]
#[command(next_help_heading = "Without a cluster")]
pub(crate) struct MockArgs {
    /// Use this mock cluster, by name or from a file, and unless --sites is given a sound site for it
    #[arg(long, value_name = "PROFILE")]
    pub(crate) mock: Option<String>,
    /// Change the mock's profile, such as faults.refuse_arrays=true; may be repeated
    #[arg(long, value_name = "KEY=VALUE", requires = "mock")]
    mock_set: Vec<String>,
    #[arg(long, hide = true)]
    is_beside_mock: bool,
}

impl MockArgs {
    /// What a report says of its cluster, if that is a mock, be it ours or one that we run beside.
    pub(crate) fn label(&self) -> Option<String> {
        let is_beside_one =
            ["LRM_MOCK_BIN", "LRM_MOCK_DIR"].iter().any(|it| std::env::var_os(it).is_some());
        self.mock.clone().or(is_beside_one.then(|| "lrm-mock".to_owned()))
    }

    pub(crate) fn profile(&self) -> Result<Option<Profile>> {
        let changes: Vec<&str> = self.mock_set.iter().map(String::as_str).collect();
        self.mock
            .as_ref()
            .map(|name| Profile::load(name, &changes).map_err(Problem::new))
            .transpose()
    }

    /// Returns only where no mock is wanted, or it runs already.
    /// A built-in one grows to `nodes`.
    pub(crate) fn start(&self, nodes: Option<u32>) -> Result<()> {
        let Some(name) = self.mock.as_ref().filter(|_| !self.is_beside_mock) else { return Ok(()) };
        let has = self.profile()?.map(|profile| profile.nodes.count);
        let more = nodes.filter(|_| nodes > has && Profile::names().any(|known| known == name));
        let program = std::env::current_exe()?;
        let mut command = Command::new(&program);
        command.arg0("lrm-mock").args(["exec", "--profile", name]);
        command.args(
            more.into_iter().flat_map(|it| ["--set".to_owned(), format!("nodes.count={it}")]),
        );
        command.args(self.mock_set.iter().flat_map(|change| ["--set", change]));
        Err(command
            .arg("--")
            .arg(program)
            .args(std::env::args_os().skip(1))
            .arg("--is-beside-mock")
            .exec()
            .into())
    }

    pub(crate) fn sites(&self, options: &SiteArgs) -> Result<Vec<Settings>> {
        let Some((name, profile)) = self.mock.as_ref().zip(self.profile()?) else {
            return options.runnable(None);
        };
        let dialect = format!("{:?}", profile.dialect).to_lowercase();
        if options.sites.is_some() {
            let sites = options.runnable(None)?;
            return sites
                .iter()
                .try_for_each(|site| check_speaks(site, name, &dialect))
                .map(|()| sites);
        }
        let sound: toml::Table = include_str!("mock_sites.toml").parse()?;
        let keys = sound.get(name).and_then(|keys| keys.as_table());
        let mut site = Settings::named(if keys.is_some() { name } else { "mock" });
        site.set("scheduler", &*dialect)?;
        for (key, value) in keys.unwrap_or(&profile.site) {
            // A profile may come from a stranger, and other keys run commands.
            if keys.is_none() && !is_harmless(key) {
                return Err(Problem::new(format!("profile {name}: its site may not set `{key}`"))
                    .remedy("move that to a site file, and name it with --sites"));
            }
            site.set(key, value.clone()).at(format_args!("profile {name}"))?;
        }
        if site.keys.contains_key("ssh") {
            // The far side is this machine, whose home directory is not ours to write in.
            site.set("remote_command", std::env::current_exe()?.display().to_string())?;
        }
        options.apply(&mut site)?;
        site.check()?;
        check_speaks(&site, name, &dialect)?;
        Ok(vec![site])
    }
}
