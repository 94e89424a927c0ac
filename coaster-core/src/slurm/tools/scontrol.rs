//! `scontrol`.

use std::ffi::OsString;

use coaster_protocol::access::host_name;
use coaster_service::api::Bundles;

use super::columns::cell;
use super::listing::{self, Row, or_null};
use crate::slurm::failure::{Failure, Result, print, tell};
use crate::slurm::job::{CLUSTER, Element, Job, State, USER_HOLD};
use crate::slurm::node::{Notice, desk};
use crate::slurm::service::{FOR_CHANGES, FOR_QUESTIONS, Service};
use crate::slurm::syntax::array::{JobRef, MOST_ELEMENTS};
use crate::slurm::syntax::hosts;
use crate::slurm::syntax::options::{Syntax, VERSION, version_line};
use crate::slurm::syntax::time::{clock, show_if_known, show_moment};
use crate::slurm::user;

const SYNTAX: Syntax = Syntax {
    tool: "scontrol",
    honoured: "oneliner/o",
    ignored: "all/a clusters|cluster/M= details/d federation hide local quiet/Q sibling verbose/v",
    refused: "json? uid/u= yaml?",
};

pub(super) async fn main(words: Vec<OsString>) -> Result<()> {
    let options = SYNTAX.parse(words)?;
    let words = Vec::from_iter(options.words.iter().map(|word| word.to_string_lossy()));
    let mut words = Vec::from_iter(words.iter().map(|word| &**word));
    // As in `show job=12`.
    if let Some((entity, value)) = words.get(1).and_then(|word| word.split_once('=')) {
        words.splice(1..2, [entity, value]);
    }
    let command = words.first().map(|word| word.to_lowercase()).unwrap_or_default();
    let entity = words.get(1).map(|word| word.to_lowercase()).unwrap_or_default();
    match (&*command, &*entity) {
        ("show", "config") => print(config()),
        ("show", "hostname" | "hostnames") => show_hosts(words.get(2).copied()),
        ("show", "hostlist" | "hostlistsorted") => {
            let mut names = expand(words.get(2).copied().unwrap_or_default())?;
            if entity == "hostlistsorted" {
                let stem =
                    |name: &str| name.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned();
                names.sort_by_key(|name| (stem(name), name.len(), name.clone()));
            }
            print(hosts::compress(&names) + "\n")
        }
        ("show", "job" | "jobs" | "jobid") => {
            show_jobs(&job_refs(&words[2..])?, options.has("oneliner")).await
        }
        ("requeue" | "release", _) => match job_refs(&words[1..])? {
            none if none.is_empty() => {
                Err(Failure::bare(format_args!("too few arguments for keyword:{command}")))
            }
            jobs if command == "requeue" => requeue(jobs).await,
            jobs => release(jobs).await,
        },
        ("version", _) => print(version_line()),
        ("ping", _) => {
            Service::find()?
                .ask(FOR_QUESTIONS, async |run, _| run.capacities().await.map(Some))
                .await?;
            print(format!("Slurmctld(primary) at {} is UP\n", host_name()))
        }
        ("show", _) => Err(Failure::unsupported(format_args!("`scontrol show {entity}`"))),
        _ => Err(Failure::unsupported(format_args!("`{}`", format!("scontrol {command}").trim()))),
    }
}

fn job_refs(words: &[&str]) -> Result<Vec<JobRef>> {
    let ids = words.iter().copied().filter(|word| !word.eq_ignore_ascii_case("jobid"));
    JobRef::parse_all(ids)
        .map_err(|word| Failure::bare(format_args!("Invalid job id specified for job {word}")))
}

