//! Reading the reply to a submission.

use coaster_engine::problem::Problem;
use coaster_engine::site::Site;
use coaster_engine::{Refusal, RefusalKind};

use super::common::{Reply, Scheduler};

/// The job that a submission made. The exit code decides; a doubtful id is looked up by name.
pub fn submitted(scheduler: &dyn Scheduler, site: &Site, reply: &Reply) -> Result<String, Refusal> {
    let words = reply.words();
    if reply.succeeded() {
        let mut ids = scheduler.job_ids(site, reply);
        ids.dedup();
        let problem = Problem::new(format!("no clear job id in the scheduler's reply: {words}"));
        return <[String; 1]>::try_from(ids)
            .map(|[id]| id)
            .or(Err(Refusal { kind: RefusalKind::Unclear, problem }));
    }
    let said = format!("{}\n{}", reply.stderr, reply.stdout).to_lowercase();
    let known = scheduler.dialect().refusals.iter().find(|(phrase, ..)| said.contains(phrase));
    let (kind, remedy) = match known {
        // A command may wait at a limit until it is killed.
        Some(&(_, RefusalKind::Limit, remedy)) => (RefusalKind::Limit, remedy),
        _ if reply.code.is_none() => (RefusalKind::Outage, ""),
        Some(&(_, kind, remedy)) => (kind, remedy),
        None => (
            RefusalKind::Unclear,
            "check `queue` and `account`, and add what the site demands to `directives`",
        ),
    };
    let remedy = (!remedy.is_empty()).then(|| remedy.to_owned());
    Err(Refusal {
        kind,
        problem: Problem { what: format!("the submission failed: {words}"), remedy },
    })
}
