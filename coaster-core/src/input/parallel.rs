//! What a command means to GNU parallel, and does not mean here.

use bstr::{BString, ByteSlice};
use coaster_engine::problem::{Problem, Result};

use super::shells::{is_one_of, start_of_code};
use super::warnings::{Doubt, Warnings};

const BY_THE_SHELL: &str =
    "quote the command as one word, begin it with `item={};`, and use the shell's own ${item%…}";

pub(super) fn check_command(words: &[BString], has_items: bool, to: &Warnings) -> Result<()> {
    let text = bstr::join(" ", words);
    let perl = perl_expression(&text);
    // With no items it may be plain text.
    if perl.is_some_and(|code| has_items || code.find_byteset(b"$/:(").is_some()) {
        return Err(Problem::new("{= =} is GNU parallel's Perl, which is not run here")
            .remedy(format!("write {{.}} or {{/}}, or {BY_THE_SHELL}")));
    }
    // These are common enough in other languages to be let through.
    let lacking = "{+/} {+.} {..} {+..} {...} {/..} {/...} {##} {0#} {0%} {-1} {-2}";
    if let Some(found) =
        lacking.split(' ').find(|it| text.contains_str(it)).or(perl.map(|_| "{= =}"))
    {
        to.once(Doubt::ForeignPlaceholder, || {
            Problem::new(format!("{found} is not a placeholder here, and stays as it is"))
                .remedy(BY_THE_SHELL)
        });
    }
    let arguments = words[..start_of_code(words).unwrap_or(words.len())].iter().skip(1);
    let mut operators = arguments
        .filter(|word| is_one_of(word, "> >> < | || && 2> 2>> &> 2>&1 >/dev/null 2>/dev/null"));
    if let Some(operator) = operators.next() {
        to.once(Doubt::OperatorAsArgument, || {
            Problem::new(format!(
                "`{operator}` is only an argument of `{}`: no shell reads it",
                words[0]
            ))
            .remedy("quote the whole command as one word, as in 'sort {} | uniq > {.}.out'")
        });
    }
    Ok(())
}

/// What stands within `{= =}` or `{=1 =}`. `{=}` is sed's.
fn perl_expression(text: &[u8]) -> Option<&[u8]> {
    let mut starts = text
        .find_iter("{=")
        .filter(|&at| !text[..at].ends_with(b"$") && !text[at..].starts_with(b"{=}"));
    Some(text[starts.next()? + 2..].split_once_str("=}")?.0)
}
