use std::collections::BTreeSet;

use coaster_engine::site::Site;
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

/// Something that a job is charged to.
#[derive(Clone, Copy)]
struct Payer {
    /// As the tasks tell it. But for `qos`, it is the site's key too.
    name: &'static str,
    /// Slurm's.
    variable: &'static str,
    slurm_options: &'static str,
    other_options: &'static str,
}

const PAYERS: [Payer; 3] = [
    Payer {
        name: "account",
        variable: "SBATCH_ACCOUNT",
        slurm_options: "--account|-A",
        other_options: "-A",
    },
    Payer {
        name: "queue",
        variable: "SBATCH_PARTITION",
        slurm_options: "--partition|-p",
        other_options: "-q",
    },
    Payer {
        name: "qos",
        variable: "SBATCH_QOS",
        slurm_options: "--qos|-q",
        other_options: "--qos",
    },
];

impl Payer {
    fn options(self, site: &Site) -> &'static str {
        if site.scheduler.name() == "slurm" { self.slurm_options } else { self.other_options }
    }

    /// The value that a directive gives it.
    fn in_directive(self, site: &Site, line: &str) -> Option<String> {
        let option =
            Regex::new(&format!(r"(?:^|\s)(?:{})[= ]*(\w\S*)", self.options(site))).ok()?;
        Some(option.captures(line)?[1].to_owned())
    }

    /// What the site's key says, or else its directives, or else the user's profile.
    fn meant(self, subject: &Subject) -> Option<String> {
        let site = &subject.site;
        let key = subject.given.keys.get(self.name).and_then(|it| it.as_str()).map(String::from);
        let given = site.directives.iter().rev().find_map(|line| self.in_directive(site, line));
        let inherits = site.scheduler.name() == "slurm" && site.ssh.is_none();
        let inherited = std::env::var(self.variable).ok().filter(|_| inherits);
        key.or(given).or(inherited).filter(|value| !value.is_empty() && site.submit.is_none())
    }

    /// For a job that was charged to `value` in place of what was meant.
    fn cure(self, finding: Finding, subject: &Subject, value: &str) -> Finding {
        let site = &subject.site;
        let is_skipped = |it: &str| {
            self.options(site).split('|').any(|own| own.trim_matches('-') == it.trim_matches('-'))
        };
        let overrides = |line: &str| self.in_directive(site, line).is_some();
        if site.skip_directives.iter().any(|it| is_skipped(it)) {
            finding.drop_lines("skip_directives", &site.skip_directives, is_skipped)
        } else if subject.given.keys.contains_key(self.name)
            && site.directives.iter().any(|it| overrides(it))
        {
            finding.drop_lines("directives", &site.directives, overrides)
        } else if self.name == "queue" {
            finding
                .fail("a filter of the site's changes it; ask why, or if that is right, say so")
                .set("queue", value)
        } else {
            finding.fail(format!(
                "a filter of the site's changes it; ask why, or if that is right, name {value}"
            ))
        }
    }
}

/// Each value, with a node that saw it. PBS tells its jobs no account.
fn charged<'a>(pool: &'a Pool, name: &str) -> Trial<Vec<(&'a str, &'a str)>> {
    let mut known = BTreeSet::new();
    let seen = pool.facts()?.iter().filter_map(|sight| {
        let job = pool.jobs.iter().find(|job| job.pilot == Some(sight.pilot));
        let listed = job.and_then(|job| match name {
            "account" => job.account.as_deref(),
            "queue" => Some(&*job.partition).filter(|queue| !queue.is_empty()),
            _ => None,
        });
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
    let pool = suite.pool(subject)?;
    let mut finding = Finding::new(
        "",
        "what the site's keys and your SBATCH_ variables say, within the site's limits",
    );
    let (mut words, mut scopes) = (Vec::new(), Vec::new());
    for payer @ Payer { name, .. } in PAYERS {
        let mut charged = charged(pool, name)?;
        words.extend(charged.iter().map(|(value, _)| format!("{name} {value}")));
        scopes.extend(charged.iter().map(|(value, _)| (name, (*value).to_owned())));
        let Some(meant) = payer.meant(subject) else { continue };
        // Grid Engine charges the project of that name, if there is one.
        if name == "account" && !subject.about().setting(&format!("project.{meant}")).is_empty() {
            charged.extend(self::charged(pool, "project")?);
        }
        match charged.iter().find(|(value, _)| !is_as_meant(subject, &meant, value)) {
            Some((value, node)) => {
                let advice =
                    format!("the job on {node} ran under the {name} {value}, and not {meant}");
                finding = payer.cure(finding.fail(advice), subject, value);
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
            "`pilot_time` is {}, and the queue allows {}, so a task longer than that cannot finish; lower it, or choose another `queue`",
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
