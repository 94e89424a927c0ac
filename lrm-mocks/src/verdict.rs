//! What a mock makes of one submission, for tests of the scripts that a client writes.

use std::time::Duration;

use crate::cluster::{Cluster, Host, NodeGrant};
use crate::model::Obstacle;
use crate::profile::Profile;

/// What an idle cluster makes of one submission.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Granted(Grant),
    Refused { code: i32, message: String },
    Pends(Obstacle),
}

/// What the job, or the first element of an array, gets.
#[derive(Clone, Debug, PartialEq)]
pub struct Grant {
    pub nodes: Vec<NodeGrant>,
    pub exclusive: bool,
    pub queue: String,
    pub walltime: Option<Duration>,
    /// 1 for a plain job.
    pub elements: usize,
}

/// What `profile` grants for a submit command, such as `["qsub", "job.sh"]`, and its script.
pub fn verdict(profile: &Profile, argv: &[&str], script: &str) -> Verdict {
    let mut cluster = Cluster::new(profile.clone(), Host::default());
    let reply = cluster.run(argv, script);
    let model = &mut cluster.model;
    while model.jobs().next().is_some_and(|job| job.shares.is_empty())
        && let Some(deadline) = model.next_deadline()
    {
        model.advance(deadline);
    }
    match cluster.model.jobs().next() {
        None => Verdict::Refused { code: reply.code, message: reply.stderr + &reply.stdout },
        Some(job) if job.shares.is_empty() => {
            Verdict::Pends(job.blocked.clone().unwrap_or(Obstacle::Starved))
        }
        Some(job) => Verdict::Granted(Grant {
            nodes: cluster.grant(job),
            exclusive: job.request.exclusive,
            queue: job.request.queue.clone(),
            walltime: job.request.walltime,
            elements: cluster.model.jobs().count(),
        }),
    }
}
