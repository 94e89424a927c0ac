//! The worker's arguments, through which the launcher passes on the scheduler's grant.

use std::path::PathBuf;
use std::time::Duration;

use coaster_protocol::access::host_name;
use coaster_protocol::{Grant, Hello, PilotId, Route, WorkerId};

use crate::clock::unix_time;
use crate::environment::Gpus;
use crate::process::online_cores;
use crate::state::Config;

/// Run tasks on this node for a Coaster run. Pilot jobs start this for you.
#[derive(Debug, clap::Parser)]
#[command(name = "coaster-worker", version)]
pub struct Options {
    /// The run's `access` folder, or a copy of it
    #[arg(long, value_name = "DIR")]
    pub(crate) access: PathBuf,
    /// The pilot that this worker belongs to
    #[arg(long, value_name = "ID")]
    pilot: Option<u32>,
    /// The manual site to join [default: the first]
    #[arg(long, value_name = "NAME")]
    site: Option<String>,
    /// The scheduler's name for this node [default: the host name]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Cores granted on this node
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    cores: Option<u32>,
    /// Cores granted on all the pilot's nodes
    #[arg(long, value_name = "N", hide = true)]
    pilot_cores: Option<u32>,
    /// Memory granted on this node
    #[arg(long, value_name = "MIB")]
    memory: Option<u64>,
    /// GPUs granted on this node
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// When to stop, in Unix seconds
    #[arg(long, value_name = "TIME")]
    deadline: Option<u64>,
    /// It has taken the place of a pilot's script that had run so long, and so ends the pilot's log
    #[arg(long, value_name = "SECONDS", hide = true)]
    pub(crate) pilot_age: Option<u64>,
    /// How long to wait for a core that has gone
    #[arg(long, value_name = "SECONDS", default_value_t = 900)]
    orphan_timeout: u64,
    /// The pilot's other nodes are reached by ssh, and not through its scheduler
    #[arg(long, hide = true)]
    pub(crate) by_ssh: bool,
    /// This node sees none of the run's files, and `access` is a copy
    #[arg(long, hide = true)]
    pub(crate) apart: bool,
    /// Leave the terminal's session
    #[arg(long, hide = true)]
    pub(crate) detach: bool,
}

impl Options {
    pub(crate) fn node_name(&self) -> String {
        self.node.clone().unwrap_or_else(host_name)
    }

    fn grant(&self) -> Grant {
        let system = rustix::system::sysinfo();
        let affinity = rustix::thread::sched_getaffinity(None).map_or(1, |mask| mask.count());
        Grant {
            cores: self.cores,
            memory: self.memory.map(|mebibytes| mebibytes.saturating_mul(1 << 20)),
            gpus: self.gpus,
            pilot_cores: self.pilot_cores,
            visible_gpus: Gpus::granted(&self.node_name()).count(),
            affinity,
            machine_cores: online_cores(),
            machine_memory: system.totalram * u64::from(system.mem_unit),
        }
    }

    pub(crate) fn config(&self) -> Config {
        let epoch = unix_time();
        let hello = Hello {
            worker: WorkerId(fastrand::i64(1..)),
            pilot: self.pilot.map(PilotId),
            node: self.node_name(),
            is_node_named: self.node.is_some(),
            is_apart: self.apart,
            site: self.site.clone(),
            grant: self.grant(),
            time_left: self.deadline.map(|time| Duration::from_secs(time).saturating_sub(epoch)),
            holding: Vec::new(),
            layouts: Vec::new(),
            acknowledged: 0,
            route: Route::Open,
            number: 0,
        };
        Config { hello, orphan_timeout: Duration::from_secs(self.orphan_timeout), epoch }
    }
}
