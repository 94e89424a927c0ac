//! The `access` folder of a run: the key, and numbered owner files that say where the core is.
//!
//! Workers and commands find the core only through this folder, so a core can move to another
//! host, and the key never appears in an argument or the environment.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Address;
use crate::link::Key;

#[derive(Clone, Debug)]
pub struct Access(pub PathBuf);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub host: String,
    pub pid: u32,
    pub port: u16,
    /// How other hosts may reach it. Empty if it listens on loopback only.
    pub addresses: Vec<String>,
    pub state: OwnerState,
    /// Where `pid` and a loopback `port` have their meaning. Hosts may share a name, and containers a host.
    #[serde(default)]
    pub kernel: Option<String>,
    /// How often it touches its file.
    #[serde(default = "beat_of_the_first_release")]
    pub beat_ms: u32,
    /// Why it went, which a full disk may have kept out of the run's record.
    #[serde(default)]
    pub reason: Option<String>,
}

impl Owner {
    pub fn address(&self) -> Address {
        Address { host: self.host.clone(), port: self.port, addresses: self.addresses.clone() }
    }
}

fn beat_of_the_first_release() -> u32 {
    10_000
}

/// Blanks at the end of an owner file, so that it can be rewritten on a full disk.
const SPARE_BYTES: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OwnerState {
    Running,
    /// Gone, leaving its pilots to a successor.
    Left,
    /// Gone, and wants no workers.
    Ended,
}

impl Access {
    pub fn write_key(&self, pem: &str) -> io::Result<()> {
        let mut options = fs::OpenOptions::new();
        options.write(true).create_new(true).mode(0o600);
        options.open(self.0.join("key"))?.write_all(pem.as_bytes())
    }

    pub fn pem(&self) -> io::Result<String> {
        fs::read_to_string(self.0.join("key"))
    }

    pub fn key(&self) -> io::Result<Key> {
        let path = self.0.join("key");
        fs::read(&path).and_then(|pem| Key::from_pem(&pem)).map_err(|error| at(&path, &error))
    }

    pub fn owner_path(&self, number: u32) -> PathBuf {
        self.0.join(format!("owner.{number}"))
    }

    /// The number of the newest owner file: the only one that counts.
    pub fn newest(&self) -> io::Result<Option<u32>> {
        let entries = fs::read_dir(&self.0).map_err(|error| at(&self.0, &error))?;
        Ok(entries
            .filter_map(|entry| {
                entry.ok()?.file_name().to_str()?.strip_prefix("owner.")?.parse().ok()
            })
            .max())
    }

    pub fn owner(&self) -> io::Result<(u32, Owner)> {
        let missing = format!("{} has no owner file", self.0.display());
        let number = self.newest()?.ok_or(io::Error::new(io::ErrorKind::NotFound, missing))?;
        let path = self.owner_path(number);
        let owner = fs::read(&path).and_then(|json| Ok(serde_json::from_slice(&json)?));
        Ok((number, owner.map_err(|error| at(&path, &error))?))
    }

    /// When the newest owner last showed that it lives. It is by that host's clock, so all that it
    /// can tell is whether it has changed.
    pub fn heartbeat(&self) -> Option<std::time::SystemTime> {
        // Opened, since NFS may answer a bare `stat` from its cache.
        let file = fs::File::open(self.owner_path(self.newest().ok()??));
        file.and_then(|file| file.metadata()?.modified()).ok()
    }

    /// Fails with `AlreadyExists` if another core took the number first.
    pub fn claim(&self, number: u32, owner: &Owner) -> io::Result<()> {
        self.draft(owner)?.persist_noclobber(self.owner_path(number))?;
        Ok(())
    }

    pub fn update(&self, number: u32, owner: &Owner) -> io::Result<()> {
        let path = self.owner_path(number);
        if self.draft(owner).is_ok_and(|draft| draft.persist(&path).is_ok()) {
            return Ok(());
        }
        let (mut file, mut json) =
            (fs::File::options().write(true).open(path)?, serde_json::to_vec(owner)?);
        json.resize(json.len().max(file.metadata()?.len() as usize), b' ');
        file.write_all(&json)
    }

    fn draft(&self, owner: &Owner) -> io::Result<tempfile::NamedTempFile> {
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        file.write_all(&[serde_json::to_vec(owner)?, vec![b' '; SPARE_BYTES]].concat())?;
        Ok(file)
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Names this boot of this machine, and our sets of process ids and of ports there.
pub fn kernel() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let [pids, ports] = ["/proc/self/ns/pid", "/proc/self/ns/net"].map(fs::read_link);
    Some(format!("{} {} {}", boot.trim(), pids.ok()?.display(), ports.ok()?.display()))
}

/// Puts the path into an error's message.
pub fn at(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
