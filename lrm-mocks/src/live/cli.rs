//! The `lrm-mock` command line.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use clap::{Args, Parser};
use rustix::process::{Pid, Signal};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::wire::{self, ToServer};
use super::{agent, client, server};
use crate::{Cluster, Host, Profile};

/// Mock batch schedulers that really run their jobs
#[derive(Parser)]
#[command(name = "lrm-mock", version)]
enum Cli {
    /// Run a command with a private cluster's commands first on PATH
    Exec {
        #[command(flatten)]
        site: Site,
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// List the built-in profiles
    Profiles,
    /// Be the head of a cluster whose nodes connect through DIR; its commands are in DIR/bin
    Serve {
        #[command(flatten)]
        site: Site,
        #[arg(long)]
        dir: PathBuf,
    },
    /// Be one node of the cluster served in DIR
    Node {
        #[arg(long)]
        dir: PathBuf,
        name: String,
    },
    /// Run a command, such as ssh, with a slow line on its stdin and stdout
    Link(super::link::Link),
    /// Be every node of the server on stdin
    #[command(hide = true)]
    AllNodes,
    /// In a cluster: print a JSON line for each job
    Jobs,
    /// In a cluster: print a JSON line for each node
    Nodes,
    /// In a cluster: kill a node's processes and take it out of service
    LoseNode { name: String },
    /// In a cluster: put a lost node back
    RestoreNode { name: String },
    /// In a cluster: let a queue start jobs, or keep it from doing so
    Queue {
        name: String,
        #[arg(value_parser = ["start", "stop"])]
        switch: String,
    },
    /// In a cluster: stop or resume answering the scheduler's commands
    Outage {
        #[arg(value_parser = ["on", "off"])]
        switch: String,
    },
}

#[derive(Args)]
struct Site {
    /// A built-in profile, or a file
    #[arg(long, value_name = "NAME|FILE")]
    profile: String,
    /// The number of nodes
    #[arg(long, value_name = "N")]
    nodes: Option<u32>,
    /// The cores of each node
    #[arg(long, value_name = "N")]
    cores: Option<u32>,
    /// Append a JSON line for each call
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Override a key of the profile, such as delays.submit=0.5
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

pub(crate) fn run() -> io::Result<i32> {
    match Cli::parse() {
        Cli::Exec { site, command } => return exec(&site, &command),
        Cli::Link(link) => return link.run(),
        Cli::Profiles => {
            for name in Profile::names() {
                let profile = Profile::load(name, &[]).map_err(io::Error::other)?;
                writeln!(io::stdout(), "{name:8} {}", profile.description)?;
            }
        }
        Cli::Serve { site, dir } => serve(&site, &std::path::absolute(dir)?)?,
        Cli::Node { dir, name } => {
            let server = await_server(&dir)?;
            wire::send(&server, &ToServer::Node(name), &[])?;
            agent::run(server)?;
        }
        Cli::AllNodes => agent::run(io::stdin().as_fd().try_clone_to_owned()?.into())?,
        _ => return client::run("lrm-mock"),
    }
    Ok(0)
}

fn about(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{}: {}", path.display(), wire::words(&error)))
}

impl Site {
    /// Makes the cluster and the links to its commands, and opens the log.
    fn open(&self, dir: &Path) -> io::Result<(Cluster, Option<File>)> {
        let mut set = self.set.clone();
        set.extend(self.nodes.map(|count| format!("nodes.count={count}")));
        set.extend(self.cores.map(|cores| format!("nodes.cores={cores}")));
        let set: Vec<_> = set.iter().map(String::as_str).collect();
        let profile = Profile::load(&self.profile, &set).map_err(io::Error::other)?;
        let uid = rustix::process::getuid().as_raw();
        let host = Host {
            user: user_name(uid),
            uid,
            home: env::home_dir().filter(|home| home.is_dir()).unwrap_or_else(|| dir.into()),
            dir: dir.into(),
            epoch: jiff::Timestamp::now(),
            zone: jiff::tz::TimeZone::system(),
        };
        let cluster = Cluster::new(profile, host);
        let (bin, program) = (dir.join("bin"), env::current_exe()?);
        fs::create_dir_all(&bin).map_err(about(&bin))?;
        let commands = cluster.dialect().commands().iter().map(|command| command.0);
        for name in commands.filter(|name| cluster.role(name).is_some()).chain(["ssh", "lrm-mock"])
        {
            let link = bin.join(name);
            if link.is_symlink() {
                fs::remove_file(&link)?;
            }
            std::os::unix::fs::symlink(&program, &link).map_err(about(&link))?;
        }
        let append =
            |path| File::options().create(true).append(true).open(path).map_err(about(path));
        Ok((cluster, self.log.as_deref().map(append).transpose()?))
    }
}

/// The name that `id -un` gives, as the real schedulers use it.
fn user_name(uid: u32) -> String {
    let (users, uid) = (fs::read_to_string("/etc/passwd").unwrap_or_default(), uid.to_string());
    let entry = users.lines().find(|line| line.split(':').nth(2) == Some(&uid));
    let name = entry.and_then(|line| line.split(':').next()).map(String::from);
    name.or_else(|| env::var("USER").ok()).unwrap_or(uid)
}

fn exec(site: &Site, argv: &[OsString]) -> io::Result<i32> {
    let mut signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGTERM])?;
    let dir = tempfile::Builder::new().prefix("lrm-mock.").tempdir()?;
    let (cluster, log) = site.open(dir.path())?;
    let (ours, theirs) = UnixStream::pair()?;
    let stop = server::start(cluster, log, Some(ours))?;
    let mut agent = Command::new(env::current_exe()?)
        .arg0("lrm-mock")
        .arg("all-nodes")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .spawn()?;
    let code = supervise(argv, &dir.path().join("bin"), &mut signals);
    stop();
    agent.wait()?;
    code
}

