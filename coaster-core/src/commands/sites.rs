//! `coaster sites`.

use std::fmt::Write as _;
use std::path::PathBuf;
use std::time::Duration;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::site::{Limits, Site};
use coaster_engine::text::{count, printable};
use coaster_engine::units::Span;
use coaster_service::agent::{Survey, installed_scheduler, is_on_path, survey};
use coaster_service::config::Settings;
use coaster_service::scheduler::{self, Queue, Surroundings};
use serde_json::{Value, json};

use super::site_args::obey_policy;
use super::{Exit, SiteArgs, print};

#[derive(clap::Subcommand)]
pub(super) enum SitesCommand {
    /// Print each site with its defaults filled in, and what would stop it from running
    Show {
        /// The site file [default: as for `run`]
        file: Option<PathBuf>,
        /// Print JSON, with durations in seconds
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        options: SiteArgs,
    },
    /// Ask this cluster's scheduler, and print a site file for it
    Detect {
        /// The queue to describe [default: the scheduler's own]
        #[arg(long, value_name = "Q")]
        queue: Option<String>,
        /// Describe this GRAM gateway, and not a scheduler of this host's
        #[arg(long, value_name = "CONTACT")]
        gateway: Option<String>,
        /// Print a draft of the operator's policy file instead
        #[arg(long)]
        policy: bool,
    },
    /// Print a Swift sites.xml or swift.conf as a site file, with what was left behind
    Import { file: PathBuf },
}

pub(super) async fn sites(command: SitesCommand) -> Result<Exit> {
    match command {
        SitesCommand::Show { file, json, mut options } => {
            options.sites = file.or(options.sites);
            let mut sites = options.chosen()?;
            obey_policy(&mut sites)?;
            let sites: Vec<Value> = sites.iter().map(describe).collect::<Result<_>>()?;
            print(if json {
                format!("{:#}\n", Value::from(sites))
            } else {
                printable(&sites.iter().map(as_text).collect::<Vec<_>>().join("\n"))
            })
        }
        SitesCommand::Detect { queue, gateway, policy } => {
            print(printable(&detect(queue, gateway, policy).await?))
        }
        SitesCommand::Import { file } => {
            let sites: Vec<String> = crate::site_file::read(&file, &Settings::default())?
                .iter()
                .map(imported)
                .collect::<Result<_>>()?;
            print(printable(&sites.join("\n")))
        }
    }
}

fn describe(settings: &Settings) -> Result<Value> {
    let mut site = settings.site()?;
    if let Some(scheduler) = scheduler::named(&site.scheduler) {
        scheduler.show_defaults(&mut site);
    }
    site.staging = Some(site.staging());
    let mut described = json!(site);
    described["notes"] = json!(settings.import.notes);
    described["problems"] = settings.problems()?.iter().map(Problem::one_line).collect();
    Ok(described)
}

/// Only the keys that the file gave. A site that would not run is commented out.
fn imported(settings: &Settings) -> Result<String> {
    let mut site = describe(settings)?;
    let is_off = settings.import.is_unlisted || site["problems"] != json!([]);
    let is_kept = |key: &String| {
        settings.keys.contains_key(key) || ["name", "problems", "notes"].contains(&key.as_str())
    };
    if let Some(keys) = site.as_object_mut() {
        keys.retain(|key, _| is_kept(key));
    }
    let text = as_text(&site);
    let (comments, keys): (Vec<&str>, Vec<&str>) =
        text.lines().partition(|line| line.starts_with('#'));
    let unlisted = settings
        .import
        .is_unlisted
        .then_some("# note: the file's `sites` list leaves this one out");
    let comments = comments.into_iter().chain(unlisted).map(|line| format!("{line}\n"));
    Ok(comments
        .chain(keys.iter().map(|line| format!("{}{line}\n", if is_off { "# " } else { "" })))
        .collect())
}

fn as_text(site: &Value) -> String {
    let key_text = |name: &str| {
        if name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
            name.to_owned()
        } else {
            json!(name).to_string()
        }
    };
    let mut text = format!("[site.{}]\n", key_text(site["name"].as_str().unwrap_or_default()));
    for (key, value) in site.as_object().into_iter().flatten() {
        let is_duration = ["_time", "_timeout", "_interval"].iter().any(|end| key.ends_with(end));
        let _ = match value {
            _ if key == "name" || value.is_null() || *value == json!([]) || *value == json!({}) => {
                Ok(())
            }
            Value::Array(lines) if key == "problems" || key == "notes" => {
                lines.iter().filter_map(Value::as_str).try_for_each(|line| {
                    writeln!(text, "# {}: {}", key.trim_end_matches('s'), line.replace('\n', " "))
                })
            }
            Value::Object(env) => env
                .iter()
                .try_for_each(|(name, value)| writeln!(text, "{key}.{} = {value}", key_text(name))),
            Value::Number(n) if is_duration => writeln!(
                text,
                "{key} = \"{}\"",
                Span(Duration::from_secs_f64(n.as_f64().unwrap_or(0.0)))
            ),
            Value::Number(n) if key == "memory_per_node" || key == "cache_size" => {
                writeln!(text, "{key} = \"{}M\"", n.as_u64().unwrap_or(0) >> 20)
            }
            _ => writeln!(text, "{key} = {value}"),
        };
    }
    text
}

