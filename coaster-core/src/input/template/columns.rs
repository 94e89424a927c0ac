//! Telling a mistyped column from braces that belong to the shell, awk or another language.

use bstr::ByteSlice;
use coaster_engine::problem::{Problem, Result, unknown};

use super::placeholder::{Placeholder, without_part};
use crate::input::shells::{is_name, is_one_of};
use crate::input::warnings::{Doubt, Warnings};

const AWK_STATEMENTS: &str = "print printf next nextfile exit getline break continue";

/// Whether `{text}` is surely meant as a column, be there such a one or not.
pub(super) fn looks_like_column(text: &[u8], columns: &[String]) -> bool {
    let Ok(text) = without_part(text).to_str() else { return false };
    let is_word = |text: &str| {
        let is_run =
            |run: &str| !run.is_empty() && run.chars().all(|it| it.is_alphanumeric() || it == '_');
        text.contains(char::is_alphabetic) && text.split(['-', '.']).all(is_run)
    };
    let is_near = |name: &String| {
        let slips = if name.len() > 6 && !is_word(name) { 2 } else { 0 };
        text.len() <= name.len() + 8
            && strsim::levenshtein(&text.trim().to_lowercase(), &name.to_lowercase()) <= slips
    };
    is_word(text) || columns.iter().any(is_near)
}

pub(super) fn check(word: &[u8], columns: &[String], warnings: &Warnings) -> Result<()> {
    let mut at = 0;
    while let Some(start) = word[at..].find_byte(b'{').map(|found| at + found) {
        at = start + 1;
        let Some((inner, _)) = word[at..].split_once_str("}") else { break };
        if word[..start].ends_with(b"$") {
            doubt_variable(word, inner, columns, warnings);
        } else if let Some((_, length)) = Placeholder::starting(&word[start..], columns) {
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

/// `${alpha}` is empty, unless the command or the user sets it.
fn doubt_variable(word: &[u8], name: &[u8], columns: &[String], warnings: &Warnings) {
    let Some(name) = columns.iter().find(|column| column.as_bytes() == name) else { return };
    let is_bare = |at: usize| {
        !word[..at].last().is_some_and(|byte| is_name(byte) || b"${".contains(byte))
            && !word.get(at + name.len()).is_some_and(is_name)
    };
    if !word.find_iter(name).any(is_bare) && std::env::vars_os().all(|(set, _)| set != **name) {
        warnings.once(Doubt::ColumnAsVariable, || {
            Problem::new(format!("${{{name}}} is a variable of the shell, and not the column"))
                .remedy(format!("write {{{name}}} for the cell"))
        });
    }
}
