//! `coaster login`: runs a site's ssh on this terminal, and hands its connection to the run's core.

use std::time::Duration;

use coaster_engine::problem::{Problem, Result};
use coaster_service::relay::ssh::{self, Client};

use super::which::Which;
use super::{Exit, say};

#[derive(clap::Args)]
pub(super) struct LoginArgs {
    #[command(flatten)]
    which: Which,
    /// The remote site
    #[arg(long, value_name = "NAME")]
    site: String,
}

pub(super) async fn login(LoginArgs { which, site }: LoginArgs) -> Result<Exit> {
    let mut run = which.open_only_live().await?;
    let folder = coaster_service::place::private_tempdir()?;
    let socket = folder.path().join("login");
    let listener = std::os::unix::net::UnixListener::bind(&socket)?;
    if let Some(argv) = run.login(&site, Some(socket)).await?.0 {
        // It lives on after this command, for as long as the core keeps its end open.
        let mut client = Client::start(
            ssh::command(&argv, true, [listener.accept()?.0, listener.accept()?.0]),
            true,
        )?;
        while !run.login(&site, None).await?.1 {
            if tokio::time::timeout(Duration::from_millis(100), client.child.wait()).await.is_ok() {
                return Err(Problem::new(format!(
                    "site {site}: the login failed: {}",
                    client.last_words().await
                )));
            }
        }
    }
    say(format_args!("site {site} is connected"));
    Ok(Exit::Success)
}
