//! The command line: arguments and presentation only.

mod abandoned;
mod api;
mod chosen;
mod control;
mod detach;
mod drift;
mod dry_run;
mod ends;
mod explain;
mod halt;
mod inspect;
mod intake;
mod invite;
mod joblog;
mod login;
mod mend;
mod output;
mod outputs;
mod parallel_options;
mod progress;
mod reporter;
mod results;
mod resume;
mod run;
mod runs;
mod site_args;
mod sites;
mod slurm;
mod start;
mod submit;
mod summary;
mod tags;
mod task_args;
mod wait;
mod which;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use coaster_engine::problem::{Problem, Result, unknown};
use coaster_service::driver::block_on;
use coaster_service::messages::say;
use coaster_service::relay;
pub use site_args::SiteArgs;
use tracing_appender::non_blocking::WorkerGuard;
use tracing_subscriber::filter::LevelFilter;

/// Run many short commands through a few batch jobs.
#[derive(Parser)]
#[command(name = "coaster", version, after_help = EXAMPLES, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  coaster run tasks.txt
  coaster run --range 1-1000 -- echo hello {}
  coaster run --scheduler slurm -- gzip {} ::: *.dat
  coaster run --table sweep.csv -- ./model --alpha {alpha}";

#[derive(Subcommand)]
enum Command {
    /// Run tasks, and print each one's output when it ends
    #[command(after_help = EXAMPLES)]
    Run(Box<run::RunArgs>),
    /// Show how far a run has come, and what each site is doing
    Status(inspect::StatusArgs),
    /// Watch a run: its tasks, pilots and nodes, and the output of the slowest and the failed
    Top(inspect::TopArgs),
    /// Say why a task waits, or what became of each of its attempts
    Explain(explain::ExplainArgs),
    /// List the runs in this directory, with their cost
    List(runs::ListArgs),
    /// List each task's state, exit code, host, resource use and params
    Results(results::ResultsArgs),
    /// Print tasks' kept output
    Output(output::OutputArgs),
    /// Write a page that shows where the allocation went
    Report(inspect::ReportArgs),
    /// Return when some tasks have ended, and exit 1 unless all succeeded
    Wait(wait::WaitArgs),
    /// Change a live run's max_pilots, queue or their like
    #[command(after_help = control::SET_EXAMPLES)]
    Set(control::SetArgs),
    /// Remove old runs, but none that is live or has pilots
    Clean(runs::CleanArgs),
    /// Cancel a run and its pilots, or some of its tasks
    Cancel(control::CancelArgs),
    /// Go on with a run that was stopped or whose core died, with its pilots and running tasks
    Resume(Box<resume::ResumeArgs>),
    /// Start a run that stays open for tasks from `submit`
    Serve(Box<run::ServeArgs>),
    /// Add tasks to a service, and print their ids
    #[command(override_usage = submit::USAGE)]
    Submit(Box<submit::SubmitArgs>),
    /// Take tasks and give their results as JSON Lines, for programs such as the Python client
    Api(api::ApiArgs),
    /// Run a command that finds sbatch, squeue and their like, which run its jobs as tasks
    #[command(after_help = slurm::EXAMPLES)]
    Slurm(Box<slurm::SlurmArgs>),
    /// Take no more tasks, finish the others, and return when the run has ended
    Stop(control::StopArgs),
    /// Print a script that joins any machine to a run or service with a manual site
    #[command(after_help = invite::EXAMPLES)]
    Invite(invite::InviteArgs),
    /// Log in again to a remote site of a running run
    Login(login::LoginArgs),
    /// Show or detect where tasks can run
    #[command(subcommand)]
    Sites(sites::SitesCommand),
    /// Run tasks on this node for a run. Pilots start this for you
    Worker(coaster_worker::Options),
    #[command(subcommand, hide = true)]
    Relay(RelayCommand),
}

/// What runs on a remote site's login node.
#[derive(Subcommand)]
enum RelayCommand {
    Attach { workdir: PathBuf },
    Serve { dir: PathBuf },
}

/// The exit codes, which scripts rely on.
#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Success = 0,
    TasksFailed = 1,
    BadInput = 2,
    Unfinished = 3,
    Interrupted = 130,
    /// SIGTERM came before the run had started.
    Terminated = 143,
}

impl Exit {
    fn of(tasks: coaster_engine::Tally) -> Exit {
        if tasks.done < tasks.total() { Exit::TasksFailed } else { Exit::Success }
    }

    /// Those that were `retired` from the task file are not wanted any more.
    fn without(retired: Option<u64>, tasks: coaster_engine::Tally) -> Exit {
        let cancelled = tasks.cancelled.saturating_sub(retired.unwrap_or(0));
        Exit::of(coaster_engine::Tally { cancelled, ..tasks })
    }
}

