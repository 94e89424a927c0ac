use std::time::Duration;

use coaster_engine::units::Bytes;
use serde_json::json;

use super::{Check, Finding, Verdict, of_pool};
use crate::suite::driver::Driver;
use crate::suite::nodes::Sight;
use crate::suite::pool::Pool;
use crate::suite::{Halt, Need, Shape, Subject, Suite, Trial, probe};

pub(super) const CHECK: Check = Check {
    needs: &[Need::Pool, Need::Facts],
    own_runs: |_, subject| Vec::from_iter(more_than_default(subject).map(|_| (shape(subject), 3))),
    ..of_pool("memory", "what a pilot asked for, was granted and can really use", judge)
};

/// Less than this for each core is too little for most programs.
const MEAGRE: u64 = 512 << 20;
/// A task writes to no more, since the node may be shared.
const MOST_TOUCHED: u64 = 1 << 30;

/// One pilot's memory on one node, in bytes.
struct Share<'a> {
    sight: &'a Sight,
    cores: u64,
    /// What its worker hands to tasks.
    offered: u64,
    granted: Option<u64>,
    /// By the grant, a cgroup or the machine.
    usable: Option<u64>,
    /// `ulimit -v`.
    per_process: Option<u64>,
}

fn kibibytes(sight: &Sight, name: &str) -> Option<u64> {
    sight.number::<u64>(name).map(|kibibytes| kibibytes.saturating_mul(1 << 10))
}

fn share<'a>(pool: &Pool, sight: &'a Sight) -> Option<Share<'a>> {
    let size = pool.record.worker(sight.pilot, &sight.node)?.capacity;
    let listed =
        pool.jobs.iter().find(|job| job.pilot == Some(sight.pilot)).and_then(|job| job.memory);
    // Slurm says 1 MB where it was never told.
    let told = sight.number::<u64>("granted_mebibytes").filter(|&amount| amount > 1);
    let granted = told.map(|mebibytes| mebibytes << 20).or(listed);
    let cgroups = sight.all("cgroup_bytes").iter().filter_map(|bytes| bytes.parse().ok());
    Some(Share {
        sight,
        cores: size.cores.max(1).into(),
        offered: size.memory,
        granted,
        usable: cgroups.chain(granted).chain(kibibytes(sight, "machine_kibibytes")).min(),
        per_process: kibibytes(sight, "address_space"),
    })
}

/// Sizes are rounded on their way through a scheduler, and a kernel keeps some of a node's.
fn exceeds(amount: u64, limit: u64) -> bool {
    amount as f64 > 1.1 * limit as f64
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let pool = suite.pool(subject)?;
    let shares = Vec::from_iter(pool.facts()?.iter().filter_map(|sight| share(pool, sight)));
    let least = shares.iter().min_by_key(|share| share.offered / share.cores);
    let least = least.ok_or(Halt::CouldNotRun("no worker is on record".to_owned()))?;
    let size =
        |bytes: Option<u64>, or: &str| bytes.map_or(or.to_owned(), |it| Bytes(it).to_string());
    let (asked, per_core) =
        (subject.site.memory_per_node.map(|it| it.0), least.offered / least.cores);
    let measured = format!(
        "asked for {}, granted {}, {} a node for tasks, or {} a core",
        size(asked, "the default"),
        size(least.granted, "no set amount"),
        Bytes(least.offered),
        Bytes(per_core)
    );
    let finding = Finding::new(measured, "tasks can use all that a worker hands out")
        // Without a grant it is whatever the nodes of the day have.
        .figure("mebibytes_a_core", least.granted.map(|_| (per_core >> 20) as f64))
        .because(shares.iter().map(|share| {
            format!(
                "{}, pilot {}: granted {}, usable {}, one process {}, handed out {}",
                share.sight.node,
                share.sight.pilot,
                size(share.granted, "no set amount"),
                size(share.usable, "no limit"),
                size(share.per_process, "no limit"),
                Bytes(share.offered)
            )
        }));
    let finding = judge_shares(finding, subject, &shares);
    let finding = match more_than_default(subject) {
        Some(need) if finding.verdict != Verdict::Fail => try_more(suite, subject, finding, need)?,
        _ => finding,
    };
    let whole = subject.capacity.node.memory;
    Ok(
        if finding.verdict == Verdict::Pass
            && asked.is_none()
            && per_core < MEAGRE
            && whole > least.offered
        {
            let advice = format!(
                "a task that declares no `memory` gets only {}; declare it, or ask for more in every pilot",
                Bytes(per_core)
            );
            finding.warn(advice).set_memory(whole)
        } else {
            finding
        },
    )
}

