//! A CSV or TSV file with a header, as spreadsheets save it.

use std::collections::BTreeSet;
use std::io::{self, Read};

use bstr::{BString, ByteSlice};
use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::text::{brief, count};
use coaster_service::intake::MAX_LINE;

use super::items::Record;
use super::lines::unreadable;
use super::warnings::{Doubt, Warnings};
use crate::decoding::decoded;

pub(crate) const MAX_COLUMNS: usize = 10_000;
/// So much of a file is looked at to choose its delimiter, and is read ahead after that.
const SAMPLE: usize = 64 << 10;
/// Of two that suit a file equally, the later is less likely to be part of a cell.
const DELIMITERS: [u8; 3] = *b",;\t";
const HEADER_FIRST: &str = "the first row must name the columns";

/// Yields the cells of the named columns for each row that is not empty, and nothing after an error.
pub(super) struct Table {
    rows: Rows,
    /// A column may have no name.
    header: Vec<String>,
    header_line: u64,
    is_broken: bool,
    warnings: Warnings,
}

impl Table {
    pub(super) fn new(
        name: String,
        source: impl Read + Send + 'static,
        warnings: &Warnings,
    ) -> Result<Table> {
        let mut rows = Rows::new(name, source)?;
        let Some(header) = rows.next().map_err(|problem| problem.at(rows.place()))? else {
            return Err(Problem::new("the table is empty").remedy(HEADER_FIRST).at(&rows.name));
        };
        let header = Vec::from_iter(header.iter().map(|name| name.trim().to_owned()));
        check_header(&header).at(rows.place())?;
        let (header_line, warnings) = (rows.line, warnings.clone());
        Ok(Table { rows, header, header_line, is_broken: false, warnings })
    }

    pub(super) fn name(&self) -> &str {
        &self.rows.name
    }

    pub(super) fn place_of_header(&self) -> String {
        format!("{}:{}", self.rows.name, self.header_line)
    }

    pub(super) fn columns(&self) -> Vec<String> {
        self.header.iter().filter(|name| !name.is_empty()).cloned().collect()
    }

    fn read(&mut self) -> Result<Option<Record>> {
        let Some(cells) = self.rows.next()? else { return Ok(None) };
        self.check_row(&cells)?;
        let named = cells.into_iter().zip(&self.header).filter(|(_, name)| !name.is_empty());
        let items = named.map(|(cell, _)| BString::from(cell)).collect();
        Ok(Some(Record { items, line: self.rows.line }))
    }

    fn check_row(&self, cells: &[String]) -> Result<()> {
        // Spreadsheets pad rows with empty cells. Data frames leave their first column unnamed.
        let is_unnamed = |at: usize| at > 0 && self.header.get(at).is_none_or(String::is_empty);
        let width = self.header.iter().rposition(|name| !name.is_empty()).map_or(0, |at| at + 1);
        let stray = (0..cells.len()).find(|&at| is_unnamed(at) && !cells[at].is_empty());
        let ragged = || {
            let (cells, line) = (count(cells.len() as u64, "cell"), self.header_line);
            Problem::new(format!("the row has {cells}, but the header on line {line} has {width}"))
        };
        match stray {
            Some(at) if at < self.header.len() => {
                let cell = brief(&cells[at], 40);
                let what = format!("`{cell}` is in column {}, which has no name", at + 1);
                return Err(Problem::new(what).remedy(format!("{HEADER_FIRST}, all of them")));
            }
            Some(_) => {
                let delimiter = char::from(self.rows.delimiter).escape_debug();
                return Err(ragged().remedy(format!(
                    "put a cell that holds `{delimiter}` in double quotes; {HEADER_FIRST}"
                )));
            }
            None if cells.len() < width => {
                return Err(ragged().remedy("give it a cell for each column, or remove it"));
            }
            None => {}
        }
        let unmarked = cells.iter().map(|cell| cell.trim_start_matches('\u{feff}'));
        if width > 1 && unmarked.take(width).eq(&self.header[..width]) {
            return Err(Problem::new("the row repeats the header").remedy("remove it"));
        }
        if let Some(cell) = cells.iter().find(|cell| has_decimal_comma(cell)) {
            self.warnings.once(Doubt::DecimalComma, || {
                Problem::new(format!("the comma in `{}` is passed on as it is", brief(cell, 40)))
                    .remedy("if it is one number, most programs need it written like 1234.5")
                    .at(self.rows.place())
            });
        }
        Ok(())
    }
}

impl Iterator for Table {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        if self.is_broken {
            return None;
        }
        let record = self.read().map_err(|problem| problem.at(self.rows.place()));
        self.is_broken = record.is_err();
        record.transpose()
    }
}

