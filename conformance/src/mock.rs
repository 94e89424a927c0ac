//! `--mock`: this same program, run again beside a mock cluster.

use std::os::unix::process::CommandExt;
use std::process::Command;

use coaster_core::commands::SiteArgs;
use coaster_engine::problem::{Problem, Result};
use coaster_service::config::Settings;
use lrm_mocks::Profile;

#[derive(clap::Args)]
#[command(next_help_heading = "Without a cluster")]
pub(crate) struct MockArgs {
    /// Use this mock cluster, and unless --sites is given a sound site for it
    #[arg(long, value_name = "PROFILE")]
    pub(crate) mock: Option<String>,
    /// Change the mock's profile, such as faults.refuse_arrays=true; may be repeated
    #[arg(long, value_name = "KEY=VALUE", requires = "mock")]
    mock_set: Vec<String>,
    #[arg(long, hide = true)]
    is_beside_mock: bool,
}

impl MockArgs {
    pub(crate) fn profile(&self) -> Result<Option<Profile>> {
        let changes: Vec<&str> = self.mock_set.iter().map(String::as_str).collect();
        self.mock
            .as_ref()
            .map(|name| Profile::load(name, &changes).map_err(Problem::new))
            .transpose()
    }

    /// Returns only where no mock is wanted, or it runs already.
    pub(crate) fn start(&self) -> Result<()> {
        let Some(name) = self.mock.as_ref().filter(|_| !self.is_beside_mock) else { return Ok(()) };
        self.profile()?;
        let program = std::env::current_exe()?;
        let mut command = Command::new(&program);
        command.arg0("lrm-mock").args(["exec", "--profile", name]);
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
        let Some(name) = self.mock.as_ref().filter(|_| options.sites.is_none()) else {
            return options.runnable(None);
        };
        let sound: toml::Table = include_str!("mock_sites.toml").parse()?;
        let keys = sound.get(name).and_then(|keys| keys.as_table());
        let mut site = Settings::named(if keys.is_some() { name } else { "mock" });
        keys.into_iter().flatten().try_for_each(|(key, value)| site.set(key, value.clone()))?;
        if site.keys.contains_key("ssh") {
            // The far side is this machine, whose home directory is not ours to write in.
            site.set("remote_command", std::env::current_exe()?.display().to_string())?;
        }
        options.apply(&mut site)?;
        site.check()?;
        Ok(vec![site])
    }
}
