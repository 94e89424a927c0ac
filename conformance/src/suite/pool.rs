//! The trial that most checks share: a few pilots, kept full of probes until all have come, and
//! then used for whichever further phases the chosen checks need.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use coaster_engine::site::{SchedulerKind, Staging};
use coaster_engine::text::quote;
use serde_json::json;

use super::driver::{Driver, Record, now};
use super::files::{self, FileTrip, Filesystem};
use super::leftovers::{self, Aftermath};
use super::load::Load;
use super::nodes::{self, Batch, Sight};
use super::observer::Job;
use super::probe::{self, Probe};
use super::{Halt, Need, Shape, Subject, Suite, Trial};

const PILOTS: u32 = 8;
const PILOT_TIME: Duration = Duration::from_mins(5);
/// The first pilot must still have time for the rest of the trial.
const STRAGGLERS: Duration = Duration::from_mins(2);
/// A probe that has just started may not be listed as running yet.
const STATUS_LAG: Duration = Duration::from_millis(250);
pub(crate) const HELLOS: u32 = 1000;

/// Where a cgroup hides the others, every job counts its devices from 0. So an index is looked up
/// among the device files that the task may open.
const NAME_THE_GPU: &str = r#"gpu=${ROCR_VISIBLE_DEVICES:-${CUDA_VISIBLE_DEVICES:-$ZE_AFFINITY_MASK}} open=()
for file in $(ls -v /dev/nvidia[0-9]* 2>/dev/null || ls -v /dev/dri/renderD* 2>/dev/null); do
    { true <"$file"; } 2>/dev/null && open+=("$file"); done
[[ $gpu =~ ^[0-9]+$ && -z $LRM_MOCK_NODE ]] && gpu=${open[gpu]:-$gpu}
echo gpu $COASTER_TASK_ID "$gpu"; sleep 2"#;

/// What a phase that was not needed would have found is absent, or empty.
pub(crate) struct Pool {
    pub(crate) began: f64,
    pub(crate) shape: Shape,
    pub(crate) probes: Vec<Probe>,
    /// While every pilot that came was there, and tasks waited.
    pub(crate) window: (f64, f64),
    /// As the scheduler listed them in that time.
    pub(crate) jobs: Vec<Job>,
    /// Pilots that still waited for other users' jobs when the wait ended.
    pub(crate) absent: u32,
    /// The site refused further pilots for its limit on jobs.
    pub(crate) is_at_job_limit: bool,
    pub(crate) record: Record,
    facts: Vec<Sight>,
    /// By `max_tasks`, so that some workers may get no task.
    is_capped: bool,
    /// Also absent where the suite's files cannot reach the tasks.
    pub(crate) files: Option<FileTrip>,
    pub(crate) hellos: Option<Batch>,
    pub(crate) filesystem: Option<Filesystem>,
    /// Tasks that each asked for one, and the devices that they were shown.
    pub(crate) gpus: Vec<(Probe, String)>,
    pub(crate) aftermath: Option<Aftermath>,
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
    /// What `facts.sh` said on each node of each pilot. There is at least one.
    pub(crate) fn facts(&self) -> Trial<&[Sight]> {
        let is_seen = |probe: &&Probe| {
            self.facts.iter().any(|sight| sight.pilot == probe.pilot && sight.node == probe.node)
        };
        if let Some(Probe { node, .. }) =
            self.probes.iter().find(|it| !is_seen(it) && !self.is_capped)
        {
            return Err(Halt::CouldNotRun(format!(
                "on {node}, the task that asks about its node did not end in time"
            )));
        }
        let none =
            || Halt::CouldNotRun("no task that asks about its node ended in time".to_owned());
        Some(&self.facts[..]).filter(|facts| !facts.is_empty()).ok_or_else(none)
    }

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
                .filter(|_| !subject.site.exclusive && !subject.shuns_threads())
                .unwrap_or(subject.capacity.cores.unwrap_or(1) * self.nodes_of(pilot))
        };
        pilots.into_iter().map(|pilot| (pilot, grant(pilot))).collect()
    }
}

