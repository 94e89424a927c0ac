//! IBM's LSF 10.1, by its manual.

mod queues;

use coaster_engine::RefusalKind::{Closed, Limit, Outage, Permanent};
use coaster_engine::site::{Customs, Site};
use coaster_engine::{JobRef, JobState, Listing, Poll};
use coaster_protocol::variables::Names;

use super::common::launchers::{Launcher, SSH, Shape, Start};
use super::common::{
    Argv, Asking, BAD_OPTION, Dialect, Directives, Inherited, JobVariables, Pending, Queue,
    Replies, Reply, Request, Scheduler, Submission, argv, one_call,
};

pub(super) struct Lsf;

const DIALECT: Dialect = Dialect {
    name: "lsf",
    program: "bsub",
    sign: Some("bsub"),
    is_on_desktops: true,
    marker: "#BSUB",
    index_variable: Some("LSB_JOBINDEX"),
    variables: JobVariables {
        signs: &["LSB_JOBID"],
        // Many another LSB_ variable is a setting of the user's.
        own: Names(
            "LSB_JOBID LSB_BATCH_JID LSB_JOBINDEX* LSB_JOBNAME LSB_JOBFILENAME LSB_QUEUE LSB_HOSTS \
             LSB_MCPU_HOSTS LSB_DJOB_* LSB_MAX_NUM_PROCESSORS LSB_EFFECTIVE_RSRCREQ LS_SUBCWD LS_JOBPID",
        ),
        ..JobVariables::NONE
    },
    launchers: &[BLAUNCH],
    refusals: &[
        ("threshold reached", Limit, ""),
        ("reached its job limit", Limit, ""),
        ("not responding", Outage, ""),
        ("is down", Outage, ""),
        ("cannot connect", Outage, ""),
        ("communication time", Outage, ""),
        ("queue has been closed", Closed, "set `queue` to one that is open"),
        ("no such queue", Permanent, "set `queue` to one that `bqueues` lists"),
        ("cannot use the queue", Permanent, "set `queue` to one that `bqueues -u $USER` lists"),
        ("runlimit", Permanent, "lower `pilot_time`"),
        ("memlimit", Permanent, "lower `memory_per_node`"),
        ("resource reservation", Permanent, "lower `memory_per_node`"),
        ("too many", Permanent, "lower `cores_per_node` or `max_nodes`"),
        ("too few", Permanent, "raise `cores_per_node`, `node_granularity` or `max_nodes`"),
        ("exclusive", Permanent, "remove `exclusive`, or choose another `queue`"),
        ("project", Permanent, "set `account` to a project of yours"),
        ("bad resource", Permanent, "correct -R in `directives`"),
        ("illegal option", Permanent, BAD_OPTION),
    ],
    ..Dialect::PLAIN
};

const BLAUNCH: Launcher = Launcher {
    name: "blaunch",
    owner: Some("LSF"),
    start: Start::OnHost(|| r#"blaunch -n -no-shell "$host" "$@""#.to_owned()),
};

/// Otherwise a command waits for ever at a limit on jobs, or for a daemon that is down.
fn once<'a>(command: &[&'a str]) -> Vec<&'a str> {
    [&["env", "LSB_NTRIES=1"], command].concat()
}

/// The free text comes last.
const FIELDS: &str = "jobid jobindex stat pend_reason job_name delimiter='|'";

/// Words of a reason for waiting that may never pass, and what to do then.
const CURES: [(&str, &str); 3] = [
    ("resource requirements not satisfied", "correct -R in `directives`"),
    ("reserv", "lower `memory_per_node` or `gpus_per_node`"),
    ("spanning requirement", "lower `cores_per_node` or `max_nodes`"),
];

/// An option's letters, or the section that a `-R` begins with, since a job may have several.
/// Reservations add up, so only one of memory replaces ours.
fn key(directive: &str) -> String {
    let option = directive.trim().trim_start_matches(DIALECT.marker).trim().trim_start_matches('-');
    let name = option.strip_prefix("R ").unwrap_or(option).trim_start_matches([' ', '"', '\'']);
    let reserves_memory = name.contains("rusage[")
        && name.split(['[', ':', ',', ' ']).any(|part| part.starts_with("mem="));
    match name.split([' ', '[']).next().unwrap_or_default() {
        _ if reserves_memory => "rusage",
        "rusage" if name.contains('[') => name,
        first => first,
    }
    .to_owned()
}

impl Scheduler for Lsf {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn customs(&self, site: &Site) -> Customs {
        let takes_memory_requests = !Directives::of(site).touch("M", key);
        Customs { takes_memory_requests, ..Customs::default() }
    }

    fn take_defaults(&self, site: &mut Site, inherited: &Inherited) -> Vec<String> {
        let mut variables = inherited.variables.iter();
        let default = variables.find(|(name, _)| name == "LSB_DEFAULTQUEUE");
        let default = default.and_then(|(_, value)| value.to_str()?.split_whitespace().next());
        site.queue =
            Directives::of(site).queue().or(site.queue.take()).or(default.map(String::from));
        Vec::new()
    }

    fn queues(&self, site: &Site, replies: &Replies) -> Asking<Vec<Queue>> {
        queues::list(site, replies)
    }

    fn settle(&self, site: &mut Site, _: &mut Queue, replies: &Replies) -> Asking<()> {
        queues::settle(site, replies)
    }

