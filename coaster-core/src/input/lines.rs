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
    /// `-` is standard input, which is taken as it comes if it `may_stream`.
    pub(super) fn open(path: &Path, may_stream: bool, warnings: &Warnings) -> Result<Lines> {
        let (name, file) = if path == "-" {
            ("stdin".to_owned(), io::stdin().as_fd().try_clone_to_owned().map(File::from))
        } else {
            (path.display().to_string(), File::open(path))
        };
        let remedy = "check the path; to run one command, write `coaster run -- COMMAND`";
        let file = file.map_err(|error| Problem::new(error).remedy(remedy)).at(&name)?;
        if (may_stream && path == "-") || file.metadata().is_ok_and(|file| file.is_file()) {
            return Ok(Lines::new(name, file, warnings));
        }
        Ok(Lines::new(name, WholePipe::new(file), warnings))
    }

    pub(super) fn new(name: String, source: impl Read + Send + 'static, to: &Warnings) -> Lines {
        let reader: Box<dyn Read + Send> = Box::new(decoded(source));
        Lines {
            reader: BufReader::with_capacity(64 << 10, reader),
            name,
            number: 0,
            end: b'\n',
            is_broken: false,
            warnings: to.clone(),
        }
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
        let mut line = self.read_raw().map_err(|error| match error.kind() {
            io::ErrorKind::FileTooLarge => {
                Problem::new(error).remedy("if it does end, save it to a file and give that")
            }
            _ => Problem::new(error).remedy("give a readable text file"),
        })?;
        if line.is_empty() {
            return Ok(None);
        }
        if !line.ends_with(&[self.end]) && was_cut_short() {
            return Err(Problem::new("a signal ended the input in the middle of this line"));
        }
        while line.pop_if(|byte| b"\r\n".contains(byte)).is_some() {}
        if line.len() > MAX_LINE {
            return Err(Problem::new("the line is longer than the limit of 1 MiB")
                .remedy("give one task a line, and put a long command into a script"));
        }
        if line.find_byteset(b"\r\n").is_some() {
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
                Ok(Some(line)) if line.trim_ascii().is_empty() => {}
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
