//! The thread that writes to the terminal. It reads tasks' output back from the store, so a slow
//! reader of stdout costs no memory and holds no task up.

use std::io::{self, BufWriter, Write};
use std::sync::mpsc::Receiver;
use std::time::Instant;

use coaster_worker::protocol::{Stream, TaskId};
use tokio::sync::oneshot;

use super::progress::Progress;
use super::say;
use crate::engine::{Ending, Event, Tally};
use crate::problem::Result;
use crate::service::{Handle, News, Storage};
use crate::store::{Cursor, Page, PrintOrder, RunDir};
use crate::text::{brief, count, quote};
use crate::units::Span;

const FAILURES_NAMED: usize = 3;

#[derive(Clone, Copy, clap::Args)]
pub(super) struct Style {
    /// Print neither tasks' output nor progress. The output is still kept
    #[arg(short, long)]
    quiet: bool,
    /// Print output in the order of the tasks, not of their ends
    #[arg(short, long)]
    keep_order: bool,
}

pub(super) struct Reporter(oneshot::Receiver<bool>);

impl Reporter {
    pub(super) fn start(
        dir: RunDir,
        style: Style,
        inbox: Receiver<News>,
        storage: Storage,
        handle: Handle,
    ) -> Result<Reporter> {
        let (done, finished) = oneshot::channel();
        let order = if style.keep_order { PrintOrder::ById } else { PrintOrder::AsEnded };
        let printer = Printer {
            progress: Progress::new(style.quiet),
            cursor: (!style.quiet).then(Cursor::default),
            started: Instant::now(),
            has_lost_output: false,
            dir,
            style,
            order,
            storage,
            handle,
        };
        std::thread::Builder::new()
            .name("reporter".to_owned())
            .spawn(move || done.send(printer.run(&inbox)))?;
        Ok(Reporter(finished))
    }

    /// Whether the output was written, or else not wanted.
    pub(super) async fn finished(self) -> bool {
        self.0.await.unwrap_or(false)
    }
}

struct Printer {
    dir: RunDir,
    style: Style,
    order: PrintOrder,
    /// Absent when output is not to be printed.
    cursor: Option<Cursor>,
    progress: Progress,
    started: Instant,
    has_lost_output: bool,
    storage: Storage,
    handle: Handle,
}

impl Printer {
    fn run(mut self, inbox: &Receiver<News>) -> bool {
        while let Ok(first) = inbox.recv() {
            let mut has_results = false;
            for news in [first].into_iter().chain(inbox.try_iter()) {
                match news {
                    News::Status(status) => self.progress.update(&status, &self.dir),
                    News::Committed => has_results = true,
                    News::Tell(_) if self.style.quiet => {}
                    News::Tell(text) => self.progress.suspend(|| say(text)),
                    News::Warn(text) => {
                        self.progress.suspend(|| say(format_args!("warning: {text}")))
                    }
                    News::Ended(ending, tally) => {
                        if self.order == PrintOrder::ById {
                            self.order = PrintOrder::ByIdWithGaps;
                        }
                        self.print_output();
                        self.progress.finish();
                        self.summarise(&ending, tally);
                        return !self.has_lost_output;
                    }
                }
            }
            if has_results {
                self.print_output();
            }
        }
        false
    }

    fn print_output(&mut self) {
        while let Some(from) = self.cursor {
            let order = self.order;
            let Ok(page) = self.storage.read(move |store| store.printable(order, from)) else {
                return;
            };
            self.cursor = Some(page.next);
            if !page.pieces.is_empty()
                && let Err(error) = self.progress.suspend(|| write(&page))
            {
                // As with `| head`: nobody wants the rest, so no pilot should be paid for it.
                self.cursor = None;
                self.handle.send(Event::End(Ending::Interrupted));
                if error.kind() != io::ErrorKind::BrokenPipe {
                    self.has_lost_output = true;
                    say(format_args!("error: cannot print tasks' output: {error}"));
                }
            }
            if !page.is_full {
                return;
            }
        }
    }

    fn summarise(&self, ending: &Ending, tally: Tally) {
        if self.style.quiet && *ending == Ending::Complete && tally.done == tally.total() {
            return;
        }
        let dir = quote(self.dir.to_string());
        let parts =
            [(tally.failed, "failed"), (tally.cancelled, "cancelled"), (tally.queued, "not run")];
        let parts = parts.iter().filter(|(n, _)| *n > 0).map(|(n, what)| format!(", {n} {what}"));
        let mut text = format!(
            "{} of {} done{} in {}; the run is in {dir}",
            tally.done,
            count(tally.total(), "task"),
            parts.collect::<String>(),
            Span(self.started.elapsed()),
        );
        let failures = self.storage.read(|store| store.rows(TaskId(0), true)).unwrap_or_default();
        for row in failures.iter().take(FAILURES_NAMED) {
            let what = brief(row.name.as_ref().unwrap_or(&row.command), 60);
            text += &format!(
                "\n  task {} ({what}): {}",
                row.id,
                row.error.as_deref().unwrap_or_default()
            );
        }
        if let Some(first) = failures.first() {
            text += &format!("\n  all failures:  coaster results {dir} --failed");
            text +=
                &format!("\n  one's stderr:  coaster output {dir} --task {} --stderr", first.id);
        }
        say(text);
        match ending {
            Ending::Complete => {}
            Ending::Stopped(problem) => say(format_args!("error: the run stopped: {problem}")),
            Ending::Interrupted => say("interrupted"),
            Ending::Cancelled => say("cancelled"),
        }
    }
}

fn write(page: &Page) -> io::Result<()> {
    let mut stdout = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    for (stream, bytes) in &page.pieces {
        match stream {
            Stream::Stdout => stdout.write_all(bytes)?,
            Stream::Stderr => {
                stdout.flush()?;
                io::stderr().write_all(bytes)?;
            }
        }
    }
    stdout.flush()
}
