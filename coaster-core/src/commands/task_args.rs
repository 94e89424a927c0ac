//! The options that say what to run.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use bstr::BString;
use clap::value_parser;
use coaster_engine::problem::{Problem, Result};
use coaster_engine::task::Requirements;
use coaster_engine::units::{Bytes, Gpus, Span};
use coaster_protocol::{Files, Streams, TaskId};
use coaster_service::intake::{Prerequisite, Target};
use regex_lite::Regex;

use crate::input::{Input, Labels, Numbers, Source, Sweep};

#[derive(clap::Args)]
pub(super) struct TaskArgs {
    /// One shell command a line; `-` is stdin; *.jsonl is JSON Lines
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// A command template with {} {.} {/} {//} {/.} {1} {#} {%}, then any `::: ITEM…` or `:::: FILE…`;
    /// `:::+` and `::::+` pair a list with the one before.
    /// One word is shell text; several are a program and its arguments
    #[arg(last = true, value_name = "COMMAND")]
    template: Vec<OsString>,
    /// A task for each row of a CSV or TSV file with a header; {column} is its cell
    #[arg(long, value_name = "FILE")]
    table: Option<PathBuf>,
    /// Take the template's items from numbers, such as 1-1000, 0-100:5 or 1-10,15
    #[arg(long, value_name = "A-B")]
    range: Option<Numbers>,
    /// Pad the numbers of --range with zeros to so many digits
    #[arg(long, value_name = "N", requires = "range")]
    #[arg(value_parser = value_parser!(u8).range(..=32))]
    pad: Option<u8>,
    /// Items in files and on stdin end in NUL, as from `find -print0`
    #[arg(short = '0', long)]
    null: bool,
    /// Split each item at this regular expression, into {1}, {2} and so on
    #[arg(short = 'C', long, value_name = "REGEX")]
    #[arg(value_parser = parse_separator)]
    colsep: Option<Regex>,
    /// Files or folders that each task reads, such as {}. A remote site gets copies
    #[arg(long, value_name = "TEMPLATE", num_args = 1..)]
    input: Vec<OsString>,
    /// Files or folders that each task must write, such as {.}.out. They are copied back
    #[arg(long, value_name = "TEMPLATE", num_args = 1..)]
    output: Vec<OsString>,
    /// Read FILE as JSON Lines, whatever its name
    #[arg(long, conflicts_with = "template")]
    jsonl: bool,
    /// Each task's name, such as sim-{#}. Tasks that share a name are a group
    #[arg(long, value_name = "TEMPLATE")]
    name: Option<OsString>,
    /// Start only once the tasks with this name or id are done. May be repeated
    #[arg(long, value_name = "X", value_parser = parse_target)]
    after: Vec<Target>,
    /// The same, however they ended
    #[arg(long, value_name = "X", value_parser = parse_target)]
    after_any: Vec<Target>,
    /// A file on the node for each task to read as its stdin
    #[arg(long, value_name = "TEMPLATE")]
    stdin: Option<OsString>,
    /// A file on the node for each task's stdout, such as logs/{#}.out, in place of capture
    #[arg(long, value_name = "TEMPLATE")]
    stdout: Option<OsString>,
    /// The same for its stderr
    #[arg(long, value_name = "TEMPLATE")]
    stderr: Option<OsString>,
}

#[derive(clap::Args)]
pub(super) struct WantsArgs {
    /// Further attempts after a failure [default: 0]
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Kill a task after this long, such as 90s or 2h
    #[arg(long, value_name = "D")]
    timeout: Option<Span>,
    /// How long a task should take, so that it gets a pilot with that much time left
    #[arg(long, value_name = "D")]
    time: Option<Span>,
    /// Cores for each task [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cores: Option<u32>,
    /// Memory to set aside for each task, such as 4G
    #[arg(long, value_name = "SIZE")]
    memory: Option<Bytes>,
    /// Kill a task that uses more memory than this
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<Bytes>,
    /// GPUs for each task, or a fraction of one such as 0.25
    #[arg(long, value_name = "N")]
    gpus: Option<Gpus>,
    /// Run each task with N MPI ranks of --cores each, which $COASTER_MPIRUN starts
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    ranks: Option<u32>,
    /// Give each task N whole nodes of one pilot, for MPI
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    nodes: Option<u32>,
    /// Among tasks that are ready, the higher goes first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = value_parser!(i32).range(-1_000_000..=1_000_000))]
    priority: Option<i32>,
}

