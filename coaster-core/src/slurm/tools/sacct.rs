//! `sacct`. It lists jobs and their scripts, and none of the steps that `srun` ran.

use std::collections::BTreeSet;
use std::ffi::OsString;

use super::columns::cell;
use super::listing::{self, Row};
use crate::slurm::failure::{Failure, Result, print};
use crate::slurm::job::{CLUSTER, Element, Job, Prospects, State};
use crate::slurm::service::{FOR_QUESTIONS, Service, named};
use crate::slurm::syntax::array::JobRef;
use crate::slurm::syntax::options::{Options, Syntax};
use crate::slurm::syntax::time::{self, clock, show_if_known, show_moment};
use crate::slurm::user;

const SYNTAX: Syntax = Syntax {
    tool: "sacct",
    honoured: "account|accounts/A= allocations/X array brief/b delimiter= endtime/E= \
        format|fields/o= helpformat/e jobs/j= name= nodelist/N= noheader/n parsable/p parsable2/P \
        partition/r= qos/q= starttime/S= state/s= units= user|uid/u=",
    ignored: "allclusters/L allusers/a clusters|cluster/M= completion/c duplicates/D \
        expand-patterns federation local noconvert verbose/v",
    refused: "batch-script/B constraints/C= env-vars file/f= flags/F= gid|group/g= json? long/l \
        ncpus/I= nnodes/i= reason/R= timelimit-max/K= timelimit-min/k= truncate/T wckeys/W= yaml?",
};

const DEFAULT: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const BRIEF: &str = "JobID,State,ExitCode";

/// A job, or its script as the step `batch`.
struct Line<'a> {
    row: &'a Row<'a>,
    is_step: bool,
    /// Snakemake, which alone asks for raw ids beside states, would wait for ever on a job that is
    /// `CANCELLED by 1000`.
    names_canceller: bool,
    /// Of memory, as a letter.
    unit: Option<char>,
}

/// Its name, its width, which is negative to the left, whether a step has it too, and its value.
#[derive(Clone, Copy)]
struct Field(&'static str, i32, bool, fn(&Line, Element) -> String);

impl Line<'_> {
    fn id(&self, job: String) -> String {
        if self.is_step { job + ".batch" } else { job }
    }

    fn state(&self) -> String {
        let (it, state) = (self.row.it, self.row.it.state());
        match state {
            State::Timeout | State::NodeFail if self.is_step => "CANCELLED".to_owned(),
            State::Failed if self.is_step && it.exit().1 != 0 => "CANCELLED".to_owned(),
            State::Cancelled | State::Completing => {
                let is_by_user = !self.is_step && self.names_canceller && it.task.error.is_none();
                if is_by_user {
                    format!("CANCELLED by {}", user::uid())
                } else {
                    "CANCELLED".to_owned()
                }
            }
            _ => state.name().to_owned(),
        }
    }

    fn exit_code(&self) -> String {
        let is_ended_for_it = matches!(self.row.it.state(), State::Cancelled | State::Timeout);
        if is_ended_for_it && !self.is_step { "0:0".to_owned() } else { self.row.exit_code() }
    }

    fn cpus(&self) -> u32 {
        self.row.it.task.started.map_or(0, |_| self.row.it.job.spec.shape.cpus())
    }

    fn cpu_seconds(&self) -> u64 {
        self.row.it.elapsed() * u64::from(self.cpus())
    }

    fn peak_memory(&self) -> String {
        let bytes = self.row.it.task.max_rss_bytes.filter(|_| self.is_step);
        bytes.map_or(String::new(), |bytes| {
            match self.unit.and_then(|it| Some((it, "KMGTP".find(it)?))) {
                Some((unit, power @ 1..)) => {
                    format!("{:.2}{unit}", bytes as f64 / 1024f64.powi(power as i32 + 1))
                }
                _ => format!("{}K", bytes >> 10),
            }
        })
    }
}

fn total_cpu(seconds: f64) -> String {
    match (seconds * 1000.0) as u64 {
        time @ 1..3_600_000 => {
            format!("{:02}:{:02}.{:03}", time / 60_000, time / 1000 % 60, time % 1000)
        }
        time => clock(time / 1000),
    }
}

fn start(it: Element) -> String {
    if it.task.started.is_none() && it.state().has_ended() {
        "None".to_owned()
    } else {
        show_if_known(it.task.started)
    }
}

