//! Input that must be read to its end before any task starts. A pipe may have none, so it is
//! copied aside first, which finds that out far sooner than making tasks of it would.

use std::io::{self, Read, Seek, Write};

use coaster_service::intake::MAX_LINE;
use tempfile::SpooledTempFile;

const MAX_LINES: usize = 10_000_000;
const MAX_BYTES: usize = 1 << 30;
const IN_MEMORY: usize = 1 << 20;

pub(super) fn scratch_file() -> SpooledTempFile {
    SpooledTempFile::new(IN_MEMORY)
}

pub(super) fn in_scratch(error: io::Error) -> io::Error {
    io::Error::other(format!("a temporary file in {}: {error}", std::env::temp_dir().display()))
}

/// Copies the pipe at the first read.
pub(super) struct WholePipe<R> {
    pipe: Option<R>,
    copy: SpooledTempFile,
    /// The bytes that may end a line.
    ends: &'static [u8],
}

impl<R: Read> WholePipe<R> {
    pub(super) fn new(pipe: R, ends: &'static [u8]) -> Self {
        WholePipe { pipe: Some(pipe), copy: scratch_file(), ends }
    }

    fn fill(&mut self, mut pipe: R) -> io::Result<()> {
        let mut buffer = vec![0; 64 << 10];
        let (mut lines, mut bytes, mut unbroken) = (0, 0, 0);
        // A line that is too long is refused when it is read.
        while unbroken <= 4 * MAX_LINE {
            let piece = match pipe.read(&mut buffer) {
                Ok(0) => break,
                Ok(length) => &buffer[..length],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            };
            let count = |&end| memchr::memchr_iter(end, piece).count();
            let ends = self.ends.iter().map(count).max().unwrap_or(0);
            lines += ends;
            bytes += piece.len();
            unbroken = if ends == 0 { unbroken + piece.len() } else { 0 };
            if lines > MAX_LINES || bytes > MAX_BYTES {
                let what = "more than the limit of 10 million lines or 1 GiB from a pipe";
                return Err(io::Error::new(io::ErrorKind::FileTooLarge, what));
            }
            self.copy.write_all(piece).map_err(in_scratch)?;
        }
        self.copy.rewind()
    }
}

impl<R: Read> Read for WholePipe<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(pipe) = self.pipe.take() {
            self.fill(pipe)?;
        }
        self.copy.read(buffer)
    }
}
