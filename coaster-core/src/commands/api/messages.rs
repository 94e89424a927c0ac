//! Version 1 of the JSON API. Programs rely on every name here: see `docs/api.md`.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use coaster_engine::problem::{Problem, Result};
use coaster_engine::text::printable_json;
use coaster_service::intake::MAX_CALL;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::sync::mpsc;

use crate::commands::results::Object;

/// Room for the longest call, with some of it escaped.
const LONGEST_REQUEST: u64 = 2 * MAX_CALL as u64;
const BATCH_BYTES: usize = 256 << 10;
const BATCHES_AHEAD: usize = 8;

/// The client's own name for a task.
pub(super) type Key = u64;

#[derive(Deserialize)]
#[serde(tag = "request", rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Request {
    Submit(Submit),
    Cancel {
        keys: Vec<Key>,
    },
    Status {},
    Close {
        #[serde(default)]
        cancel: bool,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Submit {
    pub(super) key: Key,
    pub(super) task: Map<String, Value>,
    pub(super) call: Option<Box<str>>,
    #[serde(default)]
    pub(super) after_keys: Vec<Key>,
    #[serde(default)]
    pub(super) after_any_keys: Vec<Key>,
}

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(super) enum Event<'a> {
    Ready { api: u32, release: &'a str, run: &'a str, shares_files: bool },
    Accepted { key: Key, id: u32 },
    Refused { key: Key, message: String },
    Ended { key: Key, result: Object<'a>, value: Option<&'a str> },
    Status { status: Value },
    Message { message: &'a str },
    Closed { error: Option<Failure> },
}

#[derive(Serialize)]
pub(super) struct Failure {
    kind: FailureKind,
    message: String,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum FailureKind {
    BadRequest,
    ServiceEnded,
    Interrupted,
}

impl FailureKind {
    pub(super) fn of(self, problem: &Problem) -> Failure {
        Failure { kind: self, message: problem.one_line() }
    }
}

/// Stdout. Once it fails, the client counts as gone.
pub(super) struct Events {
    stdout: BufWriter<io::Stdout>,
    has_failed: bool,
}

impl Events {
    pub(super) fn new() -> Events {
        Events { stdout: BufWriter::with_capacity(64 << 10, io::stdout()), has_failed: false }
    }

    pub(super) fn send(&mut self, event: &Event) {
        let line = serde_json::to_string(event).unwrap_or_default();
        let line = if line.is_ascii() { line } else { printable_json(&line) };
        self.has_failed |= writeln!(self.stdout, "{line}").is_err();
    }

    /// Returns whether anybody still reads them.
    pub(super) fn flush(&mut self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        self.has_failed |= self.stdout.flush().is_err();
        let mut ends = [PollFd::new(self.stdout.get_ref(), PollFlags::empty())];
        !self.has_failed && !matches!(poll(&mut ends, Some(&Timespec::default())), Ok(1..))
    }
}

/// Reads stdin on another thread. A batch has the requests that came together.
pub(super) fn requests() -> Result<mpsc::Receiver<Vec<Result<Request>>>> {
    let (batches, read) = mpsc::channel(BATCHES_AHEAD);
    let gather = move || {
        let mut stdin = BufReader::with_capacity(BATCH_BYTES, io::stdin());
        let (mut batch, mut bytes, mut line) = (Vec::new(), 0, Vec::new());
        for number in 1_u64.. {
            line.clear();
            let length =
                stdin.by_ref().take(LONGEST_REQUEST).read_until(b'\n', &mut line).unwrap_or(0);
            bytes += length;
            let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            let request = match length as u64 {
                LONGEST_REQUEST => Err(Problem::new("longer than the limit of 4 MiB")),
                _ => serde_json::from_slice(text).map_err(Problem::new),
            };
            let request = request.map_err(|problem| problem.at(format_args!("request {number}")));
            batch.extend((!text.is_empty()).then_some(request));
            if bytes >= BATCH_BYTES || !stdin.buffer().contains(&b'\n') {
                bytes = 0;
                if batches.blocking_send(std::mem::take(&mut batch)).is_err() || length == 0 {
                    return;
                }
            }
        }
    };
    std::thread::Builder::new().name("stdin".to_owned()).spawn(gather)?;
    Ok(read)
}