pub fn command() -> clap::Command {
    <Cli as clap::CommandFactory>::command()
}

/// The whole of `coaster`.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let words: Vec<OsString> = arguments.into_iter().collect();
    if let Some(code) = crate::slurm::main(&words) {
        return code;
    }
    // Hundreds of workers may start at once, and need not set up every other command's options.
    if words.get(1).is_some_and(|name| name == "worker")
        && let Ok(options) = coaster_worker::Options::try_parse_from(&words[1..])
    {
        return coaster_worker::run(options);
    }
    let command = match Cli::try_parse_from(&words) {
        Ok(Cli { command }) => command,
        Err(error) => {
            let gives_tasks = words.get(1).is_some_and(|name| name == "run" || name == "submit");
            let problem = parallel_options::explain(&error).filter(|_| gives_tasks);
            say(format_args!("error: {}", problem.unwrap_or_else(|| error.exit())));
            return ExitCode::from(Exit::BadInput as u8);
        }
    };
    let core = match &command {
        Command::Run(arguments) => Some(&arguments.core),
        Command::Resume(arguments) => Some(&arguments.core),
        Command::Serve(arguments) => Some(&arguments.core),
        _ => None,
    };
    // A worker must start no thread before it forks.
    let log = if matches!(command, Command::Worker(_)) { Ok(None) } else { start_debug_log() };
    let outcome = match command {
        Command::Worker(options) => return coaster_worker::run(options),
        _ if let Err(problem) = &log => Err(problem.clone()),
        _ if core.is_some_and(|core| core.detach.detach) => match detach::start_copy(words) {
            Ok(code) => return code,
            Err(problem) => Err(problem),
        },
        Command::Slurm(arguments) => match block_on(slurm::slurm(*arguments, words)) {
            Ok(code) => return ExitCode::from(code),
            Err(problem) => Err(problem),
        },
        Command::Resume(arguments) => block_on(resume::resume(*arguments)),
        Command::Serve(arguments) => block_on(run::serve(*arguments)),
        Command::Submit(arguments) => block_on(submit::submit(*arguments)),
        Command::Stop(arguments) => block_on(control::stop(arguments)),
        Command::Run(arguments) => block_on(run::run(*arguments)),
        Command::Status(arguments) => block_on(inspect::status(arguments)),
        Command::Top(arguments) => block_on(inspect::top(arguments)),
        Command::Explain(arguments) => block_on(explain::explain(arguments)),
        Command::List(arguments) => block_on(runs::list(arguments)),
        Command::Clean(arguments) => block_on(runs::clean(arguments)),
        Command::Wait(arguments) => block_on(wait::wait(arguments)),
        Command::Set(arguments) => block_on(control::set(arguments)),
        Command::Api(arguments) => block_on(api::api(arguments)),
        Command::Results(arguments) => block_on(results::results(arguments)),
        Command::Output(arguments) => block_on(output::output(arguments)),
        Command::Report(arguments) => block_on(inspect::report(arguments)),
        Command::Invite(arguments) => block_on(invite::invite(arguments)),
        Command::Login(arguments) => block_on(login::login(arguments)),
        Command::Relay(RelayCommand::Attach { workdir }) => {
            block_on(relay::attach(&workdir)).map(|()| Exit::Success)
        }
        Command::Relay(RelayCommand::Serve { dir }) => {
            block_on(relay::serve(&dir)).map(|()| Exit::Success)
        }
        Command::Sites(command) => block_on(sites::sites(command)),
        Command::Cancel(arguments) => block_on(control::cancel(arguments)),
    };
    let exit = outcome.unwrap_or_else(|problem| {
        say(format_args!("error: {problem}"));
        Exit::BadInput
    });
    ExitCode::from(exit as u8)
}

/// The log has a thread of its own, and drops lines rather than wait for a stalled reader.
fn start_debug_log() -> Result<Option<WorkerGuard>> {
    let name = std::env::var("COASTER_LOG").unwrap_or_default();
    let level = match name.trim() {
        "" => return Ok(None),
        name => name
            .parse::<LevelFilter>()
            .map_err(|_| unknown("level", name, ["info", "debug", "off"]).at("COASTER_LOG"))?,
    };
    let (writer, guard) = tracing_appender::non_blocking(io::stderr());
    tracing_subscriber::fmt().with_max_level(level).with_writer(writer).init();
    Ok(Some(guard))
}

fn print(text: impl AsRef<[u8]>) -> Result<Exit> {
    printed(io::stdout().write_all(text.as_ref()))
}

/// A reader that has seen enough, such as `head`, is no error.
fn printed(result: io::Result<()>) -> Result<Exit> {
    match result {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Problem::new(error).at("stdout"))
        }
        _ => Ok(Exit::Success),
    }
}
