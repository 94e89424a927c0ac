//! The options that a user gives sbatch by other ways than our keys: variables, and `directives`.

use coaster_engine::site::Site;

use crate::scheduler::common::{Directives, Inherited};

/// The variables that are honoured, each with its option and that option's letter.
const VARIABLES: [(&str, &str, &str); 13] = [
    ("SBATCH_ACCOUNT", "account", "A"),
    ("SBATCH_PARTITION", "partition", "p"),
    ("SBATCH_QOS", "qos", "q"),
    ("SBATCH_CLUSTERS", "clusters", "M"),
    ("SLURM_CLUSTERS", "clusters", "M"),
    ("SBATCH_RESERVATION", "reservation", ""),
    ("SBATCH_CONSTRAINT", "constraint", "C"),
    ("SBATCH_WCKEY", "wckey", ""),
    ("SBATCH_EXCLUDE", "exclude", "x"),
    ("SBATCH_NETWORK", "network", ""),
    ("SBATCH_MEM_PER_CPU", "mem-per-cpu", ""),
    ("SBATCH_HINT", "hint", ""),
    ("SLURM_HINT", "hint", ""),
];

pub(super) fn clusters(site: &Site) -> Vec<String> {
    let list = Directives::of(site).value("clusters", "M");
    list.iter().flat_map(|list| list.split(',')).map(str::to_owned).collect()
}

pub(super) fn take(site: &mut Site, inherited: &Inherited) -> Vec<String> {
    site.queue = Directives::of(site).value("partition", "p").or(site.queue.take());
    site.account = Directives::of(site).value("account", "A").or(site.account.take());
    let mut variables: Vec<_> =
        inherited.variables.iter().filter(|(_, value)| !value.is_empty()).collect();
    variables.sort();
    let mut dropped = Vec::new();
    for (name, value) in variables {
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy().into_owned());
        let is_one_word = !value.contains(|c: char| c.is_whitespace() || "\"'#\\".contains(c));
        match VARIABLES.iter().find(|(known, ..)| *known == name) {
            None if !name.starts_with("SBATCH_") => {}
            Some(&(_, long, letter)) if is_given(site, long, letter) => {}
            // Inside a job, they may have been meant for that job alone.
            Some(&(_, long, _)) if is_one_word && !inherited.is_inside_job => match long {
                "account" => site.account = Some(value),
                "partition" => site.queue = Some(value),
                _ => site.directives.push(format!("--{long}={value}")),
            },
            _ => dropped.push(name.into_owned()),
        }
    }
    dropped
}

fn is_given(site: &Site, long: &str, letter: &str) -> bool {
    let directives = Directives::of(site);
    let is_a_key = match long {
        "account" => site.account.is_some(),
        "partition" => site.queue.is_some(),
        "mem-per-cpu" => site.memory_per_node.is_some() || directives.value("mem", "").is_some(),
        _ => false,
    };
    is_a_key || directives.skip(long) || directives.value(long, letter).is_some()
}
