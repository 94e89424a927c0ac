//! Command lines, as `getopt_long` reads them: with clusters of letters, and any unique prefix of
//! a name.

use std::ffi::{OsStr, OsString};

use lexopt::Arg;

use super::time;
use crate::slurm::failure::{Failure, Result, print};

/// The release whose manner the look-alikes have.
pub(in crate::slurm) const VERSION: &str = "24.11.5";

pub(in crate::slurm) fn version_line() -> String {
    format!("slurm {VERSION}\n")
}

/// The lists have words such as `jobs|job/j=`: names, a letter, and `=` if a value must follow or
/// `?` if one may be attached.
pub(in crate::slurm) struct Syntax {
    pub(in crate::slurm) tool: &'static str,
    pub(in crate::slurm) honoured: &'static str,
    /// They only steer Slurm.
    pub(in crate::slurm) ignored: &'static str,
    /// They would change the result.
    pub(in crate::slurm) refused: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
enum Treatment {
    Honoured,
    Ignored,
    Refused,
}

#[derive(Clone, Copy)]
struct Known {
    names: &'static str,
    letter: Option<char>,
    value: Option<char>,
    treatment: Treatment,
}

impl Known {
    fn name(self) -> &'static str {
        self.names.split('|').next().unwrap_or_default()
    }
}

#[derive(Default)]
pub(in crate::slurm) struct Options {
    /// Of those that share a name, the last counts. One that takes no value has an empty one.
    given: Vec<(&'static str, OsString)>,
    pub(in crate::slurm) ignored: Vec<&'static str>,
    pub(in crate::slurm) words: Vec<OsString>,
}

impl Syntax {
    fn known(&self) -> impl Iterator<Item = Known> {
        let lists = [
            (self.honoured, Treatment::Honoured),
            (self.ignored, Treatment::Ignored),
            (self.refused, Treatment::Refused),
            ("help/h usage version/V", Treatment::Honoured),
        ];
        lists.into_iter().flat_map(|(list, treatment)| {
            list.split_whitespace().map(move |word| {
                let plain = word.trim_end_matches(['=', '?']);
                let (names, letter) = plain.split_once('/').unwrap_or((plain, ""));
                let value = word[plain.len()..].chars().next();
                Known { names, letter: letter.chars().next(), value, treatment }
            })
        })
    }

    /// Their own options end where a command begins.
    fn runs_a_command(&self) -> bool {
        matches!(self.tool, "sbatch" | "srun")
    }

    fn misuse(&self, what: String) -> Failure {
        let tool = self.tool;
        Failure::bare(format_args!("{tool}: {what}\nTry \"{tool} --help\" for more information"))
            .with_code(if self.runs_a_command() { 255 } else { 1 })
    }

    fn by_name(&self, name: &str) -> Result<Known> {
        if let Some(exact) = self.known().find(|it| it.names.split('|').any(|it| it == name)) {
            return Ok(exact);
        }
        let begins_so = |it: &Known| it.names.split('|').any(|it| it.starts_with(name));
        match &Vec::from_iter(self.known().filter(begins_so))[..] {
            [] => Err(self.misuse(format!("unrecognized option '--{name}'"))),
            [only] => Ok(*only),
            several => {
                let names =
                    String::from_iter(several.iter().map(|it| format!(" '--{}'", it.name())));
                Err(self.misuse(format!("option '--{name}' is ambiguous; possibilities:{names}")))
            }
        }
    }

    pub(in crate::slurm) fn parse(
        &self,
        words: impl IntoIterator<Item = OsString>,
    ) -> Result<Options> {
        let (mut parser, mut options) = (lexopt::Parser::from_args(words), Options::default());
        parser.set_short_equals(false);
        while let Some(argument) = parser.next().map_err(|error| self.misuse(error.to_string()))? {
            let known = match argument {
                Arg::Value(word) => {
                    options.words.push(word);
                    if self.runs_a_command() {
                        options.words.extend(parser.raw_args()?);
                    }
                    continue;
                }
                Arg::Long(name) => self.by_name(name)?,
                Arg::Short(letter) => (self.known().find(|it| it.letter == Some(letter)))
                    .ok_or_else(|| self.misuse(format!("invalid option -- '{letter}'")))?,
            };
            let name = known.name();
            let value = match known.value {
                Some('=') => (parser.value())
                    .map_err(|_| self.misuse(format!("option '--{name}' requires an argument")))?,
                Some(_) => parser.optional_value().unwrap_or_default(),
                None => OsString::new(),
            };
            self.take(known, value, &mut options)?;
        }
        Ok(options)
    }

