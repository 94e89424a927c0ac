//! `lrm-mock`, and through links every mock command.

fn main() -> std::process::ExitCode {
    lrm_mocks::main()
}
