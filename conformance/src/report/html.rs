//! The findings as one page, with a ramp-up curve and each node's packing over time.

use coaster_core::report::chart::{Curve, timeline};
use coaster_core::report::page;
use maud::{Markup, html};

use super::document::{Lines, Report};
use crate::checks::{Row, Verdict, packing};
use crate::suite::pool::Pool;
use crate::suite::probe::Probe;
use crate::suite::{Subject, Suite};

fn charts(subject: &Subject, pool: &Pool) -> Markup {
    let end = pool.window.1;
    let curves = |nodes: &[&(Vec<&Probe>, u32)]| {
        let [mut granted, mut running] = [(); 2].map(|()| Curve::new(pool.began, end));
        for (probes, cores) in nodes {
            granted.add(
                probes.iter().map(|probe| probe.job_began).fold(end, f64::min),
                end,
                f64::from(*cores),
            );
            probes.iter().for_each(|probe| running.add(probe.start, probe.end, 1.0));
        }
        (granted, running)
    };
    let draw = |caption: &str, (granted, running): (Curve, Curve), height| {
        timeline(caption, &[("cores granted", &granted), ("tasks running", &running)], height)
    };
    let nodes = packing::nodes(pool, subject);
    html! {
        h2 { "Ramp-up on " (subject.site.name) }
        (draw("All nodes, since the command began", curves(&nodes.values().collect::<Vec<_>>()), 180.0))
        h2 { "Packing on " (subject.site.name) }
        @for (name, node) in &nodes { (draw(name, curves(&[node]), 70.0)) }
    }
}

fn facts(lines: &Lines) -> Markup {
    html! {
        table.facts {
            @for group in lines.chunk_by(|a, b| a.0 == b.0) {
                tr {
                    th class=[(group[0].0 == "regression").then_some("fail")] { (group[0].0) }
                    td { @for (_, line) in group { div { (line) } } }
                }
            }
        }
    }
}

pub(crate) fn html(report: &Report, suite: &Suite) -> String {
    let body = html! {
        p class=(report.verdict(None).name()) { strong { (report.summary(None)) } }
        (facts(&report.run_lines()))
        @for site in &report.sites {
            h2 { "Site " (site.name) }
            (facts(&[site.lines(), site.scope()].concat()))
        }
        @if report.baseline.is_some() { h2 { "Since the baseline" } (facts(&report.baseline_lines())) }
        h2 { "Checks" }
        table {
            tr { th { "Check" } th { "Site" } th { "Verdict" } th { "Measured" } }
            @for Row { name, site, finding, applies } in &report.checks {
                tr {
                    td style="white-space: nowrap" { (name) }
                    td { (site) }
                    td class=(if *applies { finding.verdict.name() } else { "note".to_owned() }) { (finding.verdict.name()) }
                    td {
                        @if *applies {
                            details open[finding.verdict != Verdict::Pass] {
                                summary { (finding.measured) }
                                @for (label, line) in finding.details() { pre { span.note { (label) ": " } (line) } }
                            }
                        } @else { span.note { (finding.measured) } }
                    }
                }
            }
        }
        h2 { "Load on the scheduler, this host and the file system" }
        (facts(&report.load_lines()))
        @for subject in &suite.subjects {
            @if let Some(Ok(pool)) = subject.pool.get() { (charts(subject, pool)) }
        }
        @for site in report.sites.iter().filter(|site| !site.pilot_script.is_empty()) {
            h2 { "Pilot script of " (site.name) }
            pre { (site.pilot_script) }
        }
    };
    page("Coaster conformance report", &body)
}
