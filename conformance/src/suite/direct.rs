//! A small sample of plain jobs, submitted with no Coaster in between: singly, together, and as an
//! array. They ask for what a pilot would, so that the site takes them.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use coaster_engine::text::{quote, quote_all};
use regex_lite::Regex;

use super::driver::settings;
use super::script::{self, Script};
use super::{Cost, FEWEST_SAMPLES, Halt, Shape, Subject, Suite, Trial, median};

const SINGLES: u32 = 7;
pub(crate) const GROUP: u32 = 4;

/// How a run's jobs' names begin. On PBS they are shorter.
static JOB_PREFIX: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("co(aster-)?[0-9a-f]{6}-").expect("the pattern is valid"));

/// `timed COMMAND…` prints when it began and ended, if it succeeds.
pub(crate) const TIMED: &str = r#"timed() { local start=${EPOCHREALTIME:-$(date +%s.%N)}
"$@" >/dev/null 2>&1 && echo $start ${EPOCHREALTIME:-$(date +%s.%N)}; }"#;

pub(crate) fn seconds_timed(printed: &str) -> Vec<f64> {
    let spans = printed.lines().filter_map(|line| line.split_once(' '));
    spans
        .filter_map(|(start, end)| Some(end.parse::<f64>().ok()? - start.parse::<f64>().ok()?))
        .collect()
}

/// Times are in seconds, and absent where the site refused.
pub(crate) struct Direct {
    /// Of each call that was made alone.
    pub(crate) singles: Vec<f64>,
    /// Of a [`GROUP`] of jobs.
    pub(crate) together: Option<f64>,
    pub(crate) array: Option<f64>,
    /// A single job was refused while others were in the queue.
    pub(crate) has_met_a_limit: bool,
    /// How many ran, and the time until the last had left the queue.
    pub(crate) jobs: u32,
    pub(crate) seconds: f64,
}

impl Direct {
    /// What a submission usually takes, if there were enough to tell.
    pub(crate) fn single(&self) -> Option<f64> {
        median(&self.singles).filter(|_| self.singles.len() >= FEWEST_SAMPLES)
    }

    /// Jobs a second: singly, concurrently, and as an array.
    pub(crate) fn rates(&self) -> [Option<f64>; 3] {
        let of_group = |seconds: Option<f64>| Some(f64::from(GROUP) / seconds?);
        [self.single().map(f64::recip), of_group(self.together), of_group(self.array)]
    }
}

pub(crate) fn shape(subject: &Subject) -> Shape {
    Shape { pilots: SINGLES + 2 * GROUP, ..subject.shape(1, Duration::from_mins(1)) }
}

/// Shell text that writes a hello-world job for `count` pilots, and the command that submits it.
fn job(suite: &Suite, subject: &Subject, count: u32) -> Trial<Option<(String, String)>> {
    let site = settings(subject, Shape { pilots: count, ..shape(subject) }, &[])?;
    let Some(Script { command, path, header, description, .. }) = script::of(suite, site)? else {
        return Ok(None);
    };
    // HTCondor's description is named from its own folder.
    let (own, name) = (format!("./job{count}"), path.rsplit('/').next().unwrap_or_default());
    let rename = |word: &String| match word.strip_prefix(name) {
        Some(suffix) => own.clone() + suffix,
        None => word.replace(&path, &own),
    };
    let submit = Vec::from_iter(command.iter().map(rename));
    // A job whose name we don't know could be neither waited for nor cancelled.
    let Some(prefix) =
        header.iter().chain(&submit).chain(&description).find_map(|word| JOB_PREFIX.find(word))
    else {
        return Ok(None);
    };
    subject.prefixes.borrow_mut().push(prefix.as_str().to_owned());
    let write = if description.is_empty() {
        format!(
            "printf '%s\\n' {} \"mktemp $(printf %q \"$PWD\")/ran.XXXXXX\" >job{count}; chmod +x job{count}",
            quote_all(&header)
        )
    } else {
        format!("printf '%s\\n' {} >job{count}.sub", quote_all(&as_plain_job(description)))
    };
    let words = submit.iter().map(|word| if word == "<" { word.clone() } else { quote(word) });
    Ok(Some((write, Vec::from_iter(words).join(" "))))
}

