//! A task's declared files where nothing is copied: they must be there, and be the task's own.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bstr::BString;
use coaster_protocol::Program;
use coaster_protocol::files::{Result, as_path};
use tokio::time::{Instant, sleep};
use walkdir::WalkDir;

/// A new file can be this slow to show on another NFS client.
pub(crate) const LATENESS: Duration = Duration::from_secs(10);

/// Of a folder, only so many files are looked at.
const MOST_FILES: usize = 10_000;

/// Whether what the task needs before its start is there.
pub(crate) fn check_inputs(directory: &Path, program: &Program) -> Result<()> {
    if program.cwd.is_some() {
        directory
            .metadata()
            .map_err(|error| format!("directory {}: {error}", directory.display()))?;
    }
    program.files.iter().try_for_each(|files| check_present(directory, "input", &files.inputs))
}

pub(crate) async fn await_inputs(
    directory: PathBuf,
    program: &Program,
    patience: Duration,
) -> Result<()> {
    let deadline = Instant::now() + patience;
    loop {
        // Opening a folder makes NFS forget that a name in it was missing.
        let inputs = program.files.iter().flat_map(|files| &files.inputs);
        let mut may_come = false;
        for path in inputs.map(|input| directory.join(as_path(input))).chain([directory.clone()]) {
            may_come |= path.try_exists().is_ok_and(|exists| !exists);
            let _ = path.ancestors().skip(1).any(|folder| std::fs::File::open(folder).is_ok());
        }
        match check_inputs(&directory, program) {
            Err(_) if may_come && Instant::now() < deadline => sleep(patience / 40).await,
            verdict => return verdict,
        }
    }
}

pub(crate) fn check_present(directory: &Path, kind: &str, paths: &[BString]) -> Result<()> {
    paths.iter().try_for_each(|path| {
        let found = directory.join(as_path(path)).metadata();
        found.map(drop).map_err(|error| format!("{kind} {path}: {error}"))
    })
}

/// When each output last changed, if it is there. It is compared only with itself, never a clock.
#[derive(PartialEq)]
pub(crate) struct Versions(Vec<Option<(i64, i64, u64)>>);

impl Versions {
    pub(crate) fn of(directory: &Path, outputs: &[BString]) -> Versions {
        let version = |path: &BString| {
            let found = WalkDir::new(directory.join(as_path(path))).follow_links(true).into_iter();
            let files = found.take(MOST_FILES).filter_map(|entry| entry.ok()?.metadata().ok());
            files.map(|file| (file.ctime(), file.ctime_nsec(), file.size())).max()
        };
        Versions(outputs.iter().map(version).collect())
    }

    /// What is odd about the files of a task that has succeeded.
    pub(crate) fn doubt(&self, directory: &Path, program: &Program) -> Option<String> {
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
