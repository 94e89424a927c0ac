//! Any other scheduler, through the site's own command templates. They are split into words
//! first and filled in afterwards, so no value ever meets a shell.

use coaster_engine::problem::{Problem, unknown};
use coaster_engine::site::{Customs, Site};
use coaster_engine::units::Span;
use coaster_engine::{JobRef, JobState, Listing, Poll};
use regex_lite::Regex;

use super::common::{
    Argv, Asking, Dialect, Pending, Queue, Replies, Reply, Request, Scheduler, Submission,
};

pub(super) struct Custom;

const DIALECT: Dialect = Dialect {
    name: "custom",
    keys: &[("submit", &[]), ("status", &[]), ("cancel", &[])],
    lists_nodes: false,
    ..Dialect::PLAIN
};

const READ_NODE_FILE: &str = r#"while read -r host _; do grant "$host" 0; done \
    <"${COASTER_NODEFILE:-${COBALT_NODEFILE:-${LSB_DJOB_HOSTFILE:-${OAR_NODEFILE:-$PBS_NODEFILE}}}}""#;

/// A line that is one word beginning with a digit.
const DEFAULT_JOB_ID: &str = r"(?m)^\s*(\d\S*)\s*$";

const SUBMIT_PLACEHOLDERS: [&str; 10] = [
    "script",
    "name",
    "nodes",
    "cores",
    "total_cores",
    "walltime",
    "minutes",
    "seconds",
    "queue",
    "account",
];

impl Scheduler for Custom {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn problems(&self, site: &Site) -> Vec<Problem> {
        let templates: [(_, _, &[&str]); 3] = [
            ("submit", &site.submit, &SUBMIT_PLACEHOLDERS),
            ("status", &site.status, &["ids"]),
            ("cancel", &site.cancel, &["ids", "id"]),
        ];
        let mut problems = Vec::new();
        for (key, template, known) in templates {
            let template = template.as_deref().unwrap_or_default();
            if shlex::split(template).is_none_or(|words| words.is_empty()) {
                let what = format!("scheduler = \"custom\" needs a command in `{key}`");
                problems.push(Problem::new(what).remedy("give one, with its quotes closed"));
            }
            let names =
                template.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
            let names =
                names.filter(|name| name.chars().all(|c| c.is_ascii_alphabetic() || c == '_'));
            let mistyped = names.filter(|name| !name.is_empty() && !known.contains(name));
            problems.extend(mistyped.map(|name| {
                unknown("placeholder", name, known.iter().copied()).at(format_args!("`{key}`"))
            }));
        }
        if let Some(Err(error)) = site.job_id.as_deref().map(Regex::new) {
            problems.push(
                Problem::new(error)
                    .at("`job_id`")
                    .remedy("write a regular expression, with the id in its first group"),
            );
        }
        if let Some(line) = site.directives.iter().find(|line| !line.starts_with('#')) {
            problems.push(
                Problem::new(format!("the directive `{line}` lacks its marker"))
                    .remedy("write the whole line, such as \"#BSUB -x\""),
            );
        }
        problems
    }

    fn customs(&self, _: &Site) -> Customs {
        Customs { takes_memory_requests: false, shares_nodes: false, ..Customs::default() }
    }

    fn program(&self, site: &Site) -> String {
        words(site.submit.as_deref()).into_iter().next().unwrap_or_default()
    }

    fn directives(&self, _: &Request) -> Vec<String> {
        Vec::new()
    }

    fn submit(&self, request: &Request, script: &str) -> Submission {
        let &Request { site, order, cores, walltime } = request;
        let values: [String; SUBMIT_PLACEHOLDERS.len()] = [
            script.to_owned(),
            order.name.clone(),
            order.nodes.to_string(),
            cores.to_string(),
            (u64::from(order.nodes) * u64::from(cores)).to_string(),
            Span(walltime).clock(),
            request.minutes().to_string(),
            walltime.as_secs().to_string(),
            site.queue.clone().unwrap_or_default(),
            site.account.clone().unwrap_or_default(),
        ];
        let mut template = words(site.submit.as_deref());
        if !template.iter().any(|word| word.contains("{script}")) {
            template.push("{script}".to_owned());
        }
        // The script comes last, so that braces in its path stay as they are.
        let fill = |word| {
            SUBMIT_PLACEHOLDERS
                .iter()
                .zip(&values)
                .rev()
                .fold(word, |word: String, (name, value)| {
                    word.replace(&format!("{{{name}}}"), value)
                })
        };
        let argv = template.into_iter().map(fill).collect();
        // The user's command may be relative.
        Submission { argv, runs_in_users_directory: true, ..Submission::default() }
    }

    fn job_ids(&self, site: &Site, reply: &Reply) -> Vec<String> {
        let Ok(pattern) = Regex::new(site.job_id.as_deref().unwrap_or(DEFAULT_JOB_ID)) else {
            return Vec::new();
        };
        let matches = pattern.captures_iter(&reply.stdout);
        matches
            .filter_map(|found| Some(found.get(1).or(found.get(0))?.as_str().to_owned()))
            .collect()
    }

    /// A job is alive while its id is a word of the listing.
    fn poll(&self, site: &Site, poll: &Poll, replies: &Replies) -> Asking<Vec<Listing>> {
        let command = with_ids(words(site.status.as_deref()), &poll.jobs);
        let reply = replies.to(&command.iter().map(String::as_str).collect::<Vec<_>>())?;
        // Some, like grep, fail in silence when there is nothing to list.
        if reply.code.is_none() || (!reply.succeeded() && !reply.stderr.trim().is_empty()) {
            return Err(Pending::Failed(reply.words()));
        }
        if reply.stdout.trim_start().to_lowercase().starts_with("usage") {
            return Err(reply.unreadable());
        }
        let rows = reply.stdout.lines().filter_map(|line| {
            let words: Vec<&str> =
                line.split([' ', '\t', '|', ',']).filter(|word| !word.is_empty()).collect();
            let name =
                words.iter().find(|word| !poll.prefix.is_empty() && word.starts_with(&poll.prefix));
            let known = words.iter().find(|&word| poll.jobs.iter().any(|job| job == word));
            let job = (*known.or(name.and(words.first()))?).to_owned();
            let name = name.copied().unwrap_or_default().to_owned();
            Some(Listing {
                id: JobRef { job, element: None },
                name,
                state: JobState::Waiting(String::new()),
            })
        });
        Ok(rows.collect())
    }

    fn cancel(&self, site: &Site, jobs: &[JobRef]) -> Vec<Argv> {
        let ids: Vec<String> = jobs.iter().map(|id| id.job.clone()).collect();
        let mut template = words(site.cancel.as_deref());
        if template.iter().any(|word| word.contains("{id}")) {
            return ids
                .iter()
                .map(|id| template.iter().map(|word| word.replace("{id}", id)).collect())
                .collect();
        }
        if !template.iter().any(|word| word == "{ids}") {
            template.push("{ids}".to_owned());
        }
        vec![with_ids(template, &ids)]
    }

    fn queues(&self, _: &Site, _: &Replies) -> Asking<Vec<Queue>> {
        Ok(Vec::new())
    }

    fn read_grant(&self, _: bool) -> String {
        READ_NODE_FILE.to_owned()
    }

    fn starts_on_first_node(&self, _: bool) -> bool {
        false
    }
}

fn words(template: Option<&str>) -> Argv {
    template.and_then(shlex::split).unwrap_or_default()
}

fn with_ids(template: Argv, ids: &[String]) -> Argv {
    template
        .into_iter()
        .flat_map(|word| if word == "{ids}" { ids.to_vec() } else { vec![word] })
        .collect()
}