#[rustfmt::skip]
static FIELDS: &[Field] = &[
    Field("Account", 10, true, |_, it| it.job.spec.account.clone().unwrap_or_default()),
    Field("AllocCPUS", 10, true, |line, _| line.cpus().to_string()),
    Field("AllocNodes", 10, true, |_, it| it.task.started.map_or(0, |_| it.job.spec.shape.node_count()).to_string()),
    Field("AllocTRES", 10, true, |line, it| it.task.started.map(|_| line.row.resources()).unwrap_or_default()),
    Field("Cluster", 10, true, |_, _| CLUSTER.to_owned()),
    Field("Comment", 14, false, |_, it| it.job.spec.comment.clone().unwrap_or_default()),
    Field("CPUTime", 10, true, |line, _| clock(line.cpu_seconds())),
    Field("CPUTimeRAW", 10, true, |line, _| line.cpu_seconds().to_string()),
    Field("DerivedExitCode", 15, false, |_, _| "0:0".to_owned()),
    Field("Elapsed", 10, true, |_, it| clock(it.elapsed())),
    Field("ElapsedRaw", 10, true, |_, it| it.elapsed().to_string()),
    Field("Eligible", 19, true, |_, it| show_moment(it.job.spec.begin.unwrap_or(it.job.spec.submitted))),
    Field("End", 19, true, |_, it| show_if_known(it.task.ended)),
    Field("ExitCode", 8, true, |line, _| line.exit_code()),
    Field("JobID", -12, true, |line, _| line.id(line.row.name())),
    Field("JobIDRaw", -12, true, |line, _| line.id(line.row.raw_id().to_string())),
    Field("JobName", 10, true, |line, it| if line.is_step { "batch".to_owned() } else { it.job.spec.name.clone() }),
    Field("MaxRSS", 10, true, |line, _| line.peak_memory()),
    Field("NCPUS", 10, true, |line, _| line.cpus().to_string()),
    Field("NNodes", 8, true, |line, it| if line.is_step { 1 } else { it.job.spec.shape.node_count() }.to_string()),
    Field("NodeList", 15, true, |_, it| it.task.host.clone().unwrap_or("None assigned".to_owned())),
    Field("NTasks", 8, true, |line, _| if line.is_step { "1" } else { "" }.to_owned()),
    Field("Partition", 10, false, |_, it| it.job.spec.partition.clone()),
    Field("QOS", 10, false, |_, it| it.job.spec.qos.clone().unwrap_or("normal".to_owned())),
    Field("Reason", 22, false, |_, _| "None".to_owned()),
    Field("ReqCPUS", 8, true, |_, it| it.job.spec.shape.cpus().to_string()),
    Field("ReqMem", 10, false, |line, _| line.row.total_memory().unwrap_or("0".to_owned())),
    Field("ReqNodes", 8, true, |_, it| it.job.spec.shape.node_count().to_string()),
    Field("ReqTRES", 10, false, |line, _| line.row.resources()),
    Field("Restarts", 8, false, |_, it| it.restarts().to_string()),
    Field("Start", 19, true, |_, it| start(it)),
    Field("State", 10, true, |line, _| line.state()),
    Field("StdErr", 20, false, |line, _| line.row.error()),
    Field("StdOut", 20, false, |line, _| line.row.output()),
    Field("Submit", 19, true, |_, it| show_moment(it.job.spec.submitted)),
    Field("Timelimit", 10, false, |line, _| line.row.limit().map_or("UNLIMITED".to_owned(), clock)),
    Field("TimelimitRaw", 10, false, |_, it| it.job.spec.minutes.map_or("UNLIMITED".to_owned(), |it| it.to_string())),
    Field("TotalCPU", 10, true, |_, it| total_cpu(it.task.cpu_seconds.unwrap_or(0.0))),
    Field("UID", 6, false, |_, _| user::uid().to_string()),
    Field("User", 9, false, |_, it| it.job.spec.user.clone()),
    Field("WorkDir", 20, false, |_, it| it.job.spec.directory.clone()),
];

/// Slurm leaves them empty where it gathers no such figures. Many a script ends by asking for them.
const UNMEASURED: &str = "AveCPU AveCPUFreq AveDiskRead AveDiskWrite AvePages AveRSS AveVMSize \
    ConsumedEnergy MaxDiskRead MaxDiskWrite MaxPages MaxRSSNode MaxRSSTask MaxVMSize MinCPU SystemCPU \
    TRESUsageInAve TRESUsageInMax TRESUsageInTot UserCPU";

/// A name may be cut short, and have a width after it, as in `state%20`.
fn column(item: &str) -> Result<(Field, i32)> {
    let (name, width) = item.trim().split_once('%').unwrap_or((item.trim(), ""));
    let blanks =
        UNMEASURED.split_whitespace().map(|name| Field(name, 10, true, |_, _| String::new()));
    let begins_so =
        |field: &Field| field.0.get(..name.len()).is_some_and(|it| it.eq_ignore_ascii_case(name));
    let fields = FIELDS.iter().copied().chain(blanks).filter(begins_so);
    let field = fields.min_by_key(|field| field.0.len() != name.len()).ok_or_else(|| {
        Failure::error(format_args!(
            "Invalid field requested: \"{name}\"\n--helpformat lists those of coaster slurm"
        ))
    })?;
    Ok((field, width.parse::<i16>().map_or(field.1, i32::from)))
}

