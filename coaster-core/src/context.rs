//! What tasks take from whoever submits them.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use coaster_engine::problem::{At, Result};
use coaster_protocol::Context;
use coaster_service::scheduler::Surroundings;
use rustix::fs::Mode;

/// The submitter's directory, environment and umask.
pub(crate) fn context() -> Result<Context> {
    let directory = coaster_service::place::directory().at("the current directory")?;
    let surroundings = Surroundings::now();
    let bytes = |text: &OsString| text.as_bytes().into();
    let env = surroundings.users().map(|(name, value)| (bytes(name), bytes(value))).collect();
    Ok(Context { directory: bytes(&directory.into_os_string()), env, umask: Some(umask()) })
}

/// It can be read only by setting it, so for a moment it is the safest.
pub(crate) fn umask() -> u32 {
    let umask = rustix::process::umask(Mode::RWXG | Mode::RWXO);
    rustix::process::umask(umask);
    umask.bits()
}
