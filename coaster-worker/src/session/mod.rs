//! The connection to the core: it dials when told to, reads messages, and writes what is due.

mod dial;
mod relay;

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use coaster_protocol::link::{Caller, Link, encode};
use coaster_protocol::{Hello, Route, ToWorker};
pub use dial::Dialler;
use futures_util::future::LocalBoxFuture;
use tokio::io::AsyncWrite;

use crate::shared::Shared;
use crate::state::DialFailure;

pub(crate) enum Session<'a> {
    Down,
    Dialling(LocalBoxFuture<'a, Result<(Link, Route), DialFailure>>),
    Up(Box<Link>, Outgoing),
}

pub(crate) enum News {
    Dialled(Result<(Box<Link>, Route), DialFailure>),
    Received(Vec<ToWorker>),
    Broken(io::Error),
}

impl<'a> Session<'a> {
    pub(crate) fn dial(dialler: &'a Dialler) -> Session<'a> {
        Session::Dialling(Box::pin(dialler.dial()))
    }

    pub(crate) fn open(link: Box<Link>, hello: Hello) -> Session<'a> {
        let mut frames = Vec::new();
        encode(&Caller::Worker(Box::new(hello)), &mut frames);
        Session::Up(link, Outgoing { frames, written: 0 })
    }

    /// Writes while it waits. It can be dropped at any moment, and loses nothing.
    pub(crate) async fn next(&mut self, shared: &Shared) -> News {
        let news = match self {
            Session::Down => std::future::pending().await,
            Session::Dialling(dial) => {
                News::Dialled(dial.await.map(|(link, route)| (Box::new(link), route)))
            }
            Session::Up(link, outgoing) => {
                let Link { reader, writer } = &mut **link;
                tokio::select! {
                    biased;
                    batch = reader.receive_batch() => match batch {
                        Ok(messages) => return News::Received(messages),
                        Err(error) => News::Broken(error),
                    },
                    Err(error) = poll_fn(|cx| outgoing.poll_write(cx, writer, shared)) => {
                        News::Broken(error)
                    }
                }
            }
        };
        *self = Session::Down;
        news
    }
}

pub(crate) struct Outgoing {
    frames: Vec<u8>,
    written: usize,
}

impl Outgoing {
    /// Ready only with an error. With nothing to send it asks for no wake-up: the driver polls it
    /// after every change to the state.
    fn poll_write(
        &mut self,
        cx: &mut Context,
        writer: &mut (impl AsyncWrite + Unpin),
        shared: &Shared,
    ) -> Poll<io::Result<()>> {
        let mut writer = Pin::new(writer);
        loop {
            if self.frames.is_empty() {
                shared.take_frames(&mut self.frames)?;
                if self.frames.is_empty() {
                    return Poll::Pending;
                }
            }
            while self.written < self.frames.len() {
                match ready!(writer.as_mut().poll_write(cx, &self.frames[self.written..]))? {
                    0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    count => self.written += count,
                }
            }
            ready!(writer.as_mut().poll_flush(cx))?;
            self.frames.clear();
            self.written = 0;
        }
    }
}
