//! The tasks of a template: one for each combination of its sources of items.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use coaster_engine::problem::{At, Problem, Result};
use coaster_protocol::Files;
use regex_lite::Regex;

use super::items::{self, Combinations, Count, Items, Record};
use super::lines::{self, Lines};
use super::numbers::{Numbers, Steps};
use super::stream::{Reading, Tasks};
use super::table::Table;
use super::template::{Labels, Template, first_word_in_braces};
use super::warnings::{Doubt, Warnings};
use super::{foreign, parallel};

#[derive(Default)]
pub struct Sweep {
    /// The words after `--`: a template, then any `:::` and `::::` sources.
    pub words: Vec<BString>,
    pub files: Files,
    pub table: Option<PathBuf>,
    pub range: Option<Numbers>,
    /// The least digits of the range's numbers.
    pub width: usize,
    /// Items in files end in NUL, not in a line feed.
    pub is_nul_ended: bool,
    /// Splits each item into several.
    pub separator: Option<Regex>,
    /// Whether items become params even with no table.
    pub keeps_items: bool,
}

impl Sweep {
    /// The command, and each source with its mark.
    fn groups(&self) -> impl Iterator<Item = &[BString]> {
        self.words.chunk_by(|_, word| !word.starts_with(b":::"))
    }

    pub(super) fn paths(&self) -> Vec<PathBuf> {
        let lists = self.groups().filter(|group| group[0].starts_with(b"::::"));
        let names = lists.flat_map(|group| &group[1..]).map(|name| OsStr::from_bytes(name).into());
        self.table.iter().cloned().chain(names).collect()
    }

    pub(super) fn open(self, labels: &Labels, reading: &Reading) -> Result<Tasks> {
        let warnings = &reading.warnings;
        let command = self.groups().next().filter(|group| !group[0].starts_with(b":::"));
        let command = command.ok_or_else(|| {
            Problem::new("no command before `:::`").remedy("write `-- gzip {} ::: *.dat`")
        })?;
        for word in command {
            foreign::check_variables(word, &Vec::new(), || "the command".to_owned(), warnings)?;
        }
        if self.paths().iter().filter(|path| *path == "-").count() > 1 {
            return Err(Problem::new("stdin is named twice").remedy("save one list to a file"));
        }
        self.doubt(command, warnings);
        let table = self.table.as_deref().map(|path| open_table(path, reading)).transpose()?;
        let columns = table.as_ref().map(Table::columns).unwrap_or_default();
        let mut template = Template::parse(command, &self.files, labels, &columns, warnings)?;
        if let Some(table) = &table {
            template.check_columns(command, &self.files, labels).at(table.place_of_header())?;
        }
        let origin = table.as_ref().map_or("task ".to_owned(), |it| format!("{}:", it.name()));
        let (sources, lists) = self.sources(table, template.has_placeholder(), reading)?;
        parallel::check_command(command, !sources.is_empty(), warnings)?;
        if sources.is_empty() {
            let task = template.task(&[], 1);
            return Ok(Tasks { stream: Box::new([task].into_iter()), origin, is_stdin: false });
        }
        template.expect_sources(lists, self.separator.is_some())?;
        let is_stdin = matches!(sources[0].count, Count::Open);
        let mut combinations = Combinations::new(sources)?;
        let (has_table, place) = (!columns.is_empty(), origin.clone());
        let keeps_items = has_table || self.keeps_items;
        let mut names = columns;
        let width = names.len();
        let tasks = (1..).map_while(move |number| {
            let combination = combinations.next().transpose()?;
            Some(combination.and_then(|(items, line)| {
                let line = if has_table { line } else { number };
                let mut task = template.task(&items, number).at(format_args!("{place}{line}"))?;
                task.line = line;
                if keeps_items {
                    task.params = params(&mut names, width, &items);
                }
                Ok(task)
            }))
        });
        Ok(Tasks { stream: Box::new(tasks), origin, is_stdin })
    }

