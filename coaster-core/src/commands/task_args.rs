//! The options that say what to run.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use clap::value_parser;
use coaster_engine::problem::{Problem, Result};
use coaster_engine::task::Requirements;
use coaster_engine::units::{Bytes, Gpus, Span};
use coaster_protocol::Files;

use crate::input::Source;

#[derive(clap::Args)]
pub(super) struct TaskArgs {
    /// One shell command a line; `-` is stdin; *.jsonl is JSON Lines
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// A command template with {} {.} {/} {//} {/.} {1} {#} {%}, then any `::: ITEM…` or `:::: FILE…`.
    /// One word is shell text; several are a program and its arguments
    #[arg(last = true, value_name = "COMMAND", conflicts_with = "files")]
    template: Vec<OsString>,
    /// Take the template's items from a range of numbers, such as 1-1000
    #[arg(long, value_name = "A-B", value_parser = parse_range, conflicts_with = "files")]
    range: Option<RangeInclusive<u64>>,
    /// Files or folders that each task reads, such as {}. A remote site gets copies
    #[arg(long, value_name = "TEMPLATE", num_args = 1.., conflicts_with = "files")]
    input: Vec<OsString>,
    /// Files or folders that each task must write, such as {.}.out. They are copied back
    #[arg(long, value_name = "TEMPLATE", num_args = 1.., conflicts_with = "files")]
    output: Vec<OsString>,
    /// Read FILE as JSON Lines, whatever its name
    #[arg(long, conflicts_with = "template")]
    jsonl: bool,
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
    pub(super) fn source(mut self) -> Result<Source> {
        if self.files.len() > 1 {
            return Err(Problem::new("more than one task file").remedy(
                "put `--` before a command, as in `coaster run -- gzip {} ::: *.dat`, \
                 or join files with `cat`",
            ));
        }
        if let Some(path) = self.files.pop() {
            return Ok(Source::File { path, is_json: self.jsonl });
        }
        if self.template.is_empty() {
            return Err(Problem::new("no tasks").remedy(
                "give a file of commands, or a template as in `coaster run --range 1-10 -- echo {}`",
            ));
        }
        let [words, inputs, outputs] = [self.template, self.input, self.output]
            .map(|words| words.into_iter().map(|word| word.into_vec().into()).collect());
        Ok(Source::Template { words, range: self.range, files: Files { inputs, outputs } })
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
            sites: Vec::new(),
        }
    }
}

fn parse_range(text: &str) -> Result<RangeInclusive<u64>, String> {
    let bounds =
        text.split_once('-').and_then(|(a, b)| a.trim().parse().ok().zip(b.trim().parse().ok()));
    match bounds {
        Some((first, last)) if first <= last => Ok(first..=last),
        _ => Err("write FIRST-LAST with the smaller number first, such as 1-1000".to_owned()),
    }
}
