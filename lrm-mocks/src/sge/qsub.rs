//! `qsub`: directives from anywhere in the script, then arguments.

use std::path::Path;
use std::time::Duration;

use super::extra;
use super::request::{request, unable, verification};
use crate::cluster::{Cluster, HEAD, Submission};
use crate::dialect::{Answer, Call, Env, Reply, set, unsupported};
use crate::model::{Array, Obstacle, Refusal};

const FLAGS: &str = "cwd h notify terse V";
const WITH_VALUE: &str = "A ac b C e hold_jid j l m M N o p P q r R S shell sync t tc v w wd";

/// Adds the options to `options`, and returns the operands.
fn parse<'a>(mut args: &'a [String], options: &mut Env) -> Result<&'a [String], String> {
    while let Some(name) = args.first().and_then(|arg| arg.strip_prefix('-')) {
        let count = match name {
            "pe" => 2,
            _ if WITH_VALUE.split(' ').any(|known| known == name) => 1,
            _ if FLAGS.split(' ').any(|known| known == name) => 0,
            _ => return Err(format!("invalid option argument \"-{name}\"")),
        };
        let value = args
            .get(1..=count)
            .ok_or_else(|| format!("ERROR! -{name} option must have argument"))?
            .join(" ");
        let earlier = options.get(name).filter(|_| ["l", "q", "v"].contains(&name));
        options
            .insert(name.into(), earlier.map_or(value.clone(), |list| format!("{list},{value}")));
        args = &args[count + 1..];
    }
    Ok(args)
}

fn unreadable(code: i32, why: &str) -> Reply {
    Reply::fail(code, format!("Unable to read script file because of error: {why}"))
}

fn submission(cluster: &Cluster, call: &Call) -> Result<Submission, Reply> {
    let mut given = Env::new();
    let operands =
        parse(&call.args, &mut given).map_err(|error| Reply::fail(2, format!("qsub: {error}")))?;
    let (path, mut args) =
        operands.split_first().map_or((None, &[][..]), |(path, args)| (Some(path.as_str()), args));
    let mut attrs = Env::new();
    set(&mut attrs, "script_file", path.unwrap_or("STDIN"));
    let script = if given.get("b").is_some_and(|value| value.starts_with('y')) {
        args = &[];
        operands.join(" ")
    } else {
        let missing = |why: &str| {
            unreadable(14, &format!("error opening {}: {why}", path.unwrap_or_default()))
        };
        let script = call.script(path, missing)?;
        if script.is_empty() && path.is_none() {
            return Err(unreadable(4, "no input read from stdin"));
        }
        let prefix = given.get("C").map_or("#$", String::as_str);
        for line in script
            .lines()
            .filter_map(|line| line.strip_prefix(prefix))
            .filter(|_| !prefix.is_empty())
        {
            let words = shlex::split(line).unwrap_or_default();
            if !parse(&words, &mut attrs).map_err(|error| unreadable(2, &error))?.is_empty() {
                return Err(Reply::fail(5, "qsub: Unknown option \n"));
            }
        }
        script.to_owned()
    };
    parse(&call.args, &mut attrs).unwrap_or_default();
    let name = attrs
        .get("N")
        .map(String::as_str)
        .or(path.and_then(|path| Path::new(path).file_name()?.to_str()))
        .unwrap_or("STDIN");
    if name.contains('/') {
        return Err(Reply::fail(2, "qsub: argument to -N option must not contain / "));
    } else if name.contains(':') {
        return Err(unable(1, "Colon (':') not allowed in objectname"));
    } else if name.starts_with(|c: char| c.is_ascii_digit()) {
        return Err(unable(
            1,
            &format!("denied: \"{name}\" is not a valid object name (cannot start with a digit)"),
        ));
    }
    let mut env = attrs.get("V").map(|_| call.env.clone()).unwrap_or_default();
    for item in attrs.get("v").into_iter().flat_map(|list| list.split(',')) {
        let (name, value) =
            item.split_once('=').unwrap_or((item, call.var(item).unwrap_or_default()));
        set(&mut env, name, value);
    }
    set(&mut env, "SGE_O_HOME", cluster.host.home.display());
    set(&mut env, "SGE_O_HOST", HEAD);
    set(&mut env, "SGE_O_PATH", call.var("PATH").unwrap_or_default());
    set(&mut env, "SGE_O_WORKDIR", call.cwd.display());
    Ok(Submission {
        name: name.into(),
        script,
        args: args.into(),
        env,
        cwd: call.cwd.clone(),
        attrs,
    })
}

/// `FIRST[-LAST[:STEP]]`
pub(super) fn range(text: &str) -> Option<(u32, u32, usize)> {
    let (range, step) = text.split_once(':').unwrap_or((text, "1"));
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
    Some((first.min(last), first.max(last), step.parse().ok().filter(|&step| step > 0)?))
}

pub(super) fn call(cluster: &mut Cluster, call: &Call) -> Answer {
    let submission = submission(cluster, call)?;
    let get = |name| submission.attr(name);
    if let Some(name) = ["hold_jid", "shell", "sync"].into_iter().find(|name| get(name).is_some()) {
        return Err(unsupported(call, &format!("-{name}")));
    }
    let site = extra(cluster);
    match get("P") {
        Some(project) if !site.projects.iter().any(|known| known == project) => {
            let words = format!("job rejected: the requested project \"{project}\" does not exist");
            return Err(unable(1, &words));
        }
        None if site.enforce_project => {
            return Err(unable(1, "job rejected: no project assigned to job"));
        }
        _ => {}
    }
    let (mut request, reasons) =
        request(cluster, &submission, !matches!(get("w"), Some("e" | "v")))?;
    match get("w") {
        Some("e") if !reasons.is_empty() => return Err(unable(1, "error: no suitable queues")),
        Some("v" | "p") => {
            let words = verification(cluster.model.take_number(), &reasons);
            return if reasons.is_empty() {
                Ok(Reply::out(words + "\n"))
            } else {
                Err(unable(1, &words))
            };
        }
        _ => {}
    }
    let tasks = get("t")
        .map(|text| range(text).ok_or_else(|| unsupported(call, "such a range")))
        .transpose()?;
    if let Some((first, last, step)) = tasks {
        if first == 0 {
            return Err(unable(1, "job rejected: 0 is an invalid task id"));
        }
        let indices = (first..=last).step_by(step).take(1 << 20).collect();
        request.array =
            Some(Array { indices, limit: get("tc").and_then(|limit| limit.parse().ok()) });
    }
    request.blocked = get("h").map(|_| Obstacle::Held).or(request.blocked);
    request.grace = get("notify").map(|_| Duration::from_mins(1));
    let (name, is_terse) = (submission.name.clone(), get("terse").is_some());
    let number = cluster.submit(call, submission, request).map_err(|why| match why {
        Refusal::UserJobLimit(most) | Refusal::QueueJobLimit(most) => unable(
            25,
            &format!(
                "job rejected: only {most} jobs are allowed per user (current job count: {most})"
            ),
        ),
        Refusal::ArrayLimit(most) => unable(
            1,
            &format!("job rejected: you tried to submit a job with more than {most} tasks"),
        ),
        Refusal::Site(words) => unable(1, &words),
        _ => unable(1, "error: no suitable queues"),
    })?;
    let (kind, id) = tasks.map_or(("job", number.to_string()), |(first, last, step)| {
        ("job-array", format!("{number}.{first}-{last}:{step}"))
    });
    Ok(Reply::out(if is_terse {
        id + "\n"
    } else {
        format!("Your {kind} {id} (\"{name}\") has been submitted\n")
    }))
}
