//! `qdel`, which says everything on stdout, errors too.

use super::qsub::range;
use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Reply};
use crate::model::{Job, JobId, State};

pub(super) fn call(cluster: &mut Cluster, call: &Call) -> Answer {
    let user = cluster.host.user.clone();
    let of_user = call.args.first().is_some_and(|arg| arg == "-u");
    let everything = ["*".to_owned()];
    let mut reply = Reply::default();
    for item in
        if of_user { &everything[..] } else { &call.args }.iter().flat_map(|arg| arg.split(','))
    {
        let (job, tasks) = item
            .split_once('.')
            .filter(|(job, _)| job.parse::<u64>().is_ok())
            .map_or((item, None), |(job, tasks)| (job, Some(tasks)));
        let is_meant = |found: &&Job| {
            let name = &cluster.submission(found.id.number).name;
            let is_job = found.id.number.to_string() == job
                || job.strip_suffix('*').map_or(name == job, |start| name.starts_with(start));
            let is_task = |(first, last, _)| {
                found.id.index.is_some_and(|index| (first..=last).contains(&index))
            };
            is_job
                && !found.is_done()
                && tasks.is_none_or(|tasks| range(tasks).is_some_and(is_task))
        };
        let meant: Vec<(JobId, State)> =
            cluster.model.jobs().filter(is_meant).map(|job| (job.id, job.state)).collect();
        if meant.is_empty() {
            reply.code = 1;
            reply.stdout += &match (job.parse(), tasks) {
                _ if of_user => {
                    format!("There is no job registered for the following users: {user}\n")
                }
                (Ok(number), Some(tasks))
                    if cluster.model.elements(number).any(|job| !job.is_done()) =>
                {
                    format!("job \"{job}\" task \"{tasks}\" does not exist\n")
                }
                (Ok(_), _) => format!("denied: job \"{job}\" does not exist\n"),
                (Err(_), _) => format!("The job {job} of user(s) {user} does not exist\n"),
            };
        }
        for jobs in meant.chunk_by(|a, b| a.0.number == b.0.number) {
            let (number, mut waiting) = (jobs[0].0.number, Vec::new());
            for &(id, state) in jobs {
                let what = id.index.map_or(format!("job {number}"), |index| {
                    format!("job-array task {number}.{index}")
                });
                match state {
                    State::Pending => waiting.push(id.index.unwrap_or(0).to_string()),
                    State::Ending(_) => reply.stdout += &format!("{what} is already in deletion\n"),
                    _ => {
                        reply.stdout += &format!("{user} has registered the {what} for deletion\n")
                    }
                }
                cluster.model.cancel(id);
            }
            reply.stdout += &match (&waiting[..], tasks) {
                ([], _) => String::new(),
                (_, None) => format!("{user} has deleted job {number}\n"),
                ([one], _) => format!("{user} has deleted job-array task {number}.{one}\n"),
                _ => format!(
                    "{user} has deleted job-array tasks {} of job {number}\n",
                    waiting.join(",")
                ),
            };
        }
    }
    if call.args.is_empty() {
        Err(Reply { code: 1, ..Reply::out("ERROR! no option argument\n") })
    } else {
        Ok(reply)
    }
}
