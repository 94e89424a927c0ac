//! Sharing the terminal among logins. They go in turn, so that their prompts do not mix, but one
//! that hangs without asking anything gives its turn up.

use std::fs::{self, File};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep};

/// How long a login keeps its turn with no prompt open.
const QUIET: Duration = Duration::from_secs(2);

static TURN: Mutex<()> = Mutex::const_new(());
static OPEN_PROMPTS: AtomicUsize = AtomicUsize::new(0);

pub(super) fn terminal() -> Option<File> {
    File::open("/dev/tty").ok()
}

pub fn is_any_open() -> bool {
    OPEN_PROMPTS.load(Ordering::Relaxed) > 0
}

/// Returns when each login so far is done, or has nothing to ask.
pub async fn answered() {
    drop(TURN.lock().await);
}

pub(super) struct Turn {
    held: Option<MutexGuard<'static, ()>>,
    terminal: File,
    modes: Termios,
    is_prompting: bool,
}

/// Absent where there is no terminal.
pub(super) async fn take_turn() -> Option<Turn> {
    let terminal = terminal()?;
    let held = Some(TURN.lock().await);
    Some(Turn { held, modes: tcgetattr(&terminal).ok()?, terminal, is_prompting: false })
}

impl Turn {
    pub(super) async fn attend<T>(mut self, ssh: u32, login: impl Future<Output = T>) -> T {
        tokio::pin!(login);
        let mut quiet_since = Instant::now();
        loop {
            tokio::select! {
                done = &mut login => {
                    self.set_prompting(false);
                    return done;
                }
                () = sleep(Duration::from_millis(100)) => self.set_prompting(holds_terminal(ssh)),
            }
            if self.is_prompting {
                quiet_since = Instant::now();
            } else if quiet_since.elapsed() >= QUIET {
                self.held = None;
            }
        }
    }

    fn set_prompting(&mut self, is_prompting: bool) {
        match (std::mem::replace(&mut self.is_prompting, is_prompting), is_prompting) {
            (false, true) => OPEN_PROMPTS.fetch_add(1, Ordering::Relaxed),
            (true, false) => OPEN_PROMPTS.fetch_sub(1, Ordering::Relaxed),
            _ => 0,
        };
    }
}

impl Drop for Turn {
    /// An ssh that is killed at a password prompt leaves the echo off.
    fn drop(&mut self) {
        if self.is_prompting {
            let _ = tcsetattr(&self.terminal, OptionalActions::Now, &self.modes);
        }
        self.set_prompting(false);
    }
}

/// ssh opens /dev/tty for just as long as it asks. So does the one that it starts for a jump host.
fn holds_terminal(process: u32) -> bool {
    let mut files = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    let children = fs::read_to_string(format!("/proc/{process}/task/{process}/children"));
    files.any(|file| fs::read_link(file.path()).is_ok_and(|path| path == Path::new("/dev/tty")))
        || children.unwrap_or_default().split_whitespace().flat_map(str::parse).any(holds_terminal)
}
