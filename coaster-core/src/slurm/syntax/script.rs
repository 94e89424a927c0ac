//! A job's script: whether it is one, and its directives.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use bstr::ByteSlice;

use crate::slurm::failure::{Failure, Result};

pub(in crate::slurm) fn check(script: &[u8]) -> Result<()> {
    Err(Failure::error(match script {
        _ if script.trim_ascii().is_empty() => "Batch script is empty!",
        [0xef, 0xbb, 0xbf, ..] | [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            "This does not look like a batch script.  It begins with a byte order mark,\n\
             and must begin with #!. Save it as UTF-8 without one."
        }
        _ if !script.starts_with(b"#!") => {
            "This does not look like a batch script.  The first\n\
             line must start with #! followed by the path to an interpreter.\n\
             For instance: #!/bin/sh"
        }
        _ if script.contains(&0) => {
            "The Slurm controller does not allow scripts that\ncontain a NULL character '\\0'."
        }
        _ if script.contains_str("\r\n") => {
            "Batch script contains DOS line breaks (\\r\\n)\ninstead of expected UNIX line breaks (\\n)."
        }
        _ if script.lines().next().is_some_and(|line| line.contains(&b'\r')) => {
            "Batch script contains old Mac line breaks (\\r)\ninstead of expected UNIX line breaks (\\n)."
        }
        _ => return Ok(()),
    }))
}

/// The interpreter and its one argument, as the kernel would take them from the first line.
pub(in crate::slurm) fn interpreter(script: &[u8]) -> Vec<OsString> {
    let line = script.lines().next().unwrap_or_default().get(2..).unwrap_or_default().trim_ascii();
    let words = line.splitn(2, |byte| b" \t".contains(byte));
    words.map(|word| OsString::from_vec(word.trim_ascii().to_vec())).collect()
}

pub(in crate::slurm) fn is_login_bash(interpreter: &[OsString]) -> bool {
    let words = Vec::from_iter(
        interpreter.iter().flat_map(|it| it.as_encoded_bytes().fields_with(char::is_whitespace)),
    );
    let is_login = |word: &&[u8]| match word {
        [b'-', b'-', name @ ..] => name == b"login",
        [b'-', letters @ ..] => letters.contains(&b'l'),
        _ => false,
    };
    words.iter().any(|word| word.ends_with(b"bash")) && words.iter().any(is_login)
}

/// The lines that begin with `marker`, up to the first command, each with its number.
pub(in crate::slurm) fn directives<'a>(
    script: &'a [u8],
    marker: &'a str,
) -> impl Iterator<Item = (usize, &'a [u8])> {
    let head = script.lines().take_while(|line| matches!(line.trim_ascii(), [] | [b'#', ..]));
    (1..)
        .zip(head)
        .filter_map(|(number, line)| Some((number, line.strip_prefix(marker.as_bytes())?)))
}

/// Not as a shell would: nothing is expanded, a backslash holds within any quotes, and `#` ends
/// the line even within a word. Absent if a quote is left open.
pub(in crate::slurm) fn words(line: &[u8]) -> Option<Vec<OsString>> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<Vec<u8>>, None);
    let mut bytes = line.iter().copied();
    while let Some(byte) = bytes.next() {
        match (byte, quote) {
            (b'\\', _) => word.get_or_insert_default().extend(bytes.next()),
            (b'"' | b'\'', None) => {
                quote = Some(byte);
                word.get_or_insert_default();
            }
            (_, Some(open)) if byte == open => quote = None,
            (b'#', None) => break,
            (_, None) if byte.is_ascii_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(byte),
        }
    }
    quote.is_none().then(|| words.into_iter().chain(word).map(OsString::from_vec).collect())
}
