//! The lines of a file, however it was saved, numbered and within the length limit.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bstr::{BString, ByteSlice};
use coaster_engine::problem::{At, Problem, Result};
use coaster_service::intake::MAX_LINE;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::spool::WholePipe;
use super::warnings::{Doubt, Warnings};
use crate::decoding::decoded;

static WAS_SIGNALLED: OnceLock<Arc<AtomicBool>> = OnceLock::new();

/// A signal that we survive may kill the writer of our stdin in mid-line, and half of
/// `rm -r data/tmp` must not run. Returns the flag that tells of one.
pub(crate) fn beware_of_signals() -> io::Result<&'static AtomicBool> {
    let flag = WAS_SIGNALLED.get_or_init(Arc::default);
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, flag.clone())?;
    }
    Ok(flag)
}

fn was_cut_short() -> bool {
    WAS_SIGNALLED.get().is_some_and(|flag| {
        // The writer's death may reach us before the signal does.
        std::thread::sleep(Duration::from_millis(100));
        flag.load(Ordering::SeqCst)
    })
}

pub(super) const LINE_ENDS: &[u8] = b"\r\n";

/// With its name for messages. `-` is standard input, which is taken as it comes if it `may_stream`.
pub(super) fn open(
    path: &Path,
    may_stream: bool,
    ends: &'static [u8],
) -> Result<(String, Box<dyn Read + Send>)> {
    let (name, file) = if path == "-" {
        ("stdin".to_owned(), io::stdin().as_fd().try_clone_to_owned().map(File::from))
    } else {
        (path.display().to_string(), File::open(path))
    };
    let remedy = "check the path; to run one command, write `coaster run -- COMMAND`";
    let file = file.map_err(|error| Problem::new(error).remedy(remedy)).at(&name)?;
    if (may_stream && path == "-") || file.metadata().is_ok_and(|file| file.is_file()) {
        return Ok((name, Box::new(file)));
    }
    Ok((name, Box::new(WholePipe::new(file, ends))))
}

pub(super) fn unreadable(error: io::Error) -> Problem {
    let remedy = match error.kind() {
        io::ErrorKind::FileTooLarge => "if it does end, save it to a file and give that",
        _ => "give a readable text file",
    };
    Problem::new(error).remedy(remedy)
}

pub(super) struct Lines {
    reader: BufReader<Box<dyn Read + Send>>,
    pub(super) name: String,
    number: u64,
    /// The byte that ends a line.
    end: u8,
    is_broken: bool,
    warnings: Warnings,
}

impl Lines {
    pub(super) fn open(path: &Path, may_stream: bool, warnings: &Warnings) -> Result<Lines> {
        let (name, source) = open(path, may_stream, LINE_ENDS)?;
        Ok(Lines::new(name, source, warnings))
    }

    /// As `find -print0` writes them. Every other byte is kept.
    pub(super) fn open_nul_ended(path: &Path, may_stream: bool, to: &Warnings) -> Result<Lines> {
        let (name, source) = open(path, may_stream, b"\0")?;
        Ok(Lines::ended_by(0, name, source, to))
    }

    pub(super) fn new(name: String, source: impl Read + Send + 'static, to: &Warnings) -> Lines {
        Lines::ended_by(b'\n', name, Box::new(decoded(source)), to)
    }

    fn ended_by(end: u8, name: String, source: Box<dyn Read + Send>, to: &Warnings) -> Lines {
        let reader = BufReader::with_capacity(64 << 10, source);
        Lines { reader, name, number: 0, end, is_broken: false, warnings: to.clone() }
    }

    fn read_raw(&mut self) -> io::Result<Vec<u8>> {
        let mut line = Vec::new();
        self.reader.by_ref().take(MAX_LINE as u64 + 2).read_until(self.end, &mut line)?;
        let is_whole_file = self.number == 1
            && self.end == b'\n'
            && line.trim_end_with(|last| "\r\n".contains(last)).contains(&b'\r')
            && (!line.ends_with(b"\n") || self.reader.fill_buf()?.is_empty());
        if !is_whole_file {
            return Ok(line);
        }
        self.warnings.once(Doubt::CarriageReturns, || {
            Problem::new("each carriage return is taken for the end of a line")
                .remedy("save the file with Unix or Windows line ends")
                .at(&self.name)
        });
        let rest = std::mem::replace(&mut self.reader, BufReader::new(Box::new(io::empty())));
        self.reader = BufReader::new(Box::new(io::Cursor::new(line).chain(rest)));
        self.end = b'\r';
        self.read_raw()
    }

    fn read(&mut self) -> Result<Option<BString>> {
        let mut line = self.read_raw().map_err(unreadable)?;
        if line.is_empty() {
            return Ok(None);
        }
        if !line.ends_with(&[self.end]) && was_cut_short() {
            return Err(Problem::new("a signal ended the input in the middle of this line"));
        }
        let ends = if self.end == 0 { b"\0" } else { LINE_ENDS };
        while line.pop_if(|byte| ends.contains(byte)).is_some() {}
        if line.len() > MAX_LINE {
            return Err(Problem::new("the line is longer than the limit of 1 MiB")
                .remedy("give one task a line, and put a long command into a script"));
        }
        if self.end == 0 {
            return Ok(Some(line.into()));
        }
        if line.find_byteset(LINE_ENDS).is_some() {
            return Err(Problem::new("the line holds a carriage return with no line feed")
                .remedy("save the file with Unix or Windows line ends"));
        }
        // Joining files that were saved on Windows leaves their marks in the middle.
        Ok(Some(line.strip_prefix("\u{feff}".as_bytes()).map(Vec::from).unwrap_or(line).into()))
    }
}

/// Yields the lines that are not blank, and nothing after an error.
impl Iterator for Lines {
    type Item = Result<(u64, BString)>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.is_broken {
            self.number += 1;
            match self.read() {
                Ok(Some(line)) if self.end != 0 && line.trim_ascii().is_empty() => {}
                Ok(line) => return Some(Ok((self.number, line?))),
                Err(problem) => {
                    self.is_broken = true;
                    return Some(Err(problem.at(format_args!("{}:{}", self.name, self.number))));
                }
            }
        }
        None
    }
}

pub(super) fn is_comment(line: &[u8]) -> bool {
    line.trim_ascii_start().starts_with_str("#")
}
