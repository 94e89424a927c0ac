//! Starts and signals the processes of one node, or of all.
//!
//! It is a subreaper in a process of its own. So its descendants are exactly the jobs' processes,
//! daemons included, and it can end them all when the server goes, even by SIGKILL.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;

use rustix::fs::Mode;
use rustix::process::{self as sys, Pid, Signal, WaitOptions};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};

use super::tree::{Member, Tree};
use super::wire::{self, Order, Target, ToServer};
use crate::dialect::{Failure, Process, Stage};
use crate::model::Exit;

enum Input {
    Order(Order, Vec<OwnedFd>),
    ChildEnded,
    Quit,
}

struct Child {
    id: u64,
    deliver: Vec<(PathBuf, PathBuf)>,
}

struct Agent {
    server: UnixStream,
    kill_daemons: bool,
    children: HashMap<Pid, Child>,
    /// The process groups of each job, which outlive their leaders.
    groups: BTreeMap<String, Vec<Pid>>,
    /// The groups of the processes that are `Process::unwarned`.
    unwarned: HashSet<Pid>,
    /// Shared by the signals of one batch of orders.
    tree: Option<Tree>,
}

pub(super) fn run(server: UnixStream) -> io::Result<()> {
    // Fails only for a group leader, whose terminal may as well reach it.
    let _ = sys::setsid();
    sys::set_child_subreaper(Some(sys::getpid()))?;
    let kill_daemons = match wire::receive(&server)?.0 {
        Order::Welcome { kill_daemons } => kill_daemons,
        Order::Reply(reply) => return Err(io::Error::other(reply.stderr.trim())),
        _ => return Err(io::Error::other("unexpected message")),
    };
    let (orders, inputs) = mpsc::channel();
    let mut signals = signal_hook::iterator::Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGTERM])?;
    let (signalled, link) = (orders.clone(), server.try_clone()?);
    thread::spawn(move || {
        let input = |signal| if signal == SIGCHLD { Input::ChildEnded } else { Input::Quit };
        signals.forever().try_for_each(|signal| signalled.send(input(signal)).ok())
    });
    thread::spawn(move || {
        while let Ok((order, fds)) = wire::receive(&link) {
            let _ = orders.send(Input::Order(order, fds));
        }
        let _ = orders.send(Input::Quit);
    });
    let (children, groups, unwarned) = Default::default();
    let mut agent = Agent { server, kill_daemons, children, groups, unwarned, tree: None };
    'serving: while let Ok(first) = inputs.recv() {
        agent.tree = None;
        for input in [first].into_iter().chain(inputs.try_iter()).collect::<Vec<_>>() {
            match input {
                Input::Order(order, fds) => agent.obey(order, fds),
                Input::ChildEnded => agent.reap(),
                Input::Quit => break 'serving,
            }
        }
    }
    kill_descendants();
    Ok(())
}

fn kill_descendants() {
    loop {
        let tree = Tree::read();
        kill_at_once(tree.below(tree.children(sys::getpid()).into()));
        if matches!(sys::wait(WaitOptions::empty()), Err(rustix::io::Errno::CHILD)) {
            return;
        }
        while let Ok(Some(_)) = sys::wait(WaitOptions::NOHANG) {}
    }
}

/// As when a node fails, no process lives to see another die. `members` has parents first.
fn kill_at_once(mut members: Vec<Member>) {
    send(&members, Signal::STOP);
    // Children first, since the kernel wakes a stopped group that is orphaned.
    members.reverse();
    send(&members, Signal::KILL);
}

/// Errors are ignored: any of the processes may have just ended.
fn send(members: &[Member], signal: Signal) {
    for member in members {
        // The group also holds what was forked since the snapshot.
        let _ =
            match member.group.filter(|&group| signal == Signal::KILL && group != sys::getpgrp()) {
                Some(group) => sys::kill_process_group(group, signal)
                    .and(sys::kill_process(member.pid, signal)),
                None => sys::kill_process(member.pid, signal),
            };
    }
}

impl Agent {
    fn obey(&mut self, order: Order, fds: Vec<OwnedFd>) {
        match order {
            Order::Spawn { id, mark, process, stdin } => match spawn(&process, fds, stdin) {
                Ok(pid) => {
                    self.tree = None;
                    self.unwarned.extend(process.unwarned.then_some(pid));
                    self.children.insert(pid, Child { id, deliver: process.deliver });
                    if let Some(mark) = mark {
                        self.groups.entry(mark).or_default().push(pid);
                    }
                }
                Err(failure) => self.report(id, Err(failure)),
            },
            Order::Signal(target, signal) => {
                let Some(signal) = Signal::from_named_raw(signal) else { return };
                let members = self.members(&target, signal);
                if signal == Signal::KILL && matches!(target, Target::Tree(_)) {
                    kill_at_once(members);
                } else {
                    send(&members, signal);
                }
            }
            Order::Sweep(mark) => {
                send(&self.members(&Target::Job(mark.clone()), Signal::KILL), Signal::KILL);
                for group in self.groups.remove(&mark).unwrap_or_default() {
                    self.unwarned.remove(&group);
                }
            }
            _ => {}
        }
    }

