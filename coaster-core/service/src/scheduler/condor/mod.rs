//! HTCondor. A job is described in a file of its own, has one node and no time limit, need not see
//! our files, and may be evicted at any moment.

mod listing;
mod pool;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use coaster_engine::RefusalKind::{Limit, Outage, Permanent};
use coaster_engine::problem::Problem;
use coaster_engine::site::{Customs, Site, Staging};
use coaster_engine::{JobRef, Listing, Poll};
use coaster_protocol::variables::Names;

use super::common::{
    Argv, Asking, Dialect, Directives, JobVariables, NodeVariables, Queue, Replies, Reply, Request,
    Scheduler, Submission, argv, luggage, one_call,
};

pub(super) struct Condor;

const GRANTED_CORES: &str = r#"$(sed -n 's/^Cpus = //p' "$_CONDOR_MACHINE_AD")"#;

const DIALECT: Dialect = Dialect {
    name: "condor",
    // Without `-terse`, since a site may add a line of its own.
    program: "condor_submit",
    sign: Some("condor_submit"),
    is_on_desktops: true,
    index_variable: Some("$1 + 1"),
    signals_script_alone: true,
    variables: JobVariables {
        signs: &["_CONDOR_MACHINE_AD"],
        own: Names(
            "_CONDOR_MACHINE_AD _CONDOR_JOB_AD _CONDOR_JOB_IWD _CONDOR_JOB_PIDS _CONDOR_SLOT \
             _CONDOR_SCRATCH_DIR _CONDOR_CHIRP_CONFIG _CONDOR_ANCESTOR_* _CONDOR_AssignedGPUs",
        ),
        thread_counts: Names(
            "CUBACORES GOMAXPROCS JULIA_NUM_THREADS MKL_NUM_THREADS NUMEXPR_NUM_THREADS \
             OMP_NUM_THREADS OMP_THREAD_LIMIT OPENBLAS_NUM_THREADS PYTHON_CPU_COUNT \
             ROOT_MAX_THREADS TF_LOOP_PARALLEL_ITERATIONS TF_NUM_THREADS",
        ),
        ..JobVariables::NONE
    },
    node_variables: Some(NodeVariables {
        name: r#"$(sed -n 's/^Machine = .\(.*\).$/\1/p' "$_CONDOR_MACHINE_AD")"#,
        cores: GRANTED_CORES,
        mebibytes: r#"$(sed -n 's/^Memory = //p' "$_CONDOR_MACHINE_AD")"#,
    }),
    refusals: &[
        ("max_jobs_per_owner", Limit, "ask the site why you may have no jobs"),
        ("max_jobs_", Limit, ""),
        ("can't find address", Outage, ""),
        ("failed to connect", Outage, ""),
        ("parse error in expression", Permanent, "correct that line of `directives`"),
        ("failed to parse command file", Permanent, "correct `directives`"),
        ("is not allowed", Permanent, "correct `directives`"),
        ("invalid accounting_group", Permanent, "correct `account`"),
    ],
    ..Dialect::PLAIN
};

/// A pilot could not run without these as we write them.
const RESERVED: [&str; 4] = ["executable", "arguments", "initialdir", "should_transfer_files"];

const INPUTS: &str = "transfer_input_files";

/// The seconds beyond its time after which a job is removed that we have lost sight of.
const OVERTIME: u64 = 600;

fn key(directive: &str) -> String {
    let key = directive.split('=').next().unwrap_or_default().trim().to_lowercase();
    key.strip_prefix("my.").map_or(key.clone(), |attribute| format!("+{attribute}"))
}

impl Scheduler for Condor {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn problems(&self, site: &Site) -> Vec<Problem> {
        let lacks = |is_set: bool, key, remedy| {
            is_set.then(|| Problem::new(format!("HTCondor has no use for `{key}`")).remedy(remedy))
        };
        let keys = [
            lacks(
                site.queue.is_some(),
                "queue",
                "choose machines by \"requirements = …\" in `directives`",
            ),
            lacks(site.exclusive, "exclusive", "set `cores_per_node` to a whole node's"),
        ];
        let lines = site.directives.iter().filter_map(|line| {
            let (what, remedy) = match key(line) {
                key if !line.contains('=') || key.contains(' ') || line.ends_with('\\') => {
                    ("is no line of a submit description", "write it like \"request_disk = 10G\"")
                }
                key if RESERVED.contains(&&*key) => {
                    ("would keep a pilot from running", "remove it")
                }
                _ => return None,
            };
            Some(Problem::new(format!("the directive `{line}` {what}")).remedy(remedy))
        });
        keys.into_iter().flatten().chain(lines).collect()
    }

    fn customs(&self, site: &Site) -> Customs {
        let is_shared = site.findings.contains_key(pool::SHARES_FILES);
        Customs {
            takes_memory_requests: !Directives::of(site).touch("request_memory", key),
            shares_files: site.staging.map_or(is_shared, |staging| staging == Staging::Shared),
            has_one_node_jobs: true,
            restarts_jobs: true,
            short_grant_cure: "remove request_cpus from `directives` and `skip_directives`".into(),
            silent_end_cure: "see `condor_history`; if the nodes do not see the run directory, set staging = \"copy\"".into(),
            ..Customs::default()
        }
    }

