//! `coaster run FILE --dir RUN` for the run that was started from this file, which has been edited.

use std::path::{Path, PathBuf};

use coaster_engine::problem::Result;
use coaster_engine::task::Requirements;
use coaster_engine::text::{count, quote};
use coaster_service::api::RunDir;
use coaster_service::driver::{Changes, Mended, Note, Prepared, Purpose, Vacant};
use coaster_service::place;

use super::intake::{self, Intake};
use super::resume::reopen;
use super::start::{CoreArgs, Invocation, prepare, unless_interrupted};
use super::{drift, say};
use crate::input::Tasks;

pub(super) struct Earlier {
    dir: RunDir,
    run: Vacant,
}

/// The run in `dir`, if it has ended and was started from here with one of these files. Any other
/// is refused as being in use, so that a mistyped `--dir` costs nobody their results.
pub(super) async fn run_of(dir: Option<&Path>, files: &[PathBuf]) -> Result<Option<Earlier>> {
    let dir = dir.filter(|_| !files.is_empty()).and_then(|dir| RunDir::find(Some(dir)).ok());
    let Some(dir) = dir.filter(|dir| !dir.is_unstarted()) else { return Ok(None) };
    let Ok(run) = Vacant::confirm(&dir).await else { return Ok(None) };
    let (then, now) = (
        run.note::<Vec<(String, String)>>(Note::TaskFiles)?.unwrap_or_default(),
        drift::digests(files),
    );
    let is_its_file = now.iter().any(|(path, _)| then.iter().any(|(other, _)| other == path));
    let directory =
        run.note::<Invocation>(Note::Invocation)?.map(|invocation| invocation.directory);
    let is_its_own = is_its_file && directory == Some(place::directory()?);
    if is_its_own && then == now {
        return Err(dir.in_use().remedy(format!(
            "its task file has not changed: `coaster resume --failed {}` does what is left, and a new --dir all of it",
            quote(dir.to_string())
        )));
    }
    Ok(is_its_own.then_some(Earlier { dir, run }))
}

pub(super) async fn mend(
    Earlier { dir, run }: Earlier,
    tasks: Tasks,
    defaults: Requirements,
    files: Vec<PathBuf>,
    core: &CoreArgs,
) -> Result<Prepared> {
    let opening =
        reopen(run, core, &Changes { purpose: Purpose::Mend, ..Changes::default() }, false)?;
    let preparing = async {
        let whole = Tasks { is_stdin: false, ..tasks };
        let Intake { opening, mended, .. } = intake::read(whole, defaults, files, opening).await?;
        let Mended { new, changed, outdated, removed, kept } = mended.unwrap_or_default();
        let prepared = prepare(opening).await?;
        let kinds = [
            (new, "new"),
            (changed, "changed"),
            (outdated, "out of date"),
            (removed, "gone from the file"),
        ];
        let kinds = kinds
            .iter()
            .filter(|(number, _)| *number > 0)
            .map(|(number, kind)| format!(", {number} {kind}"));
        say(format_args!(
            "{dir}: {} done already{}",
            count(kept, "task"),
            String::from_iter(kinds)
        ));
        Ok(prepared)
    };
    unless_interrupted(preparing, || ()).await
}
