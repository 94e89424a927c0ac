//! Paths as the user gave them, links and all, since a link may lead elsewhere on another node.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

static DIRECTORY_NAME: OnceLock<PathBuf> = OnceLock::new();
static PROGRAM: OnceLock<PathBuf> = OnceLock::new();

fn identity(file: Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

fn is_same(one: &Path, other: &Path) -> bool {
    let [one, other] = [one, other].map(|path| fs::metadata(path).ok().map(identity));
    one.is_some() && one == other
}

/// The current directory, by the shell's name for it.
pub fn directory() -> io::Result<PathBuf> {
    let mut names =
        DIRECTORY_NAME.get().cloned().into_iter().chain(env::var_os("PWD").map(PathBuf::from));
    names
        .find(|name| name.is_absolute() && is_same(name, Path::new(".")))
        .map_or_else(env::current_dir, Ok)
}

/// Gives a name to try for the current directory before the shell's.
pub(crate) fn prefer_name(name: &Path) {
    let _ = DIRECTORY_NAME.set(name.to_owned());
}

pub fn enter(directory: &Path) -> io::Result<()> {
    // Its name may be relative to the directory that is left.
    let _ = program();
    prefer_name(directory);
    env::set_current_dir(directory)
}

pub fn absolute(path: &Path) -> io::Result<PathBuf> {
    if path.is_absolute() || path.as_os_str().is_empty() {
        return std::path::absolute(path);
    }
    std::path::absolute(directory()?.join(path))
}

/// This program, by the name that it was started with.
pub fn program() -> io::Result<PathBuf> {
    if let Some(known) = PROGRAM.get() {
        return Ok(known.clone());
    }
    let real = env::current_exe()?;
    let name = PathBuf::from(env::args_os().next().unwrap_or_default());
    let folders = match name.components().count() {
        1 => env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect(),
        _ => vec![PathBuf::new()],
    };
    let named = folders.iter().map(|folder| folder.join(&name)).find(|path| is_same(path, &real));
    // A path under /proc or /dev means something else in every process.
    let named = named.filter(|path| !path.starts_with("/proc") && !path.starts_with("/dev/fd"));
    let path = named.map_or(Ok(real), |path| absolute(&path))?;
    Ok(PROGRAM.get_or_init(|| path).clone())
}

/// Whether a file that we hold open has lost its name. A passing fault of the disk does not count.
pub(crate) fn is_replaced(held: &File, now_there: io::Result<Metadata>) -> bool {
    match now_there.and_then(|there| Ok(identity(there) != identity(held.metadata()?))) {
        Ok(differs) => differs,
        Err(error) => matches!(
            error.kind(),
            ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::StaleNetworkFileHandle
        ),
    }
}

/// A temporary folder that nobody else can enter.
pub fn private_tempdir() -> io::Result<tempfile::TempDir> {
    let mode = fs::Permissions::from_mode(0o700);
    tempfile::Builder::new().prefix("coaster-").permissions(mode).tempdir()
}
