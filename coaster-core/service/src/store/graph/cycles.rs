//! Finds tasks that wait for each other. A submission can close a cycle only among its own tasks,
//! and only if one of them waits for itself or a later one.

use coaster_engine::problem::{Problem, Result};
use coaster_engine::text::printable;
use rustc_hash::FxHashMap;

use super::{ONE_TASK, PAGE};
use crate::store::Store;

const TASKS_SHOWN: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Node {
    Gate(u32),
    /// Its tasks up to one.
    Cohort(u32, u32),
}

/// A node, and for a gate the task by which it is reached.
type Edge = (Node, Option<u32>);

#[derive(PartialEq)]
enum Visit {
    Open,
    Closed,
}

impl Store {
    pub(super) fn find_cycle(&self, lowest: u32, source: &str) -> Result<Option<Problem>> {
        let select = "SELECT DISTINCT gate FROM waits WHERE gate >= ? AND up_to >= gate ORDER BY gate LIMIT ?";
        let (mut visits, mut next) = (FxHashMap::default(), lowest);
        while let page @ [.., (last,)] = &self.list::<(u32,)>(select, [next, PAGE])?[..] {
            for &(gate,) in page {
                if let Some(tasks) = self.search(gate, lowest, &mut visits)? {
                    return self.describe(&tasks, source).map(Some);
                }
            }
            next = last + 1;
        }
        Ok(None)
    }

    /// Depth first, with a stack of its own, since a chain may be a million long.
    fn search(
        &self,
        root: u32,
        lowest: u32,
        visits: &mut FxHashMap<Node, Visit>,
    ) -> Result<Option<Vec<u32>>> {
        let mut path: Vec<(Edge, usize)> = Vec::new();
        let mut edges: Vec<Edge> = vec![(Node::Gate(root), None)];
        loop {
            while let Some(((node, _), _)) = path.pop_if(|(_, below)| *below == edges.len()) {
                visits.insert(node, Visit::Closed);
            }
            let Some(edge @ (node, task)) = edges.pop() else { return Ok(None) };
            match visits.get(&node) {
                Some(Visit::Closed) => {}
                Some(Visit::Open) => {
                    let cycle = path.iter().skip_while(|((other, _), _)| *other != node).skip(1);
                    return Ok(Some(
                        task.into_iter().chain(cycle.filter_map(|(edge, _)| edge.1)).collect(),
                    ));
                }
                None => {
                    path.push((edge, edges.len()));
                    self.add_edges(node, lowest, visits, &mut edges)?;
                    visits.insert(node, Visit::Open);
                }
            }
        }
    }

    fn add_edges(
        &self,
        node: Node,
        lowest: u32,
        visits: &FxHashMap<Node, Visit>,
        edges: &mut Vec<Edge>,
    ) -> Result<()> {
        let to_task =
            |task| Ok::<_, Problem>(self.gate_of(task)?.map(|gate| (Node::Gate(gate), Some(task))));
        match node {
            Node::Gate(gate) => {
                let select = "SELECT cohort, up_to FROM waits WHERE gate = ? AND up_to >= ?";
                for (cohort, up_to) in self.list(select, [gate, lowest])? {
                    edges.extend(match cohort {
                        ONE_TASK => to_task(up_to)?,
                        _ => Some((Node::Cohort(cohort, up_to), None)),
                    });
                }
            }
            Node::Cohort(cohort, up_to) => {
                let mut select = self.db.prepare_cached(
                    "SELECT task FROM cohorts JOIN marks USING (key)
                     WHERE id = ? AND task BETWEEN ? AND ? ORDER BY task DESC",
                )?;
                let mut covered_from = u32::MAX;
                for task in select.query_map([cohort, lowest, up_to], |row| row.get(0))? {
                    let task = task?;
                    if visits.contains_key(&Node::Cohort(cohort, task)) {
                        edges.push((Node::Cohort(cohort, task), None));
                        break;
                    } else if task < covered_from
                        && let Some(edge @ (Node::Gate(gate), _)) = to_task(task)?
                    {
                        covered_from = gate;
                        edges.push(edge);
                    }
                }
            }
        }
        Ok(())
    }

    fn gate_of(&self, task: u32) -> Result<Option<u32>> {
        let select = "SELECT iif(last >= ?1, first, NULL) FROM gates WHERE first <= ?1 ORDER BY first DESC LIMIT 1";
        self.value(select, [task])
    }

    /// Each of `tasks` waits for the next, and the last for the first.
    fn describe(&self, tasks: &[u32], source: &str) -> Result<Problem> {
        let earliest = (0..tasks.len()).min_by_key(|&index| tasks[index]).unwrap_or(0);
        let select = "SELECT line + id - first, extra ->> 'name' FROM tasks, gates
            WHERE id = ?1 AND first = (SELECT max(first) FROM gates WHERE first <= ?1)";
        let mut shown = Vec::new();
        for task in tasks.iter().cycle().skip(earliest).take(tasks.len().min(TASKS_SHOWN)) {
            shown.extend(self.list::<(i64, Option<String>)>(select, [task])?);
        }
        let mut names = Vec::from_iter(shown.iter().map(|(line, name)| match name {
            Some(name) => format!("`{}` ({source}{line})", printable(name)),
            None => format!("{source}{line}"),
        }));
        names.extend(
            (tasks.len() > TASKS_SHOWN).then(|| format!("{} more", tasks.len() - TASKS_SHOWN)),
        );
        let problem = match &names[..] {
            [only] => Problem::new(format!("a cycle: {only} waits for itself"))
                .remedy("a name stands for every task that has it, so give this one another"),
            _ => Problem::new(format!(
                "a cycle: {} waits for {}, which waits for the first",
                names[0],
                names[1..].join(", which waits for ")
            ))
            .remedy("take one of them out of `after` or `after_any`"),
        };
        Ok(problem.at(format_args!("{source}{}", shown[0].0)))
    }
}
