//! The items of a template's sources, and their combinations.

use std::io::{self, BufReader, BufWriter, Read, Seek, Write};

use bstr::{BString, ByteSlice};
use coaster_engine::problem::{Problem, Result};
use coaster_engine::text::{brief, count};
use coaster_service::intake::{MAX_TASKS, too_many};
use regex_lite::Regex;
use tempfile::SpooledTempFile;

use super::lines::Lines;
use super::spool::{in_scratch, scratch_file};
use super::stream::Stream;
use super::warnings::{Doubt, Warnings};

/// Items that go together, such as the cells of a row.
#[derive(Clone, Default)]
pub(super) struct Record {
    pub(super) items: Vec<BString>,
    pub(super) line: u64,
}

type Combination<'a> = (Vec<&'a [u8]>, u64);

/// One source.
pub(super) struct Items {
    pub(super) records: Stream<Record>,
    pub(super) count: Count,
}

/// How many records a source has.
pub(super) enum Count {
    Known(u64),
    /// Reading it will tell.
    Unread,
    /// More may come at any time.
    Open,
}

impl Items {
    pub(super) fn known(
        items: impl Iterator<Item = BString> + Send + 'static,
        count: u64,
    ) -> Items {
        let records = items.zip(1..).map(|(item, line)| Ok(Record { items: vec![item], line }));
        Items { records: Box::new(records), count: Count::Known(count) }
    }

    /// Spaces around the parts are dropped, as GNU parallel drops them.
    pub(super) fn split(self, separator: Option<&Regex>) -> Items {
        let Some(separator) = separator.cloned() else { return self };
        let split = move |record: Result<Record>| {
            let (Record { items: whole, line }, mut items) = (record?, Vec::new());
            for item in whole {
                let text = item.to_str().map_err(|_| {
                    let shown = brief(&item.to_str_lossy(), 60);
                    Problem::new(format!("--colsep cannot split `{shown}`, which is not UTF-8"))
                        .remedy("save the items as UTF-8")
                })?;
                items.extend(separator.split(text).map(|part| BString::from(part.trim())));
            }
            Ok(Record { items, line })
        };
        Items { records: Box::new(self.records.map(split)), ..self }
    }

    /// The first with the first, and so on, until either ends.
    pub(super) fn paired_with(mut self, mut other: Items, warnings: Warnings) -> Items {
        let mut pairs = 0_u64;
        let mut next = move || match (
            self.records.next().transpose()?,
            other.records.next().transpose()?,
        ) {
            (Some(mut record), Some(more)) => {
                record.items.extend(more.items);
                pairs += 1;
                Ok(Some(record))
            }
            (None, None) => Ok(None),
            _ => {
                warnings.once(Doubt::UnevenLists, || {
                    let items = count(pairs, "item");
                    Problem::new(format!(
                        "one of the lists that `+` pairs ends after {items}, so the rest of the other is left out"
                    ))
                    .remedy("make them equally long, or leave the `+` out for every combination")
                });
                Ok(None)
            }
        };
        let count = match (self.count, other.count) {
            (Count::Open, _) => Count::Open,
            (Count::Known(one), Count::Known(other)) => Count::Known(one.min(other)),
            _ => Count::Unread,
        };
        Items { records: Box::new(std::iter::from_fn(move || next().transpose()).fuse()), count }
    }
}

/// One item a line, exactly as it is written.
pub(super) fn from_lines(
    lines: Lines,
    is_trimmed_later: bool,
    warnings: Warnings,
) -> Stream<Record> {
    let name = lines.name.clone();
    Box::new(lines.map(move |line| {
        let (number, item) = line?;
        let doubt = |what, remedy| Problem::new(what).remedy(remedy).at(format!("{name}:{number}"));
        let ends = [item.chars().next(), item.chars().next_back()];
        if !is_trimmed_later && ends.into_iter().flatten().any(char::is_whitespace) {
            warnings.once(Doubt::BlanksAroundItem, || {
                doubt(
                    "the item begins or ends in spaces, which are kept as part of it",
                    "if they are not meant, remove them",
                )
            });
        }
        if item.starts_with(b"#") {
            warnings.once(Doubt::CommentAsItem, || {
                doubt(
                    "the line begins with `#`, but a list of items has no comments",
                    "if it is not an item, remove it",
                )
            });
        }
        Ok(Record { items: vec![item], line: number })
    }))
}

