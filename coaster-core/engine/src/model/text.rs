//! Users' text on its way out to shells and terminals.

use bstr::{BString, ByteSlice};
use coaster_protocol::Command;

/// One shell word. Callers have refused NUL, which no word can hold.
pub fn quote_bytes(word: &[u8]) -> BString {
    let quoter = shlex::bytes::Quoter::new().allow_nul(true);
    quoter.quote(word).expect("only NUL is ever refused").into_owned().into()
}

pub fn quote(word: impl AsRef<str>) -> String {
    quote_bytes(word.as_ref().as_bytes()).to_string()
}

pub fn quote_all(words: &[impl AsRef<str>]) -> String {
    words.iter().map(quote).collect::<Vec<_>>().join(" ")
}

pub fn single_quoted(item: &[u8]) -> Vec<u8> {
    [b"'", &item.replace("'", r"'\''")[..], b"'"].concat()
}

/// Quoted so that it survives being shown and pasted.
pub fn typable(item: &[u8]) -> Vec<u8> {
    if item.to_str().is_ok_and(|text| !text.contains(char::is_control)) {
        return single_quoted(item);
    }
    format!("$'{}'", item.escape_ascii()).into()
}

/// A command as one could type it.
pub fn command_line(command: &Command) -> String {
    match command {
        Command::Shell(line) => line.to_string(),
        Command::Argv(argv) => {
            quote_all(&argv.iter().map(|word| word.to_str_lossy()).collect::<Vec<_>>())
        }
    }
}

/// Whether it could drive a terminal, break a line, or turn the text around it about.
fn is_unsafe(character: char) -> bool {
    (character.is_control() && character != '\n')
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// Escapes the control characters that JSON allows in a string as they are.
pub fn printable_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for character in json.chars() {
        if is_unsafe(character) {
            safe += &format!("\\u{:04x}", u32::from(character));
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Spells out control characters other than line breaks, so that text cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// The first line, cut to `width` characters.
pub fn brief(text: &str, width: usize) -> String {
    let kept: String = text.chars().take_while(|&c| c != '\n').take(width).collect();
    if kept.len() < text.len() { kept + "…" } else { kept }
}

/// `3 tasks`, `1 task`.
pub fn count(number: impl Into<u64>, noun: &str) -> String {
    match number.into() {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}
