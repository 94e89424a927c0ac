//! `--joblog`: a line for each task as it ends, in GNU parallel's columns.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Instant;

use coaster_engine::State;
use coaster_engine::problem::{At, Result};
use coaster_service::api::{Row, Run};

use super::ends::Ends;
use crate::phrases::one_cell;

const HEADER: &str = "Seq\tHost\tStarttime\tJobRuntime\tSend\tReceive\tExitval\tSignal\tCommand";
const STDOUT: &str = "/dev/stdout";

#[derive(Clone)]
pub(super) struct JoblogPath {
    /// Absolute, since a core that takes a run over changes its directory.
    path: PathBuf,
    appends: bool,
}

impl JoblogPath {
    pub(super) fn parse(text: &str) -> Result<JoblogPath, String> {
        let name = text.strip_prefix('+').unwrap_or(text);
        let path = std::path::absolute(if name == "-" { STDOUT } else { name });
        match path.map_err(|error| error.to_string())? {
            path if path.is_dir() || !path.parent().is_some_and(Path::is_dir) => {
                Err("name a file in a folder that exists".to_owned())
            }
            path if name != "-" && holds_other_text(&path) => {
                Err("that file is no job log, and would be spoilt; name another".to_owned())
            }
            path => Ok(JoblogPath { appends: name != text, path }),
        }
    }

    pub(super) fn open(&self) -> Result<Joblog> {
        let place = format!("--joblog {}", self.path.display());
        let mut options = File::options();
        options.create(true).write(true).append(self.appends).truncate(!self.appends);
        // Opened anew, it would have a position of its own, and tasks' output would overwrite it.
        let file = match self.path == Path::new(STDOUT) {
            true => std::io::stdout().as_fd().try_clone_to_owned().map(File::from),
            false => options.open(&self.path),
        };
        let mut file = file.at(&place)?;
        if file.metadata().at(&place)?.len() == 0 {
            writeln!(file, "{HEADER}").at(&place)?;
        }
        let mut unlogged = Ends::default();
        unlogged.add(1..=u32::MAX);
        Ok(Joblog { file: BufWriter::new(file), place, unlogged, seen: 0, due: Instant::now() })
    }
}

fn holds_other_text(path: &Path) -> bool {
    let is_file = !path.starts_with("/dev") && path.is_file();
    let mut start = Vec::new();
    is_file
        && File::open(path).and_then(|file| file.take(4).read_to_end(&mut start)).is_ok()
        && !HEADER.as_bytes().starts_with(&start)
}

pub(super) struct Joblog {
    file: BufWriter<File>,
    place: String,
    unlogged: Ends,
    /// How many tasks were known to have finished at the last look.
    seen: u64,
    due: Instant,
}

impl Joblog {
    /// When to look again, if the log is behind.
    pub(super) fn due(&self, finished: u64) -> Option<Instant> {
        (finished != self.seen).then_some(self.due)
    }

    pub(super) async fn catch_up(&mut self, run: &mut Run, finished: u64) -> Result<()> {
        let began = Instant::now();
        while let Some(ended) = self.unlogged.next_page(run).await? {
            for (row, received) in ended {
                self.write(&row, received).at(&self.place)?;
            }
        }
        self.seen = finished;
        // The log takes no more than a fifth of the time, however long a look is.
        self.due = Instant::now() + began.elapsed() * 4;
        self.file.flush().at(&self.place)
    }

    /// Only a task that is done gets two zeros. One that never started gets no line.
    fn write(&mut self, row: &Row, received: i64) -> std::io::Result<()> {
        if row.attempts == 0 {
            return Ok(());
        }
        let (code, signal) = match (row.state, row.exit_code.unwrap_or(0), row.signal.unwrap_or(0))
        {
            (State::Failed | State::Cancelled, 0, 0) => (-1, 0),
            (_, code, signal) => (code, signal),
        };
        writeln!(
            self.file,
            "{}\t{}\t{:.3}\t{:10.3}\t0\t{received}\t{code}\t{signal}\t{}",
            row.id,
            one_cell(row.host.as_deref().unwrap_or("-")),
            row.started.unwrap_or(0.0),
            row.duration().unwrap_or(0.0),
            one_cell(&row.command),
        )
    }
}
