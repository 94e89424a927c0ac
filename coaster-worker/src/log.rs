//! The pilot's log, whose disk may be full.

use std::io::{self, Write};

use coaster_protocol::access::host_name;

pub(crate) fn log(message: impl std::fmt::Display) {
    let line = format!("coaster worker on {}: {message}\n", host_name());
    let _ = io::stderr().write_all(line.as_bytes());
}
