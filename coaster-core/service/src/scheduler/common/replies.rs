//! Asking a scheduler without doing I/O.

use std::collections::HashMap;

use coaster_engine::text::brief;

pub type Argv = Vec<String>;

/// What a scheduler's command did. One that was killed or timed out has no code.
#[derive(Clone, Debug, Default)]
pub struct Reply {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Reply {
    pub(crate) fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    pub(crate) fn is_silent(&self) -> bool {
        self.stdout.trim().is_empty() && self.stderr.trim().is_empty()
    }

    pub(crate) fn unreadable(&self) -> Pending {
        Pending::Failed(format!("its reply is not a list of jobs: {}", brief(&self.words(), 200)))
    }

    /// The scheduler's own words, on one line and without repeats.
    pub(crate) fn words(&self) -> String {
        let mut lines: Vec<&str> =
            self.stderr.lines().chain(self.stdout.lines()).map(str::trim).collect();
        lines.retain(|line| line.contains(char::is_alphanumeric));
        lines.dedup();
        match (lines.is_empty(), self.code) {
            (true, Some(code)) => format!("exit code {code} and no message"),
            _ => brief(&lines.join(" / "), 1000),
        }
    }
}

/// The commands that have been run so far for one question.
///
/// A function that needs another fails with [`Pending::Needs`], and is called again once that has
/// been run. So it reads as a plain sequence of calls, and does no I/O.
#[derive(Default)]
pub struct Replies(pub HashMap<Argv, Reply>);

#[derive(Debug)]
pub enum Pending {
    Needs(Argv),
    Failed(String),
}

pub type Asking<T> = Result<T, Pending>;

impl Replies {
    pub(crate) fn to(&self, words: &[&str]) -> Asking<&Reply> {
        let argv = argv(words);
        self.0.get(&argv).ok_or(Pending::Needs(argv))
    }

    /// The stdout of a command that a site may well keep from its users, and then nothing.
    pub(crate) fn optional(&self, words: &[&str]) -> Asking<&str> {
        let reply = self.to(words)?;
        Ok(if reply.succeeded() { &reply.stdout } else { "" })
    }

    pub(crate) fn user(&self) -> Asking<&str> {
        Ok(self.optional(&["id", "-un"])?.trim())
    }

    /// The stdout of a command that must succeed.
    pub(crate) fn stdout(&self, words: &[&str]) -> Asking<&str> {
        let reply = self.to(words)?;
        if reply.succeeded() { Ok(&reply.stdout) } else { Err(Pending::Failed(reply.words())) }
    }
}

pub(crate) fn argv(words: &[&str]) -> Argv {
    words.iter().map(|&word| word.to_owned()).collect()
}

/// One call that takes all the `ids` after its own `words`.
pub(crate) fn one_call(words: &[&str], ids: impl Iterator<Item = String>) -> Vec<Argv> {
    vec![argv(words).into_iter().chain(ids).collect()]
}
