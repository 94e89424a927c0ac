//! A template's word that no shell parses, such as an argument or a file's name.

use bstr::BString;
use coaster_engine::problem::Result;

use super::placeholder::{Part, Placeholder, Values};
use super::script::{Script, beware_of_code};
use crate::input::warnings::Warnings;

/// Keeps the slot's place in a filled word. No item or word holds it.
pub(super) const SLOT_MARK: u8 = 0;

pub(super) enum Word {
    /// `is_code` if the program hands it to a shell, as `ssh` does.
    Text { pieces: Vec<Piece>, is_code: bool },
    /// What follows `sh -c`.
    Script(Script),
}

pub(super) enum Piece {
    Text(BString),
    Placeholder(Placeholder),
}

impl Word {
    pub(super) fn text(mut rest: &[u8], is_code: bool, columns: &[String]) -> Word {
        let (mut pieces, mut text) = (Vec::new(), BString::default());
        while let [byte, after @ ..] = rest {
            // `${name}` is for a shell, wherever that may be.
            let columns = if text.ends_with(b"$") { &[] } else { columns };
            let Some((placeholder, length)) = Placeholder::starting(rest, columns) else {
                text.push(*byte);
                rest = after;
                continue;
            };
            if placeholder == Placeholder::Doubled {
                text.extend(&rest[1..length - 1]);
            } else {
                pieces.push(Piece::Text(std::mem::take(&mut text)));
                pieces.push(Piece::Placeholder(placeholder));
            }
            rest = &rest[length..];
        }
        pieces.push(Piece::Text(text));
        Word::Text { pieces, is_code }
    }

    pub(super) fn all_items(is_code: bool) -> Word {
        let all = Placeholder::Item { source: None, part: Part::Whole };
        Word::Text { pieces: vec![Piece::Placeholder(all)], is_code }
    }

    pub(super) fn placeholders(&self) -> Vec<Placeholder> {
        match self {
            Word::Script(script) => script.placeholders().collect(),
            Word::Text { pieces, .. } => (pieces.iter())
                .filter_map(|piece| match piece {
                    Piece::Placeholder(placeholder) => Some(*placeholder),
                    Piece::Text(_) => None,
                })
                .collect(),
        }
    }

    /// The items of several sources make several words.
    pub(super) fn fill(words: &[Word], values: &Values, to: &Warnings) -> Result<Vec<BString>> {
        let mut filled = Vec::with_capacity(words.len());
        for word in words {
            let (pieces, is_code) = match word {
                Word::Text { pieces, is_code } => (pieces, *is_code),
                Word::Script(script) => {
                    filled.push(script.fill(values, to)?);
                    continue;
                }
            };
            let mut text = BString::default();
            for piece in pieces {
                match piece {
                    Piece::Text(part) => text.extend_from_slice(part),
                    Piece::Placeholder(Placeholder::Slot) => text.push(SLOT_MARK),
                    Piece::Placeholder(placeholder) => {
                        for (index, item) in placeholder.texts(values).enumerate() {
                            if index > 0 {
                                filled.push(std::mem::take(&mut text));
                            }
                            if is_code {
                                beware_of_code(item, to);
                            }
                            text.extend_from_slice(item);
                        }
                    }
                }
            }
            filled.push(text);
        }
        Ok(filled)
    }
}
