//! A real `coaster run`, fed on stdin and watched from outside.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::num::NonZeroU32;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use coaster_engine::problem::Result;
use coaster_engine::text::count;
use coaster_engine::{PilotCounts, PilotRecord, Status, WorkerRecord};
use coaster_service::api::{Run, RunDir};
use coaster_service::config::Settings;
use coaster_service::driver::block_on;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::footprint::CALL;
use super::{Cost, Halt, Shape, Subject, Suite, Trial, probe};

const LAST_WORDS: Duration = Duration::from_secs(15);

/// A site's settings, cut down to a shape. The core keeps the run within that shape's cost.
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
    settings.set("max_total_pilots", shape.pilots)?;
    settings.set("max_nodes", shape.nodes)?;
    settings.set("node_granularity", shape.nodes)?;
    settings.set("pilot_time", format!("{}s", shape.time.as_secs()))?;
    settings.set("max_node_hours", shape.cost().node_hours + 1e-6)?;
    settings.set("idle_timeout", "5m")?;
    settings.set("setup", probe::around_setup(&subject.site, ""))?;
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
    let mut command = core(&folder)?;
    command.args(["run", "--sites", "sites.toml", "--dir", "run"]);
    Ok((folder, command))
}

/// It logs its calls of the scheduler.
fn core(folder: &Path) -> Trial<Command> {
    let mut command = coaster()?;
    command.current_dir(folder).env("COASTER_LOG", "info");
    Ok(command)
}

