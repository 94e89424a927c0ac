use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use coaster_engine::text::count;
use serde_json::{Value, json};

use super::{Check, Finding, of_pool};
use crate::suite::driver::Driver;
use crate::suite::{Halt, Need, Shape, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    needs: &[Need::Pool, Need::Facts],
    own_runs: |_, subject| Vec::from_iter(shape(subject).map(|shape| (shape, 10))),
    ..of_pool("mpi", "a task's ranks are one world on two nodes, and end with it", judge)
};

/// For a launcher that hangs.
const PATIENCE: &str = "45s";

fn shape(subject: &Subject) -> Option<Shape> {
    let (site, capacity) = (&subject.site, &subject.capacity);
    let nodes = capacity.min_nodes.max(2).next_multiple_of(site.node_granularity.get());
    let shape = Shape { nodes, ..subject.shape(1, Duration::from_mins(3)) };
    (site.is_batch() && nodes <= capacity.most_nodes).then_some(shape)
}

/// What the ranks of one task said.
#[derive(Default)]
struct Heard {
    /// The lines of the node file.
    wanted: Vec<String>,
    /// The node and the number of each rank.
    ranks: Vec<(String, String)>,
    /// As MPI gives them. There are none where no program could be built.
    sizes: BTreeSet<String>,
    strays: BTreeSet<String>,
    other_lines: Vec<String>,
    error: Option<String>,
}

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let shape =
        shape(subject).ok_or(Halt::DoesNotApply("the site has no pilots of several nodes"))?;
    let has_mpiexec = |suite: &Suite| -> Trial<bool> {
        Ok(suite.pool(subject)?.facts()?.iter().any(|sight| sight.text("mpiexec").is_some()))
    };
    if subject.site.mpi.is_none() && !has_mpiexec(suite)? {
        return Err(Halt::DoesNotApply("the site has no `mpi`, and its nodes no mpiexec"));
    }
    let ranks = 2 * subject.capacity.node.cores.min(2) as usize;
    let mut run = Driver::on(suite, subject, shape, &[])?;
    let word = format!("{:x}", run.began.to_bits());
    let task = |part: &str, timeout: &str| {
        let command = ["/bin/bash", "-c", include_str!("mpi.sh"), "mpi", part, &word];
        json!({ "command": command, "nodes": 2, "ranks": ranks, "timeout": timeout, "retries": 0 })
    };
    let met = perform(&mut run, task("meet", PATIENCE))?;
    let finding = judge_world(subject, ranks, &met);
    if finding.advice.is_some() {
        return Ok(finding);
    }
    perform(&mut run, task("stay", "3s"))?;
    let after = perform(&mut run, task("search", PATIENCE))?;
    Ok(match (Vec::from_iter(after.strays).join(", "), after.error) {
        (nodes, _) if !nodes.is_empty() => mend(
            finding.but("ranks outlive their task"),
            subject,
            &format!("on {nodes}, the launcher's ranks neither end with it nor keep its variables"),
        ),
        (_, Some(error)) => finding
            .but(format!("after a task's timeout, the next one failed: {error}"))
            .because(after.other_lines)
            .fail("the launcher does not recover from being ended; try another in `mpi`"),
        (_, None) => finding,
    })
}

fn perform(run: &mut Driver, task: Value) -> Trial<Heard> {
    run.send([task]);
    run.await_queue(|run| Ok(run.is_drained()))?;
    let id = run.sent.to_string();
    let row = run.results(&["--task", &id])?.pop().unwrap_or_default();
    let mut heard = Heard { error: row["error"].as_str().map(String::from), ..Heard::default() };
    for line in run.ask("output", &["--task", &id])?.lines() {
        match Vec::from_iter(line.split(' '))[..] {
            ["mpi", "wanted", node] => heard.wanted.push(node.to_owned()),
            ["mpi", "stray", node] => drop(heard.strays.insert(node.to_owned())),
            ["mpi", "rank", node, rank, ref size @ ..] => {
                heard.ranks.push((node.to_owned(), rank.to_owned()));
                heard.sizes.extend(size.iter().map(|&size| size.to_owned()));
            }
            _ if heard.other_lines.len() < 12 => heard.other_lines.push(line.to_owned()),
            _ => {}
        }
    }
    Ok(heard)
}

fn judge_world(subject: &Subject, ranks: usize, heard: &Heard) -> Finding {
    let mut by_node = BTreeMap::<&str, Vec<&str>>::new();
    heard.ranks.iter().for_each(|(node, rank)| by_node.entry(node).or_default().push(rank));
    let numbers = BTreeSet::from_iter(heard.ranks.iter().map(|(_, rank)| rank));
    let measured = format!(
        "{} on {}{}",
        count(heard.ranks.len() as u64, "rank"),
        count(by_node.len() as u64, "node"),
        if heard.sizes.is_empty() { ", by the launcher's word alone" } else { "" }
    );
    let mut wanted = heard.wanted.clone();
    wanted.dedup();
    let wanted = wanted.join(" and ");
    let finding = Finding::new(measured, format!("one world of {ranks} ranks on 2 nodes"))
        .because(by_node.iter().map(|(node, ranks)| format!("{node}: ranks {}", ranks.join(", "))))
        .because(heard.sizes.is_empty().then(|| "no MPI program could be built with mpicc".into()));
    let is_one_world =
        numbers.len() == ranks && heard.sizes.iter().all(|it| *it == ranks.to_string());
    let fault = if let Some(error) = &heard.error {
        format!("on {wanted}, the launcher failed: {error}")
    } else if by_node.len() != 2 || by_node.values().any(|own| own.len() != ranks / 2) {
        format!(
            "the launcher does not start {} on each of {wanted}",
            count(ranks as u64 / 2, "rank")
        )
    } else if !is_one_world {
        format!(
            "on {wanted}, the ranks are worlds of their own, so the launcher is not their MPI's"
        )
    } else {
        return finding;
    };
    mend(finding.because(heard.other_lines.clone()), subject, &fault)
}

fn mend(finding: Finding, subject: &Subject, fault: &str) -> Finding {
    let site = &subject.site;
    match site.mpi.as_deref() {
        mpi if site.scheduler.name() == "slurm" && mpi != Some("srun") => {
            finding.fail(fault).set("mpi", "srun")
        }
        Some(_) => finding.fail(fault).remove("mpi"),
        None => {
            finding.fail(format!("{fault}; give the site's own launcher as a template in `mpi`"))
        }
    }
}
