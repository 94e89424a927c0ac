//! Which variables belong to a job, to a launcher's step or to a login session.

/// Names between spaces. One that ends in `*` is a prefix.
#[derive(Clone, Copy)]
pub struct Names(pub &'static str);

impl Names {
    pub fn has(self, name: &[u8]) -> bool {
        self.0.split_whitespace().any(|entry| match entry.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix.as_bytes()),
            None => name == entry.as_bytes(),
        })
    }

    /// The bash command that removes them.
    pub fn unset(self) -> String {
        let words = self.0.split_whitespace().map(|entry| match entry.strip_suffix('*') {
            Some(prefix) => format!(" ${{!{prefix}*}}"),
            None => format!(" {entry}"),
        });
        format!("unset{}", words.collect::<String>())
    }
}

/// By these an MPI library joins the other processes that a launcher started.
pub const MPI_WORLD: Names = Names(
    "PMI_* PMIX_* OMPI_COMM_WORLD_* OMPI_UNIVERSE_SIZE OMPI_MCA_ess* OMPI_MCA_orte_* HYDI_* \
     MPI_LOCALNRANKS MPI_LOCALRANKID PALS_* ALPS_APP_* SLURM_PMI* SLURM_STEP* SLURM_SRUN_COMM_*",
);

/// The rest of what describes the step that started a worker, or would shape a task's own steps.
const STEP: Names = Names(
    "SLURM_CPU_BIND* SLURM_MEM_BIND* SLURM_DISTRIBUTION SLURM_LAUNCH_NODE_IPADDR SLURM_MPI_TYPE \
     SLURM_OVERLAP SLURM_KILL_BAD_EXIT SLURM_WAIT SLURM_NO_KILL SLURM_UMASK SLURM_TASK_PID \
     SLURM_NTASKS_PER_* SLURM_TRES_PER_TASK SLURM_GPUS_PER_* SRUN_DEBUG QRSH_*",
);

pub const LAUNCHERS: [Names; 2] = [MPI_WORLD, STEP];

pub const ARRAY: Names =
    Names("SLURM_ARRAY_* PBS_ARRAY_INDEX PBS_ARRAY_ID PBS_ARRAYID SGE_TASK_* LSB_JOBINDEX*");

/// These lead to sockets and files of the host where the user is logged in.
pub const SESSION: Names = Names(
    "DISPLAY WAYLAND_DISPLAY XAUTHORITY SSH_AUTH_SOCK SSH_AGENT_PID SSH_CLIENT \
     SSH_CONNECTION SSH_TTY XDG_RUNTIME_DIR XDG_SESSION_* DBUS_SESSION_BUS_ADDRESS TMUX TMUX_PANE \
     STY WINDOWID GPG_TTY GPG_AGENT_INFO",
);

/// Lists of a node's devices, with commas between them.
pub const DEVICES: Names = Names(
    "CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL \
     ZE_AFFINITY_MASK",
);

/// Set wherever a pilot may inherit the core's environment, so that its script can tell if it did.
pub const INHERITED: &str = "COASTER_INHERITED";

/// The names that were set before `setup` ran, so that the worker can tell what it removed.
pub const BEFORE_SETUP: &str = "COASTER_BEFORE_SETUP";

/// What one of a job's variables says of a task.
#[derive(Clone, Copy)]
pub enum Share {
    Fixed(&'static str),
    /// On this node.
    Cores,
    /// The next five are its cores too, unless it is an MPI task.
    RankCores,
    CoresByNode,
    /// A slot is room for a rank.
    Slots,
    SlotsOnNode,
    SlotsByNode,
    Ranks,
    Nodes,
    NodeCount,
    SubmitDirectory,
    /// A file that names the node once for each slot.
    NodeFile,
    /// A file with a line for each node: its name, its slots, the queue and a binding.
    HostFile,
    /// These keep a task's own `srun` from waiting for all of the job's memory or GPUs.
    StepMemory,
    StepGpus,
}

/// For each scheduler, the variable that shows one of its jobs, and those that describe a share.
pub const SHARES: [(&str, &[(&str, Share)]); 5] = [
    (
        "SLURM_JOB_ID",
        &[
            ("SLURM_SUBMIT_DIR", Share::SubmitDirectory),
            ("SLURM_NNODES", Share::NodeCount),
            ("SLURM_JOB_NUM_NODES", Share::NodeCount),
            ("SLURM_NODELIST", Share::Nodes),
            ("SLURM_JOB_NODELIST", Share::Nodes),
            ("SLURM_NTASKS", Share::Ranks),
            ("SLURM_NPROCS", Share::Ranks),
            ("SLURM_NODEID", Share::Fixed("0")),
            ("SLURM_PROCID", Share::Fixed("0")),
            ("SLURM_LOCALID", Share::Fixed("0")),
            ("SLURM_GTIDS", Share::Fixed("0")),
            ("SLURM_CPUS_PER_TASK", Share::RankCores),
            ("SRUN_CPUS_PER_TASK", Share::RankCores),
            ("SLURM_CPUS_ON_NODE", Share::Cores),
            ("SLURM_JOB_CPUS_PER_NODE", Share::CoresByNode),
            // `mpirun` takes this for the ranks that it may start.
            ("SLURM_TASKS_PER_NODE", Share::SlotsByNode),
            ("SLURM_MEM_PER_NODE", Share::StepMemory),
            ("SLURM_GRES", Share::StepGpus),
        ],
    ),
    (
        "PBS_JOBID",
        &[
            ("PBS_O_WORKDIR", Share::SubmitDirectory),
            ("PBS_NODEFILE", Share::NodeFile),
            ("PBS_NODENUM", Share::Fixed("0")),
            ("NCPUS", Share::Cores),
        ],
    ),
    (
        "PBS_NP",
        &[
            ("PBS_NP", Share::Slots),
            ("PBS_NUM_PPN", Share::SlotsOnNode),
            ("PBS_NUM_NODES", Share::NodeCount),
            ("PBS_VNODENUM", Share::Fixed("0")),
        ],
    ),
    (
        "SGE_TASK_ID",
        &[
            ("SGE_O_WORKDIR", Share::SubmitDirectory),
            ("SGE_CWD_PATH", Share::SubmitDirectory),
            ("PE_HOSTFILE", Share::HostFile),
            ("NSLOTS", Share::Slots),
            ("NHOSTS", Share::NodeCount),
            ("NQUEUES", Share::NodeCount),
        ],
    ),
    (
        "LSB_JOBID",
        &[
            ("LS_SUBCWD", Share::SubmitDirectory),
            ("LSB_DJOB_HOSTFILE", Share::NodeFile),
            ("LSB_DJOB_NUMPROC", Share::Slots),
            ("LSB_MAX_NUM_PROCESSORS", Share::Slots),
        ],
    ),
];

/// The name of each folder that holds the look-alikes of Slurm's commands.
pub const LOOK_ALIKES: &str = "coaster-slurm-bin";

/// Set in a job of `coaster slurm`: its folder on the node.
pub const LOOK_ALIKE_JOB: &str = "COASTER_SLURM_JOB";
