//! An `ssh` that reaches the cluster's own nodes and its head, and nothing else.

use crate::cluster::{Cluster, HEAD};
use crate::dialect::{Answer, Call, Process, Reply, Step};
use crate::model::State;

const WITH_VALUE: &str = "BbcDEeFIiJLlmOoPpQRSWw";
const FLAGS: &str = "46AaCfGgKkMNnqsTtVvXxYy";

pub(crate) fn call(cluster: &Cluster, call: &Call) -> Answer {
    let usage = || Reply::fail(255, "usage: ssh [options] destination command [argument ...]");
    let (mut host, mut stdin, mut command) = (None, true, Vec::new());
    let mut args = call.args.iter().map(String::as_str);
    // As in OpenSSH, options may also follow the host.
    while let Some(arg) = args.next() {
        if arg == "--" {
            host = host.or_else(|| args.next());
            break;
        } else if let Some(letters) = arg.strip_prefix('-') {
            for (at, letter) in letters.char_indices() {
                if WITH_VALUE.contains(letter) {
                    if at + 1 == letters.len() {
                        args.next().ok_or_else(usage)?;
                    }
                    break;
                } else if !FLAGS.contains(letter) {
                    return Err(Reply::fail(255, format!("unknown option -- {letter}")));
                }
                stdin &= letter != 'n';
            }
        } else if host.is_none() {
            host = Some(arg);
        } else {
            command.push(arg);
            break;
        }
    }
    command.extend(args);
    let host = host.and_then(|host| host.rsplit('@').next()).ok_or_else(usage)?;
    let node = cluster.model.node_named(host);
    if node.is_none() && host != HEAD {
        let why = "Name or service not known";
        return Err(Reply::fail(255, format!("ssh: Could not resolve hostname {host}: {why}")));
    }
    if node.is_some_and(|node| cluster.model.nodes()[node].lost) {
        let why = "No route to host";
        return Err(Reply::fail(255, format!("ssh: connect to host {host} port 22: {why}")));
    }
    // The caller's job adopts the session on its own nodes, as a site's PAM module or epilogue does.
    let job = call.var("LRM_MOCK_JOB").and_then(|mark| {
        let live = cluster
            .model
            .jobs()
            .filter(|job| matches!(job.state, State::Running | State::Ending(_)));
        live.filter(|job| job.shares.iter().any(|share| Some(share.node) == node))
            .find(|job| cluster.mark(job.id) == mark)
    });
    let mut argv = vec!["/bin/bash".to_owned()];
    if !command.is_empty() {
        argv.extend(["--norc".into(), "-c".into(), command.join(" ")]);
    }
    let bin = cluster.host.dir.join("bin");
    let task = Process {
        node: host.into(),
        argv,
        env: cluster.login_env(&format!("{}:/usr/local/bin:/usr/bin:/bin", bin.display())),
        cwd: cluster.host.home.clone(),
        fallback_cwd: Some("/".into()),
        ..Process::default()
    };
    Ok(Reply::run(Step { job: job.map(|job| job.id), tasks: vec![task], stdin, ..Step::default() }))
}
