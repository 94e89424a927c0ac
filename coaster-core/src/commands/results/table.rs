//! Results for people: the fields that matter most, in aligned columns.

use std::io::{self, Write};
use std::time::Duration;

use coaster_engine::text::brief;
use coaster_engine::units::{Bytes, Span};

use super::Listing;
use super::columns::{self, Entry};
use crate::phrases::aligned;

/// So many cells are aligned with each other. Then a new block begins, with its own heading.
const BLOCK_CELLS: usize = 200_000;
const CELL_WIDTH: usize = 60;

pub(super) struct Table {
    params: Vec<String>,
    /// The heading, and then the rows of this block.
    lines: Vec<Vec<String>>,
}

impl Table {
    pub(super) fn new(params: Vec<String>) -> Table {
        let headings = columns::headings(&params);
        let before = ["ID", "ATTEMPT", "NAME", "STATE", "EXIT", "DURATION", "MEMORY", "HOST"];
        let all = before.into_iter().chain(headings.iter().map(|it| &**it));
        let heading = all.chain(["STDOUT", "COMMAND", "NOTE"]).map(shown).collect();
        Table { params, lines: vec![heading] }
    }
}

impl Listing for Table {
    fn add(
        &mut self,
        Entry { row, attempt, stdout, .. }: &Entry,
        to: &mut dyn Write,
    ) -> io::Result<()> {
        let duration = row.duration().and_then(|it| Duration::try_from_secs_f64(it).ok());
        let is_labelled = row.name.is_some() || !row.params.is_empty();
        let before = [
            Some(row.id.to_string()),
            attempt.map(|number| number.to_string()),
            row.name.clone(),
            Some(row.state.name().to_owned()),
            row.exit_code.map(|code| code.to_string()),
            duration.map(|duration| Span(duration).to_string()),
            row.max_rss_bytes.map(|bytes| Bytes(bytes as u64).to_string()),
            row.host.clone(),
        ];
        let after = [
            stdout.as_deref().map(columns::answer),
            (!is_labelled).then_some(&*row.command),
            row.error.as_deref().or(row.warning.as_deref()),
        ];
        let before = before.iter().map(|cell| cell.as_deref().unwrap_or_default());
        let cells = before.chain(columns::values(row, &self.params));
        self.lines.push(cells.chain(after.map(Option::unwrap_or_default)).map(shown).collect());
        if self.lines.len() * self.lines[0].len() < BLOCK_CELLS { Ok(()) } else { self.finish(to) }
    }

    fn finish(&mut self, to: &mut dyn Write) -> io::Result<()> {
        let rows = self.lines.split_off(1);
        to.write_all(aligned(&self.lines[0], rows).as_bytes())
    }
}

fn shown(text: &str) -> String {
    brief(text, CELL_WIDTH)
}
