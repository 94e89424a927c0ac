//! `swift.conf`, in the part of HOCON that site files use. HOCON libraries give no line numbers,
//! and refuse a whole file over one unset variable in a site that nobody selected.

use std::collections::{BTreeSet, HashMap};

use coaster_engine::problem::{At, Problem, Result, unknown};

use super::{Entry, Expansion, Pool, variable};

const MAX_DEPTH: usize = 32;
const LONGEST_VALUE: usize = 4096;

struct Parser<'a> {
    rest: &'a str,
    line: usize,
    /// Each value under its whole dotted path, in the file's order.
    entries: Vec<(Vec<String>, String, usize)>,
    /// The index of each path's last entry.
    latest: HashMap<Vec<String>, usize>,
    size: Expansion,
}

/// With a little for each part, so that short ones count too.
fn size_of_path(path: &[String]) -> usize {
    path.iter().map(|part| part.len() + 8).sum()
}

impl<'a> Parser<'a> {
    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        self.line += taken.matches('\n').count();
        taken
    }

    fn eat(&mut self, start: &str) -> bool {
        self.rest.starts_with(start).then(|| self.take(start.len())).is_some()
    }

    fn is_at_comment(&self) -> bool {
        self.rest.starts_with('#') || self.rest.starts_with("//")
    }

    fn skip_gaps(&mut self) {
        loop {
            self.take(
                self.rest.len()
                    - self.rest.trim_start_matches(|c: char| c.is_whitespace() || c == ',').len(),
            );
            if !self.is_at_comment() {
                return;
            }
            self.take(self.rest.find('\n').unwrap_or(self.rest.len()));
        }
    }

    /// Joins plain text, quoted text and variables, up to one of `ends`. Dots between them part a key.
    fn words(&mut self, ends: &str) -> Result<Vec<String>> {
        let (mut parts, mut word) = (Vec::new(), String::new());
        while let Some(c) =
            self.rest.chars().next().filter(|&c| !ends.contains(c) && !self.is_at_comment())
        {
            if c == '"' {
                let mut texts = serde_json::Deserializer::from_str(self.rest).into_iter::<String>();
                word += &texts
                    .next()
                    .and_then(Result::ok)
                    .ok_or(Problem::new("a quoted text is not closed, or has a bad escape"))?;
                self.take(texts.byte_offset());
            } else if self.eat("${") {
                let name = self.take(self.rest.find(['}', '\n']).unwrap_or(0));
                let path: Vec<String> = name.split('.').map(str::to_owned).collect();
                let value = (self.latest.get(&path))
                    .map(|&index| self.entries[index].1.clone())
                    .or_else(|| variable(name.trim_start_matches('?')));
                self.size.add(value.as_ref().map_or(0, String::len))?;
                word += &value.unwrap_or(if name.starts_with('?') {
                    String::new()
                } else {
                    format!("{{{name}}}")
                });
                if !self.eat("}") || word.len() > LONGEST_VALUE {
                    return Err(Problem::new("a variable is not closed, or its value is too long"));
                }
            } else if ends.contains('=') && self.eat(".") {
                parts.push(std::mem::take(&mut word).trim().to_owned());
            } else {
                word += self.take(c.len_utf8());
            }
        }
        parts.push(word.trim().to_owned());
        Ok(parts)
    }

    fn object(&mut self, prefix: &[String], depth: usize) -> Result<()> {
        if depth.max(prefix.len()) > MAX_DEPTH {
            return Err(Problem::new(format!("nested deeper than the limit of {MAX_DEPTH}")));
        }
        loop {
            self.skip_gaps();
            match (self.rest.is_empty(), self.eat("}"), depth) {
                (true, _, 0) | (_, true, 1..) => return Ok(()),
                (false, false, _) => {}
                _ => return Err(Problem::new("the braces do not match")),
            }
            let line = self.line;
            let key = if self.eat("include ") { vec!["include".to_owned()] } else { self.key()? };
            let path = [prefix, &key].concat();
            self.size.add(size_of_path(&path))?;
            if self.eat("{") {
                self.object(&path, depth + 1)?;
                continue;
            }
            let value = if self.eat("[") { self.list()? } else { self.words("\n,}")?.concat() };
            self.latest.insert(path.clone(), self.entries.len());
            self.entries.push((path, value, line));
        }
    }

    fn key(&mut self) -> Result<Vec<String>> {
        let mut key = self.words("=:{}\n")?;
        let has_sign = self.eat("=") || self.eat(":");
        self.skip_gaps();
        if !has_sign && !self.rest.starts_with('{') {
            return Err(Problem::new(format!("`{}` has no value", key.join("."))));
        }
        key.retain(|part| !part.is_empty());
        Ok(key)
    }

    fn list(&mut self) -> Result<String> {
        let mut items = Vec::new();
        while {
            self.skip_gaps();
            !self.eat("]")
        } {
            if self.rest.is_empty() {
                return Err(Problem::new("a list is not closed"));
            }
            items.push(self.words("\n,]")?.concat());
        }
        Ok(items.join(","))
    }
}

