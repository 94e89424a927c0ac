//! GNU parallel's placeholders.

use bstr::ByteSlice;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Placeholder {
    /// `source` counts from 1; without it, the items of all sources are meant.
    Item {
        source: Option<usize>,
        part: Part,
    },
    Number,
    Slot,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Part {
    Whole,
    NoExtension,
    Base,
    Folder,
    BareBase,
}

/// What one task's placeholders stand for.
pub(super) struct Values<'a> {
    pub(super) items: &'a [&'a [u8]],
    pub(super) number: &'a [u8],
}

impl Placeholder {
    /// The one that `text` begins with, and its length.
    pub(super) fn starting(text: &[u8]) -> Option<(Placeholder, usize)> {
        let rest = text.strip_prefix(b"{")?;
        let (digits, rest) = rest.split_at(rest.iter().take_while(|b| b.is_ascii_digit()).count());
        let modifier = &rest[..rest.iter().take(3).position(|&byte| byte == b'}')?];
        let length = digits.len() + modifier.len() + 2;
        let part = match modifier {
            b"#" if digits.is_empty() => return Some((Placeholder::Number, length)),
            b"%" if digits.is_empty() => return Some((Placeholder::Slot, length)),
            b"" => Part::Whole,
            b"." => Part::NoExtension,
            b"/" => Part::Base,
            b"//" => Part::Folder,
            b"/." => Part::BareBase,
            _ => return None,
        };
        let source = match digits {
            [] => None,
            _ => Some(digits.to_str().ok()?.parse().ok().filter(|&source| source > 0)?),
        };
        Some((Placeholder::Item { source, part }, length))
    }

    /// Nothing for the slot, which only the worker knows.
    pub(super) fn texts<'a>(self, values: &'a Values) -> impl Iterator<Item = &'a [u8]> {
        let (texts, part) = match self {
            Placeholder::Item { source: None, part } => (values.items, part),
            Placeholder::Item { source: Some(at), part } => (&values.items[at - 1..at], part),
            Placeholder::Number => (std::slice::from_ref(&values.number), Part::Whole),
            Placeholder::Slot => (&[][..], Part::Whole),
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
