//! A mock command: it finds its cluster, passes the call on, and prints the reply.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::{env, fs, iter, thread};

use super::wire::{self, Order, ToServer};
use crate::dialect::{Call, Reply, Source};

/// The link that was executed tells nested clusters apart, which no variable could.
fn find_cluster() -> Option<PathBuf> {
    let executed = PathBuf::from(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()));
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let links = iter::successors(Some(executed), follow).take(40);
    let by_link = links.filter_map(|link| Some(link.parent()?.join("..")));
    let by_dir = env::var_os("LRM_MOCK_DIR").map(PathBuf::from);
    let by_bin = env::var_os("LRM_MOCK_BIN").map(|bin| Path::new(&bin).join(".."));
    by_link.chain(by_dir).chain(by_bin).find(|dir| dir.join(wire::SOCKET).exists())
}

pub(crate) fn run(command: &str) -> io::Result<i32> {
    let dir = find_cluster()
        .ok_or_else(|| io::Error::other("no mock cluster is running; use `lrm-mock exec`"))?;
    let server = wire::at_socket(&dir, UnixStream::connect)?;
    let text = |text: OsString| text.to_string_lossy().into_owned();
    let call = Call {
        command: command.into(),
        args: env::args_os().skip(1).map(text).collect(),
        env: env::vars_os().map(|(name, value)| (text(name), text(value))).collect(),
        cwd: env::current_dir()?,
        input: None,
    };
    if command == "ssh" {
        return through_pipes(&server, call);
    }
    let streams = (io::stdin(), io::stdout(), io::stderr());
    let streams = [streams.0.as_fd(), streams.1.as_fd(), streams.2.as_fd()];
    wire::send(&server, &ToServer::Call(call.clone()), &streams)?;
    converse(&server, call, || ())
}

/// Relays the streams, so that killing this process cuts the connection as it would a real one.
fn through_pipes(server: &UnixStream, call: Call) -> io::Result<i32> {
    let ((stdin, feed), (out, stdout), (err, stderr)) = (io::pipe()?, io::pipe()?, io::pipe()?);
    let streams = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()];
    wire::send(server, &ToServer::Call(call.clone()), &streams)?;
    drop((stdin, stdout, stderr));
    let outputs = [relay(out, io::stdout()), relay(err, io::stderr())];
    let code = converse(server, call, || drop(relay(io::stdin(), feed)))?;
    outputs.into_iter().for_each(|output| drop(output.join()));
    Ok(code)
}

/// Not `io::copy`, which would leave a partial line in stdout's buffer.
fn relay(
    mut from: impl Read + Send + 'static,
    mut to: impl Write + Send + 'static,
) -> thread::JoinHandle<io::Result<()>> {
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let count @ 1.. = from.read(&mut buffer)? {
            to.write_all(&buffer[..count])?;
            to.flush()?;
        }
        Ok(())
    })
}

fn converse(server: &UnixStream, mut call: Call, feed_stdin: impl FnOnce()) -> io::Result<i32> {
    let mut feed_stdin = Some(feed_stdin);
    loop {
        let ended = |_| io::Error::other("the mock cluster has ended");
        match wire::receive(server).map_err(ended)?.0 {
            Order::Reply(Reply { wants: Some(source), .. }) => {
                call.input = Some(read(&source).map_err(|error| wire::words(&error)));
                wire::send(server, &ToServer::Call(call.clone()), &[])?;
            }
            Order::Reply(reply) => {
                print(&reply);
                return Ok(reply.code);
            }
            Order::Started { reply, stdin } => {
                print(&reply);
                if let Some(feed) = feed_stdin.take().filter(|_| stdin) {
                    feed();
                }
            }
            _ => return Err(io::Error::other("unexpected message")),
        }
    }
}

fn read(source: &Source) -> io::Result<String> {
    let mut bytes = Vec::new();
    match source {
        Source::Stdin => io::stdin().read_to_end(&mut bytes)?,
        Source::File(path) => fs::File::open(path)?.read_to_end(&mut bytes)?,
    };
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// A reader that has left, such as `head`, is no failure of the command.
fn print(reply: &Reply) {
    let _ = io::stderr().write_all(reply.stderr.as_bytes());
    let _ = io::stdout().write_all(reply.stdout.as_bytes()).and_then(|()| io::stdout().flush());
}
