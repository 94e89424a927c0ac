//! `srun`, within a job.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use coaster_engine::problem::At;
use coaster_protocol::variables::Names;
use coaster_service::place;

use crate::slurm::failure::{Failure, Result};
use crate::slurm::folder::log_ignored;
use crate::slurm::node::seating::Wish;
use crate::slurm::node::step::Step;
use crate::slurm::node::variables::Environment;
use crate::slurm::node::{Input, Streams, desk};
use crate::slurm::syntax::export::{self, Basis};
use crate::slurm::syntax::hosts;
use crate::slurm::syntax::options::{Options, Syntax};
use crate::slurm::syntax::values::{Gpus, node_range};

const SYNTAX: Syntax = Syntax {
    tool: "srun",
    honoured: "chdir/D= cpus-per-task/c= error/e= exact exclude/x= exclusive? export= \
        external-launcher gpus/G= gpus-per-node= gpus-per-task= gres= input/i= jobid= kill-on-bad-exit/K? label/l mpi= \
        nodelist/w= nodes/N= ntasks/n= ntasks-per-node|tasks-per-node= open-mode= output/o= \
        overcommit/O overlap relative/r= time/t= unbuffered/u",
    ignored: "accel-bind= account/A= acctg-freq= clusters|cluster/M= comment= constraint/C= \
        contiguous core-spec/S= cores-per-socket= cpu-bind|cpu_bind= cpu-freq= cpus-per-gpu= \
        disable-status/X distribution/m= extra-node-info/B= gpu-bind= gpu-freq= \
        gres-flags= hint= job-name/J= mail-type= mail-user= mem= mem-bind|mem_bind= mem-per-cpu= \
        mem-per-gpu= mincpus= msg-timeout= network= nice? no-kill/k? ntasks-per-core= \
        ntasks-per-socket= oom-kill-step? oversubscribe/s partition/p= preserve-env/E profile= \
        propagate? qos/q= quiet/Q quit-on-interrupt reservation= resv-ports? slurmd-debug= \
        sockets-per-node= threads/T= threads-per-core= verbose/v wait/W= wckey= whole",
    refused: "bcast? begin/b= container= container-id= dependency/d= epilog= gpus-per-socket= \
        het-group= immediate/I? multi-prog nodefile/F= ntasks-per-gpu= prolog= pty? signal= \
        task-epilog= task-prolog= test-only tres-per-task=",
};

const VARIABLES: &str = "ntasks ntasks-per-node cpus-per-task cpus-per-task:SRUN_CPUS_PER_TASK \
    overlap overcommit open-mode mpi:SLURM_MPI_TYPE kill-on-bad-exit:SLURM_KILL_BAD_EXIT \
    label:SLURM_LABELIO unbuffered:SLURM_UNBUFFEREDIO";

/// What MPI launchers start, once on each node. Older ones do not say `--external-launcher`.
const DAEMONS: [&str; 5] = ["orted", "prted", "hydra_pmi_proxy", "hydra_bstrap_proxy", "pmi_proxy"];

/// What a step has even if it is to inherit nothing. It needs `PATH` to find the look-alikes.
const ALWAYS: Names = Names("SLURM* COASTER_* PATH TMPDIR");