    fn directives(&self, request: &Request) -> Vec<String> {
        let &Request { site, order, cores, .. } = request;
        let elements = if order.count > 1 { format!("[1-{}]", order.count) } else { String::new() };
        let mut lines = vec![
            format!("-J \"{}{elements}\"", order.name),
            format!("-n {}", u64::from(order.nodes) * u64::from(cores)),
            format!("-W {}", request.minutes()),
            // Otherwise the output is mailed.
            "-o /dev/null".to_owned(),
            // After a node's failure, LSF would run the same pilot again.
            "-rn".to_owned(),
        ];
        let sometimes = [
            (!Directives::of(site).mention("span[")).then(|| format!("-R \"span[ptile={cores}]\"")),
            site.queue.as_ref().map(|queue| format!("-q {queue}")),
            site.account.as_ref().map(|account| format!("-P {account}")),
            site.gpus_per_node
                .filter(|&it| it > 0)
                .map(|it| format!("-gpu \"num={it}:j_exclusive=yes\"")),
            site.exclusive.then(|| "-x".to_owned()),
        ];
        lines.extend(sometimes.into_iter().flatten());
        // With a unit, since that of a bare number is each site's own.
        if let Some(memory) = request.memory().map(|memory| memory.mebibytes()) {
            let slots =
                if site.findings.contains_key(queues::RESERVES_PER_SLOT) { cores } else { 1 };
            lines.push(format!("-M {memory}MB"));
            lines.push(format!("-R \"rusage[mem={}MB]\"", memory.div_ceil(slots.into())));
        }
        lines
    }

    fn option_name(&self, directive: &str) -> String {
        key(directive)
    }

    /// It reads directives only from stdin.
    fn submit(&self, _: &Request, script: &str) -> Submission {
        let argv = argv(&once(&[DIALECT.program]));
        Submission { argv, stdin: Some(script.to_owned()), ..Submission::default() }
    }

    fn job_ids(&self, _: &Site, reply: &Reply) -> Vec<String> {
        let ids = reply.stdout.lines().filter_map(|line| {
            line.split_once("Job <")?.1.split_once("> is submitted")?.0.parse::<u64>().ok()
        });
        ids.map(|id| id.to_string()).collect()
    }

    fn poll(&self, _: &Site, _: &Poll, replies: &Replies) -> Asking<Vec<Listing>> {
        let reply = replies.to(&once(&["bjobs", "-noheader", "-o", FIELDS]))?;
        let rows = Vec::from_iter(reply.stdout.lines().filter_map(listing));
        // The exit code for an empty list differs between versions.
        let is_empty = reply.code.is_some() && reply.words().contains("No unfinished job found");
        match (rows.is_empty(), reply.succeeded()) {
            (true, _) if is_empty => Ok(rows),
            (false, true) => Ok(rows),
            (true, true) => Err(reply.unreadable()),
            (_, false) => Err(Pending::Failed(reply.words())),
        }
    }

    fn cancel(&self, _: &Site, jobs: &[JobRef]) -> Vec<Argv> {
        one_call(&once(&["bkill"]), jobs.iter().map(|job| self.spell(job)))
    }

    fn spell(&self, JobRef { job, element }: &JobRef) -> String {
        element.map_or(job.clone(), |element| format!("{job}[{element}]"))
    }

    /// `time_left` is written like `1:59 L`.
    fn read_end(&self) -> String {
        r#"job=$LSB_JOBID; ((LSB_JOBINDEX)) && job+="[$LSB_JOBINDEX]"
read -r value _ < <(timeout 20 bjobs -noheader -o time_left "$job" 2>/dev/null)
[[ $value = *:* ]] && left "$value:0" "$now""#
            .to_owned()
    }

    fn read_grant(&self, _: bool) -> String {
        r#"if [ "$LSB_MCPU_HOSTS" ]; then while read -r host slots; do grant "$host" "$slots"; done < <(printf '%s %s\n' $LSB_MCPU_HOSTS)
else while read -r host _; do grant "$host" 1; done <"$LSB_DJOB_HOSTFILE"; fi"#
            .to_owned()
    }

    fn launch(&self, _: Option<Shape>, by: &dyn Fn(&Launcher) -> String) -> String {
        format!("if type blaunch >/dev/null 2>&1; then\n{}\nelse\n{}\nfi", by(&BLAUNCH), by(&SSH))
    }
}

fn listing(row: &str) -> Option<Listing> {
    let [job, index, status, reason, name] = row.splitn(5, '|').collect::<Vec<_>>()[..] else {
        return None;
    };
    // `bkill 0` would end all the user's jobs.
    let job = job.trim().parse::<std::num::NonZeroU64>().ok()?.to_string();
    let element = index.parse().ok().filter(|&index| index > 0);
    let state =
        match status {
            "RUN" | "USUSP" | "SSUSP" | "UNKWN" => JobState::Running,
            "ZOMBI" => JobState::Ending,
            "DONE" | "EXIT" => JobState::Ended,
            _ => {
                let reason = reason.trim_matches(['-', ';', ' ']);
                let cure = CURES.iter().find(|(words, _)| reason.contains(words));
                JobState::Waiting(cure.map_or(reason.to_owned(), |(_, cure)| {
                    format!("{reason}; if that lasts, {cure}")
                }))
            }
        };
    let name = name.split('[').next().unwrap_or_default().to_owned();
    Some(Listing { id: JobRef { job, element }, name, state })
}
