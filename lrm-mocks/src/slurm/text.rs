//! Slurm's notations: times, sizes, ranges, host lists and `%` formats.

use std::time::Duration;

use rustix::process::Signal;

pub(super) const UNLIMITED: Duration = Duration::from_secs(u32::MAX as u64);

/// A time limit, rounded up to whole minutes.
pub(super) fn parse_time(text: &str) -> Option<Duration> {
    if ["infinite", "unlimited", "-1"].contains(&&*text.to_lowercase()) {
        return Some(UNLIMITED);
    }
    let number = |text: &str| text.parse::<u32>().ok().map(u64::from);
    let (days, clock) = text.split_once('-').map_or((None, text), |(d, clock)| (Some(d), clock));
    let parts = clock.split(':').map(number).collect::<Option<Vec<_>>>()?;
    let units = if days.is_some() || parts.len() > 2 { &[3600, 60, 1][..] } else { &[60, 1] };
    let clock = parts.iter().zip(units).map(|(part, unit)| part * unit).sum::<u64>();
    let seconds = days.map_or(Some(0), number)? * 86400 + clock;
    let limit = Duration::from_secs(seconds.next_multiple_of(60));
    (parts.len() <= 3).then_some(if seconds == 0 { UNLIMITED } else { limit })
}

/// `[D-]HH:MM:SS`
pub(super) fn long_time(time: Duration) -> String {
    let all = time.as_secs();
    let clock = format!("{:02}:{:02}:{:02}", all / 3600 % 24, all / 60 % 60, all % 60);
    match all / 86400 {
        _ if time >= UNLIMITED => "UNLIMITED".into(),
        0 => clock,
        days => format!("{days}-{clock}"),
    }
}

/// `[[D-]H:]M:SS`
pub(super) fn short_time(time: Duration) -> String {
    let long = long_time(time);
    let short = long.strip_prefix("00:").unwrap_or(&long);
    short.strip_prefix('0').unwrap_or(short).into()
}

pub(super) fn parse_megabytes(text: &str) -> Option<u64> {
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let number = u64::from(digits.parse::<u32>().ok()?);
    match &*unit.to_uppercase() {
        "K" | "KB" => Some(number.div_ceil(1024)),
        "" | "M" | "MB" => Some(number),
        "G" | "GB" => Some(number << 10),
        "T" | "TB" => Some(number << 20),
        _ => None,
    }
}

pub(super) fn parse_signal(text: &str) -> Option<Signal> {
    Some(match text.to_uppercase().trim_start_matches("SIG") {
        "HUP" => Signal::HUP,
        "INT" => Signal::INT,
        "QUIT" => Signal::QUIT,
        "KILL" => Signal::KILL,
        "USR1" => Signal::USR1,
        "USR2" => Signal::USR2,
        "TERM" => Signal::TERM,
        "CONT" => Signal::CONT,
        "STOP" => Signal::STOP,
        number => return Signal::from_named_raw(number.parse().ok()?),
    })
}

pub(super) fn signal_name(signal: i32) -> &'static str {
    match signal {
        1 => "Hangup",
        2 => "Interrupt",
        6 => "Aborted",
        9 => "Killed",
        10 => "User defined signal 1",
        11 => "Segmentation fault",
        12 => "User defined signal 2",
        15 => "Terminated",
        53 => "Real-time signal 19",
        _ => "Unknown signal",
    }
}

/// `1,4-8:2`, sorted.
pub(super) fn parse_ranges(text: &str) -> Option<Vec<u32>> {
    let mut numbers = std::collections::BTreeSet::new();
    for part in text.split(',') {
        let (range, step) = part.split_once(':').unwrap_or((part, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        // Slurm's own ceiling for MaxArraySize.
        if first > last || last > 4_000_000 {
            return None;
        }
        numbers.extend((first..=last).step_by(step.parse().ok().filter(|&step| step > 0)?));
    }
    Some(numbers.into_iter().collect())
}

pub(super) fn ranges(numbers: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(",")
}

/// `node[1-2,5]`, from the indices of nodes.
pub(super) fn host_list(prefix: &str, nodes: impl IntoIterator<Item = usize>) -> String {
    match &nodes.into_iter().map(|node| node as u32 + 1).collect::<Vec<_>>()[..] {
        [] => String::new(),
        [only] => format!("{prefix}{only}"),
        several => format!("{prefix}[{}]", ranges(several)),
    }
}

/// Splits at the commas outside brackets.
pub(super) fn split_list(text: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    let is_separator = move |c| {
        inside = c == '[' || inside && c != ']';
        c == ',' && !inside
    };
    text.split(is_separator).filter(|item| !item.is_empty())
}

pub(super) fn expand_hosts(text: &str) -> Option<Vec<String>> {
    let mut hosts = Vec::new();
    for item in split_list(text) {
        let Some((prefix, rest)) = item.split_once('[') else {
            hosts.push(item.into());
            continue;
        };
        let (list, suffix) = rest.split_once(']')?;
        for range in list.split(',') {
            let width = range.find('-').unwrap_or(range.len());
            hosts.extend(
                parse_ranges(range)?.iter().map(|n| format!("{prefix}{n:0width$}{suffix}")),
            );
        }
    }
    Some(hosts)
}

/// `8(x2),3`
pub(super) fn counts(counts: &[u32]) -> String {
    let run = |run: &[u32]| match run.len() {
        1 => run[0].to_string(),
        times => format!("{}(x{times})", run[0]),
    };
    counts.chunk_by(|a, b| a == b).map(run).collect::<Vec<_>>().join(",")
}

/// Replaces each `%[.][WIDTH]LETTER`. `field` gets the letter, and the width or 0.
pub(super) fn substitute(
    format: &str,
    mut field: impl FnMut(char, bool, usize) -> Option<String>,
) -> Result<String, char> {
    let (mut line, mut chars) = (String::new(), format.chars().peekable());
    while let Some(c) = chars.next() {
        if c != '%' || chars.next_if_eq(&'%').is_some() {
            line.push(c);
            continue;
        }
        let right = chars.next_if_eq(&'.').is_some();
        let digits: String = std::iter::from_fn(|| chars.next_if(char::is_ascii_digit)).collect();
        let letter = chars.next().unwrap_or('%');
        line += &field(letter, right, digits.parse::<u16>().unwrap_or(0).into()).ok_or(letter)?;
    }
    Ok(line)
}

/// One line of a table: values are cut and padded to their widths.
pub(super) fn row(format: &str, field: impl Fn(char) -> Option<String>) -> Result<String, char> {
    let cell = |letter, right, width| {
        field(letter).map(|value| match (width, right) {
            (0, _) => value,
            (_, true) => format!("{value:>width$.width$}"),
            (_, false) => format!("{value:<width$.width$}"),
        })
    };
    Ok(substitute(format, cell)? + "\n")
}

/// Looks a letter up in a list such as `i:JOBID j:NAME`.
pub(super) fn heading(headings: &str, letter: char) -> Option<String> {
    let mut words = headings.split_whitespace();
    words.find_map(|word| word.strip_prefix(letter)?.strip_prefix(':')).map(String::from)
}
