//! Input that was written for another tool, and would otherwise run as if it meant the same here.

use bstr::ByteSlice;
use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::text::quote;
use coaster_protocol::Variables;

use super::shells::{is_name, is_one_of};
use super::warnings::{Doubt, Warnings};

const SCHEDULER_MARKS: &str = "SBATCH PBS $ BSUB COBALT MSUB FLUX: OAR PJM HQ";

/// The mark of a line such as `#SBATCH -n 4`, without its `#`.
pub(super) fn scheduler_directive(line: &[u8]) -> Option<&'static str> {
    SCHEDULER_MARKS.split(' ').find(|mark| {
        let Some(rest) = after_mark(line, mark) else { return false };
        matches!(rest.trim_ascii_start(), [b'-', next, ..] if !next.is_ascii_whitespace())
    })
}

fn after_mark<'a>(line: &'a [u8], mark: &str) -> Option<&'a [u8]> {
    let (start, rest) = line.trim_ascii_start().strip_prefix(b"#")?.split_at_checked(mark.len())?;
    start.eq_ignore_ascii_case(mark.as_bytes()).then_some(rest)
}

/// Refuses a comment that another tool would obey.
pub(super) fn check_comment(line: &[u8], file: &str) -> Result<()> {
    if let Some(mark) = scheduler_directive(line) {
        let script = if file == "stdin" { "job.sh".to_owned() } else { quote(file) };
        return Err(Problem::new(format!(
            "`#{mark}` makes this a job script, but each of its lines would run as a task of its own"
        ))
        .remedy(format!(
            "run it as one task with `coaster run -- bash {script}`, or remove the directives; \
             --cores, --memory, --time, --queue and --account take their place"
        )));
    }
    if after_mark(line, "SWARM").is_some_and(|rest| rest.trim_ascii_start().starts_with(b"-")) {
        return Err(Problem::new("`#SWARM` lines are not obeyed").remedy(
            "remove it, and write --cores for -t, --memory for -g, --time for --time, \
             and the site's `setup` for --module",
        ));
    }
    let Some(rest) = after_mark(line, "DISBATCH") else { return Ok(()) };
    let keyword = rest.fields_with(char::is_whitespace).next().unwrap_or_default();
    let instead = match &keyword.to_ascii_uppercase()[..] {
        b"PREFIX" | b"SUFFIX" => "put its text on each line, as `sed 's/^/cd sub; /'` does",
        b"BARRIER" => "split the file there, and run the parts one after the other",
        b"REPEAT" => "write `coaster run --range 1-N -- COMMAND {}`",
        b"PERENGINE" => "put its command into the site's `setup`",
        _ => return Ok(()),
    };
    Err(Problem::new(format!("`#DISBATCH {}` is not obeyed", keyword.as_bstr()))
        .remedy(format!("remove it, and {instead}")))
}

/// Warns of a line which suggests that the file is a script or a table.
pub(super) fn doubt_line(line: &[u8], is_first: bool, place: impl Fn() -> String, to: &Warnings) {
    if to.has_told(Doubt::NotATaskList) {
        return;
    }
    let line = line.trim_ascii();
    let name = line.fields_with(char::is_whitespace).next().unwrap_or_default();
    let is_simple = line.strip_suffix(b";").unwrap_or(line).find_byteset(b";&|(`<>").is_none();
    let (what, remedy) = if is_first && line.starts_with(b"#!") {
        ("`#!` begins a script", "to run it as one task, write `coaster run -- ./SCRIPT`")
    } else if line.starts_with(b"#") {
        return;
    } else if (is_simple && is_one_of(name, "cd export module set ulimit umask"))
        || (name.contains(&b'=') && only_assigns(line))
    {
        (
            "this line sets up the ones after it",
            "join it to them with `;`, or use the site's `setup`",
        )
    } else if is_first && name.contains(&b',') && name.find_byteset(b"={(").is_none() {
        ("this looks like a table", TABLE_REMEDY)
    } else {
        return;
    };
    doubt_file(what, remedy, place(), to);
}

fn only_assigns(line: &[u8]) -> bool {
    let line = line.strip_suffix(b";").unwrap_or(line);
    let value = line.split_once_str("=").unwrap_or_default().1;
    let is_substitution =
        value.starts_with(b"$(") && value.find_byte(b')') == Some(value.len() - 1);
    let is_one_word = || shlex::bytes::split(line).is_some_and(|words| words.len() == 1);
    is_substitution || (line.find_byteset(b";&|<>").is_none() && is_one_word())
}

const TABLE_REMEDY: &str =
    "to pass each row to a command, write `coaster run --table FILE -- COMMAND {column}`";

