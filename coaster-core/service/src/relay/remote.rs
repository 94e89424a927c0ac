//! The core's end of the link to a relay. It keeps the link up, and makes the relay's workers look
//! like any others.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use coaster_engine::problem::{Problem, Result};
use coaster_engine::site::{SchedulerKind, Site};
use coaster_engine::{Event, SiteId};
use coaster_protocol::HEARTBEAT;
use coaster_protocol::link::Reader;
use coaster_protocol::relay::{Outgoing, TRUNK_BACKLOG, pump};
use coaster_protocol::threads::{Outlet, Receiver};
use tokio::io::AsyncRead;
use tokio::sync::{Notify, OnceCell, mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::prompts;
use super::ssh::{self, Connection, Failure};
use super::wire::{FromRelay, LINK_SILENCE, Setup, ToRelay};
use crate::agent::calls::{Call, Response};
use crate::config::Settings;
use crate::net::inbox::Inbox;
use crate::net::trunk::Trunk;

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

const RECONNECTING: &str = "its tasks go on while coaster reconnects";
const NO_SCHEDULER: &str = "no scheduler was found there, so tasks run on the host itself\n  \
    help: let your login scripts load its module, or set scheduler = \"local\" if there is none";

type Sender = Outlet<Outgoing<ToRelay>>;

/// What is to be written to a link, and the workers behind it.
type Traffic = (Receiver<Outgoing<ToRelay>>, Trunk<ToRelay>);

pub(crate) struct Remote {
    id: SiteId,
    site: Site,
    finds_scheduler: bool,
    setup: RefCell<Setup>,
    /// The run's directory, as a shell word for hints.
    dir: String,
    inbox: Inbox,
    first_login: OnceCell<Result<()>>,
    /// Where `coaster login` hands in its connection.
    logins: RefCell<Option<mpsc::Sender<Connection>>>,
    sender: RefCell<Option<Sender>>,
    calls: RefCell<HashMap<u64, oneshot::Sender<Response>>>,
    last_call: Cell<u64>,
    is_dismissed: Cell<bool>,
    closed: Notify,
}

impl Remote {
    pub(crate) fn new(
        id: SiteId,
        settings: &Settings,
        (run, dir): (&str, &str),
        key: &str,
        inbox: &Inbox,
    ) -> Result<Remote> {
        Ok(Remote {
            id,
            site: settings.site()?,
            finds_scheduler: settings.leaves_scheduler_open(),
            dir: dir.to_owned(),
            setup: RefCell::new(Setup {
                name: format!("{run}{}", settings.name),
                key: key.to_owned(),
                site: serde_json::to_string(settings)?,
            }),
            inbox: inbox.clone(),
            first_login: OnceCell::new(),
            logins: RefCell::default(),
            sender: RefCell::default(),
            calls: RefCell::default(),
            last_call: Cell::new(0),
            is_dismissed: Cell::new(false),
            closed: Notify::new(),
        })
    }

    /// The one login that may prompt.
    pub(crate) async fn log_in(self: &Rc<Self>) -> Result<()> {
        let first = async || {
            let connection = self.connect(true).await.map_err(|failure| failure.problem);
            let outcome = connection.as_ref().map(drop).map_err(Problem::clone);
            let (logins, handed_in) = mpsc::channel(1);
            self.logins.replace(Some(logins));
            spawn_local(self.clone().keep_up(
                connection.ok().map(|connection| (connection, self.open_queue())),
                handed_in,
            ));
            outcome
        };
        self.first_login.get_or_init(first).await.clone()
    }

    /// Takes a socket on which an ssh is about to run, and returns that ssh's arguments.
    pub(crate) fn accept_login(&self, socket: &std::path::Path) -> Result<Vec<String>> {
        let elsewhere = |error| {
            Problem::new(error).remedy("run `coaster login` on the host where the run's core is")
        };
        let connect = || std::os::unix::net::UnixStream::connect(socket).map_err(elsewhere);
        let connection = Connection::over([connect()?, connect()?], None)?;
        self.logins
            .borrow()
            .as_ref()
            .ok_or(Problem::new("the first login is still under way"))?
            .try_send(connection)
            .or(Err(Problem::new("another login is under way")))?;
        Ok(ssh::argv(&self.site, true))
    }

    fn setup(&self) -> Setup {
        self.setup.borrow().clone()
    }

    pub(crate) fn name(&self) -> &str {
        &self.site.name
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.sender.borrow().is_some()
    }

    pub(crate) async fn call(self: &Rc<Self>, call: Call) -> Response {
        if let (Err(problem), false) = (self.log_in().await, self.is_connected()) {
            return call.failed(problem);
        }
        let (answer, answered) = oneshot::channel();
        self.last_call.set(self.last_call.get() + 1);
        if self.send(ToRelay::Call(self.last_call.get(), call.clone())) {
            self.calls.borrow_mut().insert(self.last_call.get(), answer);
        } else {
            drop(answer);
        }
        let broken = |_| call.failed(Problem::new("the ssh connection broke"));
        let mut response = answered.await.unwrap_or_else(broken);
        if let (Call::Reconfigure { settings, is_trial: false }, Response::Prepared(Ok(_))) =
            (&call, &response)
        {
            self.setup.borrow_mut().site.clone_from(settings);
        }
        if let Response::Prepared(Ok(capacity)) = &mut response
            && self.finds_scheduler
            && capacity.scheduler == SchedulerKind::Local
        {
            capacity.remarks.push(NO_SCHEDULER.to_owned());
        }
        response
    }

    pub(crate) async fn dismiss(&self, keeps_logs: bool) {
        self.is_dismissed.set(true);
        if self.send(ToRelay::Dismiss { keeps_logs }) {
            let _ = timeout(Duration::from_secs(10), self.closed.notified()).await;
        }
    }

    fn send(&self, message: ToRelay) -> bool {
        self.sender.borrow().as_ref().is_some_and(|sender| sender.send((vec![message], None)))
    }

    fn open_queue(&self) -> Traffic {
        let (sender, queue) = Outlet::new(TRUNK_BACKLOG);
        self.sender.replace(Some(sender.clone()));
        (queue, Trunk::new(self.inbox.clone(), sender))
    }

    async fn connect(&self, is_attended: bool) -> Result<Connection, Failure> {
        let turn = if is_attended { prompts::take_turn().await } else { None };
        let connection = Connection::open(&self.site, is_attended)
            .map_err(|error| Failure { problem: error.into(), is_refusal: false })?;
        let ssh = connection.client.as_ref().and_then(|client| client.child.id());
        let setup = self.setup();
        let login = connection.bootstrap(&self.site, &setup, is_attended);
        match turn.zip(ssh) {
            Some((turn, ssh)) => turn.attend(ssh, login).await,
            None => login.await,
        }
    }

    async fn keep_up(
        self: Rc<Self>,
        mut link: Option<(Connection, Traffic)>,
        mut logins: mpsc::Receiver<Connection>,
    ) {
        let (mut is_surveyed, mut pause) = (link.is_some(), None);
        let report = |problem: Problem, remedy: &str| {
            self.inbox.tell(Event::LinkDown(self.id, problem.remedy(remedy)))
        };
        let wait_for_login = format!(
            "no further login is tried; run `coaster login {} --site {}`",
            self.dir, self.site.name
        );
        loop {
            if let Some((mut connection, (queue, mut trunk))) = link.take() {
                let Err(error) = self.carry(&mut connection, queue, &mut trunk).await;
                drop((self.sender.take(), self.calls.take()));
                if self.is_dismissed.get() {
                    return self.closed.notify_one();
                }
                report(error.at("the ssh connection broke"), RECONNECTING).await;
                trunk.close().await;
                pause = Some(Duration::from_millis(250));
            }
            let attempt = match timeout(pause.unwrap_or(Duration::MAX), logins.recv()).await {
                Ok(Some(connection)) => connection
                    .bootstrap(&self.site, &self.setup(), true)
                    .await
                    .map_err(|failure| Failure { is_refusal: true, ..failure }),
                _ => self.connect(false).await,
            };
            match attempt {
                Ok(connection) => {
                    link = Some((connection, self.open_queue()));
                    self.inbox.tell(Event::LinkUp(self.id)).await;
                    if !std::mem::replace(&mut is_surveyed, true) {
                        let remote = self.clone();
                        spawn_local(async move {
                            if let Some(event) =
                                remote.call(Call::Prepare).await.into_event(remote.id)
                            {
                                remote.inbox.tell(event).await;
                            }
                        });
                    }
                }
                Err(Failure { problem, is_refusal }) => {
                    pause =
                        pause.filter(|_| !is_refusal).map(|pause| (pause * 2).min(LONGEST_PAUSE));
                    report(problem, if is_refusal { &wait_for_login } else { RECONNECTING }).await;
                }
            }
        }
    }

    /// Returns when the link breaks.
    async fn carry(
        &self,
        connection: &mut Connection,
        mut queue: Receiver<Outgoing<ToRelay>>,
        trunk: &mut Trunk<ToRelay>,
    ) -> Result<Infallible> {
        let (reader, mut writer) = tokio::io::split(&mut connection.stream);
        let ping = async {
            loop {
                sleep(HEARTBEAT).await;
                self.send(ToRelay::Ping);
            }
        };
        tokio::select! {
            broken = self.listen(Reader::new(reader), trunk) => broken,
            _ = pump(&mut queue, &mut writer) => Err(Problem::new("ssh has ended")),
            never = ping => never,
        }
    }

    async fn listen(
        &self,
        mut reader: Reader<impl AsyncRead + Unpin>,
        trunk: &mut Trunk<ToRelay>,
    ) -> Result<Infallible> {
        loop {
            let message = timeout(LINK_SILENCE, reader.receive())
                .await
                .or(Err(Problem::new("it fell silent")))?;
            match message.or(Err(Problem::new("ssh has ended")))? {
                FromRelay::Response(id, response) => {
                    if let Some(answer) = self.calls.borrow_mut().remove(&id) {
                        let _ = answer.send(response);
                    }
                }
                FromRelay::Workers(message) => trunk.take(message).await,
                FromRelay::Pong => {}
            }
        }
    }
}