fn check_header(header: &[String]) -> Result<()> {
    let mut names = BTreeSet::new();
    if let Some(name) = header.iter().find(|name| !name.is_empty() && !names.insert(*name)) {
        return Err(Problem::new(format!("two columns are named `{}`", brief(name, 40)))
            .remedy(format!("rename one; {HEADER_FIRST}")));
    } else if names.len() > MAX_COLUMNS {
        return Err(Problem::new("the table has more than the limit of 10,000 columns")
            .remedy("give each task a row, and keep its data in a file"));
    } else if names.iter().all(|name| name.parse::<f64>().is_ok_and(f64::is_finite)) {
        return Err(Problem::new(format!("these are numbers, but {HEADER_FIRST}"))
            .remedy("add a header, or write `--colsep , -- COMMAND {1} {2} :::: FILE`"));
    }
    Ok(())
}

fn has_decimal_comma(cell: &str) -> bool {
    let is_digits = |text: &str| {
        text.starts_with(|first: char| first.is_ascii_digit())
            && text.chars().all(|it| it.is_ascii_digit() || ".eE+-".contains(it))
    };
    let halves = cell.trim_start_matches('-').split_once(',');
    halves.is_some_and(|(whole, fraction)| is_digits(whole) && is_digits(fraction))
}

/// The rows that are not empty, header and all.
struct Rows {
    name: String,
    reader: csv::Reader<Recorder>,
    record: csv::ByteRecord,
    delimiter: u8,
    /// Where the last row began, and where the next may.
    line: u64,
    next_line: u64,
    was_return: bool,
}

impl Rows {
    fn new(name: String, source: impl Read + Send + 'static) -> Result<Rows> {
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

    fn place(&self) -> String {
        format!("{}:{}", self.name, self.line)
    }

    fn next(&mut self) -> Result<Option<Vec<String>>> {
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
            let cells = self.record.iter().map(|cell| tidy(cell, &text));
            let cells = cells.collect::<Result<Vec<String>>>()?;
            if cells.iter().any(|cell| !cell.trim().is_empty()) {
                return Ok(Some(cells));
            }
        }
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
    } else if row.contains_str(format!("\"{}\"", text.replace('"', "\"\""))) {
        Ok(text.replace("\r\n", "\n"))
    } else if has_break {
        Err(Problem::new("a double quote is not closed, so a cell runs on into the next rows")
            .remedy(r#"end the cell with ", and write a quote within it as """#))
    } else {
        Ok(text.trim().to_owned())
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    /// The header, and then each row with its line.
    fn read(bytes: impl Into<Vec<u8>>) -> Result<String> {
        let table = Table::new("t".into(), io::Cursor::new(bytes.into()), &Warnings::to(drop))?;
        let mut text = table.columns().join("|");
        for record in table {
            let Record { items, line } = record?;
            text += &format!(" {line}:{}", bstr::join("|", items).as_bstr());
        }
        Ok(text)
    }

    #[test]
    fn every_way_of_saving_gives_the_same_cells() {
        let windows = "\u{feff}a\tb\r\n1\té\r\n";
        let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(read(wide).unwrap(), "a|b 2:1|é");
        for text in [
            windows,
            "a,b\n1,é",
            "a;b\r1;é\r",
            "\"a\",\"b\"\n\"1\",\"é\"\n",
            " a , b\n1 , é \n,\n  \n",
            "a;b;;\n1;é;;\n;;;\n",
            ",a,b\n0,1,é\n",
        ] {
            assert_eq!(read(text).unwrap(), "a|b 2:1|é", "{text:?}");
        }
    }

    #[test]
    fn cells_keep_what_is_quoted_and_rows_know_their_lines() {
        for (text, expected) in [
            ("sep=|\r\na|b\r\n\r\n1|2\r\n", "a|b 4:1|2"),
            ("\n;\na;b\n1,5;2,5\n", "a|b 4:1,5|2,5"),
            ("size, cm;b\n1;2\n", "size, cm|b 2:1|2"),
            ("a;x,b\n1,2\n", "a;x|b 2:1|2"),
            ("a,b\r\n\"x\r\n\"\"y\",\" \"\r\n3,5\" disk\r\n", "a|b 2:x\n\"y|  4:3|5\" disk"),
            ("a\nx;y\n", "a 2:x;y"),
        ] {
            assert_eq!(read(text).unwrap(), expected, "{text:?}");
        }
    }

    #[test]
    fn bad_tables_get_a_place_and_a_remedy() {
        let long = format!("a,b\n\"{}", "x\n".repeat(4 << 20));
        let tables: [&[u8]; 11] = [
            b"\n",
            b"a,b,a\n",
            b"1,0.5\n2,0.7\n",
            b"a,b\r\n1,2\r\n\r\n3\r\n",
            b"a;b\n1;2\n1;2;3\n",
            b"My sweep,,\na,b,c\n",
            b"a,b\n1,2\n\xef\xbb\xbfa,b\n",
            b"a,b\n1,\"x\n2,y\n",
            b"a,b\n1,\xe9\n",
            b"PK\x03\x04\x14\0",
            long.as_bytes(),
        ];
        insta::assert_snapshot!(tables.map(|text| read(text).unwrap_err().to_string()).join("\n"));
    }
}
