//! What the cores that the suite ran took of this host, of its files and of the scheduler.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

/// How the core logs a scheduler's command, after the time.
pub(super) const CALL: &str = "asking the scheduler command=\"";

#[derive(Default)]
pub(crate) struct Footprint {
    /// The time and the program of each call.
    calls: Vec<(f64, String)>,
    /// By process id.
    cores: BTreeMap<u32, Usage>,
    pub(crate) listeners: BTreeSet<SocketAddr>,
    /// The most in one run's directory.
    pub(crate) files: u64,
    pub(crate) file_bytes: u64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) cpu_seconds: f64,
    pub(crate) peak_memory: u64,
    pub(crate) written: u64,
}

impl Footprint {
    pub(super) fn note_calls(&mut self, log: &str) {
        self.calls.extend(log.lines().filter_map(|line| {
            let mut words = line.split_once(CALL)?.1.split([' ', '"']);
            let program = words.find(|&word| word != "env" && !word.contains('='))?;
            let time: jiff::Timestamp = line.split(' ').next()?.parse().ok()?;
            (program != "id").then(|| (time.as_duration().as_secs_f64(), program.to_owned()))
        }));
    }

    /// Reads the kernel's books on a live core.
    pub(super) fn sample(&mut self, pid: u32) {
        let read =
            |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let number = |file: &str, name: &str| {
            let text = read(file);
            text.split_once(name).and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok())
        };
        let stat = read("stat");
        // Its own user and system time, and that of the commands that it ran.
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let ticks: f64 =
            fields.skip(11).take(4).filter_map(|ticks| ticks.parse::<f64>().ok()).sum();
        let usage = self.cores.entry(pid).or_default();
        usage.cpu_seconds =
            usage.cpu_seconds.max(ticks / rustix::param::clock_ticks_per_second() as f64);
        usage.peak_memory = usage.peak_memory.max(number("status", "VmHWM:").unwrap_or(0) << 10);
        usage.written = usage.written.max(number("io", "\nwrite_bytes:").unwrap_or(0));
    }

    pub(super) fn note_listeners(&mut self, pid: u32) {
        let files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        let own = BTreeSet::from_iter(files.filter_map(|file| fs::read_link(file.path()).ok()));
        for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
            for row in fs::read_to_string(table).unwrap_or_default().lines() {
                if let [_, local, _, "0A", _, _, _, _, _, inode, ..] =
                    row.split_whitespace().collect::<Vec<_>>()[..]
                    && own.contains(Path::new(&format!("socket:[{inode}]")))
                {
                    self.listeners.extend(socket_address(local));
                }
            }
        }
    }

    pub(super) fn note_files(&mut self, run: &Path) {
        let entries = walkdir::WalkDir::new(run).into_iter().flatten();
        let files = entries.filter_map(|entry| entry.metadata().ok()).filter(|it| it.is_file());
        let sizes: Vec<u64> = files.map(|file| file.len()).collect();
        self.files = self.files.max(sizes.len() as u64);
        self.file_bytes = self.file_bytes.max(sizes.iter().sum());
    }

    pub(crate) fn calls_by_program(&self) -> BTreeMap<String, u32> {
        let mut counts = BTreeMap::new();
        for (_, program) in &self.calls {
            *counts.entry(program.clone()).or_default() += 1;
        }
        counts
    }

    pub(crate) fn calls_in_the_busiest_minute(&self) -> u32 {
        let times = || self.calls.iter().map(|call| call.0);
        let from = |start: f64| times().filter(|time| (start..start + 60.0).contains(time)).count();
        times().map(from).max().unwrap_or(0) as u32
    }

    /// They ran one after the other, so the memory is the largest one's.
    pub(crate) fn usage(&self) -> Usage {
        self.cores.values().fold(Usage::default(), |all, one| Usage {
            cpu_seconds: all.cpu_seconds + one.cpu_seconds,
            peak_memory: all.peak_memory.max(one.peak_memory),
            written: all.written + one.written,
        })
    }
}

/// As `/proc/net/tcp` prints it: words of 32 bits in the machine's byte order, and a port.
pub(crate) fn socket_address(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(address.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..address.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let address = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(short) => IpAddr::from(short),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
}
