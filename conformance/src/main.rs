//! `coaster-conformance`, which also acts as Coaster's other programs by the name it is called.

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use coaster_protocol::shepherd;

fn main() -> ExitCode {
    let called = PathBuf::from(env::args_os().next().unwrap_or_default());
    // Pilots, relays and workers start this file by its own path.
    let is_part_of_a_run = env::args_os()
        .nth(1)
        .is_some_and(|word| word == "worker" || word == "relay" || word == shepherd::SUBCOMMAND);
    match called.file_name().and_then(|name| name.to_str()).unwrap_or_default() {
        "coaster-worker" => coaster_worker::main(),
        // The mocks have the same names.
        _ if coaster_core::slurm::is_look_alike() => coaster_core::commands::main(env::args_os()),
        name if lrm_mocks::answers_to(name) => lrm_mocks::main(),
        name if name == "coaster" || is_part_of_a_run => {
            coaster_core::commands::main(env::args_os())
        }
        _ => conformance::main(),
    }
}
