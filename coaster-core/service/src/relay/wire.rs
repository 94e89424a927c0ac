//! What the core and a relay say to each other, over ssh's stdin and stdout.

use std::time::Duration;

use coaster_protocol::relay::{Down, Up};
use serde::{Deserialize, Serialize};

use crate::agent::calls::{Call, Response};

/// Below the silence after which a worker is lost, so that the link is blamed first.
pub(super) const LINK_SILENCE: Duration = Duration::from_secs(40);

/// Begins each line of the bootstrap, which login scripts may surround with anything.
pub(super) const MARK: &str = "COASTER-BOOTSTRAP:";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Setup {
    /// Names the relay's folder.
    pub(super) name: String,
    pub(super) key: String,
    /// The site's settings, as JSON.
    pub(super) site: String,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToRelay {
    Call(u64, Call),
    Workers(Down),
    Ping,
    Dismiss { keeps_logs: bool },
}

#[derive(Serialize, Deserialize)]
pub(super) enum FromRelay {
    Response(u64, Response),
    Workers(Up),
    Pong,
}

impl From<Down> for ToRelay {
    fn from(message: Down) -> ToRelay {
        ToRelay::Workers(message)
    }
}

impl From<Up> for FromRelay {
    fn from(message: Up) -> FromRelay {
        FromRelay::Workers(message)
    }
}