    fn members(&mut self, target: &Target, signal: Signal) -> Vec<Member> {
        let tree = &*self.tree.get_or_insert_with(Tree::read);
        let session = sys::getsid(None).ok();
        let wanted = |member: &&Member| {
            let child = self.children.get(&member.pid);
            match target {
                Target::Process(id) | Target::Tree(id) => {
                    child.is_some_and(|child| child.id == *id)
                }
                Target::Job(_)
                    if signal != Signal::KILL
                        && member.group.is_some_and(|group| self.unwarned.contains(&group)) =>
                {
                    false
                }
                Target::Job(mark) => {
                    let groups = self.groups.get(mark).map_or(&[][..], Vec::as_slice);
                    let reachable = self.kill_daemons || member.session == session;
                    member.group.is_some_and(|group| groups.contains(&group))
                        || child.is_none() && reachable && member.mark().as_ref() == Some(mark)
                }
            }
        };
        let roots = tree.children(sys::getpid()).iter().filter(wanted).copied().collect();
        if matches!(target, Target::Process(_)) { roots } else { tree.below(roots) }
    }

    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = sys::wait(WaitOptions::NOHANG) {
            self.tree = None;
            let Some(child) = self.children.remove(&pid) else { continue };
            for (from, to) in child.deliver {
                let name = from.file_name().filter(|_| to.is_dir());
                // Output that cannot be delivered is lost, as far as the user can tell.
                let _ = fs::read(&from).and_then(|bytes| {
                    fs::write(name.map_or(to.clone(), |name| to.join(name)), bytes)
                });
            }
            let code = Exit::Code(status.exit_status().unwrap_or(1));
            self.report(child.id, Ok(status.terminating_signal().map_or(code, Exit::Signal)));
        }
    }

    /// If the server is gone, the reading thread says so.
    fn report(&self, id: u64, result: Result<Exit, Failure>) {
        let _ = wire::send(&self.server, &ToServer::Ended(id, result), &[]);
    }
}

fn failure(stage: Stage, path: impl AsRef<Path>) -> impl FnOnce(io::Error) -> Failure {
    move |error| Failure { stage, path: path.as_ref().into(), why: wire::words(&error) }
}

fn write_executable(path: &Path, text: &str) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut options = File::options();
    options
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o755)
        .open(path)?
        .write_all(text.as_bytes())
}

fn spawn(process: &Process, fds: Vec<OwnedFd>, reads_stdin: bool) -> Result<Pid, Failure> {
    for dir in &process.dirs {
        fs::create_dir_all(dir).map_err(failure(Stage::Directory, dir))?;
    }
    for (path, text) in &process.files {
        write_executable(path, text).map_err(failure(Stage::Program, path))?;
    }
    for (from, to, mode) in &process.fetch {
        let copied =
            fs::copy(from, to).and_then(|_| fs::set_permissions(to, Permissions::from_mode(*mode)));
        copied.map_err(failure(Stage::Input, from))?;
    }
    let cwd = match (fs::metadata(process.cwd.join(".")), &process.fallback_cwd) {
        (Ok(_), _) => &process.cwd,
        (Err(_), Some(fallback)) => fallback,
        (Err(error), None) => return Err(failure(Stage::Directory, &process.cwd)(error)),
    };
    let mut fds = fds.into_iter().map(Stdio::from);
    let stdin = fds.next().filter(|_| reads_stdin).unwrap_or_else(Stdio::null);
    let mut output = |path: &Option<PathBuf>, name: Option<&String>| {
        let inherited = fds.next().unwrap_or_else(Stdio::null);
        let Some(mut path) = path.as_ref().map(|path| cwd.join(path)) else { return Ok(inherited) };
        path.extend(name.filter(|_| path.is_dir()));
        let file = File::options().create(true).append(true).open(&path);
        let file = file.map_err(failure(Stage::Output, &path))?;
        if process.truncate {
            // A device such as /dev/null has no length.
            let _ = file.set_len(0);
        }
        Ok(Stdio::from(file))
    };
    let names = process.names_in_directory.as_ref();
    let stdout = output(&process.stdout, names.map(|names| &names.0))?;
    let stderr = output(&process.stderr, names.map(|names| &names.1))?;
    let program = process.argv.first().map_or("", String::as_str);
    let mut command = Command::new(program);
    command.args(process.argv.iter().skip(1)).env_clear().envs(&process.env).current_dir(cwd);
    command.stdin(stdin).stdout(stdout).stderr(stderr).process_group(0);
    // No other thread of the agent makes files, so the child can simply inherit the mask.
    let own_mask = process.umask.map(|mask| sys::umask(Mode::from_raw_mode(mask)));
    let child = command.spawn();
    if let Some(mask) = own_mask {
        sys::umask(mask);
    }
    Ok(Pid::from_child(&child.map_err(failure(Stage::Program, program))?))
}
