//! `squeue`.

use std::cmp::Ordering;
use std::ffi::OsString;

use coaster_service::api::Bundles;

use super::columns::{Columns, Field};
use super::listing::{self, Row, or_null};
use crate::slurm::failure::{Failure, Result, print};
use crate::slurm::job::{CLUSTER, Job, State};
use crate::slurm::service::{FOR_QUESTIONS, Service, named};
use crate::slurm::syntax::array::JobRef;
use crate::slurm::syntax::options::Syntax;
use crate::slurm::syntax::time::{short_clock, show_moment};
use crate::slurm::user;

const SYNTAX: Syntax = Syntax {
    tool: "squeue",
    honoured: "account/A= array/r clusters|cluster/M= format/o= Format/O= jobs|job/j= long/l \
        name/n= nodelist|nodes|node/w= noheader/h partition|partitions/p= qos/q= sort/S= states|state/t= \
        user|users/u=",
    ignored: "all/a array-unique expand-patterns federation hide local me noconvert only-job-state \
        priority/P sibling verbose/v",
    refused: "iterate/i= json? licenses/L= reservation/R= start steps/s? yaml?",
};

const DEFAULT: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";

type Value = fn(&Row) -> String;

fn moment(seconds: Option<f64>) -> String {
    seconds.map_or("N/A".to_owned(), show_moment)
}

fn span(seconds: Option<u64>) -> String {
    seconds.map_or("UNLIMITED".to_owned(), short_clock)
}

fn place_or_reason(row: &Row) -> String {
    match row.it.state() {
        State::Pending | State::Failed | State::Timeout | State::OutOfMemory => {
            format!("({})", row.reason())
        }
        _ => row.host(),
    }
}

fn gpus(row: &Row) -> String {
    match row.it.job.spec.shape.gpus.per_node {
        0 => "N/A".to_owned(),
        count => format!("gres/gpu:{count}"),
    }
}

#[rustfmt::skip]
static FIELDS: &[Field<Value>] = &[
    Field('i', "JobArrayID", "JOBID", |row| row.name()),
    Field('A', "JobID", "JOBID", |row| row.raw_id().to_string()),
    Field('F', "ArrayJobID", "ARRAY_JOB_ID", |row| row.it.job.id.to_string()),
    Field('K', "ArrayTaskID", "ARRAY_TASK_ID", |row| row.index().unwrap_or("N/A".to_owned())),
    Field('t', "StateCompact", "ST", |row| row.it.state().code().to_owned()),
    Field('T', "State", "STATE", |row| row.it.state().name().to_owned()),
    Field('r', "Reason", "REASON", |row| row.reason().to_owned()),
    Field('R', "ReasonList", "NODELIST(REASON)", place_or_reason),
    Field('N', "NodeList", "NODELIST", |row| row.host()),
    Field('B', "BatchHost", "EXEC_HOST", |row| row.it.task.host.clone().unwrap_or("n/a".to_owned())),
    Field('j', "Name", "NAME", |row| row.it.job.spec.name.clone()),
    Field('u', "UserName", "USER", |row| row.it.job.spec.user.clone()),
    Field('U', "UserID", "UID", |_| user::uid().to_string()),
    Field('G', "GroupID", "GROUP", |_| user::gid().to_string()),
    Field('P', "Partition", "PARTITION", |row| row.it.job.spec.partition.clone()),
    Field('a', "Account", "ACCOUNT", |row| or_null(row.it.job.spec.account.as_ref())),
    Field('q', "QOS", "QOS", |row| or_null(row.it.job.spec.qos.as_ref())),
    Field('k', "Comment", "COMMENT", |row| or_null(row.it.job.spec.comment.as_ref())),
    Field('o', "Command", "COMMAND", |row| or_null(row.it.job.spec.command.as_ref())),
    Field('Z', "WorkDir", "WORK_DIR", |row| row.it.job.spec.directory.clone()),
    Field('E', "Dependency", "DEPENDENCY", |row| or_null(row.dependency())),
    Field('M', "TimeUsed", "TIME", |row| short_clock(row.it.elapsed())),
    Field('l', "TimeLimit", "TIME_LIMIT", |row| span(row.limit())),
    Field('L', "TimeLeft", "TIME_LEFT", |row| span(row.limit().map(|it| it.saturating_sub(row.it.elapsed())))),
    Field('V', "SubmitTime", "SUBMIT_TIME", |row| show_moment(row.it.job.spec.submitted)),
    Field('S', "StartTime", "START_TIME", |row| moment(row.it.task.started.or(row.it.job.spec.begin))),
    Field('e', "EndTime", "END_TIME", |row| moment(row.end())),
    Field('D', "NumNodes", "NODES", |row| row.it.job.spec.shape.node_count().to_string()),
    Field('C', "NumCPUs", "CPUS", |row| row.it.job.spec.shape.cpus().to_string()),
    Field('c', "MinCpus", "MIN_CPUS", |row| row.it.job.spec.shape.cpus_per_task.to_string()),
    Field('m', "MinMemory", "MIN_MEMORY", |row| row.memory()),
    Field('b', "tres-per-node", "TRES_PER_NODE", gpus),
    Field('y', "Nice", "NICE", |row| row.it.job.spec.nice.to_string()),
    Field('Q', "PriorityLong", "PRIORITY", |row| u32::from(!row.it.is_held()).to_string()),
    Field('f', "Feature", "FEATURES", |_| "(null)".to_owned()),
    Field('v', "Reservation", "RESERVATION", |_| "(null)".to_owned()),
    Field(' ', "NumTasks", "TASKS", |row| row.it.job.spec.shape.task_count().to_string()),
    Field(' ', "cpus-per-task", "CPUS_PER_TASK", |row| row.it.job.spec.shape.cpus_per_task.to_string()),
    Field(' ', "tres-alloc", "TRES_ALLOC", |row| row.resources()),
    Field(' ', "exit_code", "EXIT_CODE", |row| row.exit_code()),
    Field(' ', "RestartCnt", "RESTART_COUNT", |row| row.it.restarts().to_string()),
    Field(' ', "StdOut", "STDOUT", |row| row.output()),
    Field(' ', "StdErr", "STDERR", |row| row.error()),
    Field(' ', "Cluster", "CLUSTER", |_| CLUSTER.to_owned()),
];

