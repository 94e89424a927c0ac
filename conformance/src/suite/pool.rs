//! The trial that most checks share: a few pilots, kept full of probes until all have come, and
//! then used for facts about the nodes, for files, and for hello-worlds.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use coaster_engine::site::Staging;
use coaster_engine::text::quote;
use serde_json::json;

use super::driver::{self, Driver, Record, now};
use super::load::Load;
use super::observer::Job;
use super::probe::{self, Probe};
use super::{Halt, Shape, Subject, Suite, Trial};

const PILOTS: u32 = 8;
const PILOT_TIME: Duration = Duration::from_mins(5);
/// The first pilot must still have time for the rest of the trial.
const STRAGGLERS: Duration = Duration::from_mins(2);
const PHASE_LIMIT: Duration = Duration::from_secs(20);
/// A probe that has just started may not be listed as running yet.
const STATUS_LAG: Duration = Duration::from_millis(250);
pub(crate) const HELLOS: u32 = 1000;
pub(crate) const FILE_TASKS: u32 = 50;
pub(crate) const FILE_SIZE: usize = 16 << 10;

/// Prints `fact NAME VALUE` lines. The worker is its parent, and has one TCP connection.
const FACTS: &str = r#"say() { echo fact "$@"; }
say setup "${PROBE_SETUP:-did-not-run}"; [ -e "$1" ] && say shared yes || say shared no
say open_files "$(ulimit -Hn)"; say processes "$(ulimit -u)"; [ -w "${TMPDIR:-/tmp}" ] && say tmp yes || say tmp no
sockets=$(ls -l /proc/$PPID/fd); grep ' 01 ' /proc/net/tcp | while read -r _ _ peer _ _ _ _ _ _ inode _; do
[[ $sockets = *"socket:[$inode]"* ]] && say peer "$peer"; done; true"#;

pub(crate) struct Pool {
    pub(crate) began: f64,
    pub(crate) probes: Vec<Probe>,
    /// While every pilot that came was there, and tasks waited.
    pub(crate) window: (f64, f64),
    /// As the scheduler listed them in that time.
    pub(crate) jobs: Vec<Job>,
    /// Pilots that were still queued when the wait ended.
    pub(crate) absent: u32,
    pub(crate) record: Record,
    pub(crate) facts: BTreeMap<String, BTreeSet<String>>,
    /// Absent where the suite's files cannot reach the tasks.
    pub(crate) files: Option<FileTrip>,
    pub(crate) hellos: Batch,
}

/// How many tasks gave the right answer, and in how many seconds.
#[derive(Clone, Copy)]
pub(crate) struct Batch {
    pub(crate) done: u32,
    pub(crate) seconds: f64,
}

pub(crate) struct FileTrip {
    pub(crate) plain: Batch,
    pub(crate) staged: Batch,
    pub(crate) is_finished: bool,
    pub(crate) errors: String,
}

/// Pilots of two nodes where the site's may have several, so that its launcher is tried.
pub(crate) fn shape(subject: &Subject) -> Shape {
    let smallest = subject.shape(PILOTS.min(subject.capacity.max_pilots), PILOT_TIME);
    if smallest.nodes == 1 && subject.capacity.max_nodes > 1 {
        let room = subject.shape(2 * smallest.pilots, PILOT_TIME).pilots;
        return Shape { nodes: 2, pilots: (room / 2).clamp(1, smallest.pilots), ..smallest };
    }
    smallest
}

impl Pool {
    /// How many of the pilot's nodes ran probes.
    pub(crate) fn nodes_of(&self, pilot: u32) -> u32 {
        let own = self.probes.iter().filter(|probe| probe.pilot == pilot);
        BTreeSet::from_iter(own.map(|probe| &probe.node)).len() as u32
    }

    /// The cores of each pilot that ran probes: the scheduler's word, or where that cannot tell, the site's.
    pub(crate) fn grants(&self, subject: &Subject) -> BTreeMap<u32, u32> {
        let pilots: BTreeSet<u32> = self.probes.iter().map(|probe| probe.pilot).collect();
        let grant = |pilot: u32| {
            let listed =
                self.jobs.iter().find(|job| job.pilot == Some(pilot)).and_then(|job| job.cores);
            listed
                .filter(|_| !subject.site.exclusive)
                .unwrap_or(subject.capacity.cores.unwrap_or(1) * self.nodes_of(pilot))
        };
        pilots.into_iter().map(|pilot| (pilot, grant(pilot))).collect()
    }

    /// The calls that submitted the pilots, and the seconds from the first order to the last answer.
    pub(crate) fn submission(&self) -> (usize, f64) {
        let pilots = || self.record.pilots.iter().filter(|pilot| pilot.submitted.is_some());
        let calls: BTreeSet<_> = pilots().map(|pilot| pilot.first).collect();
        let span = pilots()
            .filter_map(|pilot| pilot.submitted)
            .max()
            .zip(pilots().map(|pilot| pilot.ordered).min());
        (calls.len(), span.map_or(0.0, |(last, first)| last.since(first).as_secs_f64()))
    }
}