fn is_parsable(options: &Options) -> bool {
    options.has("parsable") || options.has("parsable2")
}

fn join(options: &Options, cells: impl Iterator<Item = (String, i32)>) -> String {
    let delimiter = options.get("delimiter").unwrap_or("|");
    if is_parsable(options) {
        let end = if options.has("parsable2") { "" } else { delimiter };
        return Vec::from_iter(cells.map(|(text, _)| text)).join(delimiter) + end + "\n";
    }
    let padded = cells.map(|(text, signed)| match signed.unsigned_abs() as usize {
        0 => format!("{text} "),
        width if text.chars().count() > width => format!("{text:.0$}+ ", width - 1),
        width if signed < 0 => format!("{text:width$} "),
        width => format!("{text:>width$} "),
    });
    String::from_iter(padded) + "\n"
}

pub(super) async fn main(words: Vec<OsString>) -> Result<()> {
    let options = SYNTAX
        .of_variables("SACCT_", "format")?
        .under(SYNTAX.parse(words)?, &[&["format", "brief"]]);
    if options.has("helpformat") {
        return print(String::from_iter(FIELDS.iter().map(|field| format!("{}\n", field.0))));
    } else if let Some(word) = options.words.first() {
        return Err(Failure::error(format_args!("Unknown arguments: {}", word.display())));
    }
    let mut names = options.list("format");
    names.splice(..0, BRIEF.split(',').filter(|_| options.has("brief")));
    let names = if names.is_empty() { DEFAULT.split(',').collect() } else { names };
    let columns: Vec<_> = names.into_iter().map(column).collect::<Result<_>>()?;
    let wanted = JobRef::parse_all(options.all("jobs")).map_err(|word| {
        Failure::bare(format_args!("sacct: fatal: Bad job/step specified: {word}"))
    })?;
    let states = State::parse_all(&options.list("state"))
        .map_err(|word| Failure::error(format_args!("Invalid state requested: \"{word}\"")))?;
    let now = jiff::ZonedDateTime::now();
    let [from, to] = ["starttime", "endtime"]
        .map(|name| options.parsed(name, |it| time::moment(it, &now, false)));
    let (from, to) = (from?.unwrap_or(0.0), to?.unwrap_or(f64::MAX));

    let jobs = Service::find()?.jobs(&wanted, named(&options.list("name")), FOR_QUESTIONS).await?;
    let (mut elements, is_chosen) = (Job::chosen(&jobs, &wanted), listing::filter(&options)?);
    elements.retain(|it| {
        let state = if it.state() == State::Completing { State::Cancelled } else { it.state() };
        let is_in_time = it.job.spec.submitted.floor() <= to
            && it.task.ended.is_none_or(|end| end >= from.floor());
        is_chosen(it) && is_in_time && (!options.has("state") || states.contains(&state))
    });

    let mut text = String::new();
    if !options.has("noheader") {
        let is_parsable = is_parsable(&options);
        let heading = |&(field, width): &(Field, i32)| match width.unsigned_abs() as usize {
            most if most > 0 && !is_parsable => (format!("{:.most$}", field.0), width),
            _ => (field.0.to_owned(), width),
        };
        text += &join(&options, columns.iter().map(heading));
        let dashes =
            columns.iter().map(|&(_, width)| ("-".repeat(width.unsigned_abs() as usize), width));
        text.extend((!is_parsable).then(|| join(&options, dashes)));
    }
    let names_canceller = columns.iter().all(|(field, _)| field.0 != "JobIDRaw");
    let unit = options.get("units").and_then(|unit| unit.to_ascii_uppercase().chars().next());
    let has_steps = wanted.iter().any(|job| job.step.is_some());
    let [whole, scripts] = [None, Some("batch")].map(|step| {
        let named = wanted.iter().filter(|job| has_steps && job.step.as_deref() == step);
        BTreeSet::from_iter(named.flat_map(|job| Job::named(&jobs, job)).map(|it| it.task.id))
    });
    for row in &listing::rows(elements, &Prospects::default(), !options.has("array")) {
        let shows_job = !has_steps || whole.contains(&row.it.task.id);
        let shows_step = row.it.task.started.is_some()
            && !options.has("allocations")
            && (shows_job || scripts.contains(&row.it.task.id));
        for is_step in
            [shows_job.then_some(false), shows_step.then_some(true)].into_iter().flatten()
        {
            let line = Line { row, is_step, names_canceller, unit };
            let value = |&(Field(_, _, is_of_steps, value), width): &(Field, i32)| {
                (
                    if is_step && !is_of_steps {
                        String::new()
                    } else {
                        cell(&value(&line, row.it))
                    },
                    width,
                )
            };
            text += &join(&options, columns.iter().map(value));
        }
    }
    print(text)
}
