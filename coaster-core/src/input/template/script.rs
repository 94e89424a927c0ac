//! Filling shell text. A plain item is written in place. Any other is assigned to a variable ahead
//! of the text, so that the shell never parses it as part of a command.

use std::ops::Range;

use bstr::{BString, ByteSlice};
use coaster_engine::problem::{Problem, Result};
use coaster_engine::text::{brief, single_quoted, typable};

use super::placeholder::{Placeholder, Values};
use super::roles::{self, Role};
use super::scan::{HereDocument, Hole, Quoting, scan};
use crate::input::shells::is_name;
use crate::input::warnings::{Doubt, Warnings};

pub(super) const SLOT_VARIABLE: &str = "COASTER_SLOT";

pub(super) struct Script {
    text: BString,
    holes: Vec<Hole>,
    documents: Vec<HereDocument>,
    /// Begins the names of our variables and delimiters, and is nowhere in the text.
    prefix: String,
    exports: bool,
    may_evaluate: bool,
    has_string_keys: bool,
    /// The script of `sh -c`, where an item that stands as a command is meant as code.
    is_argument: bool,
}

/// Text to put in the place of a part of the template.
type Edit = (Range<usize>, BString);

impl Script {
    pub(super) fn new(text: BString, is_argument: bool, columns: &[String]) -> Script {
        let found = scan(&text, columns);
        let mut prefix = "_item".to_owned();
        while text.contains_str(&prefix) {
            prefix.push('x');
        }
        let has = |marks: &[&str]| marks.iter().any(|mark| text.contains_str(mark));
        Script {
            // A function may be exported to a child shell.
            exports: found.is_inherited || has(&["()", "function "]),
            may_evaluate: roles::may_evaluate(&text),
            has_string_keys: has(&[" -A", " -gA", " -rA"]),
            holes: found.holes,
            documents: found.documents,
            prefix,
            text,
            is_argument,
        }
    }

    pub(super) fn placeholders(&self) -> impl Iterator<Item = Placeholder> {
        self.holes.iter().map(|hole| hole.placeholder).filter(|it| *it != Placeholder::Doubled)
    }

    /// With the items of all sources at its end.
    pub(super) fn with_items(&self, columns: &[String], warnings: &Warnings) -> Script {
        let script =
            Script::new([&self.text[..], b" {}"].concat().into(), self.is_argument, columns);
        if script.holes.iter().any(|hole| hole.quoting == Quoting::Comment) {
            warnings.once(Doubt::ItemsInComment, || {
                Problem::new("the command ends in a comment, so it does not get the items")
                    .remedy("write {} where they belong, or in the comment if it needs none")
            });
        }
        script
    }

    pub(super) fn fill(&self, values: &Values, warnings: &Warnings) -> Result<BString> {
        let (mut edits, mut variables) = (Vec::<Edit>::new(), Vec::<&[u8]>::new());
        let mut expanded = vec![false; self.documents.len()];
        for hole in &self.holes {
            let mut filling = BString::default();
            if hole.placeholder == Placeholder::Doubled {
                filling.extend(&self.text[hole.span.start + 1..hole.span.end - 1]);
            }
            let mut needs_expansion = hole.placeholder == Placeholder::Slot;
            if needs_expansion {
                filling.extend(reference(SLOT_VARIABLE, hole).ok_or_else(unclear_slot)?.bytes());
            }
            for (index, item) in hole.placeholder.texts(values).enumerate() {
                filling.extend((index > 0).then_some(b' '));
                if self.is_argument && roles::is_command(&self.text, &hole.span) {
                    filling.extend(item);
                    continue;
                }
                self.check(hole, item, warnings)?;
                if self.is_safe_in_place(hole, item) {
                    filling.extend(item);
                    continue;
                }
                let known = variables.iter().position(|known| *known == item);
                let number = known.unwrap_or(variables.len()) + 1;
                variables.extend(known.is_none().then_some(item));
                let name = format!("{}{number}", self.prefix);
                filling.extend(reference(&name, hole).ok_or_else(|| unclear(item))?.bytes());
                needs_expansion = true;
            }
            if needs_expansion && let Some(document) = self.document_of(hole) {
                expanded[document] = true;
            }
            edits.push((hole.span.clone(), filling));
        }
        for (document, _) in self.documents.iter().zip(expanded).filter(|(_, is)| *is) {
            self.make_expandable(document, &mut edits);
        }
        edits.sort_by_key(|(span, _)| (span.start, span.end));
        let mut line = self.assignments(&variables);
        let mut done = 0;
        for (span, filling) in edits {
            line.extend(&self.text[done..span.start]);
            line.extend(filling.iter());
            done = span.end;
        }
        line.extend(&self.text[done..]);
        Ok(line)
    }