pub(super) fn run(suite: &Suite, subject: &Subject) -> Trial<Pool> {
    let mut shape = shape(subject);
    while shape.pilots > 1 && subject.site.is_batch() && !suite.can_afford(driver::cost(shape)) {
        shape.pilots -= 1;
    }
    let allocation =
        subject.settings.keys.get("allocation").map(|value| ("allocation", value.clone()));
    let mut run = Driver::on(suite, subject, shape, allocation.as_slice())?;
    let slots = subject.slots(shape);
    let load = Load::on(slots);
    load.top_up(&mut run);
    run.await_queue(|run| {
        load.top_up(run);
        Ok(run.status.tasks.running > 0)
    })?;
    let queued = |run: &Driver| run.status.sites.iter().map(|site| site.pilots.queued).sum::<u32>();
    load.keep_until(&mut run, suite.wait.min(STRAGGLERS), |run| queued(run) == 0)?;
    let absent = queued(&run);
    load.await_nodes(&mut run, &[shape.nodes])?;
    load.await_wave(&mut run)?;
    let (from, jobs) = (now(), subject.jobs(&run.prefix)?);
    let window = (from, from + load.probe_time.as_secs_f64());
    load.keep_until(&mut run, load.probe_time + STATUS_LAG, |_| false)?;
    load.await_wave(&mut run)?;
    let probes = probe::read(&run.heard);
    run.clear()?;
    if probes.is_empty() {
        return Err(Halt::Broken(format!("no probe task succeeded: {}", failures(&run)?)));
    }

    let token = run.folder.join("sites.toml");
    let command = format!("set -- {}; {FACTS}", quote(token.display().to_string()));
    batch(&mut run, "fact setup", vec![json!({ "command": command }); slots.min(32) as usize])?;
    let mut facts = BTreeMap::<String, BTreeSet<String>>::new();
    for (name, value) in
        run.heard.iter().filter_map(|(_, line)| line.strip_prefix("fact ")?.split_once(' '))
    {
        facts.entry(name.to_owned()).or_default().insert(value.to_owned());
    }
    let can_stage = subject.site.ssh.is_none() || subject.site.staging() == Staging::Copy;
    let files = can_stage.then(|| file_trip(&mut run)).transpose()?;
    let hellos = (0..HELLOS).map(|number| json!({ "command": format!("echo hello {number}") }));
    let hellos = batch(&mut run, "hello", hellos.collect())?;
    let record = run.end()?;
    Ok(Pool { began: run.began, probes, window, jobs, absent, record, facts, files, hellos })
}

fn failures(run: &Driver) -> Trial<String> {
    let rows = run.results(&["--failed"])?;
    let errors = rows.iter().filter_map(|row| row["error"].as_str());
    Ok(errors.take(2).collect::<Vec<_>>().join("; "))
}

/// Runs tasks that each print a line beginning with `word`, for a limited time.
fn batch(run: &mut Driver, word: &str, tasks: Vec<serde_json::Value>) -> Trial<Batch> {
    let (before, failed) = (run.heard.len(), run.status.tasks.failed);
    let (count, began) = (tasks.len() as u64, now());
    let answers = |run: &Driver| {
        run.heard[before..]
            .iter()
            .filter(|(_, line)| line.starts_with(word))
            .map(|&(time, _)| time)
            .collect::<Vec<_>>()
    };
    let clock = Instant::now();
    run.send(tasks);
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
    Ok(Batch { done: times.len() as u32, seconds })
}

fn file_trip(run: &mut Driver) -> Trial<FileTrip> {
    let contents: Vec<Vec<u8>> = (0..FILE_TASKS)
        .map(|_| std::iter::repeat_with(|| fastrand::u8(..)).take(FILE_SIZE).collect())
        .collect();
    contents.iter().enumerate().try_for_each(|(number, bytes)| {
        std::fs::write(run.folder.join(format!("in.{number}")), bytes)
    })?;
    let plain = json!({ "command": "cat /dev/null && echo plain" });
    let plain = batch(run, "plain", vec![plain; FILE_TASKS as usize])?;
    let tasks = (0..FILE_TASKS).map(|n| json!({ "command": format!("cat in.{n} >out.{n} && echo staged"), "inputs": format!("in.{n}"), "outputs": format!("out.{n}") }));
    let staged = batch(run, "staged", tasks.collect())?;
    let is_intact = |(number, bytes): &(usize, &Vec<u8>)| {
        std::fs::read(run.folder.join(format!("out.{number}"))).is_ok_and(|back| back == **bytes)
    };
    let (intact, errors) =
        (contents.iter().enumerate().filter(is_intact).count() as u32, failures(run)?);
    Ok(FileTrip {
        plain,
        is_finished: staged.seconds < PHASE_LIMIT.as_secs_f64(),
        staged: Batch { done: intact, ..staged },
        errors,
    })
}
