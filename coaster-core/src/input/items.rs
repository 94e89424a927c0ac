//! The items of a template's sources, and their combinations.

use std::io::{self, BufReader, BufWriter, Read, Seek, Write};

use bstr::{BString, ByteSlice};
use coaster_engine::problem::{Problem, Result};
use coaster_service::intake::{MAX_TASKS, too_many};
use tempfile::SpooledTempFile;

use super::lines::Lines;
use super::source::Stream;
use super::spool::{in_scratch, scratch_file};
use super::warnings::{Doubt, Warnings};

/// One item a line, exactly as it is written.
pub(super) fn from_lines(lines: Lines, warnings: Warnings) -> Stream<BString> {
    let name = lines.name.clone();
    Box::new(lines.map(move |line| {
        let (number, item) = line?;
        let doubt = |what, remedy| Problem::new(what).remedy(remedy).at(format!("{name}:{number}"));
        let ends = [item.chars().next(), item.chars().next_back()];
        if ends.into_iter().flatten().any(char::is_whitespace) {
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
        Ok(item)
    }))
}

/// Items that can be gone through again and again, in flat memory.
struct List {
    file: BufReader<SpooledTempFile>,
    length: u64,
    /// How many have been read since the last rewind.
    position: u64,
}

impl List {
    fn collect(items: Stream<BString>, most: u64) -> Result<List> {
        let (mut file, mut length) = (BufWriter::new(scratch_file()), 0);
        for item in items {
            let item = item?;
            length += 1;
            if length > most {
                return Err(too_many());
            }
            file.write_all(&(item.len() as u32).to_le_bytes()).map_err(in_scratch)?;
            file.write_all(&item).map_err(in_scratch)?;
        }
        let file = file.into_inner().map_err(|error| in_scratch(error.into_error()))?;
        Ok(List { file: BufReader::new(file), length, position: length })
    }

    fn is_at_end(&self) -> bool {
        self.position == self.length
    }

    /// The first follows the last.
    fn next(&mut self) -> io::Result<BString> {
        if self.is_at_end() {
            self.file.rewind()?;
            self.position = 0;
        }
        let mut length = [0; 4];
        self.file.read_exact(&mut length)?;
        let mut item = vec![0; u32::from_le_bytes(length) as usize];
        self.file.read_exact(&mut item)?;
        self.position += 1;
        Ok(item.into())
    }
}

/// How many items the first source has.
pub(super) enum Count {
    Known(u64),
    /// Reading it will tell.
    Unread,
    /// More may come at any time.
    Open,
}

/// Every combination of items, with the last source turning fastest.
pub(super) struct Combinations {
    first: Stream<BString>,
    others: Vec<List>,
    current: Vec<BString>,
}

impl Combinations {
    /// Refuses too many at once, where that can be known.
    pub(super) fn new(
        mut first: Stream<BString>,
        count: Count,
        others: Vec<Stream<BString>>,
    ) -> Result<Combinations> {
        let mut most = u64::from(MAX_TASKS);
        match count {
            Count::Known(count) if count > most => return Err(too_many()),
            Count::Known(count) => most /= count.max(1),
            Count::Unread if !others.is_empty() => {
                let mut list = List::collect(first, most)?;
                most /= list.length.max(1);
                first = Box::new((0..list.length).map(move |_| Ok(list.next()?)));
            }
            Count::Unread | Count::Open => {}
        }
        let mut lists = Vec::new();
        for items in others {
            let list = List::collect(items, most)?;
            if list.length == 0 {
                first = Box::new(std::iter::empty());
                break;
            }
            most /= list.length;
            lists.push(list);
        }
        Ok(Combinations {
            first,
            current: vec![BString::default(); lists.len() + 1],
            others: lists,
        })
    }

    pub(super) fn next(&mut self) -> Result<Option<Vec<&[u8]>>> {
        let turning = self.others.iter().rposition(|list| !list.is_at_end());
        if turning.is_none() {
            let Some(item) = self.first.next() else { return Ok(None) };
            self.current[0] = item?;
        }
        let places = self.current[1..].iter_mut().zip(&mut self.others);
        for (place, list) in places.skip(turning.unwrap_or(0)) {
            *place = list.next()?;
        }
        Ok(Some(self.current.iter().map(|item| item.as_slice()).collect()))
    }
}
