//! The commands that describe queues, hosts and parameters.

use super::extra;
use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Reply, unsupported};
use crate::model::Node;
use crate::profile::QueueSettings;

pub(super) fn call(cluster: &Cluster, call: &Call) -> Answer {
    let args = Vec::from_iter(call.args.iter().map(String::as_str));
    let table = |heading: &str, row: fn(&Node) -> String| {
        heading.to_owned() + &cluster.model.nodes().iter().map(row).collect::<String>()
    };
    Ok(Reply::out(match (call.command.as_str(), &args[..]) {
        ("bqueues", ["-l"]) => {
            let queues = cluster.profile.queues.iter().map(|queue| describe(cluster, queue));
            Vec::from_iter(queues).join(&format!("{}\n", "-".repeat(79)))
        }
        ("bhosts", [] | ["-w"] | ["-w", "-X"]) => table(
            "HOST_NAME          STATUS          JL/U    MAX  NJOBS    RUN  SSUSP  USUSP    RSV \n",
            |node| {
                let (name, most, used) = (&node.spec.name, node.spec.cores, node.used_cores());
                let status = if node.lost {
                    "unavail"
                } else if used == most {
                    "closed_Full"
                } else {
                    "ok"
                };
                format!("{name:19}{status:19}-{most:7}{used:7}{used:7}      0      0      0\n")
            },
        ),
        ("lshosts", [] | ["-w"]) => table(
            "HOST_NAME                       type       model  cpuf ncpus maxmem maxswp server RESOURCES\n",
            |node| {
                let (name, cores, gibibytes) =
                    (&node.spec.name, node.spec.cores, node.spec.memory_mb as f64 / 1024.0);
                format!(
                    "{name:30}X86_64    Intel_E5  12.5{cores:6}{gibibytes:6.1}G      -    Yes ()\n"
                )
            },
        ),
        ("bparams", ["-a"]) => format!(
            "lsb.params configuration at {}\n\tDEFAULT_QUEUE = {}\n\tRESOURCE_RESERVE_PER_TASK = {}\n",
            cluster.date(cluster.model.now()).strftime("%a %b %e %T %Y"),
            cluster.default_queue(),
            if extra(cluster).reserve_per_task { "Y" } else { "N" }
        ),
        _ => return Err(unsupported(call, &args.join(" "))),
    }))
}

fn describe(cluster: &Cluster, queue: &QueueSettings) -> String {
    let default =
        if queue.name == cluster.default_queue() { "  This is the default queue." } else { "" };
    let door = if queue.closed { "Closed" } else { "Open" };
    let status = format!("{door}:{}", if queue.stopped { "Inact" } else { "Active" });
    let mut text = format!(
        "\nQUEUE: {}\n  -- No description provided.{default}\n\nPARAMETERS/STATISTICS\n\
         PRIO NICE STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN SSUSP USUSP  RSV PJOBS \n \
         30    0  {status:18}-    -    -    -     0     0     0     0     0    0     0\n\
         Interval for a host to accept two jobs is 0 seconds\n\n",
        queue.name
    );
    let run_limit = |time: crate::profile::Span| {
        format!(" RUNLIMIT                \n {:.1} min\n\n", time.0.as_secs_f64() / 60.0)
    };
    // The headings stand only where there are both.
    if let Some(time) = queue.default_time {
        text += &format!("DEFAULT LIMITS:\n{}MAXIMUM LIMITS:\n", run_limit(time));
    }
    text.extend(queue.max_time.map(run_limit));
    text.extend(queue.max_cores.map(|most| {
        let least = queue.min_cores.map_or(String::new(), |least| format!("{least} {least} "));
        format!(" TASKLIMIT\n {least}{most}\n\n")
    }));
    text + "SCHEDULING POLICIES:  EXCLUSIVE\n\nUSERS: all  \nHOSTS:  all \n\n"
}
