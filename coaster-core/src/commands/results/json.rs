//! Results as JSON Lines.

use std::io::{self, Write};

use coaster_engine::text::printable_json;
use serde::ser::{Serialize, SerializeMap, Serializer};

use super::Listing;
use super::columns::{Entry, Extras};

pub(super) struct Lines(pub(super) Extras);

impl Listing for Lines {
    fn add(&mut self, entry: &Entry, to: &mut dyn Write) -> io::Result<()> {
        let mut line = Vec::new();
        let mut serializer = serde_json::Serializer::new(&mut line);
        let mut object = serializer.serialize_map(None)?;
        for (name, value) in self.0.columns() {
            object.serialize_entry(name, &value(entry))?;
        }
        object.serialize_entry("params", &InOrder(&entry.row.params))?;
        object.end()?;
        writeln!(to, "{}", printable_json(&String::from_utf8_lossy(&line)))
    }
}

/// Pairs as an object.
struct InOrder<'a>(&'a [(String, String)]);

impl Serialize for InOrder<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}
