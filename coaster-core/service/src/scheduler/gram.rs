//! A Globus GRAM5 gateway, through `globusrun`. It stands before a scheduler that it says little of.

use std::path::Path;

use coaster_engine::RefusalKind::{Limit, Outage, Permanent};
use coaster_engine::problem::Problem;
use coaster_engine::site::{Customs, Facts, Site, Staging};
use coaster_engine::{JobRef, JobState, Listing, Poll};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::common::launchers::{Launcher, NODE, Shape};
use super::common::{
    Argv, Asking, BAD_OPTION, Dialect, NodeVariables, Pending, Queue, Replies, Reply, Request,
    Scheduler, Submission, argv, luggage,
};

pub(super) struct Gram;

const RENEW: &str = "run `grid-proxy-init`, with a -valid that outlasts the run";
const CONTACT: &str = "set `gateway` to a contact that `globusrun -a -r` accepts";

const DIALECT: Dialect = Dialect {
    name: "gram",
    program: "globusrun",
    keys: &[("gateway", &[])],
    node_variables: Some(NodeVariables {
        name: "$SLURMD_NODENAME",
        cores: "${SLURM_CPUS_ON_NODE:-${NCPUS:-${PBS_NUM_PPN:-${NSLOTS:-$LSB_DJOB_NUMPROC}}}}",
        mebibytes: "$SLURM_MEM_PER_NODE",
    }),
    refusals: &[
        // Slurm's words, which the gateway passes on beside its own for any failure to submit.
        // It lists no jobs, so a limit that admits none cannot be told from one that is reached.
        ("submitjob", Limit, ""),
        ("unable to contact slurm", Outage, ""),
        ("socket timed out", Outage, ""),
        ("proxy", Permanent, RENEW),
        ("credential", Permanent, RENEW),
        ("connection to the server failed", Outage, ""),
        ("requested service", Permanent, CONTACT),
        ("authorization", Permanent, "ask the site to put you into its grid-mapfile"),
        ("rsl", Permanent, BAD_OPTION),
        (
            "attempted to run it",
            Permanent,
            "correct `queue`, `account`, `cores_per_node` or `pilot_time`",
        ),
        (
            "stag",
            Permanent,
            "let the gateway connect back to this host, as by GLOBUS_TCP_PORT_RANGE",
        ),
    ],
    ..Dialect::PLAIN
};

const IN_A_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-');

/// Fails with the gateway's words unless it answers, and accepts the user's proxy.
fn knock(site: &Site, replies: &Replies) -> Asking<()> {
    let reply =
        replies.to(&["globusrun", "-a", "-r", site.gateway.as_deref().unwrap_or_default()])?;
    let words = reply.words();
    let cure =
        if words.contains("credential") || words.contains("proxy") { RENEW } else { CONTACT };
    if reply.succeeded() {
        Ok(())
    } else {
        Err(Pending::Failed(format!("{words}\n  help: {cure}")))
    }
}

impl Scheduler for Gram {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn problems(&self, site: &Site) -> Vec<Problem> {
        let lacks_contact =
            site.gateway.as_ref().is_none_or(|it| it.is_empty() || it.starts_with('-'));
        let problems = [
            (
                lacks_contact,
                "scheduler = \"gram\" needs a `gateway`",
                "write it like \"host.example.org/jobmanager-slurm\"",
            ),
            (
                site.exclusive,
                "GRAM has no use for `exclusive`",
                "set `cores_per_node` to a whole node's",
            ),
            (site.gpus_per_node > Some(0), "GRAM cannot ask for GPUs", "remove `gpus_per_node`"),
            (
                site.staging == Some(Staging::Shared),
                "files are always copied through GRAM",
                "remove `staging`, and declare tasks' `inputs` and `outputs`",
            ),
        ];
        let found = problems.into_iter().filter(|(is_wrong, ..)| *is_wrong);
        found.map(|(_, what, remedy)| Problem::new(what).remedy(remedy)).collect()
    }

    fn customs(&self, _: &Site) -> Customs {
        Customs {
            takes_memory_requests: false,
            shares_files: false,
            has_one_node_jobs: true,
            silent_end_cure:
                "one that failed has left coaster-pilot.log in your home on the gateway".into(),
            ..Customs::default()
        }
    }

