//! The scripts that Coaster would submit, as its dry run shows them.

use coaster_service::config::Settings;

use super::driver::prepare;
use super::{Suite, Trial};

pub(crate) struct Script {
    /// The submit command.
    pub(crate) command: Vec<String>,
    /// That of the job script.
    pub(crate) path: String,
    /// Its lines down to the last directive.
    pub(crate) header: Vec<String>,
    /// HTCondor's or GRAM's, which have no directives.
    pub(crate) description: Vec<String>,
    /// The command and every file.
    pub(crate) whole: String,
}

/// Absent unless the site's first pilots take just one call.
pub(crate) fn of(suite: &Suite, mut site: Settings) -> Trial<Option<Script>> {
    site.set("allocation", "static")?;
    site.set("arrays", true)?;
    let (_, mut command) = prepare(suite, &[site])?;
    let output = command.args(["--dry-run", "--", "true"]).output()?;
    suite.footprint.borrow_mut().note_calls(&String::from_utf8_lossy(&output.stderr));
    let shown = String::from_utf8_lossy(&output.stdout);
    let [_, call] = shown.split("\n$ ").collect::<Vec<_>>()[..] else { return Ok(None) };
    let description = call
        .split("\n--- ")
        .find_map(|file| file.split_once(".sh.sub\n").or(file.split_once(".sh.rsl\n")));
    let description =
        description.iter().flat_map(|file| file.1.lines()).map(String::from).collect();
    let mut lines = call.lines();
    Ok(Some(Script {
        command: lines.next().and_then(shlex::split).unwrap_or_default(),
        path: lines.next().unwrap_or_default().trim_start_matches("--- ").to_owned(),
        header: lines.take_while(|line| !line.starts_with("# ")).map(String::from).collect(),
        description,
        whole: format!("$ {}", call.trim_end()),
    }))
}
