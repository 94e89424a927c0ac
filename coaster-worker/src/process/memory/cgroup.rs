//! What the kernel says of the memory cgroups that the worker is in, of either version.

use std::fs;
use std::path::{Path, PathBuf};

pub(super) struct Cgroups {
    /// Where `proc` and `sys` are.
    root: PathBuf,
    /// From the worker's own up to the topmost that it can see.
    folders: Vec<PathBuf>,
}

/// A cgroup whose processes are killed when they need more than `bytes`.
#[derive(Debug, PartialEq)]
pub(super) struct Limit {
    pub(super) bytes: u64,
    statistics: PathBuf,
}

impl Cgroups {
    pub(super) fn read(root: &Path) -> Cgroups {
        let list = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        let path_of = |controller: &str| {
            list.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
                controllers.split(',').any(|name| name == controller).then_some(path)
            })
        };
        let (mount, path) = match path_of("memory") {
            Some(path) => (root.join("sys/fs/cgroup/memory"), path),
            None => (root.join("sys/fs/cgroup"), path_of("").unwrap_or_default()),
        };
        // A container is shown its own cgroup at the top, whatever its path.
        let folders = Path::new(path).ancestors().map(|path| mount.join(path));
        Cgroups { root: root.to_owned(), folders: folders.filter(|it| it.is_dir()).collect() }
    }

    /// The lowest. One beyond which processes are only swapped out is none.
    pub(super) fn limit(&self) -> Option<Limit> {
        let machine = |name| field(&self.root.join("proc/meminfo"), &[name]).map(|kb| kb << 10);
        let lowest = |names: &[&str]| {
            let files = self.folders.iter().flat_map(|it| names.iter().map(|name| it.join(name)));
            let number = |file: &Path| fs::read_to_string(file).ok()?.trim().parse::<u64>().ok();
            files.filter_map(|file| Some((number(&file)?, file))).min()
        };
        let (bytes, file) = lowest(&["memory.max", "memory.limit_in_bytes"])?;
        let may_swap = machine("SwapTotal:").is_some_and(|swap| swap > 0)
            && lowest(&["memory.swap.max"]).is_none_or(|(swap, _)| swap > 0)
            && lowest(&["memory.memsw.limit_in_bytes"]).is_none_or(|(both, _)| both > bytes);
        let is_real = !may_swap && machine("MemTotal:").is_some_and(|all| bytes < all);
        is_real.then(|| Limit { bytes, statistics: file.with_file_name("memory.stat") })
    }

    /// The file that counts the kernel's kills among the fewest other processes.
    pub(super) fn kill_counter(&self) -> Option<PathBuf> {
        let names = ["memory.events", "memory.oom_control"];
        let own = self.folders.iter().flat_map(|folder| names.map(|name| folder.join(name)));
        own.chain([self.root.join("proc/vmstat")]).find(|file| kills(file).is_some())
    }
}

impl Limit {
    /// What the kernel cannot take back, as it can the cache of files.
    pub(super) fn used(&self) -> Option<u64> {
        let second = ["anon", "shmem", "pagetables", "kernel_stack", "slab_unreclaimable"];
        field(&self.statistics, &["total_rss", "total_shmem"])
            .or_else(|| field(&self.statistics, &second))
    }
}

pub(super) fn kills(counter: &Path) -> Option<u64> {
    field(counter, &["oom_kill"])
}

/// The sum of the numbers that follow these names, if any is there.
fn field(file: &Path, names: &[&str]) -> Option<u64> {
    crate::process::tree::sum_of(&fs::read_to_string(file).ok()?, names)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::made_up::tree;

    const MACHINE: (&str, &str) = ("proc/meminfo", "MemTotal: 1000 kB\nSwapTotal: 0 kB\n");
    const SWAPPING: (&str, &str) = ("proc/meminfo", "MemTotal: 1000 kB\nSwapTotal: 50 kB\n");
    const STEP: [(&str, &str); 6] = [
        ("proc/self/cgroup", "0::/job/step/task\n"),
        ("sys/fs/cgroup/job/memory.max", "5000\n"),
        ("sys/fs/cgroup/job/memory.stat", "anon 700\nfile 4000\nshmem 30\npagetables 2\n"),
        ("sys/fs/cgroup/job/step/memory.max", "max\n"),
        ("sys/fs/cgroup/job/step/memory.events", "oom 9\noom_kill 2\noom_group_kill 0\n"),
        ("sys/fs/cgroup/job/step/task/cgroup.procs", ""),
    ];

    fn limit_of(files: &[(&str, &str)]) -> Option<(u64, u64)> {
        let root = tree(files);
        let limit = Cgroups::read(root.path()).limit()?;
        Some((limit.bytes, limit.used()?))
    }

    #[test]
    fn the_limit_may_be_on_any_cgroup_above_the_workers() {
        assert_eq!(limit_of(&[&STEP[..], &[MACHINE]].concat()), Some((5000, 732)));
    }

    #[test]
    fn a_limit_that_only_leads_to_swapping_is_none() {
        assert_eq!(limit_of(&[&STEP[..], &[SWAPPING]].concat()), None);
        let no_swap = ("sys/fs/cgroup/job/memory.swap.max", "0\n");
        assert_eq!(limit_of(&[&STEP[..], &[SWAPPING, no_swap]].concat()), Some((5000, 732)));
    }

    #[test]
    fn a_container_of_the_first_version_has_its_own_cgroup_at_the_top() {
        let container = |limit| {
            limit_of(&[
                MACHINE,
                ("proc/self/cgroup", "5:cpu,cpuacct:/a\n4:memory:/docker/abc\n0::/\n"),
                ("sys/fs/cgroup/memory/memory.limit_in_bytes", limit),
                ("sys/fs/cgroup/memory/memory.stat", "shmem 1\ntotal_rss 40\ntotal_shmem 2\n"),
            ])
        };
        assert_eq!(container("4096\n"), Some((4096, 42)));
        assert_eq!(container("9223372036854771712\n"), None);
    }

    #[test]
    fn kills_are_counted_by_the_nearest_cgroup_or_else_by_the_machine() {
        let count = |files: &[(&str, &str)]| {
            let root = tree(files);
            kills(&Cgroups::read(root.path()).kill_counter()?)
        };
        let machine = ("proc/vmstat", "pgfault 1\noom_kill 77\n");
        assert_eq!(count(&[&STEP[..], &[machine]].concat()), Some(2));
        assert_eq!(count(&[machine]), Some(77));
        assert_eq!(count(&[("proc/vmstat", "pgfault 1\n")]), None);
    }
}
