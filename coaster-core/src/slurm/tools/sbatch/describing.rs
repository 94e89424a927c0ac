//! From the options and the script to all that is stored of a job.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use coaster_engine::task::Requirements;
use coaster_engine::text::{brief, quote_all};
use coaster_protocol::access::host_name;
use coaster_protocol::variables::{DEVICES, LOOK_ALIKE_JOB, Names};
use coaster_protocol::{Command, Context};
use coaster_service::intake::{Holds, NewBundle, NewTask, Origin};
use coaster_service::place;
use coaster_service::scheduler::{current_job, without_look_alikes};

use super::{refused, sizing};
use crate::slurm::failure::{Failure, Result};
use crate::slurm::job::{Body, CLUSTER, Memory, Shape, Spec, TERMS, USER_HOLD};
use crate::slurm::limits::Limits;
use crate::slurm::node::variables::{AGAINST_LONE_RANKS, Environment, describes_a_job};
use crate::slurm::syntax::array::{Array, MOST_ELEMENTS};
use crate::slurm::syntax::dependency::Dependency;
use crate::slurm::syntax::export::{self, Basis};
use crate::slurm::syntax::options::Options;
use crate::slurm::syntax::time;
use crate::slurm::syntax::values::Warning;
use crate::slurm::user;

/// If this variable is set, a job's `--time` is its estimate too.
pub(crate) const TRUST_TIME: &str = "COASTER_TRUST_TIME";

/// Options that a job finds in variables as they were given.
const ECHOED: [(&str, &str); 9] = [
    ("account", "SLURM_JOB_ACCOUNT"),
    ("qos", "SLURM_JOB_QOS"),
    ("dependency", "SLURM_JOB_DEPENDENCY"),
    ("cpus-per-task", "SLURM_CPUS_PER_TASK"),
    ("cpus-per-gpu", "SLURM_CPUS_PER_GPU"),
    ("ntasks-per-node", "SLURM_NTASKS_PER_NODE"),
    ("ntasks-per-gpu", "SLURM_NTASKS_PER_GPU"),
    ("gpus", "SLURM_GPUS"),
    ("gpus-per-node", "SLURM_GPUS_PER_NODE"),
];

/// Of a job that submits another, which has its own.
const OF_A_PARENT: Names = Names("SLURM_* SLURMD_* PMI_* PMIX_*");

pub(super) struct Submission {
    spec: Spec,
    body: Body,
    pub(super) dependency: Dependency,
    context: Context,
    /// For `coaster results`.
    shown: String,
    is_held: bool,
    /// In minutes.
    estimate: Option<u32>,
}

