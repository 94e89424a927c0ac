//! What the keys for a site's habits do.

#![allow(clippy::unwrap_used)]

mod faults;
mod lsf;
mod pbs;
mod sge;
mod slurm;

use std::process::Command;
use std::time::Duration;

use lrm_mocks::{Cluster, Host, Profile};

/// A cluster with no processes, in virtual time.
struct Site(Cluster);

impl Site {
    fn new(profile: &str, settings: &[&str]) -> Self {
        Self(Cluster::new(Profile::load(profile, settings).unwrap(), Host::default()))
    }

    /// Checks the exit code, and that each of `parts` is printed. Returns all that was.
    #[track_caller]
    fn expect(&mut self, line: &str, code: i32, parts: &[&str]) -> String {
        let words: Vec<_> = line.split(' ').collect();
        let reply = self.0.run(&words, "#!/bin/sh\ntrue\n");
        let text = reply.stderr + &reply.stdout;
        assert_eq!(reply.code, code, "{line}: {text}");
        for part in parts {
            assert!(text.contains(part), "{line}: no {part:?} in\n{text}");
        }
        text
    }

    fn pass(&mut self, seconds: u64) {
        self.0.model.advance(self.0.model.now() + Duration::from_secs(seconds));
    }
}

/// Runs `driver` in a live cluster, in a folder that holds `job` as job.sh. The job's script and the
/// driver meet through the pipe `$PIPE`. Returns what the driver prints.
fn live(profile: &str, settings: &[&str], job: &str, driver: &str) -> String {
    let dir = tempfile::tempdir().unwrap();
    let pipe = format!("PIPE={}/pipe", dir.path().display());
    std::fs::write(dir.path().join("job.sh"), format!("#!/bin/bash\nexport {pipe}\n{job}\n"))
        .unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_lrm-mock"))
        .args(["exec", "--profile", profile, "--log", "log"])
        .args(settings.iter().flat_map(|setting| ["--set", setting]))
        .args(["timeout", "60", "bash", "-c", &format!("{pipe}; mkfifo $PIPE; {driver}")])
        .current_dir(&dir)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// What `job` prints, when it is submitted by `submit`.
fn job_output(profile: &str, settings: &[&str], submit: &str, job: &str) -> String {
    let job = format!("exec >$PIPE 2>&1\n{job}");
    live(profile, settings, &job, &format!("{submit} job.sh >/dev/null && cat $PIPE"))
}
