//! The checks' advice as lines of the site file, and as a corrected one.

use std::path::Path;

use coaster_engine::problem::Result;
use coaster_service::config::Settings;

use crate::checks::{Finding, Row};
use crate::suite::Suite;
use crate::suite::driver::site_file;

/// Adds to each piece of advice the very lines to change.
pub(crate) fn with_lines_to_change(
    mut rows: Vec<Row>,
    suite: &Suite,
    file: Option<&Path>,
) -> Vec<Row> {
    let text = file.and_then(|file| std::fs::read(file).ok()).unwrap_or_default();
    let lines: Vec<String> = String::from_utf8_lossy(&text)
        .lines()
        .map(|line| line.to_lowercase().replace(['"', ' ', '\u{feff}'], ""))
        .collect();
    for Row { site, finding: Finding { advice, cures, .. }, .. } in &mut rows {
        let given = suite
            .subjects
            .iter()
            .find(|subject| subject.site.name == *site)
            .map(|subject| &subject.given.keys);
        let heading = lines
            .iter()
            .position(|line| line.starts_with(&format!("[site.{}]", site.to_lowercase())));
        for (key, value) in cures {
            let mut own = heading.into_iter().flat_map(|heading| {
                lines
                    .iter()
                    .enumerate()
                    .skip(heading + 1)
                    .take_while(|(_, line)| !line.starts_with('['))
            });
            let number = own
                .find(|(_, line)| line.replace('-', "_").starts_with(&format!("{key}=")))
                .map(|(index, _)| index)
                .or(heading);
            let place = file
                .zip(number)
                .map(|(file, index)| format!("{}:{}: ", file.display(), index + 1))
                .unwrap_or_default();
            let change = match (given.and_then(|keys| keys.get(key)), value) {
                (Some(_), Some(toml::Value::Array(lines))) if key == "setup" => {
                    format!(
                        "add {} to `setup`",
                        lines.last().map(ToString::to_string).unwrap_or_default()
                    )
                }
                (Some(old), Some(new)) => format!("change `{key} = {old}` to `{key} = {new}`"),
                (None, Some(new)) => format!("add `{key} = {new}`"),
                (Some(old), None) => format!("remove `{key} = {old}`"),
                (None, None) => continue,
            };
            *advice.get_or_insert_default() += &format!("\n{place}{change}");
        }
    }
    rows
}

pub(crate) fn cured_sites(rows: &[Row], suite: &Suite) -> Result<String> {
    let mut sites: Vec<Settings> =
        suite.subjects.iter().map(|subject| subject.given.clone()).collect();
    for site in &mut sites {
        let name = site.name.clone();
        let own = rows.iter().filter(|row| row.site == name);
        let mut setup = site.site()?.setup;
        for (key, value) in own.flat_map(|row| &row.finding.cures) {
            site.keys.remove(key);
            match value {
                // Each check adds to the `setup` that it was given.
                Some(toml::Value::Array(lines)) if key == "setup" => {
                    let added = lines.last().and_then(|line| line.as_str()).map(String::from);
                    setup.extend(added.filter(|line| !setup.contains(line)));
                    site.set(key, setup.clone())?;
                }
                Some(value) => site.set(key, value.clone())?,
                None => {}
            }
        }
    }
    site_file(&sites)
}
