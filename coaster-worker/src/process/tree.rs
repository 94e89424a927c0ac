//! What `/proc` says of a process and of those below it.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use bstr::ByteSlice;
use rustix::process::Pid;

/// Without these lists, which a kernel may be built without, all processes must be read.
pub(super) static HAS_LISTS: LazyLock<bool> = LazyLock::new(|| own_list().exists());

/// Lists the children of this process's first thread.
fn own_list() -> std::path::PathBuf {
    format!("/proc/self/task/{}/children", std::process::id()).into()
}

/// Absent where the lists of all threads must be read: before Linux 3.19, an orphan goes to the
/// thread that started its ancestor, and not to the first.
pub(super) fn list_of_orphans() -> Option<fs::File> {
    let is_old = matches!(rustix::system::uname().release().to_bytes(), [b'2' | b'3', b'.', ..]);
    fs::File::open(own_list()).ok().filter(|_| !is_old)
}

pub(super) fn pids(list: &[u8]) -> impl Iterator<Item = Pid> {
    list.split_str(" ").filter_map(|word| Pid::from_raw(word.to_str().ok()?.parse().ok()?))
}

pub(super) fn children(parent: Pid) -> Vec<Pid> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    if *HAS_LISTS {
        let threads = entries(format!("/proc/{parent}/task").as_ref());
        let lists = threads.filter_map(|thread| fs::read(thread.path().join("children")).ok());
        return pids(&lists.collect::<Vec<_>>().concat()).collect();
    }
    let parent_line = format!("\nPPid:\t{parent}\n");
    let children = entries("/proc".as_ref()).filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        fs::read(entry.path().join("status")).ok()?.contains_str(&parent_line).then_some(pid)
    });
    children.collect()
}

/// These processes, and all their descendants.
pub(super) fn below(mut processes: Vec<Pid>) -> Vec<Pid> {
    let mut next = 0;
    while let Some(&parent) = processes.get(next) {
        processes.extend(children(parent));
        next += 1;
    }
    processes
}

pub fn descendants(parent: Pid) -> Vec<Pid> {
    below(children(parent))
}

pub(super) fn name(pid: Pid) -> Option<String> {
    Some(fs::read(format!("/proc/{pid}/comm")).ok()?.trim_ascii().to_str_lossy().into_owned())
}

/// Of these processes, and of the children that they have collected.
pub(super) fn cpu_time(processes: &[Pid]) -> Duration {
    let ticks = |pid: &Pid| {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let fields = stat.rsplit_once_str(") ")?.1.to_str().ok()?.split(' ');
        Some(fields.skip(11).take(4).flat_map(str::parse::<u64>).sum::<u64>())
    };
    let ticks: u64 = processes.iter().filter_map(ticks).sum();
    Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
}

/// The bytes that these processes hold together. What they can share, such as code, counts once.
pub(super) fn resident_bytes(processes: &[Pid]) -> u64 {
    let (mut private, mut shared) = (0, 0);
    for pid in processes {
        let pages = fs::read_to_string(format!("/proc/{pid}/statm")).unwrap_or_default();
        let mut pages = pages.split(' ').skip(1).map(|count| count.parse::<u64>().unwrap_or(0));
        let (resident, shareable) = (pages.next().unwrap_or(0), pages.next().unwrap_or(0));
        private += resident.saturating_sub(shareable);
        shared = shared.max(shareable);
    }
    (private + shared) * rustix::param::page_size() as u64
}

/// The same, slowly and exactly. Pages that a fork shares are divided, and files' pages, which the
/// kernel can take back, are left out where it tells them apart.
pub(super) fn held_bytes(processes: &[Pid]) -> u64 {
    let of = |&pid: &Pid| {
        let read = |name| fs::read(format!("/proc/{pid}/{name}"));
        let maps = read("smaps_rollup").or_else(|_| read("smaps")).unwrap_or_default();
        let maps = maps.to_str_lossy();
        let kibibytes = sum_of(&maps, &["Pss_Anon:", "Pss_Shmem:"]).or(sum_of(&maps, &["Pss:"]));
        kibibytes.map_or_else(|| resident_bytes(&[pid]), |kibibytes| kibibytes << 10)
    };
    processes.iter().map(of).sum()
}

/// Adds up the numbers on the lines that begin with one of these words, if there is such a line.
pub(super) fn sum_of(text: &str, names: &[&str]) -> Option<u64> {
    let number = |line: &str| {
        let mut words = line.split_whitespace();
        words.next().filter(|name| names.contains(name)).and(words.next()?.parse::<u64>().ok())
    };
    text.lines().filter_map(number).reduce(u64::saturating_add)
}