    fn queues(&self, site: &Site, _: &Replies) -> Asking<Vec<Queue>> {
        let name = site.queue.clone().unwrap_or_default();
        let facts = Facts { cores: Some(1), ..Facts::default() };
        Ok(vec![Queue { name, is_default: true, is_open: true, facts, pes: Vec::new() }])
    }

    fn settle(&self, site: &mut Site, _: &mut Queue, replies: &Replies) -> Asking<()> {
        if site.gateway.is_some() { knock(site, replies) } else { Ok(()) }
    }

    fn directives(&self, request: &Request) -> Vec<String> {
        let &Request { site, cores, .. } = request;
        let lines = [
            Some(format!("count={cores}")),
            Some("host_count=1".to_owned()),
            Some(format!("max_wall_time={}", request.minutes())),
            site.queue.as_ref().map(|queue| format!("queue=\"{queue}\"")),
            site.account.as_ref().map(|account| format!("project=\"{account}\"")),
            request.memory().map(|memory| format!("max_memory={}", memory.mebibytes())),
        ];
        lines.into_iter().flatten().collect()
    }

    fn header(&self, _: &Request) -> Vec<String> {
        Vec::new()
    }

    /// The gateway fetches the files from `globusrun` before that returns.
    fn submit(&self, request: &Request, script: &str) -> Submission {
        let (site, own) = (request.site, format!("{}.sh", request.order.first));
        let fetch = |name: &String| {
            let path = Path::new(script).with_file_name(name).display().to_string();
            format!(
                "\n  ($(GLOBUSRUN_GASS_URL) # \"{}\" {name})",
                utf8_percent_encode(&path, IN_A_URL)
            )
        };
        let files: String = luggage(site).iter().chain([&own]).map(fetch).collect();
        let options: String =
            self.all_directives(request).iter().map(|it| format!("({it})\n")).collect();
        let text = format!(
            "&(executable=/bin/bash)(arguments={own})(job_type=single)(stdout=/dev/null)(stderr=/dev/null)\n\
             (scratch_dir=$(HOME))(directory=$(SCRATCH_DIRECTORY))\n{options}(file_stage_in={files})\n"
        );
        let (path, gateway) =
            (format!("{script}.rsl"), site.gateway.as_deref().unwrap_or_default());
        let argv = argv(&["globusrun", "-b", "-s", "-r", gateway, "-f", &path]);
        Submission { argv, files: vec![(path, text)], ..Submission::default() }
    }

    fn job_ids(&self, _: &Site, reply: &Reply) -> Vec<String> {
        reply
            .stdout
            .lines()
            .filter(|line| line.starts_with("https://"))
            .map(str::to_owned)
            .collect()
    }

    /// Jobs have no names, and each takes a call.
    fn poll(&self, site: &Site, poll: &Poll, replies: &Replies) -> Asking<Vec<Listing>> {
        // A job whose manager cannot be reached is called DONE.
        knock(site, replies)?;
        let listing = |job: &String| {
            let state = match replies.stdout(&["globusrun", "-status", job])?.trim() {
                "ACTIVE" => JobState::Running,
                "STAGE_OUT" => JobState::Ending,
                "DONE" | "FAILED" => JobState::Ended,
                _ => JobState::Waiting(String::new()),
            };
            Ok(Listing {
                id: JobRef { job: job.clone(), element: None },
                name: String::new(),
                state,
            })
        };
        poll.jobs.iter().map(listing).collect()
    }

    fn cancel(&self, _: &Site, jobs: &[JobRef]) -> Vec<Argv> {
        jobs.iter().map(|id| argv(&["globusrun", "-k", &id.job])).collect()
    }

    fn read_grant(&self, _: bool) -> String {
        r#"grant "$HOSTNAME" 0"#.to_owned()
    }

    /// No output comes back from a job that was submitted in batch. One that was cancelled has not failed.
    fn launch(&self, _: Option<Shape>, _: &dyn Fn(&Launcher) -> String) -> String {
        format!(
            r#"{NODE} >pilot.log 2>&1 || {{ (($? == 143)) || cp pilot.log "$HOME"/coaster-pilot.log; exit 1; }}"#
        )
    }
}
