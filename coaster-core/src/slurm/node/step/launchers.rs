//! The tasks that `srun` does not start itself: those on other nodes, which it reaches as the pilot
//! does, and the ranks of an MPI program, which only that MPI's launcher can join together.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;
use std::rc::Rc;

use bstr::ByteSlice;
use coaster_engine::text::quote_bytes;
use coaster_protocol::access::Access;
use coaster_protocol::link::{self, Key, Link};
use coaster_protocol::{Member, Size, WorkerId, World};
use coaster_service::scheduler::without_look_alikes;
use coaster_worker::WorldFiles;
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::sync::{Notify, broadcast, mpsc};
use tokio::task::{JoinSet, spawn_local};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::slurm::failure::Result;
use crate::slurm::node::deputy::{self, ANY_RANK, Report, Word};
use crate::slurm::node::desk::Grant;
use crate::slurm::node::tasks::{CHUNKS_BEHIND, Chunk, Event, Orders};
use crate::slurm::node::variables::{Environment, describes_a_job};

/// For a caller that has yet to show the key.
const HANDSHAKE_LIMIT: std::time::Duration = std::time::Duration::from_secs(20);

/// `directory` is where it is to run.
pub(super) fn is_linked_to_mpi(program: &OsStr, directory: &Path) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = match program.as_bytes().contains(&b'/') {
        true => vec![directory.to_owned()],
        false => std::env::split_paths(&path).collect(),
    };
    let file = folders.iter().map(|folder| folder.join(program)).find(|file| file.is_file());
    // A launcher is linked to its library's lower layers only.
    let listed = file.and_then(|file| std::process::Command::new("ldd").arg(file).output().ok());
    listed.is_some_and(|listed| {
        ["libmpi.so", "libmpich", "libmpi_"].iter().any(|it| listed.stdout.contains_str(it))
    })
}

/// A launcher has ended, and all that its deputies said has been heard.
pub(super) struct End {
    pub(super) ranks: Range<u32>,
    pub(super) code: u8,
    /// An MPI launcher ends its deputies when the program aborts, and another never does.
    pub(super) is_mpi: bool,
}

pub(super) struct Abroad {
    /// For the chunks of stdin.
    pub(super) inputs: Vec<mpsc::Sender<Chunk>>,
    launchers: JoinSet<End>,
    is_given_up: CancellationToken,
    _files: (WorldFiles, tempfile::TempDir),
}

/// What waits for a deputy that has yet to call.
struct Post {
    ranks: Range<u32>,
    chunks: mpsc::Receiver<Chunk>,
    signals: broadcast::Receiver<i32>,
}

struct Reception {
    key: Key,
    orders: Orders,
    /// By their first ranks.
    posts: RefCell<BTreeMap<u32, Post>>,
    events: mpsc::Sender<Event>,
}

