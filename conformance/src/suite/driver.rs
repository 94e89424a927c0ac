//! A real `coaster run`, fed on stdin and watched from outside.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use coaster_engine::problem::Result;
use coaster_engine::{PilotRecord, Status, WorkerRecord};
use coaster_service::api::{Run, RunDir};
use coaster_service::config::Settings;
use coaster_service::driver::block_on;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{Cost, Halt, Shape, Subject, Suite, Trial, probe};

/// A pilot that ends early may be replaced before the run is stopped.
pub(crate) fn cost(shape: Shape) -> Cost {
    Cost { jobs: shape.pilots + 2, ..shape.cost() }
}

/// A site's settings, cut down to a shape. The run cannot ask for more node-hours than that has.
pub(crate) fn settings(
    subject: &Subject,
    shape: Shape,
    changes: &[(&str, toml::Value)],
) -> Trial<Settings> {
    let mut settings = subject.settings.clone();
    for key in ["task_time", "max_queued_pilots", "allocation"] {
        settings.keys.remove(key);
    }
    settings.set("max_pilots", shape.pilots)?;
    settings.set("max_nodes", shape.nodes)?;
    settings.set("node_granularity", shape.nodes)?;
    settings.set("pilot_time", format!("{}s", shape.time.as_secs()))?;
    settings.set("max_node_hours", shape.cost().node_hours + 1e-6)?;
    settings.set("idle_timeout", "5m")?;
    settings.set("setup", probe::around_setup(&subject.site))?;
    changes.iter().try_for_each(|(key, value)| settings.set(key, value.clone()))?;
    Ok(settings)
}

pub(crate) fn site_file(sites: &[Settings]) -> Result<String> {
    let table = |site: &Settings| {
        let named = BTreeMap::from([(&site.name, &site.keys)]);
        toml::to_string(&BTreeMap::from([("site", named)]))
    };
    Ok(sites.iter().map(table).collect::<Result<Vec<_>, _>>()?.join("\n"))
}

/// Makes a folder with a site file, and a `coaster` command that runs there.
pub(crate) fn prepare(suite: &Suite, sites: &[Settings]) -> Trial<(PathBuf, Command)> {
    let folder = tempfile::Builder::new().prefix("trial-").tempdir_in(&suite.scratch)?.keep();
    fs::write(folder.join("sites.toml"), site_file(sites)?)?;
    let mut command = coaster()?;
    command.current_dir(&folder).args(["run", "--sites", "sites.toml", "--dir", "run"]);
    Ok((folder, command))
}

fn coaster() -> Trial<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    // Ctrl-C is for us to pass on, once.
    command.arg0("coaster").process_group(0).stdin(Stdio::null());
    Ok(command)
}

/// In seconds, on the clock that a run's record uses.
pub(crate) fn now() -> f64 {
    coaster_service::clock::now().seconds()
}

/// What a run recorded of itself.
pub(crate) struct Record {
    pub(crate) pilots: Vec<PilotRecord>,
    pub(crate) workers: Vec<WorkerRecord>,
}

pub(crate) struct Driver<'a> {
    suite: &'a Suite,
    subjects: Vec<&'a Subject>,
    child: Child,
    lines: Receiver<(f64, String)>,
    most_jobs: u32,
    /// Pilots are meant to end, and to be replaced.
    pub(crate) expects_ends: bool,
    pub(crate) folder: PathBuf,
    pub(crate) began: f64,
    pub(crate) prefix: String,
    pub(crate) sent: u32,
    /// Each line that a task printed, and when it came.
    pub(crate) heard: Vec<(f64, String)>,
    pub(crate) status: Status,
}

