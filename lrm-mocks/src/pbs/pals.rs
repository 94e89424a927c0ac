//! The `mpiexec` and `aprun` of HPE's PALS, from the help of its published client.

use super::launch;
use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Process, Reply, Step, set};
use crate::getopt::{self, Options};

const MPIEXEC: &str = "n:np= ppn= d:depth= cpu-bind= mem-bind= hosts= wdir= envall transfer no-transfer \
    line-buffer pmi= abort-on-failure no-abort-on-failure";

/// Unlike ALPS's, it has no `-cc`, `-cp`, `-ss`, `-sl`, `-sn` or `-t`.
const APRUN: &str = "n:pes= N:pes-per-node= d:cpus-per-pe= cc= cpu-binding= L:node-list= wdir= \
    b:bypass-app-transfer B:batch-args j:cpus-per-cu= m:memory-per-pe= q:quiet S:pes-per-numa-node= \
    ss T:sync-output pmi= abort-on-failure no-abort-on-failure";

pub(super) fn call(cluster: &Cluster, call: &Call) -> Answer {
    let job = launch::own_job(cluster, call)?;
    let fail = |why: &str| Reply::fail(1, format!("{}: {why}", call.command));
    let (spec, [ranks, per_node, depth, list]) = match call.command.as_str() {
        "aprun" => (APRUN, ["pes", "pes-per-node", "cpus-per-pe", "node-list"]),
        _ => (MPIEXEC, ["np", "ppn", "depth", "hosts"]),
    };
    let is_long =
        |arg: &str| spec == MPIEXEC && ["-np", "-ppn", "-hosts", "-wdir", "-envall"].contains(&arg);
    let args: Vec<_> = call
        .args
        .iter()
        .map(|arg| if is_long(arg) { format!("-{arg}") } else { arg.clone() })
        .collect();
    let mut options = Options::new();
    let operands = getopt::parse(spec, &args, true, &mut options).map_err(|why| fail(&why))?;
    let argv = &call.args[args.len() - operands.len()..];
    if argv.is_empty() {
        return Err(fail("no executable given"));
    }
    let number = |name: &str| {
        let parse = |text: &String| text.parse::<usize>().ok().filter(|&number| number > 0);
        let given = options.get(name).map(parse);
        given
            .map(|number| number.ok_or_else(|| fail(&format!("invalid value for --{name}"))))
            .transpose()
    };
    let own = launch::hosts(cluster, job);
    let hosts = options.get(list).map_or(own.clone(), |list| list.split(',').collect());
    let (ranks, depth) = (number(ranks)?.unwrap_or(1), number(depth)?.unwrap_or(1));
    let per_node = number(per_node)?.unwrap_or(ranks.div_ceil(hosts.len()));
    if ranks.div_ceil(per_node) > hosts.len() || hosts.iter().any(|host| !own.contains(host)) {
        return Err(fail("Cannot place all ranks on node list"));
    }
    let task = |rank: usize| {
        let mut env = call.env.clone();
        set(&mut env, "PALS_APID", job.id.number);
        set(&mut env, "PALS_RANKID", rank);
        set(&mut env, "PALS_LOCAL_RANKID", rank % per_node);
        set(&mut env, "PALS_NODEID", rank / per_node);
        set(&mut env, "PALS_DEPTH", depth);
        if spec == APRUN {
            set(&mut env, "ALPS_APP_ID", job.id.number);
            set(&mut env, "ALPS_APP_PE", rank);
            set(&mut env, "ALPS_APP_DEPTH", depth);
        }
        Process {
            node: hosts[rank / per_node].into(),
            argv: argv.into(),
            env,
            cwd: options.get("wdir").map_or(call.cwd.clone(), |dir| call.cwd.join(dir)),
            umask: Some(launch::umask(cluster, job)),
            ..Process::default()
        }
    };
    Ok(Reply::run(Step {
        job: Some(job.id),
        tasks: (0..ranks).map(task).collect(),
        stdin: true,
        kill_on_failure: !options.contains_key("no-abort-on-failure"),
        die_with_launcher: true,
        ..Step::default()
    }))
}
