//! Writing tasks' output, with a tag before each line if that is asked for.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use bstr::ByteSlice;
use coaster_engine::problem::Result;
use coaster_protocol::{AttemptId, Stream, TaskId};
use coaster_service::api::{Page, Piece, Row, Run};

use crate::phrases::one_cell;

/// One stream of one task, which comes in pieces that need not end with its lines.
#[derive(Default)]
pub(super) struct Tagged {
    tag: Option<String>,
    is_in_line: bool,
}

impl Tagged {
    pub(super) fn with(tag: Option<String>) -> Tagged {
        Tagged { tag, is_in_line: false }
    }

    pub(super) fn write(&mut self, to: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
        let Some(tag) = &self.tag else { return to.write_all(bytes) };
        for line in bytes.lines_with_terminator() {
            if !self.is_in_line {
                write!(to, "{tag}\t")?;
            }
            to.write_all(line)?;
            self.is_in_line = !line.ends_with(b"\n");
        }
        Ok(())
    }

    /// Ends a last line, so that the next tag begins one.
    pub(super) fn finish(&mut self, to: &mut impl Write) -> io::Result<()> {
        if std::mem::take(&mut self.is_in_line) { to.write_all(b"\n") } else { Ok(()) }
    }
}

/// Prints pages of output on our own stdout and stderr.
#[derive(Default)]
pub(super) struct PageWriter {
    /// Of the tasks in the next page. Absent if lines get none.
    tags: Option<BTreeMap<TaskId, String>>,
    /// What the last piece was of.
    current: Option<(AttemptId, Stream)>,
    lines: Tagged,
}

impl PageWriter {
    pub(super) fn new(is_tagged: bool) -> PageWriter {
        PageWriter { tags: is_tagged.then(BTreeMap::new), ..PageWriter::default() }
    }

    pub(super) fn is_in_stream(&self) -> bool {
        self.current.is_some()
    }

    /// Comes before each `write`.
    pub(super) async fn look_up_tags(&mut self, run: &mut Run, page: &Page) -> Result<()> {
        let Some(tags) = &mut self.tags else { return Ok(()) };
        tags.clear();
        for pieces in page.pieces.chunk_by(|a, b| a.attempt == b.attempt) {
            let task = pieces[0].attempt.task;
            tags.extend(run.row(task).await?.map(|row| (task, tag(row))));
        }
        Ok(())
    }

    pub(super) fn write(&mut self, page: &Page) -> io::Result<()> {
        let mut stdout = BufWriter::with_capacity(64 << 10, io::stdout().lock());
        let mut stderr = BufWriter::new(io::stderr());
        for &Piece { attempt, stream, ref bytes } in &page.pieces {
            if self.current != Some((attempt, stream)) {
                self.finish_stream(&mut stdout, &mut stderr)?;
                self.current = Some((attempt, stream));
                let tag = self.tags.as_ref().and_then(|tags| tags.get(&attempt.task));
                self.lines = Tagged::with(tag.cloned());
            }
            match stream {
                Stream::Stdout => self.lines.write(&mut stdout, bytes)?,
                Stream::Value => {}
                Stream::Stderr => {
                    stdout.flush()?;
                    self.lines.write(&mut stderr, bytes)?;
                }
            }
        }
        if !page.is_full {
            self.finish_stream(&mut stdout, &mut stderr)?;
        }
        stdout.flush().and(stderr.flush())
    }

    fn finish_stream(
        &mut self,
        stdout: &mut impl Write,
        stderr: &mut impl Write,
    ) -> io::Result<()> {
        match self.current.take() {
            Some((_, Stream::Stderr)) => self.lines.finish(stderr).and(stderr.flush()),
            _ => self.lines.finish(stdout),
        }
    }
}

/// Its items, as GNU parallel has it, or else its name or its command. It stays one cell of one line.
fn tag(row: Row) -> String {
    let text = match row.params.is_empty() {
        true => row.name.unwrap_or(row.command),
        false => Vec::from_iter(row.params.into_iter().map(|(_, value)| value)).join(" "),
    };
    one_cell(&text)
}
