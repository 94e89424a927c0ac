//! What a site's own `directives` ask for, where our request must agree with it.

use crate::site::Site;

impl Site {
    fn directive_words(&self) -> impl Iterator<Item = String> {
        let bare = self.directives.iter().map(|line| match line.trim() {
            line if line.starts_with('#') => line.find('-').map_or("", |option| &line[option..]),
            line => line,
        });
        bare.filter_map(shlex::split).flatten()
    }

    /// The value that they give an option, by its long name or its letter.
    pub fn directive(&self, long: &str, letter: &str) -> Option<String> {
        let mut words = self.directive_words();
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

    /// On PBS and Grid Engine. A pattern, or a queue of another server, is the scheduler's to read.
    pub fn take_queue_from_directives(&mut self) {
        let is_plain = |name: &String| !name.contains(['@', '*', '?', '[', '!']);
        if !self.directive_words().any(|word| word == "-soft") {
            self.queue = self.directive("queue", "q").filter(is_plain).or(self.queue.take());
        }
    }

    /// Whether the user has taken over the request for memory, or forbidden one.
    pub fn directives_name_memory(&self) -> bool {
        // Each site of Grid Engine has names of its own, so any amount of a `mem` counts.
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
        self.directive_words().any(asks)
            || self
                .skip_directives
                .iter()
                .any(|name| name.contains("mem") || name.contains("select"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(directive: &str) -> Site {
        Site { directives: vec![directive.to_owned()], ..Site::default() }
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
            assert!(with(named).directives_name_memory(), "{named}");
        }
        for other in [
            "-P bwamem",
            "-M memo@example.org",
            "--constraint=bigmem",
            "--comment=bwa-mem",
            "--mem-bind=local",
            "-l bigmem=true",
        ] {
            assert!(!with(other).directives_name_memory(), "{other}");
        }
    }
}
