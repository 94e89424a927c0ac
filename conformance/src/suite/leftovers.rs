//! Processes that outlive their task or their pilot. No task can see its pilot's end, so each node
//! gets a sentinel. A scheduler that ends even that has left nothing.

use std::time::{Duration, Instant};

use coaster_engine::text::quote;
use serde_json::json;

use super::driver::Driver;
use super::nodes::{self, Sight};
use super::shell::Folder;
use super::{Shape, Subject, Suite, Trial};

/// A sentinel writes every second.
const SILENCE: Duration = Duration::from_secs(5);

pub(crate) struct Aftermath {
    /// The nodes on which one started.
    pub(crate) watched: usize,
    /// Of those that outlived their pilots, with what was `left`.
    pub(crate) sights: Vec<Sight>,
}

/// A line for `setup`.
pub(super) fn sentinel(folder: &Folder, shape: Shape) -> String {
    let (script, lifetime) = (quote(include_str!("sentinel.sh")), shape.time.as_secs() + 120);
    format!(
        "(owner=$PROBE_OWNER; unset PROBE_OWNER BASH_ENV; setsid bash -c {script} sentinel {} \"$owner\" {lifetime} &) </dev/null >/dev/null 2>&1\n",
        folder.path
    )
}

/// Times out tasks whose children have left their session. The facts then tell whether they live.
pub(super) fn plant_strays(run: &mut Driver) -> Trial<()> {
    let command = "PROBE_STRAY=$PROBE_OWNER setsid sleep 60 & wait";
    let count = run.slots().min(run.most_tasks).min(4 * run.workers());
    let tasks = vec![json!({ "command": command, "timeout": "1s" }); count as usize];
    nodes::batch(run, "stray", tasks).map(drop)
}

/// Once the run has ended.
pub(super) fn aftermath(suite: &Suite, subject: &Subject, folder: &Folder) -> Trial<Aftermath> {
    suite.note_progress("looking for what the pilots left on their nodes");
    let read = format!("cd {} && : >over && ls | grep ^node; cat node.*; true", folder.path);
    let (mut text, mut last_change) = (String::new(), Instant::now());
    let watched = |text: &str| text.lines().filter(|line| line.starts_with("node.")).count();
    suite.ask_until(Duration::from_secs(30), || {
        let new = subject.shell(&read)?;
        if new != text {
            (text, last_change) = (new, Instant::now());
        }
        let looked = text.lines().filter(|line| line.ends_with(" looked")).count();
        Ok(looked >= watched(&text) || last_change.elapsed() > SILENCE)
    })?;
    let lines = Vec::from_iter(text.lines().map(|line| (0.0, line.to_owned())));
    Ok(Aftermath { watched: watched(&text), sights: nodes::sights(&lines) })
}
