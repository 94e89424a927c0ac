//! Logging in with the user's own ssh, and getting from a shell there to a relay.

use std::cell::{Cell, RefCell};
use std::io::{self, IsTerminal, Write};
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;

use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::site::Site;
use coaster_engine::text::brief;
use coaster_protocol::{VERSION, link};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Join};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::wire::{MARK, Setup};
use crate::scheduler::SSH_OVERRIDES;

/// Any shell hands this on unchanged: it has no single quote, line break or `!`. The user's text
/// comes on stdin. A copy that is cut short never gets its name.
const BOOTSTRAP: &str = r#"say() { echo; echo "MARK$1"; }; say where; read -r w; read -r p; read -r size;
(umask 77; mkdir -p "$w/.coaster") || exit; if [ "$size" = 0 ] || [ -x "$p" ]; then :; else say send;
mkdir -p "${p%/*}" && head -c "$size" >"$p.$$" && [ $(wc -c <"$p.$$") -eq "$size" ] && chmod 755 "$p.$$" && mv "$p.$$" "$p"
|| { rm -f "$p.$$"; exit 1; }; fi; say start; exec "$p" relay attach "$w""#;

/// For each step after the login, and for the login too if nobody is there to answer a prompt.
const STEP_LIMIT: Duration = Duration::from_mins(2);

const NETWORK_TROUBLE: [&str; 8] = [
    "resolve",
    "timed out",
    "connection refused",
    "unreachable",
    "no route",
    "reset",
    "connection closed",
    "broken pipe",
];
const REFUSALS: [&str; 4] = ["permission denied", "authentication fail", "host key", "account"];

/// An ssh's stdin and stdout, or our ends of them. They are two, so that a helper of the ssh's that
/// holds only its stdin cannot hide its end.
pub type Sockets = [std::os::unix::net::UnixStream; 2];

pub(super) fn argv(site: &Site, is_attended: bool) -> Vec<String> {
    // A configuration that silences ssh would hide a refusal, which must not be tried again.
    let unattended = ["-o", "BatchMode=yes", "-o", "LogLevel=INFO"].iter().filter(|_| !is_attended);
    let overrides = SSH_OVERRIDES.iter().flat_map(|option| [&"-o", option]);
    let options = ["-T", "-x"].iter().chain(overrides).chain(unattended);
    let script = BOOTSTRAP.replace('\n', " ").replace("MARK", MARK);
    site.ssh_command
        .iter()
        .cloned()
        .chain(options.map(|&option| option.to_owned()))
        .chain(site.ssh.clone())
        .chain([format!("exec /bin/sh -c '{script}'")])
        .collect()
}

/// An ssh that outlives Ctrl-C and a hang-up, since pilots are yet to be cancelled through it.
/// Unattended it has no terminal, so that not even a jump host can prompt.
pub fn command(argv: &[String], is_attended: bool, [stdin, stdout]: Sockets) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", r#"trap '' INT HUP; exec "$@""#, "sh"]);
    if !is_attended {
        command.arg("setsid").env("SSH_ASKPASS_REQUIRE", "never").env_remove("DISPLAY");
    }
    command
        .args(argv)
        .stdin(OwnedFd::from(stdin))
        .stdout(OwnedFd::from(stdout))
        .stderr(Stdio::piped());
    command
}

/// A running ssh, and the end of what it has written to stderr.
pub struct Client {
    pub child: Child,
    said: Rc<RefCell<Vec<u8>>>,
    is_logging_in: Rc<Cell<bool>>,
    listening: JoinHandle<()>,
}

impl Client {
    /// A login's instructions come on stderr, so a person sees that until it is done.
    pub fn start(mut command: Command, is_attended: bool) -> io::Result<Client> {
        let mut child = command.spawn()?;
        let mut stderr = child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let (said, is_logging_in) = (
            Rc::<RefCell<Vec<u8>>>::default(),
            Rc::new(Cell::new(is_attended && io::stderr().is_terminal())),
        );
        let (kept, is_shown) = (said.clone(), is_logging_in.clone());
        let listening = tokio::task::spawn_local(async move {
            let mut buffer = [0; 1024];
            while let Ok(count @ 1..) = stderr.read(&mut buffer).await {
                let _ = is_shown.get().then(|| io::stderr().write_all(&buffer[..count]));
                let kept = &mut *kept.borrow_mut();
                kept.drain(..kept.len().saturating_sub(4096));
                kept.extend(&buffer[..count]);
            }
        });
        Ok(Client { child, said, is_logging_in, listening })
    }

    pub async fn last_words(&mut self) -> String {
        let _ = timeout(Duration::from_secs(2), &mut self.listening).await;
        let said = String::from_utf8_lossy(&self.said.take()).into_owned();
        let lines: Vec<&str> =
            said.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        brief(&lines[lines.len().saturating_sub(4)..].join(" / "), 1000)
    }
}

pub(super) struct Connection {
    pub(super) stream: BufReader<Join<UnixStream, UnixStream>>,
    /// Absent if `coaster login` started it.
    pub(super) client: Option<Client>,
}

