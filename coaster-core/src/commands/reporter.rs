//! The thread that writes to the terminal. It reads tasks' output back from the store, so a slow
//! reader of stdout costs no memory and holds no task up.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::{Ending, Tally};
use coaster_service::api::{Cursor, Page, PrintOrder, Run, Selection};
use coaster_service::driver::{Feed, Handle, Message};
use coaster_service::relay::prompts;
use tokio::sync::oneshot;
use tokio::time::sleep_until;

use super::halt::Watch;
use super::joblog::Joblog;
use super::progress::Progress;
use super::summary::{Summary, tell_of_gaps};
use super::tags::PageWriter;
use super::{detach, say};

#[derive(Clone, Copy, Default, clap::Args)]
pub(super) struct Style {
    /// Print neither tasks' output nor progress. The output is still kept
    #[arg(short, long)]
    pub(super) quiet: bool,
    /// Print output in the order of the tasks, not of their ends
    #[arg(short, long)]
    pub(super) keep_order: bool,
    /// Begin each line of output with its task's items, or else its name or command, and a tab
    #[arg(long)]
    pub(super) tag: bool,
    #[arg(skip)]
    pub(super) hides_output: bool,
    /// Only warnings.
    #[arg(skip)]
    pub(super) is_silent: bool,
}

impl Style {
    pub(super) fn prints(self) -> bool {
        !self.quiet && !self.hides_output && !self.is_silent
    }

    pub(super) fn order(self) -> PrintOrder {
        if self.keep_order { PrintOrder::ById } else { PrintOrder::AsEnded }
    }
}

pub(super) struct Reporter(oneshot::Receiver<bool>);

impl Reporter {
    pub(super) fn start(
        mut style: Style,
        feed: Feed,
        core: Handle,
        joblog: Option<Joblog>,
        halt: Watch,
    ) -> Result<Reporter> {
        let (done, finished) = oneshot::channel();
        style.quiet |= style.is_silent;
        let printer = Printer {
            progress: Progress::new(style.quiet),
            cursor: style.prints().then(Cursor::default),
            selection: Selection {
                ids: vec![1..=u32::MAX],
                since: feed.printed_before,
                order: style.order(),
            },
            writer: PageWriter::new(style.tag),
            started: Instant::now(),
            has_lost_output: false,
            unread: None,
            was_hung_up: Arc::default(),
            terminals: [io::stdout().is_terminal(), io::stderr().is_terminal()],
            run: core.run(),
            core,
            style,
            joblog,
            halt,
        };
        signal_hook::flag::register(signal_hook::consts::SIGHUP, printer.was_hung_up.clone())?;
        let runtime = tokio::runtime::Handle::current();
        std::thread::Builder::new()
            .name("reporter".to_owned())
            .spawn(move || done.send(runtime.block_on(printer.run(feed))))?;
        Ok(Reporter(finished))
    }

    /// Whether the output was written, or else not wanted.
    pub(super) async fn finished(self) -> bool {
        self.0.await.unwrap_or(false)
    }
}

struct Printer {
    run: Run,
    core: Handle,
    style: Style,
    selection: Selection,
    /// Absent when output is not to be printed.
    cursor: Option<Cursor>,
    writer: PageWriter,
    joblog: Option<Joblog>,
    halt: Watch,
    progress: Progress,
    started: Instant,
    has_lost_output: bool,
    /// Why the last page of output could not be read.
    unread: Option<Problem>,
    was_hung_up: Arc<AtomicBool>,
    /// Whether stdout and stderr are one. After a hang-up it can no longer be asked.
    terminals: [bool; 2],
}

impl Printer {
    async fn run(
        mut self,
        Feed { mut snapshots, mut messages, dropped, printed_before }: Feed,
    ) -> bool {
        if printed_before > 0 && self.style.prints() {
            say(format_args!(
                "the output of tasks that ended earlier is not printed again; `coaster output {}` has it",
                self.run.dir.word()
            ));
        }
        let mut finished = 0;
        loop {
            let log_due = self.joblog.as_ref().and_then(|log| log.due(finished));
            let message = tokio::select! {
                biased;
                Some(message) = messages.recv() => Some(message),
                Ok(()) = snapshots.changed() => None,
                () = sleep_until(log_due.unwrap_or(self.started).into()), if log_due.is_some() => None,
                else => return false,
            };
            if self.was_hung_up.load(Ordering::Relaxed) {
                self.leave_terminal().await;
            }
            // Before the messages, so that none that came before the end is missed.
            let snapshot = snapshots.borrow_and_update().clone();
            for message in
                message.into_iter().chain(std::iter::from_fn(|| messages.try_recv().ok()))
            {
                match message {
                    Message::Tell(_) if self.style.quiet => {}
                    Message::Tell(text) => self.progress.suspend(|| say(text)),
                    Message::Warn(text) => {
                        self.progress.suspend(|| say(format_args!("warning: {text}")))
                    }
                }
            }
            if let count @ 1.. = dropped.swap(0, Ordering::Relaxed) {
                say(format_args!(
                    "warning: {count} messages were dropped while printing was held up"
                ));
            }
            if let Some(ending) = &snapshot.ending {
                return self.finish(ending, snapshot.status.tasks).await;
            } else if !prompts::is_any_open() {
                self.progress.update(&snapshot.status, &self.run.dir);
            }
            self.print_output().await;
            finished = snapshot.status.tasks.finished();
            if self
                .joblog
                .as_ref()
                .and_then(|log| log.due(finished))
                .is_some_and(|due| due <= Instant::now())
            {
                self.log_ends(finished).await;
            }
        }
    }

