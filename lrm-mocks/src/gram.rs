//! `globusrun` 12.2, and a GRAM5 gateway before Slurm.

use std::collections::BTreeMap;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use serde::Deserialize;

use crate::cluster::{Cluster, HEAD, Submission};
use crate::dialect::{Answer, Call, Dialect, Outage, Process, Reply, Role, set, unsupported};
use crate::model::{JobId, Obstacle, Refusal, Request, Shape, State};
use crate::profile::{Profile, Span};

pub(crate) struct Gram;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Extra {
    /// Beside `jobmanager` and `jobmanager-slurm`.
    services: Vec<String>,
    /// From the cluster's start.
    proxy_lifetime: Option<Span>,
}

const ATTRIBUTES: &str = "executable arguments jobtype stdout stderr scratchdir directory count \
    hostcount maxwalltime queue project maxmemory filestagein";

const NO_SERVER: (i32, &str) = (12, "the connection to the server failed (check host and port)");

/// The job manager takes no job from a proxy that has less left.
const SHORTEST_PROXY: Duration = Duration::from_mins(10);

fn refuse((code, why): (i32, &str)) -> Reply {
    Reply::fail(code, format!("GRAM Job submission failed because {why} (error code {code})"))
}

fn failed_test((_, why): (i32, &str)) -> Reply {
    Reply { code: 1, ..Reply::out(format!("\nGRAM Authentication test failure: {why}\n")) }
}

fn contact(number: u64) -> String {
    format!("https://{HEAD}:36333/{number}/1/")
}

fn job_at(contact: &str) -> JobId {
    let path = contact.strip_prefix(&format!("https://{HEAD}:36333/"));
    let number = path.and_then(|path| path.split('/').next()?.parse().ok());
    JobId { number: number.unwrap_or(0), index: None }
}

impl Dialect for Gram {
    fn commands(&self) -> &'static [(&'static str, Role)] {
        &[("globusrun", Role::Submit)]
    }

    fn validate(&self, profile: &Profile) -> Result<(), String> {
        profile.extra::<Extra>().map(drop)
    }

    fn probe_name(&self, call: &Call) -> Option<&'static str> {
        let names = ["globusrun -a", "globusrun -status", "globusrun -k", "globusrun -version"];
        names
            .into_iter()
            .find(|name| name.split(' ').nth(1) == call.args.first().map(String::as_str))
    }

    fn call(&self, cluster: &mut Cluster, call: &Call) -> Answer {
        let extra: Extra = cluster.profile.extra().unwrap_or_default();
        let left = extra
            .proxy_lifetime
            .map_or(Duration::MAX, |it| it.0.saturating_sub(cluster.model.now()));
        let reach = |gateway: &str| {
            let (host, service) = gateway.split_once('/').unwrap_or((gateway, "jobmanager"));
            let mut services = ["jobmanager", "jobmanager-slurm"]
                .into_iter()
                .chain(extra.services.iter().map(String::as_str));
            match () {
                () if host.trim_end_matches(":2119") != HEAD => Err(NO_SERVER),
                () if services.any(|known| known == service) => Ok(()),
                () => Err((93, "the gatekeeper failed to find the requested service")),
            }
        };
        match Vec::from_iter(call.args.iter().map(String::as_str))[..] {
            ["-version"] => Err(Reply::fail(0, "globusrun: 12.2")),
            _ if left.is_zero() => Err(Reply::fail(
                254,
                "gram_init failure:\nGSS Major Status: General failure\nGSS Minor Status Error Chain:\n\
                 globus_credential: Error with credential: The proxy credential: /tmp/x509up\n      \
                 expired 0 minutes ago.\n",
            )),
            ["-a", "-r", gateway] => {
                reach(gateway).map_err(failed_test)?;
                Ok(Reply::out("\nGRAM Authentication test successful\n"))
            }
            ["-b", "-s", "-r", gateway, "-f", path] => {
                let text = call.script(Some(path), |_| {
                    Reply::fail(255, format!("\nERROR: cannot open {path}"))
                })?;
                let relations = relations(text)
                    .ok_or_else(|| Reply::fail(255, format!("\nERROR: cannot parse RSL {text}")))?;
                reach(gateway).map_err(refuse)?;
                if left < SHORTEST_PROXY {
                    return Err(refuse((131, "the user proxy expired (job is still running)")));
                }
                submit(cluster, call, relations)
            }
            ["-status", contact] => {
                Ok(Reply::out(match cluster.model.job(job_at(contact)).map(|job| job.state) {
                    Some(State::Pending | State::Booting) => "PENDING\n",
                    Some(State::Running) => "ACTIVE\n",
                    _ => "DONE\n",
                }))
            }
            ["-k", contact] => {
                let job = cluster.model.job(job_at(contact)).filter(|job| !job.is_done());
                cluster
                    .model
                    .cancel(job.ok_or_else(|| Reply::fail(156, "Error canceling job"))?.id);
                Ok(Reply::default())
            }
            _ => Err(unsupported(call, &call.args.join(" "))),
        }
    }

    fn unreachable(&self, _: &Cluster, call: &Call, _: Outage) -> Reply {
        match call.args.first().map(String::as_str) {
            Some("-a") => failed_test(NO_SERVER),
            Some("-status") => Reply::out("DONE\n"),
            Some("-k") => Reply::fail(79, "Error canceling job"),
            _ => refuse(NO_SERVER),
        }
    }

    fn script(&self, cluster: &mut Cluster, id: JobId) -> Process {
        let submission = cluster.submission(id.number);
        let Some(share) = cluster.model.job(id).map(|job| &job.shares[0]) else {
            return Process::default();
        };
        let node = cluster.node_name(share.node).to_owned();
        let mut env = cluster.login_env("/usr/local/bin:/usr/bin:/bin");
        set(&mut env, "SLURMD_NODENAME", &node);
        set(&mut env, "SLURM_CPUS_ON_NODE", share.cores.len());
        let words = |name| submission.attr(name).and_then(shlex::split).unwrap_or_default();
        let is_in_scratch = submission.attr("directory") == Some("$(SCRATCH_DIRECTORY)");
        let cwd = if is_in_scratch { cluster.spool(id) } else { cluster.host.home.clone() };
        let files =
            submission.attr("filestagein").unwrap_or_default().split("$(GLOBUSRUN_GASS_URL) # \"");
        let fetch = files.skip(1).filter_map(|pair| {
            let (url, rest) = pair.split_once('"')?;
            let from = percent_decode_str(url).decode_utf8_lossy().into_owned();
            Some((from.into(), cwd.join(rest.split(')').next()?.trim()), 0o644))
        });
        let argv = [words("executable"), words("arguments")].concat();
        Process {
            node,
            argv,
            env,
            dirs: vec![cwd.clone()],
            fetch: fetch.collect(),
            cwd,
            ..Process::default()
        }
    }
}