pub(super) fn doubt_name(file: &str, to: &Warnings) {
    let extension = file.rsplit_once('.').unwrap_or_default().1.to_lowercase();
    if is_one_of(extension.as_bytes(), "csv tsv tab") {
        doubt_file("this looks like a table", TABLE_REMEDY, file.to_owned(), to);
    } else if is_one_of(extension.as_bytes(), "py r pl jl m sbatch slurm pbs sge") {
        let remedy = "to run it as one task, write `coaster run -- PROGRAM FILE`";
        doubt_file("this looks like a script", remedy, file.to_owned(), to);
    }
}

fn doubt_file(what: &str, remedy: &str, place: String, to: &Warnings) {
    to.once(Doubt::NotATaskList, || {
        Problem::new(format!("{what}, but each line runs as a task of its own"))
            .remedy(remedy)
            .at(place)
    });
}

const NUMBER: &str = "write $COASTER_TASK_ID, which counts from 1";
const SLOT: &str = "write $COASTER_SLOT, which counts from 1 on each node";
const ITEM: &str = "write a template, with {} for the item";

/// What to write instead of a variable that another task runner sets.
fn runner_variable(name: &[u8]) -> Option<&'static str> {
    Some(match name {
        b"LAUNCHER_JID" | b"PARALLEL_SEQ" | b"HQ_TASK_ID" => NUMBER,
        b"DISBATCH_STREAM_INDEX" | b"DISBATCH_REPEAT_INDEX" => NUMBER,
        b"DISBATCH_STREAM_INDEX_ZP" | b"DISBATCH_REPEAT_INDEX_ZP" => NUMBER,
        b"LAUNCHER_TSK_ID" | b"PARALLEL_JOBSLOT" | b"DISBATCH_ENGINE_RANK" => SLOT,
        b"HQ_ENTRY" => ITEM,
        _ if name.starts_with(b"DISBATCH_")
            || is_one_of(name, "LAUNCHER_NPROCS LAUNCHER_NHOSTS LAUNCHER_PPN LAUNCHER_NJOBS")
            || is_one_of(name, "LAUNCHER_HOST_ID PARALLEL_PID PARALLEL_TMP PARALLEL_SSHHOST")
            || is_one_of(name, "PARALLEL_SSHLOGIN HQ_JOB_ID HQ_SUBMIT_DIR HQ_INSTANCE_ID") =>
        {
            "write $COASTER_TASK_ID for a task's number or $COASTER_SLOT for its slot, or export it"
        }
        _ => return None,
    })
}

const ARRAY_INDEXES: &str =
    "SLURM_ARRAY_TASK_ID SGE_TASK_ID PBS_ARRAYID PBS_ARRAY_INDEX LSB_JOBINDEX";

/// Refuses shell text that relies on another tool's variable. Where the text may not mean to
/// expand it, or may set it, that is only a warning.
pub(super) fn check_variables(
    text: &[u8],
    env: &Variables,
    place: impl Fn() -> String,
    to: &Warnings,
) -> Result<()> {
    if !text.contains(&b'$') {
        return Ok(());
    }
    let mut seen = Vec::new();
    let mut end = 0;
    for name in text.split(|byte| !is_name(byte)) {
        let (before, after) = (&text[..end], &text[end + name.len()..]);
        end += name.len() + 1;
        if !name.contains(&b'_') || seen.contains(&name) || seen.len() > 100 {
            continue;
        }
        let is_index = is_one_of(name, ARRAY_INDEXES);
        let Some(instead) = runner_variable(name).or(is_index.then_some(NUMBER)) else { continue };
        // Only its first use counts, since that may be what sets it.
        seen.push(name);
        let is_expanded = before.ends_with(b"$") || before.ends_with(b"${");
        let is_in_arithmetic = before.rfind("((") > before.rfind("))");
        let is_set = env.iter().any(|(other, _)| other == name)
            || (!is_index && std::env::var_os(&*name.to_str_lossy()).is_some());
        if is_set || !(is_expanded || is_in_arithmetic) {
            continue;
        }
        let problem = Problem::new(format!("${} is not set for Coaster's tasks", name.as_bstr()))
            .remedy(instead);
        let has_default = before.ends_with(b"${") && !after.starts_with(b"}");
        if !is_index && !has_default && is_surely_expanded(before) {
            return Err(problem).at(place());
        }
        to.once(Doubt::ForeignVariable, || problem.at(place()));
    }
    Ok(())
}

/// For a script, which may have ways of its own to set them.
pub(super) fn doubt_variables(text: &[u8], place: impl Fn() -> String, to: &Warnings) {
    if let Err(problem) = check_variables(text, &Vec::new(), place, to) {
        to.once(Doubt::ForeignVariable, || problem);
    }
}

/// Whether what follows is outside single quotes and comments, and nothing was sourced before it.
fn is_surely_expanded(before: &[u8]) -> bool {
    before.iter().filter(|&&byte| byte == b'\'').count().is_multiple_of(2)
        && !before.trim_end_with(|last| last == '{').ends_with(b"\\$")
        && !before.starts_with(b". ")
        && ![" #", "<<", "source ", " . "].iter().any(|mark| before.contains_str(mark))
}
