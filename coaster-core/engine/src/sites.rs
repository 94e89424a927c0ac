//! What the engine knows of each site.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::{Job, SiteEnv, Variables};

use super::submit::Submitter;
use super::{Action, Engine, JobRef, PilotRecord, SiteId};
use crate::problem::Problem;
use crate::site::{SchedulerKind, Site, SiteCapacity};
use crate::units::Time;

/// Polls soon after a burst of submissions find a bad request without waiting a whole interval.
const EARLY_POLLS: [u64; 3] = [2, 10, 30];

pub(super) struct SiteState {
    pub(super) site: Site,
    pub(super) env: Arc<SiteEnv>,
    pub(super) offer: Option<SiteCapacity>,
    /// The offer's, or what its pilots have turned out to get.
    pub(super) default_memory: Option<u64>,
    /// Why it orders no more.
    pub(super) stopped: Option<Problem>,
    /// Since when, and why.
    pub(super) link_down: Option<(Time, Problem)>,
    /// Why the last planning pass ordered less than the demand.
    pub(super) held_back: Option<String>,
    pub(super) submitter: Submitter,
    pub(super) slots: u32,
    pub(super) running: u32,
    /// By pilots that have ended.
    pub(super) node_seconds: f64,
    pub(super) pilots_ended: u32,
    /// From order to first worker, for the latest pilot.
    pub(super) queue_wait: Duration,
    pub(super) surplus_since: Option<Time>,
    pub(super) has_warned_of_grant: bool,
    /// The scheduler's reason for a waiting pilot, or the last poll's error.
    pub(super) word: Option<String>,

    pub(super) last_poll: Time,
    pub(super) extra_polls: VecDeque<Time>,
    pub(super) is_polling: bool,
    pub(super) is_inspecting: bool,
    pub(super) next_inspection: Time,
    pub(super) is_cancelling: bool,
    /// Jobs with our name that no pilot answers for.
    pub(super) strays: BTreeSet<JobRef>,
}

impl SiteState {
    fn env(site: &Site, core_env: &Variables) -> Arc<SiteEnv> {
        Arc::new(SiteEnv {
            site: site
                .env
                .iter()
                .map(|(name, value)| (name.as_str().into(), value.as_str().into()))
                .collect(),
            core: if site.ssh.is_some() { Vec::new() } else { core_env.clone() },
            job: match site.scheduler {
                SchedulerKind::Local => Job::None,
                SchedulerKind::Here | SchedulerKind::Manual => Job::Users,
                _ => Job::Pilot,
            },
            is_oversubscribed: site.oversubscribe,
        })
    }

    pub(super) fn new(site: Site, core_env: &Variables) -> SiteState {
        SiteState {
            env: SiteState::env(&site, core_env),
            submitter: Submitter::new(&site),
            site,
            offer: None,
            default_memory: None,
            stopped: None,
            link_down: None,
            held_back: None,
            slots: 0,
            running: 0,
            node_seconds: 0.0,
            pilots_ended: 0,
            queue_wait: Duration::ZERO,
            surplus_since: None,
            has_warned_of_grant: false,
            word: None,
            last_poll: Time::default(),
            extra_polls: VecDeque::new(),
            is_polling: false,
            is_inspecting: false,
            next_inspection: Time::default(),
            is_cancelling: false,
            strays: BTreeSet::new(),
        }
    }

    pub(super) fn awaits_survey(&self) -> bool {
        self.offer.is_none() && self.stopped.is_none()
    }

    pub(super) fn note_end(&mut self, pilot: &PilotRecord) {
        self.pilots_ended += u32::from(pilot.job.is_some());
        self.node_seconds += pilot.ran().as_secs_f64() * f64::from(pilot.nodes);
    }

    pub(super) fn poll_early(&mut self, now: Time) {
        self.extra_polls = EARLY_POLLS.map(|seconds| now + Duration::from_secs(seconds)).into();
    }
}

impl Engine {
    pub(super) fn surveyed(&mut self, site: SiteId, offer: Result<SiteCapacity, Problem>) {
        match offer {
            Ok(offer) => {
                let state = &mut self.sites[site.0];
                let named = |text| format!("site {}: {text}", state.site.name);
                self.out.actions.extend(offer.remarks.iter().map(named).map(Action::Tell));
                self.out.actions.extend(offer.warnings.iter().map(named).map(Action::Warn));
                state.default_memory = offer.default_memory;
                if state.site.adopt_scheduler(&offer) {
                    state.submitter = Submitter::new(&state.site);
                    state.env = SiteState::env(&state.site, &self.config.env);
                }
                (state.offer, state.stopped) = (Some(offer), None);
            }
            Err(problem) => self.stop_site(site, problem),
        }
        self.review_soon();
    }
}
