//! The most demanding of many tasks, so that one that no site could hold is found before any runs.

use coaster_engine::problem::{Problem, Result};
use coaster_engine::task::{Requirements, Shape};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::as_json;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Sample {
    #[serde(with = "as_json")]
    requirements: Requirements,
    /// Its line, or its id.
    line: u64,
}

/// For each shape, the tasks with the most memory and the most time.
#[derive(Default)]
pub struct Samples {
    largest: FxHashMap<Shape, [Sample; 2]>,
    last: Option<Requirements>,
}

impl Samples {
    pub fn add(&mut self, requirements: &Requirements, line: u64) {
        if self.last.as_ref() == Some(requirements) {
            return;
        }
        let sample = Sample { requirements: self.last.insert(requirements.clone()).clone(), line };
        let [by_memory, by_time] = self
            .largest
            .entry(requirements.shape())
            .or_insert_with(|| [sample.clone(), sample.clone()]);
        if requirements.memory > by_memory.requirements.memory {
            by_memory.clone_from(&sample);
        }
        if requirements.time > by_time.requirements.time {
            *by_time = sample;
        }
    }

    /// `origin` names the tasks' source, before a line's number.
    pub fn finish(self, origin: &str) -> Demands {
        let mut samples: Vec<Sample> = self.largest.into_values().flatten().collect();
        samples.sort_by_key(|sample| sample.line);
        Demands { origin: origin.to_owned(), samples }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Demands {
    origin: String,
    samples: Vec<Sample>,
}

impl Demands {
    /// Refuses the first task that does not fit.
    pub fn check(&self, misfit: impl Fn(&Requirements) -> Option<Problem>) -> Result<()> {
        let place = |Sample { requirements, line }: &Sample| {
            Some(misfit(requirements)?.at(format_args!("{}{line}", self.origin)))
        };
        self.samples.iter().find_map(place).map_or(Ok(()), Err)
    }
}
