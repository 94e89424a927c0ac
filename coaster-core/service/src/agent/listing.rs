//! Listing a site's jobs.

use coaster_engine::{JobState, Listing, Poll};

use super::Agent;
use super::process::{ask, run};
use crate::scheduler::{self, Directives, Scheduler};

/// So many are asked about in the search for a job that was renamed, whatever their names.
const NEWEST_JOBS: usize = 16;

impl Agent {
    pub async fn poll(&self, poll: &Poll) -> Result<Vec<Listing>, String> {
        let site = self.site();
        let Some(scheduler) = scheduler::named(&site.scheduler) else {
            return Ok(self.local.list(&poll.jobs));
        };
        let mut rows = ask(|replies| scheduler.poll(&site, poll, replies)).await?;
        if poll.wants_names {
            self.restore_names(scheduler, poll, &mut rows).await?;
        }
        self.suggest_smaller_pilots(scheduler, poll, &mut rows).await;
        Ok(rows)
    }

    pub(crate) async fn expected_start(&self, job: &str) -> Option<String> {
        let scheduler = scheduler::named(&self.site().scheduler)?;
        ask(|replies| scheduler.expected_start(job, replies)).await.ok()?
    }

    /// A job of ours that the site's directives or its filter have renamed is known by its script.
    async fn restore_names(
        &self,
        scheduler: &dyn Scheduler,
        poll: &Poll,
        rows: &mut [Listing],
    ) -> Result<(), String> {
        let site = self.site();
        let may_be_ours = |name: &str| {
            let is_scripts = name.strip_suffix(".sh").is_some_and(|id| id.parse::<u32>().is_ok());
            is_scripts || Directives::of(&site).mention(name)
        };
        let mut jobs = Vec::from_iter(rows.chunk_by_mut(|a, b| a.id.job == b.id.job));
        jobs.retain(|job| {
            !poll.jobs.contains(&job[0].id.job) && !job[0].name.starts_with(&poll.prefix)
        });
        let number = |id: &str| id.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u64>().ok();
        jobs.sort_by_key(|job| std::cmp::Reverse(number(&job[0].id.job)));
        for (rank, job) in jobs.into_iter().enumerate() {
            let Listing { id, name, .. } = &job[0];
            let is_likely = may_be_ours(name);
            let details = scheduler.details(&id.job);
            let Some(details) = details.filter(|_| is_likely || rank < NEWEST_JOBS) else {
                continue;
            };
            let reply = run(&details).await;
            if is_likely && !reply.succeeded() {
                return Err(reply.words());
            }
            // A scheduler may wrap long lines, and escape some characters.
            let plain = |text: &str| text.replace("\n\t", "").replace('\\', "");
            let (details, folder) = (plain(&reply.stdout), plain(&self.paths.pilots) + "/");
            let mut scripts = details.split(&folder).skip(1);
            let first = scripts.find_map(|rest| rest.split_once(".sh")?.0.parse::<u32>().ok());
            if let Some(first) = first {
                job.iter_mut().for_each(|row| row.name = format!("{}{first}", poll.prefix));
            }
        }
        Ok(())
    }

    /// Only while no pilot runs, since it costs the scheduler a further call.
    async fn suggest_smaller_pilots(
        &self,
        scheduler: &dyn Scheduler,
        poll: &Poll,
        rows: &mut [Listing],
    ) {
        let (site, cores) = (self.site(), self.cores.get().unwrap_or(1));
        let mut reasons = Vec::new();
        for row in rows.iter_mut().filter(|row| poll.jobs.contains(&row.id.job)) {
            match &mut row.state {
                JobState::Waiting(reason) => reasons.push(reason),
                JobState::Running => return,
                _ => {}
            }
        }
        let Some(reason) = reasons.first().filter(|_| cores > 1 && !site.exclusive) else { return };
        let free = ask(|replies| scheduler.free_cores(&site, reason, replies)).await;
        let Some(free) = free.ok().flatten().filter(|free| (1..cores).contains(free)) else {
            return;
        };
        for reason in reasons {
            let words = if reason.is_empty() { "no node is free" } else { reason.trim() };
            *reason = format!(
                "{words}; a smaller pilot would start now: set cores_per_node = {free}, if no task needs more"
            );
        }
    }
}