pub(super) struct Failure {
    pub(super) problem: Problem,
    /// Another try could count towards locking the account.
    pub(super) is_refusal: bool,
}

impl Connection {
    pub(super) fn open(site: &Site, is_attended: bool) -> io::Result<Connection> {
        let pair = std::os::unix::net::UnixStream::pair;
        let ((to_ssh, stdin), (from_ssh, stdout)) = (pair()?, pair()?);
        let mut command = command(&argv(site, is_attended), is_attended, [stdin, stdout]);
        command.kill_on_drop(true);
        Connection::over([to_ssh, from_ssh], Some(Client::start(command, is_attended)?))
    }

    pub(super) fn over(sockets: Sockets, client: Option<Client>) -> io::Result<Connection> {
        let [to_ssh, from_ssh] = sockets
            .map(|socket| socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket)));
        Ok(Connection { stream: BufReader::new(tokio::io::join(from_ssh?, to_ssh?)), client })
    }

    pub(super) async fn bootstrap(
        mut self,
        site: &Site,
        setup: &Setup,
        is_attended: bool,
    ) -> Result<Connection, Failure> {
        let mut step = String::new();
        let Err(error) = self.converse(site, setup, is_attended, &mut step).await else {
            return Ok(self);
        };
        let words = self.last_words().await.filter(|_| step != "version").unwrap_or(error.what);
        let has =
            |phrases: &[&str]| phrases.iter().any(|phrase| words.to_lowercase().contains(phrase));
        let is_refusal = step.is_empty() && (has(&REFUSALS) || !has(&NETWORK_TROUBLE));
        let host = site.ssh.as_deref().unwrap_or_default();
        let (what, remedy) = match step.as_str() {
            "" => ("cannot log in to", format!("check that `ssh {host}` works")),
            "where" | "send" => (
                "cannot copy coaster to",
                "check the space and your quota there, or set `workdir`".to_owned(),
            ),
            "start" => (
                "coaster does not run on",
                "install a build for that machine there, and give its path in `remote_command`"
                    .to_owned(),
            ),
            _ => (
                "cannot start the relay on",
                "check `workdir` and `remote_command`, and the space there".to_owned(),
            ),
        };
        Err(Failure {
            problem: Problem::new(format!("{what} {host}: {words}")).remedy(remedy),
            is_refusal,
        })
    }

    pub(super) async fn last_words(&mut self) -> Option<String> {
        let _ = self.stream.shutdown().await;
        Some(self.client.as_mut()?.last_words().await).filter(|words| !words.is_empty())
    }

    async fn converse(
        &mut self,
        site: &Site,
        setup: &Setup,
        is_attended: bool,
        step: &mut String,
    ) -> Result<()> {
        let mut program = Vec::new();
        loop {
            let limit = if is_attended && step.is_empty() && super::prompts::terminal().is_some() {
                Duration::MAX
            } else {
                STEP_LIMIT
            };
            let line =
                timeout(limit, self.next_mark()).await.or(Err(Problem::new("timed out")))??;
            let (name, detail) = line.split_once(' ').unwrap_or((&line, ""));
            name.clone_into(step);
            match name {
                "where" => {
                    if let Some(client) = &self.client {
                        client.is_logging_in.set(false);
                    }
                    let workdir = from_home(site.workdir.as_deref().unwrap_or("."));
                    let path = match &site.remote_command {
                        Some(path) if path.contains('/') => from_home(path),
                        Some(name) => name.clone(),
                        None => {
                            program = tokio::fs::read("/proc/self/exe")
                                .await
                                .at("cannot read this program")?;
                            format!(
                                "{workdir}/.coaster/bin-{:.20}/coaster",
                                blake3::hash(&program).to_hex().as_str()
                            )
                        }
                    };
                    link::write(
                        &mut self.stream,
                        format!("{workdir}\n{path}\n{}\n", program.len()).as_bytes(),
                    )
                    .await?;
                }
                "send" => link::write(&mut self.stream, &program).await?,
                "hello" if detail != VERSION.to_string() => {
                    *step = "version".to_owned();
                    return Err(Problem::new(format!(
                        "it speaks protocol version {detail} and this one {VERSION}: use the same release on both"
                    )));
                }
                "hello" => link::send(&mut self.stream, setup).await?,
                "ready" => return Ok(()),
                _ => {}
            }
        }
    }

    async fn next_mark(&mut self) -> Result<String> {
        loop {
            let mut line = Vec::new();
            if (&mut self.stream).take(4096).read_until(b'\n', &mut line).await? == 0 {
                return Err(Problem::new("the connection closed"));
            } else if let Some(rest) = line.strip_prefix(MARK.as_bytes()) {
                return Ok(String::from_utf8_lossy(rest).trim().to_owned());
            }
        }
    }
}

/// A login starts in the home directory.
fn from_home(path: &str) -> String {
    match path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
        Some(rest) => format!(".{rest}"),
        None if path.starts_with(['/', '.']) => path.to_owned(),
        None => format!("./{path}"),
    }
}
