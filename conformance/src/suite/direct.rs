//! A small sample of plain jobs, submitted with no Coaster in between: singly, together, and as an
//! array. They ask for what a pilot would, so that the site takes them.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use coaster_engine::text::{quote, quote_all};
use regex_lite::Regex;

use super::driver::{prepare, settings};
use super::{Halt, Shape, Subject, Suite, Trial};

const SINGLES: u32 = 3;
const GROUP: u32 = 4;

/// How a run's jobs' names begin. On PBS they are shorter.
static JOB_PREFIX: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("co(aster-)?[0-9a-f]{6}-").expect("the pattern is valid"));

pub(crate) struct Direct {
    /// Jobs a second, for each way that the site took: singly, concurrently, as an array.
    pub(crate) rates: [Option<f64>; 3],
    /// How many ran, and the seconds until the last had left the queue.
    pub(crate) jobs: u32,
    pub(crate) seconds: f64,
}

pub(crate) fn shape(subject: &Subject) -> Shape {
    Shape { pilots: SINGLES + 2 * GROUP, ..subject.shape(1, Duration::from_mins(1)) }
}

/// Shell text that writes a hello-world job for `count` pilots, and the command that submits it.
fn job(suite: &Suite, subject: &Subject, count: u32) -> Trial<Option<(String, String)>> {
    let changes = [("allocation", "static".into()), ("arrays", true.into())];
    let (_, mut command) =
        prepare(suite, &[settings(subject, Shape { pilots: count, ..shape(subject) }, &changes)?])?;
    let output = command.args(["--dry-run", "--", "true"]).output()?;
    let shown = String::from_utf8_lossy(&output.stdout);
    let [_, first] = shown.split("\n$ ").collect::<Vec<_>>()[..] else { return Ok(None) };
    let mut lines = first.lines();
    let (submit, path) = (
        lines.next().and_then(shlex::split).unwrap_or_default(),
        lines.next().unwrap_or_default().trim_start_matches("--- "),
    );
    let header: Vec<&str> = lines.take_while(|line| !line.starts_with("# ")).collect();
    let submit: Vec<String> =
        submit.iter().map(|word| word.replace(path, &format!("./job{count}"))).collect();
    // A job whose name we don't know could be neither waited for nor cancelled.
    let mut words = header.iter().copied().chain(submit.iter().map(String::as_str));
    let Some(prefix) = words.find_map(|word| JOB_PREFIX.find(word)) else { return Ok(None) };
    subject.prefixes.borrow_mut().push(prefix.as_str().to_owned());
    let write = format!(
        "printf '%s\\n' {} \"mktemp $(printf %q \"$PWD\")/ran.XXXXXX\" >job{count}; chmod +x job{count}",
        quote_all(&header)
    );
    Ok(Some((write, format!("{} >/dev/null 2>&1", quote_all(&submit)))))
}

pub(super) fn run(suite: &Suite, subject: &Subject) -> Trial<Direct> {
    subject.needs_a_scheduler()?;
    suite.spend(subject, shape(subject).cost())?;
    let known = subject.prefixes.borrow().len();
    let (write, submit) = job(suite, subject, 1)?
        .ok_or(Halt::CouldNotRun("no job script with a name could be made".to_owned()))?;
    let (write_array, submit_array) =
        job(suite, subject, GROUP)?.unwrap_or(("true".to_owned(), "false".to_owned()));
    let prefixes = subject.prefixes.borrow()[known..].to_vec();
    let name = format!("direct-{:06x}", fastrand::u32(..1 << 24));
    let folder = quote(if subject.site.ssh.is_some() {
        format!(".coaster/{name}")
    } else {
        suite.scratch.path().join(name).display().to_string()
    });
    let began = Instant::now();
    let times = subject.shell(&format!(
        "mkdir -p {folder} && cd {folder} || exit; {write}; {write_array}
        timed() {{ start=$(date +%s.%N); \"$1\" && echo $start $(date +%s.%N) || echo refused; }}
        singly() {{ for _ in $(seq {SINGLES}); do {submit} || return; done; }}
        together() {{ for _ in $(seq {GROUP}); do {{ {submit} || : >refused; }} & done; wait; [ ! -e refused ]; }}
        array() {{ {submit_array}; }}
        timed singly; timed together; timed array"
    ));
    let left = || subject.jobs_of(&prefixes);
    let have_left = suite.ask_until(suite.wait, || Ok(left()?.is_empty()));
    let seconds = began.elapsed().as_secs_f64();
    if !matches!(have_left, Ok(true)) {
        subject.cancel(&left()?)?;
    }
    let ran = subject.shell(&format!("ls {folder} | grep -c '^ran'; rm -r {folder}"))?;
    if !have_left? {
        return Err(suite.busy(subject));
    }
    let (times, jobs) = (times?, ran.trim().parse().unwrap_or(0));
    if jobs == 0 {
        return Err(Halt::CouldNotRun(
            "no plain job ran, so there is nothing to compare with".to_owned(),
        ));
    }
    let mut spans = times.lines().map(|line| {
        line.split_once(' ')
            .and_then(|(start, end)| Some(end.parse::<f64>().ok()? - start.parse::<f64>().ok()?))
    });
    let rates = [SINGLES, GROUP, GROUP]
        .map(|jobs| spans.next().flatten().map(|span| f64::from(jobs) / span));
    Ok(Direct { rates, jobs, seconds })
}
