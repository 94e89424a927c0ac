//! `--export`.

use std::os::unix::ffi::OsStringExt;

use coaster_protocol::Variables;
use serde::{Deserialize, Serialize};

/// What a job's or a step's variables start from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(in crate::slurm) enum Basis {
    #[default]
    Submitter,
    Login,
    Nothing,
}

/// Also returns the variables that it names.
pub(in crate::slurm) fn parse(text: Option<&str>) -> (Basis, Variables) {
    let (mut basis, mut named, mut quote) = (Basis::Login, Vec::new(), None);
    let items = text.unwrap_or("ALL").split(|c: char| {
        match quote {
            None if c == '"' || c == '\'' => quote = Some(c),
            Some(open) if open == c => quote = None,
            _ => {}
        }
        c == ',' && quote.is_none()
    });
    for item in items {
        match (item.to_ascii_uppercase().as_str(), item.split_once('=')) {
            ("ALL", _) => basis = Basis::Submitter,
            ("NIL", _) => basis = Basis::Nothing,
            ("NONE" | "", _) | (_, Some(("", _))) => {}
            (_, Some((name, value))) => named.push((name.into(), value.into())),
            _ => named.extend(std::env::var_os(item).map(|it| (item.into(), it.into_vec().into()))),
        }
    }
    (basis, named)
}
