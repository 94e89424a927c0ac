//! Lists of hosts, such as `node[01-03,7],gpu1`, and of counts for them, such as `8(x2),3`.

const MOST_HOSTS: usize = 1 << 20;

/// At commas and blanks.
pub(in crate::slurm) fn split_outside_brackets(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let parts = list.split(move |c: char| {
        is_inside = c == '[' || (is_inside && c != ']');
        !is_inside && (c == ',' || c.is_whitespace())
    });
    parts.filter(|part| !part.is_empty())
}

pub(in crate::slurm) fn expand(list: &str) -> Option<Vec<String>> {
    let mut all = Vec::new();
    for mut rest in split_outside_brackets(list) {
        let mut names = vec![String::new()];
        while let Some((before, after)) = rest.split_once('[') {
            let (ranges, after) = after.split_once(']')?;
            let mut numbers = Vec::new();
            for range in ranges.split(',') {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let (width, first, last) =
                    (first.len().min(32), first.parse::<u32>().ok()?, last.parse().ok()?);
                let count = numbers.len() + u32::checked_sub(last, first)? as usize;
                if all.len() + names.len() * count > MOST_HOSTS {
                    return None;
                }
                numbers.extend((first..=last).map(|number| format!("{before}{number:0width$}")));
            }
            names = names
                .iter()
                .flat_map(|name| numbers.iter().map(move |it| format!("{name}{it}")))
                .collect();
            rest = after;
        }
        all.extend(names.into_iter().map(|name| name + rest));
    }
    Some(all)
}

/// It keeps their order.
pub(in crate::slurm) fn compress(hosts: &[impl AsRef<str>]) -> String {
    let split = |host| {
        let stem = str::trim_end_matches(host, |c: char| c.is_ascii_digit());
        host[stem.len()..]
            .parse::<u32>()
            .map_or((host, None), |it| (stem, Some((it, &host[stem.len()..]))))
    };
    let hosts: Vec<(&str, Option<(u32, &str)>)> =
        hosts.iter().map(|it| split(it.as_ref())).collect();
    let groups = hosts.chunk_by(|a, b| a.0 == b.0 && a.1.is_some() && b.1.is_some()).map(|group| {
        let numbers = Vec::from_iter(group.iter().filter_map(|(_, number)| *number));
        let follows = |a: &(u32, &str), b: &(u32, &str)| {
            format!("{:0width$}", u64::from(a.0) + 1, width = a.1.len().min(32)) == b.1
        };
        let ranges = numbers.chunk_by(follows).map(|run| match run {
            [first, .., last] => format!("{}-{}", first.1, last.1),
            _ => run[0].1.to_owned(),
        });
        let (stem, ranges) = (group[0].0, Vec::from_iter(ranges).join(","));
        if group.len() > 1 { format!("{stem}[{ranges}]") } else { format!("{stem}{ranges}") }
    });
    Vec::from_iter(groups).join(",")
}

pub(in crate::slurm) fn counts(numbers: impl Iterator<Item = u32>) -> String {
    let numbers = Vec::from_iter(numbers);
    let runs = numbers.chunk_by(u32::eq).map(|run| match run.len() {
        1 => run[0].to_string(),
        times => format!("{}(x{times})", run[0]),
    });
    Vec::from_iter(runs).join(",")
}
