//! The `coaster-worker` program.

fn main() -> std::process::ExitCode {
    coaster_worker::main()
}
