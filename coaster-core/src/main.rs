//! The `coaster` program.

fn main() -> std::process::ExitCode {
    coaster_core::commands::main(std::env::args_os())
}
