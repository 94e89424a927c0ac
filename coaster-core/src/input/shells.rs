//! Commands that hand their text to another shell.

use bstr::ByteSlice;

pub(super) fn base_name(path: &[u8]) -> &[u8] {
    path.rsplit_once_str("/").map_or(path, |(_, name)| name)
}

/// Whether `word` is in a list that blanks divide.
pub(super) fn is_one_of(word: &[u8], list: &str) -> bool {
    list.split(' ').any(|entry| entry.as_bytes() == word)
}

/// Whether a variable's name may hold this byte.
pub(super) fn is_name(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || *byte == b'_'
}

pub(super) fn is_shell(word: &[u8]) -> bool {
    let name = base_name(word.trim_with(|end| "'\"".contains(end)));
    is_one_of(name, "bash sh dash ash ksh mksh zsh $SHELL ${SHELL} $BASH ${BASH}")
}

/// The index of the script in `sh -c SCRIPT`, which may follow a wrapper such as `env` or `srun`.
pub(super) fn inline_script(words: &[impl AsRef<[u8]>]) -> Option<usize> {
    let after_shell = |mut index: usize| {
        let mut is_inline = false;
        loop {
            index += 1;
            match words.get(index)?.as_ref() {
                b"--rcfile" | b"--init-file" => index += 1,
                [b'-', b'-', ..] => {}
                [b'-' | b'+', letters @ ..] if is_letters(letters) => {
                    is_inline |= letters.contains(&b'c');
                    index += letters.iter().filter(|letter| b"oO".contains(letter)).count();
                }
                _ => return is_inline.then_some(index),
            }
        }
    };
    (0..words.len()).filter(|&index| is_shell(words[index].as_ref())).find_map(after_shell)
}

/// The index of the first word that another shell will read as code.
pub(super) fn start_of_code(words: &[impl AsRef<[u8]>]) -> Option<usize> {
    let mut is_locking = false;
    words.iter().map(AsRef::as_ref).enumerate().find_map(|(index, word)| {
        is_locking |= base_name(word) == b"flock";
        let is_reader = is_one_of(base_name(word), "eval ssh rsh pdsh su sg watch trap --wrap")
            || (is_locking && is_one_of(word, "-c --command") && inline_script(words).is_none());
        if is_reader { Some(index + 1) } else { word.starts_with(b"--wrap=").then_some(index) }
    })
}

/// Whether the command takes shell code from its stdin.
pub(super) fn reads_script(words: &[&[u8]]) -> bool {
    // The 2 of `2>&1` is among the words.
    let words = words.iter().copied().filter(|word| !word.iter().all(u8::is_ascii_digit));
    let words = Vec::from_iter(words.skip_while(|word| word.contains(&b'=')));
    let Some(name) = words.first().map(|word| base_name(word)) else { return false };
    let wrappers = "ssh sudo env exec command nice nohup stdbuf taskset flock srun timeout \
                    docker podman singularity apptainer";
    let programs = if is_one_of(name, wrappers) { words.len() } else { 1 };
    let reads = |at: usize| match is_shell(words[at]) {
        true => has_no_script(&words[at + 1..]),
        false => is_one_of(base_name(words[at]), "sbatch qsub bsub"),
    };
    (0..programs).any(reads) || (name == b"ssh" && operands(&words[1..], b"EFJiloS").count() == 1)
}

fn has_no_script(arguments: &[&[u8]]) -> bool {
    let has = |letter| {
        let mut options = arguments.iter().take_while(|word| **word != b"--");
        options.any(
            |word| matches!(word, [b'-', rest @ ..] if is_letters(rest) && rest.contains(letter)),
        )
    };
    let script = operands(arguments, b"oO").next();
    !has(&b'c') && (has(&b's') || script.is_none_or(|name| name == b"/dev/stdin"))
}

fn is_letters(word: &[u8]) -> bool {
    word.iter().all(u8::is_ascii_alphabetic)
}

/// The words that are neither options nor the values of those that end in one of `valued`.
fn operands<'a>(words: &[&'a [u8]], valued: &[u8]) -> impl Iterator<Item = &'a [u8]> {
    let takes_value = move |word: &[u8]| matches!(word, [b'-' | b'+', rest @ .., last] if is_letters(rest) && valued.contains(last));
    words.iter().enumerate().filter_map(move |(at, &word)| {
        let is_value = at > 0 && takes_value(words[at - 1]);
        (!is_value && !matches!(word, [b'-' | b'+', ..])).then_some(word)
    })
}

pub(super) fn is_script_name(word: &[u8]) -> bool {
    let name = word.trim_end_with(|last| "'\"".contains(last));
    name.rsplit_once_str(".").is_some_and(|(_, end)| is_one_of(end, "sh bash sbatch slurm pbs"))
}

/// Whether the text begins with a line such as `#!/bin/bash`.
pub(super) fn starts_script(text: &[u8]) -> bool {
    let line = text.trim_ascii_start().lines().next().unwrap_or_default();
    line.starts_with(b"#!") && line.split(u8::is_ascii_whitespace).any(is_shell)
}
