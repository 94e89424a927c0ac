//! `sbatch`.

mod describing;
mod options;
mod sizing;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use coaster_engine::task::Requirements;
use coaster_protocol::TaskId;
use coaster_service::api::{self, Bundles, ErrorKind, Run};
use coaster_service::intake::{NewBundle, Origin, Samples};
use describing::Submission;
pub(crate) use describing::TRUST_TIME;

use crate::slurm::failure::{Failure, Result, print, tell};
use crate::slurm::folder::log_ignored;
use crate::slurm::job::{CLUSTER, Job, Shape, State, id_offset};
use crate::slurm::service::{FOR_CHANGES, Service};
use crate::slurm::syntax::array::JobRef;
use crate::slurm::syntax::options::Options;
use crate::slurm::syntax::script;
use crate::slurm::syntax::time::{now, show_moment};

/// As in Slurm.
const LONGEST_SCRIPT: u64 = 4 << 20;

const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Slurm's words for a job that its controller does not take.
fn refused(why: &str) -> Failure {
    Failure::error(format_args!("Batch job submission failed: {why}"))
}

pub(super) async fn main(words: Vec<OsString>) -> Result<()> {
    let given = options::SYNTAX.parse(words)?;
    let script = read_script(&given)?;
    script::check(&script)?;
    let options = options::merge(given, &script)?;
    let (shapes, submission) = (sizing::shapes(&options)?, Submission::new(&options, script)?);
    log_ignored("sbatch", &options.ignored);

    let mut service = Service::find()?;
    let targets = Vec::from_iter(submission.dependency.jobs().cloned());
    if !targets.is_empty() {
        let jobs = service.jobs(&targets, Bundles::All, FOR_CHANGES).await?;
        if targets.iter().any(|job| Job::named(&jobs, job).is_empty()) {
            return Err(refused("Job dependency problem"));
        }
    }
    let fitting = async |run: &mut Run, _| {
        let shape = first_that_fits(run, &shapes, &submission).await?;
        Ok(Some((shape, id_offset(&run.status().await?.job_prefix))))
    };
    let (shape, offset) = service.ask(FOR_CHANGES, fitting).await.map_err(busy)?;
    let shape = shape?;
    if options.has("test-only") {
        let (time, cpus) = (show_moment(now()), shape.cpus());
        tell(format_args!(
            "sbatch: Job 0 to start at {time} using {cpus} processors in partition {CLUSTER}"
        ));
        return Ok(());
    }
    let (origin, bundle, token) = submission.finish(shape, offset)?;
    let id = offset + submit(&mut service, origin, bundle, token).await.map_err(busy)?;
    let cluster =
        options.list("clusters").first().map(|&name| if name == "all" { CLUSTER } else { name });
    match (options.has("parsable"), cluster) {
        _ if options.has("quiet") => Ok(()),
        (true, None) => print(format!("{id}\n")),
        (true, Some(cluster)) => print(format!("{id};{cluster}\n")),
        (false, None) => print(format!("Submitted batch job {id}\n")),
        (false, Some(cluster)) => print(format!("Submitted batch job {id} on cluster {cluster}\n")),
    }?;
    if options.has("wait") { wait(&mut service, id).await } else { Ok(()) }
}

fn busy(failure: Failure) -> Failure {
    failure.then(refused("the service did not take it"))
}

fn read_script(options: &Options) -> Result<Vec<u8>> {
    let source: Box<dyn Read> = match (options.raw("wrap"), options.words.first()) {
        (Some(_), Some(_)) => {
            return Err(Failure::error("Script arguments not permitted with --wrap option"));
        }
        (Some(line), None) => {
            let head = b"#!/bin/sh\n# This script was created by sbatch --wrap.\n\n";
            return Ok([head, line.as_bytes(), b"\n"].concat());
        }
        (None, Some(colon)) if colon == ":" => {
            return Err(Failure::unsupported("a heterogeneous job"));
        }
        (None, Some(name)) => {
            // As Slurm does, which runs a script on PATH.
            let path = std::env::var_os("PATH").unwrap_or_default();
            let mut places = [name.into()]
                .into_iter()
                .chain(std::env::split_paths(&path).map(|it| it.join(name)));
            let file = places.find_map(|path: std::path::PathBuf| File::open(path).ok());
            Box::new(file.ok_or_else(|| {
                Failure::error(format_args!("Unable to open file {}", name.display()))
            })?)
        }
        (None, None) => Box::new(io::stdin()),
    };
    let mut script = Vec::new();
    if source.take(LONGEST_SCRIPT + 1).read_to_end(&mut script)? as u64 > LONGEST_SCRIPT {
        return Err(Failure::error(
            "Batch script is longer than 4 MiB; keep its data in a file of its own",
        ));
    }
    Ok(script)
}

/// The inner error says why none does.
async fn first_that_fits(
    run: &mut Run,
    shapes: &[Shape],
    job: &Submission,
) -> Result<Result<Shape>, api::Error> {
    let mut first_refusal = None;
    for shape in shapes {
        let mut samples = Samples::default();
        let wanted: Requirements = job.requirements(shape);
        samples.add(&wanted, 0);
        match run.propose(samples.finish("")).await {
            Ok(_) => return Ok(Ok(shape.clone())),
            Err(error) if error.kind == ErrorKind::Refused => {
                first_refusal.get_or_insert(error.problem)
            }
            Err(error) => return Err(error),
        };
    }
    let why = first_refusal.map(|problem| problem.one_line().replacen("0: the task", "the job", 1));
    Ok(Err(Failure::error(why.unwrap_or_default())
        .then(refused("Requested node configuration is not available"))))
}

/// Returns its last task. A core that dies may have stored it, so it is looked for before it is sent again.
async fn submit(
    service: &mut Service,
    origin: Origin,
    bundle: NewBundle,
    token: String,
) -> Result<u32> {
    let mut was_sent = false;
    let send = async |run: &mut Run, _| {
        if std::mem::replace(&mut was_sent, true)
            && let Some(stored) =
                run.roster(&Bundles::Labelled(vec![token.clone()])).await?.bundles.pop()
        {
            return Ok(Some(stored.last.0));
        }
        let TaskId(first) = run.submit_bundle(origin.clone(), bundle.clone()).await?;
        Ok(Some(first + bundle.count - 1))
    };
    service.ask(FOR_CHANGES, send).await
}

/// It outlasts any restart of the service, and holds no connection meanwhile.
async fn wait(service: &mut Service, id: u32) -> Result<()> {
    let (began, mut has_warned) = (Instant::now(), false);
    let wanted = [JobRef { id, indexes: None, step: None }];
    loop {
        match service.jobs(&wanted, Bundles::All, Duration::from_secs(5)).await {
            Ok(jobs) if jobs.iter().flat_map(Job::elements).all(|it| it.state().has_ended()) => {
                let codes = jobs.iter().flat_map(Job::elements).map(|it| match it.exit() {
                    (0, _) if it.state() != State::Completed => 1,
                    (code, _) => code as u8,
                });
                return Err(Failure::silent(codes.max().unwrap_or(1)));
            }
            Ok(_) => has_warned = false,
            Err(failure) if !service.exists() => return Err(failure),
            Err(failure) if !std::mem::replace(&mut has_warned, true) => {
                tell(format_args!("sbatch: still waiting for job {id}: {}", failure.text()));
            }
            Err(_) => {}
        }
        service.rest();
        tokio::time::sleep((began.elapsed() / 10).clamp(LONGEST_PAUSE / 40, LONGEST_PAUSE)).await;
    }
}