/// It takes no worker along, and its output shows that it ran, since it may not see our files.
fn as_plain_job(mut description: Vec<String>) -> Vec<String> {
    let own = ["executable", "transfer_input_files", "output", "pilot"];
    description.retain(|line| !own.iter().any(|key| line.starts_with(&format!("{key} = "))));
    let plain = ["executable = /bin/echo", "output = ran.$(Cluster).$(Process)"];
    plain.into_iter().map(String::from).chain(description).collect()
}

pub(super) fn run(suite: &Suite, subject: &Subject) -> Trial<Direct> {
    subject.needs_a_scheduler()?;
    if subject.site.gateway.is_some() {
        return Err(Halt::DoesNotApply(
            "a gateway lists no jobs, so plain ones could not be found again",
        ));
    }
    suite.spend(subject, shape(subject).cost())?;
    let known = subject.prefixes.borrow().len();
    let (write, submit) = job(suite, subject, 1)?
        .ok_or(Halt::CouldNotRun("no job script with a name could be made".to_owned()))?;
    let (write_array, submit_array) =
        job(suite, subject, GROUP)?.unwrap_or(("true".to_owned(), "false".to_owned()));
    let (prefixes, folder) = (subject.prefixes.borrow()[known..].to_vec(), subject.folder(suite)?);
    let in_folder = |calls: u32, script: &str| {
        subject.ask(calls as usize, &format!("cd {} || exit; {TIMED}; {script}; true", folder.path))
    };
    let time = |calls, script: &str| {
        suite.pause(Duration::ZERO)?;
        Trial::Ok(seconds_timed(&in_folder(calls, script)?).pop())
    };
    let await_empty_queue = || {
        suite.note_progress("waiting for plain jobs to run");
        let have_left =
            suite.ask_until(suite.options.wait, || Ok(subject.jobs_of(&prefixes)?.is_empty()));
        if !matches!(have_left, Ok(true)) {
            subject.cancel(&subject.jobs_of(&prefixes)?)?;
        }
        if have_left? { Ok(()) } else { Err(suite.busy(subject, None)) }
    };
    in_folder(0, &format!("{write}; {write_array}"))?;

    let began = Instant::now();
    let (mut singles, mut has_met_a_limit) = (Vec::new(), false);
    suite.note_progress("submitting plain jobs");
    for _ in 0..SINGLES {
        match time(1, &format!("timed {submit}"))? {
            Some(seconds) => singles.push(seconds),
            None => {
                has_met_a_limit = true;
                await_empty_queue()?;
            }
        }
    }
    let of_group = |calls, script: &str| {
        let seconds = time(calls, script)?;
        has_met_a_limit.then(await_empty_queue).transpose()?;
        Trial::Ok(seconds)
    };
    let together = format!(
        "together() {{ for _ in {{1..{GROUP}}}; do {{ {submit} || : >refused; }} & done; wait; [ ! -e refused ]; }}
        timed together"
    );
    let together = of_group(GROUP, &together)?;
    let array = of_group(1, &format!("timed {submit_array}"))?;
    let waited = await_empty_queue();
    let seconds = began.elapsed().as_secs_f64();
    let jobs: u32 = in_folder(0, "ls | grep -c '^ran'")?.trim().parse().unwrap_or(0);
    let accepted = singles.len() as u32 + GROUP * together.iter().chain(&array).count() as u32;
    // No scheduler counts less than a second.
    let ran = Shape { pilots: jobs, time: Duration::from_secs(1), ..shape(subject) };
    subject.note_spent(Cost { jobs: jobs.max(accepted), ..ran.cost() });
    waited?;
    if jobs == 0 {
        return Err(Halt::CouldNotRun(
            "no plain job ran, so there is nothing to compare with".to_owned(),
        ));
    }
    Ok(Direct { singles, together, array, has_met_a_limit, jobs, seconds })
}
