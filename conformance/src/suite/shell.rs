//! A site's login node, be it this host or another.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use coaster_engine::text::{brief, quote};

use super::{Halt, Subject, Suite, Trial};

const MARK: &str = "conformance: output begins\n";

/// Where the site's jobs work. It is removed when it is dropped.
pub(super) struct Folder<'a> {
    subject: &'a Subject,
    /// Absolute, and quoted for a shell.
    pub(super) path: String,
}

impl Drop for Folder<'_> {
    fn drop(&mut self) {
        let _ = self.subject.shell(&format!("rm -r {}", self.path));
    }
}

impl Subject {
    /// Runs a bash script on the login node, and returns its stdout.
    pub(crate) fn shell(&self, script: &str) -> Trial<String> {
        let mut command = Command::new("timeout");
        let mut start = format!("export LC_ALL=C; printf '{MARK}'");
        match &self.site.ssh {
            None => command.args(["120", "bash", "-s"]),
            Some(host) => {
                let workdir = self.site.workdir.as_deref().unwrap_or(".");
                start += &format!(
                    "; PATH=$PATH:$1; cd {}",
                    quote(workdir.strip_prefix("~/").unwrap_or(workdir))
                );
                command.arg("120").args(&self.site.ssh_command).args([
                    "-T",
                    host,
                    r#"exec /bin/sh -c 'exec bash -l -s -- "$PATH"'"#,
                ])
            }
        };
        let mut child = command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            let _ = writeln!(stdin, "{start}\n{{ {script}\n}} </dev/null");
        }
        let output = child.wait_with_output()?;
        match String::from_utf8_lossy(&output.stdout)
            .split_once(MARK)
            .filter(|_| output.status.success())
        {
            Some((_, stdout)) => Ok(stdout.to_owned()),
            None => Err(Halt::CouldNotRun(format!(
                "`{}` failed: {}",
                brief(script, 40),
                String::from_utf8_lossy(&output.stderr).trim().replace('\n', "; ")
            ))),
        }
    }

    /// The same, for a script that asks the scheduler so many times.
    pub(super) fn ask(&self, calls: usize, script: &str) -> Trial<String> {
        self.own_calls.set(self.own_calls.get() + calls as u32);
        self.shell(script)
    }

    pub(super) fn folder(&self, suite: &Suite) -> Trial<Folder<'_>> {
        let name = format!("folder-{:06x}", fastrand::u32(..1 << 24));
        let place = quote(match self.site.ssh {
            Some(_) => format!(".coaster/{name}"),
            None => suite.scratch.path().join(name).display().to_string(),
        });
        let path = self.shell(&format!("mkdir -p {place} && cd {place} && printf %s \"$PWD\""))?;
        Ok(Folder { subject: self, path: quote(path) })
    }
}
