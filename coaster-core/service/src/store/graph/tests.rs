//! The tables against a plain list of who waits for whom, with an engine's counts beside them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use coaster_engine::task::{QueueKey, Requirements, Turn};
use coaster_engine::{Event, Record, State, Tally, TaskResult};
use coaster_protocol::{Command, Files, TaskId};
use fastrand::Rng;

use crate::intake::{NewTask, Origin, Prerequisite, Target};
use crate::store::{RunRecord, Store};

fn task(line: u64, name: Option<&str>, after: &[(Target, bool)]) -> NewTask {
    let wait = |(target, must_succeed): &(Target, bool)| Prerequisite {
        target: target.clone(),
        must_succeed: *must_succeed,
    };
    let plain = NewTask::new(Command::Shell("true".into()), line).unwrap();
    NewTask { name: name.map(str::to_owned), after: after.iter().map(wait).collect(), ..plain }
}

fn named(name: &str) -> (Target, bool) {
    (Target::Name(name.to_owned()), true)
}

type Waits = Vec<(u32, bool)>;

struct Run {
    store: Store,
    /// For each task, its name, and those that it waits for with whether they must succeed.
    tasks: Vec<(Option<String>, Waits)>,
    /// What an engine would know.
    queues: BTreeMap<QueueKey, (Turn, u64)>,
    held: u64,
    finished: Tally,
    loaded: BTreeSet<u32>,
    cancelled: BTreeSet<u32>,
}

impl Run {
    fn new() -> Run {
        let store = Store::nameless(&RunRecord::default()).unwrap();
        store.db.execute_batch("COMMIT; PRAGMA journal_mode = MEMORY").unwrap();
        let (tasks, queues, held, finished, loaded, cancelled) = Default::default();
        Run { store, tasks, queues, held, finished, loaded, cancelled }
    }

    fn submit(&mut self, tasks: Vec<NewTask>) -> Result<(), String> {
        let first = self.store.submit("f:", |store| store.insert(&Origin::default(), tasks));
        first.unwrap().map(drop).map_err(|problem| problem.what)
    }

    fn states(&self) -> Vec<State> {
        self.store.all("SELECT ifnull(state, 'queued') FROM tasks LEFT JOIN results ON task = id ORDER BY id", |row| {
            crate::store::state(row.get_ref(0)?.as_str()?)
        }).unwrap()
    }

    /// Hears the news, and returns the tasks that have become ready, by queue and turn.
    fn load(&mut self) -> Vec<u32> {
        for event in self.store.news().unwrap() {
            match event {
                Event::Added { queue, count, .. } => {
                    self.queues.entry(queue).or_default().1 += count
                }
                Event::Held(count) => self.held = count,
                Event::Dropped(count) => self.finished.cancelled += count,
                Event::Forgotten(Tally { done, failed, cancelled, .. }) => {
                    self.finished.done -= done;
                    self.finished.failed -= failed;
                    self.finished.cancelled -= cancelled;
                }
                other => panic!("{other:?}"),
            }
        }
        let mut ready = Vec::new();
        for (&queue, (after, count)) in &mut self.queues {
            while let tasks @ [_, ..] = &self.store.load(queue, *after, 3).unwrap()[..] {
                for task in tasks {
                    assert!(std::mem::replace(after, task.position.turn) < task.position.turn);
                    assert_eq!(
                        self.store.ticket(task.id).unwrap().unwrap().position,
                        task.position
                    );
                    assert!(self.loaded.insert(task.id.0));
                    *count -= 1;
                    ready.push(task.id.0);
                }
            }
            assert_eq!(*count, 0);
        }
        assert_eq!(
            self.store.tally,
            Tally { queued: self.held + self.loaded.len() as u64, ..self.finished }
        );
        ready
    }

    fn end(&mut self, task: u32, state: State) {
        assert!(self.loaded.remove(&task));
        *self.finished.of(state) += 1;
        let result = TaskResult { state, ..TaskResult::cancelled(TaskId(task), 1) };
        self.store.record(Record::Result(result)).unwrap();
    }

    /// Absent while it must wait, and then whether it may run.
    fn verdict(&self, task: u32, states: &[State]) -> Option<bool> {
        let waits = self.tasks[task as usize - 1].1.iter();
        let mut waits =
            waits.map(|&(other, must_succeed)| (states[other as usize - 1], must_succeed));
        if waits.clone().any(|(state, must_succeed)| {
            must_succeed && matches!(state, State::Failed | State::Cancelled)
        }) {
            return Some(false);
        }
        waits.all(|(state, _)| state != State::Queued).then_some(true)
    }

