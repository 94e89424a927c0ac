//! What one asks of a run the next day: how it began, where it ran, as which jobs, and at what cost.

use std::collections::hash_map::Entry;

use std::time::UNIX_EPOCH;

use coaster_engine::JobRef;
use coaster_engine::problem::Result;
use coaster_engine::site::SchedulerKind;
use coaster_protocol::PilotId;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{Row, Store};
use crate::scheduler;

/// From this pilot on, a site's were jobs of this scheduler. Its keys need not say which it has.
type Era = (String, PilotId, SchedulerKind);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    pub command: String,
    pub directory: String,
    pub host: String,
}

/// Times are Unix seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    pub created: f64,
    /// When it was last seen to do anything, unless it is live.
    pub ended: Option<f64>,
    /// Absent from the runs of early releases.
    pub start: Option<Start>,
    pub is_service: bool,
    pub sites: Vec<SiteAccount>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SiteAccount {
    pub name: String,
    pub scheduler: Option<String>,
    pub core_hours: f64,
}

impl Account {
    pub fn core_hours(&self) -> f64 {
        self.sites.iter().fold(0.0, |sum, site| sum + site.core_hours)
    }
}

impl Store {
    pub(crate) fn note_scheduler(&mut self, era: Era) -> Result<()> {
        let mut eras: Vec<Era> = self.meta("schedulers")?.unwrap_or_default();
        if eras.iter().rfind(|it| it.0 == era.0).is_none_or(|last| last.2 != era.2) {
            eras.push(era);
        }
        self.set_meta("schedulers", &eras)
    }

    /// For a pilot of an early release, the site's keys must do.
    fn scheduler_of(&self, site: &str, pilot: PilotId) -> Result<Option<SchedulerKind>> {
        let eras: Vec<Era> = self.meta("schedulers")?.unwrap_or_default();
        if let Some((.., kind)) = eras.into_iter().rfind(|era| era.0 == site && era.1 <= pilot) {
            return Ok(Some(kind));
        }
        let settings =
            self.run()?.sites.into_iter().find(|it| it.name == site && !it.leaves_scheduler_open());
        Ok(settings.and_then(|it| it.site().ok()).map(|site| site.scheduler))
    }

    /// As its scheduler spells it. Absent unless the pilot is a batch job.
    pub(crate) fn job_id(&self, pilot: PilotId) -> Result<Option<String>> {
        let select = "SELECT site, job, element FROM pilots WHERE id = ? AND job NOT NULL";
        let Some((site, job, element)) = self.list::<(String, _, _)>(select, [pilot.0])?.pop()
        else {
            return Ok(None);
        };
        let scheduler = self.scheduler_of(&site, pilot)?.and_then(|kind| scheduler::named(&kind));
        Ok(scheduler.map(|it| it.spell(&JobRef { job, element })))
    }

    pub(super) fn add_job_ids(&self, rows: &mut [Row]) -> Result<()> {
        let mut known = FxHashMap::default();
        for row in rows.iter_mut().filter(|row| row.job_id.is_none()) {
            let Some(pilot) = row.pilot else { continue };
            if let Entry::Vacant(place) = known.entry(pilot) {
                place.insert(self.job_id(PilotId(pilot))?);
            }
            row.job_id.clone_from(&known[&pilot]);
        }
        Ok(())
    }

    pub(crate) fn account(&self, is_live: bool) -> Result<Account> {
        let run = self.run()?;
        let select = "SELECT max(time) FROM
            (SELECT max(ended) AS time FROM pilots UNION SELECT max(ifnull(departed, joined)) FROM workers)";
        let last_record = self.value::<f64>(select, [])?.unwrap_or(run.created);
        let last_beat =
            self.dir.access().heartbeat().and_then(|it| it.duration_since(UNIX_EPOCH).ok());
        let now = match last_beat {
            _ if is_live => crate::clock::now().seconds(),
            Some(beat) if !self.sites_in_use()?.is_empty() => beat.as_secs_f64().max(last_record),
            _ => last_record,
        };
        // A pilot is paid for from its start to its end, with the cores of all its nodes. One whose
        // worker never came is taken to have had those of the site's others.
        let select = "WITH crews AS (SELECT pilot, avg(cores) AS cores, count(DISTINCT node) AS nodes FROM workers GROUP BY pilot),
                 usual AS (SELECT site, avg(cores) AS cores FROM workers GROUP BY site)
            SELECT site, total(seconds) / 3600 FROM (
                SELECT site, coalesce(c.cores, p.cores, u.cores, 1) * max(p.nodes, ifnull(c.nodes, 0))
                    * max(0, min(ifnull(ended, ?1) - started, ifnull(walltime, 1e12))) AS seconds
                FROM pilots p LEFT JOIN crews c ON pilot = id LEFT JOIN usual u USING (site) WHERE started NOT NULL
                UNION ALL SELECT site, cores * max(0, ifnull(departed, ?1) - joined) FROM workers WHERE pilot ISNULL
            ) GROUP BY site";
        let mut costs: Vec<(String, f64)> = self.list(select, [now])?;
        let mut sites = Vec::new();
        for name in run.sites.into_iter().map(|site| site.name) {
            let cost = costs.extract_if(.., |cost| cost.0 == name).next();
            sites.push((name, cost.map_or(0.0, |cost| cost.1)));
        }
        let site = |(name, core_hours): (String, f64)| {
            let scheduler = self.scheduler_of(&name, PilotId(u32::MAX))?.map(String::from);
            Ok(SiteAccount { name, scheduler, core_hours })
        };
        Ok(Account {
            created: run.created,
            ended: (!is_live).then_some(now),
            start: self.meta("start")?,
            is_service: self.meta("is_service")? == Some(true),
            sites: sites.into_iter().chain(costs).map(site).collect::<Result<_>>()?,
        })
    }
}