impl<'a> Driver<'a> {
    /// Each site's pilots are paid for first.
    pub(crate) fn start(
        suite: &'a Suite,
        sites: &[(&'a Subject, Shape, Settings)],
    ) -> Trial<Driver<'a>> {
        sites.iter().try_for_each(|(subject, shape, _)| suite.spend(subject, cost(*shape)))?;
        let (folder, mut command) =
            prepare(suite, &sites.iter().map(|site| site.2.clone()).collect::<Vec<_>>())?;
        command
            .args(["--max-failures", "1000000", "--jsonl", "-"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let began = now();
        let mut child = command.stderr(File::create(folder.join("stderr"))?).spawn()?;
        let ((sender, lines), stdout) = (channel(), child.stdout.take().map(BufReader::new));
        std::thread::spawn(move || {
            stdout?
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send((now(), line)).ok())
        });
        Ok(Driver {
            suite,
            subjects: sites.iter().map(|site| site.0).collect(),
            child,
            lines,
            most_jobs: sites.iter().map(|site| cost(site.1).jobs).sum(),
            expects_ends: false,
            folder,
            began,
            prefix: String::new(),
            sent: 0,
            heard: Vec::new(),
            status: Status::default(),
        })
    }

    pub(crate) fn on(
        suite: &'a Suite,
        subject: &'a Subject,
        shape: Shape,
        changes: &[(&str, toml::Value)],
    ) -> Trial<Driver<'a>> {
        Driver::start(suite, &[(subject, shape, settings(subject, shape, changes)?)])
    }

    /// The tasks name the sites, so that one with GPUs orders pilots for them too.
    pub(crate) fn send(&mut self, tasks: impl IntoIterator<Item = Value>) {
        let names: Vec<&str> = self.subjects.iter().map(|subject| &*subject.site.name).collect();
        let lines: Vec<String> = tasks
            .into_iter()
            .map(|mut task| {
                task["sites"] = names.clone().into();
                format!("{task}\n")
            })
            .collect();
        self.sent += lines.len() as u32;
        // A run that has ended is noticed by `until`.
        if let Some(stdin) = &mut self.child.stdin {
            let _ = stdin.write_all(lines.concat().as_bytes());
        }
    }

    fn ask(&self, command: &str, more: &[&str]) -> Trial<String> {
        let output =
            coaster()?.current_dir(&self.folder).args([command, "run"]).args(more).output()?;
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    pub(crate) fn results(&self, options: &[&str]) -> Trial<Vec<Value>> {
        let rows = self.ask("results", options)?;
        Ok(rows.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.status.tasks.finished() >= self.sent.into()
    }

    /// Cancels the tasks so far, and waits until their slots are free.
    pub(crate) fn clear(&mut self) -> Trial<()> {
        self.until(Duration::from_mins(1), |run| Ok(run.status.tasks.total() >= run.sent.into()))?;
        let ids = Vec::from_iter((1..=self.sent).map(|id| id.to_string()));
        self.ask(
            "cancel",
            &Vec::from_iter(["--task"].into_iter().chain(ids.iter().map(|id| &**id))),
        )?;
        self.until(Duration::from_mins(1), |run| Ok(run.is_drained())).map(drop)
    }

    /// Watches the run until `is_done` says so. Returns false if the time is up first.
    pub(crate) fn until(
        &mut self,
        limit: Duration,
        mut is_done: impl FnMut(&mut Self) -> Trial<bool>,
    ) -> Trial<bool> {
        let began = Instant::now();
        loop {
            let has_ended = self.child.try_wait()?.is_some();
            self.read_status()?;
            self.heard.extend(self.lines.try_iter());
            if is_done(self)? {
                return Ok(true);
            }
            let said = self.said();
            let pilots = self.status.sites.iter().map(|site| site.pilots);
            let (ordered, ended) = pilots.fold((0, 0), |(all, ended), site| {
                (all + site.queued + site.running + site.ended, ended + site.ended)
            });
            let is_churning = ordered >= self.most_jobs || (ended > 0 && !self.expects_ends);
            if has_ended || said.contains("before a worker connected") || is_churning {
                return Err(Halt::Broken(if said.is_empty() {
                    "its pilots end early".to_owned()
                } else {
                    said
                }));
            } else if began.elapsed() > limit {
                return Ok(false);
            }
            self.suite.pause(
                (began.elapsed() / 20).clamp(Duration::from_millis(50), Duration::from_millis(400)),
            )?;
        }
    }

    /// The same, for what takes as long as the queue does.
    pub(crate) fn await_queue(
        &mut self,
        mut is_done: impl FnMut(&mut Self) -> Trial<bool>,
    ) -> Trial<()> {
        // Only time in the queue counts against `--wait`.
        let is_out = |run: &Self| run.status.sites.iter().any(|site| site.pilots.running > 0);
        let mut was_done = false;
        let has_started = self.until(self.suite.wait, |run| {
            was_done = is_done(run)?;
            Ok(was_done || is_out(run))
        })?;
        if was_done
            || (has_started && self.until(self.suite.wait.max(Duration::from_mins(2)), is_done)?)
        {
            Ok(())
        } else {
            Err(self.suite.busy(self.subjects[0]))
        }
    }

    pub(crate) fn said(&self) -> String {
        let said = fs::read_to_string(self.folder.join("stderr")).unwrap_or_default();
        let lines = said
            .lines()
            .filter(|line| !line.contains(" done") && !line.contains("the queue's limit"));
        lines.map(|line| line.trim_start_matches("coaster: ")).collect::<Vec<_>>().join("\n")
    }

    /// A run that has not begun has none.
    fn read_status(&mut self) -> Trial<()> {
        let Ok(status) = serde_json::from_str::<Value>(&self.ask("status", &["--json"])?) else {
            return Ok(());
        };
        let prefix = status["job_prefix"].as_str().unwrap_or_default();
        if self.prefix.is_empty() && !prefix.is_empty() {
            prefix.clone_into(&mut self.prefix);
            for subject in &self.subjects {
                subject.prefixes.borrow_mut().push(prefix.to_owned());
            }
        }
        self.status = serde_json::from_value(status)?;
        Ok(())
    }

    /// Ends the run as Ctrl-C does, which cancels its pilots.
    pub(crate) fn end(&mut self) -> Trial<Record> {
        if self.child.try_wait()?.is_none() {
            // An ssh that wants a password stops its whole group, which is in the background.
            for signal in [Signal::INT, Signal::CONT] {
                kill_process(Pid::from_child(&self.child), signal)?;
            }
            self.child.wait()?;
        }
        // Its jobs can be swept up only once their names are known.
        if self.prefix.is_empty() {
            self.read_status()?;
        }
        Ok(block_on(async {
            let mut run = Run::open(RunDir::at(&self.folder.join("run"))?).await?;
            Ok(Record { pilots: run.pilots().await?, workers: run.workers().await? })
        })?)
    }
}

impl Drop for Driver<'_> {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
