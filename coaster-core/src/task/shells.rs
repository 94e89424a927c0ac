//! Commands that hand their text to another shell.

use bstr::ByteSlice;

pub(super) fn base_name(path: &[u8]) -> &[u8] {
    path.rsplit_once_str("/").map_or(path, |(_, name)| name)
}

/// Whether `word` is in a list that blanks divide.
pub(super) fn is_one_of(word: &[u8], list: &str) -> bool {
    list.split(' ').any(|entry| entry.as_bytes() == word)
}

pub(super) fn is_shell(word: &[u8]) -> bool {
    is_one_of(base_name(word), "bash sh dash ash ksh mksh zsh")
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
                [b'-' | b'+', letters @ ..] if letters.iter().all(u8::is_ascii_alphabetic) => {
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
    let is_reader = |word: &[u8]| is_one_of(base_name(word), "eval ssh rsh pdsh su sg watch trap");
    words.iter().position(|word| is_reader(word.as_ref())).map(|index| index + 1)
}

/// Whether the command takes shell code from its stdin.
pub(super) fn reads_script(words: &[&[u8]]) -> bool {
    let operands: Vec<&[u8]> = (words.iter().copied())
        .take_while(|word| *word != b"-s")
        .filter(|word| !word.starts_with(b"-"))
        .collect();
    let is_reader = |word| is_shell(word) || is_one_of(word, "sbatch qsub bsub");
    match operands[..] {
        [b"ssh", _] => true,
        [only] => is_reader(only),
        [b"ssh" | b"sudo" | b"env" | b"srun" | b"timeout", .., last] => is_reader(last),
        _ => false,
    }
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
