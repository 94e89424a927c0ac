//! Site files in TOML.

use coaster_engine::problem::{At, Problem, Result};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use crate::config::Settings;

pub(super) fn place(text: &str, file: &str, offset: usize) -> String {
    format!("{file}:{}", text.as_bytes()[..offset].split(|&byte| byte == b'\n').count())
}

pub(super) fn document<'a>(text: &'a str, file: &str) -> Result<DeTable<'a>> {
    DeTable::parse(text).map(Spanned::into_inner).map_err(|error| {
        let remedy =
            "write `key = value` once for each key, with text and durations in double quotes";
        Problem::new(error.message()).remedy(remedy).at(place(
            text,
            file,
            error.span().map_or(0, |span| span.start),
        ))
    })
}

/// Gives the site these keys, and refuses any that `check` does.
pub(super) fn fill(
    site: &mut Settings,
    keys: DeTable,
    place: impl Fn(usize) -> String,
    check: impl Fn(&Settings) -> Result<()>,
) -> Result<()> {
    for (key, offset, value) in in_order(keys) {
        let known = site.keys.len();
        let value = toml::Value::deserialize(ValueDeserializer::from(value));
        value.map_err(Problem::from).and_then(|value| site.set(&key, value)).at(place(offset))?;
        if site.keys.len() == known {
            return Err(Problem::new(format!("`{key}` is given twice"))
                .remedy("keep one")
                .at(place(offset)));
        }
        check(site).at(place(offset))?;
    }
    Ok(())
}

pub fn parse(text: &str, file: &str) -> Result<Vec<Settings>> {
    let place = |offset| place(text, file, offset);
    let misplaced = |key: &str| {
        Problem::new(format!("`{key}` is outside any site"))
            .remedy("put keys under a line such as [site.cluster]")
    };
    let mut sites: Vec<Settings> = Vec::new();
    for (top, offset, value) in in_order(document(text, file)?) {
        let (DeValue::Table(named), true) = (value.into_inner(), top.eq_ignore_ascii_case("site"))
        else {
            return Err(misplaced(&top).at(place(offset)));
        };
        for (name, offset, value) in in_order(named) {
            let DeValue::Table(keys) = value.into_inner() else {
                return Err(misplaced(&name).at(place(offset)));
            };
            check_name(&name, &sites).at(place(offset))?;
            let mut site = Settings::named(&name);
            fill(&mut site, keys, place, |_| Ok(()))?;
            sites.push(site);
        }
    }
    Ok(sites)
}

pub fn check_name(name: &str, others: &[Settings]) -> Result<()> {
    let is_plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    if name.is_empty()
        || !name.chars().all(is_plain)
        || others.iter().any(|other| other.name.eq_ignore_ascii_case(name))
    {
        return Err(Problem::new(format!("{name:?} cannot name a site"))
            .remedy("give each its own name, of letters, digits, - and _"));
    }
    Ok(())
}

/// Each key, where it is, and its value.
pub(super) fn in_order(table: DeTable<'_>) -> Vec<(String, usize, Spanned<DeValue<'_>>)> {
    let entries =
        table.into_iter().map(|(key, value)| (key.get_ref().to_string(), key.span().start, value));
    let mut entries: Vec<_> = entries.collect();
    entries.sort_by_key(|&(_, offset, _)| offset);
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn letter_case_and_line_ends_make_no_difference() {
        let clean =
            parse("[site.a]\nscheduler = \"pbspro\"\nrequest = \"ppn\"\nlauncher = \"ssh\"\n", "f");
        let typed = parse(
            "[SITE.a]\r\n\r\nScheduler = 'PBSPro'\r\nREQUEST = \"PPN\"\r\nlauncher = \"SSH\"",
            "f",
        );
        assert_eq!(typed.unwrap()[0].site(), clean.unwrap()[0].site());
    }

    #[test]
    fn mistakes_get_a_line_and_a_remedy() {
        let lines = [
            "max_pilot = 3",
            "scheduler = \"slrum\"",
            "launcher = \"srn\"",
            "pilot_time = 2h",
            "pilot_time = 90",
            "pilot_time = \"01:00\"",
            "max_nodes = 0",
            "max_submit_rate = -1",
            "arrays = \"perhaps\"",
            "ports = \"9-1\"",
            "queue = \"a\\n#SBATCH --exclusive\"",
            "account = \"a --exclusive\"",
            "queue = \"a\"\nQUEUE = \"b\"",
            "[sites.b]",
            "[site.\"a b\"]",
        ];
        let errors =
            lines.map(|line| parse(&format!("[site.a]\n{line}"), "f").unwrap_err().to_string());
        insta::assert_snapshot!(errors.join("\n"));
    }

    #[test]
    fn keys_that_contradict_each_other_are_named_together() {
        let keys = "scheduler = 'slurm'\npe = 'x'\ntasks_per_node = 9\ncores_per_node = 8\nnode_granularity = 4\ntask_time = '2h'";
        let site = parse(&format!("[site.a]\n{keys}"), "f").unwrap()[0].site().unwrap();
        insta::assert_snapshot!(
            crate::config::problems(&site).into_iter().reduce(Problem::and).unwrap()
        );
    }
}
