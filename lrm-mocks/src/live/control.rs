//! The `lrm-mock` subcommands that inspect or upset a running cluster.

use serde_json::{Value, json};

use super::server::Server;
use crate::dialect::Reply;
use crate::model::{End, Exit, Job, Node, State};

impl Server {
    pub(super) fn control(&mut self, args: &[String]) -> Reply {
        let model = &self.cluster.model;
        let lines =
            |lines: Vec<Value>| lines.iter().map(|line| format!("{line}\n")).collect::<String>();
        match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["jobs"] => {
                return Reply::out(lines(model.jobs().map(|job| self.describe(job)).collect()));
            }
            ["nodes"] => {
                return Reply::out(lines(model.nodes().iter().map(describe_node).collect()));
            }
            ["outage", switch] => self.cluster.outage = switch == "on",
            ["queue", name, switch] => {
                if !self.cluster.set_queue_stopped(name, switch == "stop") {
                    return Reply::fail(2, format!("lrm-mock: there is no queue `{name}`"));
                }
            }
            [verb @ ("lose-node" | "restore-node"), name] => match model.node_named(name) {
                Some(node) if verb == "lose-node" => self.lose_node(node),
                Some(node) if self.agent(name).is_some() => self.cluster.model.restore_node(node),
                Some(_) => return Reply::fail(1, format!("lrm-mock: `{name}` has no agent")),
                None => return Reply::fail(2, format!("lrm-mock: there is no node `{name}`")),
            },
            _ => return Reply::fail(2, "lrm-mock: unknown control command"),
        }
        Reply::default()
    }

    fn describe(&self, job: &Job) -> Value {
        let cluster = &self.cluster;
        let state = match job.state {
            State::Pending => "pending",
            State::Booting => "booting",
            State::Running => "running",
            State::Ending(_) => "ending",
            State::Done(End::Finished) => "finished",
            State::Done(End::Cancelled) => "cancelled",
            State::Done(End::Walltime) => "timeout",
            State::Done(End::NodeLost) => "node-lost",
        };
        let unix = |time| cluster.date(time).timestamp().as_duration().as_secs_f64();
        let submission = cluster.submission(job.id.number);
        json!({
            "id": job.id.number,
            "index": job.id.index,
            "name": submission.name,
            "queue": job.request.queue,
            "account": submission.attr("account").or(submission.attr("A")).or(submission.attr("accounting_group")),
            "project": submission.attr("P"),
            "qos": submission.attr("qos"),
            "state": state,
            "blocked": job.blocked.as_ref().map(|obstacle| format!("{obstacle:?}")),
            "nodes": cluster.grant(job),
            "walltime": job.request.walltime.map(|time| time.as_secs_f64()),
            "submitted": unix(job.submitted),
            "started": job.started.map(unix),
            "ended": job.ended.map(unix),
            "exit_code": job.exit.map(Exit::code),
        })
    }
}

fn describe_node(node: &Node) -> Value {
    let spec = &node.spec;
    let used = if node.reserved { spec.cores } else { node.used_cores() };
    json!({ "name": spec.name, "up": !node.lost, "cores": spec.cores, "used": used })
}
