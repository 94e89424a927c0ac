//! Command templates, with GNU parallel's placeholders. An item never becomes shell syntax.

mod placeholder;
mod roles;
mod scan;
mod script;
#[cfg(test)]
mod tests;

use bstr::{BString, ByteSlice};
use coaster_engine::problem::{Problem, Result};
use coaster_engine::text::{single_quoted, typable};
use coaster_protocol::{Command, Files};
use coaster_service::intake::NewTask;
use placeholder::{Part, Placeholder, Values};
use script::{SLOT_VARIABLE, Script, beware_of_code};

use super::shells::{inline_script, start_of_code};
use super::warnings::Warnings;

pub(super) struct Template {
    command: Form,
    inputs: Vec<Word>,
    outputs: Vec<Word>,
    warnings: Warnings,
}

enum Form {
    Shell(Script),
    Argv(Vec<Word>),
}

enum Word {
    /// `is_code` if the program hands it to a shell, as `ssh` does.
    Text { pieces: Vec<Piece>, is_code: bool },
    /// What follows `sh -c`.
    Script(Script),
}

enum Piece {
    Text(BString),
    Placeholder(Placeholder),
}

/// Keeps the slot's place in a filled word. No item or word holds it.
const SLOT_MARK: u8 = 0;

impl Template {
    /// One word is shell text, and several are an argv.
    pub(super) fn parse(words: &[BString], files: &Files, warnings: &Warnings) -> Result<Template> {
        if words.iter().any(|word| word.contains(&0)) {
            return Err(coaster_service::intake::holds_nul());
        }
        let command = if let [line] = words {
            Form::Shell(Script::new(line.clone(), false))
        } else {
            let (script, code) = (inline_script(words), start_of_code(words));
            let word = |(at, word): (usize, &BString)| match code {
                _ if script == Some(at) && code.is_none_or(|code| code > at) => {
                    Word::Script(Script::new(word.clone(), true))
                }
                _ => Word::text(word, code.is_some_and(|code| at >= code)),
            };
            Form::Argv(words.iter().enumerate().map(word).collect())
        };
        let paths = |paths: &[BString]| paths.iter().map(|path| Word::text(path, false)).collect();
        let template = Template {
            command,
            inputs: paths(&files.inputs),
            outputs: paths(&files.outputs),
            warnings: warnings.clone(),
        };
        if template.in_files().any(|placeholder| placeholder == Placeholder::Slot) {
            return Err(Problem::new(
                "{%} cannot name a declared file: a waiting task has no slot",
            )
            .remedy("write {#}, the task's number"));
        }
        Ok(template)
    }

    fn in_command(&self) -> Vec<Placeholder> {
        match &self.command {
            Form::Shell(script) => script.placeholders().collect(),
            Form::Argv(words) => words.iter().flat_map(Word::placeholders).collect(),
        }
    }

    fn in_files(&self) -> impl Iterator<Item = Placeholder> {
        self.inputs.iter().chain(&self.outputs).flat_map(Word::placeholders)
    }

    pub(super) fn has_placeholder(&self) -> bool {
        self.in_files().chain(self.in_command()).any(|it| matches!(it, Placeholder::Item { .. }))
    }

    /// Readies the template for so many sources. With no placeholder, items go at the end.
    pub(super) fn expect_sources(&mut self, sources: usize) -> Result<()> {
        for placeholder in self.in_files().chain(self.in_command()) {
            if let Placeholder::Item { source: Some(source), .. } = placeholder
                && source > sources
            {
                return Err(Problem::new(format!(
                    "{{{source}}} has no source: there are {sources}"
                ))
                .remedy("add a `:::` list, or put the command into a script if you mean braces"));
            }
        }
        if self.in_command().is_empty() {
            match &mut self.command {
                Form::Shell(script) => *script = script.with_items(&self.warnings),
                Form::Argv(words) => {
                    let all = Placeholder::Item { source: None, part: Part::Whole };
                    let is_code = matches!(words.last(), Some(Word::Text { is_code: true, .. }));
                    words.push(Word::Text { pieces: vec![Piece::Placeholder(all)], is_code });
                }
            }
        }
        Ok(())
    }

    pub(super) fn task(&self, items: &[&[u8]], number: u64) -> Result<NewTask> {
        if items.iter().any(|item| item.contains(&0)) {
            return Err(coaster_service::intake::holds_nul());
        }
        let digits = number.to_string();
        let values = Values { items, number: digits.as_bytes() };
        let command = match &self.command {
            Form::Shell(script) => Command::Shell(script.fill(&values, &self.warnings)?),
            Form::Argv(words) => argv_command(self.fill(words, &values)?),
        };
        let inputs = self.fill(&self.inputs, &values)?;
        let outputs = self.fill(&self.outputs, &values)?;
        NewTask::new(command, number)?.with_files(Files { inputs, outputs })
    }

    /// The items of several sources make several words.
    fn fill(&self, words: &[Word], values: &Values) -> Result<Vec<BString>> {
        let mut filled = Vec::with_capacity(words.len());
        for word in words {
            let (pieces, is_code) = match word {
                Word::Text { pieces, is_code } => (pieces, *is_code),
                Word::Script(script) => {
                    filled.push(script.fill(values, &self.warnings)?);
                    continue;
                }
            };
            let mut text = BString::default();
            for piece in pieces {
                match piece {
                    Piece::Text(part) => text.extend_from_slice(part),
                    Piece::Placeholder(Placeholder::Slot) => text.push(SLOT_MARK),
                    Piece::Placeholder(placeholder) => {
                        for (index, item) in placeholder.texts(values).enumerate() {
                            if index > 0 {
                                filled.push(std::mem::take(&mut text));
                            }
                            if is_code {
                                beware_of_code(item, &self.warnings);
                            }
                            text.extend_from_slice(item);
                        }
                    }
                }
            }
            filled.push(text);
        }
        Ok(filled)
    }
}

/// Only a shell on the node can fill the slot in.
fn argv_command(words: Vec<BString>) -> Command {
    if !words.iter().any(|word| word.contains(&SLOT_MARK)) {
        return Command::Argv(words);
    }
    let slot = format!("\"${SLOT_VARIABLE}\"");
    let quoted = words.iter().map(|word| {
        let parts = word.split_str(&[SLOT_MARK]);
        let parts = parts.map(|part| if part.is_empty() { Vec::new() } else { typable(part) });
        if word.is_empty() { single_quoted(word) } else { bstr::join(&slot, parts) }
    });
    Command::Shell(bstr::join(" ", quoted).into())
}

impl Word {
    fn text(mut rest: &[u8], is_code: bool) -> Word {
        let (mut pieces, mut text) = (Vec::new(), BString::default());
        while let [byte, after @ ..] = rest {
            if let Some((placeholder, length)) = Placeholder::starting(rest) {
                pieces.push(Piece::Text(std::mem::take(&mut text)));
                pieces.push(Piece::Placeholder(placeholder));
                rest = &rest[length..];
            } else {
                text.push(*byte);
                rest = after;
            }
        }
        pieces.push(Piece::Text(text));
        Word::Text { pieces, is_code }
    }

    fn placeholders(&self) -> Vec<Placeholder> {
        match self {
            Word::Script(script) => script.placeholders().collect(),
            Word::Text { pieces, .. } => (pieces.iter())
                .filter_map(|piece| match piece {
                    Piece::Placeholder(placeholder) => Some(*placeholder),
                    Piece::Text(_) => None,
                })
                .collect(),
        }
    }
}
