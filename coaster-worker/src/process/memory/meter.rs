//! One task's memory over its life: its peak, its limit, and its place among the kernel's victims.

use std::time::Duration;

use coaster_protocol::{Assignment, Killer};
use rustix::process::Pid;
use tokio::time::Instant;

use super::time_to_fill;
use crate::process::family::Family;
use crate::process::tree;

/// A task's memory is first added up at this age, and then ever more rarely.
const FIRST_SAMPLE: Duration = Duration::from_millis(250);
const RAREST_SAMPLES: Duration = Duration::from_secs(10);

/// The same for one with a limit, whose samples also come sooner the nearer it is to that.
const FIRST_CHECK: Duration = Duration::from_millis(10);
const CHECKS_NEAR_THE_LIMIT: Duration = Duration::from_millis(100);
const RAREST_CHECKS: Duration = Duration::from_secs(1);

/// Thousandths of all memory that the kernel adds to a process's size when it chooses a victim. A
/// little puts tasks before the worker, and much puts a greedy task before a large one.
const WITHIN_SHARE: i32 = 20;
const BEYOND_SHARE: i32 = 900;

/// Less than this beyond a reservation is not worth a warning.
const TRIFLE: u64 = 64 << 20;

pub(in crate::process) struct Meter {
    began: Instant,
    pub(in crate::process) next_sample: Instant,
    limit: Option<u64>,
    reserved: u64,
    /// The most that was added for its processes.
    badness: i32,
}

impl Meter {
    pub(in crate::process) fn new(assignment: &Assignment, began: Instant) -> Meter {
        let first = assignment.world().and_then(|world| world.members.first());
        let ranks = first.map_or(1, |member| u64::from(member.ranks));
        let limit = assignment.memory_limit.map(|limit| limit.saturating_mul(ranks));
        let next_sample = began + if limit.is_some() { FIRST_CHECK } else { FIRST_SAMPLE };
        Meter { began, next_sample, limit, reserved: assignment.size.memory, badness: 0 }
    }

    /// Returns the limit, if the task is beyond it.
    pub(in crate::process) fn sample(&mut self, family: &Family) -> Option<Killer> {
        let now = Instant::now();
        let age = now - self.began;
        self.next_sample = now + (age / 4).clamp(FIRST_SAMPLE, RAREST_SAMPLES);
        if self.limit.is_none() && !*tree::HAS_LISTS {
            return None;
        }
        let members = family.members();
        let mut used = family.weigh(&members);
        self.rank_as_victim(&members, used > family.memory_share);
        let limit = self.limit?;
        if used > limit {
            used = tree::held_bytes(&members);
        }
        let pause = time_to_fill(limit.saturating_sub(used));
        let pause = pause.clamp(CHECKS_NEAR_THE_LIMIT, RAREST_CHECKS).min(age / 4);
        // Dividing shared pages is slow for a large task.
        self.next_sample = now + pause.max(FIRST_CHECK).max(now.elapsed() * 20).min(RAREST_SAMPLES);
        (used > limit).then(|| {
            family.max_rss.update(|peak| peak.max(used));
            Killer::Limit(limit)
        })
    }

    /// It is added to what they have from the worker, and later descendants inherit it.
    fn rank_as_victim(&mut self, members: &[Pid], is_greedy: bool) {
        let badness = if is_greedy { BEYOND_SHARE } else { WITHIN_SHARE };
        if badness <= self.badness {
            return;
        }
        self.badness = badness;
        for pid in members {
            let file = format!("/proc/{pid}/oom_score_adj");
            let old = std::fs::read_to_string(&file).ok().and_then(|it| it.trim().parse().ok());
            if let Some(old) = old.filter(|&old: &i32| old < 1000) {
                let _ = std::fs::write(file, (old + badness).min(1000).to_string());
            }
        }
    }

    /// For a task that memory did not end.
    pub(in crate::process) fn warning(&self, peak: u64) -> Option<String> {
        let mebibytes = |bytes: u64| bytes.div_ceil(1 << 20);
        let is_far_beyond =
            |amount: u64| amount > 0 && peak.saturating_sub(amount) > amount.max(TRIFLE);
        if let Some(limit) = self.limit.filter(|&limit| peak > limit.max(TRIFLE)) {
            return Some(format!(
                "it reached {}M, beyond its memory_limit of {}M, briefly or in pages that do not count",
                mebibytes(peak),
                mebibytes(limit)
            ));
        }
        is_far_beyond(self.reserved).then(|| {
            format!(
                "it used {}M of memory, far more than the {}M that it reserved; raise `memory`",
                mebibytes(peak),
                mebibytes(self.reserved)
            )
        })
    }
}