    fn submit_at_random(&mut self, dice: &mut Rng) {
        let (before, mut tasks) = (self.tasks.len() as u32, Vec::<NewTask>::new());
        let total = before + dice.u32(1..12);
        let name = |dice: &mut Rng| format!("n{}", dice.u32(total / 3 / 2..=total / 3));
        for id in before + 1..=total {
            let target = |dice: &mut Rng| match dice.u32(..8) {
                0 => Target::Id(TaskId(dice.u32(1..=total))),
                1..4 => Target::Name(name(dice)),
                _ => Target::Id(TaskId(dice.u32(1..id.max(2)))),
            };
            let after = Vec::from_iter(
                (0..dice.u32(..5) / 2 * u32::from(id > 1)).map(|_| (target(dice), dice.bool())),
            );
            let mut new = task(id.into(), dice.bool().then(|| name(dice)).as_deref(), &after);
            if let Some(last) = tasks.last().filter(|_| dice.bool()) {
                new.after.clone_from(&last.after);
            }
            new.requirements =
                Requirements { priority: Some(dice.i32(0..2)), ..Requirements::default() };
            tasks.push(new);
        }
        self.tasks.extend(tasks.iter().map(|task| (task.name.clone(), Vec::new())));
        let mut is_known = true;
        for (index, task) in (before as usize..).zip(&tasks) {
            for Prerequisite { target, must_succeed } in &task.after {
                let is_meant = |id: &u32| match target {
                    Target::Id(other) => other.0 == *id,
                    Target::Name(name) => self.tasks[*id as usize - 1].0.as_ref() == Some(name),
                };
                let meant =
                    Vec::from_iter((1..=total).filter(is_meant).map(|id| (id, *must_succeed)));
                is_known &= !meant.is_empty();
                self.tasks[index].1.extend(meant);
            }
        }
        let mut possible = BTreeSet::new();
        while let Some(next) = (1..=total).find(|id| {
            !possible.contains(id)
                && self.tasks[*id as usize - 1].1.iter().all(|(other, _)| possible.contains(other))
        }) {
            possible.insert(next);
        }
        match self.submit(tasks) {
            Ok(()) => assert!(is_known && possible.len() == total as usize),
            Err(error) => {
                assert!(
                    error.contains(if is_known { "a cycle" } else { "unknown task name" }),
                    "{error}"
                );
                assert!(!is_known || possible.len() < total as usize, "{error}");
                self.tasks.truncate(before as usize);
            }
        }
    }
}

#[test]
fn tasks_are_ready_or_held_back_just_when_a_plain_list_says_so() {
    let mut held_back = 0;
    for seed in 0..60 {
        let (mut run, mut dice) = (Run::new(), Rng::with_seed(seed));
        for _ in 0..40 {
            let (before, some) =
                (run.states(), TaskId(dice.u32(1..=run.tasks.len().max(1) as u32)));
            let mut may_revive = false;
            match dice.u32(..12) {
                _ if run.tasks.is_empty() => run.submit_at_random(&mut dice),
                0..4 => run.submit_at_random(&mut dice),
                4 if before[some.0 as usize - 1] == State::Queued
                    && !run.loaded.contains(&some.0) =>
                {
                    run.store.note_cancelled_tasks(&[some], &Default::default()).unwrap();
                    run.cancelled.insert(some.0);
                }
                5 => {
                    let needs_it =
                        |task: &u32| run.tasks[*task as usize - 1].1.contains(&(some.0, true));
                    let is_too_late = run.loaded.iter().any(needs_it);
                    may_revive = run.store.rerun(dice.bool(), &[some]).unwrap().is_ok();
                    assert_eq!(may_revive, !is_too_late, "seed {seed}");
                    if may_revive {
                        run.cancelled.remove(&some.0);
                    }
                }
                6 => {
                    run.store.reopen(&Requirements::default(), |_, _| ()).unwrap();
                    run.store.first_news().unwrap().into_iter().for_each(|event| match event {
                        Event::Inherited(past) => {
                            (run.queues, run.held, run.loaded) = Default::default();
                            run.finished = past.tally;
                        }
                        Event::Added { queue, count, .. } => {
                            run.queues.insert(queue, (Turn(0), count));
                        }
                        Event::Held(count) => run.held = count,
                        other => panic!("{other:?}"),
                    });
                }
                7 => drop(
                    run.store
                        .foresee(run.loaded.iter().map(|&id| TaskId(id)).collect(), Duration::MAX)
                        .unwrap(),
                ),
                _ => {
                    for task in Vec::from_iter(run.loaded.iter().copied().filter(|_| dice.bool())) {
                        run.end(task, if dice.u32(..6) == 0 { State::Failed } else { State::Done });
                    }
                }
            }
            let (ready, states) = (run.load(), run.states());
            for (id, state) in (1..).zip(&states) {
                let (verdict, was) = (run.verdict(id, &states), before.get(id as usize - 1));
                match state {
                    _ if ready.contains(&id) => {
                        assert_eq!(verdict, Some(true), "seed {seed}, task {id}")
                    }
                    State::Queued if !run.loaded.contains(&id) => {
                        assert_eq!(verdict, None, "seed {seed}, task {id}")
                    }
                    State::Cancelled
                        if !run.cancelled.contains(&id) && (may_revive || was != Some(state)) =>
                    {
                        assert_eq!(verdict, Some(false), "seed {seed}, task {id}");
                        held_back += 1;
                    }
                    _ => {}
                }
            }
        }
    }
    assert!(held_back > 50, "{held_back}");
}

