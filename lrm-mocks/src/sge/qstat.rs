//! `qstat`: jobs as a table or as XML, one job's details, and the queues' slots.

use std::fmt::Write;

use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Env, Reply, unsupported};
use crate::model::{Job, Obstacle, State};

const XML: &str = "<?xml version='1.0'?>\n";
const ROOT: &str = "<job_info  xmlns:xsd=\"http://arc.liv.ac.uk/repos/darcs/sge/source/dist/util/resources/schemas/qstat/qstat.xsd\">\n";

fn state(cluster: &Cluster, job: &Job) -> &'static str {
    match job.state {
        State::Pending if cluster.notes.contains_key(&(job.id, "error")) => "Eqw",
        State::Pending if job.blocked == Some(Obstacle::Held) => "hqw",
        State::Pending => "qw",
        State::Booting => "t",
        State::Running => "r",
        _ => "dr",
    }
}

/// A job, and the array tasks that share its row.
type Row<'a> = (&'a Job, String);

fn rows<'a>(cluster: &Cluster, jobs: &[&'a Job], each_task: bool) -> Vec<Row<'a>> {
    let alike = |a: &&Job, b: &&Job| {
        !each_task
            && a.id.number == b.id.number
            && a.shares.is_empty()
            && state(cluster, a) == state(cluster, b)
    };
    let row = |jobs: &[&'a Job]| {
        let all = jobs[0].request.array.as_ref().map_or(&[][..], |array| &array.indices);
        let step = all.get(1).map_or(1, |second| second - all[0]);
        let indices: Vec<u32> = jobs.iter().filter_map(|job| job.id.index).collect();
        let runs = indices.chunk_by(|a, b| a + step == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}:{step}"),
            _ => run[0].to_string(),
        });
        (jobs[0], runs.collect::<Vec<_>>().join(","))
    };
    jobs.chunk_by(alike).map(row).collect()
}

fn instance(cluster: &Cluster, job: &Job) -> String {
    job.shares
        .first()
        .map(|share| format!("{}@{}", job.request.queue, cluster.node_name(share.node)))
        .unwrap_or_default()
}

fn slots(cluster: &Cluster, job: &Job) -> u32 {
    super::request::pe(&cluster.submission(job.id.number)).map_or(1, |(_, slots)| slots)
}

fn priority(job: &Job) -> &'static str {
    if job.blocked == Some(Obstacle::Held) { "0.00000" } else { "0.50000" }
}

pub(super) fn call(cluster: &Cluster, call: &Call) -> Answer {
    let (mut options, mut args) = (Env::new(), call.args.iter());
    while let Some(arg) = args.next() {
        let value = match arg.as_str() {
            "-xml" | "-f" => None,
            "-g" | "-j" | "-s" | "-u" => args.next(),
            _ => return Err(unsupported(call, arg)),
        };
        options.insert(arg.clone(), value.cloned().unwrap_or_default());
    }
    let get = |name: &str| options.get(name).map(String::as_str);
    let is_xml = get("-xml").is_some();
    match (get("-j"), get("-f"), get("-g"), is_xml) {
        (Some(list), ..) => return details(cluster, call, list, is_xml),
        (_, Some(_), None, true) => return Ok(Reply::out(instances(cluster))),
        (_, None, Some("c"), false) => return Ok(Reply::out(summary(cluster))),
        (_, None, None | Some("d"), _)
            if get("-s").is_none_or(|states| ["r", "p"].contains(&states)) => {}
        _ => return Err(unsupported(call, "this listing")),
    }
    let [running, pending] = [("r", false), ("p", true)].map(|(letter, waits)| {
        let jobs = cluster
            .model
            .jobs()
            .filter(|job| !job.is_done() && (job.state == State::Pending) == waits);
        let jobs: Vec<&Job> =
            jobs.filter(|_| get("-s").is_none_or(|states| states == letter)).collect();
        rows(cluster, &jobs, get("-g").is_some())
    });
    Ok(Reply::out(if is_xml {
        let [running, pending] = [running, pending]
            .map(|rows| rows.iter().map(|row| xml(cluster, row)).collect::<String>());
        document(&running, &pending)
    } else {
        table(cluster, &[running, pending].concat())
    }))
}

fn document(queues: &str, pending: &str) -> String {
    format!(
        "{XML}{ROOT}  <queue_info>\n{queues}  </queue_info>\n  <job_info>\n{pending}  </job_info>\n</job_info>\n"
    )
}

fn element(opening: &str, fields: &[(&str, String)]) -> String {
    let escaped = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;");
    let fields: String = fields
        .iter()
        .map(|(name, value)| format!("      <{name}>{}</{name}>\n", escaped(value)))
        .collect();
    format!("    <{opening}>\n{fields}    </{}>\n", opening.split(' ').next().unwrap_or_default())
}

fn xml(cluster: &Cluster, (job, tasks): &Row) -> String {
    let (kind, time) = if job.shares.is_empty() {
        ("pending", "JB_submission_time")
    } else {
        ("running", "JAT_start_time")
    };
    let fields = [
        ("JB_job_number", job.id.number.to_string()),
        ("JAT_prio", priority(job).into()),
        ("JB_name", cluster.submission(job.id.number).name.clone()),
        ("JB_owner", cluster.host.user.clone()),
        ("state", state(cluster, job).into()),
        (
            time,
            cluster
                .date(job.started.unwrap_or(job.submitted))
                .strftime("%Y-%m-%dT%H:%M:%S")
                .to_string(),
        ),
        ("queue_name", instance(cluster, job)),
        ("slots", slots(cluster, job).to_string()),
        ("tasks", tasks.clone()),
    ];
    element(
        &format!("job_list state=\"{kind}\""),
        &fields[..fields.len() - usize::from(tasks.is_empty())],
    )
}