fn judge_shares(finding: Finding, subject: &Subject, shares: &[Share]) -> Finding {
    let site = &subject.site;
    for Share { sight, offered, granted, usable, .. } in shares {
        let node = &sight.node;
        if let Some((Bytes(asked), granted)) = site.memory_per_node.zip(*granted)
            && exceeds(asked, granted)
        {
            let finding = finding
                .fail(format!("on {node}, the pilot was granted less than `memory_per_node`"));
            return match site.skip_directives.iter().any(|name| name.contains("mem")) {
                true => finding
                    .drop_lines("skip_directives", &site.skip_directives, |it| it.contains("mem")),
                false => finding.set_memory(granted),
            };
        } else if let Some(usable) = usable.filter(|&usable| exceeds(*offered, usable)) {
            let advice = format!(
                "on {node}, tasks can use only {}, so those that declare their `memory` would be killed",
                Bytes(usable)
            );
            return finding.fail(advice).set_memory(usable);
        }
    }
    for Share { sight, cores, offered, per_process, .. } in shares {
        let Some(limit) = per_process.filter(|&limit| exceeds(*offered, limit)) else { continue };
        let advice = format!(
            "on {}, `ulimit -v` lets no process have more than {}",
            sight.node,
            Bytes(limit)
        );
        let finding = if exceeds(offered / cores, limit) {
            finding.fail(advice)
        } else {
            finding.warn(advice)
        };
        return match sight.text("hard_address_space") {
            Some(hard) if Some(hard) != sight.text("address_space") => {
                finding.add_to_setup(site, format!("ulimit -v {hard}"))
            }
            _ => finding.set_memory(limit),
        };
    }
    // The shares of one node are neighbours.
    for together in shares.chunk_by(|a, b| a.sight.node == b.sight.node) {
        let (Share { sight, cores, .. }, total) =
            (&together[0], together.iter().map(|it| it.offered).sum());
        if let Some(machine) =
            kibibytes(sight, "machine_kibibytes").filter(|&it| exceeds(total, it))
        {
            let all =
                subject.capacity.facts.cores.map_or(*cores * together.len() as u64, u64::from);
            let advice = format!(
                "the pilots on {} hand out {} of its {}",
                sight.node,
                Bytes(total),
                Bytes(machine)
            );
            return finding.warn(advice).set_memory(machine / all * cores);
        }
    }
    finding
}

fn shape(subject: &Subject) -> Shape {
    subject.shape(1, Duration::from_mins(2))
}

/// An amount for which a pilot must ask, if the site has a default and more can be had.
fn more_than_default(subject: &Subject) -> Option<u64> {
    let default = subject.capacity.default_memory?;
    Some(default.saturating_mul(2).min(subject.capacity.node.memory)).filter(|&it| it > default)
}

fn try_more(suite: &Suite, subject: &Subject, finding: Finding, need: u64) -> Trial<Finding> {
    let touched = Bytes((need / 4 * 3).min(MOST_TOUCHED));
    let write =
        format!("dd if=/dev/zero of=/dev/null bs={} count=1 iflag=fullblock || exit", touched.0);
    let mut task = probe::around(&format!("{write}; echo granted $PROBE_MEBIBYTES"));
    task["memory"] = json!(format!("{}M", need >> 20));
    let mut run = Driver::on(suite, subject, shape(subject), &[])?;
    run.send([task]);
    let errors =
        match run.await_queue(|run| Ok(run.heard.len() >= 2 || run.status.tasks.failed > 0)) {
            Err(Halt::Broken(words)) => Vec::from_iter(words.lines().map(String::from)),
            waited => waited.and_then(|()| run.failures())?,
        };
    let told =
        run.heard.iter().find_map(|(_, line)| line.strip_prefix("granted ")?.parse::<u64>().ok());
    let listed = subject.jobs(&run.prefix)?.into_iter().find_map(|job| job.memory);
    let granted = told.filter(|&it| it > 1).map(|it| it << 20).or(listed);
    let task = format!("a task that declared {}", Bytes(need));
    Ok(match probe::read(&run.heard).first() {
        Some(probe) if granted.is_none_or(|granted| !exceeds(need, granted)) => {
            finding.because([format!("{task} got it on {}, and wrote to {touched}", probe.node)])
        }
        ran => finding
            .but(format!("{task} did not get it{}", ran.map_or(String::new(), |it| format!(" on {}", it.node))))
            .because(errors)
            .fail("pilots get no more than the default; keep tasks within it, or ask for more by `directives`")
            .set_memory(subject.capacity.default_memory.unwrap_or(need)),
    })
}
