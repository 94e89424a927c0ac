//! The taking end. It asks for only as much at once as the link carries without a queue building
//! up, so that heartbeats and small tasks pass a large file.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bstr::BString;
use futures_util::{StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::{PIECE, blocking};
use crate::files::{Blob, Result, Transfer, about};

const SMALLEST_WINDOW: usize = 2 * PIECE as usize;
const LARGEST_WINDOW: usize = 4 << 20;
/// The window grows while answers take less than this above the quickest one.
const TOLERATED_DELAY: Duration = Duration::from_millis(100);
/// Each download holds a file open.
const DOWNLOADS: usize = 256;

/// Fetches over one link, from peers named by `P`.
pub struct Fetcher<P> {
    send: Box<dyn Fn(P, Transfer)>,
    window: Arc<Semaphore>,
    downloads: Semaphore,
    state: RefCell<State<P>>,
}

struct State<P> {
    asked: BTreeMap<u64, Asked<P>>,
    /// A download that was waiting for the window must not ask these, and so keep its share.
    gone: BTreeSet<P>,
    last_id: u64,
    window: usize,
    quickest: Duration,
}

struct Asked<P> {
    peer: P,
    request: Transfer,
    since: Instant,
    share: OwnedSemaphorePermit,
    answer: oneshot::Sender<Result<BString>>,
}

impl<P: Copy + Ord> Fetcher<P> {
    pub fn new(send: impl Fn(P, Transfer) + 'static) -> Self {
        Fetcher {
            send: Box::new(send),
            window: Arc::new(Semaphore::new(SMALLEST_WINDOW)),
            downloads: Semaphore::new(DOWNLOADS),
            // An answer that was meant for an earlier process must match no request.
            state: RefCell::new(State {
                asked: BTreeMap::new(),
                gone: BTreeSet::new(),
                last_id: fastrand::u64(..1 << 62),
                window: SMALLEST_WINDOW,
                quickest: Duration::MAX,
            }),
        }
    }

    /// Writes a blob to a new file, and tells `progress` how much of it is there.
    pub async fn download(
        &self,
        peer: P,
        blob: &Arc<Blob>,
        to: &Path,
        progress: impl Fn(u64),
    ) -> Result<File> {
        let _turn = self.downloads.acquire().await;
        let requests = stream::iter((0..blob.size).step_by(PIECE as usize))
            .then(|offset| self.ask(peer, blob, offset));
        let mut pieces = std::pin::pin!(requests.buffered(LARGEST_WINDOW / PIECE as usize));
        let path = to.to_owned();
        let mut file = blocking(move || File::create_new(&path).map_err(about(&path))).await?;
        let mut written = 0;
        while let Some(piece) = pieces.next().await {
            let bytes = piece.unwrap_or(Err("the other end has gone".to_owned()))?;
            if bytes.len() as u64 != PIECE.min(blob.size - written) {
                return Err(about(to)("a piece came with the wrong length"));
            }
            written += bytes.len() as u64;
            file = blocking(move || {
                file.write_all(&bytes).map(|()| file).map_err(|error| error.to_string())
            })
            .await
            .map_err(about(to))?;
            progress(written);
        }
        Ok(file)
    }

    async fn ask(
        &self,
        peer: P,
        blob: &Arc<Blob>,
        offset: u64,
    ) -> oneshot::Receiver<Result<BString>> {
        let (answer, answered) = oneshot::channel();
        if let Ok(share) =
            self.window.clone().acquire_many_owned(PIECE.min(blob.size - offset) as u32).await
            && !self.state.borrow().gone.contains(&peer)
        {
            let mut state = self.state.borrow_mut();
            state.last_id += 1;
            let id = state.last_id;
            let request = Transfer::Fetch { id, blob: blob.clone(), offset };
            (self.send)(peer, request.clone());
            state.asked.insert(id, Asked { peer, request, since: Instant::now(), share, answer });
        }
        answered
    }

    pub fn awaits(&self, id: u64) -> bool {
        self.state.borrow().asked.contains_key(&id)
    }

    pub fn answered(&self, id: u64, bytes: Result<BString>) {
        let mut state = self.state.borrow_mut();
        let Some(Asked { since, share, answer, .. }) = state.asked.remove(&id) else { return };
        let (took, size) = (since.elapsed(), share.num_permits());
        state.quickest = state.quickest.min(took);
        if took > state.quickest + TOLERATED_DELAY {
            if state.window >= SMALLEST_WINDOW + size {
                state.window -= size;
                share.forget();
            }
        } else if state.window < LARGEST_WINDOW && self.window.available_permits() < PIECE as usize
        {
            state.window += size;
            self.window.add_permits(size);
        }
        let _ = answer.send(bytes);
    }

    /// For a new connection, since the old one lost what was under way.
    pub fn ask_again(&self, peer: P) {
        let state = self.state.borrow();
        state
            .asked
            .values()
            .filter(|asked| asked.peer == peer)
            .for_each(|asked| (self.send)(peer, asked.request.clone()));
    }

    pub fn give_up(&self, peer: P) {
        let mut state = self.state.borrow_mut();
        state.gone.insert(peer);
        state.asked.retain(|_, asked| asked.peer != peer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transfer::FileSource;

    #[tokio::test]
    async fn a_peer_that_goes_in_mid_download_leaves_the_window_to_the_others() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("big"), vec![0; 1 << 20]).unwrap();
        let mut listed = FileSource::new().unwrap().list(folder.path(), &["big".into()]).unwrap();
        let blob = listed.pop().unwrap().content.unwrap();
        let (asks, mut asked) = tokio::sync::mpsc::channel(4096);
        let fetcher = Fetcher::new(move |peer: u8, _| asks.try_send(peer).unwrap());
        let copy = folder.path().join("copy");
        let (download, ()) = tokio::join!(fetcher.download(1, &blob, &copy, drop), async {
            fetcher.give_up(asked.recv().await.unwrap());
        });
        assert_eq!(download.unwrap_err(), "the other end has gone");
        assert_eq!(fetcher.window.available_permits(), SMALLEST_WINDOW);
    }
}
