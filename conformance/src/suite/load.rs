//! Keeps a run's slots full of probes, and waits for what a fair measurement needs. A slow site
//! must get the same verdict as a quick one, so each wait is for an event.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use coaster_engine::SiteStatus;

use super::driver::Driver;
use super::observer::Job;
use super::{Subject, Trial, probe};

/// A node is taken to be silent once no other has come for this long.
const SILENCE: Duration = Duration::from_secs(30);
/// The pilots must still have time for the rest of the trial.
const LONGEST_WAIT: Duration = Duration::from_mins(1);

pub(crate) struct Load {
    slots: u32,
    /// A probe outlasts the starts of a whole wave.
    pub(crate) probe_time: Duration,
}

impl Load {
    pub(crate) fn on(slots: u32) -> Load {
        Load { slots, probe_time: Duration::from_secs(2) + Duration::from_millis(8) * slots }
    }

    /// Keeps every slot busy, and twice as many tasks waiting.
    pub(crate) fn top_up(&self, run: &mut Driver) {
        let unanswered = run.sent.saturating_sub(run.heard.len() as u32);
        let lacking = (3 * self.slots).saturating_sub(unanswered);
        run.send(vec![probe::task(self.probe_time); lacking as usize]);
    }

    pub(crate) fn keep_until(
        &self,
        run: &mut Driver,
        limit: Duration,
        mut is_done: impl FnMut(&Driver) -> bool,
    ) -> Trial<()> {
        run.until(limit, |run| {
            self.top_up(run);
            Ok(is_done(run))
        })?;
        Ok(())
    }

    /// Until `wanted` pilots run and none waits, but for the site's limit on the user's own jobs.
    /// Returns whether so.
    pub(crate) fn await_pilots(
        &self,
        run: &mut Driver,
        subject: &Subject,
        wanted: u32,
        limit: Duration,
    ) -> Trial<bool> {
        let have_come = |run: &Driver| {
            run.pilots().queued == 0 && (run.pilots().running >= wanted || run.is_at_job_limit())
        };
        let began = Instant::now();
        while let Some(left) = limit.checked_sub(began.elapsed()) {
            self.keep_until(run, began.elapsed().max(Duration::from_secs(3)).min(left), have_come)?;
            if have_come(run) {
                return Ok(true);
            }
            let jobs = subject.jobs(&run.prefix)?;
            let runs = |job: &Job| job.cores.is_some();
            if jobs.iter().any(Job::is_held_by_a_limit)
                && jobs.iter().filter(|job| runs(job)).count() as u32 == run.pilots().running
                && jobs.iter().all(|job| runs(job) || job.is_held_by_a_limit())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Until each running pilot has a worker on all its nodes. `nodes` is a pilot's, for each site.
    pub(crate) fn await_nodes(&self, run: &mut Driver, nodes: &[u32]) -> Trial<()> {
        let (mut most, mut last_came) = (0, Instant::now());
        self.keep_until(run, LONGEST_WAIT, |run| {
            let sites = &run.status.sites;
            let workers = run.workers();
            if workers > most {
                most = workers;
                last_came = Instant::now();
            }
            let is_whole =
                |(site, nodes): (&SiteStatus, &u32)| site.workers >= site.pilots.running * nodes;
            sites.iter().zip(nodes).all(is_whole) || last_came.elapsed() > SILENCE
        })
    }

    /// Until every probe that runs now has ended. Only then does it tell of itself.
    pub(crate) fn await_wave(&self, run: &mut Driver) -> Trial<()> {
        let rows = run.results(&[])?;
        let running = rows.iter().filter(|row| row["state"] == "running");
        let mut unheard: BTreeSet<u64> = running.filter_map(|row| row["id"].as_u64()).collect();
        let failed = run.status.tasks.failed;
        self.keep_until(run, self.probe_time + LONGEST_WAIT, |run| {
            for probe in probe::read(&run.heard) {
                unheard.remove(&probe.task);
            }
            unheard.len() as u64 <= run.status.tasks.failed - failed
        })
    }
}
