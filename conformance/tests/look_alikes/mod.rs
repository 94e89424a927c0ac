//! The table of command lines, and what real Slurm gave for each.

use std::collections::BTreeMap;

pub(crate) const COMPARE: &str = include_str!("compare");
pub(crate) const RECORDED: &str = include_str!("recorded.txt");

/// Runs `compare` with the look-alikes, on `lines`.
pub(crate) const THROUGH_PILOTS: &str = "coaster slurm --scheduler slurm --set max_nodes=2 \
    --set gpus_per_node=2 -- bash compare <lines";

pub(crate) fn lines(is_wanted: impl Fn(&str) -> bool) -> String {
    let lines =
        include_str!("table.txt").lines().filter(|it| !it.is_empty() && !it.starts_with('#'));
    lines.filter(|line| is_wanted(line)).map(|line| format!("{line}\n")).collect()
}

fn cases(transcript: &str) -> BTreeMap<&str, &str> {
    let cases = transcript.strip_prefix("$ ").unwrap_or_default().split("\n$ ");
    cases.filter_map(|case| case.trim_end().split_once('\n')).collect()
}

/// Each of these `lines` gave what is recorded.
#[track_caller]
pub(crate) fn assert_as_recorded(lines: &str, transcript: &str) {
    let (real, ours) = (cases(RECORDED), cases(transcript));
    let differing =
        lines.lines().filter(|line| !ours.contains_key(line) || ours.get(line) != real.get(line));
    let report = differing.map(|line| {
        let [real, ours] =
            [&real, &ours].map(|cases| cases.get(line).copied().unwrap_or("(nothing)"));
        format!("$ {line}\n--- recorded\n{real}\n--- now\n{ours}\n\n")
    });
    let report = String::from_iter(report);
    assert!(lines.lines().count() > 0 && report.is_empty(), "{report}");
}
