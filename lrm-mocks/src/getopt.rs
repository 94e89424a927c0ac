//! Options as glibc's `getopt_long` reads them, in its words when they are wrong.

use std::collections::BTreeMap;

/// Values by long name; a flag's is empty. The last one given wins.
pub(crate) type Options = BTreeMap<String, String>;

struct Known<'a> {
    short: Option<char>,
    long: &'a str,
    needs_value: bool,
    takes_value: bool,
}

/// `spec` lists options such as `N:nodes=` (needs a value), `exclusive?` (may have one) and
/// `H:hold`. Returns the operands. With `stop`, the first of them ends the options.
pub(crate) fn parse(
    spec: &str,
    args: &[String],
    stop: bool,
    options: &mut Options,
) -> Result<Vec<String>, String> {
    let known: Vec<_> = spec.split_whitespace().map(describe).collect();
    let (mut args, mut operands) = (args.iter().cloned(), Vec::new());
    while let Some(arg) = args.next() {
        if arg == "--" {
            break;
        } else if let Some(text) = arg.strip_prefix("--") {
            let (name, value) = text.split_once('=').map_or((text, None), |(n, v)| (n, Some(v)));
            let like: Vec<_> =
                known.iter().filter(|option| option.long.starts_with(name)).collect();
            let option = match (like.iter().find(|option| option.long == name), &like[..]) {
                (Some(option), _) | (None, [option]) => option,
                (None, []) => return Err(format!("unrecognized option '{arg}'")),
                (None, _) => return Err(format!("option '{arg}' is ambiguous")),
            };
            let wrong = |what| format!("option '--{}' {what} an argument", option.long);
            let value = match value {
                Some(_) if !option.takes_value => return Err(wrong("doesn't allow")),
                None if option.needs_value => args.next().ok_or_else(|| wrong("requires"))?,
                value => value.unwrap_or_default().into(),
            };
            options.insert(option.long.into(), value);
        } else if let Some(letters) = arg.strip_prefix('-').filter(|rest| !rest.is_empty()) {
            for (at, letter) in letters.char_indices() {
                let option = known.iter().find(|option| option.short == Some(letter));
                let option = option.ok_or_else(|| format!("invalid option -- '{letter}'"))?;
                let missing = || format!("option requires an argument -- '{letter}'");
                let value = match &letters[at + 1..] {
                    "" if option.needs_value => args.next().ok_or_else(missing)?,
                    rest if option.takes_value => rest.into(),
                    _ => String::new(),
                };
                options.insert(option.long.into(), value);
                if option.takes_value {
                    break;
                }
            }
        } else {
            operands.push(arg);
            if stop {
                break;
            }
        }
    }
    operands.extend(args);
    Ok(operands)
}

fn describe(word: &str) -> Known<'_> {
    let (short, rest) = word.split_once(':').unwrap_or(("", word));
    Known {
        short: short.chars().next(),
        long: rest.trim_end_matches(['=', '?']),
        needs_value: rest.ends_with('='),
        takes_value: rest.ends_with(['=', '?']),
    }
}

/// Each option's letter and value, in the order given.
pub(crate) type Letters = Vec<(char, String)>;

/// Options as plain `getopt` reads them: in `spec`, a colon follows a letter that needs a value.
pub(crate) fn letters(
    spec: &str,
    args: &[String],
    stop: bool,
) -> Result<(Letters, Vec<String>), String> {
    let (mut args, mut options, mut operands) = (args.iter().cloned(), Vec::new(), Vec::new());
    while let Some(arg) = args.next().filter(|arg| arg != "--") {
        let Some(letters) = arg.strip_prefix('-').filter(|rest| !rest.is_empty()) else {
            operands.push(arg);
            if stop {
                break;
            }
            continue;
        };
        for (at, letter) in letters.char_indices() {
            let known = spec.find(letter).filter(|_| letter != ':');
            let known = known.ok_or_else(|| format!("invalid option -- '{letter}'"))?;
            if !spec[known + 1..].starts_with(':') {
                options.push((letter, String::new()));
                continue;
            }
            let missing = || format!("option requires an argument -- '{letter}'");
            let value = match &letters[at + 1..] {
                "" => args.next().ok_or_else(missing)?,
                rest => rest.to_owned(),
            };
            options.push((letter, value));
            break;
        }
    }
    operands.extend(args);
    Ok((options, operands))
}

/// The last value given for a letter.
pub(crate) fn last(options: &Letters, letter: char) -> Option<&str> {
    options.iter().rev().find(|option| option.0 == letter).map(|option| option.1.as_str())
}
