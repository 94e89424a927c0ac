//! `forecast`: a workload in the simulator. The limiting factor is the limit whose lifting helps most.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use coaster_core::commands::SiteArgs;
use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::site::{Facts, Site};
use coaster_engine::text::count;
use coaster_engine::units::Span;
use coaster_engine::{Ending, misfit};
use coaster_service::agent::is_missing;
use coaster_service::config::Settings;
use coaster_service::driver::{block_on, capacity_of};
use lrm_mocks::{Profile, profile};
use simulator::{Batch, Outcome, Place, Scenario, simulate};

use crate::mock::MockArgs;
use crate::report::document::Report;
use crate::report::reading;

const START_OF_A_TASK: Duration = Duration::from_millis(2);
const LARGEST_CLUSTER: u32 = 50_000;

#[derive(clap::Args)]
pub(crate) struct ForecastArgs {
    /// How many one-core tasks
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=5_000_000))]
    tasks: u32,
    /// How long each takes
    #[arg(long, value_name = "D")]
    time: Span,
    /// How long a pilot waits in the queue [default: 0s, or the mock's]
    #[arg(long, value_name = "D")]
    queue_wait: Option<Span>,
    /// Take the site's delays and rates from this --json of the suite's
    #[arg(long, value_name = "FILE")]
    measured: Option<PathBuf>,
    #[command(flatten)]
    sites: SiteArgs,
    #[command(flatten)]
    mock: MockArgs,
}

type Lift = fn(&mut Place);

fn four_times(number: NonZeroU32) -> NonZeroU32 {
    number.saturating_mul(const { NonZeroU32::new(4).unwrap() })
}

const LIMITS: [(&str, Lift); 8] = [
    ("max_tasks", |place| place.site.max_tasks = None),
    ("max_submit_rate", |place| place.site.max_submit_rate = None),
    ("max_queued_pilots", |place| place.site.max_queued_pilots = None),
    ("tasks_per_node", |place| place.site.tasks_per_node = None),
    ("max_pilots", |place| place.site.max_pilots = four_times(place.site.max_pilots)),
    ("pilot_time", |place| place.site.pilot_time.0 *= 4),
    ("the scheduler's delays", |place| place.profile.delays = profile::Delays::default()),
    ("the size of the cluster", |place| {
        place.site.max_pilots = four_times(place.site.max_pilots);
        place.profile.nodes.count = (place.profile.nodes.count * 4).min(LARGEST_CLUSTER);
    }),
];

/// A cluster like the one that the site's scheduler describes.
fn real_place(settings: &Settings) -> Result<Place> {
    let mut site = settings.site()?;
    let capacity = match site.ssh.is_none() && is_missing(&site) && site.cores_per_node.is_some() {
        true => site.capacity(&Facts::default())?,
        false => block_on(capacity_of(settings))?,
    };
    site.adopt_scheduler(&capacity);
    let mut profile = Profile::load("slurm", &["delays.submit=100ms"]).map_err(Problem::new)?;
    profile.nodes.count = capacity
        .facts
        .nodes
        .unwrap_or(capacity.max_pilots.max(1).saturating_mul(capacity.max_nodes))
        .min(LARGEST_CLUSTER);
    profile.nodes.cores = capacity.facts.cores.max(capacity.cores).unwrap_or(1);
    profile.nodes.memory_mb = capacity
        .facts
        .memory
        .max(site.memory_per_node.map(|size| size.0))
        .map_or(1 << 20, |bytes| bytes >> 20);
    profile.nodes.gpus = capacity.node.gpus;
    site.cores_per_node = capacity.cores.and_then(NonZeroU32::new);
    profile.queues[0] = profile::QueueSettings {
        name: "queue".to_owned(),
        max_time: capacity.facts.limits.time.most.map(profile::Span),
        max_nodes: capacity.facts.limits.nodes.most,
        ..Default::default()
    };
    Ok(Place::new(site, profile))
}

/// Gives the place what the suite measured there, at scale if it went that far. Returns the most tasks
/// a second that its nodes were seen to take.
fn adopt(place: &mut Place, report: &Report) -> Result<Option<f64>> {
    let name = &place.site.name;
    if report.sites.iter().all(|site| site.name != *name) {
        return Err(Problem::new(format!("--measured: it is from another site than {name}"))
            .remedy("name a --json of this site"));
    }
    let span = |check, figure| {
        Some(profile::Span(Duration::try_from_secs_f64(report.figure(name, check, figure)?).ok()?))
    };
    let delays = &mut place.profile.delays;
    delays.submit = span("submit-rate", "submit_seconds").unwrap_or(delays.submit);
    delays.queue_wait = span("ramp-up", "queue_seconds").unwrap_or(delays.queue_wait);
    let start = span("scale", "callback_seconds").or(span("ramp-up", "worker_start_seconds"));
    delays.boot = start.unwrap_or(delays.boot);
    Ok(report.figure(name, "scale", "tasks_a_second").filter(|&rate| rate >= 1.0))
}

