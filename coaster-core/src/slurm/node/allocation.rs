//! What a job has been given, and the variables that tell its script so.

use std::ffi::OsStr;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use bstr::ByteSlice;
use coaster_protocol::Size;
use coaster_protocol::files::as_path;
use coaster_protocol::shepherd::{Briefing, Launching};
use coaster_protocol::variables::{DEVICES, Names};
use serde::{Deserialize, Serialize};

use super::variables::{Environment, FOR_LAUNCHERS, describes_a_job};
use crate::slurm::job::{Body, CLUSTER, Shape, Spec};
use crate::slurm::syntax::export::Basis;
use crate::slurm::syntax::hosts;
use crate::slurm::syntax::time::now;
use crate::slurm::{folder, user};

/// What a job has even if it is to inherit nothing.
const ALWAYS: Names = Names("HOME USER LOGNAME SHELL TMPDIR HOSTNAME COASTER_*");

/// What Slurm takes for the length of a job that has no limit.
const YEAR: u64 = 365 * 86_400;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Node {
    pub(super) name: String,
    pub(super) cpus: u32,
    pub(super) tasks: u32,
    pub(super) gpus: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::slurm) struct Allocation {
    pub(super) id: u32,
    /// The array's id, and the index in it.
    pub(super) element: Option<(u32, u32)>,
    pub(super) spec: Spec,
    /// The script runs on the first.
    pub(super) nodes: Vec<Node>,
    /// The lists of the first node's devices.
    pub(super) devices: Environment,
    /// They are hidden from the job, and it takes them to reach its other nodes.
    pub(super) pilots: Environment,
    pub(super) launching: Launching,
    pub(super) access: PathBuf,
    pub(super) look_alikes: PathBuf,
}

fn nodes(briefing: &Briefing, shape: &Shape) -> Vec<Node> {
    let node = |(place, name, ranks, size): (u32, &String, u32, Size)| {
        let count = shape.node_count();
        let tasks = match shape.nodes {
            Some(_) => shape.task_count() / count + u32::from(place < shape.task_count() % count),
            None => ranks,
        };
        let (cpus, gpus) = match shape.is_exclusive {
            true => (size.cores, size.gpus.max(briefing.size.gpus)),
            false => (shape.cpus_for(tasks), shape.gpus.on_node(count, tasks).min(size.gpus)),
        };
        let tasks = if shape.tasks.is_some() { tasks } else { (cpus / shape.cpus_per_task).max(1) };
        Node { name: name.clone(), cpus, tasks, gpus }
    };
    match &briefing.world {
        Some(world) => (0..)
            .zip(&world.members)
            .map(|(place, it)| node((place, &it.node, it.ranks, it.size)))
            .collect(),
        None => vec![node((0, &briefing.node, 1, briefing.size))],
    }
}

impl Allocation {
    pub(super) fn new(briefing: &Briefing, spec: Spec) -> io::Result<Allocation> {
        let (bundle, id) = (&briefing.bundle, briefing.attempt.task.0);
        let index =
            spec.array().and_then(|it| it.indexes.get((id - bundle.first.0) as usize).copied());
        let access = as_path(&briefing.access).to_owned();
        // The worker outlives its jobs, and its program may have been replaced on disk.
        let program = PathBuf::from(format!("/proc/{}/exe", std::os::unix::process::parent_id()));
        let run = access.parent().unwrap_or(&access);
        let mut own = Environment::current();
        Ok(Allocation {
            id: spec.id_offset + id,
            element: index.map(|index| (spec.id_offset + bundle.last.0, index)),
            nodes: nodes(briefing, &spec.shape),
            spec,
            devices: own.take(|name| DEVICES.has(name.as_bytes())),
            pilots: own.take(describes_a_job),
            launching: briefing.launching.clone(),
            look_alikes: folder::make(as_path(&briefing.scratch), &program, run)?,
            access,
        })
    }

