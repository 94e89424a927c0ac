//! Tasks as clients hand them in, and the limits on them.

mod bulk;
mod samples;

use bstr::BString;
pub use bulk::Bulk;
pub(crate) use bulk::check_limits;
use coaster_engine::problem::{Problem, Result};
use coaster_engine::task::Requirements;
use coaster_protocol::files::{as_path, stays_inside};
use coaster_protocol::{Command, Files, Program, TaskId};
pub use samples::{Demands, Samples};
use serde::{Deserialize, Serialize};

/// Linux refuses a longer argument, and a shell line is one argument to bash.
pub(crate) const MAX_WORD: usize = 128 * 1024 - 1;
pub const MAX_LINE: usize = 1 << 20;
/// With it, a task still fits a frame.
pub const MAX_CALL: usize = 2 << 20;
pub const MAX_TASKS: u32 = 100_000_000;
pub(crate) const MAX_SHAPES: usize = 4096;

/// What the tasks of one submission share.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// With a task's line number, this names its place.
    pub source: String,
    pub context: coaster_protocol::Context,
    #[serde(with = "as_json")]
    pub defaults: Requirements,
}

/// For [`Requirements`] on the link, whose encoding cannot leave fields out.
pub(crate) mod as_json {
    use serde::{Deserialize, Deserializer, Serializer, de, ser};

    pub(crate) fn serialize<S: Serializer>(
        requirements: &super::Requirements,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.serialize_str(&serde_json::to_string(requirements).map_err(ser::Error::custom)?)
    }

    pub(crate) fn deserialize<'a, D: Deserializer<'a>>(
        from: D,
    ) -> Result<super::Requirements, D::Error> {
        serde_json::from_str(<&str>::deserialize(from)?).map_err(de::Error::custom)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewTask {
    pub name: Option<String>,
    /// What the task stands for, such as its row of a table. It comes back in its result.
    pub params: Vec<(String, String)>,
    pub after: Vec<Prerequisite>,
    pub program: Program,
    #[serde(with = "as_json")]
    pub requirements: Requirements,
    /// The line or item that it came from, for messages.
    pub line: u64,
}

/// Like tasks, for [shepherds](coaster_protocol::shepherd).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewBundle {
    pub each: NewTask,
    pub count: u32,
    pub holds: Holds,
    /// For one that has ended, and is run again.
    pub holds_again: Holds,
    pub label: String,
    pub body: BString,
}

/// A task does not start until clients have released each of these bits, whose meanings are theirs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holds(pub u8);

/// Tasks that must end before another starts.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Prerequisite {
    pub target: Target,
    /// As with `after`, and not with `after_any`.
    pub must_succeed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Target {
    Id(TaskId),
    /// Every task of that name in the same submission or an earlier one.
    Name(String),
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
        let (name, params, after, requirements) = Default::default();
        Ok(NewTask { name, params, after, program: Program::new(command), requirements, line })
    }

    /// Roughly the bytes that it takes in memory.
    pub fn weight(&self) -> usize {
        let Program { command, cwd, env, files, streams, call, .. } = &self.program;
        let words = match command {
            Command::Shell(line) => std::slice::from_ref(line),
            Command::Argv(argv) => argv,
        };
        let paths = files.iter().flat_map(|files| files.inputs.iter().chain(&files.outputs));
        let variables = env.iter().flat_map(|(name, value)| [name, value]);
        let streams = streams.iter().flat_map(|it| [&it.stdin, &it.stdout, &it.stderr]).flatten();
        let texts = words.iter().chain(cwd).chain(paths).chain(variables).chain(streams);
        let texts = texts.map(|text| text.len()).chain(call.iter().map(|call| call.len()));
        let params = self.params.iter().flat_map(|(name, value)| [name, value]);
        let labels = self.name.iter().chain(&self.requirements.sites).chain(params);
        let targets = self.after.iter().map(|it| match &it.target {
            Target::Id(_) => 0,
            Target::Name(name) => name.len(),
        });
        let labels = labels.map(String::len).chain(targets);
        size_of::<NewTask>() + texts.chain(labels).map(|length| length + 48).sum::<usize>()
    }

    pub fn with_files(mut self, files: Files) -> Result<NewTask> {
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

pub fn holds_nul() -> Problem {
    Problem::new("the command holds a NUL byte")
        .remedy("if this is UTF-16 without a byte order mark, save it as UTF-8")
}

pub fn too_many() -> Problem {
    Problem::new("there are more tasks than the limit of 100 million in one run")
        .remedy("split the work into several runs, or give each task more of it")
}
