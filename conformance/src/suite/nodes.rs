//! Batches of tasks on pilots that already run, and scripts that run once on each of their nodes.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Trial;
use super::driver::{Driver, now};

pub(super) const PHASE_LIMIT: Duration = Duration::from_secs(20);
/// The seconds for which each task holds its slot, so that the next goes to another.
pub(super) const HOLD: f64 = 0.3;
/// A busy core can take in tasks so slowly that the first nodes are free again before the last get any.
const HOLD_IN_EACH_ROUND: [f64; 3] = [HOLD, 2.0, 8.0];

/// How many tasks gave the right answer, and in how many seconds.
#[derive(Clone, Copy)]
pub(crate) struct Batch {
    pub(crate) done: u32,
    pub(crate) seconds: f64,
    pub(crate) is_whole: bool,
}

impl Batch {
    pub(crate) fn rate(self) -> f64 {
        f64::from(self.done) / self.seconds
    }
}

/// Runs tasks that each print a line beginning with `word`, for a limited time.
pub(super) fn batch(run: &mut Driver, word: &str, tasks: Vec<Value>) -> Trial<Batch> {
    batch_with(run, word, tasks, |_| Ok(()))
}

fn batch_with(
    run: &mut Driver,
    word: &str,
    tasks: Vec<Value>,
    meanwhile: impl FnOnce(&mut Driver) -> Trial<()>,
) -> Trial<Batch> {
    let (before, failed) = (run.heard.len(), run.status.tasks.failed);
    let (count, began) = (tasks.len() as u64, now());
    let answers = |run: &Driver| {
        let answers = run.heard[before..].iter().filter(|(_, line)| line.starts_with(word));
        answers.map(|&(time, _)| time).collect::<Vec<_>>()
    };
    let clock = Instant::now();
    run.send(tasks);
    meanwhile(run)?;
    let is_whole = run.until(PHASE_LIMIT, |run| {
        Ok(answers(run).len() as u64 + run.status.tasks.failed - failed >= count)
    })?;
    let times = answers(run);
    let seconds = times
        .last()
        .filter(|_| is_whole)
        .map_or(clock.elapsed().as_secs_f64(), |last| last - began);
    if !is_whole {
        run.clear()?;
    }
    Ok(Batch { done: times.len() as u32, seconds, is_whole })
}

pub(super) fn hellos(run: &mut Driver, count: u32) -> Trial<Batch> {
    let hellos = (0..count).map(|number| json!({ "command": format!("echo hello {number}") }));
    batch(run, "hello", hellos.collect())
}

/// What a task saw on one node of one pilot.
#[derive(Default)]
pub(crate) struct Sight {
    pub(crate) pilot: u32,
    pub(crate) node: String,
    /// When it reached us.
    pub(crate) heard: f64,
    facts: BTreeMap<String, Vec<String>>,
}

impl Sight {
    pub(crate) fn all(&self, name: &str) -> &[String] {
        self.facts.get(name).map_or(&[], Vec::as_slice)
    }

    /// Absent if it is empty.
    pub(crate) fn text(&self, name: &str) -> Option<&str> {
        self.all(name).last().map(String::as_str).filter(|text| !text.is_empty())
    }

    pub(crate) fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    /// Between the two times that a fact gives.
    pub(crate) fn seconds(&self, name: &str) -> Option<f64> {
        super::direct::seconds_timed(&self.text(name)?.replace(',', ".")).pop()
    }
}

/// Shell text before a script, which then tells facts with `say NAME VALUE`.
pub(super) const SAY: &str = r#"say() { echo fact "$PROBE_PILOT" "$PROBE_NODE" "$@"; }"#;

pub(super) fn sights(heard: &[(f64, String)]) -> Vec<Sight> {
    let mut sights = BTreeMap::<(String, u32), Sight>::new();
    for (time, line) in heard {
        let mut words = line.splitn(5, ' ');
        if let [Some("fact"), Some(pilot), Some(node), Some(name), value] =
            [(); 5].map(|()| words.next())
            && let Ok(pilot) = pilot.parse()
        {
            let new = || Sight { pilot, node: node.to_owned(), heard: *time, ..Sight::default() };
            let sight = sights.entry((node.to_owned(), pilot)).or_insert_with(new);
            let (values, value) =
                (sight.facts.entry(name.to_owned()).or_default(), value.unwrap_or(""));
            if values.iter().all(|other| other != value) {
                values.push(value.to_owned());
            }
        }
    }
    sights.into_values().collect()
}

/// No task can name its node. So every slot gets one, and those beside the first only hold theirs.
pub(super) fn on_each_node_with(
    run: &mut Driver,
    script: &str,
    hold: f64,
    meanwhile: impl FnOnce(&mut Driver) -> Trial<()>,
) -> Trial<Vec<Sight>> {
    let command =
        format!("{SAY}; if [ $COASTER_SLOT = 1 ]; then :\n{script}\nfi; sleep {hold}; echo over");
    let (before, tasks) = (run.heard.len(), run.slots().min(run.most_tasks));
    batch_with(run, "over", vec![json!({ "command": command }); tasks as usize], meanwhile)?;
    Ok(sights(&run.heard[before..]))
}

/// The same, and again if a node was missed.
pub(super) fn on_each_node(run: &mut Driver, script: &str) -> Trial<Vec<Sight>> {
    let before = run.heard.len();
    for hold in HOLD_IN_EACH_ROUND {
        on_each_node_with(run, script, hold, |_| Ok(()))?;
        if sights(&run.heard[before..]).len() as u32 >= run.workers() {
            break;
        }
    }
    Ok(sights(&run.heard[before..]))
}
