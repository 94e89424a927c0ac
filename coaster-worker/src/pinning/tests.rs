use tempfile::TempDir;

use super::*;
use crate::made_up::tree;

/// Two NUMA nodes of four cores, whose second threads are 8 to 15. The first GPU is on the second
/// node, and behind a console's device and a sound card on the bus.
fn machine() -> TempDir {
    let mut files = vec![
        ("sys/devices/system/node/node0/cpulist".to_owned(), "0-3,8-11\n".to_owned()),
        ("sys/devices/system/node/node1/cpulist".to_owned(), "4-7,12-15\n".to_owned()),
        ("sys/devices/system/node/online".to_owned(), "0-1\n".to_owned()),
        ("proc/driver/nvidia/gpus/0000:af:00.0/information".into(), "GPU UUID: \t GPU-b2\n".into()),
    ];
    files.extend((0..16).map(|cpu| {
        let path = format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        (path, format!("{},{}\n", cpu % 8, cpu % 8 + 8))
    }));
    for (address, vendor, class, node) in [
        ("03:00.0", "0x1a03", "0x030000", "0"),
        ("04:00.1", "0x10de", "0x040300", "0"),
        ("3b:00.0", "0x10de", "0x030200", "1"),
        ("af:00.0", "0x10de", "0x030200", "0"),
        ("d8:00.0", "0x10de", "0x030200", "-1"),
    ] {
        for (name, value) in [("vendor", vendor), ("class", class), ("numa_node", node)] {
            files
                .push((format!("sys/bus/pci/devices/0000:{address}/{name}"), format!("{value}\n")));
        }
    }
    tree(&files)
}

fn worker(allowed: impl IntoIterator<Item = usize>, gpus: &[&str], capacity: usize) -> Cores {
    let root = machine();
    let topology = Topology(root.path());
    let gpus = Vec::from_iter(gpus.iter().map(|&name| name.to_owned()));
    Cores::new(&topology.cores(&Vec::from_iter(allowed)), topology.gpu_nodes(&gpus), capacity)
}

fn take(cores: &mut Cores, count: usize, gpus: &[usize]) -> Vec<usize> {
    let units = cores.take(count, gpus);
    let mut cpus = Vec::from_iter(cores.cpus(&units));
    cpus.sort_unstable();
    cpus
}

#[test]
fn gpus_are_found_by_number_and_by_uuid() {
    let names = ["0", "1", "2", "3", "GPU-b2", "GPU-c3"].map(String::from);
    let nodes = Topology(machine().path()).gpu_nodes(&names);
    assert_eq!(nodes, [Some(1), Some(0), None, None, Some(0), None]);
}

#[test]
fn a_task_stays_in_one_numa_node_while_any_has_room() {
    let cores = &mut worker(0..8, &[], 8);
    assert_eq!(take(cores, 3, &[]), [0, 1, 2]);
    assert_eq!(take(cores, 2, &[]), [4, 5]);
    assert_eq!(take(cores, 3, &[]), [3, 6, 7]);
}

#[test]
fn narrow_tasks_leave_a_numa_node_whole() {
    let cores = &mut worker(0..8, &[], 8);
    assert_eq!([take(cores, 1, &[]), take(cores, 2, &[])].concat(), [0, 1, 2]);
    assert_eq!(take(cores, 4, &[]), [4, 5, 6, 7]);
}

#[test]
fn a_task_is_near_its_gpu_and_others_keep_away_from_it() {
    let cores = &mut worker(0..8, &["0", "1"], 8);
    assert_eq!(take(cores, 2, &[0]), [4, 5]);
    assert_eq!(take(cores, 2, &[1]), [0, 1]);
    assert_eq!(take(&mut worker(0..8, &["1"], 8), 1, &[]), [4]);
}

#[test]
fn a_core_is_a_thread_only_where_physical_ones_are_too_few() {
    assert_eq!(take(&mut worker(0..16, &[], 8), 2, &[]), [0, 1, 8, 9]);
    let threads = &mut worker(0..16, &[], 16);
    assert_eq!([take(threads, 1, &[]), take(threads, 1, &[])], [[0], [1]]);
    assert_eq!(take(threads, 2, &[]), [2, 10]);
}

#[test]
fn only_the_workers_own_cpus_are_used_and_shared_evenly_when_oversubscribed() {
    let cores = &mut worker([3, 5], &[], 4);
    assert_eq!([(); 4].map(|()| take(cores, 1, &[])), [[3], [5], [3], [5]]);
    assert_eq!(take(&mut worker([3, 5], &[], 4), 4, &[]), [3, 5]);
}

#[test]
fn cores_that_are_given_back_are_the_next_to_be_taken() {
    let cores = &mut worker(0..4, &[], 4);
    let units = [(); 4].map(|()| cores.take(1, &[]));
    cores.give_back(&units[2]);
    assert_eq!(take(cores, 1, &[]), [2]);
}

#[test]
fn a_machine_that_shows_no_topology_is_one_flat_node() {
    let root = tree(&[("sys/nothing", "")]);
    let cores = &mut Cores::new(&Topology(root.path()).cores(&[0, 1, 2]), vec![None], 3);
    assert_eq!(take(cores, 2, &[0]), [0, 1]);
}
