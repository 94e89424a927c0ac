//! The scheduler's own word, asked and parsed without any of the core's code.

use std::collections::BTreeSet;

use coaster_engine::text::{quote, quote_all};
use coaster_engine::units::Bytes;

use super::driver::Record;
use super::{Subject, Trial};

/// A job, or an array's element, that has not ended.
#[derive(Clone, Debug, Default)]
pub(crate) struct Job {
    pub(crate) id: String,
    pub(crate) name: String,
    /// The number of its pilot, if it is one.
    pub(crate) pilot: Option<u32>,
    /// On all its nodes together, once it runs.
    pub(crate) cores: Option<u32>,
    /// On each node, where the scheduler tells it here and not to the job.
    pub(crate) memory: Option<u64>,
    pub(crate) account: Option<String>,
    pub(crate) partition: String,
    /// Why it waits.
    pub(crate) reason: String,
    /// The scheduler's own words on what was asked and granted.
    pub(crate) record: String,
}

impl Job {
    /// It waits for the user's own jobs to end, and not for anyone else's.
    pub(crate) fn is_held_by_a_limit(&self) -> bool {
        let words = ["QOSMax", "AssocMax", "limit reached", "job limit"];
        let is_shared =
            ["Account", "group", "project", "overall"].iter().any(|it| self.reason.contains(it));
        self.cores.is_none() && !is_shared && words.iter().any(|word| self.reason.contains(word))
    }
}

impl Subject {
    /// The jobs whose names begin with `prefix`.
    pub(crate) fn jobs(&self, prefix: &str) -> Trial<Vec<Job>> {
        self.jobs_of(&[prefix.to_owned()])
    }

