use std::collections::BTreeSet;

use coaster_engine::text::count;
use coaster_engine::units::Span;
use regex_lite::Regex;

use super::{Check, Finding, of_pool};
use crate::suite::about::JobLimit;
use crate::suite::pool::Pool;
use crate::suite::{Need, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    needs: &[Need::Admission, Need::Pool, Need::Facts],
    ..of_pool(
        "accounting",
        "the account, queue and QOS that pay are the ones meant, and the site's limits",
        judge,
    )
};

/// A fact of the tasks, with Slurm's variable and the options that set it.
const PAYERS: [(&str, &str, &[&str]); 3] = [
    ("account", "SBATCH_ACCOUNT", &["--account", "-A"]),
    ("queue", "SBATCH_PARTITION", &["--partition", "-p", "-q"]),
    ("qos", "SBATCH_QOS", &["--qos", "-q"]),
];

/// What the site's key says, or else its directives, or else the user's profile.
fn meant(subject: &Subject, name: &str, variable: &str, options: &[&str]) -> Option<String> {
    let (site, is_slurm) = (&subject.site, subject.site.scheduler.name() == "slurm");
    let key = subject.given.keys.get(name).and_then(|value| value.as_str()).map(String::from);
    // On Slurm `-q` is the QOS, and elsewhere the queue, and `-p` a priority.
    let is_its_own = |option: &&&str| match **option {
        "-q" => is_slurm == (name == "qos"),
        "-p" => is_slurm,
        _ => true,
    };
    let options = Vec::from_iter(options.iter().filter(is_its_own).copied()).join("|");
    let directive = Regex::new(&format!(r"(?:^|\s)(?:{options})[= ]*(\w[^\s]*)")).ok()?;
    let given =
        site.directives.iter().rev().find_map(|line| Some(directive.captures(line)?[1].to_owned()));
    let inherited = std::env::var(variable).ok().filter(|_| is_slurm && site.ssh.is_none());
    key.or(given).or(inherited).filter(|value| !value.is_empty())
}

/// Each value, with a node that saw it. PBS tells its jobs no account.
fn charged<'a>(pool: &'a Pool, name: &str) -> Trial<Vec<(&'a str, &'a str)>> {
    let mut known = BTreeSet::new();
    let seen = pool.facts()?.iter().filter_map(|sight| {
        let job = pool.jobs.iter().find(|job| job.pilot == Some(sight.pilot));
        let listed = job.and_then(|job| job.account.as_deref()).filter(|_| name == "account");
        Some((sight.text(name).or(listed)?, &*sight.node))
    });
    Ok(seen.filter(|(value, _)| known.insert(*value)).collect())
}

