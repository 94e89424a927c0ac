//! The pool's phases with files: declared ones, and the shared directory itself.

use std::time::Duration;

use serde_json::json;

use super::driver::{Driver, now};
use super::nodes::{self, Batch, SAY, batch};
use super::probe::NOW;
use super::{Subject, Suite, Trial};

pub(crate) const FILE_TASKS: u32 = 50;
pub(crate) const FILE_SIZE: usize = 16 << 10;
pub(crate) const MOST_FILE_MILLIS: f64 = 40.0;
/// The seconds for which a node looks for a new file.
pub(crate) const LONGEST_LAG: u32 = 15;
const CREATIONS: u32 = 100;

pub(crate) struct FileTrip {
    pub(crate) plain: Batch,
    pub(crate) staged: Batch,
    pub(crate) errors: Vec<String>,
}

impl FileTrip {
    /// What one file adds to its task.
    pub(crate) fn millis(&self) -> f64 {
        let FileTrip { plain, staged, .. } = self;
        1000.0 * (staged.seconds - plain.seconds).max(0.0) / f64::from(2 * staged.done.max(1))
    }

    pub(crate) fn is_slow(&self) -> bool {
        self.millis() > MOST_FILE_MILLIS && self.staged.seconds > 2.0 * self.plain.seconds
    }
}

/// A slow one is made again, since one stall of a disk says nothing of the site.
pub(super) fn trip(run: &mut Driver) -> Trial<FileTrip> {
    let first = one_trip(run, "a")?;
    if first.is_slow() && first.staged.done == FILE_TASKS { one_trip(run, "b") } else { Ok(first) }
}

fn one_trip(run: &mut Driver, name: &str) -> Trial<FileTrip> {
    let contents: Vec<Vec<u8>> = (0..FILE_TASKS)
        .map(|_| std::iter::repeat_with(|| fastrand::u8(..)).take(FILE_SIZE).collect())
        .collect();
    contents.iter().enumerate().try_for_each(|(number, bytes)| {
        std::fs::write(run.folder.join(format!("in.{name}{number}")), bytes)
    })?;
    let plain = json!({ "command": "cat /dev/null && echo plain" });
    let plain = batch(run, "plain", vec![plain; FILE_TASKS as usize])?;
    let tasks = (0..FILE_TASKS).map(|n| json!({ "command": format!("cat in.{name}{n} >out.{name}{n} && echo staged"), "inputs": format!("in.{name}{n}"), "outputs": format!("out.{name}{n}") }));
    let staged = batch(run, "staged", tasks.collect())?;
    let is_intact = |(number, bytes): &(usize, &Vec<u8>)| {
        std::fs::read(run.folder.join(format!("out.{name}{number}")))
            .is_ok_and(|back| back == **bytes)
    };
    let intact = contents.iter().enumerate().filter(is_intact).count() as u32;
    Ok(FileTrip { plain, staged: Batch { done: intact, ..staged }, errors: run.failures()? })
}

/// Of the nodes that see the directory, in seconds.
#[derive(Default)]
pub(crate) struct Filesystem {
    /// Until a new file showed on each node, if it did.
    pub(crate) lags: Vec<(String, Option<f64>)>,
    /// To create a file, on one node alone and on each when all do.
    pub(crate) alone: Option<f64>,
    pub(crate) together: Vec<(String, f64)>,
}

pub(super) fn filesystem(suite: &Suite, subject: &Subject, run: &mut Driver) -> Trial<Filesystem> {
    let folder = subject.folder(suite)?;
    let path = &folder.path;
    // The nodes look before the file is there, since NFS remembers that a name was missing. They
    // open the folder each time, as a worker does for a task's inputs.
    let look = format!(
        "if test -d {path}; then start={NOW}; : >{path}/looking.$PROBE_PILOT.$PROBE_NODE
        until : <{path}; test -e {path}/new || ((SECONDS >= {LONGEST_LAG})); do sleep 0.05; done
        test -e {path}/new && say waited $start {NOW}; say looked; fi"
    );
    let mut created = 0.0;
    let sights = nodes::on_each_node_with(run, &look, nodes::HOLD, |run| {
        let (workers, count) = (run.workers(), format!("ls {path} | wc -l"));
        let all_look =
            || Ok(subject.shell(&count)?.trim().parse().is_ok_and(|n: u32| n >= workers));
        suite.ask_until(Duration::from_secs(2), all_look)?;
        subject.shell(&format!(": >{path}/new"))?;
        created = now();
        Ok(())
    })?;
    // Neither bound needs the node's clock to be right.
    let lag = |sight: &nodes::Sight| {
        Some(sight.seconds("waited")?.min(sight.heard - created - nodes::HOLD).max(0.0))
    };
    let lags = Vec::from_iter(sights.iter().map(|sight| (sight.node.clone(), lag(sight))));
    if lags.is_empty() {
        return Ok(Filesystem::default());
    }
    let create = format!(
        "start={NOW}; for n in {{1..{CREATIONS}}}; do echo >{path}/$COASTER_TASK_ID.$n || exit; done
        say created $start {NOW}"
    );
    let each = |sight: &nodes::Sight| Some(sight.seconds("created")? / f64::from(CREATIONS));
    let before = run.heard.len();
    batch(run, "fact", vec![json!({ "command": format!("{SAY}; {create}") })])?;
    let alone = nodes::sights(&run.heard[before..]).first().and_then(each);
    let sights = nodes::on_each_node_with(run, &create, nodes::HOLD, |_| Ok(()))?;
    let together = sights.iter().filter_map(|sight| Some((sight.node.clone(), each(sight)?)));
    Ok(Filesystem { lags, alone, together: together.collect() })
}
