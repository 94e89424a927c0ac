//! The trial of getting pilots into the queue and out again. They start no worker, so only a cancel
//! can end them.

use std::time::Duration;

use super::driver::{Driver, Record};
use super::observer::Job;
use super::{Shape, Subject, Suite, Trial, probe};

/// Enough for a rate.
const PILOTS: u32 = 6;
const PATIENCE: Duration = Duration::from_secs(45);

pub(crate) struct Admission {
    pub(crate) ordered: u32,
    pub(crate) listed: Vec<Job>,
    /// Some that the scheduler took did not show in its list.
    pub(crate) lacks_jobs: bool,
    /// The site refused the others for its limit on jobs.
    pub(crate) is_at_limit: bool,
    pub(crate) has_started: bool,
    /// The core's account of why none has.
    pub(crate) waiting: Option<String>,
    /// After the cancel.
    pub(crate) left: Vec<Job>,
    pub(crate) record: Record,
}

pub(crate) fn shape(subject: &Subject) -> Shape {
    let pilots = subject.capacity.max_pilots.clamp(2, PILOTS);
    Shape { pilots, ..subject.shape(1, Duration::from_mins(2)) }
}

pub(super) fn run(suite: &Suite, subject: &Subject) -> Trial<Admission> {
    subject.needs_a_scheduler()?;
    let shape = suite.affordable(subject, shape(subject));
    let changes = [("allocation", "static".into()), ("setup", "echo started; sleep 110".into())];
    let mut run = Driver::on(suite, subject, shape, &changes)?;
    run.send([probe::task(Duration::ZERO)]);
    run.until(PATIENCE, |run| Ok(!run.prefix.is_empty()))?;
    let list = |run: &mut Driver| {
        run.until(Duration::ZERO, |_| Ok(false))?;
        subject.jobs(&run.prefix)
    };
    let mut listed = Vec::new();
    let are_listed = suite.ask_until(PATIENCE, || {
        let is_at_limit = run.is_at_job_limit();
        listed = list(&mut run)?;
        Ok(listed.len() >= shape.pilots as usize || (!listed.is_empty() && is_at_limit))
    })?;
    // Many a scheduler accepts a job that it will never start.
    let runs = |jobs: &[Job]| jobs.iter().any(|job| job.cores.is_some());
    let has_started = !listed.is_empty()
        && (runs(&listed)
            || suite.ask_until(suite.options.wait, || {
                listed = list(&mut run)?;
                Ok(runs(&listed) || run.has_a_pilot_begun())
            })?);
    let waiting = run.status.sites.iter().find_map(|site| site.waiting.clone());
    let (is_at_limit, record) = (run.is_at_job_limit(), run.end()?);
    let mut left = Vec::new();
    suite.note_progress("waiting for cancelled jobs to leave the queue");
    suite.ask_until(PATIENCE, || {
        left = subject.jobs(&run.prefix)?;
        Ok(left.is_empty())
    })?;
    if !has_started && !listed.is_empty() {
        subject.is_busy.set(true);
    }
    let lacks_jobs = !are_listed && record.submission().pilots == shape.pilots as usize;
    Ok(Admission {
        ordered: shape.pilots,
        listed,
        lacks_jobs,
        is_at_limit,
        has_started,
        waiting,
        left,
        record,
    })
}
