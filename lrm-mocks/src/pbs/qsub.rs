//! `qsub`: directives, then arguments, make a request.

use std::path::Path;

use super::resources::{self, INFEASIBLE, Resources, refuse};
use super::{either, extra, is_pro, job, queues};
use crate::cluster::{Cluster, HEAD, Submission};
use crate::dialect::{Answer, Call, Env, Reply, clock, directive_lines, set, unsupported};
use crate::getopt::{self, Letters, last};
use crate::model::{Array, Obstacle, Refusal};

const PRO_OPTIONS: &str = "a:A:c:e:hj:J:k:l:m:M:N:o:p:P:q:r:R:S:v:VW:z";
const TORQUE_OPTIONS: &str = "a:A:c:d:e:F:hj:J:k:l:m:M:nN:o:p:P:q:r:S:t:v:VW:z";

/// The real commands go on to print their whole usage.
fn usage(cluster: &Cluster, words: &str) -> Reply {
    let lead = match words {
        _ if is_pro(cluster) || words.contains(" -- ") => words.to_owned(),
        _ => format!("[{words}]"),
    };
    Reply::fail(
        2,
        format!("{lead}\nusage: qsub [-a date_time] [-A account_string] ...").trim_start(),
    )
}

fn parse(cluster: &Cluster, args: &[String]) -> Result<(Letters, Vec<String>), String> {
    getopt::letters(either(cluster, PRO_OPTIONS, TORQUE_OPTIONS), args, is_pro(cluster))
        .map_err(|error| format!("qsub: {error}"))
}

fn directives(cluster: &Cluster, script: &str) -> Result<Letters, Reply> {
    if script.contains("\r\n") {
        let words = either(
            cluster,
            "script contains cr, lf",
            " script is written in DOS/Windows text format",
        );
        return Err(Reply::fail(1, format!("qsub: {words}")));
    }
    let mut options = Letters::new();
    for line in directive_lines(script, "#PBS") {
        // A `#` begins no comment here.
        let words = shlex::split(&line.replace(" #", " \\#")).unwrap_or_default();
        let wrong = format!("qsub: directive error: {}", line.trim());
        match parse(cluster, &words) {
            Err(error) if is_pro(cluster) => {
                return Err(Reply::fail(1, format!("{error}\n{wrong}")));
            }
            Err(_) if line.contains(" --") => {
                return Err(usage(cluster, "a single - is not a valid option"));
            }
            Err(error) => return Err(usage(cluster, &error)),
            Ok((_, stray)) if is_pro(cluster) && !stray.is_empty() => {
                return Err(Reply::fail(1, wrong));
            }
            Ok((found, _)) => options.extend(found),
        }
    }
    Ok(options)
}

