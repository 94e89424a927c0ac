//! A task is all of its descendants: for waiting, for ending it, and for its usage figures.
//!
//! The worker is a subreaper, so a process whose parent has ended becomes its child. It tells whose
//! that is by a *mark*: the limit on file locks, which Linux ignores, and which a process inherits
//! whatever it does to its group, its session or its environment.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::{Exit, Killer, TaskId};
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use tokio::net::unix::pipe::Receiver;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::sys::{self, Birth};
use super::tree;

pub(crate) struct Family {
    /// Of the task's first process, which leads its process group.
    pub(crate) birth: Arc<Birth>,
    /// An interpreter's changes with each call.
    pub(crate) task: Cell<TaskId>,
    pub(crate) last_output: Cell<Option<Instant>>,
    pub(crate) was_signalled: Cell<bool>,
    /// Its processes that are the worker's children. All others lie below these.
    heads: RefCell<Vec<Pid>>,
    pub(crate) exit: Cell<Option<Exit>>,
    pub(crate) cpu: Cell<Duration>,
    pub(crate) max_rss: Cell<u64>,
    /// The memory that it can use without being greedy.
    pub(crate) memory_share: u64,
    /// Set by whatever ends it for its memory.
    pub(crate) out_of_memory: Cell<Option<Killer>>,
    /// One of the heads has ended, or `out_of_memory` was set.
    pub(crate) changed: Notify,
}

impl Family {
    pub(crate) fn is_over(&self) -> bool {
        self.heads.borrow().is_empty()
    }

    pub(crate) fn members(&self) -> Vec<Pid> {
        tree::below(self.heads.borrow().clone())
    }

    pub(crate) fn signal(&self, signal: Signal) {
        let Some(root) = self.birth.pid() else { return };
        self.was_signalled.set(true);
        let members = self.members();
        self.weigh(&members);
        // The group's id is ours only while it has a member. One call misses none that is new.
        let (inside, outside): (Vec<Pid>, Vec<Pid>) =
            members.iter().partition(|&&pid| process::getpgid(Some(pid)) == Ok(root));
        if !inside.is_empty() {
            let _ = process::kill_process_group(root, signal);
        }
        for pid in outside {
            let _ = process::kill_process(pid, signal);
        }
    }

    /// Returns what they hold now. The kernel keeps each process's own peak, and not what several
    /// held at once.
    pub(crate) fn weigh(&self, members: &[Pid]) -> u64 {
        let bytes = tree::resident_bytes(members);
        self.max_rss.update(|peak| peak.max(bytes));
        bytes
    }
}

/// Tells when children of the worker have ended.
pub(crate) struct Ends(Receiver);

impl Ends {
    /// Before any thread is started.
    pub(crate) fn new() -> io::Result<Ends> {
        Receiver::from_owned_fd_unchecked(sys::child_signals()?).map(Ends)
    }

    pub(crate) async fn next(&self) {
        let _ = self.0.readable().await;
        // However many have ended, one signal is pending. So after one read the file would block.
        let read = || rustix::io::read(&self.0, &mut [0; 128]).and(Err::<(), _>(Errno::AGAIN));
        let _ = self.0.try_io(|| Ok(read()?));
    }
}

/// The worker's children, and whose they are.
pub(crate) struct Families {
    by_child: FxHashMap<Pid, Weak<Family>>,
    by_mark: FxHashMap<u64, Weak<Family>>,
    /// Those whose first process is yet to be seen.
    unborn: Vec<Weak<Family>>,
    limit: Rlimit,
    mark: u64,
    /// Kept open, since it is read whenever a task ends.
    orphans: Option<File>,
}

impl Families {
    pub(crate) fn new() -> io::Result<Families> {
        process::set_child_subreaper(Some(process::getpid()))?;
        Ok(Families {
            by_child: FxHashMap::default(),
            by_mark: FxHashMap::default(),
            unborn: Vec::new(),
            limit: process::getrlimit(Resource::Locks),
            mark: 0,
            orphans: tree::list_of_orphans(),
        })
    }