    fn assignments(&self, variables: &[&[u8]]) -> BString {
        let mut line = BString::default();
        for (index, item) in variables.iter().enumerate() {
            let export = if self.exports { "export " } else { "" };
            line.extend(format!("{export}{}{}=", self.prefix, index + 1).bytes());
            // `sh` may not know `$'…'`.
            line.extend(if self.is_argument { single_quoted(item) } else { typable(item) });
            line.extend(b"; ");
        }
        line
    }

    /// The innermost here-document that holds it.
    fn document_of(&self, hole: &Hole) -> Option<usize> {
        self.documents.iter().position(|document| document.body.contains(&hole.span.start))
    }

    /// Turns `<<'END'` into a here-document that expands our variables and nothing else.
    fn make_expandable(&self, document: &HereDocument, edits: &mut Vec<Edit>) {
        if document.is_literal {
            let delimiter = BString::from(format!("{}_end", self.prefix));
            edits.push((document.opener.clone(), delimiter.clone()));
            edits.push((document.closer.clone(), delimiter));
            let special = document.body.clone().filter(|&at| b"\\$`".contains(&self.text[at]));
            edits.extend(special.map(|at| (at..at, "\\".into())));
        }
    }

    fn is_safe_in_place(&self, hole: &Hole, item: &[u8]) -> bool {
        let is_descriptor = hole.quoting == Quoting::Bare
            && matches!(self.text.get(hole.span.end), Some(b'<' | b'>'))
            && item.iter().all(u8::is_ascii_digit);
        let is_operator = hole.quoting == Quoting::Operand && item.find_byteset(b"/:+-@").is_some();
        let may_end_document = self.documents.iter().any(|document| {
            document.body.contains(&hole.span.start) && document.delimiter.contains_str(item)
        });
        // A text that was not understood may hold a here-document too.
        let may_end_unknown = hole.quoting == Quoting::Unknown
            && self.text.contains_str("<<")
            && self.text.lines().any(|line| line.trim_ascii() == item);
        is_plain(item)
            && !(is_descriptor || is_operator || may_end_document || may_end_unknown)
            && !self.would_lengthen_name(hole, item)
    }

    /// As in `$prefix{}`, unless the longer name is that of a variable, as after `size1=5`.
    fn would_lengthen_name(&self, hole: &Hole, item: &[u8]) -> bool {
        let before = &self.text[..hole.span.start];
        let name = &before[before.iter().rposition(|byte| !is_name(byte)).map_or(0, |at| at + 1)..];
        let is_longer_set = || {
            let longer = [name, item].concat();
            self.assigns(&longer) || std::env::var_os(&*longer.to_str_lossy()).is_some()
        };
        before[..before.len() - name.len()].ends_with(b"$")
            && name.first().is_some_and(|first| !first.is_ascii_digit())
            && item.first().is_some_and(is_name)
            && matches!(hole.quoting, Quoting::Bare | Quoting::Double | Quoting::Operand)
            && !is_longer_set()
    }

    fn assigns(&self, name: &[u8]) -> bool {
        let assignment = [name, b"="].concat();
        self.text.find_iter(&assignment).any(|at| !self.text[..at].last().is_some_and(is_name))
    }

