//! Workers that start no process. They speak the real protocol over real sockets, so that the core
//! can be measured alone.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use coaster_protocol::access::Access;
use coaster_protocol::dial::dial;
use coaster_protocol::link::{self, Caller, Link};
use coaster_protocol::{Exit, FromWorker, Grant, Hello, Outcome, Report, ToWorker, WorkerId};
use tokio::sync::{Semaphore, watch};

const CORES: u32 = 8;
const DIALS_AT_ONCE: usize = 64;

struct Crowd {
    size: u32,
    on_arrival: Box<dyn Fn()>,
    welcomed: Cell<u32>,
    /// Tasks are held until all have come, so that the rate is that of the whole crowd.
    began: watch::Sender<Option<Instant>>,
    unanswered: Cell<u64>,
    ended: watch::Sender<Option<Instant>>,
}

/// Serves a manual site, and returns the time from the last worker's arrival to the last result.
/// `on_arrival` is called before that time begins. The workers go on until they are dismissed.
pub async fn serve(
    access: &Access,
    workers: u32,
    tasks: u64,
    on_arrival: impl Fn() + 'static,
) -> io::Result<Duration> {
    let (owner, key) = (access.owner()?.1, access.key()?);
    let crowd = Rc::new(Crowd {
        size: workers,
        on_arrival: Box::new(on_arrival),
        welcomed: Cell::new(0),
        began: watch::Sender::new(None),
        unanswered: Cell::new(tasks),
        ended: watch::Sender::new(None),
    });
    let dials = Rc::new(Semaphore::new(DIALS_AT_ONCE));
    let mut fake_workers = tokio::task::JoinSet::new();
    for number in 1..=workers {
        let (owner, key, crowd, dials) = (owner.clone(), key.clone(), crowd.clone(), dials.clone());
        fake_workers.spawn_local(async move {
            let turn = dials.acquire().await;
            let (link, _) = dial(&owner, &key).await?;
            drop(turn);
            obey(number, link, &crowd).await
        });
    }
    let mut ended = crowd.ended.subscribe();
    tokio::select! {
        biased;
        _ = ended.wait_for(Option::is_some) => {}
        first = fake_workers.join_next() => return Err(io::Error::other(format!("a worker ended: {first:?}"))),
    }
    fake_workers.detach_all();
    let span = crowd.ended.borrow().zip(*crowd.began.borrow());
    Ok(span.map(|(ended, began)| ended - began).unwrap_or_default())
}

async fn obey(number: u32, Link { mut reader, mut writer }: Link, crowd: &Crowd) -> io::Result<()> {
    let hello = Hello {
        worker: WorkerId(number.into()),
        pilot: None,
        site: None,
        node: format!("fake{number}"),
        is_node_named: true,
        is_apart: false,
        grant: Grant {
            cores: Some(CORES),
            affinity: CORES,
            machine_memory: 1 << 40,
            ..Grant::default()
        },
        time_left: None,
        holding: Vec::new(),
        layouts: Vec::new(),
        acknowledged: 0,
    };
    link::send(&mut writer, &Caller::Worker(Box::new(hello))).await?;
    let (mut began, mut results, mut held) = (crowd.began.subscribe(), Vec::new(), 0);
    let mut has_begun = false;
    loop {
        let messages = tokio::select! {
            messages = reader.receive_batch() => messages?,
            _ = began.wait_for(Option::is_some), if !has_begun => {
                has_begun = true;
                Vec::new()
            }
        };
        let mut frames = Vec::new();
        for message in messages {
            match message {
                ToWorker::Welcome { .. } => {
                    crowd.welcomed.set(crowd.welcomed.get() + 1);
                    if crowd.welcomed.get() == crowd.size {
                        (crowd.on_arrival)();
                        crowd.began.send_replace(Some(Instant::now()));
                    }
                }
                ToWorker::Run(assignment) => {
                    let outcome = Outcome { exit: Some(Exit::Code(0)), ..Outcome::default() };
                    link::encode(
                        &FromWorker::Report(Report::Finished(assignment.attempt, outcome)),
                        &mut results,
                    );
                    held += 1;
                }
                ToWorker::Recall(_) => link::encode(&FromWorker::Returned(Vec::new()), &mut frames),
                ToWorker::Ping => link::encode(&FromWorker::Pong, &mut frames),
                ToWorker::Dismiss => return link::send(&mut writer, &FromWorker::Leaving).await,
                _ => {}
            }
        }
        if has_begun && held > 0 {
            frames.splice(..0, std::mem::take(&mut results));
            crowd.unanswered.set(crowd.unanswered.get() - std::mem::take(&mut held));
            if crowd.unanswered.get() == 0 {
                crowd.ended.send_replace(Some(Instant::now()));
            }
        }
        if !frames.is_empty() {
            link::write(&mut writer, &frames).await?;
        }
    }
}