/// Records that can be gone through again and again, in flat memory.
struct List {
    file: BufReader<SpooledTempFile>,
    length: u64,
    /// How many have been read since the last rewind.
    position: u64,
}

impl List {
    fn collect(records: Stream<Record>, most: u64) -> Result<List> {
        let (mut file, mut length) = (BufWriter::new(scratch_file()), 0);
        for record in records {
            let record = record?;
            length += 1;
            if length > most {
                return Err(too_many());
            }
            List::write(&mut file, &record).map_err(in_scratch)?;
        }
        let file = file.into_inner().map_err(|error| in_scratch(error.into_error()))?;
        Ok(List { file: BufReader::new(file), length, position: length })
    }

    fn write(file: &mut impl Write, Record { items, line }: &Record) -> io::Result<()> {
        file.write_all(&line.to_le_bytes())?;
        file.write_all(&(items.len() as u32).to_le_bytes())?;
        items.iter().try_for_each(|item| {
            file.write_all(&(item.len() as u32).to_le_bytes())?;
            file.write_all(item)
        })
    }

    fn is_at_end(&self) -> bool {
        self.position == self.length
    }

    fn bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.file.read_exact(&mut bytes).map(|()| bytes)
    }

    /// The first follows the last.
    fn next(&mut self) -> io::Result<Record> {
        if self.is_at_end() {
            self.file.rewind()?;
            self.position = 0;
        }
        let mut record = Record { line: u64::from_le_bytes(self.bytes()?), items: Vec::new() };
        for _ in 0..u32::from_le_bytes(self.bytes()?) {
            let mut item = vec![0; u32::from_le_bytes(self.bytes()?) as usize];
            self.file.read_exact(&mut item)?;
            record.items.push(item.into());
        }
        self.position += 1;
        Ok(record)
    }
}

/// Every combination of records, with the last source turning fastest.
pub(super) struct Combinations {
    first: Stream<Record>,
    others: Vec<List>,
    current: Vec<Record>,
}

impl Combinations {
    /// Of one source or more. Refuses too many at once, where that can be known.
    pub(super) fn new(mut sources: Vec<Items>) -> Result<Combinations> {
        let Items { records: mut first, count } = sources.remove(0);
        let mut most = u64::from(MAX_TASKS);
        match count {
            Count::Known(count) if count > most => return Err(too_many()),
            Count::Known(count) => most /= count.max(1),
            Count::Unread if !sources.is_empty() => {
                let mut list = List::collect(first, most)?;
                most /= list.length.max(1);
                first = Box::new((0..list.length).map(move |_| Ok(list.next()?)));
            }
            Count::Unread | Count::Open => {}
        }
        let mut lists = Vec::new();
        for Items { records, count } in sources {
            if matches!(count, Count::Known(count) if count > most) {
                return Err(too_many());
            }
            let list = List::collect(records, most)?;
            if list.length == 0 {
                first = Box::new(std::iter::empty());
                break;
            }
            most /= list.length;
            lists.push(list);
        }
        Ok(Combinations { first, current: vec![Record::default(); lists.len() + 1], others: lists })
    }

    /// The items of all sources, and the line of the first's.
    pub(super) fn next(&mut self) -> Result<Option<Combination<'_>>> {
        let turning = self.others.iter().rposition(|list| !list.is_at_end());
        if turning.is_none() {
            let Some(record) = self.first.next() else { return Ok(None) };
            self.current[0] = record?;
        }
        let places = self.current[1..].iter_mut().zip(&mut self.others);
        for (place, list) in places.skip(turning.unwrap_or(0)) {
            *place = list.next()?;
        }
        let items = self.current.iter().flat_map(|record| &record.items);
        Ok(Some((items.map(|item| item.as_slice()).collect(), self.current[0].line)))
    }
}