/// Starts a core, and passes on each line that it prints, with its time.
fn spawn(mut command: Command, folder: &Path) -> Trial<(Child, Receiver<(f64, String)>)> {
    let stderr = File::options().create(true).append(true).open(folder.join("stderr"))?;
    let mut child = command.stdout(Stdio::piped()).stderr(stderr).spawn()?;
    let ((sender, lines), stdout) = (channel(), child.stdout.take().map(BufReader::new));
    std::thread::spawn(move || {
        stdout?.lines().map_while(Result::ok).try_for_each(|line| sender.send((now(), line)).ok())
    });
    Ok((child, lines))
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

/// So many pilots took so many calls, and so long from the first order to the last answer.
#[derive(Clone, Copy)]
pub(crate) struct Submission {
    pub(crate) pilots: usize,
    pub(crate) calls: usize,
    pub(crate) seconds: f64,
}

impl Submission {
    pub(crate) fn rate(self) -> f64 {
        self.pilots as f64 / self.seconds.max(1e-3)
    }
}

impl Record {
    /// `folder` is the trial's.
    pub(super) fn of(folder: &Path) -> Result<Record> {
        block_on(async {
            let mut run = Run::open(RunDir::at(&folder.join("run"))?).await?;
            Ok(Record { pilots: run.pilots().await?, workers: run.workers().await? })
        })
    }

    pub(crate) fn submission(&self) -> Submission {
        let pilots = || self.pilots.iter().filter(|pilot| pilot.submitted.is_some());
        let last = pilots().filter_map(|pilot| pilot.submitted).max();
        let span = last.zip(pilots().map(|pilot| pilot.ordered).min());
        Submission {
            pilots: pilots().count(),
            calls: BTreeSet::from_iter(pilots().map(|pilot| pilot.first)).len(),
            seconds: span.map_or(0.0, |(last, first)| last.since(first).as_secs_f64()),
        }
    }

    pub(crate) fn worker(&self, pilot: u32, node: &str) -> Option<&WorkerRecord> {
        let own = || self.workers.iter().filter(|it| it.pilot.is_some_and(|id| id.0 == pilot));
        // A scheduler may know a node by another name than the kernel's.
        own().find(|worker| worker.node == node).or(own().next())
    }
}

pub(crate) struct Driver<'a> {
    suite: &'a Suite,
    subjects: Vec<&'a Subject>,
    child: Child,
    lines: Receiver<(f64, String)>,
    is_accounted: bool,
    /// Pilots are meant to end, and to be replaced.
    pub(crate) expects_ends: bool,
    /// At once, by the sites' `max_tasks`.
    pub(crate) most_tasks: u32,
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
        sites.iter().try_for_each(|(subject, shape, _)| suite.spend(subject, shape.cost()))?;
        let (folder, mut command) =
            prepare(suite, &sites.iter().map(|site| site.2.clone()).collect::<Vec<_>>())?;
        command.args(["--max-failures", "1000000", "--jsonl", "-"]).stdin(Stdio::piped());
        let began = now();
        let (child, lines) = spawn(command, &folder)?;
        Ok(Driver {
            suite,
            subjects: sites.iter().map(|site| site.0).collect(),
            child,
            lines,
            is_accounted: false,
            expects_ends: false,
            most_tasks: (sites.iter())
                .map(|site| site.0.site.max_tasks.map_or(u32::MAX, NonZeroU32::get))
                .fold(0, u32::saturating_add),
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

    pub(crate) fn close_input(&mut self) {
        self.child.stdin = None;
    }

    /// As a login node's reboot would.
    pub(crate) fn kill_core(&mut self) -> Trial<()> {
        self.child.kill()?;
        Ok(self.child.wait().map(drop)?)
    }

    pub(crate) fn resume(&mut self) -> Trial<()> {
        let mut command = core(&self.folder)?;
        command.args(["resume", "run"]);
        (self.child, self.lines) = spawn(command, &self.folder)?;
        Ok(())
    }

    pub(crate) fn ask(&self, command: &str, more: &[&str]) -> Trial<String> {
        let output =
            coaster()?.current_dir(&self.folder).args([command, "run"]).args(more).output()?;
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    pub(crate) fn results(&self, options: &[&str]) -> Trial<Vec<Value>> {
        let rows = self.ask("results", options)?;
        Ok(rows.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
    }

    /// The first error on each node.
    pub(crate) fn failures(&self) -> Trial<Vec<String>> {
        let rows = self.results(&["--failed"])?;
        let mut by_node = BTreeMap::new();
        for row in &rows {
            let (node, error) = (row["host"].as_str(), row["error"].as_str().unwrap_or_default());
            by_node.entry(node.unwrap_or("no node")).or_insert(error);
        }
        Ok(by_node.into_iter().map(|(node, error)| format!("on {node}: {error}")).collect())
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.status.tasks.finished() >= self.sent.into()
    }

    pub(crate) fn pilots(&self) -> PilotCounts {
        let sites = self.status.sites.iter().map(|site| site.pilots);
        sites.fold(PilotCounts::default(), |all, one| PilotCounts {
            queued: all.queued + one.queued,
            running: all.running + one.running,
            ended: all.ended + one.ended,
        })
    }

    pub(crate) fn workers(&self) -> u32 {
        self.status.sites.iter().map(|site| site.workers).sum()
    }

    pub(crate) fn slots(&self) -> u32 {
        self.status.sites.iter().map(|site| site.slots.total).sum()
    }

    pub(crate) fn is_at_job_limit(&self) -> bool {
        self.said().contains("takes no more jobs")
    }

    /// Those of a remote site are not here.
    fn pilot_logs(&self) -> impl Iterator<Item = PathBuf> {
        let files = fs::read_dir(self.folder.join("run/pilots")).into_iter().flatten().flatten();
        files.map(|file| file.path()).filter(|path| path.extension().is_some_and(|it| it == "log"))
    }

    /// What a pilot's worker complained of, unless that was `said`. The log goes with the trial.
    fn last_words(&self, said: &str) -> String {
        let mut logs = self.pilot_logs().filter_map(|path| fs::read_to_string(path).ok());
        let is_news = |line: &str| line.starts_with("coaster worker") && !said.contains(line);
        let log = logs.find(|log| log.lines().any(is_news));
        log.map(|log| format!("\na pilot wrote:\n    {}", log.trim_end().replace('\n', "\n    ")))
            .unwrap_or_default()
    }

    /// For a custom scheduler, whose states cannot be read. A job's script begins by making its log.
    pub(crate) fn has_a_pilot_begun(&self) -> bool {
        self.pilot_logs().next().is_some()
            || (self.subjects[0].site.ssh.is_some() && self.pilots().running > 0)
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
        let (began, mut churning_since) = (Instant::now(), None);
        loop {
            let has_ended = self.child.try_wait()?.is_some();
            if !has_ended {
                self.suite.footprint.borrow_mut().sample(self.child.id());
            }
            self.read_status()?;
            self.heard.extend(self.lines.try_iter());
            if is_done(self)? {
                return Ok(true);
            }
            self.suite.note_progress(self.progress());
            let (said, is_churning) = (self.said(), self.pilots().ended > 0 && !self.expects_ends);
            // The core tells why pilots end a moment after it counts them.
            let is_overdue = is_churning
                && churning_since.get_or_insert_with(Instant::now).elapsed() > LAST_WORDS;
            let is_explained =
                said.contains("before a worker connected") || (is_churning && !said.is_empty());
            if has_ended || is_explained || is_overdue {
                let said = if said.is_empty() { "its pilots end early" } else { &said };
                return Err(Halt::Broken(said.to_owned() + &self.last_words(said)));
            } else if began.elapsed() > limit && !is_churning {
                return Ok(false);
            }
            self.suite.pause(
                (began.elapsed() / 20).clamp(Duration::from_millis(50), Duration::from_millis(400)),
            )?;
        }
    }

    fn progress(&self) -> String {
        let PilotCounts { queued, running, .. } = self.pilots();
        let why = self.status.sites.iter().filter_map(|site| site.waiting.as_ref());
        format!(
            "{} queued and {running} running, {}, {} finished{}",
            count(queued, "pilot"),
            count(self.workers(), "worker"),
            count(self.status.tasks.finished(), "task"),
            why.filter(|_| queued > 0).map(|why| format!("; {why}")).collect::<String>()
        )
    }

    /// The same, for what takes as long as the queue does.
    pub(crate) fn await_queue(
        &mut self,
        mut is_done: impl FnMut(&mut Self) -> Trial<bool>,
    ) -> Trial<()> {
        // Only time in the queue counts against `--wait`.
        let mut was_done = false;
        let has_started = self.until(self.suite.options.wait, |run| {
            was_done = is_done(run)?;
            Ok(was_done || run.pilots().running > 0)
        })?;
        if was_done
            || (has_started
                && self.until(self.suite.options.wait.max(Duration::from_mins(2)), is_done)?)
        {
            Ok(())
        } else {
            let why = self.status.sites.iter().find_map(|site| site.waiting.clone());
            Err(self.suite.busy(self.subjects[0], why))
        }
    }

    fn stderr(&self) -> String {
        fs::read_to_string(self.folder.join("stderr")).unwrap_or_default()
    }

    /// What the core said of the site. The budget is the suite's own doing.
    pub(crate) fn said(&self) -> String {
        let (said, noise) = (
            self.stderr(),
            [
                " done",
                " core-hours on ",
                "the queue's limit",
                "max_total_pilots",
                "to go on:",
                "share no files",
                CALL,
            ],
        );
        let lines = said.lines().filter(|line| !noise.iter().any(|words| line.contains(words)));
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
                subject.runs.borrow_mut().push((prefix.to_owned(), self.folder.clone()));
            }
        }
        let had_workers = self.workers() > 0;
        self.status = serde_json::from_value(status)?;
        if !had_workers && self.workers() > 0 {
            self.suite.footprint.borrow_mut().note_listeners(self.child.id());
        }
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
        let record = Record::of(&self.folder)?;
        if !std::mem::replace(&mut self.is_accounted, true) {
            self.account(&record);
        }
        Ok(record)
    }

    fn account(&self, record: &Record) {
        let mut footprint = self.suite.footprint.borrow_mut();
        footprint.note_calls(&self.stderr());
        footprint.note_files(&self.folder.join("run"));
        for subject in self.subjects.iter().filter(|subject| subject.site.is_batch()) {
            let own = record.pilots.iter().filter(|pilot| pilot.site == subject.site.name);
            let jobs = own.filter(|pilot| pilot.job.is_some());
            let shapes = jobs.map(|job| Shape { pilots: 1, nodes: job.nodes, time: job.ran() });
            subject.note_spent(Cost::sum(shapes.map(Shape::cost)));
        }
    }
}

impl Drop for Driver<'_> {
    fn drop(&mut self) {
        if !self.is_accounted {
            let _ = self.end();
        }
    }
}
