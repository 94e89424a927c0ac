//! Where the output of a job and of its steps' tasks goes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::rc::Rc;

use bstr::ByteSlice;
use coaster_engine::problem::{At, Result};
use coaster_protocol::Stream;
use rustix::fs::OFlags;

/// A line that is longer is passed on in parts.
const LONGEST_LINE: usize = 1 << 20;

/// It always appends, since a script and its steps may each have it open.
pub(super) fn open_output(name: &str, appends: bool) -> Result<File> {
    let open = || {
        Path::new(name).parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::options().write(true).create(true).truncate(!appends).open(name)?;
        rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
        io::Result::Ok(file)
    };
    open().at(format_args!("cannot open {name}"))
}

/// What `srun` was told of its tasks' output.
pub(in crate::slurm) struct Streams {
    /// Patterns.
    pub(in crate::slurm) output: Option<String>,
    pub(in crate::slurm) error: Option<String>,
    pub(in crate::slurm) appends: bool,
    pub(in crate::slurm) is_labelled: bool,
    pub(in crate::slurm) is_unbuffered: bool,
}

struct Sink {
    file: Rc<File>,
    /// Of a line that has not ended.
    start: Vec<u8>,
}

pub(super) struct Transcript {
    /// Each task's stdout and stderr.
    sinks: Vec<[Sink; 2]>,
    is_labelled: bool,
    keeps_lines_whole: bool,
}

impl Transcript {
    /// `fill` gives a task's name for a pattern.
    pub(super) fn open(
        streams: &Streams,
        tasks: u32,
        fill: impl Fn(&str, u32) -> String,
    ) -> Result<Transcript> {
        let own = [
            io::stdout().as_fd().try_clone_to_owned()?,
            io::stderr().as_fd().try_clone_to_owned()?,
        ];
        let (own, mut files) = (own.map(|it| Rc::new(File::from(it))), BTreeMap::new());
        let mut sink = |pattern: Option<&String>, own: &Rc<File>, rank| -> Result<Sink> {
            let name = match pattern.map(String::as_str) {
                None | Some("all") => return Ok(Sink { file: own.clone(), start: Vec::new() }),
                Some("none") => "/dev/null".to_owned(),
                Some(pattern) => fill(pattern, rank),
            };
            if !files.contains_key(&name) {
                files.insert(name.clone(), Rc::new(open_output(&name, streams.appends)?));
            }
            Ok(Sink { file: files[&name].clone(), start: Vec::new() })
        };
        let (output, error) =
            (streams.output.as_ref(), streams.error.as_ref().or(streams.output.as_ref()));
        let sinks =
            (0..tasks).map(|rank| Ok([sink(output, &own[0], rank)?, sink(error, &own[1], rank)?]));
        Ok(Transcript {
            sinks: sinks.collect::<Result<_>>()?,
            is_labelled: streams.is_labelled,
            keeps_lines_whole: streams.is_labelled || (tasks > 1 && !streams.is_unbuffered),
        })
    }

    /// The stdout and stderr of a step's only task, if it can write to them itself.
    pub(super) fn direct(&self) -> Option<io::Result<(File, File)>> {
        let [[output, error]] = &self.sinks[..] else { return None };
        (!self.is_labelled).then(|| Ok((output.file.try_clone()?, error.file.try_clone()?)))
    }

    pub(super) fn write(&mut self, rank: u32, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let start = &mut self.sinks[rank as usize][stream as usize].start;
        let before = start.len();
        start.extend(bytes);
        let whole = match bytes.rfind_byte(b'\n') {
            _ if !self.keeps_lines_whole || start.len() > LONGEST_LINE => start.len(),
            end => end.map_or(0, |end| before + end + 1),
        };
        self.pass_on(rank, stream, whole)
    }

    pub(super) fn finish(&mut self, rank: u32) -> io::Result<()> {
        [Stream::Stdout, Stream::Stderr].into_iter().try_for_each(|stream| {
            self.pass_on(rank, stream, self.sinks[rank as usize][stream as usize].start.len())
        })
    }

    fn pass_on(&mut self, rank: u32, stream: Stream, length: usize) -> io::Result<()> {
        let width = (self.sinks.len() - 1).to_string().len();
        let Sink { file, start } = &mut self.sinks[rank as usize][stream as usize];
        let mut text = Vec::from_iter(start.drain(..length));
        if self.is_labelled {
            let label = format!("{rank:width$}: ");
            let lines = text.split_inclusive(|&byte| byte == b'\n');
            let labelled = |line: &[u8]| {
                [label.as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat()
            };
            text = lines.flat_map(labelled).collect();
        }
        (&**file).write_all(&text)
    }
}
