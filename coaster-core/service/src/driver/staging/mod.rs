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

use crate::driver::{Handle, Inbox, Input};

pub(super) struct Stager {
    handle: Handle,
    shelf: FileSource,
    /// One for each site, since each has its own link.
    fetchers: Vec<Rc<Fetcher<WorkerId>>>,
    to_list: mpsc::UnboundedSender<Copying>,
}

impl Stager {
    pub(super) fn new(Inbox { handle, shelf, .. }: &Inbox, sites: usize) -> Stager {
        let (to_list, queue) = mpsc::unbounded_channel();
        spawn_local(list_inputs(queue, shelf.clone(), handle.clone()));
        let fetcher = |handle: Handle| {
            Rc::new(Fetcher::new(move |worker, transfer| {
                handle.input(Input::Send(worker, ToWorker::Transfer(transfer)))
            }))
        };
        Stager {
            handle: handle.clone(),
            shelf: shelf.clone(),
            fetchers: vec![handle.clone(); sites].into_iter().map(fetcher).collect(),
            to_list,
        }
    }

    pub(super) fn offer(&self, copying: Copying) {
        let _ = self.to_list.send(copying);
    }

    pub(super) fn deliver(&self, Copying { site, worker, task }: Copying, outputs: Vec<Entry>) {
        let (fetcher, handle) = (self.fetchers[site.0].clone(), self.handle.clone());
        spawn_local(async move {
            handle.send(Event::Delivered(
                worker,
                task.id,
                bring_back(&fetcher, worker, &task, outputs).await,
            ))
        });
    }

    /// Takes what is for the stager alone, and returns what is for the engine.
    pub(super) fn intercept(&self, event: Event) -> Option<Event> {
        use coaster_protocol::FromWorker::Transfer as Sent;
        match event {
            Event::Received(worker, Sent(Transfer::Fetch { id, blob, offset })) => {
                let (shelf, handle) = (self.shelf.clone(), self.handle.clone());
                spawn_local(async move {
                    let piece = Transfer::Piece { id, bytes: shelf.read(blob, offset).await };
                    handle.input(Input::Send(worker, ToWorker::Transfer(piece)));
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

async fn list_inputs(
    mut queue: mpsc::UnboundedReceiver<Copying>,
    shelf: FileSource,
    handle: Handle,
) {
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, 64).await > 0 {
        let (batch, shelf, handle) = (std::mem::take(&mut batch), shelf.clone(), handle.clone());
        let list = move || {
            for Copying { worker, task, .. } in batch {
                let declared = task.program.files.as_ref().map_or(&[][..], |files| &files.inputs);
                let attempt = AttemptId { task: task.id, number: task.history.attempts };
                handle.input(Input::Send(
                    worker,
                    ToWorker::Inputs(attempt, shelf.list(&task.directory(), declared)),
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
    stream::iter(downloads).buffer_unordered(64).try_collect::<()>().await?;
    blocking(move || put_in_place(draft.path(), &root, &outputs)).await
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
            program: Arc::new(Program {
                command: Command::Argv(Vec::new()),
                cwd: None,
                env: Vec::new(),
                files,
            }),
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
