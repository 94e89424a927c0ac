//! The `coaster` program.

fn main() -> std::process::ExitCode {
    coaster_core::cli::main(std::env::args_os())
}
