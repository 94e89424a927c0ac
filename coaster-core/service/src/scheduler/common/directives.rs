//! A site's own `directives` and `skip_directives`, with which our request must agree.

use coaster_engine::site::Site;

pub(crate) struct Directives<'a> {
    added: &'a [String],
    skipped: &'a [String],
}

impl Directives<'_> {
    pub(crate) fn of(site: &Site) -> Directives<'_> {
        Directives { added: &site.directives, skipped: &site.skip_directives }
    }

    fn words(&self) -> impl Iterator<Item = String> {
        let bare = self.added.iter().map(|line| match line.trim() {
            line if line.starts_with('#') => line.find('-').map_or("", |option| &line[option..]),
            line => line,
        });
        bare.filter_map(shlex::split).flatten()
    }

    /// The value that they give an option, by its long name or its letter.
    pub(crate) fn value(&self, long: &str, letter: &str) -> Option<String> {
        let mut words = self.words();
        let mut found = None;
        while let Some(word) = words.next() {
            let rest = match word.strip_prefix("--") {
                Some(name) => {
                    let (name, value) = name.split_once('=').unwrap_or((name, ""));
                    (name == long || long.strip_suffix('s') == Some(name)).then_some(value)
                }
                None => word.strip_prefix(&format!("-{letter}")).filter(|_| !letter.is_empty()),
            };
            found = match rest {
                Some("") => words.next(),
                Some(value) => Some(value.to_owned()),
                None => found,
            };
        }
        found
    }

    /// The queue that `-q` demands. A pattern, or a queue of another server, is the scheduler's to read.
    pub(crate) fn queue(&self) -> Option<String> {
        let is_a_wish = self.words().any(|word| word == "-soft");
        self.value("queue", "q")
            .filter(|name| !is_a_wish && !name.contains(['@', '*', '?', '[', '!']))
    }

    pub(crate) fn mention(&self, text: &str) -> bool {
        self.added.iter().any(|line| line.contains(text))
    }

    /// Whether they replace or drop the option that `name` calls `wanted`.
    pub(crate) fn touch(&self, wanted: &str, name: impl Fn(&str) -> String) -> bool {
        self.added.iter().chain(self.skipped).any(|line| name(line) == wanted)
    }

    pub(crate) fn skip(&self, long: &str) -> bool {
        self.skipped.iter().any(|name| name.trim_start_matches('-') == long)
    }

    /// Whether the scheduler may count threads that the user does not want used.
    pub(crate) fn shun_threads(&self) -> bool {
        self.mention("nomultithread")
    }

    /// Whether the job may be granted something other than what we would ask for.
    pub(crate) fn change_the_grant(&self) -> bool {
        self.name_memory() || self.mention("ncpus=")
    }

    /// Whether the user has taken over the request for memory, or forbidden one.
    pub(crate) fn name_memory(&self) -> bool {
        // A site may have names of its own, so any amount of a `mem` counts.
        let is_memory = |resource: &str| {
            resource.split_once('=').is_some_and(|(name, value)| {
                let is_amount = value.starts_with(|first: char| first.is_ascii_digit());
                name.ends_with("select") || (name.contains("mem") && is_amount)
            })
        };
        let asks = |word: String| {
            matches!(&*word, "--mem" | "--mem-per-cpu" | "--mem-per-gpu")
                || word.split([',', ':']).any(is_memory)
        };
        self.words().any(asks)
            || self.skipped.iter().any(|name| name.contains("mem") || name.contains("select"))
    }

    /// `ours`, less those that the site drops or replaces, and then its own. None has the `marker`.
    pub(crate) fn merge(
        &self,
        mut ours: Vec<String>,
        marker: &str,
        name: impl Fn(&str) -> String,
    ) -> Vec<String> {
        let bare = |line: &String| line.trim().trim_start_matches(marker).trim().to_owned();
        for theirs in self.added.iter().chain(self.skipped).map(bare) {
            ours.retain(|line| name(line) != name(&theirs));
        }
        ours.extend(self.added.iter().map(bare));
        ours
    }
}

/// `time` for `--time=5`, and `walltime` for `-l walltime=5`.
pub(super) fn option_name(directive: &str) -> &str {
    let option =
        ["-l ", "-W "].iter().find_map(|flag| directive.strip_prefix(flag)).unwrap_or(directive);
    option.trim().trim_start_matches('-').split(['=', ' ']).next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names_memory(directive: &str) -> bool {
        Directives { added: &[directive.to_owned()], skipped: &[] }.name_memory()
    }

    #[test]
    fn memory_is_named_by_an_option_and_not_by_its_letters() {
        for named in [
            "--mem=4G",
            "--mem=0",
            "#SBATCH --mem 4000",
            "--mem-per-cpu=500",
            "-l nodes=1:ppn=8,pmem=1gb",
            "-lselect=1:ncpus=2",
            "#$ -l h_rt=60,tmem=1.5G",
        ] {
            assert!(names_memory(named), "{named}");
        }
        for other in [
            "-P bwamem",
            "-M memo@example.org",
            "--constraint=bigmem",
            "--comment=bwa-mem",
            "--mem-bind=local",
            "-l bigmem=true",
        ] {
            assert!(!names_memory(other), "{other}");
        }
    }
}
