//! Progress on stderr: a live display on a terminal, and a plain line now and then elsewhere.

use std::collections::VecDeque;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use coaster_engine::Status;
use coaster_engine::text::{brief, printable};
use coaster_engine::units::Span;
use coaster_service::api::RunDir;
use indicatif::{ProgressBar, ProgressStyle};

use super::say;

/// Plain lines start this far apart, and thin out so that a long run's log stays short.
const FIRST_LINE: Duration = Duration::from_secs(10);
const SPARSEST_LINES: Duration = Duration::from_mins(10);

pub(super) struct Progress {
    bar: Option<ProgressBar>,
    started: Instant,
    next_line: Option<Instant>,
    /// Recent counts of finished tasks, for the rate.
    samples: VecDeque<(Instant, u64)>,
}

impl Progress {
    pub(super) fn new(is_quiet: bool) -> Progress {
        let bar = (!is_quiet && std::io::stderr().is_terminal()).then(|| {
            let style = ProgressStyle::with_template("{wide_bar} {prefix}\n{wide_msg}");
            ProgressBar::no_length().with_style(style.expect("the template is valid"))
        });
        let next_line =
            (!is_quiet && !std::io::stderr().is_terminal()).then(|| Instant::now() + FIRST_LINE);
        Progress { bar, started: Instant::now(), next_line, samples: VecDeque::new() }
    }

    pub(super) fn update(&mut self, status: &Status, dir: &RunDir) {
        let now = Instant::now();
        let (finished, total) = (status.tasks.finished(), status.tasks.total());
        let pace = self.pace(now, status).map(|pace| format!(", {pace}")).unwrap_or_default();
        if let Some(bar) = &self.bar {
            bar.update(|state| {
                state.set_len(total.max(1));
                state.set_pos(finished);
            });
            bar.set_prefix(format!("{finished}/{total}{pace}"));
            bar.set_message(printable(&states(status)));
        } else if self.next_line.is_some_and(|due| now >= due) {
            self.next_line = Some(now + (now - self.started).min(SPARSEST_LINES));
            say(format_args!("{dir}: {}{pace}", states(status)));
        }
    }

    fn pace(&mut self, now: Instant, status: &Status) -> Option<String> {
        let finished = status.tasks.finished();
        // The wait in the queue says nothing of the rate.
        if finished + status.tasks.running == 0 {
            return None;
        }
        if self
            .samples
            .back()
            .is_none_or(|&(time, count)| count < finished && (now - time).as_secs() >= 1)
        {
            self.samples.push_back((now, finished));
        }
        if self.samples.len() > 60 {
            self.samples.pop_front();
        }
        let &(since, before) = self.samples.front().filter(|&&(_, before)| before < finished)?;
        let rate = (finished - before) as f64 / (now - since).as_secs_f64().max(0.1);
        let left = Span(Duration::from_secs(
            ((status.tasks.total() - finished) as f64 / rate).ceil() as u64,
        ));
        Some(match rate {
            10.0.. => format!("{rate:.0}/s, {left} left"),
            0.1.. => format!("{rate:.1}/s, {left} left"),
            _ => format!("{:.0}/h, {left} left", rate * 3600.0),
        })
    }

    pub(super) fn suspend<T>(&self, write: impl FnOnce() -> T) -> T {
        match &self.bar {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }

    pub(super) fn finish(&self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}

fn states(Status { tasks, sites }: &Status) -> String {
    let used: u32 = sites.iter().map(|site| site.slots.used).sum();
    let slots: u32 = sites.iter().map(|site| site.slots.total).sum();
    let mut parts = vec![format!("{} done", tasks.done)];
    let counts = [
        (tasks.failed, "failed"),
        (tasks.cancelled, "cancelled"),
        (tasks.running, "running"),
        (tasks.queued, "queued"),
    ];
    parts.extend(counts.iter().filter(|(n, _)| *n > 0).map(|(n, state)| format!("{n} {state}")));
    parts.push(format!("{used}/{slots} slots"));
    let waiting = sites.iter().filter(|site| site.slots.total == 0);
    parts.extend(
        waiting.filter_map(|site| {
            Some(format!("{}: {}", site.name, brief(site.waiting.as_ref()?, 80)))
        }),
    );
    parts.join(", ")
}