pub(super) fn call(cluster: &mut Cluster, call: &Call) -> Answer {
    let (given, operands) = parse(cluster, &call.args).map_err(|error| usage(cluster, &error))?;
    if call.args.iter().any(|arg| arg == "--") {
        return Err(unsupported(call, "--"));
    } else if operands.len() > 1 {
        return Err(usage(cluster, either(cluster, "", "index issues")));
    }
    let path = operands.first().map(String::as_str).filter(|&path| path != "-");
    let script = call.script(path, |why| {
        let torque = format!(" '{}' cannot be loaded - {why}", path.unwrap_or_default());
        Reply::fail(1, format!("qsub: script file{}", either(cluster, format!(":: {why}"), torque)))
    })?;
    let options = [directives(cluster, script)?, given].concat();
    let get = |letter| last(&options, letter);
    let is_lacking = |(letter, value): &&(char, String)| match letter {
        'W' => parse_umask(value).is_none(),
        _ => *letter == 'a' || (*letter == 'P' && !is_pro(cluster)),
    };
    if let Some((letter, _)) = options.iter().find(is_lacking) {
        return Err(unsupported(call, &format!("-{letter}")));
    }
    let name =
        get('N').or(path.and_then(|path| Path::new(path).file_name()?.to_str())).unwrap_or("STDIN");
    check_name(cluster, name)?;
    // A name that was given must fit; the script's is cut.
    let longest = cluster.profile.limits.max_name.unwrap_or(usize::MAX);
    if get('N').is_some_and(|name| name.len() > longest) {
        return Err(usage(cluster, "qsub: illegal -N value"));
    }
    let name = &name[..name.len().min(longest)];

    let listed =
        options.iter().filter(|option| option.0 == 'l').flat_map(|option| option.1.split(','));
    let list: Resources = listed
        .map(|item| item.split_once('=').unwrap_or((item, "")))
        .map(|(name, value)| (name.into(), value.into()))
        .collect();
    if get('q').is_none() && extra(&cluster.profile).no_default_queue {
        let words = "No default queue specified";
        let torque = format!("{words} MSG=requested queue not found");
        return Err(refuse(cluster, (189, words), (191, &torque)));
    }
    let queue = get('q').unwrap_or(cluster.default_queue()).to_owned();
    let (mut request, ranks) = resources::request(cluster, &queue, &list)?;
    request.array = array(cluster, &options)?;
    request.exclusive |= get('n').is_some();
    request.requeue = get('r') != Some("n");
    request.blocked = get('h').map(|_| Obstacle::Held).or(request.blocked);
    let is_kept = queues::enter(cluster, &mut request)?;
    if let Some(Obstacle::NodeCores | Obstacle::NodeGpus | Obstacle::ClusterSize) =
        cluster.model.obstacle(&request)
        && !is_pro(cluster)
    {
        return Err(refuse(cluster, (0, ""), (190, INFEASIBLE)));
    }

    let mut attrs: Env =
        options.iter().map(|(letter, value)| (letter.to_string(), value.clone())).collect();
    attrs.extend(list.into_iter().map(|(name, value)| (format!("Resource_List.{name}"), value)));
    attrs.extend(request.walltime.map(|time| ("Resource_List.walltime".into(), clock(time))));
    let ranks: Vec<_> =
        ranks.iter().map(|[processes, threads]| format!("{processes}:{threads}")).collect();
    attrs.insert("ranks".into(), ranks.join(" "));
    attrs.insert("arguments".into(), call.args.join(" "));
    let submission = Submission {
        name: if name.is_empty() { "none" } else { name }.into(),
        script: script.into(),
        args: get('F').and_then(shlex::split).unwrap_or_default(),
        env: exported(cluster, call, &options, &queue)?,
        cwd: call.cwd.clone(),
        attrs,
    };
    let is_array = request.array.is_some();
    let number =
        cluster.submit(call, submission, request).map_err(|why| refusal(cluster, &queue, why))?;
    if !is_kept {
        cluster.ids(number).into_iter().for_each(|id| cluster.model.forget(id));
    }
    Ok(Reply::out(if get('z').is_some() {
        String::new()
    } else {
        job::whole_id(number, is_array) + "\n"
    }))
}

/// `umask=022`, the only value of `-W` that is imitated.
pub(super) fn parse_umask(text: &str) -> Option<u32> {
    u32::from_str_radix(text.strip_prefix("umask=")?, 8).ok().filter(|&mask| mask <= 0o777)
}

fn check_name(cluster: &Cluster, name: &str) -> Result<(), Reply> {
    let is_legal = match is_pro(cluster) {
        true if name.len() > 230 => return Err(Reply::fail(2, "qsub: Job name is too long ")),
        true => {
            !name.is_empty()
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-+".contains(c))
        }
        false => name.len() <= 256 && name.chars().all(|c| c.is_ascii_graphic()),
    };
    if is_legal { Ok(()) } else { Err(usage(cluster, "qsub: illegal -N value")) }
}

