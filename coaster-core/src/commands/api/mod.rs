//! `coaster api`: requests on stdin and events on stdout, one JSON object a line. It is a client
//! like any other, and spares programs in other languages the run's key, TLS and our encoding.

mod messages;
mod tasks;

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use coaster_engine::problem::{Problem, Result};
use coaster_engine::site::Staging;
use coaster_engine::text::quote_all;
use coaster_engine::units::Span;
use coaster_service::api::{Run, RunDir, RunState, RunStatus};
use coaster_service::driver::Signals;
use coaster_service::intake::Demands;
use messages::{Event, Events, Failure, FailureKind, Request};
use tasks::Tasks;
use tokio::time::{sleep, timeout};

use super::detach::spawn_copy;
use super::inspect::as_json;
use super::run::LONGEST_COMMAND;
use super::wait::why_none_runs;
use super::which::Which;
use super::{Exit, ends};
use crate::phrases;

const VERSION: u32 = 1;

/// A service that gives no answer for so long counts as dead. A file system may stall for minutes.
const PATIENCE: Duration = Duration::from_mins(5);
const STANDSTILL: Duration = Duration::from_secs(5);

/// With so few tasks out and news so fresh, the client likely waits for each in turn. Their
/// results then get a disk sync at once, and do not wait for others to share it.
const FEW: usize = 64;
const FRESH: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(super) struct ApiArgs {
    #[command(flatten)]
    which: Which,
    /// The version of the API that the client speaks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=VERSION as i64))]
    api_version: u32,
    /// Start a service for this client alone, and end it with the client
    #[arg(long)]
    serve: bool,
    /// Options of `coaster serve` for it, such as --scheduler slurm
    #[arg(last = true, requires = "serve", value_name = "OPTIONS")]
    options: Vec<OsString>,
}

struct Session {
    run: Run,
    tasks: Tasks,
    events: Events,
    /// Present if the service is our own.
    log: Option<File>,
    is_closing: bool,
    last_news: Instant,
    /// Why no task runs, as the client was last told.
    standstill: String,
}

pub(super) async fn api(ApiArgs { which, api_version, serve, options }: ApiArgs) -> Result<Exit> {
    let signals = Signals::catch()?;
    let dir = match serve {
        false => which.only_live().await?,
        true => match start_service(&which, options)? {
            Some(dir) => dir,
            None => return Ok(Exit::BadInput),
        },
    };
    let mut run = Run::open_as(dir, true).await?;
    ended(&run.dir.clone(), &run.status().await?).map_or(Ok(()), Err)?;
    run.propose(Demands::default()).await?;
    let mut log = serve.then(|| File::open(run.dir.log())).transpose()?;
    log.iter_mut().try_for_each(|log| log.seek(SeekFrom::End(0)).map(drop))?;
    let (tasks, events, last_news) = (Tasks::new(&run)?, Events::new(), Instant::now());
    let mut session = Session {
        run,
        tasks,
        events,
        log,
        is_closing: false,
        last_news,
        standstill: String::new(),
    };
    let outcome = tokio::select! {
        outcome = session.converse(api_version) => outcome,
        () = signals.any() => Err(FailureKind::Interrupted.of(&Problem::new("it got a signal"))),
    };
    let cleared = timeout(PATIENCE, session.clear_up()).await.map_err(Problem::from).flatten();
    let error = outcome.and(cleared.map_err(|it| FailureKind::ServiceEnded.of(&it))).err();
    let exit = if error.is_some() { Exit::Unfinished } else { Exit::Success };
    session.events.send(&Event::Closed { error });
    session.events.flush();
    Ok(exit)
}

/// Absent if it has said why it cannot start.
fn start_service(which: &Which, options: Vec<OsString>) -> Result<Option<RunDir>> {
    let parent = std::fs::read(format!("/proc/{}/cmdline", std::os::unix::process::parent_id()));
    let parent = String::from_utf8_lossy(&parent.unwrap_or_default()).into_owned();
    let client = quote_all(&Vec::from_iter(parent.split_terminator('\0')));
    let client = format!("--client={}", String::from_iter(client.chars().take(LONGEST_COMMAND)));
    let mut words = Vec::from(["coaster", "serve", "--is-detached", &client].map(OsString::from));
    words.extend(
        which.path().map(|path| [OsString::from("--dir="), path.into()].into_iter().collect()),
    );
    words.extend(options);
    let Ok((_, mut line)) = spawn_copy(&words, Stdio::null())? else { return Ok(None) };
    line.pop();
    RunDir::at(&PathBuf::from(OsString::from_vec(line))).map(Some)
}

/// Why it takes no tasks, if it has ended.
fn ended(dir: &RunDir, RunStatus { state, reason, .. }: &RunStatus) -> Option<Problem> {
    let (dir, reason) =
        (dir.word(), reason.as_ref().map(|it| format!(": {it}")).unwrap_or_default());
    let what = match state {
        RunState::Running => return None,
        RunState::Dead => {
            format!("the service in {dir} is dead: its process was killed, or its host went down")
        }
        _ => format!("the service in {dir} has ended ({}{reason})", phrases::state(*state)),
    };
    Some(Problem::new(what).remedy(format!("see `coaster status {dir}`")))
}

