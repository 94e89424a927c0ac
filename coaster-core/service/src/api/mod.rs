//! The one way in for every client: typed requests, replies and errors. [`Run`] asks them of a
//! run's owner while that lives, and of its directory afterwards.

mod client;
pub(crate) mod messages;
pub(crate) mod reading;

pub use client::{Run, abandoned_pilots, is_live};
pub use messages::{Error, ErrorKind, RunState, RunStatus};
pub use reading::Snapshot;

pub use crate::store::{
    Account, Bundles, Cause, Cursor, Details, Fate, Glimpse, Listed, Member, Mishap, Overview,
    Page, Piece, PrintOrder, Roster, Row, RunDir, RunRecord, Selection, SiteAccount, Start, Stint,
    Wanted, Warnings, is_part_of_record,
};