async fn detect(queue: Option<String>, gateway: Option<String>, is_policy: bool) -> Result<String> {
    let behind_gateway = gateway.is_some().then(|| "gram".to_owned().into());
    let Some(scheduler) = behind_gateway.or_else(installed_scheduler) else {
        if is_policy {
            return Err(Problem::new("no scheduler was found")
                .remedy("run this on the cluster's login node"));
        }
        let hint = "# For a GRAM gateway: coaster sites detect --gateway HOST/jobmanager-NAME\n";
        let hint = if is_on_path("globusrun") { hint } else { "" };
        return Ok(format!(
            "# Neither {} is on PATH, so this site is the machine itself.\n{hint}\
             [site.local]\nscheduler = \"local\"\n",
            scheduler::programs().join(" nor ")
        ));
    };
    let mut wanted = Site { scheduler, queue, gateway, ..Site::default() };
    let surroundings = Surroundings::now();
    let mut found = survey(&wanted, &surroundings).await;
    if found.is_err() && wanted.queue.is_none() {
        // With no default queue, any open one makes a file that works.
        let sized = Site { cores_per_node: Some(std::num::NonZeroU32::MIN), ..wanted.clone() };
        let queues = survey(&sized, &surroundings).await?.queues;
        wanted.queue = queues.into_iter().find(|queue| queue.is_open).map(|queue| queue.name);
        found = survey(&wanted, &surroundings).await;
    }
    let Survey { site, queue, queues, .. } = found?;
    let capacity = site.capacity(&queue.facts)?;
    let (file, table) = if is_policy {
        ("/etc/coaster/policy.toml", "defaults")
    } else {
        ("sites.toml", "site.cluster")
    };
    let mut text =
        format!("# Written by `coaster sites detect`. Save it as {file}.\n#\n# Queues:\n");
    // More is known of the one that is used.
    text.extend(
        queues.iter().map(|one| describe_queue(if one.name == queue.name { &queue } else { one })),
    );
    let _ = writeln!(text, "\n[{table}]\nscheduler = {}", json!(site.scheduler));
    text.extend(site.gateway.iter().map(|gateway| format!("gateway = {}\n", json!(gateway))));
    text.extend((!queue.name.is_empty()).then(|| format!("queue = {}\n", json!(queue.name))));
    if is_policy {
        return Ok(text + &draft_limits(capacity.max_pilots));
    }
    text.extend(site.pe.iter().map(|pe| {
        format!("pe = {}  # for pilots of several nodes, choose one that spans hosts\n", json!(pe))
    }));
    text.extend(site.launcher.iter().map(|launcher| format!("launcher = {}\n", json!(launcher))));
    text.extend(scheduler::named(&site.scheduler).map(|it| it.suggest_keys(is_on_path)));
    if capacity.min_nodes > 1 {
        let _ = writeln!(text, "max_nodes = {}  # the queue takes no fewer", capacity.min_nodes);
    }
    text += &match capacity.cores {
        Some(cores) => format!("cores_per_node = {cores}  # fewer may start sooner\n"),
        None => "# cores_per_node = 16  # the scheduler does not tell; without it, too many nodes are ordered\n".to_owned(),
    };
    let _ = write!(
        text,
        "pilot_time = \"{}\"  # the longest pilot: more than your longest task\n\
         max_pilots = {}  # queued and running\n\
         # account = \"my-project\"\n\
         # setup = [\"module load python\"]\n",
        Span(capacity.pilot_time.unwrap_or_default()),
        capacity.max_pilots,
    );
    Ok(text)
}

/// A user may choose another queue, so nothing that was found of this one is a default.
fn draft_limits(max_pilots: u32) -> String {
    format!(
        "# setup = [\"module load python\"]\n\n\
         # For each of a user's runs.\n\
         [limits]\n\
         max_pilots = {max_pilots}  # queued and running\n\
         poll_interval = \"1m\"  # the least time between two status calls\n\
         # max_queued_pilots = 10\n\
         # max_submit_rate = 1  # calls a second\n\
         # max_node_hours = 10000\n"
    )
}

fn describe_queue(queue: &Queue) -> String {
    let facts = &queue.facts;
    let Limits { time, nodes, cores, .. } = facts.limits;
    let parts = [
        facts.cores.map(|cores| format!("{} a node", count(cores, "core"))),
        nodes.least.map(|nodes| format!("at least {} a job", count(nodes, "node"))),
        nodes.most.map(|nodes| format!("up to {} a job", count(nodes, "node"))),
        cores.least.map(|cores| format!("at least {} a job", count(cores, "core"))),
        cores.most.map(|cores| format!("up to {} a job", count(cores, "core"))),
        time.least.map(|time| format!("at least {}", Span(time))),
        time.most.map(|time| format!("up to {}", Span(time))),
        (!queue.pes.is_empty()).then(|| format!("parallel environments: {}", queue.pes.join(" "))),
        (!queue.is_open).then(|| "closed".to_owned()),
    ];
    let name = if queue.name.is_empty() { "(the only one)" } else { &queue.name };
    format!("#   {name}: {}\n", parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
}
