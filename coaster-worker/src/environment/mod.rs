//! The one rule for a task's environment: it is the user's, as changed by `setup`, with the
//! scheduler's variables describing the task's share, and nothing of the launcher's step or of the
//! login host. `docs/environment.md` has it as a table.
//!
//! The layers that tasks share are merged once, since a start must be cheap.

mod gpus;
mod world;

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use bstr::{BString, ByteSlice};
use coaster_protocol::access::host_name;
use coaster_protocol::files::as_path;
use coaster_protocol::shepherd::{Briefing, Bundle, Launching};
use coaster_protocol::variables::{
    ARRAY, BEFORE_SETUP, INHERITED, LAUNCHERS, MPI_WORLD, SESSION, SHARES, Share,
};
use coaster_protocol::{
    Assignment, AttemptId, Context, Job, Program, SiteEnv, Size, WorkerId, World,
};
pub(crate) use gpus::Gpus;
use rustix::fs::Mode;
use rustix::process::umask;

use crate::Options;
use crate::mpi::{self, WorldFiles};

type Table = BTreeMap<BString, BString>;

/// The node, as its tasks are told of it.
struct Node {
    worker: WorkerId,
    name: String,
    access: PathBuf,
    /// Where the worker started.
    home: PathBuf,
    /// Made at need, and removed when the worker ends.
    scratch: PathBuf,
    /// Held while a file that tasks share is written there.
    writing: Mutex<()>,
    /// The one that the worker started with.
    umask: u32,
    gpus: Gpus,
    is_reached_by_ssh: bool,
}

/// What one task has been given on its node.
pub(crate) struct Seat {
    pub(crate) slot: usize,
    /// Places among the node's GPUs.
    pub(crate) gpus: Vec<usize>,
    pub(crate) directory: PathBuf,
    /// The directory is the task's alone, with copies of its inputs.
    pub(crate) is_private: bool,
}

/// A [`Base`] for each context that is in use.
pub(crate) struct Bases {
    node: Arc<Node>,
    site: Arc<SiteEnv>,
    capacity: Size,
    made: Vec<(Weak<Context>, Arc<Base>)>,
    loosest_umask: Mode,
}

impl Bases {
    pub(crate) fn new(
        worker: WorkerId,
        options: &Options,
        scratch: &Path,
        access: PathBuf,
    ) -> Bases {
        let name = options.node_name();
        let own_umask = umask(Mode::RWXG | Mode::RWXO);
        umask(own_umask);
        let node = Arc::new(Node {
            writing: Mutex::default(),
            umask: own_umask.bits(),
            worker,
            access,
            home: std::env::current_dir().unwrap_or_default(),
            scratch: scratch.to_owned(),
            gpus: Gpus::granted(&name),
            is_reached_by_ssh: options.by_ssh,
            name,
        });
        Bases {
            node,
            site: Arc::default(),
            capacity: Size::default(),
            made: Vec::new(),
            loosest_umask: own_umask,
        }
    }

    pub(crate) fn configure(&mut self, site: Arc<SiteEnv>, capacity: Size) {
        self.site = site;
        self.capacity = capacity;
    }

    pub(crate) fn gpu_names(&self, count: u32) -> Vec<String> {
        self.node.gpus.on_the_machine(count)
    }

    pub(crate) fn of(&mut self, context: &Arc<Context>) -> &Arc<Base> {
        let found = self.made.iter().rposition(|(other, _)| other.as_ptr() == Arc::as_ptr(context));
        let place = found.unwrap_or_else(|| {
            self.made.retain(|(other, _)| other.strong_count() > 0);
            let base = Base::new(context, &self.site, &self.node, self.capacity);
            // The files that the worker makes for a task are masked by both.
            self.loosest_umask &= Mode::from_bits_truncate(base.umask);
            umask(self.loosest_umask);
            self.made.push((Arc::downgrade(context), Arc::new(base)));
            self.made.len() - 1
        });
        &self.made[place].1
    }
}

