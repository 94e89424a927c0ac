//! The files that a task names for its stdin, stdout and stderr.
//!
//! They are opened on another thread, since a file system may hang, and without blocking, since a
//! thread that waited for the other end of a FIFO could not be called back.

use std::fs::{DirBuilder, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bstr::BString;
use coaster_protocol::files::{Result, as_path};
use coaster_protocol::{Program, Streams};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tokio::net::unix::pipe::Receiver;
use tokio::time::{Instant, sleep};

use crate::environment::Seat;
use crate::threads::off_thread;

const PAUSE: Duration = Duration::from_millis(100);

/// Opened by the worker, these would be its own.
const OWN_STDIN: [&str; 2] = ["/dev/stdin", "/dev/fd/0"];
const OWN_STDOUT: [&str; 2] = ["/dev/stdout", "/dev/fd/1"];
const OWN_STDERR: [&str; 2] = ["/dev/stderr", "/dev/fd/2"];

#[derive(Default)]
pub(super) struct Redirections {
    pub(super) stdin: Option<File>,
    pub(super) stdout: Sink,
    pub(super) stderr: Sink,
}

#[derive(Default)]
pub(super) enum Sink {
    #[default]
    Captured,
    File(File),
    /// Wherever the other of the two goes, as with `2>&1`.
    Other,
}

struct Opened {
    file: File,
    facts: Metadata,
}

/// A missing stdin is looked for until `patience` is up, and so is the task's directory.
pub(super) async fn open(
    program: &Program,
    streams: &Streams,
    seat: &Seat,
    umask: u32,
    patience: Duration,
) -> Result<Redirections> {
    let deadline = Instant::now() + if seat.is_private { Duration::ZERO } else { patience };
    if program.cwd.is_some() {
        let found = open_when_there(seat.directory.clone(), OFlags::PATH, deadline).await;
        found.map_err(|why| format!("directory {}: {why}", seat.directory.display()))?;
    }
    let is_among = |names: [&str; 2], path: &BString| names.iter().any(|name| path == name);
    let stdin = match streams.stdin.as_ref().filter(|path| !is_among(OWN_STDIN, path)) {
        Some(path) => {
            Some(input(path, seat, deadline).await.map_err(|why| format!("stdin {path}: {why}"))?)
        }
        None => None,
    };
    let mut sinks = [Sink::Captured, Sink::Captured];
    let mut earlier: Option<Metadata> = None;
    let outputs = [
        ("stdout", &streams.stdout, OWN_STDOUT, OWN_STDERR),
        ("stderr", &streams.stderr, OWN_STDERR, OWN_STDOUT),
    ];
    for (sink, (name, path, itself, other)) in sinks.iter_mut().zip(outputs) {
        let Some(path) = path.as_ref().filter(|path| !is_among(itself, path)) else { continue };
        if is_among(other, path) {
            *sink = Sink::Other;
            continue;
        } else if seat.is_private && !is_kept(program, as_path(path)) {
            return Err(format!(
                "{name} {path} would be lost, since this site copies files; name it in `outputs` too"
            ));
        }
        let spared = stdin.as_ref().map(|stdin| stdin.facts.clone());
        let opened = output(&seat.directory, as_path(path), umask, spared).await;
        let Opened { file, facts } = opened.map_err(|why| format!("{name} {path}: {why}"))?;
        let is_shared = earlier.as_ref().is_some_and(|earlier| is_same(earlier, &facts));
        *sink = if is_shared { Sink::Other } else { Sink::File(file) };
        earlier = Some(facts);
    }
    let [stdout, stderr] = sinks;
    Ok(Redirections { stdin: stdin.map(|stdin| stdin.file), stdout, stderr })
}

/// Whether a file outlasts the task's private directory.
fn is_kept(program: &Program, path: &Path) -> bool {
    let whole = |path: &Path| Path::new("/").join(path);
    let mut outputs = program.files.iter().flat_map(|files| &files.outputs);
    path.is_absolute() || outputs.any(|output| whole(path).starts_with(whole(as_path(output))))
}

fn is_same(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

async fn input(name: &[u8], seat: &Seat, deadline: Instant) -> io::Result<Opened> {
    let path = seat.directory.join(as_path(name));
    let Opened { file, facts } = match open_when_there(path, OFlags::RDONLY, deadline).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound && seat.is_private => {
            let hint = "this site copies files, so name it in `inputs` too";
            return Err(io::Error::other(format!("{error}; {hint}")));
        }
        opened => opened?,
    };
    if facts.is_dir() {
        return Err(Errno::ISDIR.into());
    } else if !facts.file_type().is_fifo() {
        return Ok(Opened { file, facts });
    }
    // Until a writer has come, the task would read an end of file.
    let fifo = Receiver::from_file_unchecked(file)?;
    fifo.readable().await?;
    Ok(Opened { file: fifo.into_blocking_fd()?.into(), facts })
}

/// Tries again until the `deadline` while the file is missing, since NFS may show a new one late.
async fn open_when_there(path: PathBuf, flags: OFlags, deadline: Instant) -> io::Result<Opened> {
    let try_once = move || {
        open_at_once(&path, flags, 0).inspect_err(|_| {
            // This makes NFS forget that the name was missing.
            let _ = path.ancestors().skip(1).any(is_folder_open);
        })
    };
    loop {
        match off_thread(try_once.clone()).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound && Instant::now() < deadline => {
                sleep(PAUSE).await;
            }
            opened => return opened,
        }
    }
}

fn is_folder_open(path: &Path) -> bool {
    rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).is_ok()
}

/// Empties the file, unless it is the one to be `spared`.
async fn output(
    directory: &Path,
    name: &Path,
    umask: u32,
    spared: Option<Metadata>,
) -> io::Result<Opened> {
    let (directory, path) = (directory.to_owned(), directory.join(name));
    let try_once = move || {
        let allowed = !umask;
        let create = || open_at_once(&path, OFlags::WRONLY | OFlags::CREATE, 0o666 & allowed);
        let opened = create().or_else(|error| match path.parent() {
            // A task's own directory that is missing is a mistake.
            Some(folder) if error.kind() == io::ErrorKind::NotFound && directory.is_dir() => {
                DirBuilder::new()
                    .recursive(true)
                    .mode(0o777 & allowed)
                    .create(folder)
                    .and_then(|()| create())
            }
            _ => Err(error),
        });
        let opened = match opened {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NXIO) && is_fifo(&path) => {
                return Ok(None);
            }
            opened => opened?,
        };
        if opened.facts.is_file() && spared.is_some_and(|stdin| is_same(&stdin, &opened.facts)) {
            return Err(io::Error::other("it is the task's stdin too, and would be emptied"));
        } else if opened.facts.is_file() {
            opened.file.set_len(0)?;
        }
        Ok(Some(opened))
    };
    loop {
        match off_thread(try_once.clone()).await? {
            Some(opened) => return Ok(opened),
            // Nobody reads the FIFO yet.
            None => sleep(PAUSE).await,
        }
    }
}

fn is_fifo(path: &Path) -> bool {
    path.metadata().is_ok_and(|facts| facts.file_type().is_fifo())
}

fn open_at_once(path: &Path, flags: OFlags, mode: u32) -> io::Result<Opened> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK;
    let file = File::from(rustix::fs::open(path, flags, Mode::from_bits_truncate(mode))?);
    if !flags.contains(OFlags::PATH) {
        rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    }
    Ok(Opened { facts: file.metadata()?, file })
}
