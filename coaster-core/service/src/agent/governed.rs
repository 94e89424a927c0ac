//! Keys that reach an agent from elsewhere, and so have yet to meet the policy of its host.

use coaster_engine::problem::Result;
use coaster_engine::site::{Site, SiteCapacity};

use super::{Agent, installed_scheduler, survey};
use crate::config::{Policy, Settings};

impl Agent {
    /// Prepares for these settings, in JSON. A trial only says what they would offer.
    pub(crate) async fn reconfigure(
        &self,
        settings: String,
        is_trial: bool,
    ) -> Result<SiteCapacity> {
        let govern = move || -> Result<(Site, Policy, Option<String>)> {
            let (mut settings, policy) =
                (serde_json::from_str::<Settings>(&settings)?, Policy::read()?);
            if let Some(found) = installed_scheduler().filter(|_| settings.leaves_scheduler_open())
            {
                settings.set("scheduler", found.name())?;
            }
            let capped = policy.apply(&mut settings)?;
            Ok((settings.site()?, policy, capped))
        };
        let (site, policy, capped) = tokio::task::spawn_blocking(govern).await??;
        let mut capacity = if is_trial {
            let found = survey(&site, &self.surroundings).await?;
            found.site.capacity(&found.queue.facts)?
        } else {
            self.prepare_as(&site).await?
        };
        capacity.warnings.extend(capped);
        Ok(SiteCapacity { caps: policy.caps, ..capacity })
    }
}
