//! The formats of `squeue` and `sinfo`: `-o '%.8i %T'`, and `-O JobID:.8,State`.

use coaster_engine::text::printable;

use crate::slurm::failure::{Failure, Result};
use crate::slurm::syntax::options::Options;

/// Its letter or a blank, its name, its heading, and its value.
pub(super) struct Field<Value>(
    pub(super) char,
    pub(super) &'static str,
    pub(super) &'static str,
    pub(super) Value,
);

struct Column<Value: 'static> {
    field: &'static Field<Value>,
    width: Option<usize>,
    is_right: bool,
    suffix: String,
}

pub(super) struct Columns<Value: 'static> {
    prefix: String,
    columns: Vec<Column<Value>>,
}

const WIDEST: usize = 10_000;

/// Of `.8rest`: whether it is to the right, its width, and the rest.
fn layout(text: &str) -> (bool, Option<usize>, &str) {
    let number = text.strip_prefix('.').unwrap_or(text);
    let rest = number.trim_start_matches(|c: char| c.is_ascii_digit());
    let width = number[..number.len() - rest.len()].parse().ok().filter(|&width| width > 0);
    (text.starts_with('.'), width.map(|width: usize| width.min(WIDEST)), rest)
}

/// On one line, whatever a name holds.
pub(super) fn cell(text: &str) -> String {
    printable(text).replace('\n', "\\n")
}

impl<Value> Columns<Value> {
    pub(super) fn of(
        options: &Options,
        fields: &'static [Field<Value>],
        default: &str,
    ) -> Result<Self> {
        let unknown = |what: &str| {
            Failure::error(format_args!(
                "Invalid job format specification, or none that coaster slurm supports: {what}"
            ))
        };
        if let Some(list) = options.get("Format") {
            let column = |item: &str| {
                let (name, rest) = item.split_once(':').unwrap_or((item, "20"));
                let field = fields.iter().find(|field| field.1.eq_ignore_ascii_case(name));
                let (is_right, width, suffix) = layout(rest);
                Ok(Column {
                    field: field.ok_or_else(|| unknown(name))?,
                    width,
                    is_right,
                    suffix: suffix.into(),
                })
            };
            let columns = list.split(',').filter(|item| !item.is_empty()).map(column);
            return Ok(Columns { prefix: String::new(), columns: columns.collect::<Result<_>>()? });
        }
        let mut parts = options.get("format").unwrap_or(default).split('%');
        let prefix = parts.next().unwrap_or_default().to_owned();
        let column = |part: &str| {
            let (is_right, width, rest) = layout(part);
            let field = fields.iter().find(|field| field.0 != ' ' && rest.starts_with(field.0));
            let field = field.filter(|_| !rest.starts_with("all")).ok_or_else(|| unknown(part))?;
            Ok(Column { field, width, is_right, suffix: rest[1..].to_owned() })
        };
        Ok(Columns {
            prefix,
            columns: parts.filter(|it| !it.is_empty()).map(column).collect::<Result<_>>()?,
        })
    }

    pub(super) fn letters(&self) -> impl Iterator<Item = char> {
        self.columns.iter().map(|column| column.field.0)
    }

    pub(super) fn heading(&self) -> String {
        self.line_of(|field| field.2.to_owned())
    }

    pub(super) fn line(&self, value: impl Fn(&Value) -> String) -> String {
        self.line_of(|field| cell(&value(&field.3)))
    }

    fn line_of(&self, text: impl Fn(&Field<Value>) -> String) -> String {
        let mut line = self.prefix.clone();
        for Column { field, width, is_right, suffix } in &self.columns {
            line += &match (text(field), *width) {
                (text, Some(width)) if *is_right => format!("{text:>width$.width$}"),
                (text, Some(width)) => format!("{text:width$.width$}"),
                (text, None) => text,
            };
            line += suffix;
        }
        line + "\n"
    }
}
