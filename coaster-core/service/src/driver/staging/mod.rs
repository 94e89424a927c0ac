//! The core's end of `staging = "copy"`: offering tasks' inputs, and putting their outputs in place.

mod placing;

use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use coaster_engine::task::Task;
use coaster_engine::{Copying, Event};
use coaster_protocol::files::{self, Entry, Transfer, about, as_path, stays_inside};
use coaster_protocol::transfer::{Fetcher, FileSource, blocking};
use coaster_protocol::{AttemptId, ToWorker, WorkerId};
use futures_util::{StreamExt, TryStreamExt, stream};
use placing::put_in_place;
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use super::gateway::Gateways;
use crate::net::inbox::{Inbox, Input};
use crate::net::queues::post;

const LISTING_BACKLOG: usize = 1 << 16;

pub(super) struct Stager {
    inbox: Inbox,
    source: FileSource,
    /// One for each site, since each has its own link.
    fetchers: Vec<Rc<Fetcher<WorkerId>>>,
    to_list: mpsc::Sender<Copying>,
}

impl Stager {
    pub(super) fn new(Gateways { all, inbox, source, .. }: &Gateways) -> Stager {
        let (to_list, queue) = mpsc::channel(LISTING_BACKLOG);
        spawn_local(list_inputs(queue, source.clone(), inbox.clone()));
        let fetcher = |inbox: Inbox| {
            Rc::new(Fetcher::new(move |worker, ask| {
                inbox.post(Input::Send(worker, ToWorker::Transfer(ask)))
            }))
        };
        let fetchers = all.iter().map(|_| fetcher(inbox.clone())).collect();
        Stager { inbox: inbox.clone(), source: source.clone(), fetchers, to_list }
    }

    pub(super) fn list_inputs(&self, copying: Copying) {
        post(&self.to_list, copying);
    }

    pub(super) fn deliver(&self, Copying { site, worker, task }: Copying, outputs: Vec<Entry>) {
        let (fetcher, inbox) = (self.fetchers[site.0].clone(), self.inbox.clone());
        spawn_local(async move {
            let result = bring_back(&fetcher, worker, &task, outputs).await;
            inbox.tell(Event::Delivered(worker, task.id, result)).await;
        });
    }

    /// Takes what is for the stager alone, and returns what is for the engine.
    #[inline]
    pub(super) fn intercept(&self, event: Event) -> Option<Event> {
        use coaster_protocol::FromWorker::Transfer as Sent;
        match event {
            Event::Received(worker, Sent(Transfer::Fetch { id, blob, offset })) => {
                let (source, inbox) = (self.source.clone(), self.inbox.clone());
                spawn_local(async move {
                    let piece = Transfer::Piece { id, bytes: source.read(blob, offset).await };
                    inbox.send(Input::Send(worker, ToWorker::Transfer(piece))).await;
                });
            }
            Event::Received(_, Sent(Transfer::Piece { id, bytes })) => {
                self.fetchers.iter().find(|fetcher| fetcher.awaits(id))?.answered(id, bytes);
            }
            Event::Connected(ref hello) => {
                self.fetchers.iter().for_each(|fetcher| fetcher.ask_again(hello.worker));
                return Some(event);
            }
            _ => return Some(event),
        }
        None
    }

    pub(super) fn give_up(&self, worker: WorkerId) {
        self.fetchers.iter().for_each(|fetcher| fetcher.give_up(worker));
    }
}

async fn list_inputs(mut queue: mpsc::Receiver<Copying>, source: FileSource, inbox: Inbox) {
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, 64).await > 0 {
        let (batch, source, inbox) = (std::mem::take(&mut batch), source.clone(), inbox.clone());
        let list = move || {
            for Copying { worker, task, .. } in batch {
                let declared = task.program.files.as_ref().map_or(&[][..], |files| &files.inputs);
                let attempt = AttemptId { task: task.id, number: task.history.attempts };
                inbox.send_blocking(Input::Send(
                    worker,
                    ToWorker::Inputs(attempt, source.list(&task.directory(), declared)),
                ));
            }
        };
        let _ = tokio::task::spawn_blocking(list).await;
    }
}

/// Everything is fetched into a hidden folder beside its place, and only then moved there.
async fn bring_back(
    fetcher: &Fetcher<WorkerId>,
    worker: WorkerId,
    task: &Task,
    outputs: Vec<Entry>,
) -> files::Result<()> {
    let declared: Vec<PathBuf> = task
        .program
        .files
        .iter()
        .flat_map(|files| &files.outputs)
        .map(|path| as_path(path).components().filter(|part| part.as_os_str() != ".").collect())
        .collect();
    let is_declared =
        |path: &&Path| stays_inside(path) && declared.iter().any(|output| path.starts_with(output));
    if let Some(path) =
        outputs.iter().map(|entry| as_path(&entry.path)).find(|path| !is_declared(path))
    {
        return Err(about(path)("the worker sent it, but the task does not declare it"));
    }
    let (root, entries) = (task.directory(), outputs.clone());
    let (root, draft) = blocking(move || {
        let root = root.canonicalize().map_err(about(&root))?;
        // The files get their own modes only at the end.
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let draft = tempfile::Builder::new()
            .prefix(".coaster-")
            .permissions(private)
            .tempdir_in(&root)
            .map_err(about(&root))?;
        for entry in &entries {
            let path = draft.path().join(as_path(&entry.path));
            let folder = path.parent().filter(|_| entry.content.is_some()).unwrap_or(&path);
            fs::create_dir_all(folder).map_err(about(folder))?;
        }
        Ok((root, draft))
    })
    .await?;
    let downloads = outputs.iter().filter_map(|entry| Some((entry, entry.content.as_ref()?))).map(
        async |(entry, blob)| {
            let path = draft.path().join(as_path(&entry.path));
            let file = fetcher.download(worker, blob, &path, drop).await?;
            // The result must not reach the disk before its files.
            blocking(move || file.sync_data().map_err(about(&path))).await
        },
    );
    let fetched = stream::iter(downloads).buffer_unordered(64).try_collect::<()>().await;
    // Dropping the draft removes it, which is not for this thread.
    blocking(move || fetched.and_then(|()| put_in_place(draft.path(), &root, &outputs))).await
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use coaster_engine::task::QueueKey;
    use coaster_protocol::{Command, Context, Files, Program, TaskId};

    use super::*;

    #[tokio::test]
    async fn a_worker_cannot_send_what_the_task_does_not_declare() {
        let root = tempfile::tempdir().unwrap();
        let files = Some(Box::new(Files { inputs: Vec::new(), outputs: vec!["out".into()] }));
        let task = Task {
            id: TaskId(1),
            queue: QueueKey(0),
            position: Default::default(),
            requirements: Arc::default(),
            program: Arc::new(Program { files, ..Program::new(Command::Argv(Vec::new())) }),
            context: Arc::new(Context {
                directory: root.path().to_str().unwrap().into(),
                ..Context::default()
            }),
            history: Default::default(),
        };
        let elsewhere = format!("{}/absolute", root.path().display());
        for (path, is_taken) in [
            ("out/../escaped", false),
            (&elsewhere, false),
            ("outer", false),
            ("", false),
            ("out/a", true),
        ] {
            let sent = vec![Entry { path: path.into(), mode: 0o755, content: None }];
            assert_eq!(
                bring_back(&Fetcher::new(|_, _| ()), WorkerId(1), &task, sent).await.is_ok(),
                is_taken,
                "{path}"
            );
            assert_eq!(fs::read_dir(root.path()).unwrap().count(), usize::from(is_taken));
        }
    }
}
