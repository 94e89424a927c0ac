//! Time limits and moments. Moments are Unix seconds, and are read and shown in the local zone.

use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

pub(in crate::slurm) fn now() -> f64 {
    coaster_service::clock::now().seconds()
}

/// Rounded up, as Slurm does. 0 is no limit.
pub(in crate::slurm) fn minutes(text: &str) -> Option<u32> {
    let text = text.trim();
    if ["infinite", "unlimited", "-1"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return Some(0);
    }
    let number = |text: &str| text.parse::<u32>().ok().map(u64::from);
    let (days, clock) = match text.split_once('-') {
        Some((days, clock)) => (Some(number(days)?), clock),
        None => (None, text),
    };
    let [hours, minutes, seconds] =
        match (days, &clock.split(':').map(number).collect::<Option<Vec<_>>>()?[..]) {
            (None, &[minutes]) => [0, minutes, 0],
            (None, &[minutes, seconds]) => [0, minutes, seconds],
            (Some(_), &[hours]) => [hours, 0, 0],
            (Some(_), &[hours, minutes]) => [hours, minutes, 0],
            (_, &[hours, minutes, seconds]) => [hours, minutes, seconds],
            _ => return None,
        };
    ((days.unwrap_or(0) * 24 + hours) * 60 + minutes + seconds.div_ceil(60)).try_into().ok()
}

/// A time of day alone is the next such if it `is_ahead`, and otherwise today's.
pub(in crate::slurm) fn moment(text: &str, now: &ZonedDateTime, is_ahead: bool) -> Option<f64> {
    let text = text.trim().to_ascii_lowercase();
    if let Some(offset) = text.strip_prefix("now") {
        let number = offset.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let unit = match offset[number.len()..].trim_end_matches('s') {
            "" | "second" => 1.0,
            "minute" => 60.0,
            "hour" => 3600.0,
            "day" => 86_400.0,
            "week" => 604_800.0,
            _ => return None,
        };
        let count = if offset.is_empty() { 0 } else { number.parse::<i32>().ok()? };
        return Some(now.timestamp().as_duration().as_secs_f64() + f64::from(count) * unit);
    }
    let time = |text: &str| {
        let forms = ["%H:%M:%S", "%H:%M", "%I:%M%P", "%I:%M %P"];
        forms.into_iter().find_map(|form| Time::strptime(form, text).ok())
    };
    let date = |text: &str| {
        let forms = ["%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y"];
        forms.into_iter().find_map(|form| Date::strptime(form, text).ok())
    };
    let of_day = match text.as_str() {
        "midnight" => Some(Time::midnight()),
        "noon" => time("12:00"),
        text => time(text),
    };
    let moment = match (text.as_str(), of_day) {
        ("today", _) => now.date().into(),
        ("tomorrow", _) => now.date().tomorrow().ok()?.into(),
        (_, Some(time)) if is_ahead && time < now.time() => {
            now.date().tomorrow().ok()?.to_datetime(time)
        }
        (_, Some(time)) => now.date().to_datetime(time),
        (text, None) => {
            match text.rsplit_once(['t', '-', ' ']).filter(|(_, it)| it.contains(':')) {
                Some((day, clock)) => date(day)?.to_datetime(time(clock)?),
                None => date(text)?.into(),
            }
        }
    };
    Some(moment.to_zoned_datetime(now.time_zone().clone()).ok()?.timestamp().as_second() as f64)
}

pub(in crate::slurm) fn show_moment(seconds: f64) -> String {
    let wanted = std::env::var("SLURM_TIME_FORMAT").ok().filter(|form| form.contains('%'));
    let moment = Timestamp::from_second(seconds as i64).unwrap_or_default();
    let form = wanted.as_deref().unwrap_or("%Y-%m-%dT%H:%M:%S");
    jiff::fmt::strtime::format(form, &moment.to_zoned_datetime(TimeZone::system()))
        .unwrap_or_default()
}

/// `01:02:03`, after any days.
pub(in crate::slurm) fn clock(seconds: u64) -> String {
    let time = format!("{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    if seconds < 86_400 { time } else { format!("{}-{time}", seconds / 86_400) }
}

/// The same as `squeue` has it: `0:07`, `1:02:03`.
pub(in crate::slurm) fn short_clock(seconds: u64) -> String {
    match seconds {
        0..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        3600..86_400 => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
        _ => clock(seconds),
    }
}

pub(in crate::slurm) fn show_if_known(seconds: Option<f64>) -> String {
    seconds.map_or("Unknown".to_owned(), show_moment)
}