    fn queues(&self, _: &Site, replies: &Replies) -> Asking<Vec<Queue>> {
        Ok(vec![pool::as_queue(replies)?])
    }

    fn settle(&self, site: &mut Site, queue: &mut Queue, replies: &Replies) -> Asking<()> {
        pool::settle(site, queue, replies)
    }

    fn directives(&self, request: &Request) -> Vec<String> {
        let &Request { site, order, cores, walltime } = request;
        // Unasked, a job gets 128 MiB and next to no disk.
        let memory = request.memory().map(|memory| memory.mebibytes());
        let memory = memory.unwrap_or(pool::mebibytes_a_core(site) * u64::from(cores));
        let seconds = walltime.as_secs();
        let mut lines = vec![
            format!("batch_name = {}", order.name),
            format!("request_cpus = {cores}"),
            format!("request_memory = {memory}"),
            format!("request_disk = {cores}G"),
            // The worker keeps the time itself. Some sites end a job early that names none.
            format!("+MaxRuntime = {seconds}"),
            format!(
                "periodic_remove = (JobStatus == 2 || JobStatus == 5) && time() - EnteredCurrentStatus > {}",
                seconds + OVERTIME
            ),
            // A job that is removed as it starts may miss the signal, and keep its slot this long.
            "job_max_vacate_time = 60".to_owned(),
            "transfer_output_files = \"\"".to_owned(),
        ];
        let gpus = site.gpus_per_node.filter(|&gpus| gpus > 0);
        lines.extend(gpus.map(|gpus| format!("request_gpus = {gpus}")));
        if let Some(account) = &site.account {
            let account = account.replace('$', "$(DOLLAR)");
            lines.push(format!("accounting_group = {account}"));
            lines.push(format!("+ProjectName = \"{account}\""));
        }
        if !site.customs.shares_files {
            lines.push(format!("pilot = {} + $(Process)", order.first));
            lines.push("output = $INT(pilot).log".to_owned());
        }
        lines
    }

    fn option_name(&self, directive: &str) -> String {
        key(directive)
    }

    fn header(&self, _: &Request) -> Vec<String> {
        Vec::new()
    }

    /// Its files are named from the folder that holds them, since their paths could read as macros
    /// or, with a `=`, as settings.
    fn submit(&self, request: &Request, script: &str) -> Submission {
        let Request { site, order, .. } = request;
        let (theirs, mut lines): (Vec<_>, Vec<_>) =
            self.all_directives(request).into_iter().partition(|line| key(line) == INPUTS);
        let theirs =
            theirs.iter().filter_map(|line| Some(line.split_once('=')?.1.trim().to_owned()));
        let ours = luggage(site).into_iter().filter(|_| !site.customs.shares_files);
        let inputs = Vec::from_iter(ours.chain(theirs)).join(", ");
        lines.extend((!inputs.is_empty()).then(|| format!("{INPUTS} = {inputs}")));
        let text = format!(
            "executable = {}.sh\narguments = $(Process)\nshould_transfer_files = YES\n{}\nqueue {}\n",
            order.first,
            lines.join("\n"),
            order.count
        );
        Submission {
            argv: argv(&[DIALECT.program, &format!("{}.sh.sub", order.first)]),
            files: vec![(format!("{script}.sub"), text)],
            ..Submission::default()
        }
    }

    fn job_ids(&self, _: &Site, reply: &Reply) -> Vec<String> {
        let clusters = reply.stdout.lines().filter_map(|line| {
            line.split_once(" submitted to cluster ")?.1.trim().strip_suffix('.')?.parse().ok()
        });
        clusters.map(|cluster: u64| cluster.to_string()).collect()
    }

    fn poll(&self, site: &Site, poll: &Poll, replies: &Replies) -> Asking<Vec<Listing>> {
        listing::poll(site, poll, replies)
    }

    fn cancel(&self, _: &Site, jobs: &[JobRef]) -> Vec<Argv> {
        let ids = jobs.iter().map(|it| it.element.map_or(it.job.clone(), |_| self.spell(it)));
        one_call(&["condor_rm"], ids)
    }

    fn spell(&self, JobRef { job, element }: &JobRef) -> String {
        format!("{job}.{}", element.map_or(0, |element| element - 1))
    }

    fn details(&self, job: &str) -> Option<Argv> {
        Some(argv(&["condor_q", job, "-af", "Cmd"]))
    }

    fn free_cores(&self, _: &Site, reason: &str, replies: &Replies) -> Asking<Option<u32>> {
        if reason.is_empty() { pool::free_cores(replies) } else { Ok(None) }
    }

    fn imposes(&self, name: &OsStr, _: &OsStr) -> bool {
        self.is_current_job() && DIALECT.variables.thread_counts.has(name.as_bytes())
    }

    fn read_grant(&self, _: bool) -> String {
        format!(r#"grant "$HOSTNAME" "{GRANTED_CORES}""#)
    }
}
