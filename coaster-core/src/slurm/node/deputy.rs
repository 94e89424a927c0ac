//! What stands in for `srun` on another node, or as one rank under an MPI launcher. Launchers differ
//! in what they carry, so they only start it. It dials `srun`, with the run's key, and its orders,
//! input, signals, output and exits all go that way.

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::BString;
use coaster_protocol::Exit;
use coaster_protocol::access::{Access, Owner, OwnerState, host_name};
use coaster_protocol::dial::dial;
use coaster_protocol::link::{self, Link};
use coaster_protocol::shepherd::SUBCOMMAND;
use coaster_protocol::variables::{DEVICES, MPI_WORLD};
use coaster_service::place::private_tempdir;
use rustix::fs::Mode;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{broadcast, mpsc};

use super::tasks::{self, Chunk, Event, Orders};
use super::variables::{Environment, describes_a_job};
use crate::slurm::failure::{Failure, Result};
use crate::slurm::folder;

pub(super) const ROLE: &str = "step";

/// In place of a node's ranks: it is the one rank that its launcher says.
pub(super) const ANY_RANK: &str = "rank";

const RANK_VARIABLES: [&str; 6] =
    ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID", "ALPS_APP_PE", "SLURM_PROCID"];

/// What `srun` says after the orders.
#[derive(Serialize, Deserialize)]
pub(super) enum Word {
    /// Empty at its end. The next comes only after [`Report::Fed`], so no signal waits behind it.
    Input(BString),
    Signal(i32),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Event(Event),
    Fed,
}

/// The command that starts one. Its ranks follow it.
pub(super) fn command(access: &Path, port: u16) -> Result<Vec<OsString>> {
    let addresses = coaster_protocol::listener::own_addresses(None)?.join(",");
    // The last comma keeps the word from being empty, which some launchers would drop.
    let rest = [SUBCOMMAND, ROLE, &port.to_string(), &host_name(), &format!("{addresses},")]
        .map(OsString::from);
    Ok([std::env::current_exe()?.into()].into_iter().chain(rest).chain([access.into()]).collect())
}

fn own_ranks(word: &str) -> Option<Range<u32>> {
    if word == ANY_RANK {
        let rank = RANK_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse().ok())?;
        return Some(rank..rank + 1);
    }
    let (first, end) = word.split_once("..")?;
    Some(first.parse().ok()?..end.parse().ok()?)
}

pub(super) async fn main(words: &[OsString]) -> Result<()> {
    let misuse = || Failure::error("the launcher gave this process no rank");
    let [port, host, addresses, access, ranks, ..] = words else { return Err(misuse()) };
    let [port, host, addresses, word] =
        [port, host, addresses, ranks].map(|it| it.to_string_lossy().into_owned());
    let (ranks, access) = (own_ranks(&word).ok_or_else(misuse)?, Access(PathBuf::from(access)));
    let srun = Owner {
        addresses: addresses.split_terminator(',').map(str::to_owned).collect(),
        host,
        pid: 0,
        port: port.parse()?,
        state: OwnerState::Running,
        kernel: None,
        beat_ms: 0,
        reason: None,
    };
    let Link { mut reader, mut writer } = dial(&srun, &access.key()?).await?.0;
    link::send(&mut writer, &ranks).await?;
    let mut orders: Orders = reader.receive().await?;
    let _look_alikes = adapt(&mut orders, &access, word == ANY_RANK)?;

    // The worker sends it to the tasks too, and `srun` is still to hear how they ended.
    let mut terminate = signal(SignalKind::terminate())?;
    let (signals, (events, mut heard)) = (broadcast::Sender::new(64), mpsc::channel(16));
    let mut inputs = tasks::start(&orders, ranks, &signals, &events)?;
    let ((chunks, mut unfed), (fed, mut were_fed)) =
        (mpsc::channel::<BString>(1), mpsc::channel(1));
    tokio::task::spawn_local(async move {
        while let Some(chunk) = unfed.recv().await.filter(|chunk| !chunk.is_empty()) {
            let chunk = Chunk::from(chunk.as_slice());
            for input in &mut inputs {
                let _ = input.send(chunk.clone()).await;
            }
            let _ = fed.send(()).await;
        }
    });
    let mut has_failed = false;
    let report = async {
        loop {
            let report = tokio::select! {
                Some(event) = heard.recv() => Report::Event(event),
                Some(()) = were_fed.recv() => Report::Fed,
            };
            has_failed |=
                matches!(report, Report::Event(Event::Ended(_, exit)) if exit != Exit::Code(0));
            if link::send(&mut writer, &report).await.is_err() {
                return;
            }
        }
    };
    let obey = async {
        loop {
            tokio::select! {
                word = reader.receive() => match word {
                    Ok(Word::Input(chunk)) => drop(chunks.try_send(chunk)),
                    Ok(Word::Signal(number)) => drop(signals.send(number)),
                    // It hangs up once it has heard of every end, or has died.
                    Err(_) => return,
                },
                _ = terminate.recv() => drop(signals.send(Signal::TERM.as_raw())),
            }
        }
    };
    tokio::select! { () = report => {} () = obey => {} }
    let has_tasks_left = signals.send(Signal::KILL.as_raw()).is_ok();
    drop(events);
    while heard.recv().await.is_some() {}
    // By this an MPI launcher knows to end the other ranks.
    if has_failed || has_tasks_left { Err(Failure::silent(1)) } else { Ok(()) }
}

/// Adds what only this node or the launcher knows. The tasks need the folder that it may return.
fn adapt(orders: &mut Orders, access: &Access, is_mpi: bool) -> Result<Option<tempfile::TempDir>> {
    let mut own = Environment::current();
    orders.devices.add(own.take(|name| DEVICES.has(name.as_bytes())));
    if is_mpi {
        let is_new = |name: &_| orders.variables.get(name).is_none() && !describes_a_job(name);
        let is_mpis = |name: &[u8]| MPI_WORLD.has(name) && !name.starts_with(b"SLURM_");
        let launchers = own.take(|name| is_mpis(name.as_bytes()) || is_new(name));
        orders.variables.add(launchers);
    }
    if orders.variables.get("TMPDIR").is_some_and(|folder| !Path::new(folder).is_dir()) {
        orders.variables.put("TMPDIR", std::env::temp_dir());
    }
    rustix::process::umask(Mode::from_bits_truncate(orders.umask));
    orders.limits.adopt();
    if orders.look_alikes.exists() {
        return Ok(None);
    }
    let (parent, run) = (private_tempdir()?, access.0.parent().unwrap_or(&access.0));
    let folder = folder::make(parent.path(), &std::env::current_exe()?, run)?;
    orders.variables.put("PATH", folder::first_on(&folder, orders.variables.get("PATH"))?);
    Ok(Some(parent))
}