    /// For the script, which is about to start for this time after so many.
    pub(super) fn variables(&self, body: &Body, restarts: u32) -> io::Result<Environment> {
        let (Spec { shape, .. }, first) = (&self.spec, &self.nodes[0]);
        let mut all = Environment::current();
        all.take(describes_a_job);
        // The worker's, for want of Slurm's binding. With several tasks, no one number would do.
        if shape.task_count() > 1 || shape.is_exclusive {
            all.take(|name| name == "OMP_NUM_THREADS");
        }
        if body.basis != Basis::Submitter {
            all = all.take(|name| ALWAYS.has(name.as_bytes()) || name == "OMP_NUM_THREADS");
        }
        if body.basis == Basis::Login {
            all = of_login_shell(&all)?;
        }
        FOR_LAUNCHERS.into_iter().for_each(|(name, value)| all.set(name, value));
        all.add_list(&body.variables);
        let devices = self.devices.narrowed(&Vec::from_iter(0..first.gpus));
        all.add(devices.clone());
        all.put("PATH", folder::first_on(&self.look_alikes, all.get("PATH"))?);
        if all.get("TMPDIR").is_none() {
            all.set("TMPDIR", "/tmp");
        }
        let names = hosts::compress(&Vec::from_iter(self.nodes.iter().map(|node| &node.name)));
        let start = now() as u64;
        let length = self.spec.limit().unwrap_or(YEAR);
        all.set("ENVIRONMENT", "BATCH");
        all.set("SLURM_CLUSTER_NAME", CLUSTER);
        all.set("SLURM_JOB_ID SLURM_JOBID", self.id);
        all.set("SLURM_JOB_NAME", &self.spec.name);
        all.set("SLURM_JOB_PARTITION", &self.spec.partition);
        all.set("SLURM_JOB_UID", user::uid());
        all.set("SLURM_JOB_GID", user::gid());
        all.set("SLURM_JOB_USER", &self.spec.user);
        all.set("SLURM_JOB_START_TIME", start);
        all.set("SLURM_JOB_END_TIME", start + length);
        all.set("SLURM_JOB_NODELIST SLURM_NODELIST", &names);
        all.set("SLURM_JOB_NUM_NODES SLURM_NNODES", self.nodes.len());
        all.set("SLURM_JOB_CPUS_PER_NODE", hosts::counts(self.nodes.iter().map(|node| node.cpus)));
        all.set("SLURM_TASKS_PER_NODE", hosts::counts(self.nodes.iter().map(|node| node.tasks)));
        all.set("SLURM_CPUS_ON_NODE", first.cpus);
        all.set("HOSTNAME SLURMD_NODENAME SLURM_TOPOLOGY_ADDR", &first.name);
        all.set("SLURM_TOPOLOGY_ADDR_PATTERN", "node");
        all.set("SLURM_GTIDS SLURM_LOCALID SLURM_NODEID SLURM_PROCID", 0);
        all.set("SLURM_OOM_KILL_STEP SLURM_PRIO_PROCESS", 0);
        if restarts > 0 {
            all.set("SLURM_RESTART_COUNT", restarts);
        }
        if let Some((_, devices)) = devices.iter().next().filter(|_| first.gpus > 0) {
            all.set("SLURM_GPUS_ON_NODE", first.gpus);
            all.set("SLURM_JOB_GPUS", devices.display());
        }
        if let Some(((id, index), array)) = self.element.zip(self.spec.array()) {
            all.set("SLURM_ARRAY_JOB_ID", id);
            all.set("SLURM_ARRAY_TASK_ID", index);
            all.set("SLURM_ARRAY_TASK_COUNT", array.indexes.len());
            all.set("SLURM_ARRAY_TASK_MIN", array.indexes[0]);
            all.set("SLURM_ARRAY_TASK_MAX", array.indexes[array.indexes.len() - 1]);
            all.set("SLURM_ARRAY_TASK_STEP", array.step);
        }
        Ok(all)
    }
}

/// What the user's profile makes of these. Whatever it prints comes before the first NUL.
fn of_login_shell(start: &Environment) -> io::Result<Environment> {
    // A pipe would stay open with anything that the profile leaves running.
    let (mut shell, mut file) = (Command::new("timeout"), tempfile::tempfile()?);
    shell.args(["-k5", "60", "/bin/bash", "-l", "-c", r"printf '\0'; exec env -0"]);
    shell.env_clear().envs(start.iter()).stdin(Stdio::null()).stderr(Stdio::null());
    shell.stdout(file.try_clone()?).status()?;
    let (mut all, mut output) = (start.clone(), Vec::new());
    file.rewind().and_then(|()| file.read_to_end(&mut output))?;
    let (_, variables) = output.split_once_str("\0").ok_or_else(|| {
        io::Error::other("the login shell gave no variables within 60 s; submit with --export=ALL")
    })?;
    for (name, value) in variables.split_str("\0").filter_map(|it| it.split_once_str("=")) {
        all.put(OsStr::from_bytes(name), OsStr::from_bytes(value));
    }
    Ok(all)
}
