//! Command templates, with GNU parallel's placeholders. An item never becomes shell syntax.

mod columns;
mod labels;
mod placeholder;
mod roles;
mod scan;
mod script;
#[cfg(test)]
mod tests;
mod word;

use bstr::{BString, ByteSlice};
use coaster_engine::problem::{Problem, Result};
use coaster_engine::text::{count, single_quoted, typable};
use coaster_protocol::{Command, Files};
use coaster_service::intake::NewTask;
use labels::LabelTemplates;
pub use labels::Labels;
use placeholder::{Placeholder, Values};
use script::{SLOT_VARIABLE, Script};
use word::{SLOT_MARK, Word};

use super::shells::{inline_script, start_of_code};
use super::warnings::Warnings;
pub(super) use columns::first_word_in_braces;

pub(super) struct Template {
    command: Form,
    inputs: Vec<Word>,
    outputs: Vec<Word>,
    labels: LabelTemplates,
    /// Of the table, if there is one.
    columns: Vec<String>,
    /// The highest number in a placeholder such as `{2}`.
    least_items: usize,
    warnings: Warnings,
}

enum Form {
    Shell(Script),
    Argv(Vec<Word>),
}

impl Template {
    /// One word is shell text, and several are an argv.
    pub(super) fn parse(
        words: &[BString],
        files: &Files,
        labels: &Labels,
        columns: &[String],
        warnings: &Warnings,
    ) -> Result<Template> {
        if words.iter().any(|word| word.contains(&0)) {
            return Err(coaster_service::intake::holds_nul());
        }
        let command = if let [line] = words {
            Form::Shell(Script::new(line.clone(), false, columns))
        } else {
            let (script, code) = (inline_script(words), start_of_code(words));
            let word = |(at, word): (usize, &BString)| match code {
                _ if script == Some(at) && code.is_none_or(|code| code > at) => {
                    Word::Script(Script::new(word.clone(), true, columns))
                }
                _ => Word::text(word, code.is_some_and(|code| at >= code), columns),
            };
            Form::Argv(words.iter().enumerate().map(word).collect())
        };
        let paths =
            |paths: &[BString]| paths.iter().map(|path| Word::text(path, false, columns)).collect();
        let template = Template {
            command,
            inputs: paths(&files.inputs),
            outputs: paths(&files.outputs),
            labels: labels.parse(columns, warnings)?,
            columns: columns.to_vec(),
            least_items: 0,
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

    /// Refuses a `{word}` that is no column, in the texts that it was parsed from.
    pub(super) fn check_columns(
        &self,
        words: &[BString],
        files: &Files,
        labels: &Labels,
    ) -> Result<()> {
        let paths = files.inputs.iter().chain(&files.outputs);
        let mut texts = words.iter().chain(paths).chain(labels.texts().into_iter().flatten());
        let checked =
            texts.try_for_each(|text| columns::check(text, &self.columns, &self.warnings));
        checked.map_err(|problem| match &problem.remedy {
            Some(remedy) if !self.has_cell() && self.columns.len() <= 2 => {
                let remedy = format!("{remedy}\n  help: remove any title above the header");
                problem.remedy(remedy)
            }
            _ => problem,
        })
    }

    fn has_cell(&self) -> bool {
        self.placeholders().any(|it| matches!(it, Placeholder::Cell { .. }))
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

    fn placeholders(&self) -> impl Iterator<Item = Placeholder> {
        self.in_files().chain(self.in_command()).chain(self.labels.placeholders())
    }

    pub(super) fn has_placeholder(&self) -> bool {
        self.placeholders().any(Placeholder::is_item)
    }

    /// Readies the template for so many lists beside its table, whose items may each be split into
    /// more. With no placeholder, items go at the end.
    pub(super) fn expect_sources(&mut self, lists: usize, are_split: bool) -> Result<()> {
        let numbers = self.placeholders().filter_map(|placeholder| match placeholder {
            Placeholder::Item { source, .. } => source,
            _ => None,
        });
        self.least_items = numbers.max().unwrap_or(0);
        let sources = if lists == 0 { self.columns.len() } else { lists };
        if self.least_items > sources && !are_split {
            let what = format!("{{{}}} has no source: there are {sources}", self.least_items);
            return Err(Problem::new(what)
                .remedy("add a `:::` list, or put the command into a script if you mean braces"));
        }
        if let (1.., Some(first)) = (lists, self.columns.first())
            && !self.has_cell()
        {
            return Err(Problem::new("the command uses no column of the table")
                .remedy(format!("write {{{first}}} for a cell, and {{}} for the other items")));
        }
        if self.in_command().is_empty() && !self.labels.has_items_on_stdin() {
            match &mut self.command {
                Form::Shell(script) => *script = script.with_items(&self.columns, &self.warnings),
                Form::Argv(words) => {
                    let is_code = matches!(words.last(), Some(Word::Text { is_code: true, .. }));
                    words.push(Word::all_items(is_code));
                }
            }
        }
        Ok(())
    }

    /// `all` begins with the table's cells.
    pub(super) fn task(&self, all: &[&[u8]], number: u64) -> Result<NewTask> {
        if all.iter().any(|item| item.contains(&0)) {
            return Err(coaster_service::intake::holds_nul().remedy(
                "add -0 if NUL ends each item; if this is UTF-16 without a byte order mark, save it as UTF-8",
            ));
        }
        let (cells, items) = all.split_at(self.columns.len());
        let items = if items.is_empty() { cells } else { items };
        if items.len() < self.least_items {
            let (text, columns) = (bstr::join(" ", items), count(items.len() as u64, "column"));
            let text = coaster_engine::text::brief(&text.to_str_lossy(), 60);
            let what = format!("`{text}` has {columns}, so there is no {{{}}}", self.least_items);
            return Err(Problem::new(what).remedy("mend that line, or check --colsep"));
        }
        let digits = number.to_string();
        let values = Values { items, cells, number: digits.as_bytes() };
        let fill = |words| Word::fill(words, &values, &self.warnings);
        let command = match &self.command {
            Form::Shell(script) => Command::Shell(script.fill(&values, &self.warnings)?),
            Form::Argv(words) => argv_command(fill(words)?),
        };
        let files = Files { inputs: fill(&self.inputs)?, outputs: fill(&self.outputs)? };
        self.labels.label(NewTask::new(command, number)?.with_files(files)?, &values)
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
