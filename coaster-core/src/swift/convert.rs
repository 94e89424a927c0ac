//! What a Swift pool means in our keys, and what is left over.

use std::sync::LazyLock;

use coaster_engine::problem::Problem;
use coaster_service::config::Settings;
use coaster_service::scheduler::families;
use regex_lite::Regex;
use toml::Value;

use super::{Entry, Pool};

/// Most of these tuned a slow start that Coaster does not have.
const UNNEEDED: &str = "initialscore initialparalleltasks lowoverallocation highoverallocation \
    overallocationdecayfactor allocationstepsize spread parallelism reserve delaybase maxsubmitrate \
    workerlogginglevel workerloggingdirectory userhomeoverride stagingmethod staging jobtype \
    filesystem gridftp workdirectory workermanager app lazyerrors keepsitedir \
    providerstagingpinswiftfiles alwaystransferwrapperlog";

/// Minutes, `H:M` or `H:M:S`, with fields that may overflow.
pub(super) fn seconds(text: &str) -> Option<u64> {
    let fields = text.split(':').map(|field| field.trim().parse::<u32>().ok().map(u64::from));
    match fields.collect::<Option<Vec<_>>>()?[..] {
        [minutes] => Some(minutes * 60),
        [hours, minutes] => Some(hours * 3600 + minutes * 60),
        [hours, minutes, seconds] => Some(hours * 3600 + minutes * 60 + seconds),
        _ => None,
    }
}

/// floor(100 × throttle) + 1, on the digits, since 100 × 0.29 is below 29 in binary.
fn tasks_for_throttle(text: &str) -> Option<u64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let is_number =
        text.contains(|c: char| c.is_ascii_digit()) && fraction.chars().all(|c| c.is_ascii_digit());
    format!("{whole}{fraction:0<2.2}")
        .parse::<u32>()
        .ok()
        .filter(|_| is_number)
        .map(|hundredths| u64::from(hundredths) + 1)
}

/// Whether a placeholder such as `_QUEUE_`, or a variable, is left in it.
fn is_unfilled(value: &str) -> bool {
    static GAP: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(^|[^A-Za-z0-9_])_[A-Z]{2}|\{.*\}").expect("the pattern is sound")
    });
    value.contains(['_', '{']) && GAP.is_match(value)
}

struct Converter<'a> {
    site: Settings,
    /// Those that are not yet carried over.
    entries: Vec<Entry>,
    file: &'a str,
}

