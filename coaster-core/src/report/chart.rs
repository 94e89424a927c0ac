//! Counts over time, as inline SVG of a bounded size.

use std::time::Duration;

use coaster_engine::units::Span;
use maud::{Markup, html};

const WIDTH: f64 = 900.0;
const LEFT: f64 = 60.0;
const PLOT: f64 = WIDTH - LEFT - 30.0;
/// A curve has so many steps, however many things it counts.
const STEPS: usize = 400;
const COLOURS: [&str; 4] = ["#9db4cc", "#1f6fb2", "#c8442f", "#d9a21b"];

/// The mean number of things present in each step of a span of time.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Curve {
    start: f64,
    step: f64,
    /// The change in the count at each step's start. An edge within a step is shared out.
    changes: Vec<f64>,
}

impl Curve {
    pub fn new(start: f64, end: f64) -> Curve {
        Curve { start, step: (end - start).max(1e-3) / STEPS as f64, changes: vec![0.0; STEPS + 2] }
    }

    pub fn add(&mut self, from: f64, to: f64, count: f64) {
        for (time, change) in [(from, count), (to.max(from), -count)] {
            let place = ((time - self.start) / self.step).clamp(0.0, STEPS as f64);
            self.changes[place as usize] += change * (1.0 - place.fract());
            self.changes[place as usize + 1] += change * place.fract();
        }
    }

    fn values(&self) -> Vec<f64> {
        let sums = self.changes[..STEPS].iter().scan(0.0, |sum, change| {
            *sum += change;
            Some(f64::max(*sum, 0.0))
        });
        sums.collect()
    }
}

/// The first of 1, 2, 5, 10, 20… that is not below `least`.
fn round_up(least: f64) -> f64 {
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0]
        .into_iter()
        .map(|digit| digit * power)
        .find(|&step| step >= least)
        .unwrap_or(10.0 * power)
}

/// Draws curves over one span of time, each later one in front.
pub fn timeline(caption: &str, curves: &[(&str, &Curve)], height: f64) -> Markup {
    let values: Vec<Vec<f64>> = curves.iter().map(|(_, curve)| curve.values()).collect();
    let most = values.iter().flatten().copied().fold(1.0, f64::max) - 1e-6;
    let rise = round_up((most / (height / 40.0)).max(1.0));
    let (lines, span) =
        ((most / rise).ceil(), curves.first().map_or(1.0, |(_, curve)| curve.step * STEPS as f64));
    let unit = [3600.0, 60.0, 1.0].into_iter().find(|unit| span / 8.0 >= *unit).unwrap_or(1.0);
    let tick = unit * round_up(span / 8.0 / unit);
    let y = |value: f64| format!("{:.1}", 8.0 + height * (1.0 - value / (lines * rise)));
    let path = |values: &[f64]| {
        let steps = values.iter().enumerate().map(|(step, &value)| {
            format!("V{}H{:.1}", y(value), LEFT + PLOT * (step + 1) as f64 / STEPS as f64)
        });
        format!("M{LEFT},{}{}V{}Z", y(0.0), steps.collect::<String>(), y(0.0))
    };
    html! {
        figure {
            figcaption {
                (caption)
                @for ((name, _), colour) in curves.iter().zip(COLOURS) { span.key style={ "background:" (colour) } {} (name) }
            }
            svg viewBox={ "0 0 " (WIDTH) " " (height + 28.0) } role="img" aria-label=(caption) {
                @for value in (0..=lines as u32).map(|line| f64::from(line) * rise) {
                    line x1=(LEFT) x2=(LEFT + PLOT) y1=(y(value)) y2=(y(value)) stroke="#dde2e8" {}
                    text x=(LEFT - 6.0) y=(y(value)) dy="4" text-anchor="end" { (value) }
                }
                @for (values, colour) in values.iter().zip(COLOURS) { path d=(path(values)) fill=(colour) {} }
                @for time in (0..=(span / tick) as u32).map(|count| f64::from(count) * tick) {
                    text x={ (format!("{:.1}", LEFT + PLOT * time / span)) } y=(height + 24.0) text-anchor="middle" { (Span(Duration::from_secs_f64(time))) }
                }
            }
        }
    }
}

/// One bar for each count, with its name before it.
pub(crate) fn bars(caption: &str, counts: impl IntoIterator<Item = (String, u64)>) -> Markup {
    let counts: Vec<(String, u64)> = counts.into_iter().collect();
    let most = counts.iter().map(|(_, count)| *count).fold(1, u64::max) as f64;
    html! {
        svg viewBox={ "0 0 " (WIDTH) " " (22 * counts.len().max(1)) } role="img" aria-label=(caption) {
            @for (row, (name, count)) in counts.iter().enumerate() {
                @let length = (*count as f64 / most * (WIDTH - 230.0)).ceil();
                text x="124" y=(22 * row + 15) text-anchor="end" { (name) }
                rect x="130" y=(22 * row + 2) width=(length) height="17" fill=(COLOURS[1]) {}
                text x=(136.0 + length) y=(22 * row + 15) { (count) }
            }
        }
    }
}
