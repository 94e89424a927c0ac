//! The three ways of giving tasks, each as one lazy stream of them.

use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use coaster_engine::problem::{At, Problem, Result};
use coaster_protocol::Command;
use coaster_service::intake::{MAX_TASKS, NewTask, Prerequisite};

use super::job_scripts::JobScripts;
use super::lines::{Lines, is_comment};
use super::outputs::Outputs;
use super::shells::inline_script;
use super::stream::{Reading, Tasks};
use super::sweep::Sweep;
use super::template::{Labels, first_word_in_braces};
use super::warnings::{Doubt, Warnings};
use super::{foreign, json};

pub struct Source {
    pub input: Input,
    pub labels: Labels,
    /// For the tasks that wait for none.
    pub after: Vec<Prerequisite>,
}

pub enum Input {
    /// `-` is standard input.
    File {
        path: PathBuf,
        is_json: bool,
    },
    Template(Box<Sweep>),
}

impl Source {
    /// The files that the tasks or their items come from.
    pub fn paths(&self) -> Vec<PathBuf> {
        match &self.input {
            Input::File { path, .. } => vec![path.clone()],
            Input::Template(sweep) => sweep.paths(),
        }
    }

    pub fn open(self, reading: &Reading) -> Result<Tasks> {
        let Source { input, labels, after } = self;
        let (mut tasks, if_empty) = match input {
            Input::File { path, is_json } => from_file(&path, is_json, &labels, reading)?,
            Input::Template(sweep) => {
                let if_empty = match sweep.table {
                    Some(_) => "the table has only a header, or a list of items is empty",
                    None => "a list of items is empty",
                };
                (sweep.open(&labels, reading)?, if_empty.to_owned())
            }
        };
        if !after.is_empty() {
            let wait = move |mut task: NewTask| {
                if task.after.is_empty() {
                    task.after.clone_from(&after);
                }
                task
            };
            tasks.stream = Box::new(tasks.stream.map(move |task| task.map(&wait)));
        }
        Ok(checked(tasks, if_empty, reading))
    }
}

/// Also says what it means if there are none.
fn from_file(
    path: &Path,
    is_json: bool,
    labels: &Labels,
    Reading { may_stream, warnings, .. }: &Reading,
) -> Result<(Tasks, String)> {
    let extension = path.extension().unwrap_or_default();
    let is_json =
        is_json || ["jsonl", "ndjson"].iter().any(|json| extension.eq_ignore_ascii_case(json));
    let labels = labels.parse_alone(warnings)?;
    let lines = Lines::open(path, *may_stream, warnings)?;
    let if_empty = format!("{} is empty, or holds only comments", lines.name);
    let Tasks { stream, origin, .. } = from_lines(lines, is_json, warnings.clone());
    let stream = stream.zip(1..).map(move |(task, number)| labels.label_numbered(task?, number));
    Ok((Tasks { stream: Box::new(stream), origin, is_stdin: *may_stream && path == "-" }, if_empty))
}

/// Adds the checks that do not depend on how the tasks were given.
fn checked(mut tasks: Tasks, if_empty: String, reading: &Reading) -> Tasks {
    let (origin, warnings) = (tasks.origin.clone(), reading.warnings.clone());
    let mut outputs = Outputs::new(reading.run, warnings.clone());
    let mut job_scripts = JobScripts::new(warnings.clone());
    let mut count = 0;
    let mut check = move |task: NewTask, count| {
        let place = || format!("{origin}{}", task.line);
        if count > u64::from(MAX_TASKS) {
            return Err(coaster_service::intake::too_many());
        }
        outputs.check(&task.program, &place)?;
        job_scripts.check(&task.program, &place);
        Ok(task)
    };
    let stream = std::iter::from_fn(move || {
        let task = tasks.stream.next();
        if task.is_none() && count == 0 {
            let what = format!("there are no tasks: {if_empty}");
            warnings.once(Doubt::NoTasks, || Problem::new(what));
        }
        count += 1;
        Some(task?.and_then(|task| check(task, count)))
    });
    Tasks { stream: Box::new(stream), ..tasks }
}