impl Converter<'_> {
    fn take(&mut self, names: &str) -> Option<Entry> {
        let is_meant =
            |entry: &mut Entry| names.split(' ').any(|name| name.eq_ignore_ascii_case(&entry.key));
        self.entries.extract_if(.., is_meant).last()
    }

    fn flaw(&mut self, key: &str, line: usize, problem: Problem) {
        self.site
            .import
            .flaws
            .push((key.to_owned(), problem.at(format_args!("{}:{line}", self.file))));
    }

    fn set(&mut self, key: &str, entry: &Entry, value: Option<Value>) {
        let what = format!("{} is `{}`", entry.key, entry.value.escape_debug());
        let cure = format!("correct the file, or add --set {key}=VALUE");
        let problem = match value.map(|value| self.site.set(key, value)) {
            _ if is_unfilled(&entry.value) => {
                Problem::new(format!("{what}, with an unfilled placeholder or an unset variable"))
            }
            Some(Ok(())) => return,
            Some(Err(problem)) => Problem::new(format!("{what}: {}", problem.what)),
            None => Problem::new(format!("{what}, which Swift would not understand either")),
        };
        self.flaw(key, entry.line, problem.remedy(cure));
    }

    /// For one value that many entries make up. A flaw names the first unfilled one.
    fn set_from_all(&mut self, key: &str, entries: &[Entry], value: Value) {
        if let Some(entry) = entries.iter().find(|it| is_unfilled(&it.value)).or(entries.last()) {
            self.set(key, entry, Some(value));
        }
    }

    fn carry(&mut self, names: &str, key: &str, read: fn(&str) -> Option<Value>) {
        if let Some(entry) = self.take(names) {
            self.set(key, &entry, read(&entry.value));
        }
    }

    /// For values of our own, which are valid.
    fn fix(&mut self, key: &str, value: impl Into<Value>) {
        self.site.keys.insert(key.to_owned(), value.into());
    }

    fn number(&self, key: &str) -> Option<i64> {
        let value = self.site.keys.get(key)?;
        value.as_integer().or_else(|| value.as_str()?.trim_end_matches('s').parse().ok())
    }

    fn is_on(&mut self, name: &str) -> bool {
        self.take(name).is_some_and(|entry| !entry.value.eq_ignore_ascii_case("false"))
    }

    /// Returns the scheduler's name.
    fn place(&mut self, pool: &Pool, given: &Settings) -> String {
        let (provider, manager) = (pool.provider.to_lowercase(), pool.job_manager.to_lowercase());
        let in_url =
            pool.url.to_lowercase().split_once("/jobmanager-").map(|(_, name)| name.to_owned());
        // Only a provider of pilots, or a remote one, heeds the job manager.
        let (access, scheduler) = match provider.as_str() {
            "coaster" | "coaster-persistent" => (
                manager.split(':').next().unwrap_or_default(),
                manager.rsplit(':').next().unwrap_or_default(),
            ),
            "gt2" | "gt4" | "gt5" | "ssh" | "ssh-cl" => {
                (&*provider, in_url.as_deref().unwrap_or(&manager))
            }
            _ => ("local", &*provider),
        };
        let is_local = ["", "fork", "local", access].contains(&scheduler);
        let is_known = families().any(|family| family.kind().name() == scheduler);
        let manner = self.take("workerManager");
        let is_passive = manner.is_some_and(|entry| entry.value.eq_ignore_ascii_case("passive"));
        // The command line may name another way to the pool's scheduler, or describe it.
        let has = |key| given.keys.contains_key(key);
        let named = given.keys.get("scheduler").and_then(Value::as_str);
        let is_direct = named.map_or(has("ssh") && !has("gateway"), |name| name != "gram");
        let ours = match scheduler {
            _ if is_passive && named.is_none() => "manual",
            _ if access.starts_with("gt") && !is_direct => "gram",
            _ if has("submit") && !is_local => "custom",
            _ if is_known => scheduler,
            _ if is_local => "local",
            _ => "custom",
        };
        self.fix("scheduler", ours);
        if ours == "custom" {
            let problem =
                Problem::new(format!("Coaster has no support of its own for {scheduler}"));
            self.flaw("submit", pool.line, problem.remedy("import the file, and describe the scheduler with `submit`, `status` and `cancel`"));
        }
        let url = Entry { key: "url".to_owned(), value: pool.url.clone(), line: pool.line };
        let host = pool.url.rsplit("://").next().unwrap_or_default();
        if ours == "gram" {
            let service = format!("jobmanager-{}", if is_local { "fork" } else { scheduler });
            let contact = if access == "gt4" {
                self.site
                    .import
                    .notes
                    .push("GRAM4 is no more, so the host is asked by GRAM5".into());
                format!("{}/{service}", host.split([':', '/']).next().unwrap_or_default())
            } else if host.contains('/') {
                host.to_owned()
            } else {
                format!("{host}/{service}")
            };
            self.set("gateway", &url, (!host.is_empty()).then(|| contact.into()));
        } else if access.starts_with("ssh") {
            self.set(
                "ssh",
                &url,
                Some(
                    if host.contains(':') { format!("ssh://{host}") } else { host.to_owned() }
                        .into(),
                ),
            );
            self.carry("workdirectory", "workdir", |text| Some(text.into()));
        }
        if ours == "manual" {
            let note = "in place of the persistent service, start workers with `coaster invite`";
            self.site.import.notes.push(note.to_owned());
        } else if provider == "coaster-persistent" {
            self.site.import.notes.push(
                "Coaster submits the pilots itself, in place of the persistent service".to_owned(),
            );
        }
        ours.to_owned()
    }

    fn sizes(&mut self, is_local: bool) {
        let count = |text: &str| Some(Value::Integer(text.parse().ok()?));
        let time = |text: &str| Some(format!("{}s", seconds(text)?).into());
        self.carry("slots maxJobs", "max_pilots", count);
        self.carry("maxNodes maxNodesPerJob", "max_nodes", count);
        self.carry("nodeGranularity", "node_granularity", count);
        self.carry(
            "jobsPerNode workersPerNode coastersPerNode tasksPerNode",
            "tasks_per_node",
            count,
        );
        self.carry("jobThrottle", "max_tasks", |text| {
            Some(Value::Integer(tasks_for_throttle(text)? as i64))
        });
        self.carry("maxParallelTasks", "max_tasks", count);
        self.carry("maxJobTime coasterWorkerMaxwalltime", "pilot_time", time);
        self.carry("maxtime", "pilot_time", |text| {
            Some(format!("{}s", text.parse::<u32>().ok()?).into())
        });
        self.carry("maxWalltime", "task_time", time);
        if is_local {
            self.fix("oversubscribe", true);
        } else {
            // Swift ran so many tasks whatever it had asked for. We ask for a core for each.
            self.carry("ppn coresPerNode depth", "cores_per_node", count);
            let cores = self.number("cores_per_node").max(self.number("tasks_per_node"));
            if let Some(cores) = cores {
                self.fix("cores_per_node", cores);
            }
        }
        // Swift had no limits on these by default.
        if let (None, Some(step)) = (self.number("max_nodes"), self.number("node_granularity")) {
            self.fix("max_nodes", step);
        }
        if let (None, Some(task @ 1801..)) = (self.number("pilot_time"), self.number("task_time")) {
            self.fix("pilot_time", format!("{}s", 2 * task));
        }
    }

    /// A directive for each setting whose name has the prefix.
    fn options(&mut self, prefix: &str, write: fn(&str, &str) -> String) -> Vec<(String, Entry)> {
        let own =
            self.entries.extract_if(.., |entry| entry.key.to_ascii_lowercase().starts_with(prefix));
        own.map(|entry| (write(&entry.key[prefix.len()..], &entry.value), entry)).collect()
    }

    fn requests(&mut self, scheduler: &str) {
        let text = |text: &str| Some(text.into());
        if scheduler != "condor" {
            self.carry("queue jobQueue", "queue", text);
        }
        self.carry("project jobProject", "account", text);
        let mut directives = Vec::new();
        match scheduler {
            "sge" => self.carry("pe", "pe", text),
            "pbs" => {
                for (flag, key, value) in
                    [("pbs.mpp", "request", "mpp"), ("pbs.aprun", "launcher", "aprun")]
                {
                    if self.is_on(flag) {
                        self.fix(key, value);
                    }
                }
                directives.extend(
                    self.take("pbs.resource_list")
                        .map(|entry| (format!("-l {}", entry.value), entry)),
                );
            }
            "slurm" => {
                if self.is_on("slurm.exclusive") {
                    self.fix("exclusive", true);
                }
                directives = self.options("slurm.", |name, value| {
                    format!("--{name}={value}").trim_end_matches('=').to_owned()
                });
            }
            "condor" => {
                self.carry("condor.projectname", "account", text);
                directives = self.options("condor.", |name, value| format!("{name} = {value}"));
            }
            "cobalt" => directives.extend(
                self.take("kernelprofile")
                    .map(|entry| (format!("--kernel {}", entry.value), entry)),
            ),
            _ => {}
        }
        let (lines, entries): (Vec<String>, Vec<Entry>) = directives.into_iter().unzip();
        self.set_from_all("directives", &entries, lines.into());
    }
}

