//! The lines of a file, however it was saved, numbered and within the length limit.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bstr::{BString, ByteSlice};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::MAX_LINE;
use crate::problem::{At, Problem, Result};
use crate::text::decoded;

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

fn was_cut_short(line: &[u8]) -> bool {
    WAS_SIGNALLED.get().filter(|_| !line.ends_with(b"\n")).is_some_and(|flag| {
        // The writer's death may reach us before the signal does.
        std::thread::sleep(Duration::from_millis(100));
        flag.load(Ordering::SeqCst)
    })
}

pub(super) struct Lines {
    reader: BufReader<Box<dyn Read + Send>>,
    pub(super) name: String,
    number: u64,
    is_broken: bool,
}

impl Lines {
    /// `-` is standard input.
    pub(super) fn open(path: &Path) -> Result<Lines> {
        if path == "-" {
            return Ok(Lines::new("stdin".to_owned(), io::stdin()));
        }
        let remedy = "check the path; to run one command, write `coaster run -- COMMAND`";
        let file = File::open(path).map_err(|error| Problem::new(error).remedy(remedy));
        Ok(Lines::new(path.display().to_string(), file.at(path.display())?))
    }

    pub(super) fn new(name: String, source: impl Read + Send + 'static) -> Lines {
        let reader: Box<dyn Read + Send> = Box::new(decoded(source));
        Lines {
            reader: BufReader::with_capacity(64 << 10, reader),
            name,
            number: 0,
            is_broken: false,
        }
    }

    fn read(&mut self) -> Result<Option<BString>> {
        let mut line = Vec::new();
        let read = self.reader.by_ref().take(MAX_LINE as u64 + 2).read_until(b'\n', &mut line);
        if read.map_err(|error| Problem::new(error).remedy("give a readable text file"))? == 0 {
            return Ok(None);
        }
        if was_cut_short(&line) {
            return Err(Problem::new("a signal ended the input in the middle of this line"));
        }
        while line.pop_if(|byte| b"\r\n".contains(byte)).is_some() {}
        if line.len() > MAX_LINE {
            return Err(Problem::new("the line is longer than the limit of 1 MiB")
                .remedy("give one task a line, and put a long command into a script"));
        }
        if line.contains(&b'\r') {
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