    fn check(&self, hole: &Hole, item: &[u8], warnings: &Warnings) -> Result<()> {
        let refusal = |why: &str| Problem::new(format!("the item {} {why}", shown(item)));
        let by_argument = "put the command into a script, and give it the item as an argument";
        let is_number = match hole.role {
            Role::Subscript => !self.has_string_keys,
            role => role == Role::Number,
        };
        if is_number && !roles::is_numeric(item) && !self.completes_number(hole, item) {
            return Err(refusal("is not a number, but the command does arithmetic with it")
                .remedy("remove it from the items, or use it outside the arithmetic"));
        }
        let is_evaluated = matches!(hole.role, Role::Evaluated | Role::Subscript);
        if (is_evaluated && roles::has_substitution(item))
            || (self.may_evaluate
                && hole.quoting != Quoting::Comment
                && roles::runs_if_evaluated(item))
        {
            return Err(refusal(
                "would run as a command if the shell took it for a number or a name",
            )
            .remedy("rename it, or leave arithmetic, arrays and `read` out of the command"));
        }
        if matches!(hole.role, Role::InScript { .. })
            && item.find_byteset(b"'\"`$\\\n;&|<>()").is_some()
        {
            return Err(refusal("would be code to the shell that reads the here-document")
                .remedy(by_argument));
        }
        if hole.role == Role::Code {
            beware_of_code(item, warnings);
        }
        Ok(())
    }

    /// As in `0x{}` and `16#{}`, or as the name of a variable that is plainly set.
    fn completes_number(&self, hole: &Hole, item: &[u8]) -> bool {
        let is_inherited = || {
            std::env::var(&*item.to_str_lossy()).is_ok_and(|it| roles::is_numeric(it.as_bytes()))
        };
        let follows = self.text[..hole.span.start].last().is_some_and(|b| is_name(b) || *b == b'#');
        !item.is_empty()
            && item.iter().all(is_name)
            && (follows || self.assigns(item) || is_inherited())
    }
}

/// For an item that the user hands to another shell, which we cannot quote it for.
pub(super) fn beware_of_code(item: &[u8], warnings: &Warnings) {
    if item.find_byteset(b" \t\n'\"`$\\;&|<>()*?[{#~").is_some() {
        warnings.once(Doubt::ItemReadAsCode, || {
            Problem::new(format!("another shell will read the item {} as code", shown(item)))
                .remedy("if it is meant as text, give it to a script as an argument, or on stdin")
        });
    }
}

/// No quotes change what these bytes mean.
fn is_plain(item: &[u8]) -> bool {
    !item.is_empty() && item.iter().all(|b| b.is_ascii_alphanumeric() || b"_-+./:@".contains(b))
}

fn reference(name: &str, hole: &Hole) -> Option<String> {
    let spelled = match hole.quoting {
        Quoting::Unknown => return None,
        _ if hole.role == (Role::InScript { is_bare: true }) => format!("'${{{name}}}'"),
        Quoting::Bare | Quoting::Operand | Quoting::Comment => format!("\"${name}\""),
        Quoting::Double => format!("${{{name}}}"),
        Quoting::Single => format!("'\"${name}\"'"),
        Quoting::Escaped => format!("'\"${name}\"$'"),
    };
    Some(if hole.is_escaped { spelled.replace('"', "\\\"").replace('$', r"\$") } else { spelled })
}

fn shown(item: &[u8]) -> String {
    format!("`{}`", brief(&item.to_str_lossy(), 80))
}

fn unclear(item: &[u8]) -> Problem {
    Problem::new(format!("the item {} needs quoting, and it is unclear which", shown(item)))
        .remedy("check the command's quotes, or begin it with `item={};` and write \"$item\"")
}

fn unclear_slot() -> Problem {
    Problem::new("it is unclear which quotes {%} stands in")
        .remedy(format!("check the command's quotes, or write ${SLOT_VARIABLE}"))
}
