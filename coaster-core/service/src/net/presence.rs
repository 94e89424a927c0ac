//! Whether a run's owner lives. No two clocks are compared: one on another host is dialled, and
//! is taken for dead only once we have watched its heartbeat stand still.

use std::io;
use std::time::{Duration, SystemTime};

use coaster_engine::problem::{Problem, Result};
use coaster_protocol::access::{Access, Owner, OwnerState, host_name, kernel};
use coaster_protocol::dial::{dial, loopback};
use coaster_protocol::link::Link;
use rustix::process::{Pid, test_kill_process};

use crate::messages::say;
use crate::store::RunDir;

/// So many missed beats are enough to read a run, which can do it no harm.
const BEATS_TO_READ: u32 = 4;
const BEATS_TO_TAKE_OVER: u32 = 20;
/// But one whose heart beats slowly is watched for no longer than this.
const LONGEST_WATCH: Duration = Duration::from_secs(60);
const LOOKS_PER_BEAT: u32 = 4;

/// That a run's last owner has gone.
#[derive(Default)]
pub(crate) struct Vacancy {
    /// Of its file, or 0.
    pub(crate) number: u32,
    /// The beat at which it stood still, if that is all we know. It may be only frozen.
    pub(crate) last_beat: Option<SystemTime>,
    pub(crate) reason: Option<String>,
}

pub(crate) enum Sighting {
    Alive(Owner),
    Gone(Vacancy),
}

/// Sure enough for reading the run.
pub(crate) async fn sight(dir: &RunDir) -> Result<Sighting> {
    look(&dir.access(), BEATS_TO_READ).await
}

pub(crate) async fn living_owner(dir: &RunDir) -> Result<Option<Owner>> {
    Ok(match sight(dir).await? {
        Sighting::Alive(owner) => Some(owner),
        Sighting::Gone(_) => None,
    })
}

pub(crate) fn just_taken(dir: &RunDir) -> Problem {
    Problem::new(format!("another process has just taken {dir}"))
}

impl Vacancy {
    /// Whether a new owner has come or the old one has woken, so that the files may have changed.
    pub(crate) fn is_over(&self, dir: &RunDir) -> bool {
        let access = dir.access();
        access.newest().is_ok_and(|newest| newest > Some(self.number))
            || (self.last_beat.is_some() && self.last_beat != access.heartbeat())
    }

    /// Fails if the owner lives.
    pub(crate) async fn confirm(dir: &RunDir) -> Result<Vacancy> {
        let access = dir.access();
        let explain = async {
            tokio::time::sleep(Duration::from_secs(2)).await;
            say(format_args!(
                "the core of {dir} does not answer; watching its heartbeat, to be sure that it is dead"
            ));
            std::future::pending().await
        };
        let sighting = tokio::select! {
            sighting = look(&access, BEATS_TO_TAKE_OVER) => sighting?,
            never = explain => never,
        };
        match sighting {
            Sighting::Gone(vacancy) => Ok(vacancy),
            Sighting::Alive(Owner { pid, host, .. }) => Err(Problem::new(format!(
                "{dir} is owned by process {pid} on {host}"
            ))
            .remedy(format!(
                "end that first, with `coaster stop {} --drain` or SIGTERM",
                dir.word()
            ))),
        }
    }
}

/// Dials an owner. One that listens on loopback only may be here all the same, if this host has
/// had its name changed.
pub(crate) async fn reach(owner: &Owner, access: &Access) -> io::Result<Link> {
    let key = access.key()?;
    match dial(owner, &key).await {
        Err(error)
            if owner.addresses.is_empty()
                && owner.host != host_name()
                && owner.kernel == kernel() =>
        {
            dial(&Owner { host: host_name(), ..owner.clone() }, &key).await.or(Err(error))
        }
        dialled => dialled,
    }
    .map(|(link, _)| link)
}

async fn look(access: &Access, beats: u32) -> Result<Sighting> {
    let mut has_beaten = None;
    loop {
        // A run that was copied without its private folder can still be read.
        if !access.0.exists() || access.newest()?.is_none() {
            return Ok(Sighting::Gone(Vacancy::default()));
        }
        let last_beat = access.heartbeat();
        let (number, owner) = access.owner()?;
        let vacancy = Vacancy { number, last_beat: None, reason: owner.reason.clone() };
        let is_here =
            owner.host == host_name() && (owner.kernel.is_none() || owner.kernel == kernel());
        if owner.state != OwnerState::Running || (is_here && !runs_here(&owner)) {
            return Ok(Sighting::Gone(vacancy));
        }
        if is_here || has_beaten == Some(number) {
            return Ok(Sighting::Alive(owner));
        }
        let is_still = tokio::select! {
            Ok(_) = reach(&owner, access) => false,
            is_still = stands_still(access, &owner, last_beat, beats) => is_still,
        };
        if is_still {
            return Ok(Sighting::Gone(Vacancy { last_beat, ..vacancy }));
        }
        // The file also changes when its owner goes, so it is read again.
        has_beaten = Some(number);
    }
}

/// The port tells it from another process with a reused id, and from a zombie.
fn runs_here(owner: &Owner) -> bool {
    Pid::from_raw(owner.pid as i32)
        .is_some_and(|pid| test_kill_process(pid) != Err(rustix::io::Errno::SRCH))
        && std::net::TcpStream::connect(&loopback(owner.port)[..]).is_ok()
}

/// Counts looks rather than time, since a file system that hangs for us hangs for the owner too.
async fn stands_still(
    access: &Access,
    owner: &Owner,
    last: Option<SystemTime>,
    beats: u32,
) -> bool {
    let beat = Duration::from_millis(owner.beat_ms.into());
    let looks = beats * LOOKS_PER_BEAT;
    for _ in 0..looks {
        tokio::time::sleep((beat * beats).min(LONGEST_WATCH) / looks).await;
        if last.is_none() || access.heartbeat() != last {
            return false;
        }
    }
    true
}
