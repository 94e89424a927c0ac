//! Keeps one greedy task from taking the others with it.
//!
//! It acts only where something else would kill anyway, and less wisely: a cgroup's limit, or a
//! Slurm that ends a step beyond its memory. A grant that nobody enforces stops no task.

use std::cell::RefCell;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::time::Duration;

use coaster_protocol::{Killer, Size};
use rustix::process::{Pid, Signal};
use tokio::time::{Instant, sleep};

use super::cgroup::{self, Cgroups};
use super::kills::Kills;
use super::time_to_fill;
use crate::process::family::{Families, Family};
use crate::process::tree;

const RAREST_LOOKS: Duration = Duration::from_secs(1);
const LOOKS_WHILE_GROWING: Duration = Duration::from_millis(5);
const LOOKS_WHILE_STEADY: Duration = Duration::from_millis(50);

/// How long a victim may take to give its memory back, before another is chosen.
const RELEASE: Duration = Duration::from_secs(5);

pub(crate) struct Guard {
    ceiling: Option<Ceiling>,
    kills: Option<(PathBuf, RefCell<Kills>)>,
}

/// The memory of some processes together.
type Measure = fn(&[Pid]) -> u64;

enum Ceiling {
    Cgroup(cgroup::Limit),
    /// Slurm adds up the step's processes from time to time.
    Polled {
        bytes: u64,
        measure: Measure,
    },
}

impl Guard {
    /// `granted` is what the scheduler gave this node.
    pub(crate) fn new(granted: Option<u64>) -> Guard {
        let cgroups = Cgroups::read(Path::new("/"));
        let slurm = || std::fs::read_to_string(std::env::var_os("SLURM_CONF")?).ok();
        let polled = granted.and_then(|bytes| Ceiling::of_slurm(&slurm()?, bytes));
        let ceilings = cgroups.limit().map(Ceiling::Cgroup).into_iter().chain(polled);
        let kills = cgroups.kill_counter().and_then(|counter| {
            let kills = Kills::new(cgroup::kills(&counter)?);
            Some((counter, RefCell::new(kills)))
        });
        Guard { ceiling: ceilings.min_by_key(Ceiling::bytes), kills }
    }

    /// What a task reserved, or else its cores' part.
    pub(in crate::process) fn share(&self, size: Size, capacity: Size) -> u64 {
        let all = capacity.memory.min(self.ceiling.as_ref().map_or(u64::MAX, Ceiling::bytes));
        match size.memory {
            0 => (all / u64::from(capacity.cores.max(1))).saturating_mul(size.cores.into()),
            reserved => reserved,
        }
    }

    /// For a task that started then, and has died of KILL.
    pub(in crate::process) fn blames_the_kernel(&self, started: Instant) -> bool {
        self.count_kills();
        self.kills.as_ref().is_some_and(|(_, kills)| kills.borrow_mut().claim(started))
    }

    fn count_kills(&self) {
        if let Some((counter, kills)) = &self.kills
            && let Some(count) = cgroup::kills(counter)
        {
            kills.borrow_mut().note(count, Instant::now());
        }
    }

    pub(crate) async fn watch(&self, families: &RefCell<Families>) -> Infallible {
        let mut before = (0, Instant::now());
        let mut dying: Option<(Weak<Family>, Instant)> = None;
        loop {
            let now = Instant::now();
            self.count_kills();
            dying.take_if(|(victim, since)| {
                now - *since > RELEASE || victim.upgrade().is_none_or(|it| it.is_over())
            });
            let mut pause = RAREST_LOOKS;
            if let Some(ceiling) = &self.ceiling {
                let (limit, used) = (ceiling.bytes(), ceiling.used());
                let growth = used.saturating_sub(before.0) as f64 / (now - before.1).as_secs_f64();
                before = (used, now);
                // Slurm looks so rarely that there is time to wait for the limit itself.
                let pace = if let Ceiling::Cgroup(_) = ceiling { growth } else { 0.0 };
                if dying.is_none() && is_about_to_overflow(used, pace, limit) {
                    let victim = stop_greediest(&families.borrow().running(), used, ceiling);
                    dying = victim.map(|victim| (victim, now));
                }
                let least = if growth > 0.0 { LOOKS_WHILE_GROWING } else { LOOKS_WHILE_STEADY };
                pause = time_to_fill(limit.saturating_sub(used)).clamp(least, RAREST_LOOKS);
            }
            // Looking takes at most a tenth of the thread.
            sleep(pause.max(now.elapsed() * 10).min(RAREST_LOOKS)).await;
        }
    }
}

