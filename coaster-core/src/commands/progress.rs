//! Progress on stderr: a live display on a terminal, and a plain line now and then elsewhere.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use coaster_engine::Status;
use coaster_engine::text::brief;
use coaster_service::api::RunDir;
use indicatif::{ProgressBar, ProgressStyle};

use super::say;
use crate::pace::Pace;
use crate::phrases::{counts, one_cell};

/// Plain lines start this far apart, and thin out so that a long run's log stays short.
const FIRST_LINE: Duration = Duration::from_secs(10);
const SPARSEST_LINES: Duration = Duration::from_mins(10);

const SHORTEST_BAR: usize = 6;

pub(super) struct Progress {
    bar: Option<ProgressBar>,
    started: Instant,
    next_line: Option<Instant>,
    pace: Pace,
}

impl Progress {
    pub(super) fn new(is_quiet: bool) -> Progress {
        let bar = (!is_quiet && std::io::stderr().is_terminal()).then(|| {
            let style = ProgressStyle::with_template("{wide_bar} {prefix}\n{wide_msg}");
            ProgressBar::no_length().with_style(style.expect("the template is valid"))
        });
        let next_line =
            (!is_quiet && !std::io::stderr().is_terminal()).then(|| Instant::now() + FIRST_LINE);
        Progress { bar, started: Instant::now(), next_line, pace: Pace::default() }
    }

    pub(super) fn update(&mut self, status: &Status, dir: &RunDir) {
        let now = Instant::now();
        let (finished, total) = (status.tasks.finished(), status.tasks.total());
        let pace = self.pace.update(status);
        if let Some(bar) = &self.bar {
            bar.update(|state| {
                state.set_len(total.max(1));
                state.set_pos(finished);
            });
            let size = rustix::termios::tcgetwinsize(std::io::stderr()).ok();
            let width = size.map(|size| size.ws_col.into()).filter(|&width| width > 0);
            bar.set_prefix(beside_the_bar(finished, total, pace, width.unwrap_or(80)));
            bar.set_message(one_cell(&states(status)));
        } else if self.next_line.is_some_and(|due| now >= due) {
            self.next_line = Some(now + (now - self.started).min(SPARSEST_LINES));
            let pace = String::from_iter(pace.iter().flatten().map(|part| format!(", {part}")));
            say(format_args!("{dir}: {}{pace}", states(status)));
        }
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

/// The most that leaves a terminal so wide some room for the bar.
fn beside_the_bar(
    finished: u64,
    total: u64,
    [rate, left]: [Option<String>; 2],
    width: usize,
) -> String {
    let share = Some(format!("{}%", 100 * finished / total.max(1)));
    let counts = Some(format!("{finished}/{total}"));
    let choices = [
        [&counts, &rate, &left],
        [&counts, &None, &left],
        [&share, &None, &left],
        [&share, &None, &None],
    ];
    let mut texts = choices
        .into_iter()
        .map(|parts| Vec::from_iter(parts.into_iter().flatten().cloned()).join(", "));
    texts.find(|text| text.len() + 1 + SHORTEST_BAR <= width).unwrap_or_default()
}

fn states(Status { tasks, sites, .. }: &Status) -> String {
    let used: u32 = sites.iter().map(|site| site.slots.used).sum();
    let slots: u32 = sites.iter().map(|site| site.slots.total).sum();
    let mut parts = vec![counts(*tasks)];
    parts.push(format!("{used}/{slots} slots"));
    let waiting = sites.iter().filter(|site| site.slots.total == 0);
    parts.extend(
        waiting.filter_map(|site| {
            Some(format!("{}: {}", site.name, brief(site.waiting.as_ref()?, 80)))
        }),
    );
    parts.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_narrow_terminal_loses_the_rate_first_and_then_the_counts() {
        let pace = || ["12345/s", "11h22m left"].map(|part| Some(part.to_owned()));
        let at = |width| beside_the_bar(1_000_000, 10_000_000, pace(), width);
        assert_eq!(at(80), "1000000/10000000, 12345/s, 11h22m left");
        assert_eq!(at(40), "1000000/10000000, 11h22m left");
        assert_eq!(at(30), "10%, 11h22m left");
    }
}
