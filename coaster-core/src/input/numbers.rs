//! Lists of numbers and ranges, such as `1-10,15` and `0-100:5`, written as for a job array.

use std::str::FromStr;

/// From `first` to `last`, which is always one of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Steps {
    pub first: u64,
    pub last: u64,
    step: u64,
}

/// In the order in which they were written.
#[derive(Clone, Debug, PartialEq)]
pub struct Numbers(pub Vec<Steps>);

impl Steps {
    pub fn all(first: u64, last: u64) -> Steps {
        Steps { first, last, step: 1 }
    }

    pub fn contains(self, number: u64) -> bool {
        (self.first..=self.last).contains(&number)
            && (number - self.first).is_multiple_of(self.step)
    }

    pub fn numbers(self) -> impl Iterator<Item = u64> {
        (0..=(self.last - self.first) / self.step).map(move |index| self.first + index * self.step)
    }

    /// Those that are greater than `number`.
    pub fn after(self, number: u64) -> Option<Steps> {
        let strides = number.checked_sub(self.first).map_or(0, |gone| gone / self.step + 1);
        (number < self.last).then(|| Steps { first: self.first + strides * self.step, ..self })
    }

    /// Takes `next` in, if that goes on where this ends.
    pub fn absorb(&mut self, next: Steps) -> bool {
        let follows =
            (self.step, next.step) == (1, 1) && next.first.checked_sub(1) == Some(self.last);
        if follows {
            self.last = next.last;
        }
        follows
    }

    fn count(self) -> u64 {
        ((self.last - self.first) / self.step).saturating_add(1)
    }

    fn parse(text: &str) -> Option<Steps> {
        let number = |text: &str| text.trim().parse::<u64>().ok();
        let Some((first, rest)) = text.split_once('-') else {
            return number(text).map(|only| Steps::all(only, only));
        };
        let (last, step) = rest.split_once(':').unwrap_or((rest, "1"));
        let (first, step) = (number(first)?, number(step)?);
        let strides = number(last)?.checked_sub(first)?.checked_div(step)?;
        Some(Steps { first, last: first + strides * step, step })
    }
}

impl Numbers {
    /// As `1-2,500` may. Gives the digits before and after the comma.
    pub(super) fn may_group_thousands(&self) -> Option<(u64, u64)> {
        let [range, single] = self.0.last_chunk()?;
        let is_group = single.first == single.last && (100..1000).contains(&single.first);
        (is_group && range.first < range.last && range.last < 1000)
            .then_some((range.last, single.first))
    }

    pub(super) fn count(&self) -> u64 {
        self.0.iter().fold(0, |sum, steps| sum.saturating_add(steps.count()))
    }
}

impl FromStr for Numbers {
    type Err = String;

    fn from_str(text: &str) -> Result<Numbers, String> {
        let parts = Vec::from_iter(text.split(','));
        if text.contains('%') {
            return Err("leave the `%` out: -j N limits how many tasks run at once".to_owned());
        } else if parts.windows(2).any(|pair| groups_thousands(pair[0], pair[1])) {
            return Err("a comma divides a list, so write 1000 for 1,000".to_owned());
        }
        let steps = parts.into_iter().map(Steps::parse).collect::<Option<_>>();
        steps.map(Numbers).ok_or_else(|| {
            "it takes numbers, not names: write FIRST-LAST with the smaller number first, such as 1-1000; \
             0-100:5 takes steps, and 1-10,15 is a list"
                .to_owned()
        })
    }
}

/// As in `1-10,000`, and not in the padded `008,009`.
fn groups_thousands(before: &str, after: &str) -> bool {
    let is_padded = |number: &str| number.len() == 3 && number.starts_with('0');
    is_padded(after)
        && (after == "000" || before.contains('-'))
        && !before.split('-').any(is_padded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_ranges_and_steps() {
        for (text, expected) in [
            ("008-010", vec![8, 9, 10]),
            ("7", vec![7]),
            ("5, 1 - 3,5", vec![5, 1, 2, 3, 5]),
            ("0-11:5", vec![0, 5, 10]),
            ("008,010", vec![8, 10]),
            ("100,099", vec![100, 99]),
        ] {
            let numbers: Numbers = text.parse().unwrap();
            assert_eq!(numbers.count(), expected.len() as u64);
            assert_eq!(Vec::from_iter(numbers.0.into_iter().flat_map(Steps::numbers)), expected);
        }
        for text in ["", "3-1", "1-5:0", "1,", "-1", "1-9%2", "1-10,000", "0.5-2", "4:2"] {
            assert!(text.parse::<Numbers>().is_err(), "{text}");
        }
    }
}
