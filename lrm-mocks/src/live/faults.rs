//! Faults of the nodes, which show only from inside a job.

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::dialect::Process;
use crate::profile::Faults;

pub(super) fn misconfigure(process: &mut Process, faults: &Faults) {
    let mut prefix = Vec::new();
    if let Some(megabytes) = faults.address_space_mb {
        prefix
            .extend(["prlimit".to_owned(), format!("--as={}", megabytes.saturating_mul(1 << 20))]);
    }
    if faults.one_cpu
        && let Ok(allowed) = sched_getaffinity(None)
        && let Some(first) = (0..CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu))
    {
        prefix.extend(["taskset".to_owned(), "-c".to_owned(), first.to_string()]);
    }
    process.argv.splice(..0, prefix);
    if let Some(list) = process.env.get_mut("CUDA_VISIBLE_DEVICES").filter(|_| faults.same_gpus) {
        *list = Vec::from_iter((0..list.split(',').count()).map(|gpu| gpu.to_string())).join(",");
    }
    process.env.extend(faults.leak_rank.then(|| ("MV2_COMM_WORLD_RANK".into(), "0".into())));
    process.env.extend(faults.tmpdir.clone().map(|folder| ("TMPDIR".into(), folder)));
}
