//! The names of a job's files, such as `%x-%A_%3a.out`.

/// What the letters stand for.
#[derive(Clone, Copy)]
pub(in crate::slurm) struct Facts<'a> {
    pub(in crate::slurm) job: u32,
    /// The array's id, and the index in it.
    pub(in crate::slurm) element: Option<(u32, u32)>,
    pub(in crate::slurm) name: &'a str,
    pub(in crate::slurm) user: &'a str,
    pub(in crate::slurm) node: &'a str,
    pub(in crate::slurm) node_number: u32,
    pub(in crate::slurm) task: u32,
    /// Absent for the script.
    pub(in crate::slurm) step: Option<u32>,
}

/// Slurm's "no value", which it writes for the index of a job that is no array.
const NO_INDEX: u32 = u32::MAX - 1;

pub(in crate::slurm) fn fill(pattern: &str, facts: Facts) -> String {
    if pattern.contains('\\') {
        return pattern.replace('\\', "");
    }
    let (array, index) = facts.element.unwrap_or((facts.job, NO_INDEX));
    let (mut name, mut rest) = (String::new(), pattern);
    while let Some((before, after)) = rest.split_once('%') {
        let mut letters = after.trim_start_matches(|c: char| c.is_ascii_digit()).chars();
        let digits = &after[..after.len() - letters.as_str().len()];
        let number = |number: u32| {
            format!("{number:0width$}", width = digits.parse().map_or(0, |it: usize| it.min(10)))
        };
        let value = match (letters.next(), facts.step) {
            (Some('%'), _) => Some("%".to_owned()),
            (Some('A'), _) => Some(number(array)),
            (Some('a'), _) => Some(number(index)),
            (Some('b'), _) => Some(number(index % 10)),
            (Some('J'), Some(step)) => Some(format!("{}.{step}", number(facts.job))),
            (Some('j' | 'J'), _) => Some(number(facts.job)),
            (Some('s'), step) => Some(step.map_or("batch".to_owned(), number)),
            (Some('t'), _) => Some(number(facts.task)),
            (Some('n'), _) => Some(number(facts.node_number)),
            (Some('N'), _) => facts.node.split('.').next().map(str::to_owned),
            (Some('u'), _) => Some(facts.user.to_owned()),
            (Some('x'), _) => Some(facts.name.to_owned()),
            _ => None,
        };
        rest = if value.is_some() { letters.as_str() } else { after };
        name += before;
        name += value.as_deref().unwrap_or("%");
    }
    name + rest
}
