use std::collections::{BTreeMap, BTreeSet};

use coaster_engine::text::count;

use super::{Check, Finding, of_pool};
use crate::suite::probe::{Probe, peak};
use crate::suite::{Halt, Need, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    needs: &[Need::Pool, Need::Gpus, Need::Facts],
    owns: &["which GPUs are its own"],
    ..of_pool("gpus", "each device goes to one task, across pilots too", judge)
};

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let asked = subject.capacity.node.gpus;
    if asked == 0 {
        return Err(Halt::DoesNotApply("the site has no `gpus_per_node`"));
    }
    let pool = suite.pool(subject)?;
    let mut devices = BTreeMap::<(&str, &str), Vec<&Probe>>::new();
    let mut by_pilot = BTreeMap::<(&str, u32), BTreeSet<&str>>::new();
    for (probe, device) in &pool.gpus {
        devices.entry((&probe.node, device)).or_default().push(probe);
        by_pilot.entry((&probe.node, probe.pilot)).or_default().insert(device);
    }
    let pilots = |probes: &[&Probe]| BTreeSet::from_iter(probes.iter().map(|probe| probe.pilot));
    let most = devices.values().map(|probes| peak(probes.clone())).max().unwrap_or(0);
    let measured = format!(
        "{}, with at most {} on each",
        count(devices.len() as u64, "device"),
        count(most, "task")
    );
    let finding =
        Finding::new(measured, format!("{asked} on each node of a pilot, with one task on each"))
            .figure("gpus_a_node", by_pilot.values().map(|own| own.len() as f64).reduce(f64::max))
            .because(devices.iter().map(|((node, device), probes)| {
                format!(
                    "{node}, device \"{device}\": {} at once, of pilots {:?}",
                    peak(probes.clone()),
                    pilots(probes)
                )
            }));
    let unnamed = devices.keys().find(|(_, device)| device.is_empty() || device.contains(','));
    let shared =
        devices.iter().find(|(_, probes)| peak(probes.to_vec()) > 1 || pilots(probes).len() > 1);
    let short = pool.record.workers.iter().find(|worker| worker.capacity.gpus < asked);
    let seeing = pool.facts()?.iter().find(|sight| sight.text("visible_gpus").is_some());
    Ok(if let Some(worker) = short {
        let advice = format!(
            "on {}, the job was given {}; check the site's name for them in `directives`, or ask for no more",
            worker.node,
            count(worker.capacity.gpus, "GPU")
        );
        finding.fail(advice).set("gpus_per_node", worker.capacity.gpus)
    } else if devices.is_empty() {
        finding.fail("no task that asks for a GPU ran; see that the queue has them")
    } else if let Some((node, _)) = unnamed {
        finding.fail(format!("on {node}, a task is not shown exactly one device; let nothing in a shell's start-up set CUDA_VISIBLE_DEVICES"))
    } else if let Some(((node, device), probes)) = shared {
        let finding = finding.but(format!("device {device} of {node} is shared"));
        match pilots(probes).len() > 1 && !subject.site.exclusive {
            true => finding
                .fail("the scheduler names one device to several jobs; take whole nodes")
                .set("exclusive", true),
            false => finding.fail(
                "something names the same device to every task; look in `setup` and BASH_ENV",
            ),
        }
    } else if let Some(sight) = seeing {
        finding.warn(format!(
            "on {}, a task that asks for no GPU is shown one; look in `env` and BASH_ENV",
            sight.node
        ))
    } else {
        finding
    })
}
