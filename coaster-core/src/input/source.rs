//! The three ways of giving tasks, each as one lazy stream of them.

use std::ffi::OsStr;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use coaster_engine::problem::{At, Problem, Result};
use coaster_protocol::{Command, Files};
use coaster_service::intake::{MAX_TASKS, NewTask};

use super::items::{self, Combinations, Count};
use super::job_scripts::JobScripts;
use super::lines::{Lines, is_comment};
use super::outputs::Outputs;
use super::shells::inline_script;
use super::template::Template;
use super::warnings::{Doubt, Warnings};
use super::{foreign, json};

pub enum Source {
    /// `-` is standard input.
    File { path: PathBuf, is_json: bool },
    /// The words after `--`: a template, then any `:::` and `::::` sources.
    Template { words: Vec<BString>, range: Option<RangeInclusive<u64>>, files: Files },
}

/// What the tasks are read for.
pub struct Reading<'a> {
    /// The run's directory, if the user named one.
    pub run: Option<&'a Path>,
    /// Whether tasks from stdin may start before it ends.
    pub may_stream: bool,
    pub warnings: Warnings,
}

pub(super) type Stream<T> = Box<dyn Iterator<Item = Result<T>> + Send>;

pub struct Tasks {
    pub stream: Stream<NewTask>,
    /// With a task's line number, this names its place.
    pub origin: String,
    /// Whether more may come at any time, so that the run must not wait for the end.
    pub is_stdin: bool,
}

impl Source {
    pub fn open(self, reading: &Reading) -> Result<Tasks> {
        let (tasks, if_empty) = match self {
            Source::File { path, is_json } => {
                let extension = path.extension().unwrap_or_default();
                let is_json = is_json
                    || ["jsonl", "ndjson"].iter().any(|json| extension.eq_ignore_ascii_case(json));
                let lines = Lines::open(&path, reading.may_stream, &reading.warnings)?;
                let if_empty = format!("{} is empty, or holds only comments", lines.name);
                let tasks = from_lines(lines, is_json, reading.warnings.clone());
                (
                    Tasks { is_stdin: reading.may_stream && path == Path::new("-"), ..tasks },
                    if_empty,
                )
            }
            Source::Template { words, range, files } => {
                let tasks = from_template(&words, range, &files, reading)?;
                (tasks, "a list of items is empty".to_owned())
            }
        };
        Ok(checked(tasks, if_empty, reading))
    }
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
        Ok(Some(task))
    };
    let tasks = lines.filter_map(move |line| line.and_then(&mut read).transpose());
    Tasks { stream: Box::new(tasks), origin, is_stdin: false }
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

fn from_template(
    words: &[BString],
    range: Option<RangeInclusive<u64>>,
    files: &Files,
    Reading { may_stream, warnings, .. }: &Reading,
) -> Result<Tasks> {
    let mut groups = words.chunk_by(|_, word| !word.starts_with(b":::")).peekable();
    let command = groups.next_if(|group| !group[0].starts_with(b":::")).ok_or_else(|| {
        Problem::new("no command before `:::`").remedy("write `-- gzip {} ::: *.dat`")
    })?;
    for word in command {
        foreign::doubt_placeholders(word, warnings);
        foreign::check_variables(word, &Vec::new(), || "the command".to_owned(), warnings)?;
    }
    let mut template = Template::parse(command, files, warnings)?;
    // Only the first source can stream: the others are repeated for each of its items.
    let lines_of = |path: &[u8], is_first: bool| -> Result<(Stream<BString>, Count)> {
        let streams = *may_stream && is_first && path == b"-";
        let lines = Lines::open(Path::new(OsStr::from_bytes(path)), streams, warnings)?;
        let count = if streams { Count::Open } else { Count::Unread };
        Ok((items::from_lines(lines, warnings.clone()), count))
    };
    let mut sources: Vec<(Stream<BString>, Count)> = Vec::new();
    if let Some(range) = range {
        let count = Count::Known((range.end() - range.start()).saturating_add(1));
        sources.push((Box::new(range.map(|number| Ok(number.to_string().into()))), count));
    }
    for group in groups {
        match (group[0].as_slice(), &group[1..]) {
            (b":::", items) => {
                let count = Count::Known(items.len() as u64);
                sources.push((Box::new(Vec::from(items).into_iter().map(Ok)), count));
            }
            (b"::::", paths @ [_, ..]) => {
                for path in paths {
                    sources.push(lines_of(path, sources.is_empty())?);
                }
            }
            _ => {
                return Err(Problem::new(format!("`{}` is not a source of items", group[0]))
                    .remedy("write `::: ITEM…` or `:::: FILE…`"));
            }
        }
    }
    if sources.is_empty() && template.has_placeholder() {
        sources.push(lines_of(b"-", true)?);
    }
    let origin = "task ".to_owned();
    if sources.is_empty() {
        let task = template.task(&[], 1);
        return Ok(Tasks { stream: Box::new([task].into_iter()), origin, is_stdin: false });
    }
    template.expect_sources(sources.len())?;
    let (first, count) = sources.remove(0);
    let is_stdin = matches!(count, Count::Open);
    let others = sources.into_iter().map(|(items, _)| items).collect();
    let mut combinations = Combinations::new(first, count, others)?;
    let tasks = (1..).map_while(move |number| {
        let items = combinations.next().transpose()?;
        Some(
            items.and_then(|items| template.task(&items, number).at(format_args!("task {number}"))),
        )
    });
    Ok(Tasks { stream: Box::new(tasks), origin, is_stdin })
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
        let tasks = from_template(&words, Some(8..=9), &Files::default(), &reading).unwrap();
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