impl TaskArgs {
    /// Takes a run's directory from before the task file.
    pub(super) fn take_run(&mut self) -> Option<PathBuf> {
        let names_run =
            self.files.first().is_some_and(|first| first.is_dir()) || self.files.len() == 2;
        (names_run || (!self.files.is_empty() && !self.template.is_empty()))
            .then(|| self.files.remove(0))
    }

    pub(super) fn is_stdin(&self) -> bool {
        self.files == [PathBuf::from("-")]
    }

    /// Tags need the items to be kept.
    pub(super) fn source(mut self, keeps_items: bool) -> Result<Source> {
        if self.files.len() > 1 {
            return Err(Problem::new("more than one task file").remedy(
                "put `--` before a command, as in `coaster run -- gzip {} ::: *.dat`, \
                 or join files with `cat`",
            ));
        }
        let for_templates = [
            ("a COMMAND", !self.template.is_empty()),
            ("--table", self.table.is_some()),
            ("--range", self.range.is_some()),
            ("--null", self.null),
            ("--colsep", self.colsep.is_some()),
            ("--input", !self.input.is_empty()),
            ("--output", !self.output.is_empty()),
        ];
        if let (Some(file), Some((option, _))) =
            (self.files.first(), for_templates.iter().find(|it| it.1))
        {
            return Err(Problem::new(format!(
                "the task file {} cannot be used with {option}",
                file.display()
            ))
            .remedy("give a file of commands, or else options and then `--` and a command"));
        }
        let input = if let Some(path) = self.files.pop() {
            Input::File { path, is_json: self.jsonl }
        } else if self.template.is_empty() {
            return Err(Problem::new("no tasks").remedy(match self.table {
                Some(_) => "add a command, as in `coaster run --table t.csv -- ./model {alpha}`",
                None => "give a file of commands, or a template as in `coaster run --range 1-10 -- echo {}`",
            }));
        } else {
            let [words, inputs, outputs] = [self.template, self.input, self.output]
                .map(|words| words.into_iter().map(bytes).collect());
            Input::Template(Box::new(Sweep {
                words,
                files: Files { inputs, outputs },
                table: self.table,
                range: self.range,
                width: self.pad.unwrap_or(0).into(),
                is_nul_ended: self.null,
                separator: self.colsep,
                keeps_items,
            }))
        };
        let [name, stdin, stdout, stderr] =
            [self.name, self.stdin, self.stdout, self.stderr].map(|word| word.map(bytes));
        let after = [(self.after, true), (self.after_any, false)].map(|(targets, must_succeed)| {
            targets.into_iter().map(move |target| Prerequisite { target, must_succeed })
        });
        Ok(Source {
            input,
            labels: Labels { name, streams: Streams { stdin, stdout, stderr } },
            after: after.into_iter().flatten().collect(),
        })
    }
}

impl WantsArgs {
    pub(super) fn requirements(&self) -> Requirements {
        Requirements {
            cores: self.cores,
            memory: self.memory.map(|bytes| bytes.0),
            memory_limit: self.memory_limit.map(|bytes| bytes.0),
            gpus: self.gpus,
            ranks: self.ranks,
            nodes: self.nodes,
            priority: self.priority,
            time: self.time.map(|span| span.0),
            timeout: self.timeout.map(|span| span.0),
            retries: self.retries,
            ..Requirements::default()
        }
    }
}

fn bytes(word: OsString) -> BString {
    word.into_vec().into()
}

fn parse_target(text: &str) -> Result<Target, &'static str> {
    match text.parse() {
        _ if !text.bytes().all(|byte| byte.is_ascii_digit()) => Ok(Target::Name(text.to_owned())),
        Ok(id @ 1..) => Ok(Target::Id(TaskId(id))),
        _ => Err("give a task's name, or its id from 1"),
    }
}

fn parse_separator(text: &str) -> Result<Regex, String> {
    let remedy = r"write one such as , or '\t' or ' +', with a backslash before | and .";
    match Regex::new(text) {
        Ok(separator) if !separator.is_match("") && text != "." => Ok(separator),
        Ok(_) => Err(format!("as a regular expression, that matches everywhere: {remedy}")),
        Err(error) => Err(format!("{error}: {remedy}")),
    }
}
