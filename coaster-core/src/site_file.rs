//! Reading a site file, be it ours or one of Swift's.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use coaster_engine::MAX_SITES;
use coaster_engine::problem::{At, Problem, Result};
use coaster_service::config::{Settings, check_name, parse};

use crate::decoding::decoded;
use crate::swift;

const MAX_SIZE: u64 = 1 << 20;

/// `given` has the command line's keys, which may say how a Swift pool is to be reached.
pub fn read(path: &Path, given: &Settings) -> Result<Vec<Settings>> {
    let name = path.display().to_string();
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| decoded(file).take(MAX_SIZE + 1).read_to_end(&mut bytes));
    read.map_err(|error| {
        Problem::new(error).remedy("check the path; `coaster sites detect` writes a site file")
    })
    .at(&name)?;
    if bytes.len() as u64 > MAX_SIZE {
        return Err(Problem::new("larger than the limit of 1 MiB for a site file")
            .remedy("check that this is the right file")
            .at(&name));
    }
    let text = String::from_utf8_lossy(&bytes);
    let sites = match path.extension() {
        _ if text.trim_start().starts_with('<') => swift::xml(&text, &name, given)?,
        Some(extension) if extension.eq_ignore_ascii_case("conf") => {
            swift::conf(&text, &name, given)?
        }
        _ => parse(&text, &name)?,
    };
    for (at, site) in sites.iter().enumerate().take(MAX_SITES) {
        check_name(&site.name, &sites[..at]).at(&name)?;
    }
    match sites.len() {
        0 => Err(Problem::new("it names no site")
            .remedy("begin one with a line such as [site.cluster]")
            .at(&name)),
        1..=MAX_SITES => Ok(sites),
        _ => Err(Problem::new(format!("more than the limit of {MAX_SITES} sites"))
            .remedy("split the file")
            .at(&name)),
    }
}
