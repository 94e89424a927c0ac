//! A benchmark's figures beside their limits.

use std::fmt::Debug;
use std::ops::RangeBounds;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

static HAS_MISSED: AtomicBool = AtomicBool::new(false);

/// Prints a row, and whether the median of its values is within the limit.
pub(crate) fn hold(
    name: &str,
    values: impl IntoIterator<Item = f64>,
    digits: usize,
    limit: impl RangeBounds<f64> + Debug,
) {
    let values = Vec::from_iter(values);
    let is_met = limit.contains(&median(values.clone()));
    HAS_MISSED.fetch_or(!is_met, Ordering::Relaxed);
    let verdict = if is_met { "within" } else { "MISSED" };
    println!("{name}: {}, {verdict} {limit:.2?}", spread(values, digits));
}

pub(crate) fn verdict() -> ExitCode {
    ExitCode::from(u8::from(HAS_MISSED.load(Ordering::Relaxed)))
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median, and the range.
pub(crate) fn spread(values: impl IntoIterator<Item = f64>, digits: usize) -> String {
    let values = Vec::from_iter(values);
    let [low, high] = [f64::min, f64::max].map(|pick| values.iter().copied().fold(f64::NAN, pick));
    format!("{:.digits$} ({low:.digits$} to {high:.digits$})", median(values))
}
