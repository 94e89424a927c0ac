//! The one user whose jobs a run has.

use std::process::Command;

pub(super) fn uid() -> u32 {
    rustix::process::getuid().as_raw()
}

pub(super) fn gid() -> u32 {
    rustix::process::getgid().as_raw()
}

pub(super) fn name() -> String {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    variable("USER").or_else(|| id("-un")).unwrap_or_else(|| uid().to_string())
}

pub(super) fn group() -> String {
    id("-gn").unwrap_or_else(|| gid().to_string())
}

/// Whether a filter on users lets our jobs through.
pub(super) fn is_among(users: &[&str]) -> bool {
    let has = |name: &str| users.contains(&name);
    has(&uid().to_string()) || has(&name()) || id("-un").is_some_and(|it| has(&it))
}

/// A static program could not ask a site's directory of users itself.
fn id(option: &str) -> Option<String> {
    let output = Command::new("id").arg(option).output().ok().filter(|it| it.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
