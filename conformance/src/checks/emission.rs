use std::time::Duration;

use super::{Check, Finding, of_pool};
use crate::suite::driver::Driver;
use crate::suite::{Halt, Shape, Subject, Suite, Trial, pool, probe};

pub(super) const CHECK: Check = Check {
    own_runs: |_, subject| vec![(shape(subject), 0); dialects(subject).len()],
    ..of_pool("emission", "what was asked is what the scheduler recorded and granted", judge)
};

/// The others that are worth a try, the likeliest first.
fn dialects(subject: &Subject) -> Vec<&'static str> {
    let likely: &[&str] = match subject.site.scheduler.name() {
        "pbspro" => &["select", "ppn"],
        "torque" => &["ppn", "size", "mpp", "cores-as-nodes"],
        _ => &[],
    };
    let current = subject.site.request.as_deref().or(likely.first().copied());
    likely.iter().copied().filter(|&dialect| current != Some(dialect)).collect()
}

fn shape(subject: &Subject) -> Shape {
    Shape { pilots: 1, time: Duration::from_mins(1), ..pool::shape(subject) }
}

/// The scheduler's record of a pilot in this dialect, if it was granted in full.
fn try_dialect(
    suite: &Suite,
    subject: &Subject,
    dialect: &str,
    asked: u32,
) -> Trial<Option<String>> {
    let mut run = Driver::on(suite, subject, shape(subject), &[("request", dialect.into())])?;
    run.send([probe::task(Duration::from_secs(30))]);
    match run.await_queue(|run| Ok(run.status.tasks.running > 0)) {
        Err(Halt::Broken(_)) => Ok(None),
        waited => Ok(waited
            .and(subject.jobs(&run.prefix))?
            .into_iter()
            .find(|job| job.cores >= Some(asked))
            .map(|job| job.record)),
    }
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    subject.needs_a_scheduler()?;
    match subject.site.scheduler.name() {
        "custom" => return Err(Halt::DoesNotApply("a custom scheduler's grant cannot be read")),
        "gram" => return Err(Halt::DoesNotApply("a gateway does not tell what was granted")),
        _ => {}
    }
    let asked = subject.capacity.cores.unwrap_or(1) * shape(subject).nodes;
    let expected = format!("{asked} cores a pilot");
    let mut finding = match suite.pool(subject) {
        Err(Halt::Broken(words)) if words.contains("`request`") => {
            Finding::broken(&words, &expected)
        }
        Err(halt) => return Err(halt),
        Ok(pool) => {
            let least = pool
                .jobs
                .iter()
                .filter_map(|job| job.cores)
                .min()
                .ok_or(Halt::CouldNotRun("the scheduler listed no running pilot".to_owned()))?;
            let finding = Finding::new(format!("{least} granted of {asked} cores asked"), expected)
                .because(pool.jobs.iter().map(|job| job.record.clone()))
                .figure("cores_a_node", f64::from(least) / f64::from(pool.shape.nodes));
            if least >= asked || subject.site.exclusive {
                return Ok(finding);
            }
            finding.fail(subject.site.short_grant_cure())
        }
    };
    for dialect in dialects(subject) {
        match try_dialect(suite, subject, dialect, asked) {
            Ok(Some(record)) => {
                return Ok(Finding { advice: None, cures: Vec::new(), ..finding }
                    .because([format!("with \"{dialect}\": {record}")])
                    .fail("the scheduler does not honour this `request`, and does honour another")
                    .set("request", dialect));
            }
            Err(Halt::CouldNotRun(why)) => {
                return Ok(finding.because([format!("\"{dialect}\" was not tried: {why}")]));
            }
            tried => {
                finding =
                    tried.map(|_| finding.because([format!("\"{dialect}\" does no better")]))?
            }
        }
    }
    Ok(finding)
}
