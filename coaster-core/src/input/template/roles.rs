//! Places where the shell does more with a value than pass it on, however well it is quoted.

use std::ops::Range;

use bstr::ByteSlice;

use super::scan::Hole;
use crate::input::shells::{inline_script, is_name, is_one_of, is_shell, start_of_code};

/// A later one takes the place of an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Role {
    Text,
    /// The user hands it to another shell, as with `eval` or `ssh`.
    Code,
    /// The shell may expand it a second time.
    Evaluated,
    Number,
    Subscript,
    /// In a here-document that another shell reads, within or without that one's quotes.
    InScript {
        is_bare: bool,
    },
}

pub(super) struct Word<'a> {
    pub(super) text: &'a [u8],
    pub(super) start: usize,
    pub(super) holes: Range<usize>,
}

/// Builtins that take the names of variables, and so evaluate subscripts.
const TAKE_NAMES: &str = "let declare typeset local readonly unset read";

/// Holes in command substitutions below `level` are only those commands' arguments.
pub(super) fn assign(holes: &mut [Hole], role: Role, level: usize) {
    for hole in holes {
        let role = match role {
            _ if hole.level == level => role,
            Role::Subscript | Role::Evaluated => Role::Evaluated,
            _ => Role::Text,
        };
        if role > hole.role {
            hole.role = role;
        }
    }
}

pub(super) fn assign_in_command(words: &[Word], is_array: bool, holes: &mut [Hole], level: usize) {
    let texts: Vec<&[u8]> = words.iter().map(|word| word.text).collect();
    let is_prefix = |word: &[u8]| word.contains(&b'=') || is_one_of(word, "builtin command");
    let name_at = texts.iter().take_while(|word| is_prefix(word)).count();
    let name = texts.get(name_at).copied().unwrap_or_default();
    let declares_integers = is_one_of(name, "declare typeset local")
        && texts.iter().any(|word| word.starts_with(b"-") && word.contains(&b'i'));
    let (script, code) = (inline_script(&texts), start_of_code(&texts));
    let compares = |at: Option<usize>| {
        at.and_then(|at| texts.get(at)).is_some_and(|it| is_one_of(it, "-eq -ne -lt -le -gt -ge"))
    };
    for (at, word) in words.iter().enumerate() {
        let holes = &mut holes[word.holes.clone()];
        let before = at.checked_sub(1);
        let is_number = name == b"[[" && (compares(before) || compares(Some(at + 1)));
        if at > name_at && (is_number || name == b"let") {
            assign(holes, Role::Number, level);
        } else if script == Some(at) || code.is_some_and(|code| at >= code) {
            assign(holes, Role::Code, level);
        }
        let is_tested =
            is_one_of(name, "[[ [ test printf") && before.is_some_and(|it| texts[it] == b"-v");
        let is_name = if is_array {
            word.text.starts_with(b"[")
        } else {
            at < name_at || is_number || is_tested || is_one_of(name, TAKE_NAMES)
        };
        let sign = word.text.find_byte(b'=').unwrap_or(word.text.len());
        for hole in holes.iter_mut().filter(|_| is_name) {
            let place = hole.span.start - word.start;
            if place < sign && word.text[..place].contains(&b'[') {
                assign(std::slice::from_mut(hole), Role::Subscript, level);
            } else if place > sign && declares_integers {
                assign(std::slice::from_mut(hole), Role::Number, level);
            }
        }
    }
}

/// The index of a word that this shell will run, or a child that inherits its variables.
pub(super) fn inner_script(words: &[&[u8]]) -> Option<usize> {
    let name = *words.iter().find(|word| !word.contains(&b'='))?;
    if name == b"trap" {
        return (words.len() > 1).then_some(1);
    }
    let index = inline_script(words)?;
    let wrappers = "env exec timeout nice nohup stdbuf taskset flock srun xargs find";
    let strangers = "-i - --ignore-environment sudo su ssh docker podman singularity apptainer";
    let may_lose = |word: &&[u8]| is_one_of(word, strangers) || word.starts_with(b"--export");
    let inherits = is_one_of(name, wrappers) && !words[..index].iter().any(may_lose);
    (is_shell(name) || inherits).then_some(index)
}

/// The text within a word that is one quotation, and has no command substitution of its own.
pub(super) fn unquoted(word: &[u8]) -> Option<Vec<u8>> {
    match word {
        [b'\'', inner @ .., b'\''] if !inner.contains(&b'\'') => Some(inner.to_vec()),
        [b'"', inner @ .., b'"'] => {
            let bare = inner.replace(r"\\", "").replace("\\\"", "").replace(r"\$", "");
            let is_simple = bare.find_byteset(b"\"`").is_none() && !bare.contains_str("$(");
            shlex::bytes::split(word).filter(|_| is_simple)?.pop()
        }
        _ => None,
    }
}

/// Whether a placeholder is plainly a command of its own, as in `sh -c 'cd x && {}'`.
pub(super) fn is_command(script: &[u8], hole: &Range<usize>) -> bool {
    let before = script[..hole.start].trim_ascii_end();
    before.find_byteset(b"'\"`\\([<>#{").is_none()
        && !before.contains_str("case")
        && before.last().is_none_or(|byte| b";&|".contains(byte))
        && script.get(hole.end).is_none_or(|byte| b" \t\n;&|<>".contains(byte))
}

/// Whether anything in the text could evaluate a value, which may reach it through a variable.
/// This looks at words alone, so that it holds where the text is misread.
pub(super) fn may_evaluate(text: &[u8]) -> bool {
    let has_word = |list| text.split(|byte| !is_name(byte)).any(|word| is_one_of(word, list));
    let has = |marks: &str| marks.split(' ').any(|mark| text.contains_str(mark));
    let has_offset_or_subscript = text.split_str("${").skip(1).any(|rest| {
        match &rest[rest.iter().take_while(|byte| is_name(byte) || b"#@*".contains(byte)).count()..]
        {
            [b':', next, ..] => !b"-=?+".contains(next),
            [b'[', b'@' | b'*', b']', b'}', ..] => false,
            [b'[', ..] => true,
            _ => false,
        }
    });
    has_offset_or_subscript
        || has("(( $[ ${! ]= ]+=")
        || has_word(TAKE_NAMES)
        || has_word("RANDOM SRANDOM SECONDS OPTIND HISTCMD")
        || (has("[[") && has("-eq -ne -lt -le -gt -ge"))
        || (has("-v") && (has("[") || has_word("test printf")))
}

/// Whether evaluating the item as a number, a name or an array would run a command.
pub(super) fn runs_if_evaluated(item: &[u8]) -> bool {
    let start = if item.starts_with(b"(") { Some(0) } else { item.find_byte(b'[') };
    start.is_some_and(|start| has_substitution(&item[start..]))
}

pub(super) fn has_substitution(item: &[u8]) -> bool {
    ["$(", "${", "$[", "$_", "`", "<(", ">("].iter().any(|mark| item.contains_str(mark))
}

/// Numbers and operators, without the name of any variable.
pub(super) fn is_numeric(item: &[u8]) -> bool {
    let mut operands = item.split(|byte| b" \t+-*/%<>=!&|^~?:,.()".contains(byte));
    let is_digit = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'#';
    !item.trim_ascii().is_empty()
        && operands.all(|it| it.first().is_none_or(u8::is_ascii_digit) && it.iter().all(is_digit))
}
