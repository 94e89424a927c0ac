//! Rows and cells that are passed on as they are, although they may not be meant so.

use coaster_engine::problem::Problem;
use coaster_engine::text::brief;

use crate::input::warnings::{Doubt, Warnings};

pub(super) struct Doubts {
    file: String,
    warnings: Warnings,
    rows: u64,
    /// The line of the first row, if it has no number.
    units: Option<u64>,
    /// The line of the last row so far, if it is labelled as a sum.
    total: Option<u64>,
}

impl Doubts {
    pub(super) fn new(file: String, warnings: Warnings) -> Doubts {
        Doubts { file, warnings, rows: 0, units: None, total: None }
    }

    pub(super) fn note_header(&self, names: &[String], line: u64) {
        if let Some(name) = names.iter().find(|it| is_number(it)) {
            self.warnings.once(Doubt::NumberInHeader, || {
                Problem::new(format!(
                    "this row is taken as the header, although it has the number {name}"
                ))
                .remedy("if it is a task, add a row above it that names the columns")
                .at(format_args!("{}:{line}", self.file))
            });
        }
    }

    pub(super) fn note_row(&mut self, cells: &[String], line: u64) {
        if let Some(cell) = cells.iter().find(|cell| has_decimal_comma(cell)) {
            self.warnings.once(Doubt::DecimalComma, || {
                Problem::new(format!("the comma in `{}` is passed on as it is", brief(cell, 40)))
                    .remedy("if it is one number, most programs need it written like 1234.5")
                    .at(format_args!("{}:{line}", self.file))
            });
        }
        let has_number =
            || cells.iter().any(|cell| cell.parse::<f64>().is_ok() || has_decimal_comma(cell));
        self.rows += 1;
        match (self.rows, self.units) {
            (1, _) if !has_number() => self.units = Some(line),
            (2, Some(line)) if has_number() => self.doubt_row(Doubt::UnitsRow, "units", line),
            _ => {}
        }
        let label =
            cells.iter().find(|cell| !cell.is_empty()).map_or("", |it| it.trim_end_matches(':'));
        let is_sum = ["total", "totals", "grand total", "sum"]
            .iter()
            .any(|it| label.eq_ignore_ascii_case(it));
        self.total = (is_sum && self.rows > 1).then_some(line);
    }

    pub(super) fn note_end(&self) {
        if let Some(line) = self.total {
            self.doubt_row(Doubt::TotalRow, "a total", line);
        }
    }

    fn doubt_row(&self, doubt: Doubt, what: &str, line: u64) {
        self.warnings.once(doubt, || {
            Problem::new(format!("this row may be {what}, but it runs as a task"))
                .remedy("if it is no task, remove it")
                .at(format_args!("{}:{line}", self.file))
        });
    }
}

/// A column may well be named `inf` or `nan`.
pub(super) fn is_number(name: &str) -> bool {
    name.parse::<f64>().is_ok_and(f64::is_finite)
}

fn has_decimal_comma(cell: &str) -> bool {
    let is_digits = |text: &str| {
        text.starts_with(|first: char| first.is_ascii_digit())
            && text.chars().all(|it| it.is_ascii_digit() || ".eE+-".contains(it))
    };
    let halves = cell.trim_start_matches('-').split_once(',');
    halves.is_some_and(|(whole, fraction)| is_digits(whole) && is_digits(fraction))
}
