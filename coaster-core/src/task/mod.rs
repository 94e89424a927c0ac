//! Tasks as users give them: lines of a file, JSON Lines, or a template with its items.

mod foreign;
mod items;
mod job_scripts;
mod json;
mod lines;
mod outputs;
mod samples;
mod shells;
mod source;
mod spool;
mod template;
mod warnings;

use std::time::Duration;

use coaster_worker::files::{as_path, stays_inside};
use coaster_worker::protocol::{Command, Files, Program, Size};
pub(crate) use lines::beware_of_signals;
pub(crate) use outputs::is_part_of_record;
pub(crate) use samples::{Demands, Samples};
use serde::{Deserialize, Serialize};
pub use source::{Reading, Source, Tasks};
pub use warnings::Warnings;

use crate::problem::{Problem, Result};

/// Linux refuses a longer argument, and a shell line is one argument to bash.
pub(crate) const MAX_WORD: usize = 128 * 1024 - 1;
pub(crate) const MAX_LINE: usize = 1 << 20;
pub(crate) const MAX_TASKS: u32 = 100_000_000;

/// What a task asks for. Absent values come from the command line, then from the defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Wants {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cores: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sites: Vec<String>,
}

impl Wants {
    #[must_use]
    pub fn or(&self, other: &Wants) -> Wants {
        Wants {
            cores: self.cores.or(other.cores),
            memory: self.memory.or(other.memory),
            gpus: self.gpus.or(other.gpus),
            time: self.time.or(other.time),
            timeout: self.timeout.or(other.timeout),
            retries: self.retries.or(other.retries),
            sites: if self.sites.is_empty() { &other.sites } else { &self.sites }.clone(),
        }
    }

    pub fn size(&self) -> Size {
        Size {
            slots: 1,
            cores: self.cores.unwrap_or(1),
            memory: self.memory.unwrap_or(0),
            gpus: self.gpus.unwrap_or(0),
        }
    }

    pub fn shape(&self) -> Shape {
        Shape {
            cores: self.cores.unwrap_or(1),
            memory: self.memory.map_or(0, |bytes| bucket(bytes as f64)),
            gpus: self.gpus.unwrap_or(0),
            time: self.time.map_or(0, |time| bucket(time.as_secs_f64())),
            sites: self.sites.clone(),
        }
    }
}

/// What the tasks of one submission share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub context: coaster_worker::protocol::Context,
    #[serde(with = "as_json")]
    pub defaults: Wants,
}

/// For [`Wants`] on the link, whose encoding cannot leave fields out.
mod as_json {
    use serde::{Deserialize, Deserializer, Serializer, de, ser};

    pub(super) fn serialize<S: Serializer>(wants: &super::Wants, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&serde_json::to_string(wants).map_err(ser::Error::custom)?)
    }

    pub(super) fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<super::Wants, D::Error> {
        serde_json::from_str(<&str>::deserialize(from)?).map_err(de::Error::custom)
    }
}

/// Tasks of one shape fit much the same places, so they wait in one line.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    cores: u32,
    memory: u8,
    gpus: u32,
    time: u8,
    sites: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ShapeId(pub u32);

pub(crate) const MAX_SHAPES: usize = 4096;

/// Two buckets for each doubling, from 1.
pub(crate) fn bucket(amount: f64) -> u8 {
    (amount.max(1.0).log2() * 2.0).ceil() as u8 + 1
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewTask {
    pub name: Option<String>,
    pub program: Program,
    #[serde(with = "as_json")]
    pub wants: Wants,
    /// The line or item that it came from, for messages.
    pub line: u64,
}

impl NewTask {
    pub fn new(command: Command, line: u64) -> Result<NewTask> {
        let words = match &command {
            Command::Shell(line) => std::slice::from_ref(line),
            Command::Argv(argv) => argv,
        };
        if words.iter().any(|word| word.contains(&0)) {
            return Err(holds_nul());
        }
        let total: usize = words.iter().map(|word| word.len()).sum();
        if total > MAX_LINE || words.iter().any(|word| word.len() > MAX_WORD) {
            return Err(Problem::new("the command is longer than Linux can start (128 KiB)")
                .remedy("put it into a script, and give the script as the task"));
        }
        let program = Program { command, cwd: None, env: Vec::new(), files: None };
        Ok(NewTask { name: None, program, wants: Wants::default(), line })
    }

    /// Roughly the bytes that it takes in memory.
    pub(crate) fn weight(&self) -> usize {
        let Program { command, cwd, env, files } = &self.program;
        let words = match command {
            Command::Shell(line) => std::slice::from_ref(line),
            Command::Argv(argv) => argv,
        };
        let paths = files.iter().flat_map(|files| files.inputs.iter().chain(&files.outputs));
        let variables = env.iter().flat_map(|(name, value)| [name, value]);
        let texts = words.iter().chain(cwd).chain(paths).chain(variables).map(|text| text.len());
        let labels = self.name.iter().chain(&self.wants.sites).map(String::len);
        size_of::<NewTask>() + texts.chain(labels).map(|length| length + 48).sum::<usize>()
    }

    pub(crate) fn with_files(mut self, files: Files) -> Result<NewTask> {
        if let Some(path) = files
            .inputs
            .iter()
            .chain(&files.outputs)
            .find(|path| !stays_inside(as_path(path)) || path.contains(&0))
        {
            return Err(Problem::new(format!(
                "the declared file {path:?} is not within the task's directory"
            ))
            .remedy("give a relative path without `..`"));
        }
        self.program.files = (files != Files::default()).then(|| Box::new(files));
        Ok(self)
    }
}

fn holds_nul() -> Problem {
    Problem::new("the command holds a NUL byte")
        .remedy("if this is UTF-16 without a byte order mark, save it as UTF-8")
}

pub(crate) fn too_many() -> Problem {
    Problem::new("there are more tasks than the limit of 100 million in one run")
        .remedy("split the work into several runs, or give each task more of it")
}