impl Submission {
    pub(super) fn new(options: &Options, script: Vec<u8>) -> Result<Submission> {
        let dependency = Dependency::parse(options.get("dependency").unwrap_or_default());
        let dependency = dependency.ok_or_else(|| refused("Job dependency problem"))?;
        let array = options.get("array").map(str::to_owned);
        if array.as_ref().is_some_and(|text| Array::parse(text).is_none()) {
            let form = format!(
                "write --array as 1-100, 0-90:10%4 or 1,5,7, of up to {MOST_ELEMENTS} elements"
            );
            return Err(Failure::error(form).then(refused("Invalid job array specification")));
        }
        let (here, path) = (place::directory()?, options.words.first().map(Path::new));
        let absolute =
            |path: &Path| Ok::<_, Failure>(place::absolute(path)?.to_string_lossy().into_owned());
        let name = match path.and_then(Path::file_name) {
            Some(name) => name.to_string_lossy().into_owned(),
            None => if options.has("wrap") { "wrap" } else { "sbatch" }.to_owned(),
        };
        let either = |yes: &'static str, no: &'static str| {
            move |text: &str| match text.to_lowercase() {
                text if !text.is_empty() && yes.starts_with(&text) => Some(true),
                text => (!text.is_empty() && no.starts_with(&text)).then_some(false),
            }
        };
        let file = |name| {
            options
                .text(name)
                .map(|it| if it.eq_ignore_ascii_case("none") { "/dev/null".to_owned() } else { it })
        };
        let spec = Spec {
            token: format!("{:032x}", fastrand::u128(..)),
            name: options.text("job-name").unwrap_or(name),
            user: user::name(),
            submitted: time::now(),
            directory: absolute(options.get("chdir").map_or(&here, Path::new))?,
            command: path.map(absolute).transpose()?,
            partition: options.text("partition").unwrap_or(CLUSTER.to_owned()),
            account: options.text("account"),
            qos: options.text("qos"),
            comment: options.text("comment"),
            dependency: options.text("dependency").filter(|_| !dependency.terms.is_empty()),
            outlives_dependency: options.parsed("kill-on-invalid-dep", either("yes", "no"))?
                == Some(false),
            begin: options
                .parsed("begin", |text| time::moment(text, &jiff::ZonedDateTime::now(), true))?,
            minutes: options.minutes("time")?,
            warning: options.parsed("signal", Warning::parse)?,
            may_requeue: !options.has("no-requeue"),
            nice: options
                .parsed("nice", |text| if text.is_empty() { Some(100) } else { text.parse().ok() })?
                .unwrap_or(0),
            input: file("input"),
            output: file("output").unwrap_or(
                if array.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" }.to_owned(),
            ),
            error: file("error"),
            appends: options.parsed("open-mode", either("append", "truncate"))?.unwrap_or(false),
            array,
            ..Spec::default()
        };
        if spec.name.len() > 1024 || spec.comment.as_ref().is_some_and(|it| it.len() > 1024) {
            return Err(refused("Pathname of a file, directory or other parameter too long"));
        }
        let (basis, named) = export::parse(options.get("export"));
        let (inherited, mut own) = variables(basis);
        own.add_list(&named);
        own.put("SLURM_SUBMIT_DIR", &here);
        own.set("SLURM_SUBMIT_HOST", host_name());
        for (option, name) in ECHOED {
            options.text(option).into_iter().for_each(|value| own.set(name, value));
        }
        if let Some(list) = options.get("export").filter(|list| !list.eq_ignore_ascii_case("all")) {
            own.set("SLURM_EXPORT_ENV", list);
        }
        if options.has("open-mode") {
            own.set("SLURM_OPEN_MODE", if spec.appends { "a" } else { "t" });
        }
        let arguments = options.words.iter().skip(1).map(|word| word.as_bytes().into()).collect();
        let chdir = options.text("chdir");
        // The node need not have the submitter's directory then.
        let start = if chdir.as_ref().is_some_and(|it| it.starts_with('/')) {
            Path::new("/")
        } else {
            &here
        };
        let words = Vec::from_iter(options.words.iter().map(|word| word.to_string_lossy()));
        let shown = match options.raw("wrap") {
            Some(line) => line.to_string_lossy().into_owned(),
            None if words.is_empty() => "sbatch".to_owned(),
            None => quote_all(&words),
        };
        let trusted = spec.minutes.filter(|_| std::env::var_os(TRUST_TIME).is_some());
        Ok(Submission {
            estimate: options.minutes("time-min")?.or(trusted),
            spec,
            body: Body {
                arguments,
                chdir,
                basis,
                variables: own.to_list(),
                limits: Limits::current(),
                script,
            },
            dependency,
            context: Context {
                directory: start.as_os_str().as_bytes().into(),
                env: inherited.to_list(),
                umask: Some(crate::context::umask()),
            },
            shown: brief(&shown, 200),
            is_held: options.has("hold"),
        })
    }

    pub(super) fn requirements(&self, shape: &Shape) -> Requirements {
        let span = |minutes: u32| Duration::from_mins(minutes.into());
        Requirements {
            time: self.estimate.map(span),
            timeout: self.spec.minutes.map(span),
            priority: Some(self.spec.nice.saturating_neg()).filter(|&priority| priority != 0),
            runs_once: !self.spec.may_requeue,
            ..sizing::requirements(shape)
        }
    }

