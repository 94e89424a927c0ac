//! A run of the suite as one document, and that document in each format.

pub(crate) mod baseline;
pub(crate) mod cures;
pub(crate) mod document;
pub(crate) mod html;
pub(crate) mod junit;
pub(crate) mod matrix;
pub(crate) mod provenance;
pub(crate) mod reading;
pub(crate) mod text;
