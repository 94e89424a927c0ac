//! The cluster with processes and a clock.
//!
//! A server owns the `Cluster`. Each mock command is a client of its Unix socket, and agents, also
//! connected to it, start and signal the processes of the nodes.

pub(crate) mod agent;
pub(crate) mod cli;
pub(crate) mod client;
mod control;
mod faults;
mod jobs;
mod link;
mod server;
mod tree;
mod wire;