    fn doubt(&self, command: &[BString], warnings: &Warnings) {
        let is_table = |path: &PathBuf| {
            let extension = path.extension().unwrap_or_default();
            ["csv", "tsv"].iter().any(|it| extension.eq_ignore_ascii_case(it))
        };
        if self.table.is_none()
            && (self.separator.is_some() || self.paths().iter().any(is_table))
            && let Some(word) = command.iter().find_map(|word| first_word_in_braces(word))
        {
            warnings.once(Doubt::ColumnWithoutTable, || {
                Problem::new(format!("{{{word}}} stays as it is, and a header would run as a task"))
                    .remedy("for a file with a header, write `--table FILE` before the command")
            });
        }
        if let Some((end, group)) = self.range.as_ref().and_then(Numbers::may_group_thousands) {
            warnings.once(Doubt::Thousands, || {
                Problem::new(format!("--range ends at {end}, and then has {group} alone"))
                    .remedy(format!("if you mean {end}{group}, leave the comma out"))
            });
        }
    }

    /// Those that are linked count as one. Also says how many lists there are beside the table.
    fn sources(
        &self,
        table: Option<Table>,
        wants_items: bool,
        reading: &Reading,
    ) -> Result<(Vec<Items>, usize)> {
        let table = table.map(|rows| Items { records: Box::new(rows), count: Count::Unread });
        let (mut sources, mut lists) = (Vec::from_iter(table), 0);
        if let Some(range) = &self.range {
            let (numbers, width) =
                (range.0.clone().into_iter().flat_map(Steps::numbers), self.width);
            let items = numbers.map(move |number| format!("{number:0width$}").into());
            sources.push(Items::known(items, range.count()));
            lists += 1;
        }
        for group in self.groups().skip(1) {
            let is_linked = group[0].ends_with(b"+");
            let given = match (group[0].strip_suffix(b"+").unwrap_or(&group[0]), &group[1..]) {
                (b":::", items) => {
                    vec![Items::known(Vec::from(items).into_iter(), items.len() as u64)]
                }
                (b"::::", paths @ [_, ..]) => {
                    // Only the first source can stream: the others are repeated for each of its items.
                    let open = |(at, path): (usize, &BString)| {
                        self.items_of(path, at == 0 && sources.is_empty(), reading)
                    };
                    paths.iter().enumerate().map(open).collect::<Result<_>>()?
                }
                _ => {
                    return Err(Problem::new(format!("`{}` is not a source of items", group[0]))
                        .remedy("write `::: ITEM…` or `:::: FILE…`, with `+` to pair lists"));
                }
            };
            for items in given {
                let items = items.split(self.separator.as_ref());
                let earlier = sources.pop_if(|_| is_linked);
                sources.push(match earlier {
                    Some(earlier) => earlier.paired_with(items, reading.warnings.clone()),
                    None => items,
                });
                lists += 1;
            }
        }
        if sources.is_empty() && (wants_items || self.is_nul_ended || self.separator.is_some()) {
            sources.push(self.items_of(b"-", true, reading)?.split(self.separator.as_ref()));
            lists += 1;
        }
        Ok((sources, lists))
    }

    fn items_of(&self, path: &[u8], is_first: bool, reading: &Reading) -> Result<Items> {
        let streams = reading.may_stream && is_first && path == b"-";
        let (path, warnings) = (Path::new(OsStr::from_bytes(path)), &reading.warnings);
        let records = if self.is_nul_ended {
            let lines = Lines::open_nul_ended(path, streams, warnings)?;
            Box::new(lines.map(|line| line.map(|(line, item)| Record { items: vec![item], line })))
        } else {
            let lines = Lines::open(path, streams, warnings)?;
            items::from_lines(lines, self.separator.is_some(), warnings.clone())
        };
        Ok(Items { records, count: if streams { Count::Open } else { Count::Unread } })
    }
}

/// It never streams, so that a bad row is found before any task starts.
fn open_table(path: &Path, reading: &Reading) -> Result<Table> {
    let opened = lines::open(path, false, lines::LINE_ENDS);
    let (name, source) = opened.map_err(|problem| problem.remedy("check the path of --table"))?;
    Table::new(name, source, &reading.warnings)
}

/// `names` begins with so many `columns`. The items that follow the cells get names as they come.
fn params(names: &mut Vec<String>, columns: usize, items: &[&[u8]]) -> Vec<(String, String)> {
    while names.len() < items.len() {
        let mut name = format!("item{}", names.len() - columns + 1);
        while names[..columns].contains(&name) {
            name.push('_');
        }
        names.push(name);
    }
    names.iter().cloned().zip(items.iter().map(|item| item.to_str_lossy().into_owned())).collect()
}