    /// Also returns the limit that its first process must take on, as its mark.
    pub(crate) fn found(&mut self, task: TaskId, memory_share: u64) -> (Rc<Family>, Rlimit) {
        let highest = self.limit.maximum.unwrap_or(u64::MAX).min(i64::MAX as u64);
        // A task may be another worker, whose marks should not be ours.
        self.mark =
            self.mark.checked_sub(1).unwrap_or_else(|| fastrand::u64(highest / 2..=highest));
        let family = Rc::new(Family {
            birth: Arc::default(),
            task: Cell::new(task),
            last_output: Cell::default(),
            was_signalled: Cell::default(),
            heads: RefCell::default(),
            exit: Cell::default(),
            cpu: Cell::default(),
            max_rss: Cell::default(),
            memory_share,
            out_of_memory: Cell::default(),
            changed: Notify::new(),
        });
        if self.by_mark.len() > 2 * (self.by_child.len() + self.unborn.len()) + 64 {
            self.by_mark.retain(|_, family| family.strong_count() > 0);
        }
        self.by_mark.insert(self.mark, Rc::downgrade(&family));
        self.unborn.push(Rc::downgrade(&family));
        (family, Rlimit { current: Some(self.mark), ..self.limit })
    }

    /// Takes in the first processes that other threads have started.
    pub(crate) fn note_births(&mut self) {
        self.unborn.retain(|weak| {
            let Some(family) = weak.upgrade() else { return false };
            let Some(root) = family.birth.pid() else { return true };
            family.heads.borrow_mut().push(root);
            self.by_child.insert(root, weak.clone());
            false
        });
    }

    pub(crate) fn running(&self) -> Vec<Rc<Family>> {
        self.by_mark.values().filter_map(Weak::upgrade).filter(|it| !it.is_over()).collect()
    }

    /// Collects the children that have ended, and takes in the orphans that they left.
    pub(crate) fn reap(&mut self) {
        let mut has_reaped = false;
        while let Some(pid) = sys::next_ended() {
            has_reaped = true;
            // Its mark goes with it.
            self.adopt(pid);
            let (family, reaped) = (self.by_child.remove(&pid), sys::reap(Some(pid)));
            let (Some(family), Some((_, reaped))) = (family.and_then(|f| f.upgrade()), reaped)
            else {
                continue;
            };
            family.heads.borrow_mut().retain(|&head| head != pid);
            let is_root = Some(pid) == family.birth.pid();
            family.exit.update(|exit| exit.or(is_root.then_some(reaped.exit)));
            family.cpu.update(|cpu| cpu + reaped.cpu);
            family.max_rss.update(|peak| peak.max(reaped.max_rss));
            family.changed.notify_one();
        }
        if has_reaped {
            self.adopt_orphans();
        }
    }

    /// Nothing announces an orphan whose parent was not our own child.
    pub(crate) fn adopt_orphans(&mut self) {
        let mut bytes = Vec::new();
        // It is mostly empty. `take` spares the calls that ask for the file's size.
        let mut read = |mut list: &File| match list.read_at(&mut [0], 0)? {
            0 => Ok(0),
            _ => list.rewind().and(list.take(u64::MAX).read_to_end(&mut bytes)),
        };
        match self.orphans.as_ref().map(&mut read) {
            Some(Ok(_)) => tree::pids(&bytes).for_each(|pid| self.adopt(pid)),
            _ => tree::children(process::getpid()).into_iter().for_each(|pid| self.adopt(pid)),
        }
    }

    fn adopt(&mut self, pid: Pid) {
        // A child shows in a list a moment before its pid is known, and may have passed for a stranger.
        if self.by_child.get(&pid).is_none_or(|family| family.strong_count() == 0) {
            self.note_births();
        }
        if self.by_child.contains_key(&pid) {
            return;
        }
        let by_group = || {
            let group = process::getpgid(Some(pid)).ok()?;
            let mut all = self.by_mark.values().filter_map(Weak::upgrade);
            all.find(|family| family.birth.pid() == Some(group))
        };
        let marked = mark_of(pid).and_then(|mark| self.by_mark.get(&mark)?.upgrade());
        let family = marked.or_else(by_group);
        if let Some(family) = &family {
            family.heads.borrow_mut().push(pid);
        }
        self.by_child.insert(pid, family.as_ref().map_or(Weak::new(), Rc::downgrade));
    }
}

fn mark_of(pid: Pid) -> Option<u64> {
    let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
    limits.split_once("Max file locks")?.1.split_whitespace().next()?.parse().ok()
}