    /// A log that cannot be written ends no task.
    async fn log_ends(&mut self, finished: u64) {
        if let Some(log) = &mut self.joblog
            && let Err(problem) = log.catch_up(&mut self.run, finished).await
        {
            self.joblog = None;
            self.has_lost_output = true;
            self.progress.suspend(|| say(format_args!("error: the job log ends here: {problem}")));
        }
    }

    async fn finish(mut self, ending: &Ending, tally: Tally) -> bool {
        if self.selection.order == PrintOrder::ById {
            self.selection.order = PrintOrder::ByIdWithGaps;
        }
        self.print_output().await;
        self.log_ends(tally.finished()).await;
        self.progress.finish();
        if let (Some(problem), Ending::Complete) = (&self.unread, ending) {
            self.has_lost_output = true;
            say(format_args!("error: cannot read tasks' output: {problem}"));
        }
        self.summarise(ending, tally).await;
        !self.has_lost_output
    }

    /// What was going to a file or a pipe still does.
    async fn leave_terminal(&mut self) {
        let [stdout, stderr] = std::mem::take(&mut self.terminals);
        if stdout {
            self.stop_printing().await;
        }
        if stderr {
            self.progress.finish();
            if !self.core.has_lost_directory() {
                let _ = detach::log_to_run(&self.run.dir);
            }
            self.progress = Progress::new(self.style.quiet);
            say("the terminal has gone, and the run goes on");
        }
    }

    async fn stop_printing(&mut self) {
        self.cursor = None;
        self.core.drop_overflow().await;
    }

    async fn read_page(&mut self, from: Cursor) -> Result<Page> {
        let page = self.run.printable(&self.selection, from).await?;
        self.writer.look_up_tags(&mut self.run, &page).await.map(|()| page)
    }

    async fn print_output(&mut self) {
        while let Some(from) = self.cursor {
            let page = self.read_page(from).await;
            self.unread = page.as_ref().err().cloned();
            let Ok(page) = page else { return };
            self.cursor = Some(page.next);
            if (!page.pieces.is_empty() || self.writer.is_in_stream())
                && let Err(error) = self.progress.suspend(|| self.writer.write(&page))
            {
                self.stop_printing().await;
                // A terminal that has gone may say so before the signal does.
                let is_dead_terminal = self.terminals.contains(&true)
                    && error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error());
                if is_dead_terminal || self.was_hung_up.load(Ordering::Relaxed) {
                    return self.leave_terminal().await;
                }
                // As with `| head`: nobody wants the rest, so no pilot should be paid for it.
                self.core.end(Ending::Interrupted).await;
                if error.kind() != io::ErrorKind::BrokenPipe {
                    self.has_lost_output = true;
                    say(format_args!("error: cannot print tasks' output: {error}"));
                }
            }
            if !page.lost.is_empty() || !page.cut.is_empty() {
                self.has_lost_output = true;
                self.progress.suspend(|| tell_of_gaps(&self.run.dir, &page, "error"));
            }
            if !page.is_full {
                return;
            }
        }
    }

    async fn summarise(&mut self, ending: &Ending, tally: Tally) {
        let is_all_done = *ending == Ending::Complete && tally.done == tally.total();
        let warnings = self.run.warnings(&self.selection).await.unwrap_or_default();
        if self.style.is_silent || (self.style.quiet && is_all_done && warnings.count == 0) {
            return;
        }
        // Where the store has failed, the counts are not of what is kept.
        let (ids, time) = (&self.selection.ids, self.started.elapsed());
        let summary = Summary { ids, tally, time, warnings: &warnings, is_of_whole_run: true };
        let (text, next) = summary.write(&mut self.run).await.unwrap_or_default();
        // Its last words say how to go on with the tasks that have not run.
        let is_complete = *ending == Ending::Complete;
        if !text.is_empty() {
            say(if is_complete { text + &next } else { text });
        }
        let dir = self.run.dir.word();
        let failed = if tally.failed > 0 && !self.halt.has_succeeded(ending, tally) {
            " --failed"
        } else {
            ""
        };
        let resume = match self.core.has_lost_directory() {
            true => String::new(),
            false => format!("\n  to go on:  coaster resume {dir}{failed}"),
        };
        match ending {
            Ending::Complete => {}
            Ending::Stopped(problem) if self.halt.has_succeeded(ending, tally) => {
                say(format_args!("the run stopped: {problem}{resume}"))
            }
            Ending::Stopped(problem) => {
                say(format_args!("error: the run stopped: {problem}{resume}"))
            }
            Ending::Left(problem) => say(format_args!(
                "error: the run stopped: {problem}\n  its pilots finish their tasks and wait for \
                 orphan_timeout{resume}\n  to remove them:  coaster cancel {dir}"
            )),
            Ending::Interrupted => say(format_args!("interrupted{resume}")),
            Ending::Cancelled => say("cancelled"),
        }
    }
}