impl Session {
    async fn converse(&mut self, api: u32) -> Result<(), Failure> {
        let of_service = |problem| FailureKind::ServiceEnded.of(&problem);
        let mut requests = messages::requests().map_err(of_service)?;
        let shares_files = self.shares_files().await.map_err(of_service)?;
        let run = &self.run.dir.path().to_string_lossy();
        self.events.send(&Event::Ready {
            api,
            release: env!("CARGO_PKG_VERSION"),
            run,
            shares_files,
        });
        while self.events.flush() && !(self.is_closing && self.tasks.unfinished() == 0) {
            let silence = self.last_news.elapsed();
            let pause = if self.is_in_a_hurry() { silence / 4 } else { ends::pause(silence) };
            let mut batch = tokio::select! {
                batch = requests.recv(), if !requests.is_closed() || !requests.is_empty() => batch.unwrap_or_default(),
                () = sleep(pause) => Vec::new(),
            };
            for _ in 0..requests.len() {
                batch.extend(requests.try_recv().into_iter().flatten());
            }
            self.is_closing |= requests.is_closed() && requests.is_empty();
            let batch = batch
                .into_iter()
                .collect::<Result<_>>()
                .map_err(|it| FailureKind::BadRequest.of(&it))?;
            let Ok(goes_on) = timeout(PATIENCE, self.turn(batch)).await else {
                let what = format!(
                    "the service in {} has not answered for {}",
                    self.run.dir,
                    Span(PATIENCE)
                );
                self.events.send(&Event::Closed { error: Some(of_service(Problem::new(what))) });
                self.events.flush();
                std::process::exit(Exit::Unfinished as i32);
            };
            if !goes_on.map_err(of_service)? {
                break;
            }
        }
        Ok(())
    }

    async fn shares_files(&mut self) -> Result<bool> {
        let sites =
            self.run.sites().await?.iter().map(|it| it.site()).collect::<Result<Vec<_>>>()?;
        let is_found_to = self.run.capacities().await?.iter().all(|it| it.customs.shares_files);
        Ok(is_found_to
            && sites.iter().all(|site| site.ssh.is_none() && site.staging != Some(Staging::Copy)))
    }

    fn is_in_a_hurry(&self) -> bool {
        (1..=FEW).contains(&self.tasks.unfinished()) && self.last_news.elapsed() < FRESH
    }

    /// Returns whether the client wants more.
    async fn turn(&mut self, requests: Vec<Request>) -> Result<bool> {
        let has_requests = !requests.is_empty();
        let obeyed = self.obey(requests).await;
        if matches!(obeyed, Ok(false)) {
            return obeyed;
        } else if self.is_in_a_hurry() {
            self.run.settle().await?;
        }
        let status = self.run.status().await?;
        if self.tasks.report(&mut self.run, &mut self.events).await? || has_requests {
            self.last_news = Instant::now();
        }
        self.pass_messages_on(&status);
        let is_wanted = !self.is_closing || self.tasks.unfinished() > 0;
        ended(&self.run.dir, &status).filter(|_| is_wanted).map_or(obeyed, Err)
    }

    async fn obey(&mut self, requests: Vec<Request>) -> Result<bool> {
        let Session { run, tasks, events, .. } = self;
        let mut unwanted = Vec::new();
        for request in requests {
            match request {
                Request::Submit(request) => tasks.add(request, run, events).await?,
                Request::Cancel { keys } => unwanted.extend(keys),
                Request::Status {} => {
                    tasks.submit(run, events).await?;
                    let (status, account) = (run.status().await?, run.account().await?);
                    events.send(&Event::Status {
                        status: as_json(&run.dir, &status, Some(&account)),
                    });
                }
                Request::Close { cancel: true } => return Ok(false),
                Request::Close { cancel: false } => self.is_closing = true,
            }
        }
        tasks.submit(run, events).await?;
        tasks.cancel(Some(&unwanted), run).await.map(|()| true)
    }

    fn pass_messages_on(&mut self, RunStatus { status, state, .. }: &RunStatus) {
        let mut news = Vec::new();
        let _ = self
            .log
            .as_mut()
            .filter(|_| *state == RunState::Running)
            .map(|log| log.read_to_end(&mut news));
        let news = String::from_utf8_lossy(&news);
        for message in news.split("coaster: ").map(str::trim_end).filter(|it| !it.is_empty()) {
            self.events.send(&Event::Message { message });
        }
        let why = why_none_runs(status);
        let is_stalled = self.tasks.unfinished() > 0 && self.last_news.elapsed() >= STANDSTILL;
        if is_stalled && !why.is_empty() && why != self.standstill {
            self.events.send(&Event::Message { message: &format!("no task can start yet{why}") });
            self.last_news = Instant::now();
            self.standstill = why;
        }
    }

    /// Nobody waits for the unfinished tasks any more.
    async fn clear_up(&mut self) -> Result<()> {
        // A question may have been cut short on the old connection.
        self.run.reconnect(false).await?;
        match (&self.log, self.tasks.unfinished()) {
            (None, _) => self.tasks.cancel(None, &mut self.run).await,
            (Some(_), _) if !self.run.is_live() => Ok(()),
            (Some(_), 0) => Ok(self.run.stop(false).await.map(drop)?),
            (Some(_), _) => Ok(self.run.cancel().await?),
        }
    }
}
