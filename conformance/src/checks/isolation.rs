use std::collections::BTreeSet;

use coaster_engine::text::count;

use super::{Check, Finding, of_pool};
use crate::suite::nodes::Sight;
use crate::suite::{Need, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    needs: &[Need::Pool, Need::Leftovers, Need::Facts],
    ..of_pool(
        "isolation",
        "no launcher's variable reaches a task, and nothing outlives its task or pilot",
        judge,
    )
};

/// Each value of a fact, with its node.
fn seen<'a>(sights: &'a [Sight], name: &'a str) -> Vec<(&'a str, &'a str)> {
    let all =
        sights.iter().flat_map(|sight| sight.all(name).iter().map(|it| (&*sight.node, it.trim())));
    all.collect()
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let (pool, site) = (suite.pool(subject)?, &subject.site);
    let (facts, aftermath) = (pool.facts()?, pool.aftermath.as_ref());
    let mut variables = seen(facts, "launcher_variable");
    let is_the_users = |name: &str| {
        let is_set_up = site.setup.iter().any(|line| line.contains(&format!("{name}=")));
        is_set_up || site.env.contains_key(name) || std::env::var_os(name).is_some()
    };
    variables.retain(|(_, name)| !is_the_users(name));
    let names = BTreeSet::from_iter(variables.iter().map(|(_, name)| *name));
    let strays = seen(facts, "stray");
    let left = aftermath.map_or(Vec::new(), |it| seen(&it.sights, "left"));
    let watched = aftermath.map_or(0, |it| it.watched);
    let after_pilots = match watched {
        0 => "the nodes could not be watched after their pilots".to_owned(),
        _ => format!("{} their pilot", left.len()),
    };
    let measured = format!(
        "{} leaked; {} processes outlived their task, and {after_pilots}",
        count(names.len() as u64, "variable"),
        strays.len()
    );
    let ended = watched.saturating_sub(aftermath.map_or(0, |it| it.sights.len()));
    let mut finding = Finding::new(measured, "none")
        .because(variables.iter().map(|(node, name)| format!("{node}: a task has {name}")))
        .because(
            strays.iter().map(|(node, command)| format!("{node}: `{command}` outlived its task")),
        )
        .because(left.iter().map(|(node, command)| {
            format!("{node}: `{command}` outlived its pilot, and was killed")
        }))
        .because(
            (watched > 0).then(|| {
                format!("the scheduler ended even a daemon on {ended} of {watched} nodes")
            }),
        );
    if let Some((node, _)) = variables.first() {
        let line = format!("unset {}", Vec::from_iter(names).join(" "));
        finding = finding
            .fail(format!("on {node}, an MPI program would take itself for a rank of the job that started its worker"))
            .add_to_setup(site, line);
    }
    if let Some(sight) = facts.iter().find(|sight| sight.text("ranks") != Some("1")) {
        finding = finding.fail(format!("on {}, a task of one core is told that it has more; remove SLURM_NTASKS, NSLOTS and PBS_NP from `env`", sight.node));
    }
    if let Some((node, _)) = strays.first() {
        finding = finding.fail(format!("on {node}, the worker cannot end all of a task's processes; ask the site whether /proc shows a user's own"));
    }
    if let Some((node, _)) = left.first() {
        finding = finding.fail(format!("on {node}, the scheduler does not end daemons; let `setup` start none, or ask the site to track jobs by cgroup"));
    }
    Ok(finding)
}
