//! Times and sizes, as users write and read them.

use std::fmt;
use std::ops::Add;
use std::str::FromStr;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A moment, as the time since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub Duration);

impl Time {
    /// Zero if `earlier` is later.
    pub fn since(self, earlier: Time) -> Duration {
        self.0.saturating_sub(earlier.0)
    }

    pub fn seconds(self) -> f64 {
        self.0.as_secs_f64()
    }
}

impl Add<Duration> for Time {
    type Output = Time;

    fn add(self, duration: Duration) -> Time {
        Time(self.0.saturating_add(duration))
    }
}

/// A duration from a user: `90s`, `1h30m`, `HH:MM:SS` or `D-HH:MM:SS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

const LONGEST_SPAN: Duration = Duration::from_hours(24 * 3650);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Span, String> {
        let tidy = text.trim().to_lowercase();
        let parsed = if tidy.contains(':') {
            clock_time(&tidy)
        } else {
            let relative = jiff::SpanRelativeTo::days_are_24_hours();
            let span = jiff::fmt::friendly::SpanParser::new().parse_span(&tidy);
            span.and_then(|span| span.to_duration(relative)?.try_into()).ok()
        };
        match parsed {
            Some(duration) if duration <= LONGEST_SPAN => Ok(Span(duration)),
            Some(_) => Err(format!("`{text}` is longer than the limit of ten years")),
            None => {
                let is_bare = |c: char| c.is_ascii_digit() || ":.".contains(c);
                let why = if !tidy.is_empty() && tidy.chars().all(is_bare) {
                    "is ambiguous, since schedulers disagree on its unit"
                } else {
                    "is not a duration"
                };
                Err(format!("`{text}` {why}: write it like 90s, 10m, 2h, HH:MM:SS or D-HH:MM:SS"))
            }
        }
    }
}

/// `H:M:S` or `D-H:M:S`.
pub fn clock_time(text: &str) -> Option<Duration> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let fields = [days].into_iter().chain(clock.split(':'));
    let fields: Vec<u32> = fields.map(|field| field.parse().ok()).collect::<Option<_>>()?;
    let [days, hours, minutes, seconds] = <[u32; 4]>::try_from(fields).ok()?.map(u64::from);
    Some(Duration::from_secs(((days * 24 + hours) * 60 + minutes) * 60 + seconds))
}

impl Span {
    /// `HH:MM:SS`, the one form that every scheduler reads alike.
    pub fn clock(self) -> String {
        let seconds = self.0.as_secs_f64().ceil() as u64;
        format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let seconds = self.0.as_secs();
        if seconds < 60 {
            let scale = if seconds == 0 { 1000.0 } else { 10.0 };
            return write!(f, "{}s", (self.0.as_secs_f64() * scale).round() / scale);
        }
        let parts = [(seconds / 3600, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')];
        parts.iter().filter(|(n, _)| *n > 0).try_for_each(|(n, unit)| write!(f, "{n}{unit}"))
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.subsec_nanos() {
            0 => serializer.serialize_u64(self.0.as_secs()),
            _ => serializer.serialize_f64(self.0.as_secs_f64()),
        }
    }
}

/// Whole GPUs, or less than one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Gpus {
    Whole(u32),
    Part { thousandths: u16 },
}

impl Gpus {
    /// The thousandths of one device.
    pub const ONE: u16 = 1000;

    /// How many it touches.
    pub fn devices(self) -> u32 {
        if let Gpus::Whole(count) = self { count } else { 1 }
    }

    pub fn part(self) -> Option<u16> {
        if let Gpus::Part { thousandths } = self { Some(thousandths) } else { None }
    }
}

impl FromStr for Gpus {
    type Err = String;

    /// A fraction is rounded down, so that three thirds fit.
    fn from_str(text: &str) -> Result<Gpus, String> {
        match text.trim().parse::<f64>() {
            Ok(count @ 0.0..=1e6) if count.fract() == 0.0 => Ok(Gpus::Whole(count as u32)),
            Ok(part @ 0.001..1.0) => Ok(Gpus::Part { thousandths: (part * 1e3 + 1e-6) as u16 }),
            _ => Err("give a whole number, or a fraction of one GPU such as 0.25".to_owned()),
        }
    }
}

/// A size in bytes. As on every scheduler, `1G`, `1GB` and `1GiB` are all 1024³.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Bytes(pub u64);

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Bytes, String> {
        let tidy = text.trim().to_lowercase();
        let (number, unit) = tidy.split_at(tidy.find(char::is_alphabetic).unwrap_or(tidy.len()));
        let power = ["b", "k", "m", "g", "t"].iter().position(|prefix| {
            unit.strip_prefix(prefix).is_some_and(|rest| ["", "b", "ib"].contains(&rest))
        });
        match (number.trim().parse::<f64>(), power) {
            (Ok(number), Some(power)) if number >= 0.0 => {
                Ok(Bytes((number * 1024f64.powi(power as i32)).ceil() as u64))
            }
            _ => Err(format!("`{text}` is not a size with a unit: write it like 500M or 4G")),
        }
    }
}

impl Bytes {
    pub fn mebibytes(self) -> u64 {
        self.0.div_ceil(1 << 20)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let power = (self.0.max(1).ilog2() / 10).min(4);
        let number = (self.0 as f64 / 1024f64.powi(power as i32) * 10.0).round() / 10.0;
        write!(f, "{number}{}", ["B", "K", "M", "G", "T"][power as usize])
    }
}

/// Numbers are read as text too, so that they get the message about their missing unit.
fn parse_scalar<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(
    deserializer: D,
) -> Result<T, D::Error> {
    match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::String(text) => text.parse(),
        other => other.to_string().parse(),
    }
    .map_err(D::Error::custom)
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Span, D::Error> {
        parse_scalar(deserializer)
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        parse_scalar(deserializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_in_every_accepted_form() {
        let cases = [
            ("90s", 90.0),
            ("2H", 7200.0),
            ("1h30m", 5400.0),
            ("1.5h", 5400.0),
            ("10 min", 600.0),
            ("2d", 172_800.0),
            ("250ms", 0.25),
            ("00:60:00", 3600.0),
            ("1-02:03:04", 93_784.0),
        ];
        for (text, seconds) in cases {
            let span: Span = text.parse().unwrap();
            assert_eq!(span.0.as_secs_f64(), seconds, "{text}");
            assert_eq!(span.to_string().parse(), Ok(span));
        }
    }

    #[test]
    fn durations_on_which_schedulers_disagree_are_refused() {
        for text in ["90", "01:00", "1.5"] {
            assert!(text.parse::<Span>().unwrap_err().contains("ambiguous"), "{text}");
        }
        for text in ["", "soon", "-5s", "1-2", "1mo", "99999999:00:00"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_binary_and_need_a_unit() {
        for text in ["1.5G", "1.5 gb", "1536MiB"] {
            assert_eq!(text.parse(), Ok(Bytes(3 << 29)), "{text}");
        }
        for text in ["512", "G", "-1G", "1Q"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
    }
}