    pub(crate) fn jobs_of(&self, prefixes: &[String]) -> Trial<Vec<Job>> {
        let mut jobs = match self.site.scheduler.name() {
            "slurm" => {
                slurm(&self.ask(1, r#"squeue -h -r -u "$(id -un)" -o '%i|%j|%T|%C|%D|%N|%r|%P'"#)?)
            }
            "sge" => sge(&self.ask(1, "qstat -xml -g d")?),
            "condor" => condor(&self.ask(1, "condor_q -af:jt JobStatus CpusProvisioned MemoryProvisioned AcctGroup JobBatchName")?),
            "lsf" => lsf(&self.ask(1, LSF_JOBS)?),
            "cobalt" => cobalt(&self.ask(1, "qstat --header JobID:State:Nodes:Queue:Project:JobName")?, self.capacity.cores),
            "gram" => self.gram_jobs(prefixes)?,
            "custom" => custom(
                &self.ask(1, &format!("{} || true", self.template(&self.site.status, "")))?,
                prefixes,
            ),
            _ if self.site.is_batch() => pbs(&self.ask(1, "qstat -f -t")?),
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

    /// A gateway lists no jobs, so it is asked about each that a run has recorded.
    fn gram_jobs(&self, prefixes: &[String]) -> Trial<Vec<Job>> {
        let mut jobs = Vec::new();
        for (prefix, folder) in self.runs.borrow().iter().filter(|run| prefixes.contains(&run.0)) {
            for pilot in Record::of(folder)?.pilots {
                let Some(id) = pilot.job else { continue };
                let state = self.ask(1, &format!("globusrun -status {}", quote(&id)))?;
                let (state, name) = (state.trim(), format!("{prefix}{}", pilot.id));
                if !["DONE", "FAILED"].contains(&state) {
                    let cores = pilot.cores.or(self.capacity.cores).filter(|_| state == "ACTIVE");
                    jobs.push(job(&id, &name, None, cores, format!("job {id}: {state}")));
                }
            }
        }
        Ok(jobs)
    }

    /// With `here`, the job that the suite runs in. It stands for the one pilot.
    pub(super) fn surrounding_job(&self) -> Option<Job> {
        let script = r#"if [ "$SLURM_JOB_ID" ]; then squeue -h -j "$SLURM_JOB_ID" -o %C
            elif [ "$PBS_JOBID" ]; then qstat -f "$PBS_JOBID"; else echo "${NSLOTS:-$LSB_DJOB_NUMPROC}"; fi"#;
        let said = self.ask(1, script).ok()?;
        let cores = said.trim().parse().ok().or_else(|| pbs(&said).first()?.cores)?;
        Some(Job { pilot: Some(1), cores: Some(cores), ..Job::default() })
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
            "condor" => format!("condor_rm {}", quote(&job.id)),
            "lsf" => format!("bkill {}", quote(&job.id)),
            "gram" => format!("globusrun -k {}", quote(&job.id)),
            "custom" => self.template(&self.site.cancel, &job.id),
            _ => format!("qdel {}", quote(&job.id)),
        });
        let script: String = calls.map(|call| call + "; ").chain(["true".to_owned()]).collect();
        self.ask(jobs.len(), &script).map(drop)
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
        ..Job::default()
    }
}

fn slurm(listing: &str) -> Vec<Job> {
    let rows = listing.lines().filter_map(|row| {
        let [id, name, state, cpus, nodes, hosts, reason, queue] =
            row.split('|').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let cores = cpus.parse().ok().filter(|_| state == "RUNNING");
        let last = if state == "PENDING" { format!("({reason})") } else { hosts.to_owned() };
        let record = format!("job {id}: {state}, CPUs={cpus} Nodes={nodes} {last}");
        let element = id.split_once('_').map(|parts| parts.1);
        Some(Job {
            reason: reason.to_owned(),
            partition: queue.to_owned(),
            ..job(id, name, element, cores, record)
        })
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
        let reason = field("comment").filter(|_| hosts.is_none()).unwrap_or_default();
        let record = format!(
            "job {id}: {state}, {}, exec_host={} {reason}",
            asked.into_iter().flatten().collect::<Vec<_>>().join(" "),
            hosts.unwrap_or("none")
        );
        let nodes = hosts.into_iter().flat_map(|hosts| hosts.split('+'));
        let nodes = BTreeSet::from_iter(nodes.map(|host| host.split('/').next())).len() as u64;
        let memory = field("Resource_List.mem").and_then(|size| size.parse::<Bytes>().ok());
        let (element, cores) = (id.split(['[', ']']).nth(1), hosts.map(cores_in_exec_host));
        Some(Job {
            memory: memory.and_then(|Bytes(bytes)| bytes.checked_div(nodes)),
            account: field("Account_Name").map(String::from),
            reason: reason.to_owned(),
            ..job(id, field("Job_Name")?, element, cores, record.trim_end().to_owned())
        })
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

fn condor(listing: &str) -> Vec<Job> {
    let rows = listing.lines().filter_map(|row| {
        let [id, status, cores, memory, account, name] = row.split('\t').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let record = format!("job {id}: JobStatus={status} Cpus={cores} Memory={memory}");
        Some(Job {
            pilot: id.split_once('.')?.1.parse().ok().map(|process: u32| process + 1),
            memory: memory.parse().ok().map(|mebibytes: u64| mebibytes << 20),
            account: Some(account.to_owned()).filter(|it| it != "undefined"),
            ..job(id, name, None, cores.parse().ok().filter(|_| status == "2"), record)
        })
    });
    rows.collect()
}

const LSF_JOBS: &str = r#"said=$(LSB_NTRIES=1 bjobs -noheader -o "jobid jobindex stat nalloc_slot exec_host queue proj_name pend_reason job_name delimiter='|'" 2>&1) ||
    [[ $said = *'No unfinished job'* ]] && echo "$said""#;

fn lsf(listing: &str) -> Vec<Job> {
    let rows = listing.lines().filter_map(|row| {
        let [number, index, state, slots, hosts, queue, project, reason, name] =
            row.split('|').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let element = Some(index).filter(|&index| index != "0");
        let id = element.map_or(number.to_owned(), |index| format!("{number}[{index}]"));
        let record = format!("job {id}: {state}, slots={slots} {hosts} {reason}");
        let cores = slots.parse().ok().filter(|_| state == "RUN");
        Some(Job {
            reason: reason.to_owned(),
            partition: queue.to_owned(),
            account: Some(project.to_owned()),
            ..job(&id, name.split('[').next()?, element, cores, record)
        })
    });
    rows.collect()
}

/// A job has whole nodes, of so many `cores` by the site's word.
fn cobalt(listing: &str, cores: Option<u32>) -> Vec<Job> {
    let rows = listing.lines().filter_map(|row| {
        let [id, state, nodes, queue, project, name] =
            row.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let cores = nodes.parse().ok().map(|nodes: u32| nodes * cores.unwrap_or(1));
        let record = format!("job {id}: {state}, Nodes={nodes}");
        Some(Job {
            partition: queue.to_owned(),
            account: Some(project.to_owned()).filter(|it| it != "None"),
            ..job(id, name, None, cores.filter(|_| state == "running"), record)
        })
    });
    rows.collect()
}

fn custom(listing: &str, prefixes: &[String]) -> Vec<Job> {
    let rows = listing.lines().filter_map(|row| {
        let name = row.split_whitespace().find(|word| after_prefix(word, prefixes).is_some())?;
        Some(job(
            row.split_whitespace().next()?,
            name,
            None,
            None,
            row.split_whitespace().collect::<Vec<_>>().join(" "),
        ))
    });
    rows.collect()
}
