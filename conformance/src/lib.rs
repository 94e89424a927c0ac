//! Judges Coaster from outside: the simulator, and the checks that an operator runs on a site.
//!
//! Every item is internal to the Coaster workspace, and may change in any release.

pub mod sim;
