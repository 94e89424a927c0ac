//! `coaster-conformance`, which also acts as Coaster's other programs by the name it is called.

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

fn main() -> ExitCode {
    let called = PathBuf::from(env::args_os().next().unwrap_or_default());
    match called.file_name().and_then(|name| name.to_str()) {
        Some("coaster-worker") => coaster_worker::main(),
        Some(name) if lrm_mocks::answers_to(name) => lrm_mocks::main(),
        _ => coaster_core::cli::main(env::args_os()),
    }
}
