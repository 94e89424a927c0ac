//! The command line of `coaster-conformance`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::PossibleValuesParser;
use clap::{Args, Parser, Subcommand};
use coaster_core::commands::SiteArgs;
use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::text::{count, printable};
use coaster_engine::units::Span;

use crate::checks::{self, CHECKS, Check, Verdict};
use crate::forecast::{ForecastArgs, forecast};
use crate::mock::MockArgs;
use crate::report;
use crate::suite::{Cost, Suite};

/// Find out whether a site is ready for a large run, and what to change if it is not.
#[derive(Parser)]
#[command(
    name = "coaster-conformance",
    version,
    args_conflicts_with_subcommands = true,
    max_term_width = 100
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    suite: SuiteArgs,
}

#[derive(Subcommand)]
enum Command {
    /// List the checks
    List,
    /// Simulate a workload on a site, and print how long it should take
    Forecast(Box<ForecastArgs>),
}

#[derive(Args)]
struct SuiteArgs {
    /// Run only these checks
    #[arg(long, value_name = "CHECK", num_args = 1.., value_delimiter = ',', ignore_case = true, value_parser = PossibleValuesParser::new(CHECKS.map(|check| check.name)))]
    only: Vec<String>,
    /// Do not ask before submitting jobs
    #[arg(long)]
    yes: bool,
    /// Submit at most so many jobs, counting each element of an array [default: 40 a site]
    #[arg(long, value_name = "N")]
    max_jobs: Option<u32>,
    /// Ask for at most so many node-hours [default: 4 a site; no limit on a mock]
    #[arg(long, value_name = "N")]
    max_node_hours: Option<f64>,
    /// Give up on jobs that wait longer in the queue
    #[arg(long, value_name = "D", default_value = "10m")]
    wait: Span,
    /// Print what would be used, and submit nothing
    #[arg(long)]
    dry_run: bool,
    /// Write the findings as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write them as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write them as one HTML page, with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the site file with every cure applied
    #[arg(long, value_name = "FILE")]
    write_sites: Option<PathBuf>,
    #[command(flatten)]
    sites: SiteArgs,
    #[command(flatten)]
    mock: MockArgs,
}

pub fn command() -> clap::Command {
    <Cli as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    let Cli { command, suite } = Cli::parse();
    let outcome = match command {
        Some(Command::List) => {
            Ok(print(&CHECKS.map(|check| format!("{:12} {}\n", check.name, check.shows)).concat()))
        }
        Some(Command::Forecast(arguments)) => forecast(&arguments).map(|text| print(&text)),
        None => run(&suite),
    };
    ExitCode::from(outcome.unwrap_or_else(|problem| {
        eprintln!("coaster-conformance: error: {}", printable(&problem.to_string()));
        2
    }))
}

fn print(text: &str) -> u8 {
    let _ = io::Write::write_all(&mut io::stdout(), printable(text).as_bytes());
    0
}

fn run(arguments: &SuiteArgs) -> Result<u8> {
    arguments.mock.start()?;
    let is_mock = arguments.mock.mock.is_some();
    let sites = arguments.mock.sites(&arguments.sites)?;
    let is_named =
        |check: &Check| arguments.only.iter().any(|name| name.eq_ignore_ascii_case(check.name));
    let chosen: Vec<&Check> =
        CHECKS.into_iter().filter(|check| arguments.only.is_empty() || is_named(check)).collect();
    let outputs = [&arguments.json, &arguments.junit, &arguments.html, &arguments.write_sites];
    for path in outputs.into_iter().flatten() {
        // Found out now, and not after the jobs have run.
        let folder = std::path::absolute(path)?.parent().map(PathBuf::from).unwrap_or_default();
        tempfile::tempfile_in(folder).at(path.display())?;
    }
    let budget = Cost {
        jobs: arguments.max_jobs.unwrap_or(40 * sites.len() as u32),
        node_hours: arguments.max_node_hours.unwrap_or(if is_mock {
            f64::INFINITY
        } else {
            4.0 * sites.len() as f64
        }),
    };
    let suite = Suite::new(sites, budget, arguments.wait.0, is_mock, !arguments.only.is_empty())?;
    let most = checks::most_cost(&suite, &chosen);
    let plan = format!(
        "{} will submit at most {}, for at most {:.2} node-hours.",
        count(chosen.len() as u64, "check"),
        count(most.jobs, "job"),
        most.node_hours
    );
    if arguments.dry_run {
        return Ok(print(&format!("{plan} Nothing was submitted.\n")));
    }
    eprintln!("{plan}");
    if !arguments.yes && !consents()? {
        return Err(Problem::new("nothing was submitted"));
    }
    suite.begin(most)?;
    let rows = checks::run(&suite, &chosen);
    for subject in suite.subjects.iter().filter(|subject| !subject.prefixes.borrow().is_empty()) {
        let (site, left) = (&subject.site.name, subject.sweep().join(" "));
        if !left.is_empty() {
            eprintln!("site {site}: these jobs may still be in the queue: {}", printable(&left));
        }
    }
    let Some(rows) = rows else {
        eprintln!("coaster-conformance: interrupted");
        return Ok(130);
    };
    let file = arguments.sites.file().filter(|_| !is_mock || arguments.sites.sites.is_some());
    let rows = report::with_lines_to_change(rows, &suite, file.as_deref());
    print(&report::table(&rows));
    let texts = [
        report::json(&rows),
        report::junit(&rows)?,
        report::html(&rows, &suite),
        report::cured_sites(&rows, &suite)?,
    ];
    for (path, text) in outputs.into_iter().zip(texts) {
        if let Some(path) = path {
            std::fs::write(path, &text).at(path.display())?;
        }
    }
    let has = |verdict| rows.iter().any(|row| row.applies && row.finding.verdict == verdict);
    Ok(if has(Verdict::Fail) {
        1
    } else if has(Verdict::Skip) {
        3
    } else {
        0
    })
}

fn consents() -> Result<bool> {
    if !io::stdin().is_terminal() {
        return Err(Problem::new("there is no terminal to ask on").remedy("add --yes to go ahead"));
    }
    eprint!("Go ahead? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&&*answer.trim().to_lowercase()))
}