pub(super) fn pools(text: &str, file: &str) -> Result<Vec<Pool>> {
    let (entries, latest, size) = Default::default();
    let mut parser = Parser { rest: text, line: 1, entries, latest, size };
    if let Err(mut problem) = parser.object(&[], 0) {
        let remedy = "write `key: value` lines, and close every brace and quote";
        problem.remedy.get_or_insert(remedy.to_owned());
        return Err(problem.at(format_args!("{file}:{}", parser.line)));
    }
    let is_site = |path: &[String]| path.len() > 2 && path[0].eq_ignore_ascii_case("site");
    let (of_sites, shared): (Vec<_>, Vec<_>) =
        parser.entries.iter().partition(|(path, ..)| is_site(path));
    let mut names = BTreeSet::new();
    let firsts = of_sites
        .iter()
        .filter(|(path, ..)| names.insert(&path[1]))
        .take(coaster_engine::MAX_SITES + 1)
        .collect::<Vec<_>>();
    let shared_size: usize =
        shared.iter().map(|(path, value, _)| size_of_path(path) + value.len()).sum();
    parser.size.add(shared_size * firsts.len()).at(file)?;
    let pools = firsts.into_iter().map(|(first, _, line)| {
        let mut pool = Pool { name: first[1].clone(), line: *line, ..Pool::default() };
        let own = of_sites
            .iter()
            .filter(|(path, ..)| path[1] == first[1])
            .map(|(path, value, line)| (&path[2..], value, line));
        let mut app_times = Vec::new();
        for (path, value, &line) in
            shared.iter().map(|(path, value, line)| (&path[..], value, line)).chain(own)
        {
            let (folded, value) = (path.join(".").to_lowercase(), value.clone());
            let entry = |path: &[String], value| Entry { key: path.join("."), value, line };
            match folded.split('.').collect::<Vec<_>>()[..] {
                ["sites"] => pool.is_unlisted = !listed(&value).any(|name| name == pool.name),
                ["execution", "type"] => pool.provider = value,
                ["execution", "jobmanager"] => pool.job_manager = value,
                ["execution", "url"] => pool.url = value,
                ["execution", "options", "joboptions", _, ..] if path.len() > 3 => {
                    pool.entries.push(entry(&path[3..], value))
                }
                ["execution", "options", _] if path.len() > 2 => {
                    pool.entries.push(entry(&path[2..], value))
                }
                ["app", _, "maxwalltime"] => app_times.push(entry(&path[path.len() - 1..], value)),
                ["app", _, "env", _] => pool.env.push((path[path.len() - 1].clone(), value)),
                ["app" | "filesystem", _] => pool.entries.push(entry(&path[..1], value)),
                _ => pool.entries.push(entry(path, value)),
            }
        }
        // A site has one default estimate, and the last entry wins.
        app_times.sort_by_key(|entry| super::convert::seconds(&entry.value));
        pool.entries.extend(app_times);
        pool
    });
    let pools: Vec<Pool> = pools.collect();
    let has =
        |key: &str| shared.iter().rev().find(|(path, ..)| path.join(".").eq_ignore_ascii_case(key));
    if let (Some((_, list, line)), None) = (has("sites"), has("include"))
        && let Some(name) = listed(list).find(|name| pools.iter().all(|pool| pool.name != *name))
    {
        return Err(unknown("site", name, pools.iter().map(|pool| &*pool.name))
            .at(format_args!("{file}:{line}")));
    }
    Ok(pools)
}

fn listed(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(|name| name.trim_matches(['[', ']', ' ']))
}
