//! The templates beside the command, for a task's name and the files of its streams.

use bstr::{BString, ByteSlice};
use coaster_engine::problem::{Problem, Result};
use coaster_protocol::Streams;
use coaster_service::intake::NewTask;

use super::placeholder::{Placeholder, Values};
use super::word::Word;
use crate::input::warnings::Warnings;

const OPTIONS: [&str; 4] = ["--name", "--stdin", "--stdout", "--stderr"];

/// As the user wrote them. They are for the tasks that have none of their own.
#[derive(Default)]
pub struct Labels {
    pub name: Option<BString>,
    pub streams: Streams,
}

/// In the order of [`OPTIONS`].
pub(in crate::input) struct LabelTemplates([Option<Word>; 4], Warnings);

impl Labels {
    pub(super) fn texts(&self) -> [Option<&BString>; 4] {
        let Streams { stdin, stdout, stderr } = &self.streams;
        [&self.name, stdin, stdout, stderr].map(Option::as_ref)
    }

    pub(super) fn parse(&self, columns: &[String], warnings: &Warnings) -> Result<LabelTemplates> {
        let words = self.texts().map(|text| Some(Word::text(text?, false, columns)));
        let labels = LabelTemplates(words, warnings.clone());
        match labels.option_with(|placeholder| placeholder == Placeholder::Slot) {
            Some(option) => Err(Problem::new(format!(
                "{{%}} cannot be in {option}: a waiting task has no slot"
            ))
            .remedy("write {#}, the task's number")),
            None => Ok(labels),
        }
    }

    /// For a task file, which has no items.
    pub(in crate::input) fn parse_alone(&self, warnings: &Warnings) -> Result<LabelTemplates> {
        let labels = self.parse(&[], warnings)?;
        match labels.option_with(Placeholder::is_item) {
            Some(option) => Err(Problem::new(format!("a task file has no items for {option}"))
                .remedy("write {#}, the task's number")),
            None => Ok(labels),
        }
    }
}

impl LabelTemplates {
    fn option_with(&self, is_wanted: impl Fn(Placeholder) -> bool) -> Option<&'static str> {
        let has_one = |word: &Word| word.placeholders().into_iter().any(&is_wanted);
        Some(OPTIONS[self.0.iter().position(|word| word.as_ref().is_some_and(has_one))?])
    }

    pub(super) fn placeholders(&self) -> impl Iterator<Item = Placeholder> {
        self.0.iter().flatten().flat_map(Word::placeholders)
    }

    pub(super) fn has_items_on_stdin(&self) -> bool {
        self.0[1].iter().flat_map(Word::placeholders).any(Placeholder::is_item)
    }

    pub(in crate::input) fn label_numbered(&self, task: NewTask, number: u64) -> Result<NewTask> {
        let number = number.to_string();
        self.label(task, &Values { items: &[], cells: &[], number: number.as_bytes() })
    }

    pub(super) fn label(&self, mut task: NewTask, values: &Values) -> Result<NewTask> {
        if self.0.iter().all(Option::is_none) {
            return Ok(task);
        }
        let fill = |word| -> Result<BString> {
            Ok(bstr::join(" ", Word::fill(std::slice::from_ref(word), values, &self.1)?).into())
        };
        if let (None, Some(word)) = (&task.name, &self.0[0]) {
            task.name = Some(fill(word)?.to_str_lossy().into_owned()).filter(|it| !it.is_empty());
        }
        let mut streams = task.program.streams.take().unwrap_or_default();
        let places = [&mut streams.stdin, &mut streams.stdout, &mut streams.stderr];
        for ((place, word), option) in places.into_iter().zip(&self.0[1..]).zip(&OPTIONS[1..]) {
            if let (None, Some(word)) = (&place, word)
                && place.insert(fill(word)?).is_empty()
            {
                return Err(Problem::new(format!("the name of the file for {option} is empty"))
                    .remedy("give it one, or /dev/null"));
            }
        }
        task.program.streams = Some(streams).filter(|it| **it != Streams::default());
        Ok(task)
    }
}
