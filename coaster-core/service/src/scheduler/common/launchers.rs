//! The ways to start the node script on a job's nodes.
//!
//! The shell text here expects `$node_script`, `$pilot` and `$deadline`.

use coaster_engine::text::quote_all;

pub(crate) const NODE: &str = r#"/bin/bash "$node_script" "$pilot" "$deadline""#;

/// The same in the job's own shell, which so becomes the worker. Hundreds of pilots may start at once.
pub(crate) const IN_PLACE: &str = r#"coaster_in_place=1; . "$node_script" "$pilot" "$deadline""#;

/// What a configuration that was written for interactive logins must not do to ours. The first
/// lets an older ssh pass over those that it does not know.
pub(crate) const SSH_OVERRIDES: [&str; 8] = [
    "IgnoreUnknown=*",
    "ConnectTimeout=20",
    "RemoteCommand=none",
    "RequestTTY=no",
    "SessionType=default",
    "StdinNull=no",
    "ForkAfterAuthentication=no",
    "ExitOnForwardFailure=no",
];

/// What a pilot asked for. A job that is not a pilot has none.
#[derive(Clone, Copy)]
pub struct Shape {
    pub(crate) nodes: u32,
    /// On each.
    pub(crate) cores: u32,
}

pub struct Launcher {
    /// The value of a site's `launcher`.
    pub(crate) name: &'static str,
    /// Whose jobs alone it works in, as users call that scheduler.
    pub(crate) owner: Option<&'static str>,
    pub(crate) start: Start,
}

pub(crate) enum Start {
    /// Shell text that runs [`NODE`] once on each node.
    Everywhere(fn(Option<Shape>) -> String),
    /// A command that runs `"$@"` on `"$host"`.
    OnHost(fn() -> String),
}

pub(crate) const SSH: Launcher = Launcher { name: "ssh", owner: None, start: Start::OnHost(ssh) };

fn ssh() -> String {
    let overrides = quote_all(SSH_OVERRIDES.map(|option| ["-o", option]).as_flattened());
    format!(r#"ssh -n -o BatchMode=yes {overrides} "$host" "$(printf '%q ' "$@")""#)
}

/// A pilot of one node needs no launcher.
pub(crate) fn on_one_node_or(shape: Option<Shape>, launch: impl Fn() -> String) -> String {
    if shape.is_some_and(|shape| shape.nodes == 1) { IN_PLACE.to_owned() } else { launch() }
}