fn array(cluster: &Cluster, options: &Letters) -> Result<Option<Array>, Reply> {
    let pro = is_pro(cluster);
    if !pro && last(options, 'J').is_some() {
        return Err(usage(cluster, "The -J option can only be used in conjunction with -P"));
    }
    let Some(spec) = last(options, either(cluster, 'J', 't')) else { return Ok(None) };
    let (list, limit) =
        spec.split_once('%').map_or((spec, None), |(list, limit)| (list, limit.parse().ok()));
    let range = |text: &str| {
        let (range, step) = text.split_once(':').filter(|_| pro).unwrap_or((text, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        let step = step.parse().ok().filter(|&step| step > 0)?;
        (first < last || (first == last && !pro))
            .then(|| (first..=last).step_by(step).take(1 << 20))
    };
    let ranges: Option<Vec<_>> =
        if pro { vec![list] } else { list.split(',').collect() }.into_iter().map(range).collect();
    match ranges {
        None if pro => Err(usage(cluster, "qsub: illegal -J value")),
        None => Err(refuse(cluster, (0, ""), (235, "Bad Job Array Request"))),
        Some(_) if pro && last(options, 'r') == Some("n") => {
            Err(usage(cluster, "qsub:  cannot submit non-rerunable Array Job"))
        }
        Some(ranges) => Ok(Some(Array { indices: ranges.into_iter().flatten().collect(), limit })),
    }
}

fn exported(cluster: &Cluster, call: &Call, options: &Letters, queue: &str) -> Result<Env, Reply> {
    let mut env = last(options, 'V').map(|_| call.env.clone()).unwrap_or_default();
    for item in last(options, 'v').into_iter().flat_map(|list| list.split(',')) {
        match item.split_once('=').or_else(|| Some((item, call.var(item)?))) {
            Some((name, value)) => set(&mut env, name, value),
            None if is_pro(cluster) => {
                return Err(Reply::fail(1, "qsub: cannot send environment with the job"));
            }
            None => return Err(Reply::fail(3, "invalid -v syntax")),
        }
    }
    for name in ["HOME", "LANG", "LOGNAME", "PATH", "SHELL"] {
        env.extend(call.var(name).map(|value| (format!("PBS_O_{name}"), value.into())));
    }
    set(&mut env, "PBS_O_HOST", HEAD);
    set(&mut env, either(cluster, "PBS_O_SYSTEM", "PBS_O_SERVER"), either(cluster, "Linux", HEAD));
    set(&mut env, "PBS_O_QUEUE", queue);
    set(&mut env, "PBS_O_WORKDIR", call.cwd.display());
    Ok(env)
}

fn refusal(cluster: &Cluster, queue: &str, why: Refusal) -> Reply {
    let whose = format!("user {}@{HEAD}, queue {queue}", cluster.host.user);
    let (pro, torque): ((i32, &str), (i32, String)) = match &why {
        Refusal::UnknownQueue => {
            ((170, "Unknown queue"), (172, "Unknown queue MSG=requested queue not found".into()))
        }
        Refusal::QueueClosed => (
            (173, "Queue is not enabled"),
            (175, format!("Queue is not enabled MSG=queue is disabled: {whose}")),
        ),
        Refusal::QueueJobLimit(_) | Refusal::UserJobLimit(_) => (
            (38, "would exceed queue generic's per-user limit"),
            (
                228,
                format!(
                    "Maximum number of jobs already in queue for user MSG=total number of current user's jobs exceeds the queue limit: {whose}"
                ),
            ),
        ),
        Refusal::ArrayLimit(most) => (
            (3, "Array job exceeds server or queue size limit"),
            (
                235,
                format!(
                    "Bad Job Array Request MSG=Requested array size too large, limit is {most}"
                ),
            ),
        ),
        Refusal::NodeCount => (
            (188, "Job violates queue and/or server resource limits"),
            (
                190,
                "Job exceeds queue resource limits MSG=Cannot satisfy queue min nodect requirement"
                    .into(),
            ),
        ),
        Refusal::Site(words) => ((1, words), (1, words.clone())),
    };
    refuse(cluster, pro, (torque.0, &torque.1))
}
