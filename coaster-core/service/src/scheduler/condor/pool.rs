//! What a pool's machines say of themselves.

use coaster_engine::site::{Memory, Site};

use crate::scheduler::common::{Asking, Queue, Replies, node_facts};

/// A finding: jobs run as the user, among the user's files, on every machine.
pub(super) const SHARES_FILES: &str = "shares files";

/// A finding: jobs may go to machines that the pool does not list yet.
pub(super) const GROWS: &str = "grows";

/// A finding.
const MEBIBYTES_A_CORE: &str = "mebibytes a core";

const USUAL_MEBIBYTES: u64 = 2048;

/// A machine rounds a request for memory up to a multiple of so many mebibytes.
const QUANTUM: u64 = 128;

/// In a busy pool no more come free together, unless a machine is drained for it.
const USUAL_CORES: u32 = 8;

const SLOTS: [&str; 11] = [
    "condor_status",
    "-constraint",
    "SlotType =!= \"Dynamic\"",
    "-af:t",
    "TotalSlotCpus",
    "TotalSlotMemory",
    "Cpus",
    "State",
    "FileSystemDomain",
    "UidDomain",
    "GLIDEIN_Site",
];

/// A static slot, or one that is split among jobs.
struct Slot<'a> {
    cores: u32,
    mebibytes: u64,
    free_cores: u32,
    domains: [&'a str; 2],
    is_glidein: bool,
}

/// None where the collector is kept from users, or where jobs flock elsewhere.
fn slots(replies: &Replies) -> Asking<Vec<Slot<'_>>> {
    let rows = replies.optional(&SLOTS)?.lines().filter_map(|row| {
        let [cores, memory, free, state, files, users, glidein] =
            row.split('\t').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let number = |text: &str| text.parse::<f64>().ok();
        Some(Slot {
            cores: number(cores).filter(|&cores| cores >= 1.0)? as u32,
            mebibytes: number(memory)? as u64,
            free_cores: if state == "Unclaimed" { number(free)? as u32 } else { 0 },
            domains: [files, users],
            is_glidein: glidein != "undefined",
        })
    });
    Ok(rows.collect())
}

/// A large machine counts as several nodes of the usual size.
pub(super) fn as_queue(replies: &Replies) -> Asking<Queue> {
    let slots = slots(replies)?;
    let nodes = slots.iter().map(|slot| {
        let (cores, memory) = (slot.cores.min(USUAL_CORES), slot.mebibytes / QUANTUM * QUANTUM);
        (slot.cores / cores, cores, Some(memory << 20))
    });
    let mut facts = node_facts(nodes);
    facts.most_cores = slots.iter().map(|slot| slot.cores).max();
    facts.cores = facts.cores.or(Some(1));
    facts.limits.nodes.most = Some(1);
    Ok(Queue { is_default: true, is_open: true, facts, ..Queue::default() })
}

pub(super) fn settle(site: &mut Site, queue: &mut Queue, replies: &Replies) -> Asking<()> {
    let setting = |name| replies.optional(&["condor_config_val", name]).map(str::trim);
    let (slots, ours) = (slots(replies)?, [setting("FILESYSTEM_DOMAIN")?, setting("UID_DOMAIN")?]);
    site.findings.clear();
    if slots.is_empty() || slots.iter().any(|it| it.is_glidein) || !setting("FLOCK_TO")?.is_empty()
    {
        site.findings.insert(GROWS, String::new());
        (queue.facts.nodes, queue.facts.most_cores) = (None, None);
    } else if slots.iter().all(|slot| slot.domains == ours) {
        site.findings.insert(SHARES_FILES, String::new());
    }
    let mut shares = Vec::from_iter(slots.iter().map(|it| it.mebibytes / u64::from(it.cores)));
    shares.sort_unstable();
    let median = shares.get(shares.len().saturating_sub(1) / 2).copied().unwrap_or(USUAL_MEBIBYTES);
    let each = (median.min(USUAL_MEBIBYTES) / QUANTUM).max(1) * QUANTUM;
    site.findings.insert(MEBIBYTES_A_CORE, each.to_string());
    queue.facts.default_memory = Some(Memory::PerCore(each << 20));
    Ok(())
}

/// What a pilot asks for unless its tasks need more.
pub(super) fn mebibytes_a_core(site: &Site) -> u64 {
    site.findings.get(MEBIBYTES_A_CORE).and_then(|it| it.parse().ok()).unwrap_or(USUAL_MEBIBYTES)
}

pub(super) fn free_cores(replies: &Replies) -> Asking<Option<u32>> {
    Ok(slots(replies)?.iter().map(|slot| slot.free_cores).max())
}
