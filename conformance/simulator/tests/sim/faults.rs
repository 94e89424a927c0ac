//! Stories of files, of the user's commands, and of cores, links and disks that fail.

use coaster_engine::Ending;
use simulator::{Batch, Fault, FileUse};

use crate::{MINUTE, SECOND, run, scenario, with_files};

#[test]
fn an_input_or_an_output_that_fails_spends_a_retry() {
    let files = [
        (FileUse { input_failure: 1.0, ..FileUse::default() }, "input no such file", 0),
        (FileUse { output_failure: 1.0, ..FileUse::default() }, "output permission denied", 12),
    ];
    for (files, error, starts) in files {
        let mut batch = Batch { files: Some(files), ..Batch::new(4, SECOND) };
        batch.requirements.retries = Some(2);
        let outcome = run(&scenario("slurm", "ssh=login", batch));
        assert_eq!(outcome.errors, [(error.to_owned(), 4)].into());
        assert_eq!(outcome.sites[0].tasks_started, starts);
    }
}

#[test]
fn a_task_whose_inputs_do_not_fit_one_node_runs_on_another() {
    let mut story = scenario("slurm", "ssh=login", with_files(16, MINUTE, SECOND));
    story.places[0].defects.full_disks = vec![0];
    assert_eq!(run(&story).tasks.done, 16);
}

#[test]
fn however_a_core_ends_its_successor_runs_no_task_twice() {
    for end in [Fault::Crash, Fault::Terminate, Fault::FullDisk, Fault::Drain] {
        let batch = Batch { duration: SECOND..=MINUTE, ..with_files(40, MINUTE, SECOND) };
        let mut story = scenario("slurm", "ssh=login max_pilots=2", batch);
        story.faults.push((MINUTE / 2, end(MINUTE / 2)));
        let outcome = run(&story);
        assert_eq!((outcome.tasks.done, outcome.sites[0].tasks_started), (40, 40));
    }
}

#[test]
fn cancelled_tasks_stop_whether_they_run_or_wait() {
    let mut story = scenario("slurm", "max_pilots=1 max_nodes=1", Batch::new(16, MINUTE));
    story.faults.push((MINUTE / 2, Fault::CancelTasks(5..=12)));
    let outcome = run(&story);
    assert_eq!((outcome.tasks.cancelled, outcome.sites[0].tasks_started), (8, 12));

    story.faults[0].1 = Fault::CancelRun;
    let outcome = run(&story);
    assert_eq!((outcome.ending, outcome.sites[0].tasks_started), (Ending::Cancelled, 8));
}

#[test]
fn tasks_go_on_while_a_remote_link_is_down_until_its_relay_gives_up() {
    let mut story = scenario("slurm", "ssh=login", Batch::new(8, 5 * MINUTE));
    story.faults.push((MINUTE, Fault::LinkDown(0, 10 * MINUTE)));
    let outcome = run(&story);
    assert_eq!((outcome.tasks.done, outcome.sites[0].tasks_started), (8, 8));

    story.faults[0].1 = Fault::LinkDown(0, 20 * MINUTE);
    let ending = run(&story).ending;
    assert!(matches!(&ending, Ending::Stopped(why) if why.what.contains("orphan_timeout")));
}

#[test]
fn a_task_that_is_cancelled_on_its_way_from_the_store_never_starts() {
    let mut story = scenario("slurm", "", Batch::new(4, SECOND));
    story.faults.push((SECOND / 1000, Fault::CancelTasks(2..=2)));
    assert_eq!(run(&story).sites[0].tasks_started, 3);
}

#[test]
fn links_that_break_with_results_on_their_way_lose_and_repeat_nothing() {
    let batch = Batch { duration: SECOND / 100..=SECOND / 10, ..Batch::new(600, SECOND) };
    let mut story = scenario("slurm", "max_pilots=1 max_nodes=1", batch);
    story.places[0].latency = SECOND / 50;
    story.faults.extend((1..10).map(|halves| (SECOND * halves / 2, Fault::Reset)));
    let outcome = run(&story);
    assert_eq!((outcome.tasks.done, outcome.sites[0].tasks_started), (600, 600));
}

/// Only the store knows that the first attempts began.
#[test]
fn tasks_whose_node_dies_while_there_is_no_core_get_new_numbers() {
    let mut story = scenario("slurm nodes.count=1", "", Batch::new(4, MINUTE));
    story.faults.push((10 * SECOND, Fault::Crash(20 * SECOND)));
    story.places[0].defects.node_losses.push(20 * SECOND);
    assert_eq!(run(&story).sites[0].tasks_started, 8);
}
