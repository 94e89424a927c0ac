//! The folder of look-alikes: links to `coaster` under Slurm's names, and one to their run. They
//! find the run by where they were started from, so no client's scrubbing of variables can lose it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use coaster_protocol::variables::LOOK_ALIKES;
use coaster_service::api::RunDir;
use coaster_service::scheduler::without_look_alikes;

use super::failure::{Failure, Result};

/// The last three only refuse. The real ones would take our ids for those of other jobs.
pub(super) const NAMES: [&str; 12] = [
    "sbatch", "squeue", "sacct", "scancel", "scontrol", "sinfo", "sacctmgr", "sshare", "srun",
    "sstat", "sbcast", "seff",
];

const RUN_LINK: &str = ".run";

/// Makes the folder within `parent`, or brings it up to date. Others may be using it.
pub(crate) fn make(parent: &Path, program: &Path, run: &Path) -> io::Result<PathBuf> {
    let folder = parent.join(LOOK_ALIKES);
    fs::create_dir_all(&folder)?;
    for (name, target) in NAMES.map(|name| (name, program)).into_iter().chain([(RUN_LINK, run)]) {
        if !fs::read_link(folder.join(name)).is_ok_and(|old| old == target) {
            let draft = folder.join(format!(".{:016x}", fastrand::u64(..)));
            symlink(target, &draft)?;
            fs::rename(draft, folder.join(name))?;
        }
    }
    Ok(folder)
}

/// `path`, with this folder in front and no other of its kind.
pub(crate) fn first_on(folder: &Path, path: Option<&OsStr>) -> io::Result<OsString> {
    let rest = without_look_alikes(path.unwrap_or("/usr/local/bin:/usr/bin:/bin".as_ref()));
    let folders = [folder.to_owned()].into_iter().chain(std::env::split_paths(&rest));
    let has_colon = |_| format!("{} has a colon, so it cannot be on PATH", folder.display());
    std::env::join_paths(folders).map_err(has_colon).map_err(io::Error::other)
}

/// The one that this process was started from, if any.
pub(super) fn own() -> Option<&'static Path> {
    let started = Path::new(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()));
    started.parent().filter(|folder| folder.ends_with(LOOK_ALIKES))
}

pub(super) fn run() -> Result<RunDir> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = || std::env::split_paths(&path).find(|folder| folder.ends_with(LOOK_ALIKES));
    let folder = own().map(Path::to_owned).or_else(on_path).ok_or_else(|| {
        Failure::error("this is Coaster's look-alike, which works under `coaster slurm -- COMMAND`")
    })?;
    let run = fs::read_link(folder.join(RUN_LINK))?;
    let run = if run.is_absolute() { &run } else { folder.parent().unwrap_or(&run) };
    RunDir::find(Some(run)).map_err(|_| {
        let why = format!(
            "no run is at {}; a job on a remote site cannot reach its service",
            run.display()
        );
        Failure::error(format_args!("Unable to contact slurm controller (connect failure)\n{why}"))
    })
}

/// Names each in the run's log, the first time that it is given.
pub(super) fn log_ignored(tool: &str, options: &[&str]) {
    let Some(run) = options.first().and_then(|_| run().ok()) else { return };
    for option in options {
        let mark = run.path().join(LOOK_ALIKES).join(format!(".ignored-{tool}-{option}"));
        if File::create_new(mark).is_ok()
            && let Ok(mut log) = File::options().append(true).create(true).open(run.log())
        {
            let line = format!("coaster: {tool} --{option} only steers Slurm, and is ignored\n");
            let _ = log.write_all(line.as_bytes());
        }
    }
}