    /// The options that variables give: `--job-name` is `SBATCH_JOB_NAME`, unless it is written as
    /// `job-name:OTHER`.
    pub(in crate::slurm) fn of_variables(&self, prefix: &str, names: &str) -> Result<Options> {
        let mut options = Options::default();
        for word in names.split_whitespace() {
            let (name, variable) = match word.split_once(':') {
                Some((name, variable)) => (name, variable.to_owned()),
                None => (word, format!("{prefix}{}", word.to_uppercase().replace('-', "_"))),
            };
            let known = self.by_name(name)?;
            let is_off =
                |value: &OsString| known.value.is_none() && (value == "0" || value == "no");
            if let Some(value) =
                std::env::var_os(&variable).filter(|it| !it.is_empty() && !is_off(it))
            {
                let source = Failure::error(format_args!("it comes from {variable}"));
                self.take(known, value, &mut options).map_err(|failure| failure.then(source))?;
            }
        }
        Ok(options)
    }

    fn take(&self, known: Known, value: OsString, options: &mut Options) -> Result<()> {
        let name = known.name();
        match known.treatment {
            Treatment::Refused => return Err(Failure::unsupported(format_args!("--{name}"))),
            Treatment::Ignored => options.ignored.push(name),
            Treatment::Honoured if name == "version" => return done(version_line()),
            Treatment::Honoured if name == "help" || name == "usage" => return done(self.help()),
            Treatment::Honoured => {}
        }
        // That one is a script, which may name any file.
        if value.to_str().is_none() && name != "wrap" {
            return Err(Failure::error(format_args!("the value of --{name} is not UTF-8")));
        }
        options.given.push((name, value));
        Ok(())
    }

    fn help(&self) -> String {
        let mut text = format!(
            "This is Coaster's look-alike of Slurm's {}. Its options mean what they do in Slurm.\n",
            self.tool
        );
        for (title, treatment) in [
            ("Honoured", Treatment::Honoured),
            ("Ignored", Treatment::Ignored),
            ("Refused", Treatment::Refused),
        ] {
            let mut names = Vec::from_iter(self.known().filter(|it| it.treatment == treatment));
            names.sort_by_key(|it| it.name());
            text.extend((!names.is_empty()).then(|| format!("\n{title}:\n")));
            for line in names.chunks(5) {
                let line = String::from_iter(line.iter().map(|it| format!(" --{}", it.name())));
                text += &format!(" {line}\n");
            }
        }
        text
    }
}

fn done(text: String) -> Result<()> {
    print(text).and(Err(Failure::silent(0)))
}

impl Options {
    /// With `stronger` on top. Of each list of `rivals`, only one source's count.
    pub(in crate::slurm) fn under(mut self, stronger: Options, rivals: &[&[&str]]) -> Options {
        for names in rivals.iter().filter(|names| names.iter().any(|name| stronger.has(name))) {
            self.forget(|name| names.contains(&name));
        }
        self.given.extend(stronger.given);
        self.ignored.extend(stronger.ignored);
        Options { words: stronger.words, ..self }
    }

    pub(in crate::slurm) fn forget(&mut self, is_meant: impl Fn(&str) -> bool) {
        self.given.retain(|(name, _)| !is_meant(name));
    }

    pub(in crate::slurm) fn raw(&self, name: &str) -> Option<&OsStr> {
        self.given.iter().rfind(|(other, _)| *other == name).map(|(_, value)| &**value)
    }

    pub(in crate::slurm) fn get(&self, name: &str) -> Option<&str> {
        self.raw(name)?.to_str()
    }

    pub(in crate::slurm) fn text(&self, name: &str) -> Option<String> {
        self.get(name).filter(|text| !text.is_empty()).map(str::to_owned)
    }

    pub(in crate::slurm) fn has(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    /// The items between commas, of each time that it was given.
    pub(in crate::slurm) fn list(&self, name: &str) -> Vec<&str> {
        self.all(name).flat_map(|list| list.split(',')).filter(|item| !item.is_empty()).collect()
    }

    pub(in crate::slurm) fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.given.iter().filter(move |(other, _)| *other == name).flat_map(|(_, it)| it.to_str())
    }

    pub(in crate::slurm) fn parsed<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        self.get(name).map(|text| parse(text).ok_or_else(|| Failure::invalid(name))).transpose()
    }

    /// A time limit, of which 0 means none.
    pub(in crate::slurm) fn minutes(&self, name: &str) -> Result<Option<u32>> {
        Ok(self.parsed(name, time::minutes)?.filter(|&minutes| minutes > 0))
    }

    /// A number from 1, up to more than any cluster has.
    pub(in crate::slurm) fn count(&self, name: &str) -> Result<Option<u32>> {
        let parse = |text: &str| {
            let wrong =
                || Failure::error(format_args!("Invalid numeric value \"{text}\" for --{name}."));
            text.trim()
                .parse()
                .ok()
                .filter(|count| (1..=10_000_000).contains(count))
                .ok_or_else(wrong)
        };
        self.get(name).map(parse).transpose()
    }
}