impl Ceiling {
    fn of_slurm(configuration: &str, bytes: u64) -> Option<Ceiling> {
        let configuration = configuration.to_lowercase();
        let lines = configuration.lines().filter_map(|line| line.split('#').next());
        let words: Vec<&str> = lines
            .filter_map(|line| line.trim().strip_prefix("jobacctgatherparams"))
            .flat_map(|line| line.split(['=', ',', ' ', '"']))
            .collect();
        let measure: Measure = match (words.contains(&"usepss"), words.contains(&"noshared")) {
            (true, _) => tree::held_bytes,
            (_, true) => tree::resident_bytes,
            _ => |processes| processes.chunks(1).map(tree::resident_bytes).sum(),
        };
        words.contains(&"overmemorykill").then_some(Ceiling::Polled { bytes, measure })
    }

    fn bytes(&self) -> u64 {
        match self {
            Ceiling::Cgroup(limit) => limit.bytes,
            Ceiling::Polled { bytes, .. } => *bytes,
        }
    }

    fn used(&self) -> u64 {
        match self {
            Ceiling::Cgroup(limit) => limit.used().unwrap_or(0),
            Ceiling::Polled { measure, .. } => {
                measure(&tree::below(vec![rustix::process::getpid()]))
            }
        }
    }

    fn measure(&self) -> Measure {
        if let Ceiling::Polled { measure, .. } = self { *measure } else { tree::held_bytes }
    }
}

/// Tasks that stay just below the limit are left alone. `growth` is in bytes a second.
fn is_about_to_overflow(used: u64, growth: f64, limit: u64) -> bool {
    let before_we_act = (growth * 4.0 * LOOKS_WHILE_GROWING.as_secs_f64()) as u64;
    used.saturating_add(before_we_act.min(limit / 20)) > limit
}

fn stop_greediest(tasks: &[Rc<Family>], used: u64, ceiling: &Ceiling) -> Option<Weak<Family>> {
    let (limit, measure) = (ceiling.bytes(), ceiling.measure());
    // A task that is alone endangers nobody, and may yet fit.
    if tasks.len() == 1 && used <= limit {
        return None;
    }
    let uses = tasks.iter().map(|task| (measure(&task.members()), task.memory_share));
    let victim = &tasks[greediest(uses)?];
    victim.out_of_memory.set(Some(Killer::Worker { granted: limit }));
    // There is no time for TERM.
    victim.signal(Signal::KILL);
    victim.changed.notify_one();
    Some(Rc::downgrade(victim))
}

/// Of tasks with these uses and shares, the one that is furthest beyond its share, if any is.
fn greediest(tasks: impl Iterator<Item = (u64, u64)>) -> Option<usize> {
    let excesses = tasks.map(|(used, share)| used.saturating_sub(share)).enumerate();
    Some(excesses.filter(|&(_, excess)| excess > 0).max_by_key(|&(_, excess)| excess)?.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn only_growth_that_will_reach_the_limit_is_stopped() {
        let fast = 2e9;
        assert!(!is_about_to_overflow(GIB - 1000, 0.0, GIB));
        assert!(!is_about_to_overflow(GIB / 10 * 9, 1e12, GIB));
        assert!(is_about_to_overflow(GIB - (20 << 20), fast, GIB));
        assert!(is_about_to_overflow(GIB + 1, 0.0, GIB));
    }

    #[test]
    fn the_victim_is_the_furthest_beyond_its_share_and_not_the_largest() {
        assert_eq!(greediest([(60, 64), (12, 2), (3, 1)].into_iter()), Some(1));
        assert_eq!(greediest([(60, 64), (2, 2)].into_iter()), None);
    }

    #[test]
    fn slurm_kills_only_where_it_is_told_to() {
        let kills = |configuration| Ceiling::of_slurm(configuration, GIB).is_some();
        assert!(kills("A=1\nJobAcctGatherParams=UsePss,OverMemoryKill # since May\n"));
        assert!(!kills("#JobAcctGatherParams=OverMemoryKill\n"));
        assert!(!kills("JobAcctGatherParams=NoOverMemoryKill\n"));
    }
}
