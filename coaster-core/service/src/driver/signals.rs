//! Ctrl-C and SIGTERM in a core. One that has come stays known, so none falls between two stages.

use std::cell::OnceCell;
use std::time::Duration;

use coaster_engine::problem::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_local;
use tokio_util::sync::CancellationToken;

use crate::messages::say_in_parting;

thread_local! {
    static SIGNALS: OnceCell<Signals> = const { OnceCell::new() };
}

#[derive(Clone, Default)]
pub struct Signals {
    pub interrupt: CancellationToken,
    pub terminate: CancellationToken,
}

impl Signals {
    /// After the first call, this thread must never block.
    pub fn catch() -> Result<Signals> {
        if let Some(signals) = SIGNALS.with(|signals| signals.get().cloned()) {
            return Ok(signals);
        }
        let signals = Signals {
            interrupt: catch_interrupt("pilots may be left in the queue")?,
            terminate: CancellationToken::new(),
        };
        let (mut terminate, notice) = (signal(SignalKind::terminate())?, signals.terminate.clone());
        spawn_local(async move {
            terminate.recv().await;
            notice.cancel();
        });
        // With a handler, a limit on the size of files fails a write instead of killing us.
        let _ = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
        Ok(SIGNALS.with(|cell| cell.get_or_init(|| signals).clone()))
    }

    pub async fn any(&self) {
        tokio::select! {
            () = self.interrupt.cancelled() => {}
            () = self.terminate.cancelled() => {}
        }
    }
}

/// Tells of the first Ctrl-C. The second ends the process, which then names the `risk`.
pub fn catch_interrupt(risk: &'static str) -> Result<CancellationToken> {
    let (interrupt, first) = (signal(SignalKind::interrupt())?, CancellationToken::new());
    spawn_local(count_interrupts(interrupt, first.clone(), risk));
    Ok(first)
}

async fn count_interrupts(mut interrupt: Signal, first: CancellationToken, risk: &str) {
    interrupt.recv().await;
    first.cancel();
    // A wrapper may pass on a Ctrl-C that reached us already.
    let echoes = async { while interrupt.recv().await.is_some() {} };
    let _ = tokio::time::timeout(Duration::from_secs(1), echoes).await;
    interrupt.recv().await;
    say_in_parting(format_args!("interrupted again; {risk}"));
    std::process::exit(130);
}
