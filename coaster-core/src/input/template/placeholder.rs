//! GNU parallel's placeholders, and those of a table's columns.

use bstr::ByteSlice;

use super::columns::looks_like_column;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Placeholder {
    /// `source` counts from 1; without it, the items of all sources are meant.
    Item {
        source: Option<usize>,
        part: Part,
    },
    Cell {
        column: usize,
        part: Part,
    },
    Number,
    Slot,
    /// With a table, `{{word}}` is the text `{word}`.
    Doubled,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Part {
    Whole,
    NoExtension,
    Base,
    Folder,
    BareBase,
}

/// What follows a number or a column's name. None ends in one that comes later.
const PARTS: [(&str, Part); 5] = [
    ("//", Part::Folder),
    ("/.", Part::BareBase),
    ("/", Part::Base),
    (".", Part::NoExtension),
    ("", Part::Whole),
];

pub(super) fn without_part(text: &[u8]) -> &[u8] {
    PARTS.iter().find_map(|(mark, _)| text.strip_suffix(mark.as_bytes())).unwrap_or(text)
}

/// What one task's placeholders stand for.
pub(super) struct Values<'a> {
    pub(super) items: &'a [&'a [u8]],
    pub(super) cells: &'a [&'a [u8]],
    pub(super) number: &'a [u8],
}

impl Placeholder {
    /// The one that `text` begins with, and its length.
    pub(super) fn starting(text: &[u8], columns: &[String]) -> Option<(Placeholder, usize)> {
        let rest = text.strip_prefix(b"{")?;
        Placeholder::of_table(rest, columns).or_else(|| Placeholder::of_items(rest))
    }

    fn of_table(rest: &[u8], columns: &[String]) -> Option<(Placeholder, usize)> {
        if columns.is_empty() {
            return None;
        }
        // A column whose name ends in a dot is that column, before it is part of another.
        let cell = PARTS.iter().rev().find_map(|&(mark, part)| {
            let is_there = |name: &String| {
                let after = rest.strip_prefix(name.as_bytes());
                after.and_then(|it| it.strip_prefix(mark.as_bytes())?.first()) == Some(&b'}')
            };
            let column = columns.iter().position(is_there)?;
            Some((Placeholder::Cell { column, part }, columns[column].len() + mark.len() + 2))
        });
        cell.or_else(|| {
            let (inner, after) = rest.strip_prefix(b"{")?.split_once_str("}")?;
            let is_doubled = after.starts_with(b"}") && looks_like_column(inner, columns);
            is_doubled.then_some((Placeholder::Doubled, inner.len() + 4))
        })
    }

    fn of_items(rest: &[u8]) -> Option<(Placeholder, usize)> {
        let (digits, rest) = rest.split_at(rest.iter().take_while(|b| b.is_ascii_digit()).count());
        let modifier = &rest[..rest.iter().take(3).position(|&byte| byte == b'}')?];
        let length = digits.len() + modifier.len() + 2;
        let part = match modifier {
            b"#" if digits.is_empty() => return Some((Placeholder::Number, length)),
            b"%" if digits.is_empty() => return Some((Placeholder::Slot, length)),
            _ => PARTS.iter().find(|(mark, _)| mark.as_bytes() == modifier)?.1,
        };
        let source = match digits {
            [] => None,
            _ => Some(digits.to_str().ok()?.parse().ok().filter(|&source| source > 0)?),
        };
        Some((Placeholder::Item { source, part }, length))
    }

    pub(super) fn is_item(self) -> bool {
        matches!(self, Placeholder::Item { .. } | Placeholder::Cell { .. })
    }

    /// Nothing for the slot, which only the worker knows.
    pub(super) fn texts<'a>(self, values: &'a Values) -> impl Iterator<Item = &'a [u8]> {
        let (texts, part) = match self {
            Placeholder::Item { source: None, part } => (values.items, part),
            Placeholder::Item { source: Some(at), part } => (&values.items[at - 1..at], part),
            Placeholder::Cell { column, part } => (&values.cells[column..=column], part),
            Placeholder::Number => (std::slice::from_ref(&values.number), Part::Whole),
            Placeholder::Slot | Placeholder::Doubled => (&[][..], Part::Whole),
        };
        texts.iter().map(move |text| part.of(text))
    }
}

impl Part {
    fn of(self, item: &[u8]) -> &[u8] {
        let (folder, base) = item.rsplit_once_str("/").unwrap_or((b".", item));
        let extension = base.rfind_byte(b'.').map_or(0, |dot| base.len() - dot);
        match self {
            Part::Whole => item,
            Part::NoExtension => &item[..item.len() - extension],
            Part::Base => base,
            Part::Folder if folder.is_empty() => b"/",
            Part::Folder => folder,
            Part::BareBase => &base[..base.len() - extension],
        }
    }
}
