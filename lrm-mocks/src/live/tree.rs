//! A snapshot of who is whose child, from `/proc`.

use std::collections::BTreeMap;
use std::fs;

use rustix::process::Pid;

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub(super) pid: Pid,
    pub(super) group: Option<Pid>,
    pub(super) session: Option<Pid>,
}

impl Member {
    /// The `LRM_MOCK_JOB` that it was started with.
    pub(super) fn mark(&self) -> Option<String> {
        let env = fs::read(format!("/proc/{}/environ", self.pid.as_raw_pid())).ok()?;
        let mark = env.split(|&byte| byte == 0).find_map(|var| var.strip_prefix(b"LRM_MOCK_JOB="));
        String::from_utf8(mark?.into()).ok()
    }
}

pub(super) struct Tree(BTreeMap<i32, Vec<Member>>);

impl Tree {
    pub(super) fn read() -> Self {
        let mut children = BTreeMap::<_, Vec<_>>::new();
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        for (parent, member) in pids.filter_map(stat) {
            children.entry(parent).or_default().push(member);
        }
        Self(children)
    }

    pub(super) fn children(&self, parent: Pid) -> &[Member] {
        self.0.get(&parent.as_raw_pid()).map_or(&[], Vec::as_slice)
    }

    /// These processes, then their descendants.
    pub(super) fn below(&self, mut members: Vec<Member>) -> Vec<Member> {
        let mut next = 0;
        while let Some(member) = members.get(next) {
            members.extend(self.children(member.pid));
            next += 1;
        }
        members
    }
}

fn stat(pid: i32) -> Option<(i32, Member)> {
    let text = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let mut fields = text.rsplit_once(')')?.1.split_whitespace().skip(1);
    let mut next = || fields.next()?.parse::<i32>().ok().filter(|&id| id >= 0);
    let (parent, group, session) = (next()?, Pid::from_raw(next()?), Pid::from_raw(next()?));
    Some((parent, Member { pid: Pid::from_raw(pid)?, group, session }))
}
