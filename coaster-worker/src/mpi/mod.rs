//! An MPI task's files on its first node: the list of its ranks' nodes, and `COASTER_MPIRUN`.
//!
//! The launcher is chosen by a script when the task calls it, since only then are its program and
//! its modules known.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use coaster_protocol::access::at;
use coaster_protocol::shepherd::Launching;
use coaster_protocol::transfer::close_for_exec;
use coaster_protocol::{AttemptId, Job, SiteEnv, WorkerId, World};
use rustix::fs::Access;

/// Each process that `COASTER_MPIRUN` starts, on any node, has its world's [`mark`] in this.
pub const MARK_VARIABLE: &str = "COASTER_WORLD";

const FOLDER_PREFIX: &str = "world-";

/// Tells one attempt's ranks from all others.
pub(crate) fn mark(first: WorkerId, attempt: AttemptId) -> String {
    format!("{:x}.{}.{}", first.0, attempt.task, attempt.number)
}

pub(crate) fn launching(
    first: WorkerId,
    attempt: AttemptId,
    site: &SiteEnv,
    is_reached_by_ssh: bool,
) -> Launching {
    Launching {
        mark: mark(first, attempt),
        reach: reach(site.job, is_reached_by_ssh).to_owned(),
        array_task: std::env::var("SGE_TASK_ID").unwrap_or_default(),
        queue: std::env::var("QUEUE").unwrap_or_default(),
        mpi: site.mpi.as_deref().unwrap_or_default().trim().to_owned(),
    }
}

/// Those of the worlds whose files are still in a worker's scratch folder.
pub(crate) fn marks_in(scratch: &Path) -> Vec<String> {
    let names = fs::read_dir(scratch).into_iter().flatten().flatten().map(|it| it.file_name());
    names.filter_map(|name| Some(name.to_str()?.strip_prefix(FOLDER_PREFIX)?.to_owned())).collect()
}

/// Removed when this is dropped.
pub struct WorldFiles {
    folder: PathBuf,
    /// A name for the folder that a shell leaves whole without quotes.
    plain_name: String,
    _open: File,
}

impl WorldFiles {
    /// A shepherd writes them too, for some of its task's ranks.
    pub fn write(scratch: &Path, world: &World, launching: &Launching) -> io::Result<WorldFiles> {
        let Launching { mark, reach, array_task, queue, mpi } = launching;
        let first = world.members.first().ok_or_else(|| io::Error::other("it has no ranks"))?;
        let files = WorldFiles::create(scratch.join(format!("{FOLDER_PREFIX}{mark}")))?;
        let members = || world.members.iter();
        let hosts: Vec<String> = members().map(|member| quote(&member.node)).collect();
        let counts: Vec<String> = members().map(|member| member.ranks.to_string()).collect();
        let facts = format!(
            "#!/bin/bash\ncoaster_world() {{\n    hosts=({}) counts=({}) cores={} gpus={}\n    \
             folder={} mark={mark} reach={reach} array_task={}\n    site_mpi={}\n}}\n",
            hosts.join(" "),
            counts.join(" "),
            world.cores_per_rank,
            first.size.gpus,
            files.plain_name,
            quote(array_task),
            quote(mpi),
        );
        let nodes = members().map(|it| format!("{}\n", it.node).repeat(it.ranks as usize));
        let slots =
            members().map(|it| format!("{0} {1} {queue}@{0} UNDEFINED\n", it.node, it.ranks));
        files.add("nodes", 0o600, &nodes.collect::<String>())?;
        files.add("hosts", 0o600, &slots.collect::<String>())?;
        files.add("mpirun", 0o700, &(facts.clone() + include_str!("mpirun.sh")))?;
        files.add("reach", 0o700, &(facts + include_str!("reach.sh")))?;
        Ok(files)
    }

    fn create(folder: PathBuf) -> io::Result<WorldFiles> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        let open = made.and_then(|()| File::open(&folder)).map_err(|error| at(&folder, &error))?;
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-".contains(byte);
        let plain_name = match folder.as_os_str().as_bytes().iter().all(is_plain) {
            true => folder.display().to_string(),
            false => format!("/proc/{}/fd/{}", std::process::id(), open.as_raw_fd()),
        };
        Ok(WorldFiles { folder, plain_name, _open: open })
    }

    fn add(&self, name: &str, mode: u32, text: &str) -> io::Result<()> {
        let path = self.folder.join(name);
        let file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(&path);
        let written = file.and_then(|mut file| file.write_all(text.as_bytes()).map(|()| file));
        written.map(|file| close_for_exec(file, &path)).map_err(|error| at(&path, &error))
    }

    /// A line for each rank.
    pub(crate) fn node_file(&self) -> String {
        format!("{}/nodes", self.plain_name)
    }

    /// A line for each node, as Grid Engine writes them.
    pub(crate) fn host_file(&self) -> String {
        format!("{}/hosts", self.plain_name)
    }

    /// Starts the ranks, with the arguments that follow it.
    pub fn mpirun_script(&self) -> String {
        format!("{}/mpirun", self.plain_name)
    }

    /// Takes a node's name, and runs a line of shell there.
    pub fn reach_script(&self) -> String {
        format!("{}/reach", self.plain_name)
    }

    pub(crate) fn prefix(&self) -> String {
        let script = self.mpirun_script();
        // Some nodes allow no programs in $TMPDIR.
        let is_runnable = rustix::fs::access(&script, Access::EXEC_OK).is_ok();
        if is_runnable { script } else { format!("/bin/bash {script}") }
    }
}

impl Drop for WorldFiles {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// How a launcher gets to the other nodes, in the words of the scripts.
fn reach(job: Job, is_by_ssh: bool) -> &'static str {
    let ways = [("SLURM_JOB_ID", "srun"), ("PBS_JOBID", "pbs"), ("SGE_TASK_ID", "qrsh")];
    let way = ways.into_iter().find(|(sign, _)| std::env::var_os(sign).is_some());
    way.filter(|_| job != Job::None && !is_by_ssh).map_or("ssh", |(_, way)| way)
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
