//! Messages on the cluster's socket: a length, JSON, and perhaps the three standard streams.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::dialect::{Call, Failure, Process, Reply};
use crate::model::Exit;

pub(super) const SOCKET: &str = "lrm-mock.socket";

#[derive(Serialize, Deserialize)]
pub(super) enum ToServer {
    Call(Call),
    /// An agent offers to be this node.
    Node(String),
    Ended(u64, Result<Exit, Failure>),
}

/// From the server to a client or an agent.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// The last word, unless it wants a script.
    Reply(Reply),
    /// Print this, and wait for more. `stdin` says that a task reads it.
    Started {
        reply: Reply,
        stdin: bool,
    },
    /// The first word to an agent.
    Welcome {
        kill_daemons: bool,
    },
    Spawn {
        id: u64,
        mark: Option<String>,
        process: Box<Process>,
        stdin: bool,
    },
    Signal(Target, i32),
    /// Kill what is left of the job with this mark, and forget it.
    Sweep(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Target {
    Process(u64),
    /// A process and its descendants.
    Tree(u64),
    Job(String),
}

/// Binds or connects, however long the directory's name: a socket address holds only 108 bytes.
pub(super) fn at_socket<T>(dir: &Path, open: fn(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let dir = File::open(dir)?;
    open(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()).into())
}

pub(super) fn send(
    mut to: &UnixStream,
    message: &impl Serialize,
    fds: &[BorrowedFd],
) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    let length = u32::try_from(body.len()).map_err(io::Error::other)?.to_le_bytes();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    let sent = rustix::io::retry_on_intr(|| {
        rustix::net::sendmsg(to, &[IoSlice::new(&length)], &mut control, SendFlags::NOSIGNAL)
    })?;
    to.write_all(&length[sent..])?;
    to.write_all(&body)
}

pub(super) fn receive<T: DeserializeOwned>(mut from: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut length = [0; 4];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let got = rustix::io::retry_on_intr(|| {
        let into = &mut [IoSliceMut::new(&mut length)];
        rustix::net::recvmsg(from, into, &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    from.read_exact(&mut length[got.bytes..])?;
    let mut body = Vec::new();
    from.take(u32::from_le_bytes(length).into()).read_to_end(&mut body)?;
    Ok((serde_json::from_slice(&body)?, fds))
}

/// An error in the C library's words, without Rust's ` (os error N)`.
pub(super) fn words(error: &io::Error) -> String {
    error.to_string().split(" (os error").next().unwrap_or_default().into()
}
