//! Results as CSV, in which no cell is a formula to a spreadsheet.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};

use coaster_engine::text::printable;

use super::Listing;
use super::columns::{self, Entry, Extras, Value};

pub(super) struct Sheet {
    extras: Extras,
    params: Vec<String>,
    is_terminal: bool,
    /// Holds some rows, until they are passed on.
    writer: csv::Writer<Vec<u8>>,
}

impl Sheet {
    pub(super) fn new(extras: Extras, params: Vec<String>) -> io::Result<Sheet> {
        let (headings, is_terminal) = (columns::headings(&params), io::stdout().is_terminal());
        let mut writer = csv::Writer::from_writer(Vec::new());
        let names = extras.columns().map(|(name, _)| name).chain(headings.iter().map(|it| &**it));
        writer.write_record(names.map(|name| as_text(name, is_terminal).into_owned()))?;
        Ok(Sheet { extras, params, is_terminal, writer })
    }
}

impl Listing for Sheet {
    fn add(&mut self, entry: &Entry, to: &mut dyn Write) -> io::Result<()> {
        let ours = self.extras.columns().map(|(name, value)| match value(entry) {
            None => Cow::Borrowed(""),
            Some(Value::Text(text)) if name == "stdout" => {
                as_data(columns::answer(text), self.is_terminal)
            }
            Some(Value::Text(text)) => as_text(text, self.is_terminal),
            Some(number) => serde_json::to_string(&number).unwrap_or_default().into(),
        });
        let params = columns::values(&entry.row, &self.params);
        for cell in ours.chain(params.map(|value| as_data(value, self.is_terminal))) {
            self.writer.write_field(&*cell)?;
        }
        self.writer.write_record(None::<&str>)?;
        if self.writer.get_ref().is_empty() { Ok(()) } else { self.finish(to) }
    }

    fn finish(&mut self, to: &mut dyn Write) -> io::Result<()> {
        let full = std::mem::replace(&mut self.writer, csv::Writer::from_writer(Vec::new()));
        to.write_all(&full.into_inner().map_err(csv::IntoInnerError::into_error)?)
    }
}

/// A file gets the very characters, and a terminal none that could drive it.
fn as_text(cell: &str, is_terminal: bool) -> Cow<'_, str> {
    let is_formula =
        cell.starts_with(['\t', '\r']) || cell.trim_start().starts_with(['=', '+', '-', '@']);
    let cell = if is_formula { Cow::Owned(format!("'{cell}")) } else { Cow::Borrowed(cell) };
    if is_terminal { printable(&cell).into() } else { cell }
}

/// A number such as -0.5 is no formula, and must stay one to compute with.
fn as_data(cell: &str, is_terminal: bool) -> Cow<'_, str> {
    let number = cell.trim_matches(' ');
    if number.starts_with(['-', '+'])
        && number.replacen(',', ".", 1).parse().is_ok_and(f64::is_finite)
    {
        return cell.into();
    }
    as_text(cell, is_terminal)
}
