//! `coaster invite`: a script by which any machine joins a run.

use coaster_engine::problem::{Problem, Result, unknown};
use coaster_engine::site::SchedulerKind;
use coaster_service::config::Settings;
use coaster_service::scheduler::invitation;

use super::which::Which;
use super::{Exit, print};

pub(super) const EXAMPLES: &str = "\
Examples:
  coaster invite | ssh lab7 bash
  coaster invite | ssh lab7 bash -s -- --cores 4";

#[derive(clap::Args)]
pub(super) struct InviteArgs {
    #[command(flatten)]
    which: Which,
    /// The manual site to join [default: the first]
    #[arg(long, value_name = "NAME")]
    site: Option<String>,
}

pub(super) async fn invite(InviteArgs { which, site }: InviteArgs) -> Result<Exit> {
    let mut run = which.open_only_live().await?;
    if !run.is_live() {
        return Err(Problem::new(format!("{} is not running", run.dir)).remedy(format!(
            "start it with `coaster resume {}`, and then ask again",
            run.dir.word()
        )));
    }
    let mut sites = run.sites().await?.iter().map(Settings::site).collect::<Result<Vec<_>>>()?;
    // A remote site's workers go to its relay.
    sites.retain(|site| site.scheduler == SchedulerKind::Manual && site.ssh.is_none());
    let Some(first) = sites.first() else {
        return Err(Problem::new(format!("{} has no site that takes workers started by hand", run.dir))
            .remedy("start the run with --scheduler manual, or give its site file a site with scheduler = \"manual\""));
    };
    let name = site.as_ref().unwrap_or(&first.name);
    let site = sites.iter().find(|site| site.name.eq_ignore_ascii_case(name));
    let site =
        site.ok_or_else(|| unknown("manual site", name, sites.iter().map(|it| &*it.name)))?;
    print(invitation(site, &run.dir.access())?)
}