fn from_lines(lines: Lines, is_json: bool, warnings: Warnings) -> Tasks {
    let name = lines.name.clone();
    let origin = format!("{name}:");
    let mut is_first = true;
    let mut read = move |(number, line): (u64, BString)| {
        let place = || format!("{name}:{number}");
        if !is_json {
            if is_first {
                foreign::doubt_name(&name, &warnings);
            }
            foreign::doubt_line(&line, std::mem::take(&mut is_first), place, &warnings);
        }
        if is_comment(&line) || (is_json && line.trim_ascii_start().starts_with(b"//")) {
            return foreign::check_comment(&line, &name).at(place()).map(|()| None);
        }
        let task = if is_json { json::parse(&line, number) } else { shell_task(line, number) };
        let task = task.map_err(|problem| problem.at(place()))?;
        let text = match &task.program.command {
            Command::Shell(line) => Some(line),
            Command::Argv(words) => inline_script(words).map(|index| &words[index]),
        };
        if let Some(text) = text {
            foreign::check_variables(text, &task.program.env, place, &warnings)?;
        }
        doubt_params(&task, place, &warnings);
        Ok(Some(task))
    };
    let tasks = lines.filter_map(move |line| line.and_then(&mut read).transpose());
    Tasks { stream: Box::new(tasks), origin, is_stdin: false }
}

fn doubt_params(task: &NewTask, place: impl Fn() -> String, warnings: &Warnings) {
    if task.params.is_empty() {
        return;
    }
    let words = match &task.program.command {
        Command::Shell(line) => std::slice::from_ref(line),
        Command::Argv(words) => words,
    };
    let in_braces = Vec::from_iter(words.iter().filter_map(|word| first_word_in_braces(word)));
    if let Some((name, _)) = task.params.iter().find(|(name, _)| in_braces.contains(&&**name)) {
        warnings.once(Doubt::ColumnWithoutTable, || {
            Problem::new(format!(
                "{{{name}}} stays as it is, since `params` only come back in results"
            ))
            .remedy("write the value there, or use --table")
            .at(place())
        });
    }
}

fn shell_task(line: BString, number: u64) -> Result<NewTask> {
    if line.trim_ascii_start().starts_with_str("{\"") {
        return Err(Problem::new("this is JSON, not a shell command")
            .remedy("name the file *.jsonl, or add --jsonl"));
    }
    if line.iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1 {
        return Err(Problem::new(
            "the line ends in a backslash, but each line is a task of its own",
        )
        .remedy("join the lines of this command"));
    }
    NewTask::new(Command::Shell(line), number)
}

#[cfg(test)]
mod tests {
    use coaster_engine::text::command_line;

    use super::*;

    fn commands(tasks: Tasks) -> Result<Vec<String>> {
        tasks.stream.map(|task| Ok(command_line(&task?.program.command))).collect()
    }

    fn file(bytes: impl Into<Vec<u8>>, is_json: bool) -> Result<Vec<String>> {
        let warnings = Warnings::to(drop);
        let lines = Lines::new("f".into(), std::io::Cursor::new(bytes.into()), &warnings);
        commands(from_lines(lines, is_json, warnings))
    }

    #[test]
    fn a_file_from_windows_reads_like_a_clean_one() {
        let text = "\u{feff}# note\r\necho é\r\n\r\n  \r\n  # indented\r\n\u{feff}echo b";
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.into(), little, big] {
            assert_eq!(file(bytes, false).unwrap(), ["echo é", "echo b"]);
        }
    }

    #[test]
    fn sources_combine_with_the_last_turning_fastest() {
        let words: Vec<BString> = "x {#}{} ::: a b ::: c d".split(' ').map(Into::into).collect();
        let reading = Reading { run: None, may_stream: false, warnings: Warnings::to(drop) };
        let sweep = Sweep { words, range: "8-9".parse().ok(), ..Sweep::default() };
        let tasks = sweep.open(&Labels::default(), &reading).unwrap();
        assert_eq!(
            commands(tasks).unwrap().concat().replace(' ', ""),
            "x18acx28adx38bcx48bdx59acx69adx79bcx89bd"
        );
    }

    #[test]
    fn bad_lines_get_a_place_and_a_remedy() {
        let json = [
            r#"{"command": "a""#,
            r#"["a"]"#,
            r#"{"comand": "a"}"#,
            r#"{"name": "a"}"#,
            r#"{"command": "a", "timeout": 90}"#,
            r#"{"command": "a", "memory": "lots"}"#,
            r#"{"command": "a", "cores": 0}"#,
            r#"{"command": "a", "env": {"A=B": 1}}"#,
        ];
        let long = "x".repeat(1 << 21);
        let shell = ["a\rb", "a \\", "a\0", r#"{"command": "a"}"#, &long, &long[..1 << 17]];
        let errors =
            (json.map(|line| (line, true)).into_iter().chain(shell.map(|line| (line, false)))).map(
                |(line, is_json)| file(format!("\n{line}\n"), is_json).unwrap_err().to_string(),
            );
        insta::assert_snapshot!(errors.collect::<Vec<_>>().join("\n"));
    }
}
