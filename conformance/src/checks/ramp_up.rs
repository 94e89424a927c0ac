use coaster_engine::text::count;

use super::{Check, Finding, of_pool, submit_rate};
use crate::suite::probe::{levels, peak};
use crate::suite::{Halt, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    is_timed: true,
    ..of_pool("ramp-up", "the time to the first, half and all slots, and whose it is", judge)
};

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let pool = suite.pool(subject)?;
    if pool.absent > 0 {
        let (absent, came) = (count(pool.absent, "pilot"), pool.grants(subject).len());
        let waiting = pool.jobs.iter().filter(|job| job.cores.is_none());
        return Ok(Finding::new(format!("{absent} had not started when the wait ended"), CHECK.shows)
            .because(waiting.map(|job| job.record.clone()))
            .skip(format!("try when the queue is emptier; if it has no room for more such pilots, set max_pilots = {came}")));
    }
    let all = peak(&pool.probes);
    let [first, half, full] = [1, all.div_ceil(2), all].map(|slots| {
        levels(&pool.probes).find(|step| step.1 >= slots).map_or(0.0, |step| step.0 - pool.began)
    });
    // The last pilot to come tells where the time went.
    let last = pool
        .probes
        .iter()
        .max_by(|a, b| a.job_began.total_cmp(&b.job_began).then(b.start.total_cmp(&a.start)));
    let record =
        last.and_then(|probe| pool.record.pilots.iter().find(|pilot| pilot.id.0 == probe.pilot));
    let (Some(last), Some(submitted)) = (last, record.and_then(|pilot| pilot.submitted)) else {
        return Err(Halt::CouldNotRun("no pilot's submission is on record".to_owned()));
    };
    let calls = pool
        .record
        .pilots
        .iter()
        .filter_map(|pilot| Some(pilot.submitted?.since(pilot.ordered).as_secs_f64()));
    let command = calls.fold(f64::MAX, f64::min);
    let [own, queue, worker] = [
        submitted.seconds() - command - pool.began,
        last.job_began - submitted.seconds(),
        last.start - last.job_began,
    ]
    .map(|time| time.max(0.0));
    let node = &last.node;
    let finding = Finding::new(format!("1 slot in {first:.1} s, half in {half:.1} s, all {all} in {full:.1} s"), "Coaster's own part under 5 s, the worker's start under 10 s")
        .because([format!("the last pilot, on {node}: Coaster {own:.1} s, the submit command {command:.1} s, the queue {queue:.1} s, the worker's start {worker:.1} s")])
        .figure("first_slot_seconds", first)
        .figure("all_slots_seconds", full)
        .figure("queue_seconds", queue)
        .figure("worker_start_seconds", worker);
    Ok(match () {
        () if own >= 5.0 && submit_rate::holds_back(subject, pool.record.submission()) => {
            submit_rate::cure(subject, finding, true)
        }
        () if worker >= 10.0 && !subject.site.setup.is_empty() => {
            finding.fail("`setup` keeps paid nodes idle; make it quicker")
        }
        () if worker >= 10.0 => finding
            .warn("workers start slowly; the shared file system or the network may be to blame"),
        () if own >= 5.0 => finding.warn("pilots are submitted late; see `submit-rate`"),
        () => finding,
    })
}
