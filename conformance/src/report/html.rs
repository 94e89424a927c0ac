//! The findings as one page, with a ramp-up curve and each node's packing over time.

use coaster_core::report::chart::{Curve, timeline};
use coaster_core::report::page;
use maud::{Markup, html};

use super::{details, summary};
use crate::checks::{Row, Verdict, packing};
use crate::suite::pool::Pool;
use crate::suite::probe::Probe;
use crate::suite::{Subject, Suite};

const NODES_SHOWN: usize = 16;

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
        @for (name, node) in nodes.iter().take(NODES_SHOWN) { (draw(name, curves(&[node]), 70.0)) }
        @if nodes.len() > NODES_SHOWN { p.note { (nodes.len() - NODES_SHOWN) " more nodes are not shown." } }
    }
}

pub(crate) fn html(rows: &[Row], suite: &Suite) -> String {
    let body = html! {
        p { strong { (summary(rows)) } }
        table {
            tr { th { "Check" } th { "Site" } th { "Verdict" } th { "Measured" } }
            @for Row { name, site, finding, applies } in rows {
                tr {
                    td style="white-space: nowrap" { (name) }
                    td { (site) }
                    td class=(finding.verdict.name()) { (finding.verdict.name()) }
                    td {
                        @if *applies {
                            details open[matches!(finding.verdict, Verdict::Fail | Verdict::Warn)] {
                                summary { (finding.measured) }
                                @for (label, line) in details(finding) { pre { span.note { (label) ": " } (line) } }
                            }
                        } @else { span.note { (finding.measured) } }
                    }
                }
            }
        }
        @for subject in &suite.subjects {
            @if let Some(Ok(pool)) = subject.pool.get() { (charts(subject, pool)) }
        }
    };
    page("Coaster conformance report", &body)
}
