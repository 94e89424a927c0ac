//! What the state machine asks of whoever drives it, and the answers that it takes.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use coaster_protocol::files::Entry;
use coaster_protocol::{Assignment, Context, FromWorker, Program, Trouble};

/// Names the work done for one assignment's files. An attempt's id would not do, since a task that
/// is recalled may come back under the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub(super) u64);

#[derive(Debug, PartialEq)]
pub enum Command {
    /// Find the core. Answer with `connected` or `dial_failed`.
    Dial,
    /// Drop the link.
    Hangup,
    /// Copy the inputs into a private directory. Answer with `prepared`.
    Stage {
        ticket: Ticket,
        program: Arc<Program>,
        inputs: Vec<Entry>,
    },
    /// Look this long for the task's directory and inputs. Answer with `prepared`.
    Check {
        ticket: Ticket,
        program: Arc<Program>,
        context: Arc<Context>,
        patience: Duration,
    },
    /// Stop the ticket's work, and remove its directory.
    Discard(Ticket),
    /// Answer with `started` before anything else, and later with `finished` or `start_failed`.
    Start(Start),
    /// End the task in this slot.
    Stop(usize, Trouble),
    /// Nothing in the spool is needed any more.
    EmptySpool,
    Log(String),
    /// The last command. No task runs.
    Exit(Result<(), String>),
}

#[derive(Debug, PartialEq)]
pub struct Start {
    pub assignment: Assignment,
    pub context: Arc<Context>,
    /// From 1, and no other running task's.
    pub slot: usize,
    /// Places among the node's GPUs.
    pub gpus: Vec<usize>,
    /// Present if its files were staged or checked.
    pub ticket: Option<Ticket>,
}

#[derive(Debug)]
pub enum StartFailure {
    /// For want of processes, files or memory, which may pass.
    Shortage(String),
    Other(String),
}

impl From<StartFailure> for Trouble {
    fn from((StartFailure::Shortage(why) | StartFailure::Other(why)): StartFailure) -> Trouble {
        Trouble::Other(format!("could not start: {why}"))
    }
}

#[derive(Debug)]
pub enum DialFailure {
    RunEnded,
    /// Dialling again would not help.
    Refused(String),
    /// `is_dead`: the core's heartbeat has stood still since the worker started.
    Unreachable {
        why: String,
        is_dead: bool,
    },
}

/// The next thing to write to the link.
#[derive(Debug, PartialEq)]
pub enum Transmit<'a> {
    Message(Cow<'a, FromWorker>),
    Spooled { offset: u64, length: usize },
}
