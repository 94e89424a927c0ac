//! Declared outputs and streams' files that would land on a run's record, or on another task's.

use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::path::{Component, Path, PathBuf};

use bstr::BString;
use coaster_engine::problem::{Problem, Result};
use coaster_protocol::files::as_path;
use coaster_protocol::{Program, Streams};
use coaster_service::api::is_part_of_record;
use rustc_hash::{FxHashMap, FxHashSet};

use super::warnings::{Doubt, Warnings};

/// So many outputs are compared with each other, in 9 MB. Then the comparison starts afresh.
const MAX_REMEMBERED: usize = 900_000;
const MAX_FOLDERS: usize = 1000;
/// As Linux has it.
const MAX_LINKS: u32 = 40;

const RUNS: &str = "coaster-runs";

pub(crate) struct Outputs {
    warnings: Warnings,
    here: PathBuf,
    /// The one that the user named.
    run: Option<PathBuf>,
    /// Where runs go by default.
    runs: PathBuf,
    resolved_folders: FxHashMap<PathBuf, PathBuf>,
    hasher: RandomState,
    declared: FxHashSet<u64>,
}

impl Outputs {
    pub(crate) fn new(run: Option<&Path>, warnings: Warnings) -> Outputs {
        let here = std::env::current_dir().unwrap_or_default();
        Outputs {
            warnings,
            run: run.map(|run| resolve(&here, run)),
            runs: resolve(&here, Path::new(RUNS)),
            here,
            resolved_folders: FxHashMap::default(),
            hasher: RandomState::new(),
            declared: FxHashSet::default(),
        }
    }

    pub(crate) fn check(&mut self, program: &Program, place: &dyn Fn() -> String) -> Result<()> {
        let declared = program.files.iter().flat_map(|files| &files.outputs);
        let streams = program.streams.iter().flat_map(|it| it.sinks());
        let cwd = program.cwd.as_ref().map_or(Path::new(""), |cwd| as_path(cwd));
        let inputs = program.files.iter().flat_map(|files| &files.inputs);
        let is_input =
            |path: &&BString| inputs.clone().any(|input| as_path(input) == as_path(path));
        if let Some(path) = streams.clone().find(is_input) {
            return Err(Problem::new(format!(
                "the input {path:?} would be emptied for the task's output"
            ))
            .remedy("give `stdout` and `stderr` other names")
            .at(place()));
        }
        // A task may name its own outputs twice, so these are added after all are checked.
        let mut marks = Vec::new();
        for output in declared.chain(streams.filter(|path| !Streams::is_device(path))) {
            let path = self.real_path(&cwd.join(as_path(output)));
            let about = |what, remedy| {
                Problem::new(format!("the output {output:?} {what}")).remedy(remedy).at(place())
            };
            if self.is_record(&path) {
                return Err(about("is where Coaster keeps a run's record", "choose another name"));
            }
            if self.run.as_ref().unwrap_or(&self.runs).starts_with(&path) {
                self.warnings.once(Doubt::OutputHoldsRun, || {
                    about("holds the run's own record", "keep the run elsewhere, with --dir")
                });
            }
            if !self.warnings.has_told(Doubt::SharedOutput) && self.is_shared(&path, &mut marks) {
                self.warnings.once(Doubt::SharedOutput, || {
                    about(
                        "overlaps an earlier task's, so one may overwrite the other",
                        "give each task its own, as with {} or {#} in the name",
                    )
                });
            }
        }
        if self.declared.len() + marks.len() > MAX_REMEMBERED {
            self.declared.clear();
        }
        self.declared.extend(marks);
        Ok(())
    }

    /// A path is marked once as an output, and once as a folder that holds some.
    fn is_shared(&self, path: &Path, marks: &mut Vec<u64>) -> bool {
        let mark = |path: &Path, is_holder| self.hasher.hash_one((path.as_os_str(), is_holder));
        let mut is_shared = self.declared.contains(&mark(path, true));
        marks.push(mark(path, false));
        for (height, folder) in path.ancestors().take_while(|it| *it != self.here).enumerate() {
            is_shared |= self.declared.contains(&mark(folder, false));
            marks.extend((height > 0).then(|| mark(folder, true)));
        }
        is_shared
    }

    fn is_record(&self, path: &Path) -> bool {
        let is_record = |mut within: std::path::Iter| within.next().is_none_or(is_part_of_record);
        let in_named = self.run.as_ref().and_then(|run| path.strip_prefix(run).ok());
        let in_numbered = path.strip_prefix(&self.runs).is_ok_and(|within| {
            let mut parts = within.iter();
            let is_number = |name: &OsStr| name.as_encoded_bytes().iter().all(u8::is_ascii_digit);
            parts.next().is_none_or(is_number) && is_record(parts)
        });
        in_numbered || in_named.is_some_and(|within| is_record(within.iter()))
    }

    fn real_path(&mut self, path: &Path) -> PathBuf {
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
            return resolve(&self.here, path);
        };
        if self.resolved_folders.len() > MAX_FOLDERS {
            self.resolved_folders.clear();
        }
        let known = self.resolved_folders.entry(folder.to_owned());
        resolve(known.or_insert_with(|| resolve(&self.here, folder)), Path::new(name))
    }
}

/// Follows links as `canonicalize` does, for a path that need not exist yet.
fn resolve(base: &Path, path: &Path) -> PathBuf {
    fn walk(real: &mut PathBuf, path: &Path, links: &mut u32) {
        for part in path.components() {
            match part {
                Component::CurDir => {}
                Component::ParentDir => drop(real.pop()),
                _ => real.push(part),
            }
            if matches!(part, Component::Normal(_))
                && *links < MAX_LINKS
                && let Ok(target) = real.read_link()
            {
                *links += 1;
                real.pop();
                walk(real, &target, links);
            }
        }
    }
    let mut real = base.to_owned();
    walk(&mut real, path, &mut 0);
    real
}
