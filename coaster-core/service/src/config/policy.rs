//! The operator's policy file: defaults and limits for every user's batch sites on this host.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use coaster_engine::problem::{At, Problem, Result, unknown};
use coaster_engine::site::Caps;
use encoding_rs_io::DecodeReaderBytesBuilder;
use toml::de::DeValue;

use super::Settings;
use super::file::{document, fill, in_order, place};
use crate::scheduler;

const USUAL_PATH: &str = "/etc/coaster/policy.toml";
const MAX_SIZE: u64 = 1 << 20;
const LIMITS: [&str; 5] =
    ["max_pilots", "max_queued_pilots", "max_submit_rate", "max_node_hours", "poll_interval"];

#[derive(Default)]
pub struct Policy {
    path: PathBuf,
    defaults: Settings,
    pub(crate) caps: Caps,
}

impl Policy {
    /// It is empty only if nobody has written one. It blocks.
    pub fn read() -> Result<Policy> {
        let named = std::env::var_os("COASTER_POLICY").filter(|path| !path.is_empty());
        let is_absent = |error: std::io::Error| error.kind() == ErrorKind::NotFound;
        if named.is_none() && Path::new(USUAL_PATH).symlink_metadata().is_err_and(is_absent) {
            return Ok(Policy::default());
        }
        let path = PathBuf::from(named.unwrap_or(USUAL_PATH.into()));
        let (name, mut bytes) = (format!("the policy file {}", path.display()), Vec::new());
        let remedy = "have the site's operator mend it, since no run starts without it";
        let decoded = |file| DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
        File::open(&path)
            .and_then(|file| decoded(file).take(MAX_SIZE + 1).read_to_end(&mut bytes))
            .map_err(|error| Problem::new(error).remedy(remedy).at(&name))?;
        if bytes.len() as u64 > MAX_SIZE {
            return Err(Problem::new("larger than the limit of 1 MiB").remedy(remedy).at(name));
        }
        Ok(Policy { path, ..Policy::parse(&String::from_utf8_lossy(&bytes), &name)? })
    }

    fn parse(text: &str, file: &str) -> Result<Policy> {
        let place = |offset| place(text, file, offset);
        let (mut defaults, mut limits) = (Settings::default(), Settings::default());
        let only_limits = |limits: &Settings| {
            let other = limits.keys.keys().find(|key| !LIMITS.contains(&key.as_str()));
            other.map_or(Ok(()), |key| {
                let remedy = format!("move it to [defaults]; the limits are {}", LIMITS.join(", "));
                Err(Problem::new(format!("`{key}` cannot be limited")).remedy(remedy))
            })
        };
        for (table, offset, value) in in_order(document(text, file)?) {
            match (&*table.to_lowercase(), value.into_inner()) {
                ("defaults", DeValue::Table(keys)) => fill(&mut defaults, keys, place, |_| Ok(()))?,
                ("limits", DeValue::Table(keys)) => fill(&mut limits, keys, place, only_limits)?,
                (_, DeValue::Table(_)) => {
                    return Err(unknown("table", &table, ["defaults", "limits"]).at(place(offset)));
                }
                _ => {
                    return Err(Problem::new(format!("`{table}` is outside any table"))
                        .remedy("put it under [defaults] or [limits]")
                        .at(place(offset)));
                }
            }
        }
        let (most, is_given) = (limits.site().at(file)?, |key| limits.keys.contains_key(key));
        let caps = Caps {
            max_pilots: is_given("max_pilots").then_some(most.max_pilots),
            max_queued_pilots: most.max_queued_pilots,
            max_submit_rate: most.max_submit_rate,
            max_node_hours: most.max_node_hours,
            poll_interval: is_given("poll_interval").then_some(most.poll_interval.0),
        };
        Ok(Policy { defaults, caps, ..Policy::default() })
    }

    /// For a site on this host that names none.
    pub fn choose_scheduler(&self, settings: &mut Settings) {
        if let Some(scheduler) = self.defaults.keys.get("scheduler") {
            settings.keys.entry("scheduler").or_insert(scheduler.clone());
        }
    }

    /// Fills the defaults in and applies the limits, for a site whose pilots this host submits.
    /// Returns the words for what was capped.
    pub fn apply(&self, settings: &mut Settings) -> Result<Option<String>> {
        let site = settings.site()?;
        if !site.is_batch() {
            return Ok(None);
        }
        // Another scheduler would have other queues. `pbs` stands for both of its kinds.
        let family = |kind| scheduler::named(kind).map(|it| it.dialect().variables.signs);
        let meant = self.defaults.site()?.scheduler;
        if !self.defaults.keys.contains_key("scheduler")
            || family(&meant) == family(&site.scheduler)
        {
            for (key, value) in &self.defaults.keys {
                settings.keys.entry(key).or_insert(value.clone());
            }
        }
        let (wanted, mut site) = (settings.site()?, settings.site()?);
        let changes = self.caps.lower(&mut site);
        let values = |site: &coaster_engine::site::Site| -> [(&str, Option<toml::Value>); 7] {
            [
                ("max_pilots", Some(site.max_pilots.get().into())),
                ("max_nodes", Some(site.max_nodes.get().into())),
                ("node_granularity", Some(site.node_granularity.get().into())),
                ("max_queued_pilots", site.max_queued_pilots.map(|it| it.get().into())),
                ("max_submit_rate", site.max_submit_rate.map(Into::into)),
                ("max_node_hours", site.max_node_hours.map(Into::into)),
                ("poll_interval", Some(site.poll_interval.to_string().into())),
            ]
        };
        for ((key, now), (_, before)) in values(&site).into_iter().zip(values(&wanted)) {
            settings.keys.extend(
                now.filter(|now| before.as_ref() != Some(now)).map(|now| (key.to_owned(), now)),
            );
        }
        let words = || format!("by the policy in {}, {}", self.path.display(), changes.join("; "));
        Ok((!changes.is_empty()).then(words))
    }
}
