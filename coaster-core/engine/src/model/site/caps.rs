//! The limits that a cluster's operator sets on every user's keys.

use std::fmt::Display;
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use super::Site;
use crate::units::Span;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Caps {
    pub max_pilots: Option<NonZeroU32>,
    pub max_queued_pilots: Option<NonZeroU32>,
    pub max_submit_rate: Option<f64>,
    pub max_node_hours: Option<f64>,
    /// The least.
    pub poll_interval: Option<std::time::Duration>,
}

impl Caps {
    /// Brings a batch site within them, and says what that changed.
    pub fn lower(&self, site: &mut Site) -> Vec<String> {
        let mut changes = Vec::new();
        if !site.is_batch() {
            return changes;
        }
        if self.max_pilots.is_some() && site.customs.has_one_node_jobs {
            site.max_pilots = site.max_pilots.saturating_mul(site.max_nodes);
            (site.max_nodes, site.node_granularity) = (NonZeroU32::MIN, NonZeroU32::MIN);
        }
        let mut max_pilots = Some(site.max_pilots);
        changes.extend(cap("max_pilots", &mut max_pilots, self.max_pilots));
        site.max_pilots = max_pilots.unwrap_or(site.max_pilots);
        changes.extend(cap(
            "max_queued_pilots",
            &mut site.max_queued_pilots,
            self.max_queued_pilots,
        ));
        changes.extend(cap("max_submit_rate", &mut site.max_submit_rate, self.max_submit_rate));
        changes.extend(cap("max_node_hours", &mut site.max_node_hours, self.max_node_hours));
        if let Some(least) = self.poll_interval.map(Span).filter(|&it| it > site.poll_interval) {
            changes.push(format!("poll_interval is {least}, not {}", site.poll_interval));
            site.poll_interval = least;
        }
        changes
    }
}

fn cap<T: Copy + PartialOrd + Display>(
    key: &str,
    value: &mut Option<T>,
    most: Option<T>,
) -> Option<String> {
    let most = most.filter(|&most| value.is_none_or(|value| value > most))?;
    Some(match value.replace(most) {
        Some(wanted) => format!("{key} is {most}, not {wanted}"),
        None => format!("{key} is {most}"),
    })
}
