//! `squeue`: filters, folds pending elements into one row, and formats.

use super::job::{self, Selector};
use super::{is_selected, query, table_top, text, unsupported};
use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Reply};
use crate::getopt::Options;
use crate::model::{Job, State};

const OPTIONS: &str = "a:all A:account= h:noheader j:jobs? job= json? l:long local me n:name= noconvert \
    o:format= O:Format= p:partition= r:array S:sort= t:states= u:user= v:verbose";

const VARIABLES: &str = "SQUEUE_ACCOUNT:account SQUEUE_ARRAY:array SQUEUE_FORMAT:format \
    SQUEUE_NAMES:name SQUEUE_PARTITION:partition SQUEUE_SORT:sort SQUEUE_STATES:states SQUEUE_USERS:user";

const HEADINGS: &str = "i:JOBID A:JOBID F:ARRAY_JOB_ID K:ARRAY_TASK_ID j:NAME u:USER U:UID a:ACCOUNT \
    P:PARTITION q:QOS t:ST T:STATE r:REASON R:NODELIST(REASON) N:NODELIST B:EXEC_HOST D:NODES C:CPUS \
    M:TIME l:TIME_LIMIT L:TIME_LEFT V:SUBMIT_TIME S:START_TIME e:END_TIME k:COMMENT m:MIN_MEMORY \
    o:COMMAND Z:WORK_DIR Q:PRIORITY !:EXIT_CODE";

/// The fields of `--Format`, as letters. `!` has no letter in Slurm.
const LONG_NAMES: &str = "jobarrayid:i jobid:A arrayjobid:F arraytaskid:K name:j username:u userid:U \
    account:a partition:P qos:q statecompact:t state:T reason:r reasonlist:R nodelist:N batchhost:B \
    numnodes:D numcpus:C timeused:M timelimit:l timeleft:L submittime:V starttime:S endtime:e \
    comment:k minmemory:m command:o workdir:Z exit_code:!";

const STATES: &str = "ALL PD PENDING CF CONFIGURING R RUNNING CG COMPLETING CA CANCELLED TO TIMEOUT NF \
    NODE_FAIL CD COMPLETED F FAILED S SUSPENDED PR PREEMPTED BF BOOT_FAIL DL DEADLINE OOM OUT_OF_MEMORY";

pub(super) const UNKNOWN_JOB: &str = "slurm_load_jobs error: Invalid job id specified";

fn error(message: String) -> Reply {
    Reply::fail(1, format!("squeue: error: {message}"))
}

pub(super) fn call(cluster: &Cluster, call: &Call) -> Answer {
    let (options, operands) = query(cluster, call, OPTIONS, VARIABLES)?;
    if options.contains_key("json") {
        return Err(unsupported(call, "--json"));
    }
    // The value of -j is optional, so `-j 1,2` leaves the list as an operand.
    let list =
        options.get("job").or(options.get("jobs")).map(|list| operands.first().unwrap_or(list));
    if let Some(stray) = operands.get(usize::from(list.is_some())) {
        return Err(error(format!("Unrecognized option: {stray}")));
    }
    let mut jobs = select(cluster, &options, list.map(String::as_str))?;
    let by_id = options.get("sort").is_some_and(|sort| sort == "i");
    if !by_id {
        jobs.sort_by_key(|job| (&job.request.queue, job::state(job)[1]));
    }
    let format = format(&options)?;
    let invalid = |letter| error(format!("Invalid job format specification: {letter}"));
    let heading = text::row(&format, |letter| text::heading(HEADINGS, letter)).map_err(invalid)?;
    let mut table = table_top(&options, heading);
    let together = |a: &&Job, b: &&Job| {
        let folds = |job: &Job| job.state == State::Pending && job.restarts == 0;
        !options.contains_key("array") && a.id.number == b.id.number && folds(a) && folds(b)
    };
    for row in jobs.chunk_by(together) {
        table +=
            &text::row(&format, |letter| field(cluster, call, row, letter)).map_err(invalid)?;
    }
    Ok(Reply::out(table))
}

fn select<'a>(
    cluster: &'a Cluster,
    options: &Options,
    list: Option<&str>,
) -> Result<Vec<&'a Job>, Reply> {
    let selector = |id| Selector::parse(id).ok_or_else(|| error(format!("Invalid job id: {id}")));
    let ids = text::split_list(list.unwrap_or("")).map(selector).collect::<Result<Vec<_>, _>>()?;
    let named = |job: &&Job| list.is_none() || ids.iter().any(|id| id.matches(cluster, job));
    let mut jobs: Vec<_> = job::known(cluster).filter(named).collect();
    if jobs.is_empty() && ids.len() == 1 {
        return Err(Reply::fail(1, UNKNOWN_JOB));
    }
    let states = options.get("states").map_or("PD,CF,R,CG".into(), |states| states.to_uppercase());
    if let Some(state) =
        states.split(',').find(|state| !STATES.split(' ').any(|known| known == *state))
    {
        return Err(error(format!("Invalid job state specified: {state}")));
    }
    jobs.retain(|job| {
        states.split(',').any(|state| state == "ALL" || job::state(job).contains(&state))
            && is_selected(cluster, options, job)
    });
    Ok(jobs)
}

