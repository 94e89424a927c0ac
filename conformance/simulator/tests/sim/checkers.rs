//! No check may be one that cannot fail. `ci/planted-bugs` does the same with bugs in the source.

use coaster_engine::{Action, Record, State, TaskResult};
use coaster_protocol::ToWorker;
use simulator::{After, Batch, Fault, Invariant, Scenario, simulate};

use crate::{SECOND, declared, place, run, scenario};

#[test]
fn each_checker_catches_a_bug_planted_for_it() {
    let short = Batch { duration: SECOND / 100..=SECOND / 2, ..Batch::new(400, SECOND) };
    let mut sound = scenario("slurm", "max_pilots=2 max_nodes=1", short);
    sound.places[0].latency = SECOND / 10;
    sound.places.push(place("late", "slurm delays.queue_wait=600", ""));
    sound.batches.push(Batch { failure: 1.0, ..Batch::new(1, SECOND) });
    sound.batches[1].requirements.retries = Some(1);
    sound.faults.push((3 * SECOND, Fault::CancelTasks(10..=100)));
    run(&sound);
    type Bug = fn(Action) -> Vec<Action>;
    let bugs: [(Invariant, Bug); 11] = [
        (Invariant::Grant, |mut action| {
            if let Action::Send(_, ToWorker::Welcome { capacity, .. }) = &mut action {
                *capacity = capacity.plus(*capacity);
            }
            vec![action]
        }),
        (Invariant::Limits, |mut action| {
            if let Action::Submit(_, order) = &mut action {
                order.count += 1;
            }
            vec![action]
        }),
        (Invariant::Idle, |action| match action {
            Action::Send(_, ToWorker::Recall(_)) => vec![],
            other => vec![other],
        }),
        (Invariant::Once, |action| match action {
            Action::Record(Record::Result(result)) => {
                let second = Record::Result(TaskResult::cancelled(result.task, 1));
                vec![Action::Record(Record::Result(result)), Action::Record(second)]
            }
            other => vec![other],
        }),
        (Invariant::Verdict, |mut action| {
            if let Action::Record(Record::Result(result)) = &mut action
                && result.state == State::Failed
            {
                result.state = State::Done;
            }
            vec![action]
        }),
        (Invariant::Stop, |action| match action {
            Action::Send(_, ToWorker::Kill(_)) => vec![],
            other => vec![other],
        }),
        (Invariant::Kept, |action| match action {
            Action::Record(Record::Attempt(_)) => vec![],
            other => vec![other],
        }),
        (Invariant::Kept, |action| match action {
            Action::Record(Record::Result(result)) if result.task.0 == 7 => vec![],
            other => vec![other],
        }),
        (Invariant::Once, |action| match action {
            Action::Send(worker, run @ ToWorker::Run(_)) => {
                vec![Action::Send(worker, run.clone()), Action::Send(worker, run)]
            }
            other => vec![other],
        }),
        (Invariant::Progress, |action| match action {
            Action::Submit(site, _) if site.0 == 0 => vec![],
            Action::Tell(_) | Action::Warn(_) => vec![],
            other => vec![other],
        }),
        (Invariant::End, |action| match action {
            Action::Cancel(site, _) => vec![Action::Cancel(site, Vec::new())],
            other => vec![other],
        }),
    ];
    for (invariant, bug) in bugs {
        let caught = simulate(&Scenario { tamper: Some(bug), ..sound.clone() });
        assert_eq!(caught.err().map(|violation| violation.invariant), Some(invariant));
    }
}

#[test]
fn a_task_that_goes_out_of_its_turn_is_caught() {
    let mut sound = scenario("slurm", "", declared(20, SECOND));
    let after = Some(After { batch: 0, is_paired: false, must_succeed: true });
    sound.batches.extend([Batch { after, ..declared(1, SECOND) }, declared(1, SECOND)]);
    sound.batches[2].requirements.priority = Some(-1);
    run(&sound);
    fn swap<const WITH: u32>(mut action: Action) -> Vec<Action> {
        if let Action::Send(_, ToWorker::Run(assignment)) = &mut action
            && assignment.attempt.task.0 == 1
        {
            assignment.attempt.task.0 = WITH;
        }
        vec![action]
    }
    for bug in [swap::<21>, swap::<22>] {
        let caught = simulate(&Scenario { tamper: Some(bug), ..sound.clone() });
        assert_eq!(caught.err().map(|violation| violation.invariant), Some(Invariant::Order));
    }
}

#[test]
fn each_planted_bug_still_applies() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../ci/planted-bugs");
    let output = std::process::Command::new(script).arg("--check").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
