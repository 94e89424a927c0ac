//! The site keys whose meaning depends on the schedulers.

use coaster_engine::problem::{Problem, Result, unknown};
use coaster_engine::site::Site;

use super::common::Directives;
use super::list::{all, launcher_names, launchers, named, names};

/// The values that a key takes, if the schedulers name them.
pub(crate) fn words_for(key: &str) -> Option<Vec<&'static str>> {
    if key == "scheduler" {
        return Some(names());
    }
    let mut keys = all().flat_map(|scheduler| scheduler.dialect().keys);
    keys.find(|(name, words)| *name == key && !words.is_empty()).map(|(_, words)| words.to_vec())
}

/// Whether the site's scheduler has this among its own keys.
pub(crate) fn takes_key(site: &Site, key: &str) -> bool {
    named(&site.scheduler).is_some_and(|it| it.dialect().keys.iter().any(|own| own.0 == key))
}

/// Spells the site's launcher our way, and derives its customs. They go stale when its scheduler or
/// its directives change.
pub(crate) fn complete(mut site: Site) -> Result<Site> {
    if let Some(text) = &site.launcher {
        let (word, known) = (text.trim().trim_end_matches(" -inherit"), launcher_names());
        match known.iter().find(|name| name.eq_ignore_ascii_case(word)) {
            Some(&name) => site.launcher = Some(name.to_owned()),
            // Shell text that starts the words after it once on each node.
            None if word.contains([' ', '/']) => {}
            None => return Err(unknown("value", word, known)),
        }
    }
    if let Some(scheduler) = named(&site.scheduler) {
        site.customs = scheduler.customs(&site);
        site.customs.has_arrays = scheduler.dialect().index_variable.is_some();
        site.customs.takes_memory_requests &= !Directives::of(&site).name_memory();
    } else if site.is_batch() {
        return Err(unknown("scheduler", site.scheduler.name(), names()));
    }
    Ok(site)
}

/// What the site's scheduler cannot honour.
pub(crate) fn problems(site: &Site) -> Vec<Problem> {
    let Some(scheduler) = named(&site.scheduler) else { return Vec::new() };
    let (mut problems, dialect) = (scheduler.problems(site), scheduler.dialect());
    if let Some(name) = &site.launcher
        && !dialect.launchers.iter().any(|own| own.name == name)
        && let Some(owner) = launchers().find(|it| it.name == name).and_then(|it| it.owner)
    {
        let what =
            format!("this `launcher` belongs to {owner}, and scheduler is \"{}\"", dialect.name);
        problems.push(Problem::new(what).remedy("remove `launcher`"));
    }
    problems
}
