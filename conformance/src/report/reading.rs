//! Reading a `--json` file of this release or an earlier one.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use coaster_core::decoding::decoded;
use coaster_engine::problem::{At, Problem, Result};
use regex_lite::Regex;
use serde::Deserialize;

use super::document::{FORMAT, Report, SiteReport};

const LARGEST_FILE: u64 = 64 << 20;

/// Where the first release gave a figure in words only: the check, the figure, and those words.
const IN_WORDS: [(&str, &str, &str); 9] = [
    ("submit-rate", "submit_seconds", r"directly, singly: ([\d.]+) a second"),
    ("submit-rate", "pilots_a_second", r"([\d.]+) pilots a second"),
    ("throughput", "tasks_a_second", r"(\d+) tasks a second"),
    ("ramp-up", "first_slot_seconds", r"1 slot in ([\d.]+) s"),
    ("ramp-up", "all_slots_seconds", r"all \d+ in ([\d.]+) s"),
    ("ramp-up", "queue_seconds", r"the queue ([\d.]+) s"),
    ("ramp-up", "worker_start_seconds", r"the worker's start ([\d.]+) s"),
    ("packing", "tasks_a_node", r"(\d+) at once on"),
    ("staging", "file_milliseconds", r"([\d.]+) ms a file"),
];

pub(crate) fn read(path: &Path) -> Result<Report> {
    let text =
        File::open(path).and_then(|it| io::read_to_string(decoded(it).take(LARGEST_FILE + 1)));
    text.map_err(|error| Problem::new(error).remedy("name a file that --json wrote"))
        .and_then(|text| parse(&text))
        .at(path.display())
}

fn parse(text: &str) -> Result<Report> {
    #[derive(Deserialize)]
    struct Heading {
        format: u32,
    }
    let wrong = |what: String| Problem::new(what).remedy("name a whole file that --json wrote");
    if text.len() as u64 > LARGEST_FILE {
        return Err(wrong("larger than the limit of 64 MiB for a report".to_owned()));
    } else if text.trim().is_empty() {
        return Err(wrong("it is empty".to_owned()));
    } else if !text.trim_start().starts_with('{') {
        return Err(wrong("it is not a JSON report".to_owned()));
    } else if let Ok(Heading { format }) = serde_json::from_str(text)
        && format > FORMAT
    {
        let what =
            format!("a later release wrote it, in format {format}, and this one reads {FORMAT}");
        return Err(
            Problem::new(what).remedy("upgrade Coaster, or write the file again with this release")
        );
    }
    let mut report: Report = serde_json::from_str(text).map_err(|error| {
        wrong(format!("it is {}: {error}", if error.is_eof() { "cut short" } else { "damaged" }))
    })?;
    if report.checks.is_empty() {
        return Err(wrong("it holds no check".to_owned()));
    }
    for row in &mut report.checks {
        if report.sites.iter().all(|site| site.name != row.site) {
            report.sites.push(SiteReport { name: row.site.clone(), ..SiteReport::default() });
        }
        let words = format!("{}\n{}", row.finding.measured, row.finding.evidence.join("\n"));
        for (_, name, pattern) in
            IN_WORDS.iter().filter(|it| report.format == 0 && it.0 == row.name)
        {
            let number =
                Regex::new(pattern)?.captures(&words).and_then(|it| it[1].parse::<f64>().ok());
            let value = number.map(|it| if *name == "submit_seconds" { it.recip() } else { it });
            row.finding
                .figures
                .extend(value.filter(|it| it.is_finite()).map(|it| ((*name).to_owned(), it)));
        }
    }
    Ok(report)
}