fn is_as_meant(subject: &Subject, meant: &str, charged: &str) -> bool {
    meant.split(',').filter_map(|name| name.split('@').next()).any(|name| {
        let is_routing = subject.about().setting(&format!("{name}.queue_type")).starts_with("Rout");
        name.eq_ignore_ascii_case(charged) || name.is_empty() || name.contains('*') || is_routing
    })
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    subject.needs_a_scheduler()?;
    let (pool, site) = (suite.pool(subject)?, &subject.site);
    let mut finding = Finding::new(
        "",
        "what the site's keys and your SBATCH_ variables say, within the site's limits",
    );
    let (mut words, mut scopes) = (Vec::new(), Vec::new());
    for (name, variable, options) in PAYERS {
        let meant = meant(subject, name, variable, options);
        let charged = charged(pool, name)?;
        words.extend(charged.iter().map(|(value, _)| format!("{name} {value}")));
        scopes.extend(charged.iter().map(|(value, _)| (name, (*value).to_owned())));
        let Some(meant) = meant.filter(|_| site.submit.is_none()) else { continue };
        let is_skipped = site.skip_directives.iter().any(|it| {
            options.iter().any(|option| option.trim_matches('-') == it.trim_matches('-'))
        });
        let is_overridden = subject.given.keys.contains_key(name)
            && site
                .directives
                .iter()
                .any(|line| options.iter().any(|option| line.contains(option)));
        match charged.iter().find(|(value, _)| !is_as_meant(subject, &meant, value)) {
            Some((value, node)) => {
                finding = finding.fail(format!(
                    "the job on {node} ran under the {name} {value}, and not {meant}"
                ));
                let bare = Vec::from_iter(
                    options
                        .iter()
                        .take(1)
                        .map(|it| it.trim_matches('-'))
                        .chain(options.iter().copied()),
                );
                finding = match () {
                    () if is_skipped => finding.drop_lines("skip_directives", &site.skip_directives, &bare),
                    () if is_overridden => finding.drop_lines("directives", &site.directives, options),
                    () if name == "qos" => finding.fail("a filter of the site's changes it; ask why, or name that one in `directives`"),
                    () => finding.fail("a filter of the site's changes it; ask why, or if that is right, say so").set(name, *value),
                };
            }
            None if charged.is_empty() => {
                finding = finding
                    .warn(format!("the scheduler records no {name}, although {meant} was named"))
                    .remove(name);
            }
            None => {}
        }
    }
    words.extend(charged(pool, "project")?.iter().map(|(value, _)| format!("project {value}")));
    finding.measured =
        if words.is_empty() { "the scheduler names no payer".to_owned() } else { words.join(", ") };
    let applies =
        |limit: &&JobLimit| limit.scope.as_ref().is_none_or(|scope| scopes.contains(scope));
    let listed = subject.about().job_limits.iter().filter(applies);
    let listed = listed.map(|limit| (limit.most, limit.name.clone()));
    let limit = listed.chain(limits_met(suite, subject, pool)?).min();
    Ok(judge_wishes(judge_job_limit(finding, subject, limit), subject))
}

/// Limits that the trials ran into.
fn limits_met(suite: &Suite, subject: &Subject, pool: &Pool) -> Trial<Vec<(u32, String)>> {
    let admission = suite.admission(subject)?;
    let refusing = "the site refused more".to_owned();
    let held = pool.jobs.iter().find(|job| job.is_held_by_a_limit());
    let running = pool.jobs.iter().filter(|job| job.cores.is_some()).count() as u32;
    let limits = [
        admission.is_at_limit.then(|| (admission.listed.len() as u32, refusing.clone())),
        pool.is_at_job_limit.then_some((pool.jobs.len() as u32, refusing)),
        held.map(|job| (running, job.reason.clone())),
    ];
    Ok(limits.into_iter().flatten().collect())
}

fn judge_job_limit(finding: Finding, subject: &Subject, limit: Option<(u32, String)>) -> Finding {
    let Some((most, name)) = limit else { return finding.but("no limit on jobs was found") };
    let finding = finding
        .but(format!("at most {} ({name})", count(most, "job")))
        .figure("job_limit", f64::from(most));
    match subject.capacity.max_pilots {
        pilots if pilots > most => finding
            .warn(format!("of `max_pilots` ({pilots}), the site refuses or holds back all but {most}; for more nodes raise `max_nodes`"))
            .set("max_pilots", most.max(1)),
        _ => finding,
    }
}

/// Coaster fits these to the queue, so a run has less than its file says.
fn judge_wishes(mut finding: Finding, subject: &Subject) -> Finding {
    let (site, capacity) = (&subject.site, &subject.capacity);
    let is_given = |key: &str| subject.given.keys.contains_key(key);
    if let Some(time) =
        capacity.pilot_time.filter(|&it| is_given("pilot_time") && it < site.pilot_time.0)
    {
        let advice = format!(
            "`pilot_time` is {}, and the queue allows {}, so no longer task can finish; lower it, or choose another `queue`",
            site.pilot_time,
            Span(time)
        );
        finding = finding.warn(advice).set("pilot_time", Span(time).to_string());
    }
    let sizes = [
        ("max_nodes", Some(site.max_nodes), Some(capacity.max_nodes)),
        ("cores_per_node", site.cores_per_node, capacity.cores),
    ];
    for (key, wanted, most) in sizes {
        if let Some((wanted, most)) = wanted.zip(most).filter(|(wanted, most)| wanted.get() > *most)
        {
            finding = finding
                .warn(format!("`{key}` is {wanted}, and the site allows {most}"))
                .set(key, most);
        }
    }
    finding.because(capacity.remarks.iter().chain(&capacity.warnings).cloned())
}