/// What all tasks of one submission share on this node.
pub(crate) struct Base {
    directory: PathBuf,
    pub(crate) umask: u32,
    node: Arc<Node>,
    site: Arc<SiteEnv>,
    pub(crate) capacity: Size,
    entries: BTreeMap<BString, CString>,
    /// The variables that differ from task to task.
    shares: Vec<(&'static str, Share)>,
    /// Those that are among the `entries`, since they differ only for an MPI task.
    usual_shares: Vec<(&'static str, Share)>,
    has_memory_per_cpu: bool,
}

impl Base {
    fn new(context: &Context, site: &Arc<SiteEnv>, node: &Arc<Node>, capacity: Size) -> Base {
        let own = std::env::vars_os();
        let own: Table =
            own.map(|(name, value)| (name.into_vec().into(), value.into_vec().into())).collect();
        let mut table = merge(context, site, &own);
        let mut shares = Vec::new();
        if site.job != Job::None {
            let is_ours = |(sign, _): &&(&str, _)| own.contains_key(sign.as_bytes());
            shares.extend(SHARES.iter().filter(is_ours).flat_map(|(_, shares)| *shares));
            // csh names its host in `HOST`, which may as well be the user's own parameter.
            let users = |name: &str| {
                context.env.iter().find(|(other, _)| other == name).map(|(_, value)| value)
            };
            if users("HOST").is_some() && users("HOST") == users("HOSTNAME") {
                table.insert("HOST".into(), host_name().into());
            }
            table.insert("HOSTNAME".into(), host_name().into());
        }
        if site.job == Job::Users {
            shares.retain(|(_, share)| !matches!(share, Share::SubmitDirectory));
        }
        // Steps wait for cores of their own, which only a pilot is sure to have for them.
        let has_own_cores = site.job == Job::Pilot && !site.is_oversubscribed;
        if site.job != Job::None && !has_own_cores && own.contains_key(&b"SLURM_JOB_ID"[..]) {
            table.insert("SLURM_OVERLAP".into(), "1".into());
        }
        shares.retain(|(name, _)| site.site.iter().all(|(set, _)| set != name));
        let mut usual_shares = Vec::new();
        shares.retain(|&(name, share)| {
            let value = match share {
                Share::Fixed(value) => value,
                Share::Ranks | Share::NodeCount => "1",
                Share::Nodes => &node.name,
                _ => {
                    table.remove(name.as_bytes());
                    return true;
                }
            };
            table.insert(name.into(), value.into());
            usual_shares.push((name, share));
            false
        });
        table.extend(site.site.iter().cloned());
        let entry = |(name, value): (&BString, &BString)| Some((name.clone(), entry(name, value)?));
        Base {
            directory: match context.directory.as_slice() {
                [] => node.home.clone(),
                path => as_path(path).to_owned(),
            },
            umask: context.umask.unwrap_or(node.umask),
            node: node.clone(),
            site: site.clone(),
            capacity,
            entries: table.iter().filter_map(entry).collect(),
            shares,
            usual_shares,
            has_memory_per_cpu: own.contains_key(&b"SLURM_MEM_PER_CPU"[..]),
        }
    }

    /// Where the program runs, unless it gets a private directory.
    pub(crate) fn directory_of(&self, program: &Program) -> PathBuf {
        let mut directory = self.directory.clone();
        directory.extend(program.cwd.iter().map(|cwd| as_path(cwd)));
        directory
    }

    pub(crate) fn write_world(&self, world: &World, attempt: AttemptId) -> io::Result<WorldFiles> {
        WorldFiles::write(&self.node.scratch, world, &self.launching(attempt))
    }

    fn launching(&self, attempt: AttemptId) -> Launching {
        mpi::launching(self.node.worker, attempt, &self.site, self.node.is_reached_by_ssh)
    }

    pub(crate) fn briefing(
        &self,
        assignment: &Assignment,
        seat: &Seat,
        bundle: Arc<Bundle>,
    ) -> Briefing {
        Briefing {
            bundle,
            attempt: assignment.attempt,
            node: self.node.name.clone(),
            size: Size { gpus: seat.gpus.len() as u32, ..assignment.size },
            world: assignment.world().cloned(),
            scratch: self.node.scratch.as_os_str().as_bytes().into(),
            access: self.node.access.as_os_str().as_bytes().into(),
            launching: self.launching(assignment.attempt),
        }
    }

    fn describe(&self, share: Share, size: Size, seat: &Seat) -> Option<BString> {
        let (node, cores) = (&self.node.name, size.cores);
        let path = |path: &Path| BString::from(path.as_os_str().as_bytes());
        match share {
            Share::Fixed(_) | Share::Nodes | Share::NodeCount | Share::Ranks => None,
            Share::Cores
            | Share::RankCores
            | Share::CoresByNode
            | Share::Slots
            | Share::SlotsOnNode
            | Share::SlotsByNode => Some(cores.to_string().into()),
            Share::SubmitDirectory if seat.is_private => Some(path(&seat.directory)),
            Share::SubmitDirectory => Some(path(&self.directory)),
            Share::NodeFile => self
                .file(&format!("nodes.{cores}"), || format!("{node}\n").repeat(cores as usize))
                .map(|file| path(&file)),
            Share::HostFile => {
                let queue = || std::env::var("QUEUE").unwrap_or_default();
                let line = || format!("{node} {cores} {}@{node} UNDEFINED\n", queue());
                self.file(&format!("hosts.{cores}"), line).map(|file| path(&file))
            }
            // srun refuses to be told both.
            Share::StepMemory if self.has_memory_per_cpu => None,
            Share::StepMemory => {
                std::env::var_os("SLURM_MEM_PER_NODE")?;
                let even = self.capacity.memory / u64::from(self.capacity.cores) * u64::from(cores);
                Some(((if size.memory > 0 { size.memory } else { even }) >> 20).to_string().into())
            }
            Share::StepGpus if self.capacity.gpus == 0 => None,
            Share::StepGpus if seat.gpus.is_empty() => Some("none".into()),
            Share::StepGpus => Some(format!("gpu:{}", seat.gpus.len()).into()),
        }
    }

    /// Absent if it cannot be written, which most tasks will not mind.
    fn file(&self, name: &str, text: impl FnOnce() -> String) -> Option<PathBuf> {
        let (path, _writing) = (self.node.scratch.join(name), self.node.writing.lock());
        if !path.metadata().is_ok_and(|file| file.len() > 0) {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.node.scratch).ok()?;
            fs::write(&path, text()).ok()?;
        }
        Some(path)
    }
}

/// The submitter's variables, less what `setup` removed, under those that the job or `setup` set.
fn merge(context: &Context, site: &SiteEnv, own: &Table) -> Table {
    let before = own.get(BEFORE_SETUP.as_bytes()).into_iter();
    let before: Vec<&[u8]> =
        before.flat_map(|names| names.fields_with(char::is_whitespace)).collect();
    let is_from_setup = |name: &[u8]| !before.is_empty() && !before.contains(&name);
    let is_removed = |name: &[u8]| before.contains(&name) && !own.contains_key(name);
    let is_left_behind = |name: &[u8]| site.job != Job::None && SESSION.has(name);
    let is_the_workers = |name: &[u8]| match site.job {
        _ if name == BEFORE_SETUP.as_bytes() || name == INHERITED.as_bytes() => true,
        _ if is_from_setup(name) => false,
        Job::None => MPI_WORLD.has(name),
        Job::Pilot if ARRAY.has(name) => true,
        Job::Pilot | Job::Users => LAUNCHERS.iter().any(|names| names.has(name)),
    };
    let mut table = Table::from([("SHLVL".into(), "0".into())]);
    let users = context.env.iter().filter(|(name, _)| !is_removed(name) && !is_left_behind(name));
    table.extend(users.cloned());
    for (name, value) in own.iter().filter(|(name, _)| !is_the_workers(name)) {
        let is_it = |(other, _): &&(BString, BString)| other == name;
        let cores = site.core.iter().filter(is_it).map(|(_, core)| core);
        let inherited = cores.filter(|core| value.contains_str(core)).max_by_key(|core| core.len());
        // What the job inherited from a core gives way to the submitter's, also in a search path.
        let value = match (inherited, context.env.iter().find(is_it)) {
            _ if is_left_behind(name) && !is_from_setup(name) => continue,
            _ if is_from_setup(name) => value.clone(),
            // `setup` may have given it the same value.
            (Some(core), None) if core == value && !before.is_empty() => value.clone(),
            (Some(core), _) if core == value => continue,
            (Some(core), Some((_, theirs))) if name.ends_with(b"PATH") && !core.is_empty() => {
                value.replacen(core, theirs, 1).into()
            }
            _ => value.clone(),
        };
        table.insert(name.clone(), value);
    }
    table
}

/// A [`Base`] under one task's own variables.
pub(crate) struct Environment<'a> {
    base: &'a Base,
    own: Vec<(&'a [u8], CString)>,
}

impl<'a> Environment<'a> {
    /// `directory` is the seat's, as the task should call it.
    pub(crate) fn new(
        base: &'a Base,
        assignment: &'a Assignment,
        seat: &Seat,
        directory: &Path,
        files: Option<&WorldFiles>,
    ) -> Self {
        let Assignment { attempt, size, program, .. } = assignment;
        let cores = assignment.world().map_or(size.cores, |world| world.cores_per_rank);
        let mut env = Environment { base, own: Vec::with_capacity(8 + base.shares.len()) };
        env.set(b"PWD", directory.as_os_str().as_bytes());
        if env.get(b"OMP_NUM_THREADS").is_none() {
            env.set(b"OMP_NUM_THREADS", cores.to_string());
        }
        for &(name, share) in &base.shares {
            if let Some(value) = base.describe(share, *size, seat) {
                env.set(name.as_bytes(), value);
            }
        }
        if let Some((world, files)) = assignment.world().zip(files) {
            world::describe(world, files, base.shares.iter().chain(&base.usual_shares), &mut env);
        }
        if base.capacity.gpus > 0 {
            base.node.gpus.show(&seat.gpus, &mut env);
        }
        program.env.iter().for_each(|(name, value)| env.set(name, value));
        env.set(b"COASTER_TASK_ID", attempt.task.to_string());
        env.set(b"COASTER_ATTEMPT", attempt.number.to_string());
        env.set(b"COASTER_CORES", cores.to_string());
        env.set(b"COASTER_SLOT", seat.slot.to_string());
        env
    }

    pub(crate) fn set(&mut self, name: &'a [u8], value: impl AsRef<[u8]>) {
        self.own.retain(|(other, _)| *other != name);
        self.own.extend(entry(name, value.as_ref()).map(|entry| (name, entry)));
    }

    pub(crate) fn get(&self, name: &[u8]) -> Option<&[u8]> {
        let own = self.own.iter().find(|(other, _)| *other == name).map(|(_, entry)| entry);
        let entry = own.or_else(|| self.base.entries.get(name.as_bstr()))?;
        Some(&entry.to_bytes()[name.len() + 1..])
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &CStr> {
        let is_overridden = |name: &[u8]| self.own.iter().any(|(other, _)| *other == name);
        let inherited = self.base.entries.iter().filter(move |(name, _)| !is_overridden(name));
        inherited.map(|(_, entry)| &**entry).chain(self.own.iter().map(|(_, entry)| &**entry))
    }
}

fn entry(name: &[u8], value: &[u8]) -> Option<CString> {
    CString::new([name, b"=", value].concat()).ok()
}