pub(super) fn convert(pool: Pool, file: &str, given: &Settings) -> Settings {
    let mut converter =
        Converter { site: Settings::named(&pool.name), entries: pool.entries.clone(), file };
    if let Some(Entry { value, line, .. }) = converter.take("providerAttributes") {
        let items = value.split([';', '\n']).map(str::trim).filter(|item| !item.is_empty());
        let pairs = items.map(|item| item.split_once('=').unwrap_or((item, "")));
        converter.entries.extend(pairs.map(|(key, value)| Entry {
            key: key.trim().into(),
            value: value.trim().into(),
            line,
        }));
    }
    let scheduler = converter.place(&pool, given);
    let is_batch = !["local", "manual"].contains(&&*scheduler);
    converter.sizes(!is_batch);
    if is_batch {
        converter.requests(&scheduler);
    }
    if scheduler != "local" {
        converter.carry("internalHostname coasterInternalIP", "address", |text| Some(text.into()));
        converter.carry("TCPPortRange", "ports", |text| Some(text.replace(',', "-").into()));
    }
    let env = Value::Table(
        pool.env.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect(),
    );
    let entries = pool.env.into_iter().map(|(key, value)| Entry { key, value, line: pool.line });
    converter.set_from_all("env", &entries.collect::<Vec<_>>(), env);
    let mut left: Vec<String> = converter.entries.into_iter().map(|entry| entry.key).collect();
    left.sort();
    left.dedup();
    let (unneeded, lost): (Vec<_>, Vec<_>) = left
        .into_iter()
        .partition(|key| UNNEEDED.split_whitespace().any(|name| name.eq_ignore_ascii_case(key)));
    let import = &mut converter.site.import;
    for (heading, keys) in [("no longer needed", unneeded), ("not carried over", lost)] {
        import.notes.extend((!keys.is_empty()).then(|| format!("{heading}: {}", keys.join(", "))));
    }
    import.is_unlisted = pool.is_unlisted;
    converter.site
}