    /// Also returns its token.
    pub(super) fn finish(
        mut self,
        shape: Shape,
        id_offset: u32,
    ) -> Result<(Origin, NewBundle, String)> {
        let mut each = NewTask::new(Command::Shell(self.shown.as_str().into()), 0)?;
        each.name = Some(self.spec.name.clone());
        each.requirements = self.requirements(&shape);
        let names_cpus = self.body.variables.iter().any(|(name, _)| name == "SLURM_CPUS_PER_TASK");
        self.body.variables.extend(of_shape(&shape, names_cpus).to_list());
        self.spec.shape = shape;
        self.spec.id_offset = id_offset;
        let (spec, array) = (&self.spec, self.spec.array());
        let has_terms = spec.dependency.is_some()
            || spec.begin.is_some()
            || array.as_ref().is_some_and(|it| it.most.is_some());
        let terms = if has_terms { TERMS } else { Holds::default() };
        let bundle = NewBundle {
            each,
            count: array.map_or(1, |array| array.indexes.len() as u32),
            holds: Holds(terms.0 | if self.is_held { USER_HOLD.0 } else { 0 }),
            holds_again: terms,
            label: serde_json::to_string(spec)?,
            body: self.body.to_bytes()?,
        };
        let origin = Origin { context: self.context, ..Origin::default() };
        Ok((origin, bundle, self.spec.token))
    }
}

/// Those that a task would inherit anyway, and those that its shepherd would take for its pilot's.
fn variables(basis: Basis) -> (Environment, Environment) {
    let mut all = Environment::current();
    if basis != Basis::Submitter {
        all = all.take(|name| Names("HOME USER LOGNAME SHELL SLURM_*").has(name.as_bytes()));
    }
    if current_job().is_some() || all.get(LOOK_ALIKE_JOB).is_some() {
        let is_default = all.get("OMP_NUM_THREADS") == all.get("COASTER_CORES");
        let is_ours = |name: &[u8]| name.starts_with(b"COASTER_") && name != TRUST_TIME.as_bytes();
        all.take(|name| {
            let name = name.as_bytes();
            (OF_A_PARENT.has(name) && name != b"SLURM_MPI_TYPE")
                || DEVICES.has(name)
                || is_ours(name)
        });
        all.take(|name| name == "OMP_NUM_THREADS" && is_default);
        for (ours, value) in AGAINST_LONE_RANKS {
            if all.get(ours) == Some(value.as_ref()) {
                all.take(|name| name == ours);
            }
        }
    }
    if let Some(path) = all.get("PATH").map(without_look_alikes) {
        all.put("PATH", path);
    }
    let own = all.take(|name: &OsStr| describes_a_job(name) || name == "OMP_NUM_THREADS");
    (all, own)
}

fn of_shape(shape: &Shape, names_cpus: bool) -> Environment {
    let mut all = Environment::default();
    if let Some(tasks) = shape.tasks {
        all.set("SLURM_NTASKS", tasks);
        all.set("SLURM_NPROCS", tasks);
    }
    match shape.memory {
        Some(Memory::Node(0)) | None => {}
        Some(Memory::Node(amount)) => all.set("SLURM_MEM_PER_NODE", amount),
        Some(Memory::Cpu(amount)) => all.set("SLURM_MEM_PER_CPU", amount),
        Some(Memory::Gpu(amount)) => all.set("SLURM_MEM_PER_GPU", amount),
    }
    let mut per_task = Vec::from_iter(names_cpus.then(|| format!("cpu={}", shape.cpus_per_task)));
    if let gpus @ 1.. = shape.gpus.per_task {
        per_task.push(format!("gres/gpu={gpus}"));
        all.set("SLURM_TRES_BIND", format_args!("gres/gpu:per_task:{gpus}"));
    }
    if !per_task.is_empty() {
        all.set("SLURM_TRES_PER_TASK", per_task.join(","));
    }
    all
}
