//! Reading recordings, replaying them in-process, and running shell scripts on a live mock.

#![allow(dead_code, reason = "each test program uses a part")]

use std::path::Path;
use std::process::{Command, Stdio};

use lrm_mocks::{Call, Cluster, Host, Profile, Reply};

/// One command of a recording.
#[derive(Clone, Debug, Default)]
pub(crate) struct Exchange {
    /// Without the trailing comment.
    pub(crate) command: String,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    pub(crate) code: i32,
}

/// Reads a file such as `slurm-24.11/submit.txt`.
pub(crate) fn recording(name: &str) -> Vec<Exchange> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("recordings").join(name);
    let bytes = std::fs::read(path).expect("the recording exists");
    let text = String::from_utf8_lossy(&bytes);
    let mut rest = &*text;
    let mut exchanges = Vec::new();
    while !rest.trim().is_empty() {
        let [command, stdout, stderr, code] =
            ["\n--- stdout\n", "--- stderr\n", "--- exit ", "\n"].map(|mark| {
                let (part, after) = rest.split_once(mark).expect("a whole exchange");
                rest = after;
                part
            });
        let command = command.trim_start().trim_start_matches("$ ");
        exchanges.push(Exchange {
            command: command.rsplit_once("  # ").map_or(command, |parts| parts.0).into(),
            stdout: stdout.into(),
            stderr: stderr.into(),
            code: code.parse().expect("an exit code"),
        });
    }
    exchanges
}

/// A cluster without processes: jobs start, and run until the test finishes them in the model.
pub(crate) fn cluster(profile: &str, overrides: &[&str]) -> Cluster {
    Cluster::new(Profile::load(profile, overrides).expect("a valid profile"), Host::default())
}

/// Answers `[NAME=VALUE]... COMMAND [ARG]...`. `script` stands for any file or stdin it reads.
pub(crate) fn ask(cluster: &mut Cluster, line: &str, script: &str) -> Reply {
    let mut words = shlex::split(line).expect("a simple command").into_iter().peekable();
    let mut call = Call { cwd: cluster.host.home.clone(), ..Call::default() };
    while let Some(word) = words.next_if(|word| word.contains('=')) {
        call.env.extend(word.split_once('=').map(|(name, value)| (name.into(), value.into())));
    }
    call.command = words.next().expect("a command");
    call.args = words.collect();
    call.input = Some(Ok(script.into()));
    cluster.call(&call)
}

/// Asserts that the mock answers just as the real scheduler did.
#[track_caller]
pub(crate) fn replay(cluster: &mut Cluster, real: &Exchange, script: &str) {
    let mock = ask(cluster, &real.command, script);
    assert_eq!(
        (&mock.stdout, &mock.stderr, mock.code),
        (&real.stdout, &real.stderr, real.code),
        "$ {}",
        real.command
    );
}

/// Runs a bash script under `lrm-mock exec OPTIONS`, in a new directory that is also `HOME`.
/// In it, `await CONDITION` polls a shell condition, and exits 99 after 30 s.
pub(crate) fn live(options: &[&str], script: &str) -> Exchange {
    const AWAIT: &str = r#"await() {
        local end=$((SECONDS + 30))
        until eval "$1"; do
            ((SECONDS < end)) || { echo "never true: $1" >&2; exit 99; }
            sleep 0.02
        done
    }"#;
    let home = tempfile::tempdir().expect("a temporary directory");
    let output = Command::new(env!("CARGO_BIN_EXE_lrm-mock"))
        .arg("exec")
        .args(options)
        .args(["--", "bash", "-c", &format!("{AWAIT}\nexport -f await\n{script}")])
        .current_dir(&home)
        .env("HOME", home.path())
        .stdin(Stdio::null())
        .output()
        .expect("lrm-mock starts");
    Exchange {
        command: script.into(),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
        code: output.status.code().unwrap_or(-1),
    }
}

/// The stdout of `live`, which must succeed.
#[track_caller]
pub(crate) fn sh(options: &[&str], script: &str) -> String {
    let ran = live(options, script);
    assert_eq!(ran.code, 0, "stdout:\n{}\nstderr:\n{}", ran.stdout, ran.stderr);
    ran.stdout
}
