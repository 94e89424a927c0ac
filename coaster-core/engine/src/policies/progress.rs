//! The one rule for progress. While tasks wait and none runs, the run says why; and a pilot that
//! comes and goes without running a task counts against its site, whatever the cause.

use std::time::Duration;

use coaster_protocol::PilotId;

use super::status::{first_for, status};
use crate::model::{Action, Problem};
use crate::parts::{Parts, Standstill};

/// Begins what is said of a run in which no task can start.
pub const STALLED: &str = "no task can start yet";

/// A standstill is told after this long, and again when its reason changes.
const PATIENCE: Duration = Duration::from_secs(5);

/// After this long it is a warning, once, which `--quiet` does not hide.
const LONG: Duration = Duration::from_secs(30);

pub(crate) fn review(parts: &mut Parts) {
    let known = parts.lifecycle.replace_standstill(None);
    if !parts.lifecycle.is_running() || parts.queued() == 0 || parts.under_way() > 0 {
        return;
    }
    let fresh = || Standstill {
        since: parts.now(),
        told: String::new(),
        next_telling: parts.now() + PATIENCE,
        has_warned: false,
    };
    let mut standstill = known.unwrap_or_else(fresh);
    let age = parts.now().since(standstill.since);
    let is_long = age >= LONG && !standstill.has_warned;
    if is_long || parts.now() >= standstill.next_telling {
        let sites = status(parts).sites.into_iter();
        let reasons =
            sites.filter_map(|site| Some(format!("site {}: {}", site.name, site.waiting?)));
        let why = format!("{STALLED}: {}", Vec::from_iter(reasons).join("\n  "));
        if is_long || why != standstill.told {
            parts.effects.push(if is_long { Action::Warn } else { Action::Tell }(why.clone()));
            // A reason that keeps changing must not fill the log.
            standstill.next_telling = parts.now() + (age / 4).max(PATIENCE);
            standstill.has_warned |= is_long;
            standstill.told = why;
        }
    }
    parts.lifecycle.replace_standstill(Some(standstill));
}

/// For a pilot that is on its way out, if it has run no task.
pub(super) fn blame_for_no_task(parts: &mut Parts, id: PilotId, why: Problem) {
    if let Some(pilot) = parts.sites.pilot(id)
        && !pilot.has_run_task
        && parts.lifecycle.starts_tasks()
        && !parts.is_capped(pilot.site)
        && first_for(parts, pilot.site).is_some()
    {
        parts.sites.pilot_ran_no_task(
            id,
            why.at(format_args!("pilot {id} ran no task")),
            &mut parts.effects,
        );
    }
}
