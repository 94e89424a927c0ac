//! `coaster relay attach`, which each login runs: it starts the relay unless that lives, and joins
//! ssh to it. The relay is found as workers find it, so it may be on another login node.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use coaster_engine::problem::{At, Problem, Result};
use coaster_protocol::VERSION;
use coaster_protocol::access::Owner;
use coaster_protocol::link::{self, Caller, Link, Reader};
use tokio::io::{BufReader, copy_buf};

use super::wire::{MARK, Setup};
use crate::net::presence::{living_owner, reach};
use crate::place;
use crate::store::RunDir;

const BUFFER: usize = 256 << 10;
const UNUSED_PROGRAMS_LAST: Duration = Duration::from_hours(30 * 24);

pub async fn attach(workdir: &Path) -> Result<()> {
    writeln!(io::stdout(), "\n{MARK}hello {VERSION}")?;
    let mut stdin = Reader::new(tokio::io::stdin());
    let setup: Setup = stdin.receive().await?;
    // A shell that is no login shell knows its home only with the links resolved.
    if let Some(home) = std::env::home_dir() {
        place::prefer_name(&home);
    }
    let workdir = place::absolute(workdir)?;
    let dir = RunDir::at(&workdir.join(".coaster").join(&setup.name))?;
    dir.make_folders()?;
    fs::write(dir.path().join("site.json"), setup.site).at(&dir)?;
    dir.access()
        .write_key(&setup.key)
        .or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
        .at(&dir)?;
    let owner = match living_owner(&dir).await? {
        Some(owner) => owner,
        None => start_relay(&workdir, &dir).await?,
    };
    let Link { reader, mut writer } = reach(&owner, &dir.access()).await?;
    link::send(&mut writer, &Caller::Client).await?;
    writeln!(io::stdout(), "{MARK}ready")?;
    let (mut up, mut down) = (
        BufReader::with_capacity(BUFFER, reader.into_inner()),
        BufReader::with_capacity(BUFFER, stdin.into_inner()),
    );
    let mut stdout = tokio::io::stdout();
    tokio::select! {
        _ = copy_buf(&mut up, &mut stdout) => Ok(()),
        _ = copy_buf(&mut down, &mut writer) => Ok(()),
    }
}

/// Through a login shell, since that is where a cluster's commands get onto `PATH`.
async fn start_relay(workdir: &Path, dir: &RunDir) -> Result<Owner> {
    let program = place::program()?;
    let _ = remove_unused_programs(&workdir.join(".coaster"), &program);
    let path = dir.path().join("relay.log");
    let log = File::create(&path).at(path.display())?;
    let mut command = Command::new("bash");
    command
        .args(["-l", "-c", r#"PATH=$PATH:$1; cd "$2" && exec "$0" relay serve "$3""#])
        .arg(program);
    command.arg(std::env::var_os("PATH").unwrap_or_default()).arg(workdir).arg(dir.path());
    let mut relay =
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn().at("bash")?;
    loop {
        let has_ended = relay.try_wait()?.is_some();
        if let Some(owner) = living_owner(dir).await? {
            return Ok(owner);
        } else if has_ended {
            return Err(Problem::new(format!(
                "it ended at once: {}",
                String::from_utf8_lossy(&fs::read(&path)?)
            )));
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

fn remove_unused_programs(folder: &Path, current: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)?
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("bin-"))
    {
        if current.parent().and_then(Path::file_name) == Some(&entry.file_name()) {
            File::open(entry.path())?.set_modified(std::time::SystemTime::now())?;
        } else if entry
            .metadata()?
            .modified()?
            .elapsed()
            .is_ok_and(|age| age > UNUSED_PROGRAMS_LAST)
        {
            fs::remove_dir_all(entry.path())?;
        }
    }
    Ok(())
}
