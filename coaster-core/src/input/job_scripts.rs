//! Tasks that were written to be batch jobs, or that submit some.

use std::borrow::Cow;
use std::io::Read;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use coaster_engine::problem::Problem;
use coaster_protocol::files::as_path;
use coaster_protocol::{Command, Program};
use rustc_hash::FxHashSet;

use super::foreign::{doubt_variables, scheduler_directive};
use super::shells::{base_name, inline_script, is_one_of, is_shell};
use super::warnings::{Doubt, Warnings};

/// So that a million tasks with a script each do not mean a million reads.
const MAX_FILES: usize = 1000;
const HEAD_BYTES: u64 = 16 << 10;

/// Words that a program's name, or its script's, may follow.
const WRAPPERS: &str = "env time timeout nice nohup exec command stdbuf taskset srun mpirun \
    mpiexec xargs ssh source . csh tcsh python python3 perl Rscript julia if then else do ! {";

pub(super) struct JobScripts {
    warnings: Warnings,
    looked_at: FxHashSet<PathBuf>,
    /// The last program that was started by name, and a blank. Most tasks start the same.
    last_start: Vec<u8>,
}

impl JobScripts {
    pub(super) fn new(warnings: Warnings) -> JobScripts {
        JobScripts { warnings, looked_at: FxHashSet::default(), last_start: Vec::new() }
    }

    pub(super) fn check(&mut self, program: &Program, place: &dyn Fn() -> String) {
        let folder = program.cwd.as_ref().map_or(Path::new(""), |cwd| as_path(cwd));
        match &program.command {
            Command::Shell(text) if program.cwd.is_none() && self.is_like_last(text) => {}
            Command::Shell(text) => self.check_text(text, folder, place),
            Command::Argv(words) => {
                let words: Vec<&[u8]> = words.iter().map(|word| word.as_slice()).collect();
                self.check_words(&words, folder, place);
            }
        }
    }

    fn is_like_last(&self, text: &[u8]) -> bool {
        !self.last_start.is_empty()
            && text.starts_with(&self.last_start)
            && text.find_byteset(b";&|(`\n'\"").is_none()
    }

    fn check_text(&mut self, text: &[u8], folder: &Path, place: &dyn Fn() -> String) {
        let mut folder = Cow::Borrowed(folder);
        for command in text.split(|byte| b";&|()`\n".contains(byte)) {
            let unquoted =
                command.find_byteset(b"'\"\\").and_then(|_| shlex::bytes::split(command));
            let words: Vec<&[u8]> = match &unquoted {
                Some(words) => words.iter().map(Vec::as_slice).collect(),
                None => {
                    command.split(u8::is_ascii_whitespace).filter(|it| !it.is_empty()).collect()
                }
            };
            match words[..] {
                [b"cd", to] => folder = folder.join(as_path(to)).into(),
                _ => self.check_words(&words, &folder, place),
            }
        }
        if text.contains(&b'\n') && !self.warnings.has_told(Doubt::OnlySubmits) {
            self.check_directives(text, "the command", place);
        }
    }

    fn check_words(&mut self, words: &[&[u8]], folder: &Path, place: &dyn Fn() -> String) {
        if let Some(script) = inline_script(words) {
            return self.check_text(words[script], folder, place);
        }
        let is_prelude = |word: &[u8]| {
            let is_amount = |number: &[u8]| number.iter().all(|b| b.is_ascii_digit() || *b == b'.');
            word.starts_with(b"-")
                || word.contains(&b'=')
                || is_amount(word.trim_end_with(|unit| "smhd".contains(unit)))
                || is_shell(word)
                || is_one_of(base_name(word), WRAPPERS)
                || word == b"<"
        };
        let Some(at) = words.iter().position(|word| !is_prelude(word)) else { return };
        if at == 0 && folder == "" && !only_submits(&words[..1]) {
            self.last_start = [words[0], b" "].concat();
        }
        if only_submits(&words[at..]) {
            self.warnings.once(Doubt::OnlySubmits, || {
                let name = base_name(words[at]).as_bstr();
                Problem::new(format!("the task runs {name}, so `done` will only mean submitted"))
                    .remedy("give the job's script as the task, as in `coaster run -- bash job.sh`")
                    .at(place())
            });
        } else if self.looked_at.len() < MAX_FILES && !self.warnings.has_told(Doubt::IdleDirectives)
        {
            self.check_file(as_path(words[at]), at > 0, folder, place);
        }
    }

    fn check_file(
        &mut self,
        name: &Path,
        may_be_here: bool,
        folder: &Path,
        place: &dyn Fn() -> String,
    ) {
        let here = match name.strip_prefix("~").or(name.strip_prefix("$HOME")) {
            Ok(rest) => std::env::home_dir().unwrap_or_default().join(rest),
            Err(_) => folder.join(name),
        };
        if !self.looked_at.insert(here.clone()) {
            return;
        }
        let is_path = name.as_os_str().as_encoded_bytes().contains(&b'/');
        let search = std::env::var_os("PATH").filter(|_| !is_path).unwrap_or_default();
        let on_path = std::env::split_paths(&search).map(|folder| folder.join(name));
        let mut places = (is_path || may_be_here).then_some(here).into_iter().chain(on_path);
        // Opening anything but a regular file could block.
        let Some(Ok(file)) = places.find(|path| path.is_file()).map(std::fs::File::open) else {
            return;
        };
        let mut head = Vec::new();
        if file.take(HEAD_BYTES).read_to_end(&mut head).is_ok() && !head.contains(&0) {
            self.check_directives(&head, &name.to_string_lossy(), place);
            doubt_variables(&head, || format!("{}: {}", place(), name.display()), &self.warnings);
        }
    }

    fn check_directives(&self, text: &[u8], name: &str, place: &dyn Fn() -> String) {
        if let Some(mark) = text.lines().find_map(scheduler_directive) {
            self.warnings.once(Doubt::IdleDirectives, || {
                Problem::new(format!("the #{mark} lines of {name} have no effect in a task"))
                    .remedy("give --cores, --memory, --gpus, --time, --queue or --account instead")
                    .at(place())
            });
        }
    }
}

/// Whether the command hands a job to a scheduler and returns before that has run.
fn only_submits(words: &[&[u8]]) -> bool {
    let has = |options| words.iter().any(|word| is_one_of(word, options));
    let waits = match base_name(words[0]) {
        b"sbatch" => has("--wait -W --test-only"),
        b"qsub" | b"msub" => {
            let syncs = |pair: &[&[u8]]| pair[0] == b"-sync" && is_one_of(pair[1], "y yes");
            let blocks = |word: &&[u8]| word.to_ascii_lowercase().contains_str("block=t");
            has("-I -verify") || words.windows(2).any(syncs) || words.iter().any(blocks)
        }
        b"bsub" => has("-K -I -Is -Ip"),
        b"condor_submit" => false,
        _ => return false,
    };
    !waits && !has("--version --help -help")
}
