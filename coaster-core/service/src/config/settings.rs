//! A site's keys as the user gave them. Each is checked as it is set, so that the caller can say
//! where a bad one came from.

use std::sync::LazyLock;

use coaster_engine::problem::{At, Problem, Result, unknown};
use coaster_engine::site::Site;
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use crate::scheduler;

/// Keys whose values are words of the engine's. Like the schedulers' words, they have no letter case.
const WORD_KEYS: [&str; 2] = ["allocation", "staging"];

/// Keys whose values stand as one word in a directive.
const NAME_KEYS: [&str; 3] = ["queue", "account", "pe"];

static KEYS: LazyLock<Vec<String>> = LazyLock::new(|| match serde_json::json!(Site::default()) {
    serde_json::Value::Object(keys) => {
        keys.into_iter().map(|(key, _)| key).filter(|key| key != "name").collect()
    }
    _ => unreachable!("a struct serialises as an object"),
});

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub name: String,
    pub keys: Table,
    #[serde(skip)]
    pub import: Import,
}

/// What became of a site that came from a Swift file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Import {
    /// Why it cannot run, each with the keys of which any one would mend it.
    pub flaws: Vec<(String, Problem)>,
    pub notes: Vec<String>,
    /// The file's own list of sites leaves it out.
    pub is_unlisted: bool,
}

impl Settings {
    pub fn named(name: &str) -> Settings {
        Settings { name: name.to_owned(), ..Settings::default() }
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> Result<()> {
        let tidy = key.trim().to_lowercase().replace('-', "_");
        if !KEYS.contains(&tidy) {
            return Err(unknown("key", key, KEYS.iter().map(String::as_str)));
        }
        let value = value.into();
        // Numbers and switches are often quoted.
        let unquoted = || checked(&tidy, value.as_str()?.trim().parse().ok()?).ok();
        let value = checked(&tidy, value.clone())
            .or_else(|error| unquoted().ok_or(error))
            .at(format_args!("`{tidy}`"))?;
        self.import.flaws.retain(|(cures, _)| !cures.split(' ').any(|cure| cure == tidy));
        self.keys.insert(tidy, value);
        Ok(())
    }

    /// Takes `KEY=VALUE` from the command line, where text needs no quotes.
    pub fn assign(&mut self, assignment: &str) -> Result<()> {
        let (key, text) = assignment.split_once('=').ok_or_else(|| {
            Problem::new("a setting needs a value").remedy("write it like max_pilots=8")
        })?;
        if let Some(("env", name)) = key.split_once('.') {
            let mut env =
                self.keys.get("env").and_then(Value::as_table).cloned().unwrap_or_default();
            env.insert(name.to_owned(), text.into());
            return self.set("env", env);
        }
        match text.parse::<Value>() {
            Ok(value) => self.set(key, value).or_else(|error| self.set(key, text).or(Err(error))),
            Err(_) => self.set(key, text),
        }
    }

    pub fn problems(&self) -> Result<Vec<Problem>> {
        let mut site = self.site()?;
        let flaws: Vec<Problem> =
            self.import.flaws.iter().map(|(_, problem)| problem.clone()).collect();
        if self.leaves_scheduler_open() {
            // What depends on the scheduler is checked there.
            site = Site { ssh: site.ssh, ssh_command: site.ssh_command, ..Site::default() };
        }
        Ok(if flaws.is_empty() { super::problems(&site) } else { flaws })
    }

    /// A remote site that names no scheduler uses the one that is found there.
    pub fn leaves_scheduler_open(&self) -> bool {
        self.keys.contains_key("ssh") && !self.keys.contains_key("scheduler")
    }

    /// Whether its scheduler may allow a job's name only 15 characters.
    pub fn needs_short_job_names(&self) -> bool {
        let named = self.site().ok().and_then(|site| scheduler::named(&site.scheduler));
        self.leaves_scheduler_open() || named.is_some_and(|it| it.dialect().has_short_job_names)
    }

    pub fn check(&self) -> Result<()> {
        self.problems()?.into_iter().reduce(Problem::and).map_or(Ok(()), Err)
    }

    pub fn site(&self) -> Result<Site> {
        let given = self.keys.keys().cloned().collect();
        scheduler::complete(Site {
            name: self.name.clone(),
            given,
            ..self.keys.clone().try_into()?
        })
    }
}

/// The value in the form that [`Site`] reads.
fn checked(key: &str, value: Value) -> Result<Value> {
    let is_list = ["directives", "skip_directives", "setup"].contains(&key);
    let words = scheduler::words_for(key);
    let value = match value {
        Value::String(word) if WORD_KEYS.contains(&key) || words.is_some() => {
            word.trim().to_lowercase().into()
        }
        Value::String(line) if key == "ssh_command" => {
            shlex::split(&line).unwrap_or_default().into()
        }
        Value::String(one) if is_list => vec![one].into(),
        // A command copied from a web page may have no-break spaces.
        Value::String(text) => text.replace('\u{a0}', " ").into(),
        // Accounts are often numbers.
        Value::Integer(number) if NAME_KEYS.contains(&key) || key == "ports" => {
            number.to_string().into()
        }
        Value::Datetime(clock) => clock.to_string().into(),
        Value::Table(env) => Value::Table(env.into_iter().map(as_text).collect()),
        other => other,
    };
    if let (Some(word), Some(words)) = (value.as_str(), words)
        && !words.contains(&word)
    {
        return Err(unknown("value", word, words));
    }
    let alone = Table::from_iter([(key.to_owned(), value.clone())]);
    scheduler::complete(alone.try_into().map_err(explain)?)?;
    match &value {
        Value::Integer(..=0) | Value::Float(..=0.0) if key.starts_with("max_") => {
            Err(Problem::new("must be above zero").remedy("leave the key out for no limit"))
        }
        Value::Float(number) if !number.is_finite() => Err(Problem::new("must be a number")),
        _ if key != "setup" && key != "env" && has_control(&value) => {
            Err(Problem::new("holds a line break or another control character")
                .remedy("remove it; further directives go into the `directives` list"))
        }
        Value::String(name)
            if NAME_KEYS.contains(&key)
                && (name.is_empty() || name.contains([' ', '"', '\'', '#', '\\'])) =>
        {
            Err(Problem::new("must be one word, without quotes or #")
                .remedy("put anything more into the `directives` list"))
        }
        Value::Table(env) if env.keys().any(|name| name.is_empty() || name.contains('=')) => {
            Err(Problem::new("has a name that is empty or holds `=`")
                .remedy("write env = { NAME = \"value\" }"))
        }
        _ => Ok(value),
    }
}

fn as_text((name, value): (String, Value)) -> (String, Value) {
    match value {
        Value::Integer(_) | Value::Float(_) | Value::Boolean(_) => (name, value.to_string().into()),
        other => (name, other),
    }
}

fn has_control(value: &Value) -> bool {
    match value {
        Value::String(text) => text.contains(char::is_control),
        Value::Array(items) => items.iter().any(has_control),
        _ => false,
    }
}

fn explain(error: toml::de::Error) -> Problem {
    let message = error.message().trim();
    if let Some(rest) = message.strip_prefix("unknown variant ") {
        let mut quoted = rest.split('`').skip(1).step_by(2);
        return unknown("value", quoted.next().unwrap_or_default(), quoted);
    }
    let plain = [
        ("a nonzero u32", "a whole number from 1"),
        ("u32", "a whole number"),
        ("f64", "a number"),
        ("a boolean", "true or false"),
        ("a sequence", "a list of strings"),
    ];
    Problem::new(plain.iter().fold(message.to_owned(), |text, (from, to)| text.replace(from, to)))
}
