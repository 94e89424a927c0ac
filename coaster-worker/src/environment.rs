//! A task's environment. The layers that tasks share are merged once, since a start must be cheap.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};

use crate::files::as_path;
use crate::protocol::{Context, SiteEnv};

/// The submitter's variables, then the job's own, then the site's.
pub(crate) struct Base {
    pub(crate) directory: PathBuf,
    entries: BTreeMap<BString, CString>,
}

impl Base {
    pub(crate) fn new(context: &Context, site: &SiteEnv, home: &Path) -> Base {
        let job = std::env::vars_os().filter_map(|(name, value)| {
            let name = BString::from(name.into_vec());
            let value = jobs_own(&name, value.into_vec().into(), context, site)?;
            Some((name, value))
        });
        let defaults = [("SHLVL".into(), "0".into())];
        let entries = defaults
            .into_iter()
            .chain(context.env.iter().cloned())
            .chain(job)
            .chain(site.site.iter().cloned())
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

/// What the job inherited from a core gives way to the submitter's, also within a search path.
fn jobs_own(name: &BString, value: BString, context: &Context, site: &SiteEnv) -> Option<BString> {
    let is_it = |(other, _): &&(BString, BString)| other == name;
    let cores = site.core.iter().filter(is_it).map(|(_, core)| core);
    let inherited = cores.filter(|core| value.contains_str(core)).max_by_key(|core| core.len());
    match (inherited, context.env.iter().find(is_it)) {
        // `setup` may have given it the same value.
        (Some(core), None) if *core == value && site.has_setup => Some(value),
        (Some(core), _) if *core == value => None,
        (Some(core), Some((_, theirs))) if name.ends_with(b"PATH") && !core.is_empty() => {
            Some(value.replacen(core, theirs, 1).into())
        }
        _ => Some(value),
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
