//! The scheduler's own word, asked and parsed without any of the core's code.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use coaster_engine::text::{brief, quote, quote_all};

use super::{Halt, Subject, Trial};

const MARK: &str = "conformance: output begins\n";

/// A job, or an array's element, that has not ended.
#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub(crate) id: String,
    pub(crate) name: String,
    /// The number of its pilot, if it is one.
    pub(crate) pilot: Option<u32>,
    /// On all its nodes together, once it runs.
    pub(crate) cores: Option<u32>,
    /// The scheduler's own words on what was asked and granted.
    pub(crate) record: String,
}

impl Subject {
    /// Runs a bash script on the login node, and returns its stdout.
    pub(crate) fn shell(&self, script: &str) -> Trial<String> {
        let mut command = Command::new("timeout");
        let mut start = format!("export LC_ALL=C; printf '{MARK}'");
        match &self.site.ssh {
            None => command.args(["120", "bash", "-s"]),
            Some(host) => {
                let workdir = self.site.workdir.as_deref().unwrap_or(".");
                start += &format!(
                    "; PATH=$PATH:$1; cd {}",
                    quote(workdir.strip_prefix("~/").unwrap_or(workdir))
                );
                command.arg("120").args(&self.site.ssh_command).args([
                    "-T",
                    host,
                    r#"exec /bin/sh -c 'exec bash -l -s -- "$PATH"'"#,
                ])
            }
        };
        let mut child = command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            let _ = writeln!(stdin, "{start}\n{{ {script}\n}} </dev/null");
        }
        let output = child.wait_with_output()?;
        match String::from_utf8_lossy(&output.stdout)
            .split_once(MARK)
            .filter(|_| output.status.success())
        {
            Some((_, stdout)) => Ok(stdout.to_owned()),
            None => Err(Halt::CouldNotRun(format!(
                "`{}` failed: {}",
                brief(script, 40),
                brief(&String::from_utf8_lossy(&output.stderr), 300)
            ))),
        }
    }

    /// The jobs whose names begin with `prefix`.
    pub(crate) fn jobs(&self, prefix: &str) -> Trial<Vec<Job>> {
        self.jobs_of(&[prefix.to_owned()])
    }

    pub(crate) fn jobs_of(&self, prefixes: &[String]) -> Trial<Vec<Job>> {
        let mut jobs = match self.site.scheduler.name() {
            "slurm" => slurm(&self.shell(r#"squeue -h -r -u "$(id -un)" -o '%i|%j|%T|%C|%D|%N'"#)?),
            "sge" => sge(&self.shell("qstat -xml -g d")?),
            "custom" => custom(
                &self.shell(&format!("{} || true", self.template(&self.site.status, "")))?,
                prefixes,
            ),
            _ if self.site.is_batch() => pbs(&self.shell("qstat -f -t")?),
            _ => Vec::new(),
        };
        jobs.retain_mut(|job| {
            let Some(rest) = after_prefix(&job.name, prefixes) else { return false };
            // A job is named after its first pilot.
            let first = rest.split('-').next().and_then(|number| number.parse::<u32>().ok());
            job.pilot = first.map(|first| (first + job.pilot.unwrap_or(1)).saturating_sub(1));
            true
        });
        Ok(jobs)
    }

    /// The jobs of all the suite's runs so far.
    pub(crate) fn our_jobs(&self) -> Trial<Vec<Job>> {
        self.jobs_of(&self.prefixes.borrow())
    }

    /// Cancels what those runs left, and names what may still be there.
    pub(crate) fn sweep(&self) -> Vec<String> {
        let left =
            self.our_jobs().and_then(|jobs| self.cancel(&jobs)).and_then(|()| self.our_jobs());
        match left {
            Ok(jobs) => jobs.into_iter().map(|job| job.id).collect(),
            Err(_) => self.prefixes.borrow().iter().map(|prefix| format!("{prefix}*")).collect(),
        }
    }

    pub(crate) fn cancel(&self, jobs: &[Job]) -> Trial<()> {
        let calls = jobs.iter().map(|job| match self.site.scheduler.name() {
            "slurm" => format!("scancel {}", quote(&job.id)),
            "custom" => self.template(&self.site.cancel, &job.id),
            _ => format!("qdel {}", quote(&job.id)),
        });
        self.shell(&calls.map(|call| call + "; ").chain(["true".to_owned()]).collect::<String>())
            .map(drop)
    }

    fn template(&self, template: &Option<String>, id: &str) -> String {
        let mut words = template.as_deref().and_then(shlex::split).unwrap_or_default();
        words.extend((!words.iter().any(|word| word.contains("{id"))).then(|| "{id}".to_owned()));
        let words = words
            .iter()
            .map(|word| word.replace("{ids}", id).replace("{id}", id))
            .filter(|word| !word.is_empty());
        quote_all(&words.collect::<Vec<_>>())
    }
}

fn after_prefix<'a>(name: &'a str, prefixes: &[String]) -> Option<&'a str> {
    prefixes.iter().find_map(|prefix| name.strip_prefix(prefix))
}