fn format(options: &Options) -> Result<String, Reply> {
    let Some(fields) = options.get("Format") else {
        let default = match options.contains_key("long") {
            true => "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
            false => "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R",
        };
        return Ok(options.get("format").map_or(default, String::as_str).into());
    };
    let convert = |field: &str| {
        let (name, layout) = field.split_once(':').unwrap_or((field, "20"));
        let suffix = layout.trim_start_matches(|c: char| c == '.' || c.is_ascii_digit());
        let mut known = LONG_NAMES.split(' ').filter_map(|pair| pair.split_once(':'));
        let (_, letter) = known
            .find(|pair| pair.0.eq_ignore_ascii_case(name))
            .ok_or_else(|| error(format!("Invalid job format specification: {name}")))?;
        Ok(format!("%{}{letter}{suffix}", &layout[..layout.len() - suffix.len()]))
    };
    fields.split(',').map(convert).collect()
}

/// One value of a row, which is a job or the pending elements of an array.
fn field(cluster: &Cluster, call: &Call, row: &[&Job], letter: char) -> Option<String> {
    let job = row[0];
    let submission = cluster.submission(job.id.number);
    let attr = |name| submission.attr(name).unwrap_or("(null)").to_owned();
    let limit = job.request.walltime.unwrap_or(text::UNLIMITED);
    let date = |time: Option<_>| match (time, call.var("SLURM_TIME_FORMAT")) {
        (Some(time), Some("%s")) => cluster.date(time).timestamp().as_second().to_string(),
        _ => job::date(cluster, time),
    };
    let whole = call.var("SLURM_BITSTR_LEN") == Some("0");
    let indices = || {
        let indices: Vec<_> = row.iter().filter_map(|job| job.id.index).collect();
        let throttle =
            job.request.array.as_ref().and_then(|array| array.limit).filter(|_| row.len() > 1);
        text::ranges(&indices) + &throttle.map_or(String::new(), |most| format!("%{most}"))
    };
    Some(match letter {
        'i' => match (job.id.index, job.id.number) {
            (None, number) => number.to_string(),
            (Some(index), number) if row.len() == 1 => format!("{number}_{index}"),
            (_, number) if whole => format!("{number}_[{}]", indices()),
            (_, number) => format!("{:.31}", format!("{number}_[{}]", indices())),
        },
        'K' if job.id.index.is_none() => "N/A".into(),
        'K' if !whole && indices().len() > 64 => format!("{:.61}...", indices()),
        'K' => indices(),
        'A' => job::own_id(cluster, job),
        'F' => job.id.number.to_string(),
        'j' => submission.name.clone(),
        'u' => cluster.host.user.clone(),
        'U' => cluster.host.uid.to_string(),
        'a' => attr("account"),
        'q' => attr("qos"),
        'k' => attr("comment"),
        'o' => attr("command"),
        'm' if let Some(size) = job::memory_per_cpu(cluster, job) => format!("{size}M"),
        'm' => submission.attr("mem").unwrap_or("0").into(),
        'P' => job::partitions(cluster, job),
        't' => job::state(job)[0].into(),
        'T' => job::state(job)[1].into(),
        'r' => job::reason(cluster, job),
        'R' if ["PD", "F", "TO"].contains(&job::state(job)[0]) => {
            format!("({})", job::reason(cluster, job))
        }
        'R' | 'N' => job::node_list(cluster, job),
        'B' => job.shares.first().map_or("n/a", |share| cluster.node_name(share.node)).into(),
        'D' => job::width(cluster, job).to_string(),
        'C' if job.shares.is_empty() => job.request.shape.cores().to_string(),
        'C' => job::cpus(cluster, job).iter().sum::<u32>().to_string(),
        'M' => text::short_time(job::run_time(cluster, job)),
        'L' if limit < text::UNLIMITED => {
            text::short_time(limit.saturating_sub(job::run_time(cluster, job)))
        }
        'l' | 'L' => text::short_time(limit),
        'V' => date(Some(job.submitted)),
        'S' => date(job.started),
        'e' => date(job::end_time(job)),
        'Z' => job::work_dir(cluster, job).display().to_string(),
        'Q' => "1".into(),
        '!' => job::exit_code(job),
        _ => return None,
    })
}
