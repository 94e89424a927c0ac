//! A task's environment. The layers that tasks share are merged once, since a start must be cheap.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};

use crate::files::as_path;
use crate::protocol::{Context, Variables};

/// The submitter's variables, then the job's own, then the site's.
pub(crate) struct Base {
    pub(crate) directory: PathBuf,
    entries: BTreeMap<BString, CString>,
}

impl Base {
    pub(crate) fn new(context: &Context, site: &Variables, home: &Path) -> Base {
        let job = std::env::vars_os()
            .map(|(name, value)| (name.into_vec().into(), value.into_vec().into()));
        let defaults = [("SHLVL".into(), "0".into())];
        let entries = defaults
            .into_iter()
            .chain(context.env.iter().cloned())
            .chain(job)
            .chain(site.iter().cloned())
            .filter_map(|(name, value)| Some((name.clone(), entry(&name, &value)?)))
            .collect();
        Base {
            directory: if context.directory.is_empty() {
                home
            } else {
                as_path(&context.directory)
            }
            .to_owned(),
            entries,
        }
    }
}

/// A [`Base`] under one task's own variables.
pub(crate) struct Environment<'a> {
    base: &'a Base,
    own: Vec<(&'a [u8], CString)>,
}

impl<'a> Environment<'a> {
    pub(crate) fn new(base: &'a Base) -> Self {
        Environment { base, own: Vec::with_capacity(8) }
    }

    pub(crate) fn set(&mut self, name: &'a [u8], value: impl AsRef<[u8]>) {
        self.own.retain(|(other, _)| *other != name);
        self.own.extend(entry(name, value.as_ref()).map(|entry| (name, entry)));
    }

    pub(crate) fn get(&self, name: &[u8]) -> Option<&[u8]> {
        let own = self.own.iter().find(|(other, _)| *other == name).map(|(_, entry)| entry);
        let entry = own.or_else(|| self.base.entries.get(name.as_bstr()))?;
        Some(&entry.to_bytes()[name.len() + 1..])
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &CStr> {
        let is_overridden = |name: &[u8]| self.own.iter().any(|(other, _)| *other == name);
        let inherited = self.base.entries.iter().filter(move |(name, _)| !is_overridden(name));
        inherited.map(|(_, entry)| &**entry).chain(self.own.iter().map(|(_, entry)| &**entry))
    }
}

fn entry(name: &[u8], value: &[u8]) -> Option<CString> {
    CString::new([name, b"=", value].concat()).ok()
}
