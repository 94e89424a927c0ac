//! Telling a mistyped column from braces that belong to the shell, awk or another language.

use bstr::ByteSlice;
use coaster_engine::problem::{Problem, Result, unknown};

use super::placeholder::{Placeholder, without_part};
use crate::input::shells::{is_name, is_one_of};
use crate::input::warnings::{Doubt, Warnings};

const AWK_STATEMENTS: &str = "print printf next nextfile exit getline break continue";
/// More may follow these.
const AWK_OPENINGS: &str = "if else for while do delete return close system";

/// Whether `{text}` is surely meant as a column, be there such a one or not.
pub(super) fn looks_like_column(text: &[u8], columns: &[String]) -> bool {
    let Ok(text) = without_part(text).to_str() else { return false };
    let squeezed = |text: &str| text.replace(' ', "").to_lowercase();
    let is_near = |name: &String| {
        let slips = if name.len() > 6 && !is_word(name) { 2 } else { 0 };
        text.len() <= name.len() + 8
            && strsim::levenshtein(&squeezed(text), &squeezed(name)) <= slips
    };
    // As in Python's `{alpha:.2f}`, and not in jq's `{alpha: .x}`.
    let has_format = |name: &String| {
        let format = text.strip_prefix(&**name).and_then(|rest| rest.strip_prefix(':'));
        format.is_some_and(|it| {
            !it.is_empty() && it.bytes().all(|it| b"0123456789.<>defgs".contains(&it))
        })
    };
    is_word(text) || is_heading(text) || columns.iter().any(|it| is_near(it) || has_format(it))
}

fn is_word(text: &str) -> bool {
    let is_run =
        |run: &str| !run.is_empty() && run.chars().all(|it| it.is_alphanumeric() || it == '_');
    text.contains(char::is_alphabetic) && text.split(['-', '.']).all(is_run)
}

/// Such as `learning rate` or `T (K)`.
fn is_heading(text: &str) -> bool {
    let unit = text.strip_suffix(')').and_then(|text| text.rsplit_once(" ("));
    let words = Vec::from_iter(unit.map_or(text, |(name, _)| name).split(' '));
    let is_awk = [AWK_STATEMENTS, AWK_OPENINGS].iter().any(|it| is_one_of(words[0].as_bytes(), it));
    !is_awk && words.into_iter().all(is_word)
}

/// The first `{word}` that a table could fill.
pub(in crate::input) fn first_word_in_braces(text: &[u8]) -> Option<&str> {
    let starts = text.find_iter("{").filter(|&at| !text[..at].ends_with(b"$"));
    let mut inners = starts.filter_map(|at| text[at + 1..].split_once_str("}")?.0.to_str().ok());
    inners.find(|inner| is_word(inner) && !is_one_of(inner.as_bytes(), AWK_STATEMENTS))
}

pub(super) fn check(word: &[u8], columns: &[String], warnings: &Warnings) -> Result<()> {
    doubt_variables(word, columns, warnings);
    let mut at = 0;
    while let Some(start) = word[at..].find_byte(b'{').map(|found| at + found) {
        at = start + 1;
        let Some((inner, _)) = word[at..].split_once_str("}") else { break };
        if word[..start].ends_with(b"$") {
            continue;
        }
        if let Some((_, length)) = Placeholder::starting(&word[start..], columns) {
            at = start + length;
        } else if looks_like_column(inner, columns) && !is_one_of(inner, AWK_STATEMENTS) {
            let (inner, name) = (inner.as_bstr(), without_part(inner).to_str_lossy());
            let Problem { what, remedy } = unknown("column", &name, columns.iter().map(|it| &**it));
            let remedy = remedy.unwrap_or_default();
            return Err(Problem::new(what).remedy(format!(
                "{remedy}\n  help: for the text {{{inner}}}, write {{{{{inner}}}}}"
            )));
        }
    }
    Ok(())
}

/// `$alpha` is empty, unless the command or the user sets it.
fn doubt_variables(word: &[u8], columns: &[String], warnings: &Warnings) {
    for at in word.find_iter("$") {
        let rest = word[at + 1..].strip_prefix(b"{").unwrap_or(&word[at + 1..]);
        let name = &rest[..rest.iter().take_while(|byte| is_name(byte)).count()];
        let Some(name) = columns.iter().find(|column| column.as_bytes() == name) else { continue };
        let sets_it = |at: usize| {
            let (before, after) = (&word[..at], &word[at + name.len()..]);
            let is_assigned = after.starts_with(b"=")
                && !before.last().is_some_and(|byte| is_name(byte) || *byte == b'-');
            is_assigned || ["for ", "read ", "read -r "].iter().any(|it| before.ends_with_str(it))
        };
        if !word.find_iter(name).any(sets_it) && std::env::vars_os().all(|(set, _)| set != **name) {
            warnings.once(Doubt::ColumnAsVariable, || {
                Problem::new(format!("${name} is a variable of the shell, and not the column"))
                    .remedy(format!("write {{{name}}} for the cell"))
            });
        }
    }
}