#[test]
fn a_group_that_waits_for_a_group_takes_a_row_for_each_task_at_most() {
    let mut run = Run::new();
    let pair =
        |n: u64| [task(2 * n, Some("sim"), &[]), task(2 * n + 1, Some("post"), &[named("sim")])];
    run.submit((0..500).flat_map(pair).collect()).unwrap();
    assert_eq!(run.store.value("SELECT count(*) FROM waits", []).unwrap(), Some(500));
    let sims = run.load();
    sims[1..].iter().for_each(|&sim| run.end(sim, State::Done));
    assert_eq!((sims.len(), run.load().len()), (500, 0));
    run.end(sims[0], State::Done);
    assert_eq!(run.load().len(), 500);
}

#[test]
fn a_task_waits_for_earlier_ones_that_write_what_it_reads() {
    let with_files = |cwd: Option<&str>, inputs: &[&str], outputs: &[&str]| {
        let [inputs, outputs] =
            [inputs, outputs].map(|paths| paths.iter().map(|&path| path.into()).collect());
        let mut task = task(1, None, &[]).with_files(Files { inputs, outputs }).unwrap();
        task.program.cwd = cwd.map(Into::into);
        task
    };
    let mut run = Run::new();
    run.submit(vec![
        with_files(None, &["later"], &["out/a", "tree"]),
        with_files(Some("out"), &["./a"], &["b"]),
        with_files(None, &["out/"], &["out/sum"]),
        with_files(None, &["tree/leaf"], &[]),
        with_files(None, &["data"], &["data/1", "later"]),
        with_files(None, &["data", "ou"], &["data/2"]),
        with_files(None, &["data"], &[]),
    ])
    .unwrap();
    let mut waves = Vec::new();
    while let wave @ [_, ..] = &run.load()[..] {
        wave.iter().for_each(|&task| run.end(task, State::Done));
        waves.push(wave.to_vec());
    }
    assert_eq!(waves, [vec![1, 5, 6], vec![2, 4, 7], vec![3]]);

    // A writer that failed holds readers back until another is submitted in its place.
    let (writer, reader) = (with_files(None, &[], &["out/c"]), with_files(None, &["out"], &[]));
    run.submit(vec![writer.clone(), reader.clone()]).unwrap();
    assert_eq!(run.load(), [8]);
    run.end(8, State::Failed);
    run.submit(vec![reader.clone(), writer, reader]).unwrap();
    assert_eq!(run.load(), [11]);
    run.end(11, State::Done);
    assert_eq!((run.load(), run.finished.cancelled), (vec![12], 2));
    run.store.rerun(true, &[]).unwrap().unwrap();
    assert_eq!((run.load(), run.held), (vec![8], 2));

    // It takes no place of one whose file it reads, and frees no folder that still lacks a file.
    let mut run = Run::new();
    run.submit(vec![with_files(None, &[], &["out/a", "out/b"])]).unwrap();
    run.load();
    run.end(1, State::Failed);
    let (updater, reader) =
        (with_files(None, &["out/b"], &["out/b"]), with_files(None, &["out"], &[]));
    run.submit(vec![with_files(None, &[], &["out/a"]), reader, updater]).unwrap();
    assert_eq!((run.load(), run.finished.cancelled), (vec![2], 2));
}

#[test]
fn foresight_looks_through_short_stages_and_changes_nothing() {
    let mut run = Run::new();
    let mut check = task(2, Some("check"), &[named("first")]);
    check.requirements.time = Some(Duration::from_secs(5));
    let wide = (3..103).map(|line| task(line, None, &[named("check")]));
    run.submit([task(1, Some("first"), &[]), check].into_iter().chain(wide).collect()).unwrap();
    run.load();
    let mut coming = |seconds| {
        let kinds = run.store.foresee(vec![TaskId(1)], Duration::from_secs(seconds)).unwrap();
        kinds.iter().map(|(_, count)| count).sum::<u64>()
    };
    assert_eq!([coming(4), coming(5), coming(4)], [1, 101, 1]);
    assert_eq!((run.load(), run.held), (vec![], 101));
}