pub(super) async fn main(words: Vec<OsString>) -> Result<()> {
    let given = SYNTAX.parse(words)?;
    let Some(job_folder) = desk::job_folder() else {
        let remedy = Failure::error("use `sbatch --wait --wrap COMMAND`");
        return Err(Failure::unsupported("srun outside a job").then(remedy));
    };
    let inherited = SYNTAX.of_variables("SLURM_", VARIABLES)?;
    // Where the job says how many tasks a node has, a step on fewer nodes has fewer tasks.
    let is_by_node = inherited.has("ntasks-per-node") && !given.has("ntasks");
    let options = match is_by_node && !given.has("ntasks-per-node") {
        true => inherited.under(given, &[&["ntasks", "nodes", "nodelist", "exclude", "relative"]]),
        false => inherited.under(given, &[&["ntasks", "ntasks-per-node"]]),
    };
    let own_job = std::env::var("SLURM_JOB_ID").ok();
    if options.get("jobid").is_some_and(|job| own_job.is_some_and(|own| own != job)) {
        return Err(Failure::unsupported("--jobid of another job"));
    } else if options.words.is_empty() {
        return Err(Failure::bare("srun: fatal: No command given to execute."));
    } else if options.words.iter().any(|word| word == ":") {
        return Err(Failure::unsupported("a heterogeneous step"));
    }
    log_ignored("srun", &options.ignored);
    let is_daemon = |word: &OsString| {
        DAEMONS.iter().any(|it| Path::new(word).file_name() == Some(OsStr::new(it)))
    };
    let is_launcher =
        options.has("external-launcher") || options.words.iter().take(8).any(is_daemon);
    let directory = place::absolute(options.get("chdir").unwrap_or(".").as_ref())?;
    let (input, input_file) = match options.get("input") {
        None | Some("all") => (Input::All, None),
        Some("none") => (Input::None, None),
        Some(text) if let Ok(rank) = text.parse() => (Input::One(rank), None),
        Some(name) if name.contains('%') => {
            return Err(Failure::unsupported("a pattern in --input"));
        }
        Some(name) => (Input::All, Some(std::fs::File::open(directory.join(name)).at(name)?)),
    };
    let step = Step {
        wish: wish(&options, is_launcher)?,
        command: options.words.clone(),
        variables: variables(&options)?,
        input,
        input_file,
        streams: Streams {
            output: options.text("output"),
            error: options.text("error"),
            appends: options.get("open-mode").is_some_and(|mode| mode.starts_with(['a', 'A'])),
            is_labelled: options.has("label"),
            is_unbuffered: options.has("unbuffered"),
        },
        is_mpi: if is_launcher {
            Some(false)
        } else {
            options.get("mpi").map(|kind| kind != "none")
        },
        is_exact: ["exact", "exclusive", "cpus-per-task"].iter().any(|name| options.has(name)),
        ends_on_failure: options.get("kill-on-bad-exit").is_some_and(|value| value != "0"),
        limit: options.minutes("time")?.map(|minutes| Duration::from_mins(minutes.into())),
        directory,
    };
    std::fs::metadata(&step.directory).at(step.directory.display())?;
    Err(Failure::silent(step.run(&job_folder).await?))
}

fn wish(options: &Options, is_launcher: bool) -> Result<Wish> {
    let mut gpus = Gpus::of(options)?;
    if gpus.on_node(1, 1) == 0 && !options.has("gres") && !is_launcher {
        let per_task = std::env::var("SLURM_TRES_BIND").ok();
        gpus.per_task = per_task
            .and_then(|it| it.strip_prefix("gres/gpu:per_task:")?.parse().ok())
            .unwrap_or(0);
    }
    Ok(Wish {
        tasks: options.count("ntasks")?,
        nodes: node_range(options)?,
        tasks_per_node: options.count("ntasks-per-node")?,
        cpus_per_task: options.count("cpus-per-task")?.unwrap_or(1),
        gpus,
        hosts: options.parsed("nodelist", hosts::expand)?.unwrap_or_default(),
        excluded: options.parsed("exclude", hosts::expand)?.unwrap_or_default(),
        skipped: options.parsed("relative", |text| text.parse().ok())?.unwrap_or(0),
        // One within a step would wait for that step for ever.
        overlaps: options.has("overlap")
            || is_launcher
            || std::env::var_os("SLURM_STEP_ID").is_some(),
        overcommits: options.has("overcommit") || is_launcher,
    })
}

fn variables(options: &Options) -> Result<Environment> {
    let (mut all, (basis, named)) = (Environment::current(), export::parse(options.get("export")));
    if basis != Basis::Submitter {
        all = all.take(|name| ALWAYS.has(name.as_bytes()));
    }
    all.add_list(&named);
    if let Some(cpus) = options.count("cpus-per-task")? {
        all.set("SLURM_CPUS_PER_TASK", cpus);
    }
    Ok(all)
}
