//! Swift's site files, `sites.xml` and `swift.conf`. Each reader yields pools of loose settings,
//! and one converter turns those into ours.

mod conf;
mod convert;
#[cfg(test)]
mod tests;
mod xml;

use coaster_engine::problem::{Problem, Result};
use coaster_service::config::Settings;

/// Variables, long keys and settings that sites share all multiply a file's text.
const MAX_EXPANDED: usize = 16 << 20;

/// How much text a file has been expanded to.
#[derive(Default)]
struct Expansion(usize);

impl Expansion {
    fn add(&mut self, bytes: usize) -> Result<()> {
        self.0 = self.0.saturating_add(bytes);
        if self.0 > MAX_EXPANDED {
            return Err(Problem::new("written out in full, it is larger than the limit of 16 MiB")
                .remedy("use fewer or shorter variables and settings"));
        }
        Ok(())
    }
}

/// Settings are kept as written, and a variable that has no value stays as `{name}`.
#[derive(Clone, Default)]
struct Pool {
    name: String,
    line: usize,
    provider: String,
    job_manager: String,
    url: String,
    entries: Vec<Entry>,
    env: Vec<(String, String)>,
    /// The file's own list of sites leaves it out.
    is_unlisted: bool,
}

#[derive(Clone)]
struct Entry {
    key: String,
    value: String,
    line: usize,
}

pub(crate) fn xml(text: &str, file: &str, given: &Settings) -> Result<Vec<Settings>> {
    Ok(xml::pools(text, file)?
        .into_iter()
        .map(|pool| convert::convert(pool, file, given))
        .collect())
}

pub(crate) fn conf(text: &str, file: &str, given: &Settings) -> Result<Vec<Settings>> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    Ok(conf::pools(&text, file)?
        .into_iter()
        .map(|pool| convert::convert(pool, file, given))
        .collect())
}

/// The value of one of Swift's own variables.
fn variable(name: &str) -> Option<String> {
    let name = match name {
        "user.name" => "USER",
        "user.home" => "HOME",
        "user.dir" => "PWD",
        _ => name.strip_prefix("env.")?,
    };
    std::env::var(name).ok()
}
