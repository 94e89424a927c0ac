//! What has changed since a run was started, and is not being used: its task files, and the
//! user's environment.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bstr::{BStr, ByteSlice};
use coaster_engine::problem::Result;
use coaster_engine::text::quote;
use coaster_protocol::Context;
use coaster_protocol::variables::{Names, SESSION};
use coaster_service::api::RunDir;
use coaster_service::driver::{Note, Opening, Vacant};
use coaster_service::place;
use coaster_service::scheduler::Surroundings;

use super::say;
use crate::input::Source;

const NAMES_SHOWN: usize = 8;

/// Like the session's, these differ from one shell to the next, and a user means nothing by them.
const OF_THE_SHELL: Names = Names(
    "_ PWD OLDPWD SHLVL TERM TERM_* TERMCAP COLORTERM COLUMNS LINES LS_COLORS HOSTNAME MAIL \
     KRB5CCNAME MOTD_SHOWN PS1 SSH_* DBUS_* TMUX* VSCODE_*",
);

/// The files that the tasks or their items come from.
pub(super) fn files_of(source: &Source) -> Vec<PathBuf> {
    let mut files = source.paths();
    files.retain(|path| path != "-" && !path.starts_with("/dev") && !path.starts_with("/proc"));
    files
}

/// Absent for what cannot be read again, such as a pipe.
fn digest(path: &Path) -> Option<String> {
    let file = std::fs::File::open(Some(path).filter(|path| path.is_file())?).ok()?;
    Some(blake3::Hasher::new().update_reader(file).ok()?.finalize().to_string())
}

pub(super) fn digests(files: &[PathBuf]) -> Vec<(String, String)> {
    let noted = files
        .iter()
        .filter_map(|path| Some((place::absolute(path).ok()?.to_str()?.to_owned(), digest(path)?)));
    noted.collect()
}

pub(super) fn warn_of_files(run: &Vacant, dir: &RunDir) -> Result<()> {
    for (path, then) in run.note::<Vec<(String, String)>>(Note::TaskFiles)?.unwrap_or_default() {
        if digest(Path::new(&path)).is_some_and(|now| now != then) {
            say(format_args!(
                "warning: {} has changed, and is not read again: the run keeps the commands that it \
                 started with\n  help: to use it, give it to a new `coaster run` with `--dir {}`, which skips what is done",
                quote(path),
                quote(dir.to_string())
            ));
        }
    }
    Ok(())
}

fn chosen(context: &Context) -> BTreeMap<&BStr, &BStr> {
    let chosen =
        context.env.iter().filter(|(name, _)| !SESSION.has(name) && !OF_THE_SHELL.has(name));
    chosen.map(|(name, value)| (name.as_bstr(), value.as_bstr())).collect()
}

/// Gives pilots the stored environment too. Names what differs, and never shows a
/// value, which may be a secret.
pub(super) fn keep_environment(run: &mut Opening) -> Result<()> {
    let mut kept = None;
    let (context, mut changed) = (crate::context::context()?, BTreeSet::new());
    let now = chosen(&context);
    run.review_contexts(|stored| {
        kept.get_or_insert_with(|| Surroundings::stored(&stored.env));
        let then = chosen(stored);
        let names = now.keys().chain(then.keys()).filter(|&name| now.get(name) != then.get(name));
        changed.extend(names.map(|name| name.to_string()));
        None
    })?;
    if let Some(kept) = kept {
        run.surroundings = kept;
    }
    if changed.is_empty() {
        return Ok(());
    }
    let mut names = Vec::from_iter(changed.iter().take(NAMES_SHOWN).cloned()).join(", ");
    if changed.len() > NAMES_SHOWN {
        names += &format!(" and {} more", changed.len() - NAMES_SHOWN);
    }
    say(format_args!(
        "warning: your environment has changed ({names}), and is not being used: tasks keep the one \
         that the run started with\n  help: to use it, resume with --current-env"
    ));
    Ok(())
}

/// Tasks keep their directory, and so the variable that names it.
pub(super) fn take_environment(run: &mut Opening) -> Result<()> {
    let mut now = crate::context::context()?;
    now.env.retain(|(name, _)| name != "PWD");
    run.review_contexts(|stored| {
        let mut new = now.clone();
        new.env.extend(stored.env.iter().filter(|(name, _)| name == "PWD").cloned());
        Some(new)
    })
}