pub(super) async fn main(words: Vec<OsString>) -> Result<()> {
    let options = SYNTAX.of_variables("SQUEUE_", "format Format:SQUEUE_FORMAT2 sort states")?;
    let options =
        options.under(SYNTAX.parse(words)?, &[&["format", "Format", "long"], &["states"]]);
    let columns = Columns::of(&options, FIELDS, if options.has("long") { LONG } else { DEFAULT })?;
    let lists = options.all("jobs").chain(options.words.iter().flat_map(|word| word.to_str()));
    let wanted = JobRef::parse_all(lists)
        .map_err(|word| Failure::error(format_args!("Invalid job id: {word}")))?;
    let states = State::parse_all(&options.list("states"))
        .map_err(|word| Failure::error(format_args!("Invalid job state specified: {word}")))?;
    let is_shown = |state: State| {
        if options.has("states") { states.contains(&state) } else { !state.has_ended() }
    };

    let which = match states.iter().any(|state| state.has_ended()) {
        true => named(&options.list("name")),
        false => Bundles::Unfinished,
    };
    let mut service = Service::find()?;
    let jobs = service.jobs(&wanted, which, FOR_QUESTIONS).await?;
    if wanted.len() == 1 && jobs.is_empty() {
        return Err(Failure::bare("slurm_load_jobs error: Invalid job id specified"));
    }
    let (mut elements, is_chosen) = (Job::chosen(&jobs, &wanted), listing::filter(&options)?);
    elements.retain(|it| is_shown(it.state()) && is_chosen(it));
    let prospects = listing::prospects(&jobs, &mut service).await?;
    let folds = !options.has("array") && wanted.iter().all(|job| job.indexes.is_none());
    let mut rows = listing::rows(elements, &prospects, folds);
    for key in options.get("sort").unwrap_or("P,t").rsplit(',') {
        let compare = order_by(key.trim_start_matches(['+', '-']))?;
        rows.sort_by(|a, b| if key.starts_with('-') { compare(b, a) } else { compare(a, b) });
    }

    let mut text = String::new();
    if !options.has("noheader") {
        text.extend(options.list("clusters").first().map(|_| format!("CLUSTER: {CLUSTER}\n")));
        text.extend(
            options
                .has("long")
                .then(|| jiff::ZonedDateTime::now().strftime("%a %b %d %T %Y\n").to_string()),
        );
        text += &columns.heading();
    }
    text.extend(rows.iter().map(|row| columns.line(|value| value(row))));
    print(text)
}

fn order_by(key: &str) -> Result<impl Fn(&Row, &Row) -> Ordering> {
    let letter = if key == "p" { "Q" } else { key };
    let field = FIELDS
        .iter()
        .find(|field| letter.chars().eq([field.0]) || field.1.eq_ignore_ascii_case(key));
    let Field(letter, _, _, value) = field.ok_or_else(|| Failure::invalid("sort").with_code(1))?;
    Ok(move |a: &Row, b: &Row| match letter {
        'i' => a.it.task.id.cmp(&b.it.task.id),
        't' | 'T' => a.it.state().cmp(&b.it.state()),
        'M' => a.it.elapsed().cmp(&b.it.elapsed()),
        'l' => a.limit().unwrap_or(u64::MAX).cmp(&b.limit().unwrap_or(u64::MAX)),
        _ => {
            let (a, b) = (value(a), value(b));
            a.parse::<i64>().ok().cmp(&b.parse().ok()).then(a.cmp(&b))
        }
    })
}
