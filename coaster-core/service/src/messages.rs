//! Messages on stderr. One that cannot be written ends nothing.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use coaster_engine::text::printable;

pub fn say(message: impl Display) {
    let line = format!("coaster: {}\n", printable(&message.to_string()));
    let _ = io::stderr().write_all(line.as_bytes());
}

/// For last words, which a reader that has stalled must not hold up.
pub fn say_in_parting(message: impl Display) {
    let (message, (done, written)) = (message.to_string(), std::sync::mpsc::channel::<()>());
    let _ = std::thread::Builder::new().spawn(move || {
        say(message);
        drop(done);
    });
    let _ = written.recv_timeout(Duration::from_secs(1));
}
