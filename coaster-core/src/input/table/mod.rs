//! A CSV or TSV file with a header, as spreadsheets save it.

mod doubts;
mod rows;

use std::collections::BTreeSet;
use std::io::Read;

use bstr::BString;
use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::text::{brief, count};
use doubts::{Doubts, is_number};
use rows::Rows;

use super::items::Record;
use super::warnings::Warnings;

pub(crate) const MAX_COLUMNS: usize = 10_000;
const HEADER_FIRST: &str = "the first row must name the columns";

/// Yields the cells of the named columns for each row that is not empty, and nothing after an error.
pub(super) struct Table {
    rows: Rows,
    /// A column may have no name.
    header: Vec<String>,
    header_line: u64,
    is_broken: bool,
    doubts: Doubts,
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
        let (header_line, doubts) = (rows.line, Doubts::new(rows.name.clone(), warnings.clone()));
        doubts.note_header(&header, header_line);
        Ok(Table { rows, header, header_line, is_broken: false, doubts })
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
        let Some(cells) = self.rows.next()? else {
            self.doubts.note_end();
            return Ok(None);
        };
        self.check_row(&cells)?;
        self.doubts.note_row(&cells, self.rows.line);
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
    } else if names.iter().all(|name| is_number(name)) {
        return Err(Problem::new(format!("these are numbers, but {HEADER_FIRST}"))
            .remedy("add a header, or write `--colsep , -- COMMAND {1} {2} :::: FILE`"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io;

    use bstr::ByteSlice;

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
        let tables: [&[u8]; 13] = [
            b"\n",
            b"a,b,a\n",
            b"1,0.5\n2,0.7\n",
            b"a,b\r\n1,2\r\n\r\n3\r\n",
            b"a;b\n1;2\n1;2;3\n",
            b"My sweep,,\na,b,c\n",
            b"a,b\n1,2\n\xef\xbb\xbfa,b\n",
            b"a,b\n1,\"x\n2,y\n",
            b"a,b\n1,\"cut of",
            b"a,b,c\n1, \"x,y\"\n",
            b"a,b\n1,\xe9\n",
            b"PK\x03\x04\x14\0",
            long.as_bytes(),
        ];
        insta::assert_snapshot!(tables.map(|text| read(text).unwrap_err().to_string()).join("\n"));
    }
}