/// Until `jobs_of` has done, `pilot` holds the element's index.
fn job(id: &str, name: &str, element: Option<&str>, cores: Option<u32>, record: String) -> Job {
    Job {
        id: id.to_owned(),
        name: name.to_owned(),
        pilot: element.and_then(|index| index.parse().ok()),
        cores,
        record,
    }
}

fn slurm(listing: &str) -> Vec<Job> {
    let rows = listing.lines().filter_map(|row| {
        let [id, name, state, cpus, nodes, hosts] = row.split('|').collect::<Vec<_>>()[..] else {
            return None;
        };
        let cores = cpus.parse().ok().filter(|_| state == "RUNNING");
        Some(job(
            id,
            name,
            id.split_once('_').map(|parts| parts.1),
            cores,
            format!("job {id}: {state}, CPUs={cpus} Nodes={nodes} {hosts}"),
        ))
    });
    rows.collect()
}

fn sge(listing: &str) -> Vec<Job> {
    let rows = listing.split("<job_list").skip(1).filter_map(|row| {
        let field = |name: &str| Some(row.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
        let id = [field("JB_job_number"), field("tasks")]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(".");
        let (state, slots) = (field("state")?, field("slots")?);
        let record =
            format!("job {id}: {state}, slots={slots} {}", field("queue_name").unwrap_or_default());
        Some(job(
            &id,
            field("JB_name")?,
            field("tasks"),
            slots.parse().ok().filter(|_| state == "r"),
            record,
        ))
    });
    rows.collect()
}

fn pbs(listing: &str) -> Vec<Job> {
    let unwrapped = listing.replace("\n\t", "");
    let rows = unwrapped.split("Job Id: ").skip(1).filter_map(|block| {
        let id = block.lines().next().filter(|id| !id.contains("[]"))?.trim();
        let field = |name: &str| {
            block.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(" = "))
        };
        let state = field("job_state").filter(|state| !["C", "F", "X"].contains(state))?;
        let asked = ["select", "nodes", "size", "mppwidth"].map(|name| {
            field(&format!("Resource_List.{name}")).map(|value| format!("{name}={value}"))
        });
        let hosts = field("exec_host").filter(|_| state == "R");
        let record = format!(
            "job {id}: {state}, {}, exec_host={}",
            asked.into_iter().flatten().collect::<Vec<_>>().join(" "),
            brief(hosts.unwrap_or("none"), 80)
        );
        Some(job(
            id,
            field("Job_Name")?,
            id.split(['[', ']']).nth(1),
            hosts.map(cores_in_exec_host),
            record,
        ))
    });
    rows.collect()
}

/// `a/0*8+b/0*8` on PBS Pro, and `a/0-3,6+b/0` on Torque.
fn cores_in_exec_host(hosts: &str) -> u32 {
    let parts = hosts
        .split('+')
        .filter_map(|host| host.split_once('/'))
        .flat_map(|(_, cpus)| cpus.split(','));
    let size = |part: &str| match (part.split_once('*'), part.split_once('-')) {
        (Some((_, count)), _) => count.parse().ok(),
        (_, Some((first, last))) => {
            (last.parse::<u32>().ok()? + 1).checked_sub(first.parse().ok()?)
        }
        _ => Some(1),
    };
    parts.filter_map(size).sum()
}

fn custom(listing: &str, prefixes: &[String]) -> Vec<Job> {
    let rows = listing.lines().filter_map(|row| {
        let name = row.split_whitespace().find(|word| after_prefix(word, prefixes).is_some())?;
        Some(job(
            row.split_whitespace().next()?,
            name,
            None,
            None,
            brief(&row.split_whitespace().collect::<Vec<_>>().join(" "), 80),
        ))
    });
    rows.collect()
}