fn table(cluster: &Cluster, rows: &[Row]) -> String {
    let heading = "job-ID  prior   name       user         state submit/start at     queue                          slots ja-task-ID ";
    let lines = rows.iter().map(|(job, tasks)| {
        let (number, name, user) =
            (job.id.number, &cluster.submission(job.id.number).name, &cluster.host.user);
        let time = cluster
            .date(job.started.unwrap_or(job.submitted))
            .strftime("%m/%d/%Y %H:%M:%S")
            .to_string();
        let (state, queue, slots) =
            (state(cluster, job), instance(cluster, job), slots(cluster, job));
        let tasks = if tasks.is_empty() { "       " } else { tasks };
        format!(
            "{number:7} {} {name:10.10} {user:12} {state:5} {time} {queue:30} {slots:5} {tasks}\n",
            priority(job)
        )
    });
    rows.first()
        .map(|_| format!("{heading}\n{}\n", "-".repeat(113)))
        .into_iter()
        .chain(lines)
        .collect()
}

fn used(cluster: &Cluster, queue: &str, node: Option<usize>) -> usize {
    let jobs = cluster.model.jobs().filter(|job| !job.is_done() && job.request.queue == queue);
    jobs.flat_map(|job| &job.shares)
        .filter(|share| node.is_none_or(|node| node == share.node))
        .map(|share| share.cores.len())
        .sum()
}

fn instances(cluster: &Cluster) -> String {
    let mut text = String::new();
    for queue in &cluster.profile.queues {
        for (index, node) in cluster.model.nodes().iter().enumerate() {
            let fields = [
                ("name", format!("{}@{}", queue.name, node.spec.name)),
                ("qtype", "BIP".into()),
                ("slots_used", used(cluster, &queue.name, Some(index)).to_string()),
                ("slots_resv", "0".into()),
                ("slots_total", node.spec.cores.to_string()),
            ];
            text += &element("Queue-List", &fields);
        }
    }
    document(&text, "")
}

fn summary(cluster: &Cluster) -> String {
    let heading =
        "CLUSTER QUEUE                   CQLOAD   USED    RES  AVAIL  TOTAL aoACDS  cdsuE  ";
    let total = (cluster.profile.nodes.count * cluster.profile.nodes.cores) as usize;
    let lines = cluster.profile.queues.iter().map(|queue| {
        let (name, used) = (&queue.name, used(cluster, &queue.name, None));
        format!("{name:31}   0.00 {used:6}      0 {:6} {total:6}      0      0 \n", total - used)
    });
    format!("{heading}\n{}\n{}", "-".repeat(80), lines.collect::<String>())
}

fn details(cluster: &Cluster, call: &Call, list: &str, is_xml: bool) -> Answer {
    let numbers = list.split(',').filter_map(|id| id.parse().ok());
    let jobs: Vec<&Job> = numbers
        .filter_map(|number| cluster.model.elements(number).find(|job| !job.is_done()))
        .collect();
    match (jobs.is_empty(), is_xml) {
        (true, true) => {
            return Ok(Reply::out(format!(
                "{XML}<unknown_jobs >\n    <ST_name>{list}</ST_name>\n</unknown_jobs>\n"
            )));
        }
        (true, false) => {
            return Err(Reply::fail(1, format!("Following jobs do not exist: \n{list}")));
        }
        (false, true) => return Err(unsupported(call, "a job's details as XML")),
        (false, false) => {}
    }
    let mut text = String::new();
    for job in jobs {
        let submission = cluster.submission(job.id.number);
        let _ = writeln!(text, "{}\njob_number:                 {}", "=".repeat(62), job.id.number);
        let _ = writeln!(
            text,
            "owner:                      {}\njob_name:                   {}",
            cluster.host.user, submission.name
        );
        if let Some(path) = submission.attr("script_file") {
            let _ = writeln!(text, "script_file:                {path}");
        }
        if let Some(project) = submission.attr("P") {
            let _ = writeln!(text, "project:                    {project}");
        }
        if let Some((name, slots)) = super::request::pe(&submission) {
            let _ = writeln!(text, "parallel environment:  {name} range: {slots}");
        }
        for element in cluster.model.elements(job.id.number) {
            let Some(reason) = cluster.notes.get(&(element.id, "error")) else { continue };
            let time = cluster.date(element.submitted).strftime("%m/%d/%Y %H:%M:%S").to_string();
            let _ = writeln!(
                text,
                "error reason {:10}:      {time} [{}:1]: {reason}",
                element.id.index.unwrap_or(1),
                cluster.host.uid
            );
        }
        if let Some(Obstacle::Other(reasons)) = &job.blocked {
            let _ = writeln!(
                text,
                "scheduling info:            {}",
                reasons.replace('\n', &format!("\n{:28}", ""))
            );
        }
    }
    Ok(Reply::out(text))
}
