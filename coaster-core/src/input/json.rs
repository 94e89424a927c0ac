//! One line of a JSON Lines task file.

use std::collections::BTreeMap;
use std::str::FromStr;

use coaster_engine::problem::{At, Problem, Result, unknown};
use coaster_engine::units::{Bytes, Span};
use coaster_protocol::{Command, Files, Streams, TaskId};
use coaster_service::intake::{NewTask, Prerequisite, Target};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const KEYS: [&str; 23] = [
    "command",
    "name",
    "cwd",
    "env",
    "cores",
    "memory",
    "gpus",
    "time",
    "timeout",
    "retries",
    "sites",
    "inputs",
    "outputs",
    "after",
    "after_any",
    "priority",
    "ranks",
    "nodes",
    "memory_limit",
    "stdin",
    "stdout",
    "stderr",
    "params",
];

pub(super) fn parse(line: &[u8], number: u64) -> Result<NewTask> {
    let object = serde_json::from_slice(line).map_err(|error| {
        let text = error.to_string();
        let what = text.rsplit_once(" at line ").map_or(&*text, |(what, _)| what);
        Problem::new(format!("broken JSON at column {}: {what}", error.column().max(1)))
            .remedy(r#"write one whole object on each line, such as {"command": "echo hi"}"#)
    })?;
    task_of(object, number)
}

pub(crate) fn task_of(object: Map<String, Value>, number: u64) -> Result<NewTask> {
    let mut fields = Fields::of(object)?;
    let command = match fields.take("command")? {
        Some(Value::String(line)) if !line.trim().is_empty() => Command::Shell(line.into()),
        Some(Value::Array(words)) if !words.is_empty() => {
            let words = words.into_iter().map(|word| scalar(word).map(Into::into));
            Command::Argv(words.collect::<Result<_>>().at("`command`")?)
        }
        _ => {
            return Err(Problem::new("the task has no `command`")
                .remedy(r#"give a string for the shell, or an array such as ["gzip", "a.dat"]"#));
        }
    };
    let mut task = NewTask::new(command, number)?;
    task.name = fields.take("name")?.map(scalar).transpose().at("`name`")?;
    task.program.cwd = fields.take::<String>("cwd")?.map(Into::into);
    for (name, value) in fields.take::<BTreeMap<String, Value>>("env")?.unwrap_or_default() {
        let value = scalar(value).at(format_args!("`env.{name}`"))?;
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(Problem::new(format!("`env` cannot set {name:?}"))
                .remedy("a name needs a character and no `=`, and neither part may hold NUL"));
        }
        task.program.env.push((name.into(), value.into()));
    }
    let params = fields.take::<BTreeMap<String, Value>>("params")?.unwrap_or_default();
    task.params = params.into_iter().map(|(name, value)| (name, as_cell(value))).collect();
    for (key, must_succeed) in [("after", true), ("after_any", false)] {
        let targets = fields.take_targets(key)?.into_iter();
        task.after.extend(targets.map(|target| Prerequisite { target, must_succeed }));
    }
    let [stdin, stdout, stderr] = ["stdin", "stdout", "stderr"]
        .map(|key| fields.take::<String>(key).map(|path| path.map(Into::into)));
    let streams = Streams { stdin: stdin?, stdout: stdout?, stderr: stderr? };
    task.program.streams = (streams != Streams::default()).then(|| Box::new(streams));
    let requirements = &mut task.requirements;
    requirements.cores = fields.take_count("cores", 1)?;
    requirements.memory = fields.take("memory")?.map(|Bytes(bytes)| bytes);
    requirements.memory_limit = fields.take("memory_limit")?.map(|Bytes(bytes)| bytes);
    requirements.gpus = fields.take_parsed("gpus")?;
    requirements.ranks = fields.take_count("ranks", 1)?;
    requirements.nodes = fields.take_count("nodes", 1)?;
    requirements.priority = fields.take_integer("priority", -1_000_000)?;
    requirements.time = fields.take("time")?.map(|Span(time)| time);
    requirements.timeout = fields.take("timeout")?.map(|Span(timeout)| timeout);
    requirements.retries = fields.take_count("retries", 0)?;
    requirements.sites = fields.take_list("sites")?;
    let [inputs, outputs] = ["inputs", "outputs"]
        .map(|key| fields.take_list(key).map(|paths| paths.into_iter().map(Into::into).collect()));
    task.with_files(Files { inputs: inputs?, outputs: outputs? })
}

struct Fields(Map<String, Value>);

impl Fields {
    fn of(object: Map<String, Value>) -> Result<Fields> {
        let mut fields = Map::new();
        for (key, value) in object {
            let lower = key.trim().to_lowercase();
            if !KEYS.contains(&&*lower) {
                return Err(unknown("key", &key, KEYS));
            }
            if fields.insert(lower, value).is_some() {
                return Err(Problem::new(format!("`{key}` is given twice")).remedy("keep one"));
            }
        }
        Ok(Fields(fields))
    }

    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.0.remove(key) else { return Ok(None) };
        serde_json::from_value(value).at(format_args!("`{key}`"))
    }

    fn take_parsed<T: FromStr<Err = String>>(&mut self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.take::<Value>(key)? else { return Ok(None) };
        let parsed = scalar(value.clone()).unwrap_or_default().parse().map(Some);
        parsed.map_err(|remedy| Problem::new(format!("`{key}` is {value}")).remedy(remedy))
    }

    /// A list of names and ids, or one alone.
    fn take_targets(&mut self, key: &str) -> Result<Vec<Target>> {
        let target = |value: Value| match (value.as_str(), value.as_f64()) {
            (Some(name), _) => Ok(Target::Name(name.to_owned())),
            (_, Some(id @ 1.0..=1e9)) if id.fract() == 0.0 => Ok(Target::Id(TaskId(id as u32))),
            _ => Err(Problem::new(format!("`{key}` has {value}"))
                .remedy(r#"give tasks' names and ids, as in ["prepare", 7]"#)),
        };
        match self.take(key)? {
            None => Ok(Vec::new()),
            Some(Value::Array(values)) => values.into_iter().map(target).collect(),
            Some(one) => Ok(vec![target(one)?]),
        }
    }

    fn take_count(&mut self, key: &str, least: i32) -> Result<Option<u32>> {
        Ok(self.take_integer(key, least)?.map(i32::cast_unsigned))
    }

    /// Tables that were saved as JSON often have `2.0` or `"2"`.
    fn take_integer(&mut self, key: &str, least: i32) -> Result<Option<i32>> {
        let Some(value) = self.take::<Value>(key)? else { return Ok(None) };
        match value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()) {
            Some(number) if number.fract() == 0.0 && (f64::from(least)..=1e6).contains(&number) => {
                Ok(Some(number as i32))
            }
            _ => Err(Problem::new(format!("`{key}` is {value}"))
                .remedy(format!("give a whole number from {least} to a million"))),
        }
    }

    /// A list of strings, or one alone.
    fn take_list(&mut self, key: &str) -> Result<Vec<String>> {
        match self.0.get(key) {
            Some(Value::String(one)) => Ok(vec![one.clone()]),
            _ => Ok(self.take(key)?.unwrap_or_default()),
        }
    }
}

fn as_cell(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text,
        other => other.to_string(),
    }
}

fn scalar(value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        other => Err(Problem::new(format!("{other} is not text")).remedy("write a string")),
    }
}
