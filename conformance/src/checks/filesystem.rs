use coaster_engine::site::Staging;
use coaster_engine::units::Bytes;

use super::{Check, Finding, gathered, of_pool};
use crate::suite::files::{Filesystem, LONGEST_LAG};
use crate::suite::nodes::Sight;
use crate::suite::{Need, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    needs: &[Need::Pool, Need::Filesystem, Need::Facts],
    is_timed: true,
    ..of_pool(
        "filesystem",
        "how late a new file shows, the cost of creating files, and the room in $TMPDIR",
        judge,
    )
};

/// The seconds for which a worker looks for a task's input.
const PATIENCE: f64 = 10.0;
const MOST_MILLIS: f64 = 20.0;
const LEAST_ROOM: u64 = 100 << 20;

fn room(sight: &Sight) -> u64 {
    sight.number::<u64>("tmp_kibibytes").unwrap_or(0) << 10
}

/// To the roomiest of the usual places.
pub(super) fn move_tmpdir(finding: Finding, subject: &Subject, sight: &Sight) -> Finding {
    let places = sight.all("scratch").iter().rev().filter_map(|fact| {
        let (kibibytes, place) = fact.split_once(' ')?;
        Some((kibibytes.parse::<u64>().ok()? << 10, place))
    });
    match places.filter(|&(bytes, _)| bytes >= LEAST_ROOM).max_by_key(|&(bytes, _)| bytes >> 30) {
        Some((_, place)) => finding.add_to_setup(&subject.site, format!("export TMPDIR={place}")),
        None => finding,
    }
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let pool = suite.pool(subject)?;
    let Filesystem { lags, alone, together } = gathered(pool.filesystem.as_ref())?;
    let fullest = gathered(pool.facts()?.iter().min_by_key(|sight| room(sight)))?;
    let lag_of = |(_, lag): &&(String, Option<f64>)| lag.unwrap_or(LONGEST_LAG.into());
    let latest = lags.iter().max_by(|a, b| lag_of(a).total_cmp(&lag_of(b)));
    let slowest = together.iter().max_by(|a, b| a.1.total_cmp(&b.1));
    let millis = |seconds: Option<f64>| seconds.map(|seconds| 1000.0 * seconds);
    let (alone, crowded) = (millis(*alone), millis(slowest.map(|(_, seconds)| *seconds)));
    let late =
        |lag: &Option<f64>| lag.map_or(format!("over {LONGEST_LAG} s"), |it| format!("{it:.1} s"));
    let cost =
        |millis: Option<f64>| millis.map_or("over 200 ms".to_owned(), |it| format!("{it:.1} ms"));
    let shared = latest.map_or("the nodes do not see the directory".to_owned(), |(_, lag)| {
        let (lag, workers) = (late(lag), lags.len());
        format!(
            "a new file shows in {lag}; one costs {}, and {} with {workers} at it",
            cost(alone),
            cost(crowded)
        )
    });
    let expected = format!(
        "within {PATIENCE} s; under {MOST_MILLIS} ms a file; {} in $TMPDIR",
        Bytes(LEAST_ROOM)
    );
    let mut finding =
        Finding::new(format!("{shared}; {} in $TMPDIR", Bytes(room(fullest))), expected)
            .figure("lag_seconds", latest.map(|it| lag_of(&it)))
            .figure("create_milliseconds", crowded)
            .figure("tmpdir_mebibytes", (room(fullest) >> 20) as f64)
            .because(
                lags.iter()
                    .map(|(node, lag)| format!("{node}: a new file showed after {}", late(lag))),
            )
            .because(together.iter().map(|(node, seconds)| {
                format!("{node}: {:.1} ms to create a file", 1000.0 * seconds)
            }))
            .because([format!(
                "{}: {} free in {}",
                fullest.node,
                Bytes(room(fullest)),
                fullest.text("tmpdir").unwrap_or_default()
            )]);
    if let Some((node, _)) =
        latest.filter(|it| lag_of(it) > PATIENCE && subject.site.staging() == Staging::Shared)
    {
        let advice = format!(
            "on {node}, a task would fail for an input that was made just before it; have declared files copied"
        );
        finding = finding.fail(advice).set("staging", "copy");
    }
    if room(fullest) < LEAST_ROOM {
        let advice = format!(
            "on {}, $TMPDIR has no room for tasks' files; export another in `setup`",
            fullest.node
        );
        finding = move_tmpdir(finding.fail(advice), subject, fullest);
    }
    if latest.is_some() && crowded.is_none_or(|millis| millis > MOST_MILLIS) {
        finding = finding.warn("new files are dear in the shared directory; let tasks print their results, or work in $TMPDIR");
    }
    Ok(finding)
}