impl Abroad {
    pub(super) async fn start(
        orders: &Orders,
        Grant { job, .. }: &Grant,
        job_folder: &Path,
        is_mpi: bool,
        signals: &broadcast::Sender<i32>,
        events: &mpsc::Sender<Event>,
    ) -> Result<Abroad> {
        let listener =
            coaster_service::listen(orders.seats.iter().any(|(seat, _)| seat.node > 0), &[], None)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let deputy = deputy::command(&job.access, listener.local_addr()?.port())?;
        let folder = tempfile::tempdir_in(job_folder)?;
        let files = WorldFiles::write(folder.path(), &world(orders), &job.launching)?;
        let (mut commands, mut deputies) = (Vec::<(Vec<OsString>, _)>::new(), Vec::new());
        let all = 0..orders.ranks().last().map_or(0, |ranks| ranks.end);
        if is_mpi {
            // The launcher looks among its first words for the program, to tell its MPI.
            let words = deputy.into_iter().chain([ANY_RANK.into(), orders.command[0].clone()]);
            commands.push((
                [files.mpirun_script().into()].into_iter().chain(words).collect(),
                all.clone(),
            ));
            deputies.extend(all.map(|rank| rank..rank + 1));
        } else {
            for (ranks, (_, node)) in
                orders.ranks().zip(&orders.seats).filter(|(_, (seat, _))| seat.node > 0)
            {
                let words = deputy.iter().map(|word| quote_bytes(word.as_bytes()));
                let mut line = bstr::join(" ", words);
                line.extend(format!(" {}..{}", ranks.start, ranks.end).bytes());
                let words = [
                    files.reach_script().into(),
                    (&node.name).into(),
                    OsStr::from_bytes(&line).into(),
                ];
                commands.push((words.into(), ranks.clone()));
                deputies.push(ranks);
            }
        }
        let (mut inputs, mut posts) = (Vec::new(), BTreeMap::new());
        for ranks in deputies {
            let (input, chunks) = mpsc::channel(CHUNKS_BEHIND);
            inputs.extend(ranks.clone().any(|rank| orders.reads_input(rank)).then_some(input));
            posts.insert(ranks.start, Post { ranks, chunks, signals: signals.subscribe() });
        }
        let (key, posts) = (Access(job.access.clone()).key()?, RefCell::new(posts));
        let reception =
            Rc::new(Reception { key, orders: orders.clone(), posts, events: events.clone() });
        spawn_local(async move {
            while let Ok((socket, _)) = listener.accept().await {
                spawn_local(reception.clone().attend(socket));
            }
        });

        let mut variables = Environment::current();
        variables.take(describes_a_job);
        variables.add(job.pilots.clone());
        variables.put("PATH", without_look_alikes(variables.get("PATH").unwrap_or_default()));
        if orders.seats[0].0.node > 0 {
            variables.set("COASTER_ELSEWHERE", 1);
        }
        let (mut launchers, is_given_up) = (JoinSet::new(), CancellationToken::new());
        for (words, ranks) in commands {
            let mut command = Command::new("/bin/bash");
            command.args(words).env_clear().envs(variables.iter()).current_dir(&orders.directory);
            // A signal to our group is for the tasks, and would end a launcher.
            let mut child =
                command.stdin(Stdio::null()).process_group(0).kill_on_drop(true).spawn()?;
            let is_given_up = is_given_up.clone();
            launchers.spawn_local(async move {
                let patience = async {
                    is_given_up.cancelled().await;
                    tokio::time::sleep(coaster_protocol::KILL_GRACE).await;
                };
                let code = tokio::select! {
                    status = child.wait() => status.ok().and_then(|it| it.code()),
                    () = patience => None,
                };
                End { ranks, code: code.map_or(1, |code| code as u8), is_mpi }
            });
        }
        Ok(Abroad { inputs, launchers, is_given_up, _files: (files, folder) })
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.launchers.is_empty()
    }

    pub(super) async fn next_end(&mut self) -> Option<End> {
        self.launchers.join_next().await?.ok()
    }

    /// Launchers that do not end soon are killed.
    pub(super) fn give_up(&mut self) {
        self.is_given_up.cancel();
    }
}

fn world(orders: &Orders) -> World {
    let members = orders.seats.iter().map(|(seat, node)| Member {
        worker: WorkerId(0),
        node: node.name.clone(),
        ranks: seat.tasks,
        size: Size { gpus: node.gpus, ..Size::default() },
    });
    let first = &orders.seats[0].0;
    World { cores_per_rank: (first.cpus / first.tasks).max(1), members: members.collect() }
}

impl Reception {
    async fn attend(self: Rc<Self>, socket: TcpStream) -> io::Result<()> {
        let Link { mut reader, mut writer } =
            timeout(HANDSHAKE_LIMIT, self.key.accept(socket)).await??;
        let ranks: Range<u32> = reader.receive().await?;
        // A launcher that gives two deputies one rank leaves another without, which fails the step.
        let post = self.posts.borrow_mut().remove(&ranks.start).filter(|post| post.ranks == ranks);
        let Some(Post { mut chunks, mut signals, .. }) = post else { return Ok(()) };
        link::send(&mut writer, &self.orders).await?;
        let fed = Notify::new();
        let speak = async {
            let mut may_feed = true;
            loop {
                let word = tokio::select! {
                    Ok(number) = signals.recv() => Word::Signal(number),
                    chunk = chunks.recv(), if may_feed => Word::Input(chunk.as_deref().unwrap_or_default().into()),
                    () = fed.notified() => {
                        may_feed = true;
                        continue;
                    }
                };
                may_feed &= matches!(word, Word::Signal(_));
                link::send(&mut writer, &word).await?;
            }
        };
        let listen = async {
            let mut left = ranks.len();
            while left > 0 {
                match reader.receive().await? {
                    Report::Fed => fed.notify_one(),
                    Report::Event(event) => {
                        left -= usize::from(matches!(event, Event::Ended(..)));
                        let _ = self.events.send(event).await;
                    }
                }
            }
            Ok(())
        };
        tokio::select! { end = speak => end, end = listen => end }
    }
}