fn assumptions(Place { site, profile, .. }: &Place) -> String {
    let (Site { name, .. }, delays) = (site, &profile.delays);
    format!(
        "  site {name}: {} of {}, all free; {} a submission, {} in the queue, {} to boot\n",
        count(profile.nodes.count, "node"),
        count(profile.nodes.cores, "core"),
        Span(delays.submit.0),
        Span(delays.queue_wait.0),
        Span(delays.boot.0),
    )
}

pub(crate) fn forecast(arguments: &ForecastArgs) -> Result<String> {
    let measured = arguments.measured.as_deref().map(reading::read).transpose()?;
    let (mut places, mut rates) = (Vec::new(), Vec::new());
    for settings in arguments.mock.sites(&arguments.sites)? {
        let mut place = match arguments.mock.profile()? {
            Some(profile) => Place::new(settings.site()?, profile),
            None => real_place(&settings).at(format_args!("site {}", settings.name))?,
        };
        if !place.site.is_batch() {
            return Err(Problem::new(format!("site {} has no pilots to forecast", settings.name))
                .remedy("name a batch scheduler"));
        }
        let queue = place
            .profile
            .queues
            .iter()
            .position(|queue| Some(&queue.name) == place.site.queue.as_ref());
        place.profile.queues.swap(0, queue.unwrap_or(0));
        rates.push(measured.as_ref().map(|it| adopt(&mut place, it)).transpose()?.flatten());
        place.profile.delays.queue_wait = arguments
            .queue_wait
            .map_or(place.profile.delays.queue_wait, |wait| profile::Span(wait.0));
        place.latency = Duration::from_millis(if place.site.ssh.is_some() { 50 } else { 0 });
        places.push(place);
    }
    let mut batch = Batch::new(arguments.tasks, arguments.time.0 + START_OF_A_TASK);
    batch.requirements.time = Some(arguments.time.0);
    let capacities: Vec<_> = places.iter().map(Place::capacity).collect::<Result<_>>()?;
    misfit(
        &batch.requirements,
        places.iter().map(|place| &place.site).zip(capacities.iter().map(Some)),
    )
    .map_or(Ok(()), Err)?;
    let scenario =
        Scenario { places, batches: vec![batch], is_forecast: true, ..Scenario::default() };
    let run = |scenario: &Scenario| simulate(scenario).map_err(Problem::new);
    let Outcome { ending, mut duration, tasks, sites, .. } = run(&scenario)?;

    // A limit counts if lifting it saves a tenth, and a later one only if it saves a tenth more.
    let mut factor =
        ("the time of one task; nothing else holds the work back".to_owned(), duration);
    for (name, lift) in LIMITS {
        let mut lifted = scenario.clone();
        lifted.places.iter_mut().for_each(lift);
        if format!("{lifted:?}") != format!("{scenario:?}")
            && let Ok(faster) = run(&lifted)
            && faster.duration < factor.1.mul_f64(0.9)
        {
            factor = (
                format!("{name}; eased, the run would take {}", Span(faster.duration)),
                faster.duration,
            );
        }
    }
    let mut node_hours = sites.iter().map(|site| site.node_seconds).sum::<f64>() / 3600.0;
    if let Some(rate) = rates.into_iter().sum::<Option<f64>>() {
        let at_that_rate = Duration::from_secs_f64(f64::from(arguments.tasks) / rate);
        if at_that_rate > duration {
            node_hours *= at_that_rate.div_duration_f64(duration);
            duration = at_that_rate;
            factor.0 = format!("dispatch, which `scale` measured at {rate:.0} tasks a second");
        }
    }
    if tasks.done < tasks.total() {
        let why = if let Ending::Stopped(problem) = ending {
            problem.one_line()
        } else {
            "tasks outlast their pilots; raise pilot_time".to_owned()
        };
        factor.0 = format!("only {} would be done: {why}", count(tasks.done, "task"));
    }
    Ok(format!(
        "duration: {} ({:.1} s)\npilots: {}\nnode-hours: {:.2}\nlimiting factor: {}\nassumptions:\n  every task takes one core for {}, which --time declares, and {} to start; none fails\n{}",
        Span(duration),
        duration.as_secs_f64(),
        sites.iter().map(|site| site.pilots_started).sum::<u32>(),
        node_hours,
        factor.0,
        arguments.time,
        Span(START_OF_A_TASK),
        scenario.places.iter().map(assumptions).collect::<String>(),
    ))
}
