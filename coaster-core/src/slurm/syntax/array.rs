//! Arrays, and the words by which jobs and their elements are named.

use crate::input::Numbers;

pub(in crate::slurm) const MOST_ELEMENTS: u64 = 100_000;
/// Slurm's own.
const HIGHEST_INDEX: u64 = 4_000_000;

#[derive(Clone, Debug, PartialEq)]
pub(in crate::slurm) struct Array {
    /// In order, and each once.
    pub(in crate::slurm) indexes: Vec<u32>,
    /// At once.
    pub(in crate::slurm) most: Option<u32>,
    /// Of its first range that names one.
    pub(in crate::slurm) step: u32,
}

impl Array {
    pub(in crate::slurm) fn parse(text: &str) -> Option<Array> {
        let text = text.trim_matches(['[', ']']);
        let (list, most) = text.split_once('%').unwrap_or((text, "0"));
        let Numbers(ranges) = list.parse().ok()?;
        let numbers = ranges.iter().flat_map(|range| range.numbers());
        let index = |number| (number <= HIGHEST_INDEX).then_some(number as u32);
        let mut indexes: Vec<u32> =
            numbers.take(MOST_ELEMENTS as usize + 1).map(index).collect::<Option<_>>()?;
        if indexes.len() as u64 > MOST_ELEMENTS {
            return None;
        }
        indexes.sort_unstable();
        indexes.dedup();
        let step = list.split_once(':').and_then(|(_, rest)| rest.split(',').next()?.parse().ok());
        let most = Some(most.parse().ok()?).filter(|&most| most > 0);
        Some(Array { indexes, most, step: step.unwrap_or(1) })
    }
}

/// `1-3,7`.
pub(in crate::slurm) fn ranges(numbers: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    Vec::from_iter(numbers.chunk_by(|a, b| a + 1 == *b).map(range)).join(",")
}

/// `12`, `12_3`, `12_[1-5]` or `12.batch`.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::slurm) struct JobRef {
    pub(in crate::slurm) id: u32,
    /// In order.
    pub(in crate::slurm) indexes: Option<Vec<u32>>,
    pub(in crate::slurm) step: Option<String>,
}

impl JobRef {
    pub(in crate::slurm) fn parse(text: &str) -> Option<JobRef> {
        let (job, step) = text
            .trim()
            .split_once('.')
            .map_or((text.trim(), None), |(job, step)| (job, Some(step)));
        let (id, indexes) = match job.split_once('_') {
            Some((id, "*")) => (id, None),
            Some((id, list)) => (id, Some(Array::parse(list)?.indexes)),
            None => (job, None),
        };
        Some(JobRef { id: id.parse().ok()?, indexes, step: step.map(str::to_owned) })
    }

    /// Of lists with commas or blanks between the jobs. The error is the first word that is none.
    pub(in crate::slurm) fn parse_all<'a>(
        lists: impl IntoIterator<Item = &'a str>,
    ) -> Result<Vec<JobRef>, &'a str> {
        let words = lists.into_iter().flat_map(super::hosts::split_outside_brackets);
        words.map(|word| JobRef::parse(word).ok_or(word)).collect()
    }
}
