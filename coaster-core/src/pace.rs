//! How fast a run goes, and how long it has left.

use std::collections::VecDeque;
use std::time::Instant;

use coaster_engine::Status;

use crate::phrases::roughly;

/// Recent counts of finished tasks.
#[derive(Default)]
pub(crate) struct Pace(VecDeque<(Instant, u64)>);

impl Pace {
    /// The rate and the time left, in words, as far as each is known. Declared times go before
    /// the rate, which says little where tasks differ.
    pub(crate) fn update(&mut self, status: &Status) -> [Option<String>; 2] {
        let rate = self.rate(status);
        let unfinished = (status.tasks.total() - status.tasks.finished()) as f64;
        let by_rate = rate.filter(|_| unfinished > 0.0).map(|rate| unfinished / rate);
        let left = status.time_left.map(|time| time.as_secs_f64()).or(by_rate);
        let rate = rate.map(|rate| match rate {
            10.0.. => format!("{rate:.0}/s"),
            0.1.. => format!("{rate:.1}/s"),
            _ => format!("{:.0}/h", rate * 3600.0),
        });
        [rate, left.map(|left| format!("{} left", roughly(left.ceil())))]
    }

    fn rate(&mut self, Status { tasks, .. }: &Status) -> Option<f64> {
        let (now, finished) = (Instant::now(), tasks.finished());
        // The wait in the queue says nothing of the rate.
        if finished + tasks.running == 0 {
            return None;
        }
        if self
            .0
            .back()
            .is_none_or(|&(time, count)| count < finished && (now - time).as_secs() >= 1)
        {
            self.0.push_back((now, finished));
        }
        if self.0.len() > 60 {
            self.0.pop_front();
        }
        let &(since, before) = self.0.front().filter(|&&(_, before)| before < finished)?;
        Some((finished - before) as f64 / (now - since).as_secs_f64().max(0.1))
    }
}
