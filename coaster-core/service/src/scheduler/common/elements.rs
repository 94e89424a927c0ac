//! Sets of array elements as schedulers print them: `7`, `[60-89,91-94%5]`, `17-19:1,21-24:1`.

use coaster_engine::{JobRef, JobState, Listing};

/// No array of ours is longer, so a longer one is somebody else's and need not be spelt out.
const LONGEST: u32 = 1000;

fn parse(text: &str) -> Option<Vec<u32>> {
    let list = match text.strip_prefix('[') {
        // The scheduler may have cut it short.
        Some(inside) => inside.strip_suffix(']')?,
        None => text,
    };
    let mut elements = Vec::new();
    for part in list.split('%').next()?.split(',') {
        let (range, step) = part.split_once(':').unwrap_or((part, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        let step = step.parse().ok().filter(|&step| step > 0)?;
        if last > LONGEST || elements.len() > LONGEST as usize {
            return None;
        }
        elements.extend((first..=last).step_by(step));
    }
    Some(elements)
}

/// A listing for each element of a row. Elements that cannot be made out all count as there.
pub(crate) fn listings(
    job: &str,
    elements: Option<&str>,
    name: &str,
    state: &JobState,
) -> Vec<Listing> {
    let listing = |element| Listing {
        id: JobRef { job: job.to_owned(), element },
        name: name.to_owned(),
        state: state.clone(),
    };
    match elements.and_then(parse) {
        Some(elements) => elements.into_iter().map(Some).map(listing).collect(),
        None => vec![listing(None)],
    }
}
