//! The three ways of giving tasks, each as one lazy stream of them.

use std::ffi::OsStr;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use coaster_worker::protocol::{Command, Files};

use super::lines::{Lines, is_comment};
use super::template::Template;
use super::{MAX_TASKS, NewTask, json};
use crate::problem::{At, Problem, Result};

pub enum Source {
    /// `-` is standard input.
    File { path: PathBuf, is_json: bool },
    /// The words after `--`: a template, then any `:::` and `::::` sources.
    Template { words: Vec<BString>, range: Option<RangeInclusive<u64>>, files: Files },
}

type Stream<T> = Box<dyn Iterator<Item = Result<T>> + Send>;

pub struct Tasks {
    pub stream: Stream<NewTask>,
    /// With a task's line number, this names its place.
    pub origin: String,
    /// Whether more may come at any time, so that the run must not wait for the end.
    pub is_stdin: bool,
}

impl Source {
    pub fn open(self) -> Result<Tasks> {
        match self {
            Source::File { path, is_json } => {
                let extension = path.extension().unwrap_or_default();
                let is_json = is_json
                    || ["jsonl", "ndjson"].iter().any(|json| extension.eq_ignore_ascii_case(json));
                Ok(Tasks {
                    is_stdin: path == Path::new("-"),
                    ..from_lines(Lines::open(&path)?, is_json)
                })
            }
            Source::Template { words, range, files } => from_template(&words, range, &files),
        }
    }
}

fn from_lines(lines: Lines, is_json: bool) -> Tasks {
    let name = lines.name.clone();
    let origin = format!("{name}:");
    let tasks = lines.filter(|line| !matches!(line, Ok((_, line)) if is_comment(line)));
    let tasks = tasks.map(move |line| {
        let (number, line) = line?;
        let task = if is_json { json::parse(&line, number) } else { shell_task(line, number) };
        task.at(format_args!("{name}:{number}"))
    });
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
) -> Result<Tasks> {
    let mut groups = words.chunk_by(|_, word| !word.starts_with(b":::")).peekable();
    let command = groups.next_if(|group| !group[0].starts_with(b":::")).ok_or_else(|| {
        Problem::new("no command before `:::`").remedy("write `-- gzip {} ::: *.dat`")
    })?;
    let mut template = Template::parse(command, files);
    let mut sources: Vec<Stream<BString>> = Vec::new();
    let mut is_stdin = false;
    let mut lines_of = |path: &[u8]| -> Result<Stream<BString>> {
        is_stdin |= path == b"-";
        Ok(Box::new(Lines::open(Path::new(OsStr::from_bytes(path)))?.map(|line| Ok(line?.1))))
    };
    let range_size =
        range.as_ref().map_or(1, |range| (range.end() - range.start()).saturating_add(1));
    sources.extend(range.map(|range| Box::new(range.map(|n| Ok(n.to_string().into()))) as _));
    for group in groups {
        match (group[0].as_slice(), &group[1..]) {
            (b":::", items) => sources.push(Box::new(Vec::from(items).into_iter().map(Ok))),
            (b"::::", paths @ [_, ..]) => {
                paths
                    .iter()
                    .try_for_each(|path| lines_of(path).map(|lines| sources.push(lines)))?;
            }
            _ => {
                return Err(Problem::new(format!("`{}` is not a source of items", group[0]))
                    .remedy("write `::: ITEM…` or `:::: FILE…`"));
            }
        }
    }
    if sources.is_empty() && template.has_placeholder() {
        sources.push(lines_of(b"-")?);
    }
    let origin = "task ".to_owned();
    if sources.is_empty() {
        let task = template.task(&[], 1);
        return Ok(Tasks { stream: Box::new([task].into_iter()), origin, is_stdin });
    }
    template.expect_sources(sources.len())?;
    // Only the first source streams: the others are repeated for each of its items.
    let first = sources.remove(0);
    let others: Vec<Vec<BString>> =
        sources.into_iter().map(Iterator::collect).collect::<Result<_>>()?;
    let repeats =
        others.iter().fold(1, |product: u64, items| product.saturating_mul(items.len() as u64));
    if repeats.saturating_mul(range_size) > MAX_TASKS.into() {
        return Err(super::too_many());
    }
    let product = Product { template, first, others, repeats, item: BString::default(), made: 0 };
    Ok(Tasks { stream: Box::new(product), origin, is_stdin })
}

/// Every combination of items, with the last source turning fastest.
struct Product {
    template: Template,
    first: Stream<BString>,
    others: Vec<Vec<BString>>,
    repeats: u64,
    item: BString,
    made: u64,
}

impl Iterator for Product {
    type Item = Result<NewTask>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut turn = self.made.checked_rem(self.repeats)? as usize;
        if turn == 0 {
            self.item = match self.first.next()? {
                Ok(item) => item,
                Err(problem) => return Some(Err(problem)),
            };
        }
        self.made += 1;
        let mut items = vec![self.item.as_slice(); self.others.len() + 1];
        for (slot, source) in items[1..].iter_mut().zip(&self.others).rev() {
            *slot = &source[turn % source.len()];
            turn /= source.len();
        }
        let task = self.template.task(&items, self.made);
        Some(task.at(format_args!("task {}", self.made)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::command_line;

    fn commands(tasks: Tasks) -> Result<Vec<String>> {
        tasks.stream.map(|task| Ok(command_line(&task?.program.command))).collect()
    }

    fn file(bytes: impl Into<Vec<u8>>, is_json: bool) -> Result<Vec<String>> {
        commands(from_lines(Lines::new("f".into(), std::io::Cursor::new(bytes.into())), is_json))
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
        let words: Vec<BString> = "x {#} {} ::: a b".split(' ').map(Into::into).collect();
        let tasks = from_template(&words, Some(8..=9), &Files::default()).unwrap();
        assert_eq!(commands(tasks).unwrap(), ["x 1 8 a", "x 2 8 b", "x 3 9 a", "x 4 9 b"]);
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
