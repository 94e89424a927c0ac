//! A task's declared files where nothing is copied: they must be there, and be the task's own.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use coaster_protocol::Program;
use coaster_protocol::files::{Result, as_path};
use tokio::time::{Instant, sleep};
use walkdir::WalkDir;

use crate::threads::off_thread;

/// Of a folder, only so many files are looked at.
const MOST_FILES: usize = 10_000;

/// Waits for what the task needs before its start, and notes what its outputs are like by then.
pub(super) async fn await_inputs(
    directory: PathBuf,
    program: Arc<Program>,
    patience: Duration,
) -> Result<Versions> {
    let deadline = Instant::now() + patience;
    let look = move || {
        let may_come = !patience.is_zero() && refresh(&directory, &program);
        let found = check_inputs(&directory, &program);
        (may_come, found.map(|()| Versions::of(&directory, outputs(&program))))
    };
    loop {
        match off_thread(look.clone()).await {
            (true, Err(_)) if Instant::now() < deadline => sleep(patience / 40).await,
            (_, verdict) => return verdict,
        }
    }
}

fn inputs(program: &Program) -> &[BString] {
    program.files.as_ref().map_or(&[], |files| &files.inputs)
}

pub(super) fn outputs(program: &Program) -> &[BString] {
    program.files.as_ref().map_or(&[], |files| &files.outputs)
}

/// Makes NFS forget that names were missing, by opening their folders. Returns whether one is.
fn refresh(directory: &Path, program: &Program) -> bool {
    let paths = inputs(program).iter().map(|input| directory.join(as_path(input)));
    let mut is_any_missing = false;
    for path in paths.chain([directory.to_owned()]) {
        is_any_missing |= path.try_exists().is_ok_and(|exists| !exists);
        let _ = path.ancestors().skip(1).any(|folder| std::fs::File::open(folder).is_ok());
    }
    is_any_missing
}

fn check_inputs(directory: &Path, program: &Program) -> Result<()> {
    if program.cwd.is_some() {
        directory
            .metadata()
            .map_err(|error| format!("directory {}: {error}", directory.display()))?;
    }
    check_present(directory, "input", inputs(program))
}

fn check_present(directory: &Path, kind: &str, paths: &[BString]) -> Result<()> {
    paths.iter().try_for_each(|path| {
        let found = directory.join(as_path(path)).metadata();
        found.map(drop).map_err(|error| format!("{kind} {path}: {error}"))
    })
}

/// When each output last changed, if it is there. It is compared only with itself, never a clock.
#[derive(Clone)]
pub(super) struct Versions(Vec<Option<(i64, i64, u64)>>);

impl Versions {
    fn of(directory: &Path, outputs: &[BString]) -> Versions {
        let version = |path: &BString| {
            let found = WalkDir::new(directory.join(as_path(path))).follow_links(true).into_iter();
            let files = found.take(MOST_FILES).filter_map(|entry| entry.ok()?.metadata().ok());
            files.map(|file| (file.ctime(), file.ctime_nsec(), file.size())).max()
        };
        Versions(outputs.iter().map(version).collect())
    }

    /// For a task that has succeeded: fails if an output is missing, and says what else is odd.
    pub(super) fn check_outputs(
        &self,
        directory: &Path,
        program: &Program,
    ) -> Result<Option<String>> {
        check_present(directory, "output", outputs(program))?;
        Ok(self.doubt(directory, program))
    }

    fn doubt(&self, directory: &Path, program: &Program) -> Option<String> {
        let files = program.files.as_ref()?;
        let now = Versions::of(directory, &files.outputs);
        if let Some(place) = self.0.iter().zip(&now.0).position(|(before, now)| before == now) {
            let path = &files.outputs[place];
            return Some(format!("output {path} was there before, and the task did not write it"));
        }
        let root = directory.canonicalize().ok()?;
        let leads_out = |path: &&BString| {
            directory.join(as_path(path)).canonicalize().is_ok_and(|real| !real.starts_with(&root))
        };
        let path = files.outputs.iter().chain(&files.inputs).find(leads_out)?;
        Some(format!("{path} leads out of the task's directory, through a link"))
    }
}