fn config() -> String {
    let settings = [
        ("AccountingStorageType", "accounting_storage/slurmdbd".to_owned()),
        ("ClusterName", CLUSTER.to_owned()),
        ("DependencyParameters", "kill_invalid_depend".to_owned()),
        ("JobFileAppend", "0".to_owned()),
        ("JobRequeue", "1".to_owned()),
        ("KillWait", format!("{} sec", coaster_protocol::KILL_GRACE.as_secs())),
        ("MaxArraySize", (MOST_ELEMENTS + 1).to_string()),
        ("MaxJobCount", coaster_service::intake::MAX_TASKS.to_string()),
        // No job is ever forgotten, and Snakemake would take Slurm's word for that, 0, for at once.
        ("MinJobAge", "300 sec".to_owned()),
        ("SelectType", "select/cons_tres".to_owned()),
        ("SLURM_VERSION", VERSION.to_owned()),
    ];
    let lines = settings.map(|(name, value)| format!("{name:23} = {value}\n")).concat();
    format!("Configuration data as of {}\n{lines}", show_moment(crate::slurm::syntax::time::now()))
}

fn expand(list: &str) -> Result<Vec<String>> {
    hosts::expand(list).ok_or_else(|| Failure::bare(format_args!("Invalid hostlist: {list}")))
}

fn show_hosts(list: Option<&str>) -> Result<()> {
    let own = ["SLURM_JOB_NODELIST", "SLURM_NODELIST"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok());
    match list.or(own.as_deref()) {
        Some(list) => print(String::from_iter(expand(list)?.into_iter().map(|name| name + "\n"))),
        None => Err(Failure::error("host list is empty").with_code(0)),
    }
}

async fn show_jobs(wanted: &[JobRef], is_one_line: bool) -> Result<()> {
    let mut service = Service::find()?;
    let jobs = service.jobs(wanted, Bundles::All, FOR_QUESTIONS).await?;
    let (elements, prospects) =
        (Job::chosen(&jobs, wanted), listing::prospects(&jobs, &mut service).await?);
    match (elements.is_empty(), wanted.is_empty()) {
        (true, true) => return print("No jobs in the system\n"),
        (true, false) => {
            return Err(Failure::bare("slurm_load_jobs error: Invalid job id specified"));
        }
        _ => {}
    }
    let (rows, group) = (listing::rows(elements, &prospects, true), user::group());
    print(String::from_iter(rows.iter().map(|row| match is_one_line {
        true => describe(row, &group).join(" ") + " \n",
        false => describe(row, &group).join("\n   ") + "\n   \n\n",
    })))
}

fn describe(row: &Row, group: &str) -> Vec<String> {
    let Element { job, task } = row.it;
    let (spec, shape) = (&job.spec, &job.spec.shape);
    let array = row.index().map(|index| format!(" ArrayJobId={} ArrayTaskId={index}", job.id));
    let (account, qos) = (or_null(spec.account.as_ref()), or_null(spec.qos.as_ref()));
    let (state, dependency) = (row.it.state().name(), or_null(row.dependency()));
    let (requeues, restarts) = (u8::from(spec.may_requeue), row.it.restarts());
    let limit = row.limit().map_or("UNLIMITED".to_owned(), clock);
    let (nodes, cpus, tasks) = (shape.node_count(), shape.cpus(), shape.task_count());
    let lines = [
        Some(format!("JobId={}{} JobName={}", row.raw_id(), array.unwrap_or_default(), spec.name)),
        Some(format!(
            "UserId={}({}) GroupId={group}({}) MCS_label=N/A",
            spec.user,
            user::uid(),
            user::gid()
        )),
        Some(format!(
            "Priority={} Nice={} Account={account} QOS={qos}",
            u8::from(!row.it.is_held()),
            spec.nice
        )),
        Some(format!("JobState={state} Reason={} Dependency={dependency}", row.reason())),
        Some(format!(
            "Requeue={requeues} Restarts={restarts} BatchFlag=1 Reboot=0 ExitCode={}",
            row.exit_code()
        )),
        Some(format!("RunTime={} TimeLimit={limit} TimeMin=N/A", clock(row.it.elapsed()))),
        Some(format!(
            "SubmitTime={} EligibleTime={}",
            show_moment(spec.submitted),
            show_if_known(spec.begin.or(Some(spec.submitted)))
        )),
        Some(format!(
            "StartTime={} EndTime={} Deadline=N/A",
            show_if_known(task.started),
            show_if_known(row.end())
        )),
        Some(format!("Partition={} CoasterTask={}", spec.partition, task.id)),
        Some(format!("NodeList={}", row.host())),
        task.host.as_ref().map(|host| format!("BatchHost={host}")),
        Some(format!(
            "NumNodes={nodes} NumCPUs={cpus} NumTasks={tasks} CPUs/Task={}",
            shape.cpus_per_task
        )),
        Some(format!("ReqTRES={}", row.resources())),
        Some(format!("Command={}", or_null(spec.command.as_ref()))),
        Some(format!("WorkDir={}", spec.directory)),
        task.error.as_ref().map(|error| format!("SystemComment={error}")),
        spec.comment.as_ref().map(|comment| format!("Comment={comment} ")),
        Some(format!("StdErr={}", row.error())),
        Some(format!("StdIn={}", row.path(spec.input.as_deref().unwrap_or("/dev/null")))),
        Some(format!("StdOut={}", row.output())),
    ];
    lines.iter().flatten().map(|line| cell(line)).collect()
}

