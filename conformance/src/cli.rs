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

use crate::checks::{self, CHECKS, Check, Plan, Verdict};
use crate::forecast::{ForecastArgs, forecast};
use crate::mock::MockArgs;
use crate::record;
use crate::report::baseline::Baseline;
use crate::report::matrix::{MatrixArgs, matrix};
use crate::report::{cures, html, junit, provenance, text};
use crate::suite::{Cost, Options, Suite};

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
    /// Show several sites' reports side by side
    Matrix(MatrixArgs),
}

#[derive(Args)]
struct SuiteArgs {
    /// Run only these checks
    #[arg(long, value_name = "CHECK", num_args = 1.., value_delimiter = ',', ignore_case = true, value_parser = PossibleValuesParser::new(CHECKS.map(|check| check.name)))]
    only: Vec<String>,
    /// Do not ask before submitting jobs
    #[arg(long)]
    yes: bool,
    /// Submit at most so many jobs, counting each element of an array [default: 40 a site; no limit on a mock]
    #[arg(long, value_name = "N")]
    max_jobs: Option<u32>,
    /// Ask for at most so many node-hours [default: 4 a site; no limit on a mock]
    #[arg(long, value_name = "N")]
    max_node_hours: Option<f64>,
    /// Give up on jobs that wait longer in the queue
    #[arg(long, value_name = "D", default_value = "10m")]
    wait: Span,
    /// Go on to N nodes, in steps, within the budget
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    scale: Option<u32>,
    /// Compare with an earlier --json; a regression fails
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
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
    /// Write a mock profile of the site, with no user's or host's name in it
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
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
        Some(Command::Matrix(arguments)) => matrix(&arguments).map(|text| print(&text)),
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

impl SuiteArgs {
    fn checks(&self) -> Result<Vec<&'static Check>> {
        let is_named = |name: &str| self.only.iter().any(|it| it.eq_ignore_ascii_case(name));
        if is_named("scale") && self.scale.is_none() {
            return Err(Problem::new("`scale` needs a number of nodes").remedy("add --scale N"));
        }
        let is_implied = |name: &str| {
            (name == "scale" && self.scale.is_some())
                || (self.record.is_some() && record::CHECKS.contains(&name))
        };
        let is_chosen = |name: &str| self.only.is_empty() || is_named(name) || is_implied(name);
        Ok(CHECKS.into_iter().filter(|check| is_chosen(check.name)).collect())
    }

    fn budget(&self, sites: usize) -> Cost {
        let default = match self.mock.mock {
            Some(_) => Cost { jobs: u32::MAX, node_hours: f64::INFINITY },
            None => Cost { jobs: 40 * sites as u32, node_hours: 4.0 * sites as f64 },
        };
        Cost {
            jobs: self.max_jobs.unwrap_or(default.jobs),
            node_hours: self.max_node_hours.unwrap_or(default.node_hours),
        }
    }

    /// Found out now, and not after the jobs have run.
    fn check_outputs(&self) -> Result<()> {
        let outputs = [&self.json, &self.junit, &self.html, &self.write_sites, &self.record];
        for path in outputs.into_iter().flatten() {
            if path.is_dir() {
                return Err(Problem::new("it is a folder")
                    .remedy("name a file")
                    .at(path.display()));
            }
            let folder = std::path::absolute(path)?.parent().map(PathBuf::from).unwrap_or_default();
            tempfile::tempfile_in(folder).at(path.display())?;
        }
        Ok(())
    }
}

/// What the operator consents to.
fn announcement(checks: usize, plan: &Plan, most: Cost, wait: Span) -> String {
    let minutes = plan.time.as_secs().div_ceil(60).max(1);
    let mut text = format!(
        "{} will submit at most {}, for at most {:.2} node-hours.\nExpect about {}",
        count(checks as u64, "check"),
        count(most.jobs, "job"),
        most.node_hours,
        count(minutes, "minute")
    );
    text += &match plan.queue_waits {
        0 => ".".to_owned(),
        waits => {
            format!(", plus up to {} in the queue, of at most {wait} each.", count(waits, "wait"))
        }
    };
    if !plan.cost.is_within(most) {
        text += &format!(
            "\nThat is too little for all of them, which could take --max-jobs {} --max-node-hours {}.",
            plan.cost.jobs,
            plan.cost.node_hours.ceil()
        );
    }
    text
}

fn run(arguments: &SuiteArgs) -> Result<u8> {
    let chosen = arguments.checks()?;
    let baseline = arguments.baseline.as_deref().map(Baseline::read).transpose()?;
    arguments.mock.start(arguments.scale)?;
    let (sites, mock) = (arguments.mock.sites(&arguments.sites)?, &arguments.mock.mock);
    arguments.check_outputs()?;
    let (budget, mut needs) = (arguments.budget(sites.len()), Vec::new());
    for need in chosen.iter().flat_map(|check| check.needs) {
        needs.extend(Some(*need).filter(|need| !needs.contains(need)));
    }
    let options = Options {
        needs,
        wait: arguments.wait.0,
        scale: arguments.scale,
        is_mock: mock.is_some(),
        is_selective: !arguments.only.is_empty(),
    };
    let suite = Suite::new(sites, options)?;
    if let Some(baseline) = &baseline {
        let names = Vec::from_iter(chosen.iter().map(|check| check.name));
        baseline.check_is_of(&suite, &names, arguments.mock.label().is_some())?;
    }
    if arguments.record.is_some() {
        record::check_is_possible(&suite)?;
    }
    let plan = checks::plan(&suite, &chosen);
    let most = plan.cost.cut_to(budget);
    let announcement = announcement(chosen.len(), &plan, most, arguments.wait);
    if arguments.dry_run {
        return Ok(print(&format!("{announcement} Nothing was submitted.\n")));
    }
    eprintln!("{announcement}");
    if !arguments.yes && !consents()? {
        return Err(Problem::new("nothing was submitted"));
    }
    suite.begin(most)?;
    let (began, rows) = (jiff::Timestamp::now(), checks::run(&suite, &chosen));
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
    let file = arguments.sites.file().filter(|_| mock.is_none() || arguments.sites.sites.is_some());
    let rows = cures::with_lines_to_change(rows, &suite, file.as_deref());
    let mut report = provenance::report(&suite, rows, began, arguments.mock.label());
    report.baseline = baseline.map(|baseline| baseline.compare(&report));
    print(&text::text(&report));
    write(&arguments.json, || Ok(report.json()?))?;
    write(&arguments.junit, || junit::junit(&report))?;
    write(&arguments.html, || Ok(html::html(&report, &suite)))?;
    write(&arguments.write_sites, || cures::cured_sites(&report.checks, &suite))?;
    write(&arguments.record, || record::profile(&suite, &report))?;
    Ok(match report.verdict(None) {
        Verdict::Pass | Verdict::Warn => 0,
        Verdict::Fail => 1,
        Verdict::Skip => 3,
    })
}

fn write(path: &Option<PathBuf>, text: impl FnOnce() -> Result<String>) -> Result<()> {
    path.as_ref().map_or(Ok(()), |path| std::fs::write(path, text()?).at(path.display()))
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
