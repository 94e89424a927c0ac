//! Shell text that takes the way into a run to a machine that does not see its directory.

use std::io;

use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::site::Site;
use coaster_engine::text::quote;
use coaster_protocol::access::Access;

use super::script::{PASS_SIGNALS_ON, note_names, setup_lines};
use crate::place;

/// Writes a copy of the folder into `./access`. A builtin prints the key, so no process shows it.
pub(crate) fn unpack_access(access: &Access) -> io::Result<String> {
    let (key, owner) = (quote(access.pem()?), quote(serde_json::to_string(&access.owner()?.1)?));
    Ok(format!(
        "mkdir -p -m 700 access && printf %s {key} >access/key && printf %s {owner} >access/owner.1 || exit\n"
    ))
}

/// A script that starts a worker of a manual site, on any machine that has this program. Its
/// arguments are the worker's.
pub fn invitation(site: &Site, access: &Access) -> Result<String> {
    let text = |path: &std::path::Path| {
        let problem = || Problem::new("the script needs a path in UTF-8").at(path.display());
        path.to_str().map(quote).ok_or_else(problem)
    };
    let (folder, program) = (text(&place::absolute(&access.0)?)?, text(&place::program()?)?);
    let unpack = unpack_access(access).at(access.0.display())?;
    let names = if site.setup.is_empty() { String::new() } else { note_names(site) + "\n" };
    let (setup, name, patience) = (setup_lines(site), &site.name, site.orphan_timeout.0.as_secs());
    // All is in braces, so that bash has read it before a task could, if it comes on stdin.
    Ok(format!(
        r#"#!/bin/bash
# Joins this machine to a run of Coaster. Whoever has this text can take and answer its tasks.
{{
coaster_program=$(type -P "${{COASTER:-coaster}}" {program} | head -n 1)
[ "$coaster_program" ] || {{ echo 'coaster: not on PATH here; install it, or name it in $COASTER' >&2; exit 127; }}
[[ $coaster_program = /* ]] || coaster_program=$PWD/$coaster_program
coaster_home=$(mktemp -d) || exit
trap 'rm -r "$coaster_home"' EXIT
(cd "$coaster_home" || exit
{unpack}) || exit
coaster_options=(--apart --access "$coaster_home/access" "$@")
cmp -s {folder}/key "$coaster_home/access/key" && coaster_options=(--access {folder} "$@")
{names}{setup}"$coaster_program" worker --site {name} --orphan-timeout {patience} "${{coaster_options[@]}}"{PASS_SIGNALS_ON}
}} </dev/null
"#
    ))
}
