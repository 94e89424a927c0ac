//! Results as JSON Lines.

use std::io::{self, Write};

use coaster_engine::text::printable_json;
use serde::ser::{Serialize, SerializeMap, Serializer};

use super::Listing;
use super::columns::{Entry, Extras};

pub(super) struct Lines(pub(super) Extras);

impl Listing for Lines {
    fn add(&mut self, entry: &Entry, to: &mut dyn Write) -> io::Result<()> {
        writeln!(to, "{}", printable_json(&serde_json::to_string(&Object(entry, self.0))?))
    }
}

pub(in crate::commands) struct Object<'a>(&'a Entry, Extras);

impl Entry {
    /// With both of its streams.
    pub(in crate::commands) fn as_json(&self) -> Object<'_> {
        Object(self, Extras { with_output: true, with_stderr: true, attempts: false })
    }

    pub(in crate::commands) fn line(&self) -> io::Result<String> {
        Ok(printable_json(&serde_json::to_string(&self.as_json())?) + "\n")
    }
}

impl Serialize for Object<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut object = to.serialize_map(None)?;
        for (name, value) in self.1.columns() {
            object.serialize_entry(name, &value(self.0))?;
        }
        object.serialize_entry("params", &InOrder(&self.0.row.params))?;
        object.end()
    }
}

/// Pairs as an object.
struct InOrder<'a>(&'a [(String, String)]);

impl Serialize for InOrder<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}
