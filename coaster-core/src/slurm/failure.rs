//! How a look-alike fails: in Slurm's words, and with its exit codes.

use std::fmt::Display;
use std::io::{self, Write};

use coaster_engine::problem::Problem;
use coaster_engine::text::printable;

pub(super) type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug, PartialEq)]
pub(super) struct Failure {
    /// Each with whether it is told as `sbatch: error: …`, or else as it is.
    lines: Vec<(String, bool)>,
    pub(super) code: u8,
}

impl Failure {
    pub(super) fn error(text: impl Display) -> Failure {
        let lines = text.to_string().lines().map(|line| (line.trim().to_owned(), true)).collect();
        Failure { lines, code: 1 }
    }

    pub(super) fn bare(text: impl Display) -> Failure {
        Failure { lines: vec![(text.to_string(), false)], code: 1 }
    }

    /// Whatever there was to say has been said.
    pub(super) fn silent(code: u8) -> Failure {
        Failure { lines: Vec::new(), code }
    }

    /// Of an option's value.
    pub(super) fn invalid(option: &str) -> Failure {
        Failure::error(format_args!("Invalid --{option} specification")).with_code(255)
    }

    pub(super) fn unsupported(what: impl Display) -> Failure {
        Failure::error(format_args!("{what} is not supported by coaster slurm"))
    }

    pub(super) fn with_code(self, code: u8) -> Failure {
        Failure { code, ..self }
    }

    pub(super) fn then(mut self, next: Failure) -> Failure {
        self.lines.extend(next.lines);
        self
    }

    pub(super) fn text(&self) -> String {
        Vec::from_iter(self.lines.iter().map(|(line, _)| line.as_str())).join("; ")
    }

    pub(super) fn tell(&self, tool: &str) {
        for (line, is_error) in &self.lines {
            tell(if *is_error { format!("{tool}: error: {line}") } else { line.clone() });
        }
    }
}

impl<E: Into<Problem>> From<E> for Failure {
    fn from(error: E) -> Failure {
        Failure::error(error.into())
    }
}

/// A line on stderr.
pub(super) fn tell(line: impl Display) {
    let _ = io::stderr().write_all(format!("{}\n", printable(&line.to_string())).as_bytes());
}

/// A reader that has seen enough, such as `head`, is no error.
pub(super) fn print(text: impl AsRef<[u8]>) -> Result<()> {
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