/// The values in `&(NAME=VALUE)...`, by names that have neither case nor underscores.
fn relations(text: &str) -> Option<BTreeMap<String, String>> {
    let text = text.trim().strip_prefix('&')?;
    let (mut found, mut depth, mut start, mut is_quoted) = (BTreeMap::new(), 0_u32, 0, false);
    for (at, letter) in text.char_indices() {
        match letter {
            '"' => is_quoted = !is_quoted,
            '(' if !is_quoted => {
                (start, depth) = (if depth == 0 { at + 1 } else { start }, depth + 1)
            }
            ')' if !is_quoted => {
                depth = depth.checked_sub(1)?;
                if depth == 0 {
                    let (name, value) = text[start..at].split_once('=')?;
                    found.insert(
                        name.trim().to_lowercase().replace('_', ""),
                        value.trim().to_owned(),
                    );
                }
            }
            _ => {}
        }
    }
    (depth == 0).then_some(found)
}

/// As with Debian's job manager for Slurm, `max_wall_time` has no effect.
fn submit(cluster: &mut Cluster, call: &Call, attrs: BTreeMap<String, String>) -> Answer {
    if let Some(name) =
        attrs.keys().find(|name| !ATTRIBUTES.split_whitespace().any(|it| it == *name))
    {
        return Err(refuse((
            1,
            &format!("the RSL attribute \"{name}\" is not supported by the LRM adapter"),
        )));
    }
    let get = |name: &str| attrs.get(name).map(|value| value.trim_matches('"'));
    if get("hostcount").is_some_and(|count| count != "1") {
        return Err(unsupported(call, "a job on several hosts"));
    }
    let queue = get("queue").unwrap_or(cluster.default_queue()).to_owned();
    let cores = get("count").and_then(|count| count.parse().ok()).unwrap_or(1);
    let request = Request::new(&queue, Shape::nodes(1, cores));
    let fail = |why: &str| Reply {
        stdout: contact(0) + "\n",
        ..Reply::fail(
            17,
            format!(
                "GRAM Job failed because the job failed when the job manager attempted to run it (error code 17)\n\
             Details: sbatch: error: {why}"
            ),
        )
    };
    if cluster.model.obstacle(&request) == Some(Obstacle::NodeCores) {
        return Err(fail("CPU count per node can not be satisfied"));
    }
    let submitted = cluster.submit(call, Submission { attrs, ..Submission::default() }, request);
    let number = submitted.map_err(|why| match why {
        Refusal::UnknownQueue => fail(&format!("invalid partition specified: {queue}")),
        Refusal::Site(words) => fail(&words),
        Refusal::QueueJobLimit(_) | Refusal::UserJobLimit(_) => fail(
            "QOSMaxSubmitJobPerUserLimit\\nsbatch: error: Batch job submission failed: Job violates accounting/QOS policy",
        ),
        _ => fail("Batch job submission failed: Job violates accounting/QOS policy"),
    })?;
    Ok(Reply::out(contact(number) + "\n"))
}
