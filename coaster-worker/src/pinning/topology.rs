//! Where a node's CPUs and GPUs are, by sysfs.

use std::fs;
use std::path::{Path, PathBuf};

/// PCI vendors, each with the classes of its devices that compute. The others drive a console.
const GPU_KINDS: [(&str, &[&str]); 3] = [
    ("0x10de", &["0x0300", "0x0302"]),
    ("0x1002", &["0x0300", "0x0380", "0x1200"]),
    ("0x8086", &["0x0380"]),
];

/// The threads of one physical core.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Core {
    pub(super) numa_node: usize,
    pub(super) cpus: Vec<usize>,
}

/// Reads below a root that holds `sys` and `proc`. What it cannot read is one flat node.
pub(super) struct Topology<'a>(pub(super) &'a Path);

impl Topology<'_> {
    /// Those that have one of the `allowed` CPUs, with only those.
    pub(super) fn cores(&self, allowed: &[usize]) -> Vec<Core> {
        let system = self.0.join("sys/devices/system");
        let numbered = |folder: PathBuf| {
            let number = folder.file_name()?.to_str()?.strip_prefix("node")?.parse().ok()?;
            Some((number, cpu_list(&folder.join("cpulist"))))
        };
        let nodes: Vec<(usize, _)> = entries(&system.join("node")).filter_map(numbered).collect();
        let core_of = |&cpu: &usize| {
            let mut cpus =
                cpu_list(&system.join(format!("cpu/cpu{cpu}/topology/thread_siblings_list")));
            cpus.retain(|sibling| allowed.contains(sibling));
            let node = nodes.iter().find(|(_, cpus)| cpus.contains(&cpu));
            let cpus = if cpus.contains(&cpu) { cpus } else { vec![cpu] };
            Core { numa_node: node.map_or(0, |(number, _)| *number), cpus }
        };
        let mut cores: Vec<Core> = allowed.iter().map(core_of).collect();
        cores.sort();
        cores.dedup();
        cores
    }

    /// The NUMA node of each GPU. A name is its number in the order of the bus, or NVIDIA's UUID.
    pub(super) fn gpu_nodes(&self, names: &[String]) -> Vec<Option<usize>> {
        let mut gpus: Vec<PathBuf> =
            entries(&self.0.join("sys/bus/pci/devices")).filter(|it| is_gpu(it)).collect();
        gpus.sort();
        let has_uuid = |gpu: &Path, uuid: &str| {
            let folder = self.0.join("proc/driver/nvidia/gpus");
            text(&folder.join(gpu.file_name().unwrap_or_default()).join("information"))
                .contains(uuid)
        };
        let node_of = |name: &String| {
            let gpu = match name.parse::<usize>() {
                Ok(number) => gpus.get(number),
                Err(_) => gpus.iter().find(|gpu| has_uuid(gpu, name)),
            };
            // It is -1 where the firmware does not say.
            text(&gpu?.join("numa_node")).trim().parse().ok()
        };
        names.iter().map(node_of).collect()
    }
}

fn is_gpu(device: &Path) -> bool {
    let (vendor, class) = (text(&device.join("vendor")), text(&device.join("class")));
    GPU_KINDS.iter().any(|(maker, classes)| {
        vendor.trim() == *maker && classes.iter().any(|it| class.starts_with(it))
    })
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn text(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_default()
}

/// Written like `0-3,8`.
fn cpu_list(file: &Path) -> Vec<usize> {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    text(file).trim().split(',').filter_map(range).flatten().collect()
}
