//! The worker's end of the socket that is a [shepherd](coaster_protocol::shepherd)'s stdin.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use bstr::BString;
use coaster_protocol::shepherd::{Briefing, SUBCOMMAND};
use coaster_protocol::{Command, TaskId, Trouble, link};
use rustc_hash::FxHashMap;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

/// More than these are dropped, while a shepherd reads none.
const NOTICES: usize = 64;

const LONGEST_LAST_WORD: usize = 16 << 10;

/// The worker's own program, even if its file has been replaced.
pub(super) fn command() -> Command {
    Command::Argv(vec!["/proc/self/exe".into(), SUBCOMMAND.into()])
}

#[derive(Default)]
pub(crate) struct Leashes(RefCell<FxHashMap<TaskId, mpsc::WeakSender<Vec<u8>>>>);

pub(super) struct Leash {
    socket: Rc<UnixStream>,
    _frames: mpsc::Sender<Vec<u8>>,
}

impl Leashes {
    /// Also returns the shepherd's end.
    pub(super) fn tie(&self, briefing: &Briefing) -> io::Result<(Leash, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        let (socket, (frames, mut queue)) = (Rc::new(ours), mpsc::channel(NOTICES));
        let _ = frames.try_send(link::frame(briefing));
        let mut all = self.0.borrow_mut();
        all.retain(|_, frames| frames.strong_count() > 0);
        all.insert(briefing.attempt.task, frames.downgrade());
        let writer = socket.clone();
        tokio::task::spawn_local(async move {
            while let Some(frame) = queue.recv().await
                && write_all(&writer, &frame).await.is_ok()
            {}
        });
        Ok((Leash { socket, _frames: frames }, theirs.into_std()?.into()))
    }

    pub(crate) fn notify(&self, task: TaskId, notice: &BString) {
        if let Some(frames) = self.0.borrow().get(&task).and_then(mpsc::WeakSender::upgrade) {
            let _ = frames.try_send(link::frame(notice));
        }
    }
}

impl Leash {
    /// Once the shepherd has ended.
    pub(super) fn last_word(&self) -> Option<Trouble> {
        let mut bytes = vec![0; LONGEST_LAST_WORD];
        let length = rustix::io::read(&*self.socket, &mut bytes).ok()?;
        link::decode(&mut &bytes[..length]).ok()
    }
}

async fn write_all(socket: &UnixStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let write = || Ok(rustix::io::write(socket, bytes)?);
        bytes = &bytes[socket.async_io(tokio::io::Interest::WRITABLE, write).await?..];
    }
    Ok(())
}
