//! A table's text as rows of cells, each with its line.

use std::io::{self, Read};

use bstr::ByteSlice;
use coaster_engine::problem::{At, Problem, Result};
use coaster_service::intake::MAX_LINE;

use crate::decoding::decoded;
use crate::input::lines::unreadable;

/// So much of a file is looked at to choose its delimiter, and is read ahead after that.
const SAMPLE: usize = 64 << 10;
/// Of two that suit a file equally, the later is less likely to be part of a cell.
const DELIMITERS: [u8; 3] = *b",;\t";

/// The rows that are not empty, header and all.
pub(super) struct Rows {
    pub(super) name: String,
    reader: csv::Reader<Recorder>,
    record: csv::ByteRecord,
    pub(super) delimiter: u8,
    /// Where the last row began, and where the next may.
    pub(super) line: u64,
    next_line: u64,
    was_return: bool,
}

impl Rows {
    pub(super) fn new(name: String, source: impl Read + Send + 'static) -> Result<Rows> {
        let (mut source, mut sample) = (decoded(source), Vec::new());
        let read = source.by_ref().take(SAMPLE as u64).read_to_end(&mut sample);
        read.map_err(unreadable).at(&name)?;
        let delimiter = match stated_delimiter(&sample) {
            Some((delimiter, length)) => {
                sample.drain(..length);
                delimiter
            }
            None => DELIMITERS.into_iter().max_by_key(|&it| fit(&sample, it)).unwrap_or(b','),
        };
        let source = Box::new(io::Cursor::new(sample).chain(source));
        let reader =
            dialect(delimiter).from_reader(Recorder { source, ahead: Vec::new(), taken: 0 });
        let record = csv::ByteRecord::new();
        Ok(Rows { name, reader, record, delimiter, line: 1, next_line: 1, was_return: false })
    }

    pub(super) fn place(&self) -> String {
        format!("{}:{}", self.name, self.line)
    }

    pub(super) fn next(&mut self) -> Result<Option<Vec<String>>> {
        loop {
            let start = self.reader.position().byte();
            let found = self.reader.read_byte_record(&mut self.record);
            let length = (self.reader.position().byte() - start) as usize;
            let text = self.reader.get_mut().take_text(length);
            let blank = text.iter().take_while(|byte| b"\r\n".contains(byte)).count();
            self.count_lines(&text[..blank]);
            self.line = self.next_line;
            self.count_lines(&text[blank..]);
            if length - blank > MAX_LINE {
                return Err(Problem::new("the row is longer than the limit of 1 MiB")
                    .remedy("check that its double quotes are closed"));
            } else if !found.map_err(|error| unreadable(error.into()))? {
                return Ok(None);
            }
            self.check_quotes(&text[blank..])?;
            let cells = self.record.iter().map(|cell| tidy(cell, &text));
            let cells = cells.collect::<Result<Vec<String>>>()?;
            if cells.iter().any(|cell| !cell.trim().is_empty()) {
                return Ok(Some(cells));
            }
        }
    }

    /// The parser takes both of these mistakes for text.
    fn check_quotes(&self, row: &[u8]) -> Result<()> {
        let is_late = |cell: &[u8]| {
            cell.starts_with(b" ")
                && cell.trim_ascii_start().starts_with(b"\"")
                && !row.contains_str(opened(cell))
        };
        if self.record.iter().any(is_late) {
            return Err(Problem::new("a space stands before a cell's opening quote")
                .remedy("remove it, or the quotes would be part of the cell"));
        }
        let before =
            self.record.iter().next_back().and_then(|last| row.strip_suffix(&opened(last)[..]));
        if before.is_some_and(|before| before.last().is_none_or(|it| *it == self.delimiter)) {
            return Err(unclosed());
        }
        Ok(())
    }

    /// The parser's own count misses lone carriage returns, and lags after CRLF.
    fn count_lines(&mut self, text: &[u8]) {
        for &byte in text {
            self.next_line += u64::from(byte == b'\r' || (byte == b'\n' && !self.was_return));
            self.was_return = byte == b'\r';
        }
    }
}

/// Spaces around a cell count only within quotes. `row` is the text that it was parsed from.
fn tidy(cell: &[u8], row: &[u8]) -> Result<String> {
    let Some(text) = cell.to_str().ok().filter(|text| !text.contains('\0')) else {
        return Err(Problem::new("this is not UTF-8 text").remedy("save the table as CSV UTF-8"));
    };
    let has_break = text.contains(['\r', '\n']);
    if !has_break && text.trim() == text {
        Ok(text.to_owned())
    } else if row.contains_str([&opened(cell)[..], b"\""].concat()) {
        Ok(text.replace("\r\n", "\n"))
    } else if has_break {
        Err(unclosed())
    } else {
        Ok(text.trim().to_owned())
    }
}

/// The cell as it is written in quotes, up to the closing one.
fn opened(cell: &[u8]) -> Vec<u8> {
    [b"\"", &cell.replace("\"", "\"\"")[..]].concat()
}

fn unclosed() -> Problem {
    Problem::new("a double quote is not closed, so a cell runs on past its row")
        .remedy(r#"end the cell with ", and write a quote within it as """#)
}

fn dialect(delimiter: u8) -> csv::ReaderBuilder {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).buffer_capacity(SAMPLE);
    builder
}

/// Of Excel's first line `sep=;`, with that line's length.
fn stated_delimiter(sample: &[u8]) -> Option<(u8, usize)> {
    let line = &sample[..sample.find_byteset(b"\r\n")?];
    match line.trim_with(|end| end == '"').split_at_checked(4)? {
        (key, &[delimiter]) if key.eq_ignore_ascii_case(b"sep=") => Some((delimiter, line.len())),
        _ => None,
    }
}

/// How many rows a delimiter gives the header's width. One that the header lacks does not fit, but
/// a comma is still the delimiter of a single column.
fn fit(sample: &[u8], delimiter: u8) -> usize {
    let rows = dialect(delimiter).from_reader(sample).into_byte_records().flatten();
    let rows = rows.filter(|row| !row.as_slice().trim_ascii().is_empty());
    let widths = Vec::from_iter(rows.map(|row| row.len()));
    match widths.first() {
        Some(header @ 2..) => 1 + widths.iter().filter(|width| *width == header).count(),
        _ => usize::from(delimiter == b','),
    }
}

/// Keeps the text that the parser has read, and ends the input once that is too much for one row.
struct Recorder {
    source: Box<dyn Read + Send>,
    ahead: Vec<u8>,
    taken: usize,
}

impl Recorder {
    fn take_text(&mut self, length: usize) -> Vec<u8> {
        self.taken += length;
        self.ahead[self.taken - length..self.taken].to_vec()
    }
}

impl Read for Recorder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.ahead.drain(..std::mem::take(&mut self.taken));
        if self.ahead.len() > 2 * MAX_LINE {
            return Err(io::Error::other("no row ends within 1 MiB"));
        }
        let length = self.source.read(buffer)?;
        self.ahead.extend(&buffer[..length]);
        Ok(length)
    }
}