/// Runs the user's command, and passes signals on to it.
fn supervise(argv: &[OsString], bin: &Path, signals: &mut Signals) -> io::Result<i32> {
    let path = env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
    let path = env::join_paths([bin.into()].into_iter().chain(env::split_paths(&path)));
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]).env("PATH", path.map_err(io::Error::other)?).env("LRM_MOCK_BIN", bin);
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            eprintln!("lrm-mock: {}: {}", argv[0].display(), wire::words(&error));
            return Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 });
        }
    };
    // A terminal sends its Ctrl-C to the command as well, and a second one would mean more.
    let in_foreground = File::open("/dev/tty")
        .is_ok_and(|tty| rustix::termios::tcgetpgrp(tty) == Ok(rustix::process::getpgrp()));
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)));
        }
        for signal in signals.wait().filter_map(Signal::from_named_raw) {
            if signal != Signal::CHILD && !(signal == Signal::INT && in_foreground) {
                rustix::process::kill_process(Pid::from_child(&child), signal)?;
            }
        }
    }
}

fn serve(site: &Site, dir: &Path) -> io::Result<()> {
    if wire::at_socket(dir, UnixStream::connect).is_ok() {
        return Err(io::Error::other(format!("{} is already being served", dir.display())));
    }
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let (cluster, log) = site.open(dir)?;
    let socket = dir.join(wire::SOCKET);
    let _ = fs::remove_file(&socket);
    let stop = server::start(cluster, log, None)?;
    signals.forever().next();
    stop();
    fs::remove_file(socket)
}

/// A node may be started before its head.
fn await_server(dir: &Path) -> io::Result<UnixStream> {
    let began = Instant::now();
    loop {
        match wire::at_socket(dir, UnixStream::connect) {
            Err(_) if began.elapsed().as_secs() < 300 => thread::sleep(Duration::from_millis(50)),
            result => return result.map_err(about(&dir.join(wire::SOCKET))),
        }
    }
}
