//! `qconf`: the queues, the parallel environments and the rest of the configuration.

use super::{complex, extra, pe_list, pe_list_on};
use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Reply, clock, unsupported};
use crate::profile::QueueSettings;

/// `name=value`, where a bare name has the value `NONE`, and `+` in a value is a space.
const QUEUE_SETTINGS: &str = "load_thresholds suspend_thresholds nsuspend=1 suspend_interval=00:05:00 \
    priority=0 min_cpu_interval=00:05:00 processors=UNDEFINED qtype=BATCH+INTERACTIVE ckpt_list \
    pe_list={pes} rerun=FALSE slots={slots} tmpdir=/tmp shell=/bin/sh prolog epilog \
    shell_start_mode=posix_compliant starter_method suspend_method resume_method terminate_method \
    notify=00:00:60 owner_list user_lists xuser_lists subordinate_list complex_values projects \
    xprojects calendar initial_state=default s_rt=INFINITY h_rt={h_rt}";

fn queue(cluster: &Cluster, number: usize, queue: &QueueSettings, host: Option<&str>) -> String {
    let hosts: Vec<&str> =
        cluster.model.nodes().iter().map(|node| node.spec.name.as_str()).collect();
    let limits = ["cpu", "fsize", "data", "stack", "core", "rss", "vmem"]
        .map(|name| format!("s_{name}=INFINITY h_{name}=INFINITY"));
    let settings = format!(
        "qname={} {} seq_no={number} {QUEUE_SETTINGS} {}",
        queue.name,
        host.map_or(format!("hostlist={}", hosts.join("+")), |host| format!("hostname={host}")),
        limits.join(" ")
    );
    lines(&settings, 21)
        .replace("{pes}", host.map_or(pe_list(queue), |host| pe_list_on(queue, host)))
        .replace("{slots}", &cluster.profile.nodes.cores.to_string())
        .replace("{h_rt}", &queue.max_time.map_or("INFINITY".into(), |span| clock(span.0)))
}

fn lines(settings: &str, width: usize) -> String {
    let pairs = settings
        .split_whitespace()
        .map(|setting| setting.split_once('=').unwrap_or((setting, "NONE")));
    pairs.map(|(name, value)| format!("{name:width$} {}\n", value.replace('+', " "))).collect()
}

pub(super) fn call(cluster: &Cluster, call: &Call) -> Answer {
    let (site, queues) = (extra(cluster), &cluster.profile.queues);
    let list = |mut names: Vec<&String>| {
        names.sort();
        names.into_iter().map(|name| format!("{name}\n")).collect::<String>()
    };
    Ok(Reply::out(match call.args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["-sql"] => list(queues.iter().map(|queue| &queue.name).collect()),
        ["-spl"] => list(site.pe.keys().collect()),
        ["-sel"] => list(cluster.model.nodes().iter().map(|node| &node.spec.name).collect()),
        ["-sprjl"] if site.projects.is_empty() => {
            return Err(Reply::fail(1, "no project list defined"));
        }
        ["-sprjl"] => list(site.projects.iter().collect()),
        ["-sc"] => complex::table(cluster),
        ["-sconf"] => {
            let policy = cluster.model.policy();
            let settings = format!(
                "enforce_project={} max_aj_tasks={} max_u_jobs={}",
                site.enforce_project,
                policy.max_array.unwrap_or(0),
                policy.max_jobs.unwrap_or(0)
            );
            format!("#global:\n{}", lines(&settings, 28))
        }
        ["-se", host] if cluster.model.node_named(host).is_some() => {
            let (values, memory) = (complex::capacities(cluster), cluster.profile.nodes.memory_mb);
            let load = format!("mem_free={memory}.000000M,mem_total={memory}.000000M");
            lines(&format!("hostname={host} complex_values={values} load_values={load}"), 21)
        }
        ["-sq", name] => {
            let missing = || {
                Reply::fail(
                    1,
                    format!("No cluster queue or queue instance matches the phrase \"{name}\""),
                )
            };
            let (own, host) =
                name.split_once('@').map_or((name, None), |(own, host)| (own, Some(host)));
            let number = queues
                .iter()
                .position(|queue| queue.name == own)
                .filter(|_| host.is_none_or(|host| cluster.model.node_named(host).is_some()))
                .ok_or_else(missing)?;
            queue(cluster, number, &queues[number], host)
        }
        ["-sp", name] => {
            let pe = site
                .pe
                .get(name)
                .ok_or_else(|| Reply::fail(1, format!("{name} is not a parallel environment")))?;
            let (rule, slaves) =
                (&pe.allocation_rule, pe.control_slaves.to_string().to_uppercase());
            let settings = format!(
                "pe_name={name} slots=9999 user_lists xuser_lists start_proc_args stop_proc_args \
                 allocation_rule={rule} control_slaves={slaves} job_is_first_task=FALSE \
                 urgency_slots=min accounting_summary=FALSE qsort_args"
            );
            lines(&settings, 18)
        }
        _ => return Err(unsupported(call, &call.args.join(" "))),
    }))
}