/// Goes on with the other jobs, as Slurm does.
fn refuse(why: &str, job: &JobRef, has_failed: &mut bool) {
    tell(format_args!("{why} for job {}", job.id));
    *has_failed = true;
}

async fn requeue(wanted: Vec<JobRef>) -> Result<()> {
    const FORBIDDEN: &str = "Requested operation is presently disabled";
    let mut has_failed = false;
    for job in &wanted {
        match desk::requeue_own(job).await {
            Some(true) => continue,
            Some(false) => {
                refuse(FORBIDDEN, job, &mut has_failed);
                continue;
            }
            None => {}
        }
        let mut service = Service::find()?;
        let jobs = service.jobs(std::slice::from_ref(job), Bundles::All, FOR_CHANGES).await?;
        let elements = Job::named(&jobs, job);
        let ids = |is_it: fn(State) -> bool| {
            Vec::from_iter(elements.iter().filter(|it| is_it(it.state())).map(|it| it.task.id))
        };
        let (running, ended) = (ids(|state| state == State::Running), ids(State::has_ended));
        match elements.first() {
            None => refuse("Invalid job id specified", job, &mut has_failed),
            Some(it) if !it.job.spec.may_requeue => refuse(FORBIDDEN, job, &mut has_failed),
            _ if running.is_empty() && ended.is_empty() => {
                refuse("Job is pending execution", job, &mut has_failed)
            }
            _ => {
                let work = async |run: &mut coaster_service::api::Run| {
                    run.notify(running.clone(), Notice::Requeue.to_bytes()).await?;
                    if ended.is_empty() {
                        Ok(())
                    } else {
                        run.rerun(false, ended.clone()).await.map(drop)
                    }
                };
                service.change(work).await?;
            }
        }
    }
    if has_failed { Err(Failure::silent(1)) } else { Ok(()) }
}

async fn release(wanted: Vec<JobRef>) -> Result<()> {
    let (mut service, mut has_failed) = (Service::find()?, false);
    let jobs = service.jobs(&wanted, Bundles::All, FOR_CHANGES).await?;
    for job in &wanted {
        match &Job::named(&jobs, job)[..] {
            [] => refuse("Invalid job id specified", job, &mut has_failed),
            all if all.iter().all(|it| it.state().has_ended()) => {
                refuse("Job has already finished", job, &mut has_failed)
            }
            _ => {}
        }
    }
    let held = Job::chosen(&jobs, &wanted).into_iter().filter(|it| it.has(USER_HOLD));
    let ids = Vec::from_iter(held.map(|it| it.task.id));
    if !ids.is_empty() {
        service.change(async |run| run.release(ids.clone(), USER_HOLD).await).await?;
    }
    if has_failed { Err(Failure::silent(1)) } else { Ok(()) }
}
