//! Who ran what, where and when, and how far the verdict reaches.

use std::collections::BTreeSet;
use std::process::Command;

use coaster_engine::text::{count, quote_all};
use coaster_engine::units::Span;
use regex_lite::Regex;

use super::document::{FORMAT, Load, Report, Run, SiteReport};
use crate::checks::{CHECKS, Row, Verdict};
use crate::suite::probe::peak;
use crate::suite::script::{self, Script};
use crate::suite::{Subject, Suite};

pub(crate) fn user() -> String {
    let printed = Command::new("id").arg("-un").output().map(|it| it.stdout).unwrap_or_default();
    String::from_utf8_lossy(&printed).trim().to_owned()
}

pub(crate) fn report(
    suite: &Suite,
    checks: Vec<Row>,
    began: jiff::Timestamp,
    mock: Option<String>,
) -> Report {
    let sites = suite.subjects.iter().map(|subject| site(suite, subject, &checks)).collect();
    let run = Run {
        date: began.strftime("%Y-%m-%dT%H:%M:%SZ").to_string(),
        seconds: jiff::Timestamp::now().duration_since(began).unsigned_abs().as_secs(),
        user: user(),
        host: coaster_protocol::access::host_name(),
        directory: std::env::current_dir().unwrap_or_default().display().to_string(),
        coaster: env!("CARGO_PKG_VERSION").to_owned(),
        kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
        mock,
    };
    Report { format: FORMAT, run, sites, load: load(suite), checks, baseline: None }
}

fn site(suite: &Suite, subject: &Subject, rows: &[Row]) -> SiteReport {
    let mut one_pilot = subject.settings.clone();
    one_pilot
        .keys
        .extend(subject.given.keys.clone().into_iter().filter(|(key, _)| key == "directives"));
    one_pilot.keys.insert("max_pilots".to_owned(), 1.into());
    let script = subject.site.is_batch().then(|| script::of(suite, one_pilot).ok()?).flatten();
    let settings = subject.given.keys.iter().map(|(key, value)| match value.as_table() {
        // They may be secrets.
        Some(env) => (
            key.clone(),
            format!(
                "{{ {} }}",
                Vec::from_iter(env.keys().map(|name| format!("{name} = …"))).join(", ")
            ),
        ),
        None => (key.clone(), value.to_string()),
    });
    let (tried, not_tried) = scope(subject, rows);
    SiteReport {
        name: subject.site.name.clone(),
        scheduler: subject.site.scheduler.name().to_owned(),
        scheduler_version: subject.about().version.clone(),
        cluster: subject.about().cluster.clone(),
        settings: settings.collect(),
        request: script.as_ref().map(request).unwrap_or_default(),
        pilot_script: script.map(|script| script.whole).unwrap_or_default(),
        spent: subject.spent.get(),
        tried,
        not_tried,
    }
}

/// The options that give a pilot its size and its payer, which are the same in every run.
fn request(script: &Script) -> String {
    let ours = concat!(
        r#"^(--(job-?name|output|no-requeue|no-kill|debuglog)|-[NoejrSwm] |-R [oe]+$|-W umask|-J "|-rn$"#,
        r"|(executable|arguments|output|pilot|queue|batch_name) |(should_)?transfer_|periodic_|job_max_",
        r"|[& ]|\((scratch_dir|file_stage_in))"
    );
    let ours = Regex::new(ours).expect("the pattern is valid");
    let options = script.header.iter().skip(1).filter_map(|line| Some(line.split_once(' ')?.1));
    let options = options.chain(script.description.iter().map(String::as_str));
    let options = Vec::from_iter(options.filter(|option| !ours.is_match(option)));
    if !options.is_empty() {
        return options.join(" ");
    }
    let words = script.command.iter().filter(|word| **word != script.path);
    let name = Regex::new("co(aster-)?[0-9a-f]{6}-1").expect("the pattern is valid");
    name.replace(&quote_all(&Vec::from_iter(words)), "NAME").into_owned()
}

fn scope(subject: &Subject, rows: &[Row]) -> (Vec<String>, Vec<String>) {
    let (capacity, mut tried, mut not_tried) = (&subject.capacity, Vec::new(), Vec::new());
    // The most pilots at once, the most nodes of one, and the longest that one asked for.
    let mut shapes = Vec::new();
    if let Some(Ok(pool)) = subject.pool.get() {
        let nodes = Vec::from_iter(BTreeSet::from_iter(pool.probes.iter().map(|it| &*it.node)));
        let pilots = pool.grants(subject).len() as u32;
        tried.push(format!(
            "{} of {}, with {} at once, on {}",
            count(pilots, "pilot"),
            count(pool.nodes_of(pool.probes[0].pilot), "node"),
            count(peak(&pool.probes), "task"),
            nodes.join(", ")
        ));
        shapes.push((pilots, pool.shape));
    }
    if let Some(Ok(steps)) = subject.steps.get()
        && let Some(step) = steps.last()
    {
        tried.push(format!("{} with {} at once", step.size(), count(step.slots, "slot")));
        shapes.push((step.running, step.shape));
    }
    if subject.site.is_batch() {
        let pilots = shapes.iter().map(|(pilots, _)| *pilots).max().unwrap_or(0);
        let nodes = shapes.iter().map(|(_, shape)| shape.nodes).max().unwrap_or(1);
        let time = shapes.iter().map(|(_, shape)| shape.time).max().unwrap_or_default();
        let beyond = [
            (capacity.max_pilots > pilots)
                .then(|| format!("{} at once", count(capacity.max_pilots, "pilot"))),
            (capacity.max_nodes > nodes)
                .then(|| format!("pilots of {}", count(capacity.max_nodes, "node"))),
            capacity.pilot_time.filter(|&it| it > time).map(|it| format!("pilots of {}", Span(it))),
        ];
        let beyond = Vec::from_iter(beyond.into_iter().flatten());
        not_tried.extend(
            (!beyond.is_empty())
                .then(|| format!("{}, which the site's settings allow", beyond.join(", "))),
        );
    }
    let has_verdict = |name: &str| {
        let mut own = rows.iter().filter(|row| row.site == subject.site.name);
        own.any(|row| row.name == name && row.finding.verdict != Verdict::Skip)
    };
    let (judged, others): (Vec<_>, Vec<_>) =
        CHECKS.iter().map(|it| it.name).partition(|it| has_verdict(it));
    tried.push(format!("{} of the {} checks", judged.len(), CHECKS.len()));
    not_tried.extend((!others.is_empty()).then(|| format!("the checks {}", others.join(", "))));
    (tried, not_tried)
}

fn load(suite: &Suite) -> Load {
    let (footprint, subjects) = (suite.footprint.borrow(), || suite.subjects.iter());
    let polls = subjects().filter(|it| it.site.is_batch()).map(|it| it.site.poll_interval.0);
    let usage = footprint.usage();
    Load {
        scheduler_calls: footprint.calls_by_program(),
        calls_in_busiest_minute: footprint.calls_in_the_busiest_minute(),
        calls_a_minute_once_running: polls
            .fold(0.0, |sum, it| sum + 60.0 / it.as_secs_f64().max(1e-3)),
        calls_by_the_suite: subjects().map(|subject| subject.own_calls.get()).sum(),
        is_partial: subjects().any(|subject| subject.site.ssh.is_some()),
        cpu_seconds: usage.cpu_seconds,
        peak_memory_bytes: usage.peak_memory,
        listeners: footprint.listeners.iter().map(ToString::to_string).collect(),
        written_bytes: usage.written,
        files: footprint.files,
        file_bytes: footprint.file_bytes,
    }
}
