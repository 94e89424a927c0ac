//! Workers that start no process. They speak the real protocol over real sockets, so that the core
//! can be measured alone.

use std::cell::Cell;
use std::io;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::{Duration, Instant};

use coaster_protocol::access::Access;
use coaster_protocol::dial::dial;
use coaster_protocol::link::{self, Caller, Link};
use coaster_protocol::relay::{ConnectionId, Down, Up};
use coaster_protocol::{
    Exit, FromWorker, Grant, Hello, Outcome, Report, Route, ToWorker, WorkerId,
};
use coaster_worker::Dialler;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

const CORES: u32 = 8;
const DIALS_AT_ONCE: usize = 64;
const PER_TRUNK: u32 = 256;

#[derive(Clone, Copy)]
pub enum Links {
    /// Each worker dials as a real one does, and opens a real relay if the core says so.
    Real,
    /// Only the relays' links to the core are real, and no socket lies behind them.
    TrunksAlone,
}

struct Crowd {
    access: Access,
    size: u32,
    on_arrival: Box<dyn Fn()>,
    dials: Semaphore,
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
    (workers, links): (u32, Links),
    tasks: u64,
    on_arrival: impl Fn() + 'static,
) -> io::Result<Duration> {
    let crowd = Rc::new(Crowd {
        access: access.clone(),
        size: workers,
        on_arrival: Box::new(on_arrival),
        dials: Semaphore::new(DIALS_AT_ONCE),
        welcomed: Cell::new(0),
        began: watch::Sender::new(None),
        unanswered: Cell::new(tasks),
        ended: watch::Sender::new(None),
    });
    let mut all = JoinSet::new();
    let step = if let Links::Real = links { 1 } else { PER_TRUNK };
    for first in (1..=workers).step_by(step as usize) {
        match links {
            Links::Real => all.spawn_local(one_worker(first, crowd.clone())),
            Links::TrunksAlone => {
                all.spawn_local(one_trunk(first..=workers.min(first + step - 1), crowd.clone()))
            }
        };
    }
    let mut ended = crowd.ended.subscribe();
    tokio::select! {
        biased;
        _ = ended.wait_for(Option::is_some) => {}
        first = all.join_next() => return Err(io::Error::other(format!("a worker ended: {first:?}"))),
    }
    all.detach_all();
    let span = crowd.ended.borrow().zip(*crowd.began.borrow());
    Ok(span.map(|(ended, began)| ended - began).unwrap_or_default())
}

fn hello(number: u32, route: Route) -> Box<Hello> {
    Box::new(Hello {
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
        route,
        number: 0,
    })
}

impl Crowd {
    fn answer(&self, message: ToWorker) -> Option<FromWorker> {
        match message {
            ToWorker::Welcome { .. } => {
                self.welcomed.update(|count| count + 1);
                if self.welcomed.get() == self.size {
                    (self.on_arrival)();
                    self.began.send_replace(Some(Instant::now()));
                }
                None
            }
            ToWorker::Run(assignment) => {
                let outcome = Outcome { exit: Some(Exit::Code(0)), ..Outcome::default() };
                Some(FromWorker::Report(Report::Finished(assignment.attempt, outcome)))
            }
            ToWorker::Recall(_) => Some(FromWorker::Returned(Vec::new())),
            ToWorker::Ping => Some(FromWorker::Pong),
            ToWorker::Dismiss => Some(FromWorker::Leaving),
            _ => None,
        }
    }

    /// Counts it, if it is a result.
    fn sends(&self, answer: &FromWorker) {
        if let FromWorker::Report(_) = answer {
            self.unanswered.update(|count| count - 1);
            if self.unanswered.get() == 0 {
                self.ended.send_replace(Some(Instant::now()));
            }
        }
    }

    /// Answers what comes, until `count` workers have left. `split` says whom a message is for, and
    /// `encode` writes one worker's answers.
    async fn obey<T: serde::de::DeserializeOwned, Id: Copy + PartialEq>(
        &self,
        Link { reader, writer }: &mut Link,
        (mut messages, mut count): (Vec<T>, usize),
        split: impl Fn(T) -> Option<(Id, ToWorker)>,
        encode: impl Fn(Id, Vec<FromWorker>, &mut Vec<u8>),
    ) -> io::Result<()> {
        let (mut began, mut has_begun, mut held) = (self.began.subscribe(), false, Vec::new());
        loop {
            let asked = messages.into_iter().filter_map(&split);
            held.extend(asked.filter_map(|(id, message)| Some((id, self.answer(message)?))));
            let is_due = |(_, it): &mut _| has_begun || !matches!(it, FromWorker::Report(_));
            let (mut due, mut frames) = (held.extract_if(.., is_due).peekable(), Vec::new());
            while let Some((id, first)) = due.next() {
                let mut answers = vec![first];
                answers.extend(std::iter::from_fn(|| Some(due.next_if(|it| it.0 == id)?.1)));
                answers.iter().for_each(|answer| self.sends(answer));
                count -= answers.iter().filter(|it| **it == FromWorker::Leaving).count();
                encode(id, answers, &mut frames);
            }
            drop(due);
            held.shrink_to_fit();
            link::write(writer, &frames).await?;
            if count == 0 {
                return Ok(());
            }
            messages = tokio::select! {
                messages = reader.receive_batch() => messages?,
                _ = began.wait_for(Option::is_some), if !has_begun => {
                    has_begun = true;
                    Vec::new()
                }
            };
        }
    }
}

async fn one_worker(number: u32, crowd: Rc<Crowd>) -> io::Result<()> {
    let turn = crowd.dials.acquire().await;
    let dialler = Dialler::new(crowd.access.clone(), false, &crowd.access.0);
    let (mut link, first) = loop {
        let dialled = dialler.dial().await;
        let (mut link, route) = dialled.map_err(|why| io::Error::other(format!("{why:?}")))?;
        link::send(&mut link.writer, &Caller::Worker(hello(number, route))).await?;
        match link.reader.receive().await? {
            ToWorker::Redirect(to) => dialler.redirect(&to),
            first => break (link, first),
        }
    };
    drop(turn);
    let encode = |(), answers: Vec<_>, frames: &mut _| {
        answers.iter().for_each(|answer| link::encode(answer, frames));
    };
    crowd.obey(&mut link, (vec![first], 1), |message| Some(((), message)), encode).await?;
    drop(link);
    dialler.see_relay_out().await;
    Ok(())
}

async fn one_trunk(numbers: RangeInclusive<u32>, crowd: Rc<Crowd>) -> io::Result<()> {
    let turn = crowd.dials.acquire().await;
    let (mut link, _) = dial(&crowd.access.owner()?.1, &crowd.access.key()?).await?;
    drop(turn);
    let mut frames = link::frame(&Caller::Relay);
    for number in numbers.clone() {
        link::encode(&Up::Opened(ConnectionId::next(), hello(number, Route::Relayed)), &mut frames);
    }
    link::write(&mut link.writer, &frames).await?;
    link.reader.read_much_at_once();
    let split = |down| if let Down::Message(to, it) = down { Some((to, it)) } else { None };
    let encode = |id, answers, frames: &mut _| link::encode(&Up::Messages(id, answers), frames);
    crowd.obey(&mut link, (Vec::new(), numbers.count()), split, encode).await
}