pub(super) fn run(suite: &Suite, subject: &Subject) -> Trial<Pool> {
    let shape = suite.affordable(subject, shape(subject));
    let is_watched = suite.needs(Need::Leftovers) && subject.site.is_batch();
    let post = is_watched.then(|| subject.folder(suite)).transpose()?;
    let sentinel = post.as_ref().map(|post| leftovers::sentinel(post, shape)).unwrap_or_default();
    let mut changes = vec![("setup", probe::around_setup(&subject.site, &sentinel).into())];
    changes.extend(subject.settings.keys.get("allocation").map(|it| ("allocation", it.clone())));
    let mut run = Driver::on(suite, subject, shape, &changes)?;
    let load = Load::on(subject.slots(shape));
    load.top_up(&mut run);
    run.await_queue(|run| {
        load.top_up(run);
        Ok(run.status.tasks.running > 0)
    })?;
    let have_come = load.await_pilots(&mut run, subject, 1, suite.options.wait.min(STRAGGLERS))?;
    let absent = if have_come { 0 } else { run.pilots().queued };
    load.await_nodes(&mut run, &[shape.nodes])?;
    load.await_wave(&mut run)?;
    let (from, mut jobs) = (now(), subject.jobs(&run.prefix)?);
    if subject.site.scheduler == SchedulerKind::Here {
        jobs.extend(subject.surrounding_job());
    }
    let window = (from, from + load.probe_time.as_secs_f64());
    load.keep_until(&mut run, load.probe_time + STATUS_LAG, |_| false)?;
    load.await_wave(&mut run)?;
    let (probes, is_at_job_limit) = (probe::read(&run.heard), run.is_at_job_limit());
    run.clear()?;
    if probes.is_empty() {
        return Err(Halt::Broken(format!(
            "no probe task succeeded\n{}",
            run.failures()?.join("\n")
        )));
    }

    let can_stage = subject.site.ssh.is_none() || subject.site.staging() == Staging::Copy;
    let files =
        (suite.needs(Need::Files) && can_stage).then(|| files::trip(&mut run)).transpose()?;
    let hellos = suite.needs(Need::Hellos).then(|| nodes::hellos(&mut run, HELLOS)).transpose()?;
    let filesystem = (suite.needs(Need::Filesystem))
        .then(|| files::filesystem(suite, subject, &mut run))
        .transpose()?;
    let devices = subject.capacity.node.gpus * run.workers();
    let gpus = if suite.needs(Need::Gpus) { gpu_tasks(&mut run, devices)? } else { Vec::new() };
    if suite.needs(Need::Leftovers) {
        leftovers::plant_strays(&mut run)?;
    }
    let token = quote(run.folder.join("sites.toml").display().to_string());
    let script = format!("set -- {token}\n{}", include_str!("facts.sh"));
    let facts =
        if suite.needs(Need::Facts) { nodes::on_each_node(&mut run, &script)? } else { Vec::new() };
    let record = run.end()?;
    let aftermath = post.map(|post| leftovers::aftermath(suite, subject, &post)).transpose()?;
    Ok(Pool {
        began: run.began,
        shape,
        probes,
        window,
        jobs,
        absent,
        is_at_job_limit,
        record,
        facts,
        is_capped: subject.site.max_tasks.is_some(),
        files,
        hellos,
        filesystem,
        gpus,
        aftermath,
    })
}

/// Twice as many as there are devices, so that a worker could hand one out twice.
fn gpu_tasks(run: &mut Driver, devices: u32) -> Trial<Vec<(Probe, String)>> {
    let mut task = probe::around(NAME_THE_GPU);
    task["gpus"] = json!(1);
    let before = run.heard.len();
    nodes::batch(run, "probe", vec![task; 2 * devices as usize])?;
    let heard = &run.heard[before..];
    let device_of = |probe: &Probe| {
        let start = format!("gpu {} ", probe.task);
        heard.iter().find_map(|(_, line)| line.strip_prefix(&start)).unwrap_or_default().to_owned()
    };
    Ok(probe::read(heard).into_iter().map(|probe| (probe.clone(), device_of(&probe))).collect())
}
